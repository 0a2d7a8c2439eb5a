"""The one type that a user's column has in a query, when its files give it several."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

import duckdb
from duckdb.sqltypes import DuckDBPyType

from actdb._util.errors import Error, Unreachable
from actdb.query.sql.quoting import parquet
from actdb.store.bucket.keys import Location
from actdb.store.format.records import Column

_KIND_TYPES = {"float": "DOUBLE", "integer": "BIGINT", "text": "VARCHAR", "bool": "BOOLEAN"}
_SIGNED = {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "BIGINT": 64, "HUGEINT": 128}
# The bits of the signed integer that each type needs.
_BITS = _SIGNED | {"UTINYINT": 9, "USMALLINT": 17, "UINTEGER": 33, "UBIGINT": 65}
_DOUBLE_BITS = 53
_MAX_DIGITS = 38


class FileTypes:
    """The types of users' columns as DuckDB reads them from each file. A file's footer is read once, when needed."""

    def __init__(self, cursor: Callable[[], AbstractContextManager[duckdb.DuckDBPyConnection]]) -> None:
        self._cursor = cursor
        self._types: dict[Location, dict[str, DuckDBPyType]] = {}

    def of(self, path: Location, column: Column) -> str:
        if column.kind in ("text", "bool"):  # each has one type
            return _KIND_TYPES[column.kind]
        if path not in self._types:
            try:
                with self._cursor() as cursor:
                    file = cursor.sql(f"FROM {parquet([path])}")
                    self._types[path] = dict(zip(file.columns, file.types, strict=True))
            except Unreachable:
                raise
            except Error:
                return type_of_kinds([column.kind])  # only a query that reads the file must fail
        return str(self._types[path].get(column.name, type_of_kinds([column.kind])))


def type_of_kinds(kinds: Collection[str]) -> str:
    """The type of a column that none of a query's files has, from the kinds of value that it has elsewhere."""
    for kind in sorted(kinds):
        if kind.startswith("list of "):
            return f"{type_of_kinds([kind.removeprefix('list of ')])}[]"
    return next((type_ for kind, type_ in _KIND_TYPES.items() if kind in kinds), '"NULL"')


def common_type(types: Collection[str]) -> str:
    """The narrowest type that holds all values of these types, or if there is none, the one that holds most."""
    distinct = set(types)
    if len(distinct) == 1:
        return distinct.pop()
    if all(type_.endswith("[]") for type_ in distinct):
        return common_type([type_.removesuffix("[]") for type_ in distinct]) + "[]"
    if distinct <= _BITS.keys():
        n_bits = max(_BITS[type_] for type_ in distinct)
        return next(type_ for type_, bits in _SIGNED.items() if bits >= n_bits)
    if not all(_digits(type_) or type_ in ("FLOAT", "DOUBLE") for type_ in distinct):
        return "VARCHAR"
    if distinct & {"FLOAT", "DOUBLE"}:
        return "DOUBLE"
    whole, fraction = map(max, zip(*filter(None, map(_digits, distinct)), strict=True))
    return f"DECIMAL({min(whole + fraction, _MAX_DIGITS)},{fraction})"


def holds(common: str, type_: str) -> bool:
    """Whether every value of a type is sure to stay itself in the `common_type` of that type and others."""
    if common == type_ or common in _BITS:
        return True
    if common.endswith("[]"):
        return holds(common.removesuffix("[]"), type_.removesuffix("[]"))
    if common == "DOUBLE":
        return type_ == "FLOAT" or (type_ in _BITS and _BITS[type_] <= _DOUBLE_BITS)
    room, needed = _digits(common), _digits(type_)
    return room is not None and needed is not None and room[0] >= needed[0]


def _digits(type_: str) -> tuple[int, int] | None:
    """The most digits that an integer or decimal type has before its point, and after it."""
    if type_ in _BITS:
        return len(str(1 << (_BITS[type_] - 1))), 0
    if not type_.startswith("DECIMAL(") or not type_.endswith(")"):
        return None
    n_digits, fraction = map(int, type_.removeprefix("DECIMAL(").removesuffix(")").split(","))
    return n_digits - fraction, fraction
