"""A store in a bucket gives what one in a folder does, through faults, for few requests and bytes."""

import collections
import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pytest
import torch

import actdb
from actdb.analyses.options import HeadOptions
from actdb.explorer.reader import Reader
from actdb.ingest.external import given_runs
from actdb.store.backends.bucket_part import BucketPart
from actdb.store.backends.opening import open_store
from actdb.store.bucket import lease
from actdb.store.contents.vectors import vector_path
from actdb.store.files import duckdb_path
from actdb.store.format import records
from tests.support.data import add_run, assert_same_store
from tests.support.dictionaries import RANDOM, Plain, assert_features
from tests.support.models import ragged
from tests.support.s3 import free_port

ROWS = np.random.default_rng(0).normal(size=(900, 16)).astype(np.float32)
PROMPTS = {"text": ragged(20), "a": ["."] * 20, "label": [0, 1] * 10}


def fill(db, model):
    add_run(db, "imported", {0: ROWS, 1: torch.tensor(ROWS).bfloat16()}, {"label": (ROWS[:, 0] > 0) * 1})
    db.ingest(PROMPTS, model.folder, layers="1-2", score="a", generate=2, part_tokens=120)
    db.ingest(PROMPTS, model.folder, run="cut", layers=2, score="a", edit="resample:layers=1:dims=0-7")
    db.annotate({"prompt_id": [0], "note": ["n"]}, run="base")
    db.save_vector("v", ROWS[0])
    return db


@pytest.fixture(scope="module")
def local(tmp_path_factory, tiny):
    return fill(actdb.open(tmp_path_factory.mktemp("local")), tiny())


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*worker processes")
def test_everything_works_as_in_a_folder(s3, local, tiny, cli):
    db = fill(actdb.open(s3.new_url()), tiny())
    assert_same_store(db, local)

    def answers(db):
        queries = [
            "SELECT context(act) FROM activations WHERE run = 'cut' AND row < 3 ORDER BY row",
            "SELECT dot(act, 'v') FROM activations WHERE run = 'imported' ORDER BY 1 LIMIT 3",
        ]
        loader = torch.utils.data.DataLoader(db.select("run = 'imported'").dataset(500), batch_size=None, num_workers=2)
        probed = db.probe("run = 'imported'").table["accuracy"]
        return (
            [db.sql(q).fetchall() for q in queries],
            probed,
            db.compare("base").table["n_rows"],
            [batch["act"].tolist() for batch in loader],
        )

    assert answers(db) == answers(local)
    db.save_vector("v", -ROWS[0])
    assert db.sql("SELECT vector[1] FROM vectors").fetchall() == [(-ROWS[0, 0],)]
    assert json.loads(cli("ls", db.path, "--format", "json").out)[0]["path"].startswith(db.path)
    assert cli("rm", db.path, "base", "cut", "imported").status == 0
    assert {key.split("my store/")[1].split("/")[0] for key in s3.keys(db.path)} == {".lock", "actdb.json", "vectors"}
    assert len(db.select()) == 0


def test_copying_there_and_back(s3, local, tmp_path, cli):
    url = s3.new_url()
    s3.fault = lambda method, path: 403 if method == "PUT" and path.endswith("commits/1") else None
    result = cli("cp", local.path, url)
    assert (result.status, "Nothing committed is lost" in result.err) == (2, True)
    s3.fault = lambda method, path: None
    assert cli("cp", local.path, url).status == 0
    actdb.open(url).copy_to(tmp_path / "back")
    assert_same_store(actdb.open(tmp_path / "back"), local, tolerance=0)
    s3.cost(lambda: local.copy_to(url))
    assert not [path for method, path, _ in s3.log if method == "PUT" and not path.endswith(".lock")]


def test_errors_time_outs_and_lost_answers(s3, local, tiny, monkeypatch):
    monkeypatch.setenv("AWS_TIMEOUT", "1s")
    chance, seen, last = random.Random(0), collections.Counter(), {}

    def fault(method, path):
        # Never twice in a row for one object, so that the outcome does not rest on luck.
        kinds = [
            *{
                "PUT": [409, "lost answer"] * ("commits" in path or "/c/" in path or ".lock" in path),
                "GET": ["cut"] * ("/c/" in path),
            }.get(method, []),
            500,
            503,
            "slow",
        ]
        kind = (
            min(kinds, key=lambda kind: seen[method, kind]) if chance.random() < 0.12 and not last.get(path) else None
        )
        last[path] = kind
        seen[method, kind] += 1
        return kind

    s3.fault = fault
    assert_same_store(fill(actdb.open(s3.new_url()), tiny()), local)
    assert {
        ("PUT", 409),
        ("PUT", "lost answer"),
        ("PUT", "slow"),
        ("PUT", 503),
        ("GET", "cut"),
        ("GET", "slow"),
        ("GET", 500),
    } <= set(+seen)


