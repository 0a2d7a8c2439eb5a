"""How the next-token predictions changed between runs: KL, loss and the top token.

Loss and the top token come from the runs' `predictions` tables if both have one. Otherwise they come, as KL always
does, from the last rows and the heads. What cannot be had is NULL, and a notice says what to ingest.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from actdb._util.errors import Error, listing, notify
from actdb._util.scratch import Scratch
from actdb._util.spelling import option
from actdb.analyses.divergence import CHANGES, LastRows, deepest_array, token_changes
from actdb.analyses.ends import Ends, EndsFinder
from actdb.query.compare.alignment import shared_arrays, shares_predictions
from actdb.query.compare.comparison import Comparison, check_keys
from actdb.query.sql.catalog import Table
from actdb.query.sql.quoting import empty_table, literal, parquet
from actdb.store.files import writing_to
from actdb.store.format.index import IndexWriter
from actdb.store.format.records import Run

_MEANS = """count(coalesce(top_before, kl)) AS n_tokens, count(kl) AS n_rows, avg(kl) AS kl,
    avg(loss_before) AS loss_before, avg(loss_after) AS loss_after, avg(loss_after - loss_before) AS loss_change,
    avg((top_before != top_after)::INTEGER) AS top_changed"""
_OWN_COLUMNS = {"n_tokens", "n_rows", "kl", "loss_before", "loss_after", "loss_change", "top_changed"}
_BATCH_ROWS = 1 << 16


@dataclass(frozen=True)
class PredictionResults:
    """The first three start with the other run's name and step."""

    table: pa.Table  # for each group
    prompts: pa.Table  # those that changed most
    tokens: pa.Table  # likewise
    by_token: dict[str, pa.Table]  # for each run, `prompt_id`, `pos`, `kl` and `loss_change` within those prompts


class _NoKL(Exception):
    """Its message says why, and what to do."""


def compare_predictions(comparison: Comparison, finder: EndsFinder) -> PredictionResults:
    check_keys(comparison.by, _OWN_COLUMNS)
    return _Job(comparison, finder).run()


def stored_changes(base: Run, other: Run) -> str:
    """A query for each token's prediction in two runs that have the table. A loss is that of the next token."""

    def of(run: Run) -> str:
        lines = f"predictions WHERE run = {literal(run.name)}"
        return f"""(SELECT prompt_id, pos, top_token_id, loss FROM (FROM {lines})
    LEFT JOIN (SELECT prompt_id, pos - 1 AS pos, -logprob AS loss FROM {lines}) USING (prompt_id, pos))"""

    return f"""SELECT prompt_id, pos, a.loss AS loss_before, b.loss AS loss_after,
  a.top_token_id AS top_before, b.top_token_id AS top_after
FROM {of(base)} a
JOIN {of(other)} b USING (prompt_id, pos)"""


