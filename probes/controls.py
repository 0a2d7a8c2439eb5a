"""Controls: what a probe scores without the thing that it is meant to read."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, notify
from actdb.probes.folds import Split, fit
from actdb.probes.metrics import Estimate, spelled
from actdb.probes.options import ProbeOptions, as_names
from actdb.probes.samples import Sample, numbers
from actdb.probes.solvers.features import Features
from actdb.probes.solvers.problem import Problem, Scorer, Targets
from actdb.probes.validation import Fitted, pose
from actdb.store.format.columns import kind_of


def run_controls(problem: Problem, fitted: Fitted, sample: Sample, options: ProbeOptions) -> dict[str, float | None]:
    columns: dict[str, float | None] = {}
    if options.permutations:
        observed = _score(fitted.predict(problem.features, problem.targets, sample).main_score())
        scores = _shuffled_scores(problem, sample, options)
        columns |= {
            "shuffled": scores.mean(),
            "p_value": (1 + (scores >= observed).sum()) / (1 + len(scores)),
        }
    if options.statistics:
        values = np.column_stack([numbers(name, sample.columns[name]) for name in as_names(options.statistics)])
        features = Features.given(values, problem.features.device, problem.features.memory)
        alone = replace(problem, features=features, options=replace(options, standardize=True))
        columns |= spelled("statistics_only", _held_out(alone, fitted.split, sample))
    if options.balance:
        columns |= _balancing(problem, fitted, sample, options)
    return columns


def _score(estimate: Estimate | None) -> float:
    return estimate[0] if estimate else 0.0


def _held_out(problem: Problem, split: Split, sample: Sample) -> Estimate | None:
    return Fitted.on(problem, split, final=False).predict(problem.features, problem.targets, sample).main_score()


def _shuffled_scores(problem: Problem, sample: Sample, options: ProbeOptions) -> NDArray:
    random, scores = np.random.default_rng([options.seed, 1]), []
    for _ in range(options.permutations):
        targets = Targets(shuffled(problem.targets.values, sample.unit_of_row, random), problem.targets.classes)
        scores.append(_score(_held_out(*pose(problem.features, targets, sample, options), sample)))
    return np.array(scores)


def shuffled(values: NDArray, units: NDArray, random: np.random.Generator) -> NDArray:
    """Units that have one label swap labels, and labels that vary in a unit are shuffled within it."""
    of_unit = np.empty(units.max() + 1, values.dtype)
    of_unit[units] = values
    mixed = np.bincount(units, of_unit[units] != values) > 0
    of_unit[~mixed] = random.permutation(of_unit[~mixed])
    out: NDArray = of_unit[units]
    rows = np.flatnonzero(mixed[units])
    out[rows[np.argsort(units[rows], kind="stable")]] = values[
        rows[np.lexsort((random.random(len(rows)), units[rows]))]
    ]
    return out


def _balancing(problem: Problem, fitted: Fitted, sample: Sample, options: ProbeOptions) -> dict[str, float | None]:
    """Train each fold on rows whose statistics say nothing of the class, and on as many random rows."""
    if problem.targets.classes is None:
        raise Error("balance equalises classes, and this is a regression. Use statistics instead.")
    random = np.random.default_rng([options.seed, 2])
    matched: list[Scorer] = []
    subsampled: list[Scorer] = []
    sizes = []
    for training in fitted.split.trainings:
        rows = problem.rows(training)
        bins = [_bins(name, sample.columns[name].take(rows), options.bins) for name in as_names(options.balance)]
        codes = problem.targets.values[rows]
        kept = equal_in_each_bin(np.unique(np.column_stack(bins), axis=0, return_inverse=True)[1], codes, random)
        if not len(kept):
            notify(
                "No bin of the balance expressions holds every class, so they alone decide the label, and matched "
                "is NULL. Use fewer bins or expressions."
            )
            return {"n_matched": 0, **spelled("matched", None), **spelled("subsampled", None)}
        # As many of each class too, so that the two differ only in what the statistics tell.
        per_class = len(kept) // problem.targets.n_classes
        anywhere = np.flatnonzero(_ranks(codes, random) < per_class)
        for models, chosen in ((matched, rows[kept]), (subsampled, rows[anywhere])):
            subset = Problem(
                problem.features.subset(chosen),
                problem.targets[chosen],
                problem.cells[chosen],
                problem.n_cells,
                options,
            )
            models.append(fit(subset, [training])[0][0])
        sizes.append(len(kept))
    columns: dict[str, float | None] = {"n_matched": round(np.mean(sizes))}
    for name, models in (("matched", matched), ("subsampled", subsampled)):
        columns |= spelled(
            name,
            replace(fitted, models=models).predict(problem.features, problem.targets, sample).main_score(),
        )
    return columns


def _bins(name: str, column: pa.ChunkedArray, n_bins: int) -> NDArray:
    """Bins of equal counts, or one for each value when the values are few or are not numbers."""
    distinct = pc.unique(column)
    if len(distinct) <= n_bins or kind_of(column.type) not in ("integer", "float"):
        return np.asarray(pc.index_in(column, distinct).to_numpy())
    values = numbers(name, column)
    return np.quantile(values, np.arange(1, n_bins) / n_bins).searchsorted(values)


def equal_in_each_bin(bins: NDArray, codes: NDArray, random: np.random.Generator) -> NDArray:
    """The places of rows that leave every class equally common in every bin."""
    n_classes = codes.max() + 1
    strata = bins * n_classes + codes
    fewest = np.bincount(strata, minlength=(bins.max() + 1) * n_classes).reshape(-1, n_classes).min(axis=1)
    return np.flatnonzero(_ranks(strata, random) < fewest[bins])


def _ranks(strata: NDArray, random: np.random.Generator) -> NDArray:
    """Number each stratum's rows from 0, in a random order."""
    order = np.lexsort((random.random(len(strata)), strata))
    ranks = np.empty(len(strata), np.int64)
    ranks[order] = np.arange(len(strata)) - strata[order].searchsorted(strata[order])
    return ranks
