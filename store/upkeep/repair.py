"""Dropping whatever is damaged and can be made again by the command that first made it.

A file is dropped only if it is damaged, or is in one part or index with such a file. No damaged record condemns one.
"""

import shutil
import uuid
from contextlib import suppress
from dataclasses import asdict, replace

from actdb._util.errors import listing, notify
from actdb._util.scratch import Scratch
from actdb.store.files import delete, make_folder, replacing
from actdb.store.format.arrays import all_arrays, create_arrays
from actdb.store.format.commits import commit_path, manifest_path
from actdb.store.format.parts import RunRemoved
from actdb.store.format.records import Run
from actdb.store.format.tables import table_path
from actdb.store.format.validation import write_record
from actdb.store.store import Store
from actdb.store.upkeep.replace import finish
from actdb.store.upkeep.verify import Fault, find_faults


def repair(store: Store) -> list[Fault]:
    """Returns the faults that are left: labels, measures, saved vectors and runs' records exist nowhere else."""
    faults = list(find_faults(store))
    if not faults:
        return []
    before = store.contents()
    with_bad_record = {fault.folder for fault in faults if fault.in_record and fault.part is None}
    damaged = {fault.folder for fault in faults if fault.folder and fault.folder not in with_bad_record}
    damaged_runs = [run for run in before.all_runs.values() if store.folder(run) in damaged]
    damaged_indexes = {folder for folder in damaged if folder.parent.name in ("datasets", "plans")}
    index_ids = {folder.name for folder in damaged_indexes}
    without_index = {store.folder(run) for run in before.without_index.values()}
    to_run_again = {run.name for run in before.all_runs.values() if run.dataset in index_ids or run.plan in index_ids}
    to_run_again |= {Run.load(folder).name for folder in without_index}
    # The command that made those runs puts a new index in the place of one whose record cannot be read.
    unreadable_indexes = {folder for folder in before.faults if folder.parent.name in ("datasets", "plans")}
    with store.lock():
        now = store.contents().all_runs
        # A run may have been removed and made again while it was read.
        mended = [now[run.id] for run in damaged_runs if run.id in now and now[run.id].instance == run.instance]
        for run in mended:
            of_parts = [fault for fault in faults if fault.folder == store.folder(run) and fault.part is not None]
            _mend(store, run, of_parts)
            if of_parts:
                to_run_again.add(run.name)
        for folder in damaged_indexes:
            if store.holds(folder):
                store.discard(folder)
    for run in mended:
        with suppress(RunRemoved):  # a run that has gone needs no more repair
            finish(store, run)
    if to_run_again:
        names = listing(sorted(to_run_again))
        notify(f"Damaged files were dropped. Run the command that made each of these again: {names}.")
    else:
        notify(f"Repaired {len(mended):,} runs, and no rows were dropped.")
    handled = {*damaged_indexes, *unreadable_indexes, *without_index, *map(store.folder, mended)}
    return [fault for fault in faults if fault.folder not in handled]


def _mend(store: Store, run: Run, faults: list[Fault]) -> None:
    """Drop some parts, and write the metadata anew. Commits go last, so that a second repair can finish this one."""
    folder = store.folder(run)
    parts = {fault.part for fault in faults if fault.part is not None}
    for part in {fault.part for fault in faults if fault.part is not None and not fault.in_record}:
        for array in all_arrays(run, folder):
            for chunk in run.layout.chunks(part):
                delete(array.chunk_location(chunk))
        for name in run.tables:
            delete(table_path(folder, name, part))
    store.release(folder)
    # A new instance keeps readers from taking the old bytes out of their caches.
    write_record(folder / "run.json", asdict(replace(run, instance=uuid.uuid4().hex)))
    delete(manifest_path(folder))
    for part in parts:
        delete(commit_path(folder, part))
    with Scratch() as scratch:
        create_arrays(run, scratch)
        for path in scratch.rglob("zarr.json"):
            target = folder / path.relative_to(scratch).as_posix()
            make_folder(target.parent)
            with replacing(target) as temporary:
                shutil.copyfile(path, temporary)