class _Job:
    def __init__(self, comparison: Comparison, finder: EndsFinder) -> None:
        self._comparison, self._finder = comparison, finder
        self._session, self._base = comparison.session, comparison.base
        self._keys = [f"c{i}" for i in range(len(comparison.by))]
        kept = self._base.recipe.get("tokens")
        # A run's one row for a prompt stands for all of it. Otherwise the rows choose the tokens.
        stands_for_prompt = kept in ("mean", "max") or (kept == "last" and "rows" not in self._base.recipe)
        self._by_prompt = comparison.rows is None or stands_for_prompt
        self._base_ends: Ends | None = None
        self._reasons: dict[str, list[str]] = defaultdict(list)  # why there is no KL, and for which runs

    def run(self) -> PredictionResults:
        found: dict[str, list[pa.Table]] = {"table": [], "prompts": [], "tokens": []}
        by_token = {}
        groups = self._comparison.prompt_groups() if self._by_prompt else self._kept_tokens
        for other in self._comparison.others:
            with Scratch() as folder:
                changes = self._changes(other, folder / "changes.parquet")
                join = "USING (prompt_id)" if self._by_prompt else "USING (prompt_id, pos)"
                chosen = f"(FROM ({changes}) SEMI JOIN {groups} {join})"
                size = "kl" if self._has_kl(chosen) else "abs(loss_change)"
                tables = {
                    "table": self._means(f"{groups} LEFT JOIN ({changes}) {join}"),
                    "prompts": self._top_prompts(chosen, size),
                    "tokens": self._top_tokens(chosen, size, other),
                }
                # The -1 matches no prompt. It gives the list a type when there are no ids.
                ids = [-1, *tables["prompts"]["prompt_id"].to_pylist()]
                values = "prompt_id, pos, kl, loss_after - loss_before AS loss_change"
                by_token[other.name] = self._session.fetch(f"SELECT {values} FROM {chosen} WHERE prompt_id IN {ids}")
            for part, table in tables.items():
                found[part].append(self._comparison.labelled(other, table))
        for reason, names in self._reasons.items():
            self._explain(reason, names)
        return PredictionResults(
            **{part: pa.concat_tables(tables) for part, tables in found.items()}, by_token=by_token
        )

    @cached_property
    def _kept_tokens(self) -> Table:
        """`row`, `prompt_id`, `pos` and the keys. A token is in every group that it has a row in."""
        rows, n = self._comparison.rows, len(self._keys)
        assert rows
        lines = rows.select([*self._comparison.by, "prompt_id", "pos"])
        columns = ", ".join(["_row AS row", f"c{n} AS prompt_id", f"c{n + 1} AS pos", *self._keys])
        return self._session.table(f"SELECT DISTINCT {columns} FROM ({lines})")

    def _changes(self, other: Run, path: Path) -> str:
        """A query with the columns of CHANGES. It may read the file at `path`."""
        try:
            self._write_changes(other, path)
            computed = parquet([path])
        except _NoKL as reason:
            self._reasons[str(reason)].append(other.name)
            computed = empty_table(CHANGES)
        if not shares_predictions(self._base, other):
            return f"FROM {computed}"
        stored = stored_changes(self._base, other)
        return f"SELECT s.*, c.kl FROM ({stored}) s LEFT JOIN {computed} c USING (prompt_id, pos)"

    def _write_changes(self, other: Run, path: Path) -> None:
        if "weights" not in self._base.recipe or "weights" not in other.recipe:
            raise _NoKL("imported and derived rows have no head. Compare runs that were ingested.")
        if not (shared_arrays(self._base, other) and deepest_array(self._base) and deepest_array(other)):
            raise _not_kept()
        before = self._base_rows
        if isinstance(before, _NoKL):
            raise before
        gone = f"no model with the same head was found. Name it with {option('model')}; in a training, save that step."
        after = self._last_rows(other, gone)
        following = f"SELECT prompt_id, pos - 1 AS pos, token_id FROM tokens WHERE run = {literal(self._base.name)}"
        query = f"""
            SELECT row, prompt_id, pos, token_id AS next_id
            FROM (SELECT DISTINCT row, prompt_id, pos FROM {self._kept_tokens})
            LEFT JOIN ({following}) USING (prompt_id, pos) ORDER BY row"""
        with writing_to(path), IndexWriter(path, CHANGES) as writer:
            for batch in self._session.stream(query, _BATCH_ROWS):
                for table in token_changes(self._session.scope.stored_arrays, batch, before, after):
                    writer.write(table)

    @cached_property
    def _base_rows(self) -> LastRows | _NoKL:
        """Looked for once, however many runs are compared."""
        gone = f"the head of run {self._base.name!r} was not found. Name its model with {option('model')}."
        try:
            found = self._last_rows(self._base, gone)
        except _NoKL as reason:
            return reason
        self._base_ends = found.ends
        return found

    def _last_rows(self, run: Run, if_gone: str) -> LastRows:
        spec = deepest_array(run)
        assert spec
        try:
            ends = self._finder.find(run)
        except Error as error:
            raise _NoKL(f"a head cannot be used. {error}") from None
        if not ends:
            raise _NoKL(if_gone)
        if spec.layer != ends.n_layers - 1:
            raise _not_kept()
        if not ends.norm_feeds_head:
            raise _NoKL("this model does more between its final norm and its head, so no stored row gives its logits.")
        if spec.encoding not in ("float32", run.recipe.get("dtype")):
            notify(f"The rows of run {run.name!r} were rounded to {spec.encoding}, which adds to its KL.")
        return LastRows(run, spec, ends)

    def _explain(self, reason: str, names: list[str]) -> None:
        lacks_all = [run for run in self._comparison.others if not shares_predictions(self._base, run)]
        remedy = ""
        if any(run.name in names and "weights" in run.recipe for run in lacks_all):
            remedy = (
                f" For the loss and the top token alone, it is enough to ingest with {option('predictions', True)}."
            )
        notify(f"There is no KL for {listing(names, 6)}: {reason}{remedy}")

    def _has_kl(self, changes: str) -> bool:
        return bool(len(self._session.fetch(f"FROM {changes} WHERE kl IS NOT NULL LIMIT 1")))

    def _means(self, changes: str) -> pa.Table:
        keys = "".join(f"{key}, " for key in self._keys)
        table = self._session.fetch(f"SELECT {keys}{_MEANS} FROM {changes} GROUP BY ALL ORDER BY ALL")
        return table.rename_columns([*self._comparison.by, *table.column_names[len(self._keys) :]])

    def _top_prompts(self, changes: str, size: str) -> pa.Table:
        best = f"""
            FROM (SELECT prompt_id, {_MEANS} FROM {changes} GROUP BY ALL) WHERE {size} > 0
            ORDER BY {size} DESC, prompt_id LIMIT {self._comparison.options.limit}"""
        return self._session.fetch(f"""
            SELECT prompt_id, text, kl, loss_change, top_changed
            FROM ({best}) JOIN (SELECT prompt_id, text FROM {self._comparison.prompts}) USING (prompt_id)
            ORDER BY {size} DESC, prompt_id""")

    def _top_tokens(self, changes: str, size: str, other: Run) -> pa.Table:
        order = f"ORDER BY {size} DESC, prompt_id, pos"
        # Prompts that start alike would fill the list with one token. Its copies agree but for rounding.
        best = self._session.table(f"""
            FROM (
                SELECT pos, top_before, top_after, min(prompt_id) AS prompt_id,
                    arg_min_null(c.kl, c.prompt_id) AS kl, arg_min_null(c.loss_change, c.prompt_id) AS loss_change
                FROM (SELECT *, loss_after - loss_before AS loss_change FROM {changes}) c WHERE {size} > 0
                GROUP BY pos, top_before, top_after, round(ln({size}), 3))
            {order} LIMIT {self._comparison.options.limit}""")
        tokens = f"(SELECT prompt_id, pos, token FROM tokens WHERE run = {literal(self._base.name)})"
        table = self._session.fetch(f"""
            SELECT prompt_id, pos, token, kl, loss_change, top_before, top_after, text
            FROM {best} JOIN {tokens} USING (prompt_id, pos)
            JOIN (SELECT prompt_id, text FROM {self._comparison.prompts}) USING (prompt_id) {order}""")
        for name, run in (("top_before", self._base), ("top_after", other)):
            texts = self._spelt(table, name, run if shares_predictions(self._base, other) else None)
            table = table.set_column(table.column_names.index(name), name, texts)
        return table

    def _spelt(self, table: pa.Table, column: str, stored_in: Run | None) -> pa.Array:
        """A column of token ids as text."""
        ids = table[column].to_numpy()
        if stored_in:
            found = self._session.fetch(f"""
                SELECT DISTINCT top_token_id, top_token FROM predictions
                WHERE run = {literal(stored_in.name)} AND top_token_id IN {[-1, *ids.tolist()]}""")
            texts = dict(zip(*(column.to_pylist() for column in found.columns), strict=True))
            return pa.array([texts[i] for i in ids], pa.string())
        try:
            return self._base_ends.vocabulary.describe(ids)[0] if self._base_ends else pa.nulls(0, pa.string())
        except Error as error:
            notify(f"The top tokens are not spelt out. {error}")
            return pa.nulls(len(ids), pa.string())


def _not_kept() -> _NoKL:
    return _NoKL(
        "it needs the last layer's rows of both runs, not pooled. "
        f"Ingest both with final_norm among their {option('sites')}."
    )
