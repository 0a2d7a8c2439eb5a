"""Matrix products in float32 on a CPU, by oneDNN.

Torch's own choice, MKL, leaves AVX-512 unused on AMD's processors, and rearranges the weights in every call.
"""

from typing import Any

import torch
from torch import Tensor

PAYS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and torch.backends.mkldnn.is_available()


def packed(weight: Tensor, usual_rows: int) -> Any:
    """A copy of [outputs, inputs], in the order that `linear` reads fastest."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), usual_rows)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
