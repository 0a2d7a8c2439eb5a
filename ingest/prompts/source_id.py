"""A hash of a source of prompts, by which processes can tell that they were given the same."""

import os
from collections.abc import Sized
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from actdb._util.errors import Error
from actdb.ingest.prompts.pieces import Reading, as_json
from actdb.ingest.prompts.sources import expand, is_list_of_paths, read_source
from actdb.store.files import file_checksum
from actdb.store.local import content_id


def source_id(source: Any, encoding: str) -> str | None:
    """None if the source cannot be read, or may not give the same twice, as with a generator or a pipe."""
    try:
        if isinstance(source, str | os.PathLike):
            return _files_id(expand(source))
        if is_list_of_paths(source):
            ids = [_files_id(expand(item)) for item in source]
            return content_id(ids) if all(ids) else None
        return _data_id(source, encoding) if _can_be_reread(source) else None
    except (Error, OSError, pa.ArrowException):
        return None  # planning will say what is wrong


def _files_id(paths: list[Path]) -> str | None:
    """Names count too: they give the format, and the dataset's own name. A folder is a saved dataset."""
    files: list[Path] = []
    for path in paths:
        if path.is_dir():
            files += [path / "state.json", *sorted(path.glob("data-*"))]
        else:
            files.append(path)
    if not all(file.is_file() for file in files):
        return None
    names = [paths[0].name, paths[0].resolve().parent.name if len(paths) > 1 else ""]
    return content_id([names, [(file.name, file_checksum(file)) for file in files]])


def _can_be_reread(source: Any) -> bool:
    """Whether it holds its data, so that reading it uses nothing up."""
    if isinstance(source, dict):
        return all(map(_can_be_reread, source.values()))
    if isinstance(source, list | tuple | np.ndarray | pa.Table | pa.Array | pa.ChunkedArray):
        return True
    # These are told by their packages' names, since those need not be installed. Their lazy kinds have no length.
    return isinstance(source, Sized) and type(source).__module__.partition(".")[0] in ("pandas", "polars", "datasets")


def _data_id(source: Any, encoding: str) -> str:
    digest = xxhash.xxh3_128()
    # Bare texts get a column that no record has, so that they hash unlike any records.
    for piece in read_source(source, Reading(("\0bare",), encoding)):
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, piece.table.schema) as writer:
            writer.write_table(piece.table)
        digest.update(stream.getvalue())
        digest.update(as_json(piece.originals).encode(errors="backslashreplace"))
    return digest.hexdigest()
