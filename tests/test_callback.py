"""Ingesting from a real Trainer, on a tiny model."""

import copy
import random

import numpy as np
import peft
import pytest
import torch
import transformers

import actdb
from tests.analyses.test_predictions import TEXTS, assert_means, between
from tests.support.models import assert_rows, lora, ragged, reloaded

SAVING = {"save_strategy": "steps", "save_steps": 2}


class Snapshots(transformers.TrainerCallback):
    """A copy of the model at each step."""

    def __init__(self):
        self.models = {}

    def on_train_begin(self, args, state, control, model, **_):
        self.models[state.global_step] = copy.deepcopy(model)

    on_step_end = on_train_begin


def trainer(base, folder, callbacks, *, adapted=None, **settings):
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base.folder, attention_dropout=0.3)
    model = model if adapted is None else peft.get_peft_model(model, lora(**adapted))
    data = [{"input_ids": base.ids(text)} for text in ragged(16, seed=5) if len(text) > 1]
    usual = {"max_steps": 5, "per_device_train_batch_size": 4, "learning_rate": 0.01, "save_strategy": "no"}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(folder, **usual | quiet | settings),
        transformers.DataCollatorForLanguageModeling(base.tokenizer, mlm=False),
        data,
        data[:2],
        base.tokenizer,
        callbacks=callbacks,
    )


def runs(db):
    return db.sql("SELECT run, step FROM runs WHERE complete ORDER BY step").fetchall()


def draws():
    return random.random(), np.random.random(), torch.rand(1).item()


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("adapted", "settings"),
    [
        (None, SAVING),
        ({}, {"activation_checkpointing": True}),
        ({"modules_to_save": ["norm"], "target_modules": ["q_proj", "lm_head"], "layers_to_transform": None}, SAVING),
    ],
)
def test_each_step_is_kept_and_training_is_unchanged(db, tiny, tmp_path, adapted, settings):
    base, outcomes, snapshots = tiny("llama"), [], Snapshots()
    for callbacks in ([snapshots], [db.callback(iter(TEXTS), every=2, layers=2, tag={"seed": 0})]):
        training = trainer(base, tmp_path / "out", callbacks, adapted=adapted, **settings)
        # Random numbers are drawn in any pass, as some models do.
        training.model.get_input_embeddings().register_forward_hook(lambda *_: draws() and None)
        training.train()
        outcomes.append((training.model.state_dict(), draws()))
    (alone, alone_draws), (watched, watched_draws) = outcomes
    assert alone_draws == watched_draws
    assert all(torch.equal(alone[name], watched[name]) for name in alone)

    assert runs(db) == [("step0", 0), ("step2", 2), ("step4", 4), ("step5", 5)]
    table = db.compare("step0", by="seed").predictions
    for i, step in enumerate([2, 4, 5]):
        model = snapshots.models[step]
        tuned = reloaded(base, model if adapted is None else model.get_base_model())
        assert_rows(db.select(f"step = {step}").numpy(), tuned.rows(TEXTS))
        assert_means(table[i : i + 1], between(base, tuned))


def test_mixed_precision_and_a_full_fine_tune_that_is_not_saved(db, tiny, tmp_path):
    base = tiny("llama")
    training = trainer(base, tmp_path / "out", [db.callback(TEXTS, every=2, layers=2)], bf16=True, max_steps=3)
    training.train()
    with pytest.warns(actdb.Notice, match="no KL for 'step2': .* save that step"):
        table = db.compare("step0", model=training.model).predictions
    tuned = reloaded(base, training.accelerator.unwrap_model(training.model, keep_fp32_wrapper=False))
    assert table["kl"][0].as_py() is None
    assert_means(table[1:], between(base, tuned))


