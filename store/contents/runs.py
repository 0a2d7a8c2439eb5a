"""Adding runs, with the datasets and plans that they share."""

import shutil
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from actdb._util.errors import Error, notify
from actdb._util.spelling import how_to_remove, option
from actdb.store.bucket.keys import Location
from actdb.store.contents.annotations import add_annotation
from actdb.store.contents.tags import check_tags
from actdb.store.files import file_checksum, read_json
from actdb.store.format.arrays import create_arrays
from actdb.store.format.columns import fit_beside, kind_of
from actdb.store.format.index import PLAN_FILES
from actdb.store.format.records import Annotation, Column, Dataset, Plan, Run
from actdb.store.format.validation import convert, write_record
from actdb.store.local import content_id
from actdb.store.store import Contents, Store

MAX_RUNS = 10_000
LABELS_FILE = "labels.parquet"
# What to say when a key of a recipe differs, for the keys whose values would mean nothing to a user.
_RECIPE_CHANGES = {
    "weights": "other weights (fingerprint {old:.6}, now {new:.6})",
    "config": "another model config (config.json hash {old:.6}, now {new:.6})",
    "token_ids": "other token ids: the prompts, the template, the tokenizer or the truncation changed",
    "rows": "other tokens kept: {row_options} changed",
    "values": "other values",
    "completions": "other completions to score",
    "edits": "other edits, or other vectors or rows for them",
    "sweep": "another sweep",
    "method": "another method of sweeping",
    "attention": "other attention to keep",
    "measure": "other probes or vectors to measure",
    "encode": "other dictionaries to encode with",
    "sample": "other replies: the prompts or a setting of the sampling changed",
    "converted_from": "rows that were converted otherwise when they were copied",
}


@dataclass(frozen=True)
class Draft:
    """A dataset and its plan, with their Parquet files still in a temporary folder, and any labels of its tokens."""

    dataset: Dataset
    plan: Plan
    folder: Path


def check_run_name(name: object, kind: str = "run") -> None:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise Error(f"A {kind} cannot be named {name!r}. Give printable text.")


def check_are_names(names: list[str]) -> None:
    for name in names:
        if not isinstance(name, str):
            raise Error(f"{name!r:.60} is not a run's name. Give each name as an argument of its own, as with *names.")


def confirming_name(name: str) -> str:
    """Of the sweep that runs the largest of another's estimates exactly."""
    return f"{name}/confirmed"


def check_room(n_runs: int) -> None:
    if n_runs > MAX_RUNS:
        raise Error(f"That would be {n_runs:,} runs, and a store holds {MAX_RUNS:,}. Use several stores, or a sweep.")


def recipe_changes(existing: Run, recipe: dict[str, Any]) -> str:
    """What a run was made from that this recipe has otherwise, in words. Empty if they are the same."""
    changes = []
    row_options = f"{option('role')}, {option('span')} or {option('skip_special')}"
    for key in sorted({*existing.recipe, *recipe}):
        old, new = existing.recipe.get(key), recipe.get(key)
        if old != new:
            template = _RECIPE_CHANGES.get(key, "other {key} ({old}, now {new})")
            changes.append(template.format(key=key, old=str(old), new=str(new), row_options=row_options))
    return "; ".join(changes)


def check_recipe(existing: Run, recipe: dict[str, Any]) -> None:
    """Refuse to continue a run under anything but its own recipe."""
    if changes := recipe_changes(existing, recipe):
        raise Error(
            f"Run {existing.name!r} was made from {changes}.\n"
            f"Choose another {option('run')}, or remove it with: {how_to_remove(existing.name)}\n"
            f"To make it anew under this name, add {option('replace', True)}."
        )


def with_free_id(store: Store, run: Run) -> Run:
    """A new run, in a folder that no other has. Its usual one may hold a run that was renamed, or is damaged."""
    while store.holds(store.folder(run)):
        run = replace(run, id=content_id([run.id]))
    return run


def publish(store: Store, run: Run, draft: Draft) -> Run:
    """Add a run, or return the one that already has its name and recipe.

    A run of a later generation than the one that has its name is added beside that, to replace it.
    """
    with store.lock():
        contents = store.contents()
        if unreadable_runs(store, contents, run.name):
            # It may only lack its dataset or its plan, which a repair dropped and this draft brings back.
            add_indexes(store, draft, contents)
            contents = store.contents()
        existing = contents.find(run.name)
        if existing and existing.generation < run.generation:
            contents, existing = _without_index_of(existing, contents, draft), _begun(store, contents, run)
        elif existing:
            _check_continues(existing, run, contents)
        else:
            check_room(len(contents.runs) + 1)
        if unreadable := unreadable_runs(store, contents, run.name):
            raise Error(
                f"{contents.faults[unreadable[0]]} Choose another {option('run')}, or remove it with: "
                f"{how_to_remove(run.name)}"
            )
        labels = _new_labels(draft, contents)
        columns = [*draft.dataset.columns, *(labels.columns if labels else ())]
        check_tags(run, [column.name for column in columns], contents)
        add_indexes(store, draft, contents)
        if labels:
            add_annotation(store, labels, draft.folder / LABELS_FILE)
        if existing:
            return _relabel(store, existing, run)
        run = replace(with_free_id(store, run), instance=uuid.uuid4().hex)
        add_run(store, run)
        return run


