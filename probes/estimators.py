"""Fitted probes as scikit-learn estimators, and as saved vectors.

Users' pickles name this module, its classes and their attributes, so none of those may be renamed.
"""

from typing import Any, Self

import numpy as np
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
from actdb.probes.solvers.problem import LinearPredictor
from actdb.probes.validation import make_problem
from actdb.query.sql.kernels import scores_per_class
from actdb.query.sql.session import parse_memory
from actdb.store.contents.vectors import SavedVector


def not_converged(max_passes: int) -> str:
    """The end of a sentence that begins by naming the probe."""
    return (
        f"did not converge in {max_passes} passes, so it is short of its optimum. Raise {option('max_passes')}, "
        f"lower {option('C')}, or standardize the rows."
    )


class _Probe(BaseEstimator):  # type: ignore[misc]
    """`coef_` and `intercept_` apply to raw rows. `origin_` says what the probe was trained on."""

    def _fit(self, X: NDArray, targets: NDArray, classes: NDArray | None, options: FitOptions) -> Self:
        examples = Examples.given(X, targets, classes, choose_device(options.device), parse_memory(None))
        problem, split = make_problem(examples, np.arange(len(X)), 0, options)
        ((model, _),) = fit(problem, [split.everything])
        assert isinstance(model, LinearPredictor)
        if not model.converged:
            notify(f"The probe {not_converged(options.max_passes)}")
        return self._adopt(model.weights, model.bias, classes, {})

    def _adopt(self, weights: NDArray, bias: NDArray, classes: NDArray | None, origin: dict[str, Any]) -> Self:
        """Set the fitted attributes. They cannot be in `__init__`: scikit-learn tells a fitted estimator by them."""
        self.coef_: NDArray = weights[0] if classes is None else weights
        self.intercept_: NDArray = bias[0] if classes is None else bias
        self.n_features_in_, self.origin_ = weights.shape[1], origin
        if classes is not None:
            self.classes_ = classes
        return self

    def _scores(self, X: Any) -> NDArray:
        check_is_fitted(self)
        return np.asarray(validate_data(self, X, reset=False) @ self.coef_.T + self.intercept_)


class ProbeClassifier(ClassifierMixin, _Probe):  # type: ignore[misc]
    def __init__(
        self,
        kind: str = "logistic",
        C: float = 1.0,
        alpha: float = 1.0,
        shrinkage: float = 0.1,
        standardize: bool = True,
        class_weight: str | dict[Any, float] | None = None,
        max_passes: int = 1000,
    ) -> None:
        self.kind, self.C, self.alpha, self.shrinkage = kind, C, alpha, shrinkage
        self.standardize, self.class_weight, self.max_passes = standardize, class_weight, max_passes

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

    @available_if(lambda self: self.kind in ("logistic", "lda"))  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> NDArray:
        return np.asarray(softmax(scores_per_class(self._scores(X)), axis=1))


class ProbeRegressor(RegressorMixin, _Probe):  # type: ignore[misc]
    def __init__(self, alpha: float = 1.0, standardize: bool = True) -> None:
        self.alpha, self.standardize = alpha, standardize

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=[np.float64, np.float32], y_numeric=True)
        return self._fit(X, y.astype(np.float64), None, FitOptions(kind="ridge", **self.get_params()))

    def predict(self, X: Any) -> NDArray:
        return self._scores(X)


def as_estimator(
    model: LinearPredictor, classes: NDArray | None, settings: dict[str, Any], origin: dict[str, Any]
) -> _Probe:
    probe = ProbeRegressor() if classes is None else ProbeClassifier()
    probe.set_params(**{name: value for name, value in settings.items() if name in probe.get_params()})
    return probe._adopt(model.weights, model.bias, classes, origin)


def settings_of(options: FitOptions, penalty: float) -> dict[str, Any]:
    """The estimator's parameters, with the one penalty that was chosen."""
    settings = {name: getattr(options, name) for name in ("kind", "standardize", "class_weight", "max_passes")}
    return settings | ({options.penalty_name: penalty} if options.penalty_name else {})


def to_saved(name: str, probe: Any) -> SavedVector:
    if not isinstance(probe, _Probe) or not hasattr(probe, "coef_"):
        raise Error(f"A {type(probe).__name__} cannot be saved. Give a probe of a built-in kind, from report.probes.")
    settings = {"kind": "ridge", **probe.get_params()}
    if isinstance(settings.get("class_weight"), dict):  # JSON's keys are text, and classes may not be
        settings["class_weight"] = list(settings["class_weight"].items())
    classes = probe.classes_.tolist() if hasattr(probe, "classes_") else None
    origin = {**probe.origin_, "settings": settings, "classes": classes}
    return SavedVector(name, np.atleast_2d(probe.coef_), np.atleast_1d(probe.intercept_), origin)


def from_saved(saved: SavedVector) -> _Probe:
    origin = dict(saved.origin)
    if "settings" not in origin:
        raise Error(f"{saved.name!r} is a vector, not a probe. Read it from the vectors view.")
    settings, classes = origin.pop("settings"), origin.pop("classes")
    if isinstance(settings.get("class_weight"), list):
        settings = {**settings, "class_weight": dict(settings["class_weight"])}
    model = LinearPredictor(saved.weights, saved.bias, classes is not None)
    return as_estimator(model, None if classes is None else np.array(classes), settings, origin)
