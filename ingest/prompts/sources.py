"""Users' files and objects, read as a stream of Arrow tables."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from actdb._util.errors import Error, first_line, listing
from actdb._util.spelling import option
from actdb.ingest.prompts import pieces
from actdb.ingest.prompts.columns import listed
from actdb.ingest.prompts.formats.conllu import read_conllu
from actdb.ingest.prompts.formats.delimited import read_delimited
from actdb.ingest.prompts.formats.json_file import read_json, read_jsonl
from actdb.ingest.prompts.formats.text_file import TextFile, naming_file, plain_name
from actdb.ingest.prompts.formats.workbook import read_workbook
from actdb.ingest.prompts.pieces import ARROW_FAULTS, Piece, Reading, from_records, is_nested, nested_column


def read_source(source: Any, reading: Reading) -> Iterator[Piece]:
    """Read a path, glob, list or table."""
    if isinstance(source, str | os.PathLike):
        for path in expand(source):
            yield from _read_file(TextFile(path, reading.encoding), reading)
    elif is_list_of_paths(source):
        for item in source:
            yield from read_source(item, reading)
    elif reading.column_names:
        raise _names_are_for_files(f"a {type(source).__name__}")
    elif type(source).__module__.startswith("datasets.") and hasattr(source, "with_format"):
        if isinstance(source, Mapping):
            raise Error(f"The dataset has the splits {listing(source)}. Give one, as in dataset['train'].")
        # Line by line, since its Arrow table knows nothing of a selection, a shuffle or a transform.
        lines = source if getattr(source, "format", {}).get("type") == "custom" else source.with_format(None)
        for piece in from_records(enumerate(lines), "the dataset", "row", reading):
            yield replace(piece, originals={name: pieces.without_nulls(own) for name, own in piece.originals.items()})
    elif isinstance(source, Mapping) or hasattr(source, "columns") or hasattr(source, "__arrow_c_stream__"):
        table, originals = _as_table(source, reading.key)
        for piece in _from_batches(table.to_batches(pieces.BATCH_ROWS), "the table"):
            rows = slice(piece.lines[0], piece.lines[-1] + 1)
            yield replace(piece, originals={name: cells[rows] for name, cells in originals.items()})
    elif isinstance(source, Iterable) and not isinstance(source, bytes | set):
        yield from from_records(enumerate(source), "the list", "item", reading)
    else:
        raise Error(f"Cannot read a {type(source).__name__}. Give a path, a list or a data frame.")


def is_list_of_paths(source: Any) -> bool:
    return isinstance(source, list | tuple) and bool(source) and all(isinstance(item, os.PathLike) for item in source)


def is_treebank(source: Any) -> bool:
    first = source[0] if is_list_of_paths(source) else source
    return isinstance(first, str | os.PathLike) and plain_name(expand(first)[0]).suffix.lower() == ".conllu"


def expand(pattern: str | os.PathLike[str]) -> list[Path]:
    """The files that a path or a glob names, in order."""
    path = os.path.expanduser(pattern)  # noqa: PTH111 (Path fails on an unknown ~name)
    if os.path.exists(path):  # noqa: PTH110 (Path fails on an over-long name, such as a prompt)
        return [Path(path)]
    paths = [Path(match) for match in sorted(glob.glob(path, recursive=True)) if Path(match).is_file()]  # noqa: PTH207
    if not paths:
        raise Error(f"No file matches {path[:200]!r}. Give a file or a glob; in Python, put prompts in a list.")
    return paths


def _read_file(file: TextFile, reading: Reading) -> Iterator[Piece]:
    path = file.path
    reader = _read_saved_dataset if path.is_dir() else _READERS.get(plain_name(path).suffix.lower())
    if not reader:
        raise Error(f"Cannot tell the format of {path} from its name. Save it as one of: {listing(_READERS)}.")
    if reading.column_names and reader not in (read_delimited, read_workbook):
        raise _names_are_for_files(str(path))
    with naming_file(file):
        yield from reader(file, reading)


def _names_are_for_files(source: str) -> Error:
    return Error(
        f"{option('column_names')} is for CSV, TSV and .xlsx files with no header, not {source}. Leave it out."
    )


def _read_lines(file: TextFile, reading: Reading) -> Iterator[Piece]:
    lines = ((number, line.removesuffix("\n")) for number, line in file.filled_lines())
    return from_records(lines, str(file.path), "line", reading)


def _read_parquet(file: TextFile, reading: Reading) -> Iterator[Piece]:
    with pq.ParquetFile(file.path) as parquet:
        yield from _from_batches(parquet.iter_batches(pieces.BATCH_ROWS), str(file.path))


def _read_saved_dataset(file: TextFile, reading: Reading) -> Iterator[Piece]:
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
    ".conllu": read_conllu,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json,
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".parquet": _read_parquet,
    ".txt": _read_lines,
    ".xlsx": read_workbook,
}


def _as_table(source: Any, key: str) -> tuple[pa.Table, dict[str, list[Any]]]:
    """The table, and its `Piece.originals`. Libraries are told by attributes, since they need not be installed."""
    originals: dict[str, list[Any]] = {}
    try:
        if hasattr(source, "reset_index") and hasattr(source, "columns"):
            return _from_pandas(source)
        if isinstance(source, Mapping):
            columns = {}
            for name, value in source.items():
                if isinstance(value, str | bytes):
                    raise Error(f"Column {name!r} is one text, not a list. Put a single prompt in a list: [prompt].")
                if isinstance(value, list | tuple) and is_nested(value):
                    originals[name] = list(value)
                    columns[name] = nested_column(originals[name])
                else:
                    columns[name] = listed(value) if getattr(value, "ndim", 1) > 1 else value
            return pa.table(columns), originals
        if not hasattr(source, "columns") and hasattr(source, "dtype"):  # a single column, such as a Series
            if hasattr(source, "to_frame") and hasattr(source, "reset_index"):
                return _from_pandas(source.reset_index(drop=True).to_frame(key))
            return pa.table({key: pa.chunked_array(source)}), originals
        return pa.table(source), originals
    except ARROW_FAULTS as error:
        raise Error(f"Cannot read the table ({first_line(error)}). Give each column one type and length.") from None


def _from_pandas(frame: Any) -> tuple[pa.Table, dict[str, list[Any]]]:
    """Only a named index is a column."""
    nested = {}
    for i, dtype in enumerate(frame.dtypes):
        if dtype == "object" and is_nested(frame.iloc[:, i]):
            column = frame.iloc[:, i]
            nested[i] = [None if is_empty else cell for cell, is_empty in zip(column, column.isna(), strict=True)]
    flat = frame.copy(deep=False)
    for i in nested:
        flat.isetitem(i, None)
    table = pa.Table.from_pandas(flat, preserve_index=any(frame.index.names))
    for i, cells in nested.items():
        table = table.set_column(i, table.column_names[i], nested_column(cells))
    return table, {table.column_names[i]: cells for i, cells in nested.items()}


def _from_batches(batches: Iterable[pa.RecordBatch], source: str) -> Iterator[Piece]:
    start = 0
    for batch in batches:
        if len(batch):
            yield Piece(pa.table(batch), source, "row", range(start, start + len(batch)))
        start += len(batch)
