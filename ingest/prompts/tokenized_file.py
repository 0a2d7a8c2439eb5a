"""Chats, token ids and document windows get their tokens as they are read. This file holds those until planning."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from actdb.ingest.tokenizing import Tokenized

TOKENIZED_FILE = "tokenized.arrow"
# Where each of a chat's messages is in its text.
TURNS = pa.list_(pa.struct({"start": pa.int32(), "end": pa.int32(), "role": pa.string(), "turn": pa.int32()}))
_SCHEMA = pa.schema({"ids": pa.large_list(pa.int32()), "offsets": pa.large_list(pa.int32()), "turns": TURNS})


def open_for_writing(path: Path) -> Any:
    return pa.ipc.new_stream(str(path), _SCHEMA, options=pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False))


def as_record_batch(tokenized: Tokenized, turns: pa.Array | None) -> pa.RecordBatch:
    ids = pa.LargeListArray.from_arrays(tokenized.bounds, tokenized.ids)
    # Each token's start and end lie side by side in one flat list.
    offsets = pa.LargeListArray.from_arrays(2 * tokenized.bounds, tokenized.offsets.ravel())
    return pa.record_batch([ids, offsets, pa.nulls(len(ids), TURNS) if turns is None else turns], schema=_SCHEMA)


class TokenizedReader:
    def __init__(self, file: pa.NativeFile) -> None:
        self._batches: Iterator[pa.RecordBatch] = iter(pa.ipc.open_stream(file))
        self._unread = pa.RecordBatch.from_pylist([], _SCHEMA)

    def read(self, n_prompts: int) -> tuple[Tokenized, pa.Array]:
        """The next prompts' tokens and turns."""
        held = [self._unread]
        while sum(map(len, held)) < n_prompts:
            held.append(next(self._batches))
        whole = pa.concat_batches(held) if len(held) > 1 else self._unread
        lines, self._unread = whole[:n_prompts], whole[n_prompts:]
        lengths = np.diff(lines["ids"].offsets.to_numpy())
        ids, offsets = (lines[name].flatten().to_numpy() for name in ("ids", "offsets"))
        return Tokenized(lengths, ids, offsets.reshape(-1, 2)), lines["turns"]
