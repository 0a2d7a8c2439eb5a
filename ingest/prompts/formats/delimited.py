"""CSV and TSV files: finding the separator and the header, and reading the rows as text."""

import _csv
import importlib.util
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from actdb._util.errors import Error, notify
from actdb.ingest.prompts.formats.headers import HEADER_WITHIN_ROWS, Header, Row, find_header, no_header, read_below
from actdb.ingest.prompts.formats.text_file import TextFile, plain_name
from actdb.ingest.prompts.pieces import Piece, Reading

MAX_CELL_CHARS = 16 << 20


def _load_own_parser() -> Any:
    """A second instance of the C module behind `csv`. Each has its own field limit, so the user's stays as it is."""
    spec: Any = _csv.__spec__
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(MAX_CELL_CHARS)
    return parser


_PARSER = _load_own_parser()


def read_delimited(file: TextFile, reading: Reading) -> Iterator[Piece]:
    delimiter, header = _find_layout(file, reading)
    if len(header.cells) > 1 and all(name.startswith(" ") for name in header.cells[1:]):
        notify(
            f"{file.path} has a space after each {delimiter!r}. Text cells keep theirs; remove them if they are not "
            "meant."
        )
    remedy = f"Give every row all its cells, and put text that holds {delimiter!r} in double quotes."
    return read_below(header, _rows_after_hint(file, delimiter), str(file.path), "line", reading, remedy)


def read_rows(file: TextFile, delimiter: str) -> Iterator[Row]:
    """Yield each row that is not blank, with its line number."""
    reader = _PARSER.reader(file.lines(newline=""), delimiter=delimiter, strict=True)
    line = 1
    try:
        for cells in reader:
            # A lone "" was written on purpose, unlike an empty row.
            if cells == [""] or any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except _PARSER.Error as error:
        raise Error(
            f"Line {line} of {file.path} is not valid CSV ({error}). Put a cell that holds a double quote in "
            'double quotes, and write each one inside it as "".'
        ) from None


def _hint(file: TextFile) -> str | None:
    """The separator that a first line such as `sep=;` names, for Excel's sake."""
    match = re.fullmatch(r'"?sep=(.)"?[,;\t|]*\s*', next(file.lines(), ""), re.IGNORECASE)
    return match[1] if match else None


def _rows_after_hint(file: TextFile, delimiter: str) -> Iterator[Row]:
    return islice(read_rows(file, delimiter), 1 if _hint(file) else 0, None)


def _find_layout(file: TextFile, reading: Reading) -> tuple[str, Header]:
    """Look for the header with each separator. The widest wins, and then the one that most rows agree with."""
    usual = "\t,;|" if plain_name(file.path).suffix.lower() == ".tsv" else ",;\t|"
    samples: dict[str, list[Row]] = {}
    for delimiter in _hint(file) or usual:
        samples[delimiter] = []
        with suppress(Error):  # perhaps the wrong separator; the right one reports the fault when the rows are read
            for row in islice(_rows_after_hint(file, delimiter), HEADER_WITHIN_ROWS):
                samples[delimiter].append(row)
    first = next(iter(samples))
    if not any(samples.values()):
        next(_rows_after_hint(file, first), None)  # raises the fault, unless the file is empty
    if reading.column_names:
        n_names = len(reading.column_names)
        delimiter = max(samples, key=lambda one: sum(len(cells) == n_names for _, cells in samples[one]))
        delimiter = first if n_names == 1 else delimiter
        samples = {delimiter: samples[delimiter]}
    headers = {one: header for one, rows in samples.items() if (header := find_header(rows, reading))}
    if not headers:
        raise no_header(str(file.path), list(samples.values()), reading)
    if not reading.keys and first in headers and _is_one_column(samples[first]):
        return first, headers[first]

    def merit(delimiter: str) -> tuple[int, int]:
        width = len(headers[delimiter].cells)
        return width, sum(len(cells) == width for _, cells in samples[delimiter])

    best = max(headers, key=merit)
    return best, headers[best]


def _is_one_column(rows: list[Row]) -> bool:
    """A lone word right above lone cells is their name and no title, whatever other separators they hold."""
    (first_line, first_cells), *below = rows
    is_right_above = bool(below) and below[0][0] == first_line + 1
    return is_right_above and first_cells[0].isidentifier() and all(len(cells) == 1 for _, cells in rows)
