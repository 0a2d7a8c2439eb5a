"""A plan, as an engine is given it: in windows of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb.store.bucket.keys import Location
from actdb.store.files import open_parquet

TYPES_FILE = "types.parquet"


@dataclass(frozen=True)
class Completion:
    place: int  # the index of its prompt in the `Work`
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
    # How many of the prompts get their scores and other tables here. If the last one's rows go on in the next
    # part, it gets them there.
    n_owned: int
    completions: list[Completion]
    skipped: NDArray  # the tokens that no row is read from, even one that spans them
    token_types: NDArray | None = None  # each token's `token_type_ids`, if the plan has any but 0
    # If the run measures: the starts, stops and turns (or -1) of all rows of the owned prompts, [3, rows]. A pool needs
    # the first prompt's rows that lie in an earlier part too.
    measured: NDArray | None = None

    @property
    def n_rows(self) -> int:
        return len(self.row_starts)

    @cached_property
    def row_bounds(self) -> NDArray:
        """Prompt i has the rows from row_bounds[i] up to row_bounds[i + 1]."""
        return self.row_starts.searchsorted(self.bounds)

    def only(self, is_kept: NDArray) -> "Work":
        """Some of the prompts. `is_kept` has a value for each."""
        lengths = np.diff(self.bounds)
        keeps_token, keeps_row = is_kept.repeat(lengths), is_kept.repeat(np.diff(self.row_bounds))
        new_token, new_place = keeps_token.cumsum() - 1, is_kept.cumsum() - 1
        measured = self.measured
        if measured is not None:
            starts, stops, turns = measured[:, keeps_token[measured[0]]]
            measured = np.stack([new_token[starts], new_token[stops - 1] + 1, turns])
        return Work(
            token_ids=self.token_ids[keeps_token],
            bounds=np.append(0, lengths[is_kept].cumsum()),
            prompt_ids=self.prompt_ids[is_kept],
            row_starts=new_token[self.row_starts[keeps_row]],
            row_stops=new_token[self.row_stops[keeps_row] - 1] + 1,
            n_owned=int(is_kept[: self.n_owned].sum()),
            completions=[replace(c, place=int(new_place[c.place])) for c in self.completions if is_kept[c.place]],
            skipped=new_token[self.skipped[keeps_token[self.skipped]]],
            token_types=None if self.token_types is None else self.token_types[keeps_token],
            measured=measured,
        )

    def name_row(self, row: int) -> str:
        return f"prompt {self.prompt_ids[self.bounds.searchsorted(self.row_starts[row], 'right') - 1]}"


class PlanReader:
    """Reads a plan's folder. `longest` is the length of its longest prompt, in tokens."""

    def __init__(
        self, folder: Location, longest: int, *, scored: bool, skip_special: bool, measures: bool = False
    ) -> None:
        self._rows = SortedFile(folder / "rows.parquet", ["row", "prompt_id", "pos_start", "pos", "pos_from_end"])
        self._tokens = SortedFile(folder / "tokens.parquet", ["prompt_id", "token_id", "is_special"])
        columns = ["prompt_id", "name", "token_ids"]
        self._completions = SortedFile(folder / "completions.parquet", columns) if scored else None
        columns = ["row", "prompt_id", "pos_start", "pos", "turn"]
        self._measured = SortedFile(folder / "rows.parquet", columns) if measures else None
        has_types = (folder / TYPES_FILE).is_file()
        self._types = SortedFile(folder / TYPES_FILE, ["prompt_id", "token_type"]) if has_types else None
        self._longest, self._skip_special = longest, skip_special

    def windows(self, rows: range, most_rows: int, most_tokens: int) -> Iterator[tuple[int, Work]]:
        """Yield (first row, work). A window ends with the prompt that reaches a limit, unless `rows` ends first."""
        start = rows.start
        while start < rows.stop:
            # Read enough to finish that prompt, and one row more, which shows whether the prompt goes on.
            stop = min(start + most_rows + self._longest, rows.stop)
            _, prompts_ahead, first_pos, last_pos, from_end = self._rows.integers(start, stop + 1)
            prompt_of_row = prompts_ahead[: stop - start]
            first_rows = np.flatnonzero(np.diff(prompt_of_row, prepend=-1))  # of each prompt
            lengths = (last_pos + from_end + 1)[first_rows]
            tokens_before = lengths.cumsum() - lengths
            n_prompts = int(np.count_nonzero((first_rows < most_rows) & (tokens_before < most_tokens)))
            n_rows = int(first_rows[n_prompts]) if n_prompts < len(first_rows) else len(prompt_of_row)
            last_goes_on = n_rows < len(prompts_ahead) and prompts_ahead[n_rows] == prompts_ahead[n_rows - 1]
            n_owned = n_prompts - 1 if last_goes_on else n_prompts

            prompt_ids = prompt_of_row[first_rows[:n_prompts]]
            bounds = np.concatenate([[0], lengths[:n_prompts].cumsum()])
            wanted = prompt_ids[0], prompt_ids[-1] + 1, prompt_ids
            _, token_ids, is_special = self._tokens.integers(*wanted)
            prompt_starts = bounds[prompt_ids.searchsorted(prompt_of_row[:n_rows])]
            work = Work(
                token_ids=token_ids,
                bounds=bounds,
                prompt_ids=prompt_ids,
                row_starts=prompt_starts + first_pos[:n_rows],
                row_stops=prompt_starts + last_pos[:n_rows] + 1,
                n_owned=n_owned,
                completions=self._read_completions(int(prompt_ids[0]), n_owned),
                skipped=np.flatnonzero(is_special) if self._skip_special else np.empty(0, np.int64),
                token_types=self._types.integers(*wanted)[1] if self._types else None,
                measured=self._read_measured(range(start, start + n_rows), prompt_ids[:n_owned], bounds),
            )
            yield start, work
            start += n_rows

    def _read_measured(self, rows: range, owned: NDArray, bounds: NDArray) -> NDArray | None:
        if not self._measured:
            return None
        found = np.stack(self._measured.integers(rows.start - self._longest, rows.stop))
        _, prompts, first_pos, last_pos, turns = found[:, np.isin(found[1], owned)]
        origins = bounds[owned.searchsorted(prompts)]
        return np.stack([origins + first_pos, origins + last_pos + 1, turns])

    def _read_completions(self, first: int, n: int) -> list[Completion]:
        lines = self._completions.read(first, first + n).to_pylist() if self._completions else []
        return [Completion(line["prompt_id"] - first, line["name"], np.array(line["token_ids"])) for line in lines]


