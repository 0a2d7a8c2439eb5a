"""Byte ranges of objects, kept on the local disk up to a size, for any process to read again.

An object's folder has a file for each range that was fetched. The folder's name hashes the object's version, so
nothing is ever out of date, and any file may be deleted at any time.
"""

import os
import threading
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from actdb._util.errors import parse_size
from actdb.store.local import cache_folder, replacing_file

ByteRange = tuple[int, int]  # start and stop
MIN_FILE_BYTES = 4096  # the least that a file takes on disk
_MEASUREMENTS_PER_FILL = 10  # other processes add to the cache too, so it is measured after each tenth of the limit
_MIN_RANGES_HELD = 5  # a range of more than a fifth of the limit is not kept
_lock = threading.Lock()
_room: dict[tuple[Path, int], int] = {}  # by folder and limit: how much may be added before the next measurement


def cache_limit() -> int:
    return parse_size("ACTDB_CACHE_SIZE", os.environ.get("ACTDB_CACHE_SIZE") or "10GB", 0)


class CachedObject:
    def __init__(self, name: str) -> None:
        self._folder = cache_folder() / "objects" / name

    def read(self, ranges: list[ByteRange], out: memoryview | None, out_start: int) -> list[ByteRange]:
        """Copy what is here to `out`, which starts at byte `out_start`, and return the ranges that are not here."""
        held = self._held_ranges()
        starts = [start for start, _ in held]
        # Held ranges may overlap. Of the first i + 1, farthest[i] is the one that ends last.
        farthest = list(accumulate(held, _farther))
        missing = []
        for at, stop in ranges:
            while at < stop:
                n_begun = bisect_right(starts, at)
                if n_begun and farthest[n_begun - 1][1] > at:
                    source = farthest[n_begun - 1]
                    end = min(stop, source[1])
                    if out and not self._copy(source, at, out[at - out_start : end - out_start]):
                        missing.append((at, end))
                else:
                    end = min(stop, starts[n_begun]) if n_begun < len(starts) else stop
                    missing.append((at, end))
                at = end
        return missing

    def _held_ranges(self) -> list[ByteRange]:
        held = []
        try:
            for name in os.listdir(self._folder):  # noqa: PTH208
                if not name.startswith("."):  # those are still being written
                    start, stop = name.split("-")
                    held.append((int(start), int(stop)))
        except (OSError, ValueError):
            return []
        return sorted(held)

    def _copy(self, source: ByteRange, start: int, out: memoryview) -> bool:
        """False if the file has gone or is cut short."""
        with suppress(OSError), (self._folder / f"{source[0]}-{source[1]}").open("rb", buffering=0) as file:
            os.utime(file.fileno())  # marks it as used, for eviction
            return os.preadv(file.fileno(), [out], start - source[0]) == len(out)
        return False

    def add(self, start: int, data: memoryview) -> None:
        """A full or read-only disk only makes later passes slower."""
        with suppress(OSError):
            if _make_room(self._folder.parent, max(len(data), MIN_FILE_BYTES)):
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                with replacing_file(self._folder / f"{start}-{start + len(data)}") as temporary:
                    temporary.write_bytes(data)


def _farther(a: ByteRange, b: ByteRange) -> ByteRange:
    return a if a[1] > b[1] else b


def _make_room(root: Path, n_bytes: int) -> bool:
    """False if that many bytes are too many to keep."""
    limit = cache_limit()
    if _MIN_RANGES_HELD * n_bytes > limit:
        return False
    with _lock:
        if _room.get((root, limit), 0) < n_bytes:
            room = max(limit // _MEASUREMENTS_PER_FILL, n_bytes)
            # Twice the room is freed, since some of what was admitted before may still be on its way to the disk.
            _evict(root, limit - 2 * room)
            _room[root, limit] = room
        _room[root, limit] -= n_bytes
    return True


def _evict(root: Path, bytes_to_keep: int) -> None:
    """Delete the files that were used longest ago."""
    files = []
    for path in root.glob("*/*"):
        with suppress(OSError):
            status = path.stat()
            files.append((status.st_mtime_ns, max(status.st_size, MIN_FILE_BYTES), path))
    excess = sum(size for _, size, _ in files) - bytes_to_keep
    for _, size, path in sorted(files):
        if excess <= 0:
            break
        excess -= size
        with suppress(OSError):
            path.unlink()
            path.parent.rmdir()  # fails unless that was the object's last range
