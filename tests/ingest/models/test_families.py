import peft
import pytest

import actdb
from tests.families import NAMES, PAGE, table_line
from tests.support.models import Tiny, adapter, assert_rows, lora, ragged
from tests.support.shrinking import build_tiny


@pytest.mark.parametrize("family", NAMES)
def test_every_site_equals_solo_passes_or_is_refused_as_the_manual_says(family, tmp_path):
    assert table_line(family, tmp_path) in PAGE.read_text().splitlines()


def test_a_multimodal_model_gives_its_text_layers(db, tiny, tmp_path):
    base, texts = tiny("gemma3"), ragged(6)
    tuned = adapter(base, tmp_path / "adapter", peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    db.ingest(texts, tuned.folder, layers=2)
    assert_rows(db.select().numpy(), tuned.rows(texts))
    assert abs(tuned.rows(texts) - base.rows(texts)).max() > 0.01
    for model in (base, tuned):
        with pytest.raises(actdb.Error, match="no layer 99: this model has layers 0-2"):
            db.ingest(texts, model.folder, run="deep", layers=99)


def test_blocks_of_several_streams_are_refused_by_name_and_other_sites_work(db, tmp_path):
    model, texts = Tiny(build_tiny("gemma3n_text"), tmp_path / "m"), ragged(4)
    with pytest.raises(actdb.Error, match="'resid_post' of Gemma3n.*final_norm"):
        db.ingest(texts, model.folder)
    db.ingest(texts, model.folder, sites="mlp", layers=2, pack=False)
    assert_rows(db.select().numpy(), model.rows(texts, "mlp"))


def offloading(*modules):
    names = [
        "model.embed_tokens",
        *(f"model.layers.{i}" for i in range(3)),
        "model.norm",
        "model.rotary_emb",
        "lm_head",
    ]
    return {name: "disk" if name in modules else "cpu" for name in names}


@pytest.mark.parametrize(
    "device_map", ["auto", offloading("model.layers.1", "lm_head"), offloading("model.embed_tokens", "model.layers.2")]
)
def test_a_model_spread_by_a_device_map(db, tiny, device_map):
    model, texts = tiny("llama"), ragged(6)
    prompts = {"text": texts, "answer": [" ab"] * 6}
    db.ingest(
        prompts,
        model.folder,
        device_map=device_map,
        tokens="last",
        edit="zero:site=attn_out:layers=1",
        score="answer",
        generate=3,
    )
    with model.editing(("attn_out", 1, lambda rows: rows.zero_())):
        assert_rows(db.select("layer = 2").numpy(), model.rows(texts, keep=lambda rows: rows[-1:]))
        found = db.sql("SELECT list(logprob ORDER BY prompt_id) FROM scores").fetchall()[0][0]
        assert found == pytest.approx([model.score(text, " ab") for text in texts], rel=1e-4)
        found = db.sql("SELECT list(continuation_ids ORDER BY prompt_id) FROM generations").fetchall()[0][0]
        assert found == [model.greedy(text, 3) for text in texts]


def test_what_a_device_map_cannot_do(db, tiny, tmp_path):
    tuned = adapter(tiny("llama"), tmp_path / "adapter", lora())
    with pytest.raises(actdb.Error, match="partly offloaded"):
        db.ingest(["a"], tuned.folder, device_map=offloading("model.layers.1"))
    with pytest.raises(actdb.Error, match="Leave out device="):
        db.ingest(["a"], tuned.folder, device_map="auto", device="cpu")
