"""Changing another library's global setting for the length of a call, on any number of threads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


def shared_by_threads(
    change: Callable[[], AbstractContextManager[None]],
) -> Callable[[], AbstractContextManager[None]]:
    """The first thread to enter makes the change, and the last to leave undoes it.

    Otherwise a second thread would take the changed setting for the user's own, and put that back.
    """
    lock, undo = threading.Lock(), ExitStack()
    n_inside = 0

    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal n_inside
        with lock:
            if n_inside == 0:
                undo.enter_context(change())
            n_inside += 1
        try:
            yield
        finally:
            with lock:
                n_inside -= 1
                if n_inside == 0:
                    undo.close()

    return shared
