"""Adding or correcting labels after ingest, with no model."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.errors import Error, listing, notify
from actdb._util.scratch import Scratch
from actdb._util.spelling import option
from actdb.ingest.options import Words, header_of
from actdb.ingest.plans.spans import overlapping
from actdb.ingest.prompts.columns import find_column, missing_column
from actdb.ingest.prompts.dataset import storing_columns, user_columns
from actdb.ingest.prompts.pieces import Reading
from actdb.ingest.prompts.tables import read_table
from actdb.store.contents.annotations import add_annotation, check_kinds
from actdb.store.files import open_parquet
from actdb.store.format.columns import kind_of
from actdb.store.format.index import read_prompts
from actdb.store.format.records import Annotation, Column, Run
from actdb.store.store import Contents, Store

_KEY_LIMIT = 1 << 62
_LINES_PER_READ = 1 << 20


def annotate(store: Store, source: Any, run_name: str | None, encoding: str, column_names: Words | None) -> None:
    table = read_table(source, Reading(("prompt_id",), encoding, header_of(column_names)))
    found = {key: find_column(table.column_names, key) for key in ("prompt_id", "pos", "char_start", "char_end")}
    if not found["prompt_id"]:
        raise missing_column("the labels", "prompt_id", table.column_names)
    keys = {key: whole_numbers(key, table[name]) for key, name in found.items() if name}
    labels = table.drop_columns([name for name in found.values() if name])
    if not labels.num_columns:
        raise Error(f"The table has only {listing(keys)}. Add a column of labels.")
    if list(keys)[1:] not in ([], ["pos"], ["char_start", "char_end"]):
        raise Error(f"The labels are keyed by {listing(keys)}. Beside prompt_id, give pos, or char_start and char_end.")
    contents = store.contents()
    run = contents.run(run_name) if run_name is not None else _only_run(contents, per_token=len(keys) > 1)
    if "char_start" in keys:
        keys, lines = _on_tokens(store, run, keys["prompt_id"], keys["char_start"], keys["char_end"])
        labels = labels.take(lines)
    _check_keys(store, run, pa.table(keys))
    with Scratch() as folder:
        columns = stage_labels(keys, labels, folder)
        annotation = Annotation("", run.dataset, contents.plans[run.plan].token_ids if "pos" in keys else None, columns)
        with store.lock():
            check_kinds(annotation, store.contents())
            add_annotation(store, annotation, Path(folder, "labels.parquet"))


def stage_labels(keys: dict[str, NDArray], labels: pa.Table, folder: Path) -> tuple[Column, ...]:
    """Write `labels.parquet` into a folder, and return the records of its label columns."""
    columns = user_columns(labels.schema)
    table = pa.table([*keys.values(), *labels.columns], names=[*keys, *(column.name for column in columns)])
    with storing_columns():
        pq.write_table(table, folder / "labels.parquet", compression="zstd")
    return columns


def whole_numbers(name: str, column: pa.ChunkedArray, limit: int = _KEY_LIMIT) -> NDArray:
    if kind_of(column.type) != "integer" or column.null_count:
        raise Error(
            f"Column {name!r} holds {'empty cells' if column.null_count else kind_of(column.type)}. Give whole numbers."
        )
    values: NDArray = column.to_numpy()
    outside = values[(values < 0) | (values >= limit)]
    if len(outside):
        raise Error(f"Column {name!r} holds {outside[0]}. Give numbers counted from 0.")
    return values.astype(np.int64, copy=False)


def _on_tokens(
    store: Store, run: Run, prompts: NDArray, starts: NDArray, ends: NDArray
) -> tuple[dict[str, NDArray], NDArray]:
    """The keys of the tokens that the spans touch, and each token's span: of several, the one that holds most of it."""
    texts = read_prompts(store.root / f"datasets/{run.dataset}/prompts.parquet", prompts, ["text"])
    n_chars = pc.utf8_length(texts["text"]).take(pc.index_in(prompts, texts["prompt_id"])).fill_null(0)
    impossible = (starts >= ends) | (ends > n_chars.to_numpy())
    if impossible.any():
        i = impossible.argmax()
        raise Error(
            f"Prompt {prompts[i]} of run {run.name!r} has {n_chars[i]} characters, so it has no span from {starts[i]} "
            f"to {ends[i]}. Count from 0 in the text of the prompts view, with the end left out."
        )
    tokens = read_prompts(store.root / f"plans/{run.plan}/tokens.parquet", prompts, ["pos", "char_start", "char_end"])
    lines, spans = expand_ranges(*overlapping(tokens, prompts, starts, ends))
    touched = tokens.take(lines)
    n_shared_chars = np.minimum(ends[spans], touched["char_end"]) - np.maximum(starts[spans], touched["char_start"])
    # Sort by token, with the largest overlap first, and keep each token's first pair.
    order = np.lexsort((-n_shared_chars, lines))
    best = order[np.unique(lines[order], return_index=True)[1]]
    if not len(best):
        raise Error(f"No span touches a token of run {run.name!r}. Check the offsets against the tokens view.")
    n_lost = len(prompts) - len(np.unique(spans))
    if n_lost:
        notify(f"{n_lost:,} spans touch no token: they lie in white space, or past a cut.")
    if len(best) < len(lines):
        notify("Some tokens lie in several spans. Each has the label of the span that holds most of it.")
    return {name: touched[name].to_numpy()[best].astype(np.int64) for name in ("prompt_id", "pos")}, spans[best]


def _only_run(contents: Contents, *, per_token: bool) -> Run:
    """Any run will do if all have the same prompts and, for labels of tokens, the same tokens."""
    runs = list(contents.runs.values())
    distinct = {(run.dataset, contents.plans[run.plan].token_ids if per_token else None) for run in runs}
    if len(distinct) != 1:
        names = sorted(run.name for run in runs)
        raise Error(f"Use {option('run')} to say whose prompts these labels are for. Runs: {listing(names)}.")
    return runs[-1]


def _check_keys(store: Store, run: Run, keys: pa.Table) -> None:
    """Refuse a key that is given twice, or that names no prompt or token of the run."""
    names = keys.column_names
    repeats = keys.group_by(names).aggregate([([], "count_all")]).filter(pc.field("count_all") > 1)
    if len(repeats):
        (key,) = repeats.select(names)[:1].to_pylist()
        raise Error(f"The labels name {key} more than once. Keep one line for it.")
    index = f"plans/{run.plan}/tokens.parquet" if "pos" in names else f"datasets/{run.dataset}/prompts.parquet"
    with open_parquet(store.root / index) as file:
        for batch in file.iter_batches(max(_LINES_PER_READ, len(keys)), columns=names):
            keys = keys.join(pa.table(batch).cast(keys.schema), names, join_type="left anti")
    if len(keys):  # the anti-joins have left only keys that the run lacks
        (key,) = keys.sort_by("prompt_id")[:1].to_pylist()
        raise Error(f"Run {run.name!r} has nothing at {key}. Both count from 0; see the prompts and tokens views.")
