"""Treebanks in CoNLL-U: a record for each sentence, with a list for each field of its words."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from actdb.ingest.prompts.formats.text_file import TextFile
from actdb.ingest.prompts.pieces import Piece, Reading, from_records
from actdb.ingest.tokenizing import BadPrompt

WORDS = "form"
_FIELDS = ("word_id", WORDS, "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_COMMENTS = {"sent_id": "sent_id", "text": "sentence"}  # those that become columns


def read_conllu(file: TextFile, reading: Reading) -> Iterator[Piece]:
    def records() -> Iterator[tuple[int, Any]]:
        for lines in _sentences(file):
            try:
                record = _record(lines, file)
            except BadPrompt as error:
                reading.skipped.add(error, str(file.path), lines[0][0])
            else:
                if record[WORDS]:
                    yield lines[0][0], record

    return from_records(records(), str(file.path), "line", reading)


def _sentences(file: TextFile) -> Iterator[list[tuple[int, str]]]:
    """The numbered lines between blank ones."""
    lines = []
    for number, line in enumerate(chain(file.lines(), ["\n"]), 1):
        if line.strip():
            lines.append((number, line.removesuffix("\n")))
        elif lines:
            yield lines
            lines = []


def _record(lines: list[tuple[int, str]], file: TextFile) -> dict[str, Any]:
    record: dict[str, Any] = {name: [] for name in _FIELDS}
    for number, line in lines:
        if line.startswith("#"):
            key, _, value = (piece.strip() for piece in line[1:].partition("="))
            if key in _COMMENTS:
                record[_COMMENTS[key]] = value
            continue
        cells = line.split("\t")
        place = f"Line {number} of {file.path}"
        if len(cells) != len(_FIELDS):
            raise BadPrompt(f"{place} has {len(cells)} fields. CoNLL-U has {len(_FIELDS)}, with tabs between them.")
        word = dict(zip(_FIELDS, cells, strict=True))
        if re.fullmatch(r"\d+[-.]\d+", word["word_id"]):
            continue  # a range is spelt out by the words after it, and an empty node is not in the sentence
        expected = len(record[WORDS]) + 1
        if word["word_id"] != str(expected) or not re.fullmatch(r"\d{1,9}|_", word["head"]):
            raise BadPrompt(
                f"{place} has the id {word['word_id']!r:.20} and the head {word['head']!r:.20}. Number each sentence's "
                f"words from 1, so that this is {expected}, and put a blank line between sentences."
            )
        for name, cell in word.items():
            is_literal = name == WORDS or (name == "lemma" and word[WORDS] == "_")
            if cell == "_" and not is_literal:
                record[name].append(None)
            else:
                record[name].append(int(cell) if name in ("word_id", "head") else cell)
    return record
