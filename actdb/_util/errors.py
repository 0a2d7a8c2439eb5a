"""How actdb tells a user something: an `Error` stops the work, a `Notice` does not."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from types import FrameType


class Error(Exception):
    """A mistake or fault that the user can mend. The message gives the value, the reason and the remedy."""


class Unreadable(Error):
    """A file is there, and cannot be read. That says nothing of what it holds, so it is not damage."""


class Unreachable(Unreadable):
    """A bucket did not answer."""


class Notice(UserWarning):
    """Something the user should know about a result that is still correct."""


_collected: ContextVar[list[str] | None] = ContextVar("notices", default=None)


def notify(message: str) -> None:
    collected = _collected.get()
    if collected is None:
        warnings.warn(message, Notice, stacklevel=len(own_frames()))
    else:
        collected.append(message)


@contextmanager
def collecting_notices() -> Iterator[list[str]]:
    """Gather this thread's notices in place of showing them. Unlike `catch_warnings`, it changes no filter."""
    notices: list[str] = []
    token = _collected.set(notices)
    try:
        yield notices
    finally:
        _collected.reset(token)


def own_frames() -> list[FrameType]:
    """The calls that led here, from the caller's back to the user's line, which is the last."""
    frames = [sys._getframe(1)]
    while frames[-1].f_back and frames[-1].f_globals.get("__name__", "").startswith(("actdb.", "contextlib")):
        frames.append(frames[-1].f_back)
    return frames


def listing(items: Iterable[object], limit: int = 20) -> str:
    """Name some items in a message."""
    names = [repr(item) for item in items]
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return (", ".join(names[:limit]) + more) or "none"


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    allowed = list(choices)
    if value not in allowed:
        raise Error(f"{name} cannot be {value!r}. Choose one of: {listing(allowed)}.")


def check_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise Error(f"{name} cannot be {value!r}. Give a whole number, {minimum} or more.")


def parse_size(name: str, value: object, minimum: int) -> int:
    """A number of bytes, from such as 2GB, 1.5 GiB or 1000."""
    n_bytes = -1
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).strip().lower()):
        number, prefix, is_binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        n_bytes = int(float(number) * (1024 if is_binary else 1000) ** power)
    if n_bytes < minimum:
        least = f" of {format_bytes(minimum)} or more" if minimum else ""
        raise Error(f"{name} cannot be {value!r}. Give a size{least}, such as 2GB.")
    return n_bytes


def require(extra: str, purpose: str, *packages: str) -> None:
    """Refuse unless the packages of one of actdb's extras are installed."""
    for package in packages:
        if not find_spec(package):
            raise Error(f"{purpose} needs {package}, which is not installed. Install actdb with its [{extra}] extra.")


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def format_bytes(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 999.5:  # more would round to 1,000, which three digits show as 1e+03
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:,.1f} TB"
