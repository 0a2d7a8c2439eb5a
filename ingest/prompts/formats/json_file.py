"""JSON files: a record on each line, a list of records, or one object that holds them."""

import glob
import json
import shutil
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import duckdb

from actdb._util.errors import Error, first_line, format_bytes, listing, notify
from actdb._util.machine import usable_memory
from actdb._util.scratch import Scratch
from actdb.ingest.prompts.columns import find_path
from actdb.ingest.prompts.formats.text_file import TextFile
from actdb.ingest.prompts.pieces import Piece, Reading, from_records
from actdb.ingest.tokenizing import BadPrompt

MAX_OBJECT_BYTES = 1 << 30  # of a file that is one object, since that is read whole


def read_jsonl(file: TextFile, reading: Reading) -> Iterator[Piece]:
    def records() -> Iterator[tuple[int, Any]]:
        for number, line in file.filled_lines():
            try:
                record = json.loads(line)
            except ValueError as error:
                fault = f"Line {number} of {file.path} is not valid JSON ({error}). Give one object a line."
                reading.skipped.add(BadPrompt(fault), str(file.path), number)
            else:
                yield number, record

    return from_records(records(), str(file.path), "line", reading)


def read_json(file: TextFile, reading: Reading) -> Iterator[Piece]:
    with Scratch() as folder:
        plain = folder / "plain.json"
        with file.open() as text, plain.open("w", encoding="utf-8") as copy:
            shutil.copyfileobj(text, copy)
        values = _values(plain, file)
        first = list(islice(values, 2))
        records: Iterable[Any] = chain(first, values)
        if len(first) == 1 and isinstance(first[0], dict) and not _is_list(plain):
            records = _records_in(first[0], file, reading)
        yield from from_records(enumerate(records), str(file.path), "item", reading)


def _values(plain: Path, file: TextFile) -> Iterator[Any]:
    """The items of a list, or the values that follow each other in the file."""
    n_read = 0
    config: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "threads": 1,
        "memory_limit": f"{usable_memory() // 2}B",
    }
    # DuckDB only splits the stream: its typed reader would turn prompts that look like dates into dates.
    with duckdb.connect(config=config) as connection:
        try:
            objects = connection.execute("FROM read_json_objects(?, format='auto')", [glob.escape(str(plain))])
            for (raw,) in iter(objects.fetchone, None):
                n_read += 1
                yield json.loads(raw or "null")
        except duckdb.Error as error:
            if n_read or _is_list(plain) or "maximum_object_size" not in str(error):
                reason = first_line(error).replace(str(plain), file.path.name)
                raise Error(f"Cannot read {file.path}: {reason}") from None
            yield _large_object(plain, file)


def _is_list(plain: Path) -> bool:
    with plain.open("rb") as file:
        return file.read(4096).lstrip().startswith(b"[")


def _large_object(plain: Path, file: TextFile) -> Any:
    if plain.stat().st_size > MAX_OBJECT_BYTES:
        raise Error(
            f"{file.path} is one JSON object of {format_bytes(plain.stat().st_size)}, and the limit is "
            f"{format_bytes(MAX_OBJECT_BYTES)}. Save it as JSONL, with a record on each line."
        )
    try:
        return json.loads(plain.read_bytes())
    except ValueError as error:
        raise Error(f"{file.path} is not valid JSON ({error}). Mend it.") from None


def _records_in(whole: dict[str, Any], file: TextFile, reading: Reading) -> Iterable[Any]:
    """A file's only object is one record, or has a list for each column, or wraps a list of records."""
    found = next(filter(None, (find_path(list(whole), key) for key in reading.keys)), None)
    if found:
        name, path = found
        return _by_column(whole, name, file) if _is_column(whole[name], path, reading) else [whole]
    lists = [name for name, value in whole.items() if isinstance(value, list) and value]
    wrapped = [name for name in lists if all(isinstance(item, dict) for item in whole[name])]
    if not reading.keys and not (wrapped and len(lists) == 1):
        columns = [name for name, value in whole.items() if _is_column(value, [], reading)]
        return _by_column(whole, columns[0], file) if columns and len(columns) == len(whole) else [whole]
    if len(wrapped) > 1:
        raise Error(f"{file.path} holds several lists of records: {listing(wrapped)}. Give each a file of its own.")
    if not wrapped and len(lists) != 1:
        return [whole]  # it lacks the prompts' column, which is reported with its columns' names
    (name,) = wrapped or lists
    _point_out_unread([other for other in whole if other != name], file)
    records: list[Any] = whole[name]
    return records


def _is_column(value: Any, path: list[str], reading: Reading) -> bool:
    """Whether it has a value for each of many records. A chat, and a list of ids or of words, are one prompt."""
    if isinstance(value, dict):  # pandas writes a column as an object, keyed by its index
        return bool(value) and all(key.isdecimal() for key in value) and not (path and path[0].isdecimal())
    if not isinstance(value, list) or not value:
        return False
    if path:
        return not path[0].isdecimal()
    if "prompt_id" in reading.keys or not reading.keys:
        return True
    return isinstance(value[0], list) or (isinstance(value[0], str) and not reading.has_words)


def _by_column(whole: dict[str, Any], key: str, file: TextFile) -> Iterator[dict[str, Any]]:
    index = whole[key]
    columns = {name: value for name, value in whole.items() if type(value) is type(index)}
    for name, column in columns.items():
        if len(column) != len(index) or (isinstance(index, dict) and column.keys() != index.keys()):
            raise Error(
                f"In {file.path}, {key!r} has {len(index):,} values, and {name!r} has {len(column):,}, or other keys. "
                "Give each column a value for each record."
            )
    _point_out_unread([name for name in whole if name not in columns], file)
    for place in index if isinstance(index, dict) else range(len(index)):
        yield {name: column[place] for name, column in columns.items()}


def _point_out_unread(names: list[str], file: TextFile) -> None:
    if names:
        notify(f"Only the records in {file.path} are read, and not what stands beside them: {listing(names)}.")
