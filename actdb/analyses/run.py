"""Choosing an analysis by its name, and running it."""

from collections.abc import Callable
from typing import Any, cast

import pyarrow as pa

from actdb._util.errors import Error, check_choice
from actdb._util.options import build_options
from actdb._util.spelling import option
from actdb.analyses.options import ANALYSES, SCORE_COLUMNS, LensOptions
from actdb.probes.tables import Line
from actdb.query.select.rowset import RowSet

_OTHER_COLUMNS = ("n_rows", "n_distinct", "held_out", "update_held_out", "chance", "from_layer")


def analyze(rows: RowSet, analysis: str, given: dict[str, Any]) -> tuple[list[str], pa.Table, list[Line]]:
    """The `by` columns, and a line for each run, site, layer and group. The lens of one prompt also has its tokens'."""
    check_choice("analysis", analysis, ANALYSES)
    options = build_options(ANALYSES[analysis][0], given)
    reserved = (analysis, *SCORE_COLUMNS.get(analysis, ()), *_OTHER_COLUMNS)
    for name in options.by:
        if name in reserved:
            raise Error(
                f"The report has a column {name!r} of its own. Write yours in {option('by')} as an expression: ({name})"
            )
    if analysis != "attention":  # whose runs need have kept no vectors
        rows.require_rows()
    cells: list[Line] = []
    if analysis == "lens":
        from actdb.analyses.lens import lens

        lines, cells = lens(rows, cast(LensOptions, options))
    else:
        lines = _implementation(analysis)(rows, options)
    return list(options.by), pa.Table.from_pylist(lines), cells


def _implementation(analysis: str) -> Callable[[RowSet, Any], list[Line]]:
    """Imported on demand, since only some need transformers, which is slow to import."""
    if analysis == "direct":
        from actdb.analyses.direct import direct

        return direct
    if analysis == "attention":
        from actdb.analyses.heads import head_scores

        return head_scores
    if analysis == "contextualization":
        from actdb.analyses.context import contextualization

        return contextualization
    from actdb.analyses.geometry import anisotropy, dimension
    from actdb.analyses.linearity import linearity, nonlinearity

    found: dict[str, Callable[[RowSet, Any], list[Line]]]
    found = {"linearity": linearity, "nonlinearity": nonlinearity, "anisotropy": anisotropy, "dimension": dimension}
    return found[analysis]
