"""Shards and a worker for each device make the same store; what vLLM cannot do is refused without it."""

import multiprocessing
import os

import pytest
import safetensors.torch
from joblib.externals.loky import ProcessPoolExecutor

import actdb
from actdb._util.devices import choose_device
from actdb.ingest.engines.vllm import engine as vllm_engine
from tests.support.models import Tiny, adapter, assert_rows, build, lora, ragged

TEXTS = ragged(40)
PROMPTS = {"text": TEXTS, "a": ["."] * 40}


def test_shards_one_after_another(db, tiny):
    options = {"layers": 2, "part_tokens": 100, "score": "a"}
    summaries = [db.ingest(PROMPTS, tiny().folder, shard=f"{i}/4", **options) for i in (3, 1, 1, 0, 2)]
    assert [summary.complete for summary in summaries] == [False] * 4 + [True]
    assert sum(summary.n_parts_to_do for summary in summaries) == summaries[0].n_parts
    assert "left to others" in repr(summaries[0])
    assert_rows(db.select().numpy(), tiny().rows(TEXTS))
    assert db.sql("SELECT count(*), count(DISTINCT prompt_id) FROM scores").fetchall() == [(40, 40)]
    assert list(db.path.glob("runs/*/manifest.json"))


def test_mps_is_for_one_model_and_must_be_there(db, tiny, monkeypatch):
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    with pytest.raises(actdb.Error, match="sees no Apple GPU"):
        db.ingest(["a"], tiny().folder, device="mps")
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    assert db.ingest(["a"], tiny().folder, device="mps", dry_run=True).n_rows == 1
    with pytest.raises(actdb.Error, match="mps runs one model"):
        db.ingest(["a"], tiny().folder, device="mps,mps")
    with pytest.raises(actdb.Error, match="float64, which mps lacks"):
        choose_device("mps")


def test_more_shards_than_parts(db, tiny):
    assert [db.ingest(["a"], tiny().folder, shard=f"{i}/3").complete for i in (2, 0, 1)] == [False, True, True]


def test_a_worker_for_each_device(db, tiny, tmp_path):
    """One pair of processes does both checkpoints, and passes on its notices and its error."""
    broken = build("llama")
    broken.model.embed_tokens.weight.data[tiny().ids("c")[0]] = float("nan")
    models = [tiny().folder, tiny("bloom").folder, Tiny(broken, tmp_path / "broken").folder]
    with (
        pytest.warns(actdb.Notice, match="cannot be packed"),
        pytest.raises(actdb.Error, match="^resid_post at layer 2, prompt .* NaN"),
    ):
        db.ingest(TEXTS, models, layers=2, part_tokens=60, device="cpu,cpu")
    for model in (tiny(), tiny("bloom")):
        assert_rows(db.select(f"run = '{model.folder.name}'").numpy(), model.rows(TEXTS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "4/4"}, "from 0 to N-1"),
        ({"shard": 1}, "Give I/N"),
        ({"workers": 2}, "needs ray="),
        ({"tensor_parallel": 2}, "needs engine='vllm'"),
        ({"device": "cpu,cuda:63"}, "no device 'cuda:63'"),
        ({"device": "auto,auto"}, "List GPUs alone"),
        ({"engine": "vllm", "edit": "zero:heads=0.0"}, "cannot edit.*engine='torch'"),
        ({"engine": "vllm", "predictions": True}, "cannot keep predictions.*engine='torch'"),
        ({"engine": "vllm", "sites": "mlp.act_fn"}, "module path.*engine='torch'"),
        ({"engine": "vllm", "family": "bloom"}, "only unquantised models.*engine='torch'"),
        ({"engine": "vllm", "text": "x" * 128}, "no room in the context.*engine='torch'"),
        ({"engine": "vllm", "tensor_parallel": 3}, "4 heads do not divide"),
    ],
)
def test_refusals(db, tiny, options, message):
    with pytest.raises(actdb.Error, match=message):
        db.ingest(
            {"text": [options.pop("text", "x")], "a": ["."]}, tiny(options.pop("family", "llama")).folder, **options
        )
    assert not db.path.exists()


def test_adapters_that_vllm_would_misread(db, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm_engine, "check_version", None)
    with pytest.raises(actdb.Error, match="more than a plain LoRA"):
        db.ingest(
            TEXTS, adapter(tiny("llama"), tmp_path / "a", lora(alpha_pattern={"q_proj": 3})).folder, engine="vllm"
        )
    path = adapter(tiny("llama"), tmp_path / "b", lora()).folder / "adapter_model.safetensors"
    safetensors.torch.save_file(
        {k.replace("self_attn", "attn"): v.clone() for k, v in safetensors.torch.load_file(path).items()}, path
    )
    with pytest.raises(actdb.Error, match="cannot place weight"):
        db.ingest(TEXTS, path.parent, engine="vllm")


def test_vllm_is_told_not_to_fork(monkeypatch):
    """Its CPU platform never forks, so its own tests cannot show this."""
    monkeypatch.setattr(os, "environ", {})
    with vllm_engine.vllm_settings():
        assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"
    assert os.environ == {}


def test_the_worker_of_a_device_list_can_spawn_vllm_s_ranks():
    def spawn_a_rank():
        with vllm_engine.vllm_settings():
            rank = multiprocessing.get_context("spawn").Process(target=int)
            rank.start()
        rank.join()
        return rank.exitcode

    with ProcessPoolExecutor(1) as pool:
        assert pool.submit(spawn_a_rank).result() == 0
