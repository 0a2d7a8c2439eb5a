"""Fitted probes as scikit-learn estimators, and as saved vectors.

Users' pickles name this module, its classes and their attributes, so none of those may be renamed.
"""

from typing import Any, Self

import numpy as np
import torch
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from actdb._util.arrays import NDArray
from actdb._util.devices import choose_device
from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.probes.folds import fit
from actdb.probes.options import FitOptions
from actdb.probes.solvers.examples import Examples
from actdb.probes.solvers.network import NetworkPredictor
from actdb.probes.solvers.problem import LinearPredictor, Predictor
from actdb.probes.validation import make_problem
from actdb.query.sql.kernels import scores_per_class
from actdb.query.sql.session import parse_memory
from actdb.readouts.pooling import pooled
from actdb.readouts.readout import Readout
from actdb.store.contents.vectors import SavedVector, check_is_probe

_Layers = tuple[tuple[NDArray, NDArray], ...]


def not_converged(max_passes: int) -> str:
    """The end of a sentence that begins by naming the probe."""
    return (
        f"did not converge in {max_passes} passes, so it is short of its optimum. Raise {option('max_passes')}, "
        f"lower {option('C')}, or standardize the rows."
    )


class _Probe(BaseEstimator):  # type: ignore[misc]
    """`coef_` and `intercept_` apply to raw rows. `origin_` says what the probe was trained on.

    A probe with a pool gives one result for each example of a list of arrays [rows, width]. Given one array, it takes
    each row as an example. An MLP has `coef_` and `intercept_` for its first layer, and the rest in `later_layers_`.
    """

    def _fit(self, X: NDArray, targets: NDArray, classes: NDArray | None, options: FitOptions) -> Self:
        examples = Examples.given(X, targets, classes, choose_device(options.device), parse_memory(None))
        problem, split = make_problem(examples, np.arange(len(X)), 0, options)
        ((model, _),) = fit(problem, [split.everything])
        if not model.converged:
            notify(f"The probe {not_converged(options.max_passes)}")
        return self._adopt(layers_of(model), classes, {})

    def _adopt(self, layers: _Layers, classes: NDArray | None, origin: dict[str, Any]) -> Self:
        """Set the fitted attributes. They cannot be in `__init__`: scikit-learn tells a fitted estimator by them."""
        (weights, bias), *later = layers
        self.coef_: NDArray = weights[0] if classes is None else weights
        self.intercept_: NDArray = bias[0] if classes is None else bias
        self.n_features_in_, self.origin_ = weights.shape[1], origin
        self.later_layers_ = tuple(later)
        if classes is not None:
            self.classes_ = classes
        return self

    def _saved(self, name: str, origin: dict[str, Any]) -> SavedVector:
        later = getattr(self, "later_layers_", ())  # which an early release's pickle lacks
        return SavedVector(name, np.atleast_2d(self.coef_), np.atleast_1d(self.intercept_), origin, later)

    def _scores(self, X: Any) -> NDArray:
        """[rows or examples, scores]."""
        check_is_fitted(self)
        readout = Readout.of(self._saved("", self.origin_))
        if not readout.pool or not len(X) or np.ndim(next(iter(X))) != 2:
            return np.asarray(readout.row_scores(readout.outputs(validate_data(self, X, reset=False))))
        outputs = [readout.outputs(validate_data(self, rows, reset=False)) for rows in X]
        return pooled(readout.pool, torch.from_numpy(np.vstack(outputs)), np.array(list(map(len, outputs)))).numpy()


class ProbeClassifier(ClassifierMixin, _Probe):  # type: ignore[misc]
    hidden: tuple[int, ...] = (100, 100)  # also of a probe that was pickled without it

    def __init__(
        self,
        kind: str = "logistic",
        C: float = 1.0,
        alpha: float = 1.0,
        shrinkage: float = 0.1,
        standardize: bool = True,
        class_weight: str | dict[Any, float] | None = None,
        max_passes: int = 1000,
        hidden: tuple[int, ...] = (100, 100),
    ) -> None:
        self.kind, self.C, self.alpha, self.shrinkage = kind, C, alpha, shrinkage
        self.standardize, self.class_weight, self.max_passes = standardize, class_weight, max_passes
        self.hidden = hidden

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32])
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError("y has only one class, and a probe needs two or more.")
        return self._fit(X, codes, classes, FitOptions(**self.get_params()))

    def decision_function(self, X: Any) -> NDArray:
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> NDArray:
        codes = scores_per_class(self._scores(X)).argmax(axis=1)
        return np.asarray(self.classes_[codes])

    @available_if(lambda self: self.kind in ("logistic", "lda", "mlp"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> NDArray:
        return np.asarray(softmax(scores_per_class(self._scores(X)), axis=1))


class ProbeRegressor(RegressorMixin, _Probe):  # type: ignore[misc]
    def __init__(self, alpha: float = 1.0, standardize: bool = True) -> None:
        self.alpha, self.standardize = alpha, standardize

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32], y_numeric=True)
        return self._fit(X, y.astype(np.float64), None, FitOptions(kind="ridge", **self.get_params()))

    def predict(self, X: Any) -> NDArray:
        return self._scores(X)[:, 0]


def layers_of(model: Predictor) -> _Layers:
    if isinstance(model, NetworkPredictor):
        return model.readout.layers
    assert isinstance(model, LinearPredictor)
    return ((model.weights, model.bias),)


def predictor_of(saved: SavedVector) -> Predictor:
    readout = Readout.of(saved)
    if saved.later_layers or (readout.pool and not readout.pool.is_linear):
        return NetworkPredictor(readout)
    return LinearPredictor(saved.weights, saved.bias, saved.origin["classes"] is not None)


def as_estimator(layers: _Layers, classes: NDArray | None, settings: dict[str, Any], origin: dict[str, Any]) -> _Probe:
    probe = ProbeRegressor() if classes is None else ProbeClassifier()
    probe.set_params(**{name: value for name, value in settings.items() if name in probe.get_params()})
    return probe._adopt(layers, classes, origin)


def settings_of(options: FitOptions, penalty: float) -> dict[str, Any]:
    """The estimator's parameters, with the one penalty that was chosen."""
    settings = {
        name: getattr(options, name) for name in ("kind", "standardize", "class_weight", "max_passes", "hidden")
    }
    return settings | ({options.penalty_name: penalty} if options.penalty_name else {})


def to_saved(name: str, probe: Any) -> SavedVector:
    if not isinstance(probe, _Probe) or not hasattr(probe, "coef_"):
        raise Error(f"A {type(probe).__name__} cannot be saved. Give a probe of a built-in kind, from report.probes.")
    settings = {"kind": "ridge", **probe.get_params()}
    if isinstance(settings.get("class_weight"), dict):  # JSON's keys are text, and classes may not be
        settings["class_weight"] = list(settings["class_weight"].items())
    classes = probe.classes_.tolist() if hasattr(probe, "classes_") else None
    return probe._saved(name, {**probe.origin_, "settings": settings, "classes": classes})


def from_saved(saved: SavedVector) -> _Probe:
    check_is_probe(saved)
    origin = dict(saved.origin)
    settings, classes = origin.pop("settings"), origin.pop("classes")
    if isinstance(settings.get("class_weight"), list):
        settings = {**settings, "class_weight": dict(settings["class_weight"])}
    if "hidden" in settings:
        settings = {**settings, "hidden": tuple(settings["hidden"])}
    return as_estimator(saved.layers, None if classes is None else np.array(classes), settings, origin)
