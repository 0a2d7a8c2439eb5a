"""Results go to stdout or a file; all else goes to stderr."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from actdb._util.errors import Error, listing
from actdb.reports.display import as_text, printable
from actdb.reports.text_formats import unique_names, write_csv, write_json
from actdb.store.files import replacing, writing_to

TABLE_ROWS = 1000


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    parquet = "parquet"


def say(message: object) -> None:
    print("\n".join(map(printable, str(message).splitlines())), file=sys.stderr)


def choose_format(format: Format | None, output: Path | None) -> Format:
    if format is None and output is not None:
        if output.suffix.lower()[1:] not in Format.__members__:
            raise Error(
                f"Cannot tell the format of {output} from its name. Give --format: {listing(map(str, Format))}."
            )
        return Format(output.suffix.lower()[1:])
    if format == Format.parquet and output is None:
        raise Error("Parquet is not text. Give a file with --output.")
    return format or Format.table


def emit(schema: pa.Schema, batches: Iterable[pa.RecordBatch], format: Format, output: Path | None = None) -> None:
    names = unique_names(schema.names)
    batches = _started(batch.rename_columns(names) for batch in batches)
    schema = pa.schema([field.with_name(name) for field, name in zip(schema, names, strict=True)])
    with ExitStack() as stack:
        if output is not None:
            stack.enter_context(writing_to(output))
            output = stack.enter_context(replacing(output))
        if format == Format.parquet:
            with pq.ParquetWriter(output, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            return
        out = sys.stdout if output is None else stack.enter_context(output.open("w", encoding="utf-8", newline=""))
        if format == Format.csv:
            write_csv(names, batches, out)
        elif format == Format.json:
            write_json(batches, out)
        else:
            table = pa.Table.from_batches(list(batches), schema)
            print(as_text(table[:TABLE_ROWS]), file=out)
            if len(table) > TABLE_ROWS:
                say(f"These are the first {TABLE_ROWS:,} rows. For all of them, use --format csv, json or parquet.")


def _started(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Fetch the first batch now, so that a failing query prints nothing."""
    first = next(batches, None)
    return batches if first is None else itertools.chain([first], batches)
