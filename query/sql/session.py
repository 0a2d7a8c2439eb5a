"""A `Database`'s way into DuckDB: the user's SQL, and actdb's own queries. It takes no lock on the store."""

import functools
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from typing import Any

import duckdb
import pyarrow as pa

from actdb._util.errors import Error, notify, own_frames, parse_size
from actdb._util.machine import usable_memory
from actdb._util.scratch import Scratch
from actdb.query.sql.catalog import VIEW_NAMES, YIELDING_VIEWS, Catalog, Table
from actdb.query.sql.confinement import check_only_reads
from actdb.query.sql.connections import ONE_SELECT, Connections
from actdb.query.sql.definitions import Statement
from actdb.query.sql.hashing import UDF
from actdb.query.sql.needs import about, is_about
from actdb.query.sql.relation import Relation, statements_of, unwrapped
from actdb.query.sql.rewriting import late_condition, rewritten
from actdb.query.sql.scope import Scope
from actdb.query.sql.snapshot import Snapshot
from actdb.query.sql.views import OF_ARRAYS, first_rows_of
from actdb.store.format.tables import TABLES
from actdb.store.store import Store

_MIN_MEMORY = 200 * 10**6
_ROWS_PER_BATCH = 1 << 19
_DROPS = re.compile(r"\b(drop|alter)\s+(table|view)\b", re.IGNORECASE)
_MAY_SET_PATH = re.compile(r"\buse\b|\b(re)?set\s.*\b(search_path|schema)\b", re.IGNORECASE | re.DOTALL)
_TELLING_COLUMNS = {
    "features": {"feature", "dictionary", "value"},
    "attention": {"key_pos", "weight", "entropy"},
    "estimates": {"estimate", "edit"},
}
_OF_VALUES = ("hash", UDF, "length", "abs", "round")  # more functions whose arguments alone decide them


def parse_memory(memory: str | int | None) -> int:
    """The memory budget in bytes. By default it is three quarters of what the process may use."""
    if memory is None:
        return usable_memory() * 3 // 4
    return parse_size("memory", memory, _MIN_MEMORY)


