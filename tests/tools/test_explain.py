import json
import re
from itertools import combinations
from xml.etree import ElementTree

import onnx
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import gnnspec
from gnnspec.compiler.backends.svg.dataflow import format_transfers
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.core.filesystem import SPECS_DIRECTORY
from gnnspec.tools import cli
from gnnspec.tools.explain import explain_program, render_diagram, render_page
from tests.support.backends import compile_text, export_model_quietly

SVG = "{http://www.w3.org/2000/svg}"
GRAPH = "graph { node n { x: float[4] } edge e: n -- n }\n"
EDGE_CONV = """graph { node n { x: float[64] } edge e: n -> n }
model Points {
  h = pass e {
    message linear(concat(n.x[src], n.x[dst]), 32, bias = false)
    aggregate max
  }
  output y = linear(h, 3)
}
"""


@pytest.fixture
def explainer(tmp_path):
    def explain_text(text, **overrides):
        (tmp_path / "model.gnn").write_text(text, encoding="utf-8")
        return explain_program(check_file(tmp_path / "model.gnn", overrides))

    return explain_text


@pytest.fixture
def explain_command(capsys):
    def run_command(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            cli.run_cli(["explain", *map(str, arguments)])
        assert exit_info.value.code == status
        return capsys.readouterr()[status]

    return run_command


def get_section_rows(explanation, title):
    [section] = (candidate for candidate in explanation.sections if candidate.title == title)
    return [tuple(map(explanation.format_cell, row)) for row in section.rows]


def list_arrows(explanation):
    boxes = explanation.flow
    return {
        (s.name, format_transfers(moves), box.name)
        for box in boxes
        for s, moves in box.sources.items()
    }


def test_text_output_has_every_section(explain_command):
    text = explain_command(
        SPECS_DIRECTORY / "graph_net.gnn", "--set", "schedule=[[atom, bond], global]"
    )
    titles = [line for line in text.splitlines()[1:] if line[:1].strip()]
    expected = "Inputs Outputs Values Update order Parameters Depth Cost Memory Optimiser"
    assert " ".join(titles) == expected
    assert re.search(r"\d+ +bond\.h +float\[32\] on bond", text)
    assert "atom with bond, then global" in text


def test_reports_each_eager_edge_op_with_its_line_and_reason(explainer):
    template = (
        GRAPH + "model M {\noutput y = pass e { message tanh(n.x[src] * n.x[dst])\naggregate %s } }"
    )
    explanation = explainer(template % "lstm(3)")
    assert "run `lstm` eagerly" in dict(get_section_rows(explanation, "Optimiser"))["4"]
    assert (
        "run `lstm` eagerly: In PyTorch, this runs outside the fused kernels, because `lstm` has no"
        " kernel lowering."
    ) in explanation.sections[-1].notes
    assert "eagerly" not in str(get_section_rows(explainer(template % "sum"), "Optimiser"))


def test_reports_values_costs_and_rewrites_by_line(explainer, tmp_path):
    explanation = explainer(EDGE_CONV)
    assert get_section_rows(explanation, "Values") == [
        ("1", "n.x", "float[64] on n", "2.56 MB"),
        ("3", "h", "float[32] on n", "1.28 MB"),
        ("5", "message", "float[32] on e", "12.8 MB"),
        ("7", "y", "float[3] on n", "120 kB"),
    ]
    # Per edge: a 128 x 32 product and 32 max ops before optimisation, and only the max ops after.
    assert get_section_rows(explanation, "Cost") == [
        ("row of e", f"{128 * 32 + 32:,}", "32"),
        ("row of n", f"{32 * 3 + 3}", f"{2 * 64 * 32 + 2 * 32 + 32 * 3 + 3:,}"),
    ]
    assert dict(get_section_rows(explanation, "Optimiser"))["4"].startswith("hoist projection")

    feed = {"n.x": torch.rand(10, 64), "e.index": torch.randint(10, (2, 100))}
    for column, optimize in ((1, False), (2, True)):
        with FlopCounterMode(display=False) as counter:
            compile_text(tmp_path, EDGE_CONV, optimize=optimize)(feed)
        edge, node = (
            int(row[column].replace(",", "")) for row in get_section_rows(explanation, "Cost")
        )
        products = counter.get_total_flops() / 2
        assert products <= 100 * edge + 10 * node <= 1.2 * products


HOPS = {
    "h = linear(n.x, 4)": 0,
    "h = GCN(GCN(n.x, e, 4), e, 4)": 2,
    "h = GATv2(n.x, e, 4)": 1,
    "h = pool(n.x[e.dst], sum, to = dst)": 0,
    "h = pool(n.x[e.dst], sum, to = src)": 1,
    "h = GCN(n.x, compose(e, compose(e, e)), 4)": 3,
    "h = GCN(GCN(n.x, reverse(e), 4), undirected(e), 4) + GCN(n.x, e, 4)": 2,
    "h = n.x repeat 5 shared { h = GCN(h, e, 4) }": 5,
}


@pytest.mark.parametrize(("body", "hops"), HOPS.items())
def test_depth_matches_gradient_support_on_path_graph(explainer, tmp_path, body, hops):
    text = (
        f"use std.conv (GCN)\nuse std.attention (GATv2)\n{GRAPH}model M {{ {body} output y = h }}"
    )
    assert get_section_rows(explainer(text), "Depth") == [("y", f"{hops} hop{'s' * (hops != 1)}")]
    path = torch.stack([torch.arange(9), torch.arange(1, 10)])
    x = torch.rand(10, 4, requires_grad=True)
    model = compile_text(tmp_path, text)
    model({"n.x": x, "e.index": torch.cat([path, path.flip(0)], 1)})["y"][0].sum().backward()
    assert x.grad.abs().sum(1).nonzero().max() == hops


@pytest.mark.parametrize(
    ("name", "is_unbounded", "is_global"),
    [("dcrnn", True, False), ("fixed_point", True, False), ("graph_net", False, True),
     ("gin", False, False), ("structural_rnn", False, False)],
)  # fmt: skip
def test_reports_depth_through_loops_and_global(name, is_unbounded, is_global):
    depth_text = get_section_rows(
        explain_program(check_file(SPECS_DIRECTORY / f"{name}.gnn")), "Depth"
    )[0][1]
    assert ("more with each" in depth_text, "entire graph" in depth_text) == (
        is_unbounded,
        is_global,
    )


def test_diagram_labels_arrows_and_merges_loop_iterations(explainer):
    text = """graph { node n { x: float[4] } edge e: n -> n }
    model M(rounds = 2) {
      global.u = zeros([4])
      h = n.x
      unused = relu(h)
      repeat rounds {
        m = softmax(h[e.src] + global.u, per = dst)
        h = pool(m, mean, to = dst) + pool(m, max, to = src)
        global.u = pool(h, std)
      }
      output y = 2 * global.u
    }"""
    assert list_arrows(explainer(text)) == {
        ("n.x", "src, per dst", "m"),
        ("global.u", "broadcast, per dst", "m"),
        ("m", "max to src, mean", "h"),
        ("h", "std", "global.u"),
        ("global.u", "", "y"),
    }
    assert len(explainer(text, rounds="20").flow) == len(explainer(text).flow) == 5


def parse_rectangles(svg):
    for group in ElementTree.fromstring(svg).iter(f"{SVG}g"):
        x, y, w, h = (int(group.find(f"{SVG}rect").get(k)) for k in ("x", "y", "width", "height"))
        yield x, y, x + w, y + h


def parse_line_segments(svg):
    for path in ElementTree.fromstring(svg).iterfind(f"{SVG}path[@fill='none']"):
        start, *steps = re.findall(r"([MHVv])([\d ]+)", path.get("d"))
        x, y = map(int, start[1].split())
        for path_command, number in ((path_command, int(number)) for path_command, number in steps):
            end_point = {"H": (number, y), "V": (x, number), "v": (x, y + number)}[path_command]
            yield (
                min(x, end_point[0]),
                min(y, end_point[1]),
                max(x, end_point[0]),
                max(y, end_point[1]),
            )
            x, y = end_point


def has_overlap(a, b):
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


@pytest.mark.parametrize("spec", sorted(SPECS_DIRECTORY.glob("*.gnn")), ids=lambda path: path.stem)
def test_no_arrow_or_box_crosses_a_box(spec):
    explanation = explain_program(check_file(spec))
    svg = render_diagram(explanation.name, explanation.flow)
    boxes = list(parse_rectangles(svg))
    assert len(boxes) == len(explanation.flow) > 1
    assert not any(has_overlap(a, b) for a, b in combinations(boxes, 2))
    lines = list(parse_line_segments(svg))
    assert lines and not any(has_overlap(line, box) for line in lines for box in boxes)


def test_compiled_model_renders_svg_and_matches_parameter_count():
    model = gnnspec.compile(SPECS_DIRECTORY / "gin.gnn")
    *groups, total = (
        int(r[2].replace(",", ""))
        for r in get_section_rows(explain_program(model.program), "Parameters")
    )
    assert sum(groups) == total == sum(weight.numel() for weight in model.parameters())
    svg_labels = {
        text.text for text in ElementTree.fromstring(model._repr_svg_()).iter(f"{SVG}text")
    }
    assert svg_labels >= {"atom", "bond", "global", "atom.element", "message", "activity"}


def test_html_page_is_self_contained_and_escapes_user_text(explainer):
    text = f'# </pre><script>\n{GRAPH}model M(note = "") {{ output y = n.x }}'
    page = render_page(explainer(text, note='"<img src=x>"'))
    assert "<svg" in page and "&lt;script&gt;" in page and "&lt;img" in page
    assert not re.search(r"<(script|img|link)|url\(", page)
    links = re.findall(r'href="([^"]*)"', page)
    assert links and all(f'id="{link.removeprefix("#")}"' in page for link in links)


@pytest.fixture
def onnx_path(tmp_path):
    (tmp_path / "mine.gnn").write_text(
        "use std.conv (GCN)\nlayer Mine(x, e) { return GCN(x, e, 2) }"
    )
    text = "use mine (Mine)\ngraph { node n { kind: class[2] } edge e: n -- n }\n"
    model = compile_text(tmp_path, text + "model M { output y = Mine(one_hot(n.kind), e) }")
    model.extra = {"encoding": {"vocabularies": {"n.kind": {"names": ["[red]a", "\x1b[2Jb"]}}}}
    path = export_model_quietly(model, tmp_path / "elsewhere/model.onnx")
    for spec in tmp_path.glob("*.gnn"):
        spec.unlink()
    return path


def test_explains_onnx_file_without_spec_files(onnx_path, explain_command):
    text = explain_command(onnx_path)
    assert text.startswith("M: model.onnx, format 3, for CPUs, untrained, model.gnn, 6 parameters")
    for fragment in ("int64 [n], a class from 0 to 1", "[red]a,  [2Jb", "2  layer Mine", "1 hop"):
        assert fragment in text
    for suffix in (".html", ".svg"):
        explain_command(onnx_path, "-o", onnx_path.with_suffix(suffix))
        assert "How values flow in M" in onnx_path.with_suffix(suffix).read_text(encoding="utf-8")


def test_explains_onnx_file_with_invalid_sources_without_writing_files(onnx_path, explain_command):
    model, outside = onnx.load(onnx_path), onnx_path.with_name("outside.gnn")
    entry = next(entry for entry in model.metadata_props if entry.key == "gnnspec")
    metadata = json.loads(entry.value)
    entry.value = json.dumps(metadata | {"sources": {"model.gnn": "model {", str(outside): ""}})
    onnx.save(model, onnx_path)
    text = explain_command(onnx_path)
    assert "does not compile" in text and "n.kind" in text and not outside.exists()
    assert "cannot render SVG" in explain_command(
        onnx_path, "-o", onnx_path.with_suffix(".svg"), status=1
    )


def test_reports_invalid_arguments(onnx_path, explain_command, tmp_path):
    assert ".html or .svg" in explain_command(onnx_path, "-o", tmp_path / "a.png", status=1)
    assert "--set cannot" in explain_command(onnx_path, "--set", "a=1", status=1)
    assert "is not a run" in explain_command(tmp_path, status=1)
    assert "has no model" in explain_command(SPECS_DIRECTORY / "std/conv.gnn", status=1)
    onnx_path.write_bytes(onnx_path.read_bytes()[:500])
    assert "truncated" in explain_command(onnx_path, status=1)


MATRIX_PER_EDGE = """graph { node n { x: float[64] } edge e: n -> n { kind: class[9] } }
model Relations {
  w = param([9, 64, 64])[e.kind]
  m = ACTIVATION(w * n.x[e.dst])
  output y = pool(m @ n.x[e.src], sum, to = dst)
}
"""


def test_memory_estimate_scales_with_specified_graph_size(tmp_path, explain_command):
    (path := tmp_path / "model.gnn").write_text(MATRIX_PER_EDGE.replace("ACTIVATION", "tanh"))
    text = explain_command(path, "--size", "e=2,000,000", "--size", "n=1000")
    assert re.search(r"4 +m .* 32.8 GB", text)  # 2e6 * 64 * 64 * 4 bytes.
    assert re.search(r"5 +y .* 256 kB", text)
    assert re.search(r"4 +66 GB .*oversized", text)
    assert "no set `edges`" in explain_command(path, "--size", "edges=5", status=1)
    assert "positive count" in explain_command(path, "--size", "e=0", status=1)


@pytest.mark.parametrize("text", [MATRIX_PER_EDGE.replace("ACTIVATION", "identity"), EDGE_CONV])
def test_unmaterialized_value_is_not_reported_as_oversized(explainer, text):
    rows = get_section_rows(explainer(text), "Memory")
    assert rows
    assert not any("oversized" in row[2] or "GB" in row[1] for row in rows)


@pytest.mark.parametrize("name", ["figure.svg", "page.html"])
def test_output_overwrites_only_generated_explanation_files(tmp_path, explain_command, name):
    (spec := tmp_path / "model.gnn").write_text(EDGE_CONV)
    (output := tmp_path / name).write_text("my notes")
    assert "--overwrite" in explain_command(spec, "-o", output, status=1)
    assert output.read_text() == "my notes"
    for options in (["--overwrite"], []):
        assert "wrote" in explain_command(spec, "-o", output, *options)
