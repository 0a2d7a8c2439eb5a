"""Putting users' text into SQL, where it stays text."""

from collections.abc import Iterable

import pyarrow as pa

from actdb.store.bucket.keys import Location
from actdb.store.files import duckdb_path

_SQL_TYPES = {"int64": "BIGINT", "uint64": "UBIGINT", "int32": "INTEGER", "string": "VARCHAR"}


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def parquet(paths: Iterable[Location]) -> str:
    """A scan of exactly these files, whatever their paths hold: `*` is no pattern, and `a=b` no column."""
    files = ", ".join(literal(duckdb_path(path)) for path in paths)
    return f"read_parquet([{files}], hive_partitioning = false)"


def empty_table(schema: pa.Schema) -> str:
    """A subquery with these columns and no rows."""
    return f"(SELECT {', '.join(f'NULL::{_sql_type(f.type)} AS {identifier(f.name)}' for f in schema)} LIMIT 0)"


def _sql_type(type_: pa.DataType) -> str:
    return f"{_sql_type(type_.value_type)}[]" if pa.types.is_list(type_) else _SQL_TYPES.get(str(type_), str(type_))
