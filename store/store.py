"""A store, in a folder or a bucket: what it holds, and the lock under which that changes. Readers take none."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from actdb._util.errors import Error, Unreachable, listing
from actdb.store.bucket.keys import Location
from actdb.store.bucket.objects import Item, Result
from actdb.store.files import list_names, read_json
from actdb.store.format.records import Annotation, Column, Dataset, Plan, Run

FORMAT = 1
LOST_INDEX = "has lost its index"


@dataclass
class Contents:
    """Every readable record of a store, by id, and a message for each record that is not."""

    runs: dict[str, Run] = field(default_factory=dict)
    datasets: dict[str, Dataset] = field(default_factory=dict)
    plans: dict[str, Plan] = field(default_factory=dict)
    annotations: dict[str, Annotation] = field(default_factory=dict)
    faults: dict[Location, Error] = field(default_factory=dict)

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


def record_of(folder: Location) -> Location:
    """`runs/<id>` has `run.json`, and so on."""
    return folder / f"{folder.parent.name[:-1]}.json"


class Store(ABC):
    def __init__(self, root: Location) -> None:
        self.root = root
        self._exists = False
        self.exists()

    def exists(self) -> bool:
        """Whether anything was ever written here. Refuses a folder that is something else."""
        marker = self.root / "actdb.json"
        if self._exists:
            return True
        # Listed first: the marker is the first thing that a new store gets.
        is_empty = not (isinstance(self.root, Path) and self.root.is_file()) and not list_names(self.root)
        if not marker.is_file():
            if is_empty:
                return False
            raise Error(f"{self.root} is not an actdb store (it has no actdb.json). Give a store or a new folder.")
        raw = read_json(marker)
        version = raw.get("format") if isinstance(raw, dict) else None
        if not isinstance(version, int) or version < 1:
            raise Error(f'{marker} is damaged: it should hold {{"format": {FORMAT}}}. Restore it from a copy.')
        if version > FORMAT:
            raise Error(
                f"{self.root} has store format {version}, newer than format {FORMAT}, "
                "which this actdb reads. Upgrade actdb."
            )
        self._exists = not isinstance(self.root, Path)  # asking a bucket costs requests
        return True

    def folder(self, run: Run) -> Location:
        return self.root / "runs" / run.id

    def contents(self) -> Contents:
        found = Contents()
        if not self.exists():
            return found
        # Runs first: they are published last, so the dataset and plan of each one listed are there.
        kinds: dict[str, type[Run | Dataset | Plan | Annotation]]
        kinds = {"runs": Run, "datasets": Dataset, "plans": Plan, "annotations": Annotation}
        for kind, record in kinds.items():
            folders = [self.root / kind / name for name in list_names(self.root / kind)]
            for folder, loaded in zip(folders, self.each(partial(_loaded, record), folders), strict=True):
                if not isinstance(loaded, Error):
                    getattr(found, kind)[folder.name] = loaded
                elif self.holds(folder):
                    found.faults[folder] = loaded
        for run in list(found.runs.values()):
            if run.dataset not in found.datasets or run.plan not in found.plans:
                del found.runs[run.id]
                if self.holds(self.folder(run)):
                    lost = f"datasets/{run.dataset}" if run.plan in found.plans else f"plans/{run.plan}"
                    found.faults[self.folder(run)] = Error(
                        f"Run {run.name!r} {LOST_INDEX}, {self.root / lost}. Its ingest command restores that."
                    )
        return found

    def is_sealed(self, run: Run) -> bool:
        return (self.folder(run) / "manifest.json").is_file()

    def is_committed(self, run: Run, part: int) -> bool:
        return (self.folder(run) / "commits" / str(part)).is_file()

    def committed_parts(self, run: Run) -> frozenset[int] | range:
        if self.is_sealed(run):
            return range(run.layout.n_parts)
        names = list_names(self.folder(run) / "commits")
        return frozenset(int(name) for name in names if name.isdecimal() and int(name) < run.layout.n_parts)

    @abstractmethod
    def holds(self, folder: Location) -> bool:
        """Whether a run, dataset, plan or annotation is there, whole or not."""

    @abstractmethod
    def each(self, read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Read many things, at once where that is faster."""

    @abstractmethod
    def state(self, unsealed: list[Run]) -> object:
        """Changes whenever the contents do, or the commits of those runs."""

    @property
    @abstractmethod
    def disk(self) -> Path:
        """A folder for large temporary files."""

    @abstractmethod
    def free_bytes(self) -> int | None: ...

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Hold the writers' lock, creating the store if need be."""

    @abstractmethod
    def adding(self, folder: Location) -> AbstractContextManager[Path]:
        """Under the lock: yield an empty local folder, which then appears whole as `folder`."""

    @abstractmethod
    def discard(self, folder: Location) -> None:
        """Under the lock: make a folder vanish at once, then free its space."""


def _loaded(record: type[Run | Dataset | Plan | Annotation], folder: Location) -> object:
    try:
        return record.load(folder)
    except Unreachable:
        raise
    except Error as error:
        return error
