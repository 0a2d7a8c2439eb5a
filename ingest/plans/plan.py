"""Tokenising a dataset, and choosing the rows to keep, before any model runs."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.ingest.plans.batches import Batch, PlanSettings, read_batches
from actdb.ingest.plans.completions import Completions
from actdb.ingest.plans.token_lines import GIVEN_ROLES, kept_tokens, token_lines
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.ingest.plans.word_labels import WordTokens, label_lines, labels_schema, word_tokens
from actdb.ingest.plans.work import TYPES_FILE
from actdb.ingest.prompts.prompt_column import TOKEN_TYPES
from actdb.ingest.prompts.skipping import Skipped, find_bad, report_skipped
from actdb.ingest.tokenizing import BatchTokenizer, Tokenized, settings_restored
from actdb.store.bucket.keys import Location
from actdb.store.contents.runs import LABELS_FILE
from actdb.store.files import open_parquet
from actdb.store.format import index
from actdb.store.format.index import ROWS, IndexWriter
from actdb.store.format.records import Plan
from actdb.store.local import content_id

_ROW_KEYS = ("prompt_id", "pos_start", "pos")  # what a plan's hash of its rows covers


@dataclass(frozen=True)
class _Lines:
    """What one batch adds to a plan's files."""

    lengths: NDArray  # of the prompts, as the model reads them
    tokens: pa.Table
    row_starts: NDArray  # each row's first and last line of `tokens`
    row_ends: NDArray
    completions: pa.Table | None
    token_types: NDArray | None
    words: WordTokens | None


class _Planner:
    def __init__(self, tokenizer: Any, settings: PlanSettings) -> None:
        self._settings = settings
        self.vocabulary = Vocabulary(tokenizer)
        self.tokenize = BatchTokenizer(tokenizer, add_special_tokens=settings.add_special_tokens)
        self.completions = Completions(self.tokenize, settings.context, settings.vocab_size)

    def lines(self, batch: Batch) -> _Lines:
        settings = self._settings
        lengths, kept = kept_tokens(batch, settings, self.tokenize)
        tokens = token_lines(batch, lengths, kept, self.vocabulary, settings.vocab_size)
        if settings.scored or settings.n_generated:
            _check_open_ended(self.tokenize, batch.tokenized)
        completions = None
        if settings.scored:
            ids = batch.tokenized.lists()
            completions = self.completions.tokenize(batch.first, batch.texts, ids, lengths, batch.completions)
        words = word_tokens(batch, tokens, kept)
        word_lines = None if words is None else (words.first, words.stop)
        starts, ends = settings.row_selection.rows(tokens, batch.texts, batch.span_columns, word_lines)
        given_types = batch.own_column(TOKEN_TYPES)
        types = None if given_types is None else given_types.flatten().to_numpy()
        if types is not None and kept is not None:
            types = types[kept]
        return _Lines(lengths, tokens, starts, ends, completions, types, words)


def find_unusable(folder: Path, tokenizer: Any, settings: PlanSettings, skipped: Skipped) -> NDArray:
    """The ids of the prompts that `stage_plan` would refuse, each of which is added to `skipped`."""
    ids = []
    with settings_restored(tokenizer):
        planner = _Planner(tokenizer, settings)

        def attempt(batch: Batch, start: int, stop: int) -> None:
            planner.lines(batch.part(start, stop))

        with closing(read_batches(folder, planner.tokenize, settings)) as batches:
            for batch in batches:
                bad = find_bad(0, len(batch.texts), partial(attempt, batch))
                skipped.add_rows(bad, batch.own)
                ids += [batch.first + i for i in bad]
    return np.array(ids, np.int64)


