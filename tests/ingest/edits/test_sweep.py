"""A sweep against one full pass, with a plain hook, for each edit and prompt."""

import json

import numpy as np
import pytest
import scipy.stats

import actdb
from actdb.ingest.engines.hf.engine import TorchEngine
from tests.ingest.edits.test_edits import VECTOR, add, put
from tests.support.models import ragged, watching_passes

TEXTS = ["ab" + text for text in ragged(5, longest=13)]
PROMPTS = {"text": TEXTS, "answer": [".", " a", ".", ".", "!b"], "foil": ["?"] * 5}
SCORE = {"score": "answer,foil"}


def differences(model, *edits, texts=TEXTS, only=None):
    pairs = list(zip(texts, PROMPTS["answer"], strict=True))
    with model.editing(*edits):
        return np.array(
            [model.score(t, a) - model.score(t, "?") for t, a in (pairs if only is None else [pairs[only]])]
        )


def headline(report):
    return [line for line in report.table.to_pylist() if line["name"] == "answer - foil"]


def head(layer, number):
    return "attn_heads", layer, put(0, columns=slice(8 * number, 8 * number + 8))


@pytest.mark.parametrize(
    ("family", "pack"), [("llama", True), ("gpt2", True), ("gpt_neox", True), ("gpt2", False), ("mistral", True)]
)
def test_every_head(db, tiny, family, pack):
    model = tiny(family)
    lines = headline(db.sweep(PROMPTS, model.folder, pack=pack, batch_tokens=64, part_tokens=20, **SCORE))
    assert [(line["layer"], line["head"]) for line in lines] == [
        (layer, number) for layer in range(3) for number in range(4)
    ]
    before = differences(model)
    for line in lines:
        after = differences(model, head(line["layer"], line["head"]))
        expected = [before.mean(), after.mean(), *scipy.stats.ttest_rel(after, before).confidence_interval()]
        np.testing.assert_allclose(
            [line[name] for name in ("before", "after", "change_low", "change_high")], expected, atol=3e-4
        )
    found = db.sql(
        "SELECT logprob FROM scores JOIN sweeps USING (run, edit) WHERE layer = 1 AND head = 2 AND name = 'foil' ORDER BY prompt_id"
    )
    with model.editing(head(1, 2)):
        np.testing.assert_allclose(found.fetchnumpy()["logprob"], [model.score(text, "?") for text in TEXTS], atol=1e-4)


@pytest.mark.parametrize("site", ["resid_pre", "resid_post", "mlp_out"])
def test_layers_under_edits_that_hold_throughout(db, tiny, site):
    model = tiny("llama")
    db.save_vector("v", VECTOR)
    edits = [
        "steer:vector=v:site=resid_pre:layers=1",
        "steer:vector=v:layers=0-1:scale=-0.3",
        f"zero:site={site}:dims=0-15:positions=-1",
    ]
    lines = headline(
        db.sweep(PROMPTS | {"answer": ["."] * 5}, model.folder, over="layers", edit=edits, generate=3, **SCORE)
    )
    common = [("resid_pre", 1, add(VECTOR)), *(("resid_post", layer, add(-0.3 * VECTOR)) for layer in (0, 1))]
    for layer, line in enumerate(lines):
        after, new = [], []
        for text in TEXTS:
            with model.editing(*common, (site, layer, put(0, len(text) - 1, slice(16)))):
                after.append(model.score(text, ".") - model.score(text, "?"))
                new.append((model.greedy(text, 3),))
        assert line["after"] == pytest.approx(np.mean(after), abs=2e-4)
        assert (
            db.sql(
                "SELECT continuation_ids FROM generations WHERE edit = ? ORDER BY prompt_id", [line["edit"]]
            ).fetchall()
            == new
        )
    assert len(lines) == 3


