"""What `Database.sweep` and `Database.report` return."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.reports.canvas import Canvas
from actdb.reports.display import as_text, first_score

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHOWN_LINES = 20
_PLACES = ("layer", "head", "pos", "scale", "position", "neuron", "feature")  # which an edit's text shows already
_AGREEMENT = pa.schema(
    {
        **{"run": pa.string(), "n_confirmed": pa.int64()},
        **dict.fromkeys(("correlation", "same_sign", "median_error"), pa.float64()),
    }
)


class SweepReport:
    """`table` has a line for each edit and score: its mean before and after, and the change with its interval.

    A sweep by gradient adds `estimate`, and its `change` is NULL unless that edit was confirmed. One that patches adds
    `recovered`, the share of the gap to the donor's score that the change closes.
    """

    _tokens: Mapping[int, str] = {}  # for a report that an earlier release pickled

    def __init__(self, table: pa.Table, tokens: Mapping[int, str] | None = None) -> None:
        self.table: pa.Table = table
        self._tokens = tokens or {}

    @property
    def agreement(self) -> pa.Table:
        """For each run, how the confirmed estimates compare with their changes. The error is relative to the change."""
        lines = []
        confirmed = self.table.filter(pc.field("change").is_valid()) if self._is_estimated else self.table[:0]
        for run in confirmed["run"].unique():
            own = confirmed.filter(pc.field("run") == run)
            estimate, change = own["estimate"].to_numpy(), own["change"].to_numpy()
            correlation = (
                np.corrcoef(estimate, change)[0, 1] if len(own) > 2 and estimate.std() and change.std() else None
            )
            errors = np.abs(estimate - change) / np.abs(change).clip(np.finfo(np.float32).tiny)
            values = (
                run.as_py(),
                len(own),
                correlation,
                np.mean(np.sign(estimate) == np.sign(change)),
                np.median(errors),
            )
            lines.append(dict(zip(_AGREEMENT.names, values, strict=True)))
        return pa.Table.from_pylist(lines, _AGREEMENT)

    @property
    def _is_estimated(self) -> bool:
        return "estimate" in self.table.column_names

    def __repr__(self) -> str:
        lines, column = first_score(self.table), "estimate" if self._is_estimated else "change"
        top = lines.take(pc.array_sort_indices(pc.abs(lines[column]), "descending")[:_SHOWN_LINES])
        names = [name for name in top.column_names if name not in _PLACES]
        parts = [f"The {len(top)} largest {column}s, of {len(lines):,}:"] if len(top) < len(lines) else []
        if self._is_estimated:
            names = ["run", "edit", "name", "n_prompts", "before", "estimate", "change", "recovered"]
        parts.append(as_text(top.select([name for name in names if name in top.column_names])))
        if len(agreement := self.agreement):
            parts += ["Estimates are by gradient. Where there is a change, it was measured:", as_text(agreement)]
        elif self._is_estimated and len(top):
            parts.append(
                f"These are estimates by gradient. With {option('confirm', 10)}, a complete sweep measures the largest."
            )
        if "recovered" in names and "recovered" in top.column_names and 0 < len(top) == top["recovered"].null_count:
            parts.append(
                f"`recovered` needs a measured change, and a donor with the same {option('score')} completions."
            )
        return "\n".join(parts)

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> "Figure":
        """A map by layer and head or position; the largest neurons or features; otherwise points with intervals.

        `ax` is Matplotlib's Axes to draw in, or a list with one for each panel.
        """
        from actdb.reports.sweep_plots import sweep_figure

        lines = first_score(self.table).to_pylist()
        if not lines:
            raise Error(
                "The sweep has no results to plot yet. "
                f"When all shards are done, run it again without {option('shard')}."
            )
        return sweep_figure(lines, dict(self._tokens), Canvas(path, ax))
