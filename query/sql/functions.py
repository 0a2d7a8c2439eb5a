"""The vector functions of SQL. Each is a macro around an Arrow UDF, which loads its kernel when first called.

The UDFs check their arguments' types themselves, since macros overloaded by type cannot take an aggregate or a window.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from itertools import count
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.importing import collector_paused
from actdb.query.scan.handles import HANDLE, HANDLE_TYPE, as_handle_type, is_handle_type
from actdb.query.sql.hashing import UDF, stable_hash
from actdb.query.sql.scope import CONNECTION_VARIABLE, QueryScope, Scope
from actdb.query.sql.words import TOKEN_CLASS
from actdb.store.format.columns import kind_of

# Each function's parameters and result. A `v` or `w` is any vector. Its kernel has the same name, in kernels.py.
FUNCTIONS = {
    "vec": (["v"], "FLOAT[]"),
    "dim": (["v", "i"], "DOUBLE"),
    "norm": (["v"], "DOUBLE"),
    "relative_norm": (["act"], "DOUBLE"),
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
# With the forms of a function that have a kernel of their own.
_SIGNATURES = FUNCTIONS | {"context_at": (["run", "prompt_id", "pos", "n"], "VARCHAR")}
# The macros that do more than pass their arguments on: for each overload, its parameters and the UDF's arguments.
_OVERLOADS = {
    "context": {"a": "a, 8", "a, n": "a, n", "a, b, c": "a, b, c, 8", "a, b, c, n": "a, b, c, n"},
    "centroid": {"a": "list(a)", "a, keep": "list(a) FILTER (WHERE keep)"},
}
_ANY_VECTOR = "the act column, a list of numbers, or a saved vector's name in quotes"
_EXPECTED = {
    "v": _ANY_VECTOR,
    "w": _ANY_VECTOR,
    "act": "the act column",
    "acts": "the act column",
    "name": "a saved name in quotes",
    "factor": "a number",
    "i": "a whole number",
    "n": "a whole number",
    "run": "a run's name",
    "prompt_id": "a whole number",
    "pos": "a whole number",
    "class": "a class",
}
TOP_BLOCK_ROWS = 1 << 16
_CONNECTION = f"coalesce(getvariable('{CONNECTION_VARIABLE}'), -1)"
Kernel = Callable[..., pa.Array]  # takes a QueryScope, then a column for each parameter


def usage(name: str) -> str:
    return (
        "centroid(act[, condition])"
        if name == "centroid"
        else f"{name.removesuffix('_at')}({', '.join(_SIGNATURES[name][0])})"
    )


def register(connection: duckdb.DuckDBPyConnection, scope: Scope) -> None:
    macros = [TOKEN_CLASS]
    options: dict[str, Any] = {"type": "arrow", "null_handling": "special"}
    connection.create_function(UDF, stable_hash, None, connection.type("UBIGINT"), **options)
    for name, (_, result) in _SIGNATURES.items():
        connection.create_function(f"_{name}", _udf(name, scope), None, connection.type(result), **options)
    macros += map(_macro, FUNCTIONS)
    connection.create_function("_handle", _handle_udf(scope), None, connection.type(HANDLE), **options)
    found = connection.type("STRUCT(number BIGINT, score DOUBLE)[]")
    connection.create_function("_top_rows_of", _top_rows_udf(scope), None, found, **options)
    macros.append(f"CREATE MACRO _top_rows(a, b, c, n, f, x) AS _top_rows_of({_CONNECTION}, a, b, c, n, f, x)")
    connection.execute(";".join(macros))


def _top_rows_udf(scope: Scope) -> Callable[..., pa.Array]:
    """For rewriting.py. It takes blocks of rows, how many to keep, a function's name, and that function's constant."""

    def call(connection: pa.ChunkedArray, *chunked: pa.ChunkedArray) -> pa.Array:
        from actdb.query.sql.top_rows import top_rows

        query = scope.query_on(connection[0].as_py())
        *blocks, n_top, names, constant = (column.combine_chunks() for column in chunked)
        name = names[0].as_py()
        types = (HANDLE_TYPE, constant.type)[: len(FUNCTIONS[name][0])]
        kernel, casts = _kernel_and_casts(name, types)
        constants = [pa.repeat(constant[0].cast(cast or constant.type), TOP_BLOCK_ROWS) for cast in casts[1:]]

        def score(acts: pa.Array) -> pa.Array:
            return kernel(query, acts, *(column[: len(acts)] for column in constants))

        return top_rows(query, blocks, TOP_BLOCK_ROWS, n_top[0].as_py(), score)

    return call


def _handle_udf(scope: Scope) -> Callable[..., pa.Array]:
    """For selections, which keep handles in their exact type."""
    return lambda column: _with_our_handles(column.combine_chunks(), scope)


def _macro(name: str) -> str:
    """The UDF's first argument is the number of the calling connection, or -1 if it has none."""
    letters = ", ".join("abc"[: len(FUNCTIONS[name][0])])
    overloads = _OVERLOADS.get(name, {letters: letters})
    bodies = []
    for parameters, arguments in overloads.items():
        udf = "context_at" if name == "context" and "c" in parameters else name
        bodies.append(f"({parameters}) AS _{udf}({_CONNECTION}, {arguments})")
    return f"CREATE MACRO {name}{', '.join(bodies)}"


