"""Prompts whose text depends on the tokenizer: chats, token ids, and windows of documents.

Their tokens are settled here, and wait in a file beside the prompts until they are planned.
"""

import json
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb._util.threads import map_ahead
from actdb.ingest.options import PromptOptions
from actdb.ingest.prompts.chats.chat import Chat, Rendered
from actdb.ingest.prompts.prompt_column import TEXT, TOKEN_TYPES
from actdb.ingest.prompts.side_files import TOKENIZED_FILE, TURNS, as_record_batch, open_for_writing
from actdb.ingest.prompts.skipping import Skipped
from actdb.ingest.tokenizing import BadPrompt, BatchTokenizer, Tokenized, check_ids, check_size, name_prompt

_WINDOW_COLUMNS = pa.schema({"document_no": pa.int64(), "document_start": pa.int64(), "document_hash": pa.string()})
_BATCH_BYTES = 1 << 17


@dataclass(frozen=True)
class _Texts:
    """A batch of prompts, before their tokens."""

    first: int  # the number of its first prompt in the source
    texts: list[str]
    user_columns: pa.Table
    given_ids: list[list[int]] | None = None
    turns: pa.Array | None = None


class Renderer:
    def __init__(self, tokenizer: Any, options: PromptOptions, kind: str, skipped: Skipped) -> None:
        self._skipped = skipped
        self._tokenize = BatchTokenizer(tokenizer, add_special_tokens=options.add_special_tokens)
        self._options = options
        self._are_ids = kind == "ids"
        is_chat = kind == "chat" or options.wants_chats
        if is_chat and (options.window or self._are_ids):
            raise Error(f"Chats cannot be {'given as token ids' if self._are_ids else 'cut into windows'}. Give text.")
        if options.ids_column and not self._are_ids:
            raise Error(
                f"{option('ids_column')} gives each prompt's tokens as they are. "
                f"Leave out {option('chat')} and {option('window')}."
            )
        self._chat = Chat(tokenizer, options.system, options.chat_end, options.template_variables) if is_chat else None

    def render(self, tables: Iterable[pa.Table], folder: Path) -> Generator[pa.Table]:
        """Yield the tables with text in the column TEXT, and a line for each window."""
        finished = map_ahead(self._with_tokens, self._batches(tables), self._tokenize.n_threads)
        with closing(finished), open_for_writing(folder / TOKENIZED_FILE) as writer:
            for batch, tokenized in finished:
                writer.write_batch(as_record_batch(tokenized, batch.turns))
                columns = [pa.array(batch.texts, pa.string()), *batch.user_columns.columns]
                yield pa.table(columns, names=[TEXT, *batch.user_columns.column_names])

    def _batches(self, tables: Iterable[pa.Table]) -> Iterator[_Texts]:
        first = 0
        for whole in tables:
            step = max(1, _BATCH_BYTES * len(whole) // max(1, whole[TEXT].nbytes))
            for table in (whole[i : i + step] for i in range(0, len(whole), step)):
                batch = self._texts(first, table[TEXT].to_pylist(), table.drop_columns(TEXT))
                if batch.texts:
                    yield batch
                first += len(batch.texts)

    def _texts(self, first: int, cells: list[Any], user_columns: pa.Table) -> _Texts:
        chats = self._chat.render_all(list(map(json.loads, cells))) if self._chat else None
        texts, turns, bad = [], [], {}
        for i, cell in enumerate(cells):
            try:
                text, found = self._text(first + i, cell, chats)
            except BadPrompt as error:
                if not self._skipped.allowed:
                    raise
                bad[i] = error
            else:
                texts.append(text)
                turns.append(found)
        if bad:
            self._skipped.add_rows(bad, user_columns)
            keep = [i not in bad for i in range(len(cells))]
            cells, user_columns = list(compress(cells, keep)), user_columns.filter(keep)
        given_ids = cells if self._are_ids else None
        return _Texts(first, texts, user_columns, given_ids, pa.array(turns, TURNS) if chats else None)

    def _text(self, number: int, cell: Any, chats: Iterator[Rendered] | None) -> Rendered:
        text = cell
        turns: list[dict[str, Any]] = []
        if chats:
            try:
                text, turns = next(chats)
            except BadPrompt as error:
                raise BadPrompt(f"Prompt {number} cannot be used: {error}") from None
            if not text:
                raise BadPrompt(f"Prompt {number} has no text: its chat template leaves all of it out. Remove it.")
        elif self._are_ids:
            check_ids(f"Prompt {number}", cell)
            text = self._decoded(cell)
        check_size(number, text, len(text))
        return text, turns

    def _decoded(self, ids: list[int]) -> str:
        return str(self._tokenize.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _with_tokens(self, batch: _Texts) -> tuple[_Texts, Tokenized]:
        if batch.given_ids:
            tokenized = self._tokenize.with_offsets(batch.texts, batch.given_ids)
        else:
            tokenized = self._tokenize(batch.texts, bare=True)
            if not self._tokenize.tokenizer.is_fast or (tokenized.offsets[:1] < 0).any():
                raise Error(
                    "Chats and windows need tokens' offsets, and this tokenizer has none. "
                    f"Name another {option('tokenizer')}."
                )
        return self._windows(batch, tokenized) if self._options.window else (batch, tokenized)

    def _windows(self, batch: _Texts, documents: Tokenized) -> tuple[_Texts, Tokenized]:
        """Cut each document's own tokens into windows, since a window's text alone may tokenise otherwise."""
        for name in batch.user_columns.column_names:
            if name.lower() in _WINDOW_COLUMNS.names:
                raise Error(f"Windows bring a column {name!r}, and the prompts have one. Rename it.")
        if TOKEN_TYPES in batch.user_columns.column_names:
            if pc.max(pc.list_flatten(batch.user_columns[TOKEN_TYPES])).as_py():
                raise Error(f"Ids with token_type_ids cannot be cut into windows. Leave out {option('window')}.")
            batch = replace(batch, user_columns=batch.user_columns.drop_columns(TOKEN_TYPES))
        if not self._are_ids:
            documents = self._tokenize.without_spelt_prefix(documents, added=[])
        texts, ids, offsets, records = [], [], [], []  # each has an item for each window
        for i, (start, stop) in enumerate(pairwise(documents.bounds.tolist())):
            number, document = batch.first + i, batch.texts[i]
            if start == stop and not self._skipped.allowed:  # or else planning will skip its one empty window
                name = name_prompt(number, document)
                raise Error(f"{name} is empty to this tokenizer: it gives no tokens. Remove it.")
            digest = xxhash.xxh3_64_hexdigest(document.encode())
            for window in self._slices(stop - start):
                ids.append(documents.ids[start:stop][window])
                if self._are_ids:
                    char_start = None
                    text = self._decoded(ids[-1].tolist())
                else:
                    char_start, text = _window_text(document, documents.offsets[start:stop], window)
                    offsets.append(documents.offsets[start:stop][window] - char_start)
                texts.append(text)
                records.append({"document_no": number, "document_start": char_start, "document_hash": digest})
        added = pa.Table.from_pylist(records, _WINDOW_COLUMNS)
        inherited = [
            column.take(added["document_no"].to_numpy() - batch.first) for column in batch.user_columns.columns
        ]
        names = [*batch.user_columns.column_names, *added.column_names]
        windows = _Texts(batch.first, texts, pa.table([*inherited, *added.columns], names=names))
        if self._are_ids:
            return windows, self._tokenize.with_offsets(texts, [one.tolist() for one in ids])
        return windows, self._with_special_tokens(ids, offsets)

    def _slices(self, n_tokens: int) -> list[slice]:
        """A document's windows."""
        n_added = 0 if self._are_ids else len(self._tokenize.prefix) + len(self._tokenize.suffix)
        size = (self._options.window or 0) - n_added
        stride = self._options.stride or size
        if not 0 < stride <= size:
            raise Error(
                f"A window of {self._options.window} holds {max(size, 0)} of a document's tokens, so a stride of "
                f"{max(stride, 1)} would leave some out. Widen {option('window')}, or shorten {option('stride')}."
            )
        return [slice(i, i + size) for i in range(0, max(n_tokens - size, 0) + stride, stride)]

    def _with_special_tokens(self, ids: list[NDArray], offsets: list[NDArray]) -> Tokenized:
        """Windows, each between the tokens that the tokenizer puts around a text."""
        before, after = np.array(self._tokenize.prefix, np.int32), np.array(self._tokenize.suffix, np.int32)
        head, tail = np.zeros((len(before), 2), np.int32), np.zeros((len(after), 2), np.int32)
        return Tokenized(
            np.array([len(before) + len(own) + len(after) for own in ids]),
            np.concatenate([piece for own in ids for piece in (before, own, after)]),
            np.concatenate([piece for own in offsets for piece in (head, own, tail)]),
        )


def _window_text(text: str, offsets: NDArray, window: slice) -> tuple[int, str]:
    """Where a window starts in its document, and its text."""
    if not len(offsets):
        return 0, text
    # White space between two tokens goes to the later window, so that no text is lost.
    start = int(min(offsets[window.start - 1, 1], offsets[window.start, 0])) if window.start else 0
    end = int(offsets[window.stop - 1, 1]) if window.stop < len(offsets) else len(text)
    return start, text[start:end]
