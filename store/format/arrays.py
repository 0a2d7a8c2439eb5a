"""A run's Zarr arrays, read through memory maps, or from a bucket by byte ranges.

Chunks are uncompressed and their values start at byte 0, so a mapped file is the array.
"""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.store.bucket.cache import cache_limit
from actdb.store.bucket.keys import Location
from actdb.store.bucket.ranges import Wanted, fill
from actdb.store.files import unreadable
from actdb.store.format.encodings import DISK_TYPES, FILL_VALUES
from actdb.store.format.records import ArraySpec, Run

CHECKSUM_BYTES = 4
_REMEDY = "The run was removed or is damaged; see: actdb verify STORE"
_AHEAD_BYTES = 256 << 20
_SCAN_BYTES = 1 << 19
_MOST_MAPS = 160  # each holds a file descriptor, and some systems allow only 256


@dataclass
class _Mapped:
    file: mmap.mmap
    values: NDArray
    is_scanned: bool = False


@dataclass(frozen=True)
class Array(ABC):
    run: Run
    spec: ArraySpec
    folder: Location

    @property
    def chunk_bytes(self) -> int:
        return self.run.layout.rows_per_chunk * self.spec.row_bytes + CHECKSUM_BYTES

    def chunk_path(self, chunk: int) -> str:
        return f"{self.folder}/c/{chunk}/0"

    def chunk_place(self, chunk: int) -> Any:
        return self.folder / f"c/{chunk}/0"

    def _fault(self, chunk: int, fault: OSError | str) -> Error:
        if isinstance(fault, OSError):
            fault = (
                "is missing" if isinstance(fault, FileNotFoundError) else f"is unreadable ({fault.strerror or fault})"
            )
        return Error(f"Chunk {self.chunk_path(chunk)} of run {self.run.name!r} {fault}.")

    def _check_size(self, chunk: int, size: int) -> None:
        if size != self.chunk_bytes:
            raise self._fault(chunk, f"has {size:,} bytes, not {self.chunk_bytes:,}")

    def checked(self, chunk: int, data: NDArray) -> tuple[NDArray, int]:
        """The rows in a whole chunk's bytes, and their checksum."""
        self._check_size(chunk, len(data))
        checksum: int = google_crc32c.value(data[:-CHECKSUM_BYTES])
        if checksum != int.from_bytes(data[-CHECKSUM_BYTES:].tobytes(), "little"):
            raise self._fault(chunk, "was altered: its checksum is wrong")
        return data[:-CHECKSUM_BYTES].view(DISK_TYPES[self.spec.encoding]).reshape(-1, self.spec.width), checksum

    def read_checked(self, chunk: int, recorded: int | None) -> NDArray:
        """A whole chunk from where it is stored, held to its own checksum and its commit's."""
        try:
            values, checksum = self.checked(chunk, np.frombuffer(self.chunk_place(chunk).read_bytes(), np.uint8))
        except FileNotFoundError as error:
            raise self._fault(chunk, error) from None
        except OSError as error:
            raise unreadable(self.chunk_path(chunk), error) from None
        if recorded not in (None, checksum):
            raise self._fault(chunk, "is not the chunk that was committed there")
        return values

    def by_chunk(self, rows: NDArray) -> Iterator[tuple[int, slice, NDArray]]:
        """Split ascending rows into (chunk, their place in `rows`, their offsets in the chunk)."""
        size = self.run.layout.rows_per_chunk
        if len(rows) and not 0 <= rows[0] <= rows[-1] < self.run.layout.n_rows:
            raise Error(f"Run {self.run.name!r} has no row {rows[0 if rows[0] < 0 else -1]}.")
        start = 0
        while start < len(rows):
            chunk = int(rows[start]) // size
            stop = int(rows.searchsorted((chunk + 1) * size))
            yield chunk, slice(start, stop), rows[start:stop] - chunk * size
            start = stop

    def _spans(self, offsets: NDArray, gap: int) -> list[tuple[int, int]]:
        """The bytes of a chunk's ascending rows, joined across gaps of up to `gap` bytes."""
        size = self.spec.row_bytes
        breaks = np.flatnonzero(np.diff(offsets) * size > size + gap)
        starts, stops = offsets[np.append(0, breaks + 1)] * size, (offsets[np.append(breaks, -1)] + 1) * size
        return list(zip(starts.tolist(), stops.tolist(), strict=True))

    @abstractmethod
    def chunk(self, chunk: int, offsets: NDArray) -> NDArray:
        """A chunk as stored, of which only the rows at these ascending offsets may be read."""

    def fetch(self, chunk: int, offsets: NDArray) -> NDArray:
        """The same, where reading those rows is worth preparing."""
        return self.chunk(chunk, offsets)


