"""A selection's rows on their first two principal components."""

from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure

from actdb._util.errors import Error, check_count
from actdb.query.scan.tiles import gather
from actdb.query.select.rowset import RowSet
from actdb.query.selection import Selection
from actdb.reports.figures import PALETTE, PathLike, add_legend, check_picture_path, drawing, short_text
from actdb.reports.plots import distinct
from actdb.store.format.columns import kind_of

_ROWS_AT_ONCE = 1024
_GREY = "#cccccc"


def scatter(rows: RowSet, color: str | None, limit: int, path: PathLike) -> Figure:
    check_count("limit", limit)
    check_picture_path(path)
    # Rows are drawn in an arbitrary order, so that no colour always lies on top.
    sample = rows.session.fetch(f"FROM ({rows.select([color or 'NULL'])}) ORDER BY hash(_row, _array) LIMIT {limit}")
    if pa.types.is_nested(sample["c0"].type):
        raise Error(
            f"color {color!r} holds {kind_of(sample['c0'].type)} values. Give one class or number for each row."
        )
    pca = Selection(rows).pca(2)
    handles = rows.handles_in(sample)
    blocks = (handles[start : start + _ROWS_AT_ONCE] for start in range(0, len(handles), _ROWS_AT_ONCE))
    points = np.vstack([pca.transform(gather(block, rows.width)) for block in blocks])
    values = sample["c0"].to_pylist()
    counts = sorted(sample["c0"].value_counts().to_pylist(), key=lambda found: -found["counts"])
    x, y = points.T
    style: dict[str, Any] = {
        "s": float(np.clip(8000 / len(points), 2, 14)),
        "linewidths": 0,
        "alpha": 0.75,
        "rasterized": True,
    }
    with drawing(path, size=(5.2, 3.8)) as (figure, (axes,)):
        if kind_of(sample["c0"].type) in ("integer", "float") and len(counts) > len(PALETTE):
            numbers = np.array(values, float)
            axes.scatter(x[np.isnan(numbers)], y[np.isnan(numbers)], color="0.8", **style)
            figure.colorbar(axes.scatter(x, y, c=numbers, cmap="viridis", **style), label=color)
        else:
            common = distinct(counts[: len(PALETTE)], "values")
            colours = dict(zip(common, PALETTE, strict=False))
            axes.scatter(x, y, c=[colours.get(value, _GREY) for value in values], **style)
            entries = [(short_text(value), colour) for value, colour in colours.items()]
            if len(counts) > len(common):
                entries.append(("others", _GREY))
            if color:
                marks = [axes.scatter([], [], color=colour, s=20) for _, colour in entries]
                add_legend(figure, marks, [name for name, _ in entries], title=short_text(color))
        xlabel, ylabel = (
            f"PC {i + 1} ({share:.0%} of variance)" for i, share in enumerate(pca.explained_variance_ratio)
        )
        axes.set(xlabel=xlabel, ylabel=ylabel)
    return figure
