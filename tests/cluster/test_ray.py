"""Two Ray nodes on loopback make the store that one process does, whatever is killed on the way."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import actdb
from actdb._util.cluster import connected
from actdb.probes.solvers import examples
from actdb.query.reduce import tasks
from tests.support.data import assert_same_store
from tests.support.models import Tiny, assert_rows, build, ragged

PROMPTS = {"text": ragged(120), "a": ["."] * 120, "label": [0, 1, 2] * 40}
OPTIONS = {"layers": "1-2", "score": "a", "part_tokens": 70, "edit": "zero:heads=1.0:positions=-1"}
_INGEST = "; actdb.open(sys.argv[1]).ingest(**json.loads(sys.argv[2]))"


@contextlib.contextmanager
def no_metadata_look_up():
    """Ray's head asks cloud metadata services where it is, unless its home has this file."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, {"HOME": home}):
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield


@pytest.fixture(scope="module")
def cluster():
    node = {"num_cpus": 1, "object_store_memory": 100 << 20}
    with no_metadata_look_up():
        nodes = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **node})
        try:
            nodes.add_node(**node)
            yield nodes
        finally:
            nodes.shutdown()


@pytest.fixture(scope="module")
def alone(tmp_path_factory, tiny):
    db = actdb.open(tmp_path_factory.mktemp("alone"))
    db.ingest(PROMPTS, tiny().folder, **OPTIONS)
    return db


def start(url, model, times=1, **options):
    arguments = json.dumps({"prompts": PROMPTS, "model": str(model.folder), **OPTIONS, **options})
    return subprocess.Popen([sys.executable, "-c", "import actdb, json, sys" + _INGEST * times, str(url), arguments])


def at_commit(s3, number, act):
    """Act once, while that commit is on its way. Meanwhile the server also fails now and then."""
    commits, requests, acted = [], [], threading.Event()

    def fault(method, path):
        requests.append(path)
        if method == "PUT" and "/commits/" in path:
            commits.append(path)
            if len(commits) == number:
                act()
                acted.set()
                return 500
        return 503 if len(requests) % 25 == 0 else None

    s3.fault = fault
    return acted


def test_shards_that_start_at_once(s3, alone, tiny, db):
    for store in (db, actdb.open(s3.new_url())):
        shards = [start(store.path, tiny(), shard=f"{i}/2") for i in range(2)]
        assert [shard.wait() for shard in shards] == [0, 0]
        assert_same_store(store, alone)


def test_a_local_cluster_is_started(db, alone, tiny, tmp_path):
    """With Ray's own defaults, as a user has them, and twice in one process."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(tmp_path)
    }
    with mock.patch.dict(os.environ, environment, clear=True):
        driver = start(db.path, tiny(), times=2, ray="local", workers=1)
    assert driver.wait(200) == 0
    assert_same_store(db, alone)
    with pytest.raises(actdb.Error, match="Cannot join Ray at 'nonsense'"):
        db.ingest(["a"], tiny().folder, run="x", ray="nonsense")


_WATCHED_CALL = """
import faulthandler, logging, os, resource, signal, sys
import ray, psutil
from actdb._util.cluster import connected

def state():
    logger = logging.getLogger("ray")
    return (dict(os.environ), logger.level, [handler.formatter for handler in logger.handlers], os.getpgrp(),
            signal.getsignal(signal.SIGTERM), resource.getrlimit(resource.RLIMIT_NOFILE), faulthandler.is_enabled())

