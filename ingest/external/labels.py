"""Adding or correcting labels after ingest, with no model."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.errors import Error, listing, notify
from actdb.ingest.plans.spans import overlapping
from actdb.ingest.prompts.dataset import storing_columns, user_columns
from actdb.ingest.prompts.delimited import missing_column
from actdb.ingest.prompts.sources import find_column
from actdb.ingest.prompts.tables import read_table
from actdb.store.contents.annotations import add_annotation, check_kinds
from actdb.store.files import open_parquet
from actdb.store.format.columns import kind_of
from actdb.store.format.index import read_prompts
from actdb.store.format.records import Annotation, Column, Run
from actdb.store.store import Contents, Store


def annotate(store: Store, source: Any, run_name: str | None, encoding: str) -> None:
    table = read_table(source, "prompt_id", encoding)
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
    run = contents.run(run_name) if run_name is not None else _only_run(contents, len(keys) > 1)
    if "char_start" in keys:
        keys, lines = _on_tokens(store, run, *keys.values())
        labels = labels.take(lines)
    _check_keys(store, run, pa.table(keys))
    with tempfile.TemporaryDirectory(prefix="actdb-") as folder:
        columns = stage_labels(keys, labels, Path(folder))
        annotation = Annotation("", run.dataset, contents.plans[run.plan].token_ids if "pos" in keys else None, columns)
        with store.lock():
            check_kinds(annotation, store.contents())
            add_annotation(store, annotation, Path(folder, "labels.parquet"))


def stage_labels(keys: dict[str, NDArray], labels: pa.Table, folder: Path) -> tuple[Column, ...]:
    columns = user_columns(labels.schema)
    table = pa.table([*keys.values(), *labels.columns], names=[*keys, *(column.name for column in columns)])
    with storing_columns():
        pq.write_table(table, folder / "labels.parquet", compression="zstd")
    return columns


def whole_numbers(name: str, column: pa.ChunkedArray, limit: int = 1 << 62) -> NDArray:
    if kind_of(column.type) != "integer" or column.null_count:
        raise Error(
            f"Column {name!r} holds {'empty cells' if column.null_count else kind_of(column.type)}. Give whole numbers."
        )
    values: NDArray = column.to_numpy()
    for value in values[(values < 0) | (values >= limit)]:
        raise Error(f"Column {name!r} holds {value}. Give numbers counted from 0.")
    return values.astype(np.int64, copy=False)


def _on_tokens(
    store: Store, run: Run, prompts: NDArray, starts: NDArray, ends: NDArray
) -> tuple[dict[str, NDArray], NDArray]:
    """The tokens that the spans touch, and each one's span. Of several, that is the one with most of it."""
    lengths = read_prompts(store.root / f"datasets/{run.dataset}/prompts.parquet", prompts, ["text"])
    n_chars = pc.utf8_length(lengths["text"]).fill_null(0).take(pc.index_in(prompts, lengths["prompt_id"])).fill_null(0)
    for i in np.flatnonzero((starts >= ends) | (ends > n_chars.to_numpy())):
        raise Error(
            f"Prompt {prompts[i]} of run {run.name!r} has {n_chars[i]} characters, so it has no span from {starts[i]} "
            f"to {ends[i]}. Count from 0 in the text of the prompts view, with the end left out."
        )
    tokens = read_prompts(store.root / f"plans/{run.plan}/tokens.parquet", prompts, ["pos", "char_start", "char_end"])
    lines, owners = expand_ranges(*overlapping(tokens, prompts, starts, ends))
    touched = tokens.take(lines)
    shared = np.minimum(ends[owners], touched["char_end"]) - np.maximum(starts[owners], touched["char_start"])
    order = np.lexsort((-shared, lines))
    best = order[np.unique(lines[order], return_index=True)[1]]
    if not len(best):
        raise Error(f"No span touches a token of run {run.name!r}. Check the offsets against the tokens view.")
    if n_lost := len(prompts) - len(np.unique(owners)):
        notify(f"{n_lost:,} spans touch no token: they lie in white space, or past a cut.")
    if len(best) < len(lines):
        notify("Some tokens lie in several spans. Each has the label of the span that holds most of it.")
    return {name: touched[name].to_numpy()[best].astype(np.int64) for name in ("prompt_id", "pos")}, owners[best]


def _only_run(contents: Contents, per_token: bool) -> Run:
    runs = {(run.dataset, per_token and contents.plans[run.plan].token_ids): run for run in contents.runs.values()}
    if len(runs) != 1:
        names = sorted(run.name for run in contents.runs.values())
        raise Error(f"Say whose prompts these labels are for, with --run. Runs: {listing(names)}.")
    return next(iter(runs.values()))


def _check_keys(store: Store, run: Run, keys: pa.Table) -> None:
    names = keys.column_names
    repeats = keys.group_by(names).aggregate([([], "count_all")]).filter(pc.field("count_all") > 1)
    for key in repeats.select(names)[:1].to_pylist():
        raise Error(f"The labels name {key} more than once. Keep one line for it.")
    index = f"plans/{run.plan}/tokens.parquet" if "pos" in names else f"datasets/{run.dataset}/prompts.parquet"
    with open_parquet(store.root / index) as file:
        for batch in file.iter_batches(max(1 << 20, len(keys)), columns=names):
            keys = keys.join(pa.table(batch).cast(keys.schema), names, join_type="left anti")
    for key in keys.sort_by("prompt_id")[:1].to_pylist():
        raise Error(f"Run {run.name!r} has nothing at {key}. Both count from 0; see the prompts and tokens views.")
