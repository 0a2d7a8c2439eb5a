"""The dataset and plan of an imported run, from a table with one line for each row."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.external.labels import stage_labels, whole_numbers
from actdb.ingest.prompts.columns import find_column
from actdb.ingest.prompts.dataset import stage_dataset
from actdb.ingest.prompts.pieces import Reading
from actdb.ingest.prompts.tables import read_table
from actdb.store.contents.runs import Draft
from actdb.store.files import file_checksum
from actdb.store.format.index import ROWS, TOKENS, IndexWriter
from actdb.store.format.records import Plan
from actdb.store.local import content_id

_LINES_PER_WRITE = 1 << 18
_POS_LIMIT = 1 << 31  # positions are stored as int32
_BUILT_IN = ("prompt_id", "pos", "text", "token", "token_id")


def stage_rows(metadata: Any, reading: Reading, n_rows: int, name: str, folder: Path) -> Draft:
    """Without a `prompt_id` column, each row is a prompt. Columns that vary within a prompt become token labels."""
    table = pa.table({"text": pa.nulls(n_rows)}) if metadata is None else read_table(metadata, reading)
    if len(table) != n_rows:
        lacks_header = len(table) == n_rows - 1 and isinstance(metadata, str | Path) and not reading.column_names
        hint = f" If the file has no header, name its columns with {option('column_names')}." if lacks_header else ""
        raise Error(f"There are {n_rows:,} vectors and {len(table):,} lines of metadata. Give one line for each.{hint}")
    spellings = {key: find_column(table.column_names, key) for key in _BUILT_IN}
    given = {key: table[column] for key, column in spellings.items() if column}
    table = table.drop_columns([column for column in spellings.values() if column])
    prompts = whole_numbers("prompt_id", given["prompt_id"]) if "prompt_id" in given else np.arange(n_rows)
    opens = np.concatenate([[True], prompts[1:] != prompts[:-1]])  # whether each row is the first of its prompt
    pos = _positions(given, opens)
    _check_sorted(prompts, pos, opens)

    text = _built_in_column(given, "text", pa.string(), n_rows)
    if _varies(text, opens):
        raise Error(
            "Column 'text' differs between rows of one prompt_id. Give the prompt there, and tokens in 'token'."
        )
    varying = [column for column in table.column_names if _varies(table[column], opens)]
    constant = table.drop_columns(varying)
    first_rows = np.flatnonzero(opens)
    batches = np.split(first_rows, range(_LINES_PER_WRITE, len(first_rows), _LINES_PER_WRITE))
    dataset = stage_dataset(
        ((prompts[rows], _take(text, rows), _take(constant, rows)) for rows in batches), name, folder
    )
    if text.null_count == n_rows:  # nothing says that another import has the same prompts
        dataset = replace(dataset, id=content_id([dataset.id, name]))

    columns = {
        "prompt_id": prompts,
        "pos": pos,
        "pos_start": pos,
        "token": _built_in_column(given, "token", pa.string(), n_rows),
        "token_id": _built_in_column(given, "token_id", pa.int32(), n_rows),
    }
    _write_plan(columns, n_rows, folder)
    checksums = [file_checksum(folder / "rows.parquet")]
    if varying:
        stage_labels({"prompt_id": prompts, "pos": pos}, table.select(varying), folder)
        # The token labels are part of the plan's ids, so that two imports never show each other's.
        checksums.append(file_checksum(folder / "labels.parquet"))
    plan = Plan(content_id(checksums), checksums[-1], n_rows, n_rows, int(pos.max()) + 1)
    return Draft(dataset, plan, folder)


def _positions(given: dict[str, pa.ChunkedArray], opens: NDArray) -> NDArray:
    """Each row's position: as given, or else its place among the rows of its prompt."""
    if "pos" in given:
        return whole_numbers("pos", given["pos"], _POS_LIMIT)
    if "prompt_id" not in given:
        return np.zeros(len(opens), np.int32)
    first_row_of_prompt: NDArray = np.flatnonzero(opens)[opens.cumsum() - 1]
    return np.arange(len(opens), dtype=np.int64) - first_row_of_prompt


def _check_sorted(prompts: NDArray, pos: NDArray, opens: NDArray) -> None:
    steps_back = (prompts[1:] < prompts[:-1]) | (~opens[1:] & (pos[1:] <= pos[:-1]))
    if steps_back.any():
        row = steps_back.argmax() + 1
        raise Error(
            f"Row {row} has prompt_id {prompts[row]} and pos {pos[row]}, out of order or repeated. "
            "Sort the vectors and their metadata by prompt_id, then pos."
        )


def _built_in_column(given: dict[str, pa.ChunkedArray], name: str, type_: pa.DataType, n_rows: int) -> pa.ChunkedArray:
    column = given.get(name, pa.chunked_array([pa.nulls(n_rows)]))
    try:
        return column if pa.types.is_null(column.type) else column.cast(type_)
    except pa.ArrowException:
        raise Error(f"Column {name!r} holds {column.type} values, not {type_}. Convert or rename it.") from None


def _take(values: Any, rows: NDArray) -> Any:
    """As `values.take(rows)` for sorted rows. Slicing first spares Arrow from joining all of a column's chunks."""
    return values[rows[0] : rows[-1] + 1].take(rows - rows[0]) if len(values) else values


def _varies(column: pa.ChunkedArray, opens: NDArray) -> bool:
    """Whether a column differs between rows of one prompt. Nested values cannot be compared, and so always do."""
    if opens.all() or pa.types.is_null(column.type):
        return False
    if pa.types.is_nested(column.type):
        return True
    codes = pc.index_in(column, pc.unique(column)).to_numpy()
    return bool(((codes[1:] != codes[:-1]) & ~opens[1:]).any())


def _write_plan(columns: dict[str, Any], n_rows: int, folder: Path) -> None:
    with (
        IndexWriter(folder / "rows.parquet", ROWS) as rows,
        IndexWriter(folder / "tokens.parquet", TOKENS) as tokens,
    ):
        for start in range(0, n_rows, _LINES_PER_WRITE):
            numbers = np.arange(start, min(start + _LINES_PER_WRITE, n_rows))
            piece = {name: values[start : start + _LINES_PER_WRITE] for name, values in columns.items()} | {
                "row": numbers
            }
            table = pa.table({name: piece.get(name, pa.nulls(len(numbers))) for name in ROWS.names}).cast(ROWS)
            rows.write(table)
            tokens.write(table.select(TOKENS.names))
