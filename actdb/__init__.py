"""An activation store and query engine for people who study language models.

db = actdb.open("acts")
db.ingest("prompts.csv", model="EleutherAI/pythia-70m", tokens="last")
db.probe(db.select("run = 'base'"), label="label")
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from actdb._util.errors import Error, Notice
from actdb.database import Database
from actdb.ingest.libraries import with_libraries
from actdb.ingest.loaded import LoadedModel
from actdb.query.selection import Selection

if TYPE_CHECKING:
    from actdb.ingest.summary import IngestSummary
    from actdb.readouts.module import ProbeModule
    from actdb.reports.analyses import AnalysisReport
    from actdb.reports.changes import CompareReport
    from actdb.reports.description import Description
    from actdb.reports.page import Page
    from actdb.reports.probes import CentroidReport, ProbeReport
    from actdb.reports.sweeps import SweepReport

__all__ = [
    "AnalysisReport",
    "CentroidReport",
    "CompareReport",
    "Database",
    "Description",
    "Error",
    "IngestSummary",
    "LoadedModel",
    "Notice",
    "Page",
    "ProbeModule",
    "ProbeReport",
    "Selection",
    "SweepReport",
    "load_model",
    "load_probe",
    "open",
]
# What the methods return, for annotations. Each is imported when it is asked for, to keep `import actdb` quick.
_RESULT_MODULES = {
    "AnalysisReport": "actdb.reports.analyses",
    "CentroidReport": "actdb.reports.probes",
    "CompareReport": "actdb.reports.changes",
    "Description": "actdb.reports.description",
    "IngestSummary": "actdb.ingest.summary",
    "Page": "actdb.reports.page",
    "ProbeModule": "actdb.readouts.module",
    "ProbeReport": "actdb.reports.probes",
    "SweepReport": "actdb.reports.sweeps",
}

if not TYPE_CHECKING:  # a type checker that saw this would accept any name

    def __getattr__(name: str) -> Any:
        if name not in _RESULT_MODULES:
            raise AttributeError(f"module 'actdb' has no attribute {name!r}")
        return getattr(import_module(_RESULT_MODULES[name]), name)


def open(path: str | os.PathLike[str], *, memory: str | int | None = None) -> Database:
    """Open a store; the first write creates it. `memory`, such as "2GB", is the budget for queries and probes."""
    return Database(path, memory=memory)


def load_model(
    model: str | os.PathLike[str],
    *,
    device: str = "auto",
    dtype: Any = None,
    tokenizer: Any = None,
    base_model: str | os.PathLike[str] | None = None,
) -> LoadedModel:
    """Load, fingerprint and check a model once, to give as `model=` to many calls. The keywords are those of ingest."""
    with with_libraries():
        from actdb.ingest.models.in_memory import load

        return load(model, device, dtype, tokenizer, base_model)


def load_probe(path: str | os.PathLike[str]) -> "ProbeModule":
    """A torch module of the file that `Database.export_probe` wrote. It needs no store."""
    from actdb.readouts import module

    return module.load_probe(path)
