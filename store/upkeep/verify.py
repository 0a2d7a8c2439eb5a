"""Checking every byte of a store against its checksums."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from actdb._util.errors import Error, Unreadable
from actdb.store.bucket.keys import Location
from actdb.store.contents.measures import measure_files
from actdb.store.contents.vectors import read_vector, vector_paths
from actdb.store.files import file_checksum, unreadable
from actdb.store.format.arrays import Array, all_arrays
from actdb.store.format.commits import Commit, Manifest, commit_path, manifest_path
from actdb.store.format.records import Run
from actdb.store.format.tables import table_path
from actdb.store.format.validation import Record, read_record
from actdb.store.store import Store


@dataclass(frozen=True)
class Fault:
    message: str
    folder: Location | None  # of its run, dataset, plan or annotation
    part: int | None = None


@dataclass(frozen=True)
class _ChunkShape:
    chunk_shape: list[int]


@dataclass(frozen=True)
class _ChunkGrid:
    configuration: _ChunkShape


@dataclass(frozen=True)
class _Attributes:
    encoding: str


@dataclass(frozen=True)
class _ZarrMetadata:
    """The fields of an array's zarr.json that must agree with run.json."""

    shape: list[int]
    chunk_grid: _ChunkGrid
    attributes: _Attributes


def find_faults(store: Store) -> Iterator[Fault]:
    """An unfinished run is no fault. A failed read raises, since a repair would drop what may be whole."""
    contents = store.contents()
    for folder, fault in contents.faults.items():
        if isinstance(fault, Unreadable):
            raise fault
        yield Fault(str(fault), folder)
    for kind in ("datasets", "plans", "annotations"):
        for record in getattr(contents, kind).values():
            folder = store.root / kind / record.id
            for name, checksum in record.checksums.items():
                yield from (Fault(message, folder) for message in _file_faults(folder / name, checksum))
    for path in vector_paths(store):
        try:
            read_vector(path)
        except Error as error:
            yield Fault(str(error), None)
    for file in measure_files(store):
        yield from (Fault(message, None) for message in _file_faults(file.path, file.checksum))
    for run in contents.runs.values():
        yield from (Fault(message, store.folder(run)) for message in _run_faults(store, run))
        for part in sorted(store.committed_parts(run)):
            yield from (Fault(message, store.folder(run), part) for message in _part_faults(store, run, part))


def _file_faults(path: Location, checksum: str) -> Iterator[str]:
    try:
        if file_checksum(path) != checksum:
            yield f"{path} was altered: its checksum is wrong."
    except FileNotFoundError:
        yield f"{path} is missing."
    except OSError as error:
        raise unreadable(path, error) from None


def _unless_damaged(load: Callable[[], Record]) -> Record | None:
    """None if the record is missing or damaged."""
    try:
        return load()
    except Unreadable:
        raise
    except Error:
        return None


def _run_faults(store: Store, run: Run) -> Iterator[str]:
    folder = store.folder(run)
    for array in all_arrays(run, folder):
        yield from _metadata_faults(array)
    if store.is_sealed(run):
        manifest = _unless_damaged(lambda: Manifest.load(run, folder))
        if manifest:
            yield from _table_faults(store, run, None, manifest.tables)
        else:
            yield f"{manifest_path(folder)} of run {run.name!r} is damaged."


def _part_faults(store: Store, run: Run, part: int) -> Iterator[str]:
    folder = store.folder(run)
    commit = _unless_damaged(lambda: Commit.load(run, folder, part))
    if commit:
        yield from _table_faults(store, run, part, commit.tables)
    else:
        yield f"Commit {commit_path(folder, part)} of run {run.name!r} is missing or damaged."
    chunks = [
        (array, chunk, commit.crc32c[i][j] if commit else None)
        for i, array in enumerate(all_arrays(run, folder))
        for j, chunk in enumerate(run.layout.chunks(part))
    ]
    for message in store.read_each(lambda arguments: _chunk_fault(*arguments), chunks):
        if message:
            yield message


def _table_faults(store: Store, run: Run, part: int | None, checksums: dict[str, str]) -> Iterator[str]:
    for name in run.tables:
        yield from _file_faults(table_path(store.folder(run), name, part), checksums[name])


def _metadata_faults(array: Array) -> Iterator[str]:
    path = array.folder / "zarr.json"
    layout, spec = array.run.layout, array.spec
    expected = _ZarrMetadata(
        shape=[layout.n_rows, spec.n_columns],
        chunk_grid=_ChunkGrid(_ChunkShape([layout.rows_per_chunk, spec.n_columns])),
        attributes=_Attributes(spec.encoding),
    )
    if _unless_damaged(lambda: read_record(path, _ZarrMetadata)) != expected:
        yield f"{path} of run {array.run.name!r} is missing, or disagrees with run.json."


def _chunk_fault(array: Array, chunk: int, recorded: int | None) -> str | None:
    try:
        array.read_checked(chunk, recorded)
    except Unreadable:
        raise
    except Error as error:
        return str(error)
    return None
