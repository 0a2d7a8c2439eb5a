"""The `act` column: a handle names an array and a row, and means the same in every session."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.store.format.arrays import Array, UnkeptArray, norm_array, unkept_specs, value_arrays
from actdb.store.format.records import ArraySpec, Run
from actdb.store.store import Store

HANDLE = 'STRUCT("array" BIGINT, "row" BIGINT)'
HANDLE_TYPE = pa.struct([("array", pa.int64()), ("row", pa.int64())])
Indexer = slice | NDArray  # places in a column: a slice where they are contiguous, since that copies nothing
# A long array's median norm is that of a sample, which is read in short stretches so that it touches few pages.
_N_STRETCHES = 256
_STRETCH_ROWS = 16


def array_id(run: Run, spec: ArraySpec) -> int:
    """A hash, so that every session gives an array the same number. It loses one bit, to fit a signed BIGINT."""
    return xxhash.xxh3_64_intdigest(f"{run.id}/{spec.site}/{spec.layer}".encode()) >> 1


@dataclass(frozen=True)
class StoredArray:
    """The vectors of one run, site and layer. Their norms are one column of an array that the whole run shares."""

    values: Array
    norms: Array
    norm_column: int

    def __str__(self) -> str:
        spec = self.values.spec
        return f"{spec.site} at layer {spec.layer} of run {self.values.run.name!r}"

    def read_norms(self, rows: NDArray) -> NDArray:
        out = np.empty(len(rows), np.float32)
        for chunk, place, offsets in self.norms.by_chunk(rows):
            out[place] = self.chunk_norms(chunk, offsets)
        return out

    def chunk_norms(self, chunk: int, offsets: NDArray) -> NDArray:
        return self.norms.chunk(chunk, offsets)[:, self.norm_column][offsets]


class StoredArrays(dict[int, StoredArray]):
    """The arrays that handles can name, by `array_id`."""

    def follow(self, store: Store, runs: list[Run]) -> None:
        """Hold the arrays of these runs and no others. Queries on other threads may be reading meanwhile."""
        for run in runs:
            self._add(store, run)
        run_ids = {run.id for run in runs}
        for key in [key for key, stored_array in self.items() if stored_array.values.run.id not in run_ids]:
            del self[key]

    def _add(self, store: Store, run: Run) -> None:
        for spec in unkept_specs(run):
            unkept = UnkeptArray(run, spec, store.folder(run))
            self[array_id(run, spec)] = StoredArray(unkept, unkept, 0)
        if not run.arrays:
            return
        known = self.get(array_id(run, run.arrays[0]))
        # A run that was removed and made again has the same id, but is another instance.
        if known is not None and (known.values.run, known.values.run.instance) == (run, run.instance):
            return
        norms = norm_array(run, store.folder(run))
        for column, array in enumerate(value_arrays(run, store.folder(run))):
            self[array_id(run, array.spec)] = StoredArray(array, norms, column)

    def unrounded(self, key: float) -> int:
        """The id that became this float. Its 53 leading bits still tell a store's arrays apart."""
        matches = [exact for exact in list(self) if float(exact) == key]
        return matches[0] if len(matches) == 1 else -1  # which is no array's

    def __missing__(self, key: int) -> StoredArray:
        raise foreign_handle_error()


def foreign_handle_error() -> Error:
    return Error(
        "An act belongs to no run of this store: its run was removed, or it comes from elsewhere. "
        "Take handles from this store's activations view."
    )


