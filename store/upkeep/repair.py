"""Dropping whatever is damaged and can be made again by the command that first made it."""

import shutil
import tempfile
import uuid
from dataclasses import asdict, replace
from pathlib import Path

from actdb._util.errors import listing, notify
from actdb.store.contents.writer import seal
from actdb.store.files import delete, replacing, write_json
from actdb.store.format.arrays import all_arrays, create_arrays
from actdb.store.format.records import Run
from actdb.store.format.tables import table_path
from actdb.store.store import LOST_INDEX, Store
from actdb.store.upkeep.verify import Fault, find_faults


def repair(store: Store) -> list[Fault]:
    """Returns the faults that are left: labels, measures, saved vectors and runs' records exist nowhere else."""
    if not (faults := list(find_faults(store))):
        return []
    before = store.contents()
    mended = [run for run in before.runs.values() if any(fault.folder == store.folder(run) for fault in faults)]
    indexes = {f.folder for f in faults if f.folder and f.folder.parent.name in ("datasets", "plans")}
    dropped = {run.name for run in before.runs.values() if {run.dataset, run.plan} & {index.name for index in indexes}}
    lost = {folder for folder, error in before.faults.items() if LOST_INDEX in str(error)}
    dropped |= {Run.load(folder).name for folder in lost}
    with store.lock():
        now = store.contents().runs
        # A run may have been removed and made again while it was read.
        mended = [run for run in mended if run.id in now and now[run.id].instance == run.instance]
        for run in mended:
            parts = {fault.part for fault in faults if fault.folder == store.folder(run) and fault.part is not None}
            _mend(store, run, parts)
            dropped |= {run.name} if parts else set()
        for folder in filter(store.holds, indexes):
            store.discard(folder)
    for run in mended:
        seal(store, run)
    notify(
        f"Damaged files were dropped. Run the command that made each of these again: {listing(sorted(dropped))}."
        if dropped
        else f"Repaired {len(mended):,} runs, and no rows were dropped."
    )
    handled = {*indexes, *lost, *map(store.folder, mended)}
    return [fault for fault in faults if fault.folder not in handled]


def _mend(store: Store, run: Run, parts: set[int]) -> None:
    """In this order, an interrupted repair leaves faults that the next one finds."""
    folder = store.folder(run)
    for part in parts:
        for array in all_arrays(run, folder):
            for chunk in run.layout.chunks(part):
                delete(array.chunk_place(chunk))
        for name in run.tables:
            delete(table_path(folder, name, part))
    write_json(folder / "run.json", asdict(replace(run, instance=uuid.uuid4().hex)))  # caches hold the old bytes
    delete(folder / "manifest.json")
    for part in parts:
        delete(folder / "commits" / str(part))
    with tempfile.TemporaryDirectory(prefix="actdb-") as name:
        create_arrays(run, Path(name))
        for path in Path(name).rglob("zarr.json"):
            target = folder / path.relative_to(name).as_posix()
            if isinstance(target, Path):
                target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as temporary:
                shutil.copyfile(path, temporary)
