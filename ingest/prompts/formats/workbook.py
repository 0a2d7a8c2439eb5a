"""Excel workbooks. Cells become the text that a CSV file would hold, and get their types in the same way."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from actdb._util.errors import Error, first_line, format_bytes, listing, notify
from actdb.ingest.prompts.formats.headers import HEADER_WITHIN_ROWS, Row, find_header, no_header, read_below
from actdb.ingest.prompts.formats.text_file import TextFile
from actdb.ingest.prompts.pieces import Piece, Reading

MAX_WORKBOOK_BYTES = 1 << 30  # unpacked; its texts are all held in memory


def read_workbook(file: TextFile, reading: Reading) -> Iterator[Piece]:
    """The first visible sheet that has the header."""
    with closing(_opened(file)) as book:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        samples = [_padded(list(islice(_rows(sheet, file), HEADER_WITHIN_ROWS))) for sheet in sheets]
        headers = [find_header(sample, reading) for sample in samples]
        found = [(sheet, header) for sheet, header in zip(sheets, headers, strict=True) if header]
        if not found:
            raise no_header(str(file.path), samples, reading)
        (sheet, header), *others = found
        if others:
            names = listing(other.title for other, _ in others)
            notify(f"Only sheet {sheet.title!r} of {file.path} is read, and not {names}.")
        rows = ((line, cells + [""] * (len(header.cells) - len(cells))) for line, cells in _rows(sheet, file))
        yield from read_below(header, rows, str(file.path), "row", reading, "Give each column a name.")


def _opened(file: TextFile) -> Any:
    import openpyxl

    try:
        with zipfile.ZipFile(file.path) as archive:
            n_bytes = sum(member.file_size for member in archive.infolist())
        if n_bytes > MAX_WORKBOOK_BYTES:
            raise Error(
                f"{file.path} unpacks to {format_bytes(n_bytes)}, and the limit is {format_bytes(MAX_WORKBOOK_BYTES)}. "
                "Save it as CSV."
            )
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles, which we do not read
            return openpyxl.load_workbook(file.path, read_only=True, data_only=True)
    except (Error, OSError):
        raise
    except Exception as error:  # openpyxl lets the errors of zipfile, of XML and of its own lookups through
        raise _unreadable(file, error) from None


def _rows(sheet: Any, file: TextFile) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs write a wrong size, and the rows beyond it would be lost
    try:
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
            cells = list(map(_text, values))
            if any(cell.strip() for cell in cells):
                yield line, cells
    except Exception as error:
        raise _unreadable(file, error) from None


def _unreadable(file: TextFile, error: Exception) -> Error:
    return Error(f"Cannot read {file.path} as a workbook ({first_line(error)}). Save it as .xlsx, with no password.")


def _padded(rows: list[Row]) -> list[Row]:
    width = max((len(cells) for _, cells in rows), default=0)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return str(unescape(value))  # a carriage return is stored as _x000D_
    if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53:
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value)
