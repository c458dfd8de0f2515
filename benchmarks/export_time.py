"""Times the ONNX export with its verification, for library models and many selected edge sets.

python -m benchmarks.export_time
"""

import contextlib
import io
import tempfile
from pathlib import Path

import gnnspec
from benchmarks.workloads import generate_heavy_tailed_graph, measure_min_time, render_spec

SELECTION_COUNT = 200
SELECTIONS_SPEC = f"""graph {{
  node v {{ x: float[32] }}
  edge e: v -> v {{ kind: class[{SELECTION_COUNT}] }}
}}
model Relations {{
  output y = sum([
    pass select(e, e.kind == k) {{ message linear(v.x[src], 32) aggregate mean }}
    for k in range({SELECTION_COUNT})
  ])
}}"""


def time_export(directory, text):
    (directory / "model.gnn").write_text(text, encoding="utf-8")
    model = gnnspec.compile(directory / "model.gnn")
    with contextlib.redirect_stderr(io.StringIO()):
        return measure_min_time(lambda: gnnspec.export(model, directory / "model.onnx"), 0) / 1000


def main():
    graph = generate_heavy_tailed_graph(10, 10)
    specs = {layer: render_spec(layer, graph, 64) for layer in ("GCN", "GAT", "PNA")}
    specs[f"{SELECTION_COUNT} selected edge sets"] = SELECTIONS_SPEC
    print("| Model | Export, s |\n|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for name, text in specs.items():
            print(f"| {name} | {time_export(Path(directory), text):.2f} |", flush=True)


if __name__ == "__main__":
    main()