def add_run(store: Store, run: Run) -> None:
    """Under the lock: make a run's folder, with no parts."""
    with store.adding(store.folder(run)) as folder:
        create_arrays(run, folder)
        for name in ("commits", *(f"tables/{table}" for table in run.tables)):
            (folder / name).mkdir(parents=True)
        write_record(folder / "run.json", asdict(run))


def _begun(store: Store, contents: Contents, wanted: Run) -> Run | None:
    """This replacement, if it was begun. Others that were begun or replaced under its name are deleted."""
    begun = None
    for run in contents.hidden_by_name(wanted.name):
        if (run.generation, run.recipe) == (wanted.generation, wanted.recipe):
            begun = run
        else:
            store.discard(store.folder(run))
    return begun


def _without_index_of(old: Run, contents: Contents, draft: Draft) -> Contents:
    """As if a dataset that only the old run has were gone, so that the new one can take its name and its columns'."""
    if old.dataset in {draft.dataset.id, *(run.dataset for run in contents.runs.values() if run.id != old.id)}:
        return contents
    datasets = {key: dataset for key, dataset in contents.datasets.items() if key != old.dataset}
    annotations = {key: labels for key, labels in contents.annotations.items() if labels.dataset != old.dataset}
    return replace(contents, datasets=datasets, annotations=annotations)


def _check_continues(existing: Run, run: Run, contents: Contents) -> None:
    check_recipe(existing, run.recipe)
    is_annotated = any(annotation.dataset == existing.dataset for annotation in contents.annotations.values())
    if is_annotated and (existing.dataset, existing.plan) != (run.dataset, run.plan):
        raise Error(
            f"Run {run.name!r} was made with other columns, and has labels added since, which new columns "
            f"would lose. Correct its columns with annotate, add {option('replace', True)}, or choose another "
            f"{option('run')}."
        )


def _new_labels(draft: Draft, contents: Contents) -> Annotation | None:
    """None if those tokens have labels already. Adding a run's own labels again would undo later corrections."""
    key = (draft.dataset.id, draft.plan.token_ids)
    if not (draft.folder / LABELS_FILE).exists():
        return None
    if any((annotation.dataset, annotation.token_ids) == key for annotation in contents.annotations.values()):
        return None
    _, _, *fields = pq.read_schema(draft.folder / LABELS_FILE)  # after prompt_id and pos
    columns = tuple(Column(field.name, field.name, kind_of(field.type)) for field in fields)
    return Annotation("", *key, _fitted(columns, contents))


def _fitted(given: tuple[Column, ...], contents: Contents) -> tuple[Column, ...]:
    columns = fit_beside(given, contents.columns())
    for column in columns:
        if column.shown_as != column.name:
            notify(
                f"Column {column.name!r} holds {column.kind} values here and another kind in an earlier "
                f"dataset, so it is shown as {column.shown_as!r}."
            )
    return columns


@dataclass(frozen=True)
class _RunName:
    name: str


def unreadable_runs(store: Store, contents: Contents, name: str) -> list[Location]:
    """The folders of runs that cannot be opened and that go by this run name or folder name."""
    if contents.find(name):
        return []  # what is damaged in a record may be the name

    def name_in(folder: Location) -> str | None:
        try:
            return convert(read_json(folder / "run.json"), _RunName, folder).name
        except Error:
            return None

    folders = [folder for folder in contents.faults if folder.parent == store.root / "runs"]
    return [folder for folder in folders if name in (folder.name, name_in(folder))]


def _with_free_names(dataset: Dataset, contents: Contents) -> Dataset:
    """Settle a new dataset's name and its columns' names, so that earlier ones keep their meaning."""
    columns = _fitted(dataset.columns, contents)
    name = dataset.name
    if any(other.name == name for other in contents.datasets.values()):
        name = f"{name}-{dataset.id:.6}"
    return replace(dataset, name=name, columns=columns)


def add_indexes(store: Store, draft: Draft, contents: Contents) -> None:
    """Add the draft's dataset and plan, unless the store has them whole."""
    for folder in (store.root / "datasets" / draft.dataset.id, store.root / "plans" / draft.plan.id):
        if folder in contents.faults:
            store.discard(folder)
    if draft.dataset.id not in contents.datasets:
        _add_index(store, "dataset", _with_free_names(draft.dataset, contents), draft.folder, ["prompts.parquet"])
    if draft.plan.id not in contents.plans:
        _add_index(store, "plan", draft.plan, draft.folder, [f for f in PLAN_FILES if (draft.folder / f).exists()])


def _add_index(store: Store, kind: str, record: Dataset | Plan, source: Path, files: list[str]) -> None:
    with store.adding(store.root / f"{kind}s" / record.id) as folder:
        for name in files:
            shutil.copyfile(source / name, folder / name)
        checksums = {name: file_checksum(source / name) for name in files}
        write_record(folder / f"{kind}.json", asdict(replace(record, checksums=checksums)))


def _relabel(store: Store, existing: Run, wanted: Run) -> Run:
    """Labels are no part of a recipe: the same tokens with other columns keep their vectors."""
    run = replace(existing, dataset=wanted.dataset, plan=wanted.plan, step=wanted.step, tags=wanted.tags)
    if run != existing:
        write_record(store.folder(run) / "run.json", asdict(run))
        notify(f"Run {run.name!r} has the same tokens as before: it keeps its vectors and shows the new columns.")
    return run
