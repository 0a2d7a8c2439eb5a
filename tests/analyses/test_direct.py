"""Direct effects and the lens on an answer, against the model's own logits."""

import numpy as np
import pytest
import torch

import actdb
from tests.support.models import Tiny, adapter, build, lora, ragged

TEXTS = ragged(6, longest=11)
PROMPTS = {"text": TEXTS, "answer": list("!.!.!."), "foil": ["?"] * 6}
KEPT = {"sites": "resid_post,attn_heads,mlp_out", "tokens": "last"}
pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be packed")


def logits(model, foil=True):
    found = [
        (model.logits(model.ids(text))[-1], model.ids(answer + "?"))
        for text, answer in zip(TEXTS, PROMPTS["answer"], strict=True)
    ]
    return np.array([own[ids[0]] - (own[ids[1]] if foil else 0) for own, ids in found])


def with_biases(family, folder, **changes):
    """A new model's norms and biases do nothing, which would hide a fault."""
    model = build(family, **changes)
    for name, values in model.named_parameters():
        if values.dim() == 1 or "bias" in name:
            values.data += 0.3 * torch.randn_like(values)
    return Tiny(model, folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gpt2", {}), ("gpt_neox", {}), ("llama", {}), ("phi", {}), ("gemma2", {"final_logit_softcapping": 2.0})],
)
def test_the_shares_add_up_to_the_model_s_logit(db, tmp_path, family, changes):
    model = with_biases(family, tmp_path / "model", **changes)
    db.ingest(PROMPTS, model.folder, sites="resid_pre,resid_post,attn_heads,mlp_out", tokens="last:2")
    for score in ("answer", "answer,foil"):
        found = db.analyze("direct", None, score=score, by="prompt_id").table.to_pandas()
        assert len(found) == 6 * (3 * 5 + 2)
        np.testing.assert_allclose(found.groupby("prompt_id").value.sum(), logits(model, "foil" in score), atol=2e-4)


def test_each_share_by_hand(db, tmp_path):
    model = with_biases("gpt2", tmp_path / "model")
    db.ingest(PROMPTS, model.folder, **KEPT)
    body, expected = model.model.transformer, []
    for text, answer in zip(TEXTS, PROMPTS["answer"], strict=True):
        first, second = model.model.lm_head.weight.detach().numpy()[model.ids(answer + "?")]
        direction = (first - second) * body.ln_f.weight.detach().numpy() / np.sqrt(model.solo(text)[-1].var() + 1e-5)
        written = [model.solo(text, "resid_pre", 0)[-1]]
        for layer in range(3):
            outputs, weights = (
                model.solo(text, "attn_heads", layer)[-1],
                body.h[layer].attn.c_proj.weight.detach().numpy(),
            )
            written += [outputs[i : i + 8] @ weights[i : i + 8] for i in range(0, 32, 8)]
            written.append(model.solo(text, "mlp_out", layer)[-1])
        expected.append([(one - one.mean()) @ direction for one in written])
    report = db.analyze("direct", "layer = 2", score="answer,foil")
    found = report.table.to_pandas()
    assert list(found.site[:7]) == ["resid_pre", *["attn_heads"] * 4, "mlp_out", "attn_heads"]
    np.testing.assert_allclose(found.value[:-1], np.mean(expected, 0), atol=1e-4)
    margins = 2.5706 * np.std(expected, 0, ddof=1) / 6**0.5
    np.testing.assert_allclose((found.value_high - found.value)[:-1], margins, atol=1e-3)
    np.testing.assert_allclose(found.logit, logits(model).mean(), atol=1e-4)
    np.testing.assert_array_equal(report.plot().axes[0].images[0].get_array().ravel(), found.value[1:-1])


