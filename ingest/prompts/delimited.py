"""CSV and TSV files: finding the separator and the header, and reading the rows as text."""

import _csv
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from actdb._util.errors import Error, notify
from actdb.ingest.prompts.columns import check_width, missing_column
from actdb.ingest.prompts.text_file import TextFile, plain_name

MAX_CELL_CHARS = 16 << 20
_HEADER_WITHIN_ROWS = 20
_SHOWN_CHARS = 40
_Row = tuple[int, list[str]]  # the number of its first line, and its cells


def _load_own_parser() -> Any:
    """A second instance of the C module behind `csv`. Each has its own field limit, so the user's stays as it is."""
    spec: Any = _csv.__spec__
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(MAX_CELL_CHARS)
    return parser


_PARSER = _load_own_parser()


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    n_cells: int
    has_title: bool


def read_delimited(file: TextFile, key: str | None) -> tuple[list[str], Iterator[_Row]]:
    """Return the column names, and each row with its line number. The header is the row that names `key`."""
    path = file.path
    header = _find_header(file, key)
    delimiter = header.delimiter
    if header.has_title:
        notify(f"The header of {path} is on line {header.line}; the lines above it were left out.")
    rows = (row for row in read_rows(file, delimiter) if row[0] >= header.line)
    _, given = next(rows)
    while len(given) > 1 and not given[-1]:  # spreadsheets pad rows with empty cells
        given.pop()
    check_width(len(given), str(path))
    if len(given) > 1 and all(name.startswith(" ") for name in given[1:]):
        notify(
            f"{path} has a space after each {delimiter!r}. Text cells keep theirs; remove them if they are not meant."
        )
    names = [name.strip() or f"column_{i + 1}" for i, name in enumerate(given)]

    def checked() -> Iterator[_Row]:
        for line, cells in rows:
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise Error(
                    f"Line {line} of {path} has {len(cells)} cells, and the header has {len(names)}. "
                    f"Give every row all its cells, and put text that holds {delimiter!r} in double quotes."
                )
            yield line, cells[: len(names)]

    return names, checked()


def read_rows(file: TextFile, delimiter: str) -> Iterator[_Row]:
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


def _find_header(file: TextFile, key: str | None) -> _Header:
    """Look with each separator for the first row that names `key`, below any title. The widest such row wins."""
    headers: list[_Header] = []
    likely_headers: list[list[str]] = []  # to show the user, if no row names `key`
    faults: list[Error] = []
    for delimiter in "\t,;|" if plain_name(file.path).suffix.lower() == ".tsv" else ",;\t|":
        above: list[list[str]] = []
        try:
            for line, cells in islice(read_rows(file, delimiter), _HEADER_WITHIN_ROWS):
                names = [cell.strip().lower() for cell in cells]
                names_key = key is None or key.lower() in names
                # Below a title, a lone cell that spells the key is more likely a prompt than a header.
                if names_key and (not above or len(cells) > 1):
                    headers.append(_Header(delimiter, line, len(cells), has_title=bool(above)))
                    break
                above.append(cells)
                if len(names) - names.count("") > 1:  # a title fills only one cell, so the table has begun
                    break
        except Error as error:
            faults.append(error)  # perhaps the wrong separator; the right one reports the fault when the rows are read
        if above:
            likely_headers.append(above[-1] if len(above[-1]) > 1 else above[0])
    if headers:
        return max(headers, key=lambda header: header.n_cells)
    if likely_headers:
        raise missing_column(str(file.path), str(key), [name[:_SHOWN_CHARS] for name in max(likely_headers, key=len)])
    if faults:
        raise faults[0]
    raise Error(f"{file.path} has no header row. Start it with a line of column names.")
