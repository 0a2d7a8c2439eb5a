"""Loading a job's first weights while its prompts are being planned."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

# A load cannot be stopped, so it starts only once a mistake in the prompts has had time to show.
_DELAY_SECONDS = 0.3


@contextmanager
def meanwhile(load: Callable[[], None]) -> Iterator[None]:
    """The body must not build a model: transformers changes torch's default type while it loads one."""

    def attempt() -> None:
        with suppress(Exception):  # the job loads again for itself, and meets the same error where it can be told
            load()

    timer = threading.Timer(_DELAY_SECONDS, attempt)
    timer.daemon = True  # so that Ctrl-C need not wait for it
    timer.start()
    try:
        yield
    except Exception:
        timer.cancel()
        timer.join()
        raise
    finally:
        timer.cancel()
    timer.join()
