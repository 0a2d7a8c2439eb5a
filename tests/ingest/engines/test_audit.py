"""The audit catches what the self-check cannot, and a run from before audits is not resumed into a mix."""

import json
import warnings
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch

import actdb
from actdb.ingest.engines.hf import engine
from actdb.ingest.engines.hf.checks import audit, audit_sample
from actdb.ingest.engines.hf.checks.self_check import Finding, SelfCheck
from actdb.ingest.models.model import Model
from tests.ingest.engines.test_rows import stored
from tests.support import planted
from tests.support.models import Tiny, assert_rows, build, ragged
from tests.support.pretend import pretend_gpu

TEXTS = [text + "x" * 20 for text in ragged(40)]
DTYPES = ["float32", "bfloat16", "float16"]


def unchecked():
    return mock.patch.object(SelfCheck, "test", lambda check, paths: Finding(0))


def n_commits(db):
    return len(list(db.path.glob("runs/*/commits/*")))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "kept", [{"layers": 0}, {"layers": 2, "tokens": "last"}, {"sites": "none", "predictions": True}], ids=str
)
def test_a_fault_past_the_self_check_s_prompts_stops_the_first_part(db, tiny, dtype, kept):
    with planted.late_positions(), pytest.raises(actdb.Error, match="failed its audit.*was not stored"):
        db.ingest(TEXTS, tiny("llama").folder, dtype=dtype, **kept)
    assert n_commits(db) == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fault", planted.FAULTS)
def test_faults_that_the_self_check_should_have_caught(db, tiny, fault, dtype):
    with unchecked(), planted.FAULTS[fault](), pytest.raises(actdb.Error, match="failed its audit"):
        db.ingest(TEXTS, tiny("gpt2").folder, dtype=dtype, tokens="mean")
    assert n_commits(db) == 0


def test_rows_that_are_mixed_up_on_their_way_to_the_host(db, tiny, monkeypatch):
    real = engine.start_encoding
    monkeypatch.setattr(engine, "start_encoding", lambda rows, *rest: real([rows[0].roll(1, 0)], *rest))
    with pytest.raises(actdb.Error, match="failed its audit"):
        db.ingest(TEXTS, tiny("llama").folder, layers=2, tokens="last", dtype="bfloat16")


@pytest.mark.parametrize("fault", ["leak", "mixed-up rows"])
def test_faults_behind_a_long_instruction(db, tiny, monkeypatch, fault):
    """An audit's usual size ends within the instruction, where all prompts are alike."""
    monkeypatch.setattr(audit_sample, "_USUAL_SECONDS", 0)
    monkeypatch.setattr(audit_sample, "_MOST_SECONDS", 1000)
    real, texts = engine.start_encoding, ["i" * 80 + text[::-1][-12:] for text in TEXTS]
    mixing = mock.patch.object(engine, "start_encoding", lambda rows, *rest: real([rows[0].roll(1, 0)], *rest))
    with unchecked(), planted.leak() if fault == "leak" else mixing, pytest.raises(actdb.Error, match="its audit"):
        db.ingest(texts, tiny("gpt2").folder, layers=2, tokens="last")


def test_a_prompt_too_long_to_pack_is_audited_beside_short_ones(db, tiny, monkeypatch):
    monkeypatch.setattr(audit_sample, "_USUAL_SECONDS", 0)
    monkeypatch.setattr(audit_sample, "_MOST_SECONDS", 1000)
    with mock.patch.object(audit.Auditor, "judge", autospec=True, side_effect=audit.Auditor.judge) as judge:
        db.ingest([*ragged(20, longest=10), "a" * 100, "b" * 90], tiny("mistral").folder)
    assert 21 in judge.call_args.args[2].sequences


def test_a_token_that_rounding_sends_to_another_expert_is_no_alarm(db, tmp_path):
    shape = {"num_hidden_layers": 12, "hidden_size": 64, "num_experts": 32, "num_experts_per_tok": 4}
    folder = Tiny(build("qwen3_moe", initializer_range=0.05, **shape), tmp_path / "model").folder
    model = actdb.load_model(folder, dtype="bfloat16")
    with warnings.catch_warnings(action="ignore", category=actdb.Notice):
        for seed in range(12):
            assert db.ingest(ragged(8, seed), model, run=str(seed), sites="mlp_out", tokens="last").complete


def test_no_room_to_measure_rounding_does_not_stop_a_job(db, tiny):
    with mock.patch.object(audit.InFloat32, "__torch_function__", side_effect=torch.OutOfMemoryError):
        db.ingest(TEXTS, tiny("llama").folder, dtype="bfloat16")
    assert db.sql("SELECT rounding FROM audits").fetchall() == [(0.1,)]


def test_logits_in_float32_on_a_gpu_from_before_ampere(db, tiny):
    with (
        pretend_gpu(),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(7, 5)),
        mock.patch("actdb.ingest.engines.outputs.logits._summing_in_float32", side_effect=RuntimeError),
    ):
        db.ingest({"text": ["abc"], "answer": [" a"]}, tiny("llama").folder, dtype="bfloat16", score="answer")
    assert db.sql("SELECT logprob FROM scores").fetchall() == [(pytest.approx(tiny("llama").score("abc", " a"), 0.02),)]


def test_a_fault_that_starts_late_stops_that_part_and_keeps_the_earlier_ones(db, tiny, monkeypatch):
    monkeypatch.setattr(audit, "_SHARE_OF_TIME", 1e9)
    model, real, started = tiny("llama"), engine.TorchEngine.start, []
    options = {"layers": 2, "part_tokens": 300}
    with ExitStack() as stack:

        def start(*args):
            started.append(None)
            if len(started) == 3:
                stack.enter_context(planted.scale())
            return real(*args)

        stack.enter_context(mock.patch.object(engine.TorchEngine, "start", start))
        with pytest.raises(actdb.Error, match="failed its audit"):
            db.ingest(TEXTS, model.folder, **options)
    assert n_commits(db) == 2
    assert db.ingest(TEXTS, model.folder, **options).complete
    assert_rows(stored(db), model.rows(TEXTS))


