"""The views of dictionaries and their features. Each takes what those in views.py take."""

from actdb.query.sql.quoting import empty_table, inline_list, inline_table, parquet
from actdb.query.sql.snapshot import Snapshot
from actdb.query.sql.views import Wanted
from actdb.store.contents.dictionaries import read_dictionary, record_paths
from actdb.store.contents.features import StoredSet, files_of, fits, stored_sets
from actdb.store.format.feature_tables import FEATURE_TABLES

_KEYS = "run, dictionary, site, layer"
_DICTIONARY_COLUMNS = {
    **dict.fromkeys(("name", "kind", "site"), "VARCHAR"),
    **dict.fromkeys(("layer", "width", "n_features", "k"), "INTEGER"),
    **dict.fromkeys(("output_site", "model"), "VARCHAR"),
}


def dictionaries(snapshot: Snapshot, wanted: Wanted) -> str:
    saved = sorted(snapshot.store.read_each(read_dictionary, record_paths(snapshot.store)), key=lambda one: one.name)
    table = {name: (type_, [getattr(one, name) for one in saved]) for name, type_ in _DICTIONARY_COLUMNS.items()}
    return f"FROM {inline_table(table)}"


def features(snapshot: Snapshot, wanted: Wanted) -> str:
    lines = lines_of(snapshot, _sets(snapshot), "features")
    return f"SELECT {_KEYS}, prompt_id, pos, feature, value::DOUBLE AS value FROM ({lines})"


def feature_sets(snapshot: Snapshot, wanted: Wanted) -> str:
    sets = _sets(snapshot)
    found = [fits(snapshot.store, one, snapshot.committed) for one in sets]
    table = _keys(sets)
    table["n_features"] = "INTEGER", [one.about.n_features for one in sets]
    types = {"n_rows": "BIGINT", "n_active": "BIGINT", "features_per_row": "DOUBLE", "variance_explained": "DOUBLE"}
    table |= {name: (type_, [getattr(whole, name) for whole, _ in found]) for name, type_ in types.items()}
    table["variance_explained_without_first"] = "DOUBLE", [later.variance_explained for _, later in found]
    return f"FROM {inline_table(table)}"


def feature_stats(snapshot: Snapshot, wanted: Wanted) -> str:
    """A line for every feature, also one that never fired."""
    return f"""
        SELECT {_KEYS}, feature, coalesce(n, 0)::BIGINT AS n_active, coalesce(n, 0) / n_rows AS density,
            coalesce(total, 0) / n_rows AS mean, coalesce(largest, 0)::DOUBLE AS max
        FROM (
            SELECT {_KEYS}, n_rows, unnest(range(n_features))::INTEGER AS feature
            FROM ({feature_sets(snapshot, None)}) WHERE n_rows > 0)
        LEFT JOIN (
            SELECT {_KEYS}, feature, sum(n_active) AS n, sum("sum") AS total, max("max") AS largest
            FROM ({lines_of(snapshot, _sets(snapshot), "feature_stats")}) GROUP BY ALL)
        USING ({_KEYS}, feature)"""


def lines_of(snapshot: Snapshot, sets: list[StoredSet], table: str) -> str:
    """The lines that some sets have in a table, each with its set's keys."""
    files = [(one, *file) for one in sets for file in files_of(snapshot.store, one, table, snapshot.committed)]
    paths = {path: None for _, path, _ in files}
    if not files:
        return f"FROM {empty_table(FEATURE_TABLES[table])}, {inline_table(_keys([]))}"
    if len(sets) == 1:  # its keys are written as constants, so that no join stands between a query and the scan
        keys = ", ".join(f"{inline_list(*column)}[1] AS {name}" for name, column in _keys(sets).items())
        holder, number = sets[0].holders[0]
        only = f"WHERE set_no = {number}" if len(holder.feature_sets) > 1 else ""
        return f"SELECT {keys}, * FROM {parquet(paths)} {only}"
    places = {path: i for i, path in enumerate(paths)}
    owners = _keys([one for one, _, _ in files])
    owners |= {"_file": ("UBIGINT", [places[path] for _, path, _ in files])}
    owners |= {"_set": ("SMALLINT", [number for _, _, number in files])}
    return f"FROM {parquet(paths)} t JOIN {inline_table(owners)} ON _file = t.file_index AND _set = t.set_no"


def _sets(snapshot: Snapshot) -> list[StoredSet]:
    return [one for run in snapshot.runs for one in stored_sets(snapshot.contents, run)]


def _keys(sets: list[StoredSet]) -> dict[str, tuple[str, list[object]]]:
    table: dict[str, tuple[str, list[object]]] = {"run": ("VARCHAR", [one.run.name for one in sets])}
    for name, type_ in (("dictionary", "VARCHAR"), ("site", "VARCHAR"), ("layer", "INTEGER")):
        table[name] = type_, [getattr(one.about, name) for one in sets]
    return table
