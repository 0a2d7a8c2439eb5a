"""An activation store and query engine for people who study language models.

db = actdb.open("acts")
db.ingest("prompts.csv", model="EleutherAI/pythia-70m", tokens="last")
db.probe(db.select("run = 'base'"), label="label")
"""

import os

from actdb.database import Database
from actdb.query.selection import Selection
from actdb.store.errors import Error, Notice

__all__ = ["Database", "Error", "Notice", "Selection", "open"]


def open(path: str | os.PathLike[str], *, memory: str | int | None = None) -> Database:
    """Open a store; the first write creates it. `memory`, such as "2GB", is the budget for queries and probes."""
    return Database(path, memory=memory)
