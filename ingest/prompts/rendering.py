"""Prompts whose text depends on the tokenizer: chats, token ids, and windows of documents.

Their tokens are settled here, and wait in a file beside the prompts until they are planned.
"""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.threads import map_ahead
from actdb.ingest.options import PromptOptions
from actdb.ingest.prompts.chat import Chat
from actdb.ingest.prompts.tokenized_file import TOKENIZED_FILE, TURNS, as_lines, open_for_writing
from actdb.ingest.tokenizing import Tokenize, Tokenized, check_ids, check_size, name_prompt
from actdb.store.format.columns import kind_of

_WINDOW_COLUMNS = pa.schema({"document_no": pa.int64(), "document_start": pa.int64(), "document_hash": pa.string()})
_BATCH_BYTES = 1 << 17


@dataclass(frozen=True)
class _Texts:
    """A batch of prompts, before their tokens."""

    first: int
    texts: list[str]
    rest: pa.Table  # the user's columns
    given_ids: list[list[int]] | None = None
    turns: pa.Array | None = None


def prompt_kind(type_: pa.DataType) -> str | None:
    kind = kind_of(type_)
    kinds = {"text": "text", "null": "text", "list of null": "text", "list of integer": "ids"}
    return "chat" if kind.startswith("list of struct") else kinds.get(kind)


