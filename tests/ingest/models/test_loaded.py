"""Models in memory: from `actdb.load_model`, and those that the user holds."""

import copy
import json
import shutil
import warnings
import weakref
from types import MethodType
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

import actdb
import actdb.studies
from actdb._util.importing import collector_paused
from actdb.ingest.engines.hf.checks import checked_model as checked
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.tokenizer import find_tokenizer
from tests.support.models import Tiny, adapter, assert_rows, build, byte_tokenizer, lora, ragged, reloaded, save
from tests.support.pretend import pretend_gpu

TEXTS = ragged(8, longest=20)
ASKED = {"text": TEXTS, "answer": [" ab"] * len(TEXTS)}
TOKENIZER = byte_tokenizer()
WAYS = ("held", "loaded")


def held(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def in_memory(way, folder, **options):
    return actdb.load_model(folder, **options) if way == "loaded" else held(folder, **options)


def rows(db, run="base", layer=2):
    return db.select(f"run = '{run}' AND layer = {layer}").numpy()


def recipe(db, run):
    return json.loads(db.sql("SELECT recipe FROM runs WHERE run = ?", [run]).fetchall()[0][0])


def scores(db, run="base"):
    return [
        value for (value,) in db.sql(f"SELECT logprob FROM scores WHERE run = '{run}' ORDER BY prompt_id").fetchall()
    ]


def assert_resumes(db, first, second, expected):
    assert db.ingest(TEXTS, first, run="shared", part_tokens=40, shard="0/2").n_parts_left
    db.ingest(TEXTS, second, run="shared")
    assert_rows(rows(db, "shared"), expected)
    db.remove("shared")


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "mixtral", "gemma2"])
@pytest.mark.filterwarnings("ignore:.*cannot be packed")
def test_a_run_resumes_between_a_folder_and_memory(family, db, tiny):
    own = tiny(family)
    expected = own.rows(TEXTS)
    assert_resumes(db, own.folder, held(own.folder), expected)
    assert_resumes(db, actdb.load_model(own.folder), own.folder, expected)


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gemma3"])
@pytest.mark.filterwarnings("ignore:.*has the same weights")
def test_a_model_that_was_never_saved_has_the_recipe_of_its_save(family, db, tmp_path):
    model = build(family)
    db.ingest(TEXTS, model, run="before", tokenizer=TOKENIZER, generate=1)
    db.ingest(TEXTS, save(model, tmp_path / "saved"), run="after", generate=1)
    assert recipe(db, "before") == recipe(db, "after")


def test_a_model_without_a_head(db, tiny, tmp_path):
    own = tiny("llama")
    folder = save(copy.deepcopy(own.model.model), tmp_path / "body")
    for model in (transformers.AutoModel.from_pretrained(folder), actdb.load_model(folder)):
        assert_resumes(db, folder, model, own.rows(TEXTS))
        with pytest.raises(actdb.Error, match="has no LM head"):
            db.ingest(ASKED, model, run="scored", score="answer")
        db.ingest(TEXTS, model)
        with pytest.raises(actdb.Error, match="has no LM head"):
            db.analyze("lens", "run = 'base'", model=model)


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["norm"], "use_dora": True}], ids=str)
def test_an_adapter_resumes_between_a_folder_and_memory(options, db, tiny, tmp_path):
    own = adapter(tiny("llama"), tmp_path / "lora", lora(**options))
    model, expected = peft.PeftModel.from_pretrained(held(tiny("llama").folder), own.folder), own.rows(TEXTS)
    assert_resumes(db, own.folder, model.train(), expected)
    assert_resumes(db, model, actdb.load_model(own.folder), expected)


