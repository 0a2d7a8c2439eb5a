"""Reading parts of objects: from the cache, or else in few and concurrent requests."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np

from actdb._util.errors import Unreachable
from actdb.store.bucket.cache import ByteRange, Cached
from actdb.store.bucket.objects import Bucket, Object, concurrently
from actdb.store.files import content_id

_REQUEST_BYTES = 2 << 20
_WIDEST_GAP = 256 << 10
_FILE_BLOCK = 32 << 10


@dataclass(frozen=True)
class Wanted:
    """Ascending spans of an object, to go into `out`, which starts at byte `base`; with no `out`, into the cache."""

    key: str
    version: str
    size: int
    spans: list[ByteRange]
    out: memoryview | None
    base: int = 0
    version_is_etag: bool = False


def fill(bucket: Bucket, wanted: list[Wanted]) -> None:
    requests = []
    for one in wanted:
        cached = Cached(content_id([bucket.url, dict(bucket.settings).get("endpoint"), one.key, one.version]))
        for start, stop in _coalesced(cached.read(one.spans, one.out, one.base)):
            requests += [(one, cached, at, min(at + _REQUEST_BYTES, stop)) for at in range(start, stop, _REQUEST_BYTES)]

    def fetch(request: tuple[Wanted, Cached, int, int]) -> None:
        one, cached, start, stop = request
        try:
            found = bucket.get(one.key, (start, stop))
        except Unreachable:
            # A range past the end of a shortened object fails like any other request.
            if (found := bucket.head(one.key)).size == one.size:
                raise
        if found.size != one.size or (one.version_is_etag and found.etag != one.version):
            raise OSError(f"{bucket.url}/{one.key} has changed: it has {found.size:,} bytes, not {one.size:,}")
        if one.out:
            one.out[start - one.base : stop - one.base] = found.data
        cached.add(start, found.data)

    concurrently(fetch, requests)


def _coalesced(spans: list[ByteRange]) -> list[ByteRange]:
    """Bridge the smallest gaps while that adds under half to the bytes; in a dense selection, all the small ones."""
    if len(spans) < 2:
        return spans
    starts, stops = np.array(spans).T
    gaps, n_bytes = starts[1:] - stops[:-1], int((stops - starts).sum())
    is_dense = len(spans) > 32 and n_bytes > 0.03 * (stops[-1] - starts[0])
    order = np.argsort(gaps, kind="stable")
    bridged = order[(gaps[order] <= _WIDEST_GAP) & (is_dense | (2 * gaps[order].cumsum() <= n_bytes))]
    return list(zip(np.delete(starts, bridged + 1).tolist(), np.delete(stops, bridged).tolist(), strict=True))


class ObjectFile(io.RawIOBase):
    """One version of an object as a file, read in blocks."""

    def __init__(self, bucket: Bucket, key: str, head: Object) -> None:
        self._bucket, self._key, self._head, self._at = bucket, key, head, 0
        self._block, self._base = memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._head.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        size, start = self._head.size, self._at
        stop = max(start, min(start + len(buffer), size))
        if start < stop and not self._base <= start < stop <= self._base + len(self._block):
            # Blocks count from the end, where Parquet keeps what is read first.
            low, high = max(0, start - (start - size) % _FILE_BLOCK), stop + (size - stop) % _FILE_BLOCK
            block = memoryview(bytearray(high - low))
            fill(self._bucket, [Wanted(self._key, self._head.etag, size, [(low, high)], block, low, True)])
            self._block, self._base = block, low
        buffer[: stop - start] = self._block[start - self._base : stop - self._base]
        self._at = stop
        return stop - start
