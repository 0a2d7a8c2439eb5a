"""The dataset and plan of an imported run, from a table with one line for each row. It is read a piece at a time."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, notify
from actdb.ingest.external.labels import LabelWriter, whole_numbers
from actdb.ingest.prompts.columns import find_column
from actdb.ingest.prompts.dataset import PromptBatch, stage_dataset
from actdb.ingest.prompts.tables import LINES_PER_TABLE, SpooledTables
from actdb.store.contents.runs import LABELS_FILE, Draft
from actdb.store.files import file_checksum
from actdb.store.format.index import ROWS, TOKENS, IndexWriter, group_rows_for
from actdb.store.format.records import Plan
from actdb.store.local import content_id

_POS_LIMIT = 1 << 31  # positions are stored as int32
_BUILT_IN = ("prompt_id", "pos", "text", "token", "token_id")


@dataclass(frozen=True)
class _Lines:
    """Consecutive lines of the metadata."""

    first_row: int
    given: dict[str, pa.ChunkedArray]  # the built-in columns that it has
    own: pa.Table  # the user's columns
    prompts: NDArray
    opens: NDArray  # whether each row is the first of its prompt

    def built_in(self, name: str, type_: pa.DataType) -> pa.ChunkedArray:
        if name not in self.given:
            return pa.chunked_array([pa.nulls(len(self.prompts), type_)])
        column = self.given[name]
        try:
            return column.cast(type_)
        except pa.ArrowException:
            raise Error(f"Column {name!r} holds {column.type} values, not {type_}. Convert or rename it.") from None


def stage_rows(metadata: SpooledTables | None, n_rows: int, name: str, folder: Path) -> tuple[Draft, bool]:
    """The draft, and whether any prompt has a text.

    Without a `prompt_id` column, each row is a prompt. Columns that vary within a prompt become token labels.
    """
    varying = _varying_columns(metadata, n_rows) if metadata else []
    longest, has_text = 0, False
    group_rows = group_rows_for(n_rows)
    with ExitStack() as stack:
        rows = stack.enter_context(IndexWriter(folder / "rows.parquet", ROWS, group_rows))
        tokens = stack.enter_context(IndexWriter(folder / "tokens.parquet", TOKENS, group_rows))
        labels = stack.enter_context(LabelWriter(folder))

        def prompts() -> Iterator[PromptBatch]:
            """Writes the plan and the labels on the way."""
            nonlocal longest, has_text
            for lines, pos in _with_positions(_read(metadata, n_rows)):
                table = _plan_lines(lines, pos)
                rows.write(table)
                tokens.write(table.select(TOKENS.names))
                if varying:
                    labels.write({"prompt_id": lines.prompts, "pos": pos}, lines.own.select(varying))
                text, first_rows = lines.built_in("text", pa.string()), np.flatnonzero(lines.opens)
                longest = max(longest, int(pos.max()) + 1)
                has_text = has_text or text.null_count < len(text)
                if len(first_rows):
                    constant = lines.own.drop_columns(varying)
                    own = constant.take(first_rows) if constant.num_columns else constant
                    yield lines.prompts[first_rows], text.take(first_rows), own

        dataset = stage_dataset(prompts(), name, folder)
    _notice_misspelt_ids([column.name for column in dataset.columns], dataset.n_prompts == n_rows)
    if not has_text:  # nothing says that another import has the same prompts
        dataset = replace(dataset, id=content_id([dataset.id, name]))
    checksums = [file_checksum(folder / "rows.parquet")]
    if varying:
        # The token labels are part of the plan's ids, so that two imports never show each other's.
        checksums.append(file_checksum(folder / LABELS_FILE))
    return Draft(dataset, Plan(content_id(checksums), checksums[-1], n_rows, n_rows, longest), folder), has_text


def _notice_misspelt_ids(names: list[str], each_row_is_a_prompt: bool) -> None:
    alike = [name for name in names if re.fullmatch(r"prompt[\W_]*id", name, re.IGNORECASE)]
    if alike and each_row_is_a_prompt:
        notify(f"Each row is a prompt of its own. If column {alike[0]!r} says which rows share one, name it prompt_id.")


def _read(metadata: SpooledTables | None, n_rows: int) -> Iterator[_Lines]:
    sizes = (min(LINES_PER_TABLE, n_rows - start) for start in range(0, n_rows, LINES_PER_TABLE))
    first_row, last_prompt = 0, -1
    for table in metadata or (pa.table({"text": pa.nulls(size)}) for size in sizes):
        spellings = {key: column for key in _BUILT_IN if (column := find_column(table.column_names, key))}
        given = {key: table[column] for key, column in spellings.items()}
        if "prompt_id" in given:
            prompts = whole_numbers("prompt_id", given["prompt_id"])
        else:
            prompts = np.arange(first_row, first_row + len(table))
        opens = np.append(prompts[0] != last_prompt, prompts[1:] != prompts[:-1])
        yield _Lines(first_row, given, table.drop_columns(list(spellings.values())), prompts, opens)
        first_row, last_prompt = first_row + len(table), prompts[-1]


def _with_positions(all_lines: Iterator[_Lines]) -> Iterator[tuple[_Lines, NDArray]]:
    """Each row's position: as given, or else its place among the rows of its prompt. Refuses rows out of order."""
    last_prompt = last_pos = -1
    for lines in all_lines:
        prompts, first_rows = lines.prompts, np.flatnonzero(lines.opens)
        steps_back = np.zeros(len(prompts), bool)
        steps_back[first_rows] = np.diff(prompts[first_rows], prepend=last_prompt) < 0
        if "pos" in lines.given:
            pos = whole_numbers("pos", lines.given["pos"], _POS_LIMIT)
            steps_back |= ~lines.opens & np.append(pos[0] <= last_pos, pos[1:] <= pos[:-1])
        else:
            # The first lines may go on with the last prompt, which began before them.
            origins = np.append(-last_pos - 1, first_rows)
            pos = np.arange(len(prompts)) - np.repeat(origins, np.diff(first_rows, prepend=0, append=len(prompts)))
        if steps_back.any():
            i = int(steps_back.argmax())
            raise Error(
                f"Row {lines.first_row + i} has prompt_id {prompts[i]} and pos {pos[i]}, out of order or repeated. "
                "Sort the vectors and their metadata by prompt_id, then pos."
            )
        yield lines, pos
        last_prompt, last_pos = int(prompts[-1]), int(pos[-1])


