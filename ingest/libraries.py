"""Importing torch and transformers, which is half of a small job."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from actdb._util.importing import collector_paused

_MODULES = ("pandas", "transformers.masking_utils", "transformers.models.auto", "transformers.modeling_utils")


@contextmanager
def with_libraries() -> Iterator[None]:
    """Meanwhile the garbage collector passes over their objects."""
    # With torch loaded, the caller may have tensors that are waiting to be collected.
    if "torch" in sys.modules:
        yield
        return
    try:
        with collector_paused():
            for name in _MODULES:
                import_module(name)
            gc.freeze()
        yield
    finally:
        gc.unfreeze()
