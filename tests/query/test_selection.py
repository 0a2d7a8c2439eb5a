"""Selections: what comes out, in which order, and the reductions over it."""

import functools

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA
from torch.utils.data import DataLoader

import actdb
from actdb.query.scan import tiles
from actdb.query.select import batches
from tests.query.test_sql import conditions, groupings
from tests.support.data import add_run


@given(where=conditions, form=st.sampled_from(["condition", "call", "relation", "refined"]))
def test_rows_and_metadata_come_in_one_order(world, where, form):
    db, frame = world.db, world.frame.query(where)
    selection = {
        "condition": lambda: db.select(where),
        "call": lambda: db.select(f"norm(act) > 0 AND {where} -- a comment"),
        "relation": lambda: db.select(db.sql(f"SELECT act FROM activations WHERE {where} ORDER BY hash(row)")),
        "refined": lambda: db.select(db.sql("SELECT act, label FROM activations")).where("abs(pos) >= 0").where(where),
    }[form]()
    assert len(selection) == len(frame)
    assert_array_equal(selection.numpy(), world.x[frame.index].astype(np.float32))
    for places in (-1, [len(frame) - 1, 0, 0], slice(1, None, 2)):
        assert_array_equal(selection[places], world.x[frame.index][places])
    assert selection.metadata(["run", "row", "mark"]).to_pylist() == frame[["run", "row", "mark"]].to_dict("records")
    pieces = list(selection.batches(100, columns=["row + layer"]))
    assert_array_equal(np.vstack([piece["act"] for piece in pieces]), world.x[frame.index])
    assert_array_equal(np.concatenate([piece["row + layer"] for piece in pieces]), frame.row + frame.layer)


def test_a_random_condition_is_drawn_once(world):
    selection = world.db.select("run = 'bfloat16' AND layer = 0 AND random() < 0.5")
    table = selection.arrow()
    assert 200 < len(table) == len(selection) < 400
    assert_array_equal(np.stack(table["act"].to_numpy()), world.x[table["row"].to_numpy()])


def test_a_relation_may_repeat_rows_and_bring_columns(world):
    relation = world.db.sql(
        "SELECT act, n, 'mine' AS label FROM activations, range(2) t(n) WHERE run = 'bfloat16' AND layer = 0 "
        "AND row < 3"
    )
    selection = world.db.select(relation)
    assert_array_equal(selection.numpy(), world.x[[0, 0, 1, 1, 2, 2]])
    assert selection.where("abs(n) = 1").metadata(["label", "pos"]).to_pydict() == {
        "label": ["mine"] * 3,
        "pos": [0, 1, 2],
    }
    assert_allclose(selection.mean(), world.x[:3].mean(0), atol=1e-6)


@pytest.mark.parametrize(("where", "dtype"), [("run = 'bfloat16'", torch.bfloat16), ("pos = 1", torch.float32)])
def test_safetensors(world, tmp_path, where, dtype):
    selection = world.db.select(where)
    selection.save(tmp_path / "x.safetensors")
    saved = safetensors.torch.load_file(tmp_path / "x.safetensors")["act"]
    assert saved.dtype == dtype
    assert torch.equal(saved.float(), selection.torch())
    assert pq.read_table(tmp_path / "x.metadata.parquet") == selection.metadata()


def test_a_selection_outlives_other_runs_and_sees_new_vectors(db):
    db.import_activations(np.eye(3), {"rowid": [1, 1, 2], "n": [1, None, 3]}, run="a")
    db.import_activations(np.eye(2), {"topic": ["x", "y"]}, run="b")
    selections = (
        db.select("run = 'a' AND topic IS DISTINCT FROM 'x'"),
        db.select(db.sql("FROM activations WHERE run = 'a'")),
    )
    db.remove("b")
    for value, selection in enumerate(selections):
        actdb.open(db.path).save_vector("v", [value, 0, 0])
        assert selection.where("abs(row) = 0").metadata(["dot(act, 'v')", "topic"]).to_pylist() == [
            {"dot(act, 'v')": value, "topic": None}
        ]
        assert [batch["n"].dtype for batch in selection.batches(1, columns="n")] == [np.float64] * 3