def test_patching_each_layer_and_position(db, tiny, tmp_path):
    model, clean, corrupt = tiny(), ["ab" + c + "ab" for c in "cdefg"], ["abxab"] * 5
    db.ingest(clean, model.folder, run="clean")
    report = db.sweep(
        PROMPTS | {"text": corrupt}, model.folder, edit="patch:from=clean", over="positions", layers="0-1", **SCORE
    )
    assert [(line["layer"], line["pos"]) for line in headline(report)] == [
        (layer, pos) for layer in (0, 1) for pos in range(5)
    ]
    for line in headline(report):
        layer, pos = line["layer"], line["pos"]
        after = [
            differences(model, ("resid_post", layer, put(model.solo(text, layer=layer)[pos], pos)), texts=corrupt)[i]
            for i, text in enumerate(clean)
        ]
        assert line["after"] == pytest.approx(np.mean(after), abs=2e-4)
    (axes, _) = report.plot(tmp_path / "map.png").axes
    np.testing.assert_array_equal(axes.images[0].get_array().ravel(), [line["change"] for line in headline(report)])


def test_ragged_prompts_are_swept_from_the_end(db, tiny):
    lines = headline(db.sweep(PROMPTS, tiny().folder, over="positions", layers=2, **SCORE))
    assert [line["pos"] for line in lines] == list(range(-min(map(len, TEXTS)), 0))


def test_listed_sets_from_the_command_line(db, tiny, cli, tmp_path):
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({k: v[i] for k, v in PROMPTS.items()}) for i in range(5)))
    command = [
        "sweep",
        db.path,
        tmp_path / "p.jsonl",
        "--model",
        tiny().folder,
        "--score",
        "answer,foil",
        "--heads",
        "1.0,2.3",
        "--heads",
        "2.1",
    ]
    result = cli(*command, "--format", "json", "--plot", tmp_path / "sets.svg")
    found = {line["edit"]: line["after"] for line in json.loads(result.out) if line["name"] == "answer - foil"}
    expected = {
        "zero:heads=1.0,2.3": differences(tiny(), head(1, 0), head(2, 3)).mean(),
        "zero:heads=2.1": differences(tiny(), head(2, 1)).mean(),
    }
    assert found == pytest.approx(expected, abs=2e-4)
    assert "zero:heads=2.1" in cli(*command).out
    assert (tmp_path / "sets.svg").exists()


def test_the_layers_below_an_edit_run_once(db, tiny):
    seen = [0, 0, 0]

    def count(module, args, output):
        if type(module).__name__ == "LlamaAttention":
            seen[module.layer_idx] += output[0].shape[:2].numel()

    with watching_passes(count):
        db.sweep({"text": ["x" * 10], "a": ["."]}, tiny("llama").folder, score="a")
    assert seen == [10 * (1 + 4 * n) for n in (1, 2, 3)]


def test_a_sweep_resumes(db, tiny, monkeypatch):
    real, calls = TorchEngine.start, []

    def failing(*args):
        calls.append(1)
        return 1 / 0 if len(calls) == 3 else real(*args)

    monkeypatch.setattr(TorchEngine, "start", failing)
    with pytest.raises(ZeroDivisionError):
        db.sweep(PROMPTS, tiny().folder, **SCORE)
    resumed = db.sweep(PROMPTS, tiny().folder, batch_tokens=7, **SCORE)
    assert len(calls) == 4 + 1
    whole = db.sweep(PROMPTS, tiny().folder, run="whole", **SCORE)
    np.testing.assert_allclose(resumed.table["change"], whole.table["change"], atol=1e-4)
    assert db.sql(
        "SELECT count(*), count(DISTINCT (edit, prompt_id, name)) FROM scores WHERE run = 'sweep'"
    ).fetchall() == [(130, 130)]
    with pytest.raises(actdb.Error, match="another sweep"):
        db.sweep(PROMPTS, tiny().folder, layers=0, **SCORE)
    with pytest.raises(actdb.Error, match="is a sweep"):
        db.compare("sweep", "whole")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": ()}, "something to measure"),
        ({"edit": "zero:heads=1.0"}, "Leave out heads"),
        ({"edit": "zero:site=mlp_out"}, "over='layers'"),
        ({"heads": [1.10]}, "Give text"),
        ({"over": "layers", "edit": "zero:site=final_norm"}, "lies at layer 2 alone"),
        ({"over": "tokens"}, "over cannot be"),
        ({"over": "layers", "heads": "1.0"}, "names the whole sweep"),
        ({"over": "positions", "edit": "zero:positions=prompt"}, "takes numbers"),
        ({"heads": ["1.0", "1.9"]}, "no head 9"),
    ],
)
def test_refusals(db, tiny, options, message):
    with pytest.raises(actdb.Error, match=message):
        db.sweep(PROMPTS, tiny().folder, **SCORE | options)
