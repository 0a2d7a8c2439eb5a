"""Tags: a user's own columns with one value for a whole run."""

import re

from actdb._util.errors import Error
from actdb.store.format.columns import RESERVED, RUN_COLUMNS, compatible
from actdb.store.format.records import Run, tag_kind
from actdb.store.store import Contents


def check_tag_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w*", name):
        raise Error(f"A tag cannot be named {name!r}. Use letters, digits and _.")
    # Tags could be named quantization before that was a column of the runs view, so they still can.
    if name.lower() in (*RESERVED, *RUN_COLUMNS) and name.lower() != "quantization":
        raise Error(f"A tag cannot be named {name!r}, which is a built-in column. Choose another name.")


def check_tags(run: Run, columns: list[str], contents: Contents) -> None:
    """Refuse a tag that would change what a column means. `columns` are those of the run's own dataset."""
    taken = {name.lower() for name in (*columns, *(c.shown_as for c in contents.columns() if c.kind != "tag"))}
    others = [other for other in contents.runs.values() if other.name != run.name]
    for name, value in run.tags.items():
        if name.lower() in taken:
            raise Error(f"A tag cannot be named {name!r}, which is a column of prompts here. Choose another name.")
        for other in others:
            for other_name, earlier in other.tags.items():
                if other_name.lower() == name.lower() and not _can_share_a_column(value, earlier):
                    raise Error(
                        f"Tag {name!r} is {value!r} here and {earlier!r} in run {other.name!r}. Give it one type, "
                        "or choose another name."
                    )


def _can_share_a_column(first: object, second: object) -> bool:
    """Beside a float, an integer is read as a float, which must not round it."""
    kinds = {tag_kind(first), tag_kind(second)}
    is_rounded = any(isinstance(value, int) and float(value) != value for value in (first, second))
    return compatible(kinds) and not (len(kinds) > 1 and is_rounded)