def stage_plan(folder: Path, tokenizer: Any, settings: PlanSettings) -> Plan:
    """Write `tokens.parquet`, `rows.parquet` and whichever other files the plan needs, beside `prompts.parquet`."""
    row_selection = settings.row_selection
    # Token ids and kept rows are hashed apart from offsets and roles, since only they are part of a recipe.
    ids_digest, types_digest, offsets_digest, rows_digest = (xxhash.xxh3_128() for _ in range(4))
    n_tokens = n_rows = longest = n_truncated = n_unmatched = 0
    narrows, has_types = row_selection.narrows, False
    with settings_restored(tokenizer), ExitStack() as stack:
        planner = _Planner(tokenizer, settings)
        writers: dict[str, IndexWriter] = {}
        label_schema = None

        def write(name: str, table: pa.Table) -> None:
            if name not in writers:
                writers[name] = stack.enter_context(IndexWriter(folder / name, table.schema))
            writers[name].write(table)

        for batch in stack.enter_context(closing(read_batches(folder, planner.tokenize, settings))):
            lines = planner.lines(batch)
            tokens = lines.tokens
            rows = _rows(tokens, n_rows, lines.row_starts, lines.row_ends)
            write("tokens.parquet", tokens)
            write("rows.parquet", rows)
            if lines.completions is not None:
                write("completions.parquet", lines.completions)
            if lines.token_types is not None:
                write(TYPES_FILE, pa.table([tokens["prompt_id"], lines.token_types], schema=index.TOKEN_TYPES))
                types_digest.update(lines.token_types.tobytes())
                has_types = has_types or bool(lines.token_types.any())
            if lines.words and batch.own is not None:
                label_schema = label_schema or labels_schema(batch.own.schema)
                write(LABELS_FILE, label_lines(batch.own, tokens, lines.words, label_schema))
                narrows = True
            ids_digest.update(_interleaved(tokens, "pos", "token_id"))
            offsets_digest.update(_interleaved(tokens, "char_start", "char_end", "n_tokens", "turn"))
            if batch.turns:
                offsets_digest.update("".join(map(repr, filter(None, batch.turns.to_pylist()))).encode())
            if batch.own_column(GIVEN_ROLES) is not None:
                offsets_digest.update(",".join(tokens["role"].to_pylist()).encode())
            if narrows:
                rows_digest.update(_interleaved(rows, *_ROW_KEYS))
                n_unmatched += len(batch.texts) - len(rows["prompt_id"].unique())
            n_tokens += len(tokens)
            n_rows += len(rows)
            longest = max(longest, int(lines.lengths.max()))
            n_truncated += int((lines.lengths < batch.tokenized.lengths).sum())
    if not n_rows:
        raise Error(f"No prompt has a token to keep. Check what {option('role')} and {option('span')} ask for.")
    if n_unmatched:
        notify(f"{n_unmatched:,} prompts have no token to keep, so they have no rows.")
    if n_truncated:
        notify(f"{n_truncated:,} prompts were cut to {longest} tokens; their rows have truncated = true.")
    planner.completions.report(list(settings.scored))
    if has_types:
        ids_digest.update(types_digest.digest())  # the same ids with other types are other input
    else:
        (folder / TYPES_FILE).unlink(missing_ok=True)  # 0 is what a model assumes
    token_ids = ids_digest.hexdigest()
    scored = planner.completions.digest.hexdigest() if settings.scored else None
    kept = content_id([rows_digest.hexdigest(), row_selection.skip_special]) if narrows else None
    seen = sorted(planner.vocabulary.seen.items())
    identity = [token_ids, offsets_digest.hexdigest(), str(row_selection.choice), kept, seen, scored]
    if skipped := report_skipped(folder):
        identity.append(skipped)
    return Plan(content_id(identity), token_ids, n_tokens, n_rows, longest, scored, kept)


def skips_special(folder: Location, plan: Plan) -> bool:
    """Whether a stored plan leaves special tokens out of pooling. Only its hash of the rows tells."""
    if not plan.rows:
        return False
    digest = xxhash.xxh3_128()
    with open_parquet(folder / "rows.parquet") as file:
        for batch in file.iter_batches(columns=list(_ROW_KEYS)):
            digest.update(_interleaved(pa.table(batch), *_ROW_KEYS))
    return plan.rows == content_id([digest.hexdigest(), True])


def _check_open_ended(tokenize: BatchTokenizer, tokenized: Tokenized) -> None:
    """Refuse prompts whose last token the tokenizer added, such as EOS. Such a token's offsets are (0, 0)."""
    if tokenize.suffix and (tokenized.offsets[tokenized.bounds[1:] - 1, 1] == 0).any():
        raise Error(
            f"The tokenizer ends each prompt with {tokenize.tokenizer.decode(tokenize.suffix)!r}, so nothing can "
            f"follow one. Add {option('add_special_tokens', False)}, or leave out {option('score')} and "
            f"{option('generate')}."
        )


def _interleaved(table: pa.Table, *names: str) -> memoryview:
    """Those columns' bytes, line by line, so that their hash does not depend on where the batches were cut."""
    columns = [table[name].fill_null(-1) if table[name].null_count else table[name] for name in names]
    return np.column_stack([column.to_numpy() for column in columns]).data


def _rows(tokens: pa.Table, first_row: int, starts: NDArray, ends: NDArray) -> pa.Table:
    """The batch's lines of `rows.parquet`. `starts` and `ends` are each row's first and last line of `tokens`."""
    kept = tokens if len(ends) == len(tokens) else tokens.take(ends)
    numbers = np.arange(first_row, first_row + len(ends))
    return pa.table([numbers, tokens["pos"].to_numpy()[starts], *kept.columns], schema=ROWS)
