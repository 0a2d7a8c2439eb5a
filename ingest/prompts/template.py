"""Making prompts from a table's columns."""

import string

import pyarrow as pa

from actdb._util.errors import Error, listing
from actdb.ingest.prompts.pieces import Piece
from actdb.ingest.tokenizing import BadPrompt


class Template:
    """Braces hold the name of a column or of a field in it and nothing else, so a template cannot reach into Python."""

    def __init__(self, text: str) -> None:
        try:
            self._parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise Error(f"Template {text!r} is not valid ({error}). Write a brace itself as {{{{ or }}}}.") from None
        self.fields = [field for _, field, _, _ in self._parts if field is not None]
        if not self.fields or not all(self.fields) or any(spec or conversion for _, _, spec, conversion in self._parts):
            raise Error(f"Template {text!r} must name columns, and only that, in its braces: 'Q: {{question}}'.")

    def fill(self, piece: Piece) -> pa.ChunkedArray:
        columns = []
        for literal, field, _, _ in self._parts:
            columns.append([literal] * len(piece.table))
            if field is not None:
                columns.append(_cells(piece, field))
        texts = list(map("".join, zip(*columns, strict=True)))
        if "" in texts:
            raise BadPrompt(f"The prompt in {piece.where(texts.index(''))} is empty. Fill it in or remove it.")
        return pa.chunked_array([texts], pa.string())


def _cells(piece: Piece, field: str) -> list[str]:
    cells = piece.cells(field)
    if cells is None:
        names = listing(piece.table.column_names)
        raise Error(f"The template names {field!r}, and {piece.source} has the columns {names}. Use those.")
    for i, cell in enumerate(cells):
        if cell is None or isinstance(cell, list | dict | bytes):
            raise BadPrompt(f"Column {field!r} is {cell!r:.60} in {piece.where(i)}. The template needs text.")
    for i, cell in enumerate(cells):
        if isinstance(cell, float):
            raise Error(
                f"Column {field!r} is the float {cell} in {piece.where(i)}, which has lost its spelling: 9.1 or 9.10? "
                "Give the column as text."
            )
    return list(map(str, cells))
