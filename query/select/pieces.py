"""Dividing a selection into pieces that can each be read by one query, in order and in little memory."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Extent:
    """Consecutive rows of an array, of which `n_rows` are selected."""

    rows: range
    n_rows: int


@dataclass(frozen=True)
class Piece:
    """The selected rows of some arrays that lie in a range."""

    arrays: list[int]
    rows: range


def pieces(extents: dict[int, list[Extent]], limit: int) -> Iterator[Piece]:
    """Each is all of some arrays or part of one, with about `limit` rows at most. `extents` is in order, by array."""
    arrays: list[int] = []
    waiting: list[Extent] = []
    n_waiting = 0
    for array, own in extents.items():
        n_rows = sum(extent.n_rows for extent in own)
        if arrays and n_waiting + n_rows > limit:
            yield Piece(arrays, _spanning(waiting))
            arrays, waiting, n_waiting = [], [], 0
        if n_rows > limit:
            yield from (Piece([array], rows) for rows in _ranges(own, limit))
        else:
            arrays.append(array)
            waiting += own
            n_waiting += n_rows
    if arrays:
        yield Piece(arrays, _spanning(waiting))


def _ranges(extents: list[Extent], limit: int) -> Iterator[range]:
    waiting: list[Extent] = []
    n_waiting = 0
    for extent in extents:
        if waiting and n_waiting + extent.n_rows > limit:
            yield _spanning(waiting)
            waiting, n_waiting = [], 0
        if extent.n_rows > limit:
            yield from (extent.rows[start : start + limit] for start in range(0, len(extent.rows), limit))
        else:
            waiting.append(extent)
            n_waiting += extent.n_rows
    if waiting:
        yield _spanning(waiting)


def _spanning(extents: list[Extent]) -> range:
    return range(min(extent.rows.start for extent in extents), max(extent.rows.stop for extent in extents))
