"""Controls: what a probe scores without the thing that it is meant to read."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.probes.balancing import ROWS_AT_ONCE, matched_and_random
from actdb.probes.folds import Split, fit
from actdb.probes.labels import WORD_COLUMN, as_numbers, control_column
from actdb.probes.options import ProbeOptions, as_names
from actdb.probes.solvers.problem import Predictor, Problem, TooFewRows
from actdb.probes.solvers.row_list import RowList
from actdb.probes.solvers.sources import FromColumns
from actdb.probes.tables import Estimate, interval_columns
from actdb.probes.validation import FoldModels, make_problem
from actdb.query.select.stretches import Stretches


def run_controls(problem: Problem, fitted: FoldModels, options: ProbeOptions) -> dict[str, float | None]:
    """The result columns of the controls that the options ask for."""
    examples = problem.examples
    columns: dict[str, float | None] = {}
    if options.permutations:
        observed = _score(fitted.predict(examples, fitted.split.units).main_score())
        scores = _shuffled_scores(problem, fitted.split.units, options)
        columns |= {
            "shuffled": scores.mean(),
            "p_value": (1 + (scores >= observed).sum()) / (1 + len(scores)),
        }
    if options.statistics:
        names = {name: control_column(name) for name in as_names(options.statistics)}
        for stretches in examples.rows:
            for name, column in names.items():
                as_numbers(name, stretches.table[column])  # refuses what is not a finite number
        source = FromColumns.of(list(names.values()), examples.rows, examples.device)
        simple = replace(options, standardize=True, pool=None, per=None)  # an example's statistics are one row
        alone = replace(problem, examples=replace(examples, source=source), options=simple)
        columns |= interval_columns("statistics_only", _held_out(alone, fitted.split))
    if options.balance:
        columns |= _balancing(problem, fitted, options)
    if options.control_task:
        estimate = _control_task(problem, fitted.split)
        accuracy = _score(fitted.predict(examples, fitted.split.units).main_score())
        columns |= interval_columns("control_task", estimate)
        columns["selectivity"] = accuracy - estimate[0] if estimate else None
    return columns


def _control_task(problem: Problem, split: Split) -> Estimate | None:
    """The accuracy on labels that are drawn once for each word, as often as the real ones occur.

    Only memorising the words can learn those (Hewitt and Liang, arXiv 1909.03368).
    """
    examples = problem.examples
    if examples.classes is None:
        raise Error(f"{option('control_task')} draws classes, and this is a regression. Leave it out.")
    edges = problem.counts.sum(axis=0).cumsum()[:-1] / len(examples)

    def drawn(stretches: Stretches) -> NDArray:
        return np.asarray(edges.searchsorted(stretches[WORD_COLUMN] / 2.0**64, "right"))

    present = np.unique(np.concatenate([np.unique(drawn(stretches)) for stretches in examples.rows]))
    rows = RowList.of(
        one.with_columns(target=present.searchsorted(drawn(one)).astype(np.int16)) for one in examples.rows
    )
    relabelled = replace(examples, rows=rows, classes=examples.classes[present])
    if len(present) > 1:
        with suppress(TooFewRows):
            return _held_out(replace(problem, examples=relabelled), split)
    notify("There are too few words for every fold to have every class of the control task, so selectivity is NULL.")
    return None


def _score(estimate: Estimate | None) -> float:
    return estimate[0] if estimate else 0.0


def _held_out(problem: Problem, split: Split) -> Estimate | None:
    """The cross-validated accuracy or R2."""
    return FoldModels.on(problem, split, final=False).predict(problem.examples, split.units).main_score()


def _shuffled_scores(problem: Problem, units: NDArray, options: ProbeOptions) -> NDArray:
    random = np.random.default_rng([options.seed, 1])  # a stream apart from those of the folds and of balancing
    scores = []
    for _ in range(options.permutations):
        examples = replace(problem.examples, rows=RowList.of(shuffled(problem.examples.rows, len(units), random)))
        scores.append(_score(_held_out(*make_problem(examples, units, options.folds, options))))
    return np.array(scores)


def shuffled(rows: RowList, n_units: int, random: np.random.Generator) -> Iterator[Stretches]:
    """Units that have one label swap labels, and labels that vary in a unit are shuffled within it."""
    of_unit, is_mixed = np.empty(n_units, next(iter(rows))["target"].dtype), np.zeros(n_units, bool)
    for stretches in rows:
        of_unit[stretches["unit"]] = stretches["target"]
    for stretches in rows:
        is_mixed[stretches["unit"][of_unit[stretches["unit"]] != stretches["target"]]] = True
    of_unit[~is_mixed] = random.permutation(of_unit[~is_mixed])
    for _, stretches in rows.pieces(ROWS_AT_ONCE):
        if not is_mixed[stretches["unit"]].any():
            yield stretches.with_columns(target=of_unit[stretches["unit"]])
            continue
        table = stretches.rows_at(np.arange(stretches.n_rows))
        units, targets = table["unit"].to_numpy(), table["target"].to_numpy()
        places = np.flatnonzero(is_mixed[units])
        in_order = places[np.argsort(units[places], kind="stable")]
        at_random = places[np.lexsort((random.random(len(places)), units[places]))]  # by unit too, so the two line up
        out = of_unit[units]
        out[in_order] = targets[at_random]
        yield Stretches.of_rows(table.set_column(table.column_names.index("target"), "target", [out]))


def _balancing(problem: Problem, fitted: FoldModels, options: ProbeOptions) -> dict[str, float | None]:
    """Train each fold on rows whose statistics say nothing of the class, and on as many random rows."""
    if problem.examples.classes is None:
        raise Error(
            f"{option('balance')} equalises classes, and this is a regression. Use {option('statistics')} instead."
        )
    random = np.random.default_rng([options.seed, 2])
    models: dict[str, list[Predictor]] = {"matched": [], "subsampled": []}
    sizes = []
    for training in fitted.split.trainings:
        subsets = matched_and_random(problem, training, as_names(options.balance), options.bins, random)
        if subsets is None:
            notify(
                "No bin of the balance expressions holds every class, so they alone decide the label, and matched "
                "is NULL. Use fewer bins or expressions."
            )
            return {"n_matched": 0, **interval_columns("matched", None), **interval_columns("subsampled", None)}
        for own, examples in zip(models.values(), subsets, strict=True):
            ((model, _),) = fit(replace(problem, examples=examples), [training])
            own.append(model)
        sizes.append(len(subsets[0]))
    columns: dict[str, float | None] = {"n_matched": round(np.mean(sizes))}
    for name, own in models.items():
        held_out = replace(fitted, models=own).predict(problem.examples, fitted.split.units)
        columns |= interval_columns(name, held_out.main_score())
    return columns
