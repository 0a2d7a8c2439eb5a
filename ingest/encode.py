"""Turning computed rows into what is stored: cast, checked, measured, and copied to the host."""

from collections.abc import Callable

import torch
from torch import Tensor

from actdb.store.encodings import NDArray
from actdb.store.errors import Error
from actdb.store.records import ArraySpec
from actdb.store.writer import Block


class BadValue(Error):
    """A value that cannot be stored. The same recipe would meet it again."""


def encode(tensors: list[Tensor], arrays: tuple[ArraySpec, ...], name_row: Callable[[int], str]) -> Block:
    stored = [tensor.to(getattr(torch, spec.encoding)) for tensor, spec in zip(tensors, arrays, strict=True)]
    norms = torch.stack([_norms(values) for values in stored], 1)
    if not norms.isfinite().all():
        for given, values, spec in zip(tensors, stored, arrays, strict=True):
            _check(given, values, spec, name_row)
    *values_on_host, norms_on_host = _to_host([*stored, norms.float()])
    return Block(values_on_host, norms_on_host)


def _norms(values: Tensor) -> Tensor:
    # In tiles, so that the float64 copy stays small. Squares of large float32 values would overflow.
    tiles = values.split(max(1, (1 << (24 if values.is_cuda else 17)) // values.shape[1]))
    return torch.cat([torch.linalg.vector_norm(tile.double(), dim=1) for tile in tiles])


def _check(given: Tensor, stored: Tensor, spec: ArraySpec, name_row: Callable[[int], str]) -> None:
    for row in (~stored.isfinite().all(dim=1)).nonzero()[:1, 0].tolist():
        place = f"{spec.site} at layer {spec.layer}, {name_row(row)},"
        if given[row].isfinite().all():
            raise BadValue(
                f"{place} holds {float(given[row].abs().max()):.3g}, which is too large for {spec.encoding}. "
                f"Use --store-dtype float32{' or bfloat16' * (spec.encoding == 'float16')}."
            )
        remedy = "Use --dtype bfloat16 or float32." if given.dtype == torch.float16 else "Check where it came from."
        raise BadValue(f"{place} holds NaN or infinity. {remedy}")


def _to_host(tensors: list[Tensor]) -> list[NDArray]:
    device = tensors[0].device
    if device.type == "cuda":
        pinned = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
        tensors = [host.copy_(tensor, non_blocking=True) for host, tensor in zip(pinned, tensors, strict=True)]
        torch.cuda.current_stream(device).synchronize()
    return [(t.view(torch.uint16) if t.dtype == torch.bfloat16 else t).cpu().numpy() for t in tensors]
