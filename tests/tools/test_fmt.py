import random
import re
import stat
from pathlib import Path

import pytest

from gnnspec.compiler.frontend.checker import analyze_source
from gnnspec.compiler.frontend.syntax.keywords import KEYWORDS
from gnnspec.compiler.frontend.syntax.parser import get_lark_parser
from gnnspec.compiler.ir.printer import format_nodes
from gnnspec.core.diagnostics import Source
from gnnspec.errors import GnnspecError
from gnnspec.tools import cli
from gnnspec.tools.formatter import format_source

ROOT = Path(__file__).parents[2]
SPECS = sorted([*ROOT.glob("specs/**/*.gnn"), *ROOT.glob("examples/**/*.gnn")])
LONG_NAME = "a_rather_long_name_of_thirty_c"


def format_text(text):
    return format_source(Source(Path("model.gnn"), text))


def run_fmt_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        cli.run_cli(["fmt", *map(str, arguments)])
    return exit_info.value.code


def tokenize_text(text):
    return [
        str(token) for token in get_lark_parser().parse_interactive(text, "file").exhaust_lexer()
    ]


CASES = {
    "spacing": (
        "use std . conv(GCN ,GAT)const n=- 2**3;const m=x[ 1 : ,: n ]\n"
        "model M( ){a,b . c+=f( x,k=[ y*2 for y,z in w if not(y)] )}",
        "use std.conv (GCN, GAT)\n\nconst n = -2 ** 3\nconst m = x[1:, :n]\n\n"
        "model M {\n  a, b.c += f(x, k = [y * 2 for y, z in w if not (y)])\n}\n",
    ),
    "sets": (
        'graph{node a{},node b{x:float[ 3 ]y:int from"#,y"}edge e:a->b{\nw:float,v:bool}global{}}',
        'graph {\n  node a\n  node b { x: float[3], y: int from "#,y" }\n'
        "  edge e: a -> b {\n    w: float\n    v: bool\n  }\n  global {}\n}\n",
    ),
    "blocks": (
        "layer L(){\n\n\tif a{x=1}else if b{}\nelse{if c{x=2}}\n\n\n\nconverge(){scan{x=3}}\n\n}",
        "layer L() {\n  if a {\n    x = 1\n  } else if b {} else {\n    if c {\n      x = 2\n"
        "    }\n  }\n\n  converge {\n    scan {\n      x = 3\n    }\n  }\n}\n",
    ),
    "a pass stays on its line": (
        "model M{h=h+relu(pass e{message h[src] aggregate sum})}",
        "model M {\n  h = h + relu(pass e {\n    message h[src]\n    aggregate sum\n  })\n}\n",
    ),
    "arguments on the next line": (
        f"const c = f({LONG_NAME}, {LONG_NAME}, {LONG_NAME})",
        f"const c = f(\n  {LONG_NAME}, {LONG_NAME}, {LONG_NAME}\n)\n",
    ),
    "one argument per line": (
        f"const c = f({LONG_NAME}, {LONG_NAME}, {LONG_NAME}, {LONG_NAME})",
        "const c = f(\n" + f"  {LONG_NAME},\n" * 4 + ")\n",
    ),
    "a trailing comma": ("const c = [1, 2,]", "const c = [\n  1,\n  2,\n]\n"),
    "operators": (
        f"const c = {LONG_NAME} * 2 + {LONG_NAME} - {LONG_NAME}",
        f"const c = {LONG_NAME} * 2\n  + {LONG_NAME}\n  - {LONG_NAME}\n",
    ),
    "comments": (
        "#!top\n\n\n# doc\nlayer L(a,#one\nb){ # open\n#own  \nx=a#two\n+b\n\n   #last\n}#end",
        "#!top\n\n# doc\nlayer L(\n  a,  #one\n  b,\n) {  # open\n  #own\n  x = a  #two\n    + b\n"
        "\n  #last\n}  #end\n",
    ),
    "empty file": (" \n\n", ""),
}


@pytest.mark.parametrize("case", CASES)
def test_formats_to_canonical_style(case):
    before, after = CASES[case]
    assert format_text(before) == after
    assert format_text(after) == after


def test_formats_event_times():
    before = 'graph{node at at"a\\"{"{at:float} edge e:at->at at\nnone global at "t"{}}'
    expected = """graph {
  node at at "a\\"{" { at: float }
  edge e: at -> at at none
  global at "t" {}
}
"""
    assert format_text(before) == format_text(expected) == expected


def test_bundled_specs_are_formatted(capsys):
    assert run_fmt_command("--check", ROOT / "specs", ROOT / "examples") == 0, (
        capsys.readouterr().out
    )


