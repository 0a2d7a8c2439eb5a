"""The commands that add to a store."""

from pathlib import Path
from typing import Annotated, Any

import typer

import actdb
from actdb._util.errors import Error
from actdb.cli.common import (
    FormatFlag,
    Memory,
    Output,
    Plot,
    StorePath,
    checked_outputs,
    emit_report,
    existing,
    save_plot,
)
from actdb.cli.flags import with_flags
from actdb.ingest.options import (
    COLUMN_NAMES_HELP,
    ENCODING_HELP,
    DeriveOptions,
    ImportOptions,
    IngestOptions,
    SampleOptions,
    SweepOptions,
)

PromptsArgument = Annotated[
    list[str],
    typer.Argument(help="CSV, TSV, JSON, JSONL, Parquet, .xlsx, .conllu or .txt files, a glob or a saved dataset."),
]


@with_flags(IngestOptions)
def ingest(
    store: StorePath,
    prompts: PromptsArgument,
    **options: Any,
) -> None:
    """Run prompts through a model and store the activations. The same command again resumes."""
    print(actdb.open(store).ingest(_source(prompts), **options))


@with_flags(SampleOptions, without=["generate"])
def sample(store: StorePath, prompts: PromptsArgument, **options: Any) -> None:
    """Draw replies to prompts, and store the activations of both. The same command again resumes."""
    print(actdb.open(store).sample(_source(prompts), **options))


def _source(prompts: list[str]) -> str | list[Path]:
    """One word may be a glob or a dataset's name, so it stays text."""
    return prompts[0] if len(prompts) == 1 else [Path(path) for path in prompts]


def job(
    store: StorePath,
    file: Annotated[Path, typer.Argument(help="A TOML file of checkpoints, datasets and edits.")],
    device: Annotated[str | None, typer.Option(help="In place of the file's.")] = None,
    shard: Annotated[str | None, typer.Option(help="I/N: do only share I of N of each run.")] = None,
    ray: Annotated[str | None, typer.Option(help="Run on this Ray cluster: its HOST:PORT, auto, or local.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Report the disk need, and write nothing.")] = False,
) -> None:
    """Ingest a grid of checkpoints, datasets and edits. The same command again resumes."""
    given: dict[str, Any] = {"device": device, "shard": shard, "ray": ray, "dry_run": dry_run}
    print(actdb.open(store).run_job(file, **{name: value for name, value in given.items() if value}))


@with_flags(SweepOptions)
def sweep(
    store: StorePath,
    prompts: PromptsArgument,
    plot: Plot = None,
    format: FormatFlag = None,
    output: Output = None,
    **options: Any,
) -> None:
    """Try an edit at each head, neuron, feature, layer, position or scale. The same command again resumes."""
    format = checked_outputs(format, output, plot)
    if plot and options["shard"]:
        raise Error(
            "A shard has only some of the results. Plot them afterwards, with the same command without --shard."
        )
    report = actdb.open(store).sweep(_source(prompts), **options)
    emit_report(report, report.table, format, output)
    save_plot(report, plot)


@with_flags(ImportOptions)
def import_(
    store: StorePath,
    vectors: Annotated[Path, typer.Argument(help="A .npy or .safetensors file of [rows, width].")],
    metadata: Annotated[Path | None, typer.Option(help="A table with one line for each row.")] = None,
    **options: Any,
) -> None:
    """Store activations that you already have as a run."""
    print(actdb.open(store).import_activations(vectors, metadata, **options))


@with_flags(DeriveOptions)
def derive(
    store: StorePath,
    name: Annotated[str, typer.Argument(help="The new run's name.")],
    query: Annotated[str, typer.Argument(help="SQL that gives `vector`, and `act` for the row that it stands for.")],
    memory: Memory = None,
    **options: Any,
) -> None:
    """Store the vectors that a query computes as a run, with their rows' prompts, tokens and labels."""
    print(existing(store, memory).derive(name, query, **options))


def annotate(
    store: StorePath,
    labels: Annotated[
        Path, typer.Argument(help="A table of prompt_id, perhaps pos or char_start and char_end, and the labels.")
    ],
    run: Annotated[str | None, typer.Option(help="A run of the dataset, if the store has several.")] = None,
    encoding: Annotated[str, typer.Option(help=ENCODING_HELP)] = "utf-8",
    column_names: Annotated[str | None, typer.Option(help=COLUMN_NAMES_HELP)] = None,
) -> None:
    """Add or correct labels, per prompt or per token, with no model run."""
    existing(store).annotate(labels, run=run, encoding=encoding, column_names=column_names)
