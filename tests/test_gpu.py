"""The CUDA paths, held to the CPU's results: on a real GPU if there is one, else on a pretend one. No download."""

import copy
import json
import re
import warnings
from contextlib import nullcontext
from dataclasses import asdict, replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import Pipeline
from torch.nn.functional import rms_norm

import actdb
from actdb._util.errors import collecting_notices
from actdb.analyses.options import ANALYSES
from actdb.ingest.engines.vllm.recorder import Recorder
from actdb.ingest.models.anatomy import SITES, Tap
from actdb.probes.estimators import ProbeClassifier
from actdb.probes.solvers import closed_form, features, problem
from actdb.studies import tuning
from benchmarks import gpu_probe
from tests.analyses.test_predictions import between, values
from tests.ingest.engines.test_flash import assert_each_prompt_s_own_attention, over_trees
from tests.ingest.engines.test_rows import CHOICES, stored
from tests.studies.test_tuning import SHORT, TEXTS, flat, load
from tests.support.circuits import assert_attention
from tests.support.contract import sequences, with_stops
from tests.support.dictionaries import RANDOM, Plain, assert_features
from tests.support.models import Tiny, assert_rows, build, ragged, reloaded
from tests.support.pretend import pretend_gpu

DEVICES = ("cuda", "cpu")
IS_REAL = torch.cuda.is_available()
real_only = pytest.mark.skipif(not IS_REAL, reason="needs a CUDA GPU")
pretend_only = pytest.mark.skipif(IS_REAL, reason="only the pretend GPU counts waits")


@pytest.fixture(autouse=True)
def gpu():
    """The pretend GPU, or None where there is a real one."""
    with nullcontext() if IS_REAL else pretend_gpu() as pretend:
        yield pretend


# Pretending makes each torch call slow, so there one family tries every token choice.
FAMILY_TOKENS = [
    (family, tokens)
    for family in ("gpt2", "gpt_neox", "llama")
    for tokens in ("all", "last", "mean", "max")
    if IS_REAL or family == "gpt2" or tokens == "all"
]


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(("family", "tokens"), FAMILY_TOKENS)
def test_rows_equal_solo_passes(db, tiny, family, tokens, pack):
    model, texts = tiny(family), ragged(100 if IS_REAL else 15)
    db.ingest(
        texts,
        model.folder,
        device="cuda",
        sites=SITES,
        layers=2,
        tokens=tokens,
        pack=pack,
        batch_tokens=700 if IS_REAL else 150,
    )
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
    with mock.patch("actdb.ingest.engines.hf.forward.shortcuts.rms_norm", wraps=rms_norm) as fused:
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


def assert_same_lines(found, expected, tolerance):
    pd.testing.assert_frame_equal(found.table.to_pandas(), expected.table.to_pandas(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("up_to", ["mean", "variance", "covariance"])
def test_reductions(world, up_to):
    on_gpu, on_cpu = (world.db.select().moments(up_to, by="label", device=device) for device in DEVICES)
    for a, b in zip(on_gpu, on_cpu, strict=True):
        assert_allclose(getattr(a, up_to), getattr(b, up_to), atol=1e-6)


def test_cross_covariance_components_and_tensors(world):
    rows, other = (world.db.select(f"run = 'bfloat16' AND layer = {layer}") for layer in (0, 1))
    on_gpu, on_cpu = (next(rows.moments("covariance", other=other, device=device)) for device in DEVICES)
    assert_allclose(on_gpu.covariance, on_cpu.covariance, atol=1e-9)
    assert_allclose(on_gpu.other_mean, on_cpu.other_mean)
    assert_allclose(*(rows.pca(device=device).components for device in DEVICES), atol=1e-6)
    assert rows.torch("cuda").is_cuda
    assert_allclose(rows.torch("cuda").cpu(), rows.numpy())


def test_what_takes_no_device_is_the_same_beside_a_gpu(world):
    def results():
        rows = world.db.select("run = 'float16' AND layer = 0")
        loader = torch.utils.data.DataLoader(rows.dataset(256), batch_size=None)
        batches = torch.cat([batch["act"].to("cuda") for batch in loader]).cpu()
        return batches.tolist(), world.db.centroids(rows, "label").table, world.db.compare("float32", "float16").table

    found = results()
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        assert repr(results()) == repr(found)


@pytest.fixture(params=["float32", "as stored", "streamed"])
def holding(request, monkeypatch):
    """Each way that a GPU keeps a probe's 600 rows of width 12, with several tiles to a pass."""
    bytes_per_value = {"float32": 4, "as stored": 2, "streamed": 1}[request.param]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2 * bytes_per_value * 600 * 12, 1 << 33))
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    monkeypatch.setattr(features, "_MOST_GPU_ROWS", 170)
    monkeypatch.setattr(closed_form, "_GPU_ROWS", 30)
    monkeypatch.setattr(problem, "_GROUPS_AT_ONCE", 4)
    return request.param


