"""Finding the prefixes that prompts share."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from actdb._util.arrays import NDArray, expand_ranges


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order: j is i or an ancestor of i exactly when j <= i < end[j].

    The prompts "a b c" and "a d" give the nodes a, b, c, d, with depths 0, 1, 2, 1 and ends 4, 3, 3, 4.
    """

    depth: NDArray  # a node's position in its prompts
    end: NDArray  # one past its last descendant


def prefix_tree(keys: NDArray, starts: NDArray, stops: NDArray) -> tuple[Tree, NDArray, NDArray]:
    """A node for each distinct prefix of these spans. Also gives each token's node, and one token of each node."""
    starts, stops, shared = _sorted(keys, starts, stops)
    token_of_node, owners = expand_ranges(starts + shared, stops)
    node_of_token = np.full(len(keys), -1)
    node_of_token[token_of_node] = np.arange(len(token_of_node))
    sharing = np.flatnonzero(shared)
    for start, before, n in np.stack([starts[sharing], starts[sharing - 1], shared[sharing]], 1).tolist():
        node_of_token[start : start + n] = node_of_token[before : before + n]
    # What a prompt does not share with the next one has no descendants after that prompt's own nodes.
    closed, closers = expand_ranges(starts + np.roll(shared, -1), stops)
    end = np.empty(len(token_of_node), np.int64)
    end[node_of_token[closed]] = (stops - starts - shared).cumsum()[closers]
    return Tree(token_of_node - starts[owners], end), node_of_token, token_of_node


def count_prefixes(keys: NDArray, starts: NDArray, stops: NDArray) -> int:
    starts, stops, shared = _sorted(keys, starts, stops)
    return int((stops - starts - shared).sum())


def _sorted(keys: NDArray, starts: NDArray, stops: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """The spans in the order of their keys, where each shares most with the one before; and how much that is."""
    size = 4 if keys.max(initial=0) < 1 << 32 else 8
    raw = keys.astype(f">u{size}").tobytes()  # big-endian, so that the bytes sort as the numbers do
    prompts = [raw[start:stop] for start, stop in zip((size * starts).tolist(), (size * stops).tolist(), strict=True)]
    order = sorted(range(len(prompts)), key=prompts.__getitem__)
    shared = np.zeros(len(order), np.int64)
    shared[1:] = [_n_common_bytes(prompts[i], prompts[j]) // size for i, j in pairwise(order)]
    return starts[order], stops[order], shared


def _n_common_bytes(one: bytes, other: bytes) -> int:
    """By bisection, since comparing bytes costs almost nothing beside a step of Python."""
    if one[:4] != other[:4]:
        return 0
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one[low:middle] == other[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
