"""Choosing an analysis by its name, and running it."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from actdb._util.errors import Error, check_choice
from actdb._util.options import build_options
from actdb._util.spelling import option
from actdb.analyses.options import ANALYSES, SCORE_COLUMNS
from actdb.probes.tables import Line
from actdb.query.select.rowset import RowSet

_OTHER_COLUMNS = ("n_rows", "n_distinct", "held_out", "update_held_out", "chance", "from_layer")


def analyze(rows: RowSet, analysis: str, given: dict[str, Any]) -> tuple[list[str], pa.Table]:
    """The `by` columns, and a line for each run, site, layer and group."""
    check_choice("analysis", analysis, ANALYSES)
    options = build_options(ANALYSES[analysis][0], given)
    reserved = (analysis, *SCORE_COLUMNS.get(analysis, ()), *_OTHER_COLUMNS)
    for name in options.by:
        if name in reserved:
            raise Error(
                f"The report has a column {name!r} of its own. Write yours in {option('by')} as an expression: ({name})"
            )
    rows.require_rows()
    return list(options.by), pa.Table.from_pylist(_implementation(analysis)(rows, options))


def _implementation(analysis: str) -> Callable[[RowSet, Any], list[Line]]:
    """Imported on demand, since only two of them need transformers, which is slow to import."""
    if analysis == "lens":
        from actdb.analyses.lens import lens

        return lens
    if analysis == "contextualization":
        from actdb.analyses.context import contextualization

        return contextualization
    from actdb.analyses.geometry import anisotropy, dimension
    from actdb.analyses.linearity import linearity, nonlinearity

    found: dict[str, Callable[[RowSet, Any], list[Line]]]
    found = {"linearity": linearity, "nonlinearity": nonlinearity, "anisotropy": anisotropy, "dimension": dimension}
    return found[analysis]
