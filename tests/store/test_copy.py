"""`actdb cp` between folders. The tests in `cluster/` copy to and from a bucket."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import actdb
from actdb.store.backends import folder_part
from actdb.store.contents.measures import MEASURES, save_measures
from tests.support.data import add_run, assert_same_store
from tests.support.models import ragged

ROWS = np.random.default_rng(0).normal(size=(900, 16)).astype(np.float32)


def test_a_copy_is_whole_and_resumes(db, tiny, tmp_path, monkeypatch, cli):
    prompts = {"text": ragged(9), "a": ["."] * 9}
    add_run(db, "base", ROWS, {"label": np.arange(900) % 2})
    db.ingest(prompts, tiny().folder, run="scored", score="a", generate=2, part_tokens=40, tag="seed=1")
    db.sweep(prompts, tiny().folder, score="a", layers=2)
    for value in (7, 8):
        db.annotate({"prompt_id": [0], "label": [value]}, run="base")
    db.save_vector("v", ROWS[0])
    twin, real = actdb.open(tmp_path / "twin"), folder_part.write_record
    with monkeypatch.context() as patch:
        patch.setattr(folder_part, "write_record", lambda path, value: 1 / 0 if path.name == "1" else real(path, value))
        with pytest.raises(ZeroDivisionError):
            db.copy_to(twin.path)
    with pytest.warns(actdb.Notice, match="incomplete: 1 of 3"):
        twin.select()
    for _ in range(2):
        assert cli("cp", db.path, twin.path).status == 0
    assert_same_store(twin, db, tolerance=0)
    assert len(list(twin.path.glob("annotations/*"))) == 2


def test_a_copy_can_convert(db, tiny, tmp_path, monkeypatch, cli):
    add_run(db, "base", ROWS, {"label": np.arange(900) % 2})
    db.ingest({"text": ragged(3), "a": ["."] * 3}, tiny().folder, run="scored", layers=0, score="a")
    pq.write_table(pa.Table.from_pylist([{"name": "m", "value": 1.0}], MEASURES), tmp_path / "m.parquet")
    save_measures(db._store, db._store.contents().run("base"), "m", tmp_path / "m.parquet")
    twin, real = actdb.open(tmp_path / "twin"), folder_part.write_record
    with monkeypatch.context() as patch:
        patch.setattr(folder_part, "write_record", lambda path, one: 1 / 0 if path.name == "1" else real(path, one))
        with pytest.raises(ZeroDivisionError):
            db.copy_to(twin.path, store_dtype="int8")
    for other in (None, "float16"):  # must not finish that run with other rows
        with pytest.raises(actdb.Error, match="other store_dtype"):
            db.copy_to(twin.path, store_dtype=other)
    assert cli("cp", db.path, twin.path, "--store-dtype", "int8").status == 0
    assert twin.verify() == []
    for view in ("scores", "measures"):
        assert twin.sql(f"FROM {view}").fetchall() == db.sql(f"FROM {view}").fetchall() != []

    add_run(db, "direct", ROWS, store_dtype="int8")
    ours, theirs = twin.select("run = 'base'"), db.select("run = 'direct'")
    assert (ours.numpy() == theirs.numpy()).all()
    assert ours.metadata("norm(act)") == theirs.metadata("norm(act)")
    back = actdb.open(tmp_path / "back")
    twin.copy_to(back.path, "base", store_dtype="float32")
    assert (back.select().numpy() == theirs.numpy()).all()
    run = back._store.contents().run("base")
    assert (run.recipe["store_dtype"], run.recipe["converted_from"]) == ("float32", ["float32", "int8"])
    assert run.id != db._store.contents().run("base").id

    add_run(db, "huge", np.float32([[1], [1e9]]))
    for dtype, message in [("float16", r"row 1, holds 1e\+09, which is too large"), ("int4", "cannot be 'int4'")]:
        with pytest.raises(actdb.Error, match=message):
            db.copy_to(back.path, "huge", store_dtype=dtype)


def test_copying_into_a_store_with_other_things(db, tmp_path):
    other = actdb.open(tmp_path / "other")
    add_run(db, "base", ROWS[:2], {"label": [1, 2]})
    add_run(db, "clash", ROWS[:3])
    db.annotate({"prompt_id": [0], "label": [9]}, run="base")
    add_run(other, "clash", ROWS[:4], {"label": list("abcd")})
    with pytest.raises(actdb.Error, match="has a run 'clash' that was made from other values"):
        db.copy_to(other.path)
    with pytest.warns(actdb.Notice, match="shown as 'label_number'"):
        assert db.copy_to(other.path, "base") == ["base"]
    assert other.sql("SELECT label, label_number FROM activations WHERE run = 'base' ORDER BY row").fetchall() == [
        (None, 9),
        (None, 2),
    ]
    with pytest.raises(actdb.Error, match="both the source and the destination"):
        db.copy_to(db.path)


def test_damage_is_not_copied(db, tmp_path):
    add_run(db, "base", ROWS)
    path = next(db.path.glob("runs/*/acts.zarr/*/0/c/6/0"))
    path.write_bytes(b"\1" + path.read_bytes()[1:])
    with pytest.raises(actdb.Error, match="c/6/0 of run 'base' was altered"):
        db.copy_to(tmp_path / "twin")
    assert actdb.open(tmp_path / "twin").verify() == []
