"""The views of models' outputs: scores, predictions, generations, and the edits of sweeps."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from actdb.query.sql.quoting import empty_table, literal, parquet
from actdb.query.sql.views import Snapshot
from actdb.store.bucket.keys import Location
from actdb.store.format.index import SKIPPED
from actdb.store.format.tables import TABLES, table_path


def output_views(snapshot: Snapshot, runs: str) -> dict[str, Callable[[], str]]:
    """For each view, a function that gives its SQL. `runs` is the name of the table of runs."""
    return {
        "scores": partial(table_view, snapshot, "scores"),
        "predictions": partial(table_view, snapshot, "predictions"),
        "generations": partial(_generations, snapshot, runs),
        "sweeps": partial(_sweeps, snapshot),
        "skipped_prompts": partial(_skipped_prompts, snapshot),
    }


def table_view(snapshot: Snapshot, name: str) -> str:
    """One scan over every run's files. A filter on `run` becomes one on the file's number, and skips the rest."""
    files = []
    for run in snapshot.runs:
        if name in run.tables:
            # A sealed run has one file, and any other a file for each part.
            parts = [None] if run.id in snapshot.sealed else sorted(snapshot.committed[run.id])
            files += [(run.name, table_path(snapshot.store.folder(run), name, part)) for part in parts]
    return _by_run(files, TABLES[name], [*(column for column in TABLES[name].names if column != "edit"), "edit"])


def _by_run(files: list[tuple[str, Location]], schema: pa.Schema, names: list[str]) -> str:
    """The lines of some files, each after the name of its run."""
    columns = ", ".join(["run", *names])
    if not files:
        return f"SELECT {columns} FROM {empty_table(schema.append(pa.field('run', pa.string())))}"
    runs = f"[{', '.join(literal(run) for run, _ in files)}]"
    file_runs = f"(SELECT unnest({runs}) AS run, unnest(range({len(files)}))::UBIGINT AS number)"
    return f"SELECT {columns} FROM {parquet(path for _, path in files)} t JOIN {file_runs} ON number = t.file_index"


def _generations(snapshot: Snapshot, runs: str) -> str:
    return f"""
        SELECT g.run, g.prompt_id, p.text || g.continuation AS text, g.* EXCLUDE (run, prompt_id)
        FROM ({table_view(snapshot, "generations")}) g JOIN {runs} r ON r.run = g.run
        JOIN ({snapshot.prompts(runs)}) p ON p.dataset = r.dataset AND p.prompt_id = g.prompt_id"""


def _skipped_prompts(snapshot: Snapshot) -> str:
    runs = [run for run in snapshot.runs if "skipped.parquet" in snapshot.contents.plans[run.plan].checksums]
    files = [(run.name, snapshot.store.root / "plans" / run.plan / "skipped.parquet") for run in runs]
    return _by_run(files, SKIPPED, SKIPPED.names)


def _sweeps(snapshot: Snapshot) -> str:
    schema = pa.schema({"run": pa.string(), "edit": pa.string(), **dict.fromkeys(("layer", "head", "pos"), pa.int32())})
    lines = [
        f"({literal(run.name)}, {literal(s.edit)}, {_integer(s.layer)}, {_integer(s.head)}, {_integer(s.pos)})"
        for run in snapshot.runs
        for s in run.sweep
    ]
    return f"FROM (VALUES {', '.join(lines)}) t({', '.join(schema.names)})" if lines else f"FROM {empty_table(schema)}"


def _integer(value: int | None) -> str:
    return "NULL::INTEGER" if value is None else f"({value})::INTEGER"
