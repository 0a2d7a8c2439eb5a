"""What the vector functions compute. Arguments arrive as Arrow arrays with no NULL in them.

Rows are read in the order in which they are stored, so each piece of a result comes with its places in the column.
A place is a position in the batch that DuckDB passed, and not a row's number in its array.
Stored rows are multiplied in float32, and lists among themselves in float64.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing
from actdb.query.scan.handles import Handles, Indexer, StoredArray, common_width
from actdb.query.scan.sums import Sums
from actdb.query.scan.tiles import check_width, dots, gather, mapped_chunks, pick, tiles
from actdb.query.sql.scope import QueryScope
from actdb.readouts.readout import Readout, check_is_linear, misplaced
from actdb.store.contents.vectors import SavedVector
from actdb.store.format.encodings import width_of


class _Operand(Protocol):
    """A column of vectors: handles, lists or saved names."""

    def tiles(self) -> Iterator[tuple[object, Indexer, NDArray]]:
        """Yield (their name in errors, places, [rows, width]) until every row is covered."""

    def take(self, place: Indexer, width: int, partner: object) -> NDArray:
        """These rows as [rows, width], or [width] if all are one vector. `partner` names the other operand."""


class _Stored:
    def __init__(self, handles: Handles) -> None:
        self.handles = handles

    def tiles(self) -> Iterator[tuple[object, Indexer, NDArray]]:
        return tiles(self.handles)

    def take(self, place: Indexer, width: int, partner: object) -> NDArray:
        handles = self.handles[place]
        stored_arrays = handles.distinct()
        for stored_array in stored_arrays:
            check_width(stored_array, stored_array.values.spec.width, partner, width)
        if len(stored_arrays) == 1 and (handles.rows == handles.rows[0]).all():
            return gather(handles[:1], width).ravel()
        return gather(handles, width)


class _Lists:
    def __init__(self, column: pa.Array) -> None:
        values = column.flatten()
        if values.null_count:
            raise Error("A list used as a vector holds NULL. Give numbers only.")
        self._values = _as_floats(values).to_numpy()
        self._lengths = pc.list_value_length(column).to_numpy()
        self._starts = self._lengths.cumsum() - self._lengths

    def tiles(self) -> Iterator[tuple[object, Indexer, NDArray]]:
        for width in np.unique(self._lengths).tolist():
            place = np.flatnonzero(self._lengths == width)
            yield "a list", place, self._rows(place, width)

    def take(self, place: Indexer, width: int, partner: object) -> NDArray:
        for other in np.unique(self._lengths[place]).tolist():
            check_width("the list", other, partner, width)
        return self._rows(place, width)

    def _rows(self, place: Indexer, width: int) -> NDArray:
        # A view of every stretch of `width` values, from which each list is picked by its start.
        windows = np.lib.stride_tricks.sliding_window_view(self._values, width)
        return np.asarray(windows[self._starts[place]], np.float64)


class _Named:
    def __init__(self, scope: QueryScope, column: pa.Array) -> None:
        encoded = column.dictionary_encode()
        self.saved = [scope.saved(name) for name in encoded.dictionary.to_pylist()]
        self.codes: NDArray = encoded.indices.to_numpy()  # for each row, which of `saved` it names

    def tiles(self) -> Iterator[tuple[object, Indexer, NDArray]]:
        for code, saved in enumerate(self.saved):
            place = np.flatnonzero(self.codes == code)
            yield f"vector {saved.name!r}", place, np.tile(self.vector(code), (len(place), 1))

    def take(self, place: Indexer, width: int, partner: object) -> NDArray:
        codes = np.unique(self.codes[place]) if len(self.saved) > 1 else np.zeros(1, int)
        for code in codes:
            check_width(f"vector {self.saved[code].name!r}", self.saved[code].weights.shape[1], partner, width)
        if len(codes) == 1:
            return self.vector(codes[0])
        return np.stack([self.vector(code) for code in codes])[codes.searchsorted(self.codes[place])]

    def vector(self, code: int) -> NDArray:
        return _single(self.saved[code])


@lru_cache(16)
def _repeated(name: str, n: int) -> pa.Array:
    return pa.repeat(name, n)


def _one_name(column: pa.Array) -> str | None:
    """The name that every row has, if there is one. Far quicker than finding the distinct names."""
    first: str = column[0].as_py()
    return first if column.equals(_repeated(first, len(column))) else None


def _single(saved: SavedVector) -> NDArray:
    """A saved direction, as [width]."""
    if len(saved.weights) > 1 or saved.later_layers:
        check_is_linear(saved)
        raise Error(f"{saved.name!r} has {len(saved.weights)} components, and one is needed here. Use project().")
    return saved.weights.ravel()


def _as_floats(values: pa.Array) -> pa.Array:
    if pa.types.is_decimal(values.type):  # by way of text, since Arrow's direct cast is off in the last digit
        values = values.cast(pa.string())
    return values if values.type == pa.float32() else values.cast(pa.float64(), safe=False)


def _operand(scope: QueryScope, column: pa.Array) -> _Operand:
    if pa.types.is_struct(column.type):
        return _Stored(scope.handles(column))
    return _Named(scope, column) if pa.types.is_string(column.type) else _Lists(column)


def _pairs(scope: QueryScope, a: pa.Array, b: pa.Array) -> Iterator[tuple[Indexer, NDArray, NDArray]]:
    """Yield (places, a tile of `a`, the matching rows of `b`)."""
    right = _operand(scope, b)
    for name, place, x in _operand(scope, a).tiles():
        yield place, x, right.take(place, x.shape[1], name)


def _numbers(n: int, results: Iterator[tuple[Indexer, NDArray]]) -> NDArray:
    """Put (places, numbers) together as one column."""
    out = np.empty(n)
    for place, values in results:
        out[place] = values
    return out


def _lists(n: int, results: Iterator[tuple[Indexer, NDArray]]) -> pa.Array:
    """Put (places, [rows, width]) together as one column of lists."""
    arrays = []
    order = np.empty(n, np.int64)
    start = 0
    for place, values in results:
        offsets = np.arange(len(values) + 1, dtype=np.int64) * values.shape[1]
        arrays.append(pa.LargeListArray.from_arrays(offsets, values.reshape(-1)))
        order[place] = np.arange(start, start + len(values))
        start += len(values)
    return pa.concat_arrays(arrays).take(order)


def _scanned_first(a: pa.Array, b: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The first operand is read in tiles. It should be handles, and not one handle repeated, if there is a choice."""
    swap = pa.types.is_struct(b.type) and (not pa.types.is_struct(a.type) or a[0] == a[-1])
    return (b, a) if swap else (a, b)


