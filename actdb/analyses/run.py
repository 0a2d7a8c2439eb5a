"""Choosing an analysis by its name, and running it."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from actdb._util.errors import Error, check_choice
from actdb._util.options import build_options
from actdb.analyses.options import ANALYSES, SCORE_COLUMNS
from actdb.query.select.rowset import RowSet

_OTHER_COLUMNS = ("n_rows", "n_distinct", "held_out", "update_held_out", "chance", "from_layer")


def analyze(rows: RowSet, analysis: str, given: dict[str, Any]) -> tuple[list[str], pa.Table]:
    """The `by` columns, and a line for each run, site, layer and group."""
    check_choice("analysis", analysis, ANALYSES)
    options = build_options(ANALYSES[analysis][0], given)
    for name in (name for name in options.by if name in (analysis, *SCORE_COLUMNS.get(analysis, ()), *_OTHER_COLUMNS)):
        raise Error(f"The report has a column {name!r} of its own. Group by an expression of yours: by='({name})'.")
    rows.require_rows()
    return list(options.by), pa.Table.from_pylist(_implementation(analysis)(rows, options))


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
