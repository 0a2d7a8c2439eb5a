"""The labels that were added to a run follow its prompts into the run that replaces it.

A prompt is known by its text. If several have that text, it must have kept its `prompt_id` too. A label of a token
follows only if all the prompt's tokens are the same. Labels exist nowhere else, so a replacement that would lose a
whole column of them, or show other values in their place, is refused.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing, notify
from actdb._util.scratch import Scratch, scratch_database
from actdb._util.spelling import how_to_remove, how_to_verify, option
from actdb.store.contents.annotations import add_annotation, damaged_labels
from actdb.store.contents.runs import LABELS_FILE, Draft
from actdb.store.contents.shared_drafts import copy_file
from actdb.store.files import duckdb_path, file_checksum, open_parquet, writing_to
from actdb.store.format.columns import compatible
from actdb.store.format.index import IndexWriter
from actdb.store.format.records import Annotation, Dataset, Plan, Run
from actdb.store.store import Contents, Store

# Each side's table has `prompt_id`, and `key` to know a prompt by. A key on more than two lines is repeated.
_PAIRS = """
    WITH lines AS (SELECT *, false AS is_new FROM old UNION ALL SELECT *, true FROM new),
    placed AS (SELECT *, if(count(*) OVER (PARTITION BY key) > 2, prompt_id, -1) AS place FROM lines)
    SELECT min(prompt_id) FILTER (NOT is_new) AS old_id, min(prompt_id) FILTER (is_new) AS new_id
    FROM placed WHERE key IS NOT NULL GROUP BY key, place HAVING old_id IS NOT NULL AND new_id IS NOT NULL"""
_TOKENS = "(SELECT prompt_id, sum(hash(pos, token_id)) AS tokens FROM read_parquet(?) GROUP BY ALL)"
_SAME_TOKENS = f"""
    SELECT old_id, new_id FROM pairs JOIN {_TOKENS} a ON a.prompt_id = old_id JOIN {_TOKENS} b ON b.prompt_id = new_id
    WHERE a.tokens = b.tokens ORDER BY old_id"""


@dataclass(frozen=True)
class _Moved:
    """Labels under the new prompts' ids, in a temporary file."""

    labels: Annotation
    path: Path
    n_lines: int  # before the move
    n_kept: int
    shown_by: Run | None  # a run that has the new prompts already, and would show them too


def check_labels_can_follow(store: Store, contents: Contents, old: Run, draft: Draft) -> None:
    """Before a replacement begins: refuse it, or say what becomes of the labels."""
    with _moving(store, contents, old, draft) as moved:
        if moved:
            n_lost = sum(one.n_lines - one.n_kept for one in moved)
            lost = f" {n_lost:,} of their lines are lost: their prompts are gone, changed, or repeated and moved."
            notify(f"Run {old.name!r} keeps the labels that were added in {_names(moved)}.{lost if n_lost else ''}")
    if old.dataset == draft.dataset.id and _added_labels(contents, old) and not _has_text(store, old):
        notify(f"Run {old.name!r} keeps the labels that were added, by prompt_id alone, since its rows have no text.")


def carry_labels(store: Store, run_id: str) -> None:
    """Under the lock, before a replacement is sealed. After a crash they are added again, which changes no value."""
    contents = store.contents()
    new = contents.hidden.get(run_id)
    if not new:  # the old run is gone
        return
    with Scratch() as empty:
        stored = Draft(contents.datasets[new.dataset], contents.plans[new.plan], empty)
        with _moving(store, contents, contents.run(new.name), stored) as moved:
            for one in moved:
                if one.n_kept and not one.shown_by:
                    add_annotation(store, one.labels, one.path)


