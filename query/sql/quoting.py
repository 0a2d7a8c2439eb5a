"""Putting users' text into SQL, where it stays text."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from actdb.store.bucket.keys import Location
from actdb.store.files import duckdb_path

_SQL_TYPES = {"int64": "BIGINT", "uint64": "UBIGINT", "int32": "INTEGER", "string": "VARCHAR"}


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def between(numbers: range) -> str:
    return f"BETWEEN {numbers.start} AND {numbers.stop - 1}"


def parquet(paths: Iterable[Location], types: Mapping[str, str] | None = None, n_lines: int = 0) -> str:
    """A scan of exactly these files, whatever their paths hold: `*` is no pattern, and `a=b` no column.

    Given the columns' `types` and the number of lines, DuckDB opens a file only when a query comes to its lines.
    """
    files = ", ".join(literal(duckdb_path(path)) for path in paths)
    if types is None:
        return f"read_parquet([{files}], hive_partitioning = false)"
    schema = ", ".join(
        f"{literal(name)}: {{name: {literal(name)}, type: {literal(type_)}, default_value: NULL}}"
        for name, type_ in types.items()
    )
    options = f"schema = MAP {{{schema}}}, explicit_cardinality = {n_lines}"
    return f"read_parquet([{files}], hive_partitioning = false, {options})"


def inline_table(columns: Mapping[str, tuple[str, list[Any]]]) -> str:
    """A subquery with these columns, each given as its type and its values. The range tells DuckDB its size."""
    n_lines = len(next(iter(columns.values()))[1])
    values = [f"{inline_list(*column)}[i + 1] AS {identifier(name)}" for name, column in columns.items()]
    return f"(SELECT {', '.join(values)} FROM range({n_lines}) t(i))"


def inline_list(type_: str, values: list[Any]) -> str:
    """A list as one JSON literal, which parses far faster than a literal for each value."""
    return f"from_json({literal(json.dumps(values))}, {literal(json.dumps([type_]))})"


def empty_table(schema: pa.Schema) -> str:
    """A subquery with these columns and no rows."""
    return f"(SELECT {', '.join(f'NULL::{sql_type(f.type)} AS {identifier(f.name)}' for f in schema)} LIMIT 0)"


def sql_type(type_: pa.DataType) -> str:
    return f"{sql_type(type_.value_type)}[]" if pa.types.is_list(type_) else _SQL_TYPES.get(str(type_), str(type_))
