import re
from contextlib import nullcontext

import pytest

from actdb.doctor import examine, hardware
from tests.support import planted
from tests.support.models import build
from tests.support.pretend import pretend_gpu


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    monkeypatch.setattr(examine, "_SHAPES", {"cpu": shape, "cuda": shape})
    monkeypatch.setattr(examine, "_MOST_JOB_TOKENS", 300)
    monkeypatch.setattr(examine, "usual_batch_tokens", lambda on_gpu: 256)
    monkeypatch.setattr(examine, "matmul_rate", lambda device, dtype: 1e11)
    monkeypatch.setattr(hardware, "_MOST_FILES", 1)
    monkeypatch.chdir(tmp_path)


def checked_paths(out):
    return set(re.findall(r"^  (\w.*?) +ok, off by", out, re.MULTILINE))


@pytest.mark.parametrize(("device", "own_paths"), [("cpu", {"oneDNN"}), ("cuda", {"flash attention", "fused norms"})])
def test_every_fast_path_is_checked_and_nothing_is_left(cli, tmp_path, device, own_paths):
    with pretend_gpu() if device == "cuda" else nullcontext():
        found = cli("doctor")
    assert found.status == 0
    assert checked_paths(found.out) == {"packing", "padding", "fused activations", "replay", *own_paths}
    for expected in (r"torch \d", r"ceiling +[\d,]+ tokens/s", r"the disk's rate .* MB/s", "audit: ok"):
        assert re.search(expected, found.out)
    assert not list(tmp_path.iterdir())


def test_a_broken_path_is_named(cli):
    with planted.leak():
        found = cli("doctor")
    assert found.status == 1
    assert re.search("packing +NOT USED: .*differs", found.out)


def test_a_failed_audit_is_named(cli, tiny):
    with planted.late_positions():
        found = cli("doctor", tiny("llama").folder)
    assert (found.status, "audit: FAILED" in found.out) == (1, True)


def test_a_model_that_cannot_be_packed_is_no_fault(cli, tiny):
    found = cli("doctor", tiny("bloom").folder)
    assert found.status == 0
    assert "packing" not in checked_paths(found.out)


@pytest.mark.parametrize("words", [["--dtype", "int8"], ["--folder", "absent"], ["./absent"], ["--device", "tpu"]])
def test_mistakes(cli, words):
    found = cli("doctor", *words)
    assert (found.status, words[-1].lstrip("./") in found.err) == (2, True)


def test_a_token_meets_only_its_own_experts():
    model = build("mixtral")  # two of four
    attention, router, expert = 2 * 32 * 32 + 2 * 32 * 16, 4 * 32, 3 * 32 * 48
    assert hardware.operations_per_token(model.model.layers, model.config) == 2 * 3 * (attention + router + 2 * expert)
