"""A whole pack's attention in one kernel, on a GPU in 16 bits. Each branch is a sequence whose keys are its path."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.devices import send

_MOST_KEYS_PER_NODE = 16  # beyond this, copying the shared keys for each branch costs more than masks do
_MOST_BRANCHES = 65_535  # CUDA's limit on that side of a grid


@dataclass(frozen=True)
class Branches:
    """A branch is a run of nodes, each the child of the one before. Its keys go from the root to its tip."""

    keys: Tensor  # the nodes whose keys each branch sees, end to end
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int

    @classmethod
    def of(cls, depth: NDArray, n_inherited: int, device: torch.device) -> Self | None:
        """`depth` is of the inherited nodes and then the pack's own, depth first. None where this would not pay."""
        own = depth[n_inherited:]
        bounds = np.concatenate([[0], np.flatnonzero(np.diff(own) != 1) + 1, [len(own)]])
        tips = n_inherited + bounds[1:] - 1
        lengths = depth[tips] + 1
        if lengths.sum() > _MOST_KEYS_PER_NODE * len(depth) or len(tips) > _MOST_BRANCHES:
            return None
        # A node's ancestor at some depth is the latest node of that depth before it. With each node coded as
        # depth * n + index, one search of the sorted codes finds that ancestor.
        by_depth = np.sort(depth * len(depth) + np.arange(len(depth)))
        wanted, branch = expand_ranges(np.zeros_like(lengths), lengths)
        keys = by_depth[by_depth.searchsorted(wanted * len(depth) + tips[branch], "right") - 1] % len(depth)
        query_bounds = send(bounds.astype(np.int32), device)
        key_bounds = send(np.append(0, lengths.cumsum()).astype(np.int32), device)
        # Told of single queries, the kernel takes another path, which the self-check would not have tried.
        most_queries, most_keys = (max(2, int(sizes.max())) for sizes in (np.diff(bounds), lengths))
        return cls(send(keys, device), query_bounds, key_bounds, most_queries, most_keys)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """[1, heads, nodes, size] in, [1, nodes, heads, size] out."""
        keys, *bounds = (tensor.to(query.device) for tensor in (self.keys, self.query_bounds, self.key_bounds))
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        # Torch's public wrapper takes other arguments in each release. This causal mask ends at the last key.
        out: Tensor = torch.ops.aten._flash_attention_forward(
            query, key[keys], value[keys], *bounds, self.most_queries, self.most_keys, 0.0, True, False, scale=scale
        )[0]
        return out[None]


def has_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not query.is_cuda or query.shape[3] % 8:
        return False
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, query.shape[1] != key.shape[1]))
