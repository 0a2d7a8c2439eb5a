"""The Parquet files that index a run: their columns, and how they are written and read."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from actdb._util.arrays import NDArray
from actdb.store.bucket.keys import Location
from actdb.store.files import open_parquet

TOKENS = pa.schema(
    [
        ("prompt_id", pa.int64()),
        ("pos", pa.int32()),
        ("pos_from_end", pa.int32()),
        ("token_id", pa.int32()),
        ("token", pa.string()),
        ("char_start", pa.int32()),
        ("char_end", pa.int32()),
        ("is_special", pa.bool_()),
        ("n_tokens", pa.int32()),
        ("truncated", pa.bool_()),
        ("role", pa.string()),
        ("turn", pa.int32()),
    ]
)
ROWS = pa.schema([("row", pa.int64()), ("pos_start", pa.int32()), *TOKENS])
COMPLETIONS = pa.schema({"prompt_id": pa.int64(), "name": pa.string(), "token_ids": pa.list_(pa.int32())})
TOKEN_TYPES = pa.schema({"prompt_id": pa.int64(), "token_type": pa.int32()})
SKIPPED = pa.schema({"source": pa.string(), "line": pa.int64(), "reason": pa.string()})
PLAN_FILES = tuple(f"{name}.parquet" for name in ("tokens", "rows", "completions", "types", "skipped"))

# DuckDB gives each row group to one thread, and skips whole groups by their bounds.
_GROUP_ROWS = 61_440
_GROUP_BYTES = 32 << 20
_MOST_GROUPS = 1024
_READ_ROWS = 1 << 20


def group_rows_for(n_lines: int) -> int:
    """Every query reads the list of a file's row groups, so a huge file has larger ones."""
    return _GROUP_ROWS * math.ceil(n_lines / (_GROUP_ROWS * _MOST_GROUPS))


class IndexWriter:
    """Streams tables into one Parquet file, in row groups of a good size however the tables are cut.

    A full group is encoded on a thread while the caller makes the next, so a table must not change once it is given.
    """

    def __init__(self, path: Path, schema: pa.Schema, group_rows: int | None = None, *, is_sorted: bool = True) -> None:
        self._group_rows = group_rows or _GROUP_ROWS
        # These columns count upwards, so their differences take far less room than a dictionary would.
        counters = [name for name in ("row", "prompt_id") if is_sorted and name in schema.names]
        self._writer = pq.ParquetWriter(
            path,
            schema,
            compression="zstd",
            use_dictionary=[name for name in schema.names if name not in counters] if is_sorted else True,
            column_encoding=dict.fromkeys(counters, "DELTA_BINARY_PACKED") if is_sorted else None,
        )
        self._waiting = pa.Table.from_batches([], schema)
        self._thread = ThreadPoolExecutor(1, "actdb-index")
        self._writing: Future[None] | None = None

    def write(self, table: pa.Table) -> None:
        self._waiting = pa.concat_tables([self._waiting, table])
        while len(self._waiting) >= self._group_rows or self._waiting.nbytes >= _GROUP_BYTES:
            self._finish_group()
            self._writing = self._thread.submit(self._writer.write_table, self._waiting[: self._group_rows])
            self._waiting = self._waiting[min(self._group_rows, len(self._waiting)) :]

    def _finish_group(self) -> None:
        writing = self._writing
        self._writing = None  # first, so that a failure is raised only once
        if writing:
            writing.result()

    def __enter__(self) -> "IndexWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._writer, self._thread:
            self._finish_group()
            if len(self._waiting):
                self._writer.write_table(self._waiting)


def read_prompts(path: Location, prompts: NDArray, names: list[str]) -> pa.Table:
    """The lines of an index file whose `prompt_id` is in `prompts`, with that column and those in `names`."""
    with open_parquet(path) as file:
        batches = file.iter_batches(_READ_ROWS, columns=["prompt_id", *names])
        return pa.concat_tables(pa.table(batch).filter(np.isin(batch["prompt_id"], prompts)) for batch in batches)