def test_an_adapter_in_training_is_known_by_its_state(db, tiny, tmp_path):
    base = tiny("llama")
    model = peft.get_peft_model(held(base.folder), lora(init_lora_weights=False))
    db.ingest(TEXTS, model, run="on")
    model.save_pretrained(tmp_path / "lora")
    db.ingest(TEXTS, tmp_path / "lora", run="on")
    with model.disable_adapter():
        db.ingest(TEXTS, model, run="off")
    db.ingest(TEXTS, base.folder, run="off")
    assert_rows(rows(db, "off"), base.rows(TEXTS))
    assert_rows(rows(db, "on"), reloaded(base, model.get_base_model()).rows(TEXTS))
    model.get_base_model().model.layers[1].self_attn.q_proj.scale_layer(2)
    with pytest.raises(actdb.Error, match="other weights"):
        db.ingest(TEXTS, model, run="on")


def test_a_change_of_the_weights_is_seen(db, tiny):
    own = tiny("llama")
    model = held(own.folder)
    db.ingest(TEXTS, model)
    model.model.layers[0].mlp.up_proj.weight.data[0] += 1  # torch's own version counter misses this
    with pytest.raises(actdb.Error, match="other weights"):
        db.ingest(TEXTS, model)
    db.ingest(TEXTS, model, run="changed")
    assert_rows(rows(db, "changed"), reloaded(own, model).rows(TEXTS))


def state_of(model):
    """All that a user could notice. Objects count by identity."""

    def described(value):
        if isinstance(value, torch.Tensor):
            grad = value.grad if value.is_leaf else None
            facts = (value.device, value.dtype, value.requires_grad, value.is_inference(), value.tolist())
            return id(value), *facts, None if grad is None else described(grad)
        if isinstance(value, dict):
            return {key: described(item) for key, item in value.items()}
        if isinstance(value, transformers.PreTrainedConfig):
            return described(vars(value))
        return copy.copy(value) if isinstance(value, bool | int | float | str | list | set) else id(value)

    modules = {name: described(vars(module)) for name, module in model.named_modules()}
    return modules, torch.get_rng_state().tolist(), torch.is_grad_enabled()


def train_a_step(model):
    ids = torch.arange(40)[None]
    model(ids, labels=ids).loss.backward()


def in_training(family="llama", **changes):
    """With hooks, gradients, and some modules frozen, in eval mode or patched."""
    model = build(family, **changes).train()
    block = model.base_model.layers[1]
    block.eval().mlp.requires_grad_(False)
    block.register_forward_hook(lambda module, args, output: setattr(module, "last_output", output))
    block.register_forward_pre_hook(lambda module, args: None)
    for module in (model, block.mlp, model.base_model.layers[0]):
        module.forward = (lambda forward: lambda *args, **kwargs: forward(*args, **kwargs))(module.forward)
    train_a_step(model)
    return model


LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 16,
    "short_factor": [1.0] * 4,
    "long_factor": [2.0] * 4,
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_dropout": 0.5}),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}),  # replaces its own buffers
    ],
    ids=["llama", "longrope"],
)
def test_the_model_is_handed_back_as_it_came(family, changes, db, tiny):
    model = in_training(family, **changes)
    before = state_of(model)
    db.ingest(ASKED, model, tokenizer=TOKENIZER, score="answer", predictions=True, generate=2)
    db.sweep(ASKED, model, tokenizer=TOKENIZER, score="answer", edit="zero:site=mlp_out", over="layers")
    db.analyze("lens", "run = 'base'", model=model, tokenizer=TOKENIZER)
    db.analyze("contextualization", "run = 'base'", model=model, held_out=2, batch_size=500)
    assert state_of(model) == before
    train_a_step(model)
    assert_rows(rows(db), reloaded(tiny("llama"), model).rows(TEXTS))