def test_a_second_attempt_adopts_the_firsts_chunks(s3, monkeypatch):
    """The first got one array of a part there. The second rounds differently."""
    db = actdb.open(s3.new_url())
    s3.fault = lambda method, path: 403 if method == "PUT" and "resid_post/1/c/" in path else None
    with pytest.raises(actdb.Error, match="Cannot reach"):
        db.import_activations({0: ROWS, 1: ROWS}, run="base")
    s3.fault, real = lambda method, path: None, given_runs.encode
    monkeypatch.setattr(given_runs, "encode", lambda tensors, *rest: real([2 * tensor for tensor in tensors], *rest))
    db.import_activations({0: ROWS, 1: ROWS}, run="base")
    np.testing.assert_array_equal(db.select().numpy(), np.vstack([ROWS, 2 * ROWS]))
    np.testing.assert_allclose(
        db.select().metadata("norm(act)")[0], np.linalg.norm(db.select().numpy(), axis=1), rtol=1e-6
    )
    assert db.verify() == []


def test_one_name_has_one_recipe_in_a_race(s3):
    url, start = s3.new_url(), threading.Barrier(4)

    def attempt(i):
        start.wait()
        try:
            return actdb.open(url).import_activations(ROWS + i, run="base").complete
        except actdb.Error as error:
            return "other values" not in str(error) and error

    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(attempt, range(4)))
    assert sorted(won) == [False, False, False, True]
    np.testing.assert_array_equal(actdb.open(url).select().numpy(), ROWS + won.index(True))


def test_a_dead_holders_lock_lapses_and_a_live_ones_does_not(s3, monkeypatch):
    monkeypatch.setattr(lease, "TERM_SECONDS", 1.5)
    store = open_store(s3.new_url())
    stalled = lease.Lease(store.root.bucket)
    stalled._acquire()
    with ThreadPoolExecutor(1) as pool, store.lock():
        waiting = pool.submit(actdb.open(str(store.root)).save_vector, "v", ROWS[0])
        with pytest.raises(TimeoutError):
            waiting.result(4)
    waiting.result()
    with pytest.raises(actdb.Error, match="lost its lock"):
        stalled.renew()


def test_a_run_removed_under_its_writer(s3, monkeypatch):
    db, real = actdb.open(s3.new_url()), BucketPart._commit
    with monkeypatch.context() as patch:
        patch.setattr(BucketPart, "_commit", lambda *args: (db.remove("base"), real(*args)))
        with pytest.raises(actdb.Error, match="removed while it was being written"):
            db.import_activations(ROWS, run="base")
    assert db.sql("FROM runs").fetchall() == []
    db.import_activations(ROWS, run="base")
    np.testing.assert_array_equal(db.select().numpy(), ROWS)


def copy_with_a_removal(s3, source, url, step):
    """Remove the run just before that request, of those at which a removal could. Returns the error, if any."""
    steps, is_busy, bucket = itertools.count(), threading.Lock(), open_store(url).root.bucket

    def fault(method, path):
        # The requests of this function itself, and of the removal, do not count.
        if is_busy.acquire(blocking=False):
            try:
                names = {key.rpartition("/")[2] for key in s3.keys(url)}
                is_unfinished = "run.json" in names and "manifest.json" not in names
                if is_unfinished and not lease.read_lock(bucket)[0] and next(steps) == step:
                    actdb.open(url).remove("base")
            finally:
                is_busy.release()

    s3.fault = fault
    try:
        source.copy_to(url, progress=False)
    except actdb.Error as error:
        return str(error)
    finally:
        s3.fault = lambda method, path: None
    return None


def test_a_removal_at_every_request_of_committing_and_sealing(s3, db, tiny):
    db.ingest({"text": ragged(3), "a": ["."] * 3}, tiny().folder, layers=2, score="a")
    for step in itertools.count():
        url = s3.new_url()
        error = copy_with_a_removal(s3, db, url, step)
        left = {key.rpartition("/")[2] for key in s3.keys(url)}
        if "manifest.json" in left:
            break
        assert (error, left) == ("Run 'base' was removed while it was being written.", {".lock", "actdb.json"}), step
    assert (error, step > 10) == (None, True)


