"""Labels added after ingest. Each addition is a numbered folder, and a later one wins."""

import shutil
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from actdb._util.errors import Error
from actdb.store.files import file_checksum, list_names, open_parquet, read_json
from actdb.store.format.columns import compatible, kinds_by_name
from actdb.store.format.records import Annotation
from actdb.store.format.validation import write_record
from actdb.store.store import Contents, Store


@dataclass(frozen=True)
class DamagedLabels:
    """What can still be told of an annotation whose record cannot be read."""

    fault: str
    dataset: str | None  # None if it may be any
    columns: frozenset[str]  # in lower case


def damaged_labels(contents: Contents) -> list[DamagedLabels]:
    found = []
    for folder, fault in contents.faults.items():
        if folder.parent.name != "annotations":
            continue
        dataset, names = None, []
        # Damage does not turn one dataset's id into another's.
        with suppress(Error, KeyError, TypeError):
            dataset = contents.datasets[read_json(folder / "annotation.json")["dataset"]].id
        with suppress(OSError, ValueError), open_parquet(folder / "labels.parquet") as file:
            names = file.schema_arrow.names
        message = f"{fault} Restore it from a copy, or delete its folder to do without those labels."
        found.append(DamagedLabels(message, dataset, frozenset(name.lower() for name in names)))
    return found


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
