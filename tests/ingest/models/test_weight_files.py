"""Weights as trainers and vendors save them: loaded to transformers' values, or refused by name."""

import json
import os
import shutil
from contextlib import contextmanager
from unittest import mock

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers

import actdb
from actdb.ingest.engines.vllm.support import check_weights
from actdb.ingest.models import hub
from actdb.ingest.models.checkpoint import Checkpoint
from tests.support.hub import serving
from tests.support.models import adapter, assert_rows, build, lora, ragged, reloaded, save

TEXTS = ragged(4)


def rewritten(model, folder, change=dict, names=("model.safetensors",), **config):
    """A copy with changed tensors and config, in the files of those names."""
    shutil.copytree(model.folder, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = change(safetensors.torch.load((model.folder / "model.safetensors").read_bytes()))
    places = {key: names[i % len(names)] for i, key in enumerate(tensors)}
    for name in names:
        write = torch.save if name.endswith(".bin") else safetensors.torch.save_file
        write({key: tensor for key, tensor in tensors.items() if places[key] == name}, folder / name)
    if len(names) > 1:
        index = "pytorch_model.bin" if names[0].endswith(".bin") else "model.safetensors"
        (folder / f"{index}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def load(folder, head=True):
    return Checkpoint.find(folder).load(torch.float32, head)


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def adding(*names, value=1.0):
    return lambda tensors: tensors | {name: torch.full((32,), value) for name in names}


@pytest.mark.parametrize(
    "names", [["pytorch_model.bin"], ["a.bin", "b.bin"], ["layers-0.safetensors", "x.safetensors"]]
)
def test_other_files_hold_the_same_checkpoint(tiny, tmp_path, names):
    folder = rewritten(tiny("llama"), tmp_path / "m", names=names)
    assert_same_weights(load(folder), tiny("llama").model)
    assert Checkpoint.find(folder).fingerprint() == Checkpoint.find(tiny("llama").folder).fingerprint()
    (folder / names[-1]).unlink()
    with pytest.raises(actdb.Error, match=names[-1]):
        load(folder)


def test_the_file_that_a_config_names_is_the_one_fingerprinted(tiny, tmp_path):
    def double(tensors):
        return {key: 2 * tensor for key, tensor in tensors.items()}

    folder = rewritten(
        tiny("llama"), tmp_path / "m", double, ["own.safetensors"], transformers_weights="own.safetensors"
    )
    shutil.copy(tiny("llama").folder / "model.safetensors", folder)
    assert load(folder).model.norm.weight[0] == 2
    assert Checkpoint.find(folder).fingerprint() != Checkpoint.find(tiny("llama").folder).fingerprint()


def test_a_pickle_runs_nothing(db, tiny, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = rewritten(tiny(), tmp_path / "m", lambda tensors: tensors | {"x": Trap()}, ["pytorch_model.bin"])
    with pytest.raises(actdb.Error, match="holds more than tensors"):
        db.ingest(TEXTS, folder)
    assert not (tmp_path / "ran").exists()
    for content in (b"", b"junk", b"PK\x03\x04 cut short"):
        (folder / "pytorch_model.bin").write_bytes(content)
        with pytest.raises(actdb.Error, match="pytorch_model.bin"):
            load(folder)


@pytest.mark.parametrize(
    "rename",
    [lambda key: f"module._orig_mod.{key}", lambda key: key.replace(".mlp.", "._orig_mod.mlp.")],
    ids=["outside", "within"],
)
def test_a_wrappers_prefix_is_taken_off(db, tiny, tmp_path, rename):
    model = tiny("llama")
    folder = rewritten(model, tmp_path / "m", lambda own: {rename(k): v for k, v in own.items()}, ["pytorch_model.bin"])
    assert_same_weights(load(folder), model.model)
    db.ingest(TEXTS, folder, layers=2)
    assert_rows(db.select().numpy(), model.rows(TEXTS))


@pytest.mark.parametrize("head", [True, False])
@pytest.mark.parametrize(
    "name", ["model.layers.1.self_attn.q_proj.bias", "model.layers.0.self_attn.q_norm.weight", "model.norm.bias"]
)
def test_a_weight_with_no_place_is_refused(tiny, tmp_path, name, head):
    folder = rewritten(tiny("llama"), tmp_path / "m", adding(name))
    with pytest.raises(actdb.Error, match=f"gives no place: '.*{name.removeprefix('model.')}'"):
        load(folder, head)
    with pytest.raises(actdb.Error, match="gives no place"):
        check_weights(Checkpoint.find(folder))


def test_what_bears_on_no_row_is_left_in_silence(tiny, tmp_path):
    leftovers = adding(
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.3.eh_proj.weight",
        "mtp.fc.weight",
        "model.vision_tower.blocks.0.fc.weight",
        "model.mm_projector.0.weight",
        "v_head.summary.weight",
        "score.weight",
        "model.pooler.dense.weight",
    )
    zeros = adding("model.layers.0.mlp.up_proj.bias", value=0.0)
    folder = rewritten(tiny("llama"), tmp_path / "m", lambda own: zeros(leftovers(own)), num_nextn_predict_layers=1)
    assert_same_weights(load(folder), tiny("llama").model)
    assert_same_weights(load(folder, head=False), tiny("llama").model.model)
    check_weights(Checkpoint.find(folder))


def test_blocks_that_the_config_cuts_off_get_a_notice(tiny, tmp_path):
    with pytest.warns(actdb.Notice, match=r"runs without 'model\.layers\.2\."):
        load(rewritten(tiny("llama"), tmp_path / "m", num_hidden_layers=2))


def in_fp8(tensors, scale_name="_scale_inv"):
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        scale = tensors[key].abs().max().reshape(1, 1) / 448
        tensors |= {key: (tensors[key] / scale).to(torch.float8_e4m3fn), key + scale_name: scale}
    return tensors


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (in_fp8, None, "weight_scale_inv"),
        (in_fp8, {"quant_method": "modelopt"}, "float8_e4m3fn, and transformers has no quantiser for 'modelopt'"),
        (lambda own: {key: value.to(torch.int8) for key, value in own.items()}, None, "int8, and its config names no"),
        (dict, {"quant_method": "aqlm"}, "a package for that is missing.*aqlm"),
    ],
)
def test_quantised_weights_need_their_quantiser(tiny, tmp_path, change, config, message):
    settings = {"quantization_config": config} if config else {}
    with pytest.raises(actdb.Error, match=message):
        load(rewritten(tiny("llama"), tmp_path / "m", change, **settings))


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, transformers does not widen these weights")
def test_an_fp8_checkpoint_gives_the_rows_of_transformers_and_is_named(db, tiny, tmp_path):
    base, config = tiny("llama"), {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = rewritten(base, tmp_path / "m", in_fp8, quantization_config=config)
    model = reloaded(base, transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    db.ingest(TEXTS, folder, layers=2)
    assert_rows(db.select().numpy(), model.rows(TEXTS))
    assert_rows(db.select().numpy(), base.rows(TEXTS), 0.5)
    assert db.ingest(TEXTS, actdb.load_model(folder), layers=2).n_parts_to_do == 0
    assert json.loads(next(db.path.glob("runs/*/run.json")).read_text())["recipe"]["quantization"] == "fp8"
    # A run that an earlier release made lacks the key, and is still the same run.
    with mock.patch("actdb.ingest.running.recipe_of", _without_quantization(actdb.ingest.running.recipe_of)):
        db.ingest(TEXTS, folder, layers=2, run="old")
    assert db.ingest(TEXTS, folder, layers=2, run="old").n_parts_to_do == 0


def _without_quantization(recipe_of):
    return lambda *args: {key: value for key, value in recipe_of(*args).items() if key != "quantization"}


YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("family", "settings", "context"),
    [
        ("roberta", {"max_position_embeddings": 514}, 512),
        ("xlm-roberta", {"max_position_embeddings": 514, "pad_token_id": 0}, 513),
        ("mpnet", {"max_position_embeddings": 514}, 512),
        ("bert", {}, 512),
        ("mpt", {"max_seq_len": 99}, 99),
        ("xlnet", {"n_layer": 1}, None),
        ("bloom", {}, None),
        ("qwen2", {"max_position_embeddings": 100, "rope_parameters": YARN}, 400),
        (
            "qwen2",
            {"max_position_embeddings": 100, "rope_parameters": YARN | {"original_max_position_embeddings": 25}},
            100,
        ),
        ("qwen2", {"max_position_embeddings": 100, "rope_parameters": YARN | {"rope_type": "dynamic"}}, 100),
    ],
)
def test_the_context(tmp_path, family, settings, context):
    transformers.AutoConfig.for_model(family, **{"num_hidden_layers": 1} | settings).save_pretrained(tmp_path)
    assert Checkpoint.find(tmp_path).context == context


@contextmanager
def on_the_hub(revisions, cache):
    with serving("org/tiny", revisions) as url, pytest.MonkeyPatch.context() as patch:
        real = huggingface_hub.snapshot_download
        patch.setattr(
            huggingface_hub,
            "snapshot_download",
            lambda *args, **options: real(*args, endpoint=url, cache_dir=cache, token=False, **options),
        )
        yield patch


def test_the_hub_gives_just_the_weights_that_are_loaded(tiny, tmp_path):
    model, shards = tiny("llama"), ["layers-[0].safetensors", "outside.safetensors"]
    revisions = {
        "odd": rewritten(model, tmp_path / "odd", names=shards),
        "old": rewritten(model, tmp_path / "old", names=["pytorch_model.bin"]),
    }
    shutil.copy(tmp_path / "old/pytorch_model.bin", tmp_path / "odd")
    with on_the_hub(revisions, tmp_path / "cache"):
        for revision, names in (("odd", shards), ("old", ["pytorch_model.bin"])):
            assert_same_weights(load(f"org/tiny@{revision}"), model.model)
            folder = Checkpoint.find(f"org/tiny@{revision}").files.folder
            assert sorted(path.name for path in folder.iterdir() if path.suffix in (".bin", ".safetensors")) == names


def test_what_transformers_cached_is_enough_offline(tmp_path):
    model = build("llama")
    model.save_pretrained(tmp_path / "m")
    (tmp_path / "m/eval_results.json").write_text("{}")
    with on_the_hub({"main": tmp_path / "m"}, tmp_path / "cache") as patch:
        huggingface_hub.snapshot_download("org/tiny", allow_patterns=["config.json", "model.safetensors"])
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert_same_weights(load("org/tiny"), model)
        assert not (hub.Files.find("org/tiny", weights=False).folder / "eval_results.json").exists()


def test_what_would_load_to_other_values_is_refused_by_name(tiny, tmp_path):
    up = "model.layers.0.mlp.up_proj.weight"
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    cases = [
        ("gpt_oss", lambda own: {k: v.to(torch.int8) if k.endswith("gate_up_proj") else v for k, v in own.items()}, {}, "gate_up_proj.* in int8"),
        ("llama", lambda own: {k: v for k, v in in_fp8(own).items() if k != f"{up}_scale_inv"}, fp8, f"no scales for '{up}'"),
        ("llama", lambda own: own | {up: own[up].to(torch.float8_e4m3fn), f"scales.{up}": torch.ones(1)}, {}, "no place: 'scales"),
        ("llama", dict, {"intermediate_size": 7}, r"down_proj.weight' as \[32, \d+\], and its config says \[32, 7\]"),
        ("llama", lambda own: own | {f"{up}_scale": 2.0}, {"names": ["pytorch_model.bin"]}, "no tensors under .*_scale"),
        ("llama", lambda own: {"state_dict": own}, {"names": ["pytorch_model.bin"]}, "no tensors under 'state_dict'"),
    ]  # fmt: skip
    for i, (family, change, config, message) in enumerate(cases):
        with pytest.raises(actdb.Error, match=message):
            load(rewritten(tiny(family), tmp_path / str(i), change, **config))


def test_a_whole_model_beside_an_adapter_gets_a_notice(tiny, tmp_path):
    folder = adapter(tiny("llama"), tmp_path / "both", lora()).folder
    save(build("llama", seed=5), folder)
    with pytest.warns(actdb.Notice, match="holds a whole model beside its adapter"):
        assert Checkpoint.find(folder).files.folder == tiny("llama").folder
    assert Checkpoint.find(folder, folder).files.folder == folder