PROBES = {
    "logistic": {"label": "label = 0", "class_weight": "balanced"},
    "multinomial": {"C": [0.001, 1], "folds": 0},
    "ridge": {"kind": "ridge", "class_weight": "balanced", "alpha": [1, 1e4]},
    "regression": {"kind": "ridge", "label": "pos / 2"},
    "lda": {"kind": "lda", "standardize": False},
    "mean_difference": {"kind": "mean_difference"},
    "foreign": {"kind": RidgeClassifier()},
    "controls": {"kind": "lda", "permutations": 2, "statistics": "norm(act)", "balance": "norm(act)"},
    "across": {"kind": "lda", "across": "run"},
}


def assert_same_probes(db, where, **options):
    on_gpu, on_cpu = (db.probe(where, device=device, **{"folds": 2} | options) for device in DEVICES)
    assert_same_lines(on_gpu, on_cpu, 2e-2)  # a row on the boundary may fall either way
    for found, expected in zip(on_gpu.probes, on_cpu.probes, strict=True):
        found, expected = (probe[-1] if isinstance(probe, Pipeline) else probe for probe in (found, expected))
        assert_allclose(found.coef_, expected.coef_, atol=1e-3)
        assert_allclose(found.intercept_, expected.intercept_, atol=3e-3)


@pytest.mark.parametrize("name", PROBES)
def test_probes(world, holding, name):
    where = "layer = 0" if name == "across" else "layer = 0 AND run = 'bfloat16'"
    assert_same_probes(world.db, where, **PROBES[name])


@pytest.mark.parametrize("kind", ["logistic", "ridge", "lda"])
def test_probes_on_fewer_rows_than_dimensions_and_on_mixed_types(world, kind):
    assert_same_probes(world.db, "layer = 0 AND pos = 0 AND prompt_id < 10 AND run = 'float16'", kind=kind, folds=0)
    assert_same_probes(world.db, "layer = 0", kind=kind, by=(), folds=0)


def test_a_probe_as_an_estimator(world):
    x, y = world.x[:600], world.frame["label"][:600]
    found = ProbeClassifier().fit(x, y)
    with mock.patch.object(torch.cuda, "is_available", return_value=False):
        assert_allclose(found.coef_, ProbeClassifier().fit(x, y).coef_, atol=1e-3)


@pretend_only
@pytest.mark.parametrize("kind", ["logistic", "ridge", "mean_difference"])
def test_a_probe_does_not_wait_for_each_tile(world, gpu, holding, monkeypatch, kind):
    def n_waits(tile_rows):
        monkeypatch.setattr(features, "_MOST_GPU_ROWS", tile_rows)
        monkeypatch.setattr(closed_form, "_GPU_ROWS", tile_rows)
        gpu.waits.clear()
        with warnings.catch_warnings(action="ignore", category=actdb.Notice):  # so few passes do not converge
            world.db.probe("layer = 0 AND run = 'bfloat16'", kind=kind, folds=2, max_passes=2)
        # Taking turns with two buffers waits for an old copy, and not for the work that is queued.
        return sum(n for place, n in gpu.waits.items() if not re.fullmatch(r"scan/upload.py:\d+ event", place))

    assert n_waits(25) == n_waits(600)


