"""The residual stream's own check: what enters a block, plus its two branches, is what leaves it."""

import torch
from torch import Tensor

from actdb._util.devices import with_float64

BRANCH_SITES = ("attn_out", "mlp_out")
BLOCK_SITES = ("resid_pre", *BRANCH_SITES, "resid_post")
_ROUNDINGS = 8


def adds_up(rows: list[Tensor]) -> bool:
    """Whether the last is the sum of the others, token by token, up to rounding."""
    terms, total = with_float64(torch.stack(rows[:-1])).double(), with_float64(rows[-1]).double()
    allowed = _ROUNDINGS * torch.finfo(rows[-1].dtype).eps * terms.norm(dim=2).sum(0)
    return not ((terms.sum(0) - total).norm(dim=1) > allowed).any()
