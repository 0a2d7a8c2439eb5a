"""A study's folder: its store, the steps that it has finished, and its report."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jinja2
import pyarrow as pa
from matplotlib.figure import Figure

import actdb
from actdb._util.errors import Error
from actdb.analyses.training import Training
from actdb.reports.display import cell, plain
from actdb.store.files import content_id, list_names, read_json, replacing, write_json, writing_to
from actdb.studies.options import StudyOptions
from actdb.studies.tuning import tune

Line = dict[str, Any]


class Study:
    def __init__(self, name: str, out: Path, options: StudyOptions) -> None:
        self.out, self.options, self.db = out, options, actdb.open(out / "store")
        settings = {key: value for key, value in asdict(options).items() if key not in ("device", "progress")}
        self._settings = plain({"study": name, **settings})
        self._findings: list[Line] = []
        self._sections: list[Line] = []

    def run(self, script: Any) -> Line:
        """`script` is a module with a TITLE, a SOURCE and `run(study, options)`."""
        self._claim()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", actdb.Notice)
            script.run(self, self.options)
        results = {
            "title": script.TITLE,
            "source": script.SOURCE,
            "settings": self._settings,
            "findings": self._findings,
            "notices": list(dict.fromkeys(str(one.message) for one in caught if one.category is actdb.Notice)),
        }
        environment = jinja2.Environment(loader=jinja2.PackageLoader("actdb.studies", ""), autoescape=True)
        page = environment.get_template("report.html").render(results, sections=self._sections, cell=cell)
        results["tables"] = {section["title"]: section["lines"] for section in self._sections}
        with writing_to(self.out), replacing(self.out / "report.html") as temporary:
            temporary.write_text(page, encoding="utf-8")
            write_json(self.out / "results.json", results)
        return results

    def _claim(self) -> None:
        """Settings may change until there is something that was made under them."""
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
    def where(self) -> Line:
        """The options that say how to run, and change no result."""
        return {"device": self.options.device, "progress": self.options.progress}

    def ingest(self, prompts: Any, model: Any, run: str, **options: Any) -> None:
        self.db.ingest(prompts, model, run=run, dtype=self.options.dtype, **self.where, **options)

    def sweep(self, prompts: Any, model: Any, run: str, **options: Any) -> None:
        self.db.sweep(prompts, model, run=run, dtype=self.options.dtype, **self.where, **options)

    def tune(self, start: Any, texts: list[str], name: str, training: Training) -> Path:
        training = replace(training, seed=self.options.seed, bfloat16=True)
        with writing_to(self.out):
            return tune(start, texts, self.out / "checkpoints" / name, training, **self.where)

    def sql(self, query: str) -> list[Line]:
        return list(plain(self.db.sql(query).to_arrow_table().to_pylist()))

    def call(self, method: str, *args: Any, part: str = "table", **options: Any) -> tuple[list[Line], str]:
        """The lines of a method's report, computed once, and the call as code."""
        shown = [*map(repr, args), *(f"{key}={value!r}" for key, value in plain(options).items())]
        code = f"db.{method}({', '.join(shown)}).{part}"
        options |= {"device": self.options.device} if method in ("analyze", "probe") else {}
        options |= self.where if args[0] == "contextualization" else {}
        return self.once(code, lambda: getattr(getattr(self.db, method)(*args, **options), part)), code

    def once(self, key: str, compute: Callable[[], pa.Table]) -> list[Line]:
        """A step stands until a run that it may have read is removed or made otherwise."""
        path = self.out / "steps" / f"{content_id(key)}.json"
        if not path.exists() or not self._runs().issuperset(read_json(path)["runs"]):
            lines = plain(compute().to_pylist())
            with writing_to(self.out):
                path.parent.mkdir(exist_ok=True)
                write_json(path, {"lines": lines, "runs": sorted(self._runs())})
        return list(read_json(path)["lines"])

    def _runs(self) -> set[str]:
        return set(map(content_id, self.db.sql("SELECT run, recipe FROM runs WHERE complete").fetchall()))

    def finding(self, what: str, ours: str, source: str) -> None:
        self._findings.append({"what": what, "ours": ours, "source": source})

    def section(self, title: str, text: str, lines: list[Line], code: str, figure: Figure | None = None) -> None:
        picture = io.BytesIO()
        if figure:
            figure.savefig(picture, format="png", dpi=130)
        png = base64.b64encode(picture.getvalue()).decode()
        self._sections.append({"title": title, "text": text, "lines": plain(lines), "code": code.strip(), "png": png})


def shown(line: Line, name: str, form: str = ".2f") -> str:
    """A figure, with its interval if it has one."""
    value, low, high = (line.get(name + end) for end in ("", "_low", "_high"))
    return "none" if value is None else f"{value:{form}}" + ("" if low is None else f" ({low:{form}} to {high:{form}})")


def one(lines: list[Line], **key: Any) -> Line:
    (line,) = some(lines, **key)
    return line


def some(lines: list[Line], **key: Any) -> list[Line]:
    return [line for line in lines if key.items() <= line.items()]


def interval(value: str, name: str) -> str:
    """SQL for a mean and its normal 95% interval."""
    half = f"1.96 * stddev_samp({value}) / sqrt(count({value}))"
    return f"avg({value}) AS {name},\n    {name} - {half} AS {name}_low, 2 * {name} - {name}_low AS {name}_high"
