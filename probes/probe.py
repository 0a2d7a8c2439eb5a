"""One call: a probe for every group of a selection, scored on held-out rows or on another selection."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from actdb._util.cluster import connected
from actdb._util.devices import choose_device
from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.probes.controls import run_controls
from actdb.probes.estimators import as_estimator, layers_of, not_converged, settings_of
from actdb.probes.folds import UserEstimator
from actdb.probes.judging import Judged, describe_threshold, judge
from actdb.probes.labels import LabelledGroups, LabelledRows, training_classes
from actdb.probes.options import ProbeOptions, as_names
from actdb.probes.origin import place_of, plain_key, token_rule
from actdb.probes.reading import Reader
from actdb.probes.results import ProbeResults
from actdb.probes.solvers.problem import TooFewRows
from actdb.probes.tables import Line
from actdb.probes.thresholds import Control, Thresholds
from actdb.probes.units import check_apart
from actdb.probes.validation import FoldModels, make_problem
from actdb.query.select.rowset import RowSet


def probe(rows: RowSet, test: RowSet | None, options: ProbeOptions, control: RowSet | None = None) -> ProbeResults:
    with connected(options.ray) if options.ray else nullcontext() as ray:
        return _ProbeJob(rows, test, control, options, ray).run()


class _ProbeJob:
    """Fits each `by` group in turn, and then scores each group of test rows with the probes that match it."""

    def __init__(
        self, rows: RowSet, test: RowSet | None, control: RowSet | None, options: ProbeOptions, ray: Any
    ) -> None:
        self._rows, self._scored, self._options = rows, test or rows, options
        self._reader = Reader(options, choose_device("cpu" if ray else options.device), rows.session.memory, ray)
        self._by = list(as_names([*as_names(options.by), *as_names(options.across)]))
        self._train = LabelledGroups(rows, self._by, options)
        self._test: LabelledGroups | None = None
        if test:
            self._test = LabelledGroups(test, self._by, options, is_test=True)
        elif options.across:
            self._test = self._train
        if test and options.group:
            check_apart(rows, test, options.group)
        self._control = Control(control, rows, self._by, self._reader) if control else None
        if self._test and options.has_controls:
            raise Error(
                f"Controls go with cross-validation, not with {option('test')} or {option('across')}. "
                "Run them in a call of their own."
            )
        runs_differ = test is not None or options.across in ("dataset", "checkpoint")
        # A probe and its test rows must agree on every `by` column but these.
        self._may_differ = [name for name in self._by if name == options.across or (name == "run" and runs_differ)]
        self._fitted: dict[int, FoldModels] = {}
        self._thresholds: dict[int, Thresholds] = {}
        self._lines: dict[tuple[int, int], Judged] = {}  # by training group and test group
        self._skipped: list[str] = []

    def run(self) -> ProbeResults:
        for labelled in self._train:
            with self._skipping(self._train.keys[labelled.group]):
                self._fit(labelled)
        for labelled in self._test or ():
            self._transfer(labelled)
        if not self._lines:
            raise Error(self._skipped[0] if self._skipped else self._nothing_matched())
        if self._skipped:
            notify(f"{len(self._skipped):,} groups were left out. {self._skipped[0]}")
        pairs = sorted(self._lines)
        unconverged = [train for train, _ in pairs if not self._converged(train)]
        if unconverged:
            notify(f"The probe at {self._train.keys[unconverged[0]]} {not_converged(self._options.max_passes)}")
        trained, tested = (list(side) for side in zip(*pairs, strict=True))
        keys = dict(zip(self._by, (column.take(trained) for column in self._train.groups.keys.columns), strict=True))
        tested_by = self._may_differ if self._test else []
        if self._test:
            keys |= {f"test_{name}": self._test.groups.keys[name].take(tested) for name in tested_by}
        judged = [replace(self._lines[pair], line=self._line(*pair)) for pair in pairs]
        return ProbeResults(keys, judged, list(map(self._estimator, trained)), tested_by, self._scored, self._options)

    @contextmanager
    def _skipping(self, key: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except TooFewRows as error:
            self._skipped.append(f"At {key}: {error}" if key else str(error))

    def _fit(self, labelled: LabelledRows) -> None:
        options, group = self._options, labelled.group
        examples = self._reader.examples(labelled, training_classes(labelled, options))
        if self._control and examples.n_classes != 2:
            raise Error(
                f"{option('control')} sets the threshold of a probe of two classes. Give a label that has two, or "
                "leave it out."
            )
        arrays = self._train.groups.stored_arrays[group]
        harmless = self._control.examples(self._train.keys[group], arrays) if self._control else []
        if self._test and not self._test.holds_any(labelled.units):
            options = replace(options, folds=0, across=None)  # no test row can leak, so one fit on all rows will do
        elif self._test and not options.folds:
            raise Error(
                "The test rows share prompts with the training rows. Give 2 or more folds, so that each is "
                "scored by a probe that never saw it."
            )
        problem, split = make_problem(examples, labelled.units, options.folds, options)
        fitted = self._fitted[group] = FoldModels.on(problem, split)
        if self._control:
            self._thresholds[group] = self._control.thresholds(harmless, fitted.models)
        if self._test:
            return
        judged = Judged({})
        if options.folds:
            judged = judge(fitted, self._thresholds.get(group), examples, labelled, self._reader)
            judged.line.update(run_controls(problem, fitted, options))
        self._lines[group, 0] = judged

    def _transfer(self, labelled: LabelledRows) -> None:
        assert self._test
        key = self._test.keys[labelled.group]
        examples = None  # read only if some probe matches
        for group, fitted in self._fitted.items():
            trained_at = self._train.keys[group]
            if any(trained_at[name] != key[name] for name in self._by if name not in self._may_differ):
                continue
            with self._skipping(key):
                if not labelled.readers:
                    raise TooFewRows(f"{self._options.label!r} is NULL in every test row. Label some.")
                if not examples or not np.array_equal(examples.classes, fitted.classes):  # type: ignore[arg-type]
                    examples = self._reader.examples(labelled, fitted.classes, examples.source if examples else None)
                width = self._train.groups.stored_arrays[group][0].values.spec.width
                if examples.width != width:
                    raise TooFewRows(
                        f"The test rows are {examples.width} wide, and the probe from {trained_at} takes {width}."
                    )
                judged = judge(fitted, self._thresholds.get(group), examples, labelled, self._reader)
                self._lines[group, labelled.group] = replace(judged, line={"n_test": len(examples), **judged.line})

    def _nothing_matched(self) -> str:
        shared = [name for name in self._by if name not in self._may_differ]
        return (
            f"No test rows have the same {', '.join(shared)} as any training rows. "
            f"Leave what differs out of {option('by')}."
        )

    def _converged(self, group: int) -> bool:
        return all(model.converged for model in self._fitted[group].models)

    def _line(self, group: int, test_group: int) -> Line:
        fitted = self._fitted[group]
        line: Line = {"n_rows": fitted.n_rows, "n_groups": len(fitted.split.units)}
        if self._options.penalty_name:
            line[self._options.penalty_name] = fitted.penalty
        line |= {"converged": self._converged(group)} | self._lines[group, test_group].line
        return line | describe_threshold(fitted.classes, self._thresholds.get(group))

    @cached_property
    def _token_rule(self) -> dict[str, Any]:
        return token_rule(self._rows)

    def _estimator(self, group: int) -> Any:
        fitted, options = self._fitted[group], self._options
        model = fitted.models[-1]
        if isinstance(model, UserEstimator):
            return model.estimator
        key = plain_key(self._train.keys[group])
        origin = {"selection": self._rows.description, "by": key, "label": options.label, "n_rows": fitted.n_rows}
        origin |= place_of(self._train.groups.stored_arrays[group]) | self._token_rule
        if options.pooling:
            origin |= {"pool": str(options.pooling), "per": list(options.per_columns)}
        described = describe_threshold(fitted.classes, self._thresholds.get(group))
        origin |= {name: described[name] for name in ("positive", "threshold") if name in described}
        if self._control:
            origin["fpr"] = options.fpr
        return as_estimator(layers_of(model), fitted.classes, settings_of(options, fitted.penalty), origin)
