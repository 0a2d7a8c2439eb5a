"""The CUDA paths, held to the CPU's results: on a real GPU if there is one, else on a pretend one. No download."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn.functional import rms_norm

import actdb
from actdb.ingest.anatomy import SITES
from tests.models import Tiny, assert_rows, build, ragged
from tests.pretend import pretend_gpu
from tests.test_flash import assert_each_prompt_s_own_attention, over_trees
from tests.test_ingest_rows import CHOICES, stored

IS_REAL = torch.cuda.is_available()
real_only = pytest.mark.skipif(not IS_REAL, reason="needs a CUDA GPU")
pretend_only = pytest.mark.skipif(IS_REAL, reason="only the pretend GPU counts waits")


@pytest.fixture(autouse=True)
def gpu():
    """The pretend GPU, or None where there is a real one."""
    with nullcontext() if IS_REAL else pretend_gpu() as pretend:
        yield pretend


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("tokens", ["all", "last", "mean", "max"])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_rows_equal_solo_passes(db, tiny, family, tokens, pack):
    model, texts = tiny(family), ragged(100 if IS_REAL else 30)  # pretending makes each torch call slow
    db.ingest(texts, model.folder, device="cuda", sites=SITES, layers=2, tokens=tokens, pack=pack, batch_tokens=700)
    for site in SITES:
        assert_rows(stored(db, site), model.rows(texts, site, keep=CHOICES[tokens]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_checkpoint_s_own_type_is_the_default(db, tmp_path, dtype):
    model = Tiny(build("llama").to(getattr(torch, dtype)), tmp_path / "model")
    model.model.float()
    db.ingest(ragged(50), model.folder)
    assert db.sql("SELECT dtype, store_dtype FROM runs").fetchall()[0] == (dtype, dtype)
    assert_rows(stored(db), model.rows(ragged(50)), 25 * torch.finfo(getattr(torch, dtype)).eps)


@over_trees
def test_attention_in_16_bits_equals_each_prompt_s_own(batch_tokens, n_shared, n_kv_heads):
    assert_each_prompt_s_own_attention(batch_tokens, n_shared, n_kv_heads, "cuda", torch.float16, 2e-3)


@pytest.mark.parametrize("family", ["llama", "qwen3", "olmo2", "gemma3_text", "gpt2"])
def test_fused_norms_and_activations(db, tmp_path, family):
    built, texts = build(family), ragged(30, longest=12)
    for weight in (weight for name, weight in built.named_parameters() if "norm" in name):
        weight.data += 0.3 * torch.randn_like(weight)
    model = Tiny(built, tmp_path / "model")
    with mock.patch("actdb.ingest.shortcuts.rms_norm", wraps=rms_norm) as fused:
        db.ingest(texts, model.folder, layers=2)
    assert_rows(stored(db), model.rows(texts))
    assert any(call.args[0].shape[1] > 20 for call in fused.call_args_list) == (family in ("llama", "qwen3", "olmo2"))


@real_only
def test_a_real_shortage_of_memory(db, tmp_path):
    model, texts = Tiny(build("llama", intermediate_size=32_768), tmp_path / "model"), ragged(1000)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_stats().get("num_ooms", 0)
    torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.mem_get_info()[1])
    try:
        db.ingest(texts, model.folder, layers=2, tokens="last")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > before
    assert_rows(stored(db)[:20], model.rows(texts[:20], keep=CHOICES["last"]))


@pytest.mark.parametrize("up_to", ["mean", "variance", "covariance"])
def test_reductions(world, up_to):
    on_gpu, on_cpu = (world.db.select().moments(up_to, by="label", device=device) for device in ("cuda", "cpu"))
    for a, b in zip(on_gpu, on_cpu, strict=True):
        assert_allclose(getattr(a, up_to), getattr(b, up_to), atol=1e-6)


@pytest.mark.parametrize("kind", ["logistic", "ridge", "lda", "mean_difference"])
def test_probes(world, kind):
    on_gpu, on_cpu = (world.db.probe("layer = 0", kind=kind, device=device).probes for device in ("cuda", "cpu"))
    assert_allclose(np.array([p.coef_ for p in on_gpu]), np.array([p.coef_ for p in on_cpu]), atol=1e-3)


def test_edits_scores_and_continuations(tmp_path, tiny):
    prompts, found = {"text": ragged(20), "answer": [" a."] * 20}, []
    for device in ("cuda", "cpu"):
        db = actdb.open(tmp_path / device)
        options = {"model": tiny("llama").folder, "device": device, "score": "answer"}
        db.save_vector("v", np.arange(32))
        db.ingest(prompts, **options)
        edits = ["zero:heads=1.0", "resample:layers=0:dims=0-3", "mean:layers=1:direction=v"]
        db.ingest(prompts, run="cut", edit=edits, predictions=True, generate=3, **options)
        queries = [
            "SELECT entropy FROM predictions ORDER BY prompt_id, pos",
            "SELECT list_sum(token_ids) FROM generations ORDER BY prompt_id",
        ]
        found.append(
            [db.select().numpy(), db.sweep(prompts, **options).table["after"], *(db.sql(q).fetchall() for q in queries)]
        )
    for on_gpu, on_cpu in zip(*found, strict=True):
        assert_allclose(on_gpu, on_cpu, atol=1e-3)
