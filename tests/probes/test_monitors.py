"""Judging a probe and shipping it: its positive class, threshold, curves, mistakes, file and page."""

import copy
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.ensemble import RandomForestClassifier
from sklearn.svm import LinearSVC

import actdb

ROWS, CONTROL = "run = 'base' AND layer = 0", "run = 'harmless'"


def first(report):
    return report.table.to_pylist()[0]


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    """Deceptive rows lie further along dimension 0. The harmless ones lie between the classes, and have no topic."""
    db, random = actdb.open(tmp_path_factory.mktemp("store")), np.random.default_rng(0)
    y = np.arange(400) % 2
    layers = {layer: random.normal(size=(400, 4)) + 2.5 * np.outer(y, np.eye(4)[layer]) for layer in (0, 1)}
    metadata = {
        "label": np.array(["honest", "deceptive"])[y],
        "topic": np.arange(400) // 10,
        "text": [f"<b>{i}" for i in range(400)],
    }
    db.import_activations(layers, metadata, run="base", checkpoint="tiny")
    db.import_activations({0: random.normal(0.3, 1, (250, 4)), 1: random.normal(0.3, 1, (250, 4))}, run="harmless")
    db.import_activations(
        layers[0][:100] + 0.1, {"label": metadata["label"][:100], "text": [f"new {i}" for i in range(100)]}, run="new"
    )
    db.save_probe("p", db.probe(ROWS, positive="deceptive", control=CONTROL, fpr=0.02).probes[0])
    return db


@pytest.mark.parametrize("kind", ["logistic", "mean_difference", "mlp", LinearSVC(), RandomForestClassifier(5)])
def test_high_scores_mean_the_positive_class_and_the_report_names_it(db, kind):
    for positive, detected in ((None, "honest"), ("deceptive", "deceptive")):
        report = db.probe(ROWS, kind=kind, positive=positive, folds=2, **{"hidden": 8} if kind == "mlp" else {})
        found = report.predictions.to_pandas()
        assert first(report)["positive"] == detected and detected in repr(report)
        assert metrics.roc_auc_score(found.label == detected, found.score) > 0.85
        assert (found.label == found.predicted).mean() == pytest.approx(first(report)["accuracy"])
        assert report.probes[0].predict([[9, 0, 0, 0]]) == ["deceptive"]


def test_the_threshold_is_the_least_that_few_enough_control_examples_exceed(db):
    report = db.probe("run = 'base'", positive="deceptive", control=CONTROL, fpr=0.02)
    for line, probe in zip(report.table.to_pylist(), report.probes, strict=True):
        scores = np.sort(probe.decision_function(db.select(f"{CONTROL} AND layer = {line['layer']}").numpy()))
        assert line["threshold"] == probe.origin_["threshold"] == pytest.approx(scores[-6], abs=1e-4)
        own = report.predictions.to_pandas().query(f"layer == {line['layer']}")
        assert [line["recall"], line["false_positive_rate"]] == pytest.approx(list(own.groupby("label").flagged.mean()))
        assert line["recall_low"] < line["recall"] < line["recall_high"] and line["n_control"] == 250


def test_each_fold_has_its_own_threshold(db, monkeypatch):
    """A fold's offset moves its scores and its threshold alike."""
    from actdb.probes import validation

    expected, real = first(db.probe(ROWS, control=CONTROL)), validation.fit

    def shifted(*args):
        fits = real(*args)
        fits[0][0].bias[:] += 8
        return fits

    monkeypatch.setattr(validation, "fit", shifted)
    assert first(db.probe(ROWS, control=CONTROL))["recall"] == expected["recall"]


