"""The vector functions of SQL: Arrow UDFs, which load their compiled loops only when they are called.

They check their arguments' types themselves. Macros overloaded by type cannot take an aggregate or a window.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.importing import collector_paused
from actdb.query.scan.handles import HANDLE_TYPE, Handles, StoredArrays
from actdb.query.sql.words import TOKEN_CLASS
from actdb.store.bucket.keys import Key
from actdb.store.contents.vectors import SavedVector, load_vector
from actdb.store.format.columns import kind_of
from actdb.store.store import Store


@dataclass
class Scope:
    """What the functions of one connection can reach, and what they have to tell the user."""

    store: Store
    sources: StoredArrays = field(default_factory=StoredArrays)
    vectors: dict[str, SavedVector] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    @cached_property
    def files(self) -> Any:
        """How DuckDB reads the store, if that is in a bucket."""
        if not isinstance(self.store.root, Key):
            return None
        from actdb.store.bucket.filesystem import BucketFiles

        return BucketFiles(self.store.root.bucket)

    def connect(self, **config: Any) -> duckdb.DuckDBPyConnection:
        # Without the allocator's threads, the memory of a finished sort stays with the process.
        always = {"autoinstall_known_extensions": False, "allocator_background_threads": True}
        connection = duckdb.connect(config=always | config)
        if self.files:
            connection.register_filesystem(self.files)
        return connection

    @cached_property
    def side_connection(self) -> duckdb.DuckDBPyConnection:
        """For a function's own queries: the caller's connection is busy with the query that asks."""
        return self.connect(threads=1)

    def saved(self, name: str) -> SavedVector:
        if (saved := self.vectors.get(name)) is None:
            saved = self.vectors[name] = load_vector(self.store, name)
        return saved

    def handles(self, column: pa.StructArray) -> Handles:
        fields = column.field(0), column.field(1)
        if fields[0].null_count or fields[1].null_count:
            raise Error("An act has a NULL inside it. Take handles from the activations view.")
        return Handles(self.sources, *(np.frombuffer(f.buffers()[1], np.int64, len(f), 8 * f.offset) for f in fields))


# Each function's parameters and result. A `v` or `w` is any vector.
FUNCTIONS = {
    "vec": (["v"], "FLOAT[]"),
    "dim": (["v", "i"], "DOUBLE"),
    "norm": (["v"], "DOUBLE"),
    "dot": (["v", "w"], "DOUBLE"),
    "cosine": (["v", "w"], "DOUBLE"),
    "distance": (["v", "w"], "DOUBLE"),
    "vec_add": (["v", "w"], "DOUBLE[]"),
    "vec_sub": (["v", "w"], "DOUBLE[]"),
    "vec_scale": (["v", "factor"], "DOUBLE[]"),
    "unit": (["v"], "DOUBLE[]"),
    "project": (["v", "name"], "DOUBLE[]"),
    "decision": (["v", "name"], "DOUBLE"),
    "predict": (["v", "name"], "VARCHAR"),
    "probability": (["v", "name", "class"], "DOUBLE"),
    "context": (["act", "n"], "VARCHAR"),
    "centroid": (["acts"], "DOUBLE[]"),
}
_MACROS = {
    "context": "(a) AS _context(a, 8), (a, n) AS _context(a, n)",
    "centroid": "(a) AS _centroid(list(a)), (a, keep) AS _centroid(list(a) FILTER (WHERE keep))",
}
_A_VECTOR = "the act column, a list of numbers, or a saved vector's name in quotes"
_EXPECTED = {"act": "the act column", "acts": "the act column", "name": "a saved name in quotes", "factor": "a number"}
_EXPECTED |= {"v": _A_VECTOR, "w": _A_VECTOR, "i": "a whole number", "n": "a whole number", "class": "a class"}


def usage(name: str) -> str:
    return "centroid(act[, condition])" if name == "centroid" else f"{name}({', '.join(FUNCTIONS[name][0])})"


def register(connection: duckdb.DuckDBPyConnection, scope: Scope) -> None:
    macros = [TOKEN_CLASS]
    for name, (parameters, result) in FUNCTIONS.items():
        options: dict[str, Any] = {"type": "arrow", "null_handling": "special"}
        connection.create_function(f"_{name}", _udf(name, scope), None, connection.type(result), **options)
        arguments = ", ".join("abc"[: len(parameters)])
        macros.append(f"CREATE MACRO {name}{_MACROS.get(name, f'({arguments}) AS _{name}({arguments})')}")
    connection.execute(";".join(macros))


def _udf(name: str, scope: Scope) -> Callable[..., pa.Array]:
    n_calls = count()

    def compute(columns: list[pa.Array]) -> pa.Array:
        types = tuple(column.type for column in columns)
        # A function's first call imports Numba and loads its kernels.
        with collector_paused() if next(n_calls) == 0 else nullcontext():
            implementation, wanted = _resolved(name, types)
            return implementation(scope, *(c if t is None else c.cast(t) for c, t in zip(columns, wanted, strict=True)))

    def call(*chunked: pa.ChunkedArray) -> pa.Array:
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in chunked]
        if not any(column.null_count for column in columns):
            return compute(columns)
        valid: NDArray = np.all([column.is_valid().to_numpy(zero_copy_only=False) for column in columns], axis=0)
        if not valid.any():
            return pa.nulls(len(valid))
        return compute([column.filter(valid) for column in columns]).take(pa.array(valid.cumsum() - 1, mask=~valid))

    return call


@lru_cache(256)
def _resolved(name: str, types: tuple[pa.DataType, ...]) -> tuple[Any, list[pa.DataType | None]]:
    casts = [_cast_for(name, *pair) for pair in zip(FUNCTIONS[name][0], types, strict=True)]
    return _implementation(name, types[0]), [None if c == t else c for c, t in zip(casts, types, strict=True)]


def _cast_for(name: str, parameter: str, type_: pa.DataType) -> pa.DataType:
    if type_ == HANDLE_TYPE:
        kind = "act"
    elif pa.types.is_nested(type_) and hasattr(type_, "value_type"):
        kind = "acts" if type_.value_type == HANDLE_TYPE else f"a list of {kind_of(type_.value_type)}"
    else:
        kind = kind_of(type_)
    if parameter in ("v", "w") and kind in ("act", "a list of integer", "a list of float"):
        return type_
    if parameter in ("v", "w", "name") and kind == "text":
        return pa.string()
    if (parameter in ("i", "n") and kind == "integer") or (parameter == "factor" and kind in ("integer", "float")):
        return pa.float64() if parameter == "factor" else pa.int64()
    if parameter == kind or (parameter == "class" and not pa.types.is_nested(type_)):
        return type_
    found = kind.removeprefix("a list of ") if name == "centroid" else kind
    raise Error(
        f"{usage(name)} was given {found} values for {'act' if parameter == 'acts' else parameter}. Give "
        f"{_EXPECTED[parameter]}."
    )


def _implementation(name: str, first: pa.DataType) -> Any:
    if name == "norm" and pa.types.is_struct(first):
        return lambda scope, column: pa.array(scope.handles(column).norms().astype(np.float64))
    if name == "context":
        from actdb.query.sql.context import context

        return context
    from actdb.query.sql import kernels

    return getattr(kernels, name)
