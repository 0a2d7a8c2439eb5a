"""Checking every byte of a store against its checksums."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from actdb._util.errors import Error, Unreadable
from actdb.store.bucket.keys import Location
from actdb.store.contents.measures import measure_files
from actdb.store.contents.vectors import read_vector, vector_paths
from actdb.store.files import file_checksum, read_json, unreadable
from actdb.store.format.arrays import Array, all_arrays
from actdb.store.format.records import Run
from actdb.store.format.tables import table_path
from actdb.store.store import Store


@dataclass(frozen=True)
class Fault:
    message: str
    folder: Location | None  # of its run, dataset, plan or annotation
    part: int | None = None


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


def _json(path: Location) -> Any:
    """None if it is missing or damaged."""
    try:
        return read_json(path)
    except Unreadable:
        raise
    except Error:
        return None


def _run_faults(store: Store, run: Run) -> Iterator[str]:
    for array in all_arrays(run, store.folder(run)):
        yield from _metadata_faults(array)
    if store.is_sealed(run):
        manifest = store.folder(run) / "manifest.json"
        try:
            yield from _table_faults(store, run, None, _json(manifest)["tables"])
        except (KeyError, TypeError):
            yield f"{manifest} of run {run.name!r} is damaged."


def _part_faults(store: Store, run: Run, part: int) -> Iterator[str]:
    arrays, chunks = all_arrays(run, store.folder(run)), run.layout.chunks(part)
    commit = store.folder(run) / "commits" / str(part)
    try:
        raw = _json(commit)
        recorded = np.array(raw["crc32c"], np.int64).reshape(len(arrays), len(chunks))
        yield from _table_faults(store, run, part, raw["tables"])
    except (KeyError, TypeError, ValueError, OverflowError):
        recorded = None
        yield f"Commit {commit} of run {run.name!r} is missing or damaged."
    places = [
        (array, chunk, None if recorded is None else int(recorded[i, j]))
        for i, array in enumerate(arrays)
        for j, chunk in enumerate(chunks)
    ]
    yield from filter(None, store.each(_chunk_fault, places))


def _table_faults(store: Store, run: Run, part: int | None, checksums: dict[str, str]) -> Iterator[str]:
    for name in run.tables:
        yield from _file_faults(table_path(store.folder(run), name, part), checksums[name])


def _metadata_faults(array: Array) -> Iterator[str]:
    path, layout, width = array.folder / "zarr.json", array.run.layout, array.spec.width
    try:
        raw = _json(path)
        found = [
            raw["shape"],
            raw["chunk_grid"]["configuration"]["chunk_shape"],
            raw["attributes"]["encoding"],
        ]
    except (KeyError, TypeError):
        found = None
    if found != [[layout.n_rows, width], [layout.rows_per_chunk, width], array.spec.encoding]:
        yield f"{path} of run {array.run.name!r} is missing, or disagrees with run.json."


def _chunk_fault(place: tuple[Array, int, int | None]) -> str | None:
    try:
        place[0].read_checked(*place[1:])
    except Unreadable:
        raise
    except Error as error:
        return str(error)
    return None
