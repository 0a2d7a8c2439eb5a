"""Making a run anew under its name, and giving a run another name.

A replacement is a run of the same name and the next generation. Readers pass over it until it is sealed, and over the
old run from then on. So one file makes the change, and a crash at any moment leaves one whole run under the name.
"""

from dataclasses import asdict, replace

from actdb._util.errors import Error
from actdb._util.spelling import how_to_remove
from actdb.store.contents.runs import Draft, check_run_name, confirming_name, unreadable_runs, with_free_id
from actdb.store.contents.shared_drafts import drop_drafts
from actdb.store.contents.writer import seal
from actdb.store.format.records import GENERATIONS, Run
from actdb.store.format.validation import write_record
from actdb.store.store import Contents, Store
from actdb.store.upkeep.carried_labels import carry_labels, check_labels_can_follow
from actdb.store.upkeep.remove import discard_runs


def as_new(store: Store, contents: Contents, run: Run, draft: Draft) -> Run:
    """A run that is not in the store yet, as it is to be published. If a run has its name, it will replace that."""
    old = contents.find(run.name)
    if old:
        check_labels_can_follow(store, contents, old, draft)
        # The feature keeps earlier releases from showing both runs.
        run = replace(run, generation=old.generation + 1, features=(*run.features, GENERATIONS))
    return with_free_id(store, run)


def finish(store: Store, run: Run) -> None:
    """Seal a run if every part is committed, and then delete the one that it replaces."""
    if GENERATIONS not in run.features:
        seal(store, run)
        return
    seal(store, run, lambda: carry_labels(store, run.id))
    if store.is_sealed(run):
        with store.lock():
            _clear_replaced(store, run.id)


def _clear_replaced(store: Store, run_id: str) -> None:
    """Under the lock: delete the runs that a sealed one hides, so that it is an ordinary run."""
    contents = store.contents()
    run = contents.runs.get(run_id)
    if run and GENERATIONS in run.features:
        replaced = [one for one in contents.hidden_by_name(run.name) if one.generation < run.generation]
        discard_runs(store, [store.folder(one) for one in replaced])
        write_record(store.folder(run) / "run.json", asdict(run.as_ordinary()))


def rename(store: Store, name: str, new_name: str) -> None:
    """The run keeps its folder, so its handles stay valid and its writers go on."""
    check_run_name(new_name)
    store.contents().run(name)  # raises if there is none, before the lock would create a store
    with store.lock():
        _clear_replaced(store, store.contents().run(name).id)
        contents = store.contents()
        run = contents.run(name)
        if new_name == name:
            return
        if contents.find(new_name) or unreadable_runs(store, contents, new_name):
            raise Error(
                f"There is a run {new_name!r} already. Choose another name, or remove it with: "
                f"{how_to_remove(new_name)}"
            )
        if replacement := contents.replacement(name):
            raise Error(
                f"Run {name!r} is being replaced. Finish that with the same command, or give it up with: "
                f"{how_to_remove(replacement.id)}"
            )
        write_record(store.folder(run) / "run.json", asdict(replace(run, name=new_name)))
        for other in contents.confirming(run.id):
            if other.name == confirming_name(name) and not contents.find(confirming_name(new_name)):
                write_record(store.folder(other) / "run.json", asdict(replace(other, name=confirming_name(new_name))))
        drop_drafts(store, name)
