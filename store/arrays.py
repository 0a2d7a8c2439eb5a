"""A run's Zarr arrays, read through memory maps.

Chunks are uncompressed and their values start at byte 0, so a mapped file is the array.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from actdb.store.encodings import DISK_TYPES, FILL_VALUES, NDArray
from actdb.store.errors import Error
from actdb.store.records import ArraySpec, Run

CHECKSUM_BYTES = 4
_SCAN_BYTES = 1 << 19
_MOST_MAPS = 160  # each holds a file descriptor, and some systems allow only 256


@dataclass
class _Mapped:
    file: mmap.mmap
    values: NDArray
    is_scanned: bool = False


@dataclass(frozen=True)
class Array:
    run: Run
    spec: ArraySpec
    folder: Path

    @property
    def chunk_bytes(self) -> int:
        return self.run.layout.rows_per_chunk * self.spec.row_bytes + CHECKSUM_BYTES

    def chunk_path(self, chunk: int) -> str:
        return f"{self.folder}/c/{chunk}/0"

    def check_chunk(self, chunk: int) -> os.stat_result:
        path = self.chunk_path(chunk)
        try:
            status = os.stat(path)  # noqa: PTH116 (once per read, where Path is too slow)
        except OSError as error:
            fault = "is missing" if isinstance(error, FileNotFoundError) else f"is unreadable ({error.strerror})"
        else:
            if status.st_size == self.chunk_bytes:
                return status
            fault = f"has {status.st_size:,} bytes, not {self.chunk_bytes:,}"
        raise Error(f"{self.describe_chunk(chunk)} {fault}.")

    def describe_chunk(self, chunk: int) -> str:
        return f"Chunk {self.chunk_path(chunk)} of run {self.run.name!r}"

    def chunk(self, chunk: int) -> NDArray:
        """One chunk's rows, as stored."""
        return self._mapped(chunk).values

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
        breaks = np.flatnonzero(np.diff(offsets) * size > size + 4 * mmap.PAGESIZE)
        starts = offsets[np.append(0, breaks + 1)] * size // mmap.PAGESIZE * mmap.PAGESIZE
        for start, stop in zip(starts.tolist(), ((offsets[np.append(breaks, -1)] + 1) * size).tolist(), strict=True):
            mapped.file.madvise(mmap.MADV_WILLNEED, start, stop - start)
        return mapped.values

    def _mapped(self, chunk: int) -> _Mapped:
        # Checked at every use: touching the map of a file that has since shrunk would kill the process.
        try:
            status = self.check_chunk(chunk)
            return _map(self.chunk_path(chunk), self.spec, status.st_ino, status.st_mtime_ns)
        except (Error, OSError) as error:
            raise Error(f"{error} The run was removed or is damaged; see: actdb verify STORE") from None


@lru_cache(_MOST_MAPS)
def _map(path: str, spec: ArraySpec, *version: int) -> _Mapped:
    with Path(path).open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    values = np.frombuffer(memoryview(mapped)[:-CHECKSUM_BYTES], DISK_TYPES[spec.encoding])
    return _Mapped(mapped, values.reshape(-1, spec.width))


def value_arrays(run: Run, folder: Path) -> list[Array]:
    return [Array(run, spec, folder.joinpath("acts.zarr", spec.site, str(spec.layer))) for spec in run.arrays]


def norm_array(run: Run, folder: Path) -> Array:
    """Each row's norm, with one column for each of the run's arrays."""
    return Array(run, ArraySpec("norms", 0, len(run.arrays), "float32"), folder / "norms.zarr")


def all_arrays(run: Run, folder: Path) -> list[Array]:
    return [*value_arrays(run, folder), norm_array(run, folder)] if run.arrays else []


def create_arrays(run: Run, folder: Path) -> None:
    import zarr
    from zarr.codecs import Crc32cCodec

    for group in ("", *{spec.site for spec in run.arrays}):
        zarr.create_group(folder / "acts.zarr" / group)
    for array in all_arrays(run, folder):
        spec = array.spec
        zarr.create_array(
            array.folder,
            shape=(run.layout.n_rows, spec.width),
            chunks=(run.layout.rows_per_chunk, spec.width),
            dtype=DISK_TYPES[spec.encoding],
            fill_value=FILL_VALUES[spec.encoding],
            compressors=[Crc32cCodec()],
            attributes={"encoding": spec.encoding},
        )
        (array.folder / "c").mkdir()
