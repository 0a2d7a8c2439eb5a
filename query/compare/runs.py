"""One run against others: how far their vectors and their scores moved."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing, notify
from actdb.query.compare.alignment import check_aligned, shared_arrays, shared_scores
from actdb.query.compare.comparison import Comparison, check_keys
from actdb.query.compare.drift import Drift, measure_drift
from actdb.query.compare.effects import score_values, summarize_changes
from actdb.query.compare.options import CompareOptions
from actdb.query.select.rowset import RowSet
from actdb.query.sql.catalog import Table
from actdb.query.sql.quoting import literal
from actdb.query.sql.session import Session
from actdb.query.sql.snapshot import Snapshot
from actdb.store.format.records import Run

_RESULT_COLUMNS = {"name", "n_prompts", "before", "after", "change", "change_low", "change_high"}
_RESULT_COLUMNS |= {"cosine", "relative_distance", "centroid_shift", "cka"}


@dataclass(frozen=True)
class CompareResults:
    """Each table starts with the other run's name and step."""

    table: pa.Table  # how far the vectors moved, for each site, layer and group
    scores: pa.Table  # how each score changed, for each group
    prompts: pa.Table  # the prompts that moved most
    tokens: pa.Table  # the rows that moved most
    comparison: Comparison


def compare(session: Session, name: str, names: str | Iterable[str] | None, options: CompareOptions) -> CompareResults:
    """Compare the base run `name` with those in `names`, or with all that line up with it."""
    snapshot = session.current()
    base = snapshot.contents.run(name)
    others = _others(session, snapshot, base, names)
    # A key in `by` that is a column of `runs` describes the other run. Any other key groups the base run's rows.
    runs_table = session.fetch("FROM runs").drop_columns("dataset")
    if "quantization" in snapshot.columns:  # the user's column is older than the one of runs
        runs_table = runs_table.drop_columns("quantization")
    run_columns = {column.lower(): column for column in runs_table.column_names}
    run_keys = dict.fromkeys(
        ["run", "step", *(run_columns[key.lower()] for key in options.by if key.lower() in run_columns)]
    )
    by = [key for key in dict.fromkeys(options.by) if key.lower() not in (*run_columns, "site", "layer")]
    check_keys(by, _RESULT_COLUMNS)
    for run in others:
        if base.recipe.get("score") and run.recipe.get("score") and not shared_scores(base, run):
            notify(f"Runs {base.name!r} and {run.name!r} have no score of the same name, so no scores are compared.")
    dataset = snapshot.contents.datasets[base.dataset]
    drifts = {
        run.name: Drift(base, run, dataset.n_prompts, options.limit) for run in others if shared_arrays(base, run)
    }
    rows = _rows(session, base, others, options.where) if drifts else None
    if rows:
        measure_drift(rows, by, list(drifts.values()), options)
    comparison = Comparison(session, snapshot, base, others, rows, by, runs_table.select(run_keys), options)
    scored = any(shared_scores(base, run) for run in others)
    prompt_groups = comparison.prompt_groups() if scored else None
    found: dict[str, list[pa.Table]] = {"table": [], "scores": [], "prompts": [], "tokens": []}
    for run in others:
        tables: dict[str, pa.Table] = {}
        drift = drifts.get(run.name)
        changes = np.full(dataset.n_prompts, np.nan)
        if rows and drift:
            tables |= {"table": pa.concat_tables(drift.group_tables), "tokens": drift.top_tokens(rows)}
        if prompt_groups and shared_scores(base, run):
            tables["scores"] = _score_changes(session, base, run, prompt_groups, by, changes)
        distances = drift.prompt_distances() if drift else np.full(dataset.n_prompts, np.nan)
        tables["prompts"] = _top_prompts(session, comparison.prompts, distances, changes, options.limit)
        for part, table in tables.items():
            found[part].append(comparison.labelled(run, table))
    empty = comparison.run_keys[:0]
    joined = {part: pa.concat_tables(tables or [empty]) for part, tables in found.items()}
    return CompareResults(**joined, comparison=comparison)


def _others(session: Session, snapshot: Snapshot, base: Run, names: str | Iterable[str] | None) -> list[Run]:
    if names is not None:
        others = [snapshot.contents.run(name) for name in dict.fromkeys([names] if isinstance(names, str) else names)]
        for run in others:
            check_aligned(session, snapshot, base, run)
    else:
        others = []
        plans = snapshot.contents.plans
        for run in snapshot.runs:
            with suppress(Error):
                if run != base and plans[run.plan].token_ids == plans[base.plan].token_ids:
                    check_aligned(session, snapshot, base, run)
                    others.append(run)
        others.sort(key=lambda run: (run.step is None, run.step))
    if not others:
        rest = listing(run.name for run in snapshot.runs if run != base)
        raise Error(f"No other run lines up with {base.name!r}. Name one to see why not. Other runs: {rest}.")
    return others


def _rows(session: Session, base: Run, others: list[Run], where: str | None) -> RowSet:
    """The base run's rows, at the sites and layers that some other run has too."""
    shared = sorted({place for run in others for place in shared_arrays(base, run)})
    places = " OR ".join(f"(site = {literal(site)} AND layer = {layer})" for site, layer in shared)
    condition = f"run = {literal(base.name)}"
    if len(shared) < len(base.arrays):
        condition += f" AND ({places})"
    rows = RowSet.of(session, condition, quiet=True)
    return rows.where(where) if where else rows


def _score_changes(
    session: Session, base: Run, run: Run, prompt_groups: Table, by: list[str], out: NDArray
) -> pa.Table:
    """Each score's change by group. Each prompt's change in the main score is also written into `out`."""
    names = shared_scores(base, run)
    keys = [f"c{i}" for i in range(len(by))]
    pairs = f"""
        SELECT m.*, name, a.rank, a.value AS "before", b.value AS "after"
        FROM ({score_values(base, names)}) a JOIN ({score_values(run, names)}) b USING (prompt_id, name)
        JOIN {prompt_groups} m USING (prompt_id)"""
    main_changes = session.fetch(f'SELECT prompt_id, "after" - "before" FROM ({pairs}) WHERE rank = 1')
    out[main_changes[0].to_numpy()] = main_changes[1].to_numpy()
    table = summarize_changes(session, pairs, keys, keys)
    return table.rename_columns([*by, *table.column_names[len(by) :]])


def _top_prompts(session: Session, prompts: str, distances: NDArray, changes: NDArray, limit: int) -> pa.Table:
    """The prompts whose rows moved most, then any others whose score changed most."""
    best = []
    for measure in (distances, changes):
        sizes = np.nan_to_num(np.abs(measure))
        best += [i for i in np.argsort(-sizes, kind="stable")[:limit].tolist() if sizes[i]]
    ids = np.array(list(dict.fromkeys(best)), np.int64)
    # The -1 matches no prompt. It gives the list a type when there are no ids.
    texts = session.fetch(f"SELECT text FROM {prompts} WHERE prompt_id IN {[-1, *ids.tolist()]} ORDER BY prompt_id")
    ranks = ids.argsort().argsort()  # where each id's text is, among texts sorted by id
    values = {"relative_distance": distances[ids], "score_change": changes[ids]}
    return pa.table(
        {"prompt_id": ids, "text": texts["text"].take(ranks)}
        | {name: pa.array(column, from_pandas=True) for name, column in values.items()}
    )
