"""Where the shards of a run keep the draft that one of them planned: `.drafts/<hash of the run's name>/<key>/`.

Nothing there is part of the store. Whoever finds it missing or damaged plans again, so it may be deleted at any time.
"""

import shutil
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from actdb.store.bucket.keys import Key, Location
from actdb.store.bucket.lease import Lease
from actdb.store.files import content_id, read_blocks, replacing
from actdb.store.store import Store


def drafts_folder(store: Store, run_name: str | None = None) -> Location:
    """That of one run, or of all."""
    return store.root / ".drafts" if run_name is None else store.root / ".drafts" / content_id(run_name)


def drop_drafts(store: Store, run_name: str | None = None) -> None:
    folder = drafts_folder(store, run_name)
    if isinstance(folder, Key):
        folder.bucket.delete_under(folder.path)
    else:
        shutil.rmtree(folder, ignore_errors=True)


def planning_lock(folder: Location) -> AbstractContextManager[object]:
    """A lock for this folder alone. Like the store's own, it comes free when its holder dies."""
    if isinstance(folder, Key):
        return Lease(replace(folder.bucket, url=str(folder))).held()
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / ".lock")


def copy_file(source: Location, target: Location) -> None:
    """The copy appears whole."""
    if isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
    with replacing(target) as temporary, temporary.open("wb") as file:
        file.writelines(read_blocks(source))
