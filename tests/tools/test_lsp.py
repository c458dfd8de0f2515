import subprocess
import sys
from pathlib import Path

import pytest

from gnnspec.compiler.frontend.checker import analyze_source
from gnnspec.core.diagnostics import Source
from gnnspec.core.filesystem import SPECS_DIRECTORY
from tests.tools.lsp_client import CURSOR, EditorClient

SPEC = """use std.conv (GCN)

const hidden = 16

graph {
  node paper { words: float[8], label: class[3] }
  edge cites: paper -- paper { weight: float }
}

# Doubles, then adds
# a `bias`.
layer Twice(x, bias = 0) {
  return 2 * x + bias
}

layer Unused(y) {
  z = relu(y)
  return z
}

model Topics {
  paper.h = Twice(paper.words)
  h = GCN(paper.h, cites, hidden)
  m = h[cites.src] * cites.weight
  output topic = linear(pool(m, sum, to = dst), 3)
}

train {
  predict paper.label from topic
}
"""


@pytest.fixture(scope="module")
def editor():
    editor = EditorClient()
    yield editor
    editor.stop_server()
    assert editor.server_messages == []


@pytest.fixture
def uri(tmp_path):
    return (tmp_path / "a model.gnn").as_uri()


def insert_cursor(text, spec=SPEC):
    """Return `spec` with the `CURSOR` marker inserted at the first match of `text`."""
    assert text.replace(CURSOR, "") in spec
    return spec.replace(text.replace(CURSOR, ""), text, 1)


def insert_line(line):
    return SPEC.replace("  output topic", f"  {line}\n  output topic")


def get_range_text(text, text_range):
    line = text.split("\n")[text_range.start.line].encode("utf-16-le")
    return line[2 * text_range.start.character : 2 * text_range.end.character].decode("utf-16-le")


def test_diagnostics_match_checker_and_clear_when_fixed(editor, uri):
    text = insert_line('note = "😀"; bad = h + m; worse = rellu(h)').replace("\n", "\r\n")
    editor.set_text(uri, text)
    actual, expected = (
        editor.wait_for_diagnostics(uri),
        analyze_source(Source(Path("a.gnn"), text)).diagnostics,
    )
    assert [result.code for result in actual] == ["domain-mismatch", "unknown-name"]
    for result, record in zip(actual, expected, strict=True):
        assert get_range_text(text, result.range) == record.span.text
        assert result.message.startswith(record.message) and record.help in result.message
        assert [x.message for x in result.related_information] == [x.text for x in record.related]
    editor.set_text(uri, SPEC)
    assert editor.wait_for_diagnostics(uri) == []
    editor.set_text(uri, "model")
    editor.close_document(uri)
    assert editor.wait_for_diagnostics(uri) == []


def test_import_error_is_reported_at_use_until_fix_is_saved(editor, uri, tmp_path):
    module_path, text = tmp_path / "mine.gnn", "use std.conv (GCN)\nuse mine (Block)\n"
    module_path.write_text("layer Block(x) { return x + }")
    editor.set_text(uri, text)
    [result] = editor.wait_for_diagnostics(uri)
    assert get_range_text(text, result.range) == "mine" and result.message.startswith(
        "in mine.gnn: "
    )
    assert result.related_information[0].location.uri == module_path.as_uri()
    module_path.write_text("layer Block(x) { return x }")
    editor.set_text(module_path.as_uri(), module_path.read_text())
    editor.save_document(module_path.as_uri())
    assert editor.wait_for_diagnostics(uri) == []


def test_deep_model_gets_partial_check_then_full_check(editor, uri):
    editor.set_text(uri, insert_line("for k in range(40) { h = relu(h) if k == 30 { h = h + m } }"))
    assert editor.wait_for_diagnostics(uri) == []
    assert [result.code for result in editor.wait_for_diagnostics(uri)] == ["domain-mismatch"]
    growing = insert_line("repeat 40 { h = concat(h, paper.words) } wid‸e = h")
    assert "float[336]" in editor.request_at_cursor("hover", uri, growing).contents.value


