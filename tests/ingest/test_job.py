"""Refusals, recipes and resuming."""

import json
import shutil
import threading
import time
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

import actdb
from actdb.ingest.engines.hf.engine import TorchEngine
from actdb.ingest.models import fingerprint
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.staging import preloading
from actdb.store.format import parts
from tests.support.models import assert_rows, build, byte_tokenizer, ragged, save


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(preloading, "_DELAY_SECONDS", 600)  # or a busy machine would begin to load ahead
    monkeypatch.setattr(Checkpoint, "load", lambda *args: pytest.fail("the model was loaded"))


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", ""], {}, "item 1 of the list is empty"),
        ([], {}, "no prompts"),
        ({"prompt": ["a"]}, {}, "no column 'text'.*'prompt'.*text_column="),
        ("just some words", {}, "No file matches"),
        (["a"], {"layers": 99}, "no layer 99.*layers 0-2"),
        (["a"], {"layers": "2-1"}, "'2-1' names no layer"),
        (["a"], {"sites": "resid_end"}, "no site 'resid_end'.*resid_post"),
        (["a"], {"tokens": "middle"}, "tokens cannot be 'middle'"),
        (["abcd", "a"], {"tokens": [2]}, "Prompt 1 has 1 tokens, so it has no position 2"),
        (["a"], {"dtype": "int8"}, "dtype cannot be 'int8'"),
        (["a"], {"device": "cuda:9"}, "no device 'cuda:9'"),
        (["a"], {"part_tokens": 0}, "part_tokens cannot be 0"),
        (["a"], {"layer": 1}, "no option 'layer'"),
        (["a"], {"run": ""}, "cannot be named"),
        (["a", "b" * 20], {"max_tokens": 8}, r"Prompt 1 \('b+'\) has 20 tokens, and the limit is 8.*truncate=True"),
        (["b" * 129], {}, "limit is 128"),
        (["b" * (5 << 20)], {}, "characters, and the limit"),
    ],
)
def test_mistakes_are_refused_before_any_work(db, tiny, no_weights, prompts, options, message):
    with pytest.raises(actdb.Error, match=message):
        db.ingest(prompts, tiny().folder, **options)
    assert not db.path.exists()


def test_an_unknown_model(db, tmp_path):
    with pytest.raises(actdb.Error, match="is not a folder"):
        db.ingest(["a"], tmp_path / "nowhere")
    with pytest.raises(actdb.Error, match="no config.json"):
        db.ingest(["a"], tmp_path)


@pytest.mark.parametrize(
    ("lost", "message"), [("tokenizer*", "no tokenizer files"), ("*.safetensors", "no model.safetensors")]
)
def test_a_folder_that_lacks_files(db, tiny, tmp_path, lost, message):
    folder = shutil.copytree(tiny().folder, tmp_path / "model")
    for path in folder.glob(lost):
        path.unlink()
    with pytest.raises(actdb.Error, match=message):
        db.ingest(["a"], folder)


def test_missing_weights_are_not_made_up(db, tiny, tmp_path):
    path = shutil.copytree(tiny().folder, tmp_path / "model") / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file({k: v for k, v in tensors.items() if "h.1.mlp" not in k}, path)
    with pytest.raises(actdb.Error, match="no weights for 'transformer.h.1.mlp"):
        db.ingest(["a"], path.parent)


def test_too_little_disk(db, tiny, no_weights, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(actdb.Error, match="needs .* of disk space.*1 kB free"):
        db.ingest(ragged(5), tiny().folder)


def test_a_dry_run_foretells_the_run(db, tiny, request):
    texts, options = ragged(200), {"sites": "resid_post,mlp_hidden", "part_tokens": 700}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "load", None)
        planned = db.ingest(texts, tiny().folder, dry_run=True, **options)
    assert not db.path.exists()
    db.ingest(texts, tiny().folder, **options)
    assert planned.n_rows * planned.n_arrays == len(db.select()) == 6 * len("".join(texts))
    assert planned.n_bytes == pytest.approx(sum(p.stat().st_size for p in db.path.rglob("*") if p.is_file()), rel=0.02)


def test_truncation_is_flagged(db, tiny):
    with pytest.warns(actdb.Notice, match="1 prompts were cut to 8"):
        db.ingest(["abc", "d" * 20], tiny().folder, layers=2, tokens="last", max_tokens=8, truncate=True)
    found = db.sql("SELECT pos, n_tokens, truncated, text FROM activations ORDER BY row").fetchall()
    assert found == [(2, 3, False, "abc"), (7, 20, True, "d" * 20)]
    assert_rows(db.select().numpy()[1:], tiny().solo("d" * 8)[-1:])


