"""One score for an example: each pool against a plain reference, and what each can find."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import softmax
from sklearn.linear_model import RidgeClassifier

import actdb
from actdb.probes.solvers import bags, descent
from actdb.probes.solvers.network import Networks
from actdb.readouts.pooling import like_lengths, pooled
from actdb.readouts.pools import Pool
from benchmarks.monitors import POOLS, planted
from tests.support.data import add_run


def plain_pool(pool, outputs):
    """One example's scores, from its outputs [rows, outputs]."""
    kind, _, size = pool.partition(":")
    n = int(float(size or 1))
    if kind == "attention":
        values, keys = outputs[:, :-n].reshape(len(outputs), n, -1), outputs[:, -n:]
        return sum(softmax(keys[:, head]) @ values[:, head] for head in range(n))
    if kind == "softmax":
        return (softmax(outputs / float(size), axis=0) * outputs).sum(0)
    if kind == "rolling":
        return np.max([outputs[i : i + n].mean(0) for i in range(max(1, len(outputs) - n + 1))], axis=0)
    return {"mean": outputs.mean(0), "last": outputs[-1]}.get(kind, np.sort(outputs, axis=0)[-n:].mean(0))


def first(report):
    return report.table.to_pylist()[0]


@pytest.fixture(scope="module")
def needles(tmp_path_factory):
    """One row among 75 to 225 carries the label. `few` has short examples, for what need not be learned well."""
    db, random = actdb.open(tmp_path_factory.mktemp("store")), np.random.default_rng(0)
    lengths = random.integers(75, 225, 240)
    rows, metadata = planted(lengths, 16, 6)
    db.import_activations(rows, metadata | {"coin": random.integers(2, size=240).repeat(lengths)}, run="base")
    lengths = random.integers(1, 12, 90)
    rows, metadata = planted(lengths, 6, 4)
    add_run(db, "few", rows + 1000, metadata | {"three": metadata["prompt_id"] % 3, "half": np.arange(len(rows)) % 2})
    return db


def examples_of(db, run):
    (batch,) = db.select(f"run = '{run}'").batches(10**6, per="prompt", columns="label")
    ends = batch["lengths"].cumsum()
    return np.split(batch["act"].astype(float), ends[:-1]), batch["label"][ends - 1]


@pytest.mark.parametrize("pool", [*POOLS, "softmax:0.3", "top:1", "rolling:1"])
@given(
    lengths=st.lists(st.sampled_from([1, 2, 3, 4, 5, 9, 700]), min_size=1, max_size=6), n_scores=st.sampled_from([1, 3])
)
def test_each_pool_is_its_definition(pool, lengths, n_scores):
    n_heads = Pool.parse(pool).n_heads
    outputs = np.random.default_rng(lengths).normal(-2, 3, (sum(lengths), n_scores * max(n_heads, 1) + n_heads))
    expected = [plain_pool(pool, own) for own in np.split(outputs, np.cumsum(lengths)[:-1])]
    assert_allclose(pooled(Pool.parse(pool), torch.tensor(outputs), np.array(lengths)), expected, atol=1e-9)


@given(st.lists(st.integers(1, 5000), min_size=1))
def test_tiles_hold_every_example_once_with_little_padding(lengths):
    lengths = np.array(lengths)
    tiles = like_lengths(lengths, 4000)
    assert sorted(np.concatenate(tiles)) == list(range(len(lengths)))
    for own in (lengths[tile] for tile in tiles):
        assert len(own) == 1 or (own.sum() <= 4000 and len(own) * own.max() <= 2 * own.sum() + 1024)


@pytest.mark.parametrize("pool", ["max", "top:2", "softmax:1", "attention:1", "attention:4"])
def test_one_token_is_found(needles, pool):
    assert first(needles.probe("run = 'base'", pool=pool, folds=3))["auroc"] > 0.95


def test_the_mean_misses_it(needles):
    assert first(needles.probe("run = 'base'", pool="mean"))["auroc"] < 0.7


def test_attention_finds_a_token_of_the_negative_class(needles):
    assert first(needles.probe("run = 'base'", pool="attention:2", positive=0, folds=3))["auroc"] > 0.95


