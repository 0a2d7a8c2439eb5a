"""Running a model that someone else holds, and handing it back as it came."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from actdb._util.settings import shared_by_threads
from actdb.ingest.models.hooks import body_of, device_of

_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# One job's hooks would also fire in another's passes, so jobs on other threads take turns with a model.
_locks: WeakKeyDictionary[torch.nn.Module, Any] = WeakKeyDictionary()


@contextmanager
def borrowed(model: Any, attention: str) -> Iterator[None]:
    """Set it up as we would have loaded it, with that implementation of attention if it has the choice."""
    config, body = model.config.get_text_config(), body_of(model)
    with (
        _locks.setdefault(body, threading.RLock()),
        _restoring([*model.modules(), config]),
        torch.autocast(device_of(model).type, enabled=False),
        _uncompiled(),
    ):
        model.eval()
        if "_original_forward" in vars(model):  # Accelerate's mixed precision has put autocast around it
            model.forward = model._original_forward
        if body._supports_sdpa and body._can_set_attn_implementation():
            config._attn_implementation = attention
        yield


@shared_by_threads
@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code does not run hooks that were added since it was compiled."""
    with torch.compiler.set_stance("force_eager"):
        yield


@contextmanager
def _restoring(objects: list[Any]) -> Iterator[None]:
    """Put back their attributes, buffers and forward hooks.

    A pass can change those itself: some rotary embeddings replace their buffers, with tensors that cannot be trained
    through, and transformers adds hooks to collect hidden states.
    """
    tables = [vars(one) for one in objects]
    tables += [own[name] for own in tables for name in ("_buffers", "_forward_hooks") if name in own]
    saved = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, contents in zip(tables, saved, strict=True):
            table.clear()
            table.update(contents)


def strip(module: torch.nn.Module) -> None:
    """Take off what a saved model would lack. In a copy, hooks and patched forwards would still reach the original."""
    attributes = vars(module)
    attributes.update({name: OrderedDict() for name in _HOOK_TABLES})
    for name, value in list(attributes.items()):
        is_activation = isinstance(value, torch.Tensor) and not value.is_leaf  # torch refuses to copy one
        if name in ("forward", "_original_forward") or is_activation:
            del attributes[name]
