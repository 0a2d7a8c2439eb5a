"""Bringing stored rows to a GPU as fast as the host can read them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from actdb.query.scan.handles import Handles
from actdb.query.scan.tiles import MAX_THREADS, common_encoding, gather
from actdb.store.format.casting import to_floats
from actdb.store.format.encodings import chunk_type, n_columns, row_bytes

_BUFFER_BYTES = 128 << 20
_BYTES_PER_THREAD = 4 << 20
_N_BUFFERS = 2


def upload_tiles(handles: Handles, width: int, device: torch.device, max_rows: int) -> Iterator[tuple[slice, Tensor]]:
    """The rows in their order, tile by tile, as floats. They cross the bus as stored, since fewer bytes are quicker.

    Two pinned buffers take turns, so the host fills one while the GPU reads the other. A copy from ordinary
    memory would make the host wait for all the work that the GPU has queued.
    """
    stored_arrays = handles.distinct()
    is_int8 = all(stored_array.values.spec.encoding == "int8" for stored_array in stored_arrays)
    encoding = "int8" if is_int8 else common_encoding(stored_arrays)
    dtype = getattr(torch, encoding)
    step = max(1, min(max_rows, len(handles), _BUFFER_BYTES // row_bytes(encoding, width)))
    in_flight: list[tuple[Tensor, torch.cuda.Event]] = []
    for start in range(0, len(handles), step):
        place = slice(start, min(start + step, len(handles)))
        if len(in_flight) < _N_BUFFERS:
            # torch keeps pinned memory for the next pass.
            buffer = torch.empty(step, n_columns(encoding, width), dtype=dtype, pin_memory=True)
        else:
            buffer, copied = in_flight.pop(0)
            copied.synchronize()  # this buffer's last copy has ended already, unless the GPU is the slower side
        rows = buffer[: place.stop - start]
        as_stored = rows.view(torch.uint8).numpy().view(chunk_type(encoding))  # NumPy has no bfloat16
        n_threads = min(MAX_THREADS, 1 + as_stored.nbytes // _BYTES_PER_THREAD)
        gather(handles[place], width, encoding, as_stored, n_threads)
        tile = rows.to(device, non_blocking=True)
        in_flight.append((buffer, torch.cuda.current_stream(device).record_event()))
        yield place, to_floats(tile)
