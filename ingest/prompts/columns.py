"""Finding a column of a user's table by its name, and refusing a table that lacks it or is too wide."""

from collections.abc import Iterable

from actdb._util.errors import Error, listing
from actdb._util.spelling import option

MAX_COLUMNS = 1_000


def find_column(names: Iterable[str], wanted: str) -> str | None:
    """The column of that name, or else the first that differs only in case and surrounding spaces."""
    near = [name for name in names if name.strip().lower() == wanted.lower()]
    if wanted in near:
        return wanted
    return near[0] if near else None


def missing_column(source: str, wanted: str, names: list[str]) -> Error:
    if {"role", "content"} <= set(names):
        remedy = "For one chat, put its messages in a list of their own."
    elif any("\0" in name for name in names):
        remedy = f"It looks like UTF-16: add {option('encoding', 'utf-16-le')}."
    elif wanted == "prompt_id":
        remedy = "Add it."
    else:
        remedy = f"Use {option('text_column')} or {option('template')} to name the prompts' column."
    return Error(f"There is no column {wanted!r} in {source}. Its columns: {listing(names)}. {remedy}")


def check_width(n_columns: int, source: str) -> None:
    if n_columns > MAX_COLUMNS:
        raise Error(f"There are {n_columns:,} columns in {source}, and the limit is {MAX_COLUMNS:,}. Drop some.")
