"""What planning needs to know of each prompt besides its text waits in two files, which never reach the store.

One has the tokens of chats, token ids and windows, since those are settled as they are read. The other has the columns
of our own, whose names start with a NUL character so that no user's column can be confused with them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from actdb.ingest.tokenizing import Tokenized

TOKENIZED_FILE = "tokenized.arrow"
OWN_COLUMNS_FILE = "own_columns.arrow"
SIDE_FILES = (TOKENIZED_FILE, OWN_COLUMNS_FILE)
# Where each of a chat's messages is in its text.
TURNS = pa.list_(pa.struct({"start": pa.int32(), "end": pa.int32(), "role": pa.string(), "turn": pa.int32()}))
_SCHEMA = pa.schema({"ids": pa.large_list(pa.int32()), "offsets": pa.large_list(pa.int32()), "turns": TURNS})


def open_for_writing(path: Path, schema: pa.Schema = _SCHEMA) -> Any:
    return pa.ipc.new_stream(str(path), schema, options=pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False))


def as_record_batch(tokenized: Tokenized, turns: pa.Array | None) -> pa.RecordBatch:
    ids = pa.LargeListArray.from_arrays(tokenized.bounds, tokenized.ids)
    # Each token's start and end lie side by side in one flat list.
    offsets = pa.LargeListArray.from_arrays(2 * tokenized.bounds, tokenized.offsets.ravel())
    return pa.record_batch([ids, offsets, pa.nulls(len(ids), TURNS) if turns is None else turns], schema=_SCHEMA)


def from_record_batch(lines: pa.RecordBatch) -> tuple[Tokenized, pa.Array]:
    """The prompts' tokens and turns."""
    lengths = np.diff(lines["ids"].offsets.to_numpy())
    ids, offsets = (lines[name].flatten().to_numpy() for name in ("ids", "offsets"))
    return Tokenized(lengths, ids, offsets.reshape(-1, 2)), lines["turns"]


class SideReader:
    def __init__(self, file: pa.NativeFile) -> None:
        stream = pa.ipc.open_stream(file)
        self.schema: pa.Schema = stream.schema
        self._batches: Iterator[pa.RecordBatch] = iter(stream)
        self._unread = pa.RecordBatch.from_pylist([], self.schema)

    def read(self, n_prompts: int) -> pa.RecordBatch:
        """The next prompts' lines."""
        held = [self._unread]
        while sum(map(len, held)) < n_prompts:
            held.append(next(self._batches))
        whole = pa.concat_batches(held) if len(held) > 1 else self._unread
        self._unread = whole[n_prompts:]
        return whole[:n_prompts]


@contextmanager
def opening(path: Path) -> Iterator[SideReader | None]:
    """None if these prompts have no such file."""
    if not path.exists():
        yield None
        return
    with pa.OSFile(str(path)) as file:
        yield SideReader(file)
