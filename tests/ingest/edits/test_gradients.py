"""Estimates by gradient, against autograd on solo prompts; and their confirmation."""

import numpy as np
import pytest
import torch

import actdb
from tests.ingest.edits.test_sweep import PROMPTS, SCORE, TEXTS, differences, head, headline
from tests.support.circuits import by_head, estimate, estimates_of, gradients
from tests.support.dictionaries import RANDOM, Plain
from tests.support.models import Tiny, build

PAIRS = [(text, (answer, "?")) for text, answer in zip(TEXTS, PROMPTS["answer"], strict=True)]
GRADIENT = SCORE | {"method": "gradient"}
DONORS = [text[::-1] for text in TEXTS]


def expected(model, site, effect, layers=range(3)):
    """`effect` is also told the prompt's number and the layer."""
    return [
        np.hstack([estimate(model, *pair, site, layer, lambda *found: effect(*found, i, layer)) for layer in layers])  # noqa: B023
        for i, pair in enumerate(PAIRS)
    ]


def zeroed_heads(rows, gradient, *_):
    return by_head(rows, gradient)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma2"])
def test_each_prompt_has_its_own_gradient_behind_a_shared_prefix(db, tiny, family):
    model = tiny(family)
    report = db.sweep(PROMPTS, model.folder, batch_tokens=40, part_tokens=20, **GRADIENT)
    plain = expected(model, "attn_heads", zeroed_heads)
    np.testing.assert_allclose(estimates_of(db), plain, atol=3e-4)
    np.testing.assert_allclose(report.table["estimate"], np.mean(plain, 0), atol=3e-4)
    np.testing.assert_allclose(report.table["before"], differences(model).mean(), atol=3e-4)
    assert [report.table[name].null_count for name in ("after", "change", "change_low")] == [12] * 3
    assert "estimated change" in report.plot().axes[1].get_ylabel()
    assert db.verify() == []


def test_in_bfloat16_at_a_gpu_s_batch_size(db, tmp_path):
    model = Tiny(build("llama").bfloat16(), tmp_path / "model")
    model.model.float()
    db.sweep(PROMPTS, model.folder, dtype="bfloat16", batch_tokens=16_384, **GRADIENT)
    assert np.corrcoef(estimates_of(db).ravel(), np.ravel(expected(model, "attn_heads", zeroed_heads)))[0, 1] > 0.99


def test_neurons_by_their_mean_and_keys(db, tiny):
    model = tiny("llama")
    db.ingest(TEXTS, model.folder, sites="mlp_hidden")
    report = db.sweep(PROMPTS, model.folder, over="neurons", edit="mean", layers="1-2", **GRADIENT)
    means = {layer: model.rows(TEXTS, "mlp_hidden", layer).mean(0) for layer in (1, 2)}
    plain = expected(
        model, "mlp_hidden", lambda rows, gradient, _, layer: ((means[layer] - rows) * gradient).sum(0), (1, 2)
    )
    np.testing.assert_allclose(estimates_of(db, order="layer, neuron"), plain, atol=3e-4)
    assert report.table.select(["edit", "layer", "neuron"]).to_pylist()[50] == {
        "edit": "mean:neurons=2.2",
        "layer": 2,
        "neuron": 2,
    }
    assert len(report.plot().axes[0].get_xticks()) == 20
    db.sweep(PROMPTS, model.folder, run="keys", edit="zero:site=attn_k", **GRADIENT)
    np.testing.assert_allclose(estimates_of(db, "keys"), expected(model, "attn_k", zeroed_heads), atol=3e-4)


@pytest.mark.parametrize(("site", "plain_site"), [("resid_pre", "resid_pre"), ("resid_mid", "self_attn.o_proj")])
def test_patches_by_layer_and_named_position(db, tiny, site, plain_site):
    model, places = tiny("llama"), [0, 1, 2, 1, 0]
    db.ingest(DONORS, model.folder, sites=site)
    edit = f"patch:site={site}:positions=subject,-1"
    report = db.sweep(PROMPTS | {"subject": places}, model.folder, over="positions", edit=edit, **GRADIENT)

    def stream(text, layer):
        return model.solo(text, "resid_pre", layer) + (site == "resid_mid") * model.solo(text, "attn_out", layer)

    def effect(rows, gradient, i, layer):
        change = stream(DONORS[i], layer) - stream(TEXTS[i], layer)
        return (change * gradient[: len(change)]).sum(1)[[places[i], -1]]

    assert report.table["position"].to_pylist() == ["subject", "-1"] * 3
    np.testing.assert_allclose(
        estimates_of(db, order="layer, pos NULLS FIRST"), expected(model, plain_site, effect), atol=1e-3
    )
    assert [label.get_text() for label in report.plot().axes[0].get_xticklabels()] == ["subject", "-1"]


def test_the_loss_over_all_tokens_measured_and_estimated(db, tiny):
    model, n_tokens = tiny(), sum(len(text) - 1 for text in TEXTS)
    report = db.sweep([*TEXTS, "a"], model.folder, predictions=True, layers=1, method="gradient", confirm=4)

    def loss():
        return -sum(model.score(text[0], text[1:]) for text in TEXTS) / n_tokens

    def summed(ids):
        return by_head(*gradients(model, ids, "attn_heads", 1, lambda logs: -logs[range(len(ids) - 1), ids[1:]].sum()))

    np.testing.assert_allclose(
        report.table["estimate"], sum(summed(model.ids(text)) for text in TEXTS) / n_tokens, atol=1e-4
    )
    for line in report.table.to_pylist():
        with model.editing(head(1, line["head"])):
            assert line["after"] == pytest.approx(loss(), abs=1e-4)
        assert (line["name"], line["before"]) == ("loss", pytest.approx(loss(), abs=1e-4))


