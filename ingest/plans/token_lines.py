"""A batch's lines of `tokens.parquet`: which tokens of each prompt the model reads, and what is known of each."""

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.spelling import option
from actdb.ingest.plans.batches import Batch, PlanSettings
from actdb.ingest.plans.spans import overlapping
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.ingest.tokenizing import BadPrompt, BatchTokenizer
from actdb.store.format.index import TOKENS

# A sampled prompt brings these columns of our own: its tokens' roles and turns, and how many were cut off before them.
GIVEN_ROLES, GIVEN_TURNS, N_CUT = "\0roles", "\0turns", "\0n_cut"


def _first_true(flags: NDArray) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def kept_tokens(batch: Batch, settings: PlanSettings, tokenize: BatchTokenizer) -> tuple[NDArray, NDArray | None]:
    """How many of each prompt's tokens the model reads, and their places in the batch. None if it reads them all."""
    lengths, whole = _lengths(batch, settings), batch.tokenized
    if (lengths == whole.lengths).all():
        return lengths, None
    starts = whole.bounds[:-1]
    kept, owners = expand_ranges(starts, starts + lengths)
    if not settings.keeps_end:
        return lengths, kept
    # Models rely on their first token, so a BOS stays in front of the end that is kept.
    first_ids = [*tokenize.prefix[:1], tokenize.tokenizer.bos_token_id]
    has_prefix = np.isin(whole.ids[starts], [one for one in first_ids if one is not None])
    n_front = np.minimum(np.where(has_prefix, max(1, len(tokenize.prefix)), 0), lengths - 1)
    is_moved = kept - starts[owners] >= n_front[owners]
    return lengths, np.where(is_moved, kept + (whole.lengths - lengths)[owners], kept)


def _lengths(batch: Batch, settings: PlanSettings) -> NDArray:
    full = batch.tokenized.lengths
    limit = settings.max_tokens or settings.context or int(full.max())
    if settings.keeps_end and settings.context and settings.n_generated and not settings.max_tokens:
        limit = max(1, limit - settings.n_fed_back)
    if (i := _first_true(full == 0)) is not None:
        raise BadPrompt(f"{batch.name(i)} is empty to this tokenizer: it gives no tokens. Remove it.")
    if (i := _first_true(full > limit)) is not None:
        if not settings.truncate:
            raise BadPrompt(
                f"{batch.name(i)} has {full[i]:,} tokens, and the limit is {limit:,}. "
                f"Shorten it, keep its start with {option('truncate', True)}, or cut it up with {option('window')}."
            )
        if (settings.scored or settings.n_generated) and not settings.keeps_end:
            raise BadPrompt(f"{batch.name(i)} would be cut, and then nothing follows from it. Shorten it.")
    lengths: NDArray = np.minimum(full, limit)
    n_read = lengths + settings.n_fed_back
    if settings.context and (i := _first_true(n_read > settings.context)) is not None:
        raise BadPrompt(
            f"{batch.name(i)} has {lengths[i]:,} tokens, and the model reads at most "
            f"{settings.context:,}, so it cannot go on for {settings.n_generated:,}. "
            f"Lower {option('max_new_tokens' if settings.is_sampled else 'generate')}."
        )
    return lengths


def token_lines(
    batch: Batch, lengths: NDArray, kept: NDArray | None, vocabulary: Vocabulary, vocab_size: int
) -> pa.Table:
    """`lengths` and `kept` are from `kept_tokens`."""
    n_cut = batch.own_column(N_CUT)
    full = batch.tokenized.lengths + (0 if n_cut is None else n_cut.to_numpy())
    read = batch.tokenized if kept is None else batch.tokenized.take(kept, lengths)
    prompt_ids = np.arange(batch.first, batch.first + len(lengths)).repeat(lengths)
    if (t := _first_true(read.ids >= vocab_size)) is not None:
        raise BadPrompt(
            f"{batch.name(prompt_ids[t] - batch.first)} has token id {read.ids[t]}, and the model knows only "
            f"{vocab_size:,} tokens. Use the model's own tokenizer."
        )
    bounds = read.bounds.astype(np.int32)
    line = np.arange(len(read.ids), dtype=np.int32)
    text, is_special = vocabulary.describe(read.ids)
    char_start, char_end = np.ascontiguousarray(read.offsets.T)
    columns = {
        "prompt_id": prompt_ids,
        "pos": line - bounds[:-1].repeat(lengths),
        "pos_from_end": (bounds[1:] - 1).repeat(lengths) - line,
        "token_id": read.ids,
        "token": text,
        "char_start": _null_if_negative(char_start),
        "char_end": _null_if_negative(char_end),
        "is_special": _booleans(is_special),
        "n_tokens": full.astype(np.int32).repeat(lengths),
        "truncated": _booleans((lengths < full).repeat(lengths)),
        "role": pa.nulls(len(line), pa.string()),
        "turn": pa.nulls(len(line), pa.int32()),
    }
    roles, turns = batch.own_column(GIVEN_ROLES), batch.own_column(GIVEN_TURNS)
    if roles is not None and turns is not None:
        columns |= {"role": roles.flatten(), "turn": turns.flatten()}
    return _with_roles(pa.table(columns, schema=TOKENS), batch)


def _booleans(flags: NDArray) -> pa.Array:
    """As `pa.array(flags)`. NumPy packs the bits, since it is many times faster at that than Arrow."""
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, pa.py_buffer(np.packbits(flags, bitorder="little"))])


def _null_if_negative(values: NDArray) -> pa.Array:
    validity = _booleans(values >= 0).buffers()[1] if values.min() < 0 else None
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, pa.py_buffer(values)])


def _with_roles(tokens: pa.Table, batch: Batch) -> pa.Table:
    """A token has the role of the message that it overlaps. The rest are the template's, in the turn before them."""
    if not batch.turns:
        return tokens
    messages = batch.turns.flatten()
    if not messages:
        return tokens
    prompt_of_message = batch.first + batch.turns.value_parent_indices().to_numpy()
    starts, ends, turn_numbers = (messages.field(name).to_numpy() for name in ("start", "end", "turn"))
    lines, message_of_line = expand_ranges(*overlapping(tokens, prompt_of_message, starts, ends))
    # Each token's message, or -1. A token that overlaps two goes to the later.
    message = np.full(len(tokens), -1)
    np.maximum.at(message, lines, message_of_line)
    latest = np.maximum.accumulate(message)
    before_any_message = (latest < 0) | (prompt_of_message[latest] != tokens["prompt_id"].to_numpy())
    role = pa.concat_arrays([pa.array(["template"]), messages.field("role")]).take(message + 1)
    turn = _null_if_negative(np.where(before_any_message, -1, turn_numbers[latest]))
    return pa.table([*tokens.drop_columns(["role", "turn"]).columns, role, turn], schema=TOKENS)
