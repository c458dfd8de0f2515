import html
import json
import os
import re
import subprocess

import numpy as np

from gnnspec.training.report import charts
from tests.training.projects import make_community_project, make_ring_project

ADVERSARIAL_NAMES = (
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "a&b" + "c" * 200,
)

# Loads the report in an iframe, and prints measurements of the rendered DOM as JSON.
INSPECTOR_HTML = """\
<iframe src="run/report.html" style="width:WIDTHpx;height:900px"></iframe><pre></pre>
<script>onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const inside = (a, b) =>
    a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
  const box = (element) => element.getBoundingClientRect();
  document.querySelector("pre").textContent = JSON.stringify({
    captions: all("figcaption").map((caption) => caption.firstChild.textContent),
    active: all("script, img, link, [src], [href]").length,
    requests: frames[0].performance.getEntriesByType("resource").length,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    smallest: Math.min(...all("svg").map((svg) => box(svg).height)),
    dots: all("svg circle").length,
    stray: all("svg circle, svg text").filter((e) => !inside(box(e), box(e.closest("svg")))).length,
    classes: all(".confusion th[scope=row]").map((cell) => cell.textContent),
    counted: all(".confusion td").reduce((sum, cell) => sum + Number(cell.textContent), 0),
    metrics: all(".metrics tr").map((row) => [...row.cells].map((cell) => cell.textContent)),
  });
};</script>"""


def inspect_report(browser, root, width):
    (root / "inspector.html").write_text(INSPECTOR_HTML.replace("WIDTH", str(width)))
    flags = ["headless", "disable-gpu", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", "allow-file-access-from-files"]
    flags += ["dump-dom", f"user-data-dir={root / 'profile'}"]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *(f"--{flag}" for flag in flags), (root / "inspector.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    measurements = json.loads(html.unescape(re.search(r"<pre>(.+?)</pre>", page)[1]))
    assert (
        measurements["active"],
        measurements["requests"],
        measurements["overflow"],
        measurements["stray"],
    ) == (0, 0, 0, 0)
    assert measurements["smallest"] > 150
    return measurements


def test_classification_report_escapes_names_and_fits_narrow_viewport(tmp_path, require_tool):
    project = make_community_project(tmp_path, names=ADVERSARIAL_NAMES).edit_spec(
        "graph {", "# </pre><script>\ngraph {"
    )
    run = project.train()
    measurements = inspect_report(require_tool("chromium"), tmp_path, width=380)
    assert measurements["captions"] == [
        "loss",
        "accuracy",
        "Confusion matrix",
        "Embeddings (PCA)",
    ]
    assert measurements["classes"] == sorted(ADVERSARIAL_NAMES)
    assert measurements["counted"] == 12
    assert measurements["dots"] >= 120
    test, baseline = (f"{scores['test']['accuracy']:.4f}" for scores in (run.metrics, run.baseline))
    assert measurements["metrics"][0][3:] == ["test", "test baseline"]
    assert measurements["metrics"][1][3:] == [test, baseline]


def test_regression_report_has_expected_figures(tmp_path, require_tool):
    make_ring_project(tmp_path).train(epochs=1, select="mae")
    measurements = inspect_report(require_tool("chromium"), tmp_path, width=1200)
    assert measurements["captions"][:3] == ["loss", "rmse", "mae"]
    assert measurements["captions"][3:] == ["Predicted vs. actual", "Embeddings (PCA)"]


def test_confusion_matrix_merges_rare_classes():
    labels = np.append(np.arange(5000), [7] * 3)
    table = charts.render_confusion_matrix(
        labels, np.full(len(labels), 7), [f"c{n}" for n in range(4000)]
    )
    assert table.count('scope="row"') == 20
    assert "(other)" in table
    assert sum(map(int, re.findall(r">(\d+)</td>", table))) == len(labels)
