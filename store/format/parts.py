"""One attempt at a part: its rows arrive in order, and the last one commits it."""

import functools
import json
import math
import os
import shutil
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow as pa
import xxhash

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.store.bucket.keys import Key
from actdb.store.bucket.objects import concurrently
from actdb.store.files import read_json, sync, write_json, writing_to
from actdb.store.format.arrays import CHECKSUM_BYTES, all_arrays
from actdb.store.format.encodings import decode
from actdb.store.format.records import Audit, Run
from actdb.store.format.tables import table_path, write_table
from actdb.store.store import Store

_UNWRITTEN_BYTES = 256 << 20
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Block:
    """Consecutive rows of every array of a run, in the arrays' disk types, and their norms [rows, arrays].

    `tables` and `audit` are for the part that holds the first of these rows.
    """

    values: list[NDArray]
    norms: NDArray
    tables: dict[str, pa.Table] = field(default_factory=dict)
    audit: Audit | None = None

    @classmethod
    def without_vectors(cls, n_rows: int, tables: dict[str, pa.Table]) -> "Block":
        return cls([], np.empty((n_rows, 0)), tables)

    def __len__(self) -> int:
        return len(self.norms)

    def __getitem__(self, rows: slice) -> "Block":
        values, norms = [values[rows] for values in self.values], self.norms[rows]
        return Block(values, norms) if rows.start else Block(values, norms, self.tables, self.audit)


class Part(ABC):
    """Several chunks are written at a time, so that one's checksum is computed while another waits for the disk."""

    def __init__(self, store: Store, run: Run, number: int, most_at_once: int) -> None:
        self.number = number
        self._store, self._run = store, run
        self._arrays = all_arrays(run, store.folder(run))
        self._rows = run.layout.rows(number)
        self._next_row = self._rows.start
        self._pieces: list[Block] = []
        self._tables: dict[str, list[pa.Table]] = {name: [] for name in run.tables}
        self._audit: Audit | None = None
        self._at_once = min(most_at_once, math.ceil(_UNWRITTEN_BYTES / (sum(a.chunk_bytes for a in self._arrays) or 1)))
        self._threads = ThreadPoolExecutor(self._at_once, "actdb-chunks")
        self._writes: list[Future[list[int]]] = []

    def append(self, row: int, block: Block) -> None:
        """Add rows that lie within one chunk."""
        if row != self._next_row or row + len(block) > self._rows.stop:
            raise RuntimeError(f"part {self.number} expected row {self._next_row}, and got {len(block)} at {row}")
        self._pieces.append(block)
        for name, table in block.tables.items():
            self._tables[name].append(table)
        if block.audit:
            self._audit = self._audit + block.audit if self._audit else block.audit
        self._next_row += len(block)
        is_last = self._next_row == self._rows.stop
        if self._arrays and (is_last or self._next_row % self._run.layout.rows_per_chunk == 0):
            if len(self._writes) >= self._at_once:
                self._attempt(self._writes[-self._at_once].result)
            chunk = row // self._run.layout.rows_per_chunk
            self._writes.append(self._threads.submit(self._write_chunks, chunk, self._padded()))
            self._pieces = []
        if is_last:
            self._attempt(lambda: self._commit(list(zip(*(write.result() for write in self._writes), strict=True))))

    def _padded(self) -> list[list[NDArray]]:
        """Each array's buffers for one whole chunk."""
        found = []
        by_array = zip(*([*piece.values, piece.norms] for piece in self._pieces), strict=True)
        for array, buffers in zip(self._arrays, by_array, strict=True):
            if any(buffer[0].nbytes != array.spec.row_bytes for buffer in buffers):
                raise RuntimeError(f"rows of the wrong size for {array.spec}")
            padding = array.chunk_bytes - CHECKSUM_BYTES - sum(buffer.nbytes for buffer in buffers)
            found.append([*buffers, np.zeros(padding, np.uint8)])
        return found

    def _record(self, checksums: list[tuple[int, ...]], tables: dict[str, str]) -> dict[str, object]:
        record: dict[str, object] = {"crc32c": checksums, "tables": tables}
        return record | {"audit": asdict(self._audit)} if self._audit else record

    def _attempt(self, step: Callable[[], object]) -> None:
        with writing_to(self._store.root):
            try:
                step()
            except FileNotFoundError:
                # A writer that commits a part clears away every other attempt at it.
                if not self._store.is_committed(self._run, self.number):
                    raise Error(f"Run {self._run.name!r} was removed while it was being written.") from None

    @abstractmethod
    def _write_chunks(self, chunk: int, by_array: list[list[NDArray]]) -> list[int]:
        """Returns each array's checksum."""

    @abstractmethod
    def _commit(self, checksums: list[tuple[int, ...]]) -> None: ...

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)


