"""Kept attention, against the weights of eager attention on solo prompts."""

import numpy as np
import pandas as pd
import pytest
import torch

import actdb
from actdb.ingest.engines.hf import patterns
from tests.reports.test_pictures import MARKUP, Document
from tests.support.circuits import assert_attention, attention_of
from tests.support.models import Tiny, build, ragged

TEXTS = ["ab c" + text for text in ragged(9, longest=22)]
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be packed")


@pytest.mark.parametrize(
    ("family", "k", "options"),
    [
        ("gpt2", 3, {"batch_tokens": 17, "part_tokens": 40}),  # packs and parts that cut through prompts
        ("gpt2", "all", {"pack": False}),
        ("gpt_neox", "all", {"batch_tokens": 17}),
        ("llama", 3, {}),  # grouped queries
        ("qwen3", 3, {}),  # norms on queries and keys
        ("mistral", "all", {}),  # a window
        ("gemma2", "all", {}),  # a soft cap
        ("gpt_oss", 3, {}),  # sinks
        ("deepseek_v3", 3, {}),  # keys that are wider than values
        ("bert", "all", {}),  # which sees ahead
    ],
)
def test_weights_equal_eager_attention_s(db, tiny, family, k, options):
    model = tiny(family)
    db.ingest(TEXTS, model.folder, sites="none", attention=k, **options)
    assert_attention(db, model, TEXTS, 99 if k == "all" else k)
    found = db.sql(
        "SELECT any_value(entropy) FROM attention WHERE prompt_id = 2 GROUP BY layer, head, pos ORDER BY layer, head, pos"
    )
    expected = torch.special.entr(torch.tensor(model.attention(TEXTS[2]))).sum(3)
    np.testing.assert_allclose(np.ravel(found.fetchall()), expected.flatten(), atol=1e-4)
    assert db.verify() == []


def test_a_bias_in_the_mask_counts(db, tmp_path):
    """Falcon's ALiBi. The weights, with the values, give the heads' own outputs."""
    model = Tiny(build("falcon", alibi=True, multi_query=False, parallel_attn=False), tmp_path / "model")
    db.ingest(TEXTS[2:3], model.folder, sites="attn_v,attn_heads", layers=0, attention="all")
    values, outputs = (db.select(f"site = '{site}'").numpy() for site in ("attn_v", "attn_heads"))
    weights = np.nan_to_num(attention_of(db, TEXTS[2:3])[0][0])
    found = np.einsum("hqk,khd->qhd", weights, values.reshape(len(values), 4, -1))
    np.testing.assert_allclose(found.reshape(outputs.shape), outputs, atol=1e-4)


def test_in_bfloat16_at_a_gpu_s_batch_size(db, tmp_path):
    model = Tiny(build("llama").bfloat16(), tmp_path / "model")
    model.model.float()
    db.ingest(TEXTS, model.folder, sites="none", attention="all", dtype="bfloat16", batch_tokens=16_384)
    for found, text in zip(attention_of(db, TEXTS), TEXTS, strict=True):
        assert np.nanmean(np.abs(found - model.attention(text))) < 0.005


@pytest.mark.parametrize(("family", "reason"), [("bloom", "attention interface"), ("mamba", "no heads were found")])
def test_other_attention_is_refused_by_name(db, tiny, family, reason):
    with pytest.raises(actdb.Error, match=f"cannot be kept: .*{reason}"):
        db.ingest(TEXTS, tiny(family).folder, attention=4)
    assert not db.path.exists()


@pytest.mark.parametrize(
    ("family", "changes", "option"), [("gemma2", {"query_pre_attn_scalar": 4}, "softcap"), ("gpt_oss", {}, "s_aux")]
)
def test_weights_that_do_not_give_the_model_s_output_are_caught(db, tmp_path, monkeypatch, family, changes, option):
    model, real = Tiny(build(family, **changes), tmp_path / "model"), patterns._weights
    db.ingest(TEXTS, model.folder, attention=4)
    assert_attention(db, model, TEXTS, 4)

    def forgetful(call, *others):
        return real(patterns.Call(**vars(call) | {"options": call.options | {option: None}}), *others)

    monkeypatch.setattr(patterns, "_weights", forgetful)
    with pytest.raises(actdb.Error, match="from what its heads give"):
        db.ingest(TEXTS, model.folder, run="wrong", attention=4)


def test_kept_tokens_and_layers_under_an_edit(db, tiny):
    model = tiny("llama")
    db.ingest(TEXTS, model.folder, attention="all", tokens="last", layers="1-2", edit="zero:site=attn_q:heads=1.2")
    with model.editing(("attn_q", 1, lambda rows: rows[:, 16:24].zero_())):
        for found, text in zip(attention_of(db, TEXTS), TEXTS, strict=True):
            assert np.isnan(found[0]).all() and np.isnan(found[:, :, :-1]).all()
            np.testing.assert_allclose(found[1:, :, -1], model.attention(text)[1:, :, -1], atol=1e-4)


