"""Reading a selection's handles and labels, one `by` group at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.base import is_classifier

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing, notify
from actdb._util.spelling import option
from actdb.probes.folds import TooFewRows
from actdb.probes.options import MAX_CLASSES, ProbeOptions, as_names
from actdb.probes.solvers.problem import Targets
from actdb.probes.units import unit_of
from actdb.query.scan.handles import Handles
from actdb.query.select.groups import Groups
from actdb.query.select.rowset import RowSet
from actdb.store.format.columns import kind_of


@dataclass(frozen=True)
class LabelledRows:
    """The rows of one `by` group that have a label."""

    group: int
    handles: Handles
    labels: pa.ChunkedArray
    units: NDArray  # distinct and sorted
    unit_of_row: NDArray  # places in `units`
    columns: dict[str, pa.ChunkedArray]  # the expressions that the controls need


class LabelledGroups:
    """Iterates over a selection's `by` groups, holding one group's labels at a time."""

    def __init__(self, rows: RowSet, by: list[str], options: ProbeOptions) -> None:
        self._rows, self._options = rows, options
        self._extra = list(dict.fromkeys([*as_names(options.statistics), *as_names(options.balance)]))
        unit = unit_of(rows, options.group)
        self._query = rows.select([*by, options.label, unit, *self._extra])  # its columns are c0, c1, ...
        self._n_keys = len(by)
        self.groups = Groups(rows, by)
        self.groups.widths()  # refuses a group of mixed widths

    @cached_property
    def keys(self) -> list[dict[str, Any]]:
        return [self.groups.key(group) for group in range(len(self.groups))]

    def holds_any(self, units: NDArray) -> bool:
        return bool(np.isin(units, self._units).any())

    @cached_property
    def _units(self) -> NDArray:
        column = f"c{self._n_keys + 1}"
        found = self._rows.session.fetch(f"SELECT DISTINCT {column} FROM ({self._query}) WHERE {column} IS NOT NULL")
        return np.asarray(found[column].to_numpy())

    def __iter__(self) -> Iterator[LabelledRows]:
        query = f"{self.groups.numbered(self._query, range(len(self.groups)))} ORDER BY _group, _array, _row"
        stream = self._rows.session.stream(query)
        n_null = 0
        waiting: list[pa.RecordBatch] = []
        for group, count in enumerate(self.groups.counts):
            # The last group drains the stream, which frees DuckDB's sorted copy before the training starts.
            is_last = group == len(self.groups) - 1
            while is_last or sum(map(len, waiting)) < count:
                batch = next(stream, None)
                if not batch:
                    break
                waiting.append(batch)
            found = sum(pc.sum(pc.equal(batch["_group"], group)).as_py() or 0 for batch in waiting)
            self.groups.check_counts(range(group, group + 1), [found])
            labelled = self._take_group(group, waiting)
            pa.default_memory_pool().release_unused()
            n_null += count - len(labelled.handles)
            yield labelled
        if 0 < n_null < self.groups.counts.sum():
            notify(f"{n_null:,} rows were left out because their {self._options.label} is NULL.")

    def _take_group(self, group: int, waiting: list[pa.RecordBatch]) -> LabelledRows:
        """Take a group's rows off the front of `waiting`."""
        label, unit, *extra = (f"c{self._n_keys + i}" for i in range(2 + len(self._extra)))
        table, count = pa.Table.from_batches(waiting), self.groups.counts[group]
        waiting[:] = table[count:].to_batches() if len(table) > count else []
        table = table[:count]
        missing = pc.is_null(table[label], nan_is_null=True)
        if pc.any(missing).as_py():
            table = table.filter(pc.invert(missing))
        if table[unit].null_count:
            raise Error(f"group {self._options.group!r} is NULL in some rows. Leave them out, or use coalesce().")
        # The columns are copied, since a view of one would keep the whole of DuckDB's batches alive.
        labels, *others = (
            pa.chunked_array([pa.concat_arrays(table[c].chunks or [pa.array([], table[c].type)])])
            for c in (label, *extra)
        )
        handles, hashes = self._rows.handles_in(table), table[unit].to_numpy()
        del table  # before np.unique makes its own copies
        units, unit_of_row = np.unique(hashes, return_inverse=True)
        return LabelledRows(
            group, handles, labels, units, unit_of_row.astype(np.int32), dict(zip(self._extra, others, strict=True))
        )


