"""KL, loss and the top token between runs, against two whole models run one prompt at a time."""

import copy
import pickle
import shutil

import numpy as np
import pytest
import torch

import actdb
from actdb.analyses import divergence
from tests.support.models import Tiny, adapter, build, lora, ragged, reloaded

TEXTS = ragged(12)
PROMPTS = {"text": TEXTS, "kind": ["x", "y", "y"] * 4}
MEASURES = ["kl", "loss_before", "loss_after", "top_changed"]


def nudged(model, seed=1):
    """Every weight moves, those of the final norm and the head too."""
    twin, random = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for parameter in twin.parameters():
        parameter.data += 0.03 * torch.randn(parameter.shape, generator=random)
    return twin


def logprobs(model, texts=TEXTS):
    return [model.logits(model.ids(text)).log_softmax(1).numpy() for text in texts]


def plain(before, after, ids):
    """A line for each token."""
    lines = []
    for prompt, (p, q, own) in enumerate(zip(before, after, ids, strict=True)):
        for pos, target in enumerate([*own[1:], None]):
            kl = (np.exp(p[pos]) * (p[pos] - q[pos, : p.shape[1]])).sum()
            losses = [np.nan if target is None else -side[pos, target] for side in (p, q)]
            lines.append([prompt, pos, kl, *losses, p[pos].argmax() != q[pos].argmax()])
    return np.array(lines, float)


def between(base, tuned):
    return plain(logprobs(base), logprobs(tuned), list(map(base.ids, TEXTS)))


def values(table):
    return np.array([[line[name] for name in MEASURES] for line in table.to_pylist()], float)


def assert_means(table, expected):
    np.testing.assert_allclose(values(table), [np.nanmean(expected[:, 2:], axis=0)], rtol=1e-4, atol=1e-6)


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    base, db = tiny("llama"), actdb.open(folder / "store")
    tuned = Tiny(nudged(base.model), folder / "tuned")
    kinds = {
        "": {},
        "-tables": {"sites": "none", "predictions": True},
        "-last": {"sites": "final_norm", "tokens": "last", "predictions": True},
        "-low": {"layers": 1},
    }
    for suffix, options in kinds.items():
        db.ingest(PROMPTS, base.folder, run=f"base{suffix}", **options)
        db.ingest(PROMPTS, tuned.folder, run=f"tuned{suffix}", **options)
    return db, base, tuned, between(base, tuned)


def test_each_token(pair, monkeypatch):
    db, base, tuned, expected = pair
    monkeypatch.setattr(divergence, "_MOST_TILE_ROWS", 37)
    report = db.compare("base", "tuned", by=["prompt_id", "pos"], limit=3)
    np.testing.assert_allclose(values(report.predictions), expected[:, 2:], rtol=1e-4, atol=1e-6)
    assert expected[:, 2].min() > 1e-3

    by_prefix = {TEXTS[int(prompt)][: int(pos) + 1]: kl for prompt, pos, kl in expected[:, :3]}
    assert len(db.compare("base", "tuned", where="pos = 0").changed_tokens) == len({text[0] for text in TEXTS})
    found = report.changed_tokens.to_pylist()
    np.testing.assert_allclose([line["kl"] for line in found], sorted(by_prefix.values())[:-4:-1], rtol=1e-4)
    for line in found:
        ids = base.ids(line["text"])[: line["pos"] + 1]
        spelt = [base.tokenizer.decode(model.logits(ids)[-1].argmax()) for model in (base, tuned)]
        assert [line["token"], line["top_before"], line["top_after"]] == [line["text"][line["pos"]], *spelt]
    means = [expected[expected[:, 0] == prompt, 2].mean() for prompt in range(len(TEXTS))]
    assert report.changed_prompts["prompt_id"].to_pylist() == np.argsort(means)[:-4:-1].tolist()


def test_groups_and_conditions(pair):
    db, *_, expected = pair
    table = db.compare("base", "tuned", by="kind", where="pos > 1 AND layer = 0").predictions
    assert table["kind"].to_pylist() == ["x", "y"]
    for i, is_x in enumerate([True, False]):
        own = expected[((expected[:, 0] % 3 == 0) == is_x) & (expected[:, 1] > 1)]
        assert_means(table[i : i + 1], own)
        assert table["n_tokens"][i].as_py() == table["n_rows"][i].as_py() == len(own)


