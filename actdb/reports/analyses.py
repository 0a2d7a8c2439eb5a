"""Running an analysis, and what `Database.analyze` returns."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from actdb.analyses.options import ANALYSES
from actdb.display import as_text
from actdb.query.rowset import RowSet
from actdb.store.errors import Error, build_options, check_choice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PLOTTED = {
    "linearity": ["linearity", "update_linearity"],
    "lens": ["lens_loss", "lens_accuracy"],
    "contextualization": ["contextualization", "contextualization_per_token"],
}
_OTHER_COLUMNS = ("n_rows", "n_distinct", "held_out", "update_held_out", "chance", "from_layer")


class AnalysisReport:
    """`table` has a line for each run, site, layer and `by` group."""

    def __init__(self, analysis: str, by: list[str], table: pa.Table) -> None:
        self.table: pa.Table = table
        self._analysis, self._by = analysis, by

    def __repr__(self) -> str:
        return as_text(self.table)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Each score by layer, or by group if there is one layer."""
        from actdb.plots import distinct, panels

        lines = self.table.to_pylist()
        x, *series = [key for key in ("layer", *self._by, "run", "site") if len(distinct(lines, key)) > 1] or ["run"]
        return panels(lines, x, _PLOTTED.get(self._analysis, [self._analysis]), series, path)


def analyze(rows: RowSet, analysis: str, given: dict[str, Any]) -> AnalysisReport:
    check_choice("analysis", analysis, ANALYSES)
    options = build_options(ANALYSES[analysis][0], given)
    for name in (name for name in options.by if name in (analysis, *_PLOTTED.get(analysis, ()), *_OTHER_COLUMNS)):
        raise Error(f"The report has a column {name!r} of its own. Group by an expression of yours: by='({name})'.")
    rows.require_rows()
    return AnalysisReport(analysis, list(options.by), pa.Table.from_pylist(_implementation(analysis)(rows, options)))


def _implementation(analysis: str) -> Callable[[RowSet, Any], list[dict[str, Any]]]:
    """Only two of them need transformers."""
    if analysis == "lens":
        from actdb.analyses.lens import lens

        return lens
    if analysis == "contextualization":
        from actdb.analyses.context import contextualization

        return contextualization
    from actdb.analyses.geometry import anisotropy, dimension
    from actdb.analyses.linearity import linearity, nonlinearity

    found: dict[str, Callable[[RowSet, Any], list[dict[str, Any]]]]
    found = {"linearity": linearity, "nonlinearity": nonlinearity, "anisotropy": anisotropy, "dimension": dimension}
    return found[analysis]
