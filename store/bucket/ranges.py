"""Reading parts of objects: from the cache, or else in few and concurrent requests."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np

from actdb._util.errors import Unreachable
from actdb.store.bucket.cache import ByteRange, CachedObject
from actdb.store.bucket.objects import Bucket, Object, concurrently
from actdb.store.local import content_id

_REQUEST_BYTES = 2 << 20
_MAX_BRIDGED_GAP = 256 << 10
# A read counts as dense if it has more than this many ranges, and they cover more than this share of their extent.
_DENSE_RANGES = 32
_DENSE_SHARE = 0.03
_FILE_BLOCK = 32 << 10


@dataclass(frozen=True)
class RangeRead:
    """Some byte ranges of one object, and where to put them."""

    key: str
    version: str  # part of the object's name in the cache, so it must change whenever the bytes do
    size: int  # that the whole object should have
    ranges: list[ByteRange]  # ascending
    out: memoryview | None  # with None, the bytes only go into the cache
    out_start: int = 0  # the byte of the object that `out[0]` stands for
    version_is_etag: bool = False


def read_ranges(bucket: Bucket, reads: list[RangeRead]) -> None:
    """Raises OSError if an object is missing, or is not the one expected."""
    requests = []
    for read in reads:
        cached = CachedObject(content_id([bucket.url, bucket.endpoint, read.key, read.version]))
        missing = cached.read(read.ranges, read.out, read.out_start)
        for start, stop in _coalesced(missing):
            for at in range(start, stop, _REQUEST_BYTES):
                requests.append((read, cached, at, min(at + _REQUEST_BYTES, stop)))

    def fetch(request: tuple[RangeRead, CachedObject, int, int]) -> None:
        read, cached, start, stop = request
        try:
            found = bucket.get(read.key, (start, stop))
        except Unreachable:
            # A range past the end of a shortened object fails like any other request, so look at the size.
            found = bucket.head(read.key)
            if found.size == read.size:
                raise
        if found.size != read.size or (read.version_is_etag and found.etag != read.version):
            raise OSError(f"{bucket.url}/{read.key} has changed: it has {found.size:,} bytes, not {read.size:,}")
        if read.out:
            read.out[start - read.out_start : stop - read.out_start] = found.data
        cached.add(start, found.data)

    concurrently(fetch, requests)


def _coalesced(ranges: list[ByteRange]) -> list[ByteRange]:
    """Join neighbouring ranges, since a request costs more than some unwanted bytes do.

    The smallest gaps are bridged first, until they add half to the bytes. A dense read bridges every small gap.
    """
    if len(ranges) < 2:
        return ranges
    starts, stops = np.array(ranges).T
    gaps = starts[1:] - stops[:-1]
    n_bytes = int((stops - starts).sum())
    is_dense = len(ranges) > _DENSE_RANGES and n_bytes > _DENSE_SHARE * (stops[-1] - starts[0])
    order = np.argsort(gaps, kind="stable")
    is_bridged = gaps[order] <= _MAX_BRIDGED_GAP
    if not is_dense:
        is_bridged &= 2 * gaps[order].cumsum() <= n_bytes
    bridged = order[is_bridged]  # gap i lies between ranges i and i + 1
    return list(zip(np.delete(starts, bridged + 1).tolist(), np.delete(stops, bridged).tolist(), strict=True))


class ObjectFile(io.RawIOBase):
    """One version of an object as a file, read in blocks."""

    def __init__(self, bucket: Bucket, key: str, head: Object) -> None:
        self._bucket = bucket
        self._key = key
        self._head = head
        self._position = 0
        self._block = memoryview(b"")  # what was fetched last
        self._block_start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._head.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        stop = min(start + len(buffer), self._head.size)
        if stop <= start:
            return 0
        if start < self._block_start or stop > self._block_start + len(self._block):
            self._fetch_blocks(start, stop)
        buffer[: stop - start] = self._block[start - self._block_start : stop - self._block_start]
        self._position = stop
        return stop - start

    def _fetch_blocks(self, start: int, stop: int) -> None:
        # Blocks are counted from the end of the file, so that Parquet's footer, which is read first, fills one.
        size = self._head.size
        low = max(0, start - (start - size) % _FILE_BLOCK)
        high = stop + (size - stop) % _FILE_BLOCK
        block = memoryview(bytearray(high - low))
        read = RangeRead(self._key, self._head.etag, size, [(low, high)], block, out_start=low, version_is_etag=True)
        read_ranges(self._bucket, [read])
        self._block = block
        self._block_start = low
