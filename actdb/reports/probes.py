"""What `Database.probe` and `Database.centroids` return."""

import os
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.reports.canvas import Canvas
from actdb.reports.display import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from actdb.probes.centroids import CentroidResults
    from actdb.probes.results import ProbeResults

_CONTROLS = {
    "shuffled": "shuffled labels",
    "statistics_only": "statistics alone",
    "matched": "balanced on statistics",
    "subsampled": "as many random rows",
    "control_task": "control task",
}
_MAIN_SCORES = ("accuracy", "r2")
_FIT_COLUMNS = ("converged", "C", "alpha", "shrinkage")  # printed only if they vary, or no probe converged


class ProbeReport:
    """`table` has a line for each probe, and `probes` has the estimators in the same order.

    `confusion` counts each probe's held-out predictions. For two classes, `roc` has its curve, and `distributions` the
    share of each class, and of the control, in each bin of score.
    """

    def __init__(self, results: "ProbeResults") -> None:
        self.table: pa.Table = results.table
        self.probes: list[Any] = results.probes
        self.confusion: pa.Table = results.part("confusion")
        self.roc: pa.Table = results.part("roc")
        self.distributions: pa.Table = results.part("distributions")
        self._keys, self._tested_by = list(results.keys), results.tested_by
        self._results: ProbeResults | None = results
        self._predictions: pa.Table | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the tables that are known, and no way into the store."""
        return vars(self) | {"_results": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_by" in state:  # pickled by an early release
            keys = [*state["_by"], *(f"test_{name}" for name in state["_tested_by"])]
            state = state | {"_keys": keys, "_results": None, "_predictions": None}
        vars(self).update(state)

    @property
    def predictions(self) -> pa.Table:
        """Each held-out prediction beside its label and its prompt. It is read from the store when first asked for."""
        if self._predictions is None:
            if not self._results:
                raise Error("This report is a copy, and cannot read the store. Ask the original, or probe again.")
            self._predictions = self._results.predictions()
        return self._predictions

    def __repr__(self) -> str:
        """The main columns of the table."""
        keys = self._keys
        columns = {name: self.table[name] for name in keys}
        for name in self.table.column_names[len(keys) :]:
            values = self.table[name].to_pylist()
            uninformative = name in _FIT_COLUMNS and len(set(values)) == 1 and values[0] is not False
            if name in (*_MAIN_SCORES, "recall"):
                ends = zip(
                    values,
                    self.table[f"{name}_low"].to_pylist(),
                    self.table[f"{name}_high"].to_pylist(),
                    strict=True,
                )
                columns[f"{name} (95%)"] = [None if v is None else f"{v:.3f} ({a:.3f}-{b:.3f})" for v, a, b in ends]
            elif (
                not uninformative and not name.endswith(("_low", "_high")) and name not in ("n_groups", "recall_at_fpr")
            ):
                columns[name] = [
                    round(value, 3) if isinstance(value, float) and value > 0.001 else value for value in values
                ]
        return as_text(pa.table(columns))

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> "Figure":
        """Score by layer; a heat map if a second number varies, such as position; or the transfer matrix.

        For a single probe that has a threshold, it is `plot_roc`. `ax` is Matplotlib's Axes, or one for each panel.
        """
        from actdb.reports import plots

        if len(self.table) == 1 and "recall" in self.table.column_names:
            return self.plot_roc(path, ax=ax)
        score = next((name for name in _MAIN_SCORES if name in self.table.column_names), None)
        if score is None:
            raise Error(f"There are no scores to plot. Give a label, and not {option('folds', 0)}, which only fits.")
        lines = self.table.to_pylist()
        varying = self._varying()
        for name in self._tested_by[::-1]:
            if {name, f"test_{name}"} <= set(varying):
                panels = [other for other in varying if other not in (name, f"test_{name}")]
                return plots.heat_maps(lines, f"test_{name}", name, panels, score, Canvas(path, ax))
        numeric = [name for name in varying if pa.types.is_integer(self.table[name].type)]
        x = next((name for name in ("layer", *numeric, *varying) if name in varying), None)
        others = [name for name in varying if name != x]
        second = next((name for name in numeric if name != x), None)
        if x and second:
            return plots.heat_maps(
                lines, second, x, [other for other in others if other != second], score, Canvas(path, ax)
            )
        controls = {name: label for name, label in _CONTROLS.items() if name in self.table.column_names}
        return plots.curves(lines, x, others, {score: "probe", **controls}, Canvas(path, ax))

    def plot_roc(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> "Figure":
        """Each probe's ROC curve, and the distributions of its scores with its threshold."""
        from actdb.reports.monitor_plots import roc_and_distributions

        if not len(self.roc):
            raise Error("A ROC curve needs held-out scores of two classes, and this report has none.")
        lines, points, bins = (table.to_pylist() for table in (self.table, self.roc, self.distributions))
        return roc_and_distributions(lines, points, bins, self._varying(), Canvas(path, ax))

    def _varying(self) -> list[str]:
        return [name for name in self._keys if len(set(self.table[name].to_pylist())) > 1]


class CentroidReport:
    """`table` has a line for each centroid, `distances` for each pair, and `summary` for each `by` group.

    `axes` has each group's plane, [2, width], in the order of `summary`.
    """

    def __init__(self, results: "CentroidResults") -> None:
        self.table: pa.Table = results.table
        self.distances: pa.Table = results.distances
        self.summary: pa.Table = results.summary
        self.axes: list[NDArray] = results.axes
        self._by, self._label = results.by, results.label

    def __repr__(self) -> str:
        points = self.table.drop_columns(["centroid", "centroid_low", "centroid_high"])
        return f"{as_text(points)}\n\n{as_text(self.summary)}"

    def plot(self, path: str | os.PathLike[str] | None = None, *, ax: Any = None) -> "Figure":
        """The centroid plane of each `by` group."""
        from actdb.reports import plots

        summary = self.summary.to_pylist()
        varying = [name for name in self._by if len({line[name] for line in summary}) > 1]
        notes = [f"rank correlation {line['rank_correlation']:.2f}, p = {line['p_value']:.2g}" for line in summary]
        points = self.table.drop_columns(["centroid", "centroid_low", "centroid_high"]).to_pylist()
        return plots.planes(points, self._label, varying, notes, Canvas(path, ax))
