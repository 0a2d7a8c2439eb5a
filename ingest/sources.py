"""Users' files and objects, read as a stream of Arrow tables."""

import glob
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from actdb.ingest.delimited import read_delimited
from actdb.store.errors import Error, first_line, listing

_BATCH_ROWS = 8192
_BATCH_CHARS = 8 << 20


@dataclass(frozen=True)
class Piece:
    """Some records of a source. `where(i)` names the line that record i came from."""

    table: pa.Table
    source: str
    where: Callable[[int], str]
    untyped: bool = False  # every cell is text, as in a CSV file


def read_source(source: Any, key: str | None) -> Iterator[Piece]:
    """Read a path, glob, list or table. `key` is the column that bare strings fill and a header must name."""
    if isinstance(source, str | os.PathLike):
        for path in expand(source):
            yield from _read_file(path, key)
    elif isinstance(source, list | tuple) and source and all(isinstance(item, os.PathLike) for item in source):
        for item in source:
            yield from read_source(item, key)
    elif isinstance(source, Mapping) or hasattr(source, "columns") or hasattr(source, "__arrow_c_stream__"):
        yield from _from_batches(_as_batches(source, key), "the table")
    elif isinstance(source, Iterable) and not isinstance(source, bytes | set):
        yield from _from_records(enumerate(source), "the list", "item", key)
    else:
        raise Error(f"Cannot read a {type(source).__name__}. Give a path, a list or a data frame.")


def expand(pattern: str | os.PathLike[str]) -> list[Path]:
    path = os.path.expanduser(pattern)  # noqa: PTH111 (Path fails on an unknown ~name)
    if os.path.isfile(path):  # noqa: PTH113 (Path fails on an over-long name, such as a prompt)
        return [Path(path)]
    paths = [Path(match) for match in sorted(glob.glob(path, recursive=True)) if Path(match).is_file()]  # noqa: PTH207
    if not paths:
        raise Error(f"No file matches {path[:200]!r}. Give a file or a glob; in Python, put prompts in a list.")
    return paths


def _read_file(path: Path, key: str | None) -> Iterator[Piece]:
    suffix = path.suffix.lower()
    if suffix not in _READERS:
        raise Error(f"Cannot tell the format of {path} from its name. Save it as one of: {listing(_READERS)}.")
    try:
        yield from _READERS[suffix](path, key)
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (OSError, pa.ArrowException, duckdb.Error) as error:
        raise Error(f"Cannot read {path}: {first_line(error)}") from None


def _read_delimited(path: Path, key: str | None) -> Iterator[Piece]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, rows = read_delimited(file, path, key)
        for lines, records in _batched(rows):
            columns = [pa.array(cells, pa.string()) for cells in zip(*records, strict=True)]
            yield Piece(pa.table(columns, names=header), str(path), _locator(str(path), "line", lines), untyped=True)


def _read_lines(path: Path, key: str | None) -> Iterator[Piece]:
    lines = ((number, line.removesuffix("\n")) for number, line in _lines(path))
    return _from_records(lines, str(path), "line", key)


def _read_jsonl(path: Path, key: str | None) -> Iterator[Piece]:
    def parse(number: int, line: str) -> Any:
        try:
            return json.loads(line)
        except ValueError as error:
            raise Error(f"Line {number} of {path} is not valid JSON ({error}). Give one object a line.") from None

    return _from_records(((n, parse(n, line)) for n, line in _lines(path)), str(path), "line", key)


def _read_json(path: Path, key: str | None) -> Iterator[Piece]:
    # DuckDB only splits the stream: its typed reader would turn prompts that look like dates into dates.
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        objects = connection.execute("SELECT json FROM read_json_objects(?, format='auto')", [glob.escape(str(path))])
        records = (json.loads(raw or "null") for (raw,) in iter(objects.fetchone, None))
        yield from _from_records(enumerate(records), str(path), "item", key)


def _read_parquet(path: Path, key: str | None) -> Iterator[Piece]:
    with pq.ParquetFile(path) as file:
        yield from _from_batches(file.iter_batches(_BATCH_ROWS), str(path))


_READERS = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".parquet": _read_parquet,
    ".txt": _read_lines,
}


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if not line.isspace())


def _as_batches(source: Any, key: str | None) -> Iterable[pa.RecordBatch]:
    try:
        if hasattr(source, "reset_index") and hasattr(source, "columns"):
            table = pa.Table.from_pandas(source, preserve_index=any(source.index.names))
        elif isinstance(source, Mapping) or hasattr(source, "columns"):
            table = pa.table(source)
        else:
            table = (
                pa.table({key or "value": pa.chunked_array(source)}) if hasattr(source, "dtype") else pa.table(source)
            )
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise Error(f"Cannot read the table ({first_line(error)}). Give each column one type and length.") from None
    batches: list[pa.RecordBatch] = table.to_batches(_BATCH_ROWS)
    return batches


def _from_batches(batches: Iterable[pa.RecordBatch], source: str) -> Iterator[Piece]:
    start = 0
    for batch in batches:
        yield Piece(pa.table(batch), source, _locator(source, "row", range(start, start + len(batch))))
        start += len(batch)


def _from_records(items: Iterable[tuple[int, Any]], source: str, unit: str, key: str | None) -> Iterator[Piece]:
    for numbers, values in _batched(items):
        where = _locator(source, unit, numbers)
        records = [value if isinstance(value, Mapping) else {key or "value": value} for value in values]
        names = dict.fromkeys(name for record in records for name in record)
        columns = [_column(name, [record.get(name) for record in records], where) for name in names]
        if not columns:
            raise Error(f"There is nothing in {where(0)}. Remove it.")
        yield Piece(pa.table(columns, names=[str(name) for name in names]), source, where)


def _column(name: object, values: list[Any], where: Callable[[int], str]) -> pa.Array:
    try:
        return pa.array(values)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        present = [i for i, value in enumerate(values) if value is not None]
        odd = next((i for i in present if type(values[i]) is not type(values[present[0]])), None)
        if odd is None:
            raise Error(f"Cannot store column {name!r}, from {where(0)} on: {first_line(error)}") from None
        raise Error(
            f"Column {name!r} is {values[odd]!r:.60} in {where(odd)}, but {values[present[0]]!r:.60} before. "
            "Give the column one type."
        ) from None


def _batched(items: Iterable[tuple[int, Any]]) -> Iterator[tuple[list[int], list[Any]]]:
    numbers, values, n_chars = [], [], 0
    for number, value in items:
        numbers.append(number)
        values.append(value)
        n_chars += len(str(value))
        if len(values) == _BATCH_ROWS or n_chars >= _BATCH_CHARS:
            yield numbers, values
            numbers, values, n_chars = [], [], 0
    if values:
        yield numbers, values


def _locator(source: str, unit: str, numbers: list[int] | range) -> Callable[[int], str]:
    return lambda i: f"{unit} {numbers[i]} of {source}"