def test_mistakes(db):
    db.import_activations(np.ones((2, 2)), run="narrow")
    db.import_activations(np.ones((2, 3)), run="wide")
    for call, message in [
        (lambda: db.select("lable = 1"), 'column "lable" not found'),
        (lambda: db.select("true); DROP VIEW runs; SELECT (1"), "not a column or a SQL expression"),
        (lambda: db.select(db.sql("SELECT pos AS act FROM activations")), "no `act` column"),
        (lambda: db.select().metadata("unnest([1, 2])"), "one value for each row"),
        (lambda: db.select().where(None), "not a column or a SQL expression"),
        (db.select().numpy, "mixed widths"),
        (db.select().mean, "mixed widths"),
        (db.select("layer = 9").mean, "No rows match 'layer = 9'"),
        (lambda: db.select("run = 'wide'").pca(1), "all the same"),
        (lambda: db.select().batches(0), "batch_size cannot be 0"),
        (lambda: list(db.select("run = 'wide'").moments(by="random()")), "not random"),
        (lambda: actdb.open(db.path, memory="lots"), "memory cannot be 'lots'"),
    ]:
        with pytest.raises(actdb.Error, match=message):
            call()
    assert db.select("layer = 9").numpy().shape == (0, 0)
    assert list(db.select("layer = 9").batches(shuffle=True)) == []
    assert [len(m.mean) for m in db.select().moments(by="run")] == [2, 3]


@pytest.fixture(scope="module")
def sorted_rows(tmp_path_factory):
    db = actdb.open(tmp_path_factory.mktemp("sorted"))
    add_run(
        db, "base", np.arange(10_007.0)[:, None] * [1, 1], {"label": np.arange(10_007) // 1001, "name": ["n"] * 10_007}
    )
    return db.select()


@pytest.fixture(params=["fits the buffer", "larger than the buffer"])
def buffer(request, monkeypatch):
    if request.param != "fits the buffer":
        monkeypatch.setattr(batches, "_BUFFER_ROWS", 2000)
        monkeypatch.setattr(batches, "_BLOCKS_PER_BUFFER", 200)


def test_a_shuffle_is_real(sorted_rows, buffer):
    def epoch(seed):
        return list(sorted_rows.batches(256, shuffle=True, seed=seed, columns=["label", "row"]))

    def order(seed):
        return np.concatenate([batch["row"] for batch in epoch(seed)])

    assert sorted(order(0)) == list(range(10_007))
    assert (order(0) == order(0)).all()
    assert (order(0) == order(1)).mean() < 0.01
    assert (np.abs(np.diff(order(0))) == 1).mean() < 0.01
    for batch in epoch(0)[:-1]:
        assert_array_equal(batch["act"][:, 0], batch["row"])
        assert np.bincount(batch["label"], minlength=10).max() < 0.25 * 256


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded", "ignore:This DataLoader will create")
@pytest.mark.parametrize("shuffle", [True, False])
def test_workers_and_ranks_split_an_epoch(sorted_rows, buffer, shuffle):
    epochs = [[], []]
    for rank in range(2):
        dataset = sorted_rows.dataset(100, shuffle=shuffle, columns=["row", "name"], rank=rank, world_size=2)
        loader = DataLoader(dataset, batch_size=None, num_workers=2, persistent_workers=True)
        for number, rows in enumerate(epochs):
            dataset.set_epoch(number)
            found = list(loader)
            assert len(found) == len(dataset)
            assert all(torch.equal(batch["act"][:, 1].long(), batch["row"]) for batch in found)
            rows += torch.cat([batch["row"] for batch in found]).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10_007))
    assert (epochs[0] != epochs[1]) == shuffle


