"""What the vector functions compute. Arguments arrive as Arrow arrays with no NULL in them.

Stored rows are multiplied in float32, and lists among themselves in float64.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from actdb.query.handles import Handles, Place, common_width
from actdb.query.sums import Sums
from actdb.query.tiles import gather, stored_tiles
from actdb.store.encodings import NDArray
from actdb.store.errors import Error, listing
from actdb.store.vectors import Saved

if TYPE_CHECKING:
    from actdb.query.functions import Scope


class _Operand(Protocol):
    """A column of vectors: handles, lists or saved names."""

    def tiles(self) -> Iterator[tuple[object, Place, Tensor]]:
        """Yield (what to call them, places, [rows, width]) until every row is covered."""

    def take(self, place: Place, width: int, partner: object) -> Tensor:
        """These rows, [rows, width], or [width] if they are all one vector."""


class _Stored:
    def __init__(self, handles: Handles) -> None:
        self.handles = handles

    def tiles(self) -> Iterator[tuple[object, Place, Tensor]]:
        return ((source, place, tile.float()) for source, place, tile in stored_tiles(self.handles))

    def take(self, place: Place, width: int, partner: object) -> Tensor:
        handles = self.handles[place]
        sources = handles.distinct()
        for source in sources:
            _check_width(source, source.values.spec.width, partner, width)
        if len(sources) == 1 and (handles.rows == handles.rows[0]).all():
            return gather(handles[:1], width)[0]
        return gather(handles, width)


class _Lists:
    def __init__(self, column: pa.Array) -> None:
        values = column.flatten()
        if values.null_count:
            raise Error("A list used as a vector holds NULL. Give numbers only.")
        self._values = _as_floats(values).to_numpy()
        self._lengths = pc.list_value_length(column).to_numpy()
        self._starts = self._lengths.cumsum() - self._lengths

    def tiles(self) -> Iterator[tuple[object, Place, Tensor]]:
        for width in np.unique(self._lengths).tolist():
            place = np.flatnonzero(self._lengths == width)
            yield "a list", place, self._rows(place, width)

    def take(self, place: Place, width: int, partner: object) -> Tensor:
        for other in np.unique(self._lengths[place]).tolist():
            _check_width("the list", other, partner, width)
        return self._rows(place, width)

    def _rows(self, place: Place, width: int) -> Tensor:
        windows = np.lib.stride_tricks.sliding_window_view(self._values, width)
        return torch.from_numpy(windows[self._starts[place]]).double()


class _Named:
    def __init__(self, scope: "Scope", column: pa.Array) -> None:
        encoded = column.dictionary_encode()
        self.saved = [scope.saved(name) for name in encoded.dictionary.to_pylist()]
        self.codes: NDArray = encoded.indices.to_numpy()

    def tiles(self) -> Iterator[tuple[object, Place, Tensor]]:
        for code, saved in enumerate(self.saved):
            place = np.flatnonzero(self.codes == code)
            yield f"vector {saved.name!r}", place, self.vector(code).expand(len(place), -1)

    def take(self, place: Place, width: int, partner: object) -> Tensor:
        codes = np.unique(self.codes[place]) if len(self.saved) > 1 else np.zeros(1, int)
        for code in codes:
            _check_width(f"vector {self.saved[code].name!r}", self.saved[code].weights.shape[1], partner, width)
        if len(codes) == 1:
            return self.vector(codes[0])
        return torch.stack([self.vector(code) for code in codes])[codes.searchsorted(self.codes[place])]

    def vector(self, code: int) -> Tensor:
        saved = self.saved[code]
        if len(saved.weights) > 1:
            raise Error(f"{saved.name!r} has {len(saved.weights)} components, and one is needed here. Use project().")
        return torch.from_numpy(saved.weights[0])


def _as_floats(values: pa.Array) -> pa.Array:
    if pa.types.is_decimal(values.type):  # by way of text, since Arrow's direct cast is off in the last digit
        values = values.cast(pa.string())
    return values if values.type == pa.float32() else values.cast(pa.float64(), safe=False)


def _check_width(first: object, first_width: int, second: object, second_width: int) -> None:
    if first_width != second_width:
        raise Error(
            f"The widths differ: {first} is {first_width} wide, and {second} is {second_width}. "
            "Keep to one site and model, or use a vector of the same width."
        )


def _operand(scope: "Scope", column: pa.Array) -> _Operand:
    if pa.types.is_struct(column.type):
        return _Stored(scope.handles(column))
    return _Named(scope, column) if pa.types.is_string(column.type) else _Lists(column)


def _pairs(scope: "Scope", a: pa.Array, b: pa.Array) -> Iterator[tuple[Place, Tensor, Tensor]]:
    right = _operand(scope, b)
    for name, place, x in _operand(scope, a).tiles():
        yield place, x, right.take(place, x.shape[1], name)


def _numbers(n: int, pieces: Iterator[tuple[Place, Tensor]]) -> NDArray:
    out = np.empty(n)
    for place, values in pieces:
        out[place] = values.numpy()
    return out


def _lists(n: int, pieces: Iterator[tuple[Place, Tensor]]) -> pa.Array:
    arrays, order, start = [], np.empty(n, np.int64), 0
    for place, values in pieces:
        offsets = np.arange(len(values) + 1, dtype=np.int64) * values.shape[1]
        arrays.append(pa.LargeListArray.from_arrays(offsets, values.reshape(-1).numpy()))
        order[place] = np.arange(start, start + len(values))
        start += len(values)
    return pa.concat_arrays(arrays).take(order)


def _symmetric(scope: "Scope", a: pa.Array, b: pa.Array, measure: Callable[[Tensor, Tensor], Tensor]) -> NDArray:
    """Stream over the side with more stored rows, which is then read in place."""
    if pa.types.is_struct(b.type) and (not pa.types.is_struct(a.type) or a[0] == a[-1]):
        a, b = b, a
    return _numbers(len(a), ((place, measure(x, y.to(x.dtype))) for place, x, y in _pairs(scope, a, b)))


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return torch.mv(x, y) if y.dim() == 1 else torch.linalg.vecdot(x, y)


def _norms(scope: "Scope", column: pa.Array) -> NDArray:
    operand = _operand(scope, column)
    if isinstance(operand, _Stored):
        return operand.handles.norms().astype(np.float64)
    if isinstance(operand, _Named):
        return np.array([float(operand.vector(code).norm()) for code in range(len(operand.saved))])[operand.codes]
    return _numbers(len(column), ((place, x.norm(dim=1)) for _, place, x in operand.tiles()))


def vec(scope: "Scope", a: pa.Array) -> pa.Array:
    return _lists(len(a), ((place, x.float()) for _, place, x in _operand(scope, a).tiles()))


def dim(scope: "Scope", a: pa.Array, index: pa.Array) -> pa.Array:
    indices, operand = index.to_numpy(), _operand(scope, a)

    def pieces() -> Iterator[tuple[Place, Tensor]]:
        for name, place, x in stored_tiles(operand.handles) if isinstance(operand, _Stored) else operand.tiles():
            wanted = indices[place]
            for i in wanted[(wanted < 0) | (wanted >= x.shape[1])]:
                raise Error(f"There is no dimension {i}: {name} has dimensions 0-{x.shape[1] - 1}.")
            yield place, x.gather(1, torch.tensor(wanted)[:, None])[:, 0].double()

    return pa.array(_numbers(len(a), pieces()))


def norm(scope: "Scope", a: pa.Array) -> pa.Array:
    return pa.array(_norms(scope, a))


def dot(scope: "Scope", a: pa.Array, b: pa.Array) -> pa.Array:
    return pa.array(_symmetric(scope, a, b, _dot))


def cosine(scope: "Scope", a: pa.Array, b: pa.Array) -> pa.Array:
    dots, scale = _symmetric(scope, a, b, _dot), _norms(scope, a) * _norms(scope, b)
    return pa.array((dots / np.where(scale == 0, 1, scale)).clip(-1, 1), mask=scale == 0)


def distance(scope: "Scope", a: pa.Array, b: pa.Array) -> pa.Array:
    return pa.array(_symmetric(scope, a, b, lambda x, y: (x - y).norm(dim=1)))


def vec_add(scope: "Scope", a: pa.Array, b: pa.Array) -> pa.Array:
    return _lists(len(a), ((place, x.double() + y) for place, x, y in _pairs(scope, a, b)))


def vec_sub(scope: "Scope", a: pa.Array, b: pa.Array) -> pa.Array:
    return _lists(len(a), ((place, x.double() - y) for place, x, y in _pairs(scope, a, b)))


def vec_scale(scope: "Scope", a: pa.Array, factor: pa.Array) -> pa.Array:
    return _scaled(scope, a, factor.to_numpy())


def unit(scope: "Scope", a: pa.Array) -> pa.Array:
    norms = _norms(scope, a)
    return _scaled(scope, a, 1 / np.where(norms == 0, 1, norms)).take(pa.array(np.arange(len(a)), mask=norms == 0))


def _scaled(scope: "Scope", a: pa.Array, factors: NDArray) -> pa.Array:
    tiles = _operand(scope, a).tiles()
    return _lists(len(a), ((place, x * torch.tensor(factors[place])[:, None]) for _, place, x in tiles))


def _mapped(scope: "Scope", a: pa.Array, names: pa.Array) -> Iterator[tuple[Saved, NDArray, Tensor]]:
    """Apply each row's saved map, and yield (map, places, [rows, components])."""
    maps = _Named(scope, names)
    for code, saved in enumerate(maps.saved):
        places = np.flatnonzero(maps.codes == code)
        weights = torch.from_numpy(saved.weights)
        for name, place, x in _operand(scope, a.take(places)).tiles():
            _check_width(f"vector {saved.name!r}", weights.shape[1], name, x.shape[1])
            yield saved, places[place], (x @ weights.to(x.dtype).T).double() + torch.tensor(saved.bias)


