"""What every engine must do. `test_contract.py` runs it on torch, and `vllm/test_contract.py` on vLLM."""

import json

import numpy as np
import pytest

import actdb
from actdb.ingest.models.anatomy import SITES
from actdb.ingest.plans.work import PlanReader
from tests.support.dictionaries import RANDOM, Plain, assert_features
from tests.support.models import Tiny, adapter, assert_rows, build, lora, ragged

# Repeats and shared prefixes longer than a cache block, an end token in the middle, and a single token.
TEXTS = [*ragged(12), *("a" * 70 + tail for tail in ("b", "b", "cc")), "a<|end|>b", "c"]
KEPT = {
    "last": lambda rows: rows[-1:],
    "mean": lambda rows: rows.mean(0, keepdims=True),
    "max": lambda rows: rows.max(0, keepdims=True),
    "last:2": lambda rows: rows[-2:],
    "0": lambda rows: rows[:1],
}
STOPS = list(range(230, 257))
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def model_of(family, folder, seed=0):
    """With heads as wide as vLLM's attention needs."""
    shape = {"n_embd": 128} if family == "gpt2" else {"hidden_size": 128, "head_dim": 32}
    return Tiny(build(family, seed, initializer_range=0.1, **shape), folder)


def stored(db, run="base", site="resid_post", layer=2):
    return db.select(f"run = '{run}' AND site = '{site}' AND layer = {layer}").numpy()


