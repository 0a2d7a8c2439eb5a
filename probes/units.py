"""A unit is what a split may not part: a prompt, or a value of `group`. It is known by its hash."""

import duckdb
import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, notify
from actdb.probes.options import unit_expression
from actdb.query.select.rowset import RowSet
from actdb.query.sql import hashing


def unit_of(rows: RowSet, group: str | None) -> str:
    """SQL for each row's unit. It gives notice if a seed may no longer mean the split that it meant."""
    if group and not hashing.duckdb_agrees():
        type_ = rows.session.fetch(f"{rows.select([group])} LIMIT 0")["c0"].type
        if not hashing.is_covered(type_):
            notify(
                f"DuckDB {duckdb.__version__} hashes differently from 2.0, so this seed may split groups of type "
                f"{type_} in another way than it did there. The results are as valid. Groups that are text, integers, "
                "floats or booleans are always split alike."
            )
    return unit_expression(group and rows.expression(group), rows.columns)


def unit_or_prompt(rows: RowSet, group: str | None) -> str:
    """The same for rows that need not have the group: those count as their prompt."""
    if not group or not _has(rows, group):
        return unit_of(rows, None)
    return f"coalesce({unit_of(rows, group)}, {unit_of(rows, None)})"


def _has(rows: RowSet, expression: str) -> bool:
    try:
        rows.session.fetch(f"{rows.select([expression])} LIMIT 0")
    except Error:  # the training rows have shown that nothing else is wrong with it
        return False
    return True


def check_apart(rows: RowSet, test: RowSet, group: str) -> None:
    """Refuse test rows that lack the group and have a training prompt's text, since no fold is known to hold it out."""
    ungrouped = test.where(f"{test.expression(group)} IS NULL") if _has(test, group) else test
    if not ungrouped.n_rows:
        return
    if n_shared := n_shared_prompts(ungrouped, rows):
        raise Error(
            f"{n_shared:,} test prompts are training prompts too, and have no {group!r} to say which fold held them "
            "out. Leave them out, or give them that column."
        )


def n_shared_prompts(first: RowSet, second: RowSet) -> int:
    """Prompts are known by their text, less any sampled reply. Those without text are not counted."""

    def prompts(rows: RowSet) -> NDArray:
        lines = rows.select_stretches([f"CASE WHEN text IS NOT NULL THEN {unit_of(rows, None)} END"])
        return np.asarray(rows.session.fetch(f"SELECT DISTINCT c0 FROM ({lines}) WHERE c0 IS NOT NULL")["c0"])

    return len(np.intersect1d(prompts(first), prompts(second)))
