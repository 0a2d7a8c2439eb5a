"""Durable file operations. Whatever a reader can see was synced first and arrived by a rename."""

import hashlib
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import xxhash

from actdb._util.errors import Error, Unreadable
from actdb.store.bucket.keys import Key, Location


def content_id(value: object) -> str:
    """A folder name that depends only on a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "actdb")


def read_blocks(path: Location) -> Iterator[bytes | memoryview]:
    """A whole file from where it is stored, never from the cache."""
    if isinstance(path, Key):
        yield from path.bucket.stream(path.path)
    else:
        with path.open("rb") as file:
            yield from iter(lambda: file.read(1 << 20), b"")


def file_checksum(path: Location) -> str:
    digest = xxhash.xxh3_128()
    for block in read_blocks(path):
        digest.update(block)
    return digest.hexdigest()


def open_parquet(path: Location, **options: bool) -> pq.ParquetFile:
    return pq.ParquetFile(path.open() if isinstance(path, Key) else path, **options)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)


@contextmanager
def replacing(path: Location) -> Iterator[Path]:
    """Yield a temporary name, and move what was written there onto `path`."""
    if isinstance(path, Key):
        with tempfile.TemporaryDirectory(prefix="actdb-") as folder:
            yield Path(folder, path.name)
            path.bucket.put(path.path, Path(folder, path.name))
        return
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def delete(path: Location) -> None:
    if isinstance(path, Key):
        path.bucket.delete(path.path)
    elif path.exists():
        path.unlink()
        sync(path.parent)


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
    return Unreadable(
        f"{path} cannot be read ({error.strerror or error}). Mend its permissions or disk; if it is lost, delete it."
    )


def list_names(folder: Location) -> list[str]:
    """The names in a folder, less temporary ones."""
    try:
        names = folder.bucket.names(folder.path) if isinstance(folder, Key) else os.listdir(folder)  # noqa: PTH208
        return sorted({name for name in names if not name.startswith(".")})
    except FileNotFoundError:
        return []


@contextmanager
def writing_to(place: object) -> Iterator[None]:
    """Put a full or read-only disk into words."""
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot write to {place}: {error.strerror or error}. Nothing stored before is lost. "
            "Mend that, then run the same command again."
        ) from None