def with_stops(model):
    """With many end tokens, so that a random model's replies end at all lengths."""
    (model.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    return model


def sequences(db, run="r", where="true"):
    query = f"SELECT list(token_id ORDER BY pos) FROM tokens WHERE run = ? AND {where} GROUP BY prompt_id ORDER BY prompt_id"
    return [ids for (ids,) in db.sql(query, [run]).fetchall()]


def replies(db, run="r"):
    return sequences(db, run, "pos >= reply_start")


def measured(db, name, run="m"):
    query = "SELECT value FROM measures WHERE run = ? AND name = ? ORDER BY layer, prompt_id, pos, detail"
    return db.sql(query, [run, name]).fetchnumpy()["value"]


class Contract:
    engine = None

    @pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"])
    def test_every_site(self, db, tmp_path, family):
        """Batches of 24 tokens and parts of 150 cut through prompts."""
        model = model_of(family, tmp_path / "model")
        db.ingest(TEXTS, model.folder, engine=self.engine, sites=SITES, batch_tokens=24, part_tokens=150)
        for site in SITES:
            for layer in [2] if site == "final_norm" else range(3):
                assert_rows(stored(db, "base", site, layer), model.rows(TEXTS, site, layer))
        assert db.verify() == []

    def test_token_choice_and_pooling(self, db, tmp_path):
        model = model_of("mistral", tmp_path / "model")
        (tmp_path / "p.json").write_text(json.dumps(TEXTS))
        datasets = ", ".join(f'{{ prompts = "p.json", tokens = "{tokens}", run = "{tokens}" }}' for tokens in KEPT)
        (tmp_path / "job.toml").write_text(f'checkpoints = ["model"]\ndatasets = [{datasets}]')
        db.run_job(tmp_path / "job.toml", engine=self.engine, batch_tokens=24)
        for tokens, keep in KEPT.items():
            assert_rows(stored(db, tokens), model.rows(TEXTS, keep=keep))

    @pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
    @pytest.mark.filterwarnings("ignore:.*same weights")
    def test_checkpoints_and_adapters_in_turn(self, db, tmp_path, family):
        first, second, again = (
            model_of(family, tmp_path / name, seed) for name, seed in (("first", 0), ("second", 1), ("again", 0))
        )
        one = adapter(
            first, tmp_path / "one", lora(target_modules=PROJECTIONS, layers_to_transform=None, r=12, use_rslora=True)
        )
        two = adapter(second, tmp_path / "two", lora())
        models = [first, one, second, two, again]
        db.ingest(
            TEXTS,
            [model.folder for model in models],
            engine=self.engine,
            sites="resid_post,attn_out,mlp_hidden",
            layers=2,
        )
        for model in models:
            for site in ("resid_post", "attn_out", "mlp_hidden"):
                assert_rows(stored(db, model.folder.name, site), model.rows(TEXTS, site), 3e-4)

    def test_resuming_with_another_batch_size(self, db, tmp_path, monkeypatch):
        model, real = model_of("llama", tmp_path / "model"), PlanReader.windows
        options = {"engine": self.engine, "layers": 2, "part_tokens": 100, "dtype": "bfloat16"}
        with monkeypatch.context() as patch:
            patch.setattr(
                PlanReader, "windows", lambda self, rows, *most: 1 / 0 if rows.start > 150 else real(self, rows, *most)
            )
            with pytest.raises(ZeroDivisionError):
                db.ingest(TEXTS, model.folder, **options)
        with pytest.warns(actdb.Notice, match="incomplete"):
            before = stored(db)
        assert db.ingest(TEXTS, model.folder, batch_tokens=40, **options).complete
        np.testing.assert_array_equal(stored(db)[: len(before)], before)
        assert_rows(stored(db), model.rows(TEXTS), 0.1)

    @pytest.mark.parametrize("family", ["gpt_neox", "llama"])
    def test_scores_and_measures_beside_rows(self, db, tmp_path, family):
        model, vector = model_of(family, tmp_path / "model"), np.random.default_rng(0).normal(size=128)
        db.save_vector("v", vector)
        prompts = {"text": TEXTS, "answer": ["!"] * len(TEXTS), "foil": ["?", ", no"] * (len(TEXTS) // 2) + ["."]}
        options = {"score": "answer,foil", "measure": "v:layers=1", "layers": 2, "batch_tokens": 24, "part_tokens": 150}
        db.ingest(prompts, model.folder, run="m", engine=self.engine, **options)
        assert_rows(stored(db, "m"), model.rows(TEXTS))
        np.testing.assert_allclose(measured(db, "v"), model.rows(TEXTS, layer=1) @ vector, atol=2e-3)
        expected = [model.score(text, prompts[name][i]) for i, text in enumerate(TEXTS) for name in ("answer", "foil")]
        found = db.sql("SELECT logprob FROM scores ORDER BY prompt_id, name").fetchnumpy()["logprob"]
        np.testing.assert_allclose(found, expected, atol=1e-3)

    @pytest.mark.filterwarnings(RANDOM)
    def test_features_with_no_rows_kept(self, db, tmp_path):
        model, plain = model_of("llama", tmp_path / "model"), Plain("jumprelu", 128).save(db, layer=1)
        db.ingest(TEXTS, model.folder, sites="none", encode="sae", tokens="last", part_tokens=150, engine=self.engine)
        keys = [(i, len(model.ids(text)) - 1) for i, text in enumerate(TEXTS)]
        assert_features(db, keys, plain.encode(model.rows(TEXTS, layer=1, keep=lambda rows: rows[-1:])), tolerance=3e-3)

    def test_sampling(self, db, tmp_path):
        model, texts = with_stops(model_of("llama", tmp_path / "model")), TEXTS[10:15]
        options = {"engine": self.engine, "samples": 3, "max_new_tokens": 8, "layers": 2}
        db.sample(texts, model.folder, run="r", top_p=0.9, **options)
        db.sample(texts, model.folder, run="again", top_p=0.9, batch_tokens=24, part_tokens=80, **options)
        db.sample(texts, model.folder, run="greedy", temperature=0, sites="none", **options)
        assert replies(db) == replies(db, "again") and len(set(map(tuple, replies(db)))) > 12
        assert {len(ids) == 8 or ids[-1] in STOPS for ids in replies(db)} == {True} and min(map(len, replies(db))) < 8
        assert_rows(stored(db, "r"), model.rows(sequences(db)))
        greedy = [[token for token in ids if token not in STOPS] for ids in replies(db, "greedy")]
        assert greedy == [model.greedy(text, 8, STOPS) for text in texts for _ in range(3)]

    def test_a_value_that_cannot_be_stored(self, db, tmp_path):
        model = model_of("llama", tmp_path / "model")
        model.model.model.embed_tokens.weight.data[model.ids("!")[0], 3] = 1e5
        with pytest.raises(actdb.Error, match="layer 1, prompt 1, holds 1e"):
            db.ingest(
                ["a", "b!"],
                Tiny(model.model, tmp_path / "huge").folder,
                engine=self.engine,
                layers=1,
                store_dtype="float16",
            )
