"""A selection, one array or group at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from actdb.probes.options import PER_ARRAY
from actdb.query.scan.handles import Handles, StoredArray
from actdb.query.scan.tiles import gather
from actdb.query.select.groups import Groups
from actdb.query.select.rowset import RowSet

_TILE_VALUES = 1 << 21
_LEAST_TILE_ROWS = 256


@dataclass(frozen=True)
class Slice:
    """Some rows of one array, in stored order. Their handles and columns are in memory, and their vectors are not."""

    key: dict[str, Any]
    handles: Handles
    columns: list[pa.ChunkedArray]

    @property
    def stored_array(self) -> StoredArray:
        return self.handles.stored_arrays[int(self.handles.arrays[0])]


def slices(rows: RowSet, by: list[str], columns: list[str]) -> Iterator[Slice]:
    """A slice for each run, site, layer and `by` group, in that order, with `columns` evaluated for its rows."""
    keys = [*PER_ARRAY, *by]
    table = rows.session.table(rows.select([*keys, *columns]))
    groups = Groups(rows, keys, f"SELECT *, 1 AS _length FROM {table}")
    ordered = f"{groups.numbered(f'FROM {table}', range(len(groups)))} ORDER BY _group, _row"

    def pieces() -> Iterator[pa.RecordBatch]:
        """DuckDB's batches, cut wherever the group changes."""
        for batch in rows.session.stream(ordered):
            firsts = np.flatnonzero(np.diff(batch["_group"].to_numpy(), prepend=-1))
            yield from (batch[start:stop] for start, stop in zip(firsts, [*firsts[1:], len(batch)], strict=True))

    for group, members in groupby(pieces(), lambda batch: batch["_group"][0].as_py()):
        lines = pa.Table.from_batches(list(members))
        yield Slice(
            groups.key(group), rows.handles_in(lines), [lines[f"c{len(keys) + i}"] for i in range(len(columns))]
        )


def tiles_of(handles: Handles, device: torch.device) -> Iterator[Tensor]:
    """The rows of one array in their order, as float32."""
    width = handles.stored_arrays[int(handles.arrays[0])].values.spec.width if len(handles) else 1
    step = max(_LEAST_TILE_ROWS, _TILE_VALUES // width)
    for start in range(0, len(handles), step):
        yield torch.from_numpy(gather(handles[start : start + step], width)).to(device)