def test_runs_that_hold_only_predictions(pair, cli, tmp_path):
    db, base, _, expected = pair
    report = db.compare("base-tables", "tuned-tables", where="kind = 'x' AND pos > 0")
    with pytest.warns(actdb.Notice, match="no KL for 'tuned-tables'.* final_norm among their sites="):
        assert "top_changed" in repr(report)
    own = expected[(expected[:, 0] % 3 == 0) & (expected[:, 1] > 0)]
    np.testing.assert_allclose(values(report.predictions), [[np.nan, *np.nanmean(own[:, 3:], axis=0)]], rtol=1e-4)
    first = report.changed_tokens.to_pylist()[0]
    assert abs(first["loss_change"]) == pytest.approx(np.nanmax(abs(own[:, 4] - own[:, 3])), rel=1e-4)
    assert first["top_before"] == base.tokenizer.decode(base.logits(base.ids(first["text"]))[first["pos"]].argmax())
    result = cli("compare", db.path, "base-tables", "tuned-tables", "--format", "csv", "--plot", tmp_path / "a.png")
    assert (result.status, "loss_after" in result.out, "among their --sites" in result.err) == (0, True, True)


def test_one_row_stands_for_its_prompt(pair):
    db, *_, expected = pair
    (line,) = db.compare("base-last", "tuned-last").predictions.to_pylist()
    assert (line["n_tokens"], line["n_rows"]) == (len(expected), len(TEXTS))
    assert line["kl"] == pytest.approx(expected[np.isnan(expected[:, 3]), 2].mean(), rel=1e-4)
    assert line["loss_after"] == pytest.approx(np.nanmean(expected[:, 4]), rel=1e-4)


@pytest.mark.filterwarnings("ignore:There is no KL")
def test_a_pooled_row_stands_for_its_span(db, pair):
    _, base, tuned, expected = pair
    for run, model in {"base": base, "tuned": tuned}.items():
        options = {"layers": 0, "tokens": "mean", "span": "regex=^.{1,3}", "predictions": True}
        db.ingest(PROMPTS, model.folder, run=run, **options)
    own = expected[expected[:, 1] < 3]
    np.testing.assert_allclose(values(db.compare("base").predictions)[0, 1:], np.nanmean(own[:, 3:], axis=0), rtol=1e-4)


def test_last_tokens_have_no_loss(db, pair):
    for run, model in {"base": pair[1], "tuned": pair[2]}.items():
        db.ingest(PROMPTS, model.folder, run=run, layers=2, tokens="last")
    with pytest.warns(actdb.Notice, match="no loss for 'tuned'.* predictions=True"):
        assert db.compare("base").predictions["loss_change"].to_pylist() == [None]


def test_a_lower_layer_is_not_taken_for_the_last(pair):
    with pytest.warns(actdb.Notice, match="needs the last layer's rows.* alone, ingest with predictions=True"):
        table = pair[0].compare("base-low", "tuned-low").predictions
    assert np.isnan(values(table)).all()


def test_a_head_that_is_gone_or_changed(db, tiny, tmp_path):
    base = tiny("llama")
    tuned = Tiny(nudged(base.model, 2), tmp_path / "tuned")
    for run, model in {"base": base, "tuned": tuned}.items():
        db.ingest(PROMPTS, model.folder, run=run, layers=2, predictions=True)
    moved = shutil.move(tuned.folder, tmp_path / "moved")
    Tiny(nudged(base.model, 3), tuned.folder)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(actdb.Notice, match="no KL for 'tuned'.* model="):
        patch.chdir(tmp_path)  # where its recorded name is a folder too
        (line,) = db.compare("base").predictions.to_pylist()
    expected = between(base, tuned)
    assert (line["kl"], line["loss_after"]) == (None, pytest.approx(np.nanmean(expected[:, 4]), rel=1e-4))
    assert_means(db.compare("base", model=moved).predictions, expected)


@pytest.mark.filterwarnings("ignore:.*cannot be packed")
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])  # a tied head and a norm with a bias; a cap on the logits
def test_families(db, tiny, tmp_path, family):
    base = tiny(family)
    tuned = reloaded(base, nudged(base.model))
    db.ingest(PROMPTS, base.folder, layers=2)
    db.ingest(PROMPTS, tuned.model, tokenizer=base.tokenizer, run="tuned", layers=2)
    assert_means(db.compare("base", model=tuned.model).predictions, between(base, tuned))


