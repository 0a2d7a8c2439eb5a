"""The tokens of prompts that came split into words: which word each belongs to, and so which labels it gets."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.spelling import option
from actdb.ingest.plans.batches import Batch
from actdb.ingest.plans.spans import overlapping
from actdb.ingest.prompts.dataset import user_columns
from actdb.ingest.prompts.words import ENDS, LABEL, STARTS, WORD
from actdb.ingest.tokenizing import BadPrompt


@dataclass(frozen=True)
class WordTokens:
    """A batch's words that are there whole. Each has the lines of `tokens` from its `first` up to its `stop`."""

    words: NDArray  # their places among all the batch's words
    first: NDArray
    stop: NDArray


def word_tokens(batch: Batch, tokens: pa.Table, kept: NDArray | None) -> WordTokens | None:
    """`kept` says which of the batch's tokens are in `tokens`, if some were cut off. None if there are no words."""
    starts, ends, texts = (batch.own_column(name) for name in (STARTS, ENDS, WORD))
    if starts is None or ends is None or texts is None:
        return None
    owners = starts.value_parent_indices().to_numpy()
    everything = tokens if kept is None else _offsets(batch)
    first, stop = overlapping(everything, batch.first + owners, starts.flatten().to_numpy(), ends.flatten().to_numpy())
    words = texts.flatten()
    if (first == stop).any():
        i = (first == stop).argmax()
        raise BadPrompt(
            f"{batch.name(owners[i])} has the word {words[i].as_py()!r:.40}, which gives no token. Remove it."
        )
    if (first[1:] < stop[:-1]).any():
        i = (first[1:] < stop[:-1]).argmax()
        one, other = words[i : i + 2].to_pylist()
        raise BadPrompt(
            f"{batch.name(owners[i])} has one token for both {one!r:.40} and {other!r:.40}, so they cannot have a row "
            f"each. To join the words with spaces, name their column in {option('text_column')} too."
        )
    if kept is None:
        return WordTokens(np.arange(len(first)), first, stop)
    new_first, new_stop = kept.searchsorted(first), kept.searchsorted(stop)
    whole = np.flatnonzero(new_stop - new_first == stop - first)
    return WordTokens(whole, new_first[whole], new_stop[whole])


def _offsets(batch: Batch) -> pa.Table:
    """Of all the batch's tokens, before any is cut off."""
    start, end = batch.tokenized.offsets.T
    prompts = np.arange(batch.first, batch.first + len(batch.texts)).repeat(batch.tokenized.lengths)
    return pa.table({"prompt_id": prompts, "char_start": start, "char_end": pa.array(end, mask=end < 0)})


def labels_schema(own: pa.Schema) -> pa.Schema:
    """Of `labels.parquet`, from that of our own columns."""
    labels = [(field.name.removeprefix(LABEL), field.type.value_type) for field in own if field.name.startswith(LABEL)]
    schema = pa.schema([("word_no", pa.int64()), *labels])
    fields = [(column.name, type_) for column, type_ in zip(user_columns(schema), schema.types, strict=True)]
    return pa.schema([("prompt_id", pa.int64()), ("pos", pa.int64()), *fields])


def label_lines(own: pa.RecordBatch, tokens: pa.Table, found: WordTokens, schema: pa.Schema) -> pa.Table:
    """A line for each token of each word."""
    lines, of_line = expand_ranges(found.first, found.stop)
    owners = own[WORD].value_parent_indices().to_numpy()
    numbers = (np.arange(len(owners)) - owners.searchsorted(owners))[found.words[of_line]]
    owners = owners[found.words[of_line]]
    columns = [tokens["prompt_id"].take(lines), tokens["pos"].take(lines), numbers]
    for name in own.schema.names:
        if name.startswith(LABEL):
            lists = own[name]
            is_missing = lists.is_null().to_numpy(zero_copy_only=False)[owners]
            places = pa.array(lists.offsets.to_numpy()[owners] + numbers, mask=is_missing)
            columns.append(lists.values.take(places))
    return pa.table(columns, names=schema.names).cast(schema)
