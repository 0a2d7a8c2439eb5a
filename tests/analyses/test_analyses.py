import numpy as np
import pytest
import torch

import actdb
from actdb.analyses import slices
from tests.support.models import Tiny, adapter, build, lora, ragged

RANDOM = np.random.default_rng(0)


def reference(x, y):
    """The score, and each row's miss, as the paper defines them."""
    x, y = (z - z.mean(0) for z in (x.astype(float), y.astype(float)))
    x, y = x / np.linalg.norm(x), y / np.linalg.norm(y)
    misses = np.linalg.norm(x @ np.linalg.lstsq(x, y)[0] - y, axis=1)
    return 1 - (misses**2).sum(), misses


def measured(db, name, where="true"):
    return np.array(
        db.sql(
            f"SELECT list(value ORDER BY prompt_id, pos) FROM measures WHERE name = '{name}' AND {where}"
        ).fetchall()[0][0],
        float,
    )


def lines(report):
    return report.table.to_pylist()


@pytest.mark.parametrize("seed", range(3))
def test_linearity_and_nonlinearity_equal_least_squares(db, seed, monkeypatch):
    """With a huge mean, a constant column, a repeated one and an outlier."""
    monkeypatch.setattr(slices, "_TILE_VALUES", 1)
    random = np.random.default_rng(seed)
    x = (random.normal(size=(900, 12)) * np.logspace(-2, 2, 12) + 300).astype(np.float32)
    x[7] *= 30
    x[:, 0], x[:, 1] = 5, x[:, 2]
    y = (x + np.tanh(x - 300) @ random.normal(size=(12, 12))).astype(np.float32)
    db.import_activations({1: x, 4: y}, {"half": np.arange(900) % 2}, run="base")
    for line in lines(db.analyze("linearity", by="half")):
        own = slice(line["half"], None, 2)
        assert (line["from_layer"], line["layer"], line["n_rows"]) == (1, 4, 450)
        assert 1 - line["linearity"] == pytest.approx(1 - reference(x[own], y[own])[0], rel=1e-6)
        assert line["update_linearity"] == pytest.approx(reference(x[own], y[own].astype(float) - x[own])[0], rel=1e-6)
    means = [line["nonlinearity"] for line in lines(db.analyze("nonlinearity", "layer = 4", by="half"))]
    misses = reference(x, y)[1]
    np.testing.assert_allclose(measured(db, "nonlinearity"), misses, rtol=1e-5)
    assert means == pytest.approx([misses[::2].mean(), misses[1::2].mean()])


def test_a_linear_layer_scores_one_and_an_unrelated_one_scores_chance(db):
    x, noise = RANDOM.normal(size=(2, 400, 100))
    db.import_activations({0: x, 1: x @ RANDOM.normal(size=(100, 100)) + 3, 2: noise}, run="base")
    with pytest.warns(actdb.Notice, match="on other prompts"):
        linear, unrelated = lines(db.analyze("linearity"))
    assert (linear["linearity"], linear["held_out"]) == pytest.approx((1, 1), abs=1e-6)
    assert unrelated["linearity"] == pytest.approx(unrelated["chance"], abs=0.02)
    assert unrelated["held_out"] < 0
    with pytest.raises(actdb.Error, match="needs a lower layer"):
        db.analyze("linearity", "layer = 0")


def test_anisotropy(db):
    x = (RANDOM.normal(size=(4000, 5)) * [4, 1, 1, 1, 1] + 50).astype(np.float32)
    db.import_activations({0: x, 1: x * 0}, run="base")
    stretched, flat = lines(db.analyze("anisotropy"))
    sizes = np.linalg.svd(x - x.mean(0, dtype=float), compute_uv=False) ** 2
    assert stretched["anisotropy"] == pytest.approx(sizes[0] / sizes.sum(), rel=1e-9)
    assert (stretched["anisotropy"], flat["anisotropy"]) == (pytest.approx(0.8, abs=0.02), None)


