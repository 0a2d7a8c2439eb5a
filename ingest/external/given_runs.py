"""Storing vectors that are already computed as a run: the last step of an import."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import torch
import xxhash
from torch import Tensor

from actdb.ingest.engines.encode import encode
from actdb.ingest.external.spool import Spool, as_bytes
from actdb.ingest.summary import IngestSummary, check_space, removed_if_unstorable, summarise
from actdb.store.contents.runs import Draft, check_recipe, publish, with_free_id
from actdb.store.contents.writer import Writer, seal
from actdb.store.format.records import Run
from actdb.store.local import content_id
from actdb.store.store import Store

Matrix = Tensor | Spool  # [rows, width]
_BLOCK_BYTES = 16 << 20


def encoding_of(matrix: Matrix) -> str:
    return "float32" if matrix.dtype == torch.float64 else str(matrix.dtype).removeprefix("torch.")


def values_id(matrices: Iterable[Matrix]) -> str:
    """A hash of the vectors, for the recipe."""
    digests = []
    for matrix in matrices:
        digest = xxhash.xxh3_128(f"{matrix.dtype} {list(matrix.shape)}".encode())
        step = _rows_per_block([matrix])
        for start in range(0, len(matrix), step):
            digest.update(as_bytes(matrix[start : start + step]))
        digests.append(digest.hexdigest())
    return content_id(digests)


def store_run(store: Store, run: Run, draft: Draft, matrices: Sequence[Matrix]) -> IngestSummary:
    """`matrices` has the rows of each of the run's arrays. The same run again resumes."""
    existing = store.contents().find(run.name)
    if existing:
        check_recipe(existing, run.recipe)
    stored = existing or with_free_id(store, run)
    summary = summarise(store, stored, draft, range(stored.layout.n_parts))
    check_space(store, summary)
    run = publish(store, run, draft)
    with removed_if_unstorable(store, run), Writer(store, run) as writer:
        for part in range(run.layout.n_parts):
            if not store.is_committed(run, part):
                _write_part(writer, run, run.layout.rows(part), matrices)
    seal(store, run)
    return replace(summary, n_parts_left=0, _ran=True)


def _write_part(writer: Writer, run: Run, rows: range, matrices: Sequence[Matrix]) -> None:
    step = _rows_per_block(matrices)
    for start in rows[::step]:
        tensors = [matrix[start : min(start + step, rows.stop)] for matrix in matrices]
        writer.write(start, encode(tensors, run.arrays, partial(_name_row, start)))
    for matrix in matrices:
        if isinstance(matrix, Spool):
            matrix.free_before(rows.stop)


def _rows_per_block(matrices: Sequence[Matrix]) -> int:
    return max(1, _BLOCK_BYTES // sum(matrix.shape[1] * matrix.dtype.itemsize for matrix in matrices))


def _name_row(start: int, row: int) -> str:
    return f"row {start + row}"
