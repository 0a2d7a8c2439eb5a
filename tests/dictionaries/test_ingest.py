"""Dictionaries as a model runs: encoding with no rows kept, and edits of features, held to plain hooks."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import actdb
from tests.support.contract import sequences, stored
from tests.support.dictionaries import RANDOM, Plain, assert_features, explained, sparsify
from tests.support.models import assert_rows, ragged

pytestmark = pytest.mark.filterwarnings(RANDOM)
TEXTS = ragged(12, longest=14)
KEYS = [(i, pos) for i, text in enumerate(TEXTS) for pos in range(len(text))]


@pytest.fixture
def model(tiny):
    return tiny("llama")


@pytest.mark.parametrize("options", [{}, {"part_tokens": 7, "batch_tokens": 16}, {"pack": False}])
def test_several_dictionaries_and_no_rows(db, model, options):
    first, second = Plain().save(db, layer=2), Plain("gated").save(db, "gated", site="mlp", layer=0)
    summary = db.ingest(TEXTS, model.folder, sites="none", encode="sae,gated,neurons:4", layers=1, **options)
    rows, hidden = model.rows(TEXTS), model.rows(TEXTS, "mlp_hidden", 1)
    assert_features(db, KEYS, first.encode(rows), "dictionary = 'sae' AND site = 'resid_post' AND layer = 2")
    assert_features(db, KEYS, second.encode(model.rows(TEXTS, "mlp_out", 0)), "site = 'mlp_out'")
    assert_features(db, KEYS, hidden * (hidden >= np.sort(hidden)[:, [-4]]), "dictionary = 'neurons:4'")
    assert summary.features[-1]["variance_explained"] == pytest.approx(
        explained(first.decode(first.encode(rows)), rows), 1e-4
    )
    assert len(db.select()) == 0 and not list(db.path.glob("runs/*/acts.zarr/*/*")) and db.verify() == []
    assert len(db.sql("FROM features JOIN tokens USING (run, prompt_id, pos)")) == len(db.sql("FROM features"))


@pytest.mark.filterwarnings("ignore:bfloat16 moves", "ignore:5 prompts have no token")
@pytest.mark.parametrize(
    "options",
    [
        {"tokens": "last"},
        {"tokens": "mean", "span": "regex=a+", "skip_unmatched": True},
        {"dtype": "bfloat16", "batch_tokens": 16_384},
    ],
)
def test_the_features_are_those_of_the_rows_that_would_be_kept(db, model, options):
    plain = Plain().save(db, layer=2)
    db.ingest(TEXTS, model.folder, encode="sae", layers=2, **options)
    assert db.encode(None, "sae").n_parts_to_do == 0
    assert_features(db, db.select(), plain.encode(db.select().numpy()))


def test_shards_resuming_replacing_and_copying(db, model, tmp_path):
    plain, options = (
        Plain().save(db, layer=2),
        {"model": model.folder, "sites": "none", "encode": "sae", "part_tokens": 20},
    )
    assert (
        db.ingest(TEXTS, dry_run=True, **options).n_bytes
        > db.ingest(TEXTS, dry_run=True, **options | {"encode": "neurons:1", "layers": 0}).n_bytes
    )
    assert not db.ingest(TEXTS[:9], shard="0/2", **options).complete
    Plain(seed=1).save(db, "other", layer=2)
    with pytest.raises(actdb.Error, match="made from other dictionaries"):
        db.ingest(TEXTS[:9], **options | {"encode": "other"})
    assert db.ingest(TEXTS[:9], **options).complete
    db.ingest(TEXTS, replace=True, **options)
    db.copy_to(tmp_path / "copy", "base")
    other = actdb.open(tmp_path / "copy")
    assert_features(other, KEYS, plain.encode(model.rows(TEXTS)))
    assert other.sql("SELECT name FROM dictionaries").fetchall() == [("sae",)] and other.verify() == []
    with pytest.raises(actdb.Error, match="runs 'base' were ingested with 'sae'"):
        other.remove_dictionary("sae")


def test_refusals_come_before_anything_is_kept(db, model):
    Plain().save(db)
    Plain().save(db, "backwards", site="resid_post", layer=0, output_site="attn_out")
    Plain(width=8).save(db, "narrow", layer=0)
    Plain("relu", n_features=4000).save(db, "dense", layer=0)
    for options, message in [
        ({"encode": "sae"}, "applied at 3 places"),
        ({"encode": "narrow"}, "takes rows 8 wide"),
        ({"encode": "dense"}, "not sparse"),
        ({"encode": 3}, "encode cannot be 3"),
        ({"edit": "zero:dictionary=sae:features=1"}, "applied at 3 places"),
        ({"edit": "zero:dictionary=sae:layers=1:features=80"}, "no feature 80: this dictionary has features 0-79"),
        ({"edit": "set:dictionary=sae:layers=1:features=1:value=1e39"}, "too large for float32"),
        ({"edit": "reconstruct:dictionary=backwards"}, "computed after it"),
        ({"edit": "zero:features=1"}, "lacks its dictionary"),
        ({"edit": "set:dictionary=sae:features=1"}, "lacks its value"),
        ({"edit": "zero:dictionary=sae:features=1:dims=3"}, "Leave out dims"),
    ]:
        with pytest.raises(actdb.Error, match=message):
            db.ingest(TEXTS, model.folder, **options)
    assert len(db.sql("FROM runs")) == 0


def changed(plain, edit, inputs, rows):
    """What an edit makes of rows, by way of all their features."""
    features = plain.encode(inputs.numpy())
    error = rows.numpy() - plain.decode(features)
    if edit == "reconstruct":
        return torch.tensor(plain.decode(features))
    features[:, 3:40] = {"zero": 0, "set": 2.5, "steer": features[:, 3:40] - 0.5}[edit.partition(":")[0]]
    return torch.tensor(plain.decode(features) + error)


EDITS = ["zero:features=3-39", "set:features=3-39:value=2.5", "steer:features=3-39:scale=-0.5", "reconstruct"]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", ["topk", "jumprelu"])
def test_an_edit_keeps_the_error_term(db, model, edit, kind):
    plain = Plain(kind, subtract_b_dec=True).save(db, layer=1)
    db.ingest(TEXTS, model.folder, edit=f"{edit}:dictionary=sae:positions=-1", layers=2)
    with model.editing(("resid_post", 1, lambda rows: rows[-1:].copy_(changed(plain, edit, rows[-1:], rows[-1:])))):
        expected = model.rows(TEXTS)
    assert_rows(stored(db, "base"), expected)
    assert not np.allclose(expected, model.rows(TEXTS), atol=0.1)


@pytest.mark.parametrize("edit", EDITS[::3])
def test_a_transcoder_reads_one_site_and_writes_another(db, model, tmp_path, edit):
    plain, seen = Plain(), []
    db.save_dictionary("sae", sparsify(tmp_path / "layers.2.mlp", plain.tensors, transcode=True))
    db.ingest(TEXTS, model.folder, edit=f"{edit}:dictionary=sae", layers=2, tokens="last")
    with (
        model.module("mlp", 2).register_forward_pre_hook(lambda module, args: seen.append(args[0][0])),
        model.editing(("mlp_out", 2, lambda rows: rows.copy_(changed(plain, edit, seen[-1], rows)))),
    ):
        assert_rows(stored(db, "base"), model.rows(TEXTS, keep=lambda rows: rows[-1:]))
    features = plain.encode(torch.cat(seen).numpy())
    expected = explained(plain.decode(features), model.rows(TEXTS, "mlp_out"))
    (direct,) = db.ingest(TEXTS, model.folder, run="direct", sites="none", encode="sae").features
    db.ingest(TEXTS, model.folder, run="kept", sites="mlp.input,mlp_out", layers=2)
    for line in (direct, *db.encode("run = 'kept'", "sae").features):
        assert_features(db, KEYS, features, f"run = '{line['run']}'")
        assert line["variance_explained"] == pytest.approx(expected, 1e-4)


def test_a_sweep_over_a_feature_s_scale_and_replies_under_an_edit(db, model):
    plain, prompts = Plain().save(db, layer=1), {"text": TEXTS, "answer": [" a"] * len(TEXTS)}
    report = db.sweep(prompts, model.folder, score="answer", edit="steer:dictionary=sae:features=7", scales=[-3, 3])
    for line in report.table.to_pylist():
        step = torch.tensor(line["scale"] * plain.tensors["W_dec"][7])
        with model.editing(("resid_post", 1, lambda rows, step=step: rows.add_(step))):
            assert_allclose(line["after"], np.mean([model.score(text, " a") for text in TEXTS]), atol=1e-3)
    options = {"temperature": 0, "samples": 1, "max_new_tokens": 4, "sites": "none", "role": "assistant"}
    db.remove("sweep")
    db.sample(TEXTS[:3], model.folder, run="r", edit="reconstruct:dictionary=sae", encode="sae", **options)
    with model.editing(("resid_post", 1, lambda rows: rows.copy_(changed(plain, "reconstruct", rows, rows)))):
        assert sequences(db) == [model.ids(text) + model.greedy(text, 4) for text in TEXTS[:3]]
    assert db.sql("SELECT n_rows FROM feature_sets").fetchall() == [(12,)]


def test_rows_that_were_encoded_under_another_name_are_not_encoded_again(db, model):
    Plain().save(db, site="resid_pre", layer=2)
    db.ingest(TEXTS, model.folder, layers=1, encode="sae")
    assert db.encode(None, "sae").n_parts_to_do == 0 and len(db.sql("FROM feature_sets")) == 1
    selection = db.select()
    with pytest.raises(actdb.Error, match="no vectors to encode"):
        db.encode(selection.top(1, of="sae"), "neurons:1")
    db.remove("base")
    with pytest.raises(actdb.Error, match="removed or replaced since"):
        selection.top(of="sae")
