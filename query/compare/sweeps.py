"""A sweep's results, from the store alone: each edit's measured change, its estimate, or both."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing
from actdb.query.compare.effects import ranked_scores, score_names, score_values, summarize_changes
from actdb.query.sql.quoting import literal, parquet
from actdb.query.sql.session import Session
from actdb.query.sql.snapshot import Snapshot
from actdb.query.sql.sweep_views import PLACES, is_baseline, numbered_edits, numbered_estimates
from actdb.store.format.records import Run

LOSS = "loss"
_MEASURED = ("after", "change", "change_low", "change_high")
_LEAST_GAP = 1e-4  # between a run's score and its donor's. A smaller one is rounding


def sweep_effects(session: Session, names: Sequence[str]) -> pa.Table:
    """For the sweeps of these names, the scores under each swept edit against the same run's without it."""
    snapshot = session.current()
    runs = [find_sweep(snapshot, name) for name in names]
    session.announce(snapshot.only({run.id for run in runs}))
    tables = []
    for run in runs:
        table = (_estimated if "estimates" in run.tables else _measured)(session, snapshot, run)
        tables.append(_with_recovered(table, run, snapshot.is_complete(run)) if run.donor_scores else table)
    return pa.concat_tables(tables, promote_options="default")


def swept_tokens(session: Session, name: str) -> dict[int, str]:
    """For a sweep over positions: the first prompt's tokens, by their positions from either end."""
    if all(edit.pos is None for edit in session.current().contents.run(name).sweep):
        return {}
    query = f"SELECT token FROM tokens WHERE run = {literal(name)} AND prompt_id = 0 ORDER BY pos"
    tokens = session.fetch(query)["token"].to_pylist()
    return {pos: tokens[pos] for pos in range(-len(tokens), len(tokens))}


def find_sweep(snapshot: Snapshot, name: str) -> Run:
    run = snapshot.contents.run(name)
    if not run.sweep:
        raise Error(f"Run {name!r} is no sweep. The sweeps: {listing(one.name for one in snapshot.runs if one.sweep)}.")
    return run


def confirming(snapshot: Snapshot, run: Run) -> Run | None:
    """The sweep that ran the largest of this one's estimates exactly."""
    return max(snapshot.contents.confirming(run.id), key=lambda other: len(other.sweep), default=None)


def values_of(run: Run) -> str:
    """What `score_values` gives, with the loss last if the run kept predictions, and each line's `weight`."""
    scored, queries = run.recipe.get("score"), []
    if scored:
        queries.append(f"SELECT *, 1 AS weight FROM ({score_values(run, scored)})")
    if "predictions" in run.tables:
        queries.append(f"""
            SELECT edit, prompt_id, '{LOSS}' AS name, -avg(logprob) AS value,
                {len(score_names(scored or [])) + 1} AS rank, count(*) AS weight
            FROM predictions WHERE run = {literal(run.name)} AND pos > 0 GROUP BY edit, prompt_id""")
    return " UNION ALL ".join(queries)


def _baseline(run: Run) -> str:
    return f"FROM ({values_of(run)}) WHERE {is_baseline(run)}"


def measured_pairs(snapshot: Snapshot, run: Run) -> str:
    """A query for each edit, prompt and score, with its value `before` and `after`."""
    return f"""
        SELECT s.*, b.prompt_id, b.name, b.rank, b.weight, a.value AS "before", b.value AS "after"
        FROM ({numbered_edits(snapshot.only([run.id]))}) s JOIN ({values_of(run)}) b ON b.edit = s.edit
        JOIN ({_baseline(run)}) a ON a.prompt_id = b.prompt_id AND a.rank = b.rank"""


def _estimated_pairs(snapshot: Snapshot, run: Run) -> str:
    return f"""
        SELECT edit_no, unit_no, name, rank, weight, value AS "before", value + estimate AS "after"
        FROM ({numbered_estimates(snapshot.only([run.id]))}) JOIN ({_baseline(run)} AND rank = 1) USING (prompt_id)"""


