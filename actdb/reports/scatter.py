"""A selection's rows on their first two principal components."""

from typing import Any

import numpy as np
import pyarrow as pa
from matplotlib.figure import Figure

from actdb._util.errors import Error, check_count
from actdb.query.scan.tiles import gather
from actdb.query.select.rowset import RowSet
from actdb.query.selection import Selection
from actdb.reports import plots
from actdb.store.format.columns import kind_of


def scatter(rows: RowSet, color: str | None, limit: int, path: plots.PathLike) -> Figure:
    check_count("limit", limit)
    plots.check_picture_path(path)
    # In an arbitrary order, so that no colour is drawn over the others.
    sample = rows.session.fetch(f"FROM ({rows.select([color or 'NULL'])}) ORDER BY hash(_row, _array) LIMIT {limit}")
    if pa.types.is_nested(sample["c0"].type):
        raise Error(
            f"color {color!r} holds {kind_of(sample['c0'].type)} values. Give one class or number for each row."
        )
    pca = Selection(rows).pca(2)
    handles = rows.handles_in(sample)
    points = np.vstack([pca.transform(gather(handles[i : i + 1024], rows.width)) for i in range(0, len(handles), 1024)])
    values = sample["c0"].to_pylist()
    counts = sorted(sample["c0"].value_counts().to_pylist(), key=lambda found: -found["counts"])
    x, y = points.T
    style: dict[str, Any] = {
        "s": float(np.clip(8000 / len(points), 2, 14)),
        "linewidths": 0,
        "alpha": 0.75,
        "rasterized": True,
    }
    with plots.drawing(path, size=(5.2, 3.8)) as (figure, (axes,)):
        if kind_of(sample["c0"].type) in ("integer", "float") and len(counts) > len(plots.PALETTE):
            numbers = np.array(values, float)
            axes.scatter(x[np.isnan(numbers)], y[np.isnan(numbers)], color="0.8", **style)
            figure.colorbar(axes.scatter(x, y, c=numbers, cmap="viridis", **style), label=color)
        else:
            common = plots.distinct(counts[: len(plots.PALETTE)], "values")
            colours = dict(zip(common, plots.PALETTE, strict=False))
            axes.scatter(x, y, c=[colours.get(value, "#cccccc") for value in values], **style)
            entries = [(plots.text(value), colour) for value, colour in colours.items()]
            entries += [("others", "#cccccc")] * (len(counts) > len(common))
            if color:
                marks = [axes.scatter([], [], color=colour, s=20) for _, colour in entries]
                figure.legend(marks, [name for name, _ in entries], title=plots.text(color), loc="outside right upper")
        xlabel, ylabel = (
            f"PC {i + 1} ({share:.0%} of variance)" for i, share in enumerate(pca.explained_variance_ratio)
        )
        axes.set(xlabel=xlabel, ylabel=ylabel)
    return figure