@pytest.mark.filterwarnings(RANDOM)
@pytest.mark.parametrize("op", ["zero", "mean", "patch"])
def test_a_dictionary_s_features(db, tiny, op):
    model, sae = tiny(), Plain("relu", n_features=12).save(db, site="resid_post", layer=1)
    db.ingest(DONORS, model.folder, layers=1)
    report = db.sweep(
        PROMPTS, model.folder, over="features", edit=f"{op}:dictionary=sae:positions=prompt", confirm=1, **GRADIENT
    )

    def changes(i):
        donor = sae.encode(model.solo(DONORS[i], layer=1))
        wanted = {"zero": 0, "mean": sae.encode(model.rows(DONORS, layer=1)).mean(0), "patch": donor}[op]
        return wanted - sae.encode(model.solo(TEXTS[i], layer=1))

    def effect(rows, gradient, i, _):
        return (changes(i) * (gradient[: len(TEXTS[i])] @ sae.tensors["W_dec"].T)).sum(0)

    np.testing.assert_allclose(estimates_of(db, order="feature"), expected(model, "resid_post", effect, [1]), atol=1e-3)
    (line,) = [line for line in report.table.to_pylist() if line["change"] is not None]
    after = []
    for i, text in enumerate(TEXTS):
        added = torch.tensor(np.outer(changes(i)[:, line["feature"]], sae.tensors["W_dec"][line["feature"]]))
        after.append(differences(model, ("resid_post", 1, lambda rows: rows[: len(text)].add_(added)), only=i))  # noqa: B023
    assert line["after"] == pytest.approx(np.mean(after), abs=3e-4)


def test_the_largest_are_confirmed_and_the_report_can_be_had_again(db, tiny, cli):
    model = actdb.load_model(tiny().folder)
    exact = {line["edit"]: line["change"] for line in headline(db.sweep(PROMPTS, model, run="exact", **SCORE))}
    for n in (3, 5):
        report = db.sweep(PROMPTS, model, confirm=n, **GRADIENT)
        lines = sorted(report.table.to_pylist(), key=lambda line: -abs(line["estimate"]))
        assert [line["change"] for line in lines] == pytest.approx(
            [*(exact[line["edit"]] for line in lines[:n]), *[None] * (12 - n)], abs=1e-4
        )
    estimates, changes = np.array([[line["estimate"], line["change"]] for line in lines[:5]]).T
    (agreement,) = report.agreement.to_pylist()
    assert (agreement["n_confirmed"], agreement["correlation"]) == (
        5,
        pytest.approx(np.corrcoef(estimates, changes)[0, 1]),
    )
    assert report.plot().axes[1].get_ylabel() == "measured change"
    assert db.sweep(PROMPTS, model, run="other", **GRADIENT).table["change"].null_count == 12
    assert db.sweep(PROMPTS, model, confirm=1, **GRADIENT).table["change"].null_count == 7
    db.rename("sweep", "screen")
    assert db.copy_to(db.path.with_name("copy"), "screen") == ["screen", "screen/confirmed"]
    with actdb.open(db.path.with_name("copy")) as copy:
        assert copy.report("screen").table["change"].null_count == 7
        with pytest.raises(actdb.Error, match="argument of its own"):
            copy.remove(["screen"])
        copy.remove("screen")
        assert copy.sql("FROM runs").fetchall() == []
    np.testing.assert_allclose(db.report("screen").table["change"], report.table["change"])
    assert "it was measured" in cli("report", db.path, "screen").out
    db.ingest(TEXTS, model, run="mine/confirmed")
    with pytest.raises(actdb.Error, match="'mine/confirmed', which is taken"):
        db.sweep(PROMPTS, model, run="mine", confirm=1, **GRADIENT)
    with pytest.raises(actdb.Error, match="is no sweep"):
        db.report("mine/confirmed")


def test_shards_missing_answers_and_a_model_in_training(db, tiny):
    model, prompts = build("gpt2").train(), PROMPTS | {"foil": [None, *"????"]}
    options = GRADIENT | {"tokenizer": tiny().folder, "part_tokens": 20, "confirm": 2}
    with pytest.warns(actdb.Notice, match="incomplete"), torch.inference_mode():
        assert db.sweep(prompts, model, shard="0/2", **options).table["change"].null_count == 12
    assert db.sweep(prompts, model, **options).table["change"].null_count == 10
    np.testing.assert_allclose(estimates_of(db), expected(tiny(), "attn_heads", zeroed_heads)[1:], atol=3e-4)
    assert model.training and all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "exact", "confirm": 3}, "checks estimates"),
        ({"generate": 2}, "give continuations"),
        ({"to": "logits"}, "run exactly"),
        ({"over": "features"}, "needs their dictionary"),
        ({"over": "neurons", "edit": "zero:site=mlp_out"}, "which neurons do not"),
        ({"edit": ["reconstruct:dictionary=sae", "zero"]}, "No gradient goes through"),
    ],
)
def test_refusals(db, tiny, options, message):
    Plain().save(db, site="resid_post", layer=1)
    with pytest.raises(actdb.Error, match=message):
        db.sweep(PROMPTS, tiny().folder, **GRADIENT | options)
