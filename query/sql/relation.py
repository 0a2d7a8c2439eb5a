"""The relation that `Database.sql` returns.

A DuckDB relation is lazy: it runs whenever its rows are asked for, on any thread. This wrapper makes each such call
wait for its turn on the connection, make its views ready, read saved vectors anew, and raise `actdb.Error`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import duckdb
import pyarrow as pa

from actdb.query.sql.catalog import Catalog
from actdb.query.sql.connections import Stream
from actdb.query.sql.definitions import Statement
from actdb.query.sql.rewriting import late_condition, rewritten

_READER_METHODS = ("to_arrow_reader", "arrow", "fetch_record_batch", "fetch_arrow_reader")
_STATEMENT_METHODS = ("query", "create", "to_table", "create_view", "to_view")  # these can make temporary objects
_ROWS_PER_BATCH = 1 << 14


class Relation:
    """Stands in for a `DuckDBPyRelation`, or for what its `group_by` returns.

    `statement` is its SQL. `hidden` has that of the relations that it reads as if they were data frames.
    """

    def __init__(self, relation: Any, catalog: Catalog, statement: Statement, hidden: Sequence[Statement]) -> None:
        self._relation, self._catalog = relation, catalog
        self._statement, self._hidden = statement, hidden
        self._connections = catalog.connections

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` takes this for what it wraps."""
        return type(self._relation)

    def __dir__(self) -> list[str]:
        return dir(self._relation)

    def __getattr__(self, name: str) -> Any:
        if name in _READER_METHODS:
            return functools.partial(self._reader, name)
        if callable(getattr(type(self._relation), name, None)):
            return functools.partial(self._call, name)
        value = self._run(lambda: getattr(self._relation, name))
        return self[name] if isinstance(value, duckdb.DuckDBPyRelation) else value  # a column

    # Python looks special methods up on the class, where __getattr__ does not see them.

    def __repr__(self) -> str:
        return str(self._call("__repr__"))

    def __len__(self) -> int:
        return int(self._call("__len__"))

    def __getitem__(self, name: str) -> Any:
        return self._call("__getitem__", name)

    def __contains__(self, name: str) -> bool:
        return bool(self._call("__contains__", name))

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        return self._reader("to_arrow_reader").__arrow_c_stream__()

    def iter_rows(self, batch_size: int = 1024) -> Iterator[tuple[Any, ...]]:
        """DuckDB's is a generator, so the query runs only when the first row is asked for."""
        rows = self._relation.iter_rows(batch_size)
        yield from self._run(lambda: list(islice(rows, 1)))
        # The rest are in memory now, and need no connection.
        for row in rows:
            self._connections.check_open()
            yield row

    def pl(self, *args: Any, lazy: bool = False, **kwargs: Any) -> Any:
        frame = self._call("pl", *args, lazy=lazy, **kwargs)
        if not lazy:
            return frame
        from duckdb.polars_io import duckdb_source

        # DuckDB's own lazy frame would run the bare relation. Projecting gives repeated columns distinct names.
        return duckdb_source(self.project("*"), frame.collect_schema())

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        others = [value for value in given if type(value) is Relation]
        texts = [str(value) for value in given if not isinstance(value, duckdb.DuckDBPyRelation)]
        if name in _STATEMENT_METHODS:
            for text in texts:
                self._connections.note_statement(text)
        # An argument may hold a subquery. The prefix keeps it from being read as a whole query, so its words count.
        arguments = [Statement(f"ARGUMENT {text}") for text in texts]
        hidden = [behind for relation in (self, *others) for behind in relation._hidden]

        def call() -> Any:
            keywords = {key: self._argument(name, value) for key, value in kwargs.items()}
            result = getattr(self._relation, name)(*(self._argument(name, value) for value in args), **keywords)
            if name in _STATEMENT_METHODS:
                self._catalog.note_statement(" ".join([*name.split("_"), *texts]), hidden)
            if type(result).__name__ == "GroupedRelation":
                return Relation(result, self._catalog, self._statement, hidden)
            if not isinstance(result, duckdb.DuckDBPyRelation):
                return result
            # Where two relations have parameters, DuckDB numbers them anew.
            params = None if any(other._statement.params for other in others) else self._statement.params
            statement = Statement(result.sql_query(), params)
            return Relation(result, self._catalog, statement, statements_of(self) if name == "map" else hidden)

        return self._run(call, [*statements_of(self, *others), *arguments])

    def _argument(self, method: str, value: Any) -> Any:
        if method == "filter" and isinstance(value, str):
            return late_condition(self._connections.parser, value)
        if method == "query" and isinstance(value, str):
            return rewritten(self._connections.parser, value)
        return unwrapped(value)

    def _run(self, action: Callable[[], Any], needed: Sequence[Statement] = ()) -> Any:
        with self._connections.main.query(show_line=True):
            self._catalog.prepare(self._connections.main, needed or statements_of(self))
            return action()

    def _reader(self, name: str, /, *args: Any, **kwargs: Any) -> pa.RecordBatchReader:
        def open_reader(relation: duckdb.DuckDBPyRelation) -> pa.RecordBatchReader:
            return getattr(relation, name)(*args, **kwargs)

        stream = self._run(lambda: self._stream(open_reader))
        return pa.RecordBatchReader.from_batches(stream.schema, stream)

    def _stream(self, open_reader: Callable[[duckdb.DuckDBPyRelation], pa.RecordBatchReader]) -> Stream:
        """Read on a cursor if that gives the same result, so that the main connection stays free."""
        names = [name.lower() for name in self._relation.columns]
        has_repeated_names = len(set(names)) < len(names)  # a cursor would rename them
        if self._connections.has_private_state or has_repeated_names:
            return self._connections.main.stream(open_reader(self._relation), self)
        cursor = self._connections.cursor()
        with cursor.query(show_line=True) as raw:
            self._catalog.prepare(cursor, statements_of(self))
            _actdb_relation = self._relation  # DuckDB finds this variable by its name
            return cursor.stream(open_reader(raw.sql("FROM _actdb_relation")), self)


def unwrapped(value: Any) -> Any:
    return value._relation if type(value) is Relation else value


def statements_of(*values: Any) -> list[Statement]:
    """All the SQL that runs when these relations do. Any other value has none."""
    relations = [value for value in values if type(value) is Relation]
    return [statement for relation in relations for statement in (relation._statement, *relation._hidden)]


def batches(relation: Any) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """A relation's schema, and its rows as a stream."""
    reader = relation.to_arrow_reader(_ROWS_PER_BATCH)
    return reader.schema, iter(reader)
