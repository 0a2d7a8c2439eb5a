"""Users' files and objects, read as a stream of Arrow tables."""

import glob
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from actdb._util.errors import Error, first_line, listing
from actdb.ingest.prompts.columns import check_width
from actdb.ingest.prompts.delimited import read_delimited
from actdb.ingest.prompts.text_file import TextFile, plain_name, reading

_BATCH_ROWS = 8192
_BATCH_CHARS = 8 << 20


@dataclass(frozen=True)
class Piece:
    """Some records of a source. `where(i)` names the line that record i came from."""

    table: pa.Table
    source: str
    where: Callable[[int], str]
    untyped: bool = False  # every cell is text, as in a CSV file


def read_source(source: Any, key: str | None, encoding: str) -> Iterator[Piece]:
    """Read a path, glob, list or table. `key` is the column that bare strings fill and a header must name."""
    if isinstance(source, str | os.PathLike):
        for path in expand(source):
            yield from _read_file(TextFile(path, encoding), key)
    elif isinstance(source, list | tuple) and source and all(isinstance(item, os.PathLike) for item in source):
        for item in source:
            yield from read_source(item, key, encoding)
    elif type(source).__module__.startswith("datasets.") and hasattr(source, "with_format"):
        if isinstance(source, Mapping):
            raise Error(f"The dataset has the splits {listing(source)}. Give one, as in dataset['train'].")
        # Line by line, since its Arrow table knows nothing of a selection, a shuffle or a transform.
        lines = source if getattr(source, "format", {}).get("type") == "custom" else source.with_format(None)
        yield from _from_records(enumerate(lines), "the dataset", "row", key)
    elif isinstance(source, Mapping) or hasattr(source, "columns") or hasattr(source, "__arrow_c_stream__"):
        yield from _from_batches(_as_batches(source, key), "the table")
    elif isinstance(source, Iterable) and not isinstance(source, bytes | set):
        yield from _from_records(enumerate(source), "the list", "item", key)
    else:
        raise Error(f"Cannot read a {type(source).__name__}. Give a path, a list or a data frame.")


def expand(pattern: str | os.PathLike[str]) -> list[Path]:
    """The files that a path or a glob names, in order."""
    path = os.path.expanduser(pattern)  # noqa: PTH111 (Path fails on an unknown ~name)
    if os.path.exists(path):  # noqa: PTH110 (Path fails on an over-long name, such as a prompt)
        return [Path(path)]
    paths = [Path(match) for match in sorted(glob.glob(path, recursive=True)) if Path(match).is_file()]  # noqa: PTH207
    if not paths:
        raise Error(f"No file matches {path[:200]!r}. Give a file or a glob; in Python, put prompts in a list.")
    return paths


def _read_file(file: TextFile, key: str | None) -> Iterator[Piece]:
    path = file.path
    reader = _read_saved_dataset if path.is_dir() else _READERS.get(plain_name(path).suffix.lower())
    if not reader:
        raise Error(f"Cannot tell the format of {path} from its name. Save it as one of: {listing(_READERS)}.")
    with reading(file):
        yield from reader(file, key)


def _read_delimited(file: TextFile, key: str | None) -> Iterator[Piece]:
    header, rows = read_delimited(file, key)
    for lines, records in _batched(rows):
        table = pa.table([pa.array(cells, pa.string()) for cells in zip(*records, strict=True)], names=header)
        yield Piece(table, str(file.path), _locator(str(file.path), "line", lines), untyped=True)


def _read_lines(file: TextFile, key: str | None) -> Iterator[Piece]:
    lines = ((number, line.removesuffix("\n")) for number, line in _lines(file))
    return _from_records(lines, str(file.path), "line", key)


def _read_jsonl(file: TextFile, key: str | None) -> Iterator[Piece]:
    def parse(number: int, line: str) -> Any:
        try:
            return json.loads(line)
        except ValueError as error:
            raise Error(f"Line {number} of {file.path} is not valid JSON ({error}). Give one object a line.") from None

    return _from_records(((n, parse(n, line)) for n, line in _lines(file)), str(file.path), "line", key)


