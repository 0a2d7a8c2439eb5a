"""Linear layers in float32 on a CPU, where they are most of a pass's time."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from actdb._util import onednn

_LEAST_ROWS = 32
_HASHED_VALUES = 64
_MOST_DISTINCT = 0.75  # of the rows, for leaving out the repeats to pay
_USUAL_ROWS = 1024
_MOST_PACKED_BYTES = 1 << 30


def products(modules: list[nn.Module]) -> dict[nn.Module, "Product"]:
    """A forward for each linear layer among these. Their weights must not change while it is in use."""
    linear: list[Any] = [module for module in modules if type(module) in (nn.Linear, Conv1D)]
    linear = [module for module in linear if _is_plain(module.weight)]
    totals = np.cumsum([module.weight.nbytes for module in linear])
    return {m: Product(m, keeps_copy=total <= _MOST_PACKED_BYTES) for m, total in zip(linear, totals, strict=True)}


def _is_plain(weight: Tensor) -> bool:
    """A quantiser may put a subclass here, which says that it is float32 and holds something else."""
    return type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32


class Product:
    def __init__(self, module: Any, *, keeps_copy: bool) -> None:
        self._module, self._keeps_copy = module, keeps_copy

    def __call__(self, x: Tensor) -> Any:
        if x.requires_grad and torch.is_grad_enabled():
            return _WithGradient.apply(x, self)  # type: ignore[no-untyped-call]
        rows = x.detach().reshape(-1, x.shape[-1])
        if len(rows) < _LEAST_ROWS or x.dtype != torch.float32:
            return type(self._module).forward(self._module, x)
        # Rows repeat where a first block sees one token twice, and where a sweep's variants have yet to differ.
        # A cheap hash of each row's start finds the likely repeats, and `equal` then makes sure of them.
        keys = rows[:, :_HASHED_VALUES].view(torch.int32).sum(1).numpy()
        first, inverse = map(torch.from_numpy, np.unique(keys, return_index=True, return_inverse=True)[1:])
        if len(first) <= _MOST_DISTINCT * len(rows) and torch.equal(rows.index_select(0, first[inverse]), rows):
            out = self._multiply(rows.index_select(0, first)).index_select(0, inverse)
        else:
            out = self._multiply(rows)
        return out.view(*x.shape[:-1], -1)

    def _multiply(self, rows: Tensor) -> Any:
        if not onednn.PAYS:
            return type(self._module).forward(self._module, rows)
        return onednn.linear(rows, self._weight, self._module.bias)

    def backward(self, gradient: Tensor) -> Any:
        """From a gradient by the outputs, that by the inputs. The weights get none."""
        if not onednn.PAYS or gradient.dtype != torch.float32:
            return gradient @ self._matrix.to(gradient.dtype)
        return onednn.linear(gradient.contiguous(), self._matrix.T, None)

    @property
    def _matrix(self) -> Any:
        """[outputs, inputs]."""
        return self._module.weight if isinstance(self._module, nn.Linear) else self._module.weight.T

    @cached_property
    def _weight(self) -> Any:
        return onednn.packed(self._matrix, _USUAL_ROWS) if self._keeps_copy else self._matrix


class _WithGradient(torch.autograd.Function):
    """oneDNN's product has no gradient of its own."""

    @staticmethod
    def forward(context: Any, x: Tensor, product: Product) -> Any:
        context.product = product
        return product(x).detach()  # no view, since autograd would forbid the model to change that in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.product.backward(gradient), None
