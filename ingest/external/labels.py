"""Adding or correcting labels after ingest, with no model."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.errors import Error, listing, notify
from actdb._util.scratch import Scratch
from actdb._util.spelling import option
from actdb.ingest.external.label_keys import check_keys
from actdb.ingest.parsing import Words, header_of
from actdb.ingest.plans.spans import overlapping
from actdb.ingest.prompts.columns import find_column, missing_column
from actdb.ingest.prompts.dataset import storing_columns, user_columns
from actdb.ingest.prompts.pieces import Reading
from actdb.ingest.prompts.tables import read_stream, spool_table
from actdb.store.contents.annotations import add_annotation, check_kinds
from actdb.store.contents.runs import LABELS_FILE
from actdb.store.files import writing_to
from actdb.store.format.columns import kind_of
from actdb.store.format.index import IndexWriter, read_prompts
from actdb.store.format.records import Annotation, Column, Run
from actdb.store.store import Contents, Store

_KEY_LIMIT = 1 << 62
_GROUP_ROWS = 1 << 20


class LabelWriter(ExitStack):
    """Writes `labels.parquet` into a folder, if it is given any lines."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / LABELS_FILE
        self.columns: tuple[Column, ...] = ()  # the records of the label columns
        self._writer: IndexWriter | None = None

    def write(self, keys: dict[str, NDArray], labels: pa.Table) -> None:
        self.columns = self.columns or user_columns(labels.schema)
        table = pa.table([*keys.values(), *labels.columns], names=[*keys, *(column.name for column in self.columns)])
        if not self._writer:
            self.enter_context(storing_columns())
            self._writer = self.enter_context(IndexWriter(self.path, table.schema, _GROUP_ROWS, is_sorted=False))
        self._writer.write(table)


def annotate(store: Store, source: Any, run_name: str | None, encoding: str, column_names: Words | None) -> None:
    with ExitStack() as stack:
        tables = spool_table(read_stream(source, Reading(("prompt_id",), encoding, header_of(column_names))), stack)
        spellings = _key_columns(next(iter(tables)).column_names)
        per_token = len(spellings) > 1
        contents = store.contents()
        run = contents.run(run_name) if run_name is not None else _only_run(contents, per_token=per_token)
        folder = stack.enter_context(Scratch())
        with writing_to(folder), LabelWriter(folder) as writer:
            # Spans are weighed against each other, so they are all held at once.
            for table in [pa.concat_tables(tables)] if "char_start" in spellings else tables:
                keys = {key: whole_numbers(key, table[name]) for key, name in spellings.items()}
                labels = table.drop_columns(list(spellings.values()))
                if "char_start" in keys:
                    keys, lines = _on_tokens(store, run, keys["prompt_id"], keys["char_start"], keys["char_end"])
                    labels = labels.take(lines)
                writer.write(keys, labels)
        check_keys(store, run, writer.path, per_token=per_token)
        annotation = Annotation(
            "", run.dataset, contents.plans[run.plan].token_ids if per_token else None, writer.columns
        )
        with store.lock():
            contents = store.contents()
            if run.dataset not in contents.datasets:
                raise Error(f"Run {run.name!r} was removed or replaced while it was being labelled. Try again.")
            check_kinds(annotation, contents)
            add_annotation(store, annotation, writer.path)


def _key_columns(names: list[str]) -> dict[str, str]:
    """How the table spells each of its keys."""
    found = {key: name for key in ("prompt_id", "pos", "char_start", "char_end") if (name := find_column(names, key))}
    if "prompt_id" not in found:
        raise missing_column("the labels", "prompt_id", names)
    if len(found) == len(names):
        raise Error(f"The table has only {listing(found)}. Add a column of labels.")
    if list(found)[1:] not in ([], ["pos"], ["char_start", "char_end"]):
        raise Error(
            f"The labels are keyed by {listing(found)}. Beside prompt_id, give pos, or char_start and char_end."
        )
    return found


def whole_numbers(name: str, column: pa.ChunkedArray, limit: int = _KEY_LIMIT) -> NDArray:
    if kind_of(column.type) != "integer" or column.null_count:
        raise Error(
            f"Column {name!r} holds {'empty cells' if column.null_count else kind_of(column.type)}. Give whole numbers."
        )
    values: NDArray = column.to_numpy()
    if values.min() < 0 or values.max() >= limit:
        outside = values[(values < 0) | (values >= limit)]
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
