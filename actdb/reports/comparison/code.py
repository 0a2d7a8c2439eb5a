"""The code that a comparison's page shows under each section. It runs as it stands, given `db`."""

from actdb.analyses.predictions import stored_changes
from actdb.analyses.readings import N_COMPONENTS, N_TOKENS, Place
from actdb.query.compare.alignment import shares_predictions
from actdb.query.compare.comparison import Comparison
from actdb.query.sql.quoting import literal
from actdb.store.format.records import Run


def call(comparison: Comparison, part: str) -> str:
    options = comparison.options
    arguments = [repr(comparison.base.name), repr([run.name for run in comparison.others])]
    arguments += [f"{name}={value!r}" for name in ("where", "by") if (value := getattr(options, name))]
    return f"db.compare({', '.join(arguments)}, limit={options.limit}).{part}"


def drift(comparison: Comparison) -> str:
    query = f"""SELECT site, layer, avg(cosine(before, after)) AS cosine,
  avg(distance(before, after) / nullif(norm(before), 0)) AS relative_distance
FROM {_pairs(comparison)}
GROUP BY ALL ORDER BY ALL"""
    return f"{call(comparison, 'table')}\n\n# In SQL, for the last run:\n{_sql(query)}"


def predictions(comparison: Comparison) -> str:
    code, other = call(comparison, "predictions"), comparison.last
    if not shares_predictions(comparison.base, other):
        return code
    return f"{code}\n\n# In SQL, for each token of the last run:\n{_sql(stored_changes(comparison.base, other))}"


def mean_differences(comparison: Comparison, head: Run, keys: list[str], condition: str) -> str:
    query = f"""SELECT {", ".join(keys)}, vec_sub(centroid(after), centroid(before))
FROM {_pairs(comparison)}
WHERE {condition} GROUP BY ALL ORDER BY ALL"""
    return f"""for site, *keys, vector in {_sql(query)}.fetchall():
    top = db.top_tokens(vector, run={head.name!r}, k={N_TOKENS}, norm=site != "final_norm")
    print(site, *keys, top["token"].to_pylist())"""


def directions(comparison: Comparison, head: Run | None, place: Place) -> str:
    query = f"SELECT act, vec_sub(after, before) AS vector\nFROM {_pairs(comparison)}\nWHERE {at(place)}"
    code = f"""db.derive("difference", {_sql(query)})
pca = db.select("run = 'difference'").pca({N_COMPONENTS})
db.remove("difference")"""
    if not head:
        return code
    norm = ", norm=False" if place[0] == "final_norm" else ""
    return f"{code}\ndb.top_tokens(pca, run={head.name!r}, k={N_TOKENS}{norm})"


def at(place: Place) -> str:
    return f"site = {literal(place[0])} AND layer = {place[1]}"


def _pairs(comparison: Comparison) -> str:
    """Each of the base run's rows, with its handle as `before` and the last run's as `after`."""
    where = f" AND ({comparison.options.where}\n)" if comparison.options.where else ""
    before = f"SELECT *, act AS before FROM activations WHERE run = {literal(comparison.base.name)}{where}"
    after = f"SELECT site, layer, row, act AS after FROM activations WHERE run = {literal(comparison.last.name)}"
    return f"({before})\nJOIN ({after})\nUSING (site, layer, row)"


def _sql(query: str) -> str:
    escaped = query.replace("\\", "\\\\").replace('"', '\\"')
    return f'db.sql("""\n{escaped}\n""")'