@pytest.mark.parametrize("true", [2, 5])
def test_intrinsic_dimension_is_not_moved_by_repeats(db, true):
    x = (RANDOM.normal(size=(1500, true)) @ np.linalg.qr(RANDOM.normal(size=(32, true)))[0].T).astype(np.float32)
    db.import_activations(np.vstack([x, x[:100], x[:100] * (1 + 1e-6)]), run="base")
    (line,) = lines(db.analyze("dimension"))
    nearest = np.array([np.sort(np.linalg.norm(x - row.astype(float), axis=1))[1:3] for row in x])
    logs = np.sort(np.log(nearest[:, 1] / nearest[:, 0]))[:1350]
    slope = np.linalg.lstsq(logs[:, None], -np.log(1 - np.arange(1, 1351) / 1500))[0][0]
    assert (line["n_distinct"], line["dimension"]) == (1500, pytest.approx(slope, rel=1e-6))
    assert line["dimension"] == pytest.approx(true, rel=0.1)


@pytest.mark.parametrize("norm", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "gemma2", "gemma3"])
@pytest.mark.filterwarnings("ignore:.*cannot be packed")
def test_the_lens(db, tiny, family, norm):
    model, texts = tiny(family), ragged(5)
    db.ingest(texts, model.folder, layers="1-2", tokens="last:4")
    db.analyze("lens", model=model.folder, norm=norm)
    expected, tops = [], []
    for text in texts:
        with torch.no_grad():
            states = torch.tensor(model.solo(text, layer=1))
            logits = model.model.get_output_embeddings()(
                model.module("final_norm", 0)(states) if norm else states
            ).double()
        logits = 30 * (logits / 30).tanh() if family == "gemma2" else logits
        expected += [*-logits.log_softmax(1)[range(len(text) - 1), model.ids(text)[1:]], np.nan][-4:]
        tops += [model.tokenizer.decode([top]) for top in logits.argmax(1)[-4:]]
    np.testing.assert_allclose(measured(db, "lens_loss", "layer = 1"), expected, rtol=1e-4)
    assert db.sql(
        "SELECT list(detail ORDER BY prompt_id, pos) FROM measures WHERE layer = 1 AND name = 'lens_loss'"
    ).fetchall() == [(tops,)]
    if norm:
        own = [
            -model.score(text[:i], text[i]) if i < len(text) else np.nan
            for text in texts
            for i in range(1, len(text) + 1)[-4:]
        ]
        np.testing.assert_allclose(measured(db, "lens_loss", "layer = 2"), own, rtol=1e-4)


def test_the_lens_refuses_any_other_model(db, tiny, tmp_path):
    db.ingest(["ab"], tiny("llama").folder)
    with pytest.raises(actdb.Error, match="is not the model that made run 'base'. Name that with model="):
        db.analyze("lens", model=Tiny(build("llama", seed=1), tmp_path / "other").folder)
    inner = adapter(tiny("llama"), tmp_path / "inner", lora())
    db.ingest(["ab"], inner.folder, run="inner", layers=2)
    assert lines(db.analyze("lens", "run = 'inner'", model=inner.folder))[0]["lens_loss"] == pytest.approx(
        -inner.score("a", "b"), rel=1e-4
    )
    outer = adapter(tiny("llama"), tmp_path / "outer", lora(modules_to_save=["lm_head"]))
    db.ingest(["ab"], outer.folder, run="outer")
    report = db.analyze("lens", "run = 'outer' AND layer = 2", model=outer.folder)
    assert lines(report)[0]["lens_loss"] == pytest.approx(-outer.score("a", "b"), rel=1e-4)


def test_contextualization_finds_what_the_rows_hold(db, tiny):
    """Of three random letters, an embedding holds the last alone, and later layers hold more."""
    model, letters = tiny("llama"), list("abcdefghij")
    texts = [a + b + c for a in letters for b in letters for c in letters]
    db.ingest(texts, model.folder, sites="resid_pre,resid_post", tokens="last")
    options = {"model": model.folder, "epochs": 12, "rate": 5e-3, "progress": False}
    (blind,) = lines(db.analyze("contextualization", "site = 'resid_pre' AND layer = 0", name="blind", **options))
    (full,) = lines(db.analyze("contextualization", "site = 'resid_post'", **options))
    assert blind["contextualization"] == pytest.approx(2 * np.log(10), rel=0.06)
    assert full["contextualization"] < 0.8 * blind["contextualization"]
    assert 150 < full["n_rows"] == len(measured(db, "blind")) < 250
    np.testing.assert_allclose(measured(db, "blind_per_token") * 3, measured(db, "blind"))