def test_reloads_modified_import(tmp_path):
    spec = Source(tmp_path / "a.gnn", "use mine (Block)")
    for text, errors in (("layer Block(x) { return x }", 0), ("layer Blokk(x) { return x }", 1)):
        (tmp_path / "mine.gnn").write_text(text)
        assert len(analyze_source(spec).diagnostics) == errors


HOVERS = {
    "‸m = h": ["m: float[16] on cites", "one row per `cites` edge"],
    "(paper.wo‸rds)": ["words: float[8] on paper"],
    "cites, hidden‸": ["hidden = 16"],
    "h = G‸CN": ["GCN(x, edges, out", "Kipf"],
    "= Tw‸ice": ["Twice(x, bias = 0)", "Doubles, then adds\na `bias`."],
    "re‸lu(y)": ["relu(x)", "maximum(x, 0)"],
    "h, ci‸tes": ["the edge set `cites`, from `paper` to `paper`"],
    "predict paper.la‸bel": ["label: class[3] on paper"],
}
INCOMPLETE_LINES = [
    "",
    "k = h.",
    "k = relu(h,",
    "k =",
    "repeat 3 {",
    "if h +  {",
    'k = "',
    "out",
    "}",
]


@pytest.mark.parametrize("incomplete_line", INCOMPLETE_LINES[:-1])
def test_hover_shows_type_and_documentation(editor, uri, incomplete_line):
    for cursor_context, fragments in HOVERS.items():
        if "{" in incomplete_line and ("+" in incomplete_line or "predict" in cursor_context):
            continue
        result = editor.request_at_cursor(
            "hover", uri, insert_cursor(cursor_context, insert_line(incomplete_line))
        )
        assert result and all(fragment in result.contents.value for fragment in fragments), (
            cursor_context
        )


@pytest.mark.parametrize("cursor_context", ["# Doub‸les", "  ‸  return", "t‸o = dst", "retu‸rn z"])
def test_hover_returns_none_outside_symbols(editor, uri, cursor_context):
    assert (
        editor.request_at_cursor(
            "hover", uri, insert_cursor(cursor_context.replace("  ‸  ", " ‸ "))
        )
        is None
    )


@pytest.mark.parametrize(
    ("cursor_context", "line"),
    [
        ("pool(‸m", "  m = h[cites.src] * cites.weight"),
        ("GCN(paper.‸h", "  paper.h = Twice(paper.words)"),
        ("cites.wei‸ght", "  edge cites: paper -- paper { weight: float }"),
        ("cites, hid‸den", "const hidden = 16"),
        ("= Twi‸ce", "layer Twice(x, bias = 0) {"),
        ("return ‸z", "  z = relu(y)"),
        ("relu(‸y", "layer Unused(y) {"),
        ("from to‸pic", "  output topic = linear(pool(m, sum, to = dst), 3)"),
    ],
)
def test_definition_finds_local_declaration(editor, uri, cursor_context, line):
    result = editor.request_at_cursor("definition", uri, insert_cursor(cursor_context))
    assert (result.uri, SPEC.split("\n")[result.range.start.line]) == (uri, line)


def test_definition_finds_library_declaration(editor, uri):
    library = SPECS_DIRECTORY / "std/conv.gnn"
    for cursor_context in ("h = G‸CN", "(G‸CN)"):
        result = editor.request_at_cursor("definition", uri, insert_cursor(cursor_context))
        assert result.uri == library.as_uri()
        line = library.read_text(encoding="utf-8").split("\n")[result.range.start.line]
        assert line.startswith("layer GCN(")
    assert (
        editor.request_at_cursor("definition", uri, insert_cursor("std.co‸nv")).uri
        == library.as_uri()
    )