def _varying_columns(metadata: SpooledTables, n_rows: int) -> list[str]:
    """The user's columns that differ between rows of one prompt."""
    varying: set[str] = set()
    last = None  # the line before these
    for lines in _read(metadata, n_rows):
        if "prompt_id" not in lines.given:
            return []
        # The text goes under a name that no column of the user's can have.
        columns = dict(zip(lines.own.column_names, lines.own.columns, strict=True))
        table = pa.table(columns | ({"\0": lines.built_in("text", pa.string())} if "text" in lines.given else {}))
        if not table.num_columns:
            return []
        opens = lines.opens if last is None else np.append(True, lines.opens)
        table = table if last is None else pa.concat_tables([last, table])
        varying |= {name for name in table.column_names if name not in varying and _varies(table[name], opens)}
        last = table[-1:]
    if "\0" in varying:
        raise Error(
            "Column 'text' differs between rows of one prompt_id. Give the prompt there, and tokens in 'token'."
        )
    return [name for name in table.column_names if name in varying]


def _varies(column: pa.ChunkedArray, opens: NDArray) -> bool:
    """Whether a column differs between rows of one prompt. Nested values cannot be compared, and so always do."""
    if opens.all() or pa.types.is_null(column.type):
        return False
    if pa.types.is_nested(column.type):
        return True
    is_plain = (pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)) and not column.null_count
    # Codes make NULL equal to NULL, and NaN to NaN.
    codes = (column if is_plain else pc.index_in(column, pc.unique(column))).to_numpy()
    return bool(((codes[1:] != codes[:-1]) & ~opens[1:]).any())


def _plan_lines(lines: _Lines, pos: NDArray) -> pa.Table:
    n_lines, positions = len(pos), pos.astype(np.int32)
    columns = {
        "row": np.arange(lines.first_row, lines.first_row + n_lines),
        "prompt_id": lines.prompts,
        "pos": positions,
        "pos_start": positions,
        "token": lines.built_in("token", pa.string()),
        "token_id": lines.built_in("token_id", pa.int32()),
    }
    arrays = [columns[field.name] if field.name in columns else pa.nulls(n_lines, field.type) for field in ROWS]
    return pa.table(arrays, schema=ROWS)
