"""How the next-token predictions changed between runs: KL, loss and the top token.

Loss and the top token come from the runs' `predictions` tables if both have one. Otherwise they come, as KL always
does, from the last rows and the heads. What cannot be had is NULL, and a notice says what to ingest.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing, notify
from actdb._util.spelling import option
from actdb.analyses.divergence import CHANGES, LastRows, NoKL, PairFinder, token_changes
from actdb.analyses.ends import EndsFinder
from actdb.probes.tables import Line
from actdb.query.compare.alignment import shares_predictions
from actdb.query.compare.comparison import Comparison, check_keys
from actdb.query.sql.quoting import empty_table, literal, parquet
from actdb.store.files import writing_to
from actdb.store.format.index import IndexWriter
from actdb.store.format.records import Run

_MEANS = """count(top_before) AS n_tokens, count(kl) AS n_rows, avg(kl) AS kl,
    avg(loss_before) AS loss_before, avg(loss_after) AS loss_after, avg(loss_after - loss_before) AS loss_change,
    avg((top_before != top_after)::INTEGER) AS top_changed"""
_OWN_COLUMNS = {"n_tokens", "n_rows", "kl", "loss_before", "loss_after", "loss_change", "top_changed"}
_BATCH_ROWS = 1 << 16


@dataclass(frozen=True)
class PredictionResults:
    """The first three start with the other run's name and step. The last two are by its name."""

    table: pa.Table  # for each group
    prompts: pa.Table  # those that changed most
    tokens: pa.Table  # likewise
    overall: dict[str, Line]  # the means over all groups
    by_token: dict[str, pa.Table]  # `prompt_id`, `pos`, `kl` and `loss_change` within `prompts`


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
        self._comparison, self._session, self._base = comparison, comparison.session, comparison.base
        self._pairs = PairFinder(finder, self._base)
        self._groups = comparison.token_groups()
        self._tokens = f"(FROM tokens WHERE run = {literal(self._base.name)})"
        self._texts = f"(SELECT prompt_id, text FROM {comparison.prompts})"
        self._notices: dict[str, list[str]] = defaultdict(list)  # each is about some runs, which go in place of RUNS

    def run(self) -> PredictionResults:
        found: dict[str, list[pa.Table]] = {"table": [], "prompts": [], "tokens": []}
        overall, by_token = {}, {}
        for other in self._comparison.others:
            tables, overall[other.name], by_token[other.name] = self._of_run(other)
            for part, table in tables.items():
                found[part].append(self._comparison.labelled(other, table))
        for text, names in self._notices.items():
            notify(text.replace("RUNS", listing(names, 6), 1))
        joined = {part: pa.concat_tables(tables) for part, tables in found.items()}
        return PredictionResults(**joined, overall=overall, by_token=by_token)

    def _of_run(self, other: Run) -> tuple[dict[str, pa.Table], Line, pa.Table]:
        is_stored = shares_predictions(self._base, other)
        pair = self._pair(other, is_stored)
        with self._comparison.session.scratch() as folder:
            computed = self._computed(*pair, folder / "changes.parquet") if pair else empty_table(CHANGES)
            changes = computed
            if is_stored:
                stored = stored_changes(self._base, other)
                changes = f"(SELECT s.*, c.kl FROM ({stored}) s LEFT JOIN {computed} c USING (prompt_id, pos))"
            chosen = f"(FROM {changes} SEMI JOIN {self._groups} USING (prompt_id, pos))"
            (overall,) = self._session.fetch(f"SELECT {_MEANS} FROM {chosen}").to_pylist()
            size = "kl" if pair else "abs(loss_change)"
            tables = {
                "table": self._means(changes),
                "prompts": self._top_prompts(chosen, size),
                "tokens": self._top_tokens(chosen, size),
            }
            # The -1 matches no prompt. It gives the list a type when there are no ids.
            ids = [-1, *tables["prompts"]["prompt_id"].to_pylist()]
            values = "prompt_id, pos, kl, loss_after - loss_before AS loss_change"
            by_token = self._session.fetch(f"SELECT {values} FROM {chosen} WHERE prompt_id IN {ids}")
        if pair and overall["loss_change"] is None and not is_stored:
            reason = f"each kept token ends its prompt. Ingest with {option('predictions', True)}."
            self._notices[f"There is no loss for RUNS: {reason}"].append(other.name)
        for i, (name, run) in enumerate({"top_before": self._base, "top_after": other}.items()):
            tops = tables["tokens"][name].to_numpy()
            if pair and not is_stored:
                texts = self._spelt_by_head(tops, [pair[i], pair[1 - i]])
            else:
                texts = self._spelt_by_table(tops, run)
            tables["tokens"] = tables["tokens"].set_column(tables["tokens"].column_names.index(name), name, texts)
        return tables, overall, by_token

    def _pair(self, other: Run, is_stored: bool) -> tuple[LastRows, LastRows] | None:
        try:
            return self._pairs.find(other)
        except NoKL as reason:
            text = f"There is no KL for RUNS: {reason}"
            if reason.has_predictions and not is_stored:
                text += f" For the loss and the top token alone, ingest with {option('predictions', True)}."
            self._notices[text].append(other.name)
            return None

    def _computed(self, before: LastRows, after: LastRows, path: Path) -> str:
        """Write the lines of CHANGES for the compared rows, and return SQL that reads them."""
        rows = self._comparison.rows
        assert rows
        query = f"""
            SELECT row, prompt_id, pos, next_id
            FROM (SELECT DISTINCT _row AS row, c0 AS prompt_id, c1 AS pos FROM ({rows.select(["prompt_id", "pos"])}))
            LEFT JOIN (SELECT prompt_id, pos - 1 AS pos, token_id AS next_id FROM {self._tokens}) USING (prompt_id, pos)
            ORDER BY row"""
        with writing_to(path), IndexWriter(path, CHANGES) as writer:
            for batch in self._session.stream(query, _BATCH_ROWS):
                for table in token_changes(self._session.scope.stored_arrays, batch, before, after):
                    writer.write(table)
        return parquet([path])

    def _means(self, changes: str) -> pa.Table:
        by = self._comparison.by
        keys = "".join(f"c{i}, " for i in range(len(by)))
        table = self._session.fetch(f"""
            SELECT {keys}{_MEANS} FROM {self._groups} LEFT JOIN {changes} USING (prompt_id, pos)
            GROUP BY ALL ORDER BY ALL""")
        return table.rename_columns([*by, *table.column_names[len(by) :]])

    def _top_prompts(self, changes: str, size: str) -> pa.Table:
        order = f"ORDER BY {size} DESC, prompt_id"
        best = f"""
            FROM (SELECT prompt_id, {_MEANS} FROM {changes} GROUP BY ALL) WHERE {size} > 0
            {order} LIMIT {self._comparison.options.limit}"""
        return self._session.fetch(f"""
            SELECT prompt_id, text, kl, loss_change, top_changed
            FROM ({best}) JOIN {self._texts} USING (prompt_id) {order}""")

    def _top_tokens(self, changes: str, size: str) -> pa.Table:
        """Prompts that start alike would fill the list with copies, so each start counts once."""
        # KL depends on the tokens so far, and a loss on the next one too.
        frame = f"ROWS BETWEEN UNBOUNDED PRECEDING AND {0 if size == 'kl' else 1} FOLLOWING"
        start = f"bit_xor(hash(hash(pos) // 2 + token_id)) OVER (PARTITION BY prompt_id ORDER BY pos {frame})"
        order = f"ORDER BY {size} DESC, prompt_id, pos"
        best = f"""
            FROM (SELECT *, loss_after - loss_before AS loss_change FROM {changes})
            JOIN (SELECT prompt_id, pos, token, {start} AS start FROM {self._tokens}) USING (prompt_id, pos)
            WHERE {size} > 0 QUALIFY row_number() OVER (PARTITION BY start ORDER BY prompt_id) = 1
            {order} LIMIT {self._comparison.options.limit}"""
        return self._session.fetch(f"""
            SELECT prompt_id, pos, token, kl, loss_change, top_before, top_after, text
            FROM ({best}) JOIN {self._texts} USING (prompt_id) {order}""")

    def _spelt_by_table(self, ids: NDArray, run: Run) -> pa.Array:
        found = self._session.fetch(f"""
            SELECT DISTINCT top_token_id, top_token FROM predictions
            WHERE run = {literal(run.name)} AND top_token_id IN {[-1, *ids.tolist()]}""")
        texts = dict(zip(*(column.to_pylist() for column in found.columns), strict=True))
        return pa.array([texts[i] for i in ids], pa.string())

    def _spelt_by_head(self, ids: NDArray, sides: list[LastRows]) -> pa.Array:
        """By the first side that has a tokenizer. The runs line up, so they have the same tokens."""
        for side in sides:
            with suppress(Error):
                return side.ends.vocabulary.describe(ids)[0]
        notify(f"The top tokens are not spelt out, since the models have no tokenizer. Give {option('tokenizer')}.")
        return pa.nulls(len(ids), pa.string())
