"""Importing large libraries quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from actdb._util.spelling import on_command_line


@contextmanager
def collector_paused() -> Iterator[None]:
    """An import makes many objects, which all last. Searching them for garbage as they come takes up to a second.

    Only the command line pauses the collector. In a library, the process is the user's.
    """
    if not on_command_line() or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
