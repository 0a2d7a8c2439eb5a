"""The centroid plane finds a planted order, and finds none in noise."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import actdb
from actdb.probes.centroids import rank_test

STAGES = np.arange(1200) % 6


def store(db, layers, run="base"):
    db.import_activations(layers, {"stage": STAGES, "name": np.array(list("fedcba"))[STAGES]}, run=run)
    return db


def ordered(seed=0):
    x = np.random.default_rng(seed).normal(size=(1200, 30))
    x[:, 0] += 2 * STAGES
    x[:, 1] += 2 * np.sin(STAGES * np.pi / 5)
    return x


def test_a_planted_order(db):
    x = ordered()
    report = store(db, x).centroids(None, "stage")
    means = np.array([x[stage == STAGES].mean(0) for stage in range(6)])
    assert_allclose(report.table["centroid"].to_pylist(), means, atol=1e-5)
    assert_allclose(np.diff(report.table["x"].to_numpy()), 2, atol=0.4)
    assert min(abs(report.axes[0][0, 0]), abs(report.axes[0][1, 1])) > 0.9
    straightness = np.linalg.norm(means[-1] - means[0]) / np.linalg.norm(np.diff(means, axis=0), axis=1).sum()
    (summary,) = report.summary.select(["rank_correlation", "p_value", "straightness"]).to_pylist()
    assert list(summary.values()) == pytest.approx([1, 2 / 720, straightness])
    assert report.distances["distance"][0].as_py() == pytest.approx(np.linalg.norm(means[1] - means[0]))


def test_outliers_are_judged_by_label(db):
    x = ordered()
    x[0] *= 1e4
    with pytest.warns(actdb.Notice, match="1 of its 200 rows"):
        store(db, x).centroids(None, "stage")


def test_noise_is_not_ordered_and_intervals_hold_zero(db):
    """With many dimensions, an axis fitted on the plotted rows would always put the two ends in order."""
    report = store(db, dict(enumerate(np.random.default_rng(0).normal(size=(40, 1200, 100))))).centroids(None, "stage")
    assert abs(report.summary["rank_correlation"].to_numpy().mean()) < 0.2
    assert (report.summary["p_value"].to_numpy() < 0.05).mean() < 0.15
    assert (report.distances["debiased_low"].to_numpy() == 0).mean() > 0.93
    low, high = (np.array(report.table[name].to_pylist()) for name in ("centroid_low", "centroid_high"))
    assert ((low < 0) & (high > 0)).mean() == pytest.approx(0.95, abs=0.01)


def test_distance_intervals_hold_a_true_distance(db):
    x = np.random.default_rng(0).normal(size=(20, 1200, 50))
    x[:, :, 0] += 0.7 * STAGES
    table = store(db, dict(enumerate(x))).centroids(None, "stage").distances.to_pandas()
    truth = 0.7 * (table.second - table["first"])
    assert 0.9 < ((table.debiased_low < truth) & (truth < table.debiased_high)).mean() < 0.995


def test_an_axis_from_other_runs_and_a_given_order(db, cli):
    store(store(db, ordered(0)), ordered(1), "other")
    words = ("--where", "run = 'base'", "--label", "name", "--part", "summary", "--format", "json")
    result = cli("centroids", db.path, *words, "--fit", "run = 'other'", "--order", "f,d,e,c,b,a")
    assert json.loads(result.out)[0]["rank_correlation"] == pytest.approx(1 - 12 / 210)
    assert "by construction" in cli("centroids", db.path, *words, "--fit", "row < 100").err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "layer"}, "2 to 256 values"),
        ({"label": "stage", "order": [0, 1]}, "each value"),
        ({"label": "stage", "group": "stage"}, "too few entities"),
    ],
)
def test_refusals(db, options, message):
    with pytest.raises(actdb.Error, match=message):
        store(db, ordered()).centroids(None, **options)


@pytest.mark.parametrize("n", [6, 12])
def test_distinct_centroids_in_no_order_are_not_significant(n):
    random, p_values = np.random.default_rng(1), []
    for _ in range(100):
        centroids = random.normal(size=(n, 50))
        correlation, p_value = rank_test(centroids, centroids, 0)
        assert correlation == pytest.approx(stats.spearmanr(centroids @ (centroids[-1] - centroids[0]), range(n))[0])
        p_values.append(p_value)
    assert np.mean(np.array(p_values) < 0.05) < 0.1
    assert np.mean(p_values) == pytest.approx(0.5, abs=0.1)
