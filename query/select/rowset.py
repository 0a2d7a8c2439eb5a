"""The SQL behind a selection. It gives the same rows every time that it runs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import duckdb
import pyarrow as pa

from actdb._util.errors import Error, first_line
from actdb._util.spelling import either
from actdb.query.scan.handles import HANDLE_TYPE, Handles, StoredArray, common_width
from actdb.query.sql.catalog import Table
from actdb.query.sql.quoting import identifier
from actdb.query.sql.session import Session
from actdb.query.sql.views import Snapshot

# A call or a subquery may be random, costly, or read something that changes, so it is evaluated just once.
_UNREPEATABLE = re.compile(r"\b(?!(in|and|or|not)\b)\w+\"?\s*\(|\b(select|from|current_\w+)\b", re.IGNORECASE)
_MANY_VALUES = re.compile(r"^\s*\*|\b(unnest|columns)\s*\(", re.IGNORECASE)


@dataclass(frozen=True)
class RowSet:
    """The rows of `activations` in one snapshot, or of a user's relation, that meet some conditions.

    Plain conditions stay as SQL text. Anything that might give other rows the next time is evaluated into a table.
    """

    session: Session
    snapshot: Snapshot
    arrays: Table  # the snapshot's table of arrays
    description: str
    relation: Table | None = None  # a user's relation, with its rows numbered in `_repeat`, since handles may repeat
    matched: Table | None = None  # the rows left by the last condition that had to be evaluated once
    conditions: tuple[str, ...] = ()  # the plain conditions after that one

    @classmethod
    def of(cls, session: Session, rows: Any, *, quiet: bool = False) -> "RowSet":
        """`rows` is a condition, a relation, an Arrow table or None. `quiet` gives no notice of incomplete runs."""
        snapshot, arrays = session.current("activations")
        if not quiet:
            session.announce(snapshot)
        found = cls(session, snapshot, arrays, "true")
        if isinstance(rows, str):
            found = replace(found.where(rows), description=rows)
        elif isinstance(rows, duckdb.DuckDBPyRelation | pa.Table):
            description = "a table" if isinstance(rows, pa.Table) else rows.sql_query()
            found = replace(found, description=description, relation=_numbered(session, session.table(rows)))
        elif rows is not None:
            raise Error(f"Cannot select from a {type(rows).__name__}. Give a SQL condition, or a relation with `act`.")
        return found._narrowed() if rows is not None and snapshot.has_several_indexes else found

    def _narrowed(self) -> "RowSet":
        """Name only the files of the runs that have rows here, so that removing another run breaks nothing."""
        snapshot = self.snapshot.only({source.values.run.id for source in self.stored_arrays})
        return replace(self, snapshot=snapshot, arrays=self.session.table(snapshot.arrays_table()))

    def where(self, condition: str) -> "RowSet":
        description = f"({self.description}) AND ({condition})"
        conditions = (*self.conditions, _checked(condition))
        result = replace(self, description=description, conditions=conditions)
        if not _UNREPEATABLE.search(condition):
            _ = result.columns  # refuses a bad condition now
            return result
        columns = "act, _repeat" if self.relation else "act"
        matched = self.session.table(f"SELECT {columns} FROM ({result.source})")
        return replace(result, matched=matched, conditions=())

    @cached_property
    def source(self) -> str:
        """A query for every column. A user's relation comes first, and `activations` fills in the rest."""
        arrays = str(self.arrays)
        if table := self.relation or self.matched:
            arrays = f"(FROM {arrays} WHERE array_id IN (SELECT act.array FROM {table}))"  # so other files are skipped
        source = self.snapshot.activations(arrays)
        if self.relation:
            own = {name.lower() for name in self._names_in(f"FROM {self.relation}")}
            rest = "".join(f", a.{identifier(name)}" for name in self._names_in(source) if name.lower() not in own)
            source = f"SELECT t.*{rest} FROM {self.relation} t LEFT JOIN ({source}) a ON a.act = t.act"
        conditions = list(self.conditions)
        if self.matched:
            key = "_repeat" if self.relation else "act"
            conditions.insert(0, f"{key} IN (SELECT {key} FROM {self.matched})")
        return f"SELECT * FROM ({source}) activations WHERE {' AND '.join(conditions) or 'true'}"

    @property
    def handles_query(self) -> str:
        """The cheapest query that gives `act`."""
        table = self.matched or self.relation
        return f"FROM {table}" if table and not self.conditions else self.source

    @cached_property
    def columns(self) -> list[str]:
        return [name for name in self._names_in(self.source) if name not in ("act", "_repeat")]

    def _names_in(self, query: str) -> list[str]:
        return list(self.session.fetch(f"DESCRIBE {query}")["column_name"].to_pylist())

    @cached_property
    def _counts(self) -> dict[int, int]:
        """The number of rows in each array, by its id."""
        table = self.session.fetch(f"SELECT act.array, count(*) FROM ({self.handles_query}) GROUP BY 1")
        return dict(zip(*(column.to_pylist() for column in table.columns), strict=True))

    @property
    def n_rows(self) -> int:
        return sum(self._counts.values())

    @property
    def stored_arrays(self) -> list[StoredArray]:
        return [self.session.scope.stored_arrays[key] for key in sorted(self._counts)]

    @property
    def width(self) -> int:
        return common_width(self.stored_arrays)

    @cached_property
    def index(self) -> Handles:
        """The result of `read_index`, kept."""
        return self.read_index()

    def read_index(self) -> Handles:
        """Every row's handle, in order."""
        return self.handles_in(self.session.fetch(self.ordered([])))

    def require_rows(self) -> None:
        if not self.n_rows:
            remedy = "See what the store holds with: " + either("db.sql('FROM runs')", "actdb ls STORE")
            if re.search(r"\bpos\s*=\s*-\d", self.description):
                remedy = "pos counts from the start. For the last token, write: pos_from_end = 0"
            raise Error(f"No rows match {self.description!r}. {remedy}")

    def names(self, columns: str | Iterable[str] | None) -> list[str]:
        if columns is None:
            return self.columns
        return [columns] if isinstance(columns, str) else list(columns)

    def expression(self, name: str) -> str:
        return expression(name, self.columns)

    def select(self, names: list[str]) -> str:
        """A query for `_array`, `_row` and `_repeat`, then the names as `c0`, `c1`, ... Its rows are in no order."""
        values = "".join(f", {self.expression(name)} AS c{i}" for i, name in enumerate(names))
        handle = f"act.array AS _array, act.row AS _row, {'_repeat' if self.relation else 0} AS _repeat"
        return f"SELECT {handle}{values} FROM ({self.source if names else self.handles_query}) activations"

    def ordered(self, names: list[str]) -> str:
        """As `select`, without `_repeat`, and in order of run, site, layer and row."""
        order = "a.rank, s._row, s._repeat" if self.relation else "a.rank, s._row"
        ranked = f"({self.select(names)}) s LEFT JOIN {self.arrays} a ON a.array_id = s._array"
        return f"SELECT s.* EXCLUDE (_repeat) FROM {ranked} ORDER BY {order}"

    def metadata(self, names: list[str]) -> pa.Table:
        return self.session.fetch(self.ordered(names)).drop_columns(["_array", "_row"]).rename_columns(names)

    def stream(self, query: str) -> Iterator[tuple[Handles, pa.RecordBatch]]:
        for batch in self.session.stream(query):
            yield self.handles_in(batch), batch

    def handles_in(self, table: pa.Table | pa.RecordBatch, prefix: str = "") -> Handles:
        """The handles in a result's columns `_array` and `_row`, whose names may have a prefix."""
        return Handles(
            self.session.scope.stored_arrays, table[f"{prefix}_array"].to_numpy(), table[f"{prefix}_row"].to_numpy()
        )


