"""Removing runs, and what only they used."""

from actdb.store.bucket.keys import Location
from actdb.store.contents.measures import drop_stale_measures
from actdb.store.contents.runs import unreadable_runs
from actdb.store.contents.shared_drafts import drop_drafts
from actdb.store.files import list_names
from actdb.store.format.records import ID
from actdb.store.store import Store


def remove(store: Store, names: list[str]) -> None:
    """Remove runs, then the datasets, plans and annotations that no other run uses."""
    if not store.exists():
        store.contents().run(names[0])  # raises that there is no such run, before the lock would create a store
    with store.lock():
        contents = store.contents()
        # Every name is looked up first, so that a misspelt one removes nothing.
        folders: set[Location] = set()
        for name in names:
            folders.update(unreadable_runs(store, contents, name) or [store.folder(contents.run(name))])
        for folder in folders:
            store.discard(folder)
        drop_stale_measures(store)
        drop_drafts(store)  # all of them, since some may be of runs that never appeared
        _discard_unused(store)


def _discard_unused(store: Store) -> None:
    contents = store.contents()
    if any(folder.parent.name == "runs" for folder in contents.faults):
        return  # a run that cannot be read may use any dataset or plan
    used = {id_ for run in contents.runs.values() for id_ in (run.id, run.dataset, run.plan)}
    for annotation in contents.annotations.values():
        if annotation.dataset not in used:
            store.discard(store.root / "annotations" / annotation.id)
    # Runs too: in a bucket, a writer that was killed after its run's removal may have left objects.
    for kind in ("runs", "datasets", "plans"):
        for name in list_names(store.root / kind):
            if ID.fullmatch(name) and name not in used:
                store.discard(store.root / kind / name)
