"""The view of what ingest's audits found."""

from dataclasses import asdict

import pyarrow as pa

from actdb.query.sql.views import Snapshot
from actdb.store.format.records import Audit

_AUDITS = pa.schema(
    {
        "run": pa.string(),
        "part": pa.int64(),
        "n_prompts": pa.int64(),
        "worst_error": pa.float64(),
        "rounding": pa.float64(),
    }
)


def audits_table(snapshot: Snapshot) -> pa.Table:
    """A line for each part in which prompts were audited. It reads every commit, so it is made only on request."""
    store = snapshot.store
    parts = [(run, part) for run in snapshot.runs for part in sorted(snapshot.committed[run.id])]
    audits = store.read_each(Audit.of_commit, [store.folder(run) / "commits" / str(part) for run, part in parts])
    lines = [
        {"run": run.name, "part": part, **asdict(audit)}
        for (run, part), audit in zip(parts, audits, strict=True)
        if audit and audit.n_prompts
    ]
    return pa.Table.from_pylist(lines, _AUDITS)