def expression(name: str, columns: list[str]) -> str:
    """SQL for what a user typed: the quoted column if there is one of that name, or else the expression."""
    if not isinstance(name, str):
        raise Error(f"{name!r:.60} is not a column. Give a column's name or a SQL expression.")
    if name.lower() in map(str.lower, columns):
        return identifier(name)
    if _MANY_VALUES.search(name):
        raise Error(f"{name!r} does not give one value for each row. Name each column or expression.")
    return _checked(name)


def _numbered(session: Session, table: Table) -> Table:
    """Check a user's rows, and number them in `_repeat`."""
    schema = session.fetch(f"FROM {table} LIMIT 0").schema
    if not any(field.name.lower() == "act" and field.type == HANDLE_TYPE for field in schema):
        raise Error("The relation has no `act` column of handles. Select act from the activations view.")
    if len(session.fetch(f"FROM {table} WHERE act IS NULL LIMIT 1")):
        raise Error("The relation has rows whose act is NULL. Leave them out with: WHERE act IS NOT NULL")
    return session.table(f"SELECT *, row_number() OVER () AS _repeat FROM {table}")


def _checked(expression: str) -> str:
    """One expression, in brackets, where even a trailing comment cannot reach the SQL around it."""
    try:
        duckdb.SQLExpression(expression)
    except (duckdb.Error, TypeError) as error:
        raise Error(f"{expression!r:.200} is not a column or a SQL expression ({first_line(error)}).") from None
    return f"({expression}\n)"
