"""Durable operations on local files, and names made from hashes. The cache of a bucket needs these too."""

import errno
import fcntl
import hashlib
import json
import os
import re
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from actdb._util.errors import Error

ID_DIGITS = 24
TEMPORARY_FILES = ".*.tmp"  # the names that `replacing_file` uses
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def content_id(value: object) -> str:
    """A folder name that depends only on a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:ID_DIGITS]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "actdb")


def sync(path: Path) -> None:
    """Wait until a file's bytes, or the names in a folder, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # On macOS, that only hands the bytes to the drive. This has the drive write out all that it holds.
        if hasattr(fcntl, "F_FULLFSYNC"):
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            except OSError as error:
                if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # as on a network share
                    raise
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, which the operating system frees when its holder dies."""
    with ExitStack() as stack:
        try:
            # filelock's fallback is a marker file. One that a killed writer left would block other machines for good.
            stack.enter_context(FileLock(folder / ".lock", fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            raise Error(
                f"Cannot write to {folder}: its file system has no locks ({error.strerror}). Mount it with flock, or "
                "write to another disk or a bucket. A store can be read without locks."
            ) from None
        yield


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`. What was written there is synced, and then renamed to `path`."""
    machine = _machine_id()
    _delete_abandoned(path.parent, machine)
    temporary = path.with_name(f".{machine}-{os.getpid()}-{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _machine_id() -> str:
    """The same for processes that see each other's process ids. Containers on one host may not."""
    namespace = Path("/proc/self/ns/pid")
    return content_id([socket.gethostname(), namespace.stat().st_ino if namespace.exists() else None])


def _delete_abandoned(folder: Path, machine: str) -> None:
    """Delete the temporary files of this machine's processes that were killed while they wrote."""
    pattern = re.compile(rf"\.{machine}-(\d{{1,9}})-\w+\.tmp")
    with suppress(OSError):
        for name in os.listdir(folder):  # noqa: PTH208
            if (match := pattern.fullmatch(name)) and not _is_running(int(match[1])):
                (folder / name).unlink(missing_ok=True)


def _is_running(process_id: int) -> bool:
    try:
        os.kill(process_id, 0)  # sends nothing
    except OSError as error:
        return error.errno != errno.ESRCH
    return True