def _symmetric(scope: QueryScope, a: pa.Array, b: pa.Array, measure: Callable[[NDArray, NDArray], NDArray]) -> NDArray:
    """Apply a measure for which the operands' order does not matter."""
    pairs = _pairs(scope, *_scanned_first(a, b))
    return _numbers(len(a), ((place, measure(x, y.astype(x.dtype, copy=False))) for place, x, y in pairs))


def _dots(scope: QueryScope, a: pa.Array, b: pa.Array) -> NDArray:
    a, b = _scanned_first(a, b)
    if pa.types.is_struct(a.type) and pa.types.is_string(b.type):
        name = _one_name(b)
        if name is not None:  # the fast path, for stored rows against one saved vector
            return dots(scope.handles(a), _single(scope.saved(name)), f"vector {name!r}")
    return _symmetric(scope, a, b, np.vecdot)


def _norms(scope: QueryScope, column: pa.Array) -> NDArray:
    operand = _operand(scope, column)
    if isinstance(operand, _Stored):
        return operand.handles.norms().astype(np.float64)
    if isinstance(operand, _Named):
        return np.array([np.linalg.norm(operand.vector(code)) for code in range(len(operand.saved))])[operand.codes]
    return _numbers(len(column), ((place, np.linalg.norm(x, axis=1)) for _, place, x in operand.tiles()))


def vec(scope: QueryScope, a: pa.Array) -> pa.Array:
    return _lists(len(a), ((place, x.astype(np.float32, copy=False)) for _, place, x in _operand(scope, a).tiles()))


