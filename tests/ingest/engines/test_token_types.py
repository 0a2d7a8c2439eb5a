"""`token_type_ids` reach the model on the job's path and the audit's, or the run is refused."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import actdb
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.plans.work import PlanReader
from actdb.ingest.staging.stager import Stager
from tests.support.models import assert_rows
from tests.support.pretend import pretend_gpu

PROMPTS = [[5, 6, 7, 8, 9, 10], [5, 6, 7, 8, 9, 10], [5, 6, 7, 8, 11], [9, 9]]
TYPES = [[0, 0, 0, 1, 1, 1], [0, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1], [0, 1]]


@pytest.fixture
def types(monkeypatch):
    """Gives the engine these types, whatever the plan has."""
    given, windows, stage = [list(own) for own in TYPES], PlanReader.windows, Stager.stage

    def typed_windows(*args):
        for start, work in windows(*args):
            yield start, replace(work, token_types=np.concatenate([given[i] for i in work.prompt_ids]))

    def typed_stage(*args):
        staged = stage(*args)
        return replace(staged, setup=replace(staged.setup, has_token_types=True))

    monkeypatch.setattr(PlanReader, "windows", typed_windows)
    monkeypatch.setattr(Stager, "stage", typed_stage)
    return given


@torch.no_grad()
def solo(model):
    inputs = zip(map(torch.tensor, PROMPTS), map(torch.tensor, TYPES), strict=True)
    passes = [model.model(ids[None], token_type_ids=own[None], output_hidden_states=True) for ids, own in inputs]
    return torch.cat([one.hidden_states[2][0] for one in passes]).numpy()


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_types_are_used(db, tiny, types, family):
    db.ingest({"input_ids": PROMPTS}, tiny(family).folder, layers=1)
    assert_rows(db.select().numpy(), solo(tiny(family)))


@pytest.mark.filterwarnings("ignore:bfloat16 moves")
def test_types_on_a_gpu_in_bfloat16(db, tiny, types):
    with pretend_gpu():
        db.ingest({"input_ids": PROMPTS}, tiny("bert").folder, layers=1, device="cuda", dtype="bfloat16")
    assert_rows(db.select().numpy(), solo(tiny("bert")), 0.1)


def test_the_audit_sees_types_that_were_lost(db, tiny, types, monkeypatch):
    real = Passes.schedule
    monkeypatch.setattr(Passes, "schedule", lambda self, *args: real(self, *(args[:4] if self.fast else args)))
    with pytest.raises(actdb.Error, match="failed its audit"):
        db.ingest({"input_ids": PROMPTS}, tiny("bert").folder, layers=1)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {}, "takes none"),
        ("gpt2", {"generate": 2}, "what type the tokens after them have"),
        ("gpt2", {"engine": "vllm"}, "vLLM engine cannot use token_type_ids"),
        ("bert", {}, "Prompt 2 has 2 among its token_type_ids.*from 0 to 1"),
    ],
)
def test_types_that_cannot_be_used(db, tiny, types, family, options, message):
    types[2][-1] = 2
    with pytest.raises(actdb.Error, match=message):
        db.ingest({"input_ids": PROMPTS}, tiny(family).folder, **options)
    assert not db.path.exists() or not db.sql("FROM runs").fetchall()
