"""Copying results from a device while it goes on with the next."""

from collections.abc import Callable

import torch
from torch import Tensor

from actdb._util.arrays import NDArray


def to_host(tensors: list[Tensor]) -> Callable[[], list[NDArray]]:
    """Start the copies, and return a function that waits for them. It gives bfloat16 as its bits, in uint16."""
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
        on_host = [one.cpu() for one in tensors]  # from mps, which has no side stream
        return [(one.view(torch.uint16) if one.dtype == torch.bfloat16 else one).numpy() for one in on_host]

    return arrived
