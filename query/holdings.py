"""What a store holds, as tables. They come from its records and the sizes of its files, so no index is read."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from actdb._util.errors import Error, notify
from actdb.query.sql.snapshot import Snapshot
from actdb.store.contents.dictionaries import read_dictionary, record_paths
from actdb.store.contents.features import stored_sets
from actdb.store.contents.vectors import SavedVector, read_vector, vector_paths
from actdb.store.files import time_written, tree_bytes
from actdb.store.format.columns import RUN_COLUMNS
from actdb.store.format.records import Run

_TEXT, _NUMBER, _TEXTS = pa.string(), pa.int64(), pa.list_(pa.string())
_OF_THE_VIEW = (
    *("run", "checkpoint", "fingerprint", "step", "edit", "dataset", "n_prompts", "sites", "layers", "tokens"),
    *("n_rows", "store_dtype", "n_parts_done", "n_parts"),
)
_RUNS = pa.schema(
    {name: RUN_COLUMNS[name] for name in _OF_THE_VIEW}
    | {"keeps": _TEXTS, "tags": _TEXTS, "disk_bytes": _NUMBER, "created": pa.timestamp("s", "UTC")}
)
_COLUMNS = pa.schema({"column": _TEXT, "kind": _TEXT, "per": _TEXT, "datasets": _TEXTS})
_VECTORS = pa.schema({"name": _TEXT, "n_components": _NUMBER, "width": _NUMBER})
_PROBES = pa.schema(
    dict.fromkeys(("name", "kind", "label"), _TEXT)
    | {"classes": _TEXTS, "pool": _TEXT, "site": _TEXT, "layer": _NUMBER, "width": _NUMBER}
)
_DICTIONARIES = pa.schema(
    dict.fromkeys(("name", "kind", "site"), _TEXT) | dict.fromkeys(("layer", "width", "n_features"), _NUMBER)
)


def runs(snapshot: Snapshot) -> pa.Table:
    def line(run: Run) -> dict[str, Any]:
        return {name: snapshot.describe(run, name) for name in _OF_THE_VIEW} | {
            "keeps": _keeps(snapshot, run),
            "tags": [f"{name}={value}" for name, value in run.tags.items()],
            "disk_bytes": _disk_bytes(snapshot, run),
            "created": run.created_at or time_written(snapshot.store.folder(run) / "run.json"),
        }

    return pa.Table.from_pylist(snapshot.store.read_each(line, in_order(snapshot.runs)), _RUNS)


def in_order(some: Iterable[Run]) -> list[Run]:
    """By name, with step 50 before step 100."""
    return sorted(some, key=lambda run: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), run.name))


def _keeps(snapshot: Snapshot, run: Run) -> list[str]:
    """What it has beside its vectors."""
    kept = [name for name in run.tables if not name.startswith("feature")]
    kept += dict.fromkeys(f"features of {one.about.dictionary}" for one in stored_sets(snapshot.contents, run))
    if run.sweep:
        n_edits = sum(edit.n_units or 1 for edit in run.sweep)
        first = run.sweep[0].edit.removesuffix("all") + "0" if run.sweep[0].unit else run.sweep[0].edit
        kept.insert(0, f"a sweep of {n_edits:,} like {first}")
    return kept


def _disk_bytes(snapshot: Snapshot, run: Run) -> int:
    """Of its committed vectors, tables and features. Runs share their prompts and tokens, so those do not count."""
    arrays = run.n_bytes if snapshot.is_complete(run) else sum(map(run.part_bytes, snapshot.committed[run.id]))
    holders = [one for one in (run, *snapshot.contents.attached_to(run)) if one.tables]
    return arrays + sum(tree_bytes(snapshot.store.folder(one) / "tables") for one in holders)


def columns(snapshot: Snapshot) -> pa.Table:
    """The user's own, whether they came with the prompts or were added."""
    contents, found = snapshot.contents, defaultdict(set)
    owners = [(key, "prompt", contents.datasets[key].columns) for key in snapshot.prompt_files]
    owners += [(a.dataset, "token" if a.token_ids else "prompt", a.columns) for a in contents.annotations.values()]
    for dataset, per, own in owners:
        for column in own if dataset in snapshot.prompt_files else ():
            found[column.shown_as, column.kind, per].add(contents.datasets[dataset].name)
    lines = [dict(zip(_COLUMNS.names, (*key, sorted(names)), strict=True)) for key, names in sorted(found.items())]
    return pa.Table.from_pylist(lines, _COLUMNS)


def vectors_and_probes(snapshot: Snapshot) -> tuple[pa.Table, pa.Table]:
    saved: list[SavedVector] = _readable(read_vector, vector_paths(snapshot.store))
    vectors, probes = [], []
    for one in saved:
        origin, (n_components, width) = one.origin, one.weights.shape
        line = {"name": one.name, "n_components": n_components, "width": width}
        if "settings" in origin:
            classes = [str(value) for value in origin.get("classes") or ()]
            probes.append(origin | line | {"kind": origin["settings"].get("kind"), "classes": classes})
        else:
            vectors.append(line)
    return pa.Table.from_pylist(vectors, _VECTORS), pa.Table.from_pylist(probes, _PROBES)


def dictionaries(snapshot: Snapshot) -> pa.Table:
    saved = _readable(read_dictionary, record_paths(snapshot.store))
    return pa.Table.from_pylist([vars(one) for one in saved], _DICTIONARIES)


def _readable(read: Any, paths: list[Any]) -> list[Any]:
    """In order of name. One that is damaged must not hide the rest of the store."""
    found = []
    for path in paths:
        try:
            found.append(read(path))
        except Error as error:
            notify(f"{error} It is left out.")
    return sorted(found, key=lambda one: one.name)
