"""The chunk files that this process has mapped into memory, kept so that the next read need not map them again."""

import mmap
import os
import resource
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from actdb._util.arrays import NDArray

# Each map holds a file descriptor, and a process may have few. So all stores share one cache, which takes at most
# half of them. A scan of more chunks than this maps each anew, which takes a third longer.
_MAX_MAPS = 512


def _most_maps() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MAX_MAPS if limit == resource.RLIM_INFINITY else min(_MAX_MAPS, limit // 2)


@dataclass
class MappedChunk:
    file: mmap.mmap
    values: NDArray  # the rows as stored, a view of `file`
    version: object  # tells this file from another that later has its path
    is_sequential: bool = False  # whether the system was told to read ahead through all of it


class MapCache:
    """The maps that were used last, for any number of threads.

    It never closes a map, but only forgets it. Python unmaps the file when the last array that views it has gone.
    """

    def __init__(self) -> None:
        self._maps: OrderedDict[str, MappedChunk] = OrderedDict()
        self._lock = threading.Lock()
        self._n_releases = 0

    def find(self, path: str, version: object, map_file: Callable[[], MappedChunk]) -> MappedChunk:
        """The map of that version of a file. If there is none, `map_file` makes it."""
        with self._lock:
            mapped = self._maps.get(path)
            if mapped is not None and mapped.version == version:
                self._maps.move_to_end(path)
                return mapped
            n_releases = self._n_releases
        mapped = map_file()  # outside the lock, since a network file system may be slow
        with self._lock:
            # After a release the file may be deleted already, and keeping its map would keep its disk space.
            if n_releases == self._n_releases:
                self._maps[path] = mapped
                self._maps.move_to_end(path)
                while len(self._maps) > _most_maps():
                    self._maps.popitem(last=False)
        return mapped

    def release(self, folder: str = "") -> None:
        """Forget the maps of the files under an absolute path; by default, all."""
        with self._lock:
            self._n_releases += 1
            for path in list(self._maps):
                if path.startswith(f"{folder}/"):
                    del self._maps[path]

    def after_fork(self) -> None:
        """A thread that held the lock when a DataLoader forked its workers is not there to free it in them."""
        self._lock = threading.Lock()


open_maps = MapCache()
os.register_at_fork(after_in_child=open_maps.after_fork)
