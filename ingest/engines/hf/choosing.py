"""Drawing each reply's next token, from random numbers that are its own and so do not depend on its batch.

A token wins a race: each chance is divided by an exponential number, and the largest result is drawn. Rounding then
changes a draw only if two are nearly level. One uniform number against the running sum of the chances would be far
more brittle, since rounding moves the edges of all the many unlikely tokens. So that a step needs few random numbers,
there are two races: among blocks of the vocabulary, and then within the block that won.
"""

import math

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.ingest.options import Sampling

_FIRST_CANDIDATES = 64  # on a CPU, where sorting the whole vocabulary would cost as much as the model
_GROWTH = 16


class Chooser:
    """For the replies of one batch."""

    def __init__(self, sampling: Sampling, prompt_ids: NDArray, samples: NDArray) -> None:
        self._sampling = sampling
        pairs = zip(prompt_ids.tolist(), samples.tolist(), strict=True)
        self._generators = [np.random.default_rng(sampling.seed_of(*pair)) for pair in pairs]

    def choose(self, logits: Tensor, largest: Tensor, replies: NDArray) -> Tensor:
        """A token for each of these replies. It overwrites their logits, whose maxima are `largest`."""
        n_replies, n_tokens = logits.shape
        size = math.isqrt(n_tokens - 1) + 1
        chances = logits.new_zeros(n_replies, size * size)
        torch.exp(logits.sub_(largest[:, None]).div_(self._sampling.temperature), out=chances[:, :n_tokens])
        if self._sampling.top_p < 1:
            chances.masked_fill_(chances < least_kept(chances, self._sampling.top_p)[:, None], 0)
        uniform = np.stack([self._generators[i].random((2, size)) for i in replies.tolist()])
        # Above 0 and below infinity, so that a token with no chance never wins.
        waits = send(-np.log(uniform.clip(1e-30)).astype(np.float32), logits.device)
        blocks = chances.view(n_replies, size, size)
        block = (blocks.sum(2) / waits[:, 0]).argmax(1)
        within = (blocks[torch.arange(n_replies, device=logits.device), block] / waits[:, 1]).argmax(1)
        return (block * size + within).clamp_(max=n_tokens - 1)  # only NaN, which is reported, could go past


def least_kept(chances: Tensor, top_p: float, n_candidates: int = _FIRST_CANDIDATES) -> Tensor:
    """The chance of the last token among the fewest likeliest ones that hold `top_p` of each line's sum."""
    is_all = not chances.is_cpu or n_candidates * _GROWTH > chances.shape[1]
    best = chances.sort(descending=True).values if is_all else chances.topk(n_candidates).values
    n_short = (best.cumsum(1) < top_p * chances.sum(1, keepdim=True)).sum(1, keepdim=True)
    least = best.take_along_dim(n_short.clamp(max=best.shape[1] - 1), 1)[:, 0]
    if not is_all and (is_open := n_short[:, 0] == n_candidates).any():
        least[is_open] = least_kept(chances[is_open], top_p, n_candidates * _GROWTH)
    return least
