"""Scoring a fitted probe on one group of rows, for one line of a report."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb.probes import curves
from actdb.probes.labels import LabelledRows
from actdb.probes.metrics import Scored
from actdb.probes.reading import Reader
from actdb.probes.solvers.examples import Examples
from actdb.probes.tables import Line, interval_columns
from actdb.probes.thresholds import Thresholds
from actdb.probes.validation import FoldModels
from actdb.query.scan.handles import HANDLE_TYPE
from actdb.query.select.stretches import Stretches


@dataclass(frozen=True)
class Judged:
    line: Line
    tables: dict[str, pa.Table] = field(default_factory=dict)  # those of curves.py, by name
    n_predictions: int = 0
    predict: Callable[[], pa.Table] | None = None  # reads the rows again, since their predictions may be many


def judge(
    fitted: FoldModels, thresholds: Thresholds | None, examples: Examples, labelled: LabelledRows, reader: Reader
) -> Judged:
    held_out, classes = fitted.predict(examples, labelled.units), fitted.classes
    own_thresholds = None if thresholds is None else thresholds.values[:, 0]
    predict = partial(_predictions, fitted, own_thresholds, labelled, replace(reader, ray=None))
    if classes is None:
        return Judged({**interval_columns("r2", held_out.main_score()), "baseline": 0.0}, {}, len(examples), predict)
    predictions, levels = held_out.ranked(reader.options.fpr)
    hits = predictions.count(len(classes), levels)
    line: Line = predictions.report(hits, reader.options.fpr)
    tables = {"confusion": curves.confusion(hits.confusion, classes)}
    control_scores = np.empty(0)
    if thresholds:
        line |= predictions.at_thresholds(hits, thresholds.values)
        control_scores = np.sort(thresholds.control_scores[np.unique(held_out.rows.cell_of_unit)], axis=None)
    if len(classes) == 2:
        assert hits.ranks
        tables["roc"] = curves.roc(hits.ranks, control_scores)
        tables["distributions"] = curves.distributions(hits.ranks, control_scores)
    return Judged(line, tables, len(examples), predict)


def describe_threshold(classes: NDArray | None, thresholds: Thresholds | None) -> Line:
    """Which class a probe of two detects, and above which score: that of the model from all rows."""
    line: Line = {}
    if thresholds:
        line["threshold"] = float(thresholds.values[-1, 0])
    if thresholds and thresholds.control_scores.size:
        line["n_control"] = thresholds.control_scores.shape[1]
    if classes is not None and len(classes) == 2:
        line["positive"] = classes.tolist()[1]
    return line


def _predictions(fitted: FoldModels, thresholds: NDArray | None, labelled: LabelledRows, reader: Reader) -> pa.Table:
    """A line for each row or example, whose `act` is its row or its first."""
    classes = fitted.classes
    pieces: list[Scored] = list(fitted.predict(reader.examples(labelled, classes), labelled.units).scored())
    folds, truth, predicted, scores = (
        np.concatenate([getattr(piece, name) for piece in pieces]) for name in ("folds", "truth", "predicted", "scores")
    )
    if reader.options.pooling:
        examples = reader.example_rows(labelled.with_targets(classes, reader.options.label), labelled)
        handles = examples.handles(examples.starts)
    else:
        handles = Stretches.joined(piece.stretches for piece in pieces).handles(labelled.stored_arrays)
    columns = {"act": pa.StructArray.from_arrays([handles.arrays, handles.rows], fields=list(HANDLE_TYPE))}
    if classes is None:
        columns |= {"label": truth, "predicted": predicted}
    else:
        names = pa.array(classes.tolist())
        own = scores[:, 0] if len(classes) == 2 else scores.max(axis=1)
        columns |= {"label": names.take(truth), "predicted": names.take(predicted), "score": own.astype(np.float64)}
    if thresholds is not None:
        columns["flagged"] = scores[:, 0] > thresholds[folds]
    return pa.table(columns | {"fold": pa.array(folds, pa.int32(), mask=folds == fitted.split.folds)})
