"""The records that say what is whole: a commit for each part of a run, and a manifest once the run is sealed."""

from dataclasses import dataclass
from typing import Annotated, Self

from msgspec import Meta

from actdb.store.bucket.keys import AnyLocation, Location
from actdb.store.format.records import Run
from actdb.store.format.tables import merged
from actdb.store.format.validation import damaged, read_record, require_keys

_Crc32 = Annotated[int, Meta(ge=0, lt=1 << 32)]


def commit_path(run_folder: AnyLocation, part: int) -> AnyLocation:
    return run_folder / "commits" / str(part)  # type: ignore[return-value]


def manifest_path(run_folder: AnyLocation) -> AnyLocation:
    return run_folder / "manifest.json"  # type: ignore[return-value]


@dataclass(frozen=True)
class Commit:
    """The checksums of a part's files. The same file may hold an audit, which `Audit.of_commit` reads."""

    crc32c: list[list[_Crc32]]  # [array][chunk of the part], with the norms as the last array
    tables: dict[str, str]  # by the table's name

    @classmethod
    def load(cls, run: Run, run_folder: Location, part: int) -> Self:
        path = commit_path(run_folder, part)
        commit = read_record(path, cls)
        require_keys(commit.tables, run.tables, path)
        n_arrays = len(run.arrays) + 1 if run.arrays else 0
        n_chunks = len(run.layout.chunks(part))
        if len(commit.crc32c) != n_arrays or any(len(checksums) != n_chunks for checksums in commit.crc32c):
            raise damaged(path, "it does not have one checksum for each chunk")
        return commit


@dataclass(frozen=True)
class Manifest:
    n_parts: int
    tables: dict[str, str]  # the checksum of each table's merged file

    @classmethod
    def load(cls, run: Run, run_folder: Location) -> Self:
        path = manifest_path(run_folder)
        manifest = read_record(path, cls)
        require_keys(manifest.tables, merged(run.tables), path)
        if manifest.n_parts != run.layout.n_parts:
            raise damaged(path, "its number of parts is not the run's")
        return manifest
