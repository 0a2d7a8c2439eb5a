"""The attention of a selection's tokens. A selection has them even where its runs kept no vectors."""

from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.query.select.rowset import RowSet
from actdb.query.sql.output_views import run_table
from actdb.store.format.records import Run

_KEYS = ["run", "layer", "prompt_id", "pos"]


def attention_of(rows: RowSet, names: list[str]) -> tuple[list[Run], str]:
    """The runs that kept any, and a query for the lines of their table, with the names as `c0`, `c1`, ..."""
    sides = [rows]
    if rows.unkept and any(run.attention for run in rows.unkept.snapshot.runs):
        if rows.unkept.fault:
            raise Error(rows.unkept.fault)
        sides.append(rows.unkept)
    sides = [side for side in sides if side.n_rows]
    runs = {run.id: run for side in sides for run, _ in side.arrays.values() if run.attention}
    if not runs:
        if not sides:
            rows.require_rows()
        raise Error(
            f"No run that matches {rows.description!r} kept attention. Ingest one with {option('attention', 8)}."
        )
    columns = [f"c{i}" for i in range(len(names))] + [f"c{len(names) + i} AS {key}" for i, key in enumerate(_KEYS)]
    queries = " UNION ALL ".join(
        f"SELECT {', '.join(columns)} FROM ({side.select([*names, *_KEYS])})" for side in sides
    )
    lines = run_table(rows.snapshot.only(runs), "attention")
    return list(runs.values()), f"FROM ({lines}) JOIN (SELECT DISTINCT * FROM ({queries})) USING ({', '.join(_KEYS)})"