def _distinct(column: pa.ChunkedArray) -> tuple[NDArray, NDArray]:
    """The sorted distinct values, and each row's place among them."""
    values = pc.unique(column).sort()
    return values.to_numpy(zero_copy_only=False), pc.index_in(column, values).to_numpy()


def training_targets(labels: pa.ChunkedArray, options: ProbeOptions) -> Targets:
    """The labels as classes, or as numbers if the options ask for a regression."""
    name, kind = options.label, kind_of(labels.type)
    if not len(labels):
        raise TooFewRows(f"{name!r} is NULL in every row. Label some rows, or choose another label.")
    if pa.types.is_nested(labels.type):
        raise Error(f"{name!r} holds {kind} values. Give one class or number for each row.")
    labels = _json_classes(labels)
    n_values = pc.count_distinct(labels).as_py()
    if n_values < 2:
        raise TooFewRows(f"{name!r} has only one class here, {labels[0].as_py()!r}. A probe needs two or more.")
    if isinstance(options.kind, str):
        regress = options.kind == "ridge" and kind == "float" and n_values > 2
    else:
        regress = not is_classifier(options.kind)
    if options.task == "regression" or (options.task == "auto" and regress):
        if isinstance(options.kind, str) and options.kind != "ridge":
            raise Error(f"kind {options.kind!r} only classifies. For regression, use {option('kind', 'ridge')}.")
        return Targets(as_numbers(name, labels), None)
    if n_values > MAX_CLASSES:
        raise Error(
            f"{name!r} has {n_values:,} distinct values, and a probe takes at most {MAX_CLASSES} classes. "
            f"Group them, or for numbers use {option('kind', 'ridge')} with {option('task', 'regression')}."
        )
    classes, codes = _distinct(labels)
    return Targets(codes.astype(np.int16), classes)


def held_out_targets(labels: pa.ChunkedArray, trained: NDArray | None, name: str) -> Targets:
    """The test rows' labels, numbered as the `trained` classes are."""
    if not len(labels):
        raise TooFewRows(f"{name!r} is NULL in every test row. Label some.")
    if trained is None:
        return Targets(as_numbers(name, labels), None)
    classes, codes = _distinct(_json_classes(labels))
    places = {value: i for i, value in enumerate(trained.tolist())}
    if unseen := [value for value in classes.tolist() if value not in places]:
        raise TooFewRows(f"The test rows have classes that the training rows lack: {listing(unseen)}. Leave them out.")
    return Targets(np.array([places[value] for value in classes.tolist()])[codes], trained)


def as_numbers(name: str, column: pa.ChunkedArray) -> NDArray:
    if kind_of(column.type) not in ("integer", "float", "bool"):
        raise Error(f"{name!r} holds {kind_of(column.type)} values. Give numbers.")
    values: NDArray = column.cast(pa.float64(), safe=False).to_numpy()
    if not np.isfinite(values).all():
        raise Error(f"{name!r} is NULL, NaN or infinite in some rows. Leave them out.")
    return values


def _json_classes(labels: pa.ChunkedArray) -> pa.ChunkedArray:
    """Classes that JSON can hold, so that the probe can be saved."""
    if pa.types.is_decimal(labels.type):
        return labels.cast(pa.float64())
    fits_json = kind_of(labels.type) in ("integer", "float", "bool") or pa.types.is_string(labels.type)
    return labels if fits_json else labels.cast(pa.string())
