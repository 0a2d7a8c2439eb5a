"""The SQL behind a selection. It gives the same rows every time that it runs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import duckdb
import pyarrow as pa

from actdb.query.handles import HANDLE_TYPE, Handles, Source, common_width
from actdb.query.quoting import identifier
from actdb.query.session import Session, Table
from actdb.query.views import Snapshot
from actdb.store.errors import Error, first_line

# A call or a subquery may be random, costly, or read something that changes, so it is evaluated just once.
_UNREPEATABLE = re.compile(r"\b(?!(in|and|or|not)\b)\w+\"?\s*\(|\b(select|from|current_\w+)\b", re.IGNORECASE)


@dataclass(frozen=True)
class RowSet:
    session: Session
    snapshot: Snapshot
    arrays: Table
    description: str
    source: str  # every column
    handles: str  # `act`, at the least cost
    tables: tuple[Table, ...] = ()  # kept alive for the two queries above
    tiebreak: str = ""  # a column that orders repeats of one handle

    @classmethod
    def of(cls, session: Session, rows: Any) -> "RowSet":
        snapshot, arrays = session.current("activations")
        session.announce(snapshot)
        everything = snapshot.activations(str(arrays))
        whole = cls(session, snapshot, arrays, "true", everything, everything)
        if rows is None or isinstance(rows, str):
            return whole if rows is None else replace(whole.where(rows), description=rows)
        if not isinstance(rows, duckdb.DuckDBPyRelation | pa.Table):
            raise Error(f"Cannot select from a {type(rows).__name__}. Give a SQL condition, or a relation with `act`.")
        return whole._given(session.table(rows), rows.sql_query() if hasattr(rows, "sql_query") else "a table")

    def where(self, condition: str) -> "RowSet":
        description = f"({self.description}) AND ({condition})"
        source = f"SELECT * FROM ({self.source}) activations WHERE {_checked(condition)}"
        if not _UNREPEATABLE.search(condition):
            self.session.fetch(f"DESCRIBE {source}")
            return replace(self, description=description, source=source, handles=source)
        key = self.tiebreak or "act"
        kept = self.session.table(f"SELECT act{f', {key}' * bool(self.tiebreak)} FROM ({source})")
        whole = self.source if self.tiebreak else self._around(kept)
        source = f"SELECT * FROM ({whole}) WHERE {key} IN (SELECT {key} FROM {kept})"
        return replace(
            self, description=description, source=source, handles=f"FROM {kept}", tables=(*self.tables, kept)
        )

    def _given(self, table: Table, description: str) -> "RowSet":
        """A user's relation. Its own columns come first, and those of `activations` fill in the rest."""
        schema = self.session.fetch(f"FROM {table} LIMIT 0").schema
        given = {name.lower(): type_ for name, type_ in zip(schema.names, schema.types, strict=True)}
        if given.get("act") != HANDLE_TYPE:
            raise Error("The relation has no `act` column of handles. Select act from the activations view.")
        if self.session.fetch(f"FROM {table} WHERE act IS NULL LIMIT 1").num_rows:
            raise Error("The relation has rows whose act is NULL. Leave them out with: WHERE act IS NOT NULL")
        handles = f"SELECT *, rowid AS _repeat FROM {table}"
        others = "".join(f", a.{identifier(name)}" for name in self.columns if name.lower() not in given)
        source = f"SELECT t.*{others} FROM ({handles}) t LEFT JOIN ({self._around(table)}) a ON a.act = t.act"
        return RowSet(self.session, self.snapshot, self.arrays, description, source, handles, (table,), "_repeat")

    def _around(self, table: Table) -> str:
        """`activations`, for just the arrays that a table of handles touches."""
        return self.snapshot.activations(f"(FROM {self.arrays} WHERE array_id IN (SELECT act.array FROM {table}))")

    @cached_property
    def columns(self) -> list[str]:
        names = self.session.fetch(f"DESCRIBE {self.source}")["column_name"].to_pylist()
        return [name for name in names if name not in ("act", self.tiebreak)]

    @cached_property
    def _counts(self) -> dict[int, int]:
        table = self.session.fetch(f"SELECT act.array, count(*) FROM ({self.handles}) GROUP BY 1")
        return dict(zip(*(column.to_pylist() for column in table.columns), strict=True))

    @property
    def n_rows(self) -> int:
        return sum(self._counts.values())

    @property
    def sources(self) -> list[Source]:
        return [self.session.scope.sources[key] for key in sorted(self._counts)]

    @property
    def width(self) -> int:
        return common_width(self.sources)

    @cached_property
    def index(self) -> Handles:
        return self.read_index()

    def read_index(self) -> Handles:
        return self.handles_in(self.session.fetch(self.ordered([])))

    def require_rows(self) -> None:
        if not self.n_rows:
            raise Error(f"No rows match {self.description!r}. See what the store holds with: actdb ls STORE")

    def names(self, columns: str | Iterable[str] | None) -> list[str]:
        return self.columns if columns is None else [columns] if isinstance(columns, str) else list(columns)

    def expression(self, name: str) -> str:
        """A column's name, however odd, or else an expression."""
        if not isinstance(name, str):
            raise Error(f"{name!r:.60} is not a column. Give a column's name or a SQL expression.")
        return identifier(name) if name.lower() in map(str.lower, self.columns) else _checked(name)

    def select(self, names: list[str]) -> str:
        """Columns `_array`, `_row`, `_repeat`, then `c0`, `c1`, ... for the names, in no order."""
        values = "".join(f", {self.expression(name)} AS c{i}" for i, name in enumerate(names))
        handle = f"act.array AS _array, act.row AS _row, {self.tiebreak or 0} AS _repeat"
        return f"SELECT {handle}{values} FROM ({self.source if names else self.handles}) activations"

    def ordered(self, names: list[str]) -> str:
        """Columns `_array`, `_row`, `c0`, ..., by run, site, layer and row."""
        order = "a.rank, s._row" + ", s._repeat" * bool(self.tiebreak)
        ranked = f"({self.select(names)}) s LEFT JOIN {self.arrays} a ON a.array_id = s._array"
        return f"SELECT s.* EXCLUDE (_repeat) FROM {ranked} ORDER BY {order}"

    def metadata(self, names: list[str]) -> pa.Table:
        return self.session.fetch(self.ordered(names)).drop_columns(["_array", "_row"]).rename_columns(names)

    def stream(self, query: str) -> Iterator[tuple[Handles, pa.RecordBatch]]:
        for batch in self.session.stream(query):
            yield self.handles_in(batch), batch

    def handles_in(self, table: pa.Table | pa.RecordBatch, prefix: str = "") -> Handles:
        return Handles(
            self.session.scope.sources, table[f"{prefix}_array"].to_numpy(), table[f"{prefix}_row"].to_numpy()
        )


def _checked(expression: str) -> str:
    """One expression, in brackets, where even a trailing comment cannot reach the SQL around it."""
    try:
        duckdb.SQLExpression(expression)
    except duckdb.Error as error:
        raise Error(f"{expression!r:.200} is not a column or a SQL expression ({first_line(error)}).") from None
    return f"({expression}\n)"
