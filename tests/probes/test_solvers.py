"""Every kind of probe reaches scikit-learn's optimum."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import log_loss
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.estimator_checks import parametrize_with_checks

import actdb
from actdb.probes.estimators import ProbeClassifier, ProbeRegressor
from actdb.probes.solvers import examples, features, logistic, sources

shapes = st.sampled_from([(400, 20), (60, 300), (150, 140)])
weights = st.sampled_from([None, "balanced", {0: 3.0}])


def correlated(shape, n_classes, seed):
    """Like activations: correlated, off centre, on unlike scales, and with a dimension that is constant."""
    random = np.random.default_rng(seed)
    y = random.permutation(np.arange(shape[0]) % (n_classes + 1) % n_classes)
    x = random.normal(size=(shape[0], 5)) @ random.normal(size=(5, shape[1])) + random.normal(size=shape)
    x = (x + 0.5 * random.normal(size=(n_classes, shape[1]))[y] + 20) * random.lognormal(size=shape[1])
    x[:, 0] = 0.1
    return x.astype(np.float32).astype(np.float64), y


def fitted(tmp_path_factory, x, y, streamed=False, **options):
    db = actdb.open(tmp_path_factory.mktemp("store"))
    db.import_activations(x, {"label": y}, run="base")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(features, "TILE_VALUES", max(1, x.size // 200))
        patch.setattr(sources, "_MOST_HELD_BYTES", 0 if streamed else 1 << 30)
        return db.probe(None, **options).probes[0]


def pipeline(estimator, standardize):
    return make_pipeline(StandardScaler(with_mean=standardize, with_std=standardize), estimator)


@given(
    shapes,
    st.sampled_from([2, 4]),
    st.sampled_from([0.01, 1, 100]),
    st.booleans(),
    weights,
    st.booleans(),
    st.sampled_from([0, 3]),
)
def test_logistic(tmp_path_factory, shape, n_classes, C, standardize, class_weight, streamed, folds):
    x, y = correlated(shape, n_classes, 0)
    probe = fitted(
        tmp_path_factory, x, y, streamed, C=C, standardize=standardize, class_weight=class_weight, folds=folds
    )
    scaler = StandardScaler(with_std=standardize).fit(x)
    reference = LogisticRegression(C=C, class_weight=class_weight, solver="newton-cg", tol=1e-12, max_iter=1000)
    with warnings.catch_warnings(action="ignore"):  # its line search complains at the limit of float64
        reference.fit(scaler.transform(x), y)

    def objective(chances, coefficients):
        loss = log_loss(y, chances, normalize=False, sample_weight=compute_sample_weight(class_weight, y))
        return C * loss + np.square(coefficients).sum() / 2

    ours = objective(probe.predict_proba(x), probe.coef_ * (scaler.scale_ if standardize else 1))
    assert ours == pytest.approx(objective(reference.predict_proba(scaler.transform(x)), reference.coef_), rel=1e-5)


@given(shapes, st.sampled_from([2, 4]), st.sampled_from([0.1, 100]), st.booleans(), weights, st.booleans())
def test_ridge_classifier(tmp_path_factory, shape, n_classes, alpha, standardize, class_weight, streamed):
    x, y = correlated(shape, n_classes, 1)
    probe = fitted(
        tmp_path_factory, x, y, streamed, kind="ridge", alpha=alpha, standardize=standardize, class_weight=class_weight
    )
    reference = pipeline(RidgeClassifier(alpha, class_weight=class_weight, solver="svd"), standardize).fit(x, y)
    assert_allclose(probe.decision_function(x + 1), reference.decision_function(x + 1), rtol=1e-4, atol=1e-4)


@given(shapes, st.booleans())
def test_ridge_regression(tmp_path_factory, shape, standardize):
    x, _ = correlated(shape, 2, 2)
    y = x[:, 1] - x[:, 2] + 1000
    probe = fitted(tmp_path_factory, x, y, kind="ridge", standardize=standardize)
    assert_allclose(
        probe.predict(x + 1), pipeline(Ridge(solver="svd"), standardize).fit(x, y).predict(x + 1), atol=1e-4
    )


@given(shapes, st.sampled_from([2, 4]), st.sampled_from([0.01, 0.5]), st.booleans())
def test_lda(tmp_path_factory, shape, n_classes, shrinkage, standardize):
    x, y = correlated(shape, n_classes, 3)
    probe = fitted(tmp_path_factory, x, y, kind="lda", shrinkage=shrinkage, standardize=standardize)
    reference = pipeline(LinearDiscriminantAnalysis("lsqr", shrinkage), standardize).fit(x, y)
    between = (x + x[::-1]) / 2
    assert_allclose(probe.predict_proba(between), reference.predict_proba(between), atol=1e-4)


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_", "ignore:invalid value", "ignore:divide by zero")
@given(shapes, st.sampled_from([2, 4]), st.booleans())
def test_mean_difference(tmp_path_factory, shape, n_classes, standardize):
    x, y = correlated(shape, n_classes, 4)
    probe = fitted(tmp_path_factory, x, y, kind="mean_difference", standardize=standardize)
    assert (probe.predict(x) == pipeline(NearestCentroid(), standardize).fit(x, y).predict(x)).all()
    if n_classes == 2 and not standardize:
        assert_allclose(probe.coef_[0], x[y == 1].mean(0) - x[y == 0].mean(0), atol=1e-5)


def test_a_sampled_hessian_and_huge_rows(tmp_path_factory):
    x, y = correlated((30_000, 24), 2, 5)
    x[::50] *= 128
    probe = fitted(tmp_path_factory, x, y, True, folds=0, max_passes=100)
    reference = pipeline(LogisticRegression(solver="newton-cholesky", tol=1e-10), True).fit(x, y)
    assert_allclose(probe.predict_proba(x), reference.predict_proba(x), atol=5e-3)


def test_the_pass_that_a_gpu_takes(tmp_path_factory, monkeypatch):
    x, y = correlated((400, 20), 2, 7)
    monkeypatch.setattr(examples, "_VALUES_PER_THREAD", 1000)
    native = fitted(tmp_path_factory, x, y, True, class_weight="balanced")
    monkeypatch.setattr(logistic, "_NATIVE_DEVICES", ())
    assert_allclose(
        fitted(tmp_path_factory, x, y, class_weight="balanced").predict_proba(x), native.predict_proba(x), atol=2e-3
    )


def test_ridge_on_many_rows(tmp_path_factory):
    x, _ = correlated((60_000, 24), 2, 8)
    x[::50] *= 32
    y = np.tanh(x[:, 1] - x[:, 2]) + 1000
    probe = fitted(tmp_path_factory, x, y, kind="ridge")
    assert_allclose(probe.predict(x), pipeline(Ridge(solver="svd"), True).fit(x, y).predict(x), atol=2e-3)


def test_a_clone_refits_to_the_same_probe(tmp_path_factory):
    x, y = correlated((400, 20), 2, 6)
    probe = fitted(tmp_path_factory, x, y, C=0.1)
    assert_allclose(clone(probe).fit(x, y).predict_proba(x), probe.predict_proba(x), atol=2e-3)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([ProbeClassifier(), ProbeClassifier("ridge"), ProbeRegressor()])
def test_scikit_learn_s_own_checks(estimator, check):
    check(estimator)
