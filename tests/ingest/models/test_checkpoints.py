"""Many checkpoints in one call: lists, a Trainer's folder, hub revisions, adapters, and job files."""

import json
import os
import subprocess
import sys

import numpy as np
import peft
import pytest
import safetensors.torch
import transformers

import actdb
from actdb.ingest.engines.hf.engine import TorchEngine
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.staging import drafts
from tests.support.hub import serving
from tests.support.models import Tiny, adapter, assert_rows, build, byte_tokenizer, lora, ragged, reloaded

TEXTS = ragged(6)


def stored(db, run, layer=2):
    return db.select(f"run = '{run}' AND layer = {layer}").numpy()


def counting(monkeypatch, owner, name):
    real, calls = getattr(owner, name), []
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Checkpoints at steps 5, 10 and 15, which sort otherwise by name."""
    out = tmp_path_factory.mktemp("trained") / "out"
    ids = byte_tokenizer()("a cab. a cab.")["input_ids"]
    arguments = transformers.TrainingArguments(
        out,
        max_steps=15,
        save_steps=5,
        learning_rate=3e-3,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        save_only_model=True,
    )
    transformers.Trainer(build("llama"), arguments, train_dataset=[{"input_ids": ids, "labels": ids}] * 8).train()
    byte_tokenizer().save_pretrained(out)
    return out


def test_a_trainers_folder_is_a_timeline(db, trained, tiny, monkeypatch, tmp_path):
    plans = counting(monkeypatch, drafts, "stage_plan")
    prompts = {"text": [*TEXTS, "a cab"], "answer": ["."] * 7}
    db.ingest(prompts, tiny("llama").folder, tag={"step": 0, "seed": 1}, score="answer")
    summary = db.ingest(
        ({k: v[i] for k, v in prompts.items()} for i in range(7)), trained, tag="seed=2,method=full", score="answer"
    )
    assert summary.runs == ("out/checkpoint-5", "out/checkpoint-10", "out/checkpoint-15")
    assert len(plans) == 2
    for run in summary.runs:
        model = reloaded(tiny("llama"), transformers.AutoModelForCausalLM.from_pretrained(trained.parent / run))
        assert_rows(stored(db, run), model.rows(prompts["text"]))
    expected = [(0, 1, None), (5, 2, "full"), (10, 2, "full"), (15, 2, "full")]
    for view in ("runs", "activations"):
        assert db.sql(f"SELECT DISTINCT step, seed, method FROM {view} ORDER BY step").fetchall() == expected
    report = db.compare("base", where="layer = 2", by="seed")
    assert report.table.select(["step", "seed"]).to_pylist() == [{"step": step, "seed": 2} for step in (5, 10, 15)]
    assert np.all(np.diff(report.table["relative_distance"]) > 0)
    assert [axes.get_xlabel() for axes in report.plot(tmp_path / "curve.png").axes] == ["step"] * 5


def test_names(db, trained, cli, tmp_path):
    with pytest.raises(actdb.Error, match=r"3 runs would be named 'x'.*\{checkpoint\}"):
        db.ingest(TEXTS, trained, run="x")
    with pytest.raises(actdb.Error, match="needs a seed"):
        db.ingest(TEXTS, trained, run="{seed}")
    (tmp_path / "p.txt").write_text("ab\n")
    models = [word for step in (10, 5) for word in ("--model", trained / f"checkpoint-{step}")]
    result = cli(
        "ingest",
        db.path,
        tmp_path / "p.txt",
        *models,
        "--run",
        "{kind}{step}",
        "--tag",
        "kind=s",
        "--edit",
        "zero:heads=0.0",
        "--edit",
        "zero:heads=1.1",
    )
    assert result.out == "Runs 's10', 's5' are complete: 2 prompts in all.\n"
    assert db.sql("SELECT DISTINCT edit FROM runs").fetchall() == [("zero:heads=0.0 zero:heads=1.1",)]


def test_a_final_model_beside_its_checkpoints(db, tmp_path):
    for seed, name in enumerate(["out", "out/checkpoint-3"]):
        Tiny(build("gpt2", seed), tmp_path / name)
    assert db.ingest(TEXTS, tmp_path / "out", dry_run=True).runs == ("out/checkpoint-3", "out")
    assert db.ingest(TEXTS, tmp_path / "out", run="tuned", dry_run=True).runs == ("tuned",)


def test_a_mistake_in_the_last_model_stops_the_job_at_once(db, tiny, tmp_path):
    small = Tiny(build("gpt2", n_layer=1), tmp_path / "small")
    with pytest.raises(actdb.Error, match="no layer 2"):
        db.ingest(TEXTS, [tiny().folder, small.folder], layers=2)
    assert not db.path.exists()


def test_equal_weights_are_pointed_out(db, tiny, tmp_path):
    with pytest.warns(actdb.Notice, match="Checkpoint twin has the same weights as gpt2"):
        db.ingest(TEXTS, [tiny().folder, Tiny(build("gpt2"), tmp_path / "twin").folder])


def test_tags_are_labels(db, tiny):
    db.ingest({"text": ["a"], "label": [1]}, tiny().folder, tag=["rate=1e-4", "code=007", "rank=2"])
    assert (
        db.ingest(
            {"text": ["a"], "label": [1]}, tiny().folder, tag={"rate": 0.5, "rank": 2}, dry_run=True
        ).n_parts_to_do
        == 0
    )
    db.ingest(["b"], tiny().folder, run="b", tag={"Rate": 1, "code": "it's"})
    assert db.sql("SELECT DISTINCT rate, code, rank FROM activations ORDER BY 1").fetchall() == [
        (1e-4, "007", 2),
        (1.0, "it's", None),
    ]
    for tag, message in {
        "label=1": "column of prompts",
        "layer=1": "built-in",
        "rate=high": "one type",
        "rate": "no value",
        "step=x": "whole number",
    }.items():
        with pytest.raises(actdb.Error, match=message):
            db.ingest(["c"], tiny().folder, run="c", tag=tag)
    with pytest.warns(actdb.Notice, match="shown as 'rank_number'"):
        db.ingest({"text": ["d"], "rank": [9]}, tiny().folder, run="d")
    assert db.sql("SELECT DISTINCT rank, rank_number FROM activations WHERE run = 'd'").fetchall() == [(None, 9)]


def test_hub_revisions(db, tmp_path):
    models = {f"step{step}": Tiny(build("gpt2", step), tmp_path / str(step)) for step in (1000, 2000)}
    (tmp_path / "p.json").write_text(json.dumps(TEXTS))
    code = """