@contextmanager
def _moving(store: Store, contents: Contents, old: Run, new: Draft) -> Iterator[list[_Moved]]:
    """The old run's added labels that do not apply to the new prompts as they are, checked."""
    damaged = next((one for one in damaged_labels(contents) if one.dataset in (None, old.dataset)), None)
    if damaged:
        raise Error(f"Run {old.name!r} was not replaced, since it may have labels that cannot be read. {damaged.fault}")
    added = [one for one in _added_labels(contents, old) if not _applies(one, new.dataset.id, new.plan)]
    if not added:
        yield []
        return
    with Scratch() as folder, writing_to(folder), scratch_database(folder) as connection:
        files = _Files(store, new, folder)
        old_index = contents.datasets[old.dataset], contents.plans[old.plan]
        pairs = _pairs(connection, files, old_index, new, with_tokens=any(one.token_ids for one in added))
        moved = []
        for labels in added:
            path = folder / f"{labels.id}.parquet"
            counts = _renumber(files.of(labels, LABELS_FILE), path, *pairs[bool(labels.token_ids)])
            there = replace(labels, id="", dataset=new.dataset.id, token_ids=labels.token_ids and new.plan.token_ids)
            showing = (run for run in contents.runs.values() if _applies(there, run.dataset, contents.plans[run.plan]))
            moved.append(_Moved(there, path, *counts, next(showing, None)))
        _check_none_is_lost(old, new, moved)
        theirs = [one for one in contents.annotations.values() if _applies(one, new.dataset.id, new.plan)]
        _check_others_agree(connection, files, old, moved, theirs)
        yield moved


def _applies(labels: Annotation, dataset: str, plan: Plan) -> bool:
    return labels.dataset == dataset and labels.token_ids in (None, plan.token_ids)


def _added_labels(contents: Contents, run: Run) -> list[Annotation]:
    """Those that show in a run, oldest first, but for the ones that came with its words or its imported rows."""
    plan = contents.plans[run.plan]
    shown = [one for one in contents.annotations.values() if _applies(one, run.dataset, plan)]
    first = next((one for one in shown if one.token_ids), None)
    if first and (first.checksums.get(LABELS_FILE) == plan.token_ids or first.columns[0].name == "word_no"):
        shown.remove(first)
    return shown


def _has_text(store: Store, run: Run) -> bool:
    if run.recipe.get("engine") != "import":
        return True
    with open_parquet(store.root / f"datasets/{run.dataset}/prompts.parquet") as file:
        return any(batch["text"].null_count < len(batch) for batch in file.iter_batches(columns=["text"]))


def _names(moved: list[_Moved]) -> str:
    return listing(dict.fromkeys(column.shown_as for one in moved for column in one.labels.columns))


def _remedy(old: Run) -> str:
    return f"Choose another {option('run')}, or remove it with its labels: {how_to_remove(old.name)}"


def _check_none_is_lost(old: Run, new: Draft, moved: list[_Moved]) -> None:
    kinds = {column.name.lower(): column.kind for column in new.dataset.columns}
    following = {column.shown_as.lower() for one in moved if one.n_kept for column in one.labels.columns}
    for one in moved:
        for column in one.labels.columns:
            if one.n_lines and column.shown_as.lower() not in following:
                raise Error(
                    f"Run {old.name!r} has labels added in {column.shown_as!r}, and all would be lost: none of their "
                    f"prompts is among the new ones with the same text and tokens. {_remedy(old)}"
                )
            kind = kinds.get(column.shown_as.lower(), "null")
            if not one.shown_by and not compatible({column.kind, kind}):
                raise Error(
                    f"Run {old.name!r} has {column.kind} labels added in {column.shown_as!r}, and its new prompts have "
                    f"{kind} values there. {_remedy(old)}"
                )


@dataclass(frozen=True)
class _Files:
    """Gives a record's file as a local one, which is checked if it comes from the store."""

    store: Store
    draft: Draft
    folder: Path

    def of(self, record: Dataset | Plan | Annotation, name: str) -> Path:
        if (record is self.draft.dataset or record is self.draft.plan) and (self.draft.folder / name).exists():
            return self.draft.folder / name
        place = f"{type(record).__name__.lower()}s/{record.id}/{name}"
        source, path = self.store.root / place, self.folder / place
        if not path.exists() and source.is_file():
            copy_file(source, path)
        if not path.exists() or file_checksum(path) != record.checksums.get(name):
            raise Error(f"{source} is missing or damaged, so the run was not replaced. See: {how_to_verify()}")
        return path


