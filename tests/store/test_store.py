"""Damage is named, crashes lose nothing committed, and processes share a store."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch

import actdb
from actdb.ingest.external import given_runs
from actdb.store.backends.opening import open_store
from actdb.store.files import duckdb_path
from actdb.store.format import parts
from tests.support.faults import unchecked_record
from tests.support.models import assert_rows, ragged

ROWS = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(given_runs, "_PART_BYTES", 10 * 16)


def run_folder(db, run="base"):
    return Path(db.sql("SELECT path FROM runs WHERE run = ?", [run]).fetchall()[0][0])


def chunk(db, number):
    return run_folder(db) / f"acts.zarr/resid_post/0/c/{number}/0"


def test_every_finite_bfloat16_round_trips(db):
    values = torch.arange(1 << 16, dtype=torch.int32).to(torch.uint16).view(torch.bfloat16)
    values = values[values.isfinite()].view(-1, 128)
    db.import_activations(values, run="base")
    assert torch.equal(db.select().torch().view(torch.int32), values.float().view(torch.int32))


@pytest.mark.parametrize(
    ("damage", "message"), [(Path.unlink, "is missing"), (lambda p: os.truncate(p, 50), "has 50 bytes")]
)
def test_a_lost_chunk_is_named(db, small_parts, damage, message):
    db.import_activations(ROWS, run="base")
    db.select().numpy()  # the chunk is mapped by now
    damage(chunk(db, 2))
    for read in (db.select().numpy, db.sql("SELECT sum(dim(act, 0)) FROM activations").fetchall):
        with pytest.raises(actdb.Error, match=f"^Chunk .*c/2/0 of run 'base' {message}"):
            read()
    np.testing.assert_array_equal(db.select("row < 20").numpy(), ROWS[:20])


def test_zeros_are_data(db, small_parts):
    db.import_activations(np.zeros((40, 4), np.float16), run="base")
    assert not db.select().numpy().any()
    assert db.verify() == []


def test_verify_lists_every_fault(db, small_parts, cli):
    db.import_activations(ROWS, run="base")
    db.save_vector("v", ROWS[0])
    assert cli("verify", db.path).status == 0
    shutil.copy(chunk(db, 0), chunk(db, 3))
    chunk(db, 0).unlink()
    os.truncate(chunk(db, 1), 3)
    chunk(db, 2).write_bytes(b"\1" + chunk(db, 2).read_bytes()[1:])
    (run_folder(db) / "norms.zarr/zarr.json").unlink()
    next(db.path.glob("plans/*/rows.parquet")).write_bytes(b"")
    next(db.path.glob("vectors/*")).write_bytes(b"")
    result = cli("verify", db.path)
    expected = ["0/0 of run 'base' is missing", "has 3 bytes", "2/0 of run 'base' was altered", "not the chunk"]
    for fault in [*expected, "zarr.json", "rows.parquet was altered", "save the vector again"]:
        assert fault in result.out
    assert (result.status, len(result.out.splitlines())) == (2, 7)
    assert "base" in cli("ls", db.path).out
    assert "actdb verify" in cli("sql", db.path, "FROM activations").err


def test_a_newer_format_is_refused(db):
    db.import_activations(ROWS, run="base")
    (db.path / "actdb.json").write_text('{"format": 2}')
    with pytest.raises(actdb.Error, match="format 2, newer than format 1.*Upgrade"):
        actdb.open(db.path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"features": ["int8"]}, "needs 'int8'"), ({"plan": "../../x"}, "is damaged"), ({"layout": None}, "is damaged")],
)
def test_only_the_unreadable_run_is_refused(db, change, message):
    db.import_activations(ROWS, run="base")
    db.import_activations(ROWS[:3], run="other")
    path = run_folder(db) / "run.json"
    path.write_text(json.dumps(unchecked_record(path) | change))
    with pytest.warns(actdb.Notice, match=message):
        assert len(db.select()) == 3
    with pytest.raises(actdb.Error, match=message):
        db.import_activations(ROWS, run="base")
    db.remove("base")
    assert db.verify() == []


def test_a_folder_of_other_things_is_not_taken_over(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(actdb.Error, match="not an actdb store"):
        actdb.open(tmp_path)


def test_any_name_and_any_path(tmp_path):
    name, db = '../\'; DROP "x" --', actdb.open(tmp_path / "it's [a]*" / "row=1")
    db.import_activations(ROWS, run=name)
    db.save_vector(name, ROWS[0])
    moved = actdb.open(shutil.move(db.path, db.path.with_name("run=?")))
    found = moved.sql("SELECT run, dot(act, run) FROM activations WHERE row = 0").fetchall()[0]
    assert found == (name, pytest.approx(ROWS[0] @ ROWS[0]))
    assert [path.name for path in tmp_path.iterdir()] == ["it's [a]*"]


def test_duckdb_reads_a_folder_by_itself(tmp_path):
    db = actdb.open(tmp_path / "[a]*")
    db.save_vector("v", ROWS[0])
    path = duckdb_path(next((db.path / "vectors").iterdir()))
    assert open_store(db.path).duckdb_filesystem() is None
    assert duckdb.connect().execute("SELECT name FROM read_parquet(?)", [path]).fetchall() == [("v",)]


def test_remedies_in_python_name_no_command(db):
    db.import_activations(ROWS, run="base")
    with pytest.raises(actdb.Error, match=r"another run=, or remove it with: db.remove\('base'\)"):
        db.import_activations(ROWS + 1, run="base")
    chunk(db, 0).unlink()
    with pytest.raises(actdb.Error, match=r"see: db.verify\(\)"):
        db.select().numpy()


def test_remove_frees_what_no_other_run_uses(db, tiny):
    for run, layer in (("a", 0), ("b", 1)):
        db.ingest(["x", "y"], tiny().folder, run=run, layers=layer)
    db.annotate({"prompt_id": [0], "note": ["n"]})
    with pytest.raises(actdb.Error, match="no run 'c'. Runs: 'a', 'b'"):
        db.remove("a", "c")
    pinned = db.select("run = 'a'")
    db.remove("a")
    with pytest.raises(actdb.Error, match="was removed"):
        pinned.numpy()
    assert db.sql("SELECT run, note FROM activations ORDER BY row").fetchall() == [("b", "n"), ("b", None)]
    db.remove("b")
    assert [path.name for path in db.path.rglob("[!.]*") if path.is_file()] == ["actdb.json"]
    assert len(db.select()) == 0


def test_a_full_disk_keeps_whole_parts_and_selections_stay_pinned(db, small_parts, monkeypatch):
    real = parts.write_chunk

    def failing(path, buffers):
        if path.name == "1-2":
            raise OSError(28, "No space left on device")
        return real(path, buffers)

    with monkeypatch.context() as patch:
        patch.setattr(parts, "write_chunk", failing)
        with pytest.raises(actdb.Error, match="No space left"):
            db.import_activations(ROWS, run="base")
    with pytest.warns(actdb.Notice, match="'base' is incomplete: 2 of 4 parts"):
        pinned = db.select("layer = 0")
    assert db.verify() == []
    assert db.import_activations(ROWS, run="base").n_parts_to_do == 2
    np.testing.assert_array_equal(db.select().numpy(), ROWS)
    np.testing.assert_array_equal(pinned.numpy(), ROWS[:20])


_INGEST = """
import json, os, signal, sys
import actdb
from actdb.store.backends import folder_part
from tests.support.models import ragged

