"""One in-memory DuckDB database, shared by threads.

A DuckDB connection runs one query at a time, and refuses another while a reader is open. Cursors are independent, but
do not share temporary tables or settings, and their relations cannot be joined. So all of the user's SQL goes to one
main connection, where threads take turns, and actdb's own queries each get a cursor.
"""

import os
import re
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import IO

import duckdb
import pyarrow as pa

from actdb._util.errors import Error
from actdb._util.scratch import Scratch
from actdb.query.sql.errors import closed_error, translating_errors
from actdb.query.sql.functions import register
from actdb.query.sql.quoting import identifier, literal
from actdb.query.sql.scope import CONNECTION_VARIABLE, QueryScope, Scope
from actdb.query.sql.syntax import Parser

# A false match costs only speed: see `Connections.has_private_state`.
_MAKES_PRIVATE_STATE = re.compile(r"\b(temp|temporary|set|use|begin|transaction|pragma|call)\b", re.IGNORECASE)
YIELDING_SCHEMA = "_actdb_later"
ONE_SELECT = re.compile(r"\s*(select|from|with)\b[^;]*(;\s*)?", re.IGNORECASE)

# A forked child, such as a DataLoader's worker, has none of DuckDB's threads. If its garbage collector freed a database
# that the parent had dropped, DuckDB would try to end those threads, and crash. So the child keeps them all alive.
_living: weakref.WeakSet["Connections"] = weakref.WeakSet()
_inherited: list["Connections"] = []
os.register_at_fork(after_in_child=lambda: _inherited.extend(_living))


class Stream:
    """The batches of one query. They come from DuckDB, or from a file once another query has needed the connection."""

    def __init__(self, reader: pa.RecordBatchReader, query: QueryScope, keep_alive: object) -> None:
        self.schema: pa.Schema = reader.schema
        self._reader: pa.RecordBatchReader | None = reader  # None after the last batch
        self._query = query
        self._keep_alive = keep_alive
        self._file: IO[bytes] | None = None
        self._failure: Error | None = None
        self._lock = threading.RLock()

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> pa.RecordBatch:
        with self._lock:
            if self._failure:
                raise self._failure
            if self._reader is None:
                raise StopIteration
            try:
                with translating_errors(self._query.shared.store):
                    batch = next(self._reader, None)
            except Error as error:
                self.fail(error)
                raise
            if batch is None:
                self._release()
        self._query.show_notice()
        if batch is None:
            raise StopIteration
        return batch

    def spill(self) -> None:
        """Free the connection, by moving the unread batches to a file. A failure is kept for whoever reads them."""
        with self._lock:
            if self._reader is None or self._file:
                return
            try:
                with translating_errors(self._query.shared.store):
                    self._file = tempfile.TemporaryFile(prefix="actdb-")  # noqa: SIM115 (it outlives this call)
                    weakref.finalize(self, self._file.close)
                    with pa.ipc.new_stream(self._file, self.schema) as writer:
                        for batch in self._reader:
                            writer.write_batch(batch)
                    self._reader.close()
                    self._file.seek(0)
                    self._reader = pa.ipc.open_stream(self._file)
            except Error as error:
                self.fail(error)
            except BaseException:
                self.fail(Error("This reader lost rows when another query was interrupted. Run its query again."))
                raise

    def fail(self, error: Error) -> None:
        """Make every later read raise the error, so that a part of the rows cannot pass for all of them."""
        with self._lock:
            if self._reader is not None:
                self._failure = error
                self._release()

    def _release(self) -> None:
        for resource in (self._reader, self._file):
            if resource is not None:
                with suppress(OSError):  # closing a file on a full disk
                    resource.close()
        self._reader = None


