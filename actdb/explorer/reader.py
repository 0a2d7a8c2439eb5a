"""How a screen reads the store. All SQL that comes from an address goes through here."""

import threading
from importlib import import_module
from textwrap import dedent
from typing import Any

import pyarrow as pa

from actdb._util.errors import Error, format_bytes
from actdb.analyses.options import HeadOptions
from actdb.database import Database
from actdb.query.select.rowset import RowSet, expression
from actdb.query.sql.session import Session
from actdb.query.sql.snapshot import Snapshot

_MOST_BYTES = 256 * 10**6
_importing = threading.Lock()


class Reader:
    """A confined `Database`, for one thread at a time. `heads` says where else to look for a run's model."""

    def __init__(self, path: str, memory: int, heads: HeadOptions) -> None:
        self.db, self.heads = Database(path), heads
        self.session = self.db._open_session = Session(self.db._store, memory, confined=True)
        self.store = self.db._store

    @property
    def snapshot(self) -> Snapshot:
        return self.session.current()

    def table(self, query: str, limit: int | None = None) -> pa.Table:
        """The first `limit` lines of a query."""
        self.session.check_only_reads(query)
        relation = self.db.sql(query)
        # As a stream, so that a huge result is stopped before it fills the memory.
        with (relation if limit is None else relation.limit(limit)).to_arrow_reader(2048) as stream:
            batches, n_bytes = [], 0
            for batch in stream:
                batches.append(batch)
                n_bytes += batch.nbytes
                if n_bytes > _MOST_BYTES:
                    raise Error(f"That result is over {format_bytes(_MOST_BYTES)}. Use: actdb sql STORE QUERY -o FILE")
            return pa.Table.from_batches(batches, stream.schema)

    def lines(self, query: str) -> list[dict[str, Any]]:
        return list(self.table(query).to_pylist())

    def checked(self, text: str) -> str:
        """One expression that only reads, in brackets."""
        bracketed = expression(text, [])
        self.session.check_only_reads(f"SELECT {bracketed}")
        return bracketed if "--" in text else f"({text})"

    def narrowed(self, condition: str, where: str) -> str:
        """A condition of ours, and with it the user's, if there is one."""
        return f"{condition} AND {self.checked(where.strip())}" if where.strip() else condition

    def rows(self, condition: str) -> RowSet:
        self.checked(condition)
        return RowSet.of(self.session, condition)


def tidy(query: str) -> str:
    """As it is shown."""
    return dedent(query).strip()


def import_in_turn(module: str) -> Any:
    """For one that needs torch, which takes seconds and may break if two threads import it at once."""
    with _importing:
        return import_module(module)
