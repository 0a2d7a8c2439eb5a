"""Turning DuckDB's errors into `actdb.Error`s that say what to do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from actdb._util.errors import Error
from actdb._util.spelling import either, gone_or_damaged, option
from actdb.query.sql.functions import FUNCTIONS, usage
from actdb.store.store import Store


def closed_error() -> Error:
    return Error("The Database is closed. Open the store again with actdb.open.")


def how_to_raise_memory() -> str:
    return either("actdb.open(path, memory=...)", option("memory"))


@contextmanager
def translating_errors(store: Store, *, show_line: bool = False) -> Iterator[None]:
    """`show_line` keeps DuckDB's quotation of the query, which helps only if the user wrote that query."""
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        raise Error(_reworded(str(error), store, show_line)) from None


def _reworded(message: str, store: Store, show_line: bool) -> str:
    # DuckDB wraps an error of ours, raised in a function or in the bucket's file system, in words of its own.
    if ours := re.search(r"executing the UDF: Error: (.*?)(\n\nAt:|\Z)", message, re.DOTALL):
        return ours[1]
    macro = re.search(r"Macro (\w+)\(\) does not support", message)
    if macro and macro[1] in FUNCTIONS:
        return f"{macro[1]}() was given the wrong number of arguments. Write {usage(macro[1])}."
    if 'Function "centroid" is a Macro' in message:
        return "centroid() takes no FILTER, DISTINCT or ORDER BY. To keep some rows, write centroid(act, condition)."
    if "Out of Memory" in message:
        return (
            f"The query needs more memory than its budget. Raise it with {how_to_raise_memory()}, or, for centroids "
            "over very many rows, use Selection.moments, which streams."
        )
    if ours := re.search(r"\bUnreachable: (.*?)(\n\nAt:|\Z)", message, re.DOTALL):
        return ours[1]
    if str(store.root) in message and "Binder" not in message:
        return f"{message.splitlines()[0]}\nA run was {gone_or_damaged()}"
    if 'STRUCT("array" BIGINT' in message and "Binder" in message:
        hint = "act is a handle, not numbers. Use centroid(act), dim(act, i), vec_sub(act, w) or vec(act)."
        return f"{message.splitlines()[0]}\n{hint}"
    if not show_line:
        message = message.split("\n\nLINE ")[0]
    missing = re.search(r'Referenced column "(.*?)" not found', message)
    if not missing:
        return message
    if missing[1] == "label":
        return f"{message}\nGive {option('label')} the name of your own column."
    return f"{message}\nText goes in single quotes, as in run = 'base'; and prompts are always in the column text."
