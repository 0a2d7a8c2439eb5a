"""The arguments and steps that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import typer

import actdb
from actdb._util.errors import Error
from actdb.cli.output import Format, choose_format, emit, say

StorePath = Annotated[str, typer.Argument(metavar="STORE", help="The store's folder, or s3://BUCKET/PREFIX.")]
Where = Annotated[str | None, typer.Option(help="A SQL condition on the activations view.")]
FormatFlag = Annotated[Format | None, typer.Option("--format", help="By default, a table, or as --output's name says.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write the result to this file.")]
Plot = Annotated[Path | None, typer.Option(help="Save a figure as .png, .pdf or .svg.")]
Memory = Annotated[str | None, typer.Option(help="The memory budget, such as 2GB.")]


def existing(store: str, memory: str | None = None) -> actdb.Database:
    db = actdb.open(store, memory=memory)
    if not db._store.exists():
        raise Error(f"There is no store at {db.path}. Check the path, or make one with: actdb ingest")
    return db


def checked_outputs(format: Format | None, output: Path | None, plot: Path | None, page: Path | None = None) -> Format:
    """Refuse a bad file name before the work, not after."""
    for path in (output, plot, page):
        if path and not path.parent.is_dir():
            raise Error(f"Cannot write to {path}: there is no folder {path.parent}. Make it, or choose another.")
    if plot:
        from actdb.reports.figures import check_picture_path

        check_picture_path(plot)
    return choose_format(format, output)


def emit_report(report: Any, table: pa.Table, format: Format, output: Path | None) -> None:
    """A terminal gets the report's own summary, if there is a report. Files and other formats get `table`."""
    if report is not None and format == Format.table and output is None:
        print(report)
    else:
        emit(table.schema, table.to_batches(), format, output)


def save_plot(report: Any, plot: Path | None) -> None:
    if plot:
        report.plot(plot)
        say(f"Saved {plot}.")
