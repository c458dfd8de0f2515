"""Draws the most important nodes and edges of an attribution, or its molecule, as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from gnnspec.data.dataset import Array
from gnnspec.data.readers.source import import_optional
from gnnspec.inference.attribution.scores import Attribution, Entry

MAX_NODES = 24
_MAX_EDGES = 60
_MAX_LABEL_LENGTH = 14
_WIDTH, _HEIGHT, _MARGIN, _RADIUS = 720, 520, 44, 13
_MAX_EDGE_LENGTH = 110
_LAYOUT_ITERATIONS = 300

NodeKey = tuple[str, Any]


@dataclass(frozen=True)
class _Layout:
    nodes: Sequence[NodeKey]
    positions: Array
    """In units of about one edge length."""
    symbols: Sequence[str] = ()
    """For a molecule, each atom's element."""
    bond_orders: dict[frozenset[Any], float] | None = None


def get_sign_class(score: float) -> str:
    return "positive" if score >= 0 else "negative"


def render_graph(attribution: Attribution) -> str:
    layout = _lay_out_molecule(attribution) or _lay_out_subgraph(attribution)
    if not layout.nodes:
        return "<p>No node or edge affects this prediction.</p>"
    positions = layout.positions - (layout.positions.min(0) + layout.positions.max(0)) / 2
    extent = np.maximum(np.ptp(positions, axis=0), 1e-9)
    scale = min(*((np.array([_WIDTH, _HEIGHT]) - 2 * _MARGIN) / extent), _MAX_EDGE_LENGTH)
    height = extent[1] * scale + 2 * _MARGIN
    points = dict(zip(layout.nodes, positions * scale + [_WIDTH / 2, height / 2], strict=True))
    edges = [
        edge_entry
        for edge_entry in attribution.edges
        if all(x in points for x in _get_endpoints(attribution, edge_entry))
    ]
    shapes = [
        _render_edge(attribution, layout, edge, points)
        for edge in reversed(edges if layout.symbols else edges[:_MAX_EDGES])
    ]
    scores = {(node["set"], node["id"]): node["signed_score"] for node in attribution.nodes}
    max_score = max(map(abs, scores.values()), default=0) or 1
    for index, (key, (x, y)) in enumerate(points.items()):
        score, center = scores.get(key, 0.0), f'cx="{x:.1f}" cy="{y:.1f}" r="{_RADIUS}"'
        label = layout.symbols[index] if layout.symbols else str(key[1])
        label = label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"
        offset = 4 if layout.symbols else _RADIUS + 13
        shapes.append(
            f"<g><title>{escape(f'{key[0]} {key[1]}: {score:+.4g}')}</title>"
            f'<circle class="node{" focus" * (key in attribution.focus)}" {center}/>'
            f'<circle class="{get_sign_class(score)}" {center} '
            f'fill-opacity="{0.85 * abs(score) / max_score:.2f}"/>'
            f'<text class="{"symbol" if layout.symbols else "label"}" x="{x:.1f}" '
            f'y="{y + offset:.1f}">{escape(label)}</text></g>'
        )
    return f'<svg role="img" viewBox="0 0 {_WIDTH} {height:.0f}">{"".join(shapes)}</svg>'


def _get_endpoints(attribution: Attribution, edge: Entry) -> tuple[NodeKey, NodeKey]:
    source_set, target_set = attribution.endpoint_sets[edge["set"]]
    return (source_set, edge["src"]), (target_set, edge["dst"])


