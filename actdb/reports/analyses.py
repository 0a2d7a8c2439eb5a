"""What `Database.analyze` returns."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from actdb.analyses.options import SCORE_COLUMNS
from actdb.probes.tables import Line
from actdb.reports.canvas import Canvas
from actdb.reports.display import as_text
from actdb.store.format.attention import HEAD_SCORES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_LINES = 20


class AnalysisReport:
    """`table` has a line for each run, site, layer and `by` group; for `direct` and `attention`, each head too."""

    _cells: Sequence[Line] = ()  # for a report that an earlier release pickled

    def __init__(self, analysis: str, by: list[str], table: pa.Table, cells: Sequence[Line] = ()) -> None:
        self.table: pa.Table = table
        self._analysis, self._by, self._cells = analysis, by, cells

    def __repr__(self) -> str:
        table = self.table
        if self._analysis == "direct" and len(table) > _SHOWN_LINES:
            top = table.take(pc.array_sort_indices(pc.abs(table["value"]), "descending")[:_SHOWN_LINES])
            return f"The {len(top)} largest shares, of {len(table):,}:\n{as_text(top)}"
        if self._analysis == "attention" and len(table) > _SHOWN_LINES:
            kinds = HEAD_SCORES[:-1]
            tops = (table.sort_by([(kind, "descending")])[: _SHOWN_LINES // len(kinds)] for kind in kinds)
            return "\n\n".join(f"Most on {kind}:\n{as_text(top)}" for kind, top in zip(kinds, tops, strict=True))
        return as_text(table)

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> "Figure":
        """Each score by layer, or by group if there is one layer. Heads make a map, and one prompt's lens a grid.

        `ax` is Matplotlib's Axes to draw in, or a list with one for each panel.
        """
        from actdb.reports import circuit_plots
        from actdb.reports.plots import distinct, panels

        lines, to = self.table.to_pylist(), Canvas(path, ax)
        varying = [
            key for key in ("layer", *self._by, "run", "site") if key in lines[0] and len(distinct(lines, key)) > 1
        ]
        if self._analysis in ("direct", "attention"):
            draw = circuit_plots.direct_maps if self._analysis == "direct" else circuit_plots.head_maps
            return draw(lines, [key for key in varying if key not in ("layer", "site")], to)
        if len({cell["pos"] for cell in self._cells}) > 1:
            return circuit_plots.lens_grid(list(self._cells), to)
        x, *series = varying or ["run"]
        scores = [name for name in SCORE_COLUMNS.get(self._analysis, [self._analysis]) if name in lines[0]]
        return panels(lines, x, scores, series, to)
