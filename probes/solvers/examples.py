"""The rows that a probe learns from or is scored on, and passes over them.

A pass is a function of a piece of the rows. The pieces are done on threads or on a Ray cluster, and the results come
back in order, so that their sum repeats.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import torch

from actdb._util.arrays import NDArray
from actdb.probes.solvers.features import Features
from actdb.probes.solvers.row_list import PIECE_ROWS, RowList
from actdb.probes.solvers.sources import Held, Source, Streamed
from actdb.query.reduce.tasks import results_in_order
from actdb.query.select.stretches import Stretches

FEW_ROWS = 1 << 20  # up to this many rows, a few numbers for each stay in memory between passes
_VALUES_PER_THREAD = 1 << 22  # in a piece that a thread takes
_VALUES_PER_TASK = 1 << 27  # in a piece that a worker on Ray takes
_MOST_OUTPUTS = 1 << 23  # numbers that a pass makes from one piece
Result = TypeVar("Result")


@dataclass(frozen=True)
class Examples:
    """The stretches of `rows` have a `unit`, numbered from 0, and a `target`: a place in `classes`, or a number."""

    rows: RowList
    source: Source
    classes: NDArray | None
    n_units: int
    memory: int  # the budget, in bytes
    ray: Any = None  # the module, if passes run on a cluster

    @classmethod
    def given(cls, x: NDArray, targets: NDArray, classes: NDArray | None, device: torch.device, memory: int) -> Self:
        """Rows from an array. Each is a unit of its own."""
        places = np.arange(len(x))
        table = pa.table({"row": places, "unit": places, "target": targets, "length": np.ones_like(places)})
        return cls(RowList.of([Stretches(table)]), Held.given(x, device), classes, len(x), memory)

    def __len__(self) -> int:
        return self.rows.n_rows

    @property
    def width(self) -> int:
        return len(self.source.shift)

    @property
    def device(self) -> torch.device:
        return self.source.shift.device

    @property
    def n_classes(self) -> int:
        return 1 if self.classes is None else len(self.classes)

    @cached_property
    def mean_target(self) -> float:
        first = next(iter(self.rows))["target"][0]  # taken off, so that the mean of a constant is exact
        return float(first + sum((one["target"] - first) @ one.lengths for one in self.rows) / len(self))

    def held_if_small(self) -> "Examples":
        """Vectors that are held are here, so passes over them no longer run on a cluster."""
        if not isinstance(self.source, Streamed):
            return self
        source = self.source.held_if_small(self.rows, self.memory)
        return replace(self, source=source, ray=None if isinstance(source, Held) else self.ray)

    def subset(self, choose: Callable[[Stretches], NDArray], n_rows: int | None = None) -> "Examples":
        """`choose` is given each piece of `n_rows` in turn, and gives the ascending places of the rows to keep."""
        held_places = []

        def chosen() -> Iterator[Stretches]:
            for place, stretches in self.rows.pieces(n_rows):
                places = choose(stretches)
                if isinstance(self.source, Held):
                    held_places.append(place.start + places)
                yield Stretches.of_rows(stretches.rows_at(places))

        rows = RowList.of(chosen())
        source = self.source.take(np.concatenate(held_places)) if isinstance(self.source, Held) else self.source
        return replace(self, rows=rows, source=source)


def codes_of(stretches: Stretches, n_classes: int) -> NDArray:
    """Each stretch's class. The rows of a regression are all of class 0."""
    return stretches["target"] if n_classes > 1 else np.zeros(len(stretches.lengths), np.int16)


@dataclass(frozen=True)
class Piece:
    """Some rows. It is small until its properties, which have a value for each row, are asked for."""

    place: slice
    stretches: Stretches
    cell_of_stretch: NDArray
    source: Source
    n_classes: int

    @cached_property
    def features(self) -> Features:
        return self.source.features(self.place, self.stretches)

    @cached_property
    def targets(self) -> NDArray:
        return self.stretches.for_each_row(self.stretches["target"])

    @cached_property
    def cells(self) -> NDArray:
        return self.stretches.for_each_row(self.cell_of_stretch)

    @cached_property
    def strata(self) -> NDArray:
        return self.stretches.for_each_row(_strata(self.stretches, self.cell_of_stretch, self.n_classes))


def _strata(stretches: Stretches, cells: NDArray, n_classes: int) -> NDArray:
    """Each stretch's cell and class, as one number."""
    return np.asarray(cells.astype(np.int64) * n_classes + codes_of(stretches, n_classes))


