"""CSV and TSV files: finding the header, and giving types to columns of text."""

import csv
from collections.abc import Iterator
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.errors import Error, listing, notify
from actdb.ingest.prompts.text_file import TextFile, plain_name

MAX_CELL_CHARS = 16 << 20
MAX_COLUMNS = 1_000
_HEADER_WITHIN = 20

# Only spellings that lose nothing: 007 and long identifiers stay text.
TYPE_PATTERNS = {
    pa.int64(): r"^-?(0|[1-9]\d{0,17})$",
    pa.float64(): r"^[-+]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?$",
    pa.bool_(): r"(?i)^(true|false)$",
}
_ANY_NUMBER = r"^[-+−(]?\p{Nd}[\p{Nd}.,．\p{Zs}]*[-)%]?$"


def read_delimited(file: TextFile, key: str | None) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """Return the header, and each row with its line number."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARS))
    path, (delimiter, header_line) = file.path, _find_header(file, key)
    rows = (row for row in read_rows(file, delimiter) if row[0] >= header_line)
    names = next(rows)[1]
    while len(names) > 1 and not names[-1]:
        names.pop()
    check_width(len(names), str(path))
    if len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
        notify(
            f"{path} has a space after each {delimiter!r}. Text cells keep theirs; remove them if they are not meant."
        )
    header = [name.strip() or f"column_{i + 1}" for i, name in enumerate(names)]

    def checked() -> Iterator[tuple[int, list[str]]]:
        for line, cells in rows:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise Error(
                    f"Line {line} of {path} has {len(cells)} cells, and the header has {len(header)}. "
                    f"Give every row all its cells, and put text that holds {delimiter!r} in double quotes."
                )
            yield line, cells[: len(header)]

    return header, checked()


def read_rows(file: TextFile, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(file.lines(newline=""), delimiter=delimiter, strict=True)
    line = 1
    try:
        for cells in reader:
            # A lone "" was written on purpose, unlike an empty row.
            if cells == [""] or any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise Error(
            f"Line {line} of {file.path} is not valid CSV ({error}). Put a cell that holds a double quote in "
            'double quotes, and write each one inside it as "".'
        ) from None


def _find_header(file: TextFile, key: str | None) -> tuple[str, int]:
    """The separator and line of the first row that names the key column, below any title."""
    path, readings = file.path, []
    faults = []
    for delimiter in "\t,;|" if plain_name(path).suffix.lower() == ".tsv" else ",;\t|":
        titles: list[tuple[int, list[str]]] = []
        header = None
        try:
            for line, cells in islice(read_rows(file, delimiter), _HEADER_WITHIN):
                names = [cell.strip().lower() for cell in cells]
                if (key is None or key.lower() in names) and (not titles or len(cells) > 1):
                    header = (line, cells)
                    break
                titles.append((line, cells))
                if sum(map(bool, names)) > 1:
                    break
        except Error as error:
            faults.append(error)  # perhaps the wrong separator; the right one reports the fault when the rows are read
        readings.append((delimiter, header, titles))
    found = [(delimiter, header, titles) for delimiter, header, titles in readings if header]
    if not found:
        first = max(
            (titles[-1 if len(titles[-1][1]) > 1 else 0][1] for _, _, titles in readings if titles),
            key=len,
            default=[],
        )
        if not first:
            raise faults[0] if faults else Error(f"{path} has no header row. Start it with a line of column names.")
        raise missing_column(str(path), str(key), [name[:40] for name in first])
    delimiter, header, titles = max(found, key=lambda reading: len(reading[1][1]))
    if titles:
        notify(f"The header of {path} is on line {header[0]}; the lines above it were left out.")
    return delimiter, header[0]


def check_width(n_columns: int, source: str) -> None:
    if n_columns > MAX_COLUMNS:
        raise Error(f"There are {n_columns:,} columns in {source}, and the limit is {MAX_COLUMNS:,}. Drop some.")


def missing_column(source: str, key: str, names: list[str]) -> Error:
    remedy = "Add it." if key == "prompt_id" else "Name the prompts' column with --text-column, or in --template."
    if {"role", "content"} <= set(names):
        remedy = "For one chat, put its messages in a list of their own."
    elif any("\0" in name for name in names):
        remedy = "It looks like UTF-16: add --encoding utf-16-le."
    return Error(f"There is no column {key!r} in {source}. Its columns: {listing(names)}. {remedy}")


def types_that_fit(cells: pa.ChunkedArray) -> set[pa.DataType]:
    filled = _trimmed(cells).drop_null()
    if not len(filled):
        return {pa.null(), *TYPE_PATTERNS}
    return {t for t, pattern in TYPE_PATTERNS.items() if pc.all(pc.match_substring_regex(filled, pattern)).as_py()}


def spoiler(cells: pa.ChunkedArray) -> int | None:
    """If these cells are mostly numbers, in any spelling, the place of the first that is not a plain one."""
    trimmed = _trimmed(cells)
    if (pc.mean(pc.match_substring_regex(trimmed, _ANY_NUMBER)).as_py() or 0) < 0.5:
        return None
    place: int = pc.index(pc.match_substring_regex(trimmed, TYPE_PATTERNS[pa.float64()]), False).as_py()
    return None if place < 0 else place


def typed(cells: pa.ChunkedArray, fitting: set[pa.DataType]) -> pa.ChunkedArray:
    """Cast cells to the narrowest type that fits their whole column. An empty cell is NULL."""
    if pa.null() in fitting:
        return pa.chunked_array([pa.nulls(len(cells))])
    for type_ in TYPE_PATTERNS:
        if type_ in fitting:
            return _trimmed(cells).cast(type_)
    return _null_if_empty(cells)


def _trimmed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return _null_if_empty(pc.utf8_trim_whitespace(cells))


def _null_if_empty(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.equal(cells, ""), None, cells)
