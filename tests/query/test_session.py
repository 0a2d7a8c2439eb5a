"""A Database among threads and open readers, with vectors saved anew, and closed."""

import gc
import subprocess
import sys
import tempfile
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import actdb
from actdb._util.spelling import spelling
from actdb.query.sql import connections

N_ROWS = 300_000  # far more than DuckDB computes ahead of a reader
SCORES = "SELECT dot(act, 'v') AS score FROM activations"


@pytest.fixture(scope="module")
def long_store(tmp_path_factory):
    db = actdb.open(tmp_path_factory.mktemp("long"))
    db.import_activations(np.ones((N_ROWS, 2), np.float32), run="base")
    return db.path


@pytest.fixture(params=["on a cursor", "on the main connection"])
def long(request, long_store):
    """After a SET, readers can no longer move to cursors."""
    with actdb.open(long_store) as db:
        db.save_vector("v", [1, 0])
        if request.param == "on the main connection":
            db.sql("SET VARIABLE x = 1")
        yield db


@pytest.fixture
def small(db):
    db.import_activations(np.ones((2, 2)), run="base")
    db.save_vector("v", [1, 0])
    return db


def on_threads(work, items):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, items))


def test_every_kind_of_call_from_many_threads(db):
    x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    db.import_activations(x, {"label": x[:, 0] > 0}, run="base")

    def work(i):
        db.save_vector(f"v{i}", [i, 0, 0, 0])
        scores = db.sql(f"SELECT dot(act, 'v{i}') FROM activations ORDER BY row")
        audits = db.sql("FROM audits")
        selection = db.select(f"abs(row) <= {i + 2}")
        assert_allclose(selection.mean(), x[: i + 3].mean(0), atol=1e-6)
        assert_allclose(next(selection.moments("variance")).variance, x[: i + 3].var(0, ddof=1), atol=1e-5)
        assert_allclose(db.select(db.sql(f"FROM activations WHERE row = {i}")).numpy(), x[[i]])
        assert_allclose(scores.to_arrow_reader().read_all()[0], i * x[:, 0], atol=1e-5)
        assert audits.fetchall() == []
        return scores, db.probe(None, kind="lda").table if i % 4 == 0 else None

    relations, tables = zip(*on_threads(work, range(12)), strict=True)
    assert tables[0] == tables[4] == tables[8]
    for i, rows in enumerate(on_threads(lambda relation: relation.fetchall(), relations)):
        assert_allclose(np.ravel(rows), i * x[:, 0], atol=1e-5)


def test_threads_that_start_together_share_one_session(small):
    db, barrier = actdb.open(small.path), threading.Barrier(4)

    def work(i):
        barrier.wait()
        db.sql(f"CREATE TEMP TABLE t{i} AS SELECT {i} AS i")
        return db.sql(f"FROM t{i}")

    a, b, c, d = on_threads(work, range(4))
    assert a.union(b).union(c).join(d, "true").sum("1").fetchall() == [(3,)]


def test_a_reader_gives_all_its_rows_with_one_vector_beside_other_queries(long):
    reader = long.sql("SELECT row, dot(act, 'v') AS score FROM activations").to_arrow_reader(1000)
    first = reader.read_next_batch()
    long.save_vector("v", [2, 0])
    other = long.sql(SCORES).arrow(1000)
    assert long.sql(f"{SCORES} LIMIT 1").fetchall() == [(2,)]
    table = pa.Table.from_batches([first, *reader])
    assert sorted(table["row"].to_pylist()) == list(range(N_ROWS))
    assert table["score"].unique().to_pylist() == [1]
    assert long.sql("SELECT sum(score) FROM other").fetchall() == [(2 * N_ROWS,)]
    del other


def test_a_reader_keeps_its_order_names_and_frames(long):
    frame = pd.DataFrame({"row": np.arange(N_ROWS)})
    reader = long.sql("SELECT row FROM activations JOIN frame USING (row) ORDER BY row * ?", [-1]).arrow(1000)
    del frame
    repeated = long.sql("SELECT 1 AS a, 2 AS a").arrow()
    gc.collect()
    assert reader.read_all()["row"].to_pylist() == list(range(N_ROWS))[::-1]
    assert repeated.read_all().column_names == ["a", "a"]


