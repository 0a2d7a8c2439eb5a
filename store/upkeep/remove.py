"""Removing runs, and what only they used."""

from actdb._util.errors import Error, listing
from actdb._util.spelling import how_to_remove, how_to_verify
from actdb.store.bucket.keys import Location
from actdb.store.contents.dictionaries import drop_unused_weights, load_dictionary, record_path, users_of
from actdb.store.contents.measures import drop_stale_measures
from actdb.store.contents.runs import check_are_names, unreadable_runs
from actdb.store.contents.shared_drafts import drop_drafts
from actdb.store.files import delete, list_names
from actdb.store.format.records import ID
from actdb.store.store import Contents, Store, record_of
from actdb.store.upkeep.agreement import has_checksum


def remove(store: Store, names: list[str]) -> None:
    """Remove runs, then the datasets, plans and annotations that no other run uses."""
    check_are_names(names)
    if not store.exists():
        store.contents().run(names[0])  # raises that there is no such run, before the lock would create a store
    with store.lock():
        contents = store.contents()
        # Every name is looked up first, so that a misspelt one removes nothing.
        discard_runs(store, [folder for name in names for folder in _folders_of(store, contents, name)])


def remove_dictionary(store: Store, name: str) -> None:
    """Remove a dictionary, and the features that were made of stored rows with it."""
    if not users_of(store.contents(), name) and not (isinstance(name, str) and record_path(store, name).is_file()):
        load_dictionary(store, name)  # raises that there is none, before the lock would create a store
    with store.lock():
        users = users_of(store.contents(), name)
        if ingested := sorted({run.name for run in users if not run.attached_to}):
            raise Error(
                f"The runs {listing(ingested)} were ingested with {name!r}. Remove them first, as with: "
                f"{how_to_remove(ingested[0])}"
            )
        discard_runs(store, [store.folder(run) for run in users])
        delete(record_path(store, name))
        drop_unused_weights(store)


def discard_runs(store: Store, folders: list[Location]) -> None:
    """Under the lock: delete runs in this order, and then all that only they used."""
    ids = {folder.name for folder in folders}
    contents = store.contents()
    attached = [
        store.folder(run) for run in (contents.attached | contents.without_index).values() if run.attached_to in ids
    ]
    confirming = [store.folder(run) for key in ids for run in contents.confirming(key)]
    for folder in dict.fromkeys([*attached, *confirming, *folders]):
        store.discard(folder)
    drop_stale_measures(store)
    drop_drafts(store)  # all of them, since some may be of runs that never appeared
    _discard_unused(store)


def _folders_of(store: Store, contents: Contents, name: str) -> list[Location]:
    """`name` is a run's, or its folder's."""
    if unreadable := unreadable_runs(store, contents, name):
        return unreadable
    ids = [run.id for run in contents.runs.values() if run.name == name]
    if len(ids) > 1:
        raise Error(
            f"The runs in the folders {listing(ids)} are all named {name!r}, so a record is damaged. "
            f"Give a folder's name instead. To tell which, see: {how_to_verify()}"
        )
    if name in (*contents.hidden, *contents.attached) and not ids:
        return [store.folder(contents.all_runs[name])]
    run = contents.runs[name] if name in contents.runs and not ids else contents.run(name)
    # The hidden ones go first, or a crash would bring one of them to light.
    return [store.folder(one) for one in (*contents.hidden_by_name(run.name), run)]


def _discard_unused(store: Store) -> None:
    contents = store.contents()
    if any(folder.parent.name == "runs" for folder in contents.faults):
        return  # a run that cannot be read may use any dataset or plan
    used = {id_ for run in contents.all_runs.values() for id_ in (run.id, run.dataset, run.plan)}
    for annotation in contents.annotations.values():
        folder = store.root / "annotations" / annotation.id
        if annotation.dataset in used:
            continue
        # Without a checksum, a record that names no dataset of the store may be damaged, and its labels in use.
        if store.holds(store.root / "datasets" / annotation.dataset) or has_checksum(record_of(folder)):
            store.discard(folder)
    # Runs too: in a bucket, a writer that was killed after its run's removal may have left objects.
    for kind in ("runs", "datasets", "plans"):
        for name in list_names(store.root / kind):
            if ID.fullmatch(name) and name not in used:
                store.discard(store.root / kind / name)
