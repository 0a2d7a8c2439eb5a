"""Reading a selection's handles and labels once, and giving them out one `by` group at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator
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
from actdb.probes.options import MAX_CLASSES, ProbeOptions, as_names
from actdb.probes.solvers.problem import TooFewRows
from actdb.probes.solvers.row_list import Keeper, RowList
from actdb.probes.units import unit_of, unit_or_prompt
from actdb.query.scan.handles import StoredArrays, array_id
from actdb.query.select.groups import Groups
from actdb.query.select.rowset import RowSet
from actdb.query.select.stretches import Stretches
from actdb.query.sql.hashing import hash_sql
from actdb.query.sql.quoting import literal
from actdb.store.format.columns import kind_of

_MOST_COUNTED_LABELS = 100_000
_LEAST_MERGED_UNITS = 1 << 20
WORD_COLUMN = "word"  # among the stretches' columns: the hash from which a control task draws its label
_Reader = Callable[[], Stretches]


def control_column(expression: str) -> str:
    """The name, among the stretches' columns, of an expression that a control needs."""
    return f"control {expression}"


def per_column(expression: str) -> str:
    """The same for one that tells examples apart."""
    return f"per {expression}"


@dataclass(frozen=True)
class LabelledRows:
    """The rows of one `by` group that have a label. Their stretches have a `label`, and the hash of their `unit`."""

    group: int
    stored_arrays: StoredArrays
    readers: list[_Reader]

    def __iter__(self) -> Iterator[Stretches]:
        return (read() for read in self.readers)

    @cached_property
    def units(self) -> NDArray:
        """Distinct and sorted."""
        found: list[NDArray] = []
        n_waiting = 0
        for stretches in self:
            found.append(_sorted_distinct(stretches["unit"]))
            n_waiting += len(found[-1])
            if n_waiting > max(2 * len(found[0]), _LEAST_MERGED_UNITS):
                found, n_waiting = [_sorted_distinct(np.concatenate(found))], 0
        return _sorted_distinct(np.concatenate(found))

    @cached_property
    def labels(self) -> pa.Array:
        """The distinct labels, sorted: all, or else more than `_MOST_COUNTED_LABELS` of them."""
        found: list[pa.Array] = []
        for stretches in self:
            found = [pc.unique(pa.chunked_array([*found, *_json_classes(stretches.table["label"]).chunks]))]
            if len(found[0]) > _MOST_COUNTED_LABELS:
                break
        return found[0].sort()

    @property
    def label_type(self) -> pa.DataType:
        return self.readers[0]().table["label"].type

    def with_targets(self, classes: NDArray | None, name: str) -> RowList:
        """The rows as `Examples` takes them, with each label as its place among `classes`, or else as a number."""
        if classes is not None:
            places = {value: i for i, value in enumerate(classes.tolist())}
            labels = self.labels.to_pylist()
            if unseen := [value for value in labels if value not in places]:
                raise TooFewRows(
                    f"The test rows have classes that the training rows lack: {listing(unseen)}. Leave them out."
                )
            codes = np.array([places[value] for value in labels], np.int16)

        def numbered(stretches: Stretches) -> Stretches:
            column = stretches.table["label"]
            if classes is None:
                targets = as_numbers(name, column)
            else:
                targets = codes[pc.index_in(_json_classes(column), self.labels).to_numpy()]
            hashes, places = np.unique(stretches["unit"], return_inverse=True)  # sorted values are found much sooner
            rest = Stretches(stretches.table.drop_columns("label"))
            return rest.with_columns(unit=self.units.searchsorted(hashes)[places], target=targets)

        return RowList.of(map(numbered, self))


def _sorted_distinct(values: NDArray) -> NDArray:
    """np.unique would go through a hash table, which is several times as slow for many values."""
    ordered = np.sort(values)
    return np.asarray(ordered[np.append(True, ordered[1:] != ordered[:-1])])


