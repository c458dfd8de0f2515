"""Invalid programs, checked against golden diagnostics."""

import cProfile
import os
import random
import re
from pathlib import Path

import pytest

from gnnspec import SpecError
from gnnspec.compiler.backends.pytorch.source import emit_source
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.core import limits

ERRORS = Path(__file__).with_name("errors")
ROOT = Path(__file__).parents[3]
MUTATIONS = int(os.environ.get("MUTATIONS", "25"))
MAX_CALL_COUNT = 7_000_000
"""Reaching the limit on unrolled steps takes about 6.2 million function calls."""
GRAPH = "graph { node v { x: float[4] } edge e: v -> v }\n"


@pytest.mark.parametrize("case", sorted(ERRORS.glob("*.gnn")), ids=lambda path: path.stem)
def test_diagnostics_match_golden_file(case, update_golden, monkeypatch):
    monkeypatch.chdir(ERRORS)
    with pytest.raises(SpecError) as caught:
        check_file(case.name)
    actual = re.sub(r"\S*/(std/\w+\.gnn)", r"\1", f"{caught.value}\n")
    golden = case.with_suffix(".txt")
    if update_golden:
        golden.write_text(actual, encoding="utf-8")
    assert actual == golden.read_text(encoding="utf-8")


def make_model_spec(*lines):
    return GRAPH + "model M {\nh = v.x\n" + "\n".join(lines) + "\noutput y = h\n}"


DOUBLING_LAYERS = "".join(f"layer L{i}(x) {{ return L{i + 1}(L{i + 1}(x)) }}\n" for i in range(30))
OVERSIZED_SPECS = {
    "file": (make_model_spec("#" * limits.MAX_FILE_CHARACTERS), 4),
    "brackets": (make_model_spec("h = " + "(" * 20_000 + "h" + ")" * 20_000), 4),
    "operators": (make_model_spec("h = h" + " + h" * 20_000), 4),
    "blocks": (make_model_spec("repeat 1 { " * 5000 + "}" * 5000), 4),
    "iterations": (make_model_spec("repeat 1000000000 { h = relu(h) }"), 4),
    "empty iterations": (make_model_spec("repeat 99999 { repeat 99999 { repeat 99999 { } } }"), 4),
    "doubling list": (make_model_spec("l = [1]", "repeat 60 { l += l }"), 5),
    "doubling width": (make_model_spec("repeat 60 { h = concat(h, h) }"), 4),
    "parameters": (make_model_spec("h = linear(linear(h, 1000000), 1000000)"), 4),
    "power": (make_model_spec("h = h * 9 ** 9 ** 9 ** 9"), 4),
    "range": (make_model_spec("l = range(10 ** 12)"), 4),
    "doubling calls": (
        make_model_spec("h = L0(h)") + DOUBLING_LAYERS + "layer L30(x) { return relu(x) }",
        None,
    ),
}


@pytest.mark.parametrize("kind", OVERSIZED_SPECS)
def test_rejects_oversized_spec_with_line_number(tmp_path, kind):
    text, line = OVERSIZED_SPECS[kind]
    (tmp_path / "large.gnn").write_text(text)
    check_file(ROOT / "specs/gcn.gnn")  # Builds the parser, which is not part of the count.
    with pytest.raises(SpecError) as caught, cProfile.Profile() as profile:
        check_file(tmp_path / "large.gnn")
    # Unlike a time limit, a call count does not depend on the machine's load.
    assert sum(entry.callcount for entry in profile.getstats()) < MAX_CALL_COUNT
    [diagnostic] = caught.value.diagnostics
    assert diagnostic.code in ("limit", "arithmetic")
    assert line in (None, diagnostic.span.line)


def test_rejects_import_cycle(tmp_path):
    (tmp_path / "a.gnn").write_text("use b (B)\nlayer A(x) { return B(x) }")
    (tmp_path / "b.gnn").write_text("use a (A)\nlayer B(x) { return A(x) }")
    (tmp_path / "main.gnn").write_text("use a (A)\n" + make_model_spec("h = A(h)"))
    with pytest.raises(SpecError, match=r"(?s)import.*b\.gnn:1:"):
        check_file(tmp_path / "main.gnn")


def mutate_spec(text, rng):
    tokens = re.findall(r"\w+|\s+|.", re.sub("#.*", "", text))
    token_indices = [index for index, token in enumerate(tokens) if not token.isspace()]
    edge_case_tokens = [
        "0",
        "-1",
        "1e99",
        "0.5",
        "[]",
        "none",
        "true",
        '"a"',
        "global",
        "src",
        "time",
        "sum",
    ]
    for index in rng.sample(token_indices, rng.randint(1, 2)):
        # A token of the same kind usually still parses, so the mutant reaches the checker.
        same_kind_tokens = [
            tokens[p] for p in token_indices if tokens[p].isalnum() == tokens[index].isalnum()
        ]
        tokens[index] = rng.choice(
            [*rng.choices(same_kind_tokens, k=4), *rng.sample(edge_case_tokens, 2), ""]
        )
    return "".join(tokens)


@pytest.mark.parametrize("spec", sorted(ROOT.glob("specs/*.gnn")), ids=lambda path: path.stem)
def test_mutated_spec_compiles_or_reports_diagnostic(tmp_path, spec):
    rng = random.Random(spec.stem)
    for _ in range(MUTATIONS):
        text = mutate_spec(spec.read_text(encoding="utf-8"), rng)
        (tmp_path / "mutant.gnn").write_text(text, encoding="utf-8")
        try:
            program = check_file(tmp_path / "mutant.gnn")
        except SpecError as error:
            assert not re.search(r"Token|lark|pydantic|Node\(|<\w+ \(|object at", str(error)), text
        else:
            if not program.unsized:
                compile(emit_source(program, True), "mutant", "exec")