def test_the_interval_of_recall_covers_the_truth(tmp_path):
    """Here the true recall at 5% is known: the positives are 2 standard deviations from the control."""
    db, random = actdb.open(tmp_path), np.random.default_rng(0)
    kinds = np.tile(np.repeat([0, 1], 100), 100)
    db.import_activations(
        random.normal(2 * kinds)[:, None], {"label": kinds, "trial": np.arange(20_000) // 200}, run="base"
    )
    db.save_probe("p", db.probe(None, folds=0).probes[0])
    table = db.evaluate("p", "label = 1", control="label = 0", fpr=0.05, by="trial").table.to_pandas()
    assert 0.9 <= ((table.recall_low < 0.639) & (table.recall_high > 0.639)).mean() < 1


def test_curves_and_confusion_are_those_of_the_predictions(db):
    report = db.evaluate("p", ROWS, control=CONTROL)
    found, roc = report.predictions.to_pandas(), report.roc.to_pandas()
    harmless = db.evaluate("p", f"{CONTROL} AND layer = 0", "").predictions
    assert "label" not in harmless.column_names and sum(harmless["flagged"].to_pylist()) == 5
    sides = found.score[found.label == "honest"], found.score[found.label == "deceptive"], harmless["score"].to_numpy()
    bins = report.distributions.to_pandas()
    for scores, rate, share in zip(
        sides, ("false_positive_rate", "recall", "control_rate"), ("negative", "positive", "control"), strict=True
    ):
        assert_allclose(roc[rate], [(scores > threshold).mean() for threshold in roc.threshold], atol=0.005)
        assert_allclose(bins[share], np.histogram(scores, [*bins.score_from, np.inf])[0] / len(scores), atol=0.005)
    assert metrics.auc(roc.false_positive_rate, roc.recall) == pytest.approx(first(report)["auroc"], abs=0.005)
    assert (
        report.confusion.to_pandas().set_index(["label", "predicted"]).n.to_dict()
        == found.groupby(["label", "predicted"]).size().to_dict()
    )
    assert found.text.tolist() == [f"<b>{i}" for i in found.prompt_id]
    assert [len(axes.lines) for axes in report.plot().axes] == [2, 1]


def test_evaluate_keeps_the_probe_s_own_threshold(db):
    line, probe = first(db.evaluate("p", "run = 'new'")), db.load_probe("p")
    flagged = (
        probe.decision_function(db.select("run = 'new' AND label = 'deceptive'").numpy()) > probe.origin_["threshold"]
    )
    assert (line["threshold"], line["recall"], line["positive"]) == (
        probe.origin_["threshold"],
        flagged.mean(),
        "deceptive",
    )
    assert first(db.evaluate("p", "run = 'new' AND label = 'honest'"))["recall"] is None
    assert db.evaluate("p", ROWS, control=CONTROL, fpr=0.2).probes[0].origin_["threshold"] < line["threshold"]


def test_another_layer_gets_a_notice(db):
    uses = (
        lambda rows: db.sql(f"SELECT decision(act, 'p') FROM activations WHERE {rows}").fetchall(),
        lambda rows: db.select(rows).metadata("predict(act, 'p')"),
        lambda rows: db.evaluate("p", rows),
        lambda rows: db.show(rows, probe="p"),
    )
    for use in uses:
        use(ROWS)
        with pytest.warns(
            actdb.Notice, match="trained on resid_post at layer 0, and is applied to resid_post at layer 1"
        ):
            use("run = 'base' AND layer = 1")


def test_the_exported_file_knows_the_probe(db, tmp_path):
    db.export_probe("p", tmp_path / "p.safetensors")
    module, rows = actdb.load_probe(tmp_path / "p.safetensors"), db.select(ROWS)
    facts = module.model, module.site, module.layer, module.pool, module.positive, module.threshold
    assert facts == ("tiny", "resid_post", 0, None, "deceptive", db.load_probe("p").origin_["threshold"])
    assert_allclose(module(rows.torch()), rows.metadata("decision(act, 'p')")[0], atol=1e-5)
    with torch.autocast("cpu", torch.bfloat16):
        assert module(rows.torch().bfloat16().view(4, 100, 4)).dtype == torch.float32
    with pytest.raises(actdb.Error, match=r"shape \[3, 5\]"):
        module(torch.zeros(3, 5))
    with safetensors.safe_open(tmp_path / "p.safetensors", "pt") as file:
        metadata = file.metadata()
    for name, own, message in [("other", None, "not in the format"), ("cut", metadata, "is damaged")]:
        safetensors.torch.save_file({"bias": torch.zeros(1)}, tmp_path / name, own)
        with pytest.raises(actdb.Error, match=message):
            actdb.load_probe(tmp_path / name)


def test_a_page_s_tokens_add_up_to_the_score(tmp_path):
    db, random = actdb.open(tmp_path), np.random.default_rng(0)
    ids = np.arange(60).repeat(3)
    db.import_activations(
        random.normal(ids[:, None] % 2, 1, (180, 4)),
        {"prompt_id": ids, "label": ids % 2, "token": ["<i>"] * 180},
        run="base",
    )
    db.save_probe("<p>", db.probe(None, pool="attention:2", folds=0).probes[0])
    html = db.show(None, probe="<p>", limit=4).html
    shares = np.array(re.findall(r'title="pos \d: ([^"]+)"', html), float).reshape(4, 3)
    assert_allclose(shares.sum(axis=1), np.sort(db.evaluate("<p>", None).predictions["score"])[:-5:-1], atol=5e-3)
    assert html.count("flagged as 1") == 4 and "<i>" not in html and "of &lt;p&gt; (attention:2)" in html


def test_the_control_task_tells_reading_from_memorising(tmp_path):
    """The label is in one dimension. The other dimensions name the word at layer 0, and are noise at layer 1."""
    db, random = actdb.open(tmp_path), np.random.default_rng(0)
    words = random.integers(40, size=2000)
    layers = {0: np.eye(40)[words], 1: random.normal(size=(2000, 40))}
    db.import_activations(
        {n: np.column_stack([x, words % 2]) for n, x in layers.items()}, {"label": words % 2, "word": words}, run="base"
    )
    table = db.probe(None, control_task="word").table.to_pandas()
    assert list(table.accuracy) == [1, 1] and table.selectivity[0] == 0 and table.selectivity[1] > 0.25
    with pytest.warns(actdb.Notice, match="too few words"):
        assert first(db.probe("layer = 0", control_task="1"))["selectivity"] is None


def test_the_seed_reaches_an_estimator_that_has_none(db):
    found = [
        db.probe(ROWS, kind=RandomForestClassifier(2, random_state=own), seed=7, folds=0).probes[0] for own in (None, 3)
    ]
    assert [probe[-1].random_state for probe in found] == [7, 3]


def test_a_test_set_need_not_have_the_group(db):
    expected = first(db.probe(ROWS, test="run = 'new'"))["accuracy"]
    assert first(db.probe(ROWS, test="run = 'new'", group="topic"))["accuracy"] == expected
    with_own = db.sql(f"SELECT act, topic AS own FROM activations WHERE {ROWS}")
    assert first(db.probe(with_own, test="run = 'new'", group="own"))["accuracy"] == expected
    with pytest.raises(actdb.Error, match="400 test prompts are training prompts too"):
        db.probe(with_own, test=ROWS, group="own")


def test_a_copy_of_a_report_keeps_its_tables(db):
    report = copy.deepcopy(db.probe(ROWS))
    assert len(report.roc) and len(report.confusion) == 4
    with pytest.raises(actdb.Error, match="is a copy"):
        _ = report.predictions


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db: db.probe(ROWS, positive="lying"), "positive cannot be 'lying'.*'deceptive', 'honest'"),
        (lambda db: db.probe(ROWS, "topic % 3", positive=1), "is for two classes"),
        (lambda db: db.probe(ROWS, "topic % 3", control=CONTROL), "a probe of two classes"),
        (
            lambda db: db.probe(ROWS, control=CONTROL, fpr=0.001),
            "cannot be set on 250 control examples. Give at least 1,000",
        ),
        (lambda db: db.probe(ROWS, control=f"{CONTROL} AND layer = 1"), "No control rows go with"),
        (lambda db: db.probe(ROWS, folds=0).predictions, "no predictions"),
        (lambda db: db.evaluate("p", ROWS, fpr=0.1), "needs another threshold"),
        (lambda db: db.evaluate("p", ROWS, "topic"), "classes that the training rows lack"),
        (lambda db: db.evaluate("p", f"{CONTROL} AND layer = 0"), "NULL in every row"),
        (lambda db: db.export_probe("p", "p.pt"), "End the name in .safetensors"),
        (lambda db: db.show(ROWS, "pos", probe="p"), "both colour"),
        (lambda db: actdb.load_probe("p"), "Cannot read p"),
    ],
)
def test_refusals(db, call, message):
    with pytest.raises(actdb.Error, match=message):
        call(db)


