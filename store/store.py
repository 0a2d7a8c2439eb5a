"""A store's folder: what it holds, and the lock under which that changes. Readers never take the lock."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from actdb.store.errors import Error, listing
from actdb.store.files import read_json, sync, sync_tree, visible, write_json, writing_to
from actdb.store.records import Annotation, Column, Dataset, Plan, Run

FORMAT = 1
_FOLDERS = ("datasets", "plans", "runs", "annotations", "vectors")


@dataclass
class Contents:
    """Every readable record of a store, by id, and a message for each record that is not."""

    runs: dict[str, Run] = field(default_factory=dict)
    datasets: dict[str, Dataset] = field(default_factory=dict)
    plans: dict[str, Plan] = field(default_factory=dict)
    annotations: dict[str, Annotation] = field(default_factory=dict)
    faults: dict[Path, str] = field(default_factory=dict)

    def find(self, name: str) -> Run | None:
        return next((run for run in self.runs.values() if run.name == name), None)

    def run(self, name: str) -> Run:
        run = self.find(name)
        if run is None:
            raise Error(f"There is no run {name!r}. Runs: {listing(sorted(r.name for r in self.runs.values()))}.")
        return run

    def columns(self) -> list[Column]:
        owners: list[Dataset | Annotation] = [*self.datasets.values(), *self.annotations.values()]
        tags = [Column(name, name, "tag") for run in self.runs.values() for name in run.tags]
        return [*(column for owner in owners for column in owner.columns), *tags]


class Store:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if "://" in str(path):
            raise Error(f"{str(path)!r} is a URL, and a store must be a folder. Give a local or mounted path.")
        self.root = Path(path).expanduser().resolve()
        self.exists()

    def exists(self) -> bool:
        """Whether anything was ever written here. Refuses a folder that is something else."""
        marker = self.root / "actdb.json"
        if self.root.is_file() or (visible(self.root) and not marker.exists()):
            raise Error(f"{self.root} is not an actdb store (it has no actdb.json). Give a store or a new folder.")
        if not marker.exists():
            return False
        raw = read_json(marker)
        version = raw.get("format") if isinstance(raw, dict) else None
        if not isinstance(version, int) or version < 1:
            raise Error(f'{marker} is damaged: it should hold {{"format": {FORMAT}}}. Restore it from a copy.')
        if version > FORMAT:
            raise Error(
                f"{self.root} has store format {version}, newer than format {FORMAT}, "
                "which this actdb reads. Upgrade actdb."
            )
        return True

    def folder(self, run: Run) -> Path:
        return self.root / "runs" / run.id

    def contents(self) -> Contents:
        found = Contents()
        if not self.exists():
            return found
        # Runs first: they are published last, so the dataset and plan of each one listed are there.
        kinds: dict[str, type[Run | Dataset | Plan | Annotation]]
        kinds = {"runs": Run, "datasets": Dataset, "plans": Plan, "annotations": Annotation}
        for kind, record in kinds.items():
            for name in visible(self.root / kind):
                folder = self.root / kind / name
                try:
                    getattr(found, kind)[name] = record.load(folder)
                except Error as error:
                    if folder.exists():
                        found.faults[folder] = str(error)
        for run in list(found.runs.values()):
            if run.dataset not in found.datasets or run.plan not in found.plans:
                del found.runs[run.id]
                if self.folder(run).exists():
                    lost = f"datasets/{run.dataset}" if run.plan in found.plans else f"plans/{run.plan}"
                    found.faults[self.folder(run)] = f"Run {run.name!r} has lost its index, {self.root / lost}."
        return found

    def is_sealed(self, run: Run) -> bool:
        return (self.folder(run) / "manifest.json").exists()

    def is_committed(self, run: Run, part: int) -> bool:
        return (self.folder(run) / "commits" / str(part)).exists()

    def committed_parts(self, run: Run) -> frozenset[int] | range:
        if self.is_sealed(run):
            return range(run.layout.n_parts)
        names = visible(self.folder(run) / "commits")
        return frozenset(int(name) for name in names if name.isdecimal() and int(name) < run.layout.n_parts)

    @property
    def disk(self) -> Path:
        """A folder that exists on the disk where the store is, or will be."""
        return next(path for path in (self.root, *self.root.parents) if path.exists())

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.disk).free

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Hold the writers' lock, creating the store if need be. The system frees it when a process dies."""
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
    def adding(self, folder: Path) -> Iterator[Path]:
        """Under the lock: yield an empty folder, which then appears whole as `folder`."""
        scratch = self._scratch()
        scratch.mkdir()
        try:
            yield scratch
            sync_tree(scratch)
            scratch.rename(folder)
            sync(folder.parent)
        finally:
            shutil.rmtree(scratch.parent, ignore_errors=True)

    def discard(self, folder: Path) -> None:
        """Under the lock: make a folder vanish at once, then free its space."""
        scratch = self._scratch()
        folder.rename(scratch)
        sync(folder.parent)
        shutil.rmtree(scratch.parent, ignore_errors=True)

    def _scratch(self) -> Path:
        # Only the lock's holder uses this folder, so whatever else lies in it is a dead writer's.
        (self.root / ".scratch").mkdir(exist_ok=True)
        return self.root / ".scratch" / uuid.uuid4().hex
