"""One score for an example. Every pool is a weighted sum of its rows' scores, so each row has a share of the result.

Only the rows' outputs are laid side by side and padded, which are few numbers. The rows themselves never are.
"""

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.devices import send
from actdb.readouts.pools import Pool

_SPARE_PLACES = 1024  # of padding, below which it costs less than another tile would


def shares(pool: Pool, outputs: Tensor, is_real: Tensor, *, soft: bool = False) -> Tensor:
    """What each row adds to its example's scores: [examples, ..., scores, rows].

    `outputs` is [examples, ..., outputs, rows], and `is_real` [examples, rows], with the padding at the end.
    With `soft`, a pool that picks the largest weighs all by a softmax instead, which gives every row a gradient.
    """
    is_real = is_real.view(len(is_real), *[1] * (outputs.dim() - 2), -1)
    if pool.n_heads:
        values, keys = outputs.split([outputs.shape[-2] - pool.n_heads, pool.n_heads], -2)
        weights = keys.masked_fill(~is_real, -torch.inf).softmax(-1)
        by_head: Tensor = torch.unflatten(values, -2, (pool.n_heads, -1)) * weights.unsqueeze(-2)
        return by_head.sum(-3)
    if pool.kind == "softmax":
        return outputs * (outputs / pool.size).masked_fill(~is_real, -torch.inf).softmax(-1)
    return outputs * _weights(pool, outputs.detach(), is_real, soft)


def _weights(pool: Pool, scores: Tensor, is_real: Tensor, soft: bool) -> Tensor:
    lengths = is_real.sum(-1, keepdim=True)
    places = torch.arange(scores.shape[-1], device=scores.device)
    if pool.kind == "mean":
        return is_real.to(scores.dtype) / lengths
    if pool.kind == "last":
        return (places == lengths - 1).to(scores.dtype)
    size = min(int(pool.size), len(places))
    n_taken = lengths.clamp(max=size)  # a shorter example takes its whole mean
    if pool.kind == "rolling":
        return _best_window(scores * is_real, size, places <= lengths - n_taken, soft) * is_real / n_taken
    scores = scores.masked_fill(~is_real, -torch.inf)
    if soft:
        return scores.softmax(-1)
    best = scores.topk(size, sorted=False).indices if size > 1 else scores.argmax(-1, keepdim=True)
    return torch.zeros_like(scores).scatter_(-1, best, 1.0) * is_real / n_taken


def _best_window(scores: Tensor, size: int, may_start: Tensor, soft: bool) -> Tensor:
    """1 for the rows of the window whose sum is largest."""
    # A running sum in float32 would lose a window's digits far into a long example.
    totals = torch.nn.functional.pad(scores.double(), (1, size - 1)).cumsum(-1)
    means = ((totals[..., size:] - totals[..., :-size]) / size).masked_fill(~may_start, -torch.inf)
    starts = means.softmax(-1) if soft else torch.zeros_like(means).scatter_(-1, means.argmax(-1, keepdim=True), 1.0)
    begun = torch.nn.functional.pad(starts, (size, 0)).cumsum(-1)
    return (begun[..., size:] - begun[..., :-size]).to(scores.dtype)


def side_by_side(outputs: Tensor, lengths: NDArray) -> tuple[Tensor, Tensor]:
    """What `shares` takes, from the outputs [rows, ...] of examples that lie end to end."""
    is_real = np.arange(lengths.max()) < lengths[:, None]
    if not is_real.all():
        places = send(np.flatnonzero(is_real), outputs.device)
        outputs = outputs.new_zeros(is_real.size, *outputs.shape[1:]).index_copy_(0, places, outputs)
    return outputs.unflatten(0, is_real.shape).movedim(1, -1), send(is_real, outputs.device)


def like_lengths(lengths: NDArray, most_rows: int) -> list[NDArray]:
    """Examples in tiles of at most `most_rows`, or of one example, that padding makes at most twice as large."""
    order = np.argsort(-lengths, kind="stable")
    ends = lengths[order].cumsum()
    tiles, start = [], 0
    while start < len(order):
        before = ends[start - 1] if start else 0
        n_rows = ends[start : max(start + 1, ends.searchsorted(before + most_rows, "right"))] - before
        n_places = np.arange(1, len(n_rows) + 1) * n_rows[0]
        stop = start + int(np.logical_and.accumulate(n_places <= 2 * n_rows + _SPARE_PLACES).sum())
        tiles.append(order[start:stop])
        start = stop
    return tiles


def pooled(pool: Pool, outputs: Tensor, lengths: NDArray) -> Tensor:
    """[examples, scores], from the outputs [rows, outputs] of one or more examples that lie end to end."""
    ends, tiles, found = lengths.cumsum(), like_lengths(lengths, len(outputs)), []
    for tile in tiles:
        rows, _ = expand_ranges(ends[tile] - lengths[tile], ends[tile])
        own = outputs.index_select(0, send(rows, outputs.device))
        found.append(shares(pool, *side_by_side(own, lengths[tile])).sum(-1))
    return torch.cat(found).index_select(0, send(np.concatenate(tiles).argsort(), outputs.device))