def test_a_resumed_training(db, tiny, tmp_path):
    """It goes back to step 3, and from there takes another way."""
    base, saving = tiny("llama"), {"save_strategy": "steps", "save_steps": 3}
    trainer(base, tmp_path / "out", [db.callback(TEXTS, every=2, layers=2)], **saving).train()
    before = dict(db.sql("SELECT step, fingerprint FROM runs").fetchall())
    resumed = trainer(base, tmp_path / "out", [db.callback(TEXTS, every=2, layers=2)], max_grad_norm=0.01, **saving)
    resumed.train(resume_from_checkpoint=tmp_path / "out/checkpoint-3")
    after = dict(db.sql("SELECT step, fingerprint FROM runs").fetchall())
    assert {step: after[step] == before[step] for step in after} == {0: True, 2: True, 4: False, 5: False}
    assert_rows(db.select("step = 5").numpy(), reloaded(base, resumed.model).rows(TEXTS))

    # Another training, in a folder of the same name, must not take those runs for its own when it resumes.
    settings = {"learning_rate": 0.1, "max_steps": 4, **saving}
    trainer(base, tmp_path / "other/out", [], **settings).train()
    other = trainer(base, tmp_path / "other/out", [db.callback(TEXTS, every=4, layers=2)], **settings)
    with pytest.warns(actdb.Notice) as notices:
        other.train(resume_from_checkpoint=tmp_path / "other/out/checkpoint-3")
    assert [str(notice.message)[:41] for notice in notices] == [
        "The store has runs 'step4', 'step5' from ",
        "Step 4 was not ingested, and the training",
        "Runs 'step5' are left from an earlier tra",
    ]
    assert dict(db.sql("SELECT step, fingerprint FROM runs").fetchall()) == after


def test_a_training_that_stops_early_and_goes_back(db, tiny, tmp_path):
    """The weights at its end are those of its best step, and are named so."""
    base, snapshots = tiny("llama"), Snapshots()
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, **best}
    callbacks = [db.callback(TEXTS, layers=2), snapshots, transformers.EarlyStoppingCallback()]
    training = trainer(base, tmp_path / "out", callbacks, **settings)
    training.train()
    assert (training.state.global_step, runs(db)) == (2, [("step0", 0), ("step1", 1)])
    assert_rows(db.select("step = 1").numpy(), reloaded(base, snapshots.models[1]).rows(TEXTS))


def test_a_failed_capture_only_warns(db, tiny, tmp_path):
    def fail_once(module, *_):
        if not module.training and training.state.global_step == 1:
            raise ValueError("planted")

    training = trainer(tiny("llama"), tmp_path, [db.callback(TEXTS, every=1, layers=0)], max_steps=2)
    training.model.get_input_embeddings().register_forward_hook(fail_once)
    with pytest.warns(actdb.Notice, match="Step 1 was not ingested, and the training goes on.*planted"):
        training.train()
    assert runs(db) == [("step0", 0), ("step2", 2)]


def test_only_the_first_rank_writes(db, tiny, tmp_path, monkeypatch):
    training = trainer(tiny("llama"), tmp_path / "out", [db.callback(TEXTS, every=1)], max_steps=2)
    monkeypatch.setattr(training, "is_world_process_zero", lambda: False)
    training.train()
    assert (training.state.global_step, db.path.exists()) == (2, False)


@pytest.mark.parametrize("mark", ["placements", "_fsdp_flattened", "ds_id"])
def test_sharded_weights_are_refused_before_the_first_step(db, tiny, tmp_path, mark):
    training = trainer(tiny("llama"), tmp_path, [db.callback(TEXTS)])
    setattr(training.model.lm_head.weight, mark, True)
    with pytest.raises(actdb.Error, match="the Trainer's model are offloaded or sharded"):
        training.train()
    assert training.state.global_step == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "every cannot be 0"),
        ({"run": "tuned"}, "names every step alike"),
        ({"run": "{seed}-{step}"}, "needs a seed"),
        ({"tag": "step=3"}, "sets the tag step itself"),
        ({"model": "gpt2"}, "from its Trainer"),
        ({"layer": 3}, "Try 'layers'"),
        ({"prompts": "missing.csv"}, "No file matches"),
    ],
)
def test_mistakes_are_refused_at_once(db, options, message):
    with pytest.raises(actdb.Error, match=message):
        db.callback(**{"prompts": TEXTS} | options)
