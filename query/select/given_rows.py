"""The rows of a user's relation, which is evaluated once and kept."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from actdb._util.errors import Error
from actdb.query.scan.handles import HANDLE_TYPE, is_handle_type
from actdb.query.select.pieces import Extent, Piece
from actdb.query.sql.catalog import Table
from actdb.query.sql.session import Session
from actdb.query.sql.snapshot import Snapshot

EXTENT_ROWS = 1 << 18  # rows are counted in extents of this many
_MOST_HELD_ROWS = 1 << 22


@dataclass(frozen=True, eq=False)
class KeptRelation:
    """In DuckDB, where its rows are numbered in `_repeat`, since handles may repeat."""

    table: Table
    columns: list[str]
    extents: dict[int, list[Extent]]


class HeldHandles:
    """Handles with no other column. They stay in memory, since a few rows cost less to read than a query does."""

    def __init__(self, session: Session, source: pa.Table) -> None:
        self._session, self._source, self.columns = session, source, source.column_names
        arrays, rows = (column.to_numpy() for column in source[0].flatten())
        order = np.lexsort((rows, arrays))
        keys, firsts = np.unique(arrays[order], return_index=True)
        self._rows = dict(zip(keys.tolist(), np.split(rows[order], firsts[1:]), strict=False))
        self.extents = {
            key: [
                Extent(range(int(part[0]), int(part[-1]) + 1), len(part))
                for part in np.split(own, np.flatnonzero(np.diff(own // EXTENT_ROWS)) + 1)
            ]
            for key, own in self._rows.items()
        }

    @cached_property
    def table(self) -> Table:
        return _numbered(self._session, self._source)

    def within(self, piece: Piece) -> pa.Table:
        """`_array` and `_row`, in order."""
        bounds = [piece.rows.start, piece.rows.stop]
        rows = [self._rows[key][slice(*self._rows[key].searchsorted(bounds))] for key in piece.arrays]
        return pa.table({"_array": np.repeat(piece.arrays, list(map(len, rows))), "_row": np.concatenate(rows)})


GivenRows = KeptRelation | HeldHandles


def given_rows(session: Session, snapshot: Snapshot, rows: Any) -> GivenRows:
    """`rows` is a relation or an Arrow table."""
    n_stored = sum(run.n_rows for run, _ in snapshot.arrays.values())
    if not isinstance(rows, pa.Table) and n_stored <= _MOST_HELD_ROWS and rows.columns == ["act"]:
        rows = rows.to_arrow_table()
    is_only_handles = isinstance(rows, pa.Table) and rows.schema == pa.schema({"act": HANDLE_TYPE})
    if is_only_handles and not any(column.null_count for column in rows[0].flatten()):
        return HeldHandles(session, rows)
    table = _numbered(session, rows)
    schema = session.fetch(f"FROM {table} LIMIT 0").schema
    types = [field.type for field in schema if field.name.lower() == "act"]
    if not types or not is_handle_type(types[0]):
        raise Error("The relation has no `act` column of handles. Select act from the activations view.")
    if types[0] != HANDLE_TYPE:
        table = session.table(f"SELECT * REPLACE (_handle(act) AS act) FROM {table}")
    return KeptRelation(table, schema.names[:-1], extents_in(session, f"FROM {table}"))


def _numbered(session: Session, rows: Any) -> Table:
    if isinstance(rows, pa.Table):
        return session.table(rows.append_column("_repeat", pa.array(np.arange(len(rows)))))
    return session.table(rows.project("*, row_number() OVER () AS _repeat"))


def extents_in(session: Session, query: str) -> dict[int, list[Extent]]:
    """Where the handles that a query gives lie, by the id of their array."""
    table = session.fetch(f"""
        SELECT act.array, min(act.row), max(act.row), count(*) FROM ({query})
        GROUP BY act.array, act.row // {EXTENT_ROWS} ORDER BY 2""")
    found = defaultdict(list)
    for key, first, last, n_rows in zip(*(column.to_pylist() for column in table.columns), strict=True):
        if key is None or first is None:
            raise Error("The relation has rows whose act is NULL. Leave them out with: WHERE act IS NOT NULL")
        found[key].append(Extent(range(first, last + 1), n_rows))
    return found
