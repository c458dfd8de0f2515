"""Charts as inline SVG and HTML, with no scripts or network requests."""

import math
from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

from gnnspec.data.dataset import Array

_WIDTH, _HEIGHT = 480, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 16, 12, 42
_MAX_POINTS = 1500
_MAX_CLASSES = 20
# The last colour, grey, is used for "(other)" when there are more classes than colours.
_COLOURS: Sequence[str] = (
    *("#4477cc", "#cc6677", "#117733", "#ddaa33", "#88ccee"),
    *("#aa4499", "#44aa99", "#882255", "#999933", "#999999"),
)


class _Axes:
    def __init__(self, x: Array, y: Array, titles: tuple[str, str], ticks: bool = True) -> None:
        self._x, self._y, self._titles, self._ticks = (
            _compute_axis_range(x),
            _compute_axis_range(y),
            titles,
            ticks,
        )

    def convert_to_pixels(self, x: Array, y: Array) -> list[tuple[float, float]]:
        pixel_x = np.interp(x, self._x, (_LEFT, _WIDTH - _RIGHT)).round(1)
        pixel_y = np.interp(y, self._y, (_HEIGHT - _BOTTOM, _TOP)).round(1)
        return list(zip(pixel_x.tolist(), pixel_y.tolist(), strict=True))

    def render_line(self, x: Array, y: Array, attributes: str) -> str:
        points = " ".join(
            f"{pixel_x},{pixel_y}" for pixel_x, pixel_y in self.convert_to_pixels(x, y)
        )
        return f'<polyline points="{points}" {attributes}/>'

    def render_points(self, x: Array, y: Array, colour: str, radius: float) -> str:
        markers = "".join(
            f'<circle cx="{pixel_x}" cy="{pixel_y}" r="{radius}"/>'
            for pixel_x, pixel_y in self.convert_to_pixels(x, y)
        )
        return f'<g fill="{colour}">{markers}</g>'

    def render_vertical_line(self, x: float, css_class: str) -> str:
        return self.render_line(np.array([x, x]), np.array(self._y), f'class="{css_class}"')

    def render_svg(self, marks: Sequence[str], description: str) -> str:
        frame = []
        for tick in _compute_ticks(*self._x) if self._ticks else ():
            [(pixel_x, pixel_y)] = self.convert_to_pixels(np.array([tick]), np.array([self._y[0]]))
            frame.append(f'<text x="{pixel_x}" y="{pixel_y + 16}">{tick:.6g}</text>')
        for tick in _compute_ticks(*self._y) if self._ticks else ():
            [(pixel_x, pixel_y)] = self.convert_to_pixels(np.array([self._x[0]]), np.array([tick]))
            frame.append(
                self.render_line(np.array(self._x), np.array([tick, tick]), 'class="grid"')
            )
            frame.append(f'<text class="end" x="{pixel_x - 6}" y="{pixel_y + 4}">{tick:.4g}</text>')
        x_title, y_title = map(escape, self._titles)
        return (
            f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(description)}">'
            f'<rect class="grid" x="{_LEFT}" y="{_TOP}" width="{_WIDTH - _LEFT - _RIGHT}" '
            f'height="{_HEIGHT - _TOP - _BOTTOM}"/>{"".join([*frame, *marks])}'
            f'<text x="{(_WIDTH + _LEFT - _RIGHT) / 2}" y="{_HEIGHT - 6}">{x_title}</text>'
            f'<text transform="rotate(-90)" x="{(_BOTTOM - _TOP - _HEIGHT) / 2}" y="13">{y_title}'
            "</text></svg>"
        )


