"""What is being compared: the runs, the base run's rows, and the groups."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actdb._util.errors import Error
from actdb._util.spelling import either
from actdb.query.compare.options import CompareOptions
from actdb.query.select.rowset import RowSet, expression
from actdb.query.sql.catalog import Table
from actdb.query.sql.quoting import literal
from actdb.query.sql.session import Session
from actdb.query.sql.snapshot import Snapshot
from actdb.store.format.records import Run


@dataclass(frozen=True)
class Comparison:
    session: Session
    snapshot: Snapshot
    base: Run
    others: list[Run]
    rows: RowSet | None  # None if no other run shares a site and layer with the base run
    by: list[str]  # the keys of the groups, apart from site, layer and the columns of runs
    run_keys: pa.Table  # for every run: its name, its step, and any other column of `runs` to group by
    options: CompareOptions

    @property
    def prompts(self) -> str:
        """A subquery for the base run's prompts."""
        return f"(FROM prompts WHERE {self.snapshot.of_dataset(self.base)})"

    @property
    def last(self) -> Run:
        """The run that stands for the outcome. One that a model made goes before one that was derived or imported."""
        return ([run for run in self.others if "weights" in run.recipe] or self.others)[-1]

    def labelled(self, run: Run, table: pa.Table) -> pa.Table:
        """A table about one of the other runs, with that run's keys in front."""
        keys = self.run_keys.filter(self.run_keys["run"].to_numpy() == run.name).take(np.zeros(len(table), np.int64))
        return pa.table(keys.columns + table.columns, names=keys.column_names + table.column_names)

    def prompt_groups(self) -> Table:
        """A table of `prompt_id` and keys `c0`, `c1`, ... A prompt is in every group that it has a row in."""
        session, by, where = self.session, self.by, self.options.where
        if self.rows:
            keys = "".join(f", c{i}" for i in range(len(by)))
            lines = self.rows.select([*by, "prompt_id"])
            table = session.table(f"SELECT DISTINCT c{len(by)} AS prompt_id{keys} FROM ({lines})")
        else:
            columns = session.fetch(f"{self.prompts} LIMIT 0").column_names
            keys = "".join(f", {expression(key, columns)} AS c{i}" for i, key in enumerate(by))
            condition = expression(where or "true", columns)
            table = session.table(f"SELECT DISTINCT prompt_id{keys} FROM {self.prompts} WHERE {condition}")
        return self._not_empty(table)

    def token_groups(self) -> Table:
        """A table of `prompt_id`, `pos` and keys `c0`, `c1`, ... A token is in the group of each row that covers it."""
        session, n = self.session, len(self.by)
        keys = "".join(f", c{i}" for i in range(n))
        if self.rows:
            # A pooled row covers its tokens. The one row of a prompt's last token has seen them all.
            covers_prompt = self.base.recipe.get("tokens") in ("last", "-1") and "rows" not in self.base.recipe
            lines = self.rows.select([*self.by, "prompt_id", "(0)" if covers_prompt else "pos_start", "pos"])
            spans = f"SELECT DISTINCT c{n} AS prompt_id, c{n + 1} AS first, c{n + 2} AS last{keys} FROM ({lines})"
            covered = f"SELECT prompt_id, unnest(range(first, last + 1))::INTEGER AS pos{keys} FROM ({spans})"
            return session.table(f"SELECT DISTINCT * FROM ({covered})")
        texts = f"(SELECT prompt_id, text FROM {self.prompts})"
        tokens = f"(FROM (FROM tokens WHERE run = {literal(self.base.name)}) JOIN {texts} USING (prompt_id))"
        columns = session.fetch(f"FROM {tokens} LIMIT 0").column_names
        keys = "".join(f", {expression(key, columns)} AS c{i}" for i, key in enumerate(self.by))
        condition = expression(self.options.where or "true", columns)
        return self._not_empty(session.table(f"SELECT prompt_id, pos{keys} FROM {tokens} WHERE {condition}"))

    def _not_empty(self, table: Table) -> Table:
        if not len(self.session.fetch(f"FROM {table} LIMIT 1")):
            how = either("db.sql('FROM prompts')", "actdb sql STORE 'FROM prompts'")
            raise Error(f"No prompts match {self.options.where!r}. See them with: {how}")
        return table


def check_keys(by: list[str], own_columns: set[str]) -> None:
    taken = next((key for key in by if key.lower() in own_columns), None)
    if taken:
        raise Error(f"A comparison has its own column {taken!r}. Group by an expression of yours, such as: ({taken})")
