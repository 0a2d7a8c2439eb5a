"""The commands. Each is a thin call to `Database`."""

import io
import json
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import typer

import actdb
from actdb.analyses.options import ANALYSES
from actdb.cli.flags import refuse_repeats, with_flags
from actdb.cli.output import TABLE_ROWS, Format, choose_format, emit, say
from actdb.cli.signals import stopping_cleanly
from actdb.display import as_text, printable
from actdb.ingest.options import ENCODING_HELP, ImportOptions, IngestOptions, SweepOptions
from actdb.probes.options import CentroidOptions, ProbeOptions
from actdb.query.options import CompareOptions
from actdb.query.relation import batches
from actdb.store.errors import Error, Notice, check_choice, format_bytes, listing
from actdb.studies.options import STUDIES

app = typer.Typer(
    help="Store a language model's activations once; then ask with SQL, probes and centroids.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

StorePath = Annotated[str, typer.Argument(metavar="STORE", help="The store's folder, or s3://BUCKET/PREFIX.")]
Prompts = Annotated[
    list[str], typer.Argument(help="CSV, TSV, JSON, JSONL, Parquet or .txt files, a glob or a saved dataset.")
]
Where = Annotated[str | None, typer.Option(help="A SQL condition on the activations view.")]
FormatFlag = Annotated[Format | None, typer.Option("--format", help="By default, a table, or as --output's name says.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write the result to this file.")]
Plot = Annotated[Path | None, typer.Option(help="Save a figure as .png, .pdf or .svg.")]
Memory = Annotated[str | None, typer.Option(help="The memory budget, such as 2GB.")]


def _existing(store: str, memory: str | None = None) -> actdb.Database:
    db = actdb.open(store, memory=memory)
    if not db._store.exists():
        raise Error(f"There is no store at {db.path}. Check the path, or make one with: actdb ingest")
    return db


@app.command()
def demo(
    folder: Annotated[Path, typer.Argument(help="Where its prompts, store and plot go.")] = Path("actdb-demo"),
) -> None:
    """Go from prompts to a probe on a small model, printing each command."""
    from actdb.cli.demo import run_demo

    run_demo(folder, lambda words: app(words, standalone_mode=False))


@app.command()
@with_flags(IngestOptions)
def ingest(
    store: StorePath,
    prompts: Prompts,
    **options: Any,
) -> None:
    """Run prompts through a model and store the activations. The same command again resumes."""
    print(actdb.open(store).ingest(_source(prompts), **options))


def _source(prompts: list[str]) -> str | list[Path]:
    return prompts[0] if len(prompts) == 1 else [Path(path) for path in prompts]


@app.command()
def job(
    store: StorePath,
    file: Annotated[Path, typer.Argument(help="A TOML file of checkpoints, datasets and edits.")],
    device: Annotated[str | None, typer.Option(help="In place of the file's.")] = None,
    shard: Annotated[str | None, typer.Option(help="I/N: do only share I of N of each run.")] = None,
    ray: Annotated[str | None, typer.Option(help="Run on this Ray cluster: its HOST:PORT, auto, or local.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report the disk need, and write nothing.")] = False,
) -> None:
    """Ingest a grid of checkpoints, datasets and edits. The same command again resumes."""
    given = {"device": device, "shard": shard, "ray": ray, "dry_run": dry_run}
    print(actdb.open(store).run_job(file, **{name: value for name, value in given.items() if value}))


@app.command()
@with_flags(SweepOptions)
def sweep(
    store: StorePath,
    prompts: Prompts,
    plot: Plot = None,
    format: FormatFlag = None,
    output: Output = None,
    **options: Any,
) -> None:
    """Edit each head, layer, or layer and position in turn, and score completions. The same command again resumes."""
    format = _checked_outputs(format, output, plot)
    if plot and options["shard"]:
        raise Error("A shard has only some of the results. Plot them afterwards, with the same command less --shard.")
    report = actdb.open(store).sweep(_source(prompts), **options)
    _emit_report(report, report.table, format, output)
    _save_plot(report, plot)


@app.command()
@with_flags(CompareOptions)
def compare(
    store: StorePath,
    run: Annotated[str, typer.Argument(help="The run to measure from.")],
    others: Annotated[list[str] | None, typer.Argument(help="By default, all runs that line up with it.")] = None,
    part: Annotated[str | None, typer.Option(help="Print only: table, scores, prompts or tokens.")] = None,
    plot: Plot = None,
    format: FormatFlag = None,
    output: Output = None,
    memory: Memory = None,
    **options: Any,
) -> None:
    """How far the vectors and scores of other runs moved from those of one."""
    check_choice("--part", part or "table", ["table", "scores", "prompts", "tokens"])
    format = _checked_outputs(format, output, plot)
    report = _existing(store, memory).compare(run, others or None, **options)
    table = getattr(report, part or ("table" if len(report.table) else "scores"))
    _emit_report(None if part else report, table, format, output)
    _save_plot(report, plot)


@app.command("import")
@with_flags(ImportOptions)
def import_(
    store: StorePath,
    vectors: Annotated[Path, typer.Argument(help="A .npy or .safetensors file of [rows, width].")],
    metadata: Annotated[Path | None, typer.Option(help="A table with one line for each row.")] = None,
    **options: Any,
) -> None:
    """Store activations that you already have as a run."""
    print(actdb.open(store).import_activations(vectors, metadata, **options))


@app.command()
def annotate(
    store: StorePath,
    labels: Annotated[
        Path, typer.Argument(help="A table of prompt_id, perhaps pos or char_start and char_end, and the labels.")
    ],
    run: Annotated[str | None, typer.Option(help="A run of the dataset, if the store has several.")] = None,
    encoding: Annotated[str, typer.Option(help=ENCODING_HELP)] = "utf-8",
) -> None:
    """Add or correct labels, per prompt or per token, with no model run."""
    _existing(store).annotate(labels, run=run, encoding=encoding)


@app.command()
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
    format, db = choose_format(format, output), _existing(store, memory)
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


@app.command()
@with_flags(ProbeOptions)
def probe(
    store: StorePath,
    where: Where = None,
    test: Annotated[str | None, typer.Option(help="Score on the rows that meet this condition instead.")] = None,
    save_probe: Annotated[
        str | None, typer.Option(help="Save the probe; for several, a template such as p{layer}.")
    ] = None,
    plot: Plot = None,
    format: FormatFlag = None,
    output: Output = None,
    memory: Memory = None,
    **options: Any,
) -> None:
    """Train and cross-validate a probe for each run, site and layer."""
    format, db = _checked_outputs(format, output, plot), _existing(store, memory)
    report = db.probe(where, test=test, **options)
    _emit_report(report, report.table, format, output)
    _save_plot(report, plot)
    if save_probe is not None:
        for name, fitted in _probe_names(save_probe, report).items():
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


@app.command()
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
    format = _checked_outputs(format, output, plot)
    report = _existing(store, memory).centroids(where, fit=fit, **options)
    _emit_report(report if part == "table" else None, getattr(report, part), format, output)
    _save_plot(report, plot)


def _add_analysis(group: typer.Typer, analysis: str) -> None:
    def command(
        store: StorePath,
        where: Where = None,
        plot: Plot = None,
        format: FormatFlag = None,
        output: Output = None,
        memory: Memory = None,
        **options: Any,
    ) -> None:
        format = _checked_outputs(format, output, plot)
        report = _existing(store, memory).analyze(analysis, where, **options)
        _emit_report(report, report.table, format, output)
        _save_plot(report, plot)

    kind, help_ = ANALYSES[analysis]
    group.command(analysis, help=help_)(with_flags(kind)(command))


def _add_study(group: typer.Typer, name: str) -> None:
    def command(
        out: Annotated[Path, typer.Argument(help="The folder for its store and report.")], **options: Any
    ) -> None:
        from actdb.studies import run

        for line in run(name, out, **options)["findings"]:
            print(f"{printable(line['what'])}\n  here:   {printable(line['ours'])}\n  source: {line['source']}")
        say(f"Saved {out / 'report.html'}.")

    kind, help_ = STUDIES[name]
    group.command(name, help=help_)(with_flags(kind)(command))


def _add_group(name: str, help_: str, members: Iterable[str], add: Callable[[typer.Typer, str], None]) -> None:
    group = typer.Typer(help=help_, no_args_is_help=True, rich_markup_mode=None)
    for member in members:
        add(group, member)
    app.add_typer(group, name=name)


_add_group("analyze", "Measure the layers and tokens of a selection.", ANALYSES, _add_analysis)
_add_group("study", "Repeat a published study, and write its report. The same command resumes.", STUDIES, _add_study)


def _checked_outputs(format: Format | None, output: Path | None, plot: Path | None) -> Format:
    """Refuse a bad file name before the work, not after."""
    if plot:
        from actdb.plots import check_picture_path

        check_picture_path(plot)
    return choose_format(format, output)


def _emit_report(report: Any, table: pa.Table, format: Format, output: Path | None) -> None:
    if report is not None and format == Format.table and output is None:
        print(report)
    else:
        emit(table.schema, table.to_batches(), format, output)


def _save_plot(report: Any, plot: Path | None) -> None:
    if plot:
        report.plot(plot)
        say(f"Saved {plot}.")


@app.command()
def show(
    store: StorePath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")],
    where: Where = None,
    color: Annotated[str, typer.Option(help="The SQL expression that colours each token.")] = "norm(act)",
    limit: Annotated[int, typer.Option(help="How many prompts to show.")] = 50,
) -> None:
    """Write a page of prompts with their tokens coloured."""
    _existing(store).show(where, color, limit=limit).save(output)
    say(f"Saved {output}.")


@app.command()
def scatter(
    store: StorePath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .png, .pdf or .svg file to write.")],
    where: Where = None,
    color: Annotated[str | None, typer.Option(help="The column or SQL expression that colours each row.")] = None,
    limit: Annotated[int, typer.Option(help="How many rows to draw.")] = 20_000,
) -> None:
    """Plot rows on their first two principal components."""
    _existing(store).scatter(where, color, limit=limit, path=output)
    say(f"Saved {output}.")


@app.command()
def ls(store: StorePath, format: FormatFlag = None) -> None:
    """List the runs."""
    format, db = choose_format(format, None), _existing(store)
    if format != Format.table:
        emit(*batches(db.sql("FROM runs ORDER BY run")), format)
        return
    table = db.sql("""
        SELECT run, checkpoint, dataset, sites, layers, tokens, store_dtype, n_prompts AS prompts, n_rows AS rows,
            n_bytes, if(complete, 'complete', format('incomplete: {} of {} parts', n_parts_done, n_parts)) AS state
        FROM runs ORDER BY run""").to_arrow_table()
    sizes = pa.array([format_bytes(n_bytes) for n_bytes in table["n_bytes"].to_pylist()], pa.string())
    print(as_text(table.set_column(table.column_names.index("n_bytes"), "size", sizes)))


@app.command()
def verify(
    store: StorePath,
    repair: Annotated[
        bool, typer.Option("--repair", help="Drop damaged parts, for the same ingest to make again.")
    ] = False,
) -> None:
    """Check every stored byte, and list every fault. The exit status is 2 if there is one."""
    faults = _existing(store).verify(repair=repair)
    for fault in faults:
        print(printable(fault))
    if faults:
        remedy = "remove what they belong to" if repair else "add --repair and run the same ingest again"
        raise Error(f"Faults found: {len(faults):,}. Restore those files from a copy, or {remedy}.")
    print("No faults are left." if repair else "No faults.")


@app.command()
def rm(store: StorePath, runs: Annotated[list[str], typer.Argument(help="The runs' names.")]) -> None:
    """Delete runs, with the datasets and labels that no other run uses."""
    _existing(store).remove(*runs)


@app.command()
def cp(
    store: StorePath,
    destination: Annotated[str, typer.Argument(help="Another store: a folder or a URL, new or not.")],
    runs: Annotated[list[str] | None, typer.Argument(help="By default, all runs and the saved vectors.")] = None,
) -> None:
    """Copy runs with their prompts and labels into another store. The same command again resumes."""
    say(f"Copied to {destination}: {listing(_existing(store).copy_to(destination, *runs or ()))}.")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    usual = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if issubclass(category, Notice):
            say(f"Note: {message}")
        else:
            usual(message, category, *where)

    warnings.showwarning = show_warning  # type: ignore[assignment]
    try:
        refuse_repeats(sys.argv[1:])
        with stopping_cleanly():
            app(prog_name="actdb")
    except Error as error:
        say(error)
        sys.exit(2)