def _render_edge(
    attribution: Attribution, layout: _Layout, edge: Entry, points: dict[NodeKey, Array]
) -> str:
    start, end = (points[key] for key in _get_endpoints(attribution, edge))
    direction = (end - start) / (np.linalg.norm(end - start) or 1)
    normal = np.array([-direction[1], direction[0]])

    def format_polyline(*vertices: Array) -> str:
        return "M" + "L".join(f"{x:.1f} {y:.1f}" for x, y in vertices)

    path = format_polyline(start, end)
    if not direction.any():
        path = f"M{start[0] - 6:.1f} {start[1] - 11:.1f}a9 9 0 1 1 12 0"
    elif edge["set"] not in attribution.undirected_sets:
        # The offset separates an edge from its reverse.
        arrowhead = end - direction * (_RADIUS + 3) + 4 * normal
        path = format_polyline(
            start + 4 * normal, arrowhead, arrowhead - 10 * direction + 6 * normal
        )
    order = (layout.bond_orders or {}).get(frozenset((edge["src"], edge["dst"])), 1)
    offsets = {1: (0,), 3: (-4, 0, 4)}.get(int(np.ceil(order)), (-2.5, 2.5))
    outline = "".join(format_polyline(start + x * normal, end + x * normal) for x in offsets)
    strength = edge["score"] / (attribution.edges[0]["score"] or 1)
    title = f"{edge['set']} {edge['src']} → {edge['dst']}: {edge['signed_score']:+.4g}"
    line_class, line = ("bond", outline) if layout.symbols else ("edge", path)
    return (
        f"<g><title>{escape(title)}</title>"
        f'<path class="{get_sign_class(edge["signed_score"])}" d="{path}" '
        f'stroke-width="{(12 if layout.symbols else 1 + 5 * strength):.1f}" '
        f'stroke-opacity="{0.8 * strength:.2f}"/>'
        f'<path class="{line_class}" d="{line}"/></g>'
    )


def _lay_out_molecule(attribution: Attribution) -> _Layout | None:
    """Return None unless the nodes are the atoms of the SMILES, numbered in its order."""
    if attribution.smiles is None or not attribution.nodes:
        return None
    molecule = import_optional("rdkit.Chem", "chem").MolFromSmiles(attribution.smiles)
    if molecule is None or molecule.GetNumAtoms() != len(attribution.nodes):
        return None
    orders = {
        frozenset((bond.GetBeginAtomIdx(), bond.GetEndAtomIdx())): bond
        for bond in molecule.GetBonds()
    }
    if {frozenset((edge["src"], edge["dst"])) for edge in attribution.edges} != orders.keys():
        return None
    import_optional("rdkit.Chem", "chem").Kekulize(molecule)
    import_optional("rdkit.Chem.rdDepictor", "chem").Compute2DCoords(molecule, bondLength=0.6)
    return _Layout(
        [(attribution.nodes[0]["set"], index) for index in range(molecule.GetNumAtoms())],
        molecule.GetConformer().GetPositions()[:, :2],
        [atom.GetSymbol() for atom in molecule.GetAtoms()],
        {endpoints: bond.GetBondTypeAsDouble() for endpoints, bond in orders.items()},
    )


def _lay_out_subgraph(attribution: Attribution) -> _Layout:
    """Position the endpoints of the top edges, then the top nodes, by stress majorization."""
    endpoints = [_get_endpoints(attribution, edge) for edge in attribution.edges]
    candidates = [
        *attribution.focus,
        *(key for pair in endpoints[: MAX_NODES // 2] for key in pair),
        *((node["set"], node["id"]) for node in attribution.nodes),
    ]
    indices = {key: i for i, key in enumerate(list(dict.fromkeys(candidates))[:MAX_NODES])}
    if (count := len(indices)) < 2:
        return _Layout(list(indices), np.zeros((count, 2)))
    distances = np.where(np.eye(count), 0, np.inf)
    for source, target in endpoints:
        if source != target and source in indices and target in indices:
            distances[indices[source], indices[target]] = 1
    distances = np.minimum(distances, distances.T)
    for intermediate in range(count):
        distances = np.minimum(
            distances, distances[:, intermediate, None] + distances[intermediate]
        )
    distances[np.isinf(distances)] = distances[np.isfinite(distances)].max() + 1
    weights = np.where(np.eye(count), 0, 1 / np.maximum(distances, 1) ** 2)
    inverse_laplacian = np.linalg.pinv(np.diag(weights.sum(1)) - weights)
    # Classical scaling starts near the optimum. The noise separates nodes with equal distances.
    centering_matrix = np.eye(count) - 1 / count
    eigenvalues, eigenvectors = np.linalg.eigh(
        -centering_matrix @ distances**2 @ centering_matrix / 2
    )
    positions = eigenvectors[:, :-3:-1] * np.sqrt(np.abs(eigenvalues[:-3:-1]))
    positions += np.random.default_rng(0).normal(0, 0.01, positions.shape)
    for _ in range(_LAYOUT_ITERATIONS):
        lengths = np.linalg.norm(positions[:, None] - positions, axis=-1)
        coefficients = weights * distances / np.maximum(lengths, 1e-9)
        positions = inverse_laplacian @ (np.diag(coefficients.sum(1)) - coefficients) @ positions
    return _Layout(list(indices), positions * max(1, np.sqrt(count) / 3))
