"""A section of the page, and what sections are made from."""

from collections import defaultdict
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from actdb.analyses.predictions import PredictionResults
from actdb.probes.tables import Line
from actdb.query.compare.comparison import Comparison
from actdb.query.compare.runs import CompareResults
from actdb.reports.display import tidied
from actdb.reports.page import Legend
from actdb.store.format.records import Run

_MOST_LINES = 400


@dataclass(frozen=True)
class Material:
    results: CompareResults
    predictions: PredictionResults

    @property
    def comparison(self) -> Comparison:
        return self.results.comparison

    @property
    def last(self) -> Run:
        return self.comparison.last

    def of_last(self, table: pa.Table) -> list[Line]:
        """The lines of the last run, without the columns that name it."""
        own = table.filter(pc.field("run") == self.last.name)
        return list(own.drop_columns(self.comparison.run_keys.column_names).to_pylist())


@dataclass
class Section:
    title: str
    text: str
    lines: list[Line]
    code: str
    png: str = ""
    finding: str = ""  # one sentence for the top of the page
    prompts: list[Line] = field(default_factory=list)  # each with a `caption` and coloured `pieces`
    legend: Legend = field(default_factory=list)

    def __post_init__(self) -> None:
        if len(self.lines) > _MOST_LINES:
            self.text += f" The table has the last {_MOST_LINES} of {len(self.lines):,} lines."
        self.lines = tidied(self.lines[-_MOST_LINES:])


def key_of(line: Line, names: list[str]) -> str:
    return repr([line[name] for name in names])  # a value may be a list, or NaN


def _weighted(lines: list[Line], name: str, weight: str) -> float | None:
    known = [line for line in lines if line[name] is not None]
    total = sum(line[weight] for line in known)
    return sum(line[name] * line[weight] for line in known) / total if total else None


def pooled(lines: list[Line], keys: list[str]) -> list[Line]:
    """Lines of drift, joined by some of their keys. Only the measures that are means over rows can be joined."""
    groups = defaultdict(list)
    for line in lines:
        groups[key_of(line, keys)].append(line)
    return [
        {key: members[0][key] for key in keys}
        | {name: _weighted(members, name, "n_rows") for name in ("cosine", "relative_distance")}
        | {"centroid_shift": None, "cka": None}
        for members in groups.values()
    ]


def most_moved(lines: list[Line]) -> Line | None:
    """The site and layer of one run's lines of drift, with its relative distance."""
    moved = [line for line in pooled(lines, ["site", "layer"]) if line["relative_distance"]]
    return max(moved, key=lambda line: line["relative_distance"], default=None)