def test_a_hybrid_has_attention_in_some_layers(db, tiny):
    model = tiny("qwen3_5_text")
    db.ingest(TEXTS[:2], model.folder, attention="all")
    found = attention_of(db, TEXTS[:2])[0]
    assert np.isnan(found[[0, 2]]).all()
    np.testing.assert_allclose(np.nan_to_num(found[1]), model.attention(TEXTS[0])[0], atol=1e-4)


def test_a_long_prompt_never_holds_its_square(db, tmp_path, monkeypatch):
    model, sizes, real = Tiny(build("llama", max_position_embeddings=2000), tmp_path / "m"), [], patterns._weights
    monkeypatch.setattr(patterns, "_weights", lambda *given: sizes.append((found := real(*given))[0].numel()) or found)
    text = "".join(ragged(200))[:1500]
    db.ingest([text], model.folder, sites="none", attention=2, layers=1)
    assert max(sizes) <= 4 * 64 * 1500
    found = db.sql("SELECT max(weight) FROM attention WHERE head = 3 GROUP BY pos ORDER BY pos").fetchall()
    np.testing.assert_allclose(np.ravel(found), model.attention(text)[1, 3].max(1), atol=1e-4)


@pytest.mark.parametrize("k", [4, "all"])
def test_the_disk_need_is_known_and_shards_join(db, tiny, tmp_path, k):
    texts, options = ragged(150, longest=40), {"sites": "none", "attention": k, "part_tokens": 1500}
    needed = db.ingest(texts, tiny().folder, dry_run=True, **options).n_bytes
    db.ingest(texts, tiny().folder, shard="1/2", **options)
    assert db.ingest(texts, tiny().folder, **options).complete
    used = sum(path.stat().st_size for path in db.path.rglob("*.parquet"))
    assert 0.5 * needed < used < needed
    db.copy_to(tmp_path / "copy", progress=False)
    n_weights = 12 * sum(min(i + 1, 99 if k == "all" else k) for text in texts for i in range(len(text)))
    assert actdb.open(tmp_path / "copy").sql("SELECT count(*) FROM attention").fetchall() == [(n_weights,)]
    with pytest.raises(actdb.Error, match="other attention"):
        db.ingest(texts, tiny().folder, **options | {"attention": 5})


@pytest.mark.parametrize("sites", ["none", "resid_post,mlp_out"])
def test_head_scores_come_from_whole_rows(db, tiny, sites):
    model = tiny("llama")
    db.ingest(
        {"text": TEXTS, "odd": [i % 2 for i in range(9)]}, model.folder, sites=sites, attention=1, batch_tokens=30
    )
    expected = []
    for text in TEXTS[1::2]:
        weights = model.attention(text)
        for i in range(1, len(text)):
            row, copies = weights[1:, :, i], np.array([j for j in range(i) if text[j] == text[i]], int)
            expected.append([row[..., i - 1], row[..., 0], row[..., copies].sum(2), row[..., copies + 1].sum(2)])
    report = db.analyze("attention", "pos > 0 AND layer > 0", by="odd")
    found = report.table.to_pandas().query("odd == 1")
    assert set(found.n_rows) == {len(expected)}
    kinds = ["previous", "first", "duplicate", "induction"]
    np.testing.assert_allclose(found[kinds].T, np.mean(expected, 0).reshape(4, -1), atol=1e-5)
    np.testing.assert_array_equal(report.plot().axes[5].images[0].get_array().ravel(), found.previous)


def test_the_page_draws_the_last_token_s_weights_over_the_text(db, tiny, cli, tmp_path):
    db.ingest(MARKUP, tiny().folder, sites="none", attention="all", run="<b>")
    assert cli("show", db.path, "--heads", "1.2,2.0", "-o", tmp_path / "a.html").status == 0
    document = Document((tmp_path / "a.html").read_text())
    assert document.prompts == [text for text in MARKUP for _ in range(2)]
    assert not {tag for tag, _ in document.tags} & {"script", "img"}
    styles = [own["style"] for tag, own in document.tags if "tabindex" in own][: len(MARKUP[0])]
    opacities = [float(style.rpartition(",")[2][:-1]) for style in styles]
    np.testing.assert_allclose(opacities, 0.75 * tiny().attention(MARKUP[0])[1, 2, -1], atol=0.02)


def test_refusals_and_a_user_s_own_table(db, tiny):
    db.ingest(["ab"], tiny().folder)
    attention = pd.DataFrame({"a": [7]})  # noqa: F841
    assert db.sql("FROM attention").fetchall() == [(7,)]
    with pytest.raises(actdb.Error, match="kept attention. Ingest one with attention=8"):
        db.analyze("attention")
    for options, message in [({"attention": 0}, "cannot be 0"), ({"attention": 2, "tokens": "mean"}, "pooled row")]:
        with pytest.raises(actdb.Error, match=message):
            db.ingest(["ab"], tiny().folder, run="other", **options)
    db.ingest(["ab"], tiny().folder, run="other", attention=2, layers=2)
    for heads, message in [(2.1, "Give text"), ("1.0", "no attention in layer 1"), ("2.4", "no head 4")]:
        with pytest.raises(actdb.Error, match=message):
            db.show(None, heads=heads)
