"""Writing a run's rows, part by part, on a thread behind whatever produces them."""

import os
import shutil
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow as pa

from actdb.store.arrays import CHECKSUM_BYTES, all_arrays
from actdb.store.encodings import NDArray
from actdb.store.errors import Error
from actdb.store.files import sync, write_json, writing_to
from actdb.store.records import Run
from actdb.store.store import Store
from actdb.store.tables import merge_table, table_path, write_table

_MOST_WAITING = 2


@dataclass(frozen=True)
class Block:
    """Consecutive rows of every array of a run, in the arrays' disk types, and their norms [rows, arrays].

    `tables` are lines for the part that holds the first of these rows.
    """

    values: list[NDArray]
    norms: NDArray
    tables: dict[str, pa.Table] = field(default_factory=dict)

    @classmethod
    def without_vectors(cls, n_rows: int, tables: dict[str, pa.Table]) -> "Block":
        return cls([], np.empty((n_rows, 0)), tables)

    def __len__(self) -> int:
        return len(self.norms)

    def __getitem__(self, rows: slice) -> "Block":
        return Block([values[rows] for values in self.values], self.norms[rows], {} if rows.start else self.tables)


class Writer:
    """Takes blocks in row order and commits each part as its last row arrives.

    `write` blocks while the disk is behind, so memory stays bounded; a failure comes out of a later call.
    """

    def __init__(self, store: Store, run: Run) -> None:
        self._store, self._run = store, run
        self._thread = ThreadPoolExecutor(1, "actdb-writer")
        self._waiting: deque[Future[None]] = deque()
        self._part: _Part | None = None
        self._failed = False

    def write(self, first_row: int, block: Block) -> None:
        while self._waiting and (len(self._waiting) >= _MOST_WAITING or self._waiting[0].done()):
            self._waiting.popleft().result()
        self._waiting.append(self._thread.submit(self._write, first_row, block))

    def _write(self, row: int, block: Block) -> None:
        if self._failed:
            return
        self._failed = True
        layout = self._run.layout
        while len(block):
            number = row // layout.rows_per_part
            if self._part is None or self._part.number != number:
                self._abandon()
                self._part = _Part(self._store, self._run, number)
            n_rows = min(len(block), layout.rows_per_chunk - row % layout.rows_per_chunk)
            self._part.append(row, block[:n_rows])
            row, block = row + n_rows, block[n_rows:]
        self._failed = False

    def _abandon(self) -> None:
        if self._part:
            shutil.rmtree(self._part.staging, ignore_errors=True)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._thread.shutdown()
        self._abandon()
        if kind is None:
            for task in self._waiting:
                task.result()


class _Part:
    """One attempt at a part. Its chunks stay in a private folder until all of them are on disk."""

    def __init__(self, store: Store, run: Run, number: int) -> None:
        self.number = number
        self._store, self._run, self._folder = store, run, store.folder(run)
        self.staging = self._folder / f".part-{number}-{uuid.uuid4().hex}"
        self._arrays = all_arrays(run, self._folder)
        self._rows = run.layout.rows(number)
        self._next_row = self._rows.start
        self._pieces: list[Block] = []
        self._checksums: list[list[int]] = [[] for _ in self._arrays]
        self._tables: dict[str, list[pa.Table]] = {name: [] for name in run.tables}
        self._attempt(self.staging.mkdir)

    def append(self, row: int, block: Block) -> None:
        """Add rows that lie within one chunk."""
        if row != self._next_row or row + len(block) > self._rows.stop:
            raise RuntimeError(f"part {self.number} expected row {self._next_row}, and got {len(block)} at {row}")
        self._pieces.append(block)
        for name, table in block.tables.items():
            self._tables[name].append(table)
        self._next_row += len(block)
        is_last = self._next_row == self._rows.stop
        if is_last or self._next_row % self._run.layout.rows_per_chunk == 0:
            self._attempt(lambda: self._write_chunks(row // self._run.layout.rows_per_chunk))
            self._pieces = []
        if is_last:
            self._attempt(self._commit)

    def _attempt(self, step: Callable[[], None]) -> None:
        with writing_to(self._store.root):
            try:
                step()
            except FileNotFoundError:
                # A writer that commits a part clears away every other attempt at it.
                if not self._store.is_committed(self._run, self.number):
                    raise Error(f"Run {self._run.name!r} was removed while it was being written.") from None

    def _write_chunks(self, chunk: int) -> None:
        by_array = zip(*([*piece.values, piece.norms] for piece in self._pieces), strict=True)
        for i, (array, buffers) in enumerate(zip(self._arrays, by_array, strict=bool(self._arrays))):
            if any(buffer[0].nbytes != array.spec.row_bytes for buffer in buffers):
                raise RuntimeError(f"rows of the wrong size for {array.spec}")
            padding = array.chunk_bytes - CHECKSUM_BYTES - sum(buffer.nbytes for buffer in buffers)
            path = self.staging / f"{i}-{chunk}"
            self._checksums[i].append(write_chunk(path, [*buffers, np.zeros(padding, np.uint8)]))

    def _commit(self) -> None:
        tables = {name: write_table(self.staging / name, name, pieces) for name, pieces in self._tables.items()}
        with self._store.lock():
            # The first attempt stands, so a value that a reader has seen never changes.
            if not self._store.is_committed(self._run, self.number):
                self.staging.stat()  # gone if the run was removed, whose folders must not be made again
                self._move_files()
                write_json(self._folder / "commits" / str(self.number), {"crc32c": self._checksums, "tables": tables})
            for attempt in self._folder.glob(f".part-{self.number}-*"):
                shutil.rmtree(attempt, ignore_errors=True)

    def _move_files(self) -> None:
        changed = []
        for i, array in enumerate(self._arrays):
            for chunk in self._run.layout.chunks(self.number):
                target = Path(array.chunk_path(chunk))
                target.parent.mkdir(parents=True, exist_ok=True)
                (self.staging / f"{i}-{chunk}").replace(target)
                changed.append(target.parent)
            changed.append(array.folder / "c")
        for name in self._tables:
            changed.append((self.staging / name).replace(table_path(self._folder, name, self.number)).parent)
        for folder in changed:
            sync(folder)


def write_chunk(path: Path, buffers: list[NDArray]) -> int:
    """Write buffers as one synced Zarr chunk, and return its checksum."""
    checksum = 0
    with path.open("wb") as file:
        for buffer in buffers:
            data = np.ascontiguousarray(buffer).reshape(-1).view(np.uint8)
            checksum = google_crc32c.extend(checksum, data)
            file.write(data.data)
        file.write(checksum.to_bytes(CHECKSUM_BYTES, "little"))
        file.flush()
        os.fsync(file.fileno())
    return checksum


def seal(store: Store, run: Run) -> None:
    """Mark a run as finished if every part is committed, so that readers need not list its commits."""
    if store.is_sealed(run):
        return
    with store.lock():
        if not store.is_sealed(run) and len(store.committed_parts(run)) == run.layout.n_parts:
            tables = {name: merge_table(store.folder(run), name, run.layout.n_parts) for name in run.tables}
            write_json(store.folder(run) / "manifest.json", {"n_parts": run.layout.n_parts, "tables": tables})
            for attempt in store.folder(run).glob(".part-*"):
                shutil.rmtree(attempt, ignore_errors=True)
