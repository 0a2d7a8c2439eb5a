"""A selection's columns, in the order of its rows.

A prompt's text shows in each of its rows, so for long prompts that takes room as the square of their length. Past a
limit, such a column comes dictionary-encoded: each text once, and a number for each row.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.errors import Error, format_bytes
from actdb.query.scan.handles import HANDLE_TYPE, Handles
from actdb.query.select.rowset import PIECE_ROWS, RowSet
from actdb.query.sql.errors import how_to_raise_memory

_MAX_PLAIN_BYTES = 256 << 20
_BUDGET_PARTS = 8  # a plain column, or one table of them, may take one part in this many of the memory budget
_BYTES_PER_ITEM = 8  # of a list


class Metadata:
    """Some columns or expressions for each row, whole or as a stream."""

    def __init__(self, rows: RowSet, names: list[str]) -> None:
        self._rows, self._names = rows, names
        self._limit = min(_MAX_PLAIN_BYTES, rows.session.memory // _BUDGET_PARTS)
        kinds = {name: rows.kind_if_of_prompts(name) for name in names}
        self._sizes = _sizes(rows, {name: kind for name, kind in kinds.items() if kind.startswith(("text", "list"))})
        self._encoded = [name for name, size in self._sizes.items() if size > self._limit and kinds[name] == "text"]

    def table(self) -> pa.Table:
        for name, size in self._sizes.items():
            if name not in self._encoded and size > self._rows.session.memory:
                raise Error(
                    f"Column {name!r} takes {format_bytes(size)} when each row has its prompt's value. Name the other "
                    f"columns, and read it from the prompts view; or raise the budget with {how_to_raise_memory()}."
                )
        tables = [table for _, table in self.stream()]
        return pa.concat_tables(tables) if tables else self._rows.metadata(self._names)

    def stream(self) -> Iterator[tuple[Handles, pa.Table]]:
        plain = [name for name in self._names if name not in self._encoded]
        n_bytes = sum(size for name, size in self._sizes.items() if name not in self._encoded)
        n_rows = PIECE_ROWS
        if n_bytes > self._limit:
            n_rows = max(1, min(PIECE_ROWS, self._rows.n_rows * self._limit // n_bytes))
        for handles, table in self._rows.in_order([*plain, "prompt_id"] if self._encoded else plain, n_rows):
            values = table.columns[2:]
            encoded = self._encode(handles, values.pop()) if self._encoded else {}
            columns = [encoded[name] if name in encoded else values.pop(0) for name in self._names]
            yield handles, pa.table(columns, names=self._names) if columns else table.select([])

    def _encode(self, handles: Handles, prompt_ids: pa.ChunkedArray) -> dict[str, pa.DictionaryArray]:
        """Read the encoded columns for the first row of each prompt alone."""
        prompts = prompt_ids.to_numpy()
        opens = np.append(True, (prompts[1:] != prompts[:-1]) | (handles.arrays[1:] != handles.arrays[:-1]))
        firsts = pa.StructArray.from_arrays([handles.arrays[opens], handles.rows[opens]], fields=list(HANDLE_TYPE))
        texts = self._rows.with_relation(pa.table({"act": firsts})).metadata(self._encoded)
        places = opens.cumsum() - 1
        return {
            name: column.cast(pa.large_string()).combine_chunks().dictionary_encode().take(places)
            for name, column in zip(self._encoded, texts.columns, strict=True)
        }


def _sizes(rows: RowSet, kinds: dict[str, str]) -> dict[str, int]:
    """About how many bytes each of these columns of text or lists takes in all rows. Measuring copies no value."""
    lengths = [
        f"strlen({rows.expression(name)})" if kind == "text" else f"{_BYTES_PER_ITEM} * len({rows.expression(name)})"
        for name, kind in kinds.items()
    ]
    totals = np.zeros(len(kinds), np.int64)
    for _, table in rows.in_order(lengths) if lengths else ():
        totals += [pc.sum(column).as_py() or 0 for column in table.columns[2:]]
    return dict(zip(kinds, totals.tolist(), strict=True))
