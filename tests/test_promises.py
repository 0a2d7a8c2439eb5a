"""Programs keep working, and stores keep opening."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import actdb
from tests.released import surface
from tests.released.make_store import (
    PROMPTS,
    contents,
    half_attention,
    half_encoding,
    half_estimates,
    half_replacement,
    half_run,
    half_sampling,
    tiny_model,
)
from tests.support.contract import replies
from tests.support.dictionaries import RANDOM, Plain, assert_features

STORES = sorted(path.parent.name for path in Path(surface.__file__).parent.glob("*/store"))


def test_the_public_surface(tmp_path):
    found, pinned = set(surface.lines(tmp_path)), set(surface.PINNED.read_text().splitlines())
    assert sorted(pinned - found) == [], "These were promised. Put them back."
    assert sorted(found - pinned) == [], "To promise these too, run: python -m tests.released.surface"


@pytest.mark.filterwarnings("ignore:.*is incomplete")
@pytest.mark.parametrize("name", STORES)
def test_a_released_store_opens_whole(name, tmp_path):
    folder = Path(surface.__file__).with_name(name)
    db = actdb.open(shutil.copytree(folder / "store", tmp_path / "store"))
    assert db.verify() == []
    for path in folder.glob("*.parquet"):  # one for each view that its release had
        view, expected = path.stem, pq.read_table(path)
        found = contents(db, view).select(expected.column_names)
        assert len(expected), view
        assert Counter(map(str, found.to_pylist())) == Counter(map(str, expected.to_pylist())), view
    rows = db.select("run = 'base' AND layer = 2")
    scores = rows.metadata("decision(act, 'probe')").column(0)
    np.testing.assert_allclose(db.load_probe("probe").decision_function(rows.numpy()), scores, atol=1e-3)
    db.import_activations(np.eye(2), run="new")
    db.remove("edited")
    assert db.verify() == []


@pytest.mark.filterwarnings("ignore:The name of column")
@pytest.mark.parametrize("name", STORES)
def test_a_released_store_s_unfinished_run_resumes(name, tmp_path):
    db = actdb.open(shutil.copytree(Path(surface.__file__).with_name(name) / "store", tmp_path / "store"))
    summary = half_run(db, tiny_model(tmp_path))
    assert (summary.complete, summary.n_parts_to_do, db.verify()) == (True, 1, [])


def test_a_released_store_s_unfinished_replacement_resumes(tmp_path):
    db = actdb.open(shutil.copytree(Path(surface.__file__).with_name("format1_replaced") / "store", tmp_path / "store"))
    summary = half_replacement(db, tiny_model(tmp_path))
    assert (summary.complete, summary.n_parts_to_do, db.verify()) == (True, 2, [])
    assert db.sql("SELECT n_prompts FROM runs WHERE run = 'replaced'").fetchall() == [(4,)]


def test_a_released_store_s_head_is_recognised(tmp_path):
    """Its run `held` was made from memory, and only the hash of its head ties it to this folder."""
    db = actdb.open(shutil.copytree(Path(surface.__file__).with_name("format1_head") / "store", tmp_path / "store"))
    model, vector = tiny_model(tmp_path), np.arange(32)
    assert db.top_tokens(vector, "held", model=model) == db.top_tokens(vector, "base", model=model)


@pytest.mark.filterwarnings("ignore:.*is incomplete")
def test_a_released_monitor_scores_as_it_did_and_its_sampling_resumes(tmp_path):
    folder = Path(surface.__file__).with_name("format1_features")
    db = actdb.open(shutil.copytree(folder / "store", tmp_path / "store"))
    expected = db.sql("SELECT score FROM pooled_scores ORDER BY prompt_id").fetchnumpy()["score"]
    rows = db.select("run = 'base' AND layer = 2")
    np.testing.assert_allclose(db.evaluate("monitor", rows, "").predictions["score"], expected, atol=1e-3)
    module = actdb.load_probe(folder / "monitor.safetensors")
    np.testing.assert_allclose(module(rows.torch().view(6, -1, 32)), expected, atol=1e-3)
    model = tiny_model(tmp_path)
    assert half_sampling(db, model).complete
    # The same seed still draws the same replies.
    assert replies(db, "half drawn") == replies(db, "sampled")[:4]


@pytest.mark.filterwarnings("ignore:.*incomplete", "ignore:The name of column", RANDOM)
def test_a_released_dictionary_encodes_as_it_did_and_its_encoding_resumes(tmp_path):
    db = actdb.open(shutil.copytree(Path(surface.__file__).with_name("format1_features") / "store", tmp_path / "store"))
    summary = half_encoding(db)
    assert summary.complete and summary.n_parts_to_do < summary.n_parts
    rows = db.select("run = 'base' AND layer = 2 AND pos > 0")
    assert_features(db, rows, Plain("gated", n_features=40).encode(rows.numpy()), "run = 'base'")
    options = {"run": "features", "sites": "none", "encode": "sae", "edit": "zero:dictionary=sae:features=1"}
    assert db.ingest(PROMPTS, tiny_model(tmp_path), **options).n_parts_to_do == 0


@pytest.mark.filterwarnings("ignore:.*incomplete", "ignore:The name of column")
def test_released_attention_and_estimates_resume(tmp_path):
    db = actdb.open(shutil.copytree(Path(surface.__file__).with_name("format1_circuits") / "store", tmp_path / "store"))
    model, anew = tiny_model(tmp_path), actdb.open(tmp_path / "anew")
    assert half_attention(db, model).n_parts_to_do < half_attention(anew, model).n_parts_to_do
    query = "SELECT weight FROM attention WHERE run = 'attended' ORDER BY prompt_id, pos, head, weight"
    np.testing.assert_allclose(db.sql(query).fetchall(), anew.sql(query).fetchall(), atol=1e-4)
    np.testing.assert_allclose(*(half_estimates(one, model).table["estimate"] for one in (db, anew)), atol=1e-4)
    report = db.report("estimated")
    assert (report.agreement["n_confirmed"].to_pylist(), report.table["recovered"].null_count) == ([2], 2)
