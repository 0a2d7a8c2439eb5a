"""Activations that a user already has, stored as a run."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from torch import Tensor

from actdb._util.errors import Error, check_count, first_line, listing
from actdb._util.scratch import Scratch
from actdb._util.spelling import option
from actdb.ingest.external.borrowed_rows import borrow_rows, named_rows
from actdb.ingest.external.given_runs import Matrix, given_run, store_run
from actdb.ingest.external.imported_rows import stage_rows
from actdb.ingest.external.recognition import recognised
from actdb.ingest.external.spool import Spool
from actdb.ingest.options import ImportOptions
from actdb.ingest.parsing import header_of
from actdb.ingest.prompts.pieces import Piece, Reading
from actdb.ingest.prompts.tables import SpooledTables, read_stream, spool_table
from actdb.ingest.summary import IngestSummary
from actdb.store.files import writing_to
from actdb.store.store import Store

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def import_activations(store: Store, vectors: Any, metadata: Any, options: ImportOptions) -> IngestSummary:
    with ExitStack() as stack:
        by_layer, tables = _read(vectors, metadata, options, store.scratch_folder, stack)
        n_rows = len(next(iter(by_layer.values())))
        folder = stack.enter_context(Scratch())
        source = None if options.rows_of is None else store.contents().run(options.rows_of)
        if source:
            draft = borrow_rows(store, source, named_rows(store, source, tables, n_rows), folder)
        else:
            with writing_to(folder):
                draft, has_text = stage_rows(tables, n_rows, options.run, folder)
            draft = recognised(store, options.run, draft, has_text=has_text)
        matrices = {(options.site, layer): matrix for layer, matrix in by_layer.items()}
        run = given_run(options.run, options.checkpoint, draft, matrices, options.store_dtype, stands_for=source)
        return store_run(store, run, draft, list(matrices.values()), replaces=options.replace)


def _read(
    vectors: Any, metadata: Any, options: ImportOptions, scratch: Path, stack: ExitStack
) -> tuple[Mapping[int, Matrix], SpooledTables | None]:
    """Each layer's rows, and the metadata. Files are mapped and not read, so they may be larger than memory."""
    reading = Reading(encoding=options.encoding, column_names=header_of(options.column_names))
    by_layer: Mapping[int, Matrix]
    tables = None
    is_one_batch = isinstance(vectors, str | os.PathLike | Mapping) or hasattr(vectors, "shape")
    if isinstance(vectors, Iterable) and not is_one_batch:
        spools: dict[int, Spool] = {}
        pieces = _spool_batches(vectors, spools, options, scratch, stack)
        if first := next(pieces, None):
            if metadata is not None:
                raise Error("The batches bring their own metadata. Leave out the other table.")
            tables = spool_table(chain([first], pieces), stack)
        by_layer = spools
    else:
        by_layer = _by_layer(vectors, options)
    n_rows = max(map(len, by_layer.values()), default=0)
    if not n_rows:
        raise Error("There are no vectors to import. Give at least one row.")
    if metadata is not None:
        tables = spool_table(read_stream(metadata, reading), stack)
    if tables and tables.n_lines != n_rows:
        lacks_header = tables.n_lines == n_rows - 1 and isinstance(metadata, str | Path) and not reading.column_names
        hint = f" If the file has no header, name its columns with {option('column_names')}." if lacks_header else ""
        raise Error(
            f"There are {n_rows:,} vectors and {tables.n_lines:,} lines of metadata. Give one line for each.{hint}"
        )
    return by_layer, tables


def _spool_batches(
    batches: Iterable[Any], spools: dict[int, Spool], options: ImportOptions, scratch: Path, stack: ExitStack
) -> Iterator[Piece]:
    """Fill a spool for each layer. Where a batch is a pair of vectors and their metadata, yield the metadata."""
    first: dict[int, tuple[int, torch.dtype]] = {}  # the first batch's width and type at each layer
    for number, batch in enumerate(batches):
        is_pair = isinstance(batch, tuple) and len(batch) == 2 and _is_table(batch[1])
        layers = _by_layer(batch[0] if is_pair else batch, options)
        kinds = {layer: (matrix.shape[1], matrix.dtype) for layer, matrix in layers.items()}
        first = first or kinds
        if kinds != first:
            raise Error(
                f"Batch {number} has layers, widths and types {kinds}, and the first had {first}. Make them alike."
            )
        for layer, matrix in layers.items():
            if layer not in spools:
                spools[layer] = stack.enter_context(closing(Spool(scratch, *kinds[layer])))
            spools[layer].append(matrix)
        if is_pair:
            pieces = list(read_stream(batch[1], Reading()))
            n_rows, n_lines = len(next(iter(layers.values()), ())), sum(len(piece.table) for piece in pieces)
            if n_rows != n_lines:
                raise Error(f"Batch {number} has {n_rows:,} vectors and {n_lines:,} lines. Give one line for each.")
            yield from pieces


def _is_table(value: object) -> bool:
    return isinstance(value, Mapping) or hasattr(value, "columns")


def _by_layer(vectors: Any, options: ImportOptions) -> dict[int, Tensor]:
    given = vectors if isinstance(vectors, Mapping) else {options.layer: vectors}
    for layer in given:
        check_count("A layer", layer, 0)
    found = {int(layer): _matrix(given[layer], options.tensor) for layer in sorted(given)}
    if len({len(matrix) for matrix in found.values()}) > 1:
        raise Error(f"The layers have {listing(map(len, found.values()))} rows. Give each the same rows.")
    return found


def _matrix(source: Any, name: str | None) -> Tensor:
    try:
        values = _load(Path(source).expanduser(), name) if isinstance(source, str | os.PathLike) else source
        if not isinstance(values, Tensor):
            array = np.asarray(values)
            # torch can share only memory that is writable, in this machine's byte order, and not reversed.
            shareable = array.flags.writeable and array.dtype.isnative and min(array.strides, default=0) >= 0
            values = torch.from_numpy(array if shareable else array.astype(array.dtype.newbyteorder("=")))
    except (OSError, ValueError, TypeError, EOFError, safetensors.SafetensorError) as error:
        what = source if isinstance(source, str | os.PathLike) else f"a {type(source).__name__}"
        raise Error(f"Cannot read {what} as vectors: {first_line(error)}") from None
    if values.dim() != 2 or not values.shape[1] or values.dtype not in _TYPES:
        raise Error(
            f"The vectors have shape {list(values.shape)} and type {values.dtype}. Give floats as [rows, width]; "
            "for several layers, give {layer: rows}."
        )
    return values.detach().cpu()


def _load(path: Path, name: str | None) -> Any:
    if path.suffix.lower() == ".npy":
        return np.load(path, mmap_mode="c", allow_pickle=False)
    if path.suffix.lower() != ".safetensors":
        raise Error(f"Cannot import {path}. Give a .npy or .safetensors file; actdb never loads pickles.")
    with safetensors.safe_open(path, "pt") as file:
        names = list(file.keys())
        if name not in names and (name or len(names) != 1):
            raise Error(f"{path} holds the tensors {listing(names)}. Use {option('tensor')} to choose one.")
        return file.get_tensor(name or names[0])
