"""Naming an option as the user would type it: as a keyword in Python, and as a flag on the command line."""

from collections.abc import Iterator
from contextlib import contextmanager

# For the whole process, and not a thread, since DuckDB calls our functions on threads of its own.
_use_flags = False


def on_command_line() -> bool:
    """Whether this process is actdb's own. If not, it is the user's, and its settings must be left alone."""
    return _use_flags


@contextmanager
def spelling(*, flags: bool) -> Iterator[None]:
    """For the command line, and for the workers that it starts."""
    global _use_flags
    usual, _use_flags = _use_flags, flags
    try:
        yield
    finally:
        _use_flags = usual


def option(name: str, value: object = None) -> str:
    """`run=` or `--run`; with a value, `dtype='float32'` or `--dtype float32`, and `pack=False` or `--no-pack`."""
    if not _use_flags:
        return f"{name}=" if value is None else f"{name}={value!r}"
    flag = name.replace("_", "-")
    if value is False:
        return f"--no-{flag}"
    return f"--{flag}" if value is None or value is True else f"--{flag} {value}"


def options(*names: str) -> str:
    """`ray=, device= and engine=`."""
    *most, last = map(option, names)
    return f"{', '.join(most)} and {last}"


def either(python: str, command_line: str) -> str:
    """For a remedy that is a whole call, or a whole command."""
    return command_line if _use_flags else python


def how_to_remove(run: str) -> str:
    return either(f"db.remove({run!r})", f"actdb rm STORE {run}")


def gone_or_damaged() -> str:
    """How to end a message about a run whose file cannot be read."""
    return f"removed or is damaged; see: {how_to_verify()}\nIf it was replaced, make the query or the selection again."


def how_to_verify(*, repair: bool = False) -> str:
    if repair:
        return either("db.verify(repair=True)", "actdb verify STORE --repair")
    return either("db.verify()", "actdb verify STORE")
