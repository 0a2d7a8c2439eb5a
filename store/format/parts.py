"""One attempt at writing a part of a run: its rows arrive in order, and the last one commits it.

Several writers may attempt the same part, and the first commit stands. Each back end has its own kind of `Part`.
"""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.store.bucket.keys import Location
from actdb.store.format.arrays import CHECKSUM_BYTES, all_arrays
from actdb.store.format.records import Audit, Run

_UNWRITTEN_BYTES = 256 << 20  # about how much may wait in memory for the disk
_SLICE_BYTES = 1 << 20


class RunRemoved(Error):
    """A writer found that its run is no longer in the store."""

    @classmethod
    def of(cls, run: Run) -> "RunRemoved":
        return cls(f"Run {run.name!r} was removed while it was being written.")


@dataclass(frozen=True)
class Block:
    """Consecutive rows of every array of a run. `tables` and `audit` go to the part that holds the first row."""

    values: list[NDArray]  # for each array, its rows as stored
    norms: NDArray  # float32 [rows, arrays]
    tables: dict[str, pa.Table] = field(default_factory=dict)
    audit: Audit | None = None

    @classmethod
    def without_vectors(cls, n_rows: int, tables: dict[str, pa.Table]) -> "Block":
        return cls([], np.empty((n_rows, 0)), tables)

    def __len__(self) -> int:
        return len(self.norms)

    def __getitem__(self, rows: slice) -> "Block":
        values = [array[rows] for array in self.values]
        if rows.start:  # only the slice with the first row keeps the tables and the audit, so that they count once
            return Block(values, self.norms[rows])
        return Block(values, self.norms[rows], self.tables, self.audit)


class Part(ABC):
    """Several chunks are written at a time, so that one's checksum is computed while another waits for the disk."""

    def __init__(self, run: Run, run_folder: Location, number: int, max_threads: int) -> None:
        self.number = number
        self._run = run
        self._arrays = all_arrays(run, run_folder)
        self._rows = run.layout.rows(number)
        self._next_row = self._rows.start
        self._blocks: list[Block] = []  # of the chunk that is being filled
        self._tables: dict[str, list[pa.Table]] = {name: [] for name in run.tables}
        self._audit: Audit | None = None
        bytes_per_write = max(1, sum(array.chunk_bytes for array in self._arrays))
        self._n_threads = min(max_threads, math.ceil(_UNWRITTEN_BYTES / bytes_per_write))
        self._threads = ThreadPoolExecutor(self._n_threads, "actdb-chunks")
        self._writes: list[Future[list[int]]] = []

    def append(self, row: int, block: Block) -> None:
        """Add rows that lie within one chunk. `row` is the number of the first in the run."""
        if row != self._next_row or row + len(block) > self._rows.stop:
            raise RuntimeError(f"part {self.number} expected row {self._next_row}, and got {len(block)} at {row}")
        self._blocks.append(block)
        for name, table in block.tables.items():
            self._tables[name].append(table)
        if block.audit:
            self._audit = self._audit + block.audit if self._audit else block.audit
        self._next_row += len(block)
        is_last = self._next_row == self._rows.stop
        rows_per_chunk = self._run.layout.rows_per_chunk
        if self._arrays and (is_last or self._next_row % rows_per_chunk == 0):
            self._start_writing(row // rows_per_chunk)
        if is_last:
            with self._explaining_failures():
                by_chunk = [write.result() for write in self._writes]
                by_array = list(zip(*by_chunk, strict=True))
                self._commit(by_array)

    def _start_writing(self, chunk: int) -> None:
        if len(self._writes) >= self._n_threads:
            with self._explaining_failures():
                self._writes[-self._n_threads].result()  # waits for a free thread, which bounds the memory
        self._writes.append(self._threads.submit(self._write_chunks, chunk, self._padded_buffers()))
        self._blocks = []

    def _padded_buffers(self) -> list[list[NDArray]]:
        """For each array, with the norms last, the buffers that make up one whole chunk."""
        padded = []
        by_array = zip(*([*block.values, block.norms] for block in self._blocks), strict=True)
        for array, buffers in zip(self._arrays, by_array, strict=True):
            if any(buffer[0].nbytes != array.spec.row_bytes for buffer in buffers):
                raise RuntimeError(f"rows of the wrong size for {array.spec}")
            padding = array.chunk_bytes - CHECKSUM_BYTES - sum(buffer.nbytes for buffer in buffers)
            padded.append([*buffers, np.zeros(padding, np.uint8)])
        return padded

    def _commit_record(self, checksums: list[tuple[int, ...]], tables: dict[str, str]) -> dict[str, object]:
        record: dict[str, object] = {"crc32c": checksums, "tables": tables}
        if self._audit:
            record["audit"] = asdict(self._audit)
        return record

    @abstractmethod
    def _explaining_failures(self) -> AbstractContextManager[None]:
        """Turn an OSError into the `Error` that it stands for, or swallow it if it does no harm."""

    @abstractmethod
    def _write_chunks(self, chunk: int, by_array: list[list[NDArray]]) -> list[int]:
        """Write that chunk of every array, and return their checksums."""

    @abstractmethod
    def _commit(self, checksums: list[tuple[int, ...]]) -> None:
        """Write the tables, and make the part visible. `checksums` is [array][chunk]."""

    def close(self) -> None:
        """End the attempt, whether or not it was committed."""
        self._threads.shutdown(cancel_futures=True)


def write_chunk(path: Path, buffers: list[NDArray]) -> int:
    """Write buffers as one synced Zarr chunk, and return its checksum."""
    checksum = 0
    with path.open("wb") as file:
        for buffer in buffers:
            for data in checksum_slices(as_bytes(buffer)):
                checksum = google_crc32c.extend(checksum, data)
                file.write(data)
        file.write(checksum.to_bytes(CHECKSUM_BYTES, "little"))
        file.flush()
        os.fsync(file.fileno())
    return checksum


def checksum_slices(data: NDArray) -> Iterator[bytes]:
    """google_crc32c releases the GIL only for `bytes` of a megabyte or more, and the model's thread needs the GIL."""
    for start in range(0, len(data), _SLICE_BYTES):
        yield data[start : start + _SLICE_BYTES].tobytes()


def as_bytes(buffer: NDArray) -> NDArray:
    return np.ascontiguousarray(buffer).reshape(-1).view(np.uint8)
