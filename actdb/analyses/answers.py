"""The token with which each prompt's answer begins. One row predicts one token, so that token stands for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing, notify
from actdb.analyses.origin import TokenIds
from actdb.ingest.plans.completions import Completions
from actdb.ingest.tokenizing import BatchTokenizer, settings_restored
from actdb.query.select.rowset import RowSet
from actdb.query.sql.quoting import literal
from actdb.store.format.records import Run

_PROMPTS_AT_ONCE = 4096


@dataclass(frozen=True)
class Answers:
    prompts: NDArray  # ascending
    ids: NDArray  # [prompts, columns], with -1 for an empty cell

    @classmethod
    def of(cls, rows: RowSet, run: Run, names: list[str], tokenizer: Any, n_tokens: int) -> "Answers":
        """Of the prompts that a selection has in a run. They are tokenised as an ingest's completions are."""
        unknown = next((name for name in names if name.lower() not in map(str.lower, rows.columns)), None)
        if unknown:
            raise Error(
                f"There is no column {unknown!r} of answers. Columns: {listing(rows.snapshot.columns.values())}."
            )
        columns = ", ".join(f"any_value(c{i}::VARCHAR)" for i in range(1, 2 + len(names)))
        selected = rows.where(f"run = {literal(run.name)}").select(["prompt_id", "text", *names])
        table = rows.session.fetch(f"SELECT c0, {columns} FROM ({selected}) GROUP BY c0 ORDER BY c0")
        prompts = table.column(0)
        tokens = TokenIds(rows.snapshot.store, run, prompts, pa.repeat(0, len(table)))
        ids, n_long = np.full((len(table), len(names)), -1), 0
        with settings_restored(tokenizer):
            completions = Completions(BatchTokenizer(tokenizer, add_special_tokens=True), None, n_tokens)
            for start in range(0, len(table), _PROMPTS_AT_ONCE):
                own = slice(start, start + _PROMPTS_AT_ONCE)
                _, texts, *cells = (column.to_pylist() for column in table[own].columns)
                given = [tokens.ids[a:b].tolist() for a, b in zip(tokens.starts[own], tokens.stops[own], strict=True)]
                lengths, by_name = tokens.stops[own] - tokens.starts[own], dict(zip(names, cells, strict=True))
                for line in completions.tokenize(start, texts, given, lengths, by_name).to_pylist():
                    ids[line["prompt_id"], names.index(line["name"])] = line["token_ids"][0]
                    n_long += len(line["token_ids"]) > 1
        completions.report(names)
        if n_long:
            notify(f"{n_long:,} answers of run {run.name!r} have several tokens. Each counts by its first alone.")
        if len(names) == 2 and (is_alike := (ids[:, 0] == ids[:, 1]) & (ids[:, 0] >= 0)).any():
            ids[is_alike, 1] = -1
            notify(
                f"The two answers begin with the same token in {is_alike.sum():,} prompts of run {run.name!r}, such as "
                f"prompt {prompts[is_alike.argmax()]}. Those have no difference, and are left out of it."
            )
        return cls(prompts.to_numpy(), ids)

    def for_rows(self, prompts: NDArray) -> NDArray:
        return np.asarray(self.ids[self.prompts.searchsorted(prompts)])
