"""Dividing work into forward passes. Each position that is computed is a node, numbered across the passes.

A padded batch has prompts of like length side by side. A packed batch is a stretch of the prompts' prefix tree, laid
out flat in depth-first order, so one node may stand for the same token of many prompts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.ingest.engines.hf.forward.attention import Pack
from actdb.ingest.engines.hf.forward.prefixes import prefix_tree

# A prompt joins a padded batch if it is at least this share of the batch's width, less a few tokens.
_LEAST_FILL = 0.8
_SPARE_TOKENS = 4


@dataclass(frozen=True)
class Sequences:
    """Ranges of `token_ids`. Two share a node only as far as their `keys` agree."""

    token_ids: NDArray
    keys: NDArray
    starts: NDArray
    stops: NDArray
    needed: NDArray  # where the tokens that are read stop
    token_types: NDArray | None = None  # beside `token_ids`. Sequences that have them are never packed


@dataclass(frozen=True)
class Batch:
    nodes: range
    inputs: dict[str, Any]
    pack: Pack | None = None


@dataclass(frozen=True)
class Schedule:
    """The batches of some work. It can be run once."""

    node_of_token: NDArray  # -1 for a token that is not computed
    n_nodes: int
    batches: Iterator[Batch]  # each is sent to the device when it is asked for


class NodeIndex:
    """Finds which of some tokens lie in a batch."""

    def __init__(self, node_of_token: NDArray, tokens: NDArray) -> None:
        nodes = node_of_token[tokens]
        self._places = np.argsort(nodes, kind="stable")
        self._nodes = nodes[self._places]

    def within(self, batch: range) -> tuple[NDArray, NDArray]:
        """Their nodes, ascending and counted from the batch's first, and their places among the tokens."""
        found = slice(*self._nodes.searchsorted([batch.start, batch.stop]))
        return self._nodes[found] - batch.start, self._places[found]


def length_groups(lengths: NDArray, batch_tokens: int, *, equal_lengths: bool) -> list[list[int]]:
    """Batches that need little padding, each with its longest first."""
    groups: list[list[int]] = []
    for i in np.argsort(-lengths, kind="stable"):
        width = lengths[groups[-1][0]] if groups else 0
        fits = groups and (len(groups[-1]) + 1) * width <= batch_tokens
        if fits and lengths[i] >= (width if equal_lengths else _LEAST_FILL * width - _SPARE_TOKENS):
            groups[-1].append(i)
        else:
            groups.append([i])
    return groups


def padded(sequences: Sequences, batch_tokens: int, device: torch.device, *, equal_lengths: bool = False) -> Schedule:
    """Length-sorted batches, padded on the right so that every position keeps its number."""
    lengths = sequences.stops - sequences.starts
    node_of_token = np.full(len(sequences.token_ids), -1)
    layouts, start = [], 0
    for group in length_groups(lengths, batch_tokens, equal_lengths=equal_lengths):
        real = np.arange(lengths[group[0]]) < lengths[group, None]
        tokens = (sequences.starts[group, None] + np.arange(real.shape[1]))[real]
        node_of_token[tokens] = start + np.flatnonzero(real)
        inputs = {
            "input_ids": _side_by_side(sequences.token_ids[tokens], real),
            "attention_mask": real.astype(np.int64),
        }
        if sequences.token_types is not None:
            inputs["token_type_ids"] = _side_by_side(sequences.token_types[tokens], real)
        layouts.append((range(start, start + real.size), inputs))
        start += real.size
    batches = (Batch(nodes, _on(device, **inputs)) for nodes, inputs in layouts)
    return Schedule(node_of_token, start, batches)


def _side_by_side(values: NDArray, real: NDArray) -> NDArray:
    batch = np.zeros(real.shape, np.int64)
    batch[real] = values
    return batch


def packed(sequences: Sequences, batch_tokens: int, device: torch.device, *, flash: bool = False) -> Schedule:
    """Each distinct prefix once, with no padding, and nothing past what is needed."""
    assert sequences.token_types is None
    tree, node_of_token, token_of_node = prefix_tree(sequences.keys, sequences.starts, sequences.needed)
    n_nodes = len(token_of_node)
    cuts = np.linspace(0, n_nodes, math.ceil(n_nodes / batch_tokens) + 1).astype(int)

    def batches() -> Iterator[Batch]:
        pack = None
        for start, stop in pairwise(cuts.tolist()):
            pack = Pack(tree, start, stop, device, pack, flash=flash)
            ids, depths = sequences.token_ids[token_of_node[start:stop]], tree.depth[start:stop]
            yield Batch(range(start, stop), _on(device, input_ids=ids[None], position_ids=depths[None]), pack)

    return Schedule(node_of_token, n_nodes, batches())


def joined(first: Schedule, second: Schedule) -> Schedule:
    """One after the other. They are of different sequences among the same tokens."""
    n = first.n_nodes
    later = (replace(batch, nodes=range(batch.nodes.start + n, batch.nodes.stop + n)) for batch in second.batches)
    node_of_token = np.where(second.node_of_token < 0, first.node_of_token, second.node_of_token + n)
    return Schedule(node_of_token, n + second.n_nodes, chain(first.batches, later))


def _on(device: torch.device, **inputs: NDArray) -> dict[str, Any]:
    return {name: send(values, device) for name, values in inputs.items()}
