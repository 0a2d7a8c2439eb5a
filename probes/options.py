"""The options of a probe and of a centroid analysis, declared once for Python and the command line."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Annotated, Any, Self

from actdb._util.errors import Error, check_choice, check_count
from actdb._util.spelling import option
from actdb.query.select.examples import per_columns
from actdb.query.sql.hashing import hash_sql
from actdb.readouts.pools import Pool

PER_ARRAY = ("run", "site", "layer")
MAX_CLASSES = 256
PENALTIES = {"logistic": "C", "ridge": "alpha", "lda": "shrinkage", "mean_difference": None, "mlp": "C"}
_MOST_SEEDS = 256
_MOST_HIDDEN = (8, 4096)  # layers, and units in each
Columns = str | Iterable[str]
Numbers = float | Iterable[float]

_BY = "Columns or expressions: one result for each of their values. Empty pools all rows."
_RAY = "Read the rows on this Ray cluster: its address, or local."
_POOL = "Give each example one score: mean, last, max, top:K, rolling:W, softmax:T or attention:H."
_PER = "With a pool, what an example is: prompt, reply, or columns."
_DEVICE = "auto (CUDA, else CPU), cpu, cuda or cuda:N."
_GROUP = "What must not straddle a split. By default, a prompt; `row` lets a prompt's rows part."


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    kind: Annotated[Any, "logistic, ridge, lda, mean_difference or mlp."] = "logistic"
    C: Annotated[Numbers, "logistic and mlp: inverse penalty. Of several, the training rows choose one."] = 1.0
    alpha: Annotated[Numbers, "ridge: penalty, or several to choose from."] = 1.0
    shrinkage: Annotated[Numbers, "lda: between 0 and 1, or several to choose from."] = 0.1
    standardize: Annotated[bool, "Scale each dimension by its spread in the training rows."] = True
    class_weight: Annotated[str | dict[Any, float] | None, "`balanced` weighs all classes alike."] = None
    max_passes: Annotated[int, "logistic and mlp: the most passes over the rows for one fit."] = 1000
    seed: Annotated[int, "Decides the folds, shuffles and samples."] = 0
    device: Annotated[str, _DEVICE] = "auto"
    pool: Annotated[str | None, _POOL] = None
    hidden: Annotated[int | Iterable[int], "mlp: the units in each hidden layer."] = (100, 100)
    seeds: Annotated[int, "mlp, and pools but mean and last: train from this many starts, and keep the best."] = 1

    def __post_init__(self) -> None:
        if isinstance(self.kind, type):
            raise Error(f"kind cannot be the class {self.kind.__name__}. Give an instance: {self.kind.__name__}()")
        if not hasattr(self.kind, "fit"):
            check_choice("kind", self.kind, PENALTIES)
        for name, limit in (("C", math.inf), ("alpha", math.inf), ("shrinkage", 1)):
            given = getattr(self, name)
            values = list(given) if isinstance(given, Iterable) else [given]
            if not values or not all(isinstance(value, Real) and 0 < float(value) < limit for value in values):
                bounds = "above 0 and below 1" if limit == 1 else "above 0"
                raise Error(f"{name} cannot be {given!r}. Give numbers {bounds}.")
            if name != self.penalty_name and values != [getattr(FitOptions, name)]:
                raise Error(f"{name} means nothing to kind {self.kind!r}. Its penalty: {self.penalty_name or 'none'}.")
            object.__setattr__(self, name, tuple(map(float, values)))
        if isinstance(self.class_weight, dict):
            if not all(isinstance(w, Real) and 0 < float(w) < math.inf for w in self.class_weight.values()):
                raise Error(f"class_weight cannot be {self.class_weight!r}. Give each class a weight above 0.")
        else:
            check_choice("class_weight", self.class_weight, [None, "balanced"])
        if self.class_weight and not self.penalty_name:
            raise Error(f"class_weight means nothing to kind {self.kind!r}. Leave it out.")
        check_count("max_passes", self.max_passes)
        check_count("seed", self.seed, 0)
        self._check_network()

    def _check_network(self) -> None:
        sizes = tuple(self.hidden) if isinstance(self.hidden, Iterable) else (self.hidden,)
        for size in sizes:
            check_count("hidden", size)
        if not 0 < len(sizes) <= _MOST_HIDDEN[0] or max(sizes) > _MOST_HIDDEN[1]:
            raise Error(
                f"hidden cannot be {sizes!r:.60}. Give up to {_MOST_HIDDEN[0]} sizes of up to {_MOST_HIDDEN[1]:,}."
            )
        if self.kind != "mlp" and sizes != FitOptions.hidden:
            raise Error(f"hidden means nothing to kind {self.kind!r}. Add {option('kind', 'mlp')}.")
        object.__setattr__(self, "hidden", tuple(map(int, sizes)))
        if self.descends and self.kind not in ("logistic", "mlp"):
            raise Error(
                f"The pool {self.pool} is trained with its probe, which kind {self.kind!r} cannot do. Use logistic or "
                "mlp, or the pool mean or last."
            )
        check_count("seeds", self.seeds)
        if self.seeds > _MOST_SEEDS:
            raise Error(f"seeds cannot be {self.seeds:,}. Give at most {_MOST_SEEDS}.")

    @property
    def pooling(self) -> Pool | None:
        return None if self.pool is None else Pool.parse(self.pool)

    @property
    def descends(self) -> bool:
        """Whether the probe is trained by gradient steps, since it has no exact solver. Only then do seeds differ."""
        return (self.pooling is not None and not self.pooling.is_linear) or self.kind == "mlp"

    @property
    def hidden_sizes(self) -> tuple[int, ...]:
        return tuple(self.hidden) if self.kind == "mlp" and isinstance(self.hidden, Iterable) else ()

    @property
    def penalty_name(self) -> str | None:
        return PENALTIES[self.kind] if isinstance(self.kind, str) else None

    @property
    def penalties(self) -> list[float]:
        """The values to choose from, strongest penalty first."""
        name = self.penalty_name
        return sorted(set(getattr(self, name)), reverse=name != "C") if name else [0.0]


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(FitOptions):
    label: Annotated[str, "The column or SQL expression to predict."] = "label"
    task: Annotated[str, "classification or regression. auto: regression for ridge on a float label."] = "auto"
    folds: Annotated[int, "Folds of the cross-validation. 0 only fits."] = 5
    group: Annotated[str | None, _GROUP] = None
    by: Annotated[Columns, _BY] = PER_ARRAY
    across: Annotated[str | None, "Train at each value of this column, and test at every value."] = None
    fpr: Annotated[float, "The false-positive rate at which recall is reported, and a threshold set."] = 0.01
    positive: Annotated[Any, "Of two classes, the one that is detected. By default, the one that sorts last."] = None
    per: Annotated[Columns | None, f"{_PER} By default, a prompt."] = None
    permutations: Annotated[int, "Control: how often to probe shuffled labels, for a p-value."] = 0
    statistics: Annotated[Columns, "Control: also probe these expressions alone, such as norm(act)."] = ()
    balance: Annotated[Columns, "Control: also train with the classes balanced over these expressions."] = ()
    control_task: Annotated[
        str | None, "Control: also probe a random label for each value of this, such as token, for the selectivity."
    ] = None
    bins: Annotated[int, "Bins for each expression in balance."] = 5
    ray: Annotated[str | None, _RAY] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("task", self.task, ["auto", "classification", "regression"])
        if self.folds != 0:
            check_count("folds", self.folds, 2)
        check_count("permutations", self.permutations, 0)
        check_count("bins", self.bins, 2)
        if not isinstance(self.fpr, Real) or not 0 < self.fpr < 1:
            raise Error(f"fpr cannot be {self.fpr!r}. Give a rate between 0 and 1.")
        for name in ("by", "statistics", "balance"):
            object.__setattr__(self, name, as_names(getattr(self, name)))
        if self.per is not None:
            object.__setattr__(self, "per", per_columns(self.per))
        if self.per and not self.pool:
            raise Error(f"{option('per')} says which rows are pooled. Add a pool, such as {option('pool', 'mean')}.")
        if self.control_task is not None and (self.pool or not isinstance(self.control_task, str)):
            raise Error(
                f"{option('control_task')} labels single rows by their word. Give a column such as token, and no "
                f"{option('pool')}."
            )
        if (self.has_controls or self.across) and not self.folds:
            raise Error(
                f"Controls and {option('across')} need held-out rows, and {option('folds', 0)} leaves none. "
                "Give 2 or more folds."
            )
        if self.ray and not isinstance(self.kind, str):
            raise Error(f"{type(self.kind).__name__} needs its rows in this process. Leave out {option('ray')}.")
        if self.ray and (self.pool or self.descends):
            raise Error(f"A pool or an MLP needs its rows in this process. Leave out {option('ray')}.")
        if self.ray and self.device not in ("auto", "cpu"):
            raise Error(f"A probe on Ray runs on its CPUs. Leave out {option('ray')} or {option('device')}.")

    @property
    def has_controls(self) -> bool:
        return bool(self.permutations or self.statistics or self.balance or self.control_task)

    def without_controls(self, **changes: Any) -> Self:
        return replace(self, permutations=0, statistics=(), balance=(), control_task=None, **changes)

    @property
    def per_columns(self) -> tuple[str, ...]:
        return as_names(self.per or "prompt_id") if self.pool else ()


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions:
    label: Annotated[str | None, "The column or SQL expression to predict. By default, the probe's. '' for none."] = (
        None
    )
    by: Annotated[Columns, _BY] = PER_ARRAY
    group: Annotated[str | None, "What counts as independent, for the intervals. By default, a prompt."] = None
    per: Annotated[Columns | None, f"{_PER} By default, the probe's."] = None
    fpr: Annotated[float | None, "The false-positive rate of the threshold. By default, the probe's, or 0.01."] = None
    device: Annotated[str, _DEVICE] = "auto"


@dataclass(frozen=True, kw_only=True)
class CentroidOptions:
    label: Annotated[str, "The column or SQL expression whose values get a centroid each."] = "label"
    order: Annotated[Iterable[Any] | None, "The label's values in their expected order. By default, sorted."] = None
    group: Annotated[str | None, "What counts as one independent entity. By default, a prompt."] = None
    by: Annotated[Columns, _BY] = PER_ARRAY
    seed: Annotated[int, "Decides which entities fit the axis and which are plotted."] = 0
    ray: Annotated[str | None, _RAY] = None

    def __post_init__(self) -> None:
        check_count("seed", self.seed, 0)
        object.__setattr__(self, "by", tuple(name for name in as_names(self.by) if name != self.label))


def as_names(columns: Columns | None) -> tuple[str, ...]:
    """One name or several, as a tuple without repeats."""
    return tuple(dict.fromkeys([columns] if isinstance(columns, str) else columns or ()))


def unit_expression(group: str | None, columns: list[str]) -> str:
    """SQL for a hash of each row's unit: what a split may not part.

    By default that is a prompt, known by its text, since the same text may recur in its dataset or in another.
    The pieces of one long document are one unit, and so are the replies that were sampled for one prompt.
    """
    if group:
        return f"CASE WHEN {group} IS NOT NULL THEN {hash_sql(group)} END"
    text = "coalesce(prompt_hash::VARCHAR, text)" if {"prompt_hash", "sample_no"} <= set(columns) else "text"
    if "document_hash" in columns:
        text = f"coalesce(document_hash::VARCHAR, {text})"
    return hash_sql(text, "CASE WHEN text IS NULL THEN prompt_id END")
