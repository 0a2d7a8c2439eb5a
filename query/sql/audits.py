"""The view of what ingest's audits found."""

from dataclasses import asdict

from actdb.query.sql.quoting import inline_table
from actdb.query.sql.snapshot import Snapshot
from actdb.query.sql.views import Wanted
from actdb.store.format.records import Audit

_TYPES = {"run": "VARCHAR", "part": "BIGINT", "n_prompts": "BIGINT", "worst_error": "DOUBLE", "rounding": "DOUBLE"}


def audits(snapshot: Snapshot, wanted: Wanted) -> str:
    """A line for each part in which prompts were audited. It reads every commit of the snapshot's runs."""
    store = snapshot.store
    parts = [(run, part) for run in snapshot.runs for part in sorted(snapshot.committed[run.id])]
    found = store.read_each(Audit.of_commit, [store.folder(run) / "commits" / str(part) for run, part in parts])
    lines = [
        {"run": run.name, "part": part, **asdict(audit)}
        for (run, part), audit in zip(parts, found, strict=True)
        if audit and audit.n_prompts
    ]
    return f"FROM {inline_table({name: (type_, [line[name] for line in lines]) for name, type_ in _TYPES.items()})}"
