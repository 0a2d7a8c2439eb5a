"""Copying results from a device while it goes on with the next."""

from collections.abc import Callable

import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb.store.format.casting import as_array


def to_host(tensors: list[Tensor]) -> Callable[[], list[NDArray]]:
    """Start the copies, and return a function that waits for them. It gives stored rows in the type of a chunk."""
    copied = None
    if tensors and tensors[0].is_cuda:
        device = tensors[0].device
        pinned = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
        side = torch.cuda.Stream(device)
        side.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(side):
            for host, tensor in zip(pinned, tensors, strict=True):
                host.copy_(tensor, non_blocking=True)
                tensor.record_stream(side)
        tensors, copied = pinned, side.record_event()

    def arrived() -> list[NDArray]:
        if copied:
            copied.synchronize()
        return [as_array(one.cpu()) for one in tensors]  # still on the device for mps, which has no side stream

    return arrived