@pretend_only
def test_rows_cross_in_16_bits_and_once_if_they_fit(gpu, db):
    rows = torch.randn(2000, 256).bfloat16()
    db.import_activations(rows, {"label": np.arange(2000) % 2}, run="base")
    for gpu.free_bytes, n_passes in [(4 * rows.nbytes, 1), (2 * rows.nbytes, 1), (rows.nbytes, 2)]:
        gpu.bytes_sent = 0
        db.probe(None, kind="mean_difference", folds=2)  # one pass to fit, and one to score
        assert gpu.bytes_sent / rows.nbytes == pytest.approx(n_passes, abs=0.1)


@pytest.mark.parametrize("name", ANALYSES)
def test_analyses(db, tiny, name):
    folder = tiny("llama").folder
    kept = {"direct": {"sites": "resid_post,attn_heads,mlp_out"}, "attention": {"attention": 2}}.get(name, {})
    db.ingest({"text": ragged(150, longest=8), "answer": ["a"] * 150}, folder, layers=[1, 2], device="cpu", **kept)
    by_name = {"lens": {"model": folder}, "contextualization": {"model": folder, "progress": False, "batch_size": 256}}
    by_name["direct"] = {"score": "answer"}
    options = by_name.get(name, {})
    with warnings.catch_warnings(action="ignore", category=actdb.Notice):  # of few rows for their width
        on_gpu, on_cpu = (db.analyze(name, device=device, **options) for device in DEVICES)
    assert_same_lines(on_gpu, on_cpu, 2e-2 if name == "contextualization" else 1e-4)  # it may train in bfloat16


@pytest.mark.parametrize(
    ("family", "change"),
    [("llama", {}), ("llama", {"optimizer": "adafactor"}), ("llama", {"lora_rank": 2}), ("bloom", {"ascend": True})],
)
def test_tuning_that_is_stopped_and_resumed(tiny, tmp_path, monkeypatch, gpu, family, change):
    if "lora_rank" in change:
        pytest.importorskip("peft")
    start, training = tiny(family), replace(SHORT, keep=(1,), **change)
    on_cpu = tuning.tune(start.folder, TEXTS, tmp_path / "cpu", training, "cpu", progress=False)
    monkeypatch.setattr("actdb.analyses.training._SAVE_SECONDS", 0)
    steps = [mock.DEFAULT, mock.DEFAULT, KeyboardInterrupt]
    with (
        mock.patch.object(tuning, "_backward", wraps=tuning._backward, side_effect=steps),
        pytest.raises(KeyboardInterrupt),
    ):
        tuning.tune(start.folder, TEXTS, tmp_path / "gpu", training, "cuda", progress=False)
    on_gpu = tuning.tune(start.folder, TEXTS, tmp_path / "gpu", training, "cuda", progress=False)
    if gpu:
        assert not [place for place in gpu.waits if re.search(r"optimization.py.* float|tuning.py.* host index", place)]
    found, expected = (flat(load(folder)) - flat(start.model) for folder in (on_gpu, on_cpu))
    # Not value by value: Adam turns the rounding of a gradient near zero into a whole step.
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_gradients_with_products_in_bfloat16(tiny, family):
    """Only a real GPU autocasts. There GPT-2's gradients go back through the flash kernel."""
    own, gradients = tiny(family), []
    ids = [np.array(one) for one in own.tokenizer(TEXTS)["input_ids"]]
    for device in DEVICES:
        model = copy.deepcopy(own.model).requires_grad_(True).to(device)
        tuning._backward(model, ids, replace(SHORT, bfloat16=device == "cuda"), packs=True)
        gradients.append(torch.cat([weight.grad.cpu().flatten() for weight in model.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[1].norm()


@pytest.mark.parametrize("most_seconds", [0, 1000])
def test_the_probe_benchmark_at_a_small_size(capsys, most_seconds):
    gpu_probe.gpu(4000, 32, most_seconds)
    out = capsys.readouterr().out
    ours, theirs, *_ = map(float, re.findall(r"objective ([\d.]+)", out))
    is_cut_short = most_seconds == 0
    assert ("stopped early" in out, "lower bound" in out) == (is_cut_short, is_cut_short)
    assert (theirs == pytest.approx(ours, rel=2e-5)) != is_cut_short


def test_vllm_s_recorder_keeps_rows_on_the_device(gpu, tmp_path):
    """Without vLLM: its runner is a model of one module, and a step of two prompts in the other order."""
    ids, tap = np.array([5, 6, 7, 8, 9]), Tap("mlp_out", 0, "block", is_input=False, width=4)
    (tmp_path / "request.json").write_text(json.dumps({"taps": [asdict(tap)], "pooling": None}))
    np.savez(tmp_path / "work.npz", token_ids=ids, bounds=[0, 2, 5], starts=[1, 4], stops=[2, 5], skipped=ids[:0])
    block = torch.nn.Embedding(10, 4).requires_grad_(False).to("cuda")
    model = torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"block": block})})
    batch = SimpleNamespace(req_ids=["1-a", "0-b"], input_ids=torch.tensor([7, 8, 9, 5, 6], device="cuda"))
    batch.num_computed_tokens_np, batch.query_start_loc_np = np.array([0, 0]), np.array([0, 3, 5])
    runner = SimpleNamespace(get_model=lambda: model, prepare_inputs=lambda: batch)
    recorder, waits = Recorder(runner, tmp_path, 0), gpu and gpu.waits.copy()
    with torch.inference_mode():
        block(runner.prepare_inputs().input_ids)
    assert not gpu or gpu.waits == waits
    assert recorder.finish() == ""
    torch.testing.assert_close(recorder.take_rows(), [block.weight[[6, 9]]])


