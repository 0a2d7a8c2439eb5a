"""A run's Zarr arrays, read through memory maps, or from a bucket by byte ranges.

Chunks are uncompressed and their values start at byte 0, so a mapped file is the array.
"""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.spelling import gone_or_damaged
from actdb.store.bucket.cache import MIN_FILE_BYTES, cache_limit
from actdb.store.bucket.keys import Location
from actdb.store.bucket.ranges import RangeRead, read_ranges
from actdb.store.files import OUT_OF_DESCRIPTORS, can_memory_map, unreadable
from actdb.store.format import attention
from actdb.store.format.encodings import FILL_VALUES, chunk_type, zarr_type
from actdb.store.format.maps import MappedChunk, open_maps
from actdb.store.format.records import ArraySpec, Run

CHECKSUM_BYTES = 4
# Rows in a bucket are fetched ahead only up to this size, and only if they take a small share of the cache.
_MAX_PREFETCH_BYTES = 256 << 20
_MAX_PREFETCH_SHARE = 1 / 4
# A read of a mapped chunk counts as a scan if it takes this many bytes, and this share of the rows that it spans.
_MIN_SCAN_BYTES = 1 << 19
_MIN_SCAN_DENSITY = 1 / 4
_MAX_ADVISED_GAP = 4 * mmap.PAGESIZE


@dataclass(frozen=True)
class Array(ABC):
    """One [rows, width] array of a run. An offset is the number of a row within its chunk."""

    run: Run
    spec: ArraySpec
    folder: Location

    @property
    def chunk_bytes(self) -> int:
        return self.run.layout.rows_per_chunk * self.spec.row_bytes + CHECKSUM_BYTES

    def chunk_path(self, chunk: int) -> str:
        """As text, which is much faster to build than a `Path`."""
        return f"{self.folder}/c/{chunk}/0"

    def chunk_location(self, chunk: int) -> Any:
        return self.folder / f"c/{chunk}/0"

    def _fault(self, chunk: int, fault: OSError | str) -> Error:
        if isinstance(fault, FileNotFoundError):
            fault = "is missing"
        elif isinstance(fault, OSError):
            fault = f"is unreadable ({fault.strerror or fault})"
        return Error(f"Chunk {self.chunk_path(chunk)} of run {self.run.name!r} {fault}.")

    def _check_size(self, chunk: int, size: int) -> None:
        if size != self.chunk_bytes:
            raise self._fault(chunk, f"has {size:,} bytes, not {self.chunk_bytes:,}")

    def _as_rows(self, data: NDArray) -> NDArray:
        return data[:-CHECKSUM_BYTES].view(chunk_type(self.spec.encoding)).reshape(-1, self.spec.n_columns)

    def parse_chunk(self, chunk: int, data: NDArray) -> tuple[NDArray, int]:
        """The rows in a whole chunk's bytes, and their checksum."""
        self._check_size(chunk, len(data))
        checksum: int = google_crc32c.value(data[:-CHECKSUM_BYTES])
        if checksum != int.from_bytes(data[-CHECKSUM_BYTES:].tobytes(), "little"):
            raise self._fault(chunk, "was altered: its checksum is wrong")
        return self._as_rows(data), checksum

    def read_checked(self, chunk: int, recorded: int | None) -> NDArray:
        """A whole chunk from where it is stored, checked against its own checksum and its commit's, if given."""
        try:
            data = self.chunk_location(chunk).read_bytes()
        except FileNotFoundError as error:
            raise self._fault(chunk, error) from None
        except OSError as error:
            raise unreadable(self.chunk_path(chunk), error) from None
        values, checksum = self.parse_chunk(chunk, np.frombuffer(data, np.uint8))
        if recorded not in (None, checksum):
            raise self._fault(chunk, "is not the chunk that was committed there")
        return values

    def check_rows(self, rows: NDArray) -> None:
        """Refuse ascending rows that the array does not have."""
        if len(rows) and not 0 <= rows[0] <= rows[-1] < self.run.layout.n_rows:
            outside = rows[0] if rows[0] < 0 else rows[-1]
            raise Error(f"Run {self.run.name!r} has no row {outside}.")

    def by_chunk(self, rows: NDArray) -> Iterator[tuple[int, slice, NDArray]]:
        """Split ascending rows into (chunk, their place in `rows`, their offsets in the chunk)."""
        self.check_rows(rows)
        size, start = self.run.layout.rows_per_chunk, 0
        while start < len(rows):
            chunk = int(rows[start]) // size
            stop = int(rows.searchsorted((chunk + 1) * size))
            yield chunk, slice(start, stop), rows[start:stop] - chunk * size
            start = stop

    def _byte_ranges(self, offsets: NDArray, max_gap: int) -> list[tuple[int, int]]:
        """The byte ranges of a chunk's ascending rows, joined across gaps of up to `max_gap` bytes."""
        size = self.spec.row_bytes
        breaks = np.flatnonzero(np.diff(offsets) * size > size + max_gap)
        starts = offsets[np.append(0, breaks + 1)] * size
        stops = (offsets[np.append(breaks, -1)] + 1) * size
        return list(zip(starts.tolist(), stops.tolist(), strict=True))

    @abstractmethod
    def chunk(self, chunk: int, offsets: NDArray) -> NDArray:
        """A whole chunk as stored, for `decode`. Only the rows at these ascending offsets are sure to hold values."""

    def fetch(self, chunk: int, offsets: NDArray) -> NDArray:
        """Like `chunk`, for a read that is large enough to be worth announcing to the system."""
        return self.chunk(chunk, offsets)


