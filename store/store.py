"""A store, in a folder or a bucket: what it holds, and the lock under which that changes. Readers take no lock."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from actdb._util.errors import Error, Unreachable, listing
from actdb.store.bucket.keys import Location
from actdb.store.bucket.objects import Item, Result
from actdb.store.files import list_names, read_json
from actdb.store.format.commits import commit_path, manifest_path
from actdb.store.format.maps import open_maps
from actdb.store.format.parts import Part
from actdb.store.format.records import Annotation, Column, Dataset, Plan, Run
from actdb.store.format.validation import Count, check_checksum, convert, write_record

FORMAT = 1

_RecordType = type[Run | Dataset | Plan | Annotation]
# By the name of their folder. Runs come first: a run is added after its dataset and its plan, so a reader that has
# listed it will find those too.
_RECORD_TYPES: dict[str, _RecordType] = {"runs": Run, "datasets": Dataset, "plans": Plan, "annotations": Annotation}


@dataclass(frozen=True)
class _Marker:
    """actdb.json, which says that a folder is a store."""

    format: Count


@dataclass
class Contents:
    """Every readable record of a store, by id, and an error for each record that is not, by its folder.

    `hidden` has the runs that queries do not see: replacements that are not sealed yet, and runs that were replaced.
    `attached` has those that hold features of another run's rows, and show as part of that.
    """

    runs: dict[str, Run] = field(default_factory=dict)
    hidden: dict[str, Run] = field(default_factory=dict)
    attached: dict[str, Run] = field(default_factory=dict)
    without_index: dict[str, Run] = field(default_factory=dict)  # each of which is a fault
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

    @property
    def all_runs(self) -> dict[str, Run]:
        return self.runs | self.hidden | self.attached

    def attached_to(self, run: Run) -> list[Run]:
        return [one for one in self.attached.values() if one.attached_to == run.id]

    def confirming(self, run_id: str) -> list[Run]:
        """The sweeps that ran some of this one's estimates exactly. They go where it goes."""
        return [one for one in self.runs.values() if one.recipe.get("confirms") == run_id]

    def hidden_by_name(self, name: str) -> list[Run]:
        return [run for run in self.hidden.values() if run.name == name]

    def replacement(self, name: str) -> Run | None:
        """The unfinished run that is to replace the run of this name."""
        return next((run for run in self.hidden_by_name(name) if run.generation > self.run(name).generation), None)

    def columns(self) -> list[Column]:
        """All of the users' columns: those of datasets and annotations, and the tags of runs."""
        owners: list[Dataset | Annotation] = [*self.datasets.values(), *self.annotations.values()]
        tags = [Column(name, name, "tag") for run in self.all_runs.values() for name in run.tags]
        return [*(column for owner in owners for column in owner.columns), *tags]


def record_of(folder: Location) -> Location:
    """The JSON record in a folder: `runs/<id>` has `run.json`, `plans/<id>` has `plan.json`, and so on."""
    return folder / f"{folder.parent.name.removesuffix('s')}.json"


