"""Operations on one location, which is a local path or a key in a bucket. A reader never sees half of a file.

Apart from the back ends, this is the only module that asks which of the two a location is.
"""

import errno
import glob
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import xxhash

from actdb._util.errors import Error, Unreadable
from actdb._util.scratch import Scratch
from actdb.store.bucket.keys import DUCKDB_PROTOCOL, Key, Location
from actdb.store.bucket.lease import Lease
from actdb.store.local import locked, replacing_file, sync

_READ_BYTES = 1 << 20
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


def read_blocks(path: Location) -> Iterator[bytes | memoryview]:
    """A whole file from where it is stored, never from the cache."""
    if isinstance(path, Key):
        yield from path.bucket.stream(path.path)
    else:
        with path.open("rb") as file:
            while block := file.read(_READ_BYTES):
                yield block


def file_checksum(path: Location) -> str:
    digest = xxhash.xxh3_128()
    for block in read_blocks(path):
        digest.update(block)
    return digest.hexdigest()


def open_parquet(path: Location, **options: bool) -> pq.ParquetFile:
    return pq.ParquetFile(path.open() if isinstance(path, Key) else path, **options)


def duckdb_path(path: Location) -> str:
    """The name by which DuckDB reads exactly this file. For a key it needs the store's `duckdb_filesystem()`."""
    return f"{DUCKDB_PROTOCOL}://{path.path}" if isinstance(path, Key) else glob.escape(str(path))


def can_memory_map(path: Location) -> bool:
    return isinstance(path, Path)


def make_folder(folder: Location) -> None:
    """With its parents. A bucket has no folders to make."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)


def folder_lock(folder: Location) -> AbstractContextManager[object]:
    """A lock on one folder, apart from the store's own. It comes free when its holder dies."""
    if isinstance(folder, Key):
        return Lease(replace(folder.bucket, url=str(folder))).held()
    make_folder(folder)
    return locked(folder)


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yield a temporary local name, and then put what was written there at `path`, in one step."""
    if isinstance(path, Key):
        with Scratch() as folder:
            temporary = Path(folder, path.name)
            yield temporary
            path.bucket.put(path.path, temporary)
    else:
        with replacing_file(path) as temporary:
            yield temporary


def delete(path: Location) -> None:
    """A file that is already gone is no error."""
    if isinstance(path, Key):
        path.bucket.delete(path.path)
    elif path.exists():
        path.unlink()
        sync(path.parent)


def delete_tree(folder: Location) -> None:
    """File by file, so this is only for a folder that no reader relies on."""
    if isinstance(folder, Key):
        folder.bucket.delete_under(folder.path)
    else:
        shutil.rmtree(folder, ignore_errors=True)


def tree_bytes(folder: Location) -> int:
    """The size of all files under a folder."""
    if isinstance(folder, Key):
        return folder.bucket.bytes_under(folder.path)
    total = 0
    with suppress(FileNotFoundError):  # a run may be removed meanwhile
        for path in folder.rglob("[!.]*.*"):
            total += path.stat().st_size
    return total


def time_written(path: Location) -> datetime | None:
    """None in a bucket, or if the file is gone."""
    with suppress(OSError):
        if not isinstance(path, Key):
            return datetime.fromtimestamp(int(path.stat().st_mtime), UTC)
    return None


def write_json(path: Location, value: object) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1), encoding="utf-8")


def read_json(path: Location) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError) as error:
        raise Error(f"{path} cannot be read ({error.strerror}).") from None
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not valid JSON ({error}).") from None


def unreadable(path: object, error: OSError) -> Unreadable:
    if error.errno in OUT_OF_DESCRIPTORS:
        return Unreadable(f"{path} cannot be opened, since too many files are open. Raise the limit with ulimit -n.")
    return Unreadable(
        f"{path} cannot be read ({error.strerror or error}). Mend its permissions or disk; if it is lost, delete it."
    )


def list_names(folder: Location) -> list[str]:
    """The sorted names in a folder, without those that start with a dot. A missing folder has none."""
    try:
        names = folder.bucket.names(folder.path) if isinstance(folder, Key) else os.listdir(folder)  # noqa: PTH208
        return sorted({name for name in names if not name.startswith(".")})
    except FileNotFoundError:
        return []


@contextmanager
def writing_to(place: object) -> Iterator[None]:
    """Turn the OSError of a full or read-only disk into an error with a remedy."""
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot write to {place}: {error.strerror or error}. Nothing stored before is lost. "
            "Mend that, then run the same command again."
        ) from None
