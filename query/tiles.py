"""Reading rows as torch tensors, in tiles small enough to stay in the processor's cache."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from actdb.query.handles import Handles, Place, Source, within
from actdb.store.encodings import NDArray

TILE_VALUES = 1 << 20


def stored_tiles(handles: Handles) -> Iterator[tuple[Source, Place, Tensor]]:
    """Yield (array, places among the handles, rows as stored). Consecutive rows are a view of the file: never write."""
    for source, places, rows in handles.by_array():
        array = source.values
        step = max(1, TILE_VALUES // array.spec.width)
        for chunk, part, offsets in array.fetching(rows):
            values = as_tensor(array.chunk(chunk))
            for start in range(0, len(offsets), step):
                wanted = offsets[start : start + step]
                place = within(places, slice(part.start + start, part.start + start + len(wanted)))
                if wanted[-1] - wanted[0] == len(wanted) - 1 and (wanted[1:] > wanted[:-1]).all():
                    yield source, place, values[int(wanted[0]) : int(wanted[-1]) + 1]
                else:
                    yield source, place, values.index_select(0, torch.from_numpy(wanted))


def gather(handles: Handles, width: int, dtype: torch.dtype = torch.float32, out: Tensor | None = None) -> Tensor:
    """The handles' rows, in their order."""
    if out is None:
        # NumPy asks for huge pages, which makes a large result far cheaper to touch.
        out = torch.from_numpy(np.empty(len(handles) * width * dtype.itemsize or dtype.itemsize, np.uint8)).view(dtype)
        out = out[: len(handles) * width].view(len(handles), width)
    for _, place, tile in stored_tiles(handles):
        if isinstance(place, slice):
            out[place] = tile
        else:
            out.index_copy_(0, torch.from_numpy(place), tile.to(out.dtype))
    return out


def as_tensor(values: NDArray) -> Tensor:
    tensor = torch.from_numpy(values)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def narrowest_dtype(sources: list[Source]) -> torch.dtype:
    """The smallest type that holds all of these arrays exactly."""
    encodings = {source.values.spec.encoding for source in sources}
    dtype: torch.dtype = getattr(torch, encodings.pop() if len(encodings) == 1 else "float32")
    return dtype
