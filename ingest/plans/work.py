"""A plan, as an engine is given it: in windows of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb.store.bucket.keys import Location
from actdb.store.files import open_parquet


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
    skipped: NDArray  # the tokens that no row is read from, even one that spans them

    @property
    def n_rows(self) -> int:
        return len(self.row_starts)

    def name_row(self, row: int) -> str:
        return f"prompt {self.prompt_ids[self.bounds.searchsorted(self.row_starts[row], 'right') - 1]}"


class PlanReader:
    def __init__(self, folder: Location, longest: int, *, scored: bool, skip_special: bool) -> None:
        self._rows = _SortedFile(folder / "rows.parquet", ["row", "prompt_id", "pos_start", "pos", "pos_from_end"])
        self._tokens = _SortedFile(folder / "tokens.parquet", ["prompt_id", "token_id", "is_special"])
        columns = ["prompt_id", "name", "token_ids"]
        self._completions = _SortedFile(folder / "completions.parquet", columns) if scored else None
        self._longest, self._skip_special = longest, skip_special

    def windows(self, rows: range, most_rows: int, most_tokens: int) -> Iterator[tuple[int, Work]]:
        """Yield (first row, work). A window ends with a prompt, unless `rows` ends first."""
        start = rows.start
        while start < rows.stop:
            stop = min(start + most_rows + self._longest, rows.stop)
            _, ahead, first, last, from_end = self._rows.integers(start, stop + 1)
            prompts = ahead[: stop - start]
            opens = np.flatnonzero(np.diff(prompts, prepend=-1))
            lengths = (last + from_end + 1)[opens]
            n = int(((opens < most_rows) & (lengths.cumsum() - lengths < most_tokens)).sum())
            n_rows = int(opens[n]) if n < len(opens) else len(prompts)
            n_owned = n - int(n_rows < len(ahead) and ahead[n_rows] == ahead[n_rows - 1])
            bounds = np.concatenate([[0], lengths[:n].cumsum()])
            ids = prompts[opens[:n]]
            _, token_ids, is_special = self._tokens.integers(ids[0], ids[-1] + 1, ids)
            base = bounds[ids.searchsorted(prompts[:n_rows])]
            row_ranges = base + first[:n_rows], base + last[:n_rows] + 1
            completions = self._read_completions(int(prompts[0]), n_owned)
            skipped = np.flatnonzero(is_special & self._skip_special)
            yield start, Work(token_ids, bounds, ids, *row_ranges, n_owned, completions, skipped)
            start += n_rows

    def _read_completions(self, first: int, n: int) -> list[Completion]:
        lines = self._completions.read(first, first + n).to_pylist() if self._completions else []
        return [Completion(line["prompt_id"] - first, line["name"], np.array(line["token_ids"])) for line in lines]


class _SortedFile:
    """Range reads from a Parquet file that is sorted by the first of `columns`."""

    def __init__(self, path: Location, columns: list[str]) -> None:
        self._file, self._columns = open_parquet(path), columns
        key, meta = self._file.schema_arrow.get_field_index(columns[0]), self._file.metadata
        statistics = [meta.row_group(i).column(key).statistics for i in range(meta.num_row_groups)]
        self._last: tuple[int, pa.Table] | None = None  # a row group, since the next read often starts in it
        self._lows, self._highs = np.array([[s.min, s.max] for s in statistics]).T

    def read(self, start: int, stop: int, only: NDArray | None = None) -> pa.Table:
        """`only`: the keys that are wanted, where some in the range may not be."""
        pieces = [self._file.schema_arrow.empty_table().select(self._columns)]
        for group in np.flatnonzero((self._highs >= start) & (self._lows < stop)).tolist():
            if not self._last or self._last[0] != group:
                self._last = group, self._file.read_row_group(group, self._columns, use_threads=False)
            table = self._last[1].select(self._columns)
            keys = table[0].to_numpy()
            first, last = keys.searchsorted([start, stop])
            piece = table[first:last]
            pieces.append(
                piece if only is None or len(only) == stop - start else piece.filter(np.isin(keys[first:last], only))
            )
        return pa.concat_tables(pieces)

    def integers(self, start: int, stop: int, only: NDArray | None = None) -> list[NDArray]:
        return [column.to_numpy().astype(np.int64) for column in self.read(start, stop, only).columns]