class LabelledGroups:
    """Iterates over a selection's `by` groups."""

    def __init__(self, rows: RowSet, by: list[str], options: ProbeOptions, *, is_test: bool = False) -> None:
        """Test rows need not have the `group`. One that lacks it counts as its prompt."""
        self._rows, self._by, self._options = rows, by, options
        self._unit = unit_or_prompt(rows, options.group) if is_test else unit_of(rows, options.group)
        controls = (*as_names(options.statistics), *as_names(options.balance))
        self._expressions = {"label": options.label, "unit": self._unit} | {control_column(c): c for c in controls}
        self._expressions |= {per_column(name): name for name in options.per_columns}
        if options.control_task:
            self._expressions[WORD_COLUMN] = hash_sql(
                hash_sql(rows.expression(options.control_task), str(options.seed))
            )
        self.groups = Groups(rows, by)
        self.groups.widths()  # refuses a group of mixed widths
        self._stored_arrays = [
            StoredArrays({array_id(one.values.run, one.values.spec): one for one in stored_arrays})
            for stored_arrays in self.groups.stored_arrays
        ]

    @cached_property
    def keys(self) -> list[dict[str, Any]]:
        return [self.groups.key(group) for group in range(len(self.groups))]

    def holds_any(self, units: NDArray) -> bool:
        return bool(np.isin(units, self._units).any())

    @cached_property
    def _units(self) -> NDArray:
        query = f"SELECT DISTINCT c0 FROM ({self._rows.select_stretches([self._unit])}) WHERE c0 IS NOT NULL"
        return np.asarray(self._rows.session.fetch(query)["c0"].to_numpy())

    def __iter__(self) -> Iterator[LabelledRows]:
        for group, stored_arrays in enumerate(self._stored_arrays):
            readers = [read for array in sorted(stored_arrays) for read in self._readers[group, array]]
            yield LabelledRows(group, stored_arrays, readers)

    @cached_property
    def _readers(self) -> dict[tuple[int, int], list[_Reader]]:
        """The labelled rows of each group and array."""
        keeper, readers = Keeper(), defaultdict(list)
        counts, n_null = np.zeros(len(self.groups), np.int64), 0
        for stretches in self._read():
            np.add.at(counts, stretches["group"], stretches.lengths)
            labelled = Stretches(stretches.table.filter(pc.invert(stretches.table["label"].is_null(nan_is_null=True))))
            n_null += stretches.n_rows - labelled.n_rows
            if labelled.table["unit"].null_count:
                raise Error(f"group {self._options.group!r} is NULL in some rows. Leave them out, or use coalesce().")
            groups, arrays, table = labelled["group"], labelled["array"], labelled.table.drop_columns("group")
            order = np.lexsort((arrays, groups))
            breaks = np.flatnonzero((np.diff(groups[order]) != 0) | (np.diff(arrays[order]) != 0)) + 1
            for lines in np.split(order, breaks) if len(order) else ():
                readers[int(groups[lines[0]]), int(arrays[lines[0]])].append(keeper.keep(Stretches(table.take(lines))))
        self.groups.check_counts(range(len(counts)), counts)
        if 0 < n_null < counts.sum():
            notify(f"{n_null:,} rows were left out because their {self._options.label} is NULL.")
        return readers

    def _read(self) -> Iterator[Stretches]:
        """All rows, with the number of their `group`."""
        group_of_array = {array: group for group, arrays in enumerate(self._stored_arrays) for array in arrays}
        # Mostly a group is whole arrays, and then its keys need not be read for each row.
        has_whole_arrays = len(group_of_array) == sum(map(len, self._stored_arrays))
        keys = {} if has_whole_arrays else {f"c{i}": name for i, name in enumerate(self._by)}
        expressions = keys | self._expressions
        for found in self._rows.stretches(list(expressions.values())):
            columns = [c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in found.table.columns]
            stretches = Stretches(pa.table(columns, ["array", "row", *expressions, "length"]))
            if has_whole_arrays:
                arrays, places = np.unique(stretches["array"], return_inverse=True)
                yield stretches.with_columns(group=np.array([group_of_array[one] for one in arrays.tolist()])[places])
            else:
                yield self._grouped_by_keys(stretches.table, list(keys))

    def _grouped_by_keys(self, table: pa.Table, keys: list[str]) -> Stretches:
        lines = self._rows.session.table(table.select(keys).append_column("line", pa.array(np.arange(len(table)))))
        query = self.groups.numbered(f"SELECT *, 0 AS _repeat FROM {lines}", range(len(self.groups)))
        found = self._rows.session.fetch(f"{query} ORDER BY line")
        return Stretches(table.drop_columns(keys).take(found["line"]).append_column("group", found["_group"]))


def training_classes(labelled: LabelledRows, options: ProbeOptions) -> NDArray | None:
    """The classes, or None if the options ask for a regression."""
    name = options.label
    if not labelled.readers:
        raise TooFewRows(f"{name!r} is NULL in every row. Label some rows, or choose another label.")
    kind = kind_of(labelled.label_type)
    if pa.types.is_nested(labelled.label_type):
        raise Error(f"{name!r} holds {kind} values. Give one class or number for each row.")
    n_values = len(labelled.labels)
    if n_values < 2:
        raise TooFewRows(
            f"{name!r} has only one class here, {labelled.labels[0].as_py()!r}. A probe needs two or more."
        )
    if isinstance(options.kind, str):
        regress = options.kind == "ridge" and kind == "float" and n_values > 2
    else:
        regress = not is_classifier(options.kind)
    if options.task == "regression" or (options.task == "auto" and regress):
        if options.positive is not None:
            raise Error(f"{option('positive')} names a class, and this is a regression. Leave it out.")
        if isinstance(options.kind, str) and options.kind != "ridge":
            raise Error(f"kind {options.kind!r} only classifies. For regression, use {option('kind', 'ridge')}.")
        return None
    if n_values > MAX_CLASSES:
        count = f"over {_MOST_COUNTED_LABELS:,}" if n_values > _MOST_COUNTED_LABELS else f"{n_values:,}"
        raise Error(
            f"{name!r} has {count} distinct values, and a probe takes at most {MAX_CLASSES} classes. "
            f"Group them, or for numbers use {option('kind', 'ridge')} with {option('task', 'regression')}."
        )
    classes = np.asarray(labelled.labels.to_numpy(zero_copy_only=False))
    return classes if options.positive is None else _positive_last(classes, options.positive, name)


def _positive_last(classes: NDArray, positive: Any, name: str) -> NDArray:
    """A probe of two classes detects the second."""
    values = classes.tolist()
    if len(values) > 2:
        raise Error(
            f"{option('positive')} is for two classes, and {name!r} has {len(values)}. Leave the others out, or set "
            f"one against the rest, with the label: {name} = {literal(str(positive))}"
        )
    # The command line gives text, whatever the label's type.
    is_text = isinstance(positive, str) and not isinstance(values[0], str)
    matches = [str(value).lower() == positive.lower() if is_text else value == positive for value in values]
    if not any(matches):
        raise Error(f"positive cannot be {positive!r}. The classes of {name!r}: {listing(values)}.")
    return classes if matches[1] else classes[::-1]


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
