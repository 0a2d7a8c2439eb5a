"""Held-out scores that can be believed: folds, metrics, controls, transfer, and degenerate input."""

import json

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import actdb
from actdb.probes import balancing, controls, validation
from actdb.probes.metrics import Predictions, Scored
from actdb.probes.ranks import Levels
from actdb.probes.solvers.row_list import RowList
from actdb.probes.tables import interval_columns
from actdb.query.select.stretches import Stretches


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def planted(db, random):
    """The label lies along dimension 0 in layer 0, along dimension 1 in layer 1, and nowhere in layer 2."""
    y = np.arange(300) % 2
    layers = {
        layer: random.normal(size=(300, 8)) + 4 * np.outer(y, np.eye(8)[layer]) * (layer < 2) for layer in range(3)
    }
    metadata = {"label": np.array(["no", "yes"])[y], "half": np.arange(300) // 150, "three": np.arange(300) % 3}
    db.import_activations(layers, metadata | {"amount": layers[0][:, 0] + random.normal(size=300)}, run="base")
    return db


@pytest.fixture
def cells(monkeypatch):
    """The cell of each row, as the last probe dealt them."""
    seen, real = [], validation.Problem
    monkeypatch.setattr(validation, "Problem", lambda *args: seen.append(real(*args)) or seen[-1])
    return lambda: seen[-1].whole().cells


def stretches_of(targets, units):
    return Stretches.of_rows(pa.table({"row": np.arange(len(units)), "unit": units, "target": targets}))


def scores_of(truth, predicted, scores, folds, units):
    """The report of a classifier, or the R2 of numbers."""
    scored = Scored(stretches_of(truth, units), folds, predicted, scores.astype(np.float32))
    predictions = Predictions(lambda work: [work(scored)], units.max() + 1, cross_validated=False)
    if truth.dtype == float:
        return interval_columns("r2", predictions.r2(truth.mean()))
    return predictions.report(
        predictions.count(truth.max() + 1, Levels.exact(scored.scores, folds, folds.max() + 1)), 0.1
    )


def first(report):
    return report.table.to_pylist()[0]


@pytest.mark.parametrize(
    "kind", ["logistic", "ridge", "lda", "mean_difference", RandomForestClassifier(20, random_state=0)]
)
def test_a_probe_for_each_layer(planted, kind):
    report = planted.probe(planted.select(), label="label", kind=kind)
    lines = report.table.to_pylist()
    assert [(line["layer"], line["accuracy_low"] > 0.9) for line in lines] == [(0, True), (1, True), (2, False)]
    assert lines[2]["auroc_low"] < lines[2]["baseline"] == 0.5 < lines[2]["auroc_high"]
    assert report.probes[1].score(planted.select("layer = 1").numpy(), ["no", "yes"] * 150) > 0.9


def test_scores_are_those_of_scikit_learn_on_the_same_folds(planted, cells):
    x, y = planted.select("layer = 2").numpy().astype(float), np.arange(300) % 3 == 0
    line = first(planted.probe("layer = 2", label="three = 0", class_weight="balanced", fpr=0.1))
    assert np.bincount(2 * cells() + y).tolist() == [40, 20] * 5
    reference = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", tol=1e-10))
    scores = cross_val_predict(reference, x, y, cv=PredefinedSplit(cells()), method="decision_function")
    fprs, recalls, _ = metrics.roc_curve(y, scores, drop_intermediate=False)
    expected = {
        "accuracy": metrics.accuracy_score(y, scores > 0),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, scores > 0),
        "auroc": np.mean([metrics.roc_auc_score(y[cells() == f], scores[cells() == f]) for f in range(5)]),
        "recall_at_fpr": recalls[fprs <= 0.1].max(),
        "baseline": 2 / 3,
    }
    assert {name: line[name] for name in expected} == pytest.approx(
        expected, abs=0.0051
    )  # a row on the boundary may flip


