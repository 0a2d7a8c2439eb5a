"""One call: a probe for every group of a selection, scored on held-out rows or on another selection."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from actdb._util.devices import choose_device
from actdb._util.errors import Error, notify
from actdb.probes.controls import run_controls
from actdb.probes.estimators import NOT_CONVERGED, as_estimator, settings_of
from actdb.probes.folds import Foreign, TooFewRows
from actdb.probes.options import ProbeOptions, as_names
from actdb.probes.samples import Sample, Samples, held_out_targets, training_targets
from actdb.probes.solvers.features import Features
from actdb.probes.solvers.problem import Linear
from actdb.probes.validation import Fitted, pose
from actdb.query.select.rowset import RowSet


@dataclass(frozen=True)
class ProbeResults:
    table: pa.Table
    probes: list[Any]
    by: list[str]
    tested_by: list[str]  # the columns of `by` whose value may differ on the test side


def probe(rows: RowSet, test: RowSet | None, options: ProbeOptions) -> ProbeResults:
    return _Sweep(rows, test, options).run()


class _Sweep:
    def __init__(self, rows: RowSet, test: RowSet | None, options: ProbeOptions) -> None:
        self._rows, self._options, self._device = rows, options, choose_device(options.device)
        self._by = list(as_names([*as_names(options.by), *as_names(options.across)]))
        self._train = Samples(rows, self._by, options)
        self._test = Samples(test, self._by, options) if test else self._train if options.across else None
        if self._test and (options.permutations or options.statistics or options.balance):
            raise Error("Controls go with cross-validation, not with test or across. Run them in a call of their own.")
        runs_differ = test is not None or options.across in ("dataset", "checkpoint")
        self._free = [name for name in self._by if name == options.across or (name == "run" and runs_differ)]
        self._fitted: dict[int, Fitted] = {}
        self._lines: dict[tuple[int, int], dict[str, Any]] = {}
        self._skipped: list[str] = []

    def run(self) -> ProbeResults:
        for sample in self._train:
            with self._skipping(self._train.keys[sample.group]):
                self._fit(sample)
        for sample in self._test or ():
            self._transfer(sample)
        if not self._lines:
            raise Error(self._skipped[0] if self._skipped else self._nothing_matched())
        if self._skipped:
            notify(f"{len(self._skipped):,} groups were left out. {self._skipped[0]}")
        pairs = sorted(self._lines)
        if slow := [train for train, _ in pairs if not self._converged(train)]:
            notify(f"The probe at {self._train.keys[slow[0]]} {NOT_CONVERGED.format(self._options.max_passes)}")
        trained, tested = (list(side) for side in zip(*pairs, strict=True))
        columns = dict(zip(self._by, (c.take(trained) for c in self._train.groups.keys.columns), strict=True))
        for name in self._free if self._test else ():
            columns[f"test_{name}"] = self._test.groups.keys[name].take(tested)  # type: ignore[union-attr]
        lines = [self._describe(train) | self._lines[train, test] for train, test in pairs]
        for name in dict.fromkeys(name for line in lines for name in line):
            if name in columns:
                raise Error(f"by column {name!r} has the name of a result. Write it as an expression: ({name})")
            values = pa.array([line.get(name) for line in lines])
            columns[name] = values.cast(pa.float64()) if pa.types.is_null(values.type) else values
        return ProbeResults(
            pa.table(columns),
            [self._estimator(train) for train in trained],
            self._by,
            self._free if self._test else [],
        )

    @contextmanager
    def _skipping(self, key: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except TooFewRows as error:
            self._skipped.append(f"At {key}: {error}" if key else str(error))

    def _features(self, sample: Sample) -> Features:
        return Features.stored(sample.handles, self._device, self._rows.session.memory)

    def _fit(self, sample: Sample) -> None:
        options = self._options
        targets = training_targets(sample.labels, options)
        if self._test and not self._test.holds_any(sample.units):
            options = replace(options, folds=0, across=None)
        elif self._test and not options.folds:
            raise Error(
                "The test rows share prompts with the training rows. Give 2 or more folds, so that each is "
                "scored by a probe that never saw it."
            )
        problem, split = pose(self._features(sample), targets, sample, options)
        fitted = self._fitted[sample.group] = Fitted.on(problem, split)
        if self._test:
            return
        line: dict[str, Any] = {}
        if options.folds:
            line = fitted.predict(problem.features, targets, sample).report(options.fpr)
            line |= run_controls(problem, fitted, sample, options)
        self._lines[sample.group, 0] = line

    def _transfer(self, sample: Sample) -> None:
        assert self._test
        key, features = self._test.keys[sample.group], None
        for group, fitted in self._fitted.items():
            own = self._train.keys[group]
            if any(own[name] != key[name] for name in self._by if name not in self._free):
                continue
            with self._skipping(key):
                truth = held_out_targets(sample.labels, fitted.classes, self._options.label)
                features = features or self._features(sample)
                if features.width != (width := self._train.groups.sources[group][0].values.spec.width):
                    raise TooFewRows(
                        f"The test rows are {features.width} wide, and the probe from {own} takes {width}."
                    )
                report = fitted.predict(features, truth, sample).report(self._options.fpr)
                self._lines[group, sample.group] = {"n_test": len(features), **report}

    def _nothing_matched(self) -> str:
        shared = [name for name in self._by if name not in self._free]
        return f"No test rows have the same {', '.join(shared)} as any training rows. Leave what differs out of by."

    def _converged(self, group: int) -> bool:
        return all(model.converged for model in self._fitted[group].models)

    def _describe(self, group: int) -> dict[str, Any]:
        fitted, name = self._fitted[group], self._options.penalty_name
        sizes = {"n_rows": fitted.n_rows, "n_groups": len(fitted.split.units)}
        return {**sizes, **({name: fitted.penalty} if name else {}), "converged": self._converged(group)}

    def _estimator(self, group: int) -> Any:
        fitted, options = self._fitted[group], self._options
        model = fitted.models[-1]
        if isinstance(model, Foreign):
            return model.estimator
        assert isinstance(model, Linear)
        key = {k: v if isinstance(v, str | int | float | None) else str(v) for k, v in self._train.keys[group].items()}
        origin = {
            "selection": self._rows.description,
            "by": key,
            "label": options.label,
            "n_rows": fitted.n_rows,
        }
        return as_estimator(model, fitted.classes, settings_of(options, fitted.penalty), origin)
