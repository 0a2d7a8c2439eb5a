"""Removing a run frees its disk space, and stops its writers with the right error."""

import fcntl
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import actdb
from actdb.store.backends.opening import open_store
from actdb.store.contents.writer import Writer
from actdb.store.format import maps
from actdb.store.format.arrays import value_arrays
from tests.support.data import add_run
from tests.support.faults import watching
from tests.support.models import ragged

ROWS = np.random.default_rng(0).normal(size=(900, 16)).astype(np.float32)
REMOVED = "Run 'base' was removed while it was being written."
needs_proc = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists a process's maps")


def mapped_files(folder):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if f"{folder}/" in line]


def first_array(db):
    store = open_store(db.path)
    run = store.contents().run("base")
    return value_arrays(run, store.folder(run))[0]


@needs_proc
def test_release_lets_go_of_one_stores_maps_and_held_arrays_stay_valid(tmp_path):
    db, neighbour = actdb.open(tmp_path / "store"), actdb.open(tmp_path / "store2")
    for each in (db, neighbour):
        add_run(each, "base", ROWS)
        each.select().numpy()
    held = first_array(db).chunk(0, np.arange(3))
    assert len(mapped_files(db.path)) > 1
    open_store(db.path).release()
    assert len(mapped_files(db.path)) == 1
    np.testing.assert_array_equal(held, ROWS[: len(held)])
    del held
    assert mapped_files(db.path) == []
    assert mapped_files(neighbour.path)
    np.testing.assert_array_equal(db.select().numpy(), ROWS)


@needs_proc
def test_removing_a_run_lets_go_of_its_maps(db):
    add_run(db, "base", ROWS)
    add_run(db, "other", ROWS)
    db.select().numpy()
    db.sql("SELECT sum(norm(act)), sum(dim(act, 0)) FROM activations").fetchall()
    n_maps = len(mapped_files(db.path))
    db.remove("base")
    assert 0 < len(mapped_files(db.path)) == n_maps // 2
    assert not [line for line in mapped_files(db.path) if "(deleted)" in line]


@needs_proc
def test_repair_lets_go_of_what_it_drops(db):
    add_run(db, "base", ROWS)
    db.select().numpy()
    with Path(first_array(db).chunk_path(0)).open("r+b") as file:
        file.write(b"????")
    with pytest.warns(actdb.Notice, match="were dropped"):
        db.verify(repair=True)
    assert mapped_files(db.path) == []


def test_a_file_that_is_mapped_during_a_release_is_not_kept():
    cache, made = maps.MapCache(), []

    def map_file():
        cache.release("/store")
        made.append(maps.MappedChunk(None, ROWS, 1))
        return made[-1]

    for _ in range(2):
        cache.find("/store/chunk", 1, map_file)
    assert len(made) == 2


def test_threads_read_while_maps_are_evicted_and_released(db, monkeypatch):
    monkeypatch.setattr(maps, "_MAX_MAPS", 3)
    add_run(db, "base", ROWS)
    array, store = first_array(db), open_store(db.path)

    def read(number):
        if number % 5 == 0:
            store.release()
        pieces = [array.fetch(chunk, offsets)[offsets] for chunk, _, offsets in array.by_chunk(np.arange(len(ROWS)))]
        return np.array_equal(np.vstack(pieces), ROWS)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(read, range(200)))


def is_locked(db):
    descriptor = os.open(db.path / ".lock", os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def copy_with_a_removal(source, target, step):
    """Remove the run just before that file operation, of those at which a removal could. Returns the error, if any."""
    steps, is_busy = itertools.count(), threading.Lock()

    def see(path, changes):
        # The operations of this function itself, and of the removal, do not count.
        if path.startswith(str(target.path)) and is_busy.acquire(blocking=False):
            try:
                is_unfinished = any(target.path.glob("runs/*")) and not any(target.path.glob("runs/*/manifest.json"))
                if is_unfinished and not is_locked(target) and next(steps) == step:
                    target.remove("base")
            finally:
                is_busy.release()

    try:
        with watching(see):
            source.copy_to(target.path, progress=False)
    except actdb.Error as error:
        return str(error)
    return None


def test_a_removal_at_every_step_of_committing_and_sealing(db, tiny, tmp_path):
    """A copy uses the same writer as an ingest, and needs no model."""
    db.ingest({"text": ragged(6), "a": ["."] * 6}, tiny().folder, layers=2, score="a", part_tokens=40)
    assert db.sql("SELECT n_parts > 1 FROM runs").fetchall() == [(True,)]
    for step in itertools.count():
        target = actdb.open(tmp_path / str(step))
        error = copy_with_a_removal(db, target, step)
        if any(target.path.glob("runs/*/manifest.json")):
            break
        assert error == REMOVED, step
        left = {path.name for path in target.path.rglob("*")}
        assert left <= {"actdb.json", ".lock", "runs", "datasets", "plans", "annotations", "vectors"}, step
    assert (error, step > 10) == (None, True)


def test_a_removal_is_named_when_the_maker_of_rows_fails_first(db):
    add_run(db, "base", ROWS)
    store = open_store(db.path)
    run = store.contents().run("base")
    with pytest.raises(ZeroDivisionError), Writer(store, run):
        raise ZeroDivisionError
    with pytest.raises(actdb.Error, match=REMOVED), Writer(store, run):
        db.remove("base")
        (db.path / "plans" / run.plan / "rows.parquet").read_bytes()
