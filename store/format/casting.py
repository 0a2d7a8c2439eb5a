"""Tensors into their stored form and back, on any device, and without making the host wait for it.

stored = to_stored(rows, "int8")
rows_within_two_percent = to_floats(stored)
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from actdb._util.arrays import NDArray
from actdb._util.spelling import option
from actdb.store.format.encodings import BLOCK_VALUES, PACKED, int8_width

_LARGEST_STEP = 127
_SMALLEST_SCALE = 2.0**-126  # bfloat16's smallest normal number
_SMALLEST_ROW = 1e-32  # in a row whose values are all below this, the smallest scale could be too coarse
_LOW_BITS = 16  # those of a float32 that bfloat16 lacks


def to_stored(rows: Tensor, encoding: str) -> Tensor:
    """A row that the encoding cannot hold comes out with values that are not finite. `refusal` says why."""
    if encoding == "int8":
        return torch.cat([_quantised(tile) for tile in _tiles(rows)])
    return rows.to(getattr(torch, encoding))


def _quantised(rows: Tensor) -> Tensor:
    n_rows, width = rows.shape
    blocks = pad(rows.float(), (0, -width % BLOCK_VALUES)).unflatten(1, (-1, BLOCK_VALUES))
    largest = blocks.abs().amax(2)
    exact = (largest / _LARGEST_STEP).clamp_min(_SMALLEST_SCALE)
    # Rounded up to a bfloat16, so that no value needs more steps than a byte has.
    scales = ((((exact.view(torch.int32) - 1) >> _LOW_BITS) + 1) << _LOW_BITS).view(torch.float32)
    steps = (blocks / scales[:, :, None]).round_().to(torch.int8).flatten(1)[:, :width]
    peaks = (rows.abs() if rows.dtype == torch.float64 else largest).amax(1, keepdim=True)  # float32 may have lost it
    can_be_held = (peaks == 0) | ((peaks >= _SMALLEST_ROW) & peaks.float().isfinite())
    scales = torch.where(can_be_held, scales, torch.nan).bfloat16()
    return torch.cat([steps, scales.flatten().view(torch.int8).unflatten(0, (n_rows, -1))], dim=1)


def to_floats(stored: Tensor) -> Tensor:
    """Rows of int8 as float32. Other encodings are floats already."""
    if stored.dtype != torch.int8:
        return stored
    width = int8_width(stored.shape[1])
    scale_bytes = stored[:, width:].clone(memory_format=torch.contiguous_format)  # so that they are aligned
    scales = scale_bytes.view(torch.bfloat16).float()
    return stored[:, :width] * scales.repeat_interleave(BLOCK_VALUES, dim=1)[:, :width]


def norms_of(stored: Tensor) -> Tensor:
    # In float64, since the squares of large float32 values would overflow.
    return torch.cat([torch.linalg.vector_norm(to_floats(tile).double(), dim=1) for tile in _tiles(stored)]).float()


def _tiles(rows: Tensor) -> tuple[Tensor, ...]:
    """So that the wider copies which are made on the way stay small."""
    return tuple(rows.split(max(1, (1 << (24 if rows.is_cuda else 17)) // rows.shape[1])))


def as_array(stored: Tensor) -> NDArray:
    """Stored rows on the host, in the type of a chunk."""
    if stored.dtype == torch.int8:
        return stored.numpy().view(PACKED)
    return (stored.view(torch.uint16) if stored.dtype == torch.bfloat16 else stored).numpy()


def refusal(given: Tensor, stored: Tensor, encoding: str) -> tuple[int, str] | None:
    """The first row that is not finite as it would be stored, and the reason with its remedy."""
    bad_rows = (~to_floats(stored).isfinite().all(dim=1)).nonzero()
    if not len(bad_rows):
        return None
    row = int(bad_rows[0, 0])
    if not given[row].isfinite().all():
        if given.dtype == torch.float16:
            return row, f"holds NaN or infinity. Use {option('dtype', 'bfloat16')} or float32."
        return row, "holds NaN or infinity. Check where it came from."
    peak = float(given[row].abs().max())
    remedy = f"Use {option('store_dtype', 'float32')}{' or bfloat16' if encoding == 'float16' else ''}."
    if peak < _SMALLEST_ROW:
        return row, f"holds nothing above {peak:.3g}, which is too small for {encoding}. {remedy}"
    return row, f"holds {peak:.3g}, which is too large for {encoding}. {remedy}"
