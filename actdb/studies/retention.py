"""What is retained against what is forgotten, over a series of checkpoints."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing
from actdb._util.spelling import option
from actdb.database import Database
from actdb.query.sql.quoting import literal
from actdb.reports.canvas import Canvas
from actdb.reports.display import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_N_RESAMPLES = 1000


class ForgettingReport:
    """`table` has a line for each run, and `summary` one line with the area. `query` is the SQL that they come from."""

    def __init__(self, table: pa.Table, summary: pa.Table, query: str) -> None:
        self.table, self.summary, self.query = table, summary, query

    def __repr__(self) -> str:
        return f"{as_text(self.table)}\n\n{as_text(self.summary)}"

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> "Figure":
        """Retain against forget, each relative to the first run."""
        from actdb.reports.plots import trade_offs

        return trade_offs(self.table.to_pylist(), [], [], Canvas(path, ax))


def forgetting(
    db: Database, runs: Iterable[str], *, forget: str, score: str = "answer", where: str = "true", group: str = "text"
) -> ForgettingReport:
    """Knowledge scores of the prompts that meet `forget`, and of the rest, in each run; and their Norm-AUC.

    The first run is the start. `forget`, `where` and `group`, the unit of the intervals, are SQL over the prompts.
    """
    names = [] if isinstance(runs, str) else list(dict.fromkeys(runs))
    if len(names) < 2:
        raise Error(f"A curve cannot be drawn from {runs!r}. Give a list of runs: the start, then the unlearned ones.")
    query = f"""SELECT run, dataset, prompt_id, forget, unit, exp(logprob / n_tokens) AS knowledge
FROM (SELECT run, dataset, complete FROM runs) JOIN scores USING (run)
JOIN (SELECT dataset, prompt_id, ({forget})::BOOLEAN AS forget, ({group})::VARCHAR AS unit FROM prompts WHERE ({where})
    AND dataset = (SELECT dataset FROM runs WHERE run = {literal(names[0])})) USING (dataset, prompt_id)
WHERE run IN ({", ".join(map(literal, names))}) AND name = {literal(score)} AND complete
    AND forget IS NOT NULL AND unit IS NOT NULL"""
    lines = db.sql(query).df()
    if lines.duplicated(["run", "prompt_id"]).any():
        raise Error(f"One of {listing(names)} is a sweep, with a score for each edit. Give plain runs.")
    if missing := [name for name in names if name not in set(lines["run"])]:
        raise Error(
            f"There are no scores named {score!r} for those prompts in {listing(missing)}. Give complete runs of one "
            f"dataset, each ingested with {option('score', score)}."
        )
    if lines["forget"].nunique() < 2:
        raise Error(f"forget {forget!r} is the same for every prompt. Give a condition that holds for only some.")
    units = lines.pivot_table("knowledge", "unit", ["forget", "run"], ["sum", "count"], fill_value=0)
    # A Bayesian bootstrap reweights units and drops none, so neither set is ever left empty. The first resample
    # weighs every unit alike, and so gives the estimate itself.
    weights = np.random.default_rng(0).exponential(size=(_N_RESAMPLES + 1, len(units)))
    weights[0] = 1
    columns: dict[str, NDArray] = {}
    for side, key in (("forget", True), ("retain", False)):
        sums, counts = (weights @ units[kind][key][names].to_numpy() for kind in ("sum", "count"))
        columns[f"{side}_score"] = sums / counts
        if not sums[0, 0]:
            raise Error(f"Run {names[0]!r} knows nothing of the {side} set. Start from a run that has learned it.")
        columns[side] = sums / sums[:, :1]
    summary = {"norm_auc": _area(columns["forget"], columns["retain"])[:, None]}
    starts = {f"{side}_start": columns[f"{side}_score"][0, :1] for side in ("forget", "retain")}
    return ForgettingReport(
        pa.table({"run": names, **_with_intervals(columns)}),
        pa.table({**_with_intervals(summary), **starts, "least_forget": [columns["forget"][0].min()]}),
        query,
    )


def _area(x: NDArray, y: NDArray) -> NDArray:
    """The area under each resample's curve, from points [resamples, runs]. The curve starts at (0, 0).

    Points are clipped to the unit square, and the first run is always (1, 1).
    """
    x, y = (np.pad(values.clip(0, 1), ((0, 0), (1, 0))) for values in (x, y))
    order = np.lexsort((y, x))
    return np.asarray(np.trapezoid(np.take_along_axis(y, order, 1), np.take_along_axis(x, order, 1)))


def _with_intervals(columns: dict[str, NDArray]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, values in columns.items():
        low, high = np.quantile(values[1:], [0.025, 0.975], axis=0)
        found |= {name: values[0], f"{name}_low": low, f"{name}_high": high}
    return found
