"""What the vector functions can reach while DuckDB runs them: the store, and the state of the query that calls."""

import itertools
import threading
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from actdb._util.errors import Error, notify
from actdb._util.machine import usable_cores, usable_memory
from actdb._util.spelling import on_command_line
from actdb.query.scan.handles import Handles, StoredArray, StoredArrays, median_norm
from actdb.query.sql.confinement import confine
from actdb.store.contents.vectors import SavedVector, load_vector
from actdb.store.format.records import Run
from actdb.store.store import Store

# DuckDB does not tell a function which query calls it. So each connection holds a number of its own in this SQL
# variable, and every call passes it along. A connection runs one query at a time, so the number names the query.
CONNECTION_VARIABLE = "_actdb_connection"


class Scope:
    """What all the queries of one session share."""

    def __init__(self, store: Store, *, confined: bool = False) -> None:
        self.store = store
        self.is_confined = confined
        self.stored_arrays = StoredArrays()
        self.runs: dict[str, Run] = {}  # by name
        self.files = store.duckdb_filesystem()
        self.connection_numbers = itertools.count()
        self._queries: weakref.WeakValueDictionary[int, QueryScope] = weakref.WeakValueDictionary()
        self._committed: Mapping[str, Collection[int]] = {}
        self._median_norms: dict[object, float] = {}
        self._side_connection: duckdb.DuckDBPyConnection | None = None
        self._side_lock = threading.Lock()

    def follow(self, runs: list[Run], committed: Mapping[str, Collection[int]]) -> None:
        """Let handles name these runs and no others. `committed` has each one's parts, by its id."""
        self.stored_arrays.follow(self.store, runs)
        self.runs, self._committed = {run.name: run for run in runs}, committed

    def median_norm(self, stored_array: StoredArray) -> float:
        run = stored_array.values.run
        parts = self._committed.get(run.id, ())
        key = (run.id, run.instance, stored_array.norm_column, len(parts))
        if key not in self._median_norms:
            self._median_norms[key] = median_norm(stored_array, parts)
        return self._median_norms[key]

    def connect(self, **config: Any) -> duckdb.DuckDBPyConnection:
        """A new in-memory database that can read the store's files."""
        limits: dict[str, Any] = {"threads": usable_cores(), "memory_limit": f"{usable_memory() // 2}B"}
        config = limits | config | {"autoinstall_known_extensions": False}
        if on_command_line():
            # These threads give the memory of a finished sort back to the system. They belong to the allocator that
            # every DuckDB in the process shares, so only the command line may start them.
            config["allocator_background_threads"] = True
        connection = duckdb.connect(config=config)
        if self.files:
            connection.register_filesystem(self.files)
        connection.execute("SET GLOBAL parquet_metadata_cache = true")
        if self.is_confined:
            confine(connection, self.store)
        # In a notebook without ipywidgets the bar is off already, and to set it is an error.
        elif connection.execute("SELECT current_setting('enable_progress_bar')").fetchall() == [(True,)]:
            connection.execute("SET enable_progress_bar = false")
        return connection

    def side_cursor(self) -> duckdb.DuckDBPyConnection:
        """A cursor for a function's own queries, since the session's threads are busy with the query that calls."""
        with self._side_lock:
            if self._side_connection is None:
                self._side_connection = self.connect(threads=1)
            return self._side_connection.cursor()

    def start_query(self, connection_number: int) -> "QueryScope":
        """The state of the next query on a connection. It is forgotten when the caller lets go of it."""
        query = QueryScope(self)
        self._queries[connection_number] = query
        return query

    def query_on(self, connection_number: int) -> "QueryScope":
        """The state of the query that a connection is running, or a fresh one if DuckDB made the connection itself."""
        return self._queries.get(connection_number) or QueryScope(self)

    def close(self) -> None:
        self.stored_arrays.clear()
        with self._side_lock:
            if self._side_connection is not None:
                self._side_connection.close()


class QueryScope:
    """What belongs to one run of one query: the saved vectors that it has read, and its notices."""

    def __init__(self, shared: Scope) -> None:
        self.shared = shared
        self.notices: list[str] = []
        self._vectors: dict[str, SavedVector] = {}

    def saved(self, name: str) -> SavedVector:
        """A vector as it was when this query first needed it, so that all rows meet the same one."""
        if name not in self._vectors:
            # If two of DuckDB's threads load it at once, the first to finish decides for both.
            self._vectors.setdefault(name, load_vector(self.shared.store, name))
        return self._vectors[name]

    def handles(self, column: pa.StructArray) -> Handles:
        arrays, rows = column.field(0), column.field(1)
        if arrays.null_count or rows.null_count:
            raise Error("An act has a NULL inside it. Take handles from the activations view.")
        return Handles(self.shared.stored_arrays, _int64_view(arrays), _int64_view(rows))

    def add_notice(self, notice: str | None) -> None:
        """Only the first is shown, so no others are kept."""
        if notice and not self.notices:
            self.notices.append(notice)

    def show_notice(self) -> None:
        """Show the first notice so far. Each batch of groups may add one, and the rest would only repeat it."""
        if self.notices:
            first = self.notices[0]
            self.notices = []
            notify(first)


def _int64_view(column: pa.Array) -> Any:
    """Quicker than `to_numpy`, which matters since this runs for every 2,048 rows of a scan."""
    return np.frombuffer(column.buffers()[1], np.int64, len(column), 8 * column.offset)
