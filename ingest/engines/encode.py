"""Turning computed rows into what is stored: cast, checked, measured, and copied to the host."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.engines.transfer import to_host
from actdb.store.format.parts import Block
from actdb.store.format.records import ArraySpec


class BadValue(Error):
    """A value that cannot be stored. The same recipe would meet it again."""


def encode(tensors: list[Tensor], arrays: tuple[ArraySpec, ...], name_row: Callable[[int], str]) -> Block:
    return start_encoding(tensors, arrays, name_row)()


def start_encoding(
    tensors: list[Tensor], arrays: tuple[ArraySpec, ...], name_row: Callable[[int], str]
) -> Callable[[], Block]:
    """Queue the work on the device, and return a function that waits for the result."""
    stored = [tensor.to(getattr(torch, spec.encoding)) for tensor, spec in zip(tensors, arrays, strict=True)]
    arrived = to_host([*stored, torch.stack([_norms(values) for values in stored], 1).float()])

    def finish() -> Block:
        *values_on_host, norms = arrived()
        if not np.isfinite(norms).all():
            for given, values, spec in zip(tensors, stored, arrays, strict=True):
                _check(given, values, spec, name_row)
        return Block(values_on_host, norms)

    return finish


def _norms(values: Tensor) -> Tensor:
    # In tiles, so that the float64 copy stays small. Squares of large float32 values would overflow.
    tiles = values.split(max(1, (1 << (24 if values.is_cuda else 17)) // values.shape[1]))
    return torch.cat([torch.linalg.vector_norm(tile.double(), dim=1) for tile in tiles])


def _check(given: Tensor, stored: Tensor, spec: ArraySpec, name_row: Callable[[int], str]) -> None:
    """Name the first row that is not finite as it would be stored."""
    bad_rows = (~stored.isfinite().all(dim=1)).nonzero()
    if not len(bad_rows):
        return
    row = int(bad_rows[0, 0])
    place = f"{spec.site} at layer {spec.layer}, {name_row(row)},"
    if given[row].isfinite().all():
        other = " or bfloat16" if spec.encoding == "float16" else ""
        raise BadValue(
            f"{place} holds {float(given[row].abs().max()):.3g}, which is too large for {spec.encoding}. "
            f"Use {option('store_dtype', 'float32')}{other}."
        )
    if given.dtype == torch.float16:
        raise BadValue(f"{place} holds NaN or infinity. Use {option('dtype', 'bfloat16')} or float32.")
    raise BadValue(f"{place} holds NaN or infinity. Check where it came from.")
