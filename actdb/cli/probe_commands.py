"""The commands that train, judge and export probes."""

from pathlib import Path
from typing import Annotated, Any

import typer

import actdb
from actdb._util.errors import Error, check_choice, listing
from actdb.cli.common import (
    FormatFlag,
    Memory,
    Output,
    Plot,
    StorePath,
    Where,
    checked_outputs,
    emit_report,
    existing,
    save_plot,
)
from actdb.cli.flags import with_flags
from actdb.cli.output import Format, say
from actdb.probes.options import EvaluateOptions, ProbeOptions

_PARTS = ["table", "predictions", "confusion", "roc", "distributions"]
_Name = Annotated[str, typer.Argument(help="A saved probe's name.")]
_Control = Annotated[str | None, typer.Option(help="Set the threshold on the harmless rows that meet this condition.")]
_Part = Annotated[str, typer.Option(help=f"Which result to print: {', '.join(_PARTS)}.")]
_SaveProbe = Annotated[str | None, typer.Option(help="Save the probe; for several, a template such as p{layer}.")]


@with_flags(ProbeOptions)
def probe(
    store: StorePath,
    where: Where = None,
    test: Annotated[str | None, typer.Option(help="Score on the rows that meet this condition instead.")] = None,
    control: _Control = None,
    save_probe: _SaveProbe = None,
    part: _Part = "table",
    plot: Plot = None,
    format: FormatFlag = None,
    output: Output = None,
    memory: Memory = None,
    **options: Any,
) -> None:
    """Train and cross-validate a probe for each run, site and layer."""
    check_choice("--part", part, _PARTS)
    format, db = checked_outputs(format, output, plot), existing(store, memory)
    _finish(db, db.probe(where, test=test, control=control, **options), part, format, output, plot, save_probe)


@with_flags(EvaluateOptions)
def evaluate(
    store: StorePath,
    name: _Name,
    where: Where = None,
    control: _Control = None,
    save_probe: Annotated[str | None, typer.Option(help="Save the probe with its new threshold.")] = None,
    part: _Part = "table",
    plot: Plot = None,
    format: FormatFlag = None,
    output: Output = None,
    memory: Memory = None,
    **options: Any,
) -> None:
    """Score a saved probe on new rows."""
    check_choice("--part", part, _PARTS)
    format, db = checked_outputs(format, output, plot), existing(store, memory)
    _finish(db, db.evaluate(name, where, control=control, **options), part, format, output, plot, save_probe)


def export_probe(
    store: StorePath, name: _Name, file: Annotated[Path, typer.Argument(help="The .safetensors file to write.")]
) -> None:
    """Write a saved probe to one file, which torch can use without actdb."""
    existing(store).export_probe(name, file)
    say(f"Saved {file}.")


def _finish(
    db: actdb.Database,
    report: Any,
    part: str,
    format: Format,
    output: Path | None,
    plot: Path | None,
    names: str | None,
) -> None:
    emit_report(report if part == "table" else None, getattr(report, part), format, output)
    save_plot(report, plot)
    if names is not None:
        for name, fitted in _probe_names(names, report).items():
            db.save_probe(name, fitted)
            say(f"Saved probe {name!r}.")


def _probe_names(template: str, report: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for fitted in report.probes:
        name = template
        for column, value in fitted.origin_["by"].items():
            name = name.replace(f"{{{column}}}", str(value))
        if "{" in name:
            raise Error(
                f"--save-probe {template!r} names no column of --by. Its columns: {listing(fitted.origin_['by'])}."
            )
        if named.setdefault(name, fitted).origin_ != fitted.origin_:
            raise Error(
                f"--save-probe gives several probes the name {name!r}. Put what differs in it, as in: "
                f"'{template}-{{layer}}'"
            )
    return named
