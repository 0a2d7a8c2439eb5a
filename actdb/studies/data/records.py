"""Reading named fields from a user's file of questions or facts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from actdb._util.errors import Error, listing
from actdb.ingest.prompts.pieces import Reading
from actdb.ingest.prompts.sources import read_source


def read_records(path: Path, *names: str) -> Iterator[tuple[str, list[Any]]]:
    """For each record, where it is, for messages, and its values of `names`. Names match in any case."""
    for piece in read_source(path, Reading(names[1:2])):
        for i, record in enumerate(piece.table.to_pylist()):
            cells = {name.strip().lower(): value for name, value in record.items()}
            if missing := [name for name in names if cells.get(name) in (None, "")]:
                raise Error(f"There is no {listing(missing)} in {piece.where(i)}. Give each record {listing(names)}.")
            yield piece.where(i), [cells[name] for name in names]