@dataclass(frozen=True)
class Handles:
    """A column of handles. `arrays` holds each one's `array_id`, and `rows` its row in that array."""

    stored_arrays: StoredArrays
    arrays: NDArray
    rows: NDArray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: Indexer) -> "Handles":
        return Handles(self.stored_arrays, self.arrays[place], self.rows[place])

    def by_array(self) -> Iterator[tuple[StoredArray, Indexer, NDArray]]:
        """Yield (array, places among these handles, rows), with the rows ascending."""
        arrays, rows = self.arrays, self.rows
        if not len(rows):
            return
        # A scan mostly brings ascending rows of one array. `count_nonzero` is quicker than `any` at finding that.
        if not np.count_nonzero(arrays != arrays[0]):
            if not np.count_nonzero(rows[1:] < rows[:-1]):
                yield self.stored_arrays[int(arrays[0])], slice(0, len(rows)), rows
            else:
                order = np.argsort(rows, kind="stable")
                yield self.stored_arrays[int(arrays[0])], order, rows[order]
            return
        order = np.lexsort((rows, arrays))
        for place in np.split(order, np.flatnonzero(np.diff(arrays[order])) + 1):
            yield self.stored_arrays[int(arrays[place[0]])], place, rows[place]

    def distinct(self) -> list[StoredArray]:
        """The arrays that these handles name. Handles come in long stretches, so only the first of each is sorted."""
        firsts = np.concatenate([self.arrays[:1], self.arrays[1:][self.arrays[1:] != self.arrays[:-1]]])
        return [self.stored_arrays[key] for key in np.unique(firsts).tolist()]

    def norms(self) -> NDArray:
        out = np.empty(len(self), np.float32)
        for stored_array, place, rows in self.by_array():
            out[place] = stored_array.read_norms(rows)
        return out


def is_handle_type(type_: pa.DataType) -> bool:
    """Whether these are handles, perhaps back from a data frame, which may have changed the type of their numbers."""
    if not pa.types.is_struct(type_) or sorted(field.name for field in type_) != HANDLE_TYPE.names:
        return False
    return all(pa.types.is_integer(field.type) or pa.types.is_float64(field.type) for field in type_)


def as_handle_type(column: pa.StructArray, stored_arrays: StoredArrays) -> pa.StructArray:
    """Undo what a data frame did to handles. It may also have made a NULL into a handle of two NULLs."""
    arrays, rows = (column.flatten()[column.type.get_field_index(name)] for name in HANDLE_TYPE.names)
    if pa.types.is_floating(arrays.type):
        encoded = arrays.dictionary_encode()
        exact = pa.array([stored_arrays.unrounded(key) for key in encoded.dictionary.to_pylist()], pa.int64())
        arrays = exact.take(encoded.indices)
    is_null = arrays.is_null().to_numpy(zero_copy_only=False) & rows.is_null().to_numpy(zero_copy_only=False)
    try:
        fields = [arrays.cast(pa.int64()), rows.cast(pa.int64())]
    except pa.ArrowInvalid:
        raise Error("An act holds a number that is no row's. Take handles from the activations view.") from None
    return pa.StructArray.from_arrays(fields, fields=list(HANDLE_TYPE), mask=pa.array(is_null))


def median_norm(stored_array: StoredArray, parts: Collection[int]) -> float:
    """The median of an array's norms that are not 0, in its committed parts. The same rows give the same value."""
    layout = stored_array.values.run.layout
    ordered_parts = np.array(sorted(parts), np.int64)
    n_rows = sum(len(layout.rows(part)) for part in parts)
    if n_rows <= _N_STRETCHES * _STRETCH_ROWS:
        places = np.arange(n_rows)
    else:
        # One stretch from each equal share of the rows. At equal steps, all might fall on the first tokens of prompts.
        share = n_rows // _N_STRETCHES
        jitter = [xxhash.xxh3_64_intdigest(bytes([i])) % (share - _STRETCH_ROWS + 1) for i in range(_N_STRETCHES)]
        starts = np.arange(_N_STRETCHES) * n_rows // _N_STRETCHES + jitter
        places = (starts[:, None] + np.arange(_STRETCH_ROWS)).ravel()
    rows = ordered_parts[places // layout.rows_per_part] * layout.rows_per_part + places % layout.rows_per_part
    norms = stored_array.read_norms(rows).astype(np.float64)
    return float(np.median(norms[norms > 0])) if norms.any() else 1.0


def sub_index(outer: Indexer, inner: slice) -> Indexer:
    """The places that `x[outer][inner]` has in `x`."""
    if isinstance(outer, slice):
        return slice(outer.start + inner.start, outer.start + inner.stop)
    return outer[inner]


def common_width(stored_arrays: list[StoredArray]) -> int:
    """The one width of some arrays, or 0 if there are none."""
    by_width = {stored_array.values.spec.width: stored_array for stored_array in stored_arrays}
    if len(by_width) > 1:
        (a, first), (b, second), *_ = by_width.items()
        raise Error(
            f"These rows have mixed widths: {first} is {a} wide, and {second} is {b}. Filter or group by site and run."
        )
    return next(iter(by_width), 0)
