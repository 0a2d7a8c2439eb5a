"""Stored rows equal solo forward passes."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import actdb
from actdb.ingest.models.anatomy import SITES
from tests.support.models import EOS, Tiny, assert_rows, build, ragged, watching_passes

CHOICES = {
    "all": lambda rows: rows,
    "last": lambda rows: rows[-1:],
    "mean": lambda rows: rows.mean(0, keepdims=True),
    "max": lambda rows: rows.max(0, keepdims=True),
    "last:3": lambda rows: rows[-3:],
    "0,-1": lambda rows: rows[sorted({0, len(rows) - 1})],
    "0": lambda rows: rows[:1],
}


def stored(db, site="resid_post", layer=2, run="base"):
    return db.select(f"run = '{run}' AND site = '{site}' AND layer = {layer}").numpy()


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_every_site(db, tiny, family, pack):
    model, texts = tiny(family), ragged(20)
    db.ingest(texts, model.folder, sites=SITES, pack=pack, batch_tokens=70, part_tokens=100)
    for site in SITES:
        for layer in [2] if site == "final_norm" else range(3):
            assert_rows(stored(db, site, layer), model.rows(texts, site, layer))


@given(
    texts=st.lists(st.text("ab", min_size=1, max_size=12), min_size=1, max_size=25),
    prefix=st.sampled_from(["", "x", "a long instruction " * 5]),
    tokens=st.sampled_from(list(CHOICES)),
    family=st.sampled_from(["gpt2", "llama"]),
    batch_tokens=st.sampled_from([5, 33, 2048]),
    part_tokens=st.sampled_from([90, None]),
)
def test_any_prompts_in_any_batches(tiny, tmp_path_factory, texts, prefix, tokens, family, batch_tokens, part_tokens):
    db, model = actdb.open(tmp_path_factory.mktemp("store")), tiny(family)
    texts = [prefix + text for text in texts]
    db.ingest(texts, model.folder, layers=2, tokens=tokens, batch_tokens=batch_tokens, part_tokens=part_tokens)
    assert_rows(stored(db), model.rows(texts, keep=CHOICES[tokens]))


def test_a_long_branch_is_cut_into_blocks(db, tmp_path):
    model = Tiny(build("llama", max_position_embeddings=1024), tmp_path / "model", bos=True)
    texts = [letter + ragged(1, seed, 1)[0] * 3 + "".join(ragged(45, seed)) for seed, letter in enumerate("xyz")]
    db.ingest(texts, model.folder, layers=2, batch_tokens=900)
    assert_rows(stored(db), model.rows(texts))


def test_a_short_prompt_is_the_same_beside_a_long_one(db, tiny):
    db.ingest(["Hi"], tiny().folder, run="alone")
    db.ingest(["Hi", "z" * 40], tiny().folder, run="beside")
    assert_rows(stored(db, run="beside")[:2], stored(db, run="alone"))


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(("tokens", "n_rows"), [("all", 16), ("last", 3), ("mean", 3)])
def test_the_pad_token_inside_a_prompt(db, tiny, tokens, n_rows, pack):
    texts = ["ab", f"cd{EOS}ef", "ghijklmno"]
    db.ingest(texts, tiny().folder, tokens=tokens, pack=pack)
    assert len(stored(db)) == n_rows
    assert_rows(stored(db), tiny().rows(texts, keep=CHOICES[tokens]))


@pytest.mark.parametrize("sites", [["resid_post"], ["resid_post", "final_norm"]])
def test_the_last_block_is_read_before_the_final_norm(db, tmp_path, sites):
    built = build("llama")
    built.model.norm.weight.data.fill_(3)
    model = Tiny(built, tmp_path / "model")
    db.ingest(["one", "three"], model.folder, layers=[2], sites=sites)
    for site in sites:
        assert_rows(stored(db, site), model.rows(["one", "three"], site))


@pytest.mark.parametrize("family", ["bloom", "bert", "gemma2"])
def test_models_that_cannot_be_packed_take_the_plain_path(db, tiny, family):
    """BLOOM's blocks return tuples, where the others' return tensors."""
    texts = ragged(12)
    with pytest.warns(actdb.Notice, match="cannot be packed"):
        db.ingest(texts, tiny(family).folder)
    assert_rows(stored(db), tiny(family).rows(texts))


@pytest.mark.parametrize("tokens", ["all", "mean"])
def test_prompts_longer_than_the_sliding_window(db, tiny, tokens):
    texts = ["short", "short and then far longer than the window", "s", "a dozen char", "thirteen char"]
    db.ingest(texts, tiny("mistral").folder, tokens=tokens)
    assert_rows(stored(db), tiny("mistral").rows(texts, keep=CHOICES[tokens]))


@pytest.mark.filterwarnings("ignore:.*cannot be packed")
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gemma2", "olmo2", "bloom"])
def test_the_branches_add_up(db, tiny, family):
    sites = ["resid_pre", "attn_out", "mlp_out", "resid_post"]
    db.ingest(ragged(5), tiny(family).folder, sites=sites, layers=1)
    assert_rows(sum(stored(db, site, 1) for site in sites[:3]), stored(db, "resid_post", 1))


def test_branches_that_do_not_add_up_are_refused(db, tmp_path):
    from tests.support.models import FAMILIES

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "granite", {**FAMILIES["olmo2"], "residual_multiplier": 0.5})
        model = Tiny(build("granite"), tmp_path / "model")
    with pytest.raises(actdb.Error, match="Site 'attn_out' is not available"):
        db.ingest(["text"], model.folder, sites="attn_out")


def test_module_paths(db, tiny):
    model, texts = tiny("gpt_neox"), ragged(5)
    db.ingest(texts, model.folder, layers="0,2", sites=["mlp.dense_h_to_4h", "gpt_neox.layers.1.input_layernorm"])
    assert db.sql("SELECT count(DISTINCT (site, layer)) FROM activations").fetchall()[0] == (3,)
    assert_rows(stored(db, "mlp.dense_h_to_4h"), model.rows(texts, "mlp.dense_h_to_4h"))
    assert_rows(stored(db, "gpt_neox.layers.1.input_layernorm", 1), model.rows(texts, "input_layernorm", 1))


def test_the_tuned_path_computes_no_more_than_it_must(db, tiny):
    texts, seen = ["i" * 30 + letter * 4 for letter in "abcdefghjk"], Counter()

    def count(module, args, output):
        name = f"{type(module).__name__}{getattr(module, 'layer_idx', '')}"
        if name.startswith(("LlamaAttention", "LlamaForCausalLM")):
            seen[name] += output[0].shape[:2].numel()

    with watching_passes(count):
        db.ingest(texts, tiny("llama").folder, layers=1, tokens="last", batch_tokens=16)
    assert seen == {"LlamaAttention0": 30 + 10 * 4, "LlamaAttention1": 30 + 10 * 4}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("bfloat16", 8e-3)])
def test_storing_less(db, tiny, dtype, tolerance):
    db.ingest(ragged(5), tiny().folder, store_dtype=dtype)
    assert_rows(stored(db), tiny().rows(ragged(5)), tolerance)
    norms = db.sql("SELECT norm(act) FROM activations WHERE layer = 2 ORDER BY row").fetchnumpy().popitem()[1]
    np.testing.assert_allclose(norms, np.linalg.norm(stored(db), axis=1), rtol=1e-6)


def test_a_huge_value_is_kept_or_refused(db, tmp_path):
    built = build("llama")
    model = Tiny(built, tmp_path / "model")
    built.model.embed_tokens.weight.data[model.tokenizer("!")["input_ids"][0], 3] = 1e5
    model = Tiny(built, tmp_path / "model")
    with pytest.raises(actdb.Error, match=r"layer 1, prompt 2, holds 1e\+05.*float16"):
        db.ingest(["a", "b", "c!"], model.folder, layers=1, store_dtype="float16")
    db.ingest(["a", "b", "c!"], model.folder, layers=1)
    assert stored(db, layer=1).max() == pytest.approx(1e5, rel=1e-3)


def test_token_columns(db, tiny):
    db.ingest(["ab", "é"], tiny("llama", True).folder, layers=0, tokens="mean")
    assert db.sql("SELECT prompt_id, pos_start, pos, token FROM activations ORDER BY row").fetchall()[0] == (
        0,
        0,
        2,
        "b",
    )
    columns = "pos, pos_from_end, token, char_start, char_end, is_special, n_tokens"
    assert db.sql(f"SELECT {columns} FROM tokens WHERE prompt_id = 0 ORDER BY pos").fetchall() == [
        (0, 2, EOS, 0, 0, True, 3),
        (1, 1, "a", 0, 1, False, 3),
        (2, 0, "b", 1, 2, False, 3),
    ]