@pytest.mark.parametrize(
    "options", [*({"pool": pool} for pool in POOLS), {"pool": "max", "kind": "mlp", "hidden": 8, "seeds": 2}]
)
def test_random_labels_are_at_chance(needles, options):
    line = first(needles.probe("run = 'base' AND pos < 30", "coin", folds=3, **options))
    assert line["auroc_low"] < 0.5 < line["auroc_high"]


@pytest.mark.parametrize("pool", ["mean", "last"])
@pytest.mark.parametrize("kind", ["logistic", "lda", RidgeClassifier()])
def test_a_linear_pool_is_an_ordinary_probe_on_pooled_rows(needles, db, pool, kind):
    examples, labels = examples_of(needles, "few")
    db.import_activations(np.array([plain_pool(pool, rows) for rows in examples]), {"label": labels}, run="few")
    found, expected = needles.probe("run = 'few'", pool=pool, kind=kind), db.probe(None, kind=kind)
    assert_allclose(found.predictions["score"], expected.predictions["score"], atol=5e-3)


@pytest.mark.parametrize("label", ["label", "three"])
@pytest.mark.parametrize(
    "options", [{"pool": "rolling:3"}, {"pool": "attention:2"}, {"pool": "top:2", "kind": "mlp", "hidden": (5, 4)}]
)
def test_a_probe_scores_alike_everywhere(needles, tmp_path, options, label):
    """Its weights in plain NumPy, against the estimator, the saved probe, SQL and the exported file."""
    probe = needles.probe("run = 'few'", label, folds=0, **options).probes[0]
    needles.save_probe("p", probe)
    needles.export_probe("p", tmp_path / "p.safetensors")

    def plain(rows):
        outputs = rows @ probe.coef_.T + probe.intercept_
        for weights, bias in probe.later_layers_:
            outputs = outputs.clip(0) @ weights.T + bias
        return plain_pool(options["pool"], outputs)

    examples, _ = examples_of(needles, "few")
    expected, module = (
        np.array([plain(rows) for rows in examples]).squeeze(),
        actdb.load_probe(tmp_path / "p.safetensors"),
    )
    assert_allclose(needles.load_probe("p").decision_function(examples), expected, atol=1e-8)
    assert_allclose([module(torch.tensor(rows)) for rows in examples], expected, atol=5e-3)
    alone = needles.select("run = 'few'").metadata("project(act, 'p')")[0].to_pylist()
    assert_allclose(alone, [plain(row[None]) for row in np.vstack(examples)], atol=5e-3)
    predictions = needles.evaluate("p", "run = 'few'").predictions
    assert predictions["predicted"].to_pylist() == probe.predict(examples).tolist()
    if label == "label":
        assert_allclose(predictions["score"], expected, atol=1e-3)
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, examples)), True, torch.nan, "left")
    assert_allclose(module(padded, padded[..., 0].isfinite()), expected, atol=5e-3)


def test_an_mlp_learns_what_no_line_can(db):
    x = np.random.default_rng(0).normal(size=(600, 3))
    db.import_activations(x, {"label": x[:, 0] * x[:, 1] > 0}, run="base")
    report = db.probe(None, kind="mlp", hidden=16, folds=2, C=[1, 1e-4])
    assert first(report)["accuracy"] > 0.9 > 0.65 > first(db.probe(None))["accuracy"] and first(report)["C"] == 1
    assert report.probes[0].predict_proba(x).shape == (600, 2)


