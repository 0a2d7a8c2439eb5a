"""The SQL behind a selection. It gives the same rows every time that it runs."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import duckdb
import pyarrow as pa

from actdb._util.errors import Error, first_line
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
    session: Session
    snapshot: Snapshot
    arrays: Table
    description: str
    given: Table | None = None  # a user's relation, with `_repeat` to tell repeats of one handle apart
    kept: Table | None = None  # the rows left by the last condition that had to be evaluated once
    conditions: tuple[str, ...] = ()  # those after it

    @classmethod
    def of(cls, session: Session, rows: Any, *, quiet: bool = False) -> "RowSet":
        """`quiet`: the caller knows that these rows are whole, whatever other runs lack."""
        snapshot, arrays = session.current("activations")
        if not quiet:
            session.announce(snapshot)
        found = cls(session, snapshot, arrays, "true")
        if isinstance(rows, str):
            found = replace(found.where(rows), description=rows)
        elif isinstance(rows, duckdb.DuckDBPyRelation | pa.Table):
            description = "a table" if isinstance(rows, pa.Table) else rows.sql_query()
            found = replace(found, description=description, given=_numbered(session, session.table(rows)))
        elif rows is not None:
            raise Error(f"Cannot select from a {type(rows).__name__}. Give a SQL condition, or a relation with `act`.")
        return found._narrowed() if rows is not None and snapshot.has_several_indexes else found

    def _narrowed(self) -> "RowSet":
        """Name only the files of the runs that have rows here, so that removing another run breaks nothing."""
        snapshot = self.snapshot.only({source.values.run.id for source in self.sources})
        return replace(self, snapshot=snapshot, arrays=self.session.table(snapshot.arrays_table()))

    def where(self, condition: str) -> "RowSet":
        description, conditions = f"({self.description}) AND ({condition})", (*self.conditions, _checked(condition))
        result = replace(self, description=description, conditions=conditions)
        if not _UNREPEATABLE.search(condition):
            _ = result.columns  # refuses a bad condition now
            return result
        kept = self.session.table(f"SELECT act{', _repeat' * bool(self.given)} FROM ({result.source})")
        return replace(result, kept=kept, conditions=())

    @cached_property
    def source(self) -> str:
        """Every column. Those of a user's relation come first, and those of `activations` fill in the rest."""
        table, key = self.given or self.kept, "_repeat" if self.given else "act"
        touched = f"(FROM {self.arrays} WHERE array_id IN (SELECT act.array FROM {table}))" if table else self.arrays
        source = self.snapshot.activations(str(touched))
        if self.given:
            own = {name.lower() for name in self._names_in(f"FROM {self.given}")}
            rest = "".join(f", a.{identifier(name)}" for name in self._names_in(source) if name.lower() not in own)
            source = f"SELECT t.*{rest} FROM {self.given} t LEFT JOIN ({source}) a ON a.act = t.act"
        conditions = [*[f"{key} IN (SELECT {key} FROM {self.kept})"] * bool(self.kept), *self.conditions]
        return f"SELECT * FROM ({source}) activations WHERE {' AND '.join(conditions) or 'true'}"

    @property
    def handles(self) -> str:
        """`act`, at the least cost."""
        table = self.kept or self.given
        return f"FROM {table}" if table and not self.conditions else self.source

    @cached_property
    def columns(self) -> list[str]:
        return [name for name in self._names_in(self.source) if name not in ("act", "_repeat")]

    def _names_in(self, query: str) -> list[str]:
        return list(self.session.fetch(f"DESCRIBE {query}")["column_name"].to_pylist())

    @cached_property
    def _counts(self) -> dict[int, int]:
        table = self.session.fetch(f"SELECT act.array, count(*) FROM ({self.handles}) GROUP BY 1")
        return dict(zip(*(column.to_pylist() for column in table.columns), strict=True))

    @property
    def n_rows(self) -> int:
        return sum(self._counts.values())

    @property
    def sources(self) -> list[StoredArray]:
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
            remedy = "See what the store holds with: actdb ls STORE"
            if re.search(r"\bpos\s*=\s*-\d", self.description):
                remedy = "pos counts from the start. For the last token, write: pos_from_end = 0"
            raise Error(f"No rows match {self.description!r}. {remedy}")

    def names(self, columns: str | Iterable[str] | None) -> list[str]:
        return self.columns if columns is None else [columns] if isinstance(columns, str) else list(columns)

    def expression(self, name: str) -> str:
        return expression(name, self.columns)

    def select(self, names: list[str]) -> str:
        """Columns `_array`, `_row`, `_repeat`, then `c0`, `c1`, ... for the names, in no order."""
        values = "".join(f", {self.expression(name)} AS c{i}" for i, name in enumerate(names))
        handle = f"act.array AS _array, act.row AS _row, {'_repeat' if self.given else 0} AS _repeat"
        return f"SELECT {handle}{values} FROM ({self.source if names else self.handles}) activations"

    def ordered(self, names: list[str]) -> str:
        """Columns `_array`, `_row`, `c0`, ..., by run, site, layer and row."""
        order = "a.rank, s._row" + ", s._repeat" * bool(self.given)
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


def expression(name: str, columns: list[str]) -> str:
    """A column's name, however odd, or else an expression."""
    if not isinstance(name, str):
        raise Error(f"{name!r:.60} is not a column. Give a column's name or a SQL expression.")
    if name.lower() in map(str.lower, columns):
        return identifier(name)
    if _MANY_VALUES.search(name):
        raise Error(f"{name!r} does not give one value for each row. Name each column or expression.")
    return _checked(name)


def _numbered(session: Session, table: Table) -> Table:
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