def test_a_late_commit_does_not_vouch_for_a_run_that_was_made_anew(s3):
    db = actdb.open(s3.new_url())

    def fault(method, path):
        if method == "PUT" and path.endswith("commits/0"):
            s3.fault = lambda method, path: 403 if method == "PUT" and "/c/" in path else None
            db.remove("base")
            with pytest.raises(actdb.Error, match="Cannot reach"):
                db.import_activations(ROWS, run="base")
            s3.fault = lambda method, path: None

    s3.fault = fault
    with pytest.raises(actdb.Error, match="removed while it was being written"):
        db.import_activations(ROWS, run="base")
    assert db.verify() == []
    assert db.import_activations(ROWS, run="base").n_parts_to_do == 1
    np.testing.assert_array_equal(db.select().numpy(), ROWS)


def test_duckdb_reads_a_bucket_through_the_stores_file_system(s3):
    db = actdb.open(s3.new_url())
    db.save_vector("v", ROWS[0])
    store, connection = open_store(db.path), duckdb.connect()
    connection.register_filesystem(store.duckdb_filesystem())
    path = duckdb_path(vector_path(store, "v"))
    assert connection.execute("SELECT name FROM read_parquet(?)", [path]).fetchall() == [("v",)]


def test_the_cache_never_outlives_a_run(s3, monkeypatch):
    db, real = actdb.open(s3.new_url()), given_runs.encode
    for factor in (1, 2):
        monkeypatch.setattr(
            given_runs, "encode", lambda tensors, *rest, factor=factor: real([factor * tensors[0]], *rest)
        )
        db.import_activations(ROWS, run="base")
        np.testing.assert_array_equal(db.select().numpy(), factor * ROWS)
        db.remove("base")


def test_damage_is_named(s3):
    db = actdb.open(s3.new_url())
    add_run(db, "base", ROWS)
    chunks = sorted(key for key in s3.keys(db.path) if "/0/c/" in key)
    s3.client.delete_object(Bucket="acts", Key=chunks[0])
    s3.client.put_object(Bucket="acts", Key=chunks[1], Body=b"x" * 100)
    for where, message in (
        ("row = 0", "c/0/0 of run 'base' is missing"),
        ("row = 70", "c/1/0 of run 'base'.* 100 bytes"),
    ):
        with pytest.raises(actdb.Error, match=message):
            db.select(where).numpy()
    assert len(db.verify()) == 2


