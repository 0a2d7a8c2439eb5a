"""Reading a CSV file's cells, which are all text, as numbers or booleans where that loses nothing."""

import pyarrow as pa
import pyarrow.compute as pc

# The narrowest type comes first. 007 and long identifiers match none, so they stay text.
_TYPE_PATTERNS = {
    pa.int64(): r"^-?(0|[1-9]\d{0,17})$",
    pa.float64(): r"^[-+]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?$",
    pa.bool_(): r"(?i)^(true|false)$",
}
# What a person would take for a number, such as 0,5 or 1 000 or (12) or 40%.
_ANY_NUMBER = r"^[-+−(]?\p{Nd}[\p{Nd}.,．\p{Zs}]*[-)%]?$"
_MOSTLY = 0.5


def types_that_fit(cells: pa.ChunkedArray) -> set[pa.DataType]:
    filled = _trimmed(cells).drop_null()
    if not len(filled):
        return {pa.null(), *_TYPE_PATTERNS}
    return {t for t, pattern in _TYPE_PATTERNS.items() if pc.all(pc.match_substring_regex(filled, pattern)).as_py()}


def first_odd_number(cells: pa.ChunkedArray) -> int | None:
    """If these cells are mostly numbers, in any spelling, the index of the first that is not a plain one."""
    trimmed = _trimmed(cells)
    if (pc.mean(pc.match_substring_regex(trimmed, _ANY_NUMBER)).as_py() or 0) < _MOSTLY:
        return None
    index: int = pc.index(pc.match_substring_regex(trimmed, _TYPE_PATTERNS[pa.float64()]), False).as_py()
    return None if index < 0 else index


def typed(cells: pa.ChunkedArray, fitting: set[pa.DataType]) -> pa.ChunkedArray:
    """Cast cells to the narrowest of the types that fit their whole column. An empty cell is NULL."""
    if pa.null() in fitting:
        return pa.chunked_array([pa.nulls(len(cells))])
    for type_ in _TYPE_PATTERNS:
        if type_ in fitting:
            return _trimmed(cells).cast(type_)
    return _null_if_empty(cells)


def _trimmed(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return _null_if_empty(pc.utf8_trim_whitespace(cells))


def _null_if_empty(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.if_else(pc.equal(cells, ""), None, cells)
