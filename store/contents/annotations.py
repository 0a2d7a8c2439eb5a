"""Labels added after ingest. Each addition is a numbered folder, and a later one wins."""

import shutil
import time
from dataclasses import asdict, replace
from pathlib import Path

from actdb._util.errors import Error
from actdb.store.files import file_checksum, list_names
from actdb.store.format.columns import compatible, kinds_by_name
from actdb.store.format.records import Annotation
from actdb.store.format.validation import write_record
from actdb.store.store import Contents, Store


def check_kinds(annotation: Annotation, contents: Contents) -> None:
    """Refuse labels whose kind of value differs from that of an existing column of the same name."""
    kinds = kinds_by_name(contents.columns())
    for column in annotation.columns:
        held = kinds.get(column.shown_as.lower(), set())
        if not compatible({column.kind, *held}):
            raise Error(
                f"Column {column.shown_as!r} holds {' and '.join(sorted(held - {'null'}))} values, and these "
                f"labels are {column.kind}. Convert them, or give the column another name."
            )


def add_annotation(store: Store, annotation: Annotation, labels: Path) -> None:
    """Under the lock: store a Parquet file of labels under the annotation's id, or else as the newest."""
    name = annotation.id or _next_number(store)
    record = replace(annotation, id=name, checksums={"labels.parquet": file_checksum(labels)})
    with store.adding(store.root / "annotations" / name) as folder:
        shutil.copyfile(labels, folder / "labels.parquet")
        write_record(folder / "annotation.json", asdict(record))


def _next_number(store: Store) -> str:
    numbers = [int(name) for name in list_names(store.root / "annotations") if name.isdecimal()]
    # It comes from the clock, so that a reader never finds other labels under the name of removed ones.
    number = max(max(numbers, default=0) + 1, time.time_ns())
    return f"{number:020}"  # padded, so that names sort as numbers do
