"""An example is the rows that get one score together: those of a prompt, of a reply, or of any value of `per`."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.errors import Error
from actdb.query.scan.handles import Handles, StoredArrays
from actdb.query.select.stretches import Stretches

_SHORT_FOR = {"prompt": ("prompt_id",), "reply": ("prompt_id", "turn")}


def per_columns(per: str | Iterable[str]) -> tuple[str, ...]:
    """The columns or expressions that tell examples apart."""
    names = list(per) if isinstance(per, Iterable) and not isinstance(per, str) else [per]
    if not names or not all(isinstance(name, str) for name in names):
        raise Error(f"per cannot be {per!r:.60}. Give prompt, reply, or columns such as prompt_id.")
    return tuple(dict.fromkeys(column for name in names for column in _SHORT_FOR.get(name.lower(), (name,))))


@dataclass(frozen=True)
class ExampleRows:
    """Rows in order of their examples, and within each as they are stored, which is by prompt and position."""

    stretches: Stretches
    firsts: NDArray  # each example's first stretch
    stored_arrays: StoredArrays

    @classmethod
    def of(cls, stretches: Stretches, keys: list[str], stored_arrays: StoredArrays) -> Self:
        """`keys` are the columns of the stretches that hold `per`. No example spans two arrays."""
        numbers = np.zeros(len(stretches.table), np.int64)
        for column in stretches.table.select(["array", *keys]).columns:
            if pa.types.is_nested(column.type):
                raise Error(f"per cannot hold {column.type} values. Give one number or text for each row.")
            column = column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
            # Codes count up in order of first sight, so examples keep the order of their first rows.
            numbers = _codes(pa.array(numbers * len(numbers) + _codes(column.combine_chunks())))
        order = numbers.argsort(kind="stable")
        firsts = np.flatnonzero(np.diff(numbers[order], prepend=-1))
        return cls(Stretches(stretches.table.take(order)), firsts, stored_arrays)

    def __len__(self) -> int:
        return len(self.firsts)

    @cached_property
    def starts(self) -> NDArray:
        """The place of each example's first row among the rows."""
        return np.asarray(self.stretches.starts[self.firsts])

    @cached_property
    def lengths(self) -> NDArray:
        return np.diff(self.starts, append=self.stretches.n_rows)

    def places(self, examples: NDArray) -> NDArray:
        """Of all the rows of these examples."""
        return expand_ranges(self.starts[examples], self.starts[examples] + self.lengths[examples])[0]

    def owners(self, places: NDArray) -> NDArray:
        """The stretch of each of these rows."""
        return np.asarray(self.stretches.starts.searchsorted(places, "right") - 1)

    def handles(self, places: NDArray) -> Handles:
        owners, (arrays, origins) = self.owners(places), self._arrays_and_origins
        return Handles(self.stored_arrays, arrays[owners], origins[owners] + places)

    @cached_property
    def _arrays_and_origins(self) -> tuple[NDArray, NDArray]:
        return self.stretches["array"], self.stretches["row"] - self.stretches.starts

    def varies(self, column: str) -> bool:
        """Whether a column has several values within some example."""
        differs = np.diff(_codes(self.stretches.table[column].combine_chunks()), prepend=0) != 0
        differs[self.firsts] = False
        return bool(differs.any())


def _codes(values: pa.Array) -> NDArray:
    """NULL is a value like any other, as `turn` is in a prompt that is no chat."""
    return np.asarray(pc.dictionary_encode(values, null_encoding="encode").indices.to_numpy(), np.int64)
