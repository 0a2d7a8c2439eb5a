"""Checking every byte of a store against its checksums, and its records against each other."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from actdb._util.errors import Error, Unreadable
from actdb._util.scratch import Scratch
from actdb.store.bucket.keys import Location
from actdb.store.contents.dictionaries import read_dictionary, record_paths, weights_path
from actdb.store.contents.measures import measure_files
from actdb.store.contents.vectors import read_vector, vector_paths
from actdb.store.files import file_checksum, read_json, unreadable
from actdb.store.format.arrays import CHECKSUM_BYTES, Array, all_arrays, create_arrays
from actdb.store.format.commits import Commit, Manifest, commit_path, manifest_path
from actdb.store.format.records import Annotation, Dataset, Plan, Run
from actdb.store.format.tables import merged, table_path
from actdb.store.format.validation import Record, damaged
from actdb.store.store import Contents, Store, record_of
from actdb.store.upkeep.agreement import differ_slightly, disagreements, has_checksum, run_disagreements

_ZARR_KEYS = (
    *("zarr_format", "node_type", "shape", "data_type", "fill_value"),
    *("chunk_grid", "chunk_key_encoding", "codecs", "attributes"),
)


@dataclass(frozen=True)
class Fault:
    message: str
    folder: Location | None  # of its run, dataset, plan or annotation
    part: int | None = None
    # Whether what is damaged is the folder's record, or the part's commit. The files beside it may then be whole.
    in_record: bool = False


def find_faults(store: Store) -> Iterator[Fault]:
    """An unfinished run is no fault. A failed read raises, since a repair would drop what may be whole."""
    contents = store.contents()
    for folder, fault in contents.faults.items():
        if isinstance(fault, Unreadable):
            raise fault
        yield Fault(str(fault), folder, in_record=True)
    faulty = set()
    for kind in ("datasets", "plans", "annotations"):
        for record in getattr(contents, kind).values():
            for found in _index_faults(store.root / kind / record.id, record):
                faulty.add(record.id)
                yield found
    for path in vector_paths(store):
        try:
            read_vector(path)
        except Error as error:
            yield Fault(str(error), None)
    for path in record_paths(store):
        try:
            saved = read_dictionary(path)
            yield from (Fault(message, None) for message in _file_faults(weights_path(store, saved), saved.weights))
        except Error as error:
            yield Fault(str(error), None)
    for file in measure_files(store):
        yield from (Fault(message, None) for message in _file_faults(file.path, file.checksum))
    for labels in contents.annotations.values():
        yield from _record_faults(store.root / "annotations" / labels.id, _lost_owners(store, contents, labels))
    for run in contents.all_runs.values():
        yield from _run_faults(store, run, None if run.plan in faulty else contents.plans[run.plan])


def _record_faults(folder: Location, reasons: Iterable[str]) -> list[Fault]:
    return [Fault(str(damaged(record_of(folder), reason)), folder, in_record=True) for reason in reasons]


def _index_faults(folder: Location, record: Dataset | Plan | Annotation) -> list[Fault]:
    """What a record says of its files is checked only if they are whole."""
    faults, is_whole = [], True
    for name, recorded in record.checksums.items():
        found = _checksum_of(folder / name)
        if found and differ_slightly(found, recorded):
            faults += _record_faults(folder, [f"one character of the checksum of {name} is wrong"])
        elif found != recorded:
            faults.append(Fault(_file_fault(folder / name, found), folder))
            is_whole = False
    return faults + _record_faults(folder, disagreements(folder, record, read_files=is_whole))


def _lost_owners(store: Store, contents: Contents, labels: Annotation) -> Iterator[str]:
    """Labels outlive their plan, and a dataset that a repair has dropped. So only a near miss is sure to be damage."""
    if any(differ_slightly(labels.dataset, name) for name in contents.datasets):
        yield "one character of its dataset is wrong"
    elif not store.holds(store.root / "datasets" / labels.dataset) and not contents.faults:
        yield "its dataset is not in the store"
    if any(differ_slightly(labels.token_ids or "", plan.token_ids) for plan in contents.plans.values()):
        yield "one character of its token_ids is wrong"


def _checksum_of(path: Location) -> str | None:
    """None if the file is missing."""
    try:
        return file_checksum(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(path, error) from None


def _file_fault(path: Location, found: str | None) -> str:
    return f"{path} was altered: its checksum is wrong." if found else f"{path} is missing."


def _file_faults(path: Location, checksum: str) -> Iterator[str]:
    if (found := _checksum_of(path)) != checksum:
        yield _file_fault(path, found)


def _unless_damaged(load: Callable[[], Record]) -> Record | None:
    """None if the record is missing or damaged."""
    try:
        return load()
    except Unreadable:
        raise
    except Error:
        return None


def _run_faults(store: Store, run: Run, plan: Plan | None) -> list[Fault]:
    """Files are not judged by a record that is damaged. `plan` is None if it is faulty itself."""
    folder = store.folder(run)
    if faults := _record_faults(folder, run_disagreements(folder, run, plan)):
        return faults
    faults = [Fault(message, folder) for message in _metadata_faults(store, run)]
    parts = sorted(store.committed_parts(run))
    of_parts = [fault for part in parts for fault in part_faults(store, run, part)]
    if faults and parts and {fault.part for fault in of_parts} == set(parts) and not has_checksum(record_of(folder)):
        return _record_faults(folder, ["neither the arrays' metadata nor any part agrees with it"])
    if store.is_sealed(run):
        manifest = _unless_damaged(lambda: Manifest.load(run, folder))
        if manifest:
            for name in merged(run.tables):
                faults += [
                    Fault(m, folder) for m in _file_faults(table_path(folder, name, None), manifest.tables[name])
                ]
        else:
            faults.append(Fault(f"{manifest_path(folder)} of run {run.name!r} is damaged.", folder))
    return faults + of_parts


def part_faults(store: Store, run: Run, part: int) -> Iterator[Fault]:
    folder = store.folder(run)
    commit = _unless_damaged(lambda: Commit.load(run, folder, part))
    bad_commit = Fault(
        f"Commit {commit_path(folder, part)} of run {run.name!r} is missing or damaged.", folder, part, in_record=True
    )
    if commit:
        for name in run.tables:
            path = table_path(folder, name, part)
            found = _checksum_of(path)
            if found and differ_slightly(found, commit.tables[name]):
                yield bad_commit
            elif found != commit.tables[name]:
                yield Fault(_file_fault(path, found), folder, part)
    else:
        yield bad_commit

    def chunk_fault(place: tuple[Array, int, int | None]) -> Fault | None:
        array, chunk, recorded = place
        try:
            array.read_checked(chunk, recorded)
        except Unreadable:
            raise
        except Error as error:
            if _commit_misspells(array, chunk, recorded):
                return bad_commit
            return Fault(str(error), folder, part)
        return None

    chunks = [
        (array, chunk, commit.crc32c[i][j] if commit else None)
        for i, array in enumerate(all_arrays(run, folder))
        for j, chunk in enumerate(run.layout.chunks(part))
    ]
    yield from filter(None, store.read_each(chunk_fault, chunks))


def _commit_misspells(array: Array, chunk: int, recorded: int | None) -> bool:
    """Whether a chunk is whole, and its commit has its checksum but for one digit."""
    if _unless_damaged(lambda: array.read_checked(chunk, None)) is None:
        return False
    own = int.from_bytes(array.chunk_location(chunk).read_bytes()[-CHECKSUM_BYTES:], "little")
    return differ_slightly(f"{own:010}", f"{recorded:010}")


def _metadata_faults(store: Store, run: Run) -> Iterator[str]:
    """Each zarr.json must say what a new one would. It is Zarr's own file, and has no checksum."""
    with Scratch() as scratch:
        create_arrays(run, scratch)
        for expected in sorted(scratch.rglob("zarr.json")):
            path = store.folder(run) / expected.relative_to(scratch).as_posix()
            if _zarr_metadata(path) != _zarr_metadata(expected):
                yield f"{path} of run {run.name!r} is missing, or disagrees with run.json."


def _zarr_metadata(path: Location) -> list[object] | None:
    values = _unless_damaged(lambda: read_json(path))
    return [values.get(key) for key in _ZARR_KEYS] if isinstance(values, dict) else None