def test_the_decoders_batches_equal_one_prefix_at_a_time():
    from actdb.analyses.context import _Decoder

    decoder, rows = _Decoder(build("gpt2"), 8), torch.randn(3, 8)
    ids, lengths = torch.randint(256, (3, 6)), torch.tensor([6, 1, 4])
    found = decoder([rows], ids, torch.arange(6) < lengths[:, None]).detach()
    decoder.double()
    for i, n in enumerate(lengths):
        first = decoder._scale * decoder.pool(torch.nn.functional.layer_norm(rows[i].double(), [8]))
        inputs = torch.cat([first[None], decoder.model.transformer.wte(ids[i, : n - 1])])
        logprobs = decoder.model(inputs_embeds=inputs[None]).logits[0].log_softmax(1).detach()
        assert found[i].item() == pytest.approx(-logprobs[range(n), ids[i, :n]].sum().item(), rel=1e-4)


def test_measures_live_and_die_with_their_run(db, cli, tmp_path):
    x = RANDOM.normal(size=(200, 3))
    for run in ("a", "b"):
        db.import_activations({0: x, 1: x**2}, run=run)
    db.analyze("nonlinearity", save=False)
    assert db.sql("FROM measures").fetchall() == []
    db.analyze("nonlinearity", name="it's")
    result = cli(
        "analyze",
        "nonlinearity",
        db.path,
        "--where",
        "run = 'a' AND row < 100",
        "--name",
        "it's",
        "--plot",
        tmp_path / "p.png",
    )
    assert result.status == 0, result.err
    assert (tmp_path / "p.png").stat().st_size > 5000
    counts = "SELECT run, count(*) FROM measures JOIN activations USING (run, site, layer, prompt_id, pos) GROUP BY ALL ORDER BY ALL"
    db.copy_to(tmp_path / "copy")
    assert db.sql(counts).fetchall() == actdb.open(tmp_path / "copy").sql(counts).fetchall() == [("a", 100), ("b", 200)]
    db.remove("a")
    (path,) = (db.path / "measures").iterdir()
    path.write_bytes(b"?")
    assert db.verify() == [f"{path} was altered: its checksum is wrong."]


def test_the_lens_of_a_model_with_no_tokenizer(db, tiny, tmp_path):
    build("llama").save_pretrained(tmp_path / "bare")
    db.ingest(["abc"], tmp_path / "bare", tokenizer=tiny("llama").folder, layers=2)
    assert lines(db.analyze("lens", model=tmp_path / "bare", tokenizer=tiny("llama").folder))[0]["lens_loss"] > 0


def test_repeated_rows_do_not_pass_for_linearity(db):
    x, y = np.random.default_rng(0).normal(size=(2, 20, 32)).repeat(50, axis=1)
    db.import_activations({0: x, 1: y}, {"prompt_id": np.arange(1000) // 50, "pos": np.arange(1000) % 50}, run="base")
    with pytest.warns(actdb.Notice, match="scores 1.00, but .* on other prompts"):
        db.analyze("linearity")


def test_what_cannot_be_measured_is_refused(db, tiny):
    prompts = {"text": ragged(30), "dimension": [1] * 30}
    db.ingest(prompts, tiny("llama").folder, layers=2, sites="attn_heads")
    with pytest.raises(actdb.Error, match="The head cannot read"):
        db.analyze("lens", model=tiny("llama").folder)
    with pytest.raises(actdb.Error, match="has a column 'dimension' of its own"):
        db.analyze("dimension", by="dimension")
    assert lines(db.analyze("dimension", by="(dimension)"))[0]["(dimension)"] == 1
    db.ingest(prompts, tiny("bert").folder, layers=2, run="bert", pack=False)
    with pytest.raises(actdb.Error, match="sees later tokens"):
        db.analyze("contextualization", "run = 'bert'", model=tiny("bert").folder)
