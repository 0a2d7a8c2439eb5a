"""Where the shards of a run keep the draft that one of them planned: `.drafts/<hash of the run's name>/<key>/`.

Nothing there is part of the store. Whoever finds it missing or damaged plans again, so it may be deleted at any time.
"""

from contextlib import AbstractContextManager

from actdb.store.bucket.keys import Location
from actdb.store.files import delete_tree, folder_lock, make_folder, read_blocks, replacing
from actdb.store.local import content_id
from actdb.store.store import Store


def drafts_folder(store: Store, run_name: str | None = None) -> Location:
    """The folder of one run's drafts, or with no name the folder of all."""
    folder = store.root / ".drafts"
    return folder if run_name is None else folder / content_id(run_name)


def drop_drafts(store: Store, run_name: str | None = None) -> None:
    delete_tree(drafts_folder(store, run_name))


def planning_lock(folder: Location) -> AbstractContextManager[object]:
    """Held by the shard that plans. It is not the store's lock, so other runs can commit meanwhile."""
    return folder_lock(folder)


def copy_file(source: Location, target: Location) -> None:
    """The copy appears whole."""
    make_folder(target.parent)
    with replacing(target) as temporary, temporary.open("wb") as file:
        file.writelines(read_blocks(source))
