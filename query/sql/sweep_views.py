"""The views of a sweep's edits, and of their estimates. Each takes what those in views.py take."""

from actdb.query.sql.output_views import run_table
from actdb.query.sql.quoting import inline_table, literal
from actdb.query.sql.snapshot import Snapshot
from actdb.query.sql.views import Wanted
from actdb.store.format.records import Run

PLACES = {
    **dict.fromkeys(("layer", "head", "pos"), "INTEGER"),
    **{"scale": "DOUBLE", "position": "VARCHAR", "neuron": "INTEGER", "feature": "INTEGER"},
}


def sweeps(snapshot: Snapshot, wanted: Wanted) -> str:
    return f"SELECT * EXCLUDE (edit_no, unit_no) FROM ({numbered_edits(snapshot)})"


def estimates(snapshot: Snapshot, wanted: Wanted) -> str:
    snapshot = snapshot.only([run.id for run in snapshot.runs if "estimates" in run.tables])
    return f"""
        SELECT run, prompt_id, estimate, edit
        FROM ({numbered_estimates(snapshot)}) JOIN ({numbered_edits(snapshot)}) USING (run, edit_no, unit_no)"""


def is_baseline(run: Run) -> str:
    """The condition on a run's scores or predictions that leaves out those under a swept edit."""
    return f"edit IS NOT DISTINCT FROM {'NULL' if run.edit is None else literal(run.edit)}"


def numbered_edits(snapshot: Snapshot) -> str:
    """`edit_no` is a place in the run's `sweep`. An edit there that stands for many has a line for each `unit_no`."""
    edits = [(run, number, edit) for run in snapshot.runs for number, edit in enumerate(run.sweep)]
    table: dict[str, tuple[str, list[object]]] = {"run": ("VARCHAR", [run.name for run, _, _ in edits])}
    for name, type_ in {"edit": "VARCHAR", **PLACES, "unit": "VARCHAR", "n_units": "BIGINT"}.items():
        table[name] = type_, [getattr(edit, name) for _, _, edit in edits]
    table["edit_no"] = "INTEGER", [number for _, number, _ in edits]
    numbers = (f"if(unit = '{name}', unit_no, {name}) AS {name}" for name in ("head", "neuron", "feature"))
    return f"""
        SELECT * EXCLUDE (unit, n_units)
            REPLACE (if(unit IS NULL, edit, left(edit, -length('all')) || unit_no) AS edit, {", ".join(numbers)})
        FROM (SELECT *, unnest(range(coalesce(n_units, 1)))::INTEGER AS unit_no FROM {inline_table(table)})"""


def numbered_estimates(snapshot: Snapshot) -> str:
    return f"""
        SELECT run, prompt_id, edit_no, unnest(range(len(estimates)))::INTEGER AS unit_no,
            unnest(estimates)::DOUBLE AS estimate
        FROM ({run_table(snapshot, "estimates")})"""
