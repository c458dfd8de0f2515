"""Renders an attribution as a self-contained page with no scripts."""

from collections.abc import Callable
from html import escape
from pathlib import Path

from gnnspec.core.html import render_html_page
from gnnspec.inference.attribution.drawing import MAX_NODES, get_sign_class, render_graph
from gnnspec.inference.attribution.scores import Attribution, Entry

_MAX_TABLE_ROWS = 12


def render_attribution_page(attribution: Attribution) -> str:
    prediction = attribution.prediction
    title = f"Attribution for {prediction['id']}"
    summary = (
        f"Component “{prediction['component']}” of {prediction['output']} "
        f"is {prediction['value']:.4g} (log-odds for a class or a link). It is "
        f"{prediction['without_features']:.4g} with baseline features, and "
        f"{prediction['without_edges']:.4g} with no messages."
    )
    subject = attribution.smiles or (
        f"At most {MAX_NODES} nodes are drawn."
        + " The explained node is ringed." * bool(attribution.focus)
    )

    def format_edge(edge: Entry) -> str:
        arrow = "↔" if edge["set"] in attribution.undirected_sets else "→"
        return f"{edge['set']}: {edge['src']} {arrow} {edge['dst']}"

    tables = [
        _render_table("Features", attribution.features, lambda entry: str(entry["name"])),
        _render_table("Nodes", attribution.nodes, lambda node: f"{node['set']}: {node['id']}"),
        _render_table("Edges", attribution.edges, format_edge),
    ]
    body = f"""<h1>{escape(title)}</h1>
<p>{escape(summary)}</p>
{"".join(f"<p>Note: {escape(note)}.</p>" for note in attribution.notes)}
<figure>{render_graph(attribution)}
<figcaption><i class="positive"></i>raises the output <i class="negative"></i>lowers it.
{escape(subject)}</figcaption></figure>
<div class="tables">{"".join(tables)}</div>"""
    return render_html_page(title, Path(__file__).with_suffix(".css"), body)


def _render_table(title: str, entries: list[Entry], format_name: Callable[[Entry], str]) -> str:
    rows = [
        f'<tr><th scope="row">{escape(format_name(entry))}</th>'
        f'<td>{entry["signed_score"]:+.3g}</td><td class="bar">'
        f'<i class="{get_sign_class(entry["signed_score"])}" '
        f'style="width: {entry["score"] / entries[0]["score"]:.0%}"></i></td></tr>'
        for entry in entries[:_MAX_TABLE_ROWS]
        if entry["score"]
    ]
    heading = f"<h2>{title} <small>top {len(rows)} of {len(entries):,}</small></h2>"
    return f"<section>{heading}<table>{''.join(rows)}</table></section>"
