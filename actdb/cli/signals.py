"""Ctrl-C, and the SIGTERM that a scheduler sends before it takes a machine back."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from actdb.cli.output import say


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """Unwind, so that workers end and temporary files go. A second signal ends the process at once."""
    received: list[int] = []

    def stop(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    wanted = (number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) != signal.SIG_IGN)
    usual = {number: signal.signal(number, stop) for number in wanted}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
        # This replaces whatever was raised, since libraries turn an interrupt into errors of their own.
        if received:
            say("Stopped. What was committed is kept, and the same command goes on from there.")
            sys.exit(128 + received[0])
