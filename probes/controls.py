"""Controls: what a probe scores without the thing that it is meant to read."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.probes.folds import Split, fit
from actdb.probes.labels import LabelledRows, as_numbers
from actdb.probes.options import ProbeOptions, as_names
from actdb.probes.solvers.features import Features
from actdb.probes.solvers.problem import Predictor, Problem, Targets
from actdb.probes.tables import Estimate, interval_columns
from actdb.probes.validation import FoldModels, make_problem
from actdb.store.format.columns import kind_of


def run_controls(
    problem: Problem, fitted: FoldModels, labelled: LabelledRows, options: ProbeOptions
) -> dict[str, float | None]:
    """The result columns of the controls that the options ask for."""
    columns: dict[str, float | None] = {}
    if options.permutations:
        observed = _score(fitted.predict(problem.features, problem.targets, labelled).main_score())
        scores = _shuffled_scores(problem, labelled, options)
        columns |= {
            "shuffled": scores.mean(),
            "p_value": (1 + (scores >= observed).sum()) / (1 + len(scores)),
        }
    if options.statistics:
        values = np.column_stack([as_numbers(name, labelled.columns[name]) for name in as_names(options.statistics)])
        features = Features.given(values, problem.features.device, problem.features.memory)
        alone = replace(problem, features=features, options=replace(options, standardize=True))
        columns |= interval_columns("statistics_only", _held_out(alone, fitted.split, labelled))
    if options.balance:
        columns |= _balancing(problem, fitted, labelled, options)
    return columns


def _score(estimate: Estimate | None) -> float:
    return estimate[0] if estimate else 0.0


def _held_out(problem: Problem, split: Split, labelled: LabelledRows) -> Estimate | None:
    """The cross-validated accuracy or R2."""
    return FoldModels.on(problem, split, final=False).predict(problem.features, problem.targets, labelled).main_score()


def _shuffled_scores(problem: Problem, labelled: LabelledRows, options: ProbeOptions) -> NDArray:
    random = np.random.default_rng([options.seed, 1])  # a stream apart from those of the folds and of balancing
    scores = []
    for _ in range(options.permutations):
        targets = Targets(shuffled(problem.targets.values, labelled.unit_of_row, random), problem.targets.classes)
        shuffled_problem, split = make_problem(problem.features, targets, labelled, options)
        scores.append(_score(_held_out(shuffled_problem, split, labelled)))
    return np.array(scores)


def shuffled(values: NDArray, units: NDArray, random: np.random.Generator) -> NDArray:
    """Units that have one label swap labels, and labels that vary in a unit are shuffled within it."""
    of_unit = np.empty(units.max() + 1, values.dtype)
    of_unit[units] = values
    mixed = np.bincount(units, of_unit[units] != values) > 0
    of_unit[~mixed] = random.permutation(of_unit[~mixed])
    out: NDArray = of_unit[units]
    rows = np.flatnonzero(mixed[units])
    in_order = rows[np.argsort(units[rows], kind="stable")]
    at_random = rows[np.lexsort((random.random(len(rows)), units[rows]))]  # by unit too, so the two line up
    out[in_order] = values[at_random]
    return out


def _balancing(
    problem: Problem, fitted: FoldModels, labelled: LabelledRows, options: ProbeOptions
) -> dict[str, float | None]:
    """Train each fold on rows whose statistics say nothing of the class, and on as many random rows."""
    if problem.targets.classes is None:
        raise Error(
            f"{option('balance')} equalises classes, and this is a regression. Use {option('statistics')} instead."
        )
    random = np.random.default_rng([options.seed, 2])
    matched: list[Predictor] = []
    subsampled: list[Predictor] = []
    sizes = []
    for training in fitted.split.trainings:
        rows = problem.rows(training)
        bins = [_bins(name, labelled.columns[name].take(rows), options.bins) for name in as_names(options.balance)]
        codes = problem.targets.values[rows]
        _, joint_bins = np.unique(np.column_stack(bins), axis=0, return_inverse=True)
        kept = equal_in_each_bin(joint_bins, codes, random)
        if not len(kept):
            notify(
                "No bin of the balance expressions holds every class, so they alone decide the label, and matched "
                "is NULL. Use fewer bins or expressions."
            )
            return {"n_matched": 0, **interval_columns("matched", None), **interval_columns("subsampled", None)}
        # The random rows have equal classes too, so that the two sets differ only in what the statistics tell.
        per_class = len(kept) // problem.targets.n_classes
        drawn = np.flatnonzero(_ranks(codes, random) < per_class)
        for models, chosen in ((matched, rows[kept]), (subsampled, rows[drawn])):
            subset = Problem(
                problem.features.subset(chosen),
                problem.targets[chosen],
                problem.cells[chosen],
                problem.n_cells,
                options,
            )
            ((model, _),) = fit(subset, [training])
            models.append(model)
        sizes.append(len(kept))
    columns: dict[str, float | None] = {"n_matched": round(np.mean(sizes))}
    for name, models in (("matched", matched), ("subsampled", subsampled)):
        columns |= interval_columns(
            name,
            replace(fitted, models=models).predict(problem.features, problem.targets, labelled).main_score(),
        )
    return columns


def _bins(name: str, column: pa.ChunkedArray, n_bins: int) -> NDArray:
    """Bins of equal counts, or one for each value when the values are few or are not numbers."""
    distinct = pc.unique(column)
    if len(distinct) <= n_bins or kind_of(column.type) not in ("integer", "float"):
        return np.asarray(pc.index_in(column, distinct).to_numpy())
    values = as_numbers(name, column)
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
