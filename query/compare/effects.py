"""Changes in score, paired by prompt: between two runs, and under each edit of a sweep."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from scipy.special import stdtrit

from actdb.query.sql.quoting import literal
from actdb.query.sql.session import Session
from actdb.store.format.records import Run

_UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


def _score_names(scored: list[str]) -> list[str]:
    """The main score comes first. With two completions that is their difference, as in a logit difference."""
    return [f"{scored[0]} - {scored[1]}", *scored] if len(scored) == 2 else scored


def score_values(run: Run, scored: list[str]) -> str:
    """A query for `edit`, `prompt_id`, the score's `name`, its `value`, and its `rank`: 1 for the main score."""
    names = f"[{', '.join(map(literal, _score_names(scored)))}]"
    own = f"""SELECT edit, prompt_id, name, logprob AS value FROM scores
        WHERE run = {literal(run.name)} AND name IN {names}"""
    if len(scored) == 2:
        signed = f"if(name = {literal(scored[0])}, value, -value)"
        own += f""" UNION ALL SELECT edit, prompt_id, {names}[1], sum({signed}) FROM ({own})
            GROUP BY edit, prompt_id HAVING count(*) = 2"""
    return f"SELECT *, list_position({names}, name) AS rank FROM ({own})"


def summarize_changes(session: Session, pairs: str, keys: list[str], order: list[str]) -> pa.Table:
    """The mean change of each score by `keys`, with Student's 95% interval, sorted by rank and then by `order`.

    `pairs` is a query with each prompt's `before` and `after`, for each score's `name` and `rank`.
    """
    table = session.fetch(f"""
        SELECT {", ".join([*keys, "name"])}, count(*) AS n_prompts, avg("before") AS "before", avg("after") AS "after",
            avg("after" - "before") AS change, stddev_samp("after" - "before") AS stddev
        FROM ({pairs}) GROUP BY {", ".join([*keys, *order, "name", "rank"])} ORDER BY {", ".join(["rank", *order])}""")
    n, change, stddev = (table[name].to_numpy() for name in ("n_prompts", "change", "stddev"))
    margin = stdtrit((n - 1).clip(1), _UPPER_QUANTILE) * stddev / np.sqrt(n)
    table = table.drop_columns("stddev").append_column("change_low", pa.array(change - margin, from_pandas=True))
    return table.append_column("change_high", pa.array(change + margin, from_pandas=True))


def sweep_effects(session: Session, names: Sequence[str]) -> pa.Table:
    """For the sweeps of these names, the scores under each swept edit against the same run's without it."""
    snapshot = session.current()
    tables = []
    session.announce(snapshot.only({snapshot.contents.run(name).id for name in names}))
    for run in map(snapshot.contents.run, names):
        values = score_values(run, run.recipe["score"])
        unswept = "NULL" if run.edit is None else literal(run.edit)
        pairs = f"""
            SELECT s.*, b.name, b.rank, a.value AS "before", b.value AS "after"
            FROM sweeps s JOIN ({values}) b ON b.edit = s.edit
            JOIN ({values}) a ON a.edit IS NOT DISTINCT FROM {unswept} AND a.prompt_id = b.prompt_id AND a.name = b.name
            WHERE s.run = {literal(run.name)}"""
        places = ["layer", "head", "pos"]
        if run.sweep[0].scale is not None:
            places.append("scale")
        tables.append(summarize_changes(session, pairs, ["run", "edit", *places], [*places, "edit"]))
    return pa.concat_tables(tables)
