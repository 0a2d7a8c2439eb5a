"""A study's folder: its store, the steps that it has finished, and its report."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from matplotlib.figure import Figure

import actdb
from actdb._util.errors import Error, collecting_notices
from actdb.analyses.training import Training
from actdb.probes.tables import ESTIMATE_SUFFIXES, Line
from actdb.reports.display import json_ready
from actdb.reports.templates import as_png, render
from actdb.store.files import list_names, read_json, replacing, write_json, writing_to
from actdb.store.local import content_id
from actdb.studies.options import StudyOptions
from actdb.studies.tuning import tune


class Study:
    """What a study's script calls. Every step that it has finished is kept, so the same script resumes."""

    def __init__(self, name: str, out: Path, options: StudyOptions) -> None:
        self.out, self.options = out, options
        self.db = actdb.open(out / "store")
        settings = {key: value for key, value in asdict(options).items() if key not in ("device", "progress")}
        self._settings = json_ready({"study": name, **settings})
        self._findings: list[Line] = []
        self._sections: list[dict[str, Any]] = []
        self._to_keep: Any = None
        self._loaded: actdb.LoadedModel | None = None

    def run(self, script: Any) -> dict[str, Any]:
        """`script` is a module with a TITLE, a SOURCE and `run(study, options)`."""
        self._claim()
        with collecting_notices() as notices:
            script.run(self, self.options)
        results = {
            "title": script.TITLE,
            "source": script.SOURCE,
            "settings": self._settings,
            "findings": self._findings,
            "notices": list(dict.fromkeys(notices)),
        }
        page = render("studies/report.html", **results, sections=self._sections)
        results["tables"] = {section["title"]: section["lines"] for section in self._sections}
        with writing_to(self.out), replacing(self.out / "report.html") as temporary:
            temporary.write_text(page, encoding="utf-8")
            write_json(self.out / "results.json", results)
        return results

    def _claim(self) -> None:
        """Refuse a folder of other things, or one with results from other settings. Then record the settings."""
        record = self.out / "study.json"
        if self.out.is_file() or (list_names(self.out) and not record.exists()):
            raise Error(f"{self.out} holds other things. Give a new folder for the study.")
        if set(list_names(self.out)) - {record.name}:
            old = read_json(record)  # a setting that it lacks was not given
            changed = [f"{key} {old.get(key)}" for key, value in self._settings.items() if old.get(key) != value]
            if changed:
                raise Error(f"{self.out} was begun with {', '.join(changed)}. Give those, or a new folder.")
        with writing_to(self.out):
            self.out.mkdir(parents=True, exist_ok=True)
            write_json(record, self._settings)

    @property
    def _run_options(self) -> dict[str, Any]:
        """The options that say how to run, and change no result."""
        return {"device": self.options.device, "progress": self.options.progress}

    def ingest(self, prompts: Any, model: Any, run: str, **options: Any) -> None:
        model = self._held(model, run)
        self.db.ingest(prompts, model, run=run, dtype=self.options.dtype, **self._run_options, **options)

    def sweep(self, prompts: Any, model: Any, run: str, **options: Any) -> None:
        model = self._held(model, run)
        self.db.sweep(prompts, model, run=run, dtype=self.options.dtype, **self._run_options, **options)

    def keep_loaded(self, model: Any) -> None:
        """Load and check this model once for the many runs that follow. The last one is let go."""
        self._to_keep, self._loaded = model, None

    def _held(self, model: Any, run: str) -> Any:
        # A run that was begun goes on in the type that it recorded, and a list of devices needs a copy on each.
        if model != self._to_keep or self.db._store.contents().find(run) or "," in self.options.device:
            return model
        if self._loaded is None:
            self._loaded = actdb.load_model(model, device=self.options.device, dtype=self.options.dtype)
        return self._loaded

    def tune(self, start: Any, texts: list[str], name: str, training: Training) -> Path:
        training = replace(training, seed=self.options.seed, bfloat16=True)
        with writing_to(self.out):
            return tune(start, texts, self.out / "checkpoints" / name, training, **self._run_options)

    def sql(self, query: str) -> list[Line]:
        return list(json_ready(self.db.sql(query).to_arrow_table().to_pylist()))

    def call(self, method: str, *args: Any, part: str = "table", **options: Any) -> tuple[list[Line], str]:
        """The lines of a method's report, computed once, and the call as code."""
        arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in json_ready(options).items())]
        code = f"db.{method}({', '.join(arguments)}).{part}"
        # These change no result, so they are no part of the code, which is also the step's key.
        if method in ("analyze", "probe"):
            options["device"] = self.options.device
        if args[0] == "contextualization":
            options["progress"] = self.options.progress
        return self.once(code, lambda: getattr(getattr(self.db, method)(*args, **options), part)), code

    def once(self, key: str, compute: Callable[[], pa.Table]) -> list[Line]:
        """A table's lines, kept under `key`. They are computed again only if a run of that time is gone or changed."""
        path = self.out / "steps" / f"{content_id(key)}.json"
        if not path.exists() or not self._complete_runs().issuperset(read_json(path)["runs"]):
            lines = json_ready(compute().to_pylist())
            with writing_to(self.out):
                path.parent.mkdir(exist_ok=True)
                write_json(path, {"lines": lines, "runs": sorted(self._complete_runs())})
        return list(read_json(path)["lines"])

    def _complete_runs(self) -> set[str]:
        return set(map(content_id, self.db.sql("SELECT run, recipe FROM runs WHERE complete").fetchall()))

    def finding(self, what: str, ours: str, source: str) -> None:
        """Add a headline result, beside what the source found."""
        self._findings.append({"what": what, "ours": ours, "source": source})

    def section(self, title: str, text: str, lines: list[Line], code: str, figure: Figure | None = None) -> None:
        """Add a table to the report, with the SQL or call that made it."""
        png = as_png(figure)
        self._sections.append(
            {"title": title, "text": text, "lines": json_ready(lines), "code": code.strip(), "png": png}
        )


def with_interval(line: Line, name: str, form: str = ".2f") -> str:
    """A number as text, with its interval if it has one."""
    value, low, high = (line.get(name + end) for end in ESTIMATE_SUFFIXES)
    if value is None:
        return "none"
    return f"{value:{form}}" if low is None else f"{value:{form}} ({low:{form}} to {high:{form}})"


def only_line(lines: list[Line], **key: Any) -> Line:
    (line,) = lines_with(lines, **key)
    return line


def lines_with(lines: list[Line], **key: Any) -> list[Line]:
    return [line for line in lines if key.items() <= line.items()]


def mean_sql(value: str, name: str) -> str:
    """SQL for a mean and its normal 95% interval."""
    half = f"1.96 * stddev_samp({value}) / sqrt(count({value}))"
    return f"avg({value}) AS {name},\n    {name} - {half} AS {name}_low, 2 * {name} - {name}_low AS {name}_high"
