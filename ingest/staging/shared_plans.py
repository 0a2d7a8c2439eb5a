"""Shards plan once between them: the first to come plans, and the others wait and take its draft."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

from actdb._util.errors import Error
from actdb.store.bucket.keys import Location
from actdb.store.contents.runs import Draft
from actdb.store.contents.shared_drafts import copy_file, drafts_folder, drop_drafts, planning_lock
from actdb.store.files import file_checksum, read_json, write_json
from actdb.store.format.records import ID, Dataset, Plan
from actdb.store.store import Store

# Names the dataset and the plan, and is written after them. It is empty if planning failed.
_RECORD = "draft.json"


def plan_once(
    store: Store, run_name: str, key_of: Callable[[], str | None], plan: Callable[[], Draft], scratch: Path
) -> Draft:
    """`key_of` hashes all that decides what `plan` gives, if it can. Another shard's files are copied to `scratch`."""
    if _is_finished(store, run_name):
        drop_drafts(store, run_name)
        return plan()
    key = key_of()
    if key is None:
        return plan()
    folder = drafts_folder(store, run_name) / key

    def plan_and_share() -> Draft:
        draft = plan()
        if key_of() == key:  # or else a file changed while it was read
            with suppress(OSError):  # a full disk is reported when the run is added
                _share(draft, folder)
        return draft

    try:
        with ExitStack() as stack:
            if not (folder / _RECORD).is_file():
                with suppress(OSError):  # without the lock, shards only repeat each other's work
                    stack.enter_context(planning_lock(folder))
            if not (folder / _RECORD).is_file():  # another shard may have planned while this one waited
                try:
                    return plan_and_share()
                except Error:
                    # The others would fail too. This lets them find that out together, and not one after another.
                    with suppress(OSError, Error):
                        write_json(folder / _RECORD, {})
                    raise
        return _fetch(folder, scratch) or plan_and_share()
    finally:
        # Other shards may have finished the run meanwhile, and then nobody else would clean up.
        if _is_finished(store, run_name):
            drop_drafts(store, run_name)


def _is_finished(store: Store, run_name: str) -> bool:
    run = store.contents().find(run_name)
    return run is not None and store.is_sealed(run)


def _share(draft: Draft, folder: Location) -> None:
    """Each record goes into a folder named by its id, as in the store, so that it is checked as it is there."""
    plan_files = [path.name for path in draft.folder.glob("*.parquet") if path.name != "prompts.parquet"]
    records: list[tuple[str, Dataset | Plan, list[str]]] = [
        ("dataset", draft.dataset, ["prompts.parquet"]),
        ("plan", draft.plan, plan_files),
    ]
    for kind, record, names in records:
        for name in names:
            copy_file(draft.folder / name, folder / record.id / name)
        checksums = {name: file_checksum(draft.folder / name) for name in names}
        write_json(folder / record.id / f"{kind}.json", asdict(replace(record, checksums=checksums)))
    write_json(folder / _RECORD, {"dataset": draft.dataset.id, "plan": draft.plan.id})


def _fetch(folder: Location, scratch: Path) -> Draft | None:
    """Copy another shard's draft into `scratch`. None if any of it is missing or damaged."""
    try:
        ids = read_json(folder / _RECORD)
        if not (ID.fullmatch(ids["dataset"]) and ID.fullmatch(ids["plan"])):
            return None
        dataset, plan = Dataset.load(folder / ids["dataset"]), Plan.load(folder / ids["plan"])
        for record in (dataset, plan):
            for name, checksum in record.checksums.items():
                copy_file(folder / record.id / name, scratch / name)
                if file_checksum(scratch / name) != checksum:
                    return None
    except (Error, OSError, KeyError, TypeError):
        return None
    return Draft(replace(dataset, checksums={}), replace(plan, checksums={}), scratch)
