"""Activations that a user already has, stored as a run."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
import xxhash
from torch import Tensor

from actdb._util.errors import Error, check_count, first_line, listing
from actdb._util.scratch import Scratch
from actdb._util.spelling import option
from actdb.ingest.engines.encode import encode
from actdb.ingest.external.imported_rows import stage_rows
from actdb.ingest.options import ImportOptions, header_of
from actdb.ingest.prompts.pieces import Reading
from actdb.ingest.summary import IngestSummary, check_space, removed_if_unstorable, summarise
from actdb.store.contents.runs import check_recipe, publish, with_free_id
from actdb.store.contents.writer import Writer, seal
from actdb.store.files import writing_to
from actdb.store.format.records import ArraySpec, Layout, Run
from actdb.store.local import content_id
from actdb.store.store import Store

_PART_BYTES = 256 << 20
_BLOCK_BYTES = 32 << 20
_WIDEST_VALUE_BYTES = 8
_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def import_activations(store: Store, vectors: Any, metadata: Any, options: ImportOptions) -> IngestSummary:
    with ExitStack() as stack:
        folder = stack.enter_context(Scratch())
        by_layer = _matrices(vectors, options, store, stack)
        n_rows = len(next(iter(by_layer.values())))
        reading = Reading(encoding=options.encoding, column_names=header_of(options.column_names))
        draft = stage_rows(metadata, reading, n_rows, options.run, folder)
        arrays = tuple(
            ArraySpec(options.site, layer, matrix.shape[1], options.store_dtype or _encoding(matrix))
            for layer, matrix in by_layer.items()
        )
        recipe = {
            "values": content_id([_digest(matrix) for matrix in by_layer.values()]),
            "sites": [options.site],
            "layers": list(by_layer),
            "store_dtype": arrays[0].encoding,
            "engine": "import",
        }
        row_bytes = sum(array.row_bytes for array in arrays)
        layout = Layout.even(n_rows, max(1, _PART_BYTES // row_bytes), arrays)
        run = Run(options.run, options.checkpoint, draft.dataset.id, draft.plan.id, recipe, layout, arrays)
        existing = store.contents().find(run.name)
        if existing:
            check_recipe(existing, recipe)
        stored = existing or with_free_id(store, run)
        summary = summarise(store, stored, draft, range(stored.layout.n_parts))
        check_space(store, summary)
        run = publish(store, run, draft)
        step = max(1, _BLOCK_BYTES // row_bytes)
        with removed_if_unstorable(store, run), Writer(store, run) as writer:
            for part in range(run.layout.n_parts):
                if store.is_committed(run, part):
                    continue
                rows = run.layout.rows(part)
                for start in rows[::step]:
                    tensors = [matrix[start : min(start + step, rows.stop)] for matrix in by_layer.values()]
                    writer.write(start, encode(tensors, run.arrays, partial(_name_row, start)))
    seal(store, run)
    return replace(summary, n_parts_left=0, _ran=True)


def _name_row(start: int, row: int) -> str:
    return f"row {start + row}"


def _matrices(vectors: Any, options: ImportOptions, store: Store, stack: ExitStack) -> dict[int, Tensor]:
    """Each layer's rows. Files are mapped and not read, so they may be larger than memory."""
    is_one_batch = isinstance(vectors, str | os.PathLike | Mapping) or hasattr(vectors, "shape")
    if isinstance(vectors, Iterable) and not is_one_batch:
        found = _spooled(vectors, options, store, stack)
    else:
        found = _by_layer(vectors, options)
    if not found or not len(next(iter(found.values()))):
        raise Error("There are no vectors to import. Give at least one row.")
    return found


def _spooled(batches: Iterable[Any], options: ImportOptions, store: Store, stack: ExitStack) -> dict[int, Tensor]:
    """Append the batches to a temporary file for each layer, beside the store, and map those files."""
    files: dict[int, Any] = {}
    first: dict[int, tuple[int, torch.dtype]] = {}  # the first batch's width and type at each layer
    for number, batch in enumerate(batches):
        layers = _by_layer(batch, options)
        kinds = {layer: (matrix.shape[1], matrix.dtype) for layer, matrix in layers.items()}
        first = first or kinds
        if kinds != first:
            raise Error(
                f"Batch {number} has layers, widths and types {kinds}, and the first had {first}. Make them alike."
            )
        with writing_to(store.scratch_folder):
            for layer, matrix in layers.items():
                if layer not in files:
                    files[layer] = stack.enter_context(tempfile.TemporaryFile(dir=store.scratch_folder))  # noqa: SIM115
                files[layer].write(_bytes(matrix))
                files[layer].flush()
    mapped = {}
    for layer, file in files.items():
        width, dtype = first[layer]
        if file.tell():  # an empty file cannot be mapped
            mapped[layer] = torch.from_numpy(np.memmap(file, np.uint8, "c")).view(dtype).view(-1, width)
    return mapped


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


def _encoding(matrix: Tensor) -> str:
    return "float32" if matrix.dtype == torch.float64 else str(matrix.dtype).removeprefix("torch.")


def _bytes(matrix: Tensor) -> memoryview:
    return matrix.contiguous().view(-1).view(torch.uint8).numpy().data


def _digest(matrix: Tensor) -> str:
    digest = xxhash.xxh3_128(f"{matrix.dtype} {list(matrix.shape)}".encode())
    for piece in matrix.split(max(1, _BLOCK_BYTES // (_WIDEST_VALUE_BYTES * matrix.shape[1]))):
        digest.update(_bytes(piece))
    return digest.hexdigest()