resource.setrlimit(resource.RLIMIT_NOFILE, (1000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
written, before = [], state()
sys.addaudithook(lambda event, args: written.append(args[0]) if event == "os.putenv" else None)
with connected("local"):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == os.environ["HOME"]
    children = psutil.Process().children(recursive=True)
    (reporter,) = [child for child in children if any(word.endswith("/dashboard.py") for word in child.cmdline())]
    assert reporter.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
    home = reporter.environ()["HOME"]
    assert os.path.exists(home + "/ray_bootstrap_config.yaml")
    ours = {os.getpid(), *(child.pid for child in children)}
    hosts = {c.laddr.ip for c in psutil.net_connections("tcp") if c.pid in ours and c.status == "LISTEN"}
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, hosts
assert b"HOME" not in written
assert not os.path.exists(home)
assert state() == before
assert not psutil.Process().children()
"""


def test_a_local_cluster_stays_on_loopback_and_leaves_the_process_as_it_was(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment["HOME"] = str(tmp_path)
    result = subprocess.run([sys.executable, "-c", _WATCHED_CALL], env=environment, capture_output=True, timeout=200)
    assert result.returncode == 0, result.stderr.decode()


def test_a_local_head_that_fails_says_why(tmp_path, monkeypatch):
    (tmp_path / "ray.py").write_text("raise OSError('no room')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(actdb.Error, match=r"head did not start \(OSError: no room\)"), connected("local"):
        pass


def test_a_killed_driver_and_then_killed_workers(s3, cluster, alone, tiny):
    db = actdb.open(s3.new_url())
    killed = at_commit(s3, 4, lambda: driver.kill())
    driver = start(db.path, tiny(), ray=cluster.address)
    assert driver.wait(200) == -signal.SIGKILL
    assert killed.wait(5)
    assert db.sql("SELECT n_parts_done BETWEEN 2 AND n_parts - 12 FROM runs").fetchall() == [(True,)]

    def kill_workers():
        for actor in ray._private.state.actors(actor_state_name="ALIVE").values():
            os.kill(actor["Pid"], signal.SIGKILL)

    with ray.init(cluster.address, logging_level="error"):
        killed = at_commit(s3, 4, kill_workers)
        assert db.ingest(PROMPTS, tiny().folder, ray=cluster.address, **OPTIONS).complete
        assert killed.is_set()
        assert any(actor["NumRestarts"] for actor in ray._private.state.actors().values())
    assert_same_store(db, alone)


def test_reductions_merge_the_sums_of_parts(s3, cluster, alone, monkeypatch):
    db = actdb.open(s3.new_url())
    alone.copy_to(db.path)
    monkeypatch.setattr(tasks, "_TASK_BYTES", 40_000)
    monkeypatch.setattr(examples, "_VALUES_PER_TASK", 10_000)
    with ray.init(cluster.address, logging_level="error"):
        for up_to, other in (("mean", None), ("variance", None), ("covariance", None), ("covariance", "layer = 2")):
            ours, theirs = (
                list(d.select("layer = 1").moments(up_to, by="label", other=other and d.select(other), ray=address))
                for d, address in ((db, "auto"), (alone, None))
            )
            assert [(m.key, m.n_rows) for m in ours] == [(m.key, m.n_rows) for m in theirs]
            np.testing.assert_allclose(
                [getattr(m, up_to) for m in ours], [getattr(m, up_to) for m in theirs], atol=1e-9
            )
        np.testing.assert_allclose(
            db.centroids("layer = 1", ray="auto").table["x"], alone.centroids("layer = 1").table["x"], atol=1e-6
        )
        for per_prompt in (None, 1):
            top = db.select().top(5, per_prompt=per_prompt, ray="auto")
            assert top.fetchall() == alone.select().top(5, per_prompt=per_prompt).fetchall()
        for kind in ("logistic", "ridge"):
            ours, theirs = (
                db.probe("layer = 1", kind=kind, folds=2, ray="auto"),
                alone.probe("layer = 1", kind=kind, folds=2),
            )
            assert ours.table["accuracy"][0].as_py() == pytest.approx(theirs.table["accuracy"][0].as_py(), abs=0.01)
            np.testing.assert_allclose(
                ours.probes[0].coef_, theirs.probes[0].coef_, atol=1e-2 * abs(theirs.probes[0].coef_).max()
            )


def test_workers_copy_the_rows_of_the_run_that_they_replace(s3, cluster, tiny):
    db, texts = actdb.open(s3.new_url()), [f"{text}{i}" for i, text in enumerate(ragged(30))]
    db.ingest(texts[:20], tiny().folder, layers=2, part_tokens=100)
    db.annotate({"prompt_id": [0], "mark": [1]})
    with pytest.warns(actdb.Notice, match="keeps the labels"):
        summary = db.ingest(texts[::-1], tiny().folder, layers=2, part_tokens=100, replace=True, ray=cluster.address)
    db.rename("base", "grown")
    assert summary.n_prompts_reused == 20
    assert_rows(db.select("run = 'grown'").numpy(), tiny().rows(texts[::-1]))
    assert (db.sql("SELECT prompt_id FROM prompts WHERE mark = 1").fetchall(), db.verify()) == ([(29,)], [])


def test_a_workers_error_arrives_in_its_own_words(db, cluster, tiny, tmp_path):
    broken = build("gpt2")
    broken.transformer.wte.weight.data[tiny().ids("!")[0]] = float("nan")
    with pytest.raises(
        actdb.Error, match=r"^resid_post at layer 0, prompt \d, holds NaN or infinity. Check where it came from.$"
    ):
        db.ingest(["!"], Tiny(broken, tmp_path / "m").folder, ray=cluster.address, workers=1)
    with pytest.raises(actdb.Error, match="room for 2 workers on CPUs, not 3"):
        db.ingest(["a"], tiny().folder, ray=cluster.address, workers=3)


def test_a_lost_node_holds_nothing_up(s3, cluster, alone, tiny):
    """Last, since the cluster is then one node short. Commits wait until both workers are at work."""
    db, waiting, removed = actdb.open(s3.new_url()), [], threading.Event()

    def fault(method, path):
        if method == "PUT" and "/commits/" in path and not removed.is_set():
            waiting.append(path)
            if len(waiting) == 2:
                for process in next(iter(cluster.worker_nodes)).all_processes["raylet"]:
                    process.process.kill()
                removed.set()
            return removed.wait(50) and 500
        return None

    s3.fault = fault
    assert db.ingest(PROMPTS, tiny().folder, ray=cluster.address, **OPTIONS).complete
    assert removed.is_set()
    assert_same_store(db, alone)
