"""Compiling inner loops with Numba. They run without the GIL, and are cached on disk."""

from collections.abc import Callable
from typing import Any

import numba

_FAST = {"reassoc", "contract"}  # sums may be vectorised; NaN and infinity keep their meaning


def compiled(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(function, nogil=True, cache=True, fastmath=_FAST)
    except RuntimeError:  # neither the package's folder nor the home can be written, so each process compiles
        return numba.njit(function, nogil=True, fastmath=_FAST)
