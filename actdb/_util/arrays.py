"""NumPy helpers that every layer uses."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

NDArray: TypeAlias = npt.NDArray[Any]


def expand_ranges(starts: NDArray, stops: NDArray) -> tuple[NDArray, NDArray]:
    """Every index in the ranges, in order, and the number of the range that each lies in.

    expand_ranges([5, 0], [7, 1]) gives [5, 6, 0] and [0, 0, 1].
    """
    lengths = stops - starts
    owner = np.repeat(np.arange(len(starts)), lengths)
    return np.arange(len(owner)) + (starts - lengths.cumsum() + lengths)[owner], owner