def test_sampling_pools_and_measures(tmp_path, gpu):
    model, found = with_stops(Tiny(build("llama"), tmp_path / "model")), []
    for device in DEVICES:
        db = actdb.open(tmp_path / device)
        db.save_vector("v", np.ones(32))
        options = {"model": model.folder, "device": device, "layers": 2, "edit": "steer:vector=v:layers=0"}
        db.sample(list("abcdefghijkl"), run="r", samples=2, max_new_tokens=18, top_p=0.9, **options)
        found.append([np.concatenate(sequences(db)), db.select().numpy()])
        for name, kind in {"rolling:2": "logistic", "attention:2": "mlp", "mean": "ridge"}.items():
            settings = {"max_passes": 3, "folds": 2, "seeds": 2, "device": device, "kind": kind}
            with collecting_notices():
                report = db.probe("run = 'r'", "sample_no = 0", pool=name, control="run = 'r'", fpr=0.2, **settings)
            db.save_probe(name, report.probes[0])
            found[-1].append(report.predictions["score"])
        db.ingest(ragged(9), run="m", sites="none", measure="rolling:2,attention:2", **options)
        found[-1].append(db.sql("SELECT score FROM pooled_scores ORDER BY name, prompt_id").fetchall())
        db.export_probe("attention:2", tmp_path / "p.safetensors")
        found[-1].append(actdb.load_probe(tmp_path / "p.safetensors")(db.select().torch(device)).cpu())
    for on_gpu, on_cpu in zip(*found, strict=True):
        assert_allclose(on_gpu, on_cpu, atol=0.02)
    # Nothing waits for the device at each step: only at each look at the stop tokens, or at the inner loss.
    assert not gpu or not [place for place in gpu.waits if re.search("choosing|generate.py:1[0-5]|pooling|bags", place)]