def test_the_penalty_is_chosen_on_training_rows_only(db, random, cells):
    x, alphas = random.normal(size=(100, 40)), [1, 10, 20, 30, 45, 70, 1000]
    y = x[:, :6].sum(1) + 2 * random.normal(size=100)
    db.import_activations(x, {"label": y}, run="base")
    line = first(db.probe(None, kind="ridge", alpha=alphas))

    def search(rows):
        grid = {"ridge__alpha": alphas}
        model = make_pipeline(StandardScaler(), Ridge())
        return GridSearchCV(model, grid, cv=PredefinedSplit(cells()[rows]), scoring="neg_mean_squared_error").fit(
            x[rows], y[rows]
        )

    predicted = np.empty(100)
    for fold in range(5):
        predicted[cells() == fold] = search(cells() != fold).predict(x[cells() == fold])
    assert line["r2"] == pytest.approx(metrics.r2_score(y, predicted), abs=1e-5)
    assert line["alpha"] == search(slice(None)).best_params_["ridge__alpha"]


@pytest.mark.parametrize("folds", [0, 2])
def test_choosing_c_with_few_folds(planted, folds):
    assert first(planted.probe("layer = 0", label="dim(act, 1) > 1", C=[1e-4, 10], folds=folds))["C"] == 10


def test_rows_of_one_prompt_stay_together_unless_asked(db, random):
    prompts = np.repeat(np.arange(200), 20)
    x = random.normal(size=(200, 256))[prompts] + 0.01 * random.normal(size=(4000, 256))
    db.import_activations(x, {"prompt_id": prompts, "label": random.integers(2, size=200)[prompts]}, run="base")
    line = first(db.probe(db.select(), label="label"))
    assert line["auroc_low"] < 0.5 < line["auroc_high"]
    assert line["auroc_high"] - line["auroc_low"] > 0.1  # as wide as 200 prompts allow, not 4,000 rows
    assert first(db.probe(None, group="row"))["auroc"] > 0.99
    assert first(db.probe("pos < 10", test="pos >= 10"))["auroc"] == pytest.approx(0.5, abs=0.1)


def test_the_same_prompts_in_another_dataset_do_not_leak(db, random):
    x, table = (
        random.normal(size=(200, 256)),
        {"text": list(map(str, range(200))), "label": random.integers(2, size=200)},
    )
    db.import_activations(x, table, run="p")
    db.import_activations(x[::-1], {name: values[::-1] for name, values in table.items()}, run="q")
    assert first(db.probe("run = 'p'", test="run = 'q'", kind="ridge"))["accuracy"] < 0.65


def test_intervals_cover_the_truth_in_clustered_data(random):
    """Scores are N(-1, 1) and N(1, 1), and half of their variance is shared within a unit."""
    truths = {"accuracy": 0.8413, "balanced_accuracy": 0.8413, "auroc": 0.9214, "recall_at_fpr": 0.7638}
    units, covered = np.repeat(np.arange(150), 8), []
    for _ in range(200):
        y = random.integers(2, size=150)[units]
        scores = 2 * y - 1 + (random.normal(size=150)[units] + random.normal(size=1200)) / np.sqrt(2)
        found = scores_of(y, (scores > 0) * 1, scores[:, None], units % 5, units)
        found |= scores_of(scores, 2.0 * y - 1, scores[:, None], units % 5, units)
        covered.append(
            [found[f"{name}_low"] <= truth <= found[f"{name}_high"] for name, truth in (truths | {"r2": 0.5}).items()]
        )
    assert np.mean(covered, 0).min() > 0.9
    assert np.mean(covered, 0)[:3].max() < 0.995


def test_cross_validated_intervals_hold_chance_on_noise(db, random):
    db.import_activations(
        dict(enumerate(random.normal(size=(200, 200, 10)))), {"label": np.arange(200) % 2}, run="base"
    )
    table = db.probe(None, kind="mean_difference").table.to_pandas()
    assert 0.92 < ((table.auroc_low < 0.5) & (table.auroc_high > 0.5)).mean() < 0.99


def test_multiclass_auroc_is_one_against_the_rest(random):
    y, chances = random.integers(3, size=90), random.dirichlet([1, 1, 1], 90)
    found = scores_of(y, chances.argmax(1), chances, 0 * y, np.arange(90))
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(y, chances, multi_class="ovr"))
    assert found["recall_at_fpr"] is None


def test_by_splits_or_pools(planted):
    assert planted.probe("layer < 2", by=["layer", "half"]).table.select(["layer", "half", "n_rows"]).to_pydict() == {
        "layer": [0, 0, 1, 1],
        "half": [0, 1, 0, 1],
        "n_rows": [150] * 4,
    }
    assert [first(planted.probe(None, by=()))[name] for name in ("n_rows", "n_groups")] == [900, 300]


