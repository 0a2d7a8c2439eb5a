"""Importing torch and transformers, which is half of a small job."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

_MODULES = ("pandas", "transformers.masking_utils", "transformers.models.auto", "transformers.modeling_utils")


@contextmanager
def with_libraries() -> Iterator[None]:
    """Meanwhile the garbage collector passes over their objects, which all last. Searching them takes a second."""
    # With torch loaded, the caller may have tensors that are waiting to be collected.
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        for name in _MODULES:
            import_module(name)
        gc.freeze()
        gc.enable()
        yield
    finally:
        gc.enable()
        gc.unfreeze()
