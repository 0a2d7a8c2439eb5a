"""An in-memory DuckDB connection whose views follow a store. It locks nothing."""

import functools
import itertools
import os
import re
import tempfile
import threading
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from actdb._util.errors import Error, notify, own_frames, parse_size
from actdb.query.sql.audits import audits_table
from actdb.query.sql.functions import Scope, register
from actdb.query.sql.output_views import output_views
from actdb.query.sql.relation import Relation, read_batches, running, translating_errors, unwrapped
from actdb.query.sql.views import Snapshot
from actdb.store.format.records import Run
from actdb.store.format.tables import TABLES
from actdb.store.store import Store

_LEAST_MEMORY = 200 * 10**6


def parse_memory(memory: str | int | None) -> int:
    if memory is None:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 3 // 4
    return parse_size("memory", memory, _LEAST_MEMORY)


class Table:
    """A table in DuckDB that lasts as long as this object. It formats as its name."""

    def __init__(self, name: str, garbage: list[str]) -> None:
        self._name = name
        # Dropped later: the collector may run in the middle of a query.
        weakref.finalize(self, garbage.append, name)

    def __str__(self) -> str:
        return self._name


class Session:
    def __init__(self, store: Store, memory: int) -> None:
        self.scope, self.memory = Scope(store), memory
        spill = Path(tempfile.gettempdir(), f"actdb-{uuid.uuid4().hex}")
        self._connection = self.scope.connect(memory_limit=f"{memory // 2}B", temp_directory=str(spill))
        self._connection.execute("SET parquet_metadata_cache = true; CREATE SCHEMA _actdb")
        # In a notebook without ipywidgets the bar is off already, and to set it is an error.
        if self._connection.execute("SELECT current_setting('enable_progress_bar')").fetchall() == [(True,)]:
            self._connection.execute("SET enable_progress_bar = false")
        register(self._connection, self.scope)
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._garbage: list[str] = []
        self._state: object = None
        self._unsealed: list[Run] = []
        self._unbuilt: dict[str, Any] = {}
        self._audits: Table | None = None

    def current(self, query: str = "") -> tuple[Snapshot, Table]:
        """The store as it is now, with its table of arrays. Builds the views that a query names."""
        with self._lock, translating_errors(self.scope):
            if (state := self.scope.store.state(self._unsealed)) != self._state:
                self._take_snapshot()
                self._state = state
            for name in [name for name in self._unbuilt if name in query.lower()]:
                self._execute(f"CREATE OR REPLACE VIEW {name} AS {self._unbuilt[name]()}")
                del self._unbuilt[name]
            return self._snapshot, self._arrays

    def _take_snapshot(self) -> None:
        if self.scope.files:
            self.scope.files.forget()
        snapshot = Snapshot(self.scope.store)
        self._unsealed = [run for run in snapshot.runs if run.id not in snapshot.sealed]
        for run in snapshot.runs:
            self.scope.sources.add(snapshot.store, run)
        arrays, runs = self.table(snapshot.arrays_table()), self.table(snapshot.runs_table())
        self._snapshot, self._arrays, self._runs = snapshot, arrays, runs
        builders = {
            "runs": lambda: snapshot.runs_view(str(runs)),
            "prompts": lambda: snapshot.prompts(str(runs)),
            "tokens": lambda: snapshot.tokens(str(runs)),
            "activations": lambda: snapshot.activations(str(arrays)),
            "vectors": snapshot.vectors,
            "measures": snapshot.measures,
            **output_views(snapshot, str(runs)),
        }
        # A damaged file must break only the views that read it, and only when they are asked for.
        self._unbuilt = {"audits": self._audits_view}
        self._execute("DROP VIEW IF EXISTS audits")
        for name, build in builders.items():
            try:
                self._execute(f"CREATE OR REPLACE VIEW {name} AS {build()}")
            except duckdb.Error:
                self._execute(f"DROP VIEW IF EXISTS {name}")
                self._unbuilt[name] = build

    def _audits_view(self) -> str:
        self._audits = self.table(audits_table(self._snapshot))
        return f"FROM {self._audits}"

    def announce(self, snapshot: Snapshot, *, rows: bool = True) -> None:
        """Say what a result will lack."""
        if rows and not snapshot.runs and not snapshot.store.exists():
            notify(
                f"There is no store at {snapshot.store.root}, so there are no rows. Check the path, or ingest first."
            )
        for fault in snapshot.contents.faults.values():
            notify(f"{fault} It is left out.")
        for run in snapshot.incomplete if rows else ():
            notify(
                f"Run {run.name!r} is incomplete: {len(snapshot.committed[run.id]):,} of {run.layout.n_parts:,} "
                "parts are written, and queries see only those."
            )

    def sql(self, query: str, params: Any = None) -> Any:
        if not isinstance(query, str) or not query.strip():
            raise Error(f"The query cannot be {query!r}. Give SQL, such as: SELECT * FROM runs")
        if isinstance(params, dict):
            params = {name: _plain(value) for name, value in params.items()}
        elif isinstance(params, list | tuple):
            params = [_plain(value) for value in params]
        elif params is not None:
            raise Error(f"params cannot be {params!r:.60}. Give a list for ?, or a dict for $name.")
        snapshot, _ = self.current(query)
        self.announce(snapshot, rows=any(view in query.lower() for view in ("activations", *TABLES)))
        with translating_errors(self.scope, show_line=True):
            relation = self._with_users_frames(query, params)
        return None if relation is None else Relation(relation, self.scope)

    def _with_users_frames(self, query: str, params: Any = None) -> Any:
        """DuckDB finds data frames by name in its caller's frame, so call it from a copy of the user's."""
        frame = own_frames()[-1]
        variables = {**frame.f_globals, **frame.f_locals}
        namespace = {name: unwrapped(variables[name]) for name in set(re.findall(r"\w+", query)) & variables.keys()}
        return eval("_run()", {**namespace, "_run": functools.partial(self._connection.sql, query, params=params)})

    def table(self, source: str | pa.Table | duckdb.DuckDBPyRelation) -> Table:
        """Evaluate a query, once. It may use the user's data frames and temporary tables."""
        with self._lock, running(self.scope):
            while self._garbage:
                self._execute(f"DROP TABLE IF EXISTS {self._garbage.pop()}")
            table = Table(f"_actdb.t{next(self._numbers)}", self._garbage)
            if isinstance(source, str):
                self._with_users_frames(f"CREATE TABLE {table} AS {source}")
            elif isinstance(source, pa.Table):
                with self._connection.cursor() as cursor:
                    cursor.from_arrow(source).create(str(table))
            else:
                unwrapped(source).create(str(table))
            return table

    def fetch(self, query: str) -> pa.Table:
        with running(self.scope), self._connection.cursor() as cursor:
            return cursor.sql(query).to_arrow_table()

    def stream(self, query: str, n_rows: int = 1 << 19) -> Iterator[pa.RecordBatch]:
        """A query's result in batches, on a cursor of its own so that other queries may run meanwhile."""
        with self._connection.cursor() as cursor:
            with running(self.scope):
                reader = cursor.sql(query).to_arrow_reader(n_rows)
            yield from read_batches(reader, self.scope)

    def _execute(self, statement: str) -> None:
        with self._connection.cursor() as cursor:
            cursor.execute(statement)


def _plain(value: Any) -> Any:
    """DuckDB takes neither NumPy's scalars nor tensors."""
    return value.tolist() if hasattr(value, "tolist") else value