def test_the_same_command_again_does_nothing(db, tiny, request):
    db.ingest(ragged(5), tiny().folder, dtype="bfloat16", store_dtype="float32")
    before = {path: path.stat().st_mtime_ns for path in db.path.rglob("*")}
    request.getfixturevalue("no_weights")
    assert db.ingest(ragged(5), tiny().folder, batch_tokens=7, part_tokens=9).n_parts_to_do == 0
    assert {path: path.stat().st_mtime_ns for path in db.path.rglob("*")} == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": [0]}, r"other layers \(\[0, 1, 2\], now \[0\]\)"),
        ({"sites": "mlp_out"}, "other sites"),
        ({"tokens": "last"}, r"other tokens \(all, now last\)"),
        ({"dtype": "bfloat16"}, r"other dtype \(float32, now bfloat16\)"),
        ({"prompts": ["a", "c"]}, "other token ids"),
    ],
)
def test_a_changed_recipe_is_named(db, tiny, change, message):
    db.ingest(["a", "b"], tiny().folder)
    with pytest.raises(actdb.Error, match=f"(?s){message}.*db.remove.."):
        db.ingest(**{"prompts": ["a", "b"], "model": tiny().folder, **change})


@pytest.mark.parametrize("change", ["weights", "config", "token ids"])
def test_a_folder_that_was_overwritten(db, tmp_path, monkeypatch, change):
    folder = save(build("llama"), tmp_path / "model")
    monkeypatch.setattr(
        fingerprint, "time", SimpleNamespace(time=lambda: time.time() + 60)
    )  # so that hashes are cached
    db.ingest(["a"], folder)
    if change == "weights":
        save(build("llama", seed=1), folder)
    elif change == "config":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**config, "rms_norm_eps": 0.1}))
    else:
        byte_tokenizer(bos=True).save_pretrained(folder)
    with pytest.raises(actdb.Error, match=f"made from (an)?other (model )?{change}"):
        db.ingest(["a"], folder)


def test_the_fingerprint_ignores_sharding(tmp_path):
    model = build("llama")
    folders = save(model, tmp_path / "whole"), save(model, tmp_path / "sharded", max_shard_size="20KB")
    assert len(list(folders[1].glob("*.safetensors"))) > 1
    with torch.no_grad():
        model.model.norm.weight[0] += 1e-6
    prints = [Checkpoint.find(folder).fingerprint() for folder in (*folders, save(model, tmp_path / "nudged"))]
    assert prints[0] == prints[1] != prints[2]


def test_new_labels_need_no_model(db, tiny, request):
    db.ingest({"text": ["a", "b"], "label": [0, 0]}, tiny().folder, layers=0)
    request.getfixturevalue("no_weights")
    with pytest.warns(actdb.Notice, match="keeps its vectors"):
        db.ingest({"text": ["a", "b"], "label": [0, 1]}, tiny().folder, layers=0)
    db.annotate({"prompt_id": [0], "note": ["kept"]})
    with pytest.raises(actdb.Error, match="has labels added since"):
        db.ingest({"text": ["a", "b"], "label": [0, 0]}, tiny().folder, layers=0)
    assert db.sql("SELECT label, note FROM activations ORDER BY row").fetchall() == [(0, "kept"), (1, None)]


@pytest.mark.parametrize("n_prompts", [40, 400])
def test_a_slow_disk_holds_the_model_back(db, tiny, monkeypatch, n_prompts):
    """However many prompts there are, only a few blocks wait in memory, and each byte is written once."""
    real_chunk, real_start = parts.write_chunk, TorchEngine.start
    state, lock = SimpleNamespace(computed=0, written=0, most=0, n_bytes=0), threading.Lock()

    def slow(path, buffers):
        time.sleep(0.01)
        with lock:
            state.written += sum(len(buffer) for buffer in buffers[:-1]) / 2  # values, then norms
            state.n_bytes += sum(buffer.nbytes for buffer in buffers)
        return real_chunk(path, buffers)

    def start(self, window, advance):
        with lock:
            state.computed += window.work.n_rows
            state.most = max(state.most, state.computed - state.written)
        return real_start(self, window, advance)

    monkeypatch.setattr(parts, "write_chunk", slow)
    monkeypatch.setattr(TorchEngine, "start", start)
    db.ingest([f"{i:010}" for i in range(n_prompts)], tiny().folder, layers=0, part_tokens=50)
    assert 50 < state.most <= 3 * 50
    assert state.n_bytes == n_prompts * 10 * (32 + 1) * 4


def test_progress_gives_a_rate_and_the_time_left(db, tiny, capsys):
    db.ingest(ragged(5), tiny().folder, run="[bold]x")
    captured = capsys.readouterr()
    assert "[bold]x: 100%" in captured.err
    assert "tokens/s, 0:00:00 left" in captured.err
    assert not captured.out
