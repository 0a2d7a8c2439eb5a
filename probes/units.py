"""A unit is what a split may not part: a prompt, or a value of `group`. It is known by its hash."""

import duckdb

from actdb._util.errors import notify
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
