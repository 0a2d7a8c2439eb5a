"""What a report shows of one probe's held-out scores: their confusion matrix, ROC curve and distributions."""

import numpy as np
import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb.probes.ranks import Ranks

_N_POINTS = 64  # of a curve, spread in each of three ways
_N_BINS = 40


def confusion(counts: NDArray, classes: NDArray) -> pa.Table:
    """A line for each pair that occurs. `counts` is [true class, predicted class]."""
    true, predicted = counts.nonzero()
    names = pa.array(classes.tolist())
    return pa.table({"label": names.take(true), "predicted": names.take(predicted), "n": counts[true, predicted]})


def roc(ranks: Ranks, control_scores: NDArray) -> pa.Table:
    """The shares of the negatives, the positives and the control examples that score above each threshold."""
    levels, counts = ranks.over_folds
    n_above = counts.sum(axis=0) - counts.cumsum(axis=0)
    rates = n_above / counts.sum(axis=0).clip(1)
    # A monitor works at few false positives, so the points are dense there.
    even, low = np.linspace(0, 1, _N_POINTS), np.geomspace(1 / max(counts[:, 0].sum(), 1), 1, _N_POINTS)
    places = [(-rates[:, side]).searchsorted(-wanted) for side, wanted in ((0, even), (0, low), (1, even))]
    kept = np.unique(np.concatenate(places).clip(max=len(levels) - 1))
    thresholds, rates = np.append(-np.inf, levels[kept]), np.vstack([[1, 1], rates[kept]])
    n_control = len(control_scores)
    control_rate = 1 - control_scores.searchsorted(thresholds, "right") / max(n_control, 1)
    columns = {"false_positive_rate": rates[:, 0], "recall": rates[:, 1], "control_rate": control_rate}
    sizes = (*counts.sum(axis=0), n_control)
    known = {
        name: pa.array(values, mask=np.full(len(values), not size))
        for (name, values), size in zip(columns.items(), sizes, strict=True)
    }
    return pa.table({"threshold": thresholds, **known})


def distributions(ranks: Ranks, control_scores: NDArray) -> pa.Table:
    """The shares of the negatives, the positives and the control examples whose scores lie in each bin."""
    levels, counts = ranks.over_folds
    is_used = np.isfinite(levels) & counts.any(axis=1)
    edges = np.histogram_bin_edges(np.append(levels[is_used], control_scores).astype(np.float64), _N_BINS)
    sizes = [np.histogram(levels.clip(edges[0], edges[-1]), edges, weights=side)[0] for side in counts.T]
    sizes.append(np.histogram(control_scores, edges)[0])
    shares = {
        name: pa.array(own / own.sum()) if own.any() else pa.nulls(_N_BINS, pa.float64())
        for name, own in zip(("negative", "positive", "control"), sizes, strict=True)
    }
    return pa.table({"score_from": edges[:-1], "score_to": edges[1:], **shares})
