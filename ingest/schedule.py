"""Dividing work into forward passes. Each computed position is a node, numbered across the passes.

Padded: prompts of like length, side by side. Packed: the prompts' prefix tree, laid out flat.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from actdb.ingest.attention import Pack, Tree
from actdb.ingest.work import Work
from actdb.store.encodings import NDArray


@dataclass(frozen=True)
class Batch:
    nodes: range
    inputs: dict[str, Any]
    pack: Pack | None = None


@dataclass(frozen=True)
class Schedule:
    node_of_token: NDArray
    n_nodes: int
    batches: Iterator[Batch]


def padded(work: Work, batch_tokens: int, device: torch.device, *, equal_lengths: bool = False) -> Schedule:
    """Length-sorted batches, padded on the right so that every position keeps its number."""
    lengths = np.diff(work.bounds)
    groups: list[list[int]] = []
    for i in np.argsort(-lengths, kind="stable"):
        width = lengths[groups[-1][0]] if groups else 0
        fits = groups and (len(groups[-1]) + 1) * width <= batch_tokens
        if fits and lengths[i] >= (width if equal_lengths else 0.8 * width - 4):
            groups[-1].append(i)
        else:
            groups.append([i])
    node_of_token = np.empty(len(work.token_ids), np.int64)
    batches, start = [], 0
    for group in groups:
        real = np.arange(lengths[group[0]]) < lengths[group, None]
        tokens = (work.bounds[group, None] + np.arange(real.shape[1]))[real]
        node_of_token[tokens] = start + np.flatnonzero(real)
        ids = np.zeros(real.shape, np.int64)
        ids[real] = work.token_ids[tokens]
        inputs = {"input_ids": ids, "attention_mask": real.astype(np.int64)}
        batches.append(
            Batch(
                range(start, start + ids.size),
                {k: torch.as_tensor(v, device=device) for k, v in inputs.items()},
            )
        )
        start += ids.size
    return Schedule(node_of_token, start, iter(batches))


def packed(work: Work, batch_tokens: int, device: torch.device) -> Schedule:
    """Each distinct prefix once, with no padding, and nothing after a prompt's last row."""
    needed = work.bounds[:-1].copy()
    np.maximum.at(needed, work.prompt_at(work.row_starts), work.row_stops)
    tree, node_of_token, token_of_node = _prefix_tree(work.token_ids, work.bounds[:-1], needed)
    n_nodes = len(token_of_node)
    cuts = np.linspace(0, n_nodes, -(-n_nodes // batch_tokens) + 1).astype(int)

    def batches() -> Iterator[Batch]:
        pack = None
        for start, stop in pairwise(cuts.tolist()):
            pack = Pack(tree, start, stop, device, pack)
            inputs = {
                "input_ids": work.token_ids[token_of_node[start:stop]],
                "position_ids": tree.depth[start:stop],
            }
            yield Batch(
                range(start, stop),
                {k: torch.as_tensor(v[None], device=device) for k, v in inputs.items()},
                pack,
            )

    return Schedule(node_of_token, n_nodes, batches())


def _prefix_tree(keys: NDArray, starts: NDArray, stops: NDArray) -> tuple[Tree, NDArray, NDArray]:
    """Number the distinct prefixes depth first. In sorted order, a prompt shares most with the one before."""
    prompts = [keys[start:stop] for start, stop in zip(starts, stops, strict=True)]
    node_of_token = np.full(len(keys), -1)
    token_of_node, depth, end = (np.empty(len(keys), np.int64) for _ in range(3))
    path = previous = np.empty(0, np.int64)
    n_nodes = 0
    for i in sorted(range(len(prompts)), key=lambda i: prompts[i].tobytes()):
        prompt = prompts[i]
        n_common = min(len(prompt), len(previous))
        differences = np.flatnonzero(prompt[:n_common] != previous[:n_common])
        shared = int(differences[0]) if len(differences) else n_common
        end[path[shared:]] = n_nodes
        new = np.arange(n_nodes, n_nodes + len(prompt) - shared)
        depth[new] = np.arange(shared, len(prompt))
        token_of_node[new] = starts[i] + depth[new]
        path, previous = np.concatenate([path[:shared], new]), prompt
        node_of_token[starts[i] : stops[i]] = path
        n_nodes += len(new)
    end[path] = n_nodes
    return Tree(depth[:n_nodes], end[:n_nodes]), node_of_token, token_of_node[:n_nodes]
