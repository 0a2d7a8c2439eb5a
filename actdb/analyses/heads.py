"""What kind each attention head is, from the scores that an ingest took of each query's whole row of weights."""

from actdb._util.errors import Error
from actdb.analyses.options import AnalysisOptions
from actdb.probes.tables import Line
from actdb.query.select.attention import attention_of
from actdb.query.select.rowset import RowSet
from actdb.store.format.attention import HEAD_SCORES


def head_scores(rows: RowSet, options: AnalysisOptions) -> list[Line]:
    by = list(options.by)
    keys = ", ".join(["run", "layer", "head", *(f"c{i}" for i in range(len(by)))])
    means = ", ".join(f'avg("{name}")' for name in HEAD_SCORES)
    _, lines = attention_of(rows, by)
    found = rows.session.fetch(f"SELECT {keys}, count(*), {means} FROM ({lines}) GROUP BY ALL ORDER BY {keys}")
    if not len(found):
        raise Error(f"No attention was kept in the layers that match {rows.description!r}. Select others.")
    return list(found.rename_columns(["run", "layer", "head", *by, "n_rows", *HEAD_SCORES]).to_pylist())