class BucketArray(Array):
    def by_chunk(self, rows: NDArray) -> Iterator[tuple[int, slice, NDArray]]:
        """Scattered rows are first fetched into the cache all at once, rather than chunk after chunk."""
        pieces = list(super().by_chunk(rows))
        cached_bytes = len(rows) * (self.spec.row_bytes + MIN_FILE_BYTES)  # at worst, each row is a file in the cache
        if len(pieces) > 1 and cached_bytes < min(_MAX_PREFETCH_BYTES, _MAX_PREFETCH_SHARE * cache_limit()):
            reads = [self._range_read(chunk, offsets, None) for chunk, _, offsets in pieces]
            with suppress(OSError):  # `chunk` meets the same fault, and can say which chunk has it
                read_ranges(self.chunk_location(0).bucket, reads)
        return iter(pieces)

    def chunk(self, chunk: int, offsets: NDArray) -> NDArray:
        out = np.empty((self.run.layout.rows_per_chunk, self.spec.n_columns), chunk_type(self.spec.encoding))
        read = self._range_read(chunk, offsets, out.reshape(-1).view(np.uint8).data)
        try:
            read_ranges(self.chunk_location(chunk).bucket, [read])
        except OSError as error:
            raise _with_remedy(self._fault(chunk, error)) from None
        return out

    def _range_read(self, chunk: int, offsets: NDArray, out: memoryview | None) -> RangeRead:
        ranges = self._byte_ranges(offsets, max_gap=0)
        return RangeRead(self.chunk_location(chunk).path, self.run.instance, self.chunk_bytes, ranges, out)