def test_listings_of_many_pages(s3, monkeypatch):
    """S3 lists 1,000 keys at a time."""
    db = actdb.open(s3.new_url())
    monkeypatch.setattr(given_runs, "_PART_BYTES", 4)
    monkeypatch.setattr(given_runs, "removed_if_unstorable", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        db.import_activations(np.ones((1100, 1)), run="base")
    folder = db.sql("SELECT path FROM runs").fetchall()[0][0].removeprefix("s3://acts/")
    for part in range(1050):
        s3.client.put_object(Bucket="acts", Key=f"{folder}/commits/{part}", Body=b"{}")
    assert db.sql("SELECT n_parts_done FROM runs").fetchall() == [(1050,)]
    db.remove("base")
    assert len(s3.keys(db.path)) == 2


@pytest.fixture(scope="module")
def large(server):
    rows, url = np.random.default_rng(1).normal(size=(40_000, 256)).astype(np.float32), server.new_url()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(given_runs, "_PART_BYTES", 1 << 20)
        patch.setattr(records, "_CHUNK_BYTES", 1 << 20)
        actdb.open(url).import_activations(rows, {"prompt_id": np.arange(40_000) // 20}, run="base")
    return url, rows


def test_opening_takes_few_requests(s3, large):
    assert s3.cost(lambda: actdb.open(large[0]).sql("SELECT count(*) FROM activations").fetchall())[0] < 30
    assert not [path for _, path, _ in s3.log if "commits" in path]


@pytest.mark.parametrize("where", ["prompt_id % 100 = 7", "hash(row) % 100 = 0", "row < 400"])
def test_a_small_selection_fetches_little(s3, large, where):
    url, rows = large
    selection, found = actdb.open(url).select(where), []
    assert s3.cost(lambda: found.append(selection.numpy()))[1] < 0.03 * rows.nbytes
    np.testing.assert_array_equal(found[0], rows[selection.metadata("row")[0]])


def test_near_rows_share_requests_and_a_second_pass_is_cached(s3, large):
    url, rows = large
    assert s3.cost(actdb.open(url).select("row % 3 = 0").numpy)[0] < 60
    again = actdb.open(url).select("row % 6 = 0")
    assert s3.cost(lambda: np.testing.assert_array_equal(again.numpy(), rows[::6]))[0] == 0


def test_the_cache_keeps_to_its_size(s3, large, tmp_path, monkeypatch):
    monkeypatch.setenv("ACTDB_CACHE_SIZE", "12MB")
    selection = actdb.open(large[0]).select()
    for _ in range(2):
        np.testing.assert_array_equal(selection.numpy(), large[1])
        assert 6e6 < sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*-*")) <= 12e6


def test_what_is_not_a_usable_bucket(s3, monkeypatch, tmp_path):
    s3.client.put_object(Bucket="acts", Key="papers/thesis.tex", Body=b"")
    for url, message in {
        "s3://acts/papers": "not an actdb store",
        "ftp://acts/x": "cannot be at",
        "s3://": "cannot be at",
    }.items():
        with pytest.raises(actdb.Error, match=message):
            actdb.open(url)
    s3.fault = lambda method, path: 200 if method == "PUT" else None  # whatever its condition
    with pytest.raises(actdb.Error, match="ignores conditional writes"):
        actdb.open(s3.new_url()).save_vector("v", ROWS[0])
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    with pytest.raises(actdb.Error, match="no AWS credentials"):
        actdb.open(s3.new_url())
    (tmp_path / "credentials").write_text("[default]\naws_access_key_id = dummy\naws_secret_access_key = dummy\n")
    assert actdb.open(s3.new_url()).sql("FROM runs").fetchall() == []
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(actdb.Error, match="Cannot reach"):
        actdb.open(s3.new_url())


def test_a_bucket_that_stops_answering_hides_no_run(s3, large):
    for part in ("run.json", "rows.parquet", "/c/"):
        s3.fault = lambda method, path, part=part: 403 if part in path else None
        with pytest.raises(actdb.Error, match="^Cannot reach"):
            actdb.open(large[0]).sql("SELECT sum(dim(act, 0)) FROM activations").fetchall()


def test_two_runs_with_the_same_commits_are_not_the_same_state(s3, tiny):
    db = actdb.open(s3.new_url())
    for run in "ab":
        db.ingest(PROMPTS, tiny().folder, run=run, layers=0, part_tokens=120, shard="0/2")
    store = open_store(db.path)
    one, other = store.contents().runs.values()
    assert store.state([one]) == store.state([one]) != store.state([other])


@pytest.mark.filterwarnings(RANDOM)
def test_features(s3, tiny, tmp_path):
    db = actdb.open(s3.new_url())
    plain = Plain().save(db, layer=2)
    db.ingest(PROMPTS, tiny().folder, layers=2)
    db.ingest(PROMPTS, tiny().folder, run="lean", sites="none", encode="sae", part_tokens=120)
    assert not db.encode("pos > 0", "sae", part_tokens=100, shard="0/2").complete
    with pytest.warns(actdb.Notice, match="incomplete"):
        db.sql("FROM feature_sets")
    db.encode(None, "sae")
    db.copy_to(tmp_path / "copy")
    for store in (db, actdb.open(tmp_path / "copy")):
        for run in ("base", "lean"):
            assert_features(store, store.select(), plain.encode(store.select().numpy()), f"run = '{run}'")
        assert len(store.select().top(1, of="sae")) == len(store.sql("FROM feature_stats WHERE n_active > 0"))
        assert store.verify() == []
    db.remove("lean")
    db.remove_dictionary("sae")
    assert len(db.sql("FROM features")) == len(db.sql("FROM dictionaries")) == 0


def test_the_explorer_reads_a_bucket(s3, local):
    local.copy_to(url := s3.new_url(), progress=False)
    reader, query = (
        Reader(url, 10**9, HeadOptions()),
        "SELECT context(act), norm(act) FROM activations WHERE run = 'cut' ORDER BY row",
    )
    assert reader.table(query) == local.sql(query).to_arrow_table()
    assert reader.db.describe().runs == local.describe().runs
