"""Probes and vectors applied as a model runs, held to the same on stored rows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import actdb
from actdb._util.errors import collecting_notices
from tests.ingest.prompts.test_chats import PLAIN, chat, tokenizer_with
from tests.support.contract import measured
from tests.support.models import ragged

TEXTS = ragged(60, longest=20)
PROMPTS = {"text": TEXTS, "label": ["cc" in text for text in TEXTS], "three": [len(text) % 3 for text in TEXTS]}
PROBES = {
    "plain": {},
    "classes": {"label": "three"},
    "mlp": {"kind": "mlp", "hidden": 6, "pool": "rolling:3"},
    "heads": {"pool": "attention:2", "control": "run = 'base' AND layer = 1", "fpr": 0.2},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    db = actdb.open(tmp_path_factory.mktemp("store"))
    db.ingest(PROMPTS, tiny("llama").folder)
    with collecting_notices():
        for name, options in PROBES.items():
            db.save_probe(name, db.probe("layer = 1", folds=0, max_passes=30, **options).probes[0])
    db.save_vector("a, b", np.arange(32))
    return db


@pytest.fixture
def db(trained, tmp_path):
    trained.copy_to(tmp_path / "store", progress=False)
    return actdb.open(tmp_path / "store")


@pytest.mark.parametrize("options", [{}, {"part_tokens": 7, "batch_tokens": 16}, {"sites": "resid_post", "layers": 0}])
def test_values_and_pooled_scores_are_those_of_the_stored_rows(db, tiny, options):
    """Parts of 7 tokens cut through prompts, whose pools must still see all their rows."""
    db.ingest(PROMPTS, tiny("llama").folder, run="m", measure=",".join(PROBES), **{"sites": "none"} | options)
    rows = db.select("run = 'base' AND layer = 1")
    for name in PROBES:
        expected = np.concatenate(rows.metadata(f"project(act, '{name}')")[0].to_numpy())
        assert_allclose(measured(db, name), expected, atol=1e-3)
    for name in ("mlp", "heads"):
        found = db.sql(f"FROM pooled_scores WHERE name = '{name}' ORDER BY prompt_id").df()
        assert_allclose(found.score, db.evaluate(name, rows).predictions["score"], atol=1e-3)
        assert (found.flagged == (found.score > db.load_probe(name).origin_.get("threshold", 0))).all()
    assert db.sql(
        "SELECT DISTINCT site, layer, detail FROM measures WHERE name = 'classes' ORDER BY ALL"
    ).fetchall() == [("resid_post", 1, c) for c in "012"]
    assert bool(len(db.select("run = 'm'"))) == ("sites" in options) and db.verify() == []


@pytest.mark.parametrize("tokens", ["last", "mean", "0,-1"])
def test_a_vector_is_measured_at_the_chosen_rows(db, tiny, tokens):
    db.ingest(PROMPTS, tiny("llama").folder, run="m", measure="a, b", layers="0,2", tokens=tokens)
    query = "SELECT value, dot(act, 'a, b') FROM measures FULL JOIN (FROM activations WHERE run = 'm') USING (run, site, layer, prompt_id, pos)"
    assert_allclose(*np.array(db.sql(query).fetchall()).T, rtol=1e-4, atol=1e-2)


def test_each_reply_of_a_chat_is_pooled_by_itself(db, tiny):
    chats = [
        {"text": chat(a, b, "q", a), "label": len(a) % 2 == 0}
        for a, b in zip(ragged(30, 1, 9), ragged(30, 2, 9), strict=True)
        if a == a.strip() and b == b.strip()
    ]
    options = {"model": tiny("llama").folder, "tokenizer": tokenizer_with(PLAIN), "layers": 1}
    db.ingest(chats, run="chats", role="assistant", **options)
    db.save_probe("turns", db.probe("run = 'chats'", pool="mean", per="reply", folds=0).probes[0])
    db.ingest(chats, run="m", role="assistant", sites="none", measure="turns", part_tokens=30, **options)
    expected = db.evaluate("turns", "run = 'chats'").predictions.select(["prompt_id", "turn", "score"]).to_pandas()
    assert_allclose(db.sql("SELECT prompt_id, turn, score FROM pooled_scores ORDER BY ALL").df(), expected, atol=1e-3)
    with pytest.warns(actdb.Notice, match="trained on the tokens of role='assistant'"):
        db.ingest(chats, run="all", measure="turns", **options)
    with pytest.warns(actdb.Notice, match="tokens of the roles 'assistant'.*also have 'template', 'user'"):
        db.evaluate("turns", "run = 'all'")
    origin = db.probe("run = 'all' AND role = 'assistant'", folds=0).probes[0].origin_
    assert (origin["tokens"], origin["roles"]) == ("all", ["assistant"])


@pytest.mark.parametrize(("options", "where"), [({"span": "chars=0,1"}, "true"), ({}, "pos_from_end < 2")])
def test_a_probe_knows_that_it_saw_only_some_tokens(db, tiny, options, where):
    db.ingest(PROMPTS, tiny("llama").folder, run="few", layers=1, **options)
    db.save_probe("few", db.probe(f"run = 'few' AND {where}", pool="mean", folds=0).probes[0])
    with pytest.warns(actdb.Notice, match="only some tokens"):
        db.ingest(TEXTS, tiny("llama").folder, run="m", sites="none", measure="few")


def test_a_replacement_copies_the_measures_that_it_has(db, tiny):
    options = {"model": tiny("llama").folder, "sites": "none", "measure": "heads", "part_tokens": 25}
    db.ingest(TEXTS[::2], run="m", **options)
    assert db.ingest(TEXTS, run="m", replace=True, **options).n_prompts_reused >= 30
    db.ingest(TEXTS, run="fresh", **options)
    assert_allclose(measured(db, "heads"), measured(db, "heads", "fresh"), atol=1e-3)
    assert len(db.sql("FROM pooled_scores")) == 120


@pytest.mark.filterwarnings("ignore:bfloat16 moves")
def test_in_bfloat16_the_probe_still_works_in_float32(db, tiny):
    db.ingest(PROMPTS, tiny("llama").folder, run="m", measure="mlp", layers=1, dtype="bfloat16", batch_tokens=16_384)
    assert_allclose(measured(db, "mlp"), db.select("run = 'm'").metadata("decision(act, 'mlp')")[0], atol=1e-3)


def test_notices_and_refusals(db, tiny):
    options = {"model": tiny("llama").folder, "sites": "none"}
    with pytest.warns(actdb.Notice, match="trained on resid_post at layer 1, and is applied to resid_post at layer 2"):
        db.ingest(TEXTS, run="m", measure="plain:layers=2", **options)
    with pytest.warns(actdb.Notice, match="a run with tokens='all'"):
        db.ingest(TEXTS, run="last", measure="heads", tokens="last", **options)
    with pytest.raises(actdb.Error, match="is 32 wide, and mlp_hidden is 48"):
        db.ingest(TEXTS, run="wide", measure="a, b:site=mlp_hidden", **options)
    db.ingest(TEXTS, run="v", measure="a, b", **options)
    db.save_vector("a, b", np.full(32, 1e38))
    with pytest.raises(actdb.Error, match="made from other probes or vectors"):
        db.ingest(TEXTS, run="v", measure="a, b", **options)
    with pytest.raises(actdb.Error, match="gives NaN or infinity in prompt"):
        db.ingest(TEXTS, run="huge", measure="a, b", **options)
    with pytest.raises(actdb.Error, match="attention heads, so it is no direction"):
        db.ingest(TEXTS, tiny("llama").folder, run="steered", edit="steer:vector=heads:layers=1")


def test_a_sweep_over_scales(db, tiny, tmp_path):
    prompts, model = {"text": TEXTS[:5], "answer": [" a"] * 5}, tiny("llama").folder
    report = db.sweep(prompts, model, score="answer", edit="steer:vector=plain:layers=1", scales=[2, -1.5, 0])
    db.ingest(prompts, model, run="one", score="answer", sites="none", edit="steer:vector=plain:layers=1:scale=-1.5")
    assert report.table["scale"].to_pylist() == [-1.5, 0, 2] and abs(report.table["change"][1].as_py()) < 1e-4
    assert report.table["after"][0].as_py() == pytest.approx(
        db.sql("SELECT avg(logprob) FROM scores WHERE run = 'one'").fetchall()[0][0], abs=1e-4
    )
    grid = db.sweep(
        prompts, model, run="grid", score="answer", edit="steer:vector=plain", over="scales", scales="1,2", layers="0-1"
    )
    assert [len(line.get_xdata()) for line in grid.plot().axes[0].lines[1:]] == [2, 2]
    for options, message in [
        ({"over": "scales"}, "needs them"),
        ({"scales": "1,x"}, "scales cannot be"),
        ({"scales": "1"}, "needs a steering edit"),
    ]:
        with pytest.raises(actdb.Error, match=message):
            db.sweep(prompts, model, run="bad", score="answer", **options)