def dim(scope: QueryScope, a: pa.Array, index: pa.Array) -> pa.Array:
    indices = index.to_numpy()
    operand = _operand(scope, a)
    out = np.empty(len(a))
    blocks: Iterator[tuple[object, Indexer, NDArray, NDArray]]
    if isinstance(operand, _Stored):
        blocks = mapped_chunks(operand.handles)  # as stored, so that only the wanted number of each row is widened
    else:
        blocks = ((name, place, x, np.arange(len(x))) for name, place, x in operand.tiles())
    for name, place, x, offsets in blocks:
        wanted, width = indices[place], width_of(x)
        outside = wanted[(wanted < 0) | (wanted >= width)]
        if len(outside):
            raise Error(f"There is no dimension {outside[0]}: {name} has dimensions 0-{width - 1}.")
        out[place] = pick(x, offsets, wanted) if isinstance(operand, _Stored) else x[offsets, wanted]
    return pa.array(out)


def norm(scope: QueryScope, a: pa.Array) -> pa.Array:
    return pa.array(_norms(scope, a))


def dot(scope: QueryScope, a: pa.Array, b: pa.Array) -> pa.Array:
    # Skipping pa.array's type inference matters here: this runs for every 2,048 rows of a scan.
    return pa.Array.from_buffers(pa.float64(), len(a), [None, pa.py_buffer(_dots(scope, a, b))])


def cosine(scope: QueryScope, a: pa.Array, b: pa.Array) -> pa.Array:
    products = _dots(scope, a, b)
    scale = _norms(scope, a) * _norms(scope, b)
    return pa.array((products / np.where(scale == 0, 1, scale)).clip(-1, 1), mask=scale == 0)


def distance(scope: QueryScope, a: pa.Array, b: pa.Array) -> pa.Array:
    return pa.array(_symmetric(scope, a, b, _euclidean))


def _euclidean(x: NDArray, y: NDArray) -> NDArray:
    gap = x - y
    return np.asarray(np.sqrt(np.vecdot(gap, gap)))


def vec_add(scope: QueryScope, a: pa.Array, b: pa.Array) -> pa.Array:
    return _lists(len(a), ((place, x.astype(np.float64) + y) for place, x, y in _pairs(scope, a, b)))


def vec_sub(scope: QueryScope, a: pa.Array, b: pa.Array) -> pa.Array:
    return _lists(len(a), ((place, x.astype(np.float64) - y) for place, x, y in _pairs(scope, a, b)))


def vec_scale(scope: QueryScope, a: pa.Array, factor: pa.Array) -> pa.Array:
    return _scaled(scope, a, factor.to_numpy())


def unit(scope: QueryScope, a: pa.Array) -> pa.Array:
    norms = _norms(scope, a)
    return _with_nulls(_scaled(scope, a, 1 / np.where(norms == 0, 1, norms)), norms == 0)


def _with_nulls(column: pa.Array, is_null: NDArray) -> pa.Array:
    return column.take(pa.array(np.arange(len(column)), mask=is_null))


def _scaled(scope: QueryScope, a: pa.Array, factors: NDArray) -> pa.Array:
    parts = _operand(scope, a).tiles()
    return _lists(len(a), ((place, x * factors[place][:, None]) for _, place, x in parts))


def _mapped(scope: QueryScope, a: pa.Array, names: pa.Array) -> Iterator[tuple[SavedVector, NDArray, NDArray]]:
    """Apply each row's saved map, and yield (map, places, [rows, components])."""
    maps = _Named(scope, names)
    for code, saved in enumerate(maps.saved):
        places = np.flatnonzero(maps.codes == code)
        readout = Readout.of(saved)
        for name, place, x in _operand(scope, a.take(places)).tiles():
            check_width(f"vector {saved.name!r}", readout.width, name, x.shape[1])
            if isinstance(name, StoredArray):
                scope.add_notice(misplaced(saved, name.values.spec.site, name.values.spec.layer))
            yield saved, places[place], _row_scores(readout, x)


