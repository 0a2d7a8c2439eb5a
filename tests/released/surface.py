"""The public surface, a line for each thing that a program can depend on.

python -m tests.released.surface    # adds what is new to surface.txt, and removes nothing
"""

import dataclasses
import inspect
import tempfile
from pathlib import Path

import pyarrow as pa
import typer

import actdb
import actdb.studies
from actdb.analyses.options import ANALYSES, CompareWithHeadsOptions
from actdb.cli.main import app
from actdb.dictionaries.options import DictionaryOptions, EncodeOptions
from actdb.ingest.options import ImportOptions, IngestOptions, SampleOptions, SweepOptions
from actdb.probes.options import CentroidOptions, EvaluateOptions, ProbeOptions
from actdb.query.sql.functions import FUNCTIONS
from actdb.studies.options import STUDIES
from tests.support.models import build, ragged, save

PINNED = Path(__file__).with_name("surface.txt")
VIEWS = ("runs", "prompts", "tokens", "activations", "scores", "predictions", "generations", "sweeps", "measures")
VIEWS += (
    "vectors",
    "audits",
    "skipped_prompts",
    "pooled_scores",
    "features",
    "feature_stats",
    "feature_sets",
    "dictionaries",
    "attention",
    "estimates",
)
KEYWORDS = {
    "ingest": IngestOptions,
    "sample": SampleOptions,
    "sweep": SweepOptions,
    "import_activations": ImportOptions,
    "save_dictionary": DictionaryOptions,
    "encode": EncodeOptions,
    "compare": CompareWithHeadsOptions,
    "probe": ProbeOptions,
    "evaluate": EvaluateOptions,
    "centroids": CentroidOptions,
    **{f"analyze {name}": kind for name, (kind, _) in ANALYSES.items()},
    **{f"study {name}": kind for name, (kind, _) in STUDIES.items()},
}


def default(value):
    return "" if value in (inspect.Parameter.empty, dataclasses.MISSING) else f" = {value!r}"


def function(name, value):
    yield f"{name}()"
    for i, own in enumerate(inspect.signature(value).parameters.values()):
        place = "keyword" if own.kind == own.KEYWORD_ONLY else f"argument {i}"
        yield f"{name}() {place} {own.replace(annotation=own.empty)}" if own.kind != own.VAR_KEYWORD else f"{name}() **"


def members(name, thing):
    """Methods, attributes and the columns of tables. What a class has from another library is that one's to keep."""
    for key in dir(thing):
        owner = next((kind for kind in type(thing).__mro__ if key in vars(kind)), type(thing))
        if (key.startswith("_") and key not in ("__len__", "__getitem__")) or "actdb" not in owner.__module__:
            continue
        if key.endswith("_request") or key in ("training", "extra_repr"):
            continue  # these are scikit-learn's and torch's
        value = getattr(thing, key)
        yield from function(f"{name}.{key}", value) if inspect.ismethod(value) else [f"{name}.{key}"]
        yield from (f"{name}.{key} column {column}" for column in value.column_names) if type(value) is pa.Table else ()


def commands(name, command):
    yield name
    for i, own in enumerate(command.params):
        if own.param_type_name == "argument":
            yield f"{name} argument {i} {own.name}"
        else:
            yield from (f"{name} {flag}{default(own.default)}" for flag in (*own.opts, *own.secondary_opts))
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def results(db, model):
    prompts = [{"text": text, "label": i % 2 == 0, "answer": "a"} for i, text in enumerate(ragged(100, longest=20))]
    yield "ingest", db.ingest(prompts, model, layers="1-2", score="answer")
    db.ingest(prompts, model, run="cut", layers="1-2", score="answer", edit="zero:heads=0.0")
    rows, simple = db.select("run = 'base' AND layer = 2"), "norm(act)"
    yield from {
        "open": db,
        "select": rows,
        "pca": rows.pca(),
        "dataset": rows.dataset(8),
        "show": db.show(rows),
    }.items()
    yield "describe", db.describe()
    yield "moments", next(iter(rows.moments("covariance")))
    yield "probe", (report := db.probe(rows, permutations=1, statistics=simple, balance=simple, bins=2))
    yield "classifier", report.probes[0]
    db.save_probe("p", report.probes[0])
    db.export_probe("p", model / "p.safetensors")
    yield "load_probe", actdb.load_probe(model / "p.safetensors")
    yield "evaluate", db.evaluate("p", rows.where("length(text) > 9"), control="run = 'cut' AND length(text) <= 9")
    yield "regression", (report := db.probe(rows, "pos::DOUBLE", kind="ridge", test=rows))
    yield "regressor", report.probes[0]
    yield from {"centroids": db.centroids(rows), "compare": db.compare("base")}.items()
    yield "sweep", db.sweep(prompts[:4], model, score="answer", layers=2)
    yield "forgetting", actdb.studies.forgetting(db, ["base", "cut"], forget="label")
    inner = {"sites": "resid_post,attn_heads,mlp_out", "attention": 2}
    db.ingest(prompts[:4], model, run="inner", layers=2, score="answer", **inner)
    estimated = {"method": "gradient", "confirm": 1, "edit": "patch:from=inner"}
    yield "estimates", db.sweep(prompts[:4], model, run="estimates", score="answer", layers=2, **estimated)
    for name, (kind, _) in ANALYSES.items():
        options = {"model": model} if hasattr(kind, "model") else {}
        options |= {"score": "answer"} if name == "direct" else {}
        yield name, db.analyze(name, "run = 'inner'" if name in ("direct", "attention") else rows, **options)


def lines(folder):
    db = actdb.open(folder / "store")
    db.save_vector("so_that_the_store_exists", [1.0])
    for view in VIEWS:
        relation = db.sql(f"FROM {view}")
        for name, type_ in zip(relation.columns, relation.types, strict=True):
            yield f"view {view} column {name}" + ("" if name == "act" else f" {type_}")
    yield from (f"sql {name}({', '.join(takes)}) {gives}" for name, (takes, gives) in FUNCTIONS.items())
    macros = (
        "SELECT function_name, len(parameters) FROM duckdb_functions() WHERE function_type = 'macro' AND NOT internal"
    )
    yield from (f"sql {name}/{n}" for name, n in db.sql(macros).fetchall() if not name.startswith("_"))
    yield from commands("actdb", typer.main.get_command(app))
    for module in (actdb, actdb.studies):
        for name, value in ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__):
            yield from function(name, value) if inspect.isfunction(value) else [name]
    for name, kind in KEYWORDS.items():
        yield from (f"{name}() keyword {field.name}{default(field.default)}" for field in dataclasses.fields(kind))
    for name, thing in results(db, save(build("llama"), folder / "tiny")):
        yield from members(f"{name}()", thing)
    yield from (f"top_tokens() column {name}" for name in db.top_tokens(db.select("layer = 2").pca()).column_names)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        PINNED.write_text(
            "".join(f"{line}\n" for line in sorted({*PINNED.read_text().splitlines(), *lines(Path(name))}))
        )
