"""A store from a stranger, and input past the limits."""

import contextlib
import copy
import gzip
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import actdb
from actdb.store.contents import runs
from tests.support.faults import unchecked_record, watching

ROWS = np.ones((4, 3), np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::actdb.Notice")


@pytest.fixture(scope="module")
def world(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("hostile")
    db = actdb.open(root / "clean")
    db.ingest({"text": ["ab", "c"], "answer": [" a", " b"]}, tiny().folder, layers=0, score="answer", tag="size=1")
    db.annotate({"prompt_id": [0], "pos": [0], "note": ["n"]})
    (root / "outside").mkdir()
    (root / "outside/secret.parquet").write_text("secret")
    return root


def attacks(root):
    sql = f"; COPY (SELECT 1) TO '{root}/outside/ran.csv'; --"
    return [
        f"x'{sql}",
        f'x"{sql}',
        "../../../outside/secret.parquet",
        "../../outside",
        f"{root}/outside",
        "*",
        "a\0b",
        "\ud800",
    ]


def places(value, path=()):
    yield path
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from places(inner, (*path, key))


@contextlib.contextmanager
def kept_inside(root):
    touched = []
    with watching(lambda path, changes: touched.append(path)):
        yield
    assert [path for path in touched if "outside" in path] == []
    assert [path.name for path in (root / "outside").iterdir()] == ["secret.parquet"]


@settings(max_examples=150)
@given(data=st.data())
def test_any_change_to_a_record_gives_a_result_or_an_error_in_words(world, data):
    shutil.rmtree(world / "store", ignore_errors=True)
    store = shutil.copytree(world / "clean", world / "store")
    path = data.draw(
        st.sampled_from(sorted([*store.glob("*/*/*.json"), *store.glob("runs/*/commits/*")], key=lambda p: p.name))
    )
    record = [unchecked_record(path)]
    *parents, key = (0, *data.draw(st.sampled_from(list(places(record[0])))))
    value = data.draw(
        st.sampled_from([*attacks(world), None, True, -1, 0, 7, 10**9, 2**39, 10**30, 1.5, [], {}, [[1]], "", "run"])
    )
    owner = record
    for parent in parents:
        owner = owner[parent]
    if isinstance(owner, dict) and isinstance(value, str) and data.draw(st.booleans()):
        owner[value] = owner.pop(key)
    else:
        owner[key] = copy.deepcopy(value)
    path.write_text(json.dumps(record[0]))
    db = actdb.open(store)
    uses = [
        *(lambda view=view: db.sql(f"FROM {view}").fetchall() for view in ("runs", "tokens", "scores")),
        lambda: db.sql("SELECT *, norm(act), vec(act) FROM activations").fetchall(),
        lambda: db.verify(repair=True),
        lambda: db.remove("base"),
    ]
    with kept_inside(world):
        for use in uses:
            with contextlib.suppress(actdb.Error):
                use()


@pytest.mark.parametrize("which", range(6))
def test_names_stay_text(world, db, which):
    name = attacks(world)[which]
    with kept_inside(world):
        db.import_activations(ROWS, {name: [0, 1, 0, 1]}, run=name)
        db.annotate({"prompt_id": [0], f"{name}!": [5]}, run=name)
        (line, *_) = db.select().metadata().to_pylist()
        assert (line["run"], line[name], line[f"{name}!"]) == (name, 0, 5)
        db.remove(name)


def test_remove_leaves_a_strangers_files(db):
    db.import_activations(ROWS, run="base")
    (db.path / "datasets/notes.txt").write_text("mine")
    db.remove("base")
    assert (db.path / "datasets/notes.txt").exists()


def test_the_limit_on_runs(db, monkeypatch):
    monkeypatch.setattr(runs, "MAX_RUNS", 1)
    db.import_activations(ROWS, run="a")
    with pytest.raises(actdb.Error, match="2 runs, and a store holds 1"):
        db.import_activations(ROWS, run="b")
    assert db.import_activations(ROWS, run="a").complete


_CAPPED = """
import resource, sys
from pathlib import Path
import actdb
from actdb.ingest.prompts.dataset import stage_prompts
from actdb.ingest.options import PromptOptions

held = int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (held + (3 << 29),) * 2)
for path in map(Path, sys.argv[1:]):
    try:
        stage_prompts(path, PromptOptions(), (), path.parent, None)
    except actdb.Error as error:
        print(error)
"""


def test_input_past_the_limits_is_refused_under_a_cap_on_memory(tmp_path):
    endless = gzip.compress(b"a" * (1 << 24)) * 512  # 8 GB on one line
    files = {
        **{f"line.{kind}.gz": (endless, "over the limit of 33,554,432 characters") for kind in ("txt", "csv", "jsonl")},
        "wide.csv": (",".join(["text", *map(str, range(200_000))]).encode(), "the limit is 1,000"),
        "wide.jsonl": (
            "\n".join(json.dumps({"text": "a", str(i): 1}) for i in range(50_000)).encode(),
            "the limit is 1,000",
        ),
        "deep.jsonl": (b"[" * 100_000, "recursion"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    result = subprocess.run(
        [sys.executable, "-c", _CAPPED, *(tmp_path / name for name in files)],
        capture_output=True,
        text=True,
        check=True,
    )
    for line, (_, message) in zip(result.stdout.splitlines(), files.values(), strict=True):
        assert message in line
