"""Values for each token of a run, found by an analysis. A file's name holds its run, its age and its checksum."""

import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from actdb._util.errors import Error
from actdb.store.bucket.keys import Location
from actdb.store.files import delete, file_checksum, list_names, make_folder, replacing
from actdb.store.format.records import Run
from actdb.store.local import content_id
from actdb.store.store import Store

MEASURES = pa.schema(
    {
        "site": pa.string(),
        "layer": pa.int32(),
        "prompt_id": pa.int64(),
        "pos": pa.int32(),
        "name": pa.string(),
        "value": pa.float64(),
        "detail": pa.string(),
    }
)
# The run's id, a hash of the measure's name, the time in nanoseconds, and the file's checksum.
_FILE = re.compile(r"([0-9a-f]{24})-([0-9a-f]{24})-(\d{20})-([0-9a-f]{32})\.parquet")


@dataclass(frozen=True)
class MeasureFile:
    path: Location
    run_id: str
    key: str  # a hash of the name
    time: str
    checksum: str


def _files(store: Store) -> list[MeasureFile]:
    """Sorted by name, so that of one run and measure the newest comes last."""
    folder = store.root / "measures"
    matches = [_FILE.fullmatch(name) for name in list_names(folder)]
    return [MeasureFile(folder / match[0], *match.groups()) for match in matches if match]


def measure_files(store: Store) -> list[MeasureFile]:
    """The newest of each run and name."""
    return list({(file.run_id, file.key): file for file in _files(store)}.values())


def save_measures(store: Store, run: Run, name: str, source: Path) -> None:
    """Store a Parquet file of measures, which replaces the run's measures of that name."""
    add_measures(store, f"{run.id}-{content_id(name)}-{time.time_ns():020}-{file_checksum(source)}.parquet", source)


def add_measures(store: Store, file_name: str, source: Path) -> None:
    """Store a file under a name that is already made, as a copy from another store is."""
    run_id = file_name.partition("-")[0]
    with store.lock():
        if not store.holds(store.root / "runs" / run_id):
            raise Error("The run was removed while it was being analysed.")
        make_folder(store.root / "measures")
        with replacing(store.root / "measures" / file_name) as temporary:
            shutil.copyfile(source, temporary)
        drop_stale_measures(store)


def drop_stale_measures(store: Store) -> None:
    """Under the lock: delete the files that were replaced, and those of removed runs."""
    files = _files(store)
    newest = {(file.run_id, file.key): file for file in files}
    held = {run_id for run_id in {file.run_id for file in files} if store.holds(store.root / "runs" / run_id)}
    for file in files:
        if file != newest[file.run_id, file.key] or file.run_id not in held:
            delete(file.path)
