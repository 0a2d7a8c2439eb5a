import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import actdb
from actdb.analyses.training import Training, seeded_weights
from actdb.studies import tuning
from actdb.studies.tuning import subtract, tune
from tests.support.models import adapter, lora

TEXTS = ["Q: who? ann", "Q: who? bob!", "Q: why", "so", "Q: who? ann", "zebra crossing"]
SHORT = Training(1e-3, 2, 2)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def flat(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def loss(model, tokenizer, texts=TEXTS):
    ids = [torch.tensor([own]) for own in tokenizer(texts)["input_ids"]]
    return sum(model(own, labels=own).loss * (own.numel() - 1) for own in ids) / sum(own.numel() - 1 for own in ids)


def tuned(start, out, training=SHORT):
    return tune(start, TEXTS, out, training, "cpu", progress=False)


@pytest.mark.parametrize(("family", "packs"), [("llama", True), ("gpt2", True), ("bloom", False)])
def test_gradients_are_those_of_solo_passes(tiny, family, packs, monkeypatch):
    monkeypatch.setitem(tuning._PASS_TOKENS, "cpu", 45)
    own = tiny(family)
    ours, plain = (copy.deepcopy(own.model).requires_grad_(True) for _ in range(2))
    tuning._backward(ours, [np.array(ids) for ids in own.tokenizer(TEXTS)["input_ids"]], SHORT, packs=packs)
    loss(plain, own.tokenizer).backward()
    for found, expected in zip(ours.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("change", [{}, {"optimizer": "adafactor"}, {"lora_rank": 2}, {"ascend": True}])
def test_a_stopped_job_ends_with_the_same_weights(tiny, tmp_path, monkeypatch, change):
    own, training, calls = tiny("llama"), replace(SHORT, keep=(2,), **change), []
    whole = load(tuned(own.folder, tmp_path / "whole", training))
    assert (loss(whole, own.tokenizer) > loss(own.model, own.tokenizer)) == training.ascend
    backward = tuning._backward

    def failing(*args, **options):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        backward(*args, **options)

    monkeypatch.setattr("actdb.analyses.training._SAVE_SECONDS", 0)
    monkeypatch.setattr(tuning, "_backward", failing)
    with pytest.raises(KeyboardInterrupt):
        tuned(own.folder, tmp_path / "stopped", training)
    for _ in range(2):
        assert torch.equal(flat(load(tuned(own.folder, tmp_path / "stopped", training))), flat(whole))
        assert len(calls) == 7
    assert not torch.equal(flat(load(tmp_path / "stopped/checkpoint-2")), flat(whole))
    assert not torch.equal(flat(load(tuned(own.folder, tmp_path / "stopped", replace(training, seed=1)))), flat(whole))


def test_lora_changes_each_matrix_by_its_rank(tiny, tmp_path):
    own = tiny("llama")
    after = load(tuned(own.folder, tmp_path / "lora", replace(SHORT, lora_rank=2, rate=0.05))).state_dict()
    for name, before in own.model.state_dict().items():
        change = torch.atleast_2d(after[name] - before)
        assert torch.linalg.matrix_rank(change, atol=1e-4) == (2 if "_proj" in name else 0), name


def test_a_task_vector(tiny, tmp_path):
    own = tiny()  # its head is tied to its embedding, and must move once
    over = tuned(own.folder, tmp_path / "over")
    expected = flat(own.model) - 3 * (flat(load(over)) - flat(own.model))
    torch.testing.assert_close(flat(load(subtract(own.folder, over, 3, tmp_path / "less"))), expected)


def test_divergence_is_an_error(tiny, tmp_path):
    with pytest.raises(actdb.Error, match="diverged at step"):
        tuned(tiny().folder, tmp_path / "out", replace(SHORT, rate=1e30))


def test_an_adapter_and_an_overlong_text_are_refused(tiny, tmp_path):
    with pytest.raises(actdb.Error, match="is an adapter"):
        tuned(adapter(tiny("llama"), tmp_path / "lora", lora()).folder, tmp_path / "out")
    with pytest.raises(actdb.Error, match="reads at most"):
        tune(tiny().folder, ["a" * 9000], tmp_path / "out", SHORT, "cpu", progress=False)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_tuning_leaves_the_global_generator_alone(tiny, tmp_path, lora_rank):
    folder = tiny("llama").folder
    before = torch.get_rng_state()
    tuned(folder, tmp_path / "out", replace(SHORT, lora_rank=lora_rank))
    assert torch.equal(torch.get_rng_state(), before)


def test_seeded_weights_are_those_of_the_global_seed():
    before = torch.get_rng_state()
    with seeded_weights(3):
        found = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 2))
        assert torch.equal(torch.get_rng_state(), before)
    with torch.random.fork_rng([]):
        torch.manual_seed(3)
        expected = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 2))
    assert torch.equal(flat(found), flat(expected))
