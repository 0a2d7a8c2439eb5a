"""Reading the rows that handles name: all at once, or in tiles, which are blocks that fit the processor's cache."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.machine import usable_cores
from actdb.query.scan.handles import Handles, Indexer, StoredArray, sub_index
from actdb.query.scan.native import copy_rows, dot_rows, pick_values
from actdb.query.scan.widening import for_numba
from actdb.store.format.encodings import DISK_TYPES, chunk_type, n_columns, width_of

TILE_VALUES = 1 << 20
MAX_THREADS = min(usable_cores(), 16)
_VALUES_PER_THREAD = 1 << 22  # less work than this does not repay starting a thread
_SPARE_BYTES = 64 << 20  # what the extra threads may hold between them
Item = TypeVar("Item")


def mapped_chunks(handles: Handles) -> Iterator[tuple[StoredArray, Indexer, NDArray, NDArray]]:
    """Yield (array, places among the handles, a mapped chunk, the rows' offsets in it)."""
    for stored_array, places, rows in handles.by_array():
        for chunk, part, offsets in stored_array.values.by_chunk(rows):
            yield stored_array, sub_index(places, part), stored_array.values.fetch(chunk, offsets), offsets


def tiles(handles: Handles) -> Iterator[tuple[StoredArray, Indexer, NDArray]]:
    """Yield (array, places, float32 rows), a tile at a time."""
    for stored_array, places, chunk, offsets in mapped_chunks(handles):
        step = max(1, TILE_VALUES // width_of(chunk))
        for start in range(0, len(offsets), step):
            part = slice(start, min(start + step, len(offsets)))
            yield stored_array, sub_index(places, part), widen(chunk, offsets[part])


def widen(values: NDArray, offsets: NDArray) -> NDArray:
    """Some rows of a chunk, or of any rows as stored, as float32."""
    out = np.empty((len(offsets), width_of(values)), np.float32)
    copy_rows(for_numba(values), offsets, np.arange(len(offsets)), out)
    return out


def pick(chunk: NDArray, offsets: NDArray, dimensions: NDArray) -> NDArray:
    """One value of each of some rows of a chunk."""
    return np.asarray(pick_values(for_numba(chunk), offsets, dimensions))


def gather(
    handles: Handles, width: int, encoding: str = "float32", out: NDArray | None = None, n_threads: int | None = None
) -> NDArray:
    """The handles' rows in their order: as float32, or in the encoding that they all have."""
    out = np.empty((len(handles), n_columns(encoding, width)), chunk_type(encoding)) if out is None else out
    n_threads = n_threads or n_threads_for(out.size // 2)  # copying a value counts as half the work of adding it
    if n_threads == 1:
        _fill(handles, encoding, out)
        return out
    shares = [slice(*ends) for ends in pairwise(np.linspace(0, len(out), n_threads + 1).astype(int).tolist())]
    run_on_threads(shares, n_threads, lambda thread, share: _fill(handles[share], encoding, out[share]))
    return out


def n_threads_for(n_values: int, own_bytes: int = 0) -> int:
    """How many threads are worth starting, if each needs `own_bytes` of its own."""
    return max(1, min(MAX_THREADS, n_values // _VALUES_PER_THREAD, 1 + _SPARE_BYTES // max(own_bytes, 1)))


def run_on_threads(items: Sequence[Item], n_threads: int, work: Callable[[int, Item], None]) -> None:
    """Threads take the items in turn. `work` is also told which thread it is on; 0 is the caller's."""
    waiting = iter(items)

    def run(thread: int) -> None:
        for item in waiting:
            work(thread, item)

    if n_threads == 1:
        run(0)
        return
    with ThreadPoolExecutor(n_threads - 1) as pool:
        helpers = [pool.submit(run, thread) for thread in range(1, n_threads)]
        run(0)
    for helper in helpers:
        helper.result()


def _fill(handles: Handles, encoding: str, out: NDArray) -> None:
    for stored_array, place, chunk, offsets in mapped_chunks(handles):
        check_width(stored_array, width_of(chunk), "another row", width_of(out))
        if encoding == "float32":
            copy_rows(for_numba(chunk), offsets, np.r_[place] if isinstance(place, slice) else place, out)
        elif isinstance(place, slice):
            chunk.take(offsets, axis=0, out=out[place], mode="clip")  # the default mode would copy through a buffer
        else:
            out[place] = chunk[offsets]


def dots(handles: Handles, vector: NDArray, name: object) -> NDArray:
    """Each row's dot product with one vector. `name` is what an error calls that vector."""
    out = np.empty(len(handles))
    vector = vector.astype(np.float32)
    for stored_array, place, chunk, offsets in mapped_chunks(handles):
        check_width(name, len(vector), stored_array, width_of(chunk))
        out[place] = dot_rows(for_numba(chunk), offsets, vector[None])
    return out


def check_width(first: object, first_width: int, second: object, second_width: int) -> None:
    if first_width != second_width:
        raise Error(
            f"The widths differ: {first} is {first_width} wide, and {second} is {second_width}. "
            "Keep to one site and model, or use a vector of the same width."
        )


def common_encoding(stored_arrays: list[StoredArray]) -> str:
    """The smallest float type that holds all of these arrays exactly."""
    encodings = {stored_array.values.spec.encoding for stored_array in stored_arrays}
    return encodings.pop() if len(encodings) == 1 and encodings <= DISK_TYPES.keys() else "float32"
