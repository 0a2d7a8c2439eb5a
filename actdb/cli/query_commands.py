"""The commands that ask a store a question."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from actdb._util.errors import Error, check_choice
from actdb.analyses.options import ANALYSES, CompareWithHeadsOptions, TopTokenOptions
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
from actdb.cli.output import TABLE_ROWS, Format, emit, say
from actdb.probes.options import CentroidOptions
from actdb.query.sql.relation import batches

_COMPARED = ["table", "scores", "prompts", "tokens", "predictions", "changed_prompts", "changed_tokens"]


def sql(
    store: StorePath,
    query: Annotated[str, typer.Argument(help="Over the views runs, prompts, tokens, activations, scores, ...")],
    params: Annotated[str | None, typer.Option(help="JSON: a list for ?, or an object for $name.")] = None,
    save_vector: Annotated[
        str | None, typer.Option(help="Save the result, one column of lists, under this name.")
    ] = None,
    format: FormatFlag = None,
    output: Output = None,
    memory: Memory = None,
) -> None:
    """Run a query."""
    format = checked_outputs(format, output, None)
    db = existing(store, memory)
    try:
        values = json.loads(params or "null")
    except ValueError as error:
        raise Error(f"--params is not JSON ({error}). Write it as: '[3, \"base\"]'") from None
    relation = db.sql(query, values)
    if save_vector is not None:
        db.save_vector(save_vector, relation)
        say(f"Saved vector {save_vector!r}.")
    elif relation is not None:
        emit(*batches(relation.limit(TABLE_ROWS + 1) if format == Format.table else relation), format, output)


@with_flags(CentroidOptions)
def centroids(
    store: StorePath,
    where: Where = None,
    fit: Annotated[str | None, typer.Option(help="Fit the axis on the rows that meet this condition.")] = None,
    part: Annotated[str, typer.Option(help="Which result to print: table, distances or summary.")] = "table",
    plot: Plot = None,
    format: FormatFlag = None,
    output: Output = None,
    memory: Memory = None,
    **options: Any,
) -> None:
    """Centroids by label, their distances, and whether they lie in an order."""
    check_choice("--part", part, ["table", "distances", "summary"])
    format = checked_outputs(format, output, plot)
    report = existing(store, memory).centroids(where, fit=fit, **options)
    emit_report(report if part == "table" else None, getattr(report, part), format, output)
    save_plot(report, plot)


@with_flags(CompareWithHeadsOptions)
def compare(
    store: StorePath,
    run: Annotated[str, typer.Argument(help="The run to measure from.")],
    others: Annotated[list[str] | None, typer.Argument(help="By default, all runs that line up with it.")] = None,
    part: Annotated[str | None, typer.Option(help=f"Print only: {', '.join(_COMPARED)}.")] = None,
    report: Annotated[Path | None, typer.Option(help="Write the whole comparison as one HTML page.")] = None,
    probe: Annotated[str | None, typer.Option(help="With --report: a label to probe for in each run.")] = None,
    group: Annotated[str | None, typer.Option(help="With --probe: what must not straddle a split.")] = None,
    plot: Plot = None,
    format: FormatFlag = None,
    output: Output = None,
    memory: Memory = None,
    **options: Any,
) -> None:
    """How the vectors, scores and predictions of other runs differ from those of one."""
    check_choice("--part", part or "table", _COMPARED)
    format = checked_outputs(format, output, plot, report)
    if report is None and (probe, group) != (None, None):
        raise Error("--probe and --group add to a page. Name its file, as in: --report diff.html")
    found = existing(store, memory).compare(run, others or None, **options)
    if report:
        found.page(probe=probe, group=group).save(report)
    first_part = next((name for name in ("table", "scores") if len(getattr(found, name))), "predictions")
    emit_report(None if part else found, getattr(found, part or first_part), format, output)
    save_plot(found, plot)
    if report:
        say(f"Saved {report}.")


def report(
    store: StorePath,
    runs: Annotated[list[str] | None, typer.Argument(help="The sweeps' names. By default, sweep.")] = None,
    plot: Plot = None,
    format: FormatFlag = None,
    output: Output = None,
) -> None:
    """The report of a sweep that the store holds, with no prompts or model."""
    format = checked_outputs(format, output, plot)
    found = existing(store).report(*runs or ())
    emit_report(found, found.table, format, output)
    save_plot(found, plot)


@with_flags(TopTokenOptions)
def top_tokens(
    store: StorePath,
    vector: Annotated[str, typer.Argument(help="A saved vector's name.")],
    format: FormatFlag = None,
    output: Output = None,
    **options: Any,
) -> None:
    """The tokens that the head of a run's model reads in a vector."""
    format = checked_outputs(format, output, None)
    emit_report(None, existing(store).top_tokens(vector, **options), format, output)


def add_analysis(group: typer.Typer, analysis: str) -> None:
    def command(
        store: StorePath,
        where: Where = None,
        plot: Plot = None,
        format: FormatFlag = None,
        output: Output = None,
        memory: Memory = None,
        **options: Any,
    ) -> None:
        format = checked_outputs(format, output, plot)
        report = existing(store, memory).analyze(analysis, where, **options)
        emit_report(report, report.table, format, output)
        save_plot(report, plot)

    kind, help_ = ANALYSES[analysis]
    group.command(analysis, help=help_)(with_flags(kind)(command))


def show(
    store: StorePath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")],
    where: Where = None,
    color: Annotated[str, typer.Option(help="The SQL expression that colours each token.")] = "norm(act)",
    limit: Annotated[int, typer.Option(help="How many prompts to show.")] = 50,
    probe: Annotated[str | None, typer.Option(help="Colour by what each token adds to this probe's score.")] = None,
    of: Annotated[str | None, typer.Option(help="The dictionary of --feature.")] = None,
    feature: Annotated[int | None, typer.Option(help="Colour by this feature.")] = None,
    heads: Annotated[str | None, typer.Option(help="Colour by where these heads attend, such as 9.6,9.9.")] = None,
) -> None:
    """Write a page of prompts with their tokens coloured."""
    existing(store).show(where, color, limit=limit, probe=probe, of=of, feature=feature, heads=heads).save(output)
    say(f"Saved {output}.")


def scatter(
    store: StorePath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .png, .pdf or .svg file to write.")],
    where: Where = None,
    color: Annotated[str | None, typer.Option(help="The column or SQL expression that colours each row.")] = None,
    limit: Annotated[int, typer.Option(help="How many rows to draw.")] = 20_000,
    outliers: Annotated[bool, typer.Option("--outliers", help="Keep the few rows that lie far from the rest.")] = False,
) -> None:
    """Plot rows on their first two principal components."""
    existing(store).scatter(where, color, limit=limit, path=output, outliers=outliers)
    say(f"Saved {output}.")
