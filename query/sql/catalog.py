"""The views that actdb keeps in DuckDB. Before each query they are made anew, of just what that query needs.

A view's definition never changes: it reads its SQL from a variable. Each connection has its own variables, and no
transaction hides or undoes them. So users' views, prepared statements and lazy relations all follow, and a query on
one thread cannot change what a query on another sees.
"""

import itertools
import re
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import duckdb
import pyarrow as pa

from actdb.query.sql import feature_views, output_views, sweep_views, views
from actdb.query.sql.audits import audits
from actdb.query.sql.column_types import FileTypes
from actdb.query.sql.connections import YIELDING_SCHEMA, Connection, Connections
from actdb.query.sql.definitions import Definitions, Statement
from actdb.query.sql.errors import translating_errors
from actdb.query.sql.needs import Need, about
from actdb.query.sql.quoting import inline_table
from actdb.query.sql.scope import CONNECTION_VARIABLE
from actdb.query.sql.snapshot import Snapshot
from actdb.query.sql.syntax import Node, joined, nodes
from actdb.store.format.records import Run


@dataclass(frozen=True)
class _View:
    sql: Callable[[Snapshot, views.Wanted], str]
    of_runs: tuple[str, ...] = ("run",)  # the columns that have one value for all lines of a run


# These came after users could have tables of the same names, so they lie in a schema that is searched last.
_LATER_VIEWS = {
    "features": _View(feature_views.features),
    "feature_stats": _View(feature_views.feature_stats),
    "feature_sets": _View(feature_views.feature_sets),
    "dictionaries": _View(feature_views.dictionaries),
    "attention": _View(output_views.attention),
    "estimates": _View(sweep_views.estimates),
}
YIELDING_VIEWS = tuple(_LATER_VIEWS)
_VIEWS = {
    "runs": _View(views.runs),
    "prompts": _View(views.prompts, ("dataset",)),
    "tokens": _View(views.tokens, ("run", "dataset")),
    "activations": _View(views.activations, views.OF_ARRAYS),
    "vectors": _View(output_views.vectors, ()),
    "measures": _View(output_views.measures),
    "pooled_scores": _View(output_views.pooled_scores),
    "scores": _View(output_views.scores),
    "predictions": _View(output_views.predictions),
    "generations": _View(output_views.generations),
    "sweeps": _View(sweep_views.sweeps),
    "skipped_prompts": _View(output_views.skipped_prompts),
    "audits": _View(audits),
    **_LATER_VIEWS,
}
VIEW_NAMES = tuple(_VIEWS)
_VARIABLE = "_actdb_views"  # a list of each view's SQL. A view that was not made ready is NULL there, and fails
_MAY_DEFINE = re.compile(r"\b(view|macro|function|prepare|rollback|abort|commit|import|attach)\b", re.IGNORECASE)
# A macro's parameter can hide a column, so its body is marked, and then is not taken for a query.
_DEFINITIONS = f"""
    SELECT view_name, sql FROM duckdb_views() WHERE NOT internal AND '{_VARIABLE}' NOT IN sql
    UNION ALL SELECT function_name, 'MACRO ' || macro_definition FROM duckdb_functions()
        WHERE NOT internal AND '{CONNECTION_VARIABLE}' NOT IN macro_definition
    UNION ALL SELECT name, statement FROM duckdb_prepared_statements()"""
