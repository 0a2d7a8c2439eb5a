"""Byte ranges of objects, kept on the local disk up to a size, for any process to read again.

An object's folder has a file for each range that was fetched. Its name covers the object's version, so nothing
is ever out of date, and any file may be deleted at any time.
"""

import os
import threading
from bisect import bisect_right
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from actdb._util.errors import parse_size
from actdb.store.files import cache_folder, list_names, replacing

ByteRange = tuple[int, int]
_FILE_BYTES = 4096  # the least that one takes on disk
_lock = threading.Lock()
_room: dict[tuple[Path, int], int] = {}  # how much may be added before the cache is measured again


def cache_limit() -> int:
    return parse_size("ACTDB_CACHE_SIZE", os.environ.get("ACTDB_CACHE_SIZE") or "10GB", 0)


class Cached:
    def __init__(self, name: str) -> None:
        self._folder = cache_folder() / "objects" / name

    def read(self, spans: list[ByteRange], out: memoryview | None, base: int) -> list[ByteRange]:
        """Copy what is here to `out`, which starts at byte `base`, and return the spans that are not."""
        held: list[ByteRange] = []
        with suppress(OSError, ValueError):
            held = sorted((int(a), int(b)) for a, b in (name.split("-") for name in list_names(self._folder)))
        starts = [start for start, _ in held]
        farthest = list(accumulate(held, _farther))
        missing = []
        for at, stop in spans:
            while at < stop:
                i = bisect_right(starts, at)
                is_held = i > 0 and farthest[i - 1][1] > at
                end = min(stop, farthest[i - 1][1] if is_held else starts[i] if i < len(starts) else stop)
                if not is_held or (out and not self._copy(farthest[i - 1], at, out[at - base : end - base])):
                    missing.append((at, end))
                at = end
        return missing

    def _copy(self, span: ByteRange, start: int, out: memoryview) -> bool:
        with suppress(OSError), (self._folder / f"{span[0]}-{span[1]}").open("rb", buffering=0) as file:
            os.utime(file.fileno())
            return os.preadv(file.fileno(), [out], start - span[0]) == len(out)
        return False

    def add(self, start: int, data: memoryview) -> None:
        """A full or read-only disk only makes later passes slower."""
        with suppress(OSError):
            if _make_room(self._folder.parent, max(len(data), _FILE_BYTES)):
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                with replacing(self._folder / f"{start}-{start + len(data)}") as temporary:
                    temporary.write_bytes(data)


def _farther(a: ByteRange, b: ByteRange) -> ByteRange:
    return a if a[1] > b[1] else b


def _make_room(root: Path, n_bytes: int) -> bool:
    """Drop what was used longest ago. Other processes add too, so measure again after each tenth of the limit."""
    limit = cache_limit()
    if 5 * n_bytes > limit:
        return False
    with _lock:
        if _room.get((root, limit), 0) < n_bytes:
            files = []
            for path in root.glob("*/*"):
                with suppress(OSError):
                    files.append(((status := path.stat()).st_mtime_ns, max(status.st_size, _FILE_BYTES), path))
            _room[root, limit] = max(limit // 10, n_bytes)
            # Twice over: some of what was admitted before may still be on its way to the disk.
            excess = sum(size for _, size, _ in files) + 2 * _room[root, limit] - limit
            for _, size, path in sorted(files):
                if excess <= 0:
                    break
                excess -= size
                with suppress(OSError):
                    path.unlink()
                    path.parent.rmdir()
        _room[root, limit] -= n_bytes
    return True
