"""A `Database`'s way into DuckDB: the user's SQL, and actdb's own queries. It takes no lock on the store."""

import functools
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import duckdb
import pyarrow as pa

from actdb._util.errors import Error, notify, own_frames, parse_size
from actdb._util.machine import usable_memory
from actdb.query.sql.catalog import Catalog, Table
from actdb.query.sql.connections import Connections
from actdb.query.sql.relation import Relation, unwrapped
from actdb.query.sql.scope import Scope
from actdb.query.sql.views import Snapshot
from actdb.store.format.tables import TABLES
from actdb.store.store import Store

_MIN_MEMORY = 200 * 10**6
_ROWS_PER_BATCH = 1 << 19


def parse_memory(memory: str | int | None) -> int:
    """The memory budget in bytes. By default it is three quarters of what the process may use."""
    if memory is None:
        return usable_memory() * 3 // 4
    return parse_size("memory", memory, _MIN_MEMORY)


class Session:
    """Any thread may call any method. DuckDB gets half of `memory`, and the rest is for vectors."""

    def __init__(self, store: Store, memory: int) -> None:
        self.memory = memory
        self.scope = Scope(store)
        self._connections = Connections(self.scope, memory // 2)
        self._catalog = Catalog(self._connections)

    def check_open(self) -> None:
        self._connections.check_open()

    def close(self) -> None:
        self._connections.close()

    def current(self, query: str = "") -> tuple[Snapshot, Table]:
        """The store as it is now, and its table of arrays. All views that the query names are ready afterwards."""
        return self._catalog.current(query)

    def announce(self, snapshot: Snapshot, *, rows: bool = True) -> None:
        """Give notice of what a result will lack. `rows` says that the query reads what runs hold."""
        if rows and not snapshot.runs and not snapshot.store.exists():
            notify(
                f"There is no store at {snapshot.store.root}, so there are no rows. Check the path, or ingest first."
            )
        for fault in snapshot.contents.faults.values():
            notify(f"{fault} It is left out.")
        if not rows:
            return
        for run in snapshot.incomplete:
            notify(
                f"Run {run.name!r} is incomplete: {len(snapshot.committed[run.id]):,} of {run.layout.n_parts:,} "
                "parts are written, and queries see only those."
            )

    def sql(self, query: str, params: Any = None) -> Any:
        """The user's SQL: a lazy relation, or None for a statement that gives no rows."""
        if not isinstance(query, str) or not query.strip():
            raise Error(f"The query cannot be {query!r}. Give SQL, such as: SELECT * FROM runs")
        params = _plain_params(params)
        with self._connections.main.query(show_line=True) as connection:
            snapshot, _ = self.current(query)
            self.announce(snapshot, rows=any(view in query.lower() for view in ("activations", *TABLES)))
            self._connections.note_statement(query)
            relation = _with_users_variables(connection, query, params)
        return None if relation is None else Relation(relation, self._catalog)

    def table(self, source: str | pa.Table | duckdb.DuckDBPyRelation) -> Table:
        """Evaluate a query once, and keep its rows. It may use the user's data frames and temporary tables."""
        if isinstance(source, pa.Table):
            return self._catalog.table_from_arrow(source)
        table = self._catalog.new_table()
        with self._connections.main.query() as connection:
            if isinstance(source, str):
                _with_users_variables(connection, f"CREATE TABLE {table} AS {source}")
            else:
                unwrapped(source).create(str(table))
        return table

    def fetch(self, query: str) -> pa.Table:
        """All rows of one of actdb's own queries. It runs on a cursor, beside other queries."""
        with self._connections.query_on_cursor() as cursor:
            return cursor.sql(query).to_arrow_table()

    def stream(self, query: str, n_rows: int = _ROWS_PER_BATCH) -> Iterator[pa.RecordBatch]:
        """The same as `fetch`, in batches of `n_rows`."""
        with closing(self._connections.cursor()) as cursor:
            with cursor.query() as raw:
                stream = cursor.stream(raw.sql(query).to_arrow_reader(n_rows))
            yield from stream


def _with_users_variables(connection: duckdb.DuckDBPyConnection, query: str, params: Any = None) -> Any:
    """DuckDB finds data frames among its caller's variables, so call it from a frame that holds the user's."""
    frame = own_frames()[-1]
    variables = {**frame.f_globals, **frame.f_locals}
    named = set(re.findall(r"\w+", query)) & variables.keys()
    namespace = {name: unwrapped(variables[name]) for name in named}
    return eval("_run()", {**namespace, "_run": functools.partial(connection.sql, query, params=params)})


def _plain_params(params: Any) -> Any:
    if params is None:
        return None
    if isinstance(params, dict):
        return {name: _plain(value) for name, value in params.items()}
    if isinstance(params, list | tuple):
        return [_plain(value) for value in params]
    raise Error(f"params cannot be {params!r:.60}. Give a list for ?, or a dict for $name.")


def _plain(value: Any) -> Any:
    """DuckDB takes neither NumPy's scalars nor tensors."""
    return value.tolist() if hasattr(value, "tolist") else value