def _read_json(file: TextFile, key: str | None) -> Iterator[Piece]:
    # DuckDB only splits the stream: its typed reader would turn prompts that look like dates into dates.
    with (
        tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="actdb-") as plain,
        file.open() as text,
        duckdb.connect(config={"autoinstall_known_extensions": False}) as connection,
    ):
        shutil.copyfileobj(text, plain)
        plain.flush()
        try:
            objects = connection.execute("FROM read_json_objects(?, format='auto')", [glob.escape(plain.name)])
            records = (json.loads(raw or "null") for (raw,) in iter(objects.fetchone, None))
            yield from _from_records(enumerate(records), str(file.path), "item", key)
        except duckdb.Error as error:
            raise Error(f"Cannot read {file.path}: {first_line(error).replace(plain.name, file.path.name)}") from None


def _read_parquet(file: TextFile, key: str | None) -> Iterator[Piece]:
    with pq.ParquetFile(file.path) as parquet:
        yield from _from_batches(parquet.iter_batches(_BATCH_ROWS), str(file.path))


def _read_saved_dataset(file: TextFile, key: str | None) -> Iterator[Piece]:
    folder = file.path
    if (folder / "dataset_dict.json").exists():
        splits = sorted(str(state.parent) for state in folder.glob("*/state.json"))
        raise Error(f"{folder} holds several splits. Name the folder of one: {listing(splits)}.")
    if not (folder / "state.json").exists():
        raise Error(f"{folder} is a folder, and no saved dataset. Name its files, as in '{folder}/*.csv'.")

    def batches() -> Iterator[pa.RecordBatch]:
        # Other Arrow files there are caches of later steps.
        paths = sorted(folder.glob("data-*-of-*.arrow"))
        if paths and not paths[0].stem.endswith(f"-of-{len(paths):05}"):
            raise Error(f"{folder} has {len(paths)} files like {paths[0].name}. Copy or save the whole dataset again.")
        for path in paths:
            with pa.OSFile(str(path)) as shard:
                yield from pa.ipc.open_stream(shard)

    return _from_batches(batches(), str(folder))


_READERS = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".json": _read_json,
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".parquet": _read_parquet,
    ".txt": _read_lines,
}


def _lines(file: TextFile) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(file.lines(), 1) if not line.isspace())


def _listed(value: Any) -> Any:
    """Tensors and arrays of token ids, as lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _as_batches(source: Any, key: str | None) -> Iterable[pa.RecordBatch]:
    """Libraries are told by their objects' attributes, since they need not be installed."""
    try:
        if hasattr(source, "reset_index") and hasattr(source, "columns"):  # pandas; only a named index is a column
            table = pa.Table.from_pandas(source, preserve_index=any(source.index.names))
        elif isinstance(source, Mapping):
            for name, value in source.items():
                if isinstance(value, str | bytes):
                    raise Error(f"Column {name!r} is one text, not a list. Put a single prompt in a list: [prompt].")
            table = pa.table({name: _listed(v) if getattr(v, "ndim", 1) > 1 else v for name, v in source.items()})
        elif not hasattr(source, "columns") and hasattr(source, "dtype"):  # a single column, such as a Series
            table = pa.table({key or "value": pa.chunked_array(source)})
        else:
            table = pa.table(source)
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
    """`items` are numbered mappings or bare values. Messages call each a `unit`, such as line or item."""
    for numbers, values in _batched(items):
        where = _locator(source, unit, numbers)
        if set(map(type, values)) == {str}:  # the usual case needs no record for each
            name = key or "value"
            yield Piece(pa.table({name: _column(name, values, where)}), source, where)
            continue
        records = [value if isinstance(value, Mapping) else {key or "value": _listed(value)} for value in values]
        names = dict.fromkeys(name for record in records for name in record)
        check_width(len(names), source)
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
    """Group numbered values into batches that are bounded both in count and in size."""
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