class MappedArray(Array):
    def chunk(self, chunk: int, offsets: NDArray) -> NDArray:
        return self._mapped(chunk).values

    def fetch(self, chunk: int, offsets: NDArray) -> NDArray:
        """Tells the system which of the chunk's rows are about to be read."""
        mapped = self._mapped(chunk)
        if mapped.is_sequential:
            return mapped.values
        is_large = len(offsets) * self.spec.row_bytes >= _MIN_SCAN_BYTES
        if is_large and len(offsets) > _MIN_SCAN_DENSITY * int(offsets[-1] - offsets[0]):
            mapped.is_sequential = True
            mapped.file.madvise(mmap.MADV_SEQUENTIAL)
            with suppress(AttributeError, OSError):  # where there are huge pages, they double the rate
                mapped.file.madvise(mmap.MADV_HUGEPAGE)
            return mapped.values
        # Without this advice the disk would be asked for one row after another, each with pages that nobody wants.
        for start, stop in self._byte_ranges(offsets, _MAX_ADVISED_GAP):
            page = start - start % mmap.PAGESIZE
            mapped.file.madvise(mmap.MADV_WILLNEED, page, stop - page)
        return mapped.values

    def _mapped(self, chunk: int) -> MappedChunk:
        # The size is checked at every use: touching the map of a file that has since shrunk would kill the process.
        path = self.chunk_path(chunk)
        try:
            status = os.stat(path)  # noqa: PTH116 (once per read, where Path is too slow)
            self._check_size(chunk, status.st_size)
            version = (status.st_ino, status.st_mtime_ns, self.spec.width, self.spec.encoding)
            return open_maps.find(path, version, lambda: self._map_file(path, version))
        except OSError as error:
            if error.errno in OUT_OF_DESCRIPTORS:
                open_maps.release()  # or else the process could open nothing more
                raise unreadable(path, error) from None
            raise _with_remedy(self._fault(chunk, error)) from None
        except Error as error:
            raise _with_remedy(error) from None

    def _map_file(self, path: str, version: object) -> MappedChunk:
        with Path(path).open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return MappedChunk(mapped, self._as_rows(np.frombuffer(mapped, np.uint8)), version)


class UnkeptArray(Array):
    """Rows of which a run kept only features or attention. They have tokens and labels, and no vectors."""

    def chunk(self, chunk: int, offsets: NDArray) -> NDArray:
        if self.spec.site == attention.SITE:
            raise Error(f"Run {self.run.name!r} kept only attention, and no vectors. Leave it out, or ingest a site.")
        raise Error(
            f"Run {self.run.name!r} kept only the features of {self.spec.site} at layer {self.spec.layer}, and no "
            "vectors. Leave that run out, ask the features view, or ingest that site."
        )


def unkept_specs(run: Run) -> list[ArraySpec]:
    """Arrays that stand for the rows of which a run kept only features or attention, so that those can be selected."""
    if not run.feature_sets and not run.attention:
        return []
    places = {(one.site, one.layer): one.width for one in run.feature_sets}
    kept = {(spec.site, spec.layer) for spec in run.arrays}
    if run.attention:
        bare = set(run.attention.layers) - {layer for _, layer in (*places, *kept)}
        places |= {(attention.SITE, layer): run.attention.n_heads for layer in bare}
    return [ArraySpec(*place, width, "float32") for place, width in sorted(places.items()) if place not in kept]


def _with_remedy(fault: Error) -> Error:
    return Error(f"{fault} The run was {gone_or_damaged()}")


def _open_array(run: Run, spec: ArraySpec, folder: Location) -> Array:
    return MappedArray(run, spec, folder) if can_memory_map(folder) else BucketArray(run, spec, folder)


def value_arrays(run: Run, folder: Location) -> list[Array]:
    """One for each site and layer. `folder` is the run's."""
    return [_open_array(run, spec, folder / f"acts.zarr/{spec.site}/{spec.layer}") for spec in run.arrays]


def norm_array(run: Run, folder: Location) -> Array:
    """Each row's norm, with one column for each of the run's arrays."""
    return _open_array(run, ArraySpec("norms", 0, len(run.arrays), "float32"), folder / "norms.zarr")


def all_arrays(run: Run, folder: Location) -> list[Array]:
    return [*value_arrays(run, folder), norm_array(run, folder)] if run.arrays else []


def create_arrays(run: Run, folder: Path) -> None:
    """Write the Zarr metadata of a run's arrays into a local folder, with no chunks."""
    import zarr
    from zarr.codecs import Crc32cCodec

    for group in ("", *{spec.site for spec in run.arrays}):
        zarr.create_group(folder / "acts.zarr" / group, zarr_format=3)
    for array in all_arrays(run, folder):
        spec = array.spec
        zarr.create_array(
            Path(str(array.folder)),
            shape=(run.layout.n_rows, spec.n_columns),
            chunks=(run.layout.rows_per_chunk, spec.n_columns),
            dtype=zarr_type(spec.encoding),
            fill_value=FILL_VALUES[spec.encoding],
            compressors=[Crc32cCodec()],
            attributes={"encoding": spec.encoding},
            zarr_format=3,
        )
        Path(f"{array.folder}/c").mkdir()