def _check_others_agree(
    connection: duckdb.DuckDBPyConnection, files: _Files, old: Run, moved: list[_Moved], theirs: list[Annotation]
) -> None:
    """Labels that another run would show are not added, since that would change it. So it must have them already."""
    shared = {
        (column.shown_as, one.labels.token_ids): one.shown_by
        for one in moved
        if one.shown_by
        for column in one.labels.columns
    }
    their_files = [(labels, files.of(labels, LABELS_FILE)) for labels in theirs] if shared else []
    for (name, token_ids), other in shared.items():
        ours, ours_paths = _newest([(one.labels, one.path) for one in moved], name, token_ids)
        held, held_paths = _newest(their_files, name, token_ids)
        if not held_paths:
            fault = "lacks that column"
        else:
            query = f"SELECT count(*) FROM ({ours} EXCEPT {held})"
            n_other = connection.execute(query, ours_paths + held_paths).fetchall()[0][0]
            fault = f"lacks {n_other:,} of those labels or has other values for them" if n_other else ""
        if fault:
            raise Error(
                f"Run {old.name!r} has the added column {name!r}. Its new prompts are those of run {other.name!r}, "
                f"which {fault}. Give both the same labels with annotate. Or else: {_remedy(old)}"
            )


def _newest(files: list[tuple[Annotation, Path]], name: str, token_ids: str | None) -> tuple[str, list[str]]:
    """SQL for the label that wins for each prompt or token in a column, and the paths that are its parameters."""
    keys = ["prompt_id", "pos"] if token_ids else ["prompt_id"]
    scans, paths = [], []
    for age, (labels, path) in enumerate(files):
        for place, column in enumerate(labels.columns, len(keys) + 1):
            if labels.token_ids == token_ids and column.shown_as.lower() == name.lower():
                # As text, so that no widening can make two values one.
                scans.append(f"SELECT {', '.join(keys)}, #{place}::VARCHAR AS label, {age} AS age FROM read_parquet(?)")
                paths.append(duckdb_path(path))
    return f"SELECT {', '.join(keys)}, arg_max_null(label, age) FROM ({' UNION ALL '.join(scans)}) GROUP BY ALL", paths


def _pairs(
    connection: duckdb.DuckDBPyConnection, files: _Files, old: tuple[Dataset, Plan], new: Draft, *, with_tokens: bool
) -> list[tuple[NDArray, NDArray]]:
    """Prompts' old ids, ascending, and their new ones: for labels of prompts, and then for labels of tokens."""
    old_dataset, old_plan = old
    key = "prompt_id" if old_dataset.id == new.dataset.id else "md5_number(text)"
    for side, dataset in (("old", old_dataset), ("new", new.dataset)):
        query = f"CREATE TABLE {side} AS SELECT prompt_id, {key} AS key FROM read_parquet(?)"
        connection.execute(query, [duckdb_path(files.of(dataset, "prompts.parquet"))])
    found = [connection.execute(f"CREATE TABLE pairs AS {_PAIRS}; FROM pairs ORDER BY old_id").fetchnumpy()]
    if with_tokens:
        paths = [duckdb_path(files.of(plan, "tokens.parquet")) for plan in (old_plan, new.plan)]
        found.append(connection.execute(_SAME_TOKENS, paths).fetchnumpy())
    return [(np.asarray(one["old_id"]), np.asarray(one["new_id"])) for one in found]


def _renumber(source: Path, target: Path, old_ids: NDArray, new_ids: NDArray) -> tuple[int, int]:
    """Copy the lines of these prompts under their new ids. Returns how many lines there were, and how many are left."""
    n_kept = 0
    with open_parquet(source) as file, IndexWriter(target, file.schema_arrow, is_sorted=False) as writer:
        for batch in file.iter_batches() if len(old_ids) else ():
            prompts = batch["prompt_id"].to_numpy()
            places = old_ids.searchsorted(prompts).clip(max=len(old_ids) - 1)
            is_kept = old_ids[places] == prompts
            writer.write(pa.table(batch).filter(is_kept).set_column(0, batch.field(0), [new_ids[places[is_kept]]]))
            n_kept += int(is_kept.sum())
        return file.metadata.num_rows, n_kept