@pytest.mark.parametrize(
    ("text", "expected", "unexpected"),
    [
        (insert_line("k = paper.‸"), {"words", "label", "h", "id"}, {"weight", "relu"}),
        (insert_line("k = relu(cites.w‸"), {"weight", "src", "dst"}, {"words"}),
        (
            insert_line("k = 2 * ‸"),
            {"h", "m", "hidden", "Twice", "GCN", "relu", "paper"},
            {"z", "topic"},
        ),
        (insert_line("k = GCN(h, cites, ‸"), {"out = ", "norm = ", "hidden"}, {"p = "}),
        (insert_line("rep‸"), {"repeat", "output"}, {"graph"}),
        (insert_line("# paper.‸"), set(), {"words"}),
        (insert_line('k = "paper.‸'), set(), {"words"}),
        (SPEC.replace("from topic", "from topic\n  epo‸"), {"epochs", "optimizer"}, {"relu"}),
        (SPEC.replace("class[3]", "‸"), {"float", "class"}, {"relu"}),
        (SPEC.replace("-- paper {", "-- ‸ {"), {"paper"}, {"float", "hidden"}),
        (SPEC.replace("-- paper {", "-- paper ‸ {"), {"at"}, {"from"}),
        (SPEC.replace("-- paper {", "-- paper at ‸ {"), {"none"}, {"at"}),
        ("use std.‸", {"conv", "attention"}, {"std.conv"}),
        ("use std.conv (GCN, ‸", {"SAGE", "GIN"}, {"relu"}),
        (f"{SPEC}\n‸", {"layer", "const"}, {"relu"}),
        ("graph { node a { x: float } }\nmodel M {\n  repeat 2 {\n    y = a.‸", {"x"}, set()),
    ],
    ids=range(16),
)
def test_completion_depends_on_context(editor, uri, text, expected, unexpected):
    labels = {item.label for item in editor.request_at_cursor("completion", uri, text)}
    assert labels >= expected and labels.isdisjoint(unexpected)


def test_completion_shows_types_and_imports_a_layer(editor, uri):
    items = {
        item.label: item
        for item in editor.request_at_cursor("completion", uri, insert_line("k = (S‸"))
    }
    assert items["m"].detail == "float[16] on cites"
    assert [edit.new_text for edit in items["SAGE"].additional_text_edits] == [
        "use std.conv (SAGE)\n"
    ]
    assert not items["GCN"].additional_text_edits


@pytest.mark.parametrize(
    ("line", "parameter"),
    [("k = Twice(concat(h, h), ‸", "bias"), ("k = linear(h, init = ‸)", "init")],
)
def test_signature_help_marks_active_parameter(editor, uri, line, parameter):
    result = editor.request_at_cursor("signature_help", uri, insert_line(line))
    [signature] = result.signatures
    assert signature.label[slice(*signature.parameters[result.active_parameter].label)] == parameter


def test_formatting_replaces_document_text(editor, uri):
    [edit] = editor.format_document(uri, SPEC.replace(" = ", "=") + "\n\n# 😀")
    assert edit.new_text == SPEC + "\n# 😀\n"
    assert (edit.range.end.line, edit.range.end.character) == (SPEC.count("\n") + 2, 4)
    assert not editor.format_document(uri, SPEC)
    assert editor.format_document(uri, insert_line("k = (")) is None


def test_requests_succeed_on_truncated_source(editor):
    """A server-side request failure raises an exception in the client."""
    response_count = 0
    for end in range(0, len(SPEC), 29):
        for text in (SPEC[:end] + CURSOR, SPEC[:end] + CURSOR + SPEC[end + 12 :]):
            for request in ("completion", "hover", "definition", "signature_help"):
                response_count += bool(
                    editor.request_at_cursor(request, "untitled:Untitled-1", text)
                )
    assert response_count > 30


def test_editor_tools_never_import_torch():
    modules = "gnnspec.tools.lsp.server, gnnspec.tools.formatter, gnnspec.tools.explain"
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
