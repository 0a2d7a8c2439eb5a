"""The views and tables that actdb keeps in DuckDB, brought up to date whenever the store has changed."""

import itertools
import weakref
from collections.abc import Callable

import duckdb
import pyarrow as pa

from actdb.query.sql.audits import audits_table
from actdb.query.sql.connections import Connections
from actdb.query.sql.errors import translating_errors
from actdb.query.sql.output_views import output_views
from actdb.query.sql.views import Snapshot
from actdb.store.format.records import Run


class Table:
    """A table in DuckDB that lasts as long as this object. It formats as its name."""

    def __init__(self, name: str, garbage: list[str]) -> None:
        self._name = name
        # The table is only marked here, and dropped later, since the collector may run in the middle of a query.
        weakref.finalize(self, garbage.append, name)

    def __str__(self) -> str:
        return self._name


class Catalog:
    """Holds the latest snapshot, and takes another when `Store.state` differs from what it was then."""

    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self._scope = connections.scope
        # With the main connection's lock, no query of the user's can meet some views old and others new.
        self._lock = connections.main.lock
        self._table_numbers = itertools.count()
        self._garbage: list[str] = []  # names of tables that nothing uses any more
        self._state: object = None  # the store's, at the last snapshot
        self._unsealed: list[Run] = []
        self._current: tuple[Snapshot, Table] | None = None
        self._view_tables: dict[str, Table] = {}  # kept alive for the views that read them
        self._deferred: dict[str, Callable[[], str]] = {}  # views that are built only once a query names them

    def current(self, query: str = "") -> tuple[Snapshot, Table]:
        """The store as it is now, and its table of arrays. All views that the query names are ready afterwards."""
        with self._lock, translating_errors(self._scope.store):
            self.connections.check_open()
            state = self._scope.store.state(self._unsealed)
            if self._current is None or state != self._state:
                self._current = self._take_snapshot()
                self._state = state
            self._build_deferred(query)
            return self._current

    def prepare(self, query: str) -> None:
        """Ready the views for a relation that was made earlier, and is about to run."""
        if "vectors" in query.lower():
            self.current(query)  # that view lists files, which may have been saved anew
        else:
            self._build_deferred(query)  # a snapshot taken since then has put them off again

    def _build_deferred(self, query: str) -> None:
        with self._lock:
            for name in [name for name in self._deferred if name in query.lower()]:
                with self.connections.query_on_cursor() as cursor:
                    cursor.execute(f"CREATE OR REPLACE VIEW {name} AS {self._deferred[name]()}")
                del self._deferred[name]

    def new_table(self) -> Table:
        """A name for a table that the caller will create."""
        with self._lock:
            while self._garbage:
                with self.connections.query_on_cursor() as cursor:
                    cursor.execute(f"DROP TABLE IF EXISTS {self._garbage.pop()}")
            return Table(f"_actdb.t{next(self._table_numbers)}", self._garbage)

    def table_from_arrow(self, source: pa.Table) -> Table:
        table = self.new_table()
        with self.connections.query_on_cursor() as cursor:
            cursor.from_arrow(source).create(str(table))
        return table

    def _take_snapshot(self) -> tuple[Snapshot, Table]:
        if self._scope.files:
            self._scope.files.forget()
        snapshot = Snapshot(self._scope.store)
        self._unsealed = [run for run in snapshot.runs if run.id not in snapshot.sealed]
        self._scope.stored_arrays.follow(snapshot.store, snapshot.runs)
        arrays = self.table_from_arrow(snapshot.arrays_table())
        runs = self.table_from_arrow(snapshot.runs_table())
        self._view_tables = {"arrays": arrays, "runs": runs}
        builders: dict[str, Callable[[], str]] = {
            "runs": lambda: snapshot.runs_view(str(runs)),
            "prompts": lambda: snapshot.prompts(str(runs)),
            "tokens": lambda: snapshot.tokens(str(runs)),
            "activations": lambda: snapshot.activations(str(arrays)),
            "vectors": snapshot.vectors,
            "measures": snapshot.measures,
            **output_views(snapshot, str(runs)),
        }
        self._deferred = {"audits": lambda: self._audits_view(snapshot)}
        with self.connections.query_on_cursor() as cursor:
            cursor.execute("DROP VIEW IF EXISTS audits")
            for name, build in builders.items():
                try:
                    cursor.execute(f"CREATE OR REPLACE VIEW {name} AS {build()}")
                except duckdb.Error:
                    # A damaged file must break only the views that read it, and only when they are asked for.
                    cursor.execute(f"DROP VIEW IF EXISTS {name}")
                    self._deferred[name] = build
        return snapshot, arrays

    def _audits_view(self, snapshot: Snapshot) -> str:
        self._view_tables["audits"] = self.table_from_arrow(audits_table(snapshot))
        return f"FROM {self._view_tables['audits']}"
