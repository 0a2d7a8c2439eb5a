"""An activation store and query engine for people who study language models.

db = actdb.open("acts")
db.ingest("prompts.csv", model="EleutherAI/pythia-70m", tokens="last")
db.probe(db.select("run = 'base'"), label="label")
"""

import os
from typing import Any

from actdb._util.errors import Error, Notice
from actdb.database import Database
from actdb.ingest.libraries import with_libraries
from actdb.ingest.loaded import LoadedModel
from actdb.query.selection import Selection

__all__ = ["Database", "Error", "Notice", "Selection", "load_model", "open"]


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
