"""Writing a part in a folder. Its files stay in a private folder until all of them are on the disk."""

import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from actdb._util.arrays import NDArray
from actdb.store.files import list_names, writing_to
from actdb.store.format import parts
from actdb.store.format.commits import commit_path
from actdb.store.format.records import Run
from actdb.store.format.tables import table_path, write_table
from actdb.store.format.validation import write_record
from actdb.store.local import sync

_MAX_THREADS = 3


def delete_attempts(run_folder: Path, part: int | None = None) -> None:
    """Delete the private folders of every attempt at one part, or at any."""
    for attempt in run_folder.glob(".part-*" if part is None else f".part-{part}-*"):
        shutil.rmtree(attempt, ignore_errors=True)


class FolderPart(parts.Part):
    def __init__(self, root: Path, lock: Callable[[], AbstractContextManager[None]], run: Run, number: int) -> None:
        self._root = root
        self._store_lock = lock
        self._folder = root / "runs" / run.id
        self._commit_path = commit_path(self._folder, number)
        self._staging = self._folder / f".part-{number}-{uuid.uuid4().hex}"
        super().__init__(run, self._folder, number, _MAX_THREADS)
        with self._explaining_failures():
            self._staging.mkdir()

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        with writing_to(self._root):
            try:
                yield
            except FileNotFoundError:
                # The private folder is gone. Either another writer committed this part and cleared away the other
                # attempts at it, which is as good as our own commit, or it went with the run.
                if not self._is_committed():
                    raise parts.RunRemoved.of(self._run) from None

    def _is_committed(self) -> bool:
        """By a listing. NFS remembers that a name was missing, and would hide another machine's commit."""
        return self._commit_path.name in list_names(self._commit_path.parent)

    def _write_chunks(self, chunk: int, by_array: list[list[NDArray]]) -> list[int]:
        return [parts.write_chunk(self._staging / f"{i}-{chunk}", buffers) for i, buffers in enumerate(by_array)]

    def _commit(self, checksums: list[tuple[int, ...]]) -> None:
        tables = {name: write_table(self._staging / name, name, pieces) for name, pieces in self._tables.items()}
        with self._store_lock():
            # The first attempt stands, so a value that a reader has seen never changes.
            if not self._is_committed():
                # A removal takes the lock too, so the run cannot go after this check.
                if not self._staging.exists():
                    raise parts.RunRemoved.of(self._run)
                self._move_files()
                write_record(self._commit_path, self._commit_record(checksums, tables))
            delete_attempts(self._folder, self.number)

    def _move_files(self) -> None:
        targets = {name: table_path(self._folder, name, self.number) for name in self._tables}
        for i, array in enumerate(self._arrays):
            for chunk in self._run.layout.chunks(self.number):
                targets[f"{i}-{chunk}"] = Path(array.chunk_path(chunk))
        # Missing folders are made, since a store that was copied by way of a bucket has no empty ones.
        for name, target in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            (self._staging / name).replace(target)
        (self._folder / "commits").mkdir(exist_ok=True)
        # A file's folder may itself be new, so the folder above that is synced too.
        for folder in {folder for target in targets.values() for folder in target.parents[:2]}:
            sync(folder)

    def close(self) -> None:
        super().close()
        shutil.rmtree(self._staging, ignore_errors=True)
