"""Each edit against a plain hook on solo passes, token by token."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import actdb
from actdb.ingest.engines.hf.forward import editing
from actdb.ingest.models.checkpoint import Checkpoint
from tests.support.models import assert_rows, ragged

# Short and from few letters, so that most share a prefix with another of a different length.
TEXTS = ["ab" + text for text in ragged(14, longest=14)]
SITES = ["resid_pre", "resid_post", "attn_out", "mlp_out", "attn_heads", "mlp_hidden"]
VECTOR = np.random.default_rng(1).normal(size=32)


def stored(db, run, site="resid_post", layer=2):
    return db.select(f"run = '{run}' AND site = '{site}' AND layer = {layer}").numpy()


def reference(model, texts, edits_for, site="resid_post", layer=2):
    rows = []
    for i, text in enumerate(texts):
        with model.editing(*edits_for(i)):
            rows.append(model.solo(text, site, layer))
    return np.vstack(rows)


def put(value, rows=slice(None), columns=slice(None)):
    def change(x):
        x[rows, columns] = torch.as_tensor(value, dtype=x.dtype)

    return change


def add(vector, rows=slice(None)):
    return lambda x: x[rows].add_(torch.as_tensor(vector, dtype=x.dtype))


@pytest.fixture(scope="module")
def donors(tmp_path_factory, tiny):
    """Every site of Llama, whose 4 query heads share 2 key heads."""
    db = actdb.open(tmp_path_factory.mktemp("donors"))
    db.ingest({"text": TEXTS, "label": [i % 2 for i in range(14)]}, tiny("llama").folder, sites=SITES)
    db.save_vector("v", VECTOR)
    db.save_vector("plane", np.stack([VECTOR, VECTOR[::-1], VECTOR + VECTOR[::-1]]))
    return db


@pytest.mark.parametrize(
    ("family", "pack"), [("llama", True), ("llama", False), ("gpt2", True), ("gpt_neox", True), ("mistral", True)]
)
def test_heads_and_neurons(db, tiny, family, pack):
    model = tiny(family)
    db.ingest(TEXTS, model.folder)
    db.ingest(
        TEXTS,
        model.folder,
        run="cut",
        edit=["zero:heads=1.1,2.2-3", "zero:neurons=1.5-20:positions=-1,0"],
        pack=pack,
        batch_tokens=24,
    )
    edits = [
        ("attn_heads", 1, put(0, columns=slice(8, 16))),
        ("attn_heads", 2, put(0, columns=slice(16, 32))),
        ("mlp_hidden", 1, put(0, [0, -1], slice(5, 21))),
    ]
    assert_rows(stored(db, "cut"), reference(model, TEXTS, lambda i: edits))
    assert_rows(stored(db, "cut", layer=0), stored(db, "base", layer=0), 1e-5)
    assert np.abs(stored(db, "cut") - stored(db, "base")).max() > 0.1


@pytest.mark.parametrize("site", [*SITES, "input_layernorm"])
def test_dimensions_of_any_site_at_the_last_position(donors, tiny, site):
    model = tiny("llama")
    donors.ingest(
        TEXTS,
        model.folder,
        run=site,
        sites=[site, "resid_post"],
        edit=f"zero:site={site}:layers=1:dims=0-9:positions=last",
    )
    assert_rows(stored(donors, site), reference(model, TEXTS, lambda i: [(site, 1, put(0, -1, slice(10)))]))
    last = donors.select(f"run = '{site}' AND site = '{site}' AND layer = 1 AND pos_from_end = 0").numpy()
    assert not last[:, :10].any()
    assert last[:, 10:].all()


def test_mean_over_a_selection(donors, tiny):
    model = tiny("llama")
    edits = ["mean:heads=1.0:where=label::int=1 AND token != ':a='", "mean:site=mlp_out:layers=0,2:positions=1"]
    donors.ingest(TEXTS, model.folder, run="mean", edit=edits)
    heads = model.rows(TEXTS[1::2], "attn_heads", 1).mean(0)[:8]
    hooks = [
        ("attn_heads", 1, put(heads, columns=slice(8))),
        *(("mlp_out", n, put(model.rows(TEXTS, "mlp_out", n).mean(0), 1)) for n in (0, 2)),
    ]
    assert_rows(stored(donors, "mean"), reference(model, TEXTS, lambda i: hooks))
    assert donors.ingest(TEXTS, model.folder, run="mean", edit=edits).n_parts_to_do == 0


@pytest.mark.parametrize(("op", "name"), [("zero", "v"), ("mean", "v"), ("zero", "plane")])
def test_a_direction(donors, tiny, op, name):
    model = tiny("llama")
    donors.ingest(TEXTS, model.folder, run=op + name, edit=f"{op}:direction={name}:layers=1")
    span = np.stack([VECTOR, VECTOR[::-1]][: 1 + (name == "plane")], 1)
    projector = torch.tensor(span @ np.linalg.pinv(span)).float()
    target = torch.tensor(model.rows(TEXTS, layer=1).mean(0)) * (op == "mean")
    assert_rows(
        stored(donors, op + name),
        reference(model, TEXTS, lambda i: [("resid_post", 1, lambda x: x.add_((target - x) @ projector))]),
    )


def test_steering_by_a_vector_and_a_probe_in_order(donors, tiny):
    model = tiny("llama")
    (probe,) = donors.probe("run = 'base' AND site = 'resid_post' AND layer = 0", folds=0).probes
    donors.save_probe("p", probe)
    edits = [
        "steer:vector=v:layers=0:scale=-0.5",
        "zero:layers=0:dims=3",
        "steer:vector=p:layers=0:scale=2:positions=-2--1",
    ]
    donors.ingest(TEXTS, model.folder, run="steered", edit=edits)
    unit = probe.coef_[0] / np.linalg.norm(probe.coef_)
    hooks = [
        ("resid_post", 0, change) for change in (add(-0.5 * VECTOR), put(0, columns=3), add(2 * unit, slice(-2, None)))
    ]
    assert_rows(stored(donors, "steered"), reference(model, TEXTS, lambda i: hooks))
    assert donors.sql("SELECT DISTINCT edit FROM activations WHERE run = 'steered'").fetchall() == [(" ".join(edits),)]


@pytest.mark.parametrize("align", ["left", "right"])
def test_patching_prompts_that_share_a_prefix_from_different_donors(donors, tiny, align):
    model, texts, partners = tiny("llama"), ["abab", "abab", "ababcabcabcabcabc a", "ab"], [3, 7, 1, 9]
    edit = f"patch:site=resid_post:layers=0:pair=donor,prompt_id:align={align}"
    donors.ingest(
        {"text": texts, "donor": partners}, model.folder, run=align, edit=edit, batch_tokens=8, part_tokens=10
    )

    def hooks(i):
        rows = model.solo(TEXTS[partners[i]], layer=0)
        n = min(len(rows), len(texts[i]))
        kept = slice(n) if align == "left" else slice(-n, None)
        return [("resid_post", 0, put(rows[kept], kept))]

    assert_rows(stored(donors, align), reference(model, texts, hooks))


def test_patching_a_run_with_itself_changes_nothing(donors, tiny):
    donors.ingest(
        TEXTS, tiny("llama").folder, run="self", edit=[f"patch:site={site}:layers=all" for site in SITES[:-1]]
    )
    np.testing.assert_array_equal(stored(donors, "self"), stored(donors, "base"))
    donors.ingest(TEXTS, tiny("llama").folder, run="self0", edit="patch:heads=0.all")
    assert_rows(stored(donors, "self0"), stored(donors, "base"), 1e-5)


def test_patching_from_a_bfloat16_run_by_a_column(db, tiny):
    model = tiny()
    db.ingest({"text": ["xyz", "uvw"], "key": ["b", "a"]}, model.folder, store_dtype="bfloat16", tokens="last")
    db.ingest({"text": ["abc", "abd"], "key": ["a", "b"]}, model.folder, run="p", edit="patch:layers=1:pair=key")
    rows = stored(db, "base", layer=1)
    assert_rows(stored(db, "p"), reference(model, ["abc", "abd"], lambda i: [("resid_post", 1, put(rows[1 - i], -1))]))


def test_resampling_takes_one_other_prompt_for_each(donors, tiny):
    model = tiny("llama")

    def partners(run, seed):
        donors.ingest(
            TEXTS,
            model.folder,
            run=run,
            sites=["mlp_out", "resid_post"],
            edit=f"resample:site=mlp_out:layers=1:seed={seed}",
        )
        rows = np.split(stored(donors, run, "mlp_out", 1), np.cumsum([len(text) for text in TEXTS])[:-1])
        options = [model.solo(text, "mlp_out", 1) for text in TEXTS]
        assert_rows(stored(donors, run), reference(model, TEXTS, lambda i: [("mlp_out", 1, put(rows[i]))]))
        fits = [
            [
                j
                for j, o in enumerate(options)
                if np.allclose(own, o[np.arange(len(own)).clip(max=len(o) - 1)], atol=1e-4)
            ]
            for own in rows
        ]
        assert all(any(TEXTS[j] != text for j in found) for text, found in zip(TEXTS, fits, strict=True))
        return fits

    assert partners("r0", 0) == partners("r0 again", 0) != partners("r1", 1)


@settings(max_examples=10)
@given(
    st.lists(st.tuples(st.text("ab", min_size=1, max_size=7), st.none() | st.integers(-7, 6)), min_size=2, max_size=8),
    st.integers(2, 30),
)
def test_sharing_stays_exact_when_positions_differ(tmp_path_factory, tiny, prompts, batch_tokens):
    db, model = actdb.open(tmp_path_factory.mktemp("s")), tiny()
    texts, places = ["a"], [0]
    for text, place in prompts:
        texts.append(text)
        places.append(None if place is None else place % len(text) - len(text) * (place < 0))
    db.ingest(
        {"text": texts, "place": places},
        model.folder,
        edit="zero:site=attn_out:layers=0:positions=place",
        batch_tokens=batch_tokens,
    )
    assert_rows(
        stored(db, "base"),
        reference(model, texts, lambda i: [("attn_out", 0, put(0, places[i]))] * (places[i] is not None)),
    )


def test_an_edit_that_raises_leaves_the_model_as_it_was(db, tiny, monkeypatch):
    model, calls = tiny("llama"), []
    monkeypatch.setattr(Checkpoint, "load", lambda *args: model.model)

    def hooks():
        return [(len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m)) for m in model.model.modules()]

    with model.module("attn_heads", 1).register_forward_hook(lambda *args: calls.append(1)):
        db.ingest({"text": TEXTS, "a": ["."] * 14}, model.folder, tokens="last")
        before = hooks()
        with monkeypatch.context() as patch:
            real = editing.EditHook.apply
            patch.setattr(editing.EditHook, "apply", lambda self, *args: 1 / 0 if self.splits else real(self, *args))
            with pytest.raises(ZeroDivisionError):
                db.ingest(TEXTS, model.folder, run="bad", tokens="last", edit="zero:heads=2.0")
            with pytest.raises(ZeroDivisionError):
                db.sweep({"text": TEXTS, "a": ["."] * 14}, model.folder, score="a", layers=2)
        db.remove("bad", "sweep")
        calls.clear()
        db.ingest(TEXTS, model.folder, run="again", tokens="last")
        assert calls
        assert hooks() == before
    np.testing.assert_array_equal(stored(db, "again"), stored(db, "base"))


def test_the_recipe_holds_edits_by_content(db, tiny):
    db.save_vector("v", VECTOR)
    db.ingest(["ab"], tiny().folder, edit=["zero:heads=1.3,1.0", "steer:vector=v:layers=0"])
    zero, _ = json.loads(db.sql("SELECT recipe FROM runs").fetchall()[0][0])["edits"]
    assert (zero["site"], zero["layer"], zero["columns"]) == ("attn_heads", 1, "0-7,24-31")
    db.save_vector("twin", VECTOR)
    assert (
        db.ingest(["ab"], tiny().folder, edit=["zero: heads = 1.0, 1.3", "steer:vector=twin:layers=0"]).n_parts_to_do
        == 0
    )
    db.save_vector("v", -VECTOR)
    with pytest.raises(actdb.Error, match="other edits, or other vectors"):
        db.ingest(["ab"], tiny().folder, edit=["zero:heads=1.3,1.0", "steer:vector=v:layers=0"])


def test_an_edit_above_every_kept_layer_is_pointed_out(db, tiny):
    with pytest.warns(actdb.Notice, match="changes none of its rows"):
        db.ingest(["ab"], tiny().folder, layers=0, edit="zero:heads=1.0")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("ablate:heads=1.0", "does not begin with one of 'zero'"),
        ("zero:head=1.0", "has the key 'head'"),
        ("zero:heads=1.0:heads=1.1", "one value"),
        ("zero", "nothing of where it applies"),
        ("zero:heads=1", "LAYER.HEAD"),
        ("zero:heads=1.4", "no head 4: this model has heads 0-3"),
        ("zero:heads=3.0", "no layer 3"),
        ("zero:neurons=0.48", "no neuron 48"),
        ("zero:heads=1.0:layers=2", "Leave out layers"),
        ("zero:layers=1:dims=32", "no dimension 32"),
        ("zero:layers=1:positions=3", "Prompt 1 has 3 tokens, so it has no position 3"),
        ("zero:layers=1:positions=-1-2", "no range"),
        ("zero:layers=1:positions=nowhere", "no column 'nowhere'"),
        ("zero:layers=1:direction=lost", "No vector is saved as 'lost'"),
        ("steer:layers=1", "vector=NAME"),
        ("steer:layers=1:vector=v:scale=nan", "scale cannot be 'nan'"),
        ("steer:layers=1:vector=plane", "Choose one: component"),
        ("steer:site=mlp_hidden:layers=1:vector=v", "32 wide, and mlp_hidden is 48"),
        ("mean:site=final_norm", "did not keep final_norm"),
        ("mean:layers=1:from=lost", "no run 'lost'"),
        ("mean:layers=1:where=pos > 99", "No rows match"),
        ("patch:layers=1", "align=left or align=right"),
        ("patch:layers=1:align=up", "align cannot be 'up'"),
        ("patch:layers=1:align=left:pair=label", "has 7 donors"),
        ("patch:layers=1:align=left:pair=text", "no chosen prompt"),
        ("patch:layers=1:align=left:pair=text,label", "cannot be matched|no chosen prompt"),
        ("patch:layers=1:align=left:positions=0,after", "no rows for tokens after"),
        ("zero:layers=1:positions=after", "Nothing comes after"),
        ("zero:site=final_norm:layers=0", "lies at layer 2 alone"),
        ("patch:layers=1:align=left:positions=1:where=pos = 0", "no row for position 1 of prompt 0"),
        (7, "Give text"),
    ],
)
def test_a_bad_edit_is_refused_before_the_model_loads(donors, tiny, monkeypatch, edit, message):
    monkeypatch.setattr(Checkpoint, "load", None)
    with pytest.raises(actdb.Error, match=message):
        donors.ingest({"text": ["x" * 30, "xyz"], "label": [0, 1]}, tiny("llama").folder, run="bad", edit=edit)


@pytest.mark.parametrize(
    "edit", ["steer:vector=v:site=mlp_hidden", "zero:direction=v:site=mlp_hidden", "steer:vector=v:site=mlp.up_proj"]
)
def test_a_dry_run_finds_a_vector_of_the_wrong_width(donors, tiny, edit):
    with pytest.raises(actdb.Error, match="'v' is 32 wide, and mlp.* is 48"):
        donors.ingest(["a"], tiny("llama").folder, run="bad", edit=f"{edit}:layers=1", dry_run=True)


def test_resampling_across_a_gap_takes_the_nearest_row(db, tiny):
    db.ingest(["uvwxyz!"], tiny().folder, layers=0, tokens="0,-1")
    db.ingest(["abcdefg"], tiny().folder, layers=0, run="r", edit="resample:layers=0")
    np.testing.assert_array_equal(stored(db, "r", layer=0), stored(db, "base", layer=0)[[0, 0, 0, 0, 1, 1, 1]])


def test_a_run_keeps_one_spelling_of_its_edit(db, tiny):
    for shard, heads in (("0/2", "1.0,1.1"), ("1/2", "1.0-1")):
        db.ingest(
            {"text": TEXTS, "a": ["."] * 14},
            tiny().folder,
            score="a",
            edit=f"zero:heads={heads}",
            shard=shard,
            part_tokens=30,
        )
    assert db.sql("SELECT DISTINCT edit FROM scores").fetchall() == [("zero:heads=1.0,1.1",)]