def test_only_a_reader_that_is_in_the_way_is_spilled(long_store, monkeypatch):
    monkeypatch.setattr(connections.tempfile, "TemporaryFile", None)
    db = actdb.open(long_store)
    db.sql("CREATE TABLE kept AS SELECT 1")
    reader = db.sql("SELECT row FROM activations WHERE run != 'temp'").to_arrow_reader(1000)
    db.sql("SET VARIABLE x = 1")
    db.sql("SELECT row FROM activations").to_arrow_reader(1000).read_next_batch()
    assert db.sql("FROM kept").fetchall() == [(1,)]
    assert reader.read_all().num_rows == N_ROWS


@pytest.mark.parametrize(
    ("statement", "query"),
    [
        ("CREATE TABLE t AS SELECT 7", "FROM t"),
        ("CREATE TABLE t AS SELECT 0; CREATE TEMP TABLE t AS SELECT 7", "FROM t"),
        ("CREATE TEMPORARY MACRO seven() AS 7", "SELECT seven()"),
        ("SET VARIABLE x = 7", "SELECT getvariable('x')"),
        ("SET TimeZone = 'Asia/Bangkok'", "SELECT hour('2020-01-01 00:00:00+00'::TIMESTAMPTZ)"),
        ("CREATE TABLE t (i INT); BEGIN; INSERT INTO t VALUES (7)", "FROM t"),
    ],
)
def test_what_a_statement_made_reaches_other_threads_and_readers(small, statement, query):
    small.sql(statement)
    (reader,) = on_threads(lambda _: small.sql(query).to_arrow_reader(), [0])
    assert on_threads(lambda _: small.sql(query).fetchall(), [0]) == [[(7,)]]
    assert reader.read_all()[0].to_pylist() == [7]


def test_a_reader_s_error_goes_to_the_reader_alone(long):
    reader = long.sql(f"SELECT dim([1], (range = {N_ROWS})::INT), repeat('x', 99) FROM range({N_ROWS + 1})").arrow(1000)
    assert long.sql("SELECT 1").fetchall() == [(1,)]
    for _ in range(2):
        with pytest.raises(actdb.Error, match="^There is no dimension 1"):
            reader.read_all()


def test_each_notice_goes_to_the_query_that_earned_it(db, monkeypatch):
    x = np.ones((100, 2))
    x[0] *= 1e4
    db.import_activations(x, run="base")
    selection, seen = db.select(), threading.local()
    monkeypatch.setattr(warnings, "warn", lambda message, *_, **__: seen.notices.append(message))

    def work(i):
        seen.notices = []
        if i % 2:
            selection.metadata(["centroid(act, row > 0) OVER ()"])
        else:
            db.sql("SELECT centroid(act) FROM activations").fetchall()
        return len(seen.notices)

    assert on_threads(work, range(40)) == [1, 0] * 20


