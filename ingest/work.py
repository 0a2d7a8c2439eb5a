"""A plan, as an engine is given it: in windows of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actdb.store.encodings import NDArray
from actdb.store.files import open_parquet
from actdb.store.keys import Place

_WINDOW_TOKENS = 1 << 18


@dataclass(frozen=True)
class Completion:
    place: int  # its prompt's, in the work
    name: str
    token_ids: NDArray


@dataclass(frozen=True)
class Work:
    """Prompts laid end to end, and the span of those tokens that each row is read from."""

    token_ids: NDArray
    bounds: NDArray  # prompt i is token_ids[bounds[i] : bounds[i + 1]]
    prompt_ids: NDArray
    row_starts: NDArray
    row_stops: NDArray
    n_owned: int  # all prompts, or all but a last one that goes on in the next part, which then has its scores
    completions: list[Completion]

    @property
    def n_rows(self) -> int:
        return len(self.row_starts)

    def name_row(self, row: int) -> str:
        return f"prompt {self.prompt_ids[self.bounds.searchsorted(self.row_starts[row], 'right') - 1]}"


def spans(starts: NDArray, stops: NDArray) -> tuple[NDArray, NDArray]:
    """Every index in the spans, and the span that it lies in."""
    lengths = stops - starts
    owner = np.repeat(np.arange(len(starts)), lengths)
    return np.arange(len(owner)) + (starts - lengths.cumsum() + lengths)[owner], owner


class PlanReader:
    def __init__(self, folder: Place, longest: int, *, scored: bool) -> None:
        self._rows = _SortedFile(folder / "rows.parquet", ["row", "prompt_id", "pos_start", "pos", "pos_from_end"])
        self._tokens = _SortedFile(folder / "tokens.parquet", ["prompt_id", "token_id"])
        columns = ["prompt_id", "name", "token_ids"]
        self._completions = _SortedFile(folder / "completions.parquet", columns) if scored else None
        self._longest = longest

    def windows(self, rows: range, most_rows: int) -> Iterator[tuple[int, Work]]:
        """Yield (first row, work). A window ends with a prompt, unless `rows` ends first."""
        start = rows.start
        while start < rows.stop:
            stop = min(start + most_rows + self._longest, rows.stop)
            _, ahead, first, last, from_end = self._rows.integers(start, stop + 1)
            prompts = ahead[: stop - start]
            opens = np.flatnonzero(np.diff(prompts, prepend=-1))
            lengths = (last + from_end + 1)[opens]
            n = int(((opens < most_rows) & (lengths.cumsum() - lengths < _WINDOW_TOKENS)).sum())
            n_rows = int(opens[n]) if n < len(opens) else len(prompts)
            n_owned = n - int(n_rows < len(ahead) and ahead[n_rows] == ahead[n_rows - 1])
            bounds = np.concatenate([[0], lengths[:n].cumsum()])
            _, token_ids = self._tokens.integers(prompts[0], prompts[0] + n)
            base = bounds[prompts[:n_rows] - prompts[0]]
            spans = base + first[:n_rows], base + last[:n_rows] + 1
            completions = self._read_completions(int(prompts[0]), n_owned)
            yield start, Work(token_ids, bounds, prompts[opens[:n]], *spans, n_owned, completions)
            start += n_rows

    def _read_completions(self, first: int, n: int) -> list[Completion]:
        lines = self._completions.read(first, first + n).to_pylist() if self._completions else []
        return [Completion(line["prompt_id"] - first, line["name"], np.array(line["token_ids"])) for line in lines]


class _SortedFile:
    """Range reads from a Parquet file that is sorted by the first of `columns`."""

    def __init__(self, path: Place, columns: list[str]) -> None:
        self._file, self._columns = open_parquet(path), columns
        key, meta = self._file.schema_arrow.get_field_index(columns[0]), self._file.metadata
        statistics = [meta.row_group(i).column(key).statistics for i in range(meta.num_row_groups)]
        self._lows, self._highs = np.array([[s.min, s.max] for s in statistics]).T

    def read(self, start: int, stop: int) -> pa.Table:
        groups = np.flatnonzero((self._highs >= start) & (self._lows < stop))
        table = self._file.read_row_groups(groups.tolist(), self._columns, use_threads=False)
        first, last = table[self._columns[0]].to_numpy().searchsorted([start, stop])
        return table.select(self._columns)[first:last]

    def integers(self, start: int, stop: int) -> list[NDArray]:
        return [column.to_numpy().astype(np.int64) for column in self.read(start, stop).columns]