def test_edits(db, tiny):
    """One at the last block is in its rows. One at the final norm is not, and must not give a KL of 0."""
    base = tiny("llama")
    db.ingest(PROMPTS, base.folder, layers=2)
    db.ingest(PROMPTS, base.folder, run="block", layers=2, edit="zero:site=resid_post:layers=2:dims=0-7")
    with base.editing(("resid_post", 2, lambda rows: rows[:, :8].zero_())):
        edited = logprobs(base)
    assert_means(db.compare("base", "block").predictions, plain(logprobs(base), edited, list(map(base.ids, TEXTS))))
    db.ingest(PROMPTS, base.folder, run="norm", layers=2, edit="zero:site=final_norm:dims=0-7")
    with pytest.warns(actdb.Notice, match="final_norm among their sites"):
        assert db.compare("base", "norm").predictions["kl"].to_pylist() == [None]


def test_other_vocabularies(db, tiny, tmp_path):
    base = tiny("llama")
    grown = nudged(base.model)
    grown.resize_token_embeddings(260, mean_resizing=False)
    tuned = Tiny(grown, tmp_path / "grown")
    db.ingest(PROMPTS, base.folder, layers=2)
    db.ingest(PROMPTS, tuned.folder, run="grown", layers=2)
    assert_means(db.compare("base").predictions, between(base, tuned))
    assert db.compare("grown").predictions["kl"].to_pylist() == [np.inf]  # the other cannot say those tokens at all


def test_an_adapter_in_memory_has_the_head_of_its_base(db, tiny, tmp_path):
    base = tiny("llama")
    tuned = adapter(base, tmp_path / "adapter", lora())
    shutil.rmtree(tuned.folder)
    db.ingest(PROMPTS, base.folder, layers=2)
    db.ingest(PROMPTS, tuned.model, run="tuned", layers=2)
    assert_means(db.compare("base").predictions, between(base, tuned))


def test_a_model_that_does_more_after_its_norm(db, tmp_path):
    model = Tiny(build("opt", word_embed_proj_dim=16), tmp_path / "opt")
    db.ingest(PROMPTS, model.folder, layers=2)
    db.ingest(PROMPTS, model.folder, run="cut", layers=2, edit="zero:heads=0.0")
    with pytest.warns(actdb.Notice, match="more between its final norm and its head"):
        assert db.compare("base").predictions["kl"].to_pylist() == [None]


def test_a_report_can_still_be_pickled(pair):
    report = pair[0].compare("base", "tuned")
    with pytest.raises(actdb.Error, match="is a copy"):
        _ = pickle.loads(pickle.dumps(report)).predictions
    assert report.predictions == pickle.loads(pickle.dumps(report)).predictions


def test_top_tokens(pair, cli):
    db, base, tuned, _ = pair
    row = db.select("run = 'tuned' AND layer = 2 AND prompt_id = 0 AND pos_from_end = 0").numpy()[0]
    logits = tuned.logits(tuned.ids(TEXTS[0]))[-1].topk(4)
    table = db.top_tokens(row, run="tuned", k=4)
    assert table.column_names == ["rank", "token_id", "token", "logit"]
    assert (table["rank"].to_pylist(), table["token_id"].to_pylist()) == ([1, 2, 3, 4], logits.indices.tolist())
    assert table["token"].to_pylist() == [tuned.tokenizer.decode(i) for i in logits.indices]
    np.testing.assert_allclose(table["logit"], logits.values, rtol=1e-4)

    db.save_vector("both", [row, -row])
    bare = db.top_tokens("both", k=1, norm=False)
    products = base.model.lm_head.weight.detach().numpy() @ row
    assert bare.select(["component", "token_id"]).to_pydict() == {
        "component": [0, 1],
        "token_id": [products.argmax(), products.argmin()],
    }
    result = cli("top-tokens", db.path, "both", "--run", "tuned", "--k", "1", "--format", "csv")
    assert result.out.splitlines()[1].startswith(f"0,1,{logits.indices[0]},")


@pytest.mark.parametrize(
    ("vector", "options", "message"),
    [
        ([1.0, 2.0], {}, "2 wide, and the head of run 'base' reads 32"),
        ("nameless", {}, "No vector is saved as"),
        (np.ones(32), {"k": 0}, "k cannot be 0"),
        (np.ones(32), {"run": "other"}, "no run 'other'"),
        (np.ones(32), {"model": 3}, "model cannot be 3"),
    ],
)
def test_top_tokens_refuses(pair, vector, options, message):
    with pytest.raises(actdb.Error, match=message):
        pair[0].top_tokens(vector, **options)