class Renderer:
    def __init__(self, tokenizer: Any, reading: PromptOptions, kind: str) -> None:
        self._tokenize = Tokenize(tokenizer, add_special_tokens=reading.add_special_tokens)
        self._reading, self._are_ids = reading, kind == "ids"
        is_chat = kind == "chat" or reading.chat
        if is_chat and (reading.window or self._are_ids):
            raise Error(f"Chats cannot be {'given as token ids' if self._are_ids else 'cut into windows'}. Give text.")
        if reading.ids_column and not self._are_ids:
            raise Error("--ids-column gives each prompt's tokens as they are. Leave out --chat and --window.")
        self._chat = Chat(tokenizer, reading.system, reading.chat_end) if is_chat else None

    def render(self, tables: Iterable[pa.Table], name: str, folder: Path) -> Generator[pa.Table]:
        """Yield the tables with text in column `name`, and a line for each window."""
        finished = map_ahead(self._with_tokens, self._batches(tables, name), self._tokenize.n_threads)
        with closing(finished), open_for_writing(folder / TOKENIZED_FILE) as writer:
            for batch, tokenized in finished:
                writer.write_batch(as_lines(tokenized, batch.turns))
                columns = [pa.array(batch.texts, pa.string()), *batch.rest.columns]
                yield pa.table(columns, names=[name, *batch.rest.column_names])

    def _batches(self, tables: Iterable[pa.Table], name: str) -> Iterator[_Texts]:
        first = 0
        for whole in tables:
            step = max(1, _BATCH_BYTES * len(whole) // max(1, whole[name].nbytes))
            for table in (whole[i : i + step] for i in range(0, len(whole), step)):
                yield self._texts(first, table[name].to_pylist(), table.drop_columns(name))
                first += len(table)

    def _texts(self, first: int, cells: list[Any], rest: pa.Table) -> _Texts:
        chats = self._chat.render_all(cells) if self._chat else None
        texts, turns = [], []
        for number, cell in enumerate(cells, first):
            text = cell
            if chats:
                try:
                    text, found = next(chats)
                except Error as error:
                    raise Error(f"Prompt {number} cannot be used: {error}") from None
                turns.append(found)
            elif self._are_ids:
                check_ids(f"Prompt {number}", cell)
                text = self._decoded(cell)
            check_size(number, text, len(text))
            texts.append(text)
        return _Texts(first, texts, rest, cells if self._are_ids else None, pa.array(turns, TURNS) if chats else None)

    def _decoded(self, ids: list[int]) -> str:
        return str(self._tokenize.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _with_tokens(self, batch: _Texts) -> tuple[_Texts, Tokenized]:
        if batch.given_ids:
            tokenized = self._tokenize.placed(batch.texts, batch.given_ids)
        else:
            tokenized = self._tokenize(batch.texts, bare=True)
            if not self._tokenize.tokenizer.is_fast or (tokenized.offsets[:1] < 0).any():
                raise Error(
                    "Chats and windows need tokens' offsets, and this tokenizer has none. Name another --tokenizer."
                )
        return self._windows(batch, tokenized) if self._reading.window else (batch, tokenized)

    def _windows(self, batch: _Texts, documents: Tokenized) -> tuple[_Texts, Tokenized]:
        """Slices of each document's own tokens, since a window's text alone may tokenise otherwise."""
        if taken := [name for name in batch.rest.column_names if name.lower() in _WINDOW_COLUMNS.names]:
            raise Error(f"Windows bring a column {taken[0]!r}, and the prompts have one. Rename it.")
        if not self._are_ids:
            documents = self._tokenize.less_own_start(documents, [])
        parts, ids, offsets, lines = [], [], [], []
        for i, (start, stop) in enumerate(pairwise(documents.bounds.tolist())):
            number, text = batch.first + i, batch.texts[i]
            if start == stop:
                raise Error(f"{name_prompt(number, text)} is empty to this tokenizer: it gives no tokens. Remove it.")
            digest = xxhash.xxh3_64_hexdigest(text.encode())
            for window in self._slices(stop - start):
                ids.append(documents.ids[start:stop][window])
                if self._are_ids:
                    place, part = None, self._decoded(ids[-1].tolist())
                else:
                    place, part = _part(text, documents.offsets[start:stop], window)
                    offsets.append(documents.offsets[start:stop][window] - place)
                parts.append(part)
                lines.append({"document_no": number, "document_start": place, "document_hash": digest})
        own = pa.Table.from_pylist(lines, _WINDOW_COLUMNS)
        columns = [column.take(own["document_no"].to_numpy() - batch.first) for column in batch.rest.columns]
        rest = pa.table([*columns, *own.columns], names=[*batch.rest.column_names, *own.column_names])
        if self._are_ids:
            return _Texts(batch.first, parts, rest), self._tokenize.placed(parts, [one.tolist() for one in ids])
        return _Texts(batch.first, parts, rest), self._framed(ids, offsets)

    def _slices(self, n_tokens: int) -> list[slice]:
        """A document's windows."""
        n_added = 0 if self._are_ids else len(self._tokenize.before) + len(self._tokenize.after)
        size = (self._reading.window or 0) - n_added
        stride = self._reading.stride or size
        if not 0 < stride <= size:
            raise Error(
                f"A window of {self._reading.window} holds {max(size, 0)} of a document's tokens, so a stride of "
                f"{max(stride, 1)} would leave some out. Widen --window, or shorten --stride."
            )
        return [slice(i, i + size) for i in range(0, max(n_tokens - size, 0) + stride, stride)]

    def _framed(self, ids: list[NDArray], offsets: list[NDArray]) -> Tokenized:
        """Windows, each between the tokens that the tokenizer puts around a text."""
        before, after = np.array(self._tokenize.before, np.int32), np.array(self._tokenize.after, np.int32)
        head, tail = np.zeros((len(before), 2), np.int32), np.zeros((len(after), 2), np.int32)
        return Tokenized(
            np.array([len(before) + len(own) + len(after) for own in ids]),
            np.concatenate([piece for own in ids for piece in (before, own, after)]),
            np.concatenate([piece for own in offsets for piece in (head, own, tail)]),
        )


def _part(text: str, offsets: NDArray, window: slice) -> tuple[int, str]:
    """Where a window starts in its document, and its text."""
    start = int(min(offsets[window.start - 1, 1], offsets[window.start, 0])) if window.start else 0
    end = int(offsets[window.stop - 1, 1]) if window.stop < len(offsets) else len(text)
    return start, text[start:end]