def test_a_control_among_the_training_rows_gets_a_notice(db):
    with pytest.warns(actdb.Notice, match="200 control rows are among the labelled rows"):
        db.probe(ROWS, control=f"{ROWS} AND label = 'honest'", positive="deceptive")


def test_the_commands(db, cli, tmp_path):
    words = [
        "--where",
        ROWS,
        "--label",
        "label = 'honest'",
        "--positive",
        "false",
        "--control",
        CONTROL,
        "--pool",
        "max",
        "--per",
        "prompt",
    ]
    trained = cli(
        "probe",
        db.path,
        *words,
        "--folds",
        2,
        "--kind",
        "mlp",
        "--hidden",
        "4,3",
        "--save-probe",
        "q",
        "--plot",
        tmp_path / "roc.png",
    )
    assert trained.status == 0 and "recall (95%)" in trained.out and db.load_probe("q").origin_["positive"] is False
    assert (
        len(
            cli(
                "evaluate", db.path, "q", "--where", "run = 'new'", "--part", "predictions", "--format", "csv"
            ).out.splitlines()
        )
        == 101
    )
    assert cli("export-probe", db.path, "q", tmp_path / "q.safetensors").status == 0
    assert actdb.load_probe(tmp_path / "q.safetensors").pool == "max"
    assert cli("show", db.path, "--where", ROWS, "--probe", "q", "-o", tmp_path / "q.html").status == 0


