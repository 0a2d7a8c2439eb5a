"""The names that users' columns get in SQL."""

import re
from collections.abc import Iterable

import pyarrow as pa

from actdb.store.format.records import Column

# This list must never grow: a new name here would hide a column that users' queries already rely on.
BUILT_IN = (
    *("run", "checkpoint", "step", "edit", "dataset", "site", "layer", "row"),
    *("prompt_id", "pos", "pos_start", "pos_from_end"),
    *("token_id", "token", "char_start", "char_end", "is_special", "n_tokens", "truncated", "role", "turn"),
    *("text", "act"),
)
# With the columns that the SQL behind the views uses for itself.
RESERVED = (*BUILT_IN, "file_index", "_index_no")
# The columns of the runs view.
RUN_COLUMNS = {
    **dict.fromkeys(("run", "checkpoint"), pa.string()),
    "step": pa.int64(),
    **dict.fromkeys(("edit", "dataset"), pa.string()),
    "sites": pa.list_(pa.string()),
    "layers": pa.list_(pa.int32()),
    **dict.fromkeys(("tokens", "dtype", "store_dtype"), pa.string()),
    **dict.fromkeys(("n_prompts", "n_rows", "n_bytes", "n_parts", "n_parts_done"), pa.int64()),
    "complete": pa.bool_(),
    **dict.fromkeys(("fingerprint", "recipe", "path", "quantization"), pa.string()),
}
_NUMBERS = {"integer", "float"}


def kind_of(type_: pa.DataType) -> str:
    """A coarse type, such as "integer" or "text", which decides whether two datasets can share a column."""
    if pa.types.is_dictionary(type_):
        return kind_of(type_.value_type)
    if pa.types.is_integer(type_):
        return "integer"
    if pa.types.is_floating(type_) or pa.types.is_decimal(type_):
        return "float"
    if pa.types.is_string(type_) or pa.types.is_large_string(type_) or pa.types.is_string_view(type_):
        return "text"
    if pa.types.is_list(type_) or pa.types.is_large_list(type_):
        return f"list of {kind_of(type_.value_type)}"
    return str(type_)


def compatible(kinds: set[str]) -> bool:
    """Whether values of these kinds can be in one column."""
    if "tag" in kinds:  # a run's tag shares its name with no column, even an empty one
        return len(kinds) == 1
    kinds = kinds - {"null"}
    return len(kinds) <= 1 or kinds <= _NUMBERS


def free_names(names: list[str]) -> list[str]:
    """Prefix `user_` to each name that is built in, or that an earlier column has in another letter case."""
    given = {name.lower() for name in names}
    taken = set(RESERVED)
    result = []
    for name in names:
        free = name
        while free.lower() in taken or (free != name and free.lower() in given):
            free = f"user_{free}"
        taken.add(free.lower())
        result.append(free)
    return result


def kinds_by_name(columns: Iterable[Column]) -> dict[str, set[str]]:
    kinds: dict[str, set[str]] = {}
    for column in columns:
        kinds.setdefault(column.shown_as.lower(), set()).add(column.kind)
    return kinds


def fit_beside(columns: tuple[Column, ...], earlier: Iterable[Column]) -> tuple[Column, ...]:
    """Rename the columns whose kind clashes with an earlier column of the same name."""
    kinds = kinds_by_name(earlier)
    taken = {*RESERVED, *(column.name.lower() for column in columns)}
    result = []
    for column in columns:
        name = column.name
        suffix = "number" if column.kind in _NUMBERS else re.split(r"\W", column.kind)[0]
        while True:
            has_other_kind = not compatible({column.kind, *kinds.get(name.lower(), ())})
            is_taken = name != column.name and name.lower() in taken
            if not has_other_kind and not is_taken:
                break
            name = f"{name}_{suffix}"
        taken.add(name.lower())
        result.append(Column(column.name, name, column.kind))
    return tuple(result)