def _row_scores(readout: Readout, x: NDArray) -> NDArray:
    """The weights take the rows' type, and the biases stay in float64."""
    own = readout.converted(lambda values: values.astype(x.dtype) if values.ndim == 2 else values)
    return np.asarray(own.row_scores(own.outputs(x)))


def project(scope: QueryScope, a: pa.Array, names: pa.Array) -> pa.Array:
    return _lists(len(a), ((place, scores) for _, place, scores in _mapped(scope, a, names)))


def decision(scope: QueryScope, a: pa.Array, names: pa.Array) -> pa.Array:
    out = np.empty(len(a))
    for saved, place, scores in _mapped(scope, a, names):
        if scores.shape[1] > 1:
            raise Error(f"{saved.name!r} has {scores.shape[1]} outputs. Use project() for all of them.")
        out[place] = scores[:, 0]
    return pa.array(out)


def predict(scope: QueryScope, a: pa.Array, names: pa.Array) -> pa.Array:
    out = np.empty(len(a), object)
    for saved, place, scores in _mapped(scope, a, names):
        out[place] = np.array(_classes(saved), object)[scores_per_class(scores).argmax(axis=1)]
    return pa.array(out, pa.string())


def probability(scope: QueryScope, a: pa.Array, names: pa.Array, wanted: pa.Array) -> pa.Array:
    out = np.empty(len(a))
    wanted = _as_floats(wanted) if pa.types.is_decimal(wanted.type) else wanted
    for saved, place, scores in _mapped(scope, a, names):
        classes, asked = _classes(saved), wanted.take(place).cast(pa.string())
        if saved.origin["settings"]["kind"] not in ("logistic", "lda", "mlp"):
            raise Error(f"Probe {saved.name!r} gives no probabilities; logistic, lda and mlp do. Use decision().")
        columns = pc.index_in(asked, pa.array(classes))
        if columns.null_count:
            unknown = asked.filter(columns.is_null())[0].as_py()
            raise Error(f"Probe {saved.name!r} has no class {unknown!r}. Its classes: {listing(classes)}.")
        logits = scores_per_class(scores)
        out[place] = np.exp(logits[np.arange(len(place)), columns.to_numpy()] - np.logaddexp.reduce(logits, axis=1))
    return pa.array(out)


def _classes(saved: SavedVector) -> list[str]:
    if not saved.origin.get("classes"):
        raise Error(f"{saved.name!r} is not a saved classifier. Use decision() or project().")
    return list(pa.array(saved.origin["classes"]).cast(pa.string()).to_pylist())


def scores_per_class(scores: NDArray) -> NDArray:
    """Scores as [rows, classes]. A probe of two classes gives one score, which is the second's lead over the first."""
    return np.hstack([np.zeros_like(scores), scores]) if scores.shape[1] == 1 else scores


def centroid(scope: QueryScope, lists: pa.Array) -> pa.Array:
    """Each list holds the handles of one group, which DuckDB has collected."""
    column = lists.flatten()
    groups = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).to_numpy())
    if column.null_count:
        groups = groups[column.is_valid().to_numpy(zero_copy_only=False)]
        column = column.drop_null()
    handles = scope.handles(column)
    counts = np.bincount(groups, minlength=len(lists))
    distinct_widths = {stored_array.values.spec.width for stored_array in handles.distinct()}
    if len(distinct_widths) > 1:
        bounds = pairwise([0, *counts.cumsum()])
        widths = np.array([common_width(handles[start:stop].distinct()) for start, stop in bounds])
    else:
        widths = np.full(len(lists), max(distinct_widths, default=0))

    def results() -> Iterator[tuple[Indexer, NDArray]]:
        for width in np.unique(widths).tolist():
            of_width = np.flatnonzero(widths == width)
            rows: Indexer = slice(None) if len(of_width) == len(lists) else widths[groups] == width
            sums = Sums(len(lists), width)
            sums.add(handles[rows], groups[rows])
            scope.notices += sums.outlier_notices()
            yield of_width, sums.means()[of_width]

    return _with_nulls(_lists(len(lists), results()), counts == 0)
