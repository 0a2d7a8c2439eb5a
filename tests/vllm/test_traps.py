"""The ways in which vLLM gives wrong or missing rows in silence. Each is either handled or refused."""

import dataclasses
import re
from types import SimpleNamespace

import pytest
import safetensors.torch
import vllm
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.utils import request_memory

import actdb
from actdb.ingest.engines.vllm import support
from actdb.ingest.engines.vllm.engine import VllmEngine
from actdb.ingest.engines.vllm.recorder import Recorder
from actdb.ingest.models.anatomy import SITES
from actdb.ingest.models.hooks import first_of
from tests.support.contract import TEXTS, model_of, sequences, stored
from tests.support.models import Tiny, adapter, assert_rows, lora


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """vLLM's own Mistral, whose blocks return (hidden, residual)."""
    return model_of("mistral", tmp_path_factory.mktemp("mistral"))


@pytest.fixture
def starts(monkeypatch):
    """Counts starts of vLLM. Its `changes` override our settings."""
    real = vllm.LLM

    def start(*args, **options):
        start.count += 1
        llm = real(*args, **options | start.changes)
        start.config = llm.llm_engine.vllm_config
        return llm

    start.count, start.changes = 0, {}
    monkeypatch.setattr(vllm, "LLM", start)
    return start


def test_a_gpu_that_is_partly_in_use_is_not_refused(db, model, starts):
    """A CPU worker makes no such check, so the GPU worker's own is given our settings."""
    db.ingest(["ab"], model.folder, engine="vllm")
    request_memory(SimpleNamespace(total_memory=80 << 30, free_memory=8 << 30, device_=0), starts.config.cache_config)


def test_rows_from_this_process_take_no_file(db, model, monkeypatch):
    monkeypatch.delattr(safetensors.torch, "save_file")
    db.ingest(TEXTS, model.folder, engine="vllm")
    assert_rows(stored(db), model.rows(TEXTS))


def test_a_block_read_without_its_residual_is_caught(db, model, monkeypatch):
    monkeypatch.setattr(Recorder, "_after", lambda self, tap, module, args, output: self._read(tap, first_of(output)))
    with pytest.raises(actdb.Error, match="do not add up.*engine='torch'"):
        db.ingest(TEXTS, model.folder, engine="vllm")
    assert not db.path.exists()


def test_rows_lost_to_the_prefix_cache_are_counted(db, tmp_path, starts):
    starts.changes["enable_prefix_caching"] = True
    with pytest.raises(actdb.Error, match=r"gave \d+ of \d+ tokens"):
        db.ingest(TEXTS, model_of("llama", tmp_path / "m").folder, engine="vllm", batch_tokens=24)
    assert db.sql("SELECT n_parts_done FROM runs").fetchall() == [(0,)]


def test_prompts_cut_across_steps_and_renamed(db, model, monkeypatch):
    real, steps = Recorder._prepare, []

    def prepare(self, *args, **kwargs):
        batch = real(self, *args, **kwargs)
        steps.append(dict(zip(batch.req_ids, batch.num_computed_tokens_np.tolist(), strict=False)))
        return batch

    monkeypatch.setattr(Recorder, "_prepare", prepare)
    db.ingest(TEXTS, model.folder, engine="vllm", batch_tokens=24)
    assert_rows(stored(db), model.rows(TEXTS))
    assert max(n for step in steps for n in step.values()) > 48
    assert all(re.fullmatch(r"\d+-[0-9a-f]{8}", name) for step in steps for name in step)
    assert any(numbers != sorted(numbers) for numbers in ([int(name.split("-")[0]) for name in step] for step in steps))


def test_a_batch_that_misnames_its_tokens_is_caught(db, model, monkeypatch):
    real = Recorder._prepare

    def prepare(self, inner, *args, **kwargs):
        batch = inner(*args, **kwargs)
        real(self, lambda: dataclasses.replace(batch, req_ids=batch.req_ids[::-1]))
        return batch

    monkeypatch.setattr(Recorder, "_prepare", prepare)
    with pytest.raises(actdb.Error, match="not where its batch said"):
        db.ingest(["ab", "cd"], model.folder, engine="vllm")


def test_hooks_that_do_not_run_are_caught(db, model, monkeypatch):
    """As in a compiled model, which goes around its modules' hooks."""
    from vllm.model_executor.models.mistral import MistralDecoderLayer

    monkeypatch.setattr(MistralDecoderLayer, "__call__", lambda self, *args, **kwargs: self.forward(*args, **kwargs))
    with pytest.raises(actdb.Error, match="gave 0 of 4 tokens"):
        db.ingest(TEXTS, model.folder, engine="vllm")


def test_tensor_parallel_workers_in_other_processes(db, model, tmp_path):
    """Heads and neurons are divided between the ranks, and rows cannot come back as a call's result."""
    other = model_of("mistral", tmp_path / "other", seed=1)
    tuned = adapter(other, tmp_path / "tuned", lora())
    db.ingest(
        TEXTS, [model.folder, tuned.folder], engine="vllm", tensor_parallel=2, sites=SITES, layers=2, tokens="mean"
    )
    for one in (model, tuned):
        for site in SITES:
            assert_rows(
                stored(db, one.folder.name, site), one.rows(TEXTS, site, keep=lambda rows: rows.mean(0, keepdims=True))
            )


def test_checkpoints_are_swapped_without_a_restart(db, model, tmp_path, starts):
    second = model_of("mistral", tmp_path / "second", seed=1)
    (second.folder / "stray.safetensors").write_bytes((model.folder / "model.safetensors").read_bytes())
    sharded = model_of("mistral", tmp_path / "unsharded", seed=2)
    sharded = Tiny(sharded.model, tmp_path / "sharded")
    (sharded.folder / "model.safetensors").unlink()
    sharded.model.save_pretrained(sharded.folder, max_shard_size="200KB")
    db.ingest(TEXTS, [one.folder for one in (model, second, sharded)], engine="vllm", layers=2)
    assert starts.count == 1
    for one in (model, second, sharded):
        assert_rows(stored(db, one.folder.name), one.rows(TEXTS))


@pytest.mark.parametrize("change", ["version", "field"])
def test_another_vllm_is_refused_before_it_starts(db, model, monkeypatch, starts, change):
    if change == "version":
        monkeypatch.setattr(support, "VERSION", "0.3")
    else:
        monkeypatch.delitem(input_batch.InputBatch.__dataclass_fields__, "num_computed_tokens_np")
    with pytest.raises(actdb.Error, match="private fields.*engine='torch'"):
        db.ingest(TEXTS, model.folder, engine="vllm")
    assert starts.count == 0


def test_a_prompt_s_samples_share_its_keys_and_values(db, model, monkeypatch):
    """But for its last block, which vLLM computes for each. The rows are then read past the same cache."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    real, sizes, draw = VocabParallelEmbedding.forward, [], VllmEngine._draw

    def counted(*args):
        with monkeypatch.context() as patch:
            patch.setattr(
                VocabParallelEmbedding, "forward", lambda self, ids: sizes.append(len(ids)) or real(self, ids)
            )
            return draw(*args)

    monkeypatch.setattr(VllmEngine, "_draw", counted)
    db.sample(["a" * 97], model.folder, engine="vllm", run="r", samples=6, max_new_tokens=1, layers=2)
    assert sum(sizes) == 97 + 5
    assert_rows(stored(db, "r"), model.rows(sequences(db)))
