"""Renders `report.html`, a self-contained page with no scripts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

from gnnspec.compiler.ir.program import Program
from gnnspec.core.html import render_html_page
from gnnspec.data.dataset import Array
from gnnspec.inference.records import History, Run
from gnnspec.training.metrics import describe_metrics_below_baseline
from gnnspec.training.report import charts


@dataclass(frozen=True)
class TargetView:
    name: str
    baseline: str
    """Description of the baseline predictor."""
    split_name: str
    """Name of the split that `labels` and `predicted` come from."""
    classes: Sequence[str]
    """Class names. Empty for a regression target."""
    labels: Array
    predicted: Array
    points: Array
    """A sample of the embeddings, projected to two dimensions."""
    point_labels: Array | None


def render_report(
    program: Program, run: Run, views: Sequence[TargetView], primary_metric: str
) -> str:
    config, history = run.job, run.history
    parameter_count = sum(
        math.prod(weight.shape) for weight in program.weights.values() if weight.learned
    )
    summary_items = [
        config.spec,
        f"{parameter_count:,} parameters",
        f"seed {config.seed}",
        f"selected epoch {history.best} of {len(history.epochs)}",
        *(f"{name} = {value}" for name, value in config.overrides.items()),
    ]
    baseline_text = " ".join(
        f"For {view.name} the baseline is the {view.baseline}." for view in views
    )
    curves = _render_learning_curves(history, primary_metric, program.settings.select)
    shortfall = describe_metrics_below_baseline(run)
    warning = (
        f'<p class="card" role="alert"><strong>Warning:</strong> {escape(shortfall)}.</p>\n'
        if shortfall
        else ""
    )
    body = f"""<h1>{escape(program.name)}</h1>
{warning}<p>{escape(" · ".join(summary_items))}</p>
<h2>Metrics</h2>
<div class="card scroll">{_render_metrics_table(run)}</div>
<p>{escape(baseline_text)}</p>
<h2>Learning curves</h2>
<div class="figures">{curves}</div>
{"".join(map(_render_target_section, views))}
<h2>Spec</h2>
<pre class="card scroll">{escape(program.sources[config.spec].text)}</pre>"""
    title = f"{program.name}: training report"
    return render_html_page(title, Path(__file__).with_suffix(".css"), body)


def build_metric_rows(run: Run) -> list[list[str]]:
    """Return a header row, then each metric per split with its baseline. Empty without metrics."""
    splits = [split for split, scores in run.metrics.items() if scores]
    rows = [["", *(title for split in splits for title in (split, f"{split} baseline"))]]
    for name in dict.fromkeys(name for split in splits for name in run.metrics[split]):
        values = [
            scores[split].get(name) for split in splits for scores in (run.metrics, run.baseline)
        ]
        rows.append([name, *("-" if value is None else f"{value:.4f}" for value in values)])
    return rows if splits else []


def _render_metrics_table(run: Run) -> str:
    if not (rows := build_metric_rows(run)):
        return "The validation and test splits have no labels."
    lines = ["".join(f'<th scope="col">{title}</th>' for title in rows[0])]
    for name, *values in rows[1:]:
        cells = "".join(f"<td>{value}</td>" for value in values)
        lines.append(f'<th scope="row">{escape(name)}</th>{cells}')
    return f'<table class="metrics">{"".join(f"<tr>{line}</tr>" for line in lines)}</table>'


def _render_learning_curves(history: History, primary_metric: str, select: str | None) -> str:
    epochs = dict(enumerate(history.epochs, 1))
    selection_metrics = [
        name for name in history.epochs[-1].val if select in (name, name.split("@")[0])
    ]
    figures = []
    for metric in dict.fromkeys(["loss", primary_metric, *selection_metrics]):
        series = {"training": {n: e.loss for n, e in epochs.items()}} if metric == "loss" else {}
        if validation_values := {n: e.val[metric] for n, e in epochs.items() if metric in e.val}:
            series["validation"] = validation_values
        if series:
            chart = charts.render_curves(series, metric, history.best)
            figures.append(
                _render_figure(metric, "The dashed line marks the selected epoch.", chart)
            )
    return "".join(figures)


def _render_target_section(view: TargetView) -> str:
    figures = []
    count_text = f"{len(view.labels):,} {view.split_name} labels."
    if len(view.labels) and view.classes:
        chart = charts.render_confusion_matrix(view.labels, view.predicted, view.classes)
        note = f"{count_text} Rows are true classes; columns are predicted classes."
        figures.append(_render_figure("Confusion matrix", note, chart))
    elif len(view.labels):
        chart = charts.render_parity_plot(view.labels, view.predicted)
        figures.append(_render_figure("Predicted vs. actual", count_text, chart))
    if len(view.points):
        chart = charts.render_embedding_plot(view.points, view.point_labels, view.classes)
        note = f"The last hidden layer, for {len(view.points):,} rows."
        figures.append(_render_figure("Embeddings (PCA)", note, chart))
    return f'<h2>{escape(view.name)}</h2>\n<div class="figures">{"".join(figures)}</div>\n'


def _render_figure(title: str, note: str, chart: str) -> str:
    caption = f"<figcaption>{escape(title)}<small>{escape(note)}</small></figcaption>"
    return f"<figure>{caption}{chart}</figure>"
