"""Recognising an import that is in the store already, though its ids have come out otherwise.

An import's plan is named by the bytes of its Parquet files, which depend on PyArrow's version. Its dataset, if it has
no texts, is named after the run, which may have been renamed since.
"""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import xxhash

from actdb.ingest.prompts.dataset import spelt
from actdb.store.bucket.keys import Location
from actdb.store.contents.runs import LABELS_FILE, Draft
from actdb.store.files import file_checksum, open_parquet
from actdb.store.format.records import Dataset, Plan
from actdb.store.local import content_id
from actdb.store.store import Contents, Store


def recognised(store: Store, name: str, draft: Draft, *, has_text: bool) -> Draft:
    """The draft, with the dataset and the plan of the run of that name if they hold the same lines."""
    contents = store.contents()
    if not has_text:
        draft = replace(draft, dataset=_own_dataset(store, contents, name, draft))
    run = contents.find(name)
    if run and run.dataset == draft.dataset.id and run.plan != draft.plan.id:
        plan = contents.plans[run.plan]
        if _is_same_plan(store, contents, plan, draft):
            return replace(draft, plan=plan)
    return draft


def _own_dataset(store: Store, contents: Contents, name: str, draft: Draft) -> Dataset:
    run, dataset = contents.find(name), draft.dataset
    if run and run.dataset == dataset.id:
        return dataset
    if run and contents.datasets[run.dataset].n_prompts == dataset.n_prompts:
        stored = store.root / f"datasets/{run.dataset}/prompts.parquet"
        if _has_same_lines(stored, draft.folder / "prompts.parquet"):
            return contents.datasets[run.dataset]
    # A run that once had this name keeps its labels to itself.
    of_others = {other.dataset for other in contents.runs.values() if other.name != name}
    while dataset.id in of_others:
        dataset = replace(dataset, id=content_id([dataset.id]))
    return dataset


def _is_same_plan(store: Store, contents: Contents, plan: Plan, draft: Draft) -> bool:
    # A plan's `token_ids` is the checksum of its own token labels, if it has any.
    own_labels = [
        store.root / "annotations" / labels.id / LABELS_FILE
        for labels in contents.annotations.values()
        if labels.dataset == draft.dataset.id and labels.checksums.get(LABELS_FILE) == plan.token_ids
    ]
    if plan.n_rows != draft.plan.n_rows or bool(own_labels) != (draft.folder / LABELS_FILE).exists():
        return False
    stored = [store.root / f"plans/{plan.id}/rows.parquet", *own_labels[:1]]
    return all(_has_same_lines(path, draft.folder / path.name) for path in stored)


def _has_same_lines(stored: Location, new: Path) -> bool:
    try:
        return file_checksum(stored) == file_checksum(new) or _contents_of(stored) == _contents_of(new)
    except (OSError, ValueError):  # the stored file is damaged, which is for verify to report
        return False


def _contents_of(path: Location) -> list[tuple[str, str]]:
    with open_parquet(path, pre_buffer=False) as file:
        digests = {name: xxhash.xxh3_128() for name in file.schema_arrow.names}
        for batch in file.iter_batches():
            for name, digest in digests.items():
                digest.update(spelt(pa.chunked_array([batch[name]])))
    return [(name, digest.hexdigest()) for name, digest in digests.items()]