class FolderPart(Part):
    """Its files stay in a private folder until all of them are on disk."""

    def __init__(self, store: Store, run: Run, number: int) -> None:
        super().__init__(store, run, number, most_at_once=3)
        self._folder = Path(str(store.folder(run)))
        self._staging = self._folder / f".part-{number}-{uuid.uuid4().hex}"
        self._attempt(self._staging.mkdir)

    def _write_chunks(self, chunk: int, by_array: list[list[NDArray]]) -> list[int]:
        return [write_chunk(self._staging / f"{i}-{chunk}", buffers) for i, buffers in enumerate(by_array)]

    def _commit(self, checksums: list[tuple[int, ...]]) -> None:
        tables = {name: write_table(self._staging / name, name, pieces) for name, pieces in self._tables.items()}
        with self._store.lock():
            # The first attempt stands, so a value that a reader has seen never changes.
            if not self._store.is_committed(self._run, self.number):
                self._staging.stat()  # gone if the run was removed, whose folders must not be made again
                self._move_files()
                write_json(self._folder / "commits" / str(self.number), self._record(checksums, tables))
            for attempt in self._folder.glob(f".part-{self.number}-*"):
                shutil.rmtree(attempt, ignore_errors=True)

    def _move_files(self) -> None:
        # Folders are made here too, since a copy that came by way of a bucket has no empty ones.
        moves = {name: Path(str(table_path(self._folder, name, self.number))) for name in self._tables}
        for i, array in enumerate(self._arrays):
            moves |= {f"{i}-{chunk}": Path(array.chunk_path(chunk)) for chunk in self._run.layout.chunks(self.number)}
        for name, target in moves.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            (self._staging / name).replace(target)
        (self._folder / "commits").mkdir(exist_ok=True)
        for folder in {folder for target in moves.values() for folder in target.parents[:2]}:
            sync(folder)

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._staging, ignore_errors=True)


class BucketPart(Part):
    """Each object is written only if it is not there, and otherwise adopted. So none changes, and no lock is needed."""

    def __init__(self, store: Store, run: Run, number: int) -> None:
        super().__init__(store, run, number, most_at_once=8)
        folder = store.folder(run)
        assert isinstance(folder, Key)
        self._folder, self._bucket = folder, folder.bucket

    def _write_chunks(self, chunk: int, by_array: list[list[NDArray]]) -> list[int]:
        norms = (
            np.concatenate([_bytes(buffer) for buffer in by_array[-1]]).view(np.float32).reshape(-1, len(by_array) - 1)
        )

        def create(i: int, buffers: list[NDArray]) -> int:
            array, data = self._arrays[i], np.concatenate([*map(_bytes, buffers), np.zeros(CHECKSUM_BYTES, np.uint8)])
            checksum = functools.reduce(google_crc32c.extend, _pieces(data[:-CHECKSUM_BYTES]), 0)
            data[-CHECKSUM_BYTES:].view("<u4")[0] = checksum
            if other := self._bucket.put_if(array.chunk_place(chunk).path, data):
                # Another attempt may have rounded otherwise, and the norms must be those of what is stored.
                values, checksum = array.checked(chunk, np.frombuffer(other.data, np.uint8))
                if i < norms.shape[1]:
                    norms[:, i] = np.linalg.norm(decode(values, array.spec.encoding).astype(np.float64), axis=1)
            return checksum

        checksums = concurrently(lambda i: create(i, by_array[i]), range(norms.shape[1]))
        return [*checksums, create(norms.shape[1], [norms])]

    def _commit(self, checksums: list[tuple[int, ...]]) -> None:
        tables = {}
        for name, pieces in self._tables.items():
            with tempfile.TemporaryDirectory(prefix="actdb-") as folder:
                tables[name] = write_table(Path(folder, name), name, pieces)
                key = table_path(self._folder, name, self.number)
                if other := self._bucket.put_if(key.path, Path(folder, name).read_bytes()):
                    tables[name] = xxhash.xxh3_128_hexdigest(other.data)
        record = self._folder / "run.json"
        if not record.is_file() or read_json(record).get("instance") != self._run.instance:
            raise FileNotFoundError(record)
        commit = json.dumps(self._record(checksums, tables), indent=1).encode()
        self._bucket.put_if((self._folder / "commits" / str(self.number)).path, commit)


def write_chunk(path: Path, buffers: list[NDArray]) -> int:
    """Write buffers as one synced Zarr chunk, and return its checksum."""
    checksum = 0
    with path.open("wb") as file:
        for piece in (piece for buffer in buffers for piece in _pieces(_bytes(buffer))):
            checksum = google_crc32c.extend(checksum, piece)
            file.write(piece)
        file.write(checksum.to_bytes(CHECKSUM_BYTES, "little"))
        file.flush()
        os.fsync(file.fileno())
    return checksum


def _pieces(data: NDArray) -> Iterator[bytes]:
    """The checksum lets go of the GIL only for `bytes` of a megabyte or more, and the model's thread needs the GIL."""
    for start in range(0, len(data), _PIECE_BYTES):
        yield data[start : start + _PIECE_BYTES].tobytes()


def _bytes(buffer: NDArray) -> NDArray:
    return np.ascontiguousarray(buffer).reshape(-1).view(np.uint8)