class Store(ABC):
    """What both kinds of store share. Whatever differs between them is an abstract method."""

    def __init__(self, root: Location) -> None:
        self.root = root
        self.exists()  # refuses a folder of other things at once

    def exists(self) -> bool:
        """Whether anything was ever written here. Refuses a folder that is something else."""
        marker = self.root / "actdb.json"
        # The marker is the first file of a new store. So if we list first, a store that another process is just
        # making cannot look like a folder that has files and no marker.
        is_empty = self._is_empty()
        if not marker.is_file():
            if is_empty:
                return False
            raise Error(f"{self.root} is not an actdb store (it has no actdb.json). Give a store or a new folder.")
        raw = read_json(marker)
        try:
            version = convert(check_checksum(raw, marker), _Marker, marker).format
        except Error:
            raise Error(
                f'{marker} is damaged: it should hold {{"format": {FORMAT}}}. Restore it from a copy.'
            ) from None
        if version > FORMAT:
            raise Error(
                f"{self.root} has store format {version}, newer than format {FORMAT}, "
                "which this actdb reads. Upgrade actdb."
            )
        return True

    def _is_empty(self) -> bool:
        return not list_names(self.root)

    def _write_marker(self) -> None:
        write_record(self.root / "actdb.json", {"format": FORMAT})

    def folder(self, run: Run) -> Location:
        return self.root / "runs" / run.id

    def contents(self) -> Contents:
        found = Contents()
        if not self.exists():
            return found
        for kind, record_type in _RECORD_TYPES.items():
            folders = [self.root / kind / name for name in list_names(self.root / kind)]
            for folder, loaded in zip(
                folders, self.read_each(partial(_record_or_error, record_type), folders), strict=True
            ):
                if not isinstance(loaded, Error):
                    getattr(found, kind)[folder.name] = loaded
                elif self.holds(folder):  # otherwise it was removed after it was listed, which is no fault
                    found.faults[folder] = loaded
        for run in list(found.runs.values()):
            if run.dataset not in found.datasets or run.plan not in found.plans:
                del found.runs[run.id]
                if self.holds(self.folder(run)):
                    found.without_index[run.id] = run
                    lost = f"datasets/{run.dataset}" if run.plan in found.plans else f"plans/{run.plan}"
                    found.faults[self.folder(run)] = Error(
                        f"Run {run.name!r} has lost its index, {self.root / lost}. Its ingest command restores that."
                    )
            elif run.attached_to:
                found.attached[run.id] = found.runs.pop(run.id)
        self._hide_other_generations(found)
        return found

    def _hide_other_generations(self, found: Contents) -> None:
        shown: dict[str, Run] = {}
        for run in sorted(found.runs.values(), key=lambda run: run.generation):
            older = shown.setdefault(run.name, run)
            if older.generation < run.generation:
                shown[run.name], hidden = (run, older) if self.is_sealed(run) else (older, run)
                found.hidden[hidden.id] = found.runs.pop(hidden.id)

    def is_sealed(self, run: Run) -> bool:
        return manifest_path(self.folder(run)).is_file()

    def is_committed(self, run: Run, part: int) -> bool:
        return commit_path(self.folder(run), part).is_file()

    def committed_parts(self, run: Run) -> frozenset[int] | range:
        if self.is_sealed(run):
            return range(run.layout.n_parts)
        names = list_names(self.folder(run) / "commits")
        return frozenset(int(name) for name in names if name.isdecimal() and int(name) < run.layout.n_parts)

    def release(self, folder: Location | None = None) -> None:
        """Let go of the store's mapped files, or of one folder's. Arrays that a caller still holds stay valid."""
        open_maps.release(str(folder or self.root))

    @property
    @abstractmethod
    def path(self) -> Path | str:
        """The folder or the URL, as users see it."""

    @property
    @abstractmethod
    def scratch_folder(self) -> Path:
        """A local folder for large temporary files."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """None if there is no limit."""

    @abstractmethod
    def duckdb_filesystem(self) -> Any:
        """A new fsspec file system that DuckDB needs in order to read this store, or None if it needs none."""

    @abstractmethod
    def holds(self, folder: Location) -> bool:
        """Whether a run, dataset, plan or annotation is there, whole or not."""

    @abstractmethod
    def read_each(self, read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Call `read` on each item, concurrently where that is faster. The results are in the items' order."""

    @abstractmethod
    def state(self, unsealed: list[Run]) -> object:
        """A cheap value to compare with an earlier one. It changes with the contents, and with those runs' commits."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Hold the writers' lock, creating the store if need be."""

    @abstractmethod
    def adding(self, folder: Location) -> AbstractContextManager[Path]:
        """Under the lock: yield an empty local folder, which then appears whole as `folder`."""

    @abstractmethod
    def discard(self, folder: Location) -> None:
        """Under the lock: make a folder vanish at once, then free its space."""

    @abstractmethod
    def start_part(self, run: Run, number: int) -> Part:
        """Begin an attempt at writing one part of a run."""

    @abstractmethod
    def clear_attempts(self, run: Run) -> None:
        """Under the lock, once every part is committed: delete what unfinished attempts have left."""


def _record_or_error(record_type: _RecordType, folder: Location) -> object:
    try:
        return record_type.load(folder)
    except Unreachable:
        raise  # a bucket that does not answer must not make a run look damaged
    except Error as error:
        return error