class Session:
    """Any thread may call any method. DuckDB gets half of `memory`, and the rest is for vectors."""

    def __init__(self, store: Store, memory: int, *, confined: bool = False) -> None:
        """A `confined` one opens no file outside the store."""
        self.memory = memory
        self.scope = Scope(store, confined=confined)
        self._connections = Connections(self.scope, memory // 2)
        self._catalog = Catalog(self._connections)
        self._first_rows: dict[str, Table] = {}  # by plan

    @property
    def is_closed(self) -> bool:
        return self._connections.closed

    def scratch(self) -> Scratch:
        """A temporary folder whose files even a confined session can query."""
        return Scratch(self._connections.spills.path)

    def check_open(self) -> None:
        self._connections.check_open()

    def close(self) -> None:
        self._connections.close()

    def abort(self) -> None:
        """Interrupt the running queries, and refuse any more. It does not wait, and `close` must still follow."""
        self._connections.abort()

    def share_done(self) -> float | None:
        """Of the user's running query, if DuckDB can tell. Only a confined session keeps count."""
        percent = self._connections.main.raw.query_progress()
        return percent / 100 if percent > 0 else None

    def check_only_reads(self, query: str) -> None:
        check_only_reads(self._connections.parser, query, VIEW_NAMES)

    def current(self) -> Snapshot:
        """The store as it is now."""
        return self._catalog.current()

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

    def _announce_features(self, snapshot: Snapshot) -> None:
        for run in snapshot.contents.attached.values():
            if not snapshot.is_complete(run) and (owner := snapshot.contents.runs.get(run.attached_to or "")):
                notify(
                    f"The features of {run.feature_sets[0].dictionary!r} in run {owner.name!r} are incomplete: "
                    f"{len(snapshot.committed[run.id]):,} of {run.layout.n_parts:,} parts are written, and queries see "
                    "only those. Encode the same rows again."
                )

    def sql(self, query: str, params: Any = None) -> Any:
        """The user's SQL: a lazy relation, or None for a statement that gives no rows."""
        if not isinstance(query, str) or not query.strip():
            raise Error(f"The query cannot be {query!r}. Give SQL, such as: SELECT * FROM runs")
        params = _plain_params(params)
        with self._connections.main.query(show_line=True) as connection:
            snapshot = self.current()
            self.announce(snapshot, rows=any(view in query.lower() for view in ("activations", "feature", *TABLES)))
            if "feature" in query.lower():
                self._announce_features(snapshot)
            self._connections.note_statement(query)
            # Each statement is made ready in its turn, since it may use a view that the one before has made.
            *earlier, last = _statements(connection, query)
            for text in earlier:
                relation = self._run(text, None)
                if relation is not None:
                    relation.materialize()
            return self._run(last, params)

    def _run(self, text: str, params: Any) -> Any:
        """One statement of the user's, inside a query on the main connection."""
        statement = Statement(rewritten(self._connections.parser, text), params)
        variables = _users_variables(text)
        hidden = statements_of(*variables.values())
        main = self._connections.main
        self._catalog.prepare(main, [statement, *hidden])
        try:
            relation = self._with_variables(variables, statement)
        except duckdb.BinderException:
            # Let it fail again, so that DuckDB quotes the user's own text, and can suggest any column.
            statement = Statement(text, params)
            self._catalog.prepare(main, [statement, *hidden], all_columns=True)
            relation = self._with_variables(variables, statement)
        if relation is None or not ONE_SELECT.fullmatch(text):
            self._catalog.note_statement(text, hidden)
        return None if relation is None else Relation(relation, self._catalog, statement, hidden)

    def _with_variables(self, variables: dict[str, Any], statement: Statement) -> Any:
        """DuckDB finds data frames among its caller's variables, so call it from a frame that holds the user's."""
        main, namespace = self._connections.main, {name: unwrapped(value) for name, value in variables.items()}
        run = functools.partial(main.raw.sql, statement.text, params=statement.params)
        is_users = self._means_own_table(statement.text, namespace)
        if is_users:
            main.find_yielding_views(wanted=False)
        try:
            return eval("_run()", {**namespace, "_run": run})
        finally:
            if is_users or _MAY_SET_PATH.search(statement.text):
                main.find_yielding_views(wanted=True)

    def _means_own_table(self, text: str, variables: dict[str, Any]) -> bool:
        """Whether a statement's `features`, or another of the views that yield, is the user's own.

        A view would hide a data frame of its name. Where the store has nothing for the view, the frame is meant.
        """
        if _DROPS.search(text):
            return True
        frames = [
            name for name in YIELDING_VIEWS if any(hasattr(variables.get(name), key) for key in ("shape", "schema"))
        ]
        if not frames:
            return False
        kept = {table for run in self.current().contents.all_runs.values() for table in run.tables}
        in_store = [name for name in frames if (name if name in TABLES else "features") in kept]
        for name in set(in_store) & _TELLING_COLUMNS.keys():
            columns = list(getattr(variables[name], "column_names", getattr(variables[name], "columns", ())))
            if columns and _TELLING_COLUMNS[name].isdisjoint(columns):  # so it did not come from the view
                notify(
                    f"Here `{name}` is the store's view, and not your variable. To query that, give it another name."
                )
        return not in_store

    def relation_of(self, table: pa.Table) -> Any:
        """A table as the kind of relation that `sql` gives."""
        with self._connections.main.query() as connection:
            return Relation(connection.from_arrow(table), self._catalog, Statement(""), [])

    def table(self, source: str | pa.Table | duckdb.DuckDBPyRelation) -> Table:
        """Evaluate a query once, and keep its rows. It may use the user's data frames and temporary tables."""
        if isinstance(source, pa.Table):
            return self._catalog.table_from_arrow(source)
        table = self._catalog.new_table()
        main = self._connections.main
        with main.query():
            if isinstance(source, str):
                variables = _users_variables(source)
                self._catalog.prepare(main, [Statement(source), *statements_of(*variables.values())])
                self._with_variables(variables, Statement(f"CREATE TABLE {table} AS {source}"))
            else:
                self._catalog.prepare(main, statements_of(source))
                unwrapped(source).create(str(table))
        return table

    def fetch(self, query: str) -> pa.Table:
        """All rows of one of actdb's own queries. It runs on a cursor, beside other queries."""
        with closing(self._connections.cursor()) as cursor, cursor.query() as raw:
            self._catalog.prepare(cursor, [Statement(query)])
            return raw.sql(query).to_arrow_table()

    def stream(self, query: str, n_rows: int = _ROWS_PER_BATCH) -> Iterator[pa.RecordBatch]:
        """The same as `fetch`, in batches of `n_rows`."""
        with closing(self._connections.cursor()) as cursor:
            with cursor.query() as raw:
                self._catalog.prepare(cursor, [Statement(query)])
                stream = cursor.stream(raw.sql(query).to_arrow_reader(n_rows))
            yield from stream

    def narrowed(self, snapshot: Snapshot, condition: str) -> tuple[Snapshot, bool]:
        """The arrays that may have rows that meet a condition, and whether all their rows are known to meet it."""
        of_arrays = {*OF_ARRAYS, *snapshot.tags}
        if not any(name in condition.lower() for name in of_arrays):
            return snapshot, False
        with closing(self._connections.cursor()) as cursor, cursor.query():
            tree = self._connections.parser.expression(condition)
            parts = about([tree], of_arrays.__contains__, "activations")
            ids = self._catalog.meeting(cursor, snapshot, parts, None, of_arrays=True)
        if ids is None:
            return snapshot, False
        return snapshot.only_arrays(ids), is_about(tree, of_arrays.__contains__, "activations")

    def first_rows(self, snapshot: Snapshot) -> dict[str, Table]:
        """For each plan of the snapshot's runs, the table of `first_rows_of`. It is kept: plans never change."""
        known = {plan: table for plan, table in self._first_rows.items() if plan in snapshot.contents.plans}
        for plan in {run.plan for run in snapshot.runs} - known.keys():
            known[plan] = self._catalog.new_table()
            with closing(self._connections.cursor()) as cursor, cursor.query() as raw:
                raw.execute(f"CREATE TABLE {known[plan]} AS {first_rows_of(snapshot, plan)}")
        self._first_rows = known
        return known

    def is_decided_by(self, expression: str, columns: Collection[str]) -> bool:
        """Whether these columns alone give an expression its value."""
        with closing(self._connections.cursor()) as cursor, cursor.query():
            tree = self._connections.parser.expression(expression)
        return is_about(tree, columns.__contains__, "activations", _OF_VALUES)

    def late_condition(self, condition: str) -> str:
        """A condition in which vector functions see only the rows that all else leaves."""
        with closing(self._connections.cursor()) as cursor, cursor.query():
            return late_condition(self._connections.parser, condition)


def _statements(connection: duckdb.DuckDBPyConnection, script: str) -> list[str]:
    if ";" not in script.rstrip().rstrip(";"):
        return [script]
    return [statement.query for statement in connection.extract_statements(script)] or [script]


def _users_variables(query: str) -> dict[str, Any]:
    """The variables of the user's frame that a query may name."""
    frame = own_frames()[-1]
    variables = {**frame.f_globals, **frame.f_locals}
    return {name: variables[name] for name in set(re.findall(r"\w+", query)) & variables.keys()}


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