def project(scope: "Scope", a: pa.Array, names: pa.Array) -> pa.Array:
    return _lists(len(a), ((place, scores) for _, place, scores in _mapped(scope, a, names)))


def decision(scope: "Scope", a: pa.Array, names: pa.Array) -> pa.Array:
    out = np.empty(len(a))
    for saved, place, scores in _mapped(scope, a, names):
        if scores.shape[1] > 1:
            raise Error(f"{saved.name!r} has {scores.shape[1]} outputs. Use project() for all of them.")
        out[place] = scores[:, 0].numpy()
    return pa.array(out)


def predict(scope: "Scope", a: pa.Array, names: pa.Array) -> pa.Array:
    out = np.empty(len(a), object)
    for saved, place, scores in _mapped(scope, a, names):
        out[place] = np.array(_classes(saved), object)[_per_class(scores).argmax(1).numpy()]
    return pa.array(out, pa.string())


def probability(scope: "Scope", a: pa.Array, names: pa.Array, wanted: pa.Array) -> pa.Array:
    out = np.empty(len(a))
    wanted = _as_floats(wanted) if pa.types.is_decimal(wanted.type) else wanted
    for saved, place, scores in _mapped(scope, a, names):
        classes, asked = _classes(saved), wanted.take(place).cast(pa.string())
        if saved.origin["settings"]["kind"] not in ("logistic", "lda"):
            raise Error(f"Probe {saved.name!r} gives no probabilities; logistic and lda do. Use decision().")
        columns = pc.index_in(asked, pa.array(classes))
        for unknown in asked.filter(columns.is_null()):
            raise Error(f"Probe {saved.name!r} has no class {unknown.as_py()!r}. Its classes: {listing(classes)}.")
        out[place] = _per_class(scores).softmax(1).numpy()[np.arange(len(place)), columns.to_numpy()]
    return pa.array(out)


