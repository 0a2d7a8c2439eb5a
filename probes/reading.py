"""From one group's labelled rows to what a probe learns from: those rows, or with a pool, a line for each example."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, format_bytes
from actdb._util.spelling import option
from actdb.probes.labels import LabelledRows, as_numbers, control_column, per_column
from actdb.probes.options import ProbeOptions, as_names
from actdb.probes.solvers.bags import Bags
from actdb.probes.solvers.examples import Examples
from actdb.probes.solvers.row_list import RowList
from actdb.probes.solvers.sources import Held, Source, Streamed
from actdb.query.select.examples import ExampleRows
from actdb.query.select.stretches import Stretches

_BYTES_PER_STRETCH = 200  # what a pool holds for each, with its copies
_MOST_MEANS_AT_ONCE = 4096


@dataclass(frozen=True)
class Reader:
    options: ProbeOptions
    device: torch.device
    memory: int
    ray: Any = None

    def examples(self, labelled: LabelledRows, classes: NDArray | None, source: Source | None = None) -> Examples:
        """`source` is that of earlier examples of the same rows."""
        rows, n_units = labelled.with_targets(classes, self.options.label), len(labelled.units)
        if self.options.pooling:
            example_rows = self.example_rows(rows, labelled)
            lines = self._lines(example_rows)
            return Examples(lines, source or self._pooled(example_rows, lines), classes, n_units, self.memory)
        source = source or Streamed.of(labelled.stored_arrays, rows, self.device)
        examples = Examples(rows, source, classes, n_units, self.memory, self.ray)
        return examples if self.ray else examples.held_if_small()

    def example_rows(self, rows: RowList, labelled: LabelledRows) -> ExampleRows:
        n_bytes = _BYTES_PER_STRETCH * sum(len(stretches.table) for stretches in rows)
        if n_bytes > self.memory // 2:
            raise Error(
                f"The list of these examples needs {format_bytes(n_bytes)}. Raise the memory budget, select fewer, or "
                f"leave out {option('statistics')} and {option('balance')}, which need a line for each row."
            )
        keys = [per_column(name) for name in self.options.per_columns]
        return ExampleRows.of(Stretches.joined(rows), keys, labelled.stored_arrays)

    def _lines(self, examples: ExampleRows) -> RowList:
        """A line for each example, whose `row` is its number. A control's number is the mean over its rows."""
        options, stretches = self.options, examples.stretches
        per = option("per", ",".join(options.per_columns))
        if examples.varies("target"):
            raise Error(
                f"{options.label!r} differs between the rows of one example ({per}). Give a label for each example, or "
                f"smaller examples, such as {option('per', 'reply')}."
            )
        if examples.varies("unit"):
            raise Error(
                f"An example ({per}) has rows of several groups (distinct prompts, by default), which a split would "
                f"part. Give a {option('group')} that holds whole examples."
            )
        firsts = stretches.table.take(examples.firsts)
        columns = {"row": np.arange(len(examples)), "unit": firsts["unit"], "target": firsts["target"]}
        for name in as_names([*as_names(options.statistics), *as_names(options.balance)]):
            column = control_column(name)
            columns[column] = firsts[column]
            if examples.varies(column):
                values = as_numbers(name, stretches.table[column]) * stretches.lengths
                columns[column] = np.add.reduceat(values, examples.firsts) / examples.lengths
        return RowList.of([Stretches.of_rows(pa.table(columns))])

    def _pooled(self, examples: ExampleRows, lines: RowList) -> Source:
        """For the exact solvers, each example's one pooled row is held, if those fit."""
        bags, pool = Bags.of(examples, self.device, self.memory), self.options.pooling
        assert pool
        if pool.kind == "last":
            bags = bags.last_rows()
        n_bytes = torch.float32.itemsize * len(bags) * len(bags.shift)
        if self.options.descends or n_bytes > self.memory // 4:
            return bags
        means = bags.shift.new_empty(len(bags), len(bags.shift))
        for place, stretches in lines.pieces(_MOST_MEANS_AT_ONCE):
            means[place] = bags.features(place, stretches).take(np.arange(stretches.n_rows))
        return Held(means, bags.shift)

    def without_controls(self, **changes: Any) -> "Reader":
        return replace(self, options=self.options.without_controls(**changes))
