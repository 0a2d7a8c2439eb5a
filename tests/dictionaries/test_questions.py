"""Top examples, contexts and pages of features: stored beside rows, stored alone, or not stored at all."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import actdb
from actdb._util.errors import collecting_notices
from actdb.query.reduce.top import Top
from actdb.reports.display import printable
from tests.support.dictionaries import Plain, saelens
from tests.support.models import ragged

TEXTS = [f"<i>{text}" for text in ragged(20, longest=40)]
PLAIN = Plain(n_features=40)
RUNS = ("encoded", "partly", "rows", "features")


@pytest.fixture(scope="module")
def db(tmp_path_factory, tiny):
    db, prompts = actdb.open(tmp_path_factory.mktemp("store")), {"text": TEXTS, "label": [0, 1] * 10}
    PLAIN.save(db, site="resid_post", layer=2)
    with collecting_notices():
        for run in RUNS[:3]:
            db.ingest(prompts, tiny("llama").folder, run=run, layers="1-2")
        db.ingest(
            prompts,
            tiny("llama").folder,
            run="features",
            sites="none",
            encode=["sae", "neurons:2"],
            layers=2,
            part_tokens=90,
        )
        db.encode("run = 'encoded' AND pos < 9", "sae")
        db.encode("run = 'encoded'", "sae", part_tokens=50)
        db.encode("run = 'partly' AND label = 1", "sae")
    return db


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(("where", "per_prompt"), [("true", None), ("label = 1 AND pos > 2", 1), ("pos < 30", 2)])
def test_the_top_rows_of_every_feature(db, run, where, per_prompt):
    rows = db.select(f"run = 'rows' AND layer = 2 AND {where}")
    features, keys = (
        PLAIN.encode(rows.numpy()),
        list(zip(*rows.metadata(["prompt_id", "pos"]).to_pydict().values(), strict=True)),
    )
    top = db.select(f"run = '{run}'").where(where).top(4, of="sae", per_prompt=per_prompt, columns="label").df()
    for feature, values in enumerate(features.T):
        best, own = [], top[top.feature == feature]
        for row in np.argsort(-values):
            if values[row] and len(best) < 4 and sum(keys[one][0] == keys[row][0] for one in best) < (per_prompt or 4):
                best.append(row)
        # Prompts that begin alike have rows that are level but for rounding, so any of those may be listed.
        listed = [keys.index(key) for key in zip(own.prompt_id, own.pos, strict=True)]
        np.testing.assert_allclose([values[listed], own.value], [values[best]] * 2, atol=1e-3)
        assert list(own["rank"]) == list(range(1, len(set(listed)) + 1)) and (own.label == own.prompt_id % 2).all()
        assert (own.prompt_id.value_counts() <= (per_prompt or 4)).all()


def test_of_equal_values_the_earlier_row_wins_in_whatever_order_they_come():
    top, rows = Top.empty(0, 3, 2, np.full(1, -np.inf, np.float32)), np.arange(12)[::-1].copy()
    lines = {"feature": np.zeros(12, np.int32), "value": np.ones(12, np.float32), "row": rows, "prompt_id": rows // 3}
    top.add_features(pa.record_batch(lines), by_prompt=True)
    assert top.rows.tolist() == [[0, 1, 3]]


def test_every_run_has_its_own_lists(db):
    top = db.select().top(1, of="sae")
    assert sorted(top.aggregate("run, count(*)").fetchall()) == [(run, len(top) // 4) for run in sorted(RUNS)]
    with pytest.raises(actdb.Error, match="No rows match"):
        db.select("pos < 0").top(of="sae")


def test_conditions_are_tried_once_on_rows_that_were_not_kept_too(db):
    def select():
        wanted = pd.DataFrame({"id": [5]})  # noqa: F841 (the query reads it)
        return db.select("prompt_id IN (FROM wanted)")

    assert set(select().top(1, of="sae").project("run, prompt_id").fetchall()) == {(run, 5) for run in RUNS}
    by_vector = db.select("norm(act) > 0")
    assert len(by_vector.where("run = 'rows'").top(1, of="sae"))
    with pytest.raises(actdb.Error, match="Run 'features' kept only the features"):
        by_vector.top(of="sae")


def test_context_needs_no_vector(db):
    top = db.select("run = 'features'").top(2, of="sae")
    found = top.project(
        "context(act, 3), context(run, prompt_id, pos, 3), context('rows', prompt_id, pos, 3), prompt_id, pos"
    )
    for *texts, prompt, pos in found.fetchall():
        text = TEXTS[prompt]
        assert texts == [f"{text[max(pos - 3, 0) : pos]}[[{text[pos]}]]{text[pos + 1 : pos + 4]}"] * 3
    assert db.sql("SELECT context('rows', 0, 999), context('rows', 0, 0)[:6]").fetchall() == [(None, "[[<]]i")]
    for use in (lambda: top.project("norm(act)").fetchall(), lambda: db.select(top).numpy()):
        with pytest.raises(actdb.Error, match="kept only the features of resid_post at layer 2"):
            use()
    with pytest.raises(actdb.Error, match="the run 'other'"):
        db.sql("SELECT context('other', 0, 0)").fetchall()


@pytest.mark.parametrize("run", RUNS)
def test_prompts_coloured_by_a_feature(db, run):
    rows = db.select("run = 'rows' AND layer = 2")
    features, prompts = PLAIN.encode(rows.numpy()), rows.metadata("prompt_id")[0].to_numpy()
    feature = features.max(0).argmax()
    html = db.show(f"run = '{run}'", of="sae", feature=feature, limit=1).html
    shown = np.array(re.findall(r'title="pos \d+: ([^"]+)"', html), float)
    np.testing.assert_allclose(
        shown, features[prompts == int(re.search(r"prompt (\d+)<", html)[1]), feature], rtol=1e-3
    )
    assert "<i>" not in html and shown.max() == pytest.approx(features.max(), 1e-3)


def test_a_feature_s_page(db):
    ((feature, n_active),) = db.sql(
        "SELECT feature, n_active FROM feature_stats WHERE run = 'features' AND dictionary = 'sae' ORDER BY 2 DESC LIMIT 1"
    ).fetchall()
    html = db.show_feature("sae", feature, "run = 'features'").html
    assert f"active in {n_active} of {sum(map(len, TEXTS))} rows" in html and "<i>" not in html
    assert html.count("<h2>From ") >= 2 and html.count("<img") == 1
    token = db.top_tokens(PLAIN.tensors["W_dec"][feature], run="features")["token"][0].as_py()
    assert re.search(r'promotes</td><td[^>]*><span class="token">([^<]*)', html)[1] == printable(token)
    assert "What it adds to the stream" in db.show_feature("neurons:2", 0, "run = 'features'").html
    for use, message in [
        (lambda: db.show_feature("sae", 40), "from 0 to 39"),
        (lambda: db.show_feature("neurons:2", 0), "these rows are of several"),
        (lambda: db.show(None, feature=1), "needs its dictionary"),
        (lambda: db.show(None, "pos", of="sae", feature=1), "both colour"),
    ]:
        with pytest.raises(actdb.Error, match=message):
            use()


def test_the_command_line(tmp_path, cli):
    store, page = tmp_path / "store", tmp_path / "page.html"
    actdb.open(store).import_activations(np.random.default_rng(0).normal(size=(20, 32)), run="base")
    assert cli("save-dictionary", store, "sae", saelens(tmp_path / "sae", PLAIN.tensors), "--layer", 0).status == 0
    encoded = cli("encode", store, "sae", "--where", "prompt_id > 1")
    assert "18 rows" in encoded.out and "--center" in encoded.err
    for words in (("show", store, "--of", "sae", "--feature", 3), ("show-feature", store, "sae", 3)):
        assert cli(*words, "-o", page).status == 0 and "Feature 3 of sae" in page.read_text()
    assert "None are shown" in page.read_text()
    assert [cli("remove-dictionary", store, "sae").status for _ in range(2)] == [0, 2]