def test_spawned_workers_and_equal_ranks(sorted_rows):
    datasets = [sorted_rows.dataset(834, drop_last=True, rank=rank, world_size=3) for rank in range(3)]
    assert [len(list(dataset)) for dataset in datasets] == [3, 3, 3]
    loader = DataLoader(datasets[0], batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert all(torch.equal(a["act"], b["act"]) for a, b in zip(loader, datasets[0], strict=True))


@given(where=conditions, by=groupings, up_to=st.sampled_from(["mean", "variance", "covariance"]))
def test_moments(world, where, by, up_to):
    found = list(world.db.select(where).moments(up_to, by=by))
    groups = [group for _, group in world.frame.query(where).groupby(by, dropna=False)]
    for moments, group in zip(found, groups, strict=True):
        x = world.x[group.index]
        assert moments.n_rows == len(x)
        assert moments.key == {name: None if group[name].isna().all() else group[name].iloc[0] for name in by}
        assert_allclose(moments.mean, x.mean(0), atol=1e-6)
        if up_to != "mean" and len(x) > 1:
            assert_allclose(moments.variance, x.var(0, ddof=1), atol=1e-12)
    merged, x = functools.reduce(lambda a, b: a.merge(b), found), world.x[world.frame.eval(where)]
    assert_allclose(merged.mean, x.mean(0), atol=1e-6)
    if up_to == "covariance":
        assert_allclose(merged.covariance, np.cov(x.T), atol=1e-12)


def test_threads_share_the_work(world, monkeypatch):
    monkeypatch.setattr(tiles, "_VALUES_PER_THREAD", 50)
    monkeypatch.setattr(tiles, "MAX_THREADS", 3)
    assert_array_equal(world.db.select().numpy(), world.x)
    expected = [world.x[group.index].mean(0) for _, group in world.frame.groupby("mark")]
    assert_allclose([m.mean for m in world.db.select().moments(by="mark")], expected, atol=1e-6)


def test_wide_covariances_in_waves_far_from_zero(tmp_path):
    db = actdb.open(tmp_path / "store", memory="200MB")
    x = np.random.default_rng(0).normal(1e4, 1, (5, 30, 1500)).astype(np.float32)
    db.import_activations(dict(enumerate(x)), run="base")
    for moments, rows in zip(db.select().moments("covariance", by="layer"), x, strict=True):
        assert_allclose(moments.covariance, np.cov(rows.T.astype(float)), atol=1e-9)
    db.import_activations(np.ones((2, 4000)), run="wide")
    with pytest.raises(actdb.Error, match="needs a memory budget of"):
        db.select("run = 'wide'").moments("covariance")


def test_cross_covariance(world):
    first, other = world.db.select("run = 'bfloat16'"), world.db.select("run = 'float32' AND layer = 1")
    for layer, moments in enumerate(first.moments("covariance", by="layer", other=other)):
        x, y = world.x[600 * layer : 600 * layer + 600], world.x[3000:]
        assert_allclose(moments.covariance, np.cov(x.T, y.T)[:12, 12:], atol=1e-12)
    a, b, c = first.moments("covariance", by="label", other=world.db.select("run = 'float16'"))
    assert_allclose(
        a.merge(b).merge(c).covariance, np.cov(world.x[:1200].T, world.x[1200:2400].T)[:12, 12:], atol=1e-12
    )
    with pytest.raises(actdb.Error, match="do not line up"):
        first.moments("covariance", other=other.where("pos > 0"))


def test_other_prompts_do_not_line_up(db):
    for run in "ab":
        db.import_activations(np.eye(2), {"text": ["same", run]}, run=run)
    with pytest.raises(actdb.Error, match="1 pairs differ in prompt or token"):
        db.select("run = 'a'").moments("covariance", other=db.select("run = 'b'"))


def test_pca(world):
    pca, reference = world.db.select().pca(3), PCA(3).fit(world.x)
    assert_allclose(pca.explained_variance_ratio, reference.explained_variance_ratio_)
    world.db.save_vector("pca", pca)
    projected = world.db.sql("SELECT project(act, 'pca') FROM activations ORDER BY run, layer, row").fetchall()
    assert_allclose(np.array(projected)[:, 0], reference.transform(world.x), atol=1e-5)