def _udf(name: str, scope: Scope) -> Callable[..., pa.Array]:
    n_calls = count()

    def compute(query: QueryScope, columns: list[pa.Array]) -> pa.Array:
        types = tuple(column.type for column in columns)
        # A function's first call imports Numba and loads its kernels.
        with collector_paused() if next(n_calls) == 0 else nullcontext():
            kernel, casts = _kernel_and_casts(name, types)
            arguments = [
                column if cast is None else column.cast(cast) for column, cast in zip(columns, casts, strict=True)
            ]
            return kernel(query, *arguments)

    def call(*chunked: pa.ChunkedArray) -> pa.Array:
        """Kernels see only the rows in which no argument is NULL. The other rows give NULL."""
        query = scope.query_on(chunked[0][0].as_py())
        columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in chunked[1:]]
        columns = [_with_our_handles(column, scope) for column in columns]
        if not any(column.null_count for column in columns):
            return compute(query, columns)
        valid: NDArray = np.all([column.is_valid().to_numpy(zero_copy_only=False) for column in columns], axis=0)
        if not valid.any():
            return pa.nulls(len(valid))
        results = compute(query, [column.filter(valid) for column in columns])
        return results.take(pa.array(valid.cumsum() - 1, mask=~valid))

    return call


def _with_our_handles(column: pa.Array, scope: Scope) -> pa.Array:
    """Handles that have been through pandas or Polars, or lists of them, as they were before."""
    if isinstance(column, pa.StructArray):
        is_ours = column.type == HANDLE_TYPE and column.field(0).null_count <= column.null_count
        return column if is_ours or not is_handle_type(column.type) else as_handle_type(column, scope.stored_arrays)
    if isinstance(column, pa.ListArray | pa.LargeListArray) and isinstance(column.values, pa.StructArray):
        values = _with_our_handles(column.values, scope)
        return type(column).from_arrays(column.offsets, values, mask=column.is_null())
    return column


@lru_cache(256)
def _kernel_and_casts(name: str, types: tuple[pa.DataType, ...]) -> tuple[Kernel, list[pa.DataType | None]]:
    """A cast is None where the argument has the right type already."""
    casts = []
    for parameter, given in zip(_SIGNATURES[name][0], types, strict=True):
        wanted = _wanted_type(name, parameter, given)
        casts.append(None if wanted == given else wanted)
    return _kernel(name, types[0]), casts


def _kind(type_: pa.DataType) -> str:
    if type_ == HANDLE_TYPE:
        return "act"
    if pa.types.is_nested(type_) and hasattr(type_, "value_type"):
        return "acts" if type_.value_type == HANDLE_TYPE else f"a list of {kind_of(type_.value_type)}"
    return kind_of(type_)


def _wanted_type(name: str, parameter: str, given: pa.DataType) -> pa.DataType:
    """The type in which the kernel takes this argument. An argument of the wrong kind is an error."""
    kind = _kind(given)
    if parameter in ("v", "w") and kind in ("act", "a list of integer", "a list of float"):
        return given
    if parameter in ("v", "w", "name", "run") and kind == "text":
        return pa.string()
    if parameter in ("i", "n", "prompt_id", "pos") and kind == "integer":
        return pa.int64()
    if parameter == "factor" and kind in ("integer", "float"):
        return pa.float64()
    if parameter == kind or (parameter == "class" and not pa.types.is_nested(given)):
        return given
    expected = _EXPECTED[parameter]
    if name == "centroid":  # the list is the macro's doing, so speak of what the user put in it
        kind, parameter = kind.removeprefix("a list of "), "act"
    raise Error(f"{usage(name)} was given {kind} values for {parameter}. Give {expected}.")


def _kernel(name: str, first_type: pa.DataType) -> Kernel:
    """Stored norms and contexts read no vector, so they do without the slow import of Numba."""
    if name == "norm" and pa.types.is_struct(first_type):
        return _stored_norms
    if name == "relative_norm":
        return _relative_norms
    if name in ("context", "context_at"):
        from actdb.query.sql.context import context, context_at

        return context if name == "context" else context_at
    from actdb.query.sql import kernels

    kernel: Kernel = getattr(kernels, name)
    return kernel


def _stored_norms(scope: QueryScope, acts: pa.Array) -> pa.Array:
    return pa.array(scope.handles(acts).norms().astype(np.float64))


def _relative_norms(scope: QueryScope, acts: pa.Array) -> pa.Array:
    out = np.empty(len(acts))
    for stored_array, place, rows in scope.handles(acts).by_array():
        out[place] = stored_array.read_norms(rows).astype(np.float64) / scope.shared.median_norm(stored_array)
    return pa.array(out)
