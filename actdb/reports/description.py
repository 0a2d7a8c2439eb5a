"""What `Database.describe` returns."""

from collections import defaultdict
from typing import Any

import pyarrow as pa

from actdb._util.arrays import as_ranges
from actdb._util.errors import format_bytes
from actdb.query import holdings
from actdb.query.sql.snapshot import Snapshot
from actdb.reports.display import as_text, printable, tidied
from actdb.reports.templates import render

_Line = dict[str, Any]


class Description:
    """What a store holds, as Arrow tables: `runs`, your own `columns`, `vectors`, `probes` and `dictionaries`."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._path = str(snapshot.store.path)
        self.runs: pa.Table = holdings.runs(snapshot)
        self.columns: pa.Table = holdings.columns(snapshot)
        self.vectors, self.probes = holdings.vectors_and_probes(snapshot)
        self.dictionaries: pa.Table = holdings.dictionaries(snapshot)

    def __repr__(self) -> str:
        parts = for_people(self)
        texts = ["\n".join(map(_run_text, parts.pop("Runs", ())))]
        texts += [f"{title}:\n{as_text(pa.Table.from_pylist(lines))}" for title, lines in parts.items()]
        return "\n\n".join(filter(None, [printable(self._headline), *texts]))

    def _repr_html_(self) -> str:
        return render("reports/description.html", headline=self._headline, parts=for_people(self))

    @property
    def _headline(self) -> str:
        n_runs, n_bytes = len(self.runs), sum(self.runs["disk_bytes"].to_pylist())
        return f"{self._path}: {n_runs:,} run{'' if n_runs == 1 else 's'}, {format_bytes(n_bytes)}"


def for_people(description: Description) -> dict[str, list[_Line]]:
    """Each table that has lines, under its title. The cells are text, and columns that would be empty are left out."""
    runs, weights = description.runs.to_pylist(), defaultdict[str, set[str]](set)
    for run in runs:
        weights[run["checkpoint"]].update(filter(None, [run["fingerprint"]]))
    parts = {"Runs": [_run_line(run, is_ambiguous=len(weights[run["checkpoint"]]) > 1) for run in runs]}
    for name in ("columns", "vectors", "probes", "dictionaries"):
        parts[name.capitalize()] = getattr(description, name).to_pylist()
    return {
        title: tidied([{name: _text(value) or None for name, value in line.items()} for line in lines])
        for title, lines in parts.items()
        if lines
    }


def _run_line(run: _Line, *, is_ambiguous: bool) -> _Line:
    """Where models of one name have other weights, their fingerprints tell them apart."""
    n_done, n_parts = run["n_parts_done"], run["n_parts"]
    model = run["checkpoint"] + (f" ({run['fingerprint']:.6})" if is_ambiguous and run["fingerprint"] else "")
    rows = f"{run['n_rows']:,} rows of {_text(run['sites'])} {as_ranges(run['layers'])}"
    rows += f" ({run['tokens']} tokens, {run['store_dtype']})" if run["tokens"] else f" ({run['store_dtype']})"
    return {
        "run": run["run"],
        "state": "complete" if n_done == n_parts else f"incomplete: {n_done:,} of {n_parts:,} parts",
        "model": [model, *([] if run["step"] is None else [f"step {run['step']}"]), *run["tags"]],
        "edit": run["edit"],
        "prompts": f"{run['n_prompts']:,} in {run['dataset']}",
        "keeps": "; ".join([rows, *run["keeps"]] if run["sites"] else run["keeps"]),
        "size": format_bytes(run["disk_bytes"]),
        "date": run["created"] and f"{run['created']:%Y-%m-%d %H:%M} UTC",
    }


def _run_text(line: _Line) -> str:
    """Not a table, which would be wider than any terminal."""
    first = [line[name] for name in ("state", "size", "date") if line.get(name)]
    texts = [f"{line['run']}  ({', '.join(first)})", f"    {line['model']}; prompts: {line['prompts']}"]
    texts += [f"    {name}: {line[name]}" for name in ("edit", "keeps") if line.get(name)]
    return "\n".join(map(printable, texts))


def _text(value: object) -> str:
    return ", ".join(value) if isinstance(value, list) else "" if value is None else str(value)
