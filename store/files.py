"""Durable file operations. Whatever a reader can see was synced first and arrived by a rename."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from actdb.store.errors import Error


def content_id(value: object) -> str:
    """A folder name that depends only on a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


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
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name, and move what was written there onto `path`."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1), encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise Error(f"{path} cannot be read ({error.strerror}).") from None
    except ValueError as error:
        raise Error(f"{path} is not valid JSON ({error}).") from None


def visible(folder: Path) -> list[str]:
    """The names in a folder, less temporary ones."""
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))  # noqa: PTH208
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