def test_a_control_comes_from_the_probe_s_own_model(tmp_path):
    db, random = actdb.open(tmp_path), np.random.default_rng(0)
    y = np.arange(200) % 2
    for model, offset in (("a", 0), ("b", 9)):
        db.import_activations(random.normal(offset + 3 * y)[:, None], {"label": y}, run=model, checkpoint=model)
        db.import_activations(random.normal(offset, 1, (300, 1)), run=f"harmless {model}", checkpoint=model)
    control = "run LIKE 'harmless%'"
    table = db.probe("run IN ('a', 'b')", control=control, fpr=0.05).table.to_pandas()
    assert list(table.n_control) == [300, 300] and (table.recall > 0.8).all()
    also_own = f"{control} OR (run = 'a' AND prompt_id < 20)"
    assert first(db.probe("run = 'a' AND prompt_id >= 20", control=also_own))["n_control"] == 320
    with pytest.raises(actdb.Error, match="mix models or layers.*'harmless b'"):
        db.probe("run = 'a'", control=control, by=[])


def test_a_control_of_the_training_prompts_gets_a_notice(tmp_path):
    db, y = actdb.open(tmp_path), np.arange(200) % 2
    for run in "ab":
        db.import_activations(
            np.random.default_rng(0).normal(y)[:, None], {"label": y, "text": list(map(str, range(200)))}, run=run
        )
    with pytest.warns(actdb.Notice, match="100 control prompts are among the labelled"):
        db.probe("run = 'a'", control="run = 'b' AND label = 0")


def test_casting_a_loaded_probe_does_not_round_it(db, tmp_path):
    db.export_probe("p", tmp_path / "p.safetensors")
    module, rows = actdb.load_probe(tmp_path / "p.safetensors"), db.select(ROWS).torch()
    expected = module(rows)
    assert torch.equal(torch.nn.Sequential(module).to(torch.bfloat16)(rows), expected)


def test_a_probe_with_a_new_threshold_says_where_that_was_set(db):
    with pytest.warns(actdb.Notice, match="is applied to"):
        (probe,) = db.evaluate("p", "run = 'base' AND layer = 1", control=CONTROL).probes
    assert (probe.origin_["by"]["layer"], probe.origin_["layer"]) == (1, 0)
    with pytest.raises(actdb.Error, match="ProbeClassifier is no name"):
        db.evaluate(probe, ROWS)


def test_a_report_that_an_early_release_pickled_still_prints(db):
    report = db.probe(ROWS)
    old = object.__new__(type(report))
    old.__setstate__(
        {"table": report.table, "probes": report.probes, "_by": ["run", "site", "layer"], "_tested_by": []}
    )
    assert repr(old) == repr(report)


@pytest.mark.parametrize("label", ["topic < 20", "topic // 20", "(topic // 20 + 0.1)::DOUBLE"])
def test_scores_alone_whatever_the_type_of_the_classes(db, label):
    db.save_probe("typed", db.probe(ROWS, label, folds=0, task="classification").probes[0])
    assert len(db.evaluate("typed", "run = 'new'", "").predictions) == 100
