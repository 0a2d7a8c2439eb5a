"""Removing runs, and what only they used."""

from actdb.store.contents.measures import drop_stale_measures
from actdb.store.contents.runs import unreadable_runs
from actdb.store.contents.shared_drafts import drop_drafts
from actdb.store.files import list_names
from actdb.store.format.records import ID
from actdb.store.store import Store


def remove(store: Store, names: list[str]) -> None:
    """Remove runs, then the datasets, plans and annotations that no other run uses."""
    if not store.exists():
        store.contents().run(names[0])
    with store.lock():
        contents = store.contents()
        doomed = {
            folder
            for name in names
            for folder in unreadable_runs(store, contents, name) or [store.folder(contents.run(name))]
        }
        for folder in doomed:
            store.discard(folder)
        drop_stale_measures(store)
        drop_drafts(store)  # all, since some may be of runs that never appeared
        contents = store.contents()
        if any(folder.parent.name == "runs" for folder in contents.faults):
            return  # a run that cannot be read here may use any of them
        used = {index for run in contents.runs.values() for index in (run.dataset, run.plan)}
        for annotation in contents.annotations.values():
            if annotation.dataset not in used:
                store.discard(store.root / "annotations" / annotation.id)
        used |= contents.runs.keys()  # in a bucket, a removed run's last writes may have outlived it
        for kind in ("runs", "datasets", "plans"):
            for name in set(filter(ID.fullmatch, list_names(store.root / kind))) - used:
                store.discard(store.root / kind / name)
