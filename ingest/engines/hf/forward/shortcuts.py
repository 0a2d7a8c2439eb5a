"""Faster kernels for some modules, which compute the same function up to rounding. Weights get no gradients."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, rms_norm
from transformers.activations import FastGELUActivation, NewGELUActivation

from actdb.ingest.engines.products import products
from actdb.ingest.models.hooks import running_instead

ACTIVATIONS, NORMS, PRODUCTS = "fused activations", "fused norms", "oneDNN"
Forward = Callable[..., Any]
_SPELT_OUT_GELUS = (NewGELUActivation, FastGELUActivation)
_GELU = partial(gelu, approximate="tanh")


class Shortcuts:
    """Subclasses, and modules whose forward someone else has replaced, are left alone."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        modules = [module for module in model.modules() if "forward" not in vars(module)]
        found: dict[str, Mapping[nn.Module, Forward]] = {
            ACTIVATIONS: {module: _GELU for module in modules if type(module) in _SPELT_OUT_GELUS},
            NORMS: {module: partial(_norm, module) for module in _plain_norms(modules)},
            PRODUCTS: products(modules),
        }
        self.kinds = {kind: forwards for kind, forwards in found.items() if forwards}

    def fuses(self, path: str) -> bool:
        return self._model.get_submodule(path) in self.kinds.get(ACTIVATIONS, ())

    @contextmanager
    def taken(self, kinds: Collection[str]) -> Iterator[None]:
        with ExitStack() as stack:
            for kind in self.kinds.keys() & kinds:
                for module, forward in self.kinds[kind].items():
                    stack.enter_context(running_instead(module, forward))
            yield


def _plain_norms(modules: list[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if type(module).__name__.endswith("RMSNorm") and _is_plain_norm(module)]


def _norm(module: Any, x: Tensor) -> Any:
    if x.dtype != module.weight.dtype:
        return type(module).forward(module, x)
    return rms_norm(x, module.weight.shape, module.weight, module.variance_epsilon)


@torch.inference_mode()
def _is_plain_norm(module: Any) -> bool:
    """Each family has a class of its own, and some add one to the weight, or take a gate. Only CUDA fuses it."""
    weight = getattr(module, "weight", None)
    is_unary = type(module).forward.__code__.co_argcount == 2
    if weight is None or not (
        weight.is_cuda and weight.dim() == 1 and is_unary and hasattr(module, "variance_epsilon")
    ):
        return False
    # Lopsided, so that a norm which centres or works in groups shows. The second row is small enough for epsilon to.
    row = torch.linspace(-1, 3, len(weight), device=weight.device)
    x = torch.stack([row, row * module.variance_epsilon**0.5])[None].to(weight.dtype)
    found, expected, limits = _norm(module, x), module.forward(x), torch.finfo(x.dtype)
    return found.dtype == expected.dtype and torch.allclose(found, expected, 4 * limits.eps, limits.tiny)
