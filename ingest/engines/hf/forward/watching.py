"""Seeing what an attention module hands to its kernel: the queries and keys after any norm and rotation."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import transformers
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_IMPLEMENTATION = "actdb_watched"


@dataclass(frozen=True)
class Call:
    """One call of transformers' attention interface. The first three are [sequences, heads, tokens, size]."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    options: dict[str, Any]
    is_causal: bool  # which counts only where there is no mask


# Is shown a call before the kernel runs, and its result is shown the output: [sequences, tokens, heads, size].
Watch = Callable[[Call], Callable[[Tensor], None]]


@contextmanager
def watching(attention: nn.Module, watch: Watch) -> Iterator[None]:
    """The module gets a config of its own, which names our function. That passes each call on to the usual kernel."""
    _register()
    usual: dict[Any, Any] = {module: module.config for module in attention.modules() if hasattr(module, "config")}
    try:
        for module, config in usual.items():
            module.config = copy.copy(config)
            vars(module.config).update(_attn_implementation_internal=_IMPLEMENTATION, _watched=(config, watch))
        yield
    finally:
        for module, config in usual.items():
            module.config = config


def _watched(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    config, watch = module.config._watched
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    kernel = ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation, eager)
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    finish = watch(Call(query, key, value, attention_mask, options, is_causal))
    found = kernel(module, query, key, value, attention_mask, **options)
    finish(found[0])
    return found


@cache
def _register() -> None:
    transformers.AttentionInterface.register(_IMPLEMENTATION, _watched)
