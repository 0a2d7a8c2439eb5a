"""A store in a bucket.

A bucket has no rename. So a folder counts as there once its record is written, and as gone once that is deleted.
"""

import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from actdb._util.scratch import Scratch
from actdb.store.backends.bucket_part import BucketPart
from actdb.store.bucket.keys import Key, Location
from actdb.store.bucket.lease import Lease, read_lock
from actdb.store.bucket.objects import Bucket, Item, Result, concurrently
from actdb.store.files import list_names, writing_to
from actdb.store.format.records import Run
from actdb.store.store import Store, record_of

# The lease of the thread that holds a lock. It is not kept on the store, which threads share and workers unpickle.
_held = threading.local()


class BucketStore(Store):
    root: Key

    def __init__(self, url: str) -> None:
        self._bucket = Bucket.at(url)
        self._is_known_to_exist = False
        super().__init__(Key(self._bucket))

    def exists(self) -> bool:
        """A yes is remembered, since asking a bucket costs requests."""
        if not self._is_known_to_exist:
            self._is_known_to_exist = super().exists()
        return self._is_known_to_exist

    @property
    def path(self) -> str:
        return str(self.root)

    def duckdb_filesystem(self) -> Any:
        from actdb.store.bucket.filesystem import BucketFiles  # needs fsspec, which only the [s3] extra brings

        return BucketFiles(self._bucket)

    def holds(self, folder: Location) -> bool:
        return record_of(folder).is_file()

    def read_each(self, read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return concurrently(read, items)

    def state(self, unsealed: list[Run]) -> object:
        """Every change but a commit passes through the lock. While that is held, anything may be changing."""
        holder, lock = read_lock(self._bucket)
        commits = concurrently(lambda run: list_names(self.folder(run) / "commits"), unsealed)
        if holder:
            return object()  # equal to no other state
        # With the ids, since the caller compares this with a state that it took of other runs.
        return lock.etag if lock else None, [run.id for run in unsealed], commits

    @property
    def scratch_folder(self) -> Path:
        return Path(tempfile.gettempdir())

    def free_bytes(self) -> int | None:
        return None

    @contextmanager
    def lock(self) -> Iterator[None]:
        _held.lease = Lease(self._bucket)
        with writing_to(self.root), _held.lease.held():
            if not self.exists():
                self._write_marker()
            yield

    @contextmanager
    def adding(self, folder: Any) -> Iterator[Path]:
        with Scratch() as scratch:
            yield scratch
            # An interrupted removal may have left commits whose chunks are gone.
            self._bucket.delete_under(folder.path)
            record = scratch / record_of(folder).name

            def upload(path: Path) -> None:
                self._bucket.put((folder / path.relative_to(scratch).as_posix()).path, path)

            concurrently(upload, (path for path in scratch.rglob("*") if path.is_file() and path != record))
            _held.lease.renew()  # raises if the lock was lost, before the record makes the folder visible
            upload(record)

    def discard(self, folder: Any) -> None:
        _held.lease.renew()
        self._bucket.delete((folder / record_of(folder).name).path)
        self._bucket.delete_under(folder.path)

    def start_part(self, run: Run, number: int) -> BucketPart:
        return BucketPart(self.root, run, number)

    def clear_attempts(self, run: Run) -> None:
        """There is nothing to clear: what an unfinished attempt wrote was adopted by the one that finished."""