def test_hidden_states_that_the_config_asks_for_still_come_once_each(db):
    model = build("llama", output_hidden_states=True)
    before = state_of(model)
    db.ingest(TEXTS, model, tokenizer=TOKENIZER)
    assert state_of(model) == before
    assert len(model(torch.arange(5)[None]).hidden_states) == 4


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_model_is_handed_back_after_an_error(error, db):
    model = in_training()

    def fail(module, args):
        if db.path.exists() and any(db.path.glob("runs/*")):  # past the self-check, within a packed pass
            raise error

    model.model.layers[2].mlp.register_forward_pre_hook(fail)
    before = state_of(model)
    with pytest.raises(error):
        db.ingest(TEXTS, model, tokenizer=TOKENIZER, edit="zero:heads=1.0")
    assert state_of(model) == before


def test_load_model_loads_fingerprints_and_checks_once(db, tiny, tmp_path):
    own = tiny("llama")
    folder = shutil.copytree(own.folder, tmp_path / "copy")
    model = actdb.load_model(folder)
    assert repr(model) == "<copy, loaded on cpu in float32>"
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    shutil.rmtree(folder)
    with (
        mock.patch.object(Checkpoint, "load", side_effect=AssertionError),
        mock.patch("actdb.ingest.models.fingerprint._hash", side_effect=AssertionError),
        mock.patch.object(checked, "SelfCheck", wraps=checked.SelfCheck) as check,
    ):
        for run, texts in {"a": TEXTS, "b": TEXTS[::-1], "c": TEXTS[:2]}.items():
            db.ingest(texts, model, run=run)
            assert_rows(rows(db, run), own.rows(texts))
    assert check.call_count == 1


@pytest.mark.parametrize("way", WAYS)
def test_the_weights_go_with_the_last_reference(way, db, tiny):
    model = in_memory(way, tiny("llama").folder)
    weight = weakref.ref((model._model.module if way == "loaded" else model).model.layers[0].mlp.up_proj.weight)
    with collector_paused():
        db.ingest(TEXTS, model)
        del model
        assert weight() is None


def test_scores_edits_sweeps_and_analyses_are_those_of_the_folder(tiny, tmp_path):
    def results(db, model):
        assert db.ingest(ASKED, model, dry_run=True).n_rows == sum(map(len, TEXTS))
        assert not db.path.exists()
        db.ingest(ASKED, model, score="answer", predictions=True, generate=3, edit="zero:heads=1.0")
        db.sweep(ASKED, model, score="answer", edit="zero:site=mlp_out", over="layers")
        tables = [
            db.sql(f"FROM {view} ORDER BY ALL").to_arrow_table() for view in ("scores", "predictions", "generations")
        ]
        tables.append(db.analyze("lens", "run = 'base'", model=model).table)
        tables.append(db.analyze("contextualization", "run = 'base'", model=model, held_out=2, batch_size=500).table)
        values = [value for table in tables for line in table.to_pylist() for value in line.values()]
        return values, recipe(db, "base"), recipe(db, "sweep")

    folder = tiny("llama").folder
    expected, *expected_recipes = results(actdb.open(tmp_path / "folder"), folder)
    for way in WAYS:
        found, *recipes = results(actdb.open(tmp_path / way), in_memory(way, folder))
        assert recipes == expected_recipes
        assert found == [pytest.approx(one, rel=1e-3, abs=1e-4) if isinstance(one, float) else one for one in expected]


def test_an_analysis_refuses_another_model(db, tiny):
    db.ingest(TEXTS, tiny("llama").folder)
    for analysis in ("lens", "contextualization"):
        with pytest.raises(actdb.Error, match="not the model that made"):
            db.analyze(analysis, "run = 'base'", model=build("llama", seed=1))


def test_a_list_may_mix_all_kinds(db, tiny):
    own = [tiny(family) for family in ("llama", "gpt2", "gpt_neox")]
    db.ingest(iter(TEXTS), [held(own[0].folder), own[1].folder, actdb.load_model(own[2].folder)])
    for one in own:
        assert_rows(rows(db, one.folder.name), one.rows(TEXTS))
    with pytest.raises(actdb.Error, match=r"2 runs would be named.*a call of its own"):
        db.ingest(TEXTS, [build("llama"), build("llama", seed=1)], tokenizer=TOKENIZER)


