"""The commands that list, check, remove, rename and copy runs."""

import os
import signal
from typing import Annotated

import typer

from actdb._util.errors import Error, listing, notify, require
from actdb._util.spelling import how_to_remove
from actdb.cli.common import (
    FormatFlag,
    Memory,
    StorePath,
    existing,
)
from actdb.cli.output import Format, choose_format, emit, say
from actdb.query.sql.relation import batches
from actdb.reports.display import printable


def ls(store: StorePath, format: FormatFlag = None) -> None:
    """List the runs, your columns, and all that is saved. Formats other than the table have the runs view."""
    format = choose_format(format, None)
    db = existing(store)
    for run in db._store.contents().hidden.values():
        notify(
            f"Replacing run {run.name!r} has not finished. Finish that with the same command, or free the hidden "
            f"copy's space with: {how_to_remove(run.id)}"
        )
    if format == Format.table:
        print(db.describe())
    else:
        emit(*batches(db.sql("FROM runs ORDER BY run")), format)


def explore(
    store: StorePath,
    port: Annotated[int | None, typer.Option(help="By default 8741, or any free one if that is taken.")] = None,
    model: Annotated[str | None, typer.Option(help="Where else to look for a run's model, to read its head.")] = None,
    memory: Memory = None,
) -> None:
    """Look at a store in the browser. Only this machine can connect, and nothing is written."""
    require("explore", "The explorer", "flask")
    os.environ["HF_HUB_OFFLINE"] = "1"  # so that a click never downloads the model that a stranger's store names
    db = existing(store, memory)
    from actdb.explorer.server import serve

    def announce(address: str) -> None:
        print(address, flush=True)
        say("Open that address in a browser. Ctrl-C stops the explorer.")

    for number in (signal.SIGINT, signal.SIGTERM):  # here that is the usual way to end, and no work is left over
        signal.signal(number, signal.default_int_handler)
    serve(str(db.path), port, db._memory, model, announce)


def verify(
    store: StorePath,
    repair: Annotated[
        bool, typer.Option("--repair", help="Drop damaged parts, for the same ingest to make again.")
    ] = False,
) -> None:
    """Check every stored byte, and list every fault. The exit status is 2 if there is one."""
    faults = existing(store).verify(repair=repair)
    for fault in faults:
        print(printable(fault))
    if faults:
        remedy = "remove what they belong to" if repair else "add --repair and run the same ingest again"
        raise Error(f"Faults found: {len(faults):,}. Restore those files from a copy, or {remedy}.")
    print("No faults are left." if repair else "No faults.")


def rm(store: StorePath, runs: Annotated[list[str], typer.Argument(help="The runs' names.")]) -> None:
    """Delete runs, with the datasets and labels that no other run uses."""
    existing(store).remove(*runs)


def rename(
    store: StorePath,
    run: Annotated[str, typer.Argument(help="The run's name now.")],
    new_name: Annotated[str, typer.Argument(help="A name that no run has.")],
) -> None:
    """Give a run another name."""
    existing(store).rename(run, new_name)


def cp(
    store: StorePath,
    destination: Annotated[str, typer.Argument(help="Another store: a folder or a URL, new or not.")],
    runs: Annotated[list[str] | None, typer.Argument(help="By default, all runs and the saved vectors.")] = None,
    store_dtype: Annotated[str | None, typer.Option(help="Convert the vectors: to a float type, or int8.")] = None,
) -> None:
    """Copy runs with their prompts and labels into another store. The same command again resumes."""
    names = existing(store).copy_to(destination, *runs or (), store_dtype=store_dtype)
    say(f"Copied to {destination}: {listing(names)}.")
