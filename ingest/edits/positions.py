"""Which tokens of each prompt an edit touches."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing
from actdb.ingest.edits.syntax import Edit
from actdb.ingest.prompts.columns import find_path, value_at


@dataclass(frozen=True)
class Positions:
    from_columns: NDArray  # [columns, prompts]: each prompt's own positions, from its start, or -1 for none
    fixed: tuple[int, ...]  # the same in every prompt; negative ones count from its end
    prompt: bool  # every token of the prompt
    after: bool  # every token of a completion or continuation

    def cover(self, prompts: NDArray, pos: NDArray, lengths: NDArray) -> NDArray:
        """Whether each token is edited, given its prompt's id, its position and its prompt's length."""
        is_fixed = np.isin(pos, self.fixed) | np.isin(pos - lengths, self.fixed)
        is_in_column = (self.from_columns[:, prompts] == pos).any(0)
        return np.where(pos < lengths, is_fixed | is_in_column | self.prompt, self.after)


class StagedPrompts:
    """What edits need to know of a draft's prompts, read from its folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def lengths(self) -> NDArray:
        """Each prompt's number of tokens."""
        with pq.ParquetFile(self._folder / "tokens.parquet") as file:
            batches = (batch.columns for batch in file.iter_batches(columns=["pos", "pos_from_end"]))
            return np.concatenate([pos.to_numpy()[end.to_numpy() == 0] + 1 for pos, end in batches]).astype(np.int64)

    def positions(self, edit: Edit) -> Positions:
        fixed, words = edit.positions()
        numbers = [self._column_positions(word) for word in words if word not in ("prompt", "after")]
        if fixed:
            self._check_positions(np.full(len(self.lengths), min(fixed)))
            self._check_positions(np.full(len(self.lengths), max(fixed)))
        table = np.array(numbers, np.int64).reshape(len(numbers), len(self.lengths))
        return Positions(table, tuple(fixed), "prompt" in words, "after" in words)

    def _column_positions(self, name: str) -> NDArray:
        column = self.column(name, "Give numbers, all, prompt, after, or a column of positions")
        if not pa.types.is_integer(column.type):
            raise Error(f"Column {name!r} holds {column.type} values. Positions are whole numbers.")
        numbers = column.fill_null(0).to_numpy().astype(np.int64)
        self._check_positions(numbers)
        return np.where(column.is_null().to_numpy(), -1, numbers % self.lengths)

    def _check_positions(self, numbers: NDArray) -> None:
        outside = (numbers >= self.lengths) | (numbers < -self.lengths)
        if outside.any():
            i = outside.argmax()
            raise Error(f"Prompt {i} has {self.lengths[i]} tokens, so it has no position {numbers[i]}. Choose another.")

    def column(self, name: str, remedy: str) -> pa.ChunkedArray:
        """A column of the prompts, or a field within one. If there is none, the error gives `remedy`."""
        with pq.ParquetFile(self._folder / "prompts.parquet") as file:
            found = find_path(file.schema_arrow.names, name)
            if not found:
                raise Error(f"The prompts have no column {name!r}. {remedy}: {listing(file.schema_arrow.names)}.")
            column = file.read([found[0]])[0]
        return _field(column, found[1], name) if found[1] else column


def _field(column: pa.ChunkedArray, path: list[str], name: str) -> pa.ChunkedArray:
    try:
        # Objects that no one type holds were stored as JSON.
        cells = (json.loads(cell) if isinstance(cell, str) else cell for cell in column.to_pylist())
        values = pa.chunked_array([[value_at(cell, path) for cell in cells]])
    except (ValueError, OverflowError, pa.ArrowException):
        raise Error(f"{name!r} is not a field with one type in all prompts. Give it a column of its own.") from None
    if values.null_count == len(values):
        raise Error(f"No prompt has anything in {name!r}. Check how that is spelt.")
    return values
