"""Arrow batches as CSV and JSON, with every digit and character kept."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, TextIO

import pyarrow as pa

from actdb._util.errors import Error, first_line

# What some reader takes for the end of a cell or of a row. Spreadsheets split at semicolons in much of the world.
_NEEDS_QUOTES = re.compile('[",;\x00-\x1f\x85\u2028\u2029]')
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_ESCAPED_BYTES = re.compile(rb"""[^ -~]|[\\'"]""")
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def write_json(batches: Iterable[pa.RecordBatch], out: TextIO) -> None:
    """One array of objects."""
    out.write("[")
    separator = "\n"
    for batch in batches:
        names = batch.schema.names
        for row in rows_of(batch):
            out.write(separator + _json(dict(zip(names, row, strict=True))))
            separator = ",\n"
    out.write("\n]\n")


def write_csv(names: list[str], batches: Iterable[pa.RecordBatch], out: TextIO) -> None:
    """Not by the `csv` module, which quotes only the line ending that it writes itself."""
    out.write(_csv_line(names))
    for batch in batches:
        out.writelines(map(_csv_line, rows_of(batch)))


def rows_of(batch: pa.RecordBatch) -> Iterator[tuple[Any, ...]]:
    columns = []
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            columns.append(column.to_pylist())
        except (OverflowError, ValueError) as error:  # such as the date 'infinity'
            raise Error(
                f"Column {name!r} has a value that cannot be written as it is ({first_line(error)}). "
                "Cast it to VARCHAR, or write Parquet."
            ) from None
    return zip(*columns, strict=True)


def _csv_line(values: Iterable[Any]) -> str:
    # Readers skip a blank line, which a lone NULL would give.
    return (",".join(map(_csv_cell, values)) or '""') + "\n"


def _csv_cell(value: Any) -> str:
    if value is None:
        return ""
    text = _json(value) if isinstance(value, list | tuple | dict | bool) else _text(value)
    # A spreadsheet would run this as a formula; the apostrophe makes it text there.
    if isinstance(value, str | bytes) and len(text) > 1 and text.startswith(_FORMULA_STARTS):
        text = f"'{text}"
    if not text or _NEEDS_QUOTES.search(text):
        return '"' + text.replace('"', '""') + '"'
    return text


def _json(value: Any) -> str:
    """Not by `json.dumps` alone, which has no way to write all of a decimal's digits as a number."""
    if isinstance(value, float):
        return repr(value) if math.isfinite(value) else "null"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_to_json(key)}: {_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_json, value)) + "]"
    if isinstance(value, Decimal):
        return _text(value)
    return _to_json(value if isinstance(value, int | None) else _text(value))


def _text(value: Any) -> str:
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, bytes):  # as DuckDB spells a BLOB, so that a cast gives it back
        return _ESCAPED_BYTES.sub(lambda match: b"\\x%02X" % match[0][0], value).decode()
    return str(value)


def unique_names(names: list[str]) -> list[str]:
    """Number repeated names, as `SELECT a.token, b.token` gives, since a JSON object cannot hold both."""
    result: list[str] = []
    for name in names:
        unique, n = name, 0
        while unique in result or (n and unique in names):  # a number must not take a later column's own name
            n += 1
            unique = f"{name}_{n}"
        result.append(unique)
    return result