def test_another_selection_as_the_test(planted):
    report = planted.probe("half = 0", test="half = 1 AND layer = 1", folds=0)
    (line,) = report.table.to_pylist()
    assert (line["layer"], line["n_rows"], line["n_test"]) == (1, 150, 150)
    assert line["accuracy"] == report.probes[0].score(
        planted.select("half = 1 AND layer = 1").numpy(), ["no", "yes"] * 75
    )


def test_the_transfer_matrix(planted):
    table = planted.probe("layer < 2", across="layer").table
    assert table.select(["layer", "test_layer"]).to_pydict() == {"layer": [0, 0, 1, 1], "test_layer": [0, 1, 0, 1]}
    scores = table["accuracy"].to_pylist()
    assert scores[::3] == planted.probe("layer < 2").table["accuracy"].to_pylist()
    assert max(scores[1:3]) < 0.6
    planted.import_activations(planted.select("layer = 0").numpy(), {"label": ["yes", "no"] * 150}, run="flipped")
    assert np.round(planted.probe("layer = 0", across="dataset").table["accuracy"].to_pylist()).tolist() == [1, 0, 0, 1]


def test_shuffled_labels(planted):
    real, _, noise = planted.probe(None, kind="ridge", permutations=19).table.to_pylist()
    assert (real["p_value"], noise["p_value"] > 0.1) == (0.05, True)
    assert real["shuffled"] == pytest.approx(0.5, abs=0.03)


def test_a_shuffle_respects_units(random):
    units = random.permutation(np.repeat(np.arange(30), 4))

    def shuffled(targets):
        (found,) = controls.shuffled(RowList.of([stretches_of(targets, units)]), 30, random)
        return found.for_each_row(found["target"])

    whole = shuffled(units % 2)
    assert set(np.bincount(units, whole)) == {0, 4}
    assert (whole != units % 2).any()
    nearly = np.where(np.arange(120) == 0, 2, units % 2)  # one mixed unit must not freeze the others
    assert (shuffled(nearly) != nearly).mean() > 0.2
    varying = np.argsort(np.argsort(units, kind="stable")) % 4
    within = shuffled(varying)
    assert (np.bincount(units, within) == np.bincount(units, varying)).all()
    assert (within != varying).any()


def test_the_controls_expose_a_probe_that_reads_a_statistic(db, random):
    y = np.arange(4000) % 2
    confounded, honest = random.normal(size=(2, 4000, 4))
    confounded[:, 0] += 2 * y
    honest[:, 1] += 2 * y
    db.import_activations({0: confounded, 1: honest}, {"label": y}, run="base")
    expressions = ["dim(act, 0)", "row % 3"]
    a, b = db.probe(None, C=1e-4, statistics=expressions, balance=expressions, bins=100).table.to_pylist()
    assert min(a["accuracy"], a["statistics_only"], a["subsampled"], b["matched"], b["subsampled"]) > 0.8
    assert max(a["matched"], b["statistics_only"]) < 0.65
    assert a["n_matched"] < b["n_matched"] < 3200