store, model, options, kill_at = sys.argv[1], sys.argv[2], json.loads(sys.argv[3]), sys.argv[4]
real = folder_part.write_record
die = lambda: os.kill(os.getpid(), signal.SIGKILL)
folder_part.write_record = lambda path, value: die() if path.name == kill_at else real(path, value)
actdb.open(store).ingest(ragged(150), model, layers=2, part_tokens=40, **options)
"""


def start_ingest(db, model, kill_at="", **options):
    command = [sys.executable, "-c", _INGEST, db.path, model.folder, json.dumps(options), kill_at]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env={**os.environ, "OMP_NUM_THREADS": "1"})


def test_resuming_after_a_kill(db, tiny):
    """The kill comes when a part's chunks are in place and its commit is not."""
    assert start_ingest(db, tiny(), kill_at="3").wait() == -signal.SIGKILL
    with pytest.warns(actdb.Notice, match="incomplete: 3 of"):
        before = db.select().numpy()
    summary = db.ingest(ragged(150), tiny().folder, layers=2, batch_tokens=9)
    assert summary.n_parts_to_do == summary.n_parts - 3
    np.testing.assert_array_equal(db.select().numpy()[: len(before)], before)
    assert_rows(db.select().numpy(), tiny().rows(ragged(150)))
    assert db.verify() == []
    assert not list(run_folder(db).glob(".part*"))


@pytest.mark.filterwarnings("ignore:.*is incomplete")
def test_three_writers_and_a_reader(db, tiny):
    """Two of the writers make the same run, in batches that round differently."""
    expected = tiny().rows(ragged(150))
    writers = [start_ingest(db, tiny(), run=run, batch_tokens=n) for run, n in (("a", 7), ("a", 50), ("b", 7))]
    seen = set()
    while any(process.poll() is None for process in writers):
        for (run,) in db.sql("SELECT run FROM runs").fetchall():
            size = json.loads((run_folder(db, run) / "run.json").read_text())["layout"]["rows_per_chunk"]
            selection = db.select(f"run = '{run}'")
            rows = selection.metadata("row")["row"].to_numpy()
            assert set(rows) == set(np.flatnonzero(np.isin(np.arange(len(expected)) // size, rows // size)))
            if len(rows):
                assert_rows(selection.numpy(), expected[rows])
                seen.add(len(rows))
    assert [process.returncode for process in writers] == [0, 0, 0]
    assert min(seen) < len(expected)
    assert_rows(db.select().numpy(), np.vstack([expected, expected]))
    assert db.verify() == []
