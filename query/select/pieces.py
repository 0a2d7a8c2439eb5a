"""Dividing a selection into pieces that can each be read by one query, in order and in little memory."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Stretch:
    """Consecutive rows of an array, of which `n_rows` are selected."""

    rows: range
    n_rows: int


@dataclass(frozen=True)
class Piece:
    """The selected rows of some arrays that lie in a range."""

    arrays: list[int]
    rows: range


def pieces(stretches: dict[int, list[Stretch]], limit: int) -> Iterator[Piece]:
    """Each is all of some arrays or part of one, with about `limit` rows at most. `stretches` is in order, by array."""
    arrays: list[int] = []
    waiting: list[Stretch] = []
    n_waiting = 0
    for array, own in stretches.items():
        n_rows = sum(stretch.n_rows for stretch in own)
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


def _ranges(stretches: list[Stretch], limit: int) -> Iterator[range]:
    waiting: list[Stretch] = []
    n_waiting = 0
    for stretch in stretches:
        if waiting and n_waiting + stretch.n_rows > limit:
            yield _spanning(waiting)
            waiting, n_waiting = [], 0
        if stretch.n_rows > limit:
            yield from (stretch.rows[start : start + limit] for start in range(0, len(stretch.rows), limit))
        else:
            waiting.append(stretch)
            n_waiting += stretch.n_rows
    if waiting:
        yield _spanning(waiting)


def _spanning(stretches: list[Stretch]) -> range:
    return range(min(stretch.rows.start for stretch in stretches), max(stretch.rows.stop for stretch in stretches))
