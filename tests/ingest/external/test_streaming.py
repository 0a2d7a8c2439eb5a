"""Metadata and labels are read a few lines at a time, and where they are cut changes nothing."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import actdb
from actdb.ingest.external import given_runs, spool
from actdb.ingest.prompts import pieces, tables
from actdb.ingest.prompts.dataset import spelt
from actdb.store.backends.opening import open_store
from actdb.store.format import index

RANDOM = np.random.default_rng(0)
PROMPTS = np.sort(RANDOM.integers(12, size=60)) * 3
X = RANDOM.normal(size=(60, 4)).astype(np.float32)
METADATA = pa.table(
    {
        "prompt_id": PROMPTS,
        "text": [f"t{i}" for i in PROMPTS],
        "label": PROMPTS % 2,
        "topic": [[None, "x"][i % 2] for i in PROMPTS],
        "late": [0] * 59 + [1],  # varies only in the last line
    }
)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "BATCH_ROWS", 1)
    monkeypatch.setattr(tables, "LINES_PER_TABLE", 1)


def pairs():
    """Each batch's numbers are in the same memory as the last one's."""
    numbers = np.empty(6, np.int64)
    for start in range(0, 60, 6):
        numbers[:] = PROMPTS[start : start + 6]
        yield X[start : start + 6], METADATA[start : start + 6].to_pydict() | {"prompt_id": numbers}


@pytest.mark.parametrize("form", ["csv", "parquet", "reader", "frames", "pairs"])
def test_every_form_of_metadata_is_the_same_import(db, tmp_path, monkeypatch, form):
    monkeypatch.setattr(pieces, "BATCH_ROWS", 4)
    monkeypatch.setattr(tables, "LINES_PER_TABLE", 7)
    pq.write_table(METADATA, tmp_path / "m.parquet")
    pyarrow.csv.write_csv(METADATA, tmp_path / "m.csv")
    metadata = {
        "reader": METADATA.to_reader(5),
        "frames": (batch.to_pandas() for batch in METADATA.to_batches(9)),
        "pairs": None,
    }.get(form, tmp_path / f"m.{form}")
    db.import_activations(pairs() if form == "pairs" else X, metadata, run="r")
    found = db.select().metadata([*METADATA.column_names, "pos"]).to_pydict()
    assert found.pop("pos") == [int((PROMPTS[:i] == PROMPTS[i]).sum()) for i in range(60)]
    assert found == METADATA.to_pydict()
    np.testing.assert_array_equal(db.select().numpy(), X)
    monkeypatch.undo()
    assert db.import_activations(X, METADATA, run="r").n_parts_to_do == 0
    assert db.verify() == []


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"prompt_id": [0, 2, 1]}, "Row 2 has prompt_id 1"),
        ({"prompt_id": [0, 0, 0], "pos": [0, 1, 1]}, "Row 2 has prompt_id 0 and pos 1"),
        ({"prompt_id": [0, 1, 1], "text": ["a", "b", "c"]}, "'text' differs"),
    ],
)
def test_faults_are_found_across_pieces(db, small_pieces, metadata, message):
    with pytest.raises(actdb.Error, match=message):
        db.import_activations(X[:3], metadata, run="r")


def test_pairs_must_match(db):
    with pytest.raises(actdb.Error, match="Batch 0 has 2 vectors and 1 lines"):
        db.import_activations([(X[:2], {"a": [1]}), (X[:1], {"a": [1, 2]})], run="r")
    with pytest.raises(actdb.Error, match="bring their own metadata"):
        db.import_activations([(X[:1], {"a": [1]})], {"a": [1]}, run="r")


def test_labels_in_pieces(db, small_pieces):
    db.import_activations(X[:4], {"prompt_id": [0, 0, 1, 1]}, run="r")
    db.annotate(pa.table({"prompt_id": [1, 0, 1], "pos": [1, 0, 0], "a": [7, 8, 9]}).to_reader(2))
    assert db.select().metadata("a")["a"].to_pylist() == [8, None, 9, 7]
    with pytest.raises(actdb.Error, match="more than once"):
        db.annotate({"prompt_id": [1, 0, 1], "a": [1, 2, 3]})


@pytest.mark.parametrize("values", [[1, None, -(2**63)], [True, None, False], [None], [0.1, None], ["'", "é"]])
def test_a_datasets_id_spells_values_as_python_does(values):
    assert spelt(pa.chunked_array([values, values])) == f"{repr(values * 2)[1:-1]}, ".encode()


@pytest.mark.filterwarnings("ignore:.*is incomplete")
@pytest.mark.parametrize("group_rows", [index._GROUP_ROWS, 1])
def test_a_released_import_is_recognised_and_resumed(tmp_path, monkeypatch, group_rows):
    """Other row groups give a plan's files other bytes, as another version of PyArrow would."""
    monkeypatch.setattr(index, "_GROUP_ROWS", group_rows)
    db = actdb.open(shutil.copytree(Path(__file__).parents[2] / "released/format1/store", tmp_path / "store"))
    store = open_store(db.path)
    before = store.contents()
    for name in ("manifest.json", "commits/0"):
        (store.folder(before.run("imported")) / name).unlink()
    metadata = {"prompt_id": [0, 0, 1], "pos": [0, 1, 0], "kind": [1, 2, 3]}
    assert db.import_activations(np.eye(3), metadata, run="imported").n_parts_to_do == 1
    assert store.contents() == before
    with pytest.raises(actdb.Error, match="other columns"):
        db.import_activations(np.eye(3), metadata | {"kind": [1, 2, 4]}, run="imported")


def test_a_spool_frees_only_rows_that_are_stored(db, monkeypatch):
    monkeypatch.setattr(spool, "_FREED_BYTES", 1 << 16)
    monkeypatch.setattr(given_runs, "_PART_BYTES", 100_000)
    rows = RANDOM.normal(size=(300, 256)).astype(np.float32)
    db.import_activations(iter(np.split(rows, 3)), run="r")
    np.testing.assert_array_equal(db.select().numpy(), rows)
