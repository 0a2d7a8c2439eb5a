"""The labels that were added to a run follow its prompts into the run that replaces it.

A prompt is known by its text. If several have that text, it must have kept its `prompt_id` too. A label of a token
follows only if all the prompt's tokens are the same.
"""

from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, first_line, listing, notify
from actdb._util.scratch import Scratch, scratch_database
from actdb._util.spelling import how_to_remove, how_to_verify, option
from actdb.store.bucket.keys import Location
from actdb.store.contents.annotations import add_annotation
from actdb.store.contents.runs import LABELS_FILE, Draft
from actdb.store.contents.shared_drafts import copy_file
from actdb.store.files import duckdb_path, file_checksum, open_parquet, writing_to
from actdb.store.format.columns import compatible
from actdb.store.format.index import IndexWriter
from actdb.store.format.records import Annotation, Run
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


def _added_labels(contents: Contents, run: Run) -> list[Annotation]:
    """Those that show in a run, oldest first, but for the ones that came with its words or its imported rows."""
    token_ids = contents.plans[run.plan].token_ids
    shown = [
        one
        for one in contents.annotations.values()
        if one.dataset == run.dataset and one.token_ids in (None, token_ids)
    ]
    first = next((one for one in shown if one.token_ids), None)
    if first and (first.checksums.get(LABELS_FILE) == token_ids or first.columns[0].name == "word_no"):
        shown.remove(first)
    return shown


def _runs_that_would_show(contents: Contents, labels: Annotation, dataset: str, token_ids: str) -> list[Run]:
    """The runs that these labels would reach, if they were added to a dataset and a tokenisation of it."""
    runs = [run for run in contents.runs.values() if run.dataset == dataset]
    return [run for run in runs if not labels.token_ids or contents.plans[run.plan].token_ids == token_ids]


def check_labels_can_follow(contents: Contents, old: Run, draft: Draft) -> None:
    kinds = {column.name.lower(): column.kind for column in draft.dataset.columns}
    remedy = f"Choose another {option('run')}, or remove it with its labels: {how_to_remove(old.name)}"
    for labels in _added_labels(contents, old):
        others = _runs_that_would_show(contents, labels, draft.dataset.id, draft.plan.token_ids)
        theirs = {c.shown_as.lower() for run in others for one in _added_labels(contents, run) for c in one.columns}
        for column in labels.columns:
            if others and column.shown_as.lower() not in theirs:
                raise Error(
                    f"Run {old.name!r} has the added column {column.shown_as!r}. Its new prompts are those of run "
                    f"{others[0].name!r}, which lacks that column. Add it there with annotate. Or else: {remedy}"
                )
            kind = kinds.get(column.shown_as.lower(), "null")
            if not others and not compatible({column.kind, kind}):
                raise Error(
                    f"Run {old.name!r} has {column.kind} labels added in {column.shown_as!r}, and its new prompts have "
                    f"{kind} values there. {remedy}"
                )


def carry_labels(store: Store, run_id: str) -> None:
    """Under the lock, before a replacement is sealed. After a crash they are added again, which changes no value."""
    contents = store.contents()
    new = contents.hidden.get(run_id)
    if not new:  # the old run is gone
        return
    old, token_ids = contents.run(new.name), contents.plans[new.plan].token_ids
    # Prompts that another run has keep the labels that they have there.
    added = _added_labels(contents, old)
    carried = [one for one in added if not _runs_that_would_show(contents, one, new.dataset, token_ids)]
    if not carried:
        return
    n_lost = 0
    with Scratch() as folder, writing_to(folder):
        pairs = _pairs(store, old, new, folder, with_tokens=any(labels.token_ids for labels in carried))
        for labels in carried:
            source = store.root / "annotations" / labels.id / LABELS_FILE
            if not source.is_file() or file_checksum(source) != labels.checksums.get(LABELS_FILE):
                raise Error(f"{source} is damaged, so run {old.name!r} was not replaced. See: {how_to_verify()}")
            n_lines, n_kept = _renumber(source, folder / LABELS_FILE, *pairs[bool(labels.token_ids)])
            n_lost += n_lines - n_kept
            if n_kept:
                moved = replace(labels, id="", dataset=new.dataset, token_ids=labels.token_ids and token_ids)
                add_annotation(store, moved, folder / LABELS_FILE)
    names = dict.fromkeys(column.shown_as for labels in carried for column in labels.columns)
    lost = (
        f" {n_lost:,} of their lines were of prompts that are gone, changed, or repeated and moved." if n_lost else ""
    )
    notify(f"Run {new.name!r} keeps the labels that were added in {listing(names)}.{lost}")


def _pairs(store: Store, old: Run, new: Run, folder: Path, *, with_tokens: bool) -> list[tuple[NDArray, NDArray]]:
    """Prompts' old ids, ascending, and their new ones: for labels of prompts, and then for labels of tokens."""

    def local(name: str) -> str:
        copy_file(store.root / name, folder / name)
        return duckdb_path(folder / name)

    key = "prompt_id" if old.dataset == new.dataset else "md5_number(text)"
    with scratch_database(folder) as connection:
        try:
            for side, run in (("old", old), ("new", new)):
                query = f"CREATE TABLE {side} AS SELECT prompt_id, {key} AS key FROM read_parquet(?)"
                connection.execute(query, [local(f"datasets/{run.dataset}/prompts.parquet")])
            found = [connection.execute(f"CREATE TABLE pairs AS {_PAIRS}; FROM pairs ORDER BY old_id").fetchnumpy()]
            if with_tokens:
                files = [local(f"plans/{run.plan}/tokens.parquet") for run in (old, new)]
                found.append(connection.execute(_SAME_TOKENS, files).fetchnumpy())
        except duckdb.Error as error:
            raise Error(f"The prompts cannot be matched ({first_line(error)}). See: {how_to_verify()}") from None
    return [(np.asarray(one["old_id"]), np.asarray(one["new_id"])) for one in found]


def _renumber(source: Location, target: Path, old_ids: NDArray, new_ids: NDArray) -> tuple[int, int]:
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
