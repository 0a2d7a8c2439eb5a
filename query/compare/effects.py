"""Changes in score, paired by prompt. Comparisons and sweeps both report them this way."""

import numpy as np
import pyarrow as pa
from scipy.special import stdtrit

from actdb.query.sql.quoting import literal
from actdb.query.sql.session import Session
from actdb.store.format.records import Run

_UPPER_QUANTILE = 0.975  # of a two-sided 95% interval


def score_names(scored: list[str]) -> list[str]:
    """The main score comes first. With two completions that is their difference, as in a logit difference."""
    return [f"{scored[0]} - {scored[1]}", *scored] if len(scored) == 2 else scored


def score_values(run: Run, scored: list[str]) -> str:
    return ranked_scores(f"FROM scores WHERE run = {literal(run.name)}", scored)


def ranked_scores(scores: str, scored: list[str]) -> str:
    """A query for `edit`, `prompt_id`, the score's `name`, its `value`, and its `rank`: 1 for the main score."""
    names = f"[{', '.join(map(literal, score_names(scored)))}]"
    own = f"SELECT edit, prompt_id, name, logprob AS value FROM ({scores}) WHERE name IN {names}"
    if len(scored) == 2:
        signed = f"if(name = {literal(scored[0])}, value, -value)"
        own += f""" UNION ALL SELECT edit, prompt_id, {names}[1], sum({signed}) FROM ({own})
            GROUP BY edit, prompt_id HAVING count(*) = 2"""
    return f"SELECT *, list_position({names}, name) AS rank FROM ({own})"


def summarize_changes(session: Session, pairs: str, keys: list[str], order: list[str], weight: str = "1") -> pa.Table:
    """The mean change of each score by `keys`, with Student's 95% interval, sorted by rank and then by `order`.

    `pairs` is a query with each prompt's `before` and `after`, for each score's `name` and `rank`. A prompt counts by
    its `weight`, as a loss does by its tokens. The spread is then that of weight * (change - mean) / mean weight.
    """
    table = session.fetch(f"""
        SELECT {", ".join([*keys, "name"])}, count(*) AS n_prompts, sum(w * "before") / sum(w) AS "before",
            sum(w * "after") / sum(w) AS "after", sum(wd) / sum(w) AS change,
            sqrt(abs(var_samp(wd) - 2 * change * covar_samp(wd, w) + change ** 2 * var_samp(w))) / avg(w) AS stddev
        FROM (SELECT *, ({weight})::DOUBLE AS w, ({weight}) * ("after" - "before") AS wd FROM ({pairs}))
        GROUP BY {", ".join([*keys, *order, "name", "rank"])} ORDER BY {", ".join(["rank", *order])}""")
    n, change, stddev = (table[name].to_numpy() for name in ("n_prompts", "change", "stddev"))
    margin = stdtrit((n - 1).clip(1), _UPPER_QUANTILE) * stddev / np.sqrt(n)
    table = table.drop_columns("stddev").append_column("change_low", pa.array(change - margin, from_pandas=True))
    return table.append_column("change_high", pa.array(change + margin, from_pandas=True))