def test_an_adapter_some_layers_and_few_bits(db, tiny, tmp_path):
    tuned = adapter(tiny("llama"), tmp_path / "adapter", lora())
    db.ingest(PROMPTS, tuned.folder, layers="1-2", **KEPT)
    db.ingest(PROMPTS, tuned.folder, run="half", dtype="bfloat16", store_dtype="int8", batch_tokens=16_384, **KEPT)
    found = db.analyze("direct", None, score="answer,foil").table.to_pandas().groupby("run")
    assert found.size().tolist() == [12, 17]
    assert found.value.sum()["base"] == pytest.approx(logits(tuned).mean(), abs=1e-4)
    assert found.value.sum()["half"] == pytest.approx(logits(tuned).mean(), abs=0.1)


def test_what_does_not_add_up_is_refused(db, tiny, monkeypatch):
    model = actdb.load_model(tiny().folder)
    db.save_vector("v", np.arange(32))
    db.ingest(PROMPTS, model, run="steered", edit="steer:vector=v:layers=1", **KEPT)
    db.ingest(PROMPTS, model, run="cut", edit="zero:site=attn_out:layers=0", **KEPT)
    db.ingest(PROMPTS, model, run="bare")
    db.ingest(PROMPTS, model, run="late", edit="zero:site=final_norm:dims=0", **KEPT)
    for where, message in [
        ("run = 'steered'", "is edited at resid_post 1"),
        ("run = 'cut'", "is edited at attn_out 0"),
        ("run = 'bare'", "sites='resid_post,attn_heads,mlp_out'"),
        ("run = 'bare' AND pos_from_end > 0", "last token"),
        ("run = 'late'", "after its last block"),
    ]:
        with pytest.raises(actdb.Error, match=message):
            db.analyze("direct", where, score="answer", model=model)
    with pytest.raises(actdb.Error, match="Name its column"):
        db.analyze("direct")
    with monkeypatch.context() as patch, pytest.raises(actdb.Error, match="the shares add up to"):
        patch.setattr("actdb.analyses.direct._stored_layers", lambda run, anatomy: [0, 1, 2])
        db.analyze("direct", "run = 'steered'", score="answer", model=model)


@pytest.mark.filterwarnings("ignore:.*several tokens", "ignore:Each completion")
def test_two_answers_that_begin_alike_are_left_out(db, tiny):
    db.ingest({"text": ["a", "b"], "answer": ["xy", "x"], "foil": ["xz", "z"]}, tiny().folder, **KEPT)
    with pytest.warns(actdb.Notice, match="begin with the same token in 1 prompts"):
        assert db.analyze("direct", score="answer,foil").table["n_rows"][0].as_py() == 1
    with pytest.raises(actdb.Error, match="no column 'foill'"):
        db.analyze("direct", score="answer,foill")


def test_the_lens_follows_an_answer(db, tiny):
    model = tiny("llama")
    db.ingest(PROMPTS | {"long": [".a"] * 5 + [None]}, model.folder, tokens="last")
    with pytest.warns(actdb.Notice, match="no next one to give a loss.*score='answer'"):
        db.analyze("lens")
    found = db.analyze("lens", score="answer,foil").table.to_pandas()
    assert list(found.n_rows) == [6] * 3
    assert found.lens_difference[2] == pytest.approx(logits(model).mean(), abs=1e-4)
    losses = [-model.score(text, answer) for text, answer in zip(TEXTS, PROMPTS["answer"], strict=True)]
    assert found.lens_loss[2] == pytest.approx(np.mean(losses), abs=1e-4)
    with pytest.warns(actdb.Notice, match="5 answers .* by its first"):
        assert db.analyze("lens", score="long").table["n_rows"].to_pylist() == [5] * 3


def test_one_prompt_s_lens_is_a_grid(db, tiny):
    model = tiny("llama")
    db.ingest({"text": ["b", "ab c"], "answer": ["!", "."]}, model.folder)
    axes = db.analyze("lens", "prompt_id = 1", score="answer").plot().axes[0]
    expected = model.logits(model.ids("ab c")).softmax(1)[:, model.ids(".")[0]]
    np.testing.assert_allclose(axes.images[0].get_array()[2], expected, rtol=1e-3)
    assert [label.get_text() for label in axes.get_xticklabels()] == list("ab c")
    assert len(axes.texts) == 12
    assert not db.analyze("lens").plot().axes[0].images
