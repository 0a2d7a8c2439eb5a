"""Features of stored rows: their values, their sums, and their life in a store."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import actdb
from actdb.dictionaries import encoding
from actdb.readouts import encoder
from actdb.readouts.sparse import largest
from tests.support.dictionaries import RANDOM, Plain, assert_features, explained

pytestmark = pytest.mark.filterwarnings(RANDOM)
LAYERS = dict(enumerate(np.random.default_rng(0).normal(size=(2, 300, 32)).astype(np.float32)))
PLAIN = Plain("jumprelu")
PLAIN.tensors["threshold"][7] = 1e6  # a feature that never fires
EXPECTED = PLAIN.encode(LAYERS[1])
KEYS = [(i // 10, i % 10) for i in range(300)]


@pytest.fixture
def db(db, monkeypatch):
    monkeypatch.setattr(encoding, "_BLOCK_ROWS", 23)
    monkeypatch.setattr(encoder, "_MOST_TILE_ROWS", 9)
    db.import_activations(LAYERS, {"prompt_id": np.arange(300) // 10}, run="base")
    PLAIN.save(db, site="resid_pre", layer=2)  # which is resid_post at layer 1
    return db


@given(st.integers(1, 200), st.integers(1, 30), st.sampled_from([2, 5, 10_000]), st.integers(-3, 1), st.booleans())
def test_the_largest_values_are_those_of_a_sort(width, k, n_levels, offset, positive):
    matrix = np.random.default_rng(width).integers(n_levels, size=(9, width)) + offset * (n_levels // 2)
    expected = np.zeros_like(matrix)
    places = np.argsort(-matrix, kind="stable")[:, :k]
    np.put_along_axis(expected, places, np.take_along_axis(matrix.clip(0) if positive else matrix, places, 1), 1)
    found = largest(torch.tensor(matrix).float(), k, positive=positive)
    lines = sorted(zip(found.rows.tolist(), found.features.tolist(), found.values.tolist(), strict=True))
    assert lines == [(*place, expected[place]) for place in zip(*expected.nonzero(), strict=True)]


def test_features_and_their_statistics(db):
    summary = db.encode("run = 'base'", "sae", part_tokens=70)
    assert_features(db, KEYS, EXPECTED, "run = 'base' AND dictionary = 'sae' AND site = 'resid_post' AND layer = 1")
    stats = db.sql("SELECT n_active, density, mean, max FROM feature_stats ORDER BY feature").df()
    assert_allclose(stats.T, [(EXPECTED > 0).sum(0), (EXPECTED > 0).mean(0), EXPECTED.mean(0), EXPECTED.max(0)], 1e-4)
    (line,), rebuilt, later = (
        db.sql("FROM feature_sets").df().itertuples(),
        PLAIN.decode(EXPECTED),
        np.arange(300) % 10 > 0,
    )
    assert line.variance_explained == pytest.approx(explained(rebuilt, LAYERS[1]))
    assert line.variance_explained_without_first == pytest.approx(explained(rebuilt[later], LAYERS[1][later]))
    assert f"300 rows, {(EXPECTED > 0).sum() / 300:.1f} features a row" in repr(summary) and summary.complete
    assert db.sql("SELECT run FROM runs").fetchall() == [("base",)] and db.verify() == []
    assert db.encode(None, "sae").n_parts_to_do == 0


def test_selections_that_overlap_give_each_row_its_features_once(db):
    is_done = np.zeros(300, bool)
    twice = db.sql("SELECT act FROM activations, range(2) WHERE row % 3 = 0")
    for rows, is_chosen in [("pos > 6", np.arange(300) % 10 > 6), (twice, np.arange(300) % 3 == 0), (None, True)]:
        is_done |= is_chosen
        assert db.encode(rows, "sae", part_tokens=40).features[0]["n_rows"] == is_done.sum()
        assert_features(db, KEYS, EXPECTED * is_done[:, None])
    assert db.encode("pos = 1", "sae").n_parts_to_do == 0 and db.verify() == []


def test_shards_and_resuming(db, tmp_path):
    assert not db.encode("pos > 0", "sae", part_tokens=50, shard="1/2").complete
    other = actdb.open(tmp_path / "copy")
    with pytest.warns(actdb.Notice, match="incomplete"):
        db.copy_to(other.path)
    for store in (db, other):
        with pytest.warns(actdb.Notice, match="features of 'sae' in run 'base' are incomplete: 3 of 6"):
            assert store.sql("SELECT n_rows FROM feature_sets").fetchall() == [(135,)]
        assert store.encode("pos > 0", "sae").n_parts_to_do == 3
        assert_features(store, KEYS, EXPECTED * (np.arange(300) % 10 > 0)[:, None])


def test_features_follow_their_run(db, tmp_path):
    db.encode("pos < 5", "sae")
    db.encode("layer = 0", "neurons:3")
    before = db.sql("SELECT * EXCLUDE (run) FROM features ORDER BY ALL").fetchall()
    db.rename("base", "new")
    for _ in range(2):
        db.copy_to(tmp_path / "copy", "new", store_dtype="float16")
    other = actdb.open(tmp_path / "copy")
    assert other.sql("SELECT * EXCLUDE (run) FROM features WHERE run = 'new' ORDER BY ALL").fetchall() == before
    assert other.verify() == [] and other.encode("pos < 5", "sae").n_parts_to_do == 0
    other.import_activations(LAYERS[0], run="new", replace=True)
    db.remove("new")
    assert len(other.sql("FROM features")) == 0 and len(list(other.path.glob("runs/*"))) == 1
    assert not list(db.path.glob("runs/*")) and not list(db.path.glob("plans/*"))


def test_a_copy_never_mixes_two_encodings(db, tmp_path):
    db.copy_to(tmp_path / "copy")
    other = actdb.open(tmp_path / "copy")
    db.encode(None, "sae")
    other.encode("pos = 0", "sae")
    with pytest.warns(actdb.Notice, match="has encoded run 'base' with 'sae' itself"):
        db.copy_to(other.path)
    other.remove_dictionary("sae")
    Plain(seed=1).save(other)
    with pytest.raises(actdb.Error, match="another dictionary named 'sae'"):
        db.copy_to(other.path)


@pytest.mark.parametrize(
    "pattern", ["runs/*/tables/features/1.parquet", "runs/*/tables/feature_totals/0.parquet", "plan"]
)
@pytest.mark.filterwarnings("ignore:.*has lost its index")
def test_damage_is_found_and_repaired(db, pattern):
    plans = set(db.path.glob("plans/*/rows.parquet"))
    db.encode("pos > 0", "sae", part_tokens=100)
    (path,) = set(db.path.glob("plans/*/rows.parquet")) - plans if pattern == "plan" else db.path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-1])
    assert [str(path) in fault for fault in db.verify()] == [True]
    with pytest.warns(actdb.Notice):
        assert db.verify(repair=True) == []
        db.encode("pos > 0", "sae", part_tokens=100)
    assert_features(db, KEYS, EXPECTED * (np.arange(300) % 10 > 0)[:, None])
    assert db.verify() == [] and len(list(db.path.glob("runs/*"))) == 2


def test_damaged_weights_are_never_used(db):
    (path,) = db.path.glob("dictionaries/*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    assert len(db.verify()) == 1
    with pytest.raises(actdb.Error, match="was altered. Save 'sae' again"):
        db.encode(None, "sae")
    PLAIN.save(db, site="resid_pre", layer=2)
    assert db.encode(None, "sae").complete and db.verify() == []


def test_neurons_need_no_dictionary(db):
    db.encode(None, "neurons:20")
    for layer, rows in LAYERS.items():
        assert_features(db, KEYS, rows * (rows >= np.sort(rows)[:, [-20]]), f"layer = {layer}")
    with pytest.raises(actdb.Error, match="neurons:64"):
        db.encode(None, "neurons")


def test_a_dictionary_that_is_not_sparse_is_stopped(db):
    Plain("relu", n_features=4000).save(db, "dense", layer=0)
    with pytest.raises(actdb.Error, match=r"not sparse.*of its 4,000 features, so 300 rows would need 3.\d+ MB"):
        db.encode(None, "dense")
    assert len(list(db.path.glob("runs/*"))) == 1
    assert db.encode(None, "dense", max_active=3000).complete


@pytest.mark.filterwarnings("error")
def test_the_wrong_rows_get_a_notice(tmp_path):
    """This dictionary rebuilds positive rows exactly."""
    db, rows = actdb.open(tmp_path), np.abs(LAYERS[0])
    db.save_dictionary("sae", {"W_enc": np.eye(32), "W_dec": np.eye(32)}, "resid_post", 0)
    huge_first = np.where(np.arange(300)[:, None] % 10, rows, -100 * rows)
    for run, values in {"right": rows, "wrong": LAYERS[0] - 1, "dead": -rows, "first": huge_first}.items():
        db.import_activations({0: values, 1: values}, {"prompt_id": np.arange(300) // 10}, run=run)
    assert db.encode("run = 'right'", "sae").features[0]["variance_explained"] == 1
    for where, message in [
        ("run = 'wrong'", "explains only .* another layer, site or model"),
        ("run = 'dead'", "has only 0 features a row"),
        ("run = 'first'", "explains 100% of the variance, but .* with first tokens"),
        ("run = 'right' AND layer = 1", "trained on resid_post at layer 0, and is applied to resid_post at layer 1"),
    ]:
        with pytest.warns(actdb.Notice, match=message):
            db.encode(where, "sae")
    assert db.select("run = 'dead'").top(of="sae").fetchall() == []


def test_rows_that_do_not_fit_are_refused(db):
    Plain(width=8).save(db, "narrow")
    Plain().save(db, "anywhere")
    for rows, name, message in [
        (None, "narrow", "takes rows 8 wide"),
        (None, "anywhere", "Select one site and layer"),
        (None, "other", "Saved: 'anywhere', 'narrow', 'sae'"),
        ("pos > 99", "sae", "No rows match"),
    ]:
        with pytest.raises(actdb.Error, match=message):
            db.encode(rows, name)


def test_a_user_s_own_table_named_features_still_works(db):
    features = pd.DataFrame({"prompt_id": [3]})
    relation = db.sql("FROM features")
    assert len(db.sql("FROM feature_sets")) == 0 and relation.fetchall() == [(features.prompt_id[0],)]
    assert len(db.select("prompt_id IN (FROM features)")) == 20
    db.encode(None, "sae")
    with pytest.warns(actdb.Notice, match="and not your variable"):
        db.sql("FROM features")
    del features
    db.sql("DROP TABLE IF EXISTS features; DROP VIEW IF EXISTS features")
    for detour in ("ATTACH ':memory:' AS other; USE other; USE memory", "RESET search_path"):
        db.sql(detour)
        assert len(db.sql("FROM feature_sets")) == 1
    db.sql("CREATE VIEW mine AS SELECT count(*) FROM features")
    assert db.sql("FROM mine").fetchall() == [(np.count_nonzero(EXPECTED),)]
    db.sql("CREATE TABLE features AS SELECT 1")
    assert db.sql("FROM features").fetchall() == [(1,)]


def test_a_run_that_lost_its_plan_does_not_come_back_beside_its_successor(db):
    plans = set(db.path.glob("plans/*"))
    db.encode("layer = 1 AND pos = 0", "sae")
    shutil.rmtree(*set(db.path.glob("plans/*")) - plans)
    with pytest.warns(actdb.Notice, match="lost its index"):
        db.encode(None, "sae")
    db.encode("layer = 1 AND pos = 0", "neurons:1")
    assert_features(db, KEYS, EXPECTED, "dictionary = 'sae'")


def test_the_place_of_a_dictionary_does_not_depend_on_what_is_encoded(db):
    with pytest.warns(actdb.Notice, match="is applied to resid_post at layer 0"):
        db.encode("layer = 0", "sae")
    db.encode("layer = 0", "neurons:2")
    for name, layers in (("sae", {1}), ("neurons:2", {0, 1})):
        assert set(db.select().top(1, of=name).df().layer) == layers
    db.import_activations(LAYERS[1], run="pre", site="resid_pre", layer=2)
    assert db.encode(None, "sae").runs == ("base", "pre")
