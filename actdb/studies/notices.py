"""Collecting the notices of a study, for its report."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from actdb._util.errors import Notice


@contextmanager
def collecting_notices() -> Iterator[list[str]]:
    """Every notice's text, whatever the caller's filters say. Those of this thread are not shown.

    `warnings.catch_warnings` would swallow every warning of every thread for the hours that a study takes, and then
    undo any filter added meanwhile. This adds one filter and takes that one away, and passes all else on.
    """
    notices: list[str] = []
    owner = threading.current_thread()
    usual = warnings.showwarning
    is_open = True

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if is_open and category is Notice:
            notices.append(str(message))
            if threading.current_thread() is owner:
                return
        usual(message, category, *where)

    # The pattern is only a comment, so it matches any text, and it keeps this filter distinct from all others.
    warnings.filterwarnings("always", f"(?#actdb study {id(notices)})", Notice)
    our_filter = warnings.filters[0]
    warnings.showwarning = show  # type: ignore[assignment]
    try:
        yield notices
    finally:
        is_open = False  # another thread may have wrapped `show`, and so go on calling it
        if warnings.showwarning is show:
            warnings.showwarning = usual
        with suppress(ValueError):
            warnings.filters.remove(our_filter)  # type: ignore[attr-defined]