_MAX_REMEMBERED = 256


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
        self._scope, self._parser = connections.scope, connections.parser
        self._lock = threading.RLock()
        self._table_numbers = itertools.count()
        self._garbage: list[str] = []  # names of tables that nothing uses any more
        self._state: object = None  # the store's, at the last snapshot
        self._unsealed: list[Run] = []
        self._snapshot: Snapshot | None = None
        # What was worked out from a snapshot: which runs meet a condition, and the SQL of views.
        self._remembered: weakref.WeakKeyDictionary[Snapshot, dict[object, Any]] = weakref.WeakKeyDictionary()
        self._definitions = Definitions(self._parser, _VIEWS)
        with connections.query_on_cursor() as cursor:
            cursor.execute(f"SET VARIABLE {_VARIABLE} = {['SELECT 1'] * len(_VIEWS)}")
            for i, name in enumerate(_VIEWS, 1):
                schema = YIELDING_SCHEMA if name in YIELDING_VIEWS else "main"
                cursor.execute(f"CREATE VIEW {schema}.{name} AS FROM query(getvariable('{_VARIABLE}')[{i}])")

    def current(self) -> Snapshot:
        """The store as it is now."""
        with self._lock, translating_errors(self._scope.store):
            self.connections.check_open()
            state = self._scope.store.state(self._unsealed)
            if self._snapshot is None or state != self._state:
                if self._scope.files:
                    self._scope.files.forget()
                snapshot = Snapshot(self._scope.store, FileTypes(self.connections.query_on_cursor))
                self._unsealed = [
                    run
                    for run in (*snapshot.runs, *snapshot.contents.attached.values())
                    if run.id not in snapshot.sealed
                ]
                self._scope.follow(snapshot.runs, snapshot.committed)
                self._snapshot, self._state = snapshot, state
            return self._snapshot

    def prepare(self, connection: Connection, statements: Iterable[Statement], *, all_columns: bool = False) -> None:
        """Make ready the views that some statements need. Call it inside the `query` block that runs them."""
        needs = self._definitions.needs_by_view(statements)
        sees_all = needs is None
        if needs is None:
            needs = {name: [(Need(name), None)] for name in _VIEWS}
        if not needs:
            return
        # The view of vectors lists files, which may have been saved anew.
        snapshot = self.current() if self._snapshot is None or "vectors" in needs else self._snapshot
        ready = [
            self._view_sql(connection, snapshot, name, needs[name], all_columns) if name in needs else None
            for name in _VIEWS
        ]
        connection.set_variable(_VARIABLE, ready)
        for name in _VIEWS if sees_all else ():
            with suppress(duckdb.Error):  # DuckDB lists the columns that a view had when it was last bound
                connection.raw.sql(f"FROM {name}")

    def note_statement(self, text: str, relations: Iterable[Statement] = ()) -> None:
        """Take note of a statement other than a query, which the main connection has run, reading these relations."""
        with self._lock:
            self._remembered.clear()  # a setting may have changed what a condition means
        if _MAY_DEFINE.search(text):
            self._definitions.renew(self.connections.main.raw.sql(_DEFINITIONS).fetchall(), relations)

    def meeting(
        self, connection: Connection, snapshot: Snapshot, conditions: list[Node], params: Any, *, of_arrays: bool
    ) -> list[Any] | None:
        """The ids of the arrays or runs that meet conditions on their own columns. None if those cannot be tried."""
        if not conditions:
            return None
        condition = joined("AND", conditions)
        values = dict(enumerate(params, 1)) if isinstance(params, list) else params or {}
        by_name = {str(name).lower(): value for name, value in values.items()}
        used = {node["identifier"].lower() for node in nodes(condition) if node.get("class") == "PARAMETER"}
        if not used <= by_name.keys():
            return None
        given = {name: by_name[name] for name in sorted(used)}
        text = self._parser.expression_text(condition)

        def try_condition() -> list[Any] | None:
            names = {node["column_names"][0].lower() for node in nodes(condition) if node.get("class") == "COLUMN_REF"}
            if of_arrays:
                table = {name: views.array_column(snapshot, name) for name in names}
                table["the id"] = "BIGINT", list(snapshot.arrays)
            else:
                table = {name: views.run_column(snapshot, snapshot.runs, name) for name in names}
                table["the id"] = "VARCHAR", [run.id for run in snapshot.runs]
            query = f'SELECT "the id" FROM {inline_table(table)} WHERE {text}'
            try:
                return [key for (key,) in connection.raw.execute(query, given or None).fetchall()]
            except (duckdb.ProgrammingError, duckdb.DataError):
                return None  # if the condition is at fault, the query itself will say so

        key = (connection is self.connections.main, of_arrays, text, repr(given))
        ids: list[Any] | None = self._remember(snapshot, key, try_condition)
        return ids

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

    def _view_sql(
        self, connection: Connection, snapshot: Snapshot, name: str, needs: list[tuple[Need, Any]], all_columns: bool
    ) -> str:
        named = [need.columns for need, _ in needs if need.columns is not None]
        wanted = None if all_columns or len(named) < len(needs) else frozenset().union(*named)
        narrowed = self._narrowed(connection, snapshot, name, needs)
        key = None if narrowed is snapshot else (tuple(narrowed.arrays), tuple(run.id for run in narrowed.runs))
        return str(self._remember(snapshot, (name, wanted, key), lambda: _VIEWS[name].sql(narrowed, wanted)))

    def _narrowed(
        self, connection: Connection, snapshot: Snapshot, view: str, needs: list[tuple[Need, Any]]
    ) -> Snapshot:
        """The runs or arrays that any of some needs leaves. Each is given with the parameters of its statement."""
        of_arrays = view == "activations"
        if len(snapshot.arrays if of_arrays else snapshot.runs) < 2:
            return snapshot
        columns = {*_VIEWS[view].of_runs, *(snapshot.tags if of_arrays else ())}
        kept = set()
        for need, params in needs:
            conditions = about(need.conditions, columns.__contains__)
            ids = self.meeting(connection, snapshot, conditions, params, of_arrays=of_arrays)
            if ids is None:
                return snapshot
            kept.update(ids)
        return snapshot.only_arrays(kept) if of_arrays else snapshot.only(kept)

    def _remember(self, snapshot: Snapshot, key: object, work_out: Callable[[], Any]) -> Any:
        with self._lock:
            if len(self._remembered.get(snapshot, ())) > _MAX_REMEMBERED:
                del self._remembered[snapshot]
            remembered = self._remembered.setdefault(snapshot, {})
        if key not in remembered:
            remembered[key] = work_out()
        return remembered[key]
