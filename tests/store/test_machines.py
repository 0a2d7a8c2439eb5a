"""Machines unlike a laptop: a job's share of a node, few descriptors, network file systems, and kills."""

import errno
import fcntl
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import zarr

import actdb
from actdb._util import machine
from actdb._util.scratch import Scratch
from actdb.store import local
from actdb.store.backends.opening import open_store
from actdb.store.format import maps, records
from actdb.store.format.parts import Block
from tests.support.data import add_run

ROWS = np.random.default_rng(0).normal(size=(170, 4)).astype(np.float32)


@pytest.mark.parametrize(("megabytes", "n_bytes"), [("1000", 1e9), ("0", None), ("9999999", None)])
def test_the_budget_is_the_jobs(monkeypatch, megabytes, n_bytes):
    monkeypatch.setattr(machine, "_duckdb_default", machine._duckdb_default.__wrapped__)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", megabytes)
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    assert machine.usable_memory() == pytest.approx(n_bytes or physical, rel=0.05)


def test_the_cores_are_the_jobs(monkeypatch):
    monkeypatch.setattr(machine, "_duckdb_default", machine._duckdb_default.__wrapped__)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    for cpu_set, expected in (({0, 5}, 2), (set(range(8)), 3)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid, cpu_set=cpu_set: cpu_set)
        assert machine.usable_cores() == expected


def test_a_file_system_without_locks_is_read_and_not_written(db, monkeypatch):
    add_run(db, "r", {0: ROWS})

    def flock(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(actdb.Error, match="its file system has no locks"):
        db.save_vector("v", ROWS[0])
    np.testing.assert_array_equal(actdb.open(db.path).select().numpy(), ROWS)


def test_the_first_commit_stands_though_nfs_remembers_its_absence(db, monkeypatch):
    add_run(db, "r", {0: ROWS})
    store = open_store(db.path)
    monkeypatch.setattr(Path, "is_file", lambda path, real=Path.is_file: path.parent.name != "commits" and real(path))
    part = store.start_part(store.contents().run("r"), 0)
    part.append(0, Block([-ROWS], np.ones((170, 1), np.float32)))
    part.close()
    np.testing.assert_array_equal(db.select().numpy(), ROWS)


def test_macos_is_asked_to_flush_the_drive(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: commands.append(command))
    with local.replacing_file(tmp_path / "file") as temporary:
        temporary.write_text("x")
    assert commands == [51, 51]  # the file, and then its name


def test_a_users_zarr_settings_do_not_reach_the_store(db):
    with zarr.config.set({"default_zarr_format": 2}):
        add_run(db, "r", {0: ROWS})
    assert not list(db.path.rglob(".z*"))
    (group,) = db.path.glob("runs/*/acts.zarr")
    assert zarr.open_group(group, mode="r").metadata.zarr_format == 3


def test_more_chunks_than_descriptors(db, monkeypatch):
    monkeypatch.setattr(records, "_CHUNK_BYTES", 16)
    db.import_activations({0: ROWS}, run="r")
    assert len(list(db.path.glob("runs/*/acts.zarr/*/0/c/*"))) == 170
    maps.open_maps.release()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    n_open = len(os.listdir("/dev/fd"))  # noqa: PTH208
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(128, 2 * n_open + 20), limits[1]))
        np.testing.assert_array_equal(db.select().numpy(), ROWS)
        maps.open_maps.release()
        monkeypatch.setattr(maps, "_most_maps", lambda: 1000)  # as if the user's program held the rest
        resource.setrlimit(resource.RLIMIT_NOFILE, (n_open + 60, limits[1]))
        with pytest.raises(actdb.Error, match=r"too many files are open. Raise the limit with ulimit -n\.$"):
            db.select().numpy()
        assert db.verify() == []
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


_IN_A_CONTAINER = """
import numba.core.caching, numpy as np
numba.core.caching.CacheImpl._locator_classes = []  # as where no folder can be written
from actdb.query.scan.native import copy_rows
from actdb.query.scan.widening import for_numba

values = np.arange(1 << 16).astype(np.uint16).view(np.float16)[None]
out, expected = np.empty(values.shape, np.float32), values.astype(np.float32)
copy_rows(for_numba(values), np.arange(1), np.arange(1), out)
np.testing.assert_array_equal(out, expected)
np.testing.assert_array_equal(np.signbit(out), np.signbit(expected))
"""


def test_every_float16_on_a_plain_cpu_with_nowhere_to_cache():
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    result = subprocess.run([sys.executable, "-c", _IN_A_CONTAINER], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_jobs_files_are_cleared_and_a_living_ones_are_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def leftovers_after_the_next_job():
        with Scratch(), local.replacing_file(tmp_path / "out") as temporary:
            temporary.write_text("whole")
        return [path for path in tmp_path.rglob("*") if path.is_file() and path.read_text() == "half"]

    child = os.fork()
    if not child:
        try:
            with Scratch() as folder, local.replacing_file(tmp_path / "out") as temporary:
                for path in (folder / "file", temporary):
                    path.write_text("half")
                os.kill(os.getpid(), signal.SIGSTOP)
        finally:
            os._exit(1)
    try:
        os.waitpid(child, os.WUNTRACED)
        assert len(leftovers_after_the_next_job()) == 2
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "a machine that cannot tell")
        assert len(leftovers_after_the_next_job()) == 2
    leftovers_after_the_next_job()
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_sealing_clears_what_another_machines_writer_left(db):
    db.save_vector("v", ROWS[0])
    (db.path / "vectors" / ".elsewhere-1-0.tmp").write_text("half")
    add_run(db, "r", {0: ROWS})
    assert not list(db.path.rglob("*.tmp"))
