"""How values lie on disk. Zarr readers cannot open bfloat16, so its bits are stored as uint16.

An int8 row is its values, a byte each, and then a bfloat16 scale for each block of them. In memory such rows are opaque
bytes, on which NumPy does no arithmetic, so they cannot be taken for numbers: `decode` gives their values.
"""

import math
from typing import Any

import numpy as np

from actdb._util.arrays import NDArray

# The encodings that hold plain floats, which are also the types that a model can compute in.
DISK_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<u2"),
}
ENCODINGS = (*DISK_TYPES, "int8")
PACKED = np.dtype("V1")
# Rounding moves a value by up to 1/254 of its block's largest, and so a block by up to sqrt(24)/254 of its norm: 1.93%.
# Blocks of 32 could be off by 2.2%, and those of 16 would take 56% of the bytes of 16 bits.
BLOCK_VALUES = 24
SCALE_BYTES = 2
INT8_ERROR = 0.02  # no row is off by more than this share of its norm

_BFLOAT16_NAN = 0x7FC0
# Plain Zarr readers fill a missing chunk in silence; with NaN they at least cannot mistake it for data.
# A scale whose two bytes are -1 is a NaN too.
FILL_VALUES: dict[str, float] = {"float32": math.nan, "float16": math.nan, "bfloat16": _BFLOAT16_NAN, "int8": -1}


def chunk_type(encoding: str) -> np.dtype[Any]:
    """The type of stored rows in memory."""
    return PACKED if encoding == "int8" else DISK_TYPES[encoding]


def zarr_type(encoding: str) -> np.dtype[Any]:
    return np.dtype(np.int8) if encoding == "int8" else DISK_TYPES[encoding]


def n_columns(encoding: str, width: int) -> int:
    """The length of a stored row."""
    return width + SCALE_BYTES * math.ceil(width / BLOCK_VALUES) if encoding == "int8" else width


def row_bytes(encoding: str, width: int) -> int:
    return n_columns(encoding, width) * chunk_type(encoding).itemsize


def int8_width(n_bytes: int) -> int:
    """The number of values in an int8 row of this length."""
    return n_bytes - SCALE_BYTES * math.ceil(n_bytes / (BLOCK_VALUES + SCALE_BYTES))


def width_of(stored: NDArray) -> int:
    """The number of values in each of some stored rows."""
    return int8_width(stored.shape[1]) if stored.dtype == PACKED else int(stored.shape[1])


def decode(values: NDArray, encoding: str) -> NDArray:
    """Stored rows as float32, which holds every encoding exactly."""
    if encoding == "int8":
        width = width_of(values)
        scales = decode(np.ascontiguousarray(values[:, width:]).view("<u2"), "bfloat16")
        return np.asarray(values[:, :width].view(np.int8) * scales.repeat(BLOCK_VALUES, axis=1)[:, :width])
    if encoding == "bfloat16":  # which is the upper half of a float32
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)
