"""Arrow tables as text: for people, for spreadsheets, and for programs."""

import math
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CELL_CHARS = 120
_LIST_ITEMS = 6
_COLUMN_GAP = 4  # room for what Rich puts between columns, so that it never has to squeeze one


def as_text(table: pa.Table) -> str:
    """Aligned columns, never wrapped or squeezed. Cells are literal: no markup, no control characters."""
    cells = [[format_cell(value) for value in column.to_pylist()] for column in table.columns]
    shown = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    width = 0
    for field, column in zip(table.schema, cells, strict=True):
        is_number = (
            pa.types.is_integer(field.type) or pa.types.is_floating(field.type) or pa.types.is_decimal(field.type)
        )
        shown.add_column(Text(format_cell(field.name)), justify="right" if is_number else "left", no_wrap=True)
        width += _COLUMN_GAP + max(map(cell_len, [format_cell(field.name), *column]))
    for row in zip(*cells, strict=True):
        shown.add_row(*map(Text, row))
    console = Console(width=width + _COLUMN_GAP, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(shown)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def first_score(scores: pa.Table) -> pa.Table:
    """The lines of the main score, which come first."""
    return scores.filter(pc.field("name") == scores["name"][0]) if len(scores) else scores


def tidied(lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With blanks for what is missing, and without the columns that are all blank."""
    names = [name for name in (lines[0] if lines else ()) if any(line[name] not in (None, []) for line in lines)]
    return [{name: "" if line[name] in (None, []) else line[name] for name in names} for line in lines]


def printable(text: str) -> str:
    """With control characters escaped, so that a user's text cannot act on the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    if isinstance(value, list):
        if len(value) > 2 * _LIST_ITEMS:
            return f"[{', '.join(map(format_cell, value[:_LIST_ITEMS]))}, ... {len(value):,} in all]"
        return f"[{', '.join(map(format_cell, value))}]"
    if value is None:
        return "NULL"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return printable(text[:_CELL_CHARS]) + ("..." if len(text) > _CELL_CHARS else "")


def json_ready(value: Any) -> Any:
    """The value in types that JSON can hold. NaN and infinity become None."""
    if isinstance(value, dict):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if hasattr(value, "as_integer_ratio") and not isinstance(value, int):  # a Decimal, such as any sum of integers
        return int(value) if value == int(value) else float(value)
    return value if isinstance(value, str | int | None) else str(value)
