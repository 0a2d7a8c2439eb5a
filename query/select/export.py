"""A selection's vectors, whole: in memory or in a safetensors file."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, format_bytes
from actdb.query.scan.handles import Handles, common_width
from actdb.query.scan.tiles import common_encoding, gather
from actdb.query.select.metadata import Metadata
from actdb.query.select.rowset import RowSet
from actdb.query.sql.errors import how_to_raise_memory
from actdb.store.files import replacing, writing_to
from actdb.store.format.encodings import DISK_TYPES

_SAFETENSORS_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_VALUES_PER_WRITE = 1 << 23
_DICTIONARY_BYTES = 1 << 29  # once its dictionary is this large, Parquet writes a text again for every row
_HEADER_BYTES = 248  # with the 8 bytes of its length before it, the values start aligned, at byte 256


def take(rows: RowSet, places: Any) -> NDArray:
    """The vectors at any NumPy index, which may have any shape."""
    handles = rows.index[places]
    vectors = to_array(rows, Handles(handles.stored_arrays, np.ravel(handles.arrays), np.ravel(handles.rows)))
    return vectors.reshape(*np.shape(handles.rows), vectors.shape[1])


def to_array(rows: RowSet, handles: Handles) -> NDArray:
    width = common_width(handles.distinct())
    n_bytes = len(handles) * width * np.dtype(np.float32).itemsize
    if n_bytes > rows.session.memory:
        raise Error(
            f"These {len(handles):,} rows take {format_bytes(n_bytes)}, and the memory budget is "
            f"{format_bytes(rows.session.memory)}. Use batches(), or raise it with {how_to_raise_memory()}."
        )
    return gather(handles, width)


def save_safetensors(rows: RowSet, path: str | os.PathLike[str], names: list[str]) -> None:
    path = Path(path).expanduser()
    if path.suffix != ".safetensors":
        raise Error(f"Cannot save vectors as {path.name!r}. Give a name that ends in .safetensors.")
    rows.require_rows()
    width, encoding = rows.width, common_encoding(rows.stored_arrays)
    # The file is written by hand, since the safetensors library needs the whole tensor in memory.
    size = rows.n_rows * width * DISK_TYPES[encoding].itemsize
    entry = {"dtype": _SAFETENSORS_TYPES[encoding], "shape": [rows.n_rows, width], "data_offsets": [0, size]}
    header = json.dumps({"act": entry}).encode().ljust(_HEADER_BYTES)
    step = max(1, _VALUES_PER_WRITE // width)
    with writing_to(path), ExitStack() as stack:
        vectors_path = stack.enter_context(replacing(path))
        file = stack.enter_context(vectors_path.open("wb"))
        metadata_path = stack.enter_context(replacing(path.with_suffix(".metadata.parquet")))
        file.write(len(header).to_bytes(8, "little") + header)
        writer = None
        for handles, metadata in Metadata(rows, names).stream():
            if writer is None:
                writer = pq.ParquetWriter(metadata_path, metadata.schema, dictionary_pagesize_limit=_DICTIONARY_BYTES)
                stack.enter_context(writer)
            writer.write_table(metadata)
            for start in range(0, len(handles), step):
                file.write(gather(handles[start : start + step], width, encoding).data)
