"""A store in a bucket. With no rename there, a folder appears when its record is written, and goes when that does."""

import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from actdb.store.bucket.keys import Key, Location
from actdb.store.bucket.lease import Lease, read_lock
from actdb.store.bucket.objects import Bucket, Item, Result, concurrently
from actdb.store.files import list_names, write_json, writing_to
from actdb.store.format.records import Run
from actdb.store.store import FORMAT, Store, record_of

_held = threading.local()


class BucketStore(Store):
    root: Key

    def __init__(self, url: str) -> None:
        self._bucket = Bucket.at(url)
        super().__init__(Key(self._bucket))

    def holds(self, folder: Location) -> bool:
        return record_of(folder).is_file()

    def each(self, read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return concurrently(read, items)

    def state(self, unsealed: list[Run]) -> object:
        """Every change but a commit passes through the lock. While that is held, anything may be changing."""
        holder, etag = read_lock(self._bucket)
        commits = concurrently(lambda run: list_names(self.folder(run) / "commits"), unsealed)
        return object() if holder else (etag, commits)

    @property
    def disk(self) -> Path:
        return Path(tempfile.gettempdir())

    def free_bytes(self) -> int | None:
        return None

    @contextmanager
    def lock(self) -> Iterator[None]:
        _held.lease = Lease(self._bucket)
        with writing_to(self.root), _held.lease.held():
            if not self.exists():
                write_json(self.root / "actdb.json", {"format": FORMAT})
            yield

    @contextmanager
    def adding(self, folder: Any) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="actdb-") as name:
            yield Path(name)
            # An interrupted removal may have left commits whose chunks are gone.
            self._bucket.delete_under(folder.path)
            record = Path(name, record_of(folder).name)

            def upload(path: Path) -> None:
                self._bucket.put((folder / path.relative_to(name).as_posix()).path, path)

            concurrently(upload, (path for path in Path(name).rglob("*") if path.is_file() and path != record))
            _held.lease.renew()
            upload(record)

    def discard(self, folder: Any) -> None:
        _held.lease.renew()
        self._bucket.delete((folder / record_of(folder).name).path)
        self._bucket.delete_under(folder.path)
