"""What `Database.compare` and `Database.sweep` return."""

import os
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.reports.display import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from actdb.query.compare.runs import CompareResults


_SHOWN_LINES = 20


class CompareReport:
    """`table` has a line for each run, site, layer and group, and `scores` for each run, group and score.

    `prompts` and `tokens` list those that moved most.
    """

    def __init__(self, results: "CompareResults") -> None:
        self.table: pa.Table = results.table
        self.scores: pa.Table = results.scores
        self.prompts: pa.Table = results.prompts
        self.tokens: pa.Table = results.tokens
        self._by = results.by

    def __repr__(self) -> str:
        """The lists are shown for the last run alone."""
        parts = [as_text(_without_null_columns(table)) for table in (self.table, self.scores) if len(table)]
        for title, table in (("prompts", self.prompts), ("tokens", self.tokens)):
            if len(table):
                last = table.filter(pc.field("run") == table["run"][-1])
                parts.append(f"The {title} that moved most:\n{as_text(_without_null_columns(last))}")
        return "\n\n".join(parts)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Each measure by layer; or by step, if the runs are a timeline."""
        from actdb.reports.change_plots import drift_curves

        return drift_curves(self.table.to_pylist(), _first_score(self.scores).to_pylist(), self._by, path)


class SweepReport:
    """`table` has a line for each edit and score: its mean before and after, and the change with its interval."""

    def __init__(self, table: pa.Table) -> None:
        self.table: pa.Table = table

    def __repr__(self) -> str:
        lines = _first_score(self.table)
        top = lines.take(pc.array_sort_indices(pc.abs(lines["change"]), "descending")[:_SHOWN_LINES])
        title = f"The {len(top)} largest changes, of {len(lines):,}:\n" if len(top) < len(lines) else ""
        return title + as_text(top.drop_columns(["layer", "head", "pos"]))

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A heat map of the change by layer and head or position; for layers and sets, points with intervals."""
        from actdb.reports.change_plots import effect_maps, effect_points

        lines = _first_score(self.table).to_pylist()
        if not lines:
            raise Error(
                "The sweep has no results to plot yet. "
                f"When all shards are done, run it again without {option('shard')}."
            )
        across = next((name for name in ("head", "pos") if not self.table[name].null_count), None)
        return effect_maps(lines, across, path) if across else effect_points(lines, path)


def _first_score(scores: pa.Table) -> pa.Table:
    return scores.filter(pc.field("name") == scores["name"][0]) if len(scores) else scores


def _without_null_columns(table: pa.Table) -> pa.Table:
    return table.select([i for i, column in enumerate(table.columns) if column.null_count < len(table)])
