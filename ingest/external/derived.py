"""Vectors that a query computed, stored as a run. Each stands for a stored row, and keeps its prompt and labels."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.scratch import Scratch
from actdb.ingest.external.borrowed_rows import borrow_rows
from actdb.ingest.external.given_runs import given_run, store_run
from actdb.ingest.external.spool import Spool
from actdb.ingest.options import DeriveOptions
from actdb.ingest.summary import IngestSummary
from actdb.store.format.records import ArraySpec, Run
from actdb.store.store import Store

Derived = tuple[Run, ArraySpec, NDArray, pa.Array]  # some rows of one stored array, and a list of floats for each


def derive(store: Store, name: str, batches: Iterable[Derived], options: DeriveOptions) -> IngestSummary:
    """The batches may come in any order. Their vectors wait on disk, and the rows' numbers in memory."""
    with ExitStack() as stack:
        source: Run | None = None
        spools: dict[tuple[str, int], Spool] = {}
        arrived: dict[tuple[str, int], list[NDArray]] = defaultdict(list)
        for run, spec, rows, vectors in batches:
            source, key = source or run, (spec.site, spec.layer)
            if run.id != source.id:
                raise Error(f"act holds rows of runs {source.name!r} and {run.name!r}. Take it from one run.")
            matrix = _matrix(vectors, spools[key].shape[1] if key in spools else None, _name(key))
            if key not in spools:
                spools[key] = stack.enter_context(closing(Spool(store.scratch_folder, matrix.shape[1], matrix.dtype)))
            spools[key].append(matrix)
            arrived[key].append(rows)
        if source is None:
            raise Error(f"The relation has no rows to store as run {name!r}. Check its filters.")
        spools = dict(sorted(spools.items()))
        kept = _put_in_order(spools, arrived)
        draft = borrow_rows(store, source, kept, stack.enter_context(Scratch()))
        run = given_run(name, source.checkpoint, draft, spools, options.store_dtype, stands_for=source)
        run = replace(run, step=source.step, tags=source.tags)
        return store_run(store, run, draft, list(spools.values()), replaces=options.replace)


def _matrix(vectors: pa.Array, width: int | None, where: str) -> torch.Tensor:
    values = vectors.flatten()
    if vectors.null_count or values.null_count:
        raise Error(f"A vector for {where} is NULL, or holds NULL. Leave its row out, or use coalesce().")
    widths = {*pc.unique(pc.list_value_length(vectors)).to_pylist(), *([] if width is None else [width])}
    if len(widths) > 1 or 0 in widths:
        raise Error(f"The vectors for {where} have the widths {sorted(widths)}. Give them one width, above 0.")
    return torch.tensor(values.to_numpy()).view(len(vectors), -1)


def _put_in_order(spools: dict[tuple[str, int], Spool], arrived: dict[tuple[str, int], list[NDArray]]) -> NDArray:
    """Sort each array's vectors by their rows, and return those rows, which all arrays must share."""
    shared, first = None, next(iter(spools))
    for key, spool in spools.items():
        rows = np.concatenate(arrived.pop(key))
        if (rows[1:] < rows[:-1]).any():
            spool.reorder(order := rows.argsort())
            rows = rows[order]
        if len(repeated := rows[1:][rows[1:] == rows[:-1]]):
            raise Error(f"Row {repeated[0]} of {_name(key)} has several vectors. Give each act one.")
        if shared is not None and not np.array_equal(rows, shared):
            raise Error(
                f"{_name(first)} and {_name(key)} have other rows, and a run has the same in each of its arrays. "
                "Select the same tokens at every layer, or derive a run for each."
            )
        shared = rows
    assert shared is not None
    return shared


def _name(key: tuple[str, int]) -> str:
    return f"{key[0]} at layer {key[1]}"