class BucketArray(Array):
    def by_chunk(self, rows: NDArray) -> Iterator[tuple[int, slice, NDArray]]:
        """Scattered rows are first fetched into the cache all at once, rather than chunk after chunk."""
        pieces = list(super().by_chunk(rows))
        if len(pieces) > 1 and len(rows) * self.spec.row_bytes + 4096 * len(rows) < min(
            _AHEAD_BYTES, cache_limit() // 4
        ):
            with suppress(OSError):  # named when the chunk is read
                fill(self.chunk_place(0).bucket, [self._wanted(chunk, offsets, None) for chunk, _, offsets in pieces])
        return iter(pieces)

    def chunk(self, chunk: int, offsets: NDArray) -> NDArray:
        out = np.empty((self.run.layout.rows_per_chunk, self.spec.width), DISK_TYPES[self.spec.encoding])
        try:
            fill(self.chunk_place(chunk).bucket, [self._wanted(chunk, offsets, out.reshape(-1).view(np.uint8).data)])
        except OSError as error:
            raise Error(f"{self._fault(chunk, error)} {_REMEDY}") from None
        return out

    def _wanted(self, chunk: int, offsets: NDArray, out: memoryview | None) -> Wanted:
        spans = self._spans(offsets, 0)
        return Wanted(self.chunk_place(chunk).path, self.run.instance, self.chunk_bytes, spans, out)


class MappedArray(Array):
    def chunk(self, chunk: int, offsets: NDArray) -> NDArray:
        return self._mapped(chunk).values

    def fetch(self, chunk: int, offsets: NDArray) -> NDArray:
        """A chunk, having told the system which of its rows, ascending, are about to be read."""
        mapped, size = self._mapped(chunk), self.spec.row_bytes
        if mapped.is_scanned:
            return mapped.values
        if len(offsets) * size >= _SCAN_BYTES and 4 * len(offsets) > offsets[-1] - offsets[0]:
            mapped.is_scanned = True
            mapped.file.madvise(mmap.MADV_SEQUENTIAL)
            with suppress(AttributeError, OSError):  # where there are huge pages, they double the rate
                mapped.file.madvise(mmap.MADV_HUGEPAGE)
            return mapped.values
        # Without this, touching a page would also read its neighbours from disk, and one row after another.
        for start, stop in self._spans(offsets, 4 * mmap.PAGESIZE):
            page = start - start % mmap.PAGESIZE
            mapped.file.madvise(mmap.MADV_WILLNEED, page, stop - page)
        return mapped.values

    def _mapped(self, chunk: int) -> _Mapped:
        # Checked at every use: touching the map of a file that has since shrunk would kill the process.
        path = self.chunk_path(chunk)
        try:
            status = os.stat(path)  # noqa: PTH116 (once per read, where Path is too slow)
            self._check_size(chunk, status.st_size)
            return _map(path, self.spec, status.st_ino, status.st_mtime_ns)
        except (Error, OSError) as error:
            raise Error(f"{self._fault(chunk, error) if isinstance(error, OSError) else error} {_REMEDY}") from None


@lru_cache(_MOST_MAPS)
def _map(path: str, spec: ArraySpec, *version: int) -> _Mapped:
    with Path(path).open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    values = np.frombuffer(memoryview(mapped)[:-CHECKSUM_BYTES], DISK_TYPES[spec.encoding])
    return _Mapped(mapped, values.reshape(-1, spec.width))


def _kind(folder: Location) -> type[Array]:
    return MappedArray if isinstance(folder, Path) else BucketArray


def value_arrays(run: Run, folder: Location) -> list[Array]:
    return [_kind(folder)(run, spec, folder / f"acts.zarr/{spec.site}/{spec.layer}") for spec in run.arrays]


def norm_array(run: Run, folder: Location) -> Array:
    """Each row's norm, with one column for each of the run's arrays."""
    return _kind(folder)(run, ArraySpec("norms", 0, len(run.arrays), "float32"), folder / "norms.zarr")


def all_arrays(run: Run, folder: Location) -> list[Array]:
    return [*value_arrays(run, folder), norm_array(run, folder)] if run.arrays else []


def create_arrays(run: Run, folder: Path) -> None:
    import zarr
    from zarr.codecs import Crc32cCodec

    for group in ("", *{spec.site for spec in run.arrays}):
        zarr.create_group(folder / "acts.zarr" / group)
    for array in all_arrays(run, folder):
        spec = array.spec
        zarr.create_array(
            Path(str(array.folder)),
            shape=(run.layout.n_rows, spec.width),
            chunks=(run.layout.rows_per_chunk, spec.width),
            dtype=DISK_TYPES[spec.encoding],
            fill_value=FILL_VALUES[spec.encoding],
            compressors=[Crc32cCodec()],
            attributes={"encoding": spec.encoding},
        )
        Path(f"{array.folder}/c").mkdir()