@pytest.mark.parametrize("way", WAYS)
def test_a_job_file_takes_one_and_a_study_refuses(way, db, tiny, tmp_path):
    own = tiny("llama")
    model = in_memory(way, own.folder)
    (tmp_path / "texts.json").write_text(json.dumps([{"text": text} for text in TEXTS]))
    (tmp_path / "job.toml").write_text('checkpoints = ["./overridden"]\ndatasets = ["texts.json"]')
    db.run_job(tmp_path / "job.toml", model=model)
    assert_rows(rows(db, f"{own.folder.name}/texts"), own.rows(TEXTS))
    for name, given in (("microscope", model), ("heads", [own.folder, model])):
        with pytest.raises(actdb.Error, match="hub name or a folder"):
            actdb.studies.run(name, tmp_path / "study", preset="smoke", model=given)
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize("way", WAYS)
def test_options_that_cannot_apply_are_refused(way, db, tiny):
    model = in_memory(way, tiny("llama").folder)
    refused = {"ray": "local", "engine": "vllm", "device_map": "auto", "base_model": "base", "dtype": "bfloat16"}
    for name, value in [*refused.items(), ("device", "cpu,cpu"), ("device", ["cpu", "cpu"]), ("device", "cuda")]:
        with pytest.raises(actdb.Error, match=f"{name}(= cannot apply| cannot be).* Leave"):
            db.ingest(TEXTS, model, **{name: value})
    assert not db.path.exists()
    db.ingest(TEXTS, model, device="cpu", dtype=torch.float32)


def test_what_is_no_usable_model_is_refused(db, tiny):
    with torch.device("meta"):
        empty = build("llama")
    prompted = peft.get_peft_model(build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    t5 = transformers.T5Model(transformers.T5Config(vocab_size=9, d_model=8, d_kv=2, d_ff=8, num_layers=1))
    for model, words in [
        (torch.nn.Linear(2, 2), "model cannot be a Linear"),
        (TOKENIZER, "model cannot be a"),
        (build("llama").state_dict(), "model cannot be a OrderedDict"),
        (empty, "offloaded or sharded"),
        (prompted, "PROMPT_TUNING"),
        (t5, "encoder-decoder"),
        (build("llama").double(), "float64"),
        (build("llama"), "Give it as tokenizer="),
    ]:
        with pytest.raises(actdb.Error, match=words):
            db.ingest(TEXTS, model)
    for options in ({"device": "cpu,cpu"}, {"device": ["cpu", "cpu"]}, {"dtype": "int8"}, {"tokenizer": 3}):
        with pytest.raises(actdb.Error, match="cannot be"):
            actdb.load_model(tiny("llama").folder, **options)
    with pytest.raises(actdb.Error, match="model cannot be a LlamaForCausalLM"):
        actdb.load_model(build("llama"))


def never_compile(graph, inputs):
    raise AssertionError("Compiled code would skip hooks that are added later.")


def compile_blocks(model):
    for block in model.model.layers:
        block.compile(backend=never_compile)
    return model


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend=never_compile)
    return model


def mix_precision(model):
    """What Accelerate, and so a Trainer with bf16=True, does."""
    model._original_forward = model.forward
    model.forward = MethodType(torch.autocast("cpu", torch.bfloat16)(model.forward.__func__), model)
    return model


def compile_whole(model):
    return torch.nn.DataParallel(torch.compile(model, backend=never_compile))


@pytest.mark.parametrize("wrap", [torch.nn.DataParallel, compile_whole, compile_blocks, compile_forward, mix_precision])
def test_wrappers_change_nothing(wrap, db, tiny):
    own = tiny("llama")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # torch's own, on import
        model = wrap(held(own.folder))
    before = state_of(model)
    with torch.autocast("cpu", torch.bfloat16):
        db.ingest(ASKED, model, score="answer")
    assert state_of(model) == before
    assert_rows(rows(db), own.rows(TEXTS))
    assert scores(db) == pytest.approx([own.score(text, " ab") for text in TEXTS], rel=1e-4)
    db.ingest(ASKED, own.folder, score="answer")  # the same recipe


