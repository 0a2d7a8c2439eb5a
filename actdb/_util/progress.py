"""Progress on stderr: a bar in a terminal, and a line now and then in a log or a notebook."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

# Importing Rich draws a random number, which would shift the user's seeded sequence.
_users_state = random.getstate()
from rich.console import Console  # noqa: E402
from rich.progress import BarColumn, Progress, TextColumn  # noqa: E402

random.setstate(_users_state)

_LOG_SECONDS = 30


@contextmanager
def showing_progress(
    name: str, done: int, total: int, enabled: bool, unit: str = "tokens"
) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes how many units were done since the start."""
    console = Console(stderr=True, quiet=not enabled, soft_wrap=True, force_jupyter=False)
    live = enabled and console.file.isatty()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[status]}")
    started = logged = time.monotonic()
    status = ""
    with Progress(*columns, console=console, disable=not live, redirect_stdout=False) as bar:
        task = bar.add_task(name, total=total, completed=done, status=status)

        def update(n_units: float) -> None:
            nonlocal logged, status
            now = time.monotonic()
            rate = max(n_units, 1) / max(now - started, 1e-9)
            left = timedelta(seconds=round(max(total - done - n_units, 0) / rate))
            decimals = 1 if rate < 10 else 0
            status = f"{min((done + n_units) / total, 1):.0%}, {rate:,.{decimals}f} {unit}/s, {left} left"
            bar.update(task, completed=done + n_units, status=status)
            if not live and now - logged >= _LOG_SECONDS:
                logged = now
                console.out(f"{name}: {status}", highlight=False)

        yield update
    if not live:
        console.out(f"{name}: {status}", highlight=False)
