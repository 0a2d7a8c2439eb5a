"""The views of what is kept beside the rows: models' outputs, attention, measures and saved vectors.

Each takes what those in views.py take. Their columns are few, so most give all of them.
"""

import pyarrow as pa

from actdb.query.sql.quoting import empty_table, inline_table, parquet
from actdb.query.sql.snapshot import Snapshot
from actdb.query.sql.views import Wanted, prompts, runs
from actdb.store.bucket.keys import Location
from actdb.store.contents.measures import MEASURES, measure_files
from actdb.store.contents.vectors import VECTORS, vector_paths
from actdb.store.format.index import SKIPPED
from actdb.store.format.tables import TABLES, table_paths


def scores(snapshot: Snapshot, wanted: Wanted) -> str:
    return run_table(snapshot, "scores")


def predictions(snapshot: Snapshot, wanted: Wanted) -> str:
    return run_table(snapshot, "predictions")


def generations(snapshot: Snapshot, wanted: Wanted) -> str:
    snapshot = snapshot.only([run.id for run in snapshot.runs if "generations" in run.tables])
    if wanted is not None and "text" not in wanted:
        return run_table(snapshot, "generations")
    return f"""
        SELECT g.run, g.prompt_id, p.text || g.continuation AS text, g.* EXCLUDE (run, prompt_id)
        FROM ({run_table(snapshot, "generations")}) g JOIN ({runs(snapshot, ["dataset"])}) r ON r.run = g.run
        JOIN ({prompts(snapshot, ["prompt_id", "text"])}) p ON p.dataset = r.dataset AND p.prompt_id = g.prompt_id"""


def skipped_prompts(snapshot: Snapshot, wanted: Wanted) -> str:
    skipping = [run for run in snapshot.runs if "skipped.parquet" in snapshot.contents.plans[run.plan].checksums]
    files = [(run.name, snapshot.store.root / "plans" / run.plan / "skipped.parquet") for run in skipping]
    return _by_run(files, SKIPPED, SKIPPED.names)


def measures(snapshot: Snapshot, wanted: Wanted) -> str:
    names = {run.id: run.name for run in snapshot.runs}
    files = [(names[file.run_id], file.path) for file in measure_files(snapshot.store) if file.run_id in names]
    analysed = _by_run(files, MEASURES, MEASURES.names)
    if not any("measures" in run.tables for run in snapshot.runs):
        return analysed
    return f"{analysed} UNION ALL SELECT run, {', '.join(MEASURES.names)} FROM ({run_table(snapshot, 'measures')})"


def pooled_scores(snapshot: Snapshot, wanted: Wanted) -> str:
    return f"SELECT * REPLACE (score::DOUBLE AS score) FROM ({run_table(snapshot, 'pooled_scores')})"


def attention(snapshot: Snapshot, wanted: Wanted) -> str:
    return f"""
        SELECT run, layer, head, prompt_id, pos, unnest(key_pos) AS key_pos, unnest(weight)::DOUBLE AS weight,
            entropy::DOUBLE AS entropy
        FROM ({run_table(snapshot, "attention")})"""


def vectors(snapshot: Snapshot, wanted: Wanted) -> str:
    paths = vector_paths(snapshot.store)
    source = parquet(paths) if paths else empty_table(VECTORS)
    return f"SELECT name, component, len(vector) AS width, vector, bias, origin FROM {source}"


def run_table(snapshot: Snapshot, name: str) -> str:
    files = []
    for run in snapshot.runs:
        if name in run.tables:
            paths = table_paths(snapshot.store.folder(run), name, snapshot.committed[run.id])
            files += [(run.name, path) for path in paths]
    return _by_run(files, TABLES[name], sorted(TABLES[name].names, key=lambda column: column == "edit"))


def _by_run(files: list[tuple[str, Location]], schema: pa.Schema, names: list[str]) -> str:
    """One scan of some files, each line after its run's name. A filter on that skips the files of other runs."""
    columns = ", ".join(["run", *names])
    if not files:
        return f"SELECT {columns} FROM {empty_table(schema.append(pa.field('run', pa.string())))}"
    owners = inline_table({"run": ("VARCHAR", [run for run, _ in files]), "number": ("UBIGINT", [*range(len(files))])})
    return f"SELECT {columns} FROM {parquet(path for _, path in files)} t JOIN {owners} ON number = t.file_index"
