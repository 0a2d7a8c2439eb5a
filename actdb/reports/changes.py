"""What `Database.compare` returns."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.errors import Error, collecting_notices, notify
from actdb._util.spelling import option
from actdb.reports.canvas import Canvas
from actdb.reports.display import as_text, first_score

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from actdb.analyses.ends import EndsFinder
    from actdb.analyses.options import HeadOptions
    from actdb.analyses.predictions import PredictionResults
    from actdb.query.compare.runs import CompareResults
    from actdb.reports.page import Page


class CompareReport:
    """`table` has a line for each run, site, layer and group, and `scores` for each run, group and score.

    `prompts` and `tokens` list those that moved most. `predictions`, `changed_prompts`, `changed_tokens` and `page`
    may need the models' heads, so they are worked out when first asked for, from the store, which must still be open.
    """

    def __init__(self, results: "CompareResults", head_options: "HeadOptions") -> None:
        self.table: pa.Table = results.table
        self.scores: pa.Table = results.scores
        self.prompts: pa.Table = results.prompts
        self.tokens: pa.Table = results.tokens
        self._by = results.comparison.by
        self._source: tuple[CompareResults, HeadOptions] | None = results, head_options
        self._found: PredictionResults | None = None
        self._notices: list[str] = []  # of the predictions

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the tables that are known, and no way into the store."""
        return vars(self) | {"_source": None}

    @property
    def predictions(self) -> pa.Table:
        """For each run and group: KL between the next-token distributions, the losses, and `top_changed`."""
        return self._predicted().table

    @property
    def changed_prompts(self) -> pa.Table:
        """For each run, the prompts with the largest mean KL or, where that is unknown, change in loss."""
        return self._predicted().prompts

    @property
    def changed_tokens(self) -> pa.Table:
        """The same for single tokens, with the likeliest next token before and after."""
        return self._predicted().tokens

    def __repr__(self) -> str:
        """The lists are shown for the last run alone."""
        found = self._predicted() if self._has_only_predictions and self._source else self._found
        tables = [self.table, self.scores, *([found.table] if found else [])]
        parts = [as_text(_without_null_columns(table)) for table in tables if len(table)]
        lists = {"prompts that moved": self.prompts, "tokens that moved": self.tokens}
        if found:
            lists |= {"prompts whose predictions changed": found.prompts, "predictions that changed": found.tokens}
        for title, table in lists.items():
            if len(table):
                last = table.filter(pc.field("run") == table["run"][-1])
                parts.append(f"The {title} most:\n{as_text(_without_null_columns(last))}")
        return "\n\n".join(parts)

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> "Figure":
        """Each measure by layer; or by step, if the runs are a timeline. `ax` is Matplotlib's Axes, or one a panel."""
        from actdb.reports.change_plots import drift_curves, prediction_curves

        if self._has_only_predictions:
            return prediction_curves(self.predictions.to_pylist(), self._by, Canvas(path, ax))
        return drift_curves(self.table.to_pylist(), first_score(self.scores).to_pylist(), self._by, Canvas(path, ax))

    def page(self, *, probe: str | None = None, group: str | None = None) -> "Page":
        """The whole comparison as one self-contained page, with the differences read as tokens.

        With `probe`, a label, it also shows probes for that over the runs. `group` is as in `Database.probe`.
        """
        from actdb.reports.comparison.page import as_page, main_sections
        from actdb.reports.comparison.probes import probe_sections
        from actdb.reports.comparison.section import Material

        if group is not None and probe is None:
            raise Error(f"{option('group')} is for probes. Name their label with {option('probe')}.")
        results, finder = self._open()[0], self._new_finder()
        with _passing_on_notices() as notices:
            # The probes come first, so that a mistaken label is refused at once.
            probes = [] if probe is None else probe_sections(results.comparison, probe, group)
        material = Material(results, self._predicted(finder))
        with _passing_on_notices() as later:
            sections = main_sections(material, finder)
        return as_page(material, [*sections, *probes], [*self._notices, *later, *notices])

    @property
    def _has_only_predictions(self) -> bool:
        return not len(self.table) and not len(self.scores)

    def _open(self) -> "tuple[CompareResults, HeadOptions]":
        if not self._source:
            raise Error("This report is a copy, and cannot read the store. Ask the original, or compare again.")
        self._source[0].comparison.session.check_open()
        return self._source

    def _new_finder(self) -> "EndsFinder":
        """It is not kept, since it holds a head."""
        from actdb.analyses.ends import EndsFinder

        results, options = self._open()
        return EndsFinder(results.comparison.snapshot.runs, options)

    def _predicted(self, finder: "EndsFinder | None" = None) -> "PredictionResults":
        from actdb.analyses.predictions import compare_predictions

        if self._found is None:
            with _passing_on_notices() as self._notices:
                self._found = compare_predictions(self._open()[0].comparison, finder or self._new_finder())
        return self._found


@contextmanager
def _passing_on_notices() -> Iterator[list[str]]:
    """Keep them for the page, and give each once."""
    with collecting_notices() as notices:
        yield notices
    for text in dict.fromkeys(notices):
        notify(text)


def _without_null_columns(table: pa.Table) -> pa.Table:
    return table.select([i for i, column in enumerate(table.columns) if column.null_count < len(table)])


def __getattr__(name: str) -> Any:
    """A pickled report of an earlier release looks for its class here."""
    if name == "SweepReport":
        return import_module("actdb.reports.sweeps").SweepReport
    raise AttributeError(name)
