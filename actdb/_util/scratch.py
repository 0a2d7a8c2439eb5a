"""Temporary folders that do not outlast a killed process for long: whoever makes the next one clears them.

A folder's owner holds a lock on it, which the system lets go of however the process ends.
"""

import fcntl
import os
import shutil
import socket
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

if TYPE_CHECKING:
    import duckdb


class Scratch:
    """A new temporary folder. It is removed by `close`, at the end of a `with` block, or along with this object."""

    def __init__(self, parent: Path | None = None) -> None:
        """It is made in `parent`, or else in the system's temporary folder."""
        # Machines may share a temporary folder, and not see each other's locks. So each clears only its own.
        mark = f".on-{xxhash.xxh32_hexdigest(os.fsencode(socket.gethostname()))}"
        for folder in Path(parent or tempfile.gettempdir()).glob(f"actdb-*{mark}"):
            _remove_if_abandoned(folder)
        self.path = Path(tempfile.mkdtemp(prefix="actdb-", dir=parent))
        descriptor = os.open(self.path, os.O_RDONLY)
        # The mark comes after the lock, so a folder that could not be locked is never taken for abandoned.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.path = self.path.rename(f"{self.path}{mark}")
        self._remove = weakref.finalize(self, _remove_own, self.path, descriptor, os.getpid())

    def close(self) -> None:
        self._remove()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *exception: object) -> None:
        self.close()


def scratch_database(folder: Path) -> "duckdb.DuckDBPyConnection":
    """For a writer's own queries on local files. It takes little memory, and puts what does not fit into the folder."""
    import duckdb

    limits: dict[str, Any] = {"memory_limit": "300MB", "threads": 2, "temp_directory": str(folder / "spilled")}
    return duckdb.connect(config=limits | {"autoinstall_known_extensions": False})


def _remove_own(folder: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's files
        shutil.rmtree(folder, ignore_errors=True)
    os.close(descriptor)


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):  # it is locked, gone, or another user's
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(descriptor).st_uid == os.getuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(descriptor)
