"""Float32 matrix products through oneDNN. Torch's own choice, MKL, leaves AVX-512 unused on AMD's processors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from actdb.ingest.hooks import running_instead

_PAYS = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_LEAST_ROWS = 32


@contextmanager
def faster_products(model: nn.Module) -> Iterator[None]:
    """For inference only. Subclasses, and modules whose forward someone else has replaced, are left alone."""
    with ExitStack() as stack:
        for module in model.modules() if _PAYS else ():
            is_plain = type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)
            if is_plain and module.weight.is_cpu and module.weight.dtype == torch.float32:
                stack.enter_context(running_instead(module, partial(_linear, module)))
        yield


def _linear(module: Any, x: Tensor) -> Any:
    if x.numel() < _LEAST_ROWS * x.shape[-1]:
        return type(module).forward(module, x)
    weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
    return torch.ops.mkldnn._linear_pointwise(x, weight, module.bias, "none", [], "")
