"""Path patching against three plain passes for each prompt, and the share of a gap that a patch recovers."""

import numpy as np
import pytest

import actdb
from tests.ingest.edits.test_edits import put
from tests.ingest.edits.test_sweep import SCORE, headline

CLEAN, CORRUPT = ["ab" + c + "ab" for c in "cdce"], ["ab" + c + "ab" for c in "xxyz"]
PROMPTS = {"text": CLEAN, "answer": ["."] * 4, "foil": ["?"] * 4}


def difference(model, text):
    return model.score(text, ".") - model.score(text, "?")


def along_path(model, text, donor, layer, head, receivers):
    """`receivers` has a site, a layer and columns for each."""
    outputs = [model.solo(text, "attn_heads", own) for own in range(3)]
    outputs[layer][:, 8 * head : 8 * head + 8] = model.solo(donor, "attn_heads", layer)[:, 8 * head : 8 * head + 8]
    # A completion's own token comes after all that is read.
    with model.editing(*(("attn_heads", own, put(values, slice(5))) for own, values in enumerate(outputs))):
        if not receivers:
            return difference(model, text)
        edits = [
            (site, own, put(model.solo(text, site, own)[:, columns], slice(5), columns))
            for site, own, columns in receivers
        ]
    with model.editing(*edits):
        return difference(model, text)


@pytest.mark.parametrize(
    ("family", "to", "receivers", "options"),
    [
        ("gpt2", "logits", [], {}),
        ("llama", "attn_q:2.1", [("attn_q", 2, slice(8, 16))], {"batch_tokens": 20}),
        ("llama", "attn_k:1.0,2.1", [("attn_k", 1, slice(8)), ("attn_k", 2, slice(8, 16))], {}),
        ("llama", "attn_v:2.0", [("attn_v", 2, slice(8))], {"pack": False, "part_tokens": 10}),
    ],
)
def test_paths(db, tiny, family, to, receivers, options):
    model = tiny(family)
    db.ingest(CORRUPT, model.folder, sites="attn_heads")
    lines = headline(db.sweep(PROMPTS, model.folder, edit="patch", to=to, **SCORE, **options))
    assert (len(lines), lines[0]["edit"]) == (8 if receivers else 12, f"patch:heads=0.0 to {to}")
    for line in lines:
        after = [
            along_path(model, *pair, line["layer"], line["head"], receivers)
            for pair in zip(CLEAN, CORRUPT, strict=True)
        ]
        assert line["after"] == pytest.approx(np.mean(after), abs=2e-4)
    assert min(abs(line["change"]) for line in lines) > 1e-4


def test_paths_in_bfloat16_at_a_gpu_s_batch_size(db, tiny):
    options = SCORE | {"to": "attn_v:2.0-1", "heads": ["0.0-3", "1.0,1.1,1.2,1.3,0.1"]}
    full = db.sweep(PROMPTS, tiny().folder, **options)
    half = db.sweep(PROMPTS, tiny().folder, run="half", dtype="bfloat16", batch_tokens=16_384, **options)
    np.testing.assert_allclose(half.table["change"], full.table["change"], atol=0.06)
    assert {label.get_text() for label in full.plot().axes[0].get_xticklabels()} == {"0.0-3", "1.0,1.1,1.2 +2"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "mlp"}, "Give logits, or one of"),
        ({"to": "attn_q:0.1"}, "No head that is swept comes before"),
        ({"to": "attn_q:2.9"}, "no head 9"),
        ({"to": "logits", "over": "layers"}, "starts at a head"),
        ({"to": "logits", "edit": "zero:site=attn_q"}, "starts at a head's output"),
    ],
)
def test_refusals(db, tiny, options, message):
    with pytest.raises(actdb.Error, match=message):
        db.sweep(PROMPTS, tiny().folder, **SCORE | options)


def test_the_share_of_the_gap_that_is_recovered(db, tiny):
    model = tiny()
    # The donor lies in another order, and its own right answer is our foil.
    donor = {"text": CORRUPT[::-1], "key": [3, 2, 1, 0], "answer": ["?"] * 4, "foil": ["."] * 4}
    db.ingest(donor, model.folder, **SCORE)
    db.ingest(donor, model.folder, run="unscored")
    prompts, options = PROMPTS | {"key": range(4)}, SCORE | {"over": "positions"}
    report = db.sweep(prompts, model.folder, edit="patch:pair=key", **options)
    gap = np.mean(
        [difference(model, theirs) - difference(model, ours) for ours, theirs in zip(CLEAN, CORRUPT, strict=True)]
    )
    lines = headline(report)
    assert [line["recovered"] for line in lines] == pytest.approx([line["change"] / gap for line in lines], abs=1e-3)
    assert (lines[0]["recovered"], lines[-1]["recovered"]) == pytest.approx((0, 1), abs=1e-3)
    assert [label.get_text() for label in report.plot().axes[0].get_xticklabels()] == [
        "a 0",
        "b 1",
        "c 2",
        "a 3",
        "b 4",
    ]
    db.remove("base")
    assert headline(db.report())[-1]["recovered"] == pytest.approx(1, abs=1e-3)
    report = db.sweep(prompts, model.folder, run="other", edit="patch:from=unscored:pair=key", layers=2, **options)
    assert report.table["recovered"].null_count == len(report.table)
    assert "a donor with the same score=" in repr(report)
