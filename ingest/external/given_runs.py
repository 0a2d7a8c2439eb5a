"""Storing vectors that are already computed as a run: the last step of an import, or of a derived run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
import xxhash
from torch import Tensor

from actdb.ingest.engines.encode import encode
from actdb.ingest.external.spool import Spool, as_bytes
from actdb.ingest.summary import IngestSummary, check_space, removed_if_unstorable, summarise
from actdb.store.contents.runs import Draft, check_recipe, publish
from actdb.store.contents.writer import Writer
from actdb.store.format.records import ArraySpec, Layout, Run
from actdb.store.local import content_id
from actdb.store.store import Store
from actdb.store.upkeep.replace import as_new, finish

Matrix = Tensor | Spool  # [rows, width]
_BLOCK_BYTES = 16 << 20
_PART_BYTES = 256 << 20


def given_run(
    name: str,
    checkpoint: str,
    draft: Draft,
    matrices: Mapping[tuple[str, int], Matrix],
    store_dtype: str | None,
    stands_for: Run | None,
) -> Run:
    """`matrices` are by site and layer, in order. `stands_for` is the run whose rows the draft has, if it has one's."""
    arrays = tuple(
        ArraySpec(*key, matrix.shape[1], store_dtype or _encoding_of(matrix)) for key, matrix in matrices.items()
    )
    recipe: dict[str, object] = {
        "values": _values_id(matrices.values()),
        "sites": sorted({array.site for array in arrays}),
        "layers": sorted({array.layer for array in arrays}),
        "store_dtype": arrays[0].encoding,
        "engine": "import",
    }
    if stands_for:
        # The same numbers for other rows or arrays are other values. `tokens` tells whether the rows are pooled.
        values = content_id([recipe["values"], draft.dataset.id, draft.plan.id, list(matrices)])
        recipe |= {"values": values, "tokens": stands_for.recipe.get("tokens")}
    layout = Layout.even(draft.plan.n_rows, max(1, _PART_BYTES // sum(array.row_bytes for array in arrays)), arrays)
    return Run(name, checkpoint, draft.dataset.id, draft.plan.id, recipe, layout, arrays)


def _encoding_of(matrix: Matrix) -> str:
    return "float32" if matrix.dtype == torch.float64 else str(matrix.dtype).removeprefix("torch.")


def _values_id(matrices: Iterable[Matrix]) -> str:
    """A hash of the vectors, for the recipe."""
    digests = []
    for matrix in matrices:
        digest = xxhash.xxh3_128(f"{matrix.dtype} {list(matrix.shape)}".encode())
        step = _rows_per_block([matrix])
        for start in range(0, len(matrix), step):
            digest.update(as_bytes(matrix[start : start + step]))
        digests.append(digest.hexdigest())
    return content_id(digests)


def store_run(store: Store, run: Run, draft: Draft, matrices: Sequence[Matrix], *, replaces: bool) -> IngestSummary:
    """`matrices` has the rows of each of the run's arrays. The same run again resumes."""
    contents = store.contents()
    existing = contents.find(run.name)
    if replaces:
        begun = (one for one in (contents.replacement(run.name), existing) if one)
        wanted = (run.recipe, run.dataset, run.plan)
        existing = next((one for one in begun if (one.recipe, one.dataset, one.plan) == wanted), None)
    if existing:
        check_recipe(existing, run.recipe)
        run = replace(run, generation=existing.generation)
    else:
        run = as_new(store, contents, run, draft)
    stored = existing or run
    summary = summarise(store, stored, draft, range(stored.layout.n_parts))
    check_space(store, summary)
    run = publish(store, run, draft)
    with removed_if_unstorable(store, run), Writer(store, run) as writer:
        for part in range(run.layout.n_parts):
            if not store.is_committed(run, part):
                _write_part(writer, run, run.layout.rows(part), matrices)
    finish(store, run)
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
