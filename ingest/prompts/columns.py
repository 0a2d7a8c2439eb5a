"""Finding a column of a user's table by its name, and refusing a table that lacks it or is too wide."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from actdb._util.errors import Error, listing
from actdb._util.spelling import option

MAX_COLUMNS = 1_000


def find_column(names: Iterable[str], wanted: str) -> str | None:
    """The column of that name, or else the first that differs only in case and surrounding spaces."""
    near = [name for name in names if name.strip().lower() == wanted.lower()]
    if wanted in near:
        return wanted
    return near[0] if near else None


def find_path(names: Sequence[str], wanted: str) -> tuple[str, list[str]] | None:
    """The column that a name such as item.choices[0] starts with, and the steps into it. A whole name comes first."""
    if name := find_column(names, wanted):
        return name, []
    steps = re.sub(r"\[(\d+)\]", r".\1", wanted).split(".")
    for n_steps in range(len(steps) - 1, 0, -1):
        if name := find_column(names, ".".join(steps[:n_steps])):
            return name, steps[n_steps:]
    return None


def value_at(cell: Any, path: list[str]) -> Any:
    """None if the cell has nothing there."""
    for step in path:
        if isinstance(cell, Mapping):
            cell = cell.get(step if step in cell else find_column(map(str, cell), step))
        elif isinstance(cell, list | tuple) and step.isdecimal() and int(step) < len(cell):
            cell = cell[int(step)]
        else:
            return None
        cell = listed(cell)  # pandas keeps the lists within an object as arrays
    return cell


def listed(value: Any) -> Any:
    """A tensor or an array as a list. Anything else stays as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def missing_column(source: str, wanted: str, names: list[str], *, from_header: bool = False) -> Error:
    if {"role", "content"} <= set(names) or {"from", "value"} <= set(names):
        remedy = "For one chat, put its messages in a list of their own."
    elif any("\0" in name for name in names):
        remedy = f"It looks like UTF-16: add {option('encoding', 'utf-16-le')}."
    elif wanted == "prompt_id":
        remedy = "Add it."
    else:
        remedy = f"Use {option('text_column')} or {option('template')} to name the prompts' column."
    if from_header:
        remedy += f" If the file has no header, name its columns with {option('column_names')}."
    return Error(f"There is no column {wanted!r} in {source}. Its columns: {listing(names)}. {remedy}")


def check_width(n_columns: int, source: str) -> None:
    if n_columns > MAX_COLUMNS:
        raise Error(f"There are {n_columns:,} columns in {source}, and the limit is {MAX_COLUMNS:,}. Drop some.")