def _classes(saved: Saved) -> list[str]:
    if not saved.origin.get("classes"):
        raise Error(f"{saved.name!r} is not a saved classifier. Use decision() or project().")
    return list(pa.array(saved.origin["classes"]).cast(pa.string()).to_pylist())


def _per_class(scores: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores


def centroid(scope: "Scope", lists: pa.Array) -> pa.Array:
    column = lists.flatten()
    groups = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).to_numpy())
    if column.null_count:
        column, groups = column.drop_null(), groups[column.is_valid().to_numpy(zero_copy_only=False)]
    handles = scope.handles(column)
    counts = np.bincount(groups, minlength=len(lists))
    stops = counts.cumsum()
    distinct = {source.values.spec.width for source in handles.distinct()}
    if len(distinct) > 1:
        widths = np.array(
            [common_width(handles[slice(b - n, b)].distinct()) for n, b in zip(counts, stops, strict=True)]
        )
    else:
        widths = np.full(len(lists), max(distinct, default=0))

    def pieces() -> Iterator[tuple[Place, Tensor]]:
        for width in np.unique(widths).tolist():
            alike = np.flatnonzero(widths == width)
            rows: Place = slice(None) if len(alike) == len(lists) else widths[groups] == width
            sums = Sums(len(lists), width)
            sums.add(handles[rows], groups[rows])
            scope.notices += sums.outlier_notices()
            yield alike, sums.means()[alike]

    return _lists(len(lists), pieces()).take(pa.array(np.arange(len(lists)), mask=counts == 0))
