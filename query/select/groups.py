"""Numbering the groups of a selection, and pairing the rows of two selections."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from actdb._util.errors import Error
from actdb.query.scan.handles import common_width
from actdb.query.select.rowset import RowSet
from actdb.query.sql.catalog import Table


class Groups:
    """The distinct values of the `by` columns, numbered in sorted order.

    `query` stands in for `rows.select_stretches(by)`, and has at least its columns. For each group, `keys` has a
    row, `counts` its number of rows, and `stored_arrays` the arrays in which those lie.
    """

    def __init__(self, rows: RowSet, by: list[str], query: str | None = None) -> None:
        query = query or rows.select_stretches(by)
        self._keys = [f"c{i}" for i in range(len(by))]
        columns = "".join(f"{key}, " for key in self._keys)
        counted = f"""
            SELECT {columns}sum(n)::BIGINT AS n, list(_array) AS arrays
            FROM (SELECT {columns}_array, sum(_length) AS n FROM ({query}) GROUP BY ALL) GROUP BY ALL"""
        order = f"ORDER BY {', '.join(self._keys)}" if by else ""
        self._table = rows.session.table(
            f"SELECT row_number() OVER ({order}) - 1 AS _group, * FROM ({counted}) WHERE n > 0"
        )
        found = rows.session.fetch(f"FROM {self._table} ORDER BY _group")
        if not len(found):
            rows.require_rows()
        self.keys: pa.Table = found.select(self._keys).rename_columns(by)
        self.counts = found["n"].to_numpy()
        self.stored_arrays = [
            [rows.session.scope.stored_arrays[key] for key in keys] for keys in found["arrays"].to_pylist()
        ]

    def __len__(self) -> int:
        return len(self.counts)

    def key(self, group: int) -> dict[str, Any]:
        return {
            name: column[group].as_py() for name, column in zip(self.keys.column_names, self.keys.columns, strict=True)
        }

    def widths(self) -> list[int]:
        return [common_width(stored_arrays) for stored_arrays in self.stored_arrays]

    def split_by_budget(self, widths: list[int], size: Callable[[int], int], budget: int) -> Iterator[range]:
        """Yield as many groups of one width at a time as the budget holds. `size(width)` is one group's bytes."""
        start = 0
        while start < len(self):
            limit = min(len(self), start + max(1, budget // size(widths[start])))
            stop = next((g for g in range(start, limit) if widths[g] != widths[start]), limit)
            yield range(start, stop)
            start = stop

    def numbered(self, query: str, wanted: range) -> str:
        """The query's rows that lie in the wanted groups, each with its `_group` and without the keys."""
        same = " AND ".join(f"s.{key} IS NOT DISTINCT FROM g.{key}" for key in self._keys) or "true"
        columns = f"s.* EXCLUDE ({', '.join(['_repeat', *self._keys])})"
        chosen = f"(FROM {self._table} WHERE _group >= {wanted.start} AND _group < {wanted.stop})"
        return f"SELECT {columns}, g._group FROM ({query}) s JOIN {chosen} g ON {same}"

    def check_counts(self, wanted: range, found: object) -> None:
        """`found` is how many rows a second reading gave for each wanted group."""
        if not np.array_equal(found, self.counts[wanted.start : wanted.stop]):  # type: ignore[arg-type]
            raise Error("The groups changed between two readings. Group by something that is not random.")


@dataclass(frozen=True)
class Pairs:
    """Two selections row against row: `rows.select(by)`, with `other_array` and `other_row` added.

    The table's `alike` says whether the two rows are of the same token of the same text.
    """

    table: Table
    other_width: int

    @classmethod
    def of(cls, rows: RowSet, other: RowSet, by: list[str]) -> "Pairs":
        """Rows pair up by prompt and position, and by layer too when `other` has several."""
        if other.session is not rows.session:
            raise Error("The two selections come from different Database objects. Make both from one.")
        rows.require_rows()
        other.require_rows()
        on = ["prompt_id", "pos", "layer"] if len(other.stored_arrays) > 1 else ["prompt_id", "pos"]
        names = [*on, "hash(text, token_id, pos_start)"]
        same = " AND ".join(f"a.c{len(by) + i} = b.c{i}" for i in range(len(on)))
        keys = "".join(f", a.c{i}" for i in range(len(by)))
        table = rows.session.table(f"""
            SELECT a._array, a._row, a._repeat{keys}, b._array AS other_array, b._row AS other_row,
                a.c{len(by) + len(on)} = b.c{len(on)} AS alike
            FROM ({rows.select([*by, *names])}) a FULL JOIN ({other.select(names)}) b ON {same}""")
        counts = rows.session.fetch(f"SELECT count(*), count(alike), count_if(NOT alike)::BIGINT FROM {table}")
        n_joined, n_paired, n_unlike = (column[0].as_py() for column in counts.columns)
        if n_joined != n_paired or n_paired != rows.n_rows:
            raise Error(
                f"The selections do not line up: their {rows.n_rows:,} and {other.n_rows:,} rows make {n_paired:,} "
                f"pairs by {', '.join(on)}. Select the same tokens on both sides."
            )
        if n_unlike:
            raise Error(
                f"The selections do not line up: {n_unlike:,} pairs differ in prompt or token. Use runs of "
                "the same prompts."
            )
        return cls(table, other.width)
