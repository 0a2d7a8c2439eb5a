"""A store in a folder, where things appear and vanish by rename."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from actdb.store.bucket.objects import Item, Result
from actdb.store.files import list_names, sync, sync_tree, write_json, writing_to
from actdb.store.format.records import Run
from actdb.store.store import FORMAT, Store

_FOLDERS = ("datasets", "plans", "runs", "annotations", "vectors")


class FolderStore(Store):
    root: Path

    def holds(self, folder: Any) -> bool:
        return bool(folder.exists())

    def each(self, read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return list(map(read, items))

    def state(self, unsealed: list[Run]) -> object:
        """Reads no file."""
        state: list[object] = [list_names(self.root / kind) for kind in ("annotations", "vectors", "measures")]
        runs = f"{self.root}/runs"
        for name in list_names(Path(runs)):
            status = None
            with suppress(OSError):
                status = os.stat(f"{runs}/{name}/run.json")  # noqa: PTH116 (Path is slow, and there may be thousands)
            sealed = os.access(f"{runs}/{name}/manifest.json", os.F_OK)
            commits = sealed or list_names(Path(runs, name, "commits"))
            state.append((name, status and (status.st_ino, status.st_ctime_ns), commits))
        return state

    @property
    def disk(self) -> Path:
        """On the disk where the store is, or will be."""
        return next(path for path in (self.root, *self.root.parents) if path.exists())

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.disk).free

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The system frees it when a process dies."""
        with writing_to(self.root):
            self.root.mkdir(parents=True, exist_ok=True)
            with FileLock(self.root / ".lock"):
                if not self.exists():
                    write_json(self.root / "actdb.json", {"format": FORMAT})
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
        sync(folder.parent)
        shutil.rmtree(scratch.parent, ignore_errors=True)

    def _scratch(self) -> Path:
        # Only the lock's holder uses this folder, so whatever else lies in it is a dead writer's.
        (self.root / ".scratch").mkdir(exist_ok=True)
        return self.root / ".scratch" / uuid.uuid4().hex