class Connection:
    """A DuckDB connection or cursor, which threads take in turn."""

    def __init__(self, raw: duckdb.DuckDBPyConnection, scope: Scope) -> None:
        self.lock = threading.RLock()
        self.raw = raw  # to be used only inside a `query` block
        self._scope = scope
        self._variables: dict[str, object] = {}
        self._number = next(scope.connection_numbers)
        self._query = scope.start_query(self._number)
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()  # weak, so that an abandoned one is never spilled
        self._closed = False
        raw.execute(
            f"SET VARIABLE {CONNECTION_VARIABLE} = {self._number}::BIGINT; SET search_path = 'main,{YIELDING_SCHEMA}'"
        )

    @contextmanager
    def query(self, *, show_line: bool = False) -> Iterator[duckdb.DuckDBPyConnection]:
        """Every use of the connection goes through here, so every query reads saved vectors as they are now."""
        with self.lock:
            if self._closed:
                raise closed_error()
            for stream in list(self._streams):
                stream.spill()
            query = self._scope.start_query(self._number)
            self._query = query
            with translating_errors(self._scope.store, show_line=show_line):
                yield self.raw
        query.show_notice()

    def set_variable(self, name: str, value: object) -> None:
        """Call it inside a `query` block. Relations are bound again after any SET, so none is run in vain."""
        if self._variables.get(name) != value:
            self._variables.pop(name, None)  # in case of an interrupt
            self.raw.execute(f"SET VARIABLE {name} = ?", [value])
            self._variables[name] = value

    def find_yielding_views(self, *, wanted: bool) -> None:
        """Put their schema at the end of the search path, or take it off. Call it inside a `query` block."""
        query = "SELECT current_setting('search_path'), current_database(), current_schema()"
        with suppress(duckdb.Error):  # as in a transaction that has failed
            ((path, *first),) = self.raw.execute(query).fetchall()
            own = re.sub(rf",(memory\.)?{YIELDING_SCHEMA}$", "", path) or ".".join(map(identifier, first))
            if wanted != path.endswith(YIELDING_SCHEMA):
                self.raw.execute(f"SET search_path = {literal(f'{own},memory.{YIELDING_SCHEMA}' if wanted else own)}")

    def stream(self, reader: pa.RecordBatchReader, relation: object = None) -> Stream:
        """Take charge of a reader. Call it inside the `query` block that opened the reader.

        The stream keeps this connection alive, and `relation`, which holds the data frames that the query reads.
        """
        stream = Stream(reader, self._query, keep_alive=(self, relation))
        self._streams.add(stream)
        return stream

    def abort(self) -> None:
        self._closed = True
        with suppress(duckdb.Error):  # its thread may just have closed it
            self.raw.interrupt()

    def close(self) -> None:
        """Wait for a running query, then close."""
        with self.lock:
            self._closed = True
            for stream in list(self._streams):
                stream.fail(closed_error())
            self.raw.close()


class Connections:
    """The main connection, and the cursors beside it."""

    def __init__(self, scope: Scope, memory: int) -> None:
        self.scope = scope
        self.closed = False
        # Whether the user may have made something that only the main connection sees: a temporary table, a setting or
        # a transaction. From then on their readers cannot move to cursors, and must be spilled to make way.
        # A confined DuckDB finds no Python variable, which is how a relation gets to a cursor.
        self.has_private_state = scope.is_confined
        self.spills = Scratch()
        raw = scope.connect(memory_limit=f"{memory}B", temp_directory=str(self.spills.path))
        raw.execute(f"CREATE SCHEMA _actdb; CREATE SCHEMA {YIELDING_SCHEMA}")
        register(raw, scope)
        self.main = Connection(raw, scope)
        self._idle = raw.cursor()  # it runs no query, so making a cursor from it never has to wait for one
        self.parser = Parser(raw.cursor())
        self._cursors: weakref.WeakSet[Connection] = weakref.WeakSet()
        self._lock = threading.Lock()
        _living.add(self)

    def check_open(self) -> None:
        if self.closed:
            raise closed_error()

    def note_statement(self, text: str) -> None:
        """Keep `has_private_state` up to date with SQL that the main connection is about to run."""
        if "setseed" in text.lower() or (_MAKES_PRIVATE_STATE.search(text) and not ONE_SELECT.fullmatch(text)):
            self.has_private_state = True

    def cursor(self) -> Connection:
        with self._lock:
            self.check_open()
            cursor = Connection(self._idle.cursor(), self.scope)
            self._cursors.add(cursor)
        return cursor

    @contextmanager
    def query_on_cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with closing(self.cursor()) as cursor, cursor.query() as raw:
            yield raw

    def abort(self) -> None:
        for connection in self._shut():
            connection.abort()

    def close(self) -> None:
        for connection in self._shut():
            connection.close()
        self.scope.close()
        self.spills.close()

    def _shut(self) -> list[Connection]:
        """Refuse new cursors, and give all connections."""
        with self._lock:
            self.closed = True
            # The main connection goes last, since closing it would close the cursors under their running queries.
            return [*self._cursors, self.main]
