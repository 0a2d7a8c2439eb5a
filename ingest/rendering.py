"""Prompts whose text depends on the tokenizer: chats, token ids, and windows of documents.

Their tokens are settled here, and wait in a file beside the prompts until they are planned.
"""

from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from actdb.ingest.chat import Chat
from actdb.ingest.options import Reading
from actdb.ingest.tokenizing import Tokenize, Tokenized, check_ids, check_size, name_prompt
from actdb.store.columns import kind_of
from actdb.store.errors import Error
from actdb.store.index import IndexWriter

TOKENIZED_FILE = "tokenized.parquet"
_TURN = pa.struct({"start": pa.int32(), "end": pa.int32(), "role": pa.string(), "turn": pa.int32()})
_TOKENIZED = pa.schema(
    {"ids": pa.list_(pa.int32()), "offsets": pa.list_(pa.list_(pa.int32())), "turns": pa.list_(_TURN)}
)
_WINDOW_COLUMNS = pa.schema({"document_no": pa.int64(), "document_start": pa.int64(), "document_hash": pa.string()})
_BATCH_BYTES = 1 << 17


def prompt_kind(type_: pa.DataType) -> str | None:
    kind = kind_of(type_)
    kinds = {"text": "text", "null": "text", "list of null": "text", "list of integer": "ids"}
    return "chat" if kind.startswith("list of struct") else kinds.get(kind)


class Renderer:
    def __init__(self, tokenizer: Any, reading: Reading, kind: str) -> None:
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
        first = 0
        with IndexWriter(folder / TOKENIZED_FILE, _TOKENIZED) as writer:
            for whole in tables:
                step = max(1, _BATCH_BYTES * len(whole) // max(1, whole[name].nbytes))
                for table in (whole[i : i + step] for i in range(0, len(whole), step)):
                    texts, tokenized = self._prompts(first, table[name].to_pylist())
                    rest = table.drop_columns(name)
                    if self._reading.window:
                        texts, tokenized, rest = self._windows(first, texts, tokenized, rest)
                    writer.write(pa.Table.from_pylist(list(map(vars, tokenized)), _TOKENIZED))
                    yield pa.table([pa.array(texts, pa.string()), *rest.columns], names=[name, *rest.column_names])
                    first += len(table)

    def _prompts(self, first: int, cells: list[Any]) -> tuple[list[str], list[Tokenized]]:
        texts, turns = [], []
        for number, cell in enumerate(cells, first):
            text, found = self._text(number, cell)
            check_size(number, text, len(text))
            texts.append(text)
            turns.append(found)
        if self._are_ids:
            return texts, self._tokenize.placed(texts, cells)
        tokenized = self._tokenize(texts, bare=True)
        if tokenized[0].offsets is None:
            raise Error(
                "Chats and windows need tokens' offsets, and this tokenizer has none. Name another --tokenizer."
            )
        return texts, [Tokenized(one.ids, one.offsets, found) for one, found in zip(tokenized, turns, strict=True)]

    def _text(self, number: int, cell: Any) -> tuple[str, list[dict[str, Any]]]:
        if self._are_ids:
            check_ids(f"Prompt {number}", cell)
            return self._decoded(cell), []
        try:
            return self._chat.render(cell) if self._chat else (cell, [])
        except Error as error:
            raise Error(f"Prompt {number} cannot be used: {error}") from None

    def _decoded(self, ids: list[int]) -> str:
        return str(self._tokenize.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _windows(
        self, first: int, texts: list[str], documents: list[Tokenized], rest: pa.Table
    ) -> tuple[list[str], list[Tokenized], pa.Table]:
        for name in (name for name in rest.column_names if name.lower() in _WINDOW_COLUMNS.names):
            raise Error(f"Windows bring a column {name!r}, and the prompts have one. Rename it.")
        parts, windows, lines = [], [], []
        for number, (text, document) in enumerate(zip(texts, documents, strict=True), first):
            if not document.ids:
                raise Error(f"{name_prompt(number, text)} is empty to this tokenizer: it gives no tokens. Remove it.")
            digest = xxhash.xxh3_64_hexdigest(text.encode())
            for start, part, window in self._cut(text, document):
                parts.append(part)
                windows.append(window)
                lines.append({"document_no": number, "document_start": start, "document_hash": digest})
        own = pa.Table.from_pylist(lines, _WINDOW_COLUMNS)
        columns = [column.take(own["document_no"].to_numpy() - first) for column in rest.columns]
        return parts, windows, pa.table([*columns, *own.columns], names=[*rest.column_names, *own.column_names])

    def _cut(self, text: str, document: Tokenized) -> Iterator[tuple[int | None, str, Tokenized]]:
        """Slices of the document's own tokens, since a window's text alone may tokenise otherwise."""
        before, after = ([], []) if self._are_ids else (self._tokenize.before, self._tokenize.after)
        if before and document.offsets:
            document = self._tokenize.less_own_start(document, [])
        size = (self._reading.window or 0) - len(before) - len(after)
        stride = self._reading.stride or size
        if not 0 < stride <= size:
            raise Error(
                f"A window of {self._reading.window} holds {max(size, 0)} of a document's tokens, so a stride of "
                f"{max(stride, 1)} would leave some out. Widen --window, or shorten --stride."
            )
        for i in range(0, max(len(document.ids) - size, 0) + stride, stride):
            ids = document.ids[i : i + size]
            if self._are_ids or not document.offsets:
                part = self._decoded(ids)
                yield None, part, self._tokenize.placed([part], [ids])[0]
                continue
            offsets = document.offsets[i : i + size]
            start = min(document.offsets[i - 1][1], offsets[0][0]) if i else 0
            end = offsets[-1][1] if i + size < len(document.ids) else len(text)
            shifted = [*[(0, 0)] * len(before), *((a - start, b - start) for a, b in offsets), *[(0, 0)] * len(after)]
            yield start, text[start:end], Tokenized([*before, *ids, *after], shifted)
