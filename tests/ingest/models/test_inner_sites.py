"""Queries, keys, values and the middle of a block, against each family's layout written out by hand."""

import numpy as np
import pytest
import torch

import actdb
from actdb.ingest.models import anatomy
from tests.support.models import assert_rows, ragged

TEXTS = ragged(6, longest=14)
SITES = ("attn_q", "attn_k", "attn_v")


def by_head(rows):
    return [rows.reshape(len(rows), 4, 3, 8)[:, :, i] for i in range(3)]


# The fused module, and views of its output for the queries, keys and values.
FUSED = {
    "gpt2": ("attn.c_attn", lambda rows: [rows[:, 32 * i : 32 * i + 32] for i in range(3)]),
    "phi3": ("self_attn.qkv_proj", lambda rows: [rows[:, 32 * i : 32 * i + 32] for i in range(3)]),
    "gpt_neox": ("attention.query_key_value", by_head),
    "bloom": ("self_attention.query_key_value", by_head),
    "falcon": ("self_attention.query_key_value", lambda rows: [rows[:, :32], rows[:, 32:40], rows[:, 40:]]),
}


def stored(db, site, run="base"):
    return db.select(f"run = '{run}' AND site = '{site}'").numpy()


@pytest.mark.filterwarnings("ignore:.*cannot be packed")
@pytest.mark.parametrize("family", [*FUSED, "llama", "olmo2"])
def test_queries_keys_and_values(db, tiny, family):
    model = tiny(family)
    db.ingest(TEXTS, model.folder, sites=SITES, layers=1)
    for i, site in enumerate(SITES):
        if family in FUSED:
            expected = FUSED[family][1](model.rows(TEXTS, FUSED[family][0], 1))[i]
        else:
            expected = model.rows(TEXTS, site, 1)
        assert_rows(stored(db, site), expected.reshape(len(expected), -1))


def test_a_query_is_told_from_its_gate(db, tiny):
    model = tiny("qwen3_5_text")
    db.ingest(TEXTS, model.folder, sites="attn_q", layers=1, pack=False)
    assert_rows(stored(db, "attn_q"), model.rows(TEXTS, "attn_q", 1).reshape(-1, 4, 16)[:, :, :8].reshape(-1, 32))


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_heads_are_edited_within_a_fused_projection(db, tiny, family):
    model, (module, split) = tiny(family), FUSED[family]
    db.ingest(TEXTS, model.folder, layers=2, edit=["zero:site=attn_k:heads=1.2", "zero:site=attn_v:heads=1.0"])

    def change(rows):
        _, keys, values = (one.unflatten(1, (4, 8)) if one.dim() == 2 else one for one in split(rows))
        keys[:, 2], values[:, 0] = 0, 0

    with model.editing((module, 1, change)):
        assert_rows(stored(db, "resid_post"), model.rows(TEXTS))


def test_shared_keys_have_their_own_numbers(db, tiny):
    model = tiny("llama")
    db.ingest(TEXTS, model.folder, layers=2, edit="zero:site=attn_k:heads=1.1")
    with model.editing(("attn_k", 1, lambda rows: rows[:, 8:].zero_())):
        assert_rows(stored(db, "resid_post"), model.rows(TEXTS))
    with pytest.raises(actdb.Error, match="no key-value head 2: this model has key-value heads 0-1"):
        db.ingest(TEXTS, model.folder, run="other", edit="zero:site=attn_v:heads=1.2")


def test_a_wrong_guess_at_the_layout_is_caught(db, tiny, monkeypatch):
    monkeypatch.setattr(anatomy, "_FUSED_IN_TURN", ("query_key_value",))
    monkeypatch.setattr(anatomy, "_FUSED_BY_HEAD", ("c_attn",))
    for family in ("gpt2", "gpt_neox"):
        with pytest.raises(actdb.Error, match="'attn_q' is not available: the queries, keys and values"):
            db.ingest(TEXTS, tiny(family).folder, sites="attn_q")


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text", "olmo2", "opt"])
def test_the_middle_of_a_block_is_read_and_edited(db, tiny, family):
    model, vector = tiny(family), np.linspace(-2, 2, 32, dtype=np.float32)
    db.save_vector("v", vector)
    steer = "steer:vector=v:site=resid_mid:layers=1"
    db.ingest(TEXTS, model.folder, sites="resid_mid,resid_post", layers=1, edit=steer)
    # To add to attention's output is to add to the stream after it.
    with model.editing(("attn_out", 1, lambda rows: rows.add_(torch.tensor(vector)))):
        assert_rows(stored(db, "resid_post"), model.rows(TEXTS, layer=1))
    middle = model.rows(TEXTS, "resid_pre", 1) + model.rows(TEXTS, "attn_out", 1)
    assert_rows(stored(db, "resid_mid"), middle + vector)


def test_a_parallel_block_has_no_middle(db, tiny):
    with pytest.raises(actdb.Error, match="'resid_mid' is not available: GPTNeoXModel .* side by side"):
        db.ingest(TEXTS, tiny("gpt_neox").folder, sites="resid_mid")