def render_curves(series: Mapping[str, Mapping[int, float]], title: str, best_epoch: int) -> str:
    """Each series maps epochs to values."""
    epochs = [np.array(list(values)) for values in series.values()]
    values = [np.array(list(values.values())) for values in series.values()]
    axes = _Axes(np.concatenate(epochs), np.concatenate(values), ("epoch", title))
    marks, colours = [axes.render_vertical_line(best_epoch, "guide")], {}
    for name, x, y in zip(series, epochs, values, strict=True):
        colour = colours[name] = _COLOURS[name != "training"]
        step = -(-len(x) // _MAX_POINTS) or 1
        marks.append(axes.render_line(x[::step], y[::step], f'class="curve" stroke="{colour}"'))
        marks.append(axes.render_points(x[x == best_epoch], y[x == best_epoch], colour, 4))
    return axes.render_svg(marks, f"{title} by epoch") + _render_legend(colours)


def render_parity_plot(labels: Array, predicted: Array) -> str:
    rows = np.random.default_rng(0).choice(len(labels), min(len(labels), _MAX_POINTS), False)
    all_values = np.concatenate([labels[rows], predicted[rows]])
    axes, limits = (
        _Axes(all_values, all_values, ("true", "predicted")),
        np.array(_compute_axis_range(all_values)),
    )
    diagonal = axes.render_line(limits, limits, 'class="guide"')
    markers = axes.render_points(
        labels[rows], predicted[rows], _COLOURS[0], _get_marker_radius(len(rows))
    )
    return axes.render_svg([diagonal, markers], "predicted vs. actual values")


def render_embedding_plot(points: Array, labels: Array | None, classes: Sequence[str]) -> str:
    """Render a scatter plot of `points`, coloured by class, or by quartile for numeric labels."""
    x, y = points.T
    groups, colours = {"": np.ones(len(points), bool)}, _COLOURS
    if labels is not None and classes:
        codes, names = _merge_rare_classes(
            np.nan_to_num(labels, nan=len(classes)), classes, len(_COLOURS)
        )
        groups = {name: codes == code for code, name in enumerate(names)}
    elif labels is not None and not np.isnan(labels).all():
        quantiles = np.nanquantile(labels, [0, 0.25, 0.5, 0.75, 1])
        quartile = np.where(np.isnan(labels), -1, quantiles[1:-1].searchsorted(labels))
        groups = {
            f"{quantiles[i]:.4g} to {quantiles[i + 1]:.4g}": quartile == i for i in (3, 2, 1, 0)
        }
        colours = ("#cc3311", "#ee9955", "#88bbdd", "#3366bb")
    axes = _Axes(x, y, ("first principal component", "second principal component"), ticks=False)
    legend = dict(zip(groups, colours, strict=False))
    markers = [
        axes.render_points(x[rows], y[rows], legend[n], _get_marker_radius(len(x)))
        for n, rows in groups.items()
    ]
    return axes.render_svg(markers, "PCA of the embeddings") + (
        _render_legend(legend) if len(legend) > 1 else ""
    )


def render_confusion_matrix(labels: Array, predicted: Array, classes: Sequence[str]) -> str:
    codes, names = _merge_rare_classes(np.stack([labels, predicted]), classes, _MAX_CLASSES)
    counts = np.bincount(codes[0] * len(names) + codes[1], minlength=len(names) ** 2)
    headers = [f'<span title="{escape(name)}">{escape(name)}</span>' for name in names]
    rows = [
        "<tr><th></th>" + "".join(f'<th scope="col">{header}</th>' for header in headers) + "</tr>"
    ]
    for header, row in zip(headers, counts.reshape(len(names), -1), strict=True):
        opacities = row / max(int(row.sum()), 1) * 0.6
        cells = "".join(
            f'<td style="background:rgb(68 119 204/{opacity:.2f})">{count}</td>'
            for count, opacity in zip(row, opacities, strict=True)
        )
        rows.append(f'<tr><th scope="row">{header}</th>{cells}</tr>')
    css_class = "confusion upright" if max(map(len, names)) * len(names) > 40 else "confusion"
    return f'<div class="scroll"><table class="{css_class}">{"".join(rows)}</table></div>'


def _merge_rare_classes(
    values: Array, classes: Sequence[str], max_classes: int
) -> tuple[Array, list[str]]:
    """Return codes and names for at most `max_classes` classes, merging the rarest as "(other)"."""
    codes = np.minimum(values.astype(np.int64), len(classes))
    counts = np.bincount(codes.ravel(), minlength=len(classes) + 1)
    present_classes = np.flatnonzero(counts[:-1])
    if len(present_classes) + bool(counts[-1]) > max_classes:
        present_classes = np.sort(
            present_classes[np.argsort(-counts[present_classes], kind="stable")[: max_classes - 1]]
        )
    renumbered = np.full(len(counts), len(present_classes))
    renumbered[present_classes] = np.arange(len(present_classes))
    others = ["(other)"] if counts.sum() > counts[present_classes].sum() else []
    return renumbered[codes], [*(classes[code] for code in present_classes.tolist()), *others]


def _render_legend(colours: Mapping[str, str]) -> str:
    items = (
        f'<li><i style="background:{colour}"></i>{escape(name)}</li>'
        for name, colour in colours.items()
    )
    return f'<ul class="legend">{"".join(items)}</ul>'


def _get_marker_radius(point_count: int) -> float:
    return 2.2 if point_count > 300 else 3.5


def _compute_axis_range(values: Array) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    margin = (high - low) * 0.04 or abs(low) * 0.04 or 1
    return low - margin, high + margin


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return about five tick values at round numbers between `low` and `high`."""
    unit = 10 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * size for size in (1, 2, 5, 10, 20) if (high - low) / (unit * size) <= 6)
    return [float(n * step) for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