def randomize_layout(token_list, rng):
    """The same tokens, with random white space and numbered comments."""
    separators = [" "] * 12 + ["\n", "\n\n\n", " ; ", "\t"]
    text = ""
    for index, token in enumerate(token_list):
        comment = rng.choice([f" # {index} }},\n", f'\n#{index}"\n']) if rng.random() < 0.06 else ""
        # The next token on the same line determines whether this token is a keyword.
        needs_same_line = token == "pass" or (
            token in KEYWORDS and token_list[index + 1][-1] in ".,:="
        )
        text += token + (
            "" if token == "." else " " if needs_same_line else comment or rng.choice(separators)
        )
    return text


def assert_format_invariants(text):
    result = format_text(text)
    assert [t for t in tokenize_text(result) if t != ","] == [
        t for t in tokenize_text(text) if t != ","
    ]
    assert re.findall(r"# ?\d+.*", result) == re.findall(r"# ?\d+.*", text)
    assert format_text(result) == result
    assert not re.search(r"[ \t]\n|\n\n\n", result)
    return result


@pytest.mark.parametrize("spec", SPECS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_random_layout_preserves_semantics_and_comments(spec):
    text = spec.read_text(encoding="utf-8")
    result = assert_format_invariants(
        randomize_layout(tokenize_text(text), random.Random(spec.stem))
    )
    before, after = (analyze_source(Source(spec, version)) for version in (text, result))
    assert not after.diagnostics
    if before.program:
        assert format_nodes(after.program.roots) == format_nodes(before.program.roots)
        assert [w.name for w in after.program.weights.values()] == [
            w.name for w in before.program.weights.values()
        ]


def generate_expression(rng, depth):
    if depth == 0:
        return rng.choice(["x", LONG_NAME, "1.5e3", '"a # , )"', "paper . words"])
    a, b, c = (generate_expression(rng, rng.randrange(depth)) for _ in range(3))
    forms = [
        f"{a} + {b} * {c}",
        f"( {a} - {b} ) ** - {c}",
        f"( not {a} < {b} or {c} )",
        f"f ( {a} , {b} , key = {c} )",
        f"g ( {a} , ) ( )",
        f"[ {a} , {b} ]",
        f"x [ {a} : , {b} ] [ {c} ]",
        f"[ {a} for i , j in {b} if {c} ]",
        f"pass e {{ message {a} aggregate {b} as m if {c} {{ }} else {{ update m }} }}",
    ]
    return rng.choice(forms)


def test_formats_random_expressions():
    rng = random.Random(0)
    for _ in range(150):
        default, body = generate_expression(rng, 2), generate_expression(rng, 4)
        text = f"layer L ( a , b = {default} ) {{ return {body} }}"
        assert_format_invariants(text)
        assert_format_invariants(randomize_layout(tokenize_text(text), rng))


def test_formats_maximum_nesting_depth():
    assert_format_invariants("const c = " + "[" * 120 + "1" + "]" * 120)


def test_rejects_formatting_that_changes_syntax_tree():
    with pytest.raises(GnnspecError, match="would change the syntax tree"):
        format_text("const c = [pass\nfor pass in x]")


def test_check_prints_diff_and_writes_nothing(tmp_path, capsys):
    spec = tmp_path / "a.gnn"
    spec.write_text("const a=1")
    assert run_fmt_command("--check", spec) == 1
    assert "-const a=1\n+const a = 1" in capsys.readouterr().out
    assert spec.read_text() == "const a=1"


def test_syntax_error_skips_only_that_file(tmp_path, capsys):
    (tmp_path / "a.gnn").write_text("const a = (")
    (tmp_path / "b.gnn").write_bytes(b"\xef\xbb\xbfconst b=1\r\n")
    assert run_fmt_command(tmp_path) == 1
    assert "a.gnn:1:11" in capsys.readouterr().err
    assert (tmp_path / "a.gnn").read_text() == "const a = ("
    assert (tmp_path / "b.gnn").read_text() == "const b = 1\n"


def test_preserves_symlinks_and_permissions(tmp_path):
    spec, link = tmp_path / "a.gnn", tmp_path / "link.gnn"
    spec.write_text("const a=1")
    spec.chmod(0o600)
    link.symlink_to(spec)
    assert run_fmt_command(link) == 0
    assert link.is_symlink() and spec.read_text() == "const a = 1\n"
    assert stat.S_IMODE(spec.stat().st_mode) == 0o600


def test_skips_specs_in_run_directories(tmp_path):
    (tmp_path / "run/spec").mkdir(parents=True)
    (tmp_path / "run/run.json").write_text("{}")
    (tmp_path / "run/spec/a.gnn").write_text("const a=1")
    assert run_fmt_command(tmp_path) == 0
    assert (tmp_path / "run/spec/a.gnn").read_text() == "const a=1"
