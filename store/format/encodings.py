"""How values lie on disk. Zarr readers cannot open bfloat16, so its bits are stored as uint16."""

from typing import Any

import numpy as np

from actdb._util.arrays import NDArray

DISK_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<u2"),
}
_BFLOAT16_NAN = 0x7FC0
# Plain Zarr readers fill a missing chunk in silence; with NaN they at least cannot mistake it for data.
FILL_VALUES: dict[str, float] = {"float32": float("nan"), "float16": float("nan"), "bfloat16": _BFLOAT16_NAN}


def decode(values: NDArray, encoding: str) -> NDArray:
    """Stored values as float32."""
    if encoding == "bfloat16":  # which is the upper half of a float32
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def row_bytes(encoding: str, width: int) -> int:
    return width * DISK_TYPES[encoding].itemsize
