"""The command line. Each command is a thin call to `Database`."""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer

from actdb._util.errors import Error, Notice
from actdb._util.spelling import spelling
from actdb.analyses.options import ANALYSES
from actdb.cli import feature_commands, ingest_commands, probe_commands, query_commands, store_commands
from actdb.cli.flags import refuse_repeats, with_flags
from actdb.cli.output import say
from actdb.cli.signals import stopping_cleanly
from actdb.reports.display import printable
from actdb.studies.options import STUDIES

app = typer.Typer(
    help="Store a language model's activations once; then ask with SQL, probes and centroids.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"actdb {metadata.version('actdb')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def demo(
    folder: Annotated[Path, typer.Argument(help="Where its prompts, store and plot go.")] = Path("actdb-demo"),
    dtype: Annotated[str | None, typer.Option(help="What the model computes in: float32, float16 or bfloat16.")] = None,
) -> None:
    """Go from prompts to a probe on a small model, printing each command."""
    from actdb.cli.demo import run_demo

    run_demo(folder, lambda words: app(words, standalone_mode=False), dtype)


def doctor(
    model: Annotated[str | None, typer.Argument(help="A hub name or a folder. By default, random weights.")] = None,
    device: Annotated[str, typer.Option(help="auto (CUDA, else CPU), cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[str | None, typer.Option(help="What the model computes in: float32, float16 or bfloat16.")] = None,
    folder: Annotated[Path, typer.Option(help="On the disk to measure. Nothing is left in it.")] = Path(),
) -> None:
    """Check each fast path on this machine, and time ingest beside the hardware's limits. Exits with 1 on a fault."""
    from actdb.doctor.examine import examine

    if not examine(model, device, dtype, folder, lambda line: print(printable(line), flush=True)):
        raise typer.Exit(1)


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


for _command in (
    *(
        demo,
        ingest_commands.ingest,
        ingest_commands.sample,
        ingest_commands.job,
        ingest_commands.sweep,
        ingest_commands.import_,
        ingest_commands.derive,
        ingest_commands.annotate,
    ),
    *(
        query_commands.sql,
        probe_commands.probe,
        probe_commands.evaluate,
        probe_commands.export_probe,
        query_commands.centroids,
        query_commands.compare,
        query_commands.report,
        query_commands.top_tokens,
        query_commands.show,
        query_commands.scatter,
    ),
    *(
        feature_commands.save_dictionary,
        feature_commands.encode,
        feature_commands.show_feature,
        feature_commands.remove_dictionary,
    ),
    *(
        store_commands.ls,
        store_commands.explore,
        store_commands.verify,
        store_commands.rm,
        store_commands.rename,
        store_commands.cp,
        doctor,
    ),
):
    app.command(_command.__name__.rstrip("_").replace("_", "-"))(_command)
_add_group("analyze", "Measure the layers and tokens of a selection.", ANALYSES, query_commands.add_analysis)
_add_group("study", "Repeat a published study, and write its report. The same command resumes.", STUDIES, _add_study)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    atexit.register(gc.freeze)  # Python would end by searching all of torch's objects for garbage
    usual = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if issubclass(category, Notice):
            say(f"Note: {message}")
        else:
            usual(message, category, *where)

    warnings.showwarning = show_warning  # type: ignore[assignment]
    try:
        refuse_repeats(sys.argv[1:])
        with stopping_cleanly(), spelling(flags=True):
            app(prog_name="actdb")
    except Error as error:
        say(error)
        sys.exit(2)
