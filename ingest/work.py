"""What an engine is given and what it must do. A plan is handed over in windows of bounded size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow.parquet as pq

from actdb.store.encodings import NDArray
from actdb.store.records import ArraySpec
from actdb.store.writer import Block

_WINDOW_TOKENS = 1 << 18


@dataclass(frozen=True)
class Work:
    """Prompts laid end to end, and the span of those tokens that each row is read from."""

    token_ids: NDArray
    bounds: NDArray  # prompt i is token_ids[bounds[i] : bounds[i + 1]]
    prompt_ids: NDArray
    row_starts: NDArray
    row_stops: NDArray

    @property
    def n_rows(self) -> int:
        return len(self.row_starts)

    def prompt_at(self, tokens: NDArray) -> NDArray:
        """The place in this work of the prompt that each token belongs to."""
        return np.asarray(self.bounds.searchsorted(tokens, "right") - 1)


class Engine(Protocol):
    """Runs a model. Making one loads no weights, and refuses whatever it cannot do."""

    dtype: str
    store_dtype: str
    batch_tokens: int

    def arrays(self) -> tuple[ArraySpec, ...]: ...

    def load(self) -> None:
        """Load the weights, and check that the rows will be right."""

    def compute(self, work: Work, advance: Callable[[float], None]) -> Block:
        """The work's rows, in order. `advance` is told the share that is done."""


class PlanReader:
    def __init__(self, folder: Path, longest: int) -> None:
        self._rows = _SortedFile(folder / "rows.parquet", ["row", "prompt_id", "pos_start", "pos", "pos_from_end"])
        self._tokens = _SortedFile(folder / "tokens.parquet", ["prompt_id", "token_id"])
        self._longest = longest

    def windows(self, rows: range, most_rows: int) -> Iterator[tuple[int, Work]]:
        """Yield (first row, work). A window ends with a prompt, unless `rows` ends first."""
        start = rows.start
        while start < rows.stop:
            _, prompts, first, last, from_end = self._rows.read(
                start, min(start + most_rows + self._longest, rows.stop)
            )
            opens = np.flatnonzero(np.diff(prompts, prepend=-1))
            lengths = (last + from_end + 1)[opens]
            n = int(((opens < most_rows) & (lengths.cumsum() - lengths < _WINDOW_TOKENS)).sum())
            n_rows = int(opens[n]) if n < len(opens) else len(prompts)
            bounds = np.concatenate([[0], lengths[:n].cumsum()])
            _, token_ids = self._tokens.read(prompts[0], prompts[0] + n)
            base = bounds[prompts[:n_rows] - prompts[0]]
            yield (
                start,
                Work(token_ids, bounds, prompts[opens[:n]], base + first[:n_rows], base + last[:n_rows] + 1),
            )
            start += n_rows


class _SortedFile:
    """Range reads from a Parquet file that is sorted by the first of `columns`."""

    def __init__(self, path: Path, columns: list[str]) -> None:
        self._file, self._columns = pq.ParquetFile(path), columns
        key, meta = self._file.schema_arrow.get_field_index(columns[0]), self._file.metadata
        statistics = [meta.row_group(i).column(key).statistics for i in range(meta.num_row_groups)]
        self._lows, self._highs = np.array([[s.min, s.max] for s in statistics]).T

    def read(self, start: int, stop: int) -> list[NDArray]:
        groups = np.flatnonzero((self._highs >= start) & (self._lows < stop))
        table = self._file.read_row_groups(groups.tolist(), self._columns, use_threads=False)
        first, last = table[self._columns[0]].to_numpy().searchsorted([start, stop])
        return [table[name].to_numpy()[first:last].astype(np.int64) for name in self._columns]
