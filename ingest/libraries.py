"""Speeding up the import of torch and transformers, which is half of a small job on the command line."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

import numpy as np

from actdb._util.importing import collector_paused
from actdb._util.spelling import on_command_line

_LARGE_BLOCK_BYTES = 31 << 20
_MODULES = ("pandas", "transformers.masking_utils", "transformers.models.auto", "transformers.modeling_utils")


@contextmanager
def with_libraries() -> Iterator[None]:
    """Meanwhile the garbage collector passes over their objects."""
    # A library leaves the collector alone. And with torch loaded, there may be tensors that are waiting for it.
    if not on_command_line() or "torch" in sys.modules:
        yield
        return
    try:
        # Once it has freed a block this large, glibc keeps a pass's memory for the next, which saves the page faults.
        np.empty(_LARGE_BLOCK_BYTES, np.uint8)
        with collector_paused():
            for name in _MODULES:
                import_module(name)
            gc.freeze()
        yield
    finally:
        gc.unfreeze()