@dataclass(frozen=True)
class DealtRows:
    """Examples whose units are dealt into cells."""

    examples: Examples
    cell_of_unit: NDArray
    n_cells: int
    _kept_pieces: dict[int, list[Piece]] = field(default_factory=dict, init=False)  # by their number of rows

    def strata_of(self, stretches: Stretches) -> NDArray:
        return _strata(stretches, self.cell_of_unit[stretches["unit"]], self.examples.n_classes)

    @cached_property
    def counts(self) -> NDArray:
        """The number of rows, [cells, classes]."""
        counts = np.zeros(self.n_cells * self.examples.n_classes, np.int64)
        for stretches in self.examples.rows:
            np.add.at(counts, self.strata_of(stretches), stretches.lengths)
        return counts.reshape(self.n_cells, -1)

    def sample(self, size: int) -> Self:
        """About `size` rows. Half are spread as the rows are, and half evenly over cells and classes."""
        counts = self.counts.ravel()
        rates = (size / 2 * (1 / counts.sum() + 1 / (np.count_nonzero(counts) * counts.clip(1)))).clip(max=1)
        random = np.random.default_rng(0)

        def choose(stretches: Stretches) -> NDArray:
            # The rows lie end to end, each as long as its rate, and one point falls in each unit of that length.
            own_rates = rates[self.strata_of(stretches)]
            ends = (own_rates * stretches.lengths).cumsum()
            points = np.arange(np.ceil(ends[-1]))
            points += random.random(len(points))
            points = points[points < ends[-1]]
            owners = ends.searchsorted(points, "right")
            from_end = np.ceil((ends[owners] - points) / own_rates[owners]).astype(np.int64)
            return np.asarray(stretches.starts[owners] + (stretches.lengths[owners] - from_end).clip(0))

        return replace(self, examples=self.examples.subset(choose))

    def pieces(self, n_rows: int) -> Iterable[Piece]:
        examples = self.examples
        pieces = (
            Piece(place, stretches, self.cell_of_unit[stretches["unit"]], examples.source, examples.n_classes)
            for place, stretches in examples.rows.pieces(n_rows)
        )
        if len(examples) > FEW_ROWS:
            return pieces
        if n_rows not in self._kept_pieces:
            self._kept_pieces[n_rows] = list(pieces)
        return self._kept_pieces[n_rows]

    def whole(self) -> Piece:
        """All rows as one piece, for work that needs them in memory anyway."""
        (piece,) = self.pieces(len(self.examples))
        return piece

    def each(self, work: Callable[[Piece], Result], *, threads: bool, n_outputs: int = 1) -> Iterator[Result]:
        """One pass: the result for each piece, in order.

        `threads` says that `work` uses one core, and may run on several. It makes `n_outputs` numbers for each row.
        """
        examples = self.examples
        n_rows = min(PIECE_ROWS, max(1, _MOST_OUTPUTS // n_outputs))
        if examples.ray:
            pieces = self.pieces(min(n_rows, max(1, _VALUES_PER_TASK // examples.width)))
            # A copy of a piece lacks what was cached in it, which the worker can make sooner than receive.
            return results_in_order(examples.ray, work, map(replace, pieces))
        if not threads or examples.device.type != "cpu":
            return map(work, self.pieces(n_rows))
        n_rows = min(n_rows, max(1, _VALUES_PER_THREAD // examples.width))
        n_threads = min(torch.get_num_threads(), -(-len(examples) // n_rows))
        return map(work, self.pieces(n_rows)) if n_threads == 1 else _on_threads(work, self.pieces(n_rows), n_threads)

    def total(self, work: Callable[[Iterable[Piece]], torch.Tensor], *, threads: bool = False) -> torch.Tensor:
        """One pass, for a sum that may be large. `work` adds up some pieces: all, unless they are shared out."""
        if not threads and not self.examples.ray:
            return work(self.pieces(PIECE_ROWS))
        results = self.each(partial(_of_one, work), threads=threads)
        total = next(results).clone()
        for result in results:
            total += result
        return total


def _of_one(work: Callable[[Iterable[Piece]], Result], piece: Piece) -> Result:
    return work([piece])


def _on_threads(work: Callable[[Piece], Result], pieces: Iterable[Piece], n_threads: int) -> Iterator[Result]:
    """As the pool's own `map`, but that would take all pieces at once."""
    running = deque[Future[Result]]()
    with ThreadPoolExecutor(n_threads) as pool:
        for piece in pieces:
            running.append(pool.submit(work, piece))
            if len(running) > 2 * n_threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)
