"""Changes in score, paired by prompt: between two runs, and under each edit of a sweep."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from scipy.special import stdtrit

from actdb.query.sql.quoting import literal
from actdb.query.sql.session import Session
from actdb.store.format.records import Run


def measure_names(scored: list[str]) -> list[str]:
    """The headline first: of two completions, that is their difference, as in a logit difference."""
    return [f"{scored[0]} - {scored[1]}", *scored] if len(scored) == 2 else scored


def measures(run: Run, scored: list[str]) -> str:
    """Columns edit, prompt_id, name, `rank` among the names, and `value`."""
    names = f"[{', '.join(map(literal, measure_names(scored)))}]"
    own = f"""SELECT edit, prompt_id, name, logprob AS value FROM scores
        WHERE run = {literal(run.name)} AND name IN {names}"""
    if len(scored) == 2:
        signed = f"if(name = {literal(scored[0])}, value, -value)"
        own += f""" UNION ALL SELECT edit, prompt_id, {names}[1], sum({signed}) FROM ({own})
            GROUP BY edit, prompt_id HAVING count(*) = 2"""
    return f"SELECT *, list_position({names}, name) AS rank FROM ({own})"


def summarised(session: Session, pairs: str, keys: list[str], order: list[str]) -> pa.Table:
    """`pairs` has a prompt's `before` and `after`, for each name. The interval is Student's, at 95%."""
    table = session.fetch(f"""
        SELECT {", ".join([*keys, "name"])}, count(*) AS n_prompts, avg("before") AS "before", avg("after") AS "after",
            avg("after" - "before") AS change, stddev_samp("after" - "before") AS spread
        FROM ({pairs}) GROUP BY {", ".join([*keys, *order, "name", "rank"])} ORDER BY {", ".join(["rank", *order])}""")
    n, change, spread = (table[name].to_numpy() for name in ("n_prompts", "change", "spread"))
    half = stdtrit((n - 1).clip(1), 0.975) * spread / np.sqrt(n)
    table = table.drop_columns("spread").append_column("change_low", pa.array(change - half, from_pandas=True))
    return table.append_column("change_high", pa.array(change + half, from_pandas=True))


def sweep_effects(session: Session, names: Sequence[str]) -> pa.Table:
    """Each swept edit against the same run without it."""
    snapshot, _ = session.current("scores sweeps")
    tables = []
    session.announce(snapshot.only({snapshot.contents.run(name).id for name in names}))
    for run in map(snapshot.contents.run, names):
        values = measures(run, run.recipe["score"])
        unswept = "NULL" if run.edit is None else literal(run.edit)
        pairs = f"""
            SELECT s.*, b.name, b.rank, a.value AS "before", b.value AS "after"
            FROM sweeps s JOIN ({values}) b ON b.edit = s.edit
            JOIN ({values}) a ON a.edit IS NOT DISTINCT FROM {unswept} AND a.prompt_id = b.prompt_id AND a.name = b.name
            WHERE s.run = {literal(run.name)}"""
        places = ["layer", "head", "pos"]
        tables.append(summarised(session, pairs, ["run", "edit", *places], [*places, "edit"]))
    return pa.concat_tables(tables)
