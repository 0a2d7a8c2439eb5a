"""Measuring rounding: the distance between two results, and a 16-bit model run in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from actdb._util.devices import with_float64

_PRODUCTS = {"linear", "addmm", "matmul", "conv1d"}
_IN_PLACE_OPERATORS = {"__setitem__", "__set__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def row_errors(found: Tensor, expected: Tensor) -> Tensor:
    """The relative error of each row. One that overflowed in `expected` tells nothing, and counts as 0."""
    # Below its smallest normal number a type loses digits, so rows that small are not held to a relative error.
    least = torch.finfo(expected.dtype).tiny * expected.shape[1] ** 0.5
    found, expected = with_float64(found).double(), with_float64(expected).double()
    errors: Tensor = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(least)
    return torch.where(expected.isfinite().all(dim=1), errors.nan_to_num(torch.inf, torch.inf), 0)


class InFloat32(TorchFunctionMode):
    """Within this, a 16-bit model computes in float32. Each weight is widened as it is used, so no copy is held."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "embedding":
            return func(*args, **kwargs).float()
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        has_float32 = any(isinstance(one, Tensor) and one.dtype == torch.float32 for one in (*args, *kwargs.values()))
        if is_in_place or not (has_float32 or name in _PRODUCTS):
            return func(*args, **kwargs)
        return func(*map(_widened, args), **{key: _widened(value) for key, value in kwargs.items()})


def _widened(value: Any) -> Any:
    is_16_bit = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if is_16_bit else value
