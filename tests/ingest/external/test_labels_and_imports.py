"""Labels added after ingest, and activations brought from elsewhere."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from numpy.testing import assert_array_equal

import actdb

X = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def ingested(tmp_path_factory, tiny):
    db = actdb.open(tmp_path_factory.mktemp("two runs"))
    for tokens in ("all", "last"):
        db.ingest({"text": ["ab", "c"], "label": [0, 1]}, tiny().folder, run=tokens, tokens=tokens, layers=0)
    return db.path


@pytest.fixture
def two_runs(ingested, tmp_path):
    return actdb.open(shutil.copytree(ingested, tmp_path / "store"))


def values(db, name, run="all"):
    return db.select(f"run = '{run}'").metadata(name)[name].to_pylist()


def test_prompt_labels_are_added_and_corrected(two_runs, tmp_path, cli):
    db, pinned = two_runs, two_runs.select("run = 'all'")
    (tmp_path / "labels.csv").write_text("Prompt_ID;LABEL;topic\n0;0.5;x\n")
    assert cli("annotate", db.path, tmp_path / "labels.csv").status == 0
    assert (values(db, "label"), values(db, "topic", "last")) == ([0.5, 0.5, 1], ["x", None])
    db.annotate({"prompt_id": [0], "label": [None]})
    assert db.sql("SELECT label, topic FROM prompts ORDER BY prompt_id").fetchall() == [(None, "x"), (1, None)]
    assert pinned.metadata("label")["label"].to_pylist() == [0, 0, 1]
    assert db.verify() == []


def test_token_labels_reach_every_run_with_those_tokens(two_runs, tiny):
    db = two_runs
    db.annotate(
        db.sql("SELECT prompt_id, pos, token = 'b' AS is_b, 7 AS label FROM tokens WHERE run = 'all' AND prompt_id = 0")
    )
    assert (values(db, "is_b"), values(db, "is_b", "last")) == ([False, True, None], [True, None])
    assert values(db, "label") == [7, 7, 1]
    db.ingest({"text": ["ab", "c"], "label": [0, 1]}, tiny("llama", True).folder, run="bos", layers=0)
    assert values(db, "is_b", "bos") == [None] * 5


def test_labels_stay_with_their_dataset(two_runs):
    two_runs.import_activations(X, run="other")
    two_runs.import_activations(-X, run="unrelated")
    with pytest.raises(actdb.Error, match="Use run= to say"):
        two_runs.annotate({"prompt_id": [0], "label": [5]})
    two_runs.annotate({"prompt_id": [0], "label": [5]}, run="other")
    assert (values(two_runs, "label"), values(two_runs, "label", "other")[:2]) == ([0, 0, 1], [5, None])
    assert values(two_runs, "label", "unrelated") == [None] * 6


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"id": [0], "x": [1]}, "no column 'prompt_id'"),
        ({"prompt_id": [0]}, "Add a column"),
        ({"prompt_id": [2], "x": [1]}, "nothing at {'prompt_id': 2}"),
        ({"prompt_id": [1], "pos": [1], "x": [1]}, "nothing at {'prompt_id': 1, 'pos': 1}"),
        ({"prompt_id": [0, 0], "x": [1, 2]}, "more than once"),
        ({"prompt_id": [0.5], "x": [1]}, "whole numbers"),
        ({"prompt_id": [0], "label": ["yes"]}, "holds integer values, and these labels are text"),
    ],
)
def test_bad_labels_change_nothing(two_runs, labels, message):
    with pytest.raises(actdb.Error, match=message):
        two_runs.annotate(labels)
    assert not list((two_runs.path / "annotations").iterdir())


@pytest.mark.parametrize("form", ["npy", "safetensors", "tensor", "float64", "fortran", "batches", "layers in batches"])
def test_every_form_of_import(db, tmp_path, form):
    np.save(tmp_path / "x.npy", X)
    safetensors.torch.save_file({"anything": torch.tensor(X)}, tmp_path / "x.safetensors")
    vectors = {
        "tensor": torch.tensor(X, requires_grad=True),
        "float64": X.astype(">f8"),
        "fortran": np.asfortranarray(X),
        "batches": iter([X[:1], X[:0], torch.tensor(X[1:])]),
        "layers in batches": ({3: piece} for piece in np.split(X, 2)),
    }.get(form, tmp_path / f"x.{form}")
    db.import_activations(vectors, {"label": range(6)}, run="all", layer=3, site="mlp_out")
    assert_array_equal(db.select("layer = 3 AND site = 'mlp_out'").numpy(), X)
    assert values(db, "label") == values(db, "prompt_id") == list(range(6))


@pytest.mark.filterwarnings("ignore:The name of column")
@pytest.mark.parametrize("name", ["Prompt Id", "promptID", "prompt-id"])
def test_a_misspelt_prompt_id_gets_a_notice(db, name):
    with pytest.warns(actdb.Notice, match=f"column '{name}' says which rows share one"):
        db.import_activations(np.eye(3), {name: [0, 0, 1]}, run="base")


def test_importing_tokens(db, tmp_path, cli):
    np.save(tmp_path / "x.npy", X[:3])
    (tmp_path / "m.csv").write_text("prompt_id,pos,text,token,label,tag\n4,0,12,1,1,a\n4,2,12,2,1,b\n9,0,3,3,0,c\n")
    command = ("import", db.path, tmp_path / "x.npy", "--metadata", tmp_path / "m.csv", "--run", "all")
    assert "is complete" in cli(*command).out
    assert "already complete" in cli(*command).out
    found = db.sql("SELECT prompt_id, pos, text, token, label, tag FROM activations ORDER BY row").fetchall()
    assert found == [(4, 0, "12", "1", 1, "a"), (4, 2, "12", "2", 1, "b"), (9, 0, "3", "3", 0, "c")]
    with pytest.raises(actdb.Error, match="other values"):
        db.import_activations(X[3:], tmp_path / "m.csv", run="all")


@pytest.mark.parametrize(
    ("vectors", "metadata", "message"),
    [
        (X, {"label": [1]}, "6 vectors and 1 lines"),
        (X[None], None, r"shape \[1, 6, 4\]"),
        (X.astype(int), None, "Give floats"),
        (X[:0], None, "no vectors"),
        ([X, X[:, :2]], None, "Batch 1 has"),
        ({0: X, 1: X[:2]}, None, "The layers have 6, 2 rows"),
        (X[:2], {"prompt_id": [1, 0]}, "Row 1 .* out of order"),
        (np.array([[1], [np.nan]]), None, "row 1, holds NaN"),
        ("acts.pt", None, "never loads pickles"),
        ("absent.npy", None, "Cannot read absent.npy"),
    ],
)
def test_bad_imports_leave_no_run(db, vectors, metadata, message):
    with pytest.raises(actdb.Error, match=message):
        db.import_activations(vectors, metadata, run="base")
    assert db.sql("FROM runs").fetchall() == []