import sys, actdb
db = actdb.open(sys.argv[1])
db.ingest(sys.argv[2], ["org/tiny@step1000", "org/tiny@step2000"])
try:
    db.ingest(sys.argv[2], "org/tiny@step3")
except actdb.Error as error:
    print(error)
"""
    with serving("org/tiny", {name: model.folder for name, model in models.items()}) as url:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")} | {
            "HF_ENDPOINT": url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        result = subprocess.run(
            [sys.executable, "-c", code, db.path, tmp_path / "p.json"], env=environment, capture_output=True, text=True
        )
    assert "Check the name, the revision" in result.stdout, result.stderr
    assert db.sql("SELECT step FROM runs ORDER BY run").fetchall() == [(1000,), (2000,)]
    for name, model in models.items():
        assert_rows(stored(db, f"org/tiny@{name}"), model.rows(TEXTS))


def test_adapters_share_one_loaded_base(db, tiny, tmp_path, monkeypatch):
    base = tiny("llama")
    ia3 = peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])
    one, two, three = (
        adapter(base, tmp_path / name, config, seed, body)
        for seed, (name, config, body) in enumerate(
            [
                ("one", lora(), False),
                ("two", lora(task_type=None, layers_to_transform=None), True),
                ("three", ia3, False),
            ]
        )
    )
    again = Tiny(base.model, tmp_path / "again")
    loads = counting(monkeypatch, Checkpoint, "load")
    with pytest.warns(actdb.Notice, match="again has the same weights"):
        db.ingest({"text": TEXTS, "a": ["."] * 6}, [m.folder for m in (base, one, two, three, again)], score="a")
    assert len(loads) == 1
    for model in (one, two, three):
        assert_rows(stored(db, model.folder.name), model.rows(TEXTS))
        assert db.sql("SELECT logprob FROM scores WHERE run = ? AND prompt_id = 0", [model.folder.name]).fetchall() == [
            (pytest.approx(model.score(TEXTS[0], "."), abs=1e-4),)
        ]
    np.testing.assert_array_equal(stored(db, "one", 0), stored(db, base.folder.name, 0))
    assert np.abs(stored(db, "one", 1) - stored(db, base.folder.name, 1)).max() > 0.1
    np.testing.assert_array_equal(stored(db, "again"), stored(db, base.folder.name))


@pytest.mark.filterwarnings("ignore:.*PiSSA", "ignore:.*bias")
@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["input_layernorm"]}, {"bias": "all"}, {"init_lora_weights": "pissa"}]
)
def test_an_adapter_that_changes_its_base_leaves_no_trace(db, tmp_path, options):
    base = Tiny(build("llama", attention_bias=True), tmp_path / "base")
    tuned = adapter(base, tmp_path / "tuned", lora(**options))
    db.ingest(TEXTS, [tuned.folder, base.folder])
    assert_rows(stored(db, "tuned"), tuned.rows(TEXTS))
    assert_rows(stored(db, "base"), base.rows(TEXTS))


def test_an_adapter_that_does_not_fit_is_refused(db, tiny, tmp_path):
    folder = adapter(tiny("llama"), tmp_path / "a", lora()).folder
    db.ingest(TEXTS, folder, run="good")
    path, settings = folder / "adapter_model.safetensors", json.loads((folder / "adapter_config.json").read_text())

    def configure(**changes):
        (folder / "adapter_config.json").write_text(json.dumps(settings | changes))

    for changes, message in [
        ({"lora_alpha": 99}, "other weights"),
        ({"base_model_name_or_path": "/nowhere/at/all"}, "base_model="),
        ({"peft_type": "PREFIX_TUNING"}, "Merge it"),
    ]:
        configure(**changes)
        with pytest.raises(actdb.Error, match=message):
            db.ingest(TEXTS, folder, run="good")
    configure(base_model_name_or_path=None)
    assert db.ingest(TEXTS, folder, run="good", base_model=tiny("llama").folder).n_parts_to_do == 0
    configure()
    weights = {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}
    for changed, message in [
        ({k.replace("self_attn", "attn"): v for k, v in weights.items()}, "fit no module"),
        (dict(list(weights.items())[1:]), "has no weights"),
    ]:
        safetensors.torch.save_file(changed, path)
        with pytest.raises(actdb.Error, match=message):
            db.ingest(TEXTS, folder)


JOB = """
layers = 2
sites = ["resid_post", "attn_heads"]
tag = { seed = 1 }
checkpoints = ["a", { model = "b", tag = { method = "other" } }]
datasets = ["one.txt", { prompts = "two.csv", text_column = "q", tokens = "last" }]

