"""NumPy helpers that every layer uses."""

from collections.abc import Sequence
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


def as_ranges(numbers: Sequence[int]) -> str:
    """(0, 1, 2, 5) gives "0-2,5". Recipes hold this text, so it must not change."""
    groups = np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1) if numbers else []
    return ",".join(f"{group[0]}-{group[-1]}" if len(group) > 1 else str(group[0]) for group in groups)
