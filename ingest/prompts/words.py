"""Prompts that come split into words, with a label for each word."""

import re
from dataclasses import replace
from typing import Any

import pyarrow as pa

from actdb._util.errors import Error, listing, notify
from actdb._util.spelling import option
from actdb.ingest.prompts.columns import find_column
from actdb.ingest.prompts.pieces import Piece
from actdb.ingest.tokenizing import BadPrompt

# Our own columns, each with a list for each prompt. The words and each label get a name that starts with LABEL.
STARTS, ENDS, LABEL = "\0word_starts", "\0word_ends", "\0label "
WORD = f"{LABEL}word"
_SPACES = re.compile(r"\s*")


class Words:
    def __init__(self, column: str, text_column: str) -> None:
        self.column, self._text_column = column, text_column
        self._is_label: dict[str, bool] = {}  # for each column of lists, decided where it is first seen

    def find_labels(self, piece: Piece) -> None:
        """A column holds labels if its lists are mostly as long as those of the words."""
        name = self._name(piece)
        for other, type_ in zip(piece.table.column_names, piece.table.schema.types, strict=True):
            if other == name or other in self._is_label or not (pa.types.is_nested(type_) or other in piece.originals):
                continue
            pairs = zip(piece.cells(name) or [], piece.cells(other) or [], strict=True)
            fits = [len(a) == len(b) for a, b in pairs if isinstance(a, list | tuple) and isinstance(b, list | tuple)]
            if fits:
                self._is_label[other] = sum(fits) >= len(fits) / 2
                if not self._is_label[other]:
                    notify(f"Column {other!r} does not have a value for each word, so it stays with its whole prompt.")

    def split(self, piece: Piece) -> tuple[Piece, pa.Array]:
        """The piece with the words and their labels in our own columns, and the prompts' texts."""
        name, table = self._name(piece), piece.table
        words = piece.cells(name) or []
        for i, own in enumerate(words):
            if not isinstance(own, list | tuple) or not own or not all(isinstance(w, str) and w.strip() for w in own):
                raise BadPrompt(f"The words in {piece.where(i)} are {own!r:.60}. Give a list of texts, none blank.")
        text_name = find_column(table.column_names, self._text_column)
        if not text_name and self._text_column != "text":
            raise Error(f"There is no column {self._text_column!r} in {piece.source}: {listing(table.column_names)}.")
        texts = list(map(" ".join, words)) if text_name in (None, name) else piece.cells(self._text_column) or []
        starts = [
            self._starts(own, text, piece.where(i)) for i, (own, text) in enumerate(zip(words, texts, strict=True))
        ]
        ends = [[at + len(w.strip()) for at, w in zip(*pair, strict=True)] for pair in zip(starts, words, strict=True)]

        own_columns = {STARTS: pa.array(starts), ENDS: pa.array(ends), WORD: pa.array(words)}
        labels = [other for other in table.column_names if self._is_label.get(other)]
        for label in labels:
            for i, (own, values) in enumerate(zip(words, piece.cells(label) or [], strict=True)):
                if values is not None and (not isinstance(values, list | tuple) or len(values) != len(own)):
                    raise BadPrompt(
                        f"There are {len(own)} words in {piece.where(i)}, and {label!r} is {values!r:.60}. "
                        "Give each word one label."
                    )
            shown = f"user_{label}" if label.lower() in ("word", "word_no") else label
            own_columns[LABEL + shown] = _as_lists(piece, label)
        table = table.drop_columns(list({name, text_name or name, *labels}))
        for own_name, column in own_columns.items():
            table = table.append_column(own_name, column)
        return replace(piece, table=table), pa.array(texts, pa.string())

    def _name(self, piece: Piece) -> str:
        name = find_column(piece.table.column_names, self.column)
        if not name:
            names = listing(piece.table.column_names)
            raise Error(f"There is no column {self.column!r} of words in {piece.source}. Name one of: {names}.")
        return name

    def _starts(self, words: list[str], text: Any, where: str) -> list[int]:
        """Where each word is in a text that has nothing else between them but white space."""
        starts, end = [], 0
        for word in map(str.strip, words):
            spaces = _SPACES.match(text, end) if isinstance(text, str) else None
            if not spaces or not text.startswith(word, spaces.end()):
                raise BadPrompt(
                    f"The text in {where} does not go on with its word {word!r:.40}, after {end} characters. To join "
                    f"the words with spaces, give {option('text_column', self.column)}."
                )
            starts.append(spaces.end())
            end = spaces.end() + len(word)
        return starts


def _as_lists(piece: Piece, label: str) -> pa.Array:
    """A column of labels as plain lists, whichever kind of list it came in."""
    column = piece.table[label]
    if pa.types.is_string(column.type):  # JSON, since no one type holds them
        raise BadPrompt(f"From {piece.where(0)} on, the labels in {label!r} are of several types. Give them one.")
    item = pa.null() if pa.types.is_null(column.type) else column.type.value_type
    return pa.array(column.to_pylist(), pa.list_(item))
