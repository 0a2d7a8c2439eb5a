"""A selection's rows on their first two principal components."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, check_choice, check_count
from actdb.query.scan.handles import Handles
from actdb.query.scan.tiles import gather
from actdb.query.select.rowset import RowSet
from actdb.query.selection import Selection
from actdb.reports.canvas import Output
from actdb.reports.colours import PALETTE
from actdb.reports.figures import DIVERGING, add_colour_bar, add_legend, drawing, short_text
from actdb.reports.plots import distinct
from actdb.store.format.columns import kind_of

_ROWS_AT_ONCE = 1024
_GREY = "#cccccc"
_MARKERS = "o^s"  # a class has a colour and a shape, since few colours can be told apart
_FAR = 4  # times the median distance from the centre
_MOST_OUTLIERS = 0.25  # a larger share of the rows is a cluster
_FENCE = 2  # on the map: times the range of the middle 90%, beyond that range


@dataclass(frozen=True)
class RowMap:
    """Some rows of a selection, drawn at random. `lines` has the colour as `c0`, and then the other columns."""

    points: NDArray  # [rows, 2]
    lines: pa.Table
    shares: NDArray  # of the variance
    n_left_out: int

    @classmethod
    def of(cls, rows: RowSet, color: str | None, limit: int, outliers: bool, others: Sequence[str] = ()) -> "RowMap":
        check_count("limit", limit)
        check_choice("outliers", outliers, [True, False])
        rows.require_rows()
        # Rows are drawn in an arbitrary order, so that no colour always lies on top.
        selected = rows.select([color or "NULL", *others])
        lines = rows.session.fetch(f"FROM ({selected}) ORDER BY hash(_row, _array) LIMIT {limit}")
        if pa.types.is_nested(lines["c0"].type):
            raise Error(
                f"color {color!r} holds {kind_of(lines['c0'].type)} values. Give one class or number for each row."
            )
        handles = rows.handles_in(lines)
        fitted, is_kept = (rows, np.ones(len(lines), bool)) if outliers else _without_far_rows(rows, handles)
        pca = Selection(fitted).pca(2)
        points = np.vstack([pca.transform(block) for block in _blocks(handles, rows.width)])
        low, high = np.quantile(points[is_kept], [0.05, 0.95], axis=0)
        if not outliers and (high > low).all():
            is_kept &= (np.abs(points - (low + high) / 2) <= (0.5 + _FENCE) * (high - low)).all(1)
        return cls(points[is_kept], lines.filter(is_kept), pca.explained_variance_ratio, int((~is_kept).sum()))

    @property
    def note(self) -> str:
        n = self.n_left_out
        return f"{n:,} of {n + len(self.points):,} rows lie far from the rest, and are left out" if n else ""


def _blocks(handles: Handles, width: int) -> Iterator[NDArray]:
    return (gather(handles[start : start + _ROWS_AT_ONCE], width) for start in range(0, len(handles), _ROWS_AT_ONCE))


def _without_far_rows(rows: RowSet, drawn: Handles) -> tuple[RowSet, NDArray]:
    """A few huge rows, such as first tokens', would be the components. Also says which of the drawn rows are left."""
    centre = np.median(next(_blocks(drawn, rows.width)), axis=0)
    distances = np.concatenate([np.linalg.norm(block - centre, axis=1) for block in _blocks(drawn, rows.width)])
    bound = _FAR * float(np.median(distances))
    is_far = distances > bound
    is_whole = len(drawn) == rows.n_rows  # or else far rows may be among those that were not drawn
    if not bound or is_far.mean() > _MOST_OUTLIERS or (is_whole and not is_far.any()):
        return rows, np.ones(len(drawn), bool)
    return rows.where(f"distance(act, {centre.tolist()}::FLOAT[]) <= {bound}"), ~is_far


def scatter(found: RowMap, color: str | None, to: Output) -> Figure:
    column = found.lines["c0"]
    counts = sorted(column.value_counts().to_pylist(), key=lambda one: -one["counts"])
    size = float(np.clip(8000 / len(column), 2, 14))
    style: dict[str, Any] = {"s": size, "linewidths": 0, "alpha": 0.75, "rasterized": True}
    with drawing(to, size=(5.6, 4)) as (figure, (axes,)):
        if kind_of(column.type) in ("integer", "float") and len(counts) > len(PALETTE):
            _draw_numbers(axes, found.points, np.array(column.to_pylist(), float), color, style)
        else:
            _draw_classes(axes, found.points, column.to_pylist(), counts, color, style)
        xlabel, ylabel = (f"PC {i + 1} ({share:.0%} of variance)" for i, share in enumerate(found.shares))
        axes.set(xlabel=xlabel, ylabel=ylabel, title=found.note)
    return figure


def _draw_numbers(axes: Axes, points: NDArray, numbers: NDArray, label: str | None, style: dict[str, Any]) -> None:
    is_known = np.isfinite(numbers)
    known, colours = numbers[is_known], dict[str, Any](cmap="viridis")
    if len(known) and known.min() < 0 < known.max():
        colours = {"cmap": DIVERGING, "vmin": -np.abs(known).max(), "vmax": np.abs(known).max()}
        style = style | {"linewidths": 0.2, "edgecolors": "0.6"}  # or a value near 0 would not show
    x, y = points.T
    axes.scatter(x[~is_known], y[~is_known], color=_GREY, **style)
    add_colour_bar([axes], axes.scatter(x[is_known], y[is_known], c=known, **colours, **style), label)


def _draw_classes(
    axes: Axes, points: NDArray, values: list[Any], counts: list[Any], title: str | None, style: dict[str, Any]
) -> None:
    looks = [(colour, marker) for marker in _MARKERS for colour in PALETTE]
    common, other = dict(zip(distinct(counts[: len(looks)], "values"), looks, strict=False)), (_GREY, _MARKERS[0])
    colours, markers = np.array([common.get(value, other) for value in values]).T
    for marker in dict.fromkeys(markers.tolist()):
        own = markers == marker
        axes.scatter(points[own, 0], points[own, 1], c=colours[own], marker=marker, **style)
    entries = [(short_text(value), look) for value, look in common.items()]
    if len(counts) > len(common):
        entries.append(("others", other))
    if title:
        marks = [axes.scatter([], [], color=colour, marker=marker, s=20) for _, (colour, marker) in entries]
        add_legend(axes, marks, [name for name, _ in entries], title=short_text(title), outside=True)