def _places(run: Run) -> list[str]:
    """Every sweep has the first three."""
    first = run.sweep[0]
    return [name for i, name in enumerate(PLACES) if i < 3 or getattr(first, name) is not None or first.unit == name]


def _measured(session: Session, snapshot: Snapshot, run: Run) -> pa.Table:
    places = _places(run)
    order = ["edit_no"] if "position" in places else [*places, "edit"]
    return summarize_changes(session, measured_pairs(snapshot, run), ["run", "edit", *places], order, "weight")


def _estimated(session: Session, snapshot: Snapshot, run: Run) -> pa.Table:
    """The columns of a measured change are NULL, but for the edits that were run exactly."""
    numbers = ["edit_no", "unit_no"]
    found = summarize_changes(session, _estimated_pairs(snapshot, run), numbers, numbers, "weight")
    # Every prompt has every estimate, so both are in the same order. To group by the edits' text would be slower.
    edits = f"SELECT run, edit, {', '.join(_places(run))} FROM ({numbered_edits(snapshot.only([run.id]))})"
    table = session.fetch(f"{edits} ORDER BY edit_no, unit_no LIMIT {len(found)}")
    columns = dict(zip(table.column_names, table.columns, strict=True))
    columns |= {name: found[name] for name in ("name", "n_prompts", "before")}
    columns |= dict.fromkeys(_MEASURED, pa.nulls(len(table), pa.float64()))
    exact = confirming(snapshot, run)
    if exact and snapshot.is_complete(exact) and len(found):
        measured = _measured(session, snapshot, exact)[: len(exact.sweep)]  # the main score's lines
        places = pc.index_in(table["edit"], measured["edit"])
        columns |= {name: measured[name].take(places) for name in _MEASURED}
    return pa.table(columns | {name.replace("change", "estimate"): found[name] for name in _MEASURED[1:]})


def _with_recovered(table: pa.Table, run: Run, is_complete: bool) -> pa.Table:
    """The share of the way from the run's own score to its donor's that each change goes."""
    goals = dict(zip(score_names(run.recipe["score"]), run.donor_scores if is_complete else (), strict=False))
    gaps = np.array([goals.get(name) for name in table["name"].to_pylist()], float) - table["before"].to_numpy()
    gaps[np.abs(gaps) < _LEAST_GAP] = np.nan
    return table.append_column("recovered", pa.array(table["change"].to_numpy() / gaps, from_pandas=True))


def largest_estimates(session: Session, name: str, n: int) -> list[tuple[int, int]]:
    snapshot = session.current()
    found = session.fetch(f"""
        SELECT edit_no, unit_no FROM ({_estimated_pairs(snapshot, snapshot.contents.run(name))}) GROUP BY ALL
        ORDER BY abs(sum(weight * ("after" - "before")))::FLOAT DESC, edit_no, unit_no LIMIT {n}""")
    return list(zip(*(column.to_pylist() for column in found.columns), strict=True))


def donor_scores(session: Session, donor: Run, partners: NDArray, completions: Path, scored: list[str]) -> list[float]:
    """Completions are matched by their tokens, since a donor's `answer` may be this run's `foil`."""
    if "scores" not in donor.tables:
        return []
    pairs = session.table(pa.table({"prompt_id": np.arange(len(partners)), "partner": partners}))
    theirs = parquet([session.current().store.root / "plans" / donor.plan / "completions.parquet"])
    found = session.table(f"""
        SELECT NULL AS edit, prompt_id, name, logprob FROM {parquet([completions])} JOIN {pairs} USING (prompt_id)
        LEFT JOIN (
            SELECT prompt_id AS partner, token_ids, min(logprob) AS logprob FROM {theirs}
            JOIN (FROM scores WHERE run = {literal(donor.name)}) USING (prompt_id, name) GROUP BY ALL)
        USING (partner, token_ids)""")
    if len(session.fetch(f"FROM {found} WHERE logprob IS NULL LIMIT 1")):
        return []
    means = session.fetch(
        f"SELECT avg(value) FROM ({ranked_scores(f'FROM {found}', scored)}) GROUP BY rank ORDER BY rank"
    )
    return list(means.column(0).to_pylist()) if len(means) == len(score_names(scored)) else []
