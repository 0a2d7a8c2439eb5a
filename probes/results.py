"""The tables of a report, from what was found for each of its lines."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from actdb._util.errors import Error, format_bytes
from actdb._util.spelling import option
from actdb.probes.judging import Judged
from actdb.probes.options import ProbeOptions
from actdb.query.select.metadata import Metadata
from actdb.query.select.rowset import RowSet

_BYTES_PER_PREDICTION = 200


@dataclass(frozen=True)
class ProbeResults:
    keys: dict[str, pa.ChunkedArray]  # each line's `by` values, and those of its test rows that may differ
    judged: list[Judged]
    probes: list[Any]
    tested_by: list[str]  # the columns of `by` whose value may differ on the test side
    scored: RowSet
    options: ProbeOptions
    has_labels: bool = True

    @property
    def table(self) -> pa.Table:
        columns = dict(self.keys)
        for name in dict.fromkeys(name for one in self.judged for name in one.line):
            values = pa.array([one.line.get(name) for one in self.judged])
            if name in columns and name != "positive":  # which users had as a column before it was a result
                raise Error(f"by column {name!r} has the name of a result. Write it as an expression: ({name})")
            columns[_free(name, columns)] = values.cast(pa.float64()) if pa.types.is_null(values.type) else values
        return pa.table(columns)

    def beside_keys(self, tables: dict[int, pa.Table]) -> pa.Table:
        """Tables of some of the report's lines, as one. A key with the name of a column ends in "_"."""
        lines = np.repeat(np.array(list(tables), np.int64), [len(table) for table in tables.values()])
        whole = pa.concat_tables(tables.values(), promote_options="permissive") if tables else pa.table({})
        keys = {_free(name, whole.column_names): values.take(lines) for name, values in self.keys.items()}
        return pa.table(keys | dict(zip(whole.column_names, whole.columns, strict=True)))

    def part(self, name: str) -> pa.Table:
        return self.beside_keys({i: one.tables[name] for i, one in enumerate(self.judged) if name in one.tables})

    def predictions(self) -> pa.Table:
        self.scored.session.check_open()
        n_bytes = _BYTES_PER_PREDICTION * sum(one.n_predictions for one in self.judged)
        if not n_bytes:
            raise Error(f"There are no predictions, since {option('folds', 0)} only fits. Give 2 or more folds.")
        if n_bytes > self.scored.session.memory // 2:
            raise Error(
                f"The predictions need {format_bytes(n_bytes)}. Probe fewer layers or rows, or raise the memory budget."
            )
        tables = {i: self._with_prompts(one.predict()) for i, one in enumerate(self.judged) if one.predict}
        if any(pa.types.is_dictionary(table["text"].type) for table in tables.values()):
            tables = {i: _with_encoded_text(table) for i, table in tables.items()}
        return self.beside_keys(tables)

    def _with_prompts(self, found: pa.Table) -> pa.Table:
        if not self.has_labels:
            found = found.drop_columns("label")
        own = [name for name in self.options.per_columns if name in self.scored.columns and name != "prompt_id"]
        places = own if self.options.pooling else ["pos", "token"]
        rows = self.scored.with_relation(found)
        known = [name for name in ("run", "prompt_id", *places) if name in rows.columns and name not in self.keys]
        return Metadata(rows, list(dict.fromkeys([*known, *found.column_names[1:], "text", "act"]))).table()


def _free(name: str, taken: Any) -> str:
    return f"{name}_" if name in taken else name


def _with_encoded_text(table: pa.Table) -> pa.Table:
    text = table["text"]
    encoded = text if pa.types.is_dictionary(text.type) else text.cast(pa.large_string()).dictionary_encode()
    return table.set_column(table.column_names.index("text"), "text", encoded)