class SortedFile:
    """Range reads from a Parquet file that is sorted by the first of `columns`."""

    def __init__(self, path: Location, columns: list[str]) -> None:
        self._file, self._columns = open_parquet(path), columns
        key = self._file.schema_arrow.get_field_index(columns[0])
        meta = self._file.metadata
        statistics = [meta.row_group(i).column(key).statistics for i in range(meta.num_row_groups)]
        self._last: tuple[int, pa.Table] | None = None  # the last row group read; the next read often starts in it
        self._lows, self._highs = np.array([[s.min, s.max] for s in statistics]).T

    def read(self, start: int, stop: int, only: NDArray | None = None) -> pa.Table:
        """The lines with keys from `start` up to `stop`. If `only` is given, just those with its keys."""
        pieces = [self._file.schema_arrow.empty_table().select(self._columns)]
        for group in np.flatnonzero((self._highs >= start) & (self._lows < stop)).tolist():
            if not self._last or self._last[0] != group:
                self._last = group, self._file.read_row_group(group, self._columns, use_threads=False)
            table = self._last[1].select(self._columns)
            keys = table[0].to_numpy()
            first, last = keys.searchsorted([start, stop])
            piece = table[first:last]
            if only is not None and len(only) != stop - start:
                piece = piece.filter(np.isin(keys[first:last], only))
            pieces.append(piece)
        return pa.concat_tables(pieces)

    def integers(self, start: int, stop: int, only: NDArray | None = None) -> list[NDArray]:
        """NULL becomes -1."""
        columns = (one.fill_null(-1) if one.null_count else one for one in self.read(start, stop, only).columns)
        return [column.to_numpy().astype(np.int64) for column in columns]
