"""A run's attention: a line for each kept query, layer and head, with its largest weights in a list."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from actdb._util.arrays import NDArray
from actdb.store.format.validation import Count, LayerNumber

SITE = "attention"  # of the rows that stand for its queries, where a run kept no vectors
# These are taken from all of a query's weights, before any is dropped.
HEAD_SCORES = ("previous", "first", "duplicate", "induction", "entropy")
ATTENTION = pa.schema(
    {
        **{"layer": pa.int32(), "head": pa.int32(), "prompt_id": pa.int64(), "pos": pa.int32()},
        **{"key_pos": pa.list_(pa.int32()), "weight": pa.list_(pa.float32())},
        **dict.fromkeys(HEAD_SCORES, pa.float32()),
    }
)
_DISK_BYTES = (24, 6)  # about the most for a line, and for each of its weights
_MEMORY_BYTES = (48, 8)
_PART_BYTES = 256 << 20  # a part's lines are in memory until it is committed
_GROUP_LINES = 1 << 17


def write_attention(path: Path, pieces: Iterable[pa.Table]) -> None:
    """The floats are written as they are. To compress them is slow, and saves a twentieth."""
    integers = ["layer", "head", "prompt_id", "pos", "key_pos.list.element"]
    options = {"use_dictionary": integers, "write_statistics": integers[:4], "compression": "none"}
    pq.write_table(pa.concat_tables([ATTENTION.empty_table(), *pieces]), path, _GROUP_LINES, **options)


@dataclass(frozen=True)
class KeptAttention:
    layers: tuple[LayerNumber, ...]
    n_heads: Count
    k: Count | None  # the most weights of a query, or None for all
    sees_ahead: bool  # as an encoder does

    def disk_bytes(self, pos: NDArray, pos_from_end: NDArray) -> int:
        """For the queries at these positions."""
        n_keys = pos.astype(np.int64) + 1 + (pos_from_end if self.sees_ahead else 0)
        return self._n_lines * int((_DISK_BYTES[0] + _DISK_BYTES[1] * np.minimum(n_keys, self.k or n_keys)).sum())

    def row_bytes(self, longest: int) -> int:
        """The most that one token's lines take in memory, in prompts of up to that length."""
        return self._n_lines * (_MEMORY_BYTES[0] + _MEMORY_BYTES[1] * min(self.k or longest, longest))

    def most_part_rows(self, longest: int) -> int:
        return max(1, _PART_BYTES // self.row_bytes(longest))

    @property
    def _n_lines(self) -> int:
        return len(self.layers) * self.n_heads