@pytest.mark.parametrize(
    "statement",
    [
        f"CREATE OR REPLACE TABLE t AS {SCORES}; FROM t",
        f"CREATE OR REPLACE TABLE t (score DOUBLE); INSERT INTO t {SCORES}; FROM t",
        f"COPY ({SCORES}) TO 'out.csv'; CREATE OR REPLACE TABLE t AS FROM 'out.csv'; FROM t",
        "FROM a_view",
        "EXECUTE scan",
        "EXECUTE constant",
        "SELECT vector[1] FROM vectors",
    ],
)
def test_a_vector_saved_anew_is_used_by_every_statement(small, statement, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small.sql(f"CREATE VIEW a_view AS {SCORES}; PREPARE scan AS {SCORES}; PREPARE constant AS SELECT norm('v')")
    for value in (1, 2, 3):
        actdb.open(small.path).save_vector("v", [value, 0])
        assert small.sql(statement).fetchall()[0] == (value,)


def test_a_vector_saved_anew_is_used_by_what_was_made_earlier(small):
    relation = small.sql(SCORES)
    grouped, lazy = relation.group_by("score").agg("count(*)"), relation.pl(lazy=True)
    vectors, selection = small.sql("SELECT vector[1] FROM vectors"), small.select()
    readings = [
        lambda: relation.fetchall()[0][0],
        lambda: next(relation.iter_rows())[0],
        lambda: pa.table(relation)[0][0].as_py(),
        lambda: grouped.fetchall()[0][0],
        lambda: lazy.filter(score=value).collect()[0, 0],
        lambda: vectors.fetchall()[0][0],
        lambda: selection.metadata("dot(act, 'v')")[0][0].as_py(),
    ]
    for value, read in enumerate(readings * 2):
        small.save_vector("v", [value, 0])
        assert read() == value
    small.save_vector("w", [1, 0])
    assert len(vectors) == 2


def test_a_vector_saved_by_another_process(small):
    small.sql(SCORES).fetchall()
    script = f"import actdb; actdb.open({str(small.path)!r}).save_vector('v', [5, 0])"
    subprocess.run([sys.executable, "-c", script], check=True)
    small.sql(f"CREATE TABLE t AS {SCORES}")
    assert small.sql("FROM t").fetchall() == [(5,), (5,)]


def test_everything_says_so_once_closed(long):
    relation, selection = long.sql(SCORES), long.select("row < 9")
    readers = [relation.to_arrow_reader(1000) for _ in range(2)]
    moments = selection.moments()
    assert len(selection) == len(selection[:]) == 9
    long.close()
    long.close()
    for use in (
        lambda: long.sql("SELECT 1"),
        long.select,
        long.__enter__,
        relation.fetchall,
        relation.to_arrow_reader,
        lambda: relation.columns,
        lambda: len(selection),
        lambda: selection[0],
        lambda: next(moments),
        *(reader.read_all for reader in readers),
    ):
        with pytest.raises(actdb.Error, match="is closed"):
            use()


def test_closing_removes_spilled_files_and_lets_go_of_the_session(small, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with actdb.open(small.path, memory="200MB") as db:
        db.sql("CREATE TABLE big AS SELECT hash(range) FROM range(15_000_000)")
        assert list(tmp_path.glob("actdb-*"))
        session = weakref.ref(db._session)
    assert not list(tmp_path.glob("actdb-*"))
    gc.collect()
    assert session() is None


def test_closing_under_running_queries(long):
    started = threading.Barrier(4)

    def work(i):
        selection = long.select()
        started.wait()
        if i == 0:
            return long.close()
        with pytest.raises(actdb.Error, match="is closed"):
            while True:
                assert long.sql(f"SELECT sum(score) FROM ({SCORES})").fetchall() == [(N_ROWS,)]
                assert selection.mean().tolist() == [1, 1]
        return None

    on_threads(work, range(4))


def test_a_session_forgets_removed_runs(small):
    small.import_activations(np.ones((1, 2)), run="other")
    small.sql("CREATE TABLE kept AS SELECT act FROM activations WHERE run = 'other'")
    small.remove("other")
    with pytest.raises(actdb.Error, match="was removed"):
        small.sql("SELECT vec(act) FROM kept").fetchall()
    assert [source.values.run.name for source in small._session.scope.stored_arrays.values()] == ["base"]


@pytest.mark.parametrize("command_line", [False, True])
def test_only_the_command_line_starts_the_allocator_s_threads(small, command_line):
    with spelling(flags=command_line), actdb.open(small.path) as db:
        assert db.sql("SELECT current_setting('allocator_background_threads')").fetchall() == [(command_line,)]


def test_a_forked_child_survives_collecting_a_dropped_database(tmp_path):
    code = """
import gc, os, numpy, actdb
gc.disable()
db = actdb.open("store")
db.import_activations(numpy.eye(3), run="a")
db.sql("SELECT max(dot(act, act)) FROM activations").fetchall()
db.cycle = db
del db
if (child := os.fork()) == 0:
    gc.collect()
    os._exit(0)
print(os.waitpid(child, 0)[1])
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True, timeout=120) == "0\n"
