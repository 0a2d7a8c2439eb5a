"""The host works ahead of the device and behind it, and backs off when memory runs out."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import actdb
from actdb.ingest.engines.hf.engine import TorchEngine
from actdb.ingest.engines.hf.forward import capture
from actdb.ingest.engines.hf.forward.prefixes import count_prefixes, prefix_tree
from actdb.ingest.engines.rows import RowCollector
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.staging import preloading
from actdb.ingest.workers import task
from tests.ingest.engines.test_rows import CHOICES, stored
from tests.support.models import assert_rows, ragged
from tests.support.pretend import pretend_gpu


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=20))
def test_the_prefix_tree_has_a_node_for_each_distinct_prefix(prompts):
    keys, bounds = np.concatenate(prompts), np.cumsum([0, *map(len, prompts)])
    prefixes = [tuple(prompt[: i + 1]) for prompt in prompts for i in range(len(prompt))]
    nodes = sorted(set(prefixes))
    tree, node_of_token, token_of_node = prefix_tree(keys, bounds[:-1], bounds[1:])
    assert [prefixes[token] for token in token_of_node] == nodes
    assert [nodes[node] for node in node_of_token] == prefixes
    assert tree.depth.tolist() == [len(node) - 1 for node in nodes]
    below = [sum(other[: len(node)] == node for other in nodes) for node in nodes]
    assert (tree.end - np.arange(len(nodes))).tolist() == below
    assert count_prefixes(keys, bounds[:-1], bounds[1:]) == len(nodes)


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(task, "_WINDOW_BYTES", (1, 1 << 30))


@pytest.fixture
def job_passes(monkeypatch):
    """The nodes in each packed pass of a job's own windows. `before(n_nodes)` may be set, to fail one."""
    real_start, real_forward, seen = TorchEngine.start, capture._forward, mock.Mock(sizes=[])

    def forward(model, batch, collectors):
        seen.before(len(batch.nodes))
        seen.sizes.append(len(batch.nodes))
        real_forward(model, batch, collectors)

    def start(*args):
        with mock.patch.object(capture, "_forward", forward):
            return real_start(*args)

    monkeypatch.setattr(TorchEngine, "start", start)
    return seen


def test_passes_are_full_behind_a_long_shared_prefix(db, tiny, job_passes, small_windows):
    texts = ["i" * 120 + f"{i:04}"[::-1] for i in range(6000)]
    db.ingest(texts, tiny("llama").folder, layers=0, tokens="last", batch_tokens=2048)
    assert min(job_passes.sizes) > 2048 / 2


def test_the_next_window_is_prepared_and_begun_before_the_last_is_waited_for(db, tiny, monkeypatch):
    real_prepare, real_start = TorchEngine.prepare, TorchEngine.start
    prepared, events = threading.Semaphore(0), []

    def prepare(*args):
        window = real_prepare(*args)
        prepared.release()
        return window

    def start(*args):
        if not events:  # this window and the next
            assert prepared.acquire(timeout=20)
            assert prepared.acquire(timeout=20)
        finish = real_start(*args)
        events.append("start")
        return lambda: events.append("wait") or finish()

    monkeypatch.setattr(TorchEngine, "prepare", prepare)
    monkeypatch.setattr(TorchEngine, "start", start)
    with pretend_gpu():
        db.ingest([f"{i:010}" for i in range(30)], tiny("llama").folder, layers=0, part_tokens=100)
    assert events == ["start", "start", "wait", "start", "wait", "wait"]


def test_weights_load_while_prompts_are_planned(db, tiny, monkeypatch):
    monkeypatch.setattr(preloading, "_DELAY_SECONDS", 0)
    real, loads, loading = Checkpoint.load, [], threading.Event()

    def load(*args):
        loads.append(None)
        loading.set()
        return real(*args)

    def prompts():
        yield "first"
        assert loading.wait(20)
        yield "second"

    monkeypatch.setattr(Checkpoint, "load", load)
    db.ingest(prompts(), tiny().folder, layers=2)
    assert len(loads) == 1
    assert_rows(stored(db), tiny().rows(["first", "second"]))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_out_of_memory_shrinks_the_batch(db, tiny, job_passes, device):
    def before(n_nodes):
        if n_nodes > 20 and job_passes.sizes:  # midway, when some rows are already pooled
            raise torch.OutOfMemoryError

    job_passes.before = before
    with pretend_gpu():
        db.ingest(ragged(12), tiny().folder, tokens="mean", batch_tokens=100, part_tokens=120, device=device)
    assert job_passes.sizes[0] > 20 >= job_passes.sizes[-1]
    assert_rows(stored(db), tiny().rows(ragged(12), keep=CHOICES["mean"]))


@pytest.mark.parametrize("most_rows", [30, 0])
def test_out_of_memory_shrinks_the_window(db, tiny, monkeypatch, most_rows):
    """Here it is a window's rows that do not fit, which no smaller batch would mend."""
    real_start, real_empty = TorchEngine.start, RowCollector._empty

    def empty(rows, like):
        if len(rows._lengths) > most_rows:
            raise torch.OutOfMemoryError
        return real_empty(rows, like)

    def start(*args):
        with mock.patch.object(RowCollector, "_empty", empty):
            return real_start(*args)

    monkeypatch.setattr(TorchEngine, "start", start)
    if most_rows:
        db.ingest(ragged(20), tiny().folder, layers=2)
        assert_rows(stored(db), tiny().rows(ragged(20)))
    else:
        with pytest.raises(actdb.Error, match="ran out of memory even at the smallest batch"):
            db.ingest(ragged(20), tiny().folder, layers=2)


@pytest.mark.parametrize(
    "options",
    [
        {"tokens": "all"},
        {"tokens": "mean", "edit": "zero:heads=1.2"},
        {"tokens": "last", "edit": "steer:vector=v:layers=0", "score": "answer", "predictions": True},
    ],
    ids=["plain", "edited", "scored"],
)
def test_the_host_waits_a_few_times_for_a_window_and_never_in_a_pass(db, tiny, monkeypatch, options):
    real_start, in_passes, in_finish = TorchEngine.start, [], []

    def counted(waits, call, *args):
        before = gpu.waits.copy()
        result = call(*args)
        waits.append(gpu.waits - before)
        return result

    def start(*args):
        finish = counted(in_passes, real_start, *args)
        return lambda: counted(in_finish, finish)

    monkeypatch.setattr(TorchEngine, "start", start)
    monkeypatch.setattr("actdb.ingest.engines.hf.checks.audit._SHARE_OF_TIME", 1e-9)
    db.save_vector("v", np.ones(32))
    prompts = {"text": ragged(24), "answer": [" ab"] * 24}
    with pretend_gpu() as gpu:
        db.ingest(prompts, tiny("llama").folder, dtype="bfloat16", batch_tokens=48, part_tokens=120, **options)
    assert len(in_passes) >= 3
    assert not any(in_passes)
    assert max(waits.total() for waits in in_finish[1:]) <= 2  # for the rows and for the logits; the first is audited
