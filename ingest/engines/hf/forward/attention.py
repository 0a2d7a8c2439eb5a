"""Attention over a prefix tree, plugged into transformers' attention interface.

A node attends to itself and its ancestors. Queries go in small blocks, each against its own nodes and
their ancestors, so the cost does not grow with the size of the pack. The keys and values of ancestors
pass from one pack to the next, so no node is computed twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.errors import first_line
from actdb._util.settings import shared_by_threads
from actdb.ingest.engines.hf.forward.flash import Branches, has_kernel
from actdb.ingest.engines.hf.forward.prefixes import Tree
from actdb.ingest.engines.memory import is_out_of_memory

_IMPLEMENTATION = "actdb_tree"
_UNSUPPORTED = ("softcap", "s_aux", "sinks", "position_bias", "alibi")
_current: ContextVar["Pack | OneTokenEach"] = ContextVar("pack")


class CannotPack(Exception):
    """The model's attention does something that a pack does not."""


@dataclass(frozen=True)
class _QueryBlock:
    """One call of the attention kernel."""

    queries: slice
    keys: slice | Tensor
    mask: Tensor | None  # None: one chain from the root, which is plain causal attention


class Pack:
    """The nodes from `start` to `stop` of a tree, as one forward pass."""

    def __init__(
        self, tree: Tree, start: int, stop: int, device: torch.device, before: "Pack | None", *, flash: bool
    ) -> None:
        self._flash = flash
        # The ancestors that lie in earlier packs. Their keys and values come from the pack before, layer by layer.
        inherited = before.passed_on if before else np.empty(0, np.int64)
        self._inherited_states: list[tuple[Tensor, Tensor]] = before.states if before and len(inherited) else []
        self._tree, self._device, self._n_inherited = tree, device, len(inherited)
        self._nodes = np.concatenate([inherited, np.arange(start, stop)])
        # The nodes that have descendants in later packs, and so are passed on in turn.
        goes_on = np.flatnonzero(tree.end[self._nodes] > stop)
        self.passed_on: NDArray = self._nodes[goes_on]
        self._passed_on = send(goes_on, device)
        self.states: list[tuple[Tensor, Tensor]] = []  # their keys and values at each layer

    @cached_property
    def _blocks(self) -> list[_QueryBlock]:
        nodes, end = self._nodes, self._tree.end[self._nodes]
        cuts = _cuts(self._tree.depth[nodes[self._n_inherited :]], self._device)
        return [_block(nodes, end, self._n_inherited, start, stop, self._device) for start, stop in cuts]

    @cached_property
    def _branches(self) -> Branches | None:
        return Branches.of(self._tree.depth[self._nodes], self._n_inherited, self._device)

    @property
    def key_tree(self) -> Tree:
        """The keys of `with_inherited`, as a tree of their own. The pack's own nodes come last."""
        return Tree(self._tree.depth[self._nodes], self._nodes.searchsorted(self._tree.end[self._nodes]))

    def with_inherited(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """All keys and values of the layer that is about to attend."""
        if not self._inherited_states:
            return key, value
        old_key, old_value = self._inherited_states[0]
        return torch.cat([old_key, key], 2), torch.cat([old_value, value], 2)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[1, heads, nodes, size] in, [1, nodes, heads, size] out."""
        key, value = self.with_inherited(key, value)
        del self._inherited_states[:1]
        self.states.append((_take(key, self._passed_on), _take(value, self._passed_on)))
        if self._flash and has_kernel(query, key, value) and self._branches:
            try:
                return self._branches.attend(query, key, value, scale)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                raise CannotPack(f"torch's kernel refuses: {first_line(error)}") from error
        groups = query.shape[1] // key.shape[1]
        if groups > 1 and query.is_cuda:  # CUDA's masked kernel has no grouped-query form
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        out = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
        for block in self._blocks:
            out[:, block.queries] = scaled_dot_product_attention(
                query[:, :, block.queries],
                _take(key, block.keys),
                _take(value, block.keys),
                attn_mask=None if block.mask is None else block.mask.to(query.device),
                is_causal=block.mask is None,
                scale=scale,
                enable_gqa=query.shape[1] != key.shape[1],
            ).transpose(1, 2)
        return out


@dataclass(frozen=True)
class OneTokenEach:
    """Attention for a step of decoding, in place of a pack. `is_real` is [sequences, keys].

    Given a mask, transformers copies all keys and values for each query head that shares them. Here those heads are
    the queries of one call.
    """

    is_real: Tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        grouped = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        mask = self.is_real[:, None, None].to(query.device)
        out = scaled_dot_product_attention(grouped, key, value, attn_mask=mask, scale=scale)
        return out.reshape(len(query), 1, query.shape[1], -1)


def _take(states: Tensor, keys: slice | Tensor) -> Tensor:
    return states[:, :, keys] if isinstance(keys, slice) else states.index_select(2, keys.to(states.device))


def _cuts(depth: NDArray, device: torch.device) -> Iterator[tuple[int, int]]:
    """Cut a pack into blocks where branches begin: short branches together, a long one alone."""
    size = 64 if device.type == "cpu" else 512  # a GPU wants few, large kernels
    branches = np.append(np.flatnonzero(np.diff(depth) != 1) + 1, len(depth))
    first = 0
    while first < len(depth):
        nearest = branches.searchsorted(first, "right")
        last = int(branches[max(nearest, branches.searchsorted(first + size, "right") - 1)])
        if depth[first] > 0:
            last = min(last, first + 4 * size)  # a masked block pays for its whole rectangle
        yield first, last
        first = last


def _block(nodes: NDArray, end: NDArray, offset: int, start: int, stop: int, device: torch.device) -> _QueryBlock:
    """The keys and the mask for the pack's own nodes from `start` to `stop`. `offset` nodes are inherited."""
    own = np.arange(offset + start, offset + stop)
    # In depth-first order, any earlier node that the block attends to is an ancestor of the block's first node.
    ancestors = np.flatnonzero(end[: own[0]] > nodes[own[0]])
    if not len(ancestors) and (end[own] > nodes[own[-1]]).all():
        return _QueryBlock(slice(start, stop), slice(own[0], own[-1] + 1), None)
    keys = np.concatenate([ancestors, own])
    queries = nodes[own, None]
    mask = send((nodes[keys] <= queries) & (queries < end[keys]), device)
    adjacent = keys[-1] - keys[0] + 1 == len(keys)
    return _QueryBlock(
        slice(start, stop),
        slice(keys[0], keys[-1] + 1) if adjacent else send(keys, device),
        mask,
    )


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls in place of its own attention, within `attending`."""
    unsupported = [name for name in _UNSUPPORTED if options.get(name) is not None]
    if unsupported or attention_mask is not None or not getattr(module, "is_causal", True):
        raise CannotPack(f"its attention uses {unsupported[0] if unsupported else 'a mask of its own'}")
    return _current.get().attend(query, key, value, options.get("scaling")), None


@cache
def _register() -> None:
    transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)


@contextmanager
def attending(model: Any, pack: Pack | OneTokenEach | None) -> Iterator[None]:
    """Have the model attend within a pack, or leave it as it is."""
    if pack is None:
        yield
        return
    _register()
    config = model.config.get_text_config()
    usual, token = config._attn_implementation, _current.set(pack)
    config._attn_implementation = _IMPLEMENTATION
    try:
        yield
    finally:
        config._attn_implementation = usual
        _current.reset(token)


@shared_by_threads
@contextmanager
def without_cudnn() -> Iterator[None]:
    """Torch prefers cuDNN's attention on some GPUs. That plans anew for each shape, and few of our shapes repeat."""
    usual = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(usual)