@pytest.mark.filterwarnings("ignore:.*--dtype float32")
@pytest.mark.parametrize("way", WAYS)
def test_in_bfloat16_on_a_gpu(way, db, tmp_path):
    own = Tiny(build("llama", initializer_range=0.05).bfloat16(), tmp_path / "half")
    expected = reloaded(own, held(own.folder, dtype=torch.float32)).rows(TEXTS)
    db.ingest(TEXTS, in_memory(way, own.folder, dtype=torch.bfloat16), run="cpu")
    with pretend_gpu() as gpu:
        model = actdb.load_model(own.folder) if way == "loaded" else held(own.folder).cuda()
        before, n_calls = state_of(model) if way == "held" else None, gpu.n_calls
        db.ingest(ASKED, model, score="answer", generate=2)
        assert gpu.n_calls > n_calls + 100
        db.ingest(ASKED, own.folder, score="answer", generate=2)  # the same recipe
        db.analyze("lens", "run = 'base'", model=model)
        db.analyze("contextualization", "run = 'base'", model=model, held_out=2, batch_size=500)
        assert way == "loaded" or state_of(model) == before
        with pytest.raises(actdb.Error, match="is on cuda:0"):
            db.ingest(TEXTS, model, run="moved", device="cpu")
    for run in ("cpu", "base"):
        assert recipe(db, run)["dtype"] == "bfloat16"
        assert_rows(rows(db, run), expected, 0.03)


def test_a_model_on_the_cpu_stays_there_beside_a_gpu(db, tiny):
    model = held(tiny("llama").folder)
    with pretend_gpu() as gpu:
        db.ingest(TEXTS, model)
    assert gpu.bytes_sent == 0


@pytest.mark.filterwarnings("ignore:.*--dtype float32")
def test_hooks_and_rounded_buffers_change_the_rows_and_not_the_recipe(db, tiny):
    """The limits that docs/checkpoints.md states."""
    folder = tiny("llama").folder
    models = {"plain": held(folder, dtype=torch.bfloat16), "rounded": held(folder).to(torch.bfloat16)}
    models["hooked"] = held(folder, dtype=torch.bfloat16)
    models["hooked"].model.layers[0].register_forward_hook(lambda module, args, output: output + 1)
    for run, model in models.items():
        db.ingest(TEXTS, model, run=run)
    for run in ("rounded", "hooked"):
        assert recipe(db, run) == recipe(db, "plain")
        assert not np.array_equal(rows(db, run), rows(db, "plain"))


def test_shards_take_no_plan_of_a_tokenizer_that_has_changed(db, tiny):
    own, tokenizer, texts = tiny("llama"), byte_tokenizer(), [f"{text}<|end|>" for text in TEXTS]
    model = actdb.load_model(own.folder, tokenizer=tokenizer)
    db.ingest(texts, own.folder, tokenizer=tokenizer, part_tokens=40, shard="0/2")
    tokenizer.split_special_tokens = True
    with pytest.raises(actdb.Error, match="was made from other"):
        db.ingest(texts, own.folder, tokenizer=tokenizer, shard="1/2")
    db.remove("base")
    db.ingest(texts, model, run="loaded")  # its tokenizer is as it was at loading, and so fits its id
    assert_rows(rows(db, "loaded"), own.rows(texts))


@pytest.mark.parametrize("name", ["additional_chat_templates/default.jinja", "bpe.codes", "config.json"])
def test_every_file_that_decides_the_tokens_is_in_the_tokenizers_id(name, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama").folder, tmp_path / "copy")
    before = find_tokenizer(None, folder).id
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text('{"model_type": "llama", "tokenizer_class": "GPT2Tokenizer"}')
    assert find_tokenizer(None, folder).id != before
