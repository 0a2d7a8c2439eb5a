"""Putting users' text into SQL, where it stays text."""

import glob
from collections.abc import Iterable
from pathlib import Path


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def parquet(paths: Iterable[Path], *, by_name: bool = False) -> str:
    """A scan of exactly these files, whatever their paths hold: `*` is no pattern, and `a=b` no column."""
    files = ", ".join(literal(glob.escape(str(path))) for path in paths)
    return f"read_parquet([{files}], hive_partitioning = false, union_by_name = {by_name})"