[edits]
none = []
mean = "mean:heads=2.1:from={checkpoint}/{dataset}/none"
"""


def test_a_job_file_resumes_as_a_whole(db, tmp_path, monkeypatch, cli):
    folder = tmp_path / "[job]"
    models = {name: Tiny(build("gpt2", seed), folder / name) for seed, name in enumerate("ab")}
    (folder / "one.txt").write_text("abc\nb\n")
    (folder / "two.csv").write_text("q\ncab\n")
    (folder / "job.toml").write_text(JOB, encoding="utf-8-sig", newline="\r\n")
    assert "8 of 8 parts" in cli("job", db.path, folder / "job.toml", "--dry-run").out
    real, calls = TorchEngine.start, []
    monkeypatch.setattr(
        TorchEngine, "start", lambda *args: calls.append(1) or (1 / 0 if len(calls) == 6 else real(*args))
    )
    loads = counting(monkeypatch, Checkpoint, "load")
    with pytest.raises(ZeroDivisionError):
        db.run_job(folder / "job.toml")
    summary = db.run_job(folder / "job.toml")
    assert summary.runs == tuple(
        f"{model}/{data}/{edit}" for model in "ab" for data in ("one", "two") for edit in ("none", "mean")
    )
    assert (summary.n_parts_to_do, len(loads)) == (3, 3)
    assert db.sql("SELECT DISTINCT checkpoint, seed, method FROM runs ORDER BY 1").fetchall() == [
        ("a", 1, None),
        ("b", 1, "other"),
    ]
    heads = db.select("run = 'b/one/mean' AND site = 'attn_heads'").numpy()[:, 8:16]
    assert_rows(heads, np.tile(models["b"].rows(["abc", "b"], "attn_heads").mean(0)[8:16], (4, 1)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("checkpoints = [", "not TOML"),
        ("datasets = ['p.txt']", "checkpoints is missing"),
        ("checkpoints = ['m']\ndatasets = ['p.txt']\nedits = ['zero']", r"\[edits\]"),
        ("checkpoints = ['m']\ndatasets = ['p.txt']\nlayer = 1", "no option 'layer'"),
        ("checkpoints = ['m']\ndatasets = [1]", "A dataset is 1"),
        ("checkpoints = [{tag = 'a=1'}]\ndatasets = ['p.txt']", "Give 'model'"),
    ],
)
def test_a_bad_job_file(db, tmp_path, text, message):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(actdb.Error, match=message):
        db.run_job(tmp_path / "job.toml")


def test_a_job_files_models_lie_beside_it(db, tmp_path, monkeypatch):
    meant, _ = (Tiny(build("gpt2", seed), tmp_path / name) for seed, name in enumerate(["job/m", "m"]))
    (tmp_path / "job/p.txt").write_text("ab")
    (tmp_path / "job/job.toml").write_text(
        "checkpoints = [{model = ['m']}]\ndatasets = ['p.txt']\ntag = 'a=1.10,b=1234e56,c=2.5e-4'"
    )
    monkeypatch.chdir(tmp_path)
    db.run_job("job/job.toml")
    assert_rows(stored(db, "m/p"), meant.rows(["ab"]))
    assert db.sql("SELECT a, b, c FROM runs").fetchall() == [("1.10", "1234e56", 2.5e-4)]
    meant.folder.rename(tmp_path / "job/moved")
    with pytest.raises(actdb.Error, match="no folder 'm' beside"):
        db.run_job("job/job.toml")
