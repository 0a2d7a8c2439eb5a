"""One run against others: how far their vectors and their scores moved."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, listing, notify
from actdb.query.compare.alignment import check_aligned, shared_arrays, shared_scores
from actdb.query.compare.drift import Drift, measure_drift
from actdb.query.compare.effects import measures, summarised
from actdb.query.compare.options import CompareOptions
from actdb.query.select.rowset import RowSet, expression
from actdb.query.sql.catalog import Table
from actdb.query.sql.quoting import literal
from actdb.query.sql.session import Session
from actdb.query.sql.views import Snapshot
from actdb.store.format.records import Run

_RESULTS = {"name", "n_prompts", "before", "after", "change", "change_low", "change_high"}
_RESULTS |= {"cosine", "relative_distance", "centroid_shift", "cka"}


@dataclass(frozen=True)
class CompareResults:
    table: pa.Table
    scores: pa.Table
    prompts: pa.Table
    tokens: pa.Table
    by: list[str]


def compare(session: Session, name: str, names: str | Iterable[str] | None, options: CompareOptions) -> CompareResults:
    snapshot, _ = session.current("activations prompts runs scores")
    base = snapshot.contents.run(name)
    others = _others(session, snapshot, base, names)
    # These describe the other run. Every other column is the first run's.
    described = session.fetch("FROM runs").drop_columns("dataset")
    of_runs = {column.lower(): column for column in described.column_names}
    wanted = dict.fromkeys(["run", "step", *(of_runs[key.lower()] for key in options.by if key.lower() in of_runs)])
    by = [key for key in dict.fromkeys(options.by) if key.lower() not in (*of_runs, "site", "layer")]
    for key in (key for key in by if key.lower() in _RESULTS):
        raise Error(f"A comparison has its own column {key!r}. Group by an expression of yours, such as: ({key})")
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
    prompts = f"(FROM prompts WHERE dataset = {literal(dataset.name)})"
    scored = any(shared_scores(base, run) for run in others)
    members = _members(session, rows, prompts, by, options.where) if scored else None
    found: dict[str, list[pa.Table]] = {"table": [], "scores": [], "prompts": [], "tokens": []}
    for run in others:
        own: dict[str, pa.Table] = {}
        drift = drifts.get(run.name)
        changes = np.full(dataset.n_prompts, np.nan)
        if rows and drift:
            own |= {"table": pa.concat_tables(drift.lines), "tokens": drift.top_tokens(rows)}
        if members and shared_scores(base, run):
            own["scores"] = _score_changes(session, base, run, members, by, changes)
        distances = drift.prompt_distances() if drift else np.full(dataset.n_prompts, np.nan)
        own["prompts"] = _top_prompts(session, prompts, distances, changes, options.limit)
        line = described.select(wanted).filter(described["run"].to_numpy() == run.name)
        for part, table in own.items():
            labels = line.take(np.zeros(len(table), np.int64))
            found[part].append(pa.table(labels.columns + table.columns, names=labels.column_names + table.column_names))
    empty = described.select(wanted)[:0]
    return CompareResults(**{part: pa.concat_tables(tables or [empty]) for part, tables in found.items()}, by=by)


def _others(session: Session, snapshot: Snapshot, base: Run, names: str | Iterable[str] | None) -> list[Run]:
    if names is not None:
        others = [snapshot.contents.run(name) for name in dict.fromkeys([names] if isinstance(names, str) else names)]
        for run in others:
            check_aligned(session, snapshot, base, run)
    else:
        others, plans = [], snapshot.contents.plans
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
    shared = sorted({place for run in others for place in shared_arrays(base, run)})
    places = " OR ".join(f"(site = {literal(site)} AND layer = {layer})" for site, layer in shared)
    condition = f"run = {literal(base.name)}" + f" AND ({places})" * (len(shared) < len(base.arrays))
    rows = RowSet.of(session, condition, quiet=True)
    return rows.where(where) if where else rows


def _members(session: Session, rows: RowSet | None, prompts: str, by: list[str], where: str | None) -> Table:
    """The groups that each prompt's scores count in: those that it has a row in."""
    columns = rows.columns if rows else session.fetch(f"{prompts} LIMIT 0").column_names
    source = f"({rows.source})" if rows else f"{prompts} WHERE {expression(where or 'true', columns)}"
    keys = "".join(f", {expression(key, columns)} AS c{i}" for i, key in enumerate(by))
    table = session.table(f"SELECT DISTINCT prompt_id{keys} FROM {source}")
    if not len(session.fetch(f"FROM {table} LIMIT 1")):
        raise Error(f"No prompts match {where!r}. See them with: actdb sql STORE 'FROM prompts'")
    return table


def _score_changes(session: Session, base: Run, run: Run, members: Table, by: list[str], out: NDArray) -> pa.Table:
    """Also puts each prompt's change in the headline score into `out`."""
    names, keys = shared_scores(base, run), [f"c{i}" for i in range(len(by))]
    pairs = f"""
        SELECT m.*, name, a.rank, a.value AS "before", b.value AS "after"
        FROM ({measures(base, names)}) a JOIN ({measures(run, names)}) b USING (prompt_id, name)
        JOIN {members} m USING (prompt_id)"""
    headline = session.fetch(f'SELECT prompt_id, "after" - "before" FROM ({pairs}) WHERE rank = 1')
    out[headline[0].to_numpy()] = headline[1].to_numpy()
    table = summarised(session, pairs, keys, keys)
    return table.rename_columns([*by, *table.column_names[len(by) :]])


def _top_prompts(session: Session, prompts: str, distances: NDArray, changes: NDArray, limit: int) -> pa.Table:
    """Those whose rows moved most, then any others whose score did."""
    sizes = (np.nan_to_num(np.abs(values)) for values in (distances, changes))
    best = [i for size in sizes for i in np.argsort(-size, kind="stable")[:limit].tolist() if size[i]]
    ids = np.array(list(dict.fromkeys(best)), np.int64)
    texts = session.fetch(f"SELECT text FROM {prompts} WHERE prompt_id IN {[-1, *ids.tolist()]} ORDER BY prompt_id")
    values = {"relative_distance": distances[ids], "score_change": changes[ids]}
    return pa.table(
        {"prompt_id": ids, "text": texts["text"].take(ids.argsort().argsort())}
        | {name: pa.array(column, from_pandas=True) for name, column in values.items()}
    )
