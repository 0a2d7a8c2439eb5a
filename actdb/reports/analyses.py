"""What `Database.analyze` returns."""

import os
from typing import TYPE_CHECKING

import pyarrow as pa

from actdb.analyses.options import SCORE_COLUMNS
from actdb.reports.display import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class AnalysisReport:
    """`table` has a line for each run, site, layer and `by` group."""

    def __init__(self, analysis: str, by: list[str], table: pa.Table) -> None:
        self.table: pa.Table = table
        self._analysis, self._by = analysis, by

    def __repr__(self) -> str:
        return as_text(self.table)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Each score by layer, or by group if there is one layer."""
        from actdb.reports.plots import distinct, panels

        lines = self.table.to_pylist()
        varying = [key for key in ("layer", *self._by, "run", "site") if len(distinct(lines, key)) > 1]
        x, *series = varying or ["run"]
        return panels(lines, x, SCORE_COLUMNS.get(self._analysis, [self._analysis]), series, path)
