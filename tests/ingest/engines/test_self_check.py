"""The self-check catches planted faults in every type, and lets sound fast paths through."""

from unittest import mock

import pytest
import torch

import actdb
from actdb.ingest.engines import products
from actdb.ingest.engines.hf.checks.checked_model import checked_in_memory
from actdb.ingest.engines.hf.forward import flash, shortcuts
from actdb.ingest.engines.hf.forward.attention import Pack
from actdb.ingest.engines.hf.forward.passes import PACKING
from actdb.ingest.engines.hf.forward.replay import Replay
from tests.ingest.engines.test_rows import stored
from tests.support import planted
from tests.support.models import Tiny, assert_rows, build, ragged
from tests.support.pretend import pretend_gpu

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.2, "float16": 0.03}  # of whole rows, against float32


def assert_falls_back(db, model, notice, texts=None, dtype="float32", layer=2, **options):
    texts = texts or ragged(8)
    with pytest.warns(actdb.Notice, match=notice):
        db.ingest(texts, model.folder, dtype=dtype, layers=layer, **options)
    assert_rows(stored(db, layer=layer), model.rows(texts, layer=layer), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("fault", planted.FAULTS)
@pytest.mark.parametrize(("family", "layer"), [("gpt2", 2), ("llama", 0)])
def test_a_broken_pack_is_not_used(db, tiny, family, layer, fault, dtype):
    with planted.FAULTS[fault]():
        assert_falls_back(db, tiny(family), "cannot be packed.*differs from solo passes", dtype=dtype, layer=layer)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_whichever_layers_are_kept(name, dtype):
    """In 16 bits, their deep rows differ by tens of percent from rounding alone."""
    checked = checked_in_memory(actdb.load_model(name, device="cpu", dtype=dtype)._model)
    anatomy = checked.plain.anatomy
    for layer in (0, anatomy.n_layers - 1):
        check = checked.self_check([anatomy.tap("resid_post", layer)], batch_tokens=64)
        for fault, plant in planted.FAULTS.items():
            with plant():
                assert "differs from solo passes" in str(check.test([PACKING]).objection), (layer, fault)
            check._findings.clear()
        assert check.choose(checked.candidates(pack=True))[1] == {}


def test_a_fault_at_the_far_end_of_a_gpu_s_batch(db, tiny):
    texts = [f"{i:04} {'ab' * 50}" for i in range(170)]
    with planted.far_end(16_000):
        assert_falls_back(db, tiny("llama"), "cannot be packed", texts, "bfloat16", layer=0, batch_tokens=16_384)


def test_llama_4_s_scale_by_index(db, tmp_path):
    """Its packs stay below the index at which that starts."""
    model = Tiny(build("llama4_text", floor_scale=64, attn_scale=2.0, no_rope_layers=[1, 0, 0]), tmp_path / "model")
    texts = [*ragged(40), "a" * 100]
    db.ingest(texts, model.folder, layers=2, batch_tokens=16_384)
    assert_rows(stored(db), model.rows(texts))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_activation_is_not_used(db, tiny, monkeypatch, dtype):
    monkeypatch.setattr(shortcuts, "_GELU", torch.relu)
    assert_falls_back(db, tiny("gpt2"), "self-check with fused activations", dtype=dtype)


def test_a_wrong_product_is_not_used(db, tiny, monkeypatch):
    real = products.Product._multiply
    monkeypatch.setattr(products.Product, "_multiply", lambda self, rows: 1.02 * real(self, rows))
    assert_falls_back(db, tiny("llama"), "self-check with oneDNN")


def test_a_wrong_norm_is_not_used(db, tiny, monkeypatch):
    real = shortcuts.rms_norm
    # Right on two rows, which is all that finding the plain norms tries.
    monkeypatch.setattr(shortcuts, "rms_norm", lambda x, *rest: real(x, *rest) * (1 if x.shape[1] == 2 else 1.1))
    with pretend_gpu():
        assert_falls_back(db, tiny("llama"), "self-check with fused norms", dtype="bfloat16")


@pytest.mark.parametrize("fault", ["wrong values", "an error"])
def test_a_broken_flash_kernel_is_not_used(db, tiny, monkeypatch, fault):
    real = flash.Branches.attend

    def attend(self, query, key, value, scale):
        if fault == "an error":
            raise RuntimeError("no kernel image is available")
        return real(self, query, key, value, 2 * scale)

    monkeypatch.setattr(flash.Branches, "attend", attend)
    with pretend_gpu():
        assert_falls_back(db, tiny("llama"), "self-check with flash attention", dtype="bfloat16")


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_sweep_replays_only_if_that_is_right(db, tiny, monkeypatch, is_broken):
    model, texts, real, replays = tiny("llama"), ragged(4), Replay.__init__, []

    def record(replay, *args):
        real(replay, *args)
        replays.append(replay)
        if is_broken:
            replay._states = {start: states.roll(1, 1) for start, states in replay._states.items()}

    monkeypatch.setattr(Replay, "__init__", record)
    report = db.sweep({"text": texts, "answer": [" a"] * 4}, model.folder, score="answer", layers=2)
    assert (len(replays) == 1) == is_broken  # the check's own
    with model.editing(("attn_heads", 2, lambda rows: rows[:, :8].zero_())):
        expected = sum(model.score(text, " a") for text in texts) / 4
    assert report.table["after"][0].as_py() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("error", "shown"), [(torch.OutOfMemoryError, actdb.Error), (KeyError, KeyError)])
def test_a_shortage_or_a_bug_of_ours_is_no_limit_of_the_model_s(db, tiny, error, shown):
    with mock.patch.object(Pack, "attend", side_effect=error), pytest.raises(shown):
        db.ingest(ragged(8), tiny("llama").folder)


def test_a_check_that_runs_out_of_memory_is_made_again_smaller(db, tiny):
    real, sizes = Pack.attend, []

    def attend(pack, query, *rest):
        sizes.append(query.shape[2])
        if query.shape[2] > 100:
            raise torch.OutOfMemoryError
        return real(pack, query, *rest)

    with mock.patch.object(Pack, "attend", attend):
        db.ingest(ragged(40), tiny("llama").folder, layers=2)
    assert [size for size in sizes if size > 100] == [1024, 512, 256, 128]
    assert_rows(stored(db), tiny("llama").rows(ragged(40)))
