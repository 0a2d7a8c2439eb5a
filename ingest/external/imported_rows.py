"""The dataset and plan of an imported run, from a table with one line for each row."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.ingest.external.labels import stage_labels, whole_numbers
from actdb.ingest.prompts.dataset import stage_dataset
from actdb.ingest.prompts.sources import find_column
from actdb.ingest.prompts.tables import read_table
from actdb.store.contents.runs import Draft
from actdb.store.files import content_id, file_checksum
from actdb.store.format.index import ROWS, TOKENS, IndexWriter
from actdb.store.format.records import Annotation, Plan

_STEP = 1 << 18


def stage_rows(metadata: Any, encoding: str, n_rows: int, name: str, folder: Path) -> tuple[Draft, Annotation | None]:
    """Without a `prompt_id` column, each row is a prompt. Columns that vary within a prompt become token labels."""
    table = pa.table({"text": pa.nulls(n_rows)}) if metadata is None else read_table(metadata, None, encoding)
    if len(table) != n_rows:
        raise Error(f"There are {n_rows:,} vectors and {len(table):,} lines of metadata. Give one line for each.")
    known = {key: find_column(table.column_names, key) for key in ("prompt_id", "pos", "text", "token", "token_id")}
    given = {key: table[column] for key, column in known.items() if column}
    table = table.drop_columns([column for column in known.values() if column])
    prompts = whole_numbers("prompt_id", given["prompt_id"]) if "prompt_id" in given else np.arange(n_rows)
    opens = np.concatenate([[True], prompts[1:] != prompts[:-1]])
    firsts = np.flatnonzero(opens)
    if "pos" in given:
        pos = whole_numbers("pos", given["pos"], 1 << 31)
    else:
        pos = (
            np.arange(n_rows, dtype=np.int64) - firsts[opens.cumsum() - 1]
            if "prompt_id" in given
            else np.zeros(n_rows, np.int32)
        )
    for row in np.flatnonzero((prompts[1:] < prompts[:-1]) | (~opens[1:] & (pos[1:] <= pos[:-1]))) + 1:
        raise Error(
            f"Row {row} has prompt_id {prompts[row]} and pos {pos[row]}, out of order or repeated. "
            "Sort the vectors and their metadata by prompt_id, then pos."
        )
    text = _as(given, "text", pa.string(), n_rows)
    if _varies(text, opens):
        raise Error(
            "Column 'text' differs between rows of one prompt_id. Give the prompt there, and tokens in 'token'."
        )
    varying = [column for column in table.column_names if _varies(table[column], opens)]
    constant = table.drop_columns(varying)
    starts = np.split(firsts, range(_STEP, len(firsts), _STEP))
    dataset = stage_dataset(((prompts[s], _take(text, s), _take(constant, s)) for s in starts), name, folder)
    if text.null_count == n_rows:  # nothing says that another import has the same prompts
        dataset = replace(dataset, id=content_id([dataset.id, name]))
    columns = {
        "prompt_id": prompts,
        "pos": pos,
        "pos_start": pos,
        "token": _as(given, "token", pa.string(), n_rows),
    }
    _write_plan(columns | {"token_id": _as(given, "token_id", pa.int32(), n_rows)}, n_rows, folder)
    files = ["rows.parquet"]
    if varying:
        label_columns = stage_labels({"prompt_id": prompts, "pos": pos}, table.select(varying), folder)
        files.append("labels.parquet")
    # The token labels are part of the identity, so that two imports never show each other's.
    checksums = [file_checksum(folder / file) for file in files]
    plan = Plan(content_id(checksums), checksums[-1], n_rows, n_rows, int(pos.max()) + 1)
    return Draft(dataset, plan, folder), Annotation("", dataset.id, plan.token_ids, label_columns) if varying else None


def _as(given: dict[str, pa.ChunkedArray], name: str, type_: pa.DataType, n_rows: int) -> pa.ChunkedArray:
    column = given.get(name, pa.chunked_array([pa.nulls(n_rows)]))
    try:
        return column if pa.types.is_null(column.type) else column.cast(type_)
    except pa.ArrowException:
        raise Error(f"Column {name!r} holds {column.type} values, not {type_}. Convert or rename it.") from None


def _take(values: Any, places: NDArray) -> Any:
    return values[places[0] : places[-1] + 1].take(places - places[0]) if len(values) else values


def _varies(column: pa.ChunkedArray, opens: NDArray) -> bool:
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
        for start in range(0, n_rows, _STEP):
            numbers = np.arange(start, min(start + _STEP, n_rows))
            piece = {name: values[start : start + _STEP] for name, values in columns.items()} | {"row": numbers}
            table = pa.table({name: piece.get(name, pa.nulls(len(numbers))) for name in ROWS.names}).cast(ROWS)
            rows.write(table)
            tokens.write(table.select(TOKENS.names))
