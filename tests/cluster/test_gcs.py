"""A store at gs://, through obstore's real GCS client, against a stand-in for the service."""

import itertools

import numpy as np
import pytest

import actdb
from actdb._util.errors import Unreachable
from actdb.store.bucket import lease
from actdb.store.bucket.objects import Bucket
from tests.support.data import add_run, assert_same_store
from tests.support.gcs import serving

URL = "gs://acts/my store"
ROWS = np.random.default_rng(0).normal(size=(400, 16)).astype(np.float32)


@pytest.fixture
def gcs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with serving() as server:
        yield server


def test_a_store_works_as_in_a_folder(gcs, db):
    lock_writes = itertools.count()
    gcs.is_too_soon = lambda key: key.endswith(".lock") and next(lock_writes) in (1, 3)
    remote = actdb.open(URL)
    for store in (remote, db):
        add_run(store, "r", {0: ROWS}, {"label": np.arange(400) % 2})
        store.save_vector("v", ROWS[0])
    assert_same_store(remote, db, tolerance=0)
    remote.remove("r")
    assert {key.split("/")[1] for key in gcs.objects} == {".lock", "actdb.json", "vectors"}


def test_the_lock_is_renewed_and_freed(gcs):
    bucket = Bucket.at(URL)
    holder = lease.Lease(bucket)
    with holder.held():
        holder.renew()
        assert lease.read_lock(bucket)[0]
    assert lease.read_lock(bucket)[0] is None


def test_a_stalled_holder_loses_the_lock(gcs, monkeypatch):
    stalled = lease.Lease(Bucket.at(URL))
    stalled._acquire()
    monkeypatch.setattr(lease, "TERM_SECONDS", 0.1)
    with lease.Lease(Bucket.at(URL)).held(), pytest.raises(Unreachable, match="lost its lock"):
        stalled.renew()


def test_the_first_conditional_write_stands(gcs):
    bucket = Bucket.at(URL)
    assert bucket.put_if("key", b"first") is None
    first = bucket.put_if("key", b"second")
    assert bucket.put_if("key", b"third", first) is None
    assert (first.data, bucket.put_if("key", b"late", first).data) == (b"first", b"third")


def test_two_processes_may_delete_the_same_objects(gcs):
    gcs.objects |= {f"my store/folder/{i}": (b"x", 1) for i in range(30)}
    gcs.after_listing = lambda prefix: gcs.objects.pop("my store/folder/0")
    Bucket.at(URL).delete_under("folder")
    assert not gcs.objects
