"""The rows with the largest value in every dimension or feature, as a reduction: here, or in pieces on Ray."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.cluster import connected
from actdb._util.errors import Error, check_count, format_bytes
from actdb._util.spelling import how_to_verify
from actdb.query.reduce.tasks import GroupedRows, by_parts, results_in_order
from actdb.query.scan.handles import HANDLE_TYPE, Handles
from actdb.query.scan.native import keep_top, keep_top_features, merge_top
from actdb.query.scan.tiles import n_threads_for, run_on_threads
from actdb.query.scan.widening import for_numba
from actdb.query.select.rowset import RowSet
from actdb.query.sql.errors import how_to_raise_memory

MAX_TOP = 1000
_OWN_COLUMNS = ("feature", "rank", "value")
_OF_ROWS = ("run", "site", "layer", "prompt_id", "pos", "token")
_BYTES_PER_LINE = 400  # about, of the result while it is made


@dataclass(frozen=True)
class Top:
    """The best of some rows of one array. Each of the last three is [width, k], and a row of -1 is an empty place."""

    array: int
    per_prompt: int
    floors: NDArray  # for each dimension, a value must be above this to be kept
    values: NDArray
    rows: NDArray
    prompts: NDArray

    @classmethod
    def empty(cls, array: int, k: int, per_prompt: int, floors: NDArray) -> "Top":
        shape = (len(floors), k)
        rows, prompts = np.full((2, *shape), -1)
        return cls(array, per_prompt, floors.copy(), np.full(shape, -np.inf, np.float32), rows, prompts)

    @property
    def _state(self) -> tuple[NDArray, ...]:
        return self.floors, self.values, self.rows, self.prompts

    def add(self, handles: Handles, prompts: NDArray) -> None:
        """Rows that come after all earlier ones. Each thread takes a share, and skips what cannot beat those."""
        n_threads = n_threads_for(len(handles) * len(self.floors), sum(part.nbytes for part in self._state))
        shares = [slice(*ends) for ends in pairwise(np.linspace(0, len(handles), n_threads + 1).astype(int).tolist())]
        k = self.values.shape[1]
        tops = [self, *(Top.empty(self.array, k, self.per_prompt, self.floors) for _ in shares[1:])]
        run_on_threads(range(n_threads), n_threads, lambda _, i: tops[i]._scan(handles[shares[i]], prompts[shares[i]]))
        for later in tops[1:]:
            self.merge(later)

    def _scan(self, handles: Handles, prompts: NDArray) -> None:
        array = handles.stored_arrays[self.array].values
        for chunk, share, offsets in array.by_chunk(handles.rows):
            first_row = chunk * array.run.layout.rows_per_chunk
            values = for_numba(array.fetch(chunk, offsets))
            keep_top(values, offsets, first_row, prompts[share], self.per_prompt, self._state)

    def add_features(self, lines: pa.RecordBatch, *, by_prompt: bool) -> None:
        features, values, rows, prompts = (lines[name].to_numpy() for name in ("feature", "value", "row", "prompt_id"))
        if len(lines) and not 0 <= features.min() <= features.max() < len(self.floors):
            raise Error(f"A file of features has one that its dictionary lacks. See: {how_to_verify()}")
        keep_top_features(self._state, features, values, rows, prompts if by_prompt else prompts * 0, self.per_prompt)

    def merge(self, later: "Top") -> None:
        merge_top(self._state, later._state, self.per_prompt)

    def lines(self) -> pa.Table:
        features, places = np.nonzero(self.rows >= 0)
        rows = self.rows[features, places]
        acts = pa.StructArray.from_arrays([np.full(len(rows), self.array), rows], fields=list(HANDLE_TYPE))
        values = self.values[features, places].astype(np.float64)
        return pa.table([features, places + 1, values, acts], names=[*_OWN_COLUMNS, "act"])


def top_rows(rows: RowSet, k: int, per_prompt: int | None, names: list[str], ray: str | None) -> Any:
    """The work behind `Selection.top`."""
    names = [name for name in names if name not in (*_OF_ROWS, "act")]
    rows.require_rows()
    _check(rows, k, per_prompt, names, sum(one.values.spec.width for one in rows.stored_arrays))
    tops: dict[int, Top] = {}
    # Without a limit for each prompt, all rows count as of one prompt, which may take every place.
    start = partial(_empty_top, k, per_prompt or k)
    pieces = _pieces(rows, with_prompts=per_prompt is not None)
    if ray:
        with connected(ray) as cluster:
            tasks = (task for piece in pieces for task in by_parts(*piece))
            for found in results_in_order(cluster, partial(_top_of, start), tasks):
                if found.array not in tops:
                    tops[found.array] = Top.empty(found.array, k, found.per_prompt, np.full_like(found.floors, -np.inf))
                tops[found.array].merge(found)
    else:
        for handles, prompts, _ in pieces:
            if (array := int(handles.arrays[0])) not in tops:
                tops[array] = start(handles)
            tops[array].add(handles, prompts)
    lines = pa.concat_tables(top.lines() for top in tops.values())
    return rows.session.relation_of(_with_columns(rows, lines, [*_OF_ROWS, *names]))


def top_features(rows: RowSet, of: str, k: int, per_prompt: int | None, names: list[str]) -> Any:
    """The same for a dictionary's features. A feature's list has only rows in which it is not 0."""
    from actdb.query.select.features import encoded_rows

    names, sources, tables = [name for name in names if name not in (*_OF_ROWS, "act")], encoded_rows(rows, of), []
    _check(sources[0].rows, k, per_prompt, names, sum(source.n_features for source in sources))
    for source in sources:
        top = Top.empty(source.key, k, per_prompt or k, np.full(source.n_features, -np.inf, np.float32))
        for lines in source.non_zeros():
            top.add_features(lines, by_prompt=per_prompt is not None)
        tables.append(top.lines())
    return rows.session.relation_of(_with_columns(rows, pa.concat_tables(tables), [*_OF_ROWS, *names]))


def _check(rows: RowSet, k: int, per_prompt: int | None, names: list[str], n_lists: int) -> None:
    check_count("k", k)
    if k > MAX_TOP:
        raise Error(f"k is {k:,}, and the limit is {MAX_TOP:,}. For more rows of one dimension, sort by dim(act, i).")
    if per_prompt is not None:
        check_count("per_prompt", per_prompt)
    if taken := [name for name in names if str(name).lower() in _OWN_COLUMNS]:
        raise Error(f"Column {taken[0]!r} has the name of a result. Write it as an expression: ({taken[0]})")
    rows.session.fetch(f"{rows.select(names)} LIMIT 0")  # refuses a bad column before the scan
    n_bytes = _BYTES_PER_LINE * k * n_lists
    if n_bytes > rows.session.memory:
        raise Error(
            f"The top {k:,} of all these dimensions take about {format_bytes(n_bytes)}, more than the memory budget. "
            f"Select fewer layers, or raise it with {how_to_raise_memory()}."
        )


def _pieces(rows: RowSet, *, with_prompts: bool) -> Iterator[GroupedRows]:
    """Ascending rows of one array at a time, with their prompts as their groups."""
    for handles, table in rows.in_order(["prompt_id"] if with_prompts else []):
        prompts = table["c0"].to_numpy() if with_prompts else np.zeros(len(handles), np.int64)
        starts = np.flatnonzero(handles.arrays[1:] != handles.arrays[:-1]) + 1
        for start, stop in pairwise([0, *starts.tolist(), len(handles)]):
            yield handles[start:stop], prompts[start:stop], None


def _empty_top(k: int, per_prompt: int, handles: Handles) -> Top:
    array = int(handles.arrays[0])
    width = handles.stored_arrays[array].values.spec.width
    return Top.empty(array, k, per_prompt, np.full(width, -np.inf, np.float32))


def _top_of(start: Any, task: GroupedRows) -> Top:
    handles, prompts, _ = task
    top: Top = start(handles)
    top.add(handles, prompts)
    return top


def _with_columns(rows: RowSet, lines: pa.Table, names: list[str]) -> pa.Table:
    """The lines in their order, with some columns of their rows before `act`."""
    numbered = pa.table({"act": lines["act"], "_line": np.arange(len(lines))})
    found = rows.with_relation(numbered).metadata(["_line", *names])
    found = found.take(found[0].to_numpy().argsort())
    return pa.table([*lines.columns[:-1], *found.columns[1:], lines["act"]], names=[*_OWN_COLUMNS, *names, "act"])
