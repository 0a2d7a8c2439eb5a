"""A store in a folder, where things appear and vanish by rename."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from actdb.store.backends.folder_part import FolderPart, delete_attempts
from actdb.store.bucket.objects import Item, Result
from actdb.store.files import list_names, writing_to
from actdb.store.format.records import Run
from actdb.store.format.tables import table_path
from actdb.store.local import TEMPORARY_FILES, locked, sync, sync_tree
from actdb.store.store import Store

_FOLDERS = ("datasets", "plans", "runs", "annotations", "vectors")


class FolderStore(Store):
    root: Path

    def _is_empty(self) -> bool:
        return not self.root.is_file() and super()._is_empty()

    @property
    def path(self) -> Path:
        return self.root

    def duckdb_filesystem(self) -> None:
        return None

    def holds(self, folder: Any) -> bool:
        return bool(folder.exists())

    def read_each(self, read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return list(map(read, items))

    def state(self, unsealed: list[Run]) -> object:
        """Made of listings and file times alone, since it is asked before every query."""
        # With plans and datasets, since one that is restored after a repair brings back its runs.
        kinds = ("annotations", "vectors", "measures", "plans", "datasets")
        state: list[object] = [list_names(self.root / kind) for kind in kinds]
        with suppress(OSError), os.scandir(self.root / "dictionaries") as files:
            state.append(sorted((file.name, file.inode(), file.stat().st_ctime_ns) for file in files))
        runs = f"{self.root}/runs"
        for name in list_names(Path(runs)):
            record_version = None
            with suppress(OSError):
                status = os.stat(f"{runs}/{name}/run.json")  # noqa: PTH116 (Path is slow, and there may be thousands)
                record_version = status.st_ino, status.st_ctime_ns
            is_sealed = os.access(f"{runs}/{name}/manifest.json", os.F_OK)
            commits = None if is_sealed else list_names(Path(runs, name, "commits"))
            state.append((name, record_version, commits))
        return state

    @property
    def scratch_folder(self) -> Path:
        """The store's folder, or if there is none yet, the nearest one above it."""
        return next(path for path in (self.root, *self.root.parents) if path.exists())

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.scratch_folder).free

    @contextmanager
    def lock(self) -> Iterator[None]:
        with writing_to(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            with locked(self.root):
                if not self.exists():
                    self._write_marker()
                    sync(self.root.parent)
                for name in _FOLDERS:
                    (self.root / name).mkdir(exist_ok=True)
                yield

    @contextmanager
    def adding(self, folder: Any) -> Iterator[Path]:
        scratch = self._scratch()
        scratch.mkdir()
        try:
            yield scratch
            sync_tree(scratch)
            scratch.rename(folder)
            sync(folder.parent)
        finally:
            shutil.rmtree(scratch.parent, ignore_errors=True)

    def discard(self, folder: Any) -> None:
        scratch = self._scratch()
        folder.rename(scratch)
        self.release(folder)  # a deleted file keeps its disk space for as long as it is mapped
        sync(folder.parent)
        shutil.rmtree(scratch.parent, ignore_errors=True)

    def start_part(self, run: Run, number: int) -> FolderPart:
        return FolderPart(self.root, self.lock, run, number)

    def clear_attempts(self, run: Run) -> None:
        folder = self.root / "runs" / run.id
        delete_attempts(folder)
        # Only the lock's holder writes in these places, so what is half-made there was left by a writer that died.
        shutil.rmtree(self.root / ".scratch", ignore_errors=True)
        tables = {table_path(folder, name, 0).parent for name in run.tables}
        for place in (folder, folder / "commits", *tables, self.root / "vectors", self.root / "measures"):
            for temporary in place.glob(TEMPORARY_FILES):
                temporary.unlink(missing_ok=True)

    def _scratch(self) -> Path:
        # Only the lock's holder uses this folder, so whatever else lies in it was left by a writer that died.
        (self.root / ".scratch").mkdir(exist_ok=True)
        return self.root / ".scratch" / uuid.uuid4().hex
