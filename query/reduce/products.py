"""Symmetric matrix products, at about half the work."""

from itertools import pairwise

import numpy as np
from torch import Tensor


def add_upper_product(product: Tensor, rows: Tensor) -> None:
    """Add rows.T @ rows, but only the blocks on and above the diagonal: about half the work."""
    for block in _blocks(len(product)):
        product[block, block.start :].addmm_(rows[:, block].T, rows[:, block.start :])


def mirror_upper(product: Tensor) -> Tensor:
    for block in _blocks(len(product)):
        product[block.stop :, block] = product[block, block.stop :].T
    return product


def _blocks(width: int) -> list[slice]:
    cuts = np.linspace(0, width, min(8, max(1, width // 128)) + 1).astype(int)
    return [slice(start, stop) for start, stop in pairwise(cuts.tolist())]
