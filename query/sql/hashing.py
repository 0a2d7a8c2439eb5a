"""The hash that folds, buckets and held-out prompts follow from. Its values never change, so a seed keeps its meaning.

They are those of `hash` in DuckDB 2.0, which DuckDB does not promise to keep. Its function is the faster, so it is
used for as long as it agrees with ours.
"""

from functools import cache

import duckdb
import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray

UDF = "_stable_hash"
_MULTIPLIER = 0xD6E8FEB86659FD93
_OF_NULL = 0xBF58476D1CE4E5B9
_TEXT_START, _LENGTH_MULTIPLIER = 0xE17A1465, 0xC6A4A7935BD1E995
# Each of these takes its own way through the function.
_SAMPLES = (
    *("''", "'é'", "repeat('x', 8)", "repeat('x', 11)", "repeat('xy', 21)", "'a'::BLOB", "true", "NULL::VARCHAR"),
    *(f"-2::{type_}" for type_ in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT")),
    *(f"200::{type_}" for type_ in ("UTINYINT", "USMALLINT", "UINTEGER", "UBIGINT")),
    *(f"'{value}'::{type_}" for value in ("1.5", "-0.0", "-nan") for type_ in ("FLOAT", "DOUBLE")),
)


def hash_sql(*expressions: str) -> str:
    """SQL for the hash of one or more values, as a UBIGINT."""
    if duckdb_agrees():
        return f"hash({', '.join(expressions)})"
    return f"{UDF}({', '.join(f'{expression}, hash({expression})' for expression in expressions)})"


@cache
def duckdb_agrees() -> bool:
    hashes = ", ".join(f"hash({sample})" for sample in (*_SAMPLES, ", ".join(_SAMPLES)))
    with duckdb.connect(config={"threads": 1, "memory_limit": "100MB"}) as connection:
        samples = connection.sql(f"SELECT {', '.join(_SAMPLES)}").to_arrow_table()
        (theirs,) = connection.sql(f"SELECT {hashes}").fetchall()
    ours = [_hashes(column.combine_chunks()) for column in samples.columns]
    return np.array_equal(np.array(theirs, np.uint64), np.concatenate([*ours, _combined(ours)]))


def is_covered(type_: pa.DataType) -> bool:
    """Whether the hashes of this type are ours. Those of decimals, times, lists and the like are DuckDB's."""
    is_number = pa.types.is_integer(type_) or pa.types.is_floating(type_) or pa.types.is_boolean(type_)
    return is_number or type_ in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def stable_hash(*columns: pa.ChunkedArray) -> pa.Array:
    """The SQL function. Each value is followed by DuckDB's hash of it, for a type that is not covered."""
    pairs = zip(columns[::2], columns[1::2], strict=True)
    hashes = [_hashes(ours.combine_chunks()) if is_covered(ours.type) else theirs.to_numpy() for ours, theirs in pairs]
    return pa.array(_combined(hashes))


def _combined(hashes: list[NDArray]) -> NDArray:
    total = hashes[0]
    for more in hashes[1:]:
        total = _stirred(total) ^ more
    return total


def _stirred(bits: NDArray) -> NDArray:
    return np.asarray((bits ^ (bits >> 32)) * np.uint64(_MULTIPLIER))


def _hashes(column: pa.Array) -> NDArray:
    bits = _stirred(_stirred(_as_bits(column.drop_null())))
    hashes = np.full(len(column), _OF_NULL, np.uint64)
    hashes[column.is_valid().to_numpy(zero_copy_only=False)] = bits ^ (bits >> 32)
    return hashes


def _as_bits(column: pa.Array) -> NDArray:
    """64 bits for each value."""
    if pa.types.is_floating(column.type):
        values = column.to_numpy()
        values = np.where(np.isnan(values), np.nan, values) + 0  # all NaNs are one value, and so are the two zeros
        return np.asarray(values.view(f"u{values.itemsize}"), np.uint64)
    if pa.types.is_integer(column.type) or pa.types.is_boolean(column.type):
        values = column.to_numpy(zero_copy_only=False)
        return np.asarray(values.astype(np.uint64 if values.itemsize == 8 else np.uint32), np.uint64)
    texts = column.cast(pa.large_binary()).dictionary_encode()  # a prompt's rows share their text
    distinct = np.array([_folded(text) for text in texts.dictionary.to_pylist()], np.uint64)
    return np.asarray(distinct[texts.indices.to_numpy()])


def _folded(text: bytes) -> int:
    bits = (_TEXT_START ^ len(text) * _LENGTH_MULTIPLIER) % 2**64
    for start in range(0, len(text), 8):
        bits = (bits ^ int.from_bytes(text[start : start + 8], "little")) * _MULTIPLIER % 2**64
    return bits
