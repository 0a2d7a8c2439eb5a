"""Symmetric matrix products, at about half the work."""

from itertools import pairwise

import numpy as np
from torch import Tensor

# More blocks skip more of the lower triangle, but small ones multiply slowly.
_MAX_BLOCKS = 8
_MIN_BLOCK_WIDTH = 128


def add_upper_product(product: Tensor, rows: Tensor) -> None:
    """Add rows.T @ rows, but only the blocks on and above the diagonal: about half the work."""
    for block in _blocks(len(product)):
        product[block, block.start :].addmm_(rows[:, block].T, rows[:, block.start :])


def mirror_upper(product: Tensor) -> Tensor:
    """Fill in, in place, the blocks that `add_upper_product` left out."""
    for block in _blocks(len(product)):
        product[block.stop :, block] = product[block, block.stop :].T
    return product


def _blocks(width: int) -> list[slice]:
    n_blocks = min(_MAX_BLOCKS, max(1, width // _MIN_BLOCK_WIDTH))
    cuts = np.linspace(0, width, n_blocks + 1).astype(int)
    return [slice(start, stop) for start, stop in pairwise(cuts.tolist())]