def test_a_draw_takes_what_is_wanted_of_each_stratum_from_all_pieces(random):
    strata = random.integers(10, size=(5, 400))
    sizes = np.bincount(strata.ravel())
    draw = balancing.Draw(sizes, sizes // np.arange(1, 11), random)
    drawn = [piece[draw.among(piece)] for piece in strata]
    assert (np.bincount(np.concatenate(drawn)) == sizes // np.arange(1, 11)).all()
    assert [len(one) for one in drawn] == pytest.approx([sum(map(len, drawn)) / 5] * 5, rel=0.2)


@pytest.mark.parametrize("label", ["label", "three", "three = 0", "three / 2"])
def test_a_saved_probe_scores_rows_in_sql(planted, label):
    (probe,), x = planted.probe("layer = 0", label=label, folds=0).probes, planted.select("layer = 0").numpy()
    planted.save_probe("p", probe)
    loaded = actdb.open(planted.path).load_probe("p")
    assert (loaded.get_params(), loaded.origin_["selection"]) == (probe.get_params(), "layer = 0")
    assert (loaded.predict(x) == probe.predict(x)).all()
    query = f"SELECT predict(act, 'p') = ({label}), probability(act, 'p', {label}), {label} FROM activations WHERE layer = 0 ORDER BY row"
    hits, chances, truth = zip(*planted.sql(query).fetchall(), strict=True)
    assert list(hits) == list(probe.predict(x) == truth)
    assert_allclose(chances, probe.predict_proba(x)[np.arange(300), probe.classes_.searchsorted(truth)], atol=1e-5)


def test_saving_from_the_command_line(planted, cli):
    command = ("probe", planted.path, "--label", "amount", "--kind", "ridge", "--alpha", "1,10", "--format", "json")
    assert "several probes" in cli(*command, "--save-probe", "p").err
    assert [line["r2"] > 0.3 for line in json.loads(cli(*command, "--save-probe", "p{layer}").out)] == [
        True,
        True,
        False,
    ]
    found = planted.sql("SELECT decision(act, 'p0') FROM activations WHERE layer = 0 ORDER BY row").fetchall()
    assert_allclose(np.ravel(found), planted.load_probe("p0").predict(planted.select("layer = 0").numpy()), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "1"}, "only one class"),
        ({"label": "NULL"}, "NULL in every row"),
        ({"label": "row"}, "300 distinct values"),
        ({"label": "row = 0"}, "no row of class True"),
        ({"label": "lable"}, 'column "lable" not found'),
        ({"label": "[row]"}, "one class or number for each row"),
        ({"label": "amount", "task": "regression"}, "only classifies"),
        ({"label": "1 / three::DOUBLE", "kind": "ridge"}, "infinite"),
        ({"group": "half"}, "2 groups .* for 5 folds"),
        ({"group": "nullif(row, 0)"}, "is NULL in some rows"),
        ({"folds": 1}, "folds cannot be 1"),
        ({"ray": "local", "kind": Ridge()}, "needs its rows in this process"),
        ({"ray": "local", "device": "cuda"}, "runs on its CPUs"),
        ({"C": 0}, "C cannot be 0"),
        ({"kind": "ridge", "C": 2}, "C means nothing"),
        ({"class_weight": {"maybe": 2}}, "class_weight names 'maybe'"),
        ({"statistics": "label"}, "Give numbers"),
        ({"test": "layer = 1"}, "No test rows have the same"),
        ({"test": "layer = 0", "folds": 0}, "share prompts"),
    ],
)
def test_refusals(planted, options, message):
    with pytest.raises(actdb.Error, match=message):
        planted.probe("layer = 0", **options)


def test_what_is_left_out_is_announced(planted):
    with pytest.warns(actdb.Notice, match="100 rows were left out"):
        assert first(planted.probe("layer = 0", label="nullif(three, 2)"))["n_rows"] == 200
    with pytest.warns(actdb.Notice, match="1 groups were left out.*one class"):
        assert len(planted.probe(None, label="three * layer").table) == 2
    with pytest.warns(actdb.Notice, match="did not converge in 2 passes"):
        assert not first(planted.probe("layer = 0", max_passes=2))["converged"]


@pytest.mark.parametrize(
    "options", [{"C": 1e8}, {"kind": "ridge", "alpha": 1e-12}, {"kind": "lda"}, {"kind": "mean_difference"}]
)
@pytest.mark.parametrize("width", [3, 100])
def test_constant_and_separable_rows(db, options, width):
    y = np.arange(40) % 2
    db.import_activations({0: np.full((40, width), 0.3), 1: np.outer(y, np.ones(width))}, {"label": y}, run="base")
    report = db.probe(None, **options)
    assert report.table["accuracy"].to_pylist() == report.table["auroc"].to_pylist() == [0.5, 1]
    assert all(np.isfinite(probe.coef_).all() for probe in report.probes)


def test_statistics_that_decide_the_label_leave_nothing_to_match(world):
    with pytest.warns(actdb.Notice, match="alone decide the label") as caught:
        (line,) = world.db.probe("layer = 0 AND run = 'float32'", balance="label").table.to_pylist()
    assert (line["n_matched"], line["matched"], line["subsampled"]) == (0, None, None)
    assert line["accuracy"] > 0
    assert {one.filename for one in caught} == {__file__}