@pytest.mark.parametrize(("share", "audited"), [(1e-9, [0]), (1e9, [0, 1, 2])])
def test_audits_come_again_as_their_share_of_the_time_allows(db, tiny, monkeypatch, share, audited):
    monkeypatch.setattr(audit, "_SHARE_OF_TIME", share)
    db.ingest([f"{i:010}" for i in range(30)], tiny().folder, part_tokens=100)
    assert [part for (part,) in db.sql("SELECT part FROM audits ORDER BY part").fetchall()] == audited


def test_the_worst_error_can_be_looked_up_also_in_a_copy(db, tiny, tmp_path, cli, monkeypatch):
    real = engine.start_encoding
    monkeypatch.setattr(engine, "start_encoding", lambda rows, *rest: real([1.002 * rows[0]], *rest))
    db.ingest(TEXTS, tiny("llama").folder, layers=2)
    assert cli("cp", db.path, tmp_path / "copy").status == 0
    for own in (db, actdb.open(tmp_path / "copy")):
        found = own.sql("SELECT run, n_prompts, worst_error, rounding FROM audits").fetchall()
        assert found == [("base", 2, pytest.approx(0.002, rel=0.01), 0)]


def test_a_type_that_moves_the_rows_is_pointed_out(db):
    texts, name = ["The capital of France is Paris, and that of Italy is Rome."], "EleutherAI/pythia-70m"
    with pytest.warns(actdb.Notice, match=r"bfloat16 moves the rows .* by about \d+%.*dtype='float32'"):
        db.ingest(texts, name, dtype="bfloat16", layers=5)
    db.ingest(texts, name, run="early", dtype="bfloat16", layers=0)  # there it does not


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_logits_are_computed_in_float32(db, tmp_path, dtype):
    """Near 1,000, as Pythia's are, 16 bits cannot tell them apart."""
    built = build("phi")
    built.lm_head.bias.data.fill_(1024)
    model = Tiny(built.to(getattr(torch, dtype)), tmp_path / "model")
    db.ingest(TEXTS[:5], model.folder, dtype=dtype, sites="final_norm", predictions=True)
    logits = torch.from_numpy(stored(db, "final_norm")).double() @ built.lm_head.weight.detach().double().T
    found = db.sql("SELECT top_token_id, top_logprob FROM predictions ORDER BY prompt_id, pos").fetchnumpy()
    np.testing.assert_array_equal(found["top_token_id"], logits.argmax(1))
    np.testing.assert_allclose(found["top_logprob"], logits.log_softmax(1).amax(1), atol=1e-3)


@contextmanager
def as_the_first_release(db):
    """Nothing is checked or audited, and commits have no record of an audit."""
    with unchecked(), mock.patch.object(audit.Auditor, "is_due", lambda auditor: False):
        yield
    later = ("audit", "checksum")
    for path in db.path.glob("runs/*/commits/*"):
        path.write_text(json.dumps({key: own for key, own in json.loads(path.read_text()).items() if key not in later}))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_sound", [True, False])
def test_an_unaudited_run_resumes_only_if_it_is_sound(db, tiny, dtype, is_sound):
    model, options = tiny("llama"), {"layers": 2, "part_tokens": 300, "dtype": dtype}
    with as_the_first_release(db), ExitStack() if is_sound else planted.leak():
        # In other batches, so that rounding differs.
        db.ingest(TEXTS, model.folder, shard="0/2", pack=not is_sound, **options)
    before = n_commits(db)
    if is_sound:
        assert db.ingest(TEXTS, model.folder, **options).complete
        assert db.sql("SELECT min(part) FROM audits").fetchall() == [(before,)]
    else:
        with pytest.raises(actdb.Error, match="begun by an earlier actdb.*from the right ones"):
            db.ingest(TEXTS, model.folder, **options)
        assert n_commits(db) == before


@pytest.mark.parametrize(
    ("dtype", "fault", "reason"),
    [("float32", ExitStack, None), ("float32", planted.leak, "not the right ones"), ("float16", ExitStack, "logits")],
)
def test_unaudited_scores(db, tiny, dtype, fault, reason):
    prompts = {"text": TEXTS, "answer": [" ab"] * len(TEXTS)}
    options = {"sites": "none", "score": "answer", "part_tokens": 300, "dtype": dtype}
    with as_the_first_release(db), fault():
        db.ingest(prompts, tiny("llama").folder, shard="0/2", **options)
    with pytest.raises(actdb.Error, match=reason) if reason else ExitStack():
        assert db.ingest(prompts, tiny("llama").folder, **options).complete


def test_an_unaudited_run_of_llama_4_is_checked_to_the_end_of_a_part(db, tmp_path, monkeypatch):
    monkeypatch.setattr("actdb.ingest.workers.unaudited._N_TOKENS", 100)
    model = Tiny(build("llama4_text", floor_scale=400, attn_scale=2.0), tmp_path / "model")
    texts, options = [f"{i:03}{text}" for i, text in enumerate(TEXTS)], {"layers": 2, "part_tokens": 800}
    with as_the_first_release(db), mock.patch.object(Model, "largest_pack", None):
        db.ingest(texts, model.folder, shard="0/2", **options)
    with pytest.raises(actdb.Error, match="begun by an earlier actdb"):
        db.ingest(texts, model.folder, **options)