@pytest.mark.filterwarnings(RANDOM)
@pytest.mark.parametrize("kind", ["topk", "jumprelu"])
def test_features(tmp_path, tiny, gpu, kind):
    for device in DEVICES:
        db = actdb.open(tmp_path / device)
        plain, options = Plain(kind).save(db, layer=2), {"model": tiny("llama").folder, "device": device, "layers": 2}
        edits = ["zero:dictionary=sae:features=0-39", "reconstruct:dictionary=sae:positions=0"]
        db.ingest(ragged(5), encode="sae,neurons:3", edit=edits, **options)
        db.ingest(ragged(5), run="stored", **options)
        db.encode("run = 'stored'", "sae", device=device)
        for run in ("base", "stored"):
            rows = db.select(f"run = '{run}'")
            assert_features(db, rows, plain.encode(rows.numpy()), f"run = '{run}' AND dictionary = 'sae'")
    stores = [actdb.open(tmp_path / device) for device in DEVICES]
    assert_rows(*(db.select().numpy() for db in stores), 1e-3)
    query = "SELECT n_active, variance_explained FROM feature_sets ORDER BY run, dictionary"
    assert_allclose(*(db.sql(query).fetchall() for db in stores), rtol=1e-2)
    # A threshold has to wait for its count of non-zeros, and TopK does not.
    waits = [place for place in gpu.waits if re.search("sparse|encoder|features", place)] if gpu else []
    assert kind != "topk" or not waits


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


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_attention_and_the_sites_within_a_block(db, tiny, gpu, dtype, tolerance):
    model, texts = tiny("llama"), ragged(100 if IS_REAL else 8)
    for device, run in zip(DEVICES, ("base", "cpu"), strict=True):
        db.ingest(texts, model.folder, run=run, device=device, dtype=dtype, attention=3, sites="attn_k,resid_mid")
    assert_attention(db, model, texts, 3, tolerance)
    for site in ("attn_k", "resid_mid"):
        assert_rows(
            *(db.select(f"run = '{run}' AND site = '{site}'").numpy() for run in ("base", "cpu")), 2 * tolerance
        )
    assert not gpu or not [place for place in gpu.waits if "patterns" in place]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "gradient", "confirm": 2},
        {"method": "gradient", "over": "neurons", "edit": "mean", "layers": 1},
        {"to": "logits", "edit": "resample", "layers": 1},
        {"to": "attn_v:2.0", "layers": 1},
    ],
)
def test_estimates_and_paths(tmp_path, tiny, gpu, options):
    prompts, found = {"text": ragged(6), "answer": [" a."] * 6}, []
    for device in DEVICES:
        db = actdb.open(tmp_path / device)
        db.ingest(prompts, tiny("llama").folder, device=device, sites="attn_heads,mlp_hidden", layers=1)
        found.append(db.sweep(prompts, tiny("llama").folder, device=device, score="answer", **options))
    assert_same_lines(*found, 1e-3)
    assert not gpu or not [place for place in gpu.waits if re.search("gradients|paths", place)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_callback_and_what_changed(db, tiny, tmp_path, dtype):
    """Called as a Trainer would call it, since that needs a package that a GPU machine may lack."""
    base, texts = tiny("llama"), ragged(12)
    model = transformers.AutoModelForCausalLM.from_pretrained(base.folder, dtype=dtype).to("cuda")
    callback = db.callback(texts, every=1, layers=2, batch_tokens=16_384)
    arguments, given = SimpleNamespace(fsdp=None, output_dir=tmp_path), {"model": model}
    state = SimpleNamespace(global_step=0, max_steps=1, is_world_process_zero=True)
    callback.on_train_begin(arguments, state, None, **given)
    model.model.layers[1].mlp.down_proj.weight.data *= 2
    state.global_step = 1
    callback.on_step_end(arguments, state, None, **given)
    tuned = reloaded(base, copy.deepcopy(base.model))
    tuned.model.model.layers[1].mlp.down_proj.weight.data *= 2
    report = db.compare("step0", device="cuda")
    expected = np.nanmean(between(base, tuned)[:, 2:5], axis=0)
    assert_allclose(values(report.predictions)[0, :3], expected, rtol=1e-4 if dtype == torch.float32 else 0.03)
    assert "the mean difference reads as" in report.page().html
    on_gpu, on_cpu = (db.top_tokens(np.arange(32), "step1", device=device) for device in DEVICES)
    assert on_gpu["token_id"] == on_cpu["token_id"]