def test_no_network_learns_from_its_held_out_examples(db):
    """Each example has a dimension of its own, in which only its own label could move a weight."""
    labels = np.arange(60) % 2
    db.import_activations(
        np.eye(60).repeat(2, axis=0), {"prompt_id": np.arange(120) // 2, "label": labels.repeat(2)}, run="base"
    )
    report = db.probe(None, pool="max", seeds=2, C=1e3, standardize=False)
    assert first(report)["auroc_low"] < 0.5 < first(report)["auroc_high"]


@pytest.mark.parametrize("pool", ["attention:2", "rolling:3"])
def test_an_example_longer_than_a_tile_gives_the_same_gradient(monkeypatch, pool):
    rows, pool, found = torch.randn(50, 4, generator=torch.Generator().manual_seed(0)), Pool.parse(pool), []
    own = bags.Bags(lambda places: rows[places], np.array([0, 3]), np.array([3, 47]), torch.zeros(4))
    for n_rows in (1000, 8):
        monkeypatch.setattr(bags.Bags, "tile_rows", lambda self, n_outputs=0, n=n_rows: n)
        weights = rows[:8].reshape(2, 4, 4).clone().requires_grad_()
        for _, shares in Networks([(weights, torch.zeros(2, 4))], pool).shares(own):
            shares.sum().backward()
        found.append(weights.grad)
    assert_allclose(*found, atol=1e-5)


def test_seeds_repeat_and_the_best_is_kept(needles, monkeypatch):
    real, seen = descent.Descent._inner_losses, []
    monkeypatch.setattr(descent.Descent, "_inner_losses", lambda *args: seen.append(real(*args)) or seen[-1])
    options = {"pool": "attention:1", "positive": 0, "folds": 2}
    assert first(needles.probe("run = 'base'", seeds=4, **options))["auroc"] > 0.95  # odd seeds look for low scores
    assert [len(losses) for losses in seen[:5]] == [12, 12, 6, 6, 3]
    assert (
        needles.probe("run = 'few'", seeds=3, **options).table == needles.probe("run = 'few'", seeds=3, **options).table
    )


def test_controls_and_transfer_go_by_example(needles):
    line = first(
        needles.probe(
            "run = 'few'",
            pool="max",
            folds=2,
            permutations=1,
            statistics="dim(act, 0)",
            balance="prompt_id // 30",
            bins=2,
        )
    )
    assert (
        line["n_rows"] == 90
        and line["accuracy"] > 0.8 > line["shuffled"]
        and line["matched"] > 0.7
        and 0 < line["statistics_only"] < 0.8
    )
    line = first(
        needles.probe("run = 'base' AND prompt_id < 160", test="run = 'base' AND prompt_id >= 160", pool="max")
    )
    assert line["n_test"] == 80 and line["auroc"] > 0.95


@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_examples_may_interleave_or_span_prompts(needles):
    halves = needles.probe("run = 'few'", pool="max", per=["prompt_id", "half"], max_passes=1)
    assert first(halves)["n_rows"] == len(
        needles.sql("SELECT DISTINCT prompt_id, half FROM activations WHERE run = 'few'")
    )
    assert not first(halves)["converged"]
    assert (
        first(needles.probe("run = 'few'", pool="last", per="prompt_id % 20", group="prompt_id % 20"))["n_rows"] == 20
    )


@pytest.mark.parametrize("shuffle", [False, True])
def test_batches_of_whole_examples(needles, shuffle):
    rows = needles.select("run = 'few'")
    x, table = rows.numpy(), rows.metadata(["prompt_id", "half"]).to_pandas()
    seen = []
    for batch in rows.batches(5, per=["prompt_id", "half"], columns=["row", "prompt_id"], shuffle=shuffle):
        assert (len(batch["act"]) <= 5 or len(batch["lengths"]) == 1) and (batch["act"] == x[batch["row"]]).all()
        seen += [own.tolist() for own in np.split(batch["row"], batch["lengths"].cumsum()[:-1])]
    assert sorted(seen) == sorted(own.index.tolist() for _, own in table.groupby(["prompt_id", "half"]))
    assert (seen != sorted(seen)) == shuffle
    assert list(rows.where("false").batches(per="prompt")) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"pool": pool}, "pool cannot be") for pool in ("top", "top:0", "softmax:0", "mean:2", "attention:999", 3)),
        ({"pool": "max", "kind": "lda"}, "trained with its probe"),
        ({"per": "prompt_id"}, "Add a pool"),
        ({"pool": "mean", "label": "half"}, "differs between the rows of one example"),
        ({"pool": "mean", "per": "label"}, "rows of several groups"),
        ({"pool": "max", "ray": "local"}, "in this process"),
        ({"pool": "max", "control_task": "half"}, "single rows"),
        ({"hidden": 5}, "means nothing to kind 'logistic'"),
        ({"kind": "mlp", "hidden": (10**6,)}, "hidden cannot be"),
        ({"pool": "max", "seeds": 10**4}, "at most 256"),
        ({"pool": "max", "group": "prompt_id % 6", "folds": 2}, "say when to stop"),
    ],
)
def test_refusals(needles, options, message):
    with pytest.raises(actdb.Error, match=message):
        needles.probe("run = 'few'", **options)
