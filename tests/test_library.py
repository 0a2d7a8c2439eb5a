"""actdb as a Python library: keywords that tools can see, errors in Python's words, and no mark on the process."""

import ast
import dataclasses
import inspect
import pickle
import pydoc
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import actdb
from actdb._util.errors import format_bytes
from actdb._util.settings import shared_by_threads
from actdb.ingest.engines.hf.engine import TorchEngine
from tests import keywords
from tests.released.surface import KEYWORDS
from tests.support.models import assert_rows, ragged

ROOT = Path(__file__).parents[1]


def test_the_typed_keywords_are_those_of_the_options():
    assert keywords.MODULE.read_text() == keywords.source(), "Run: python -m tests.keywords"


@pytest.mark.parametrize("name", KEYWORDS)
def test_help_shows_every_keyword(db, name):
    method = actdb.studies.run if name.startswith("study") else getattr(db, name.split()[0])
    shown, parameters = pydoc.render_doc(method, renderer=pydoc.plaintext), inspect.signature(method).parameters
    for field in dataclasses.fields(KEYWORDS[name]):
        if (name, field.name) == ("sample", "generate"):  # which it refuses
            continue
        assert field.name in parameters
        assert f"{field.name}: " in shown


def test_mypy_checks_keywords_and_knows_the_reports(tmp_path):
    (tmp_path / "use.py").write_text(
        "import actdb, torch\n"
        "db = actdb.open('a')\n"
        "done: actdb.IngestSummary = db.ingest(['a'], 'm', layers=[1], dtype=torch.bfloat16, tag={'a': 1})\n"
        "report: actdb.ProbeReport = db.probe(None, folds=3, C=[0.1, 1])\n"
        "db.ingest(['a'], 'm', layer=1)\n"
        "db.probe(None, folds='three')\n"
    )
    command = [sys.executable, "-m", "mypy", tmp_path / "use.py"]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"use.py:(\d+): error", out) == ["5", "6"], out


def test_a_misspelt_keyword_gets_the_nearest_name(db):
    with pytest.raises(actdb.Error, match="no option 'batch_token'. Try 'batch_tokens'"):
        db.ingest(["a"], "model", batch_token=8)
    with pytest.raises(actdb.Error, match="no option 'standardise'. Try 'standardize'"):
        db.probe(None, standardise=False)


def test_an_error_names_options_as_its_caller_would(db, tiny, cli, tmp_path):
    with pytest.raises(actdb.Error, match="stride= needs window="):
        db.ingest(["a"], tiny().folder, stride=2)
    assert "--stride needs --window" in cli("ingest", db.path, "p.txt", "--model", tiny().folder, "--stride", 2).err


def test_no_message_spells_a_flag_for_itself():
    """Outside the command line and its explorer, flags come from `spelling`. The help texts are shown in both places."""
    found = []
    for path in (
        path for folder in ("actdb", "ingest", "probes", "query", "store") for path in (ROOT / folder).rglob("*.py")
    ):
        if {"cli", "explorer"} & {*path.parts} or path.name == "spelling.py":
            continue
        tree = ast.parse(path.read_text())
        calls = [
            node for node in ast.walk(tree) if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "either"
        ]
        allowed = {id(node) for call in calls for node in ast.walk(call.args[1])}
        texts = [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and id(node) not in allowed]
        found += [f"{path}:{node.lineno}" for node in texts if re.search(r"(^|[\s(])--[a-zC]", str(node.value))]
    assert found == []


def test_the_process_is_left_as_it_was(tiny, tmp_path):
    """In a process of its own, since the first imports are what tempts one to pause the collector."""
    (tmp_path / "p.csv").write_text("text,label\n" + "".join(f"a{i},{i % 2}\n" for i in range(20)))
    code = f"""
import csv, gc, logging, os, random
def refuse(*args):
    raise SystemExit("the collector was changed")
import actdb
gc.disable = gc.freeze = gc.unfreeze = refuse
def state():
    return os.environ.get("HOME"), csv.field_size_limit(), logging.root.level, logging.root.handlers[:], random.getstate()
before, db = state(), actdb.open("store")
db.ingest("p.csv", {str(tiny().folder)!r}, tokens="last", progress=False)
import torch, transformers
db.probe(None, folds=2)
db.sql("SELECT max(dot(act, act)) FROM activations").fetchall()
print([a == b for a, b in zip(state(), before)].count(False), transformers.utils.logging.get_verbosity(), torch.backends.cuda.cudnn_sdp_enabled())
gc.disable = lambda: None  # Python calls it as it ends
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, text=True, capture_output=True)
    assert done.stdout == "0 30 True\n", done.stderr[-2000:]


def test_a_setting_is_put_back_by_the_last_thread_to_leave():
    setting = ["theirs"]

    @shared_by_threads
    @contextmanager
    def ours():
        usual, setting[0] = setting[0], "ours"
        yield
        setting[0] = usual

    first, second = ours(), ours()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert setting == ["ours"]
    second.__exit__(None, None, None)
    assert setting == ["theirs"]


def test_threads_take_turns_with_a_loaded_model(db, tiny):
    model, ready = actdb.load_model(tiny("llama").folder), threading.Barrier(3)

    def ingest(seed):
        ready.wait()
        db.ingest(ragged(30, seed), model, run=str(seed), layers=2, batch_tokens=16, progress=False)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(ingest, range(3)))
    for seed in range(3):
        assert_rows(db.select(f"run = '{seed}'").numpy(), tiny("llama").rows(ragged(30, seed)))


def test_what_an_engine_is_told_holds_no_transformers_object(db, tiny, monkeypatch):
    real, sent = TorchEngine.load, []
    monkeypatch.setattr(TorchEngine, "load", lambda engine, *args: sent.append(args) or real(engine, *args))
    db.ingest(["a"], tiny().folder, generate=1)
    db.ingest(["a"], tiny().model, tokenizer=tiny().tokenizer, run="held")
    (setup, source), (held_setup, _) = sent
    assert b"transformers" not in pickle.dumps([setup, source, held_setup])


@pytest.mark.parametrize(
    ("n_bytes", "shown"),
    [(999, "999 B"), (999_400, "999 kB"), (999_700, "1 MB"), (999.7e9, "1.0 TB"), (1234, "1.23 kB")],
)
def test_sizes_in_words(n_bytes, shown):
    assert format_bytes(n_bytes) == shown


def test_closing_lets_go_of_mapped_files_and_ends_all_use(db):
    def is_mapped():
        return str(db.path) in Path("/proc/self/maps").read_text()

    with db:
        db.import_activations(np.eye(3), run="a")
        db.select().numpy()
        assert is_mapped()
    assert not is_mapped()
    for use in (db.verify, lambda: db.remove("a"), lambda: db.import_activations(np.eye(3), run="b"), db.select):
        with pytest.raises(actdb.Error, match="closed"):
            use()
