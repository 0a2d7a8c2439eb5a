"""The explorer's SQL has two fences. Each is tried with the other one down."""

import threading
import time

import numpy as np
import pytest

import actdb
from actdb.analyses.options import HeadOptions
from actdb.explorer import jobs
from actdb.explorer.reader import Reader


@pytest.fixture
def reader(tmp_path):
    path = tmp_path / "it's [odd]*"
    actdb.open(path).import_activations(np.eye(3), {"text": list("abc")}, run="base")
    (tmp_path / "beside.csv").write_text("a\n1\n")
    return Reader(str(path), 200 * 10**6, HeadOptions())


@pytest.mark.parametrize(
    "query",
    [
        "SELECT 1; SELECT 2",
        "CREATE TABLE t AS SELECT 1",
        "WITH a AS (COPY (SELECT 1) TO 'x.csv') FROM a",
        "WITH a AS (DELETE FROM runs RETURNING *) FROM a",
        "FROM 'x.csv'",
        'FROM x.csv, (WITH "x.csv" AS (SELECT 1) SELECT 1)',
        "SELECT (SELECT 1 FROM Read_Text('x'))",
        "FROM query('FROM duckdb_settings()')",
        "FROM enable_logging()",
        "FROM duckdb_settings",
        "FROM pg_settings, (WITH pg_settings AS (SELECT 1) SELECT 1)",
        "WITH pg_settings AS (FROM pg_settings) FROM pg_settings",
        "WITH a AS (FROM pg_settings), pg_settings AS (SELECT 1) FROM a",
        "WITH RECURSIVE pg_settings AS (FROM pg_settings UNION FROM pg_settings) FROM pg_settings",
        "WITH pg_settings AS (SELECT 1) FROM (SUMMARIZE pg_settings)",
        "WITH duc\N{KELVIN SIGN}db_views AS (SELECT 1) FROM duckdb_views",
        "DESCRIBE 'x.csv'",
        "SHOW threads",
        "SELECT 'threads'.current_setting()",
        "SELECT json_serialize_plan('SELECT 1')",
        "FROM range(current_setting('threads'))",
        "PRAGMA version",
        "ATTACH ':memory:' AS other",
    ],
)
def test_a_tree_may_only_read_the_views(reader, query):
    with pytest.raises(actdb.Error, match="may only read the store's views"):
        reader.session.check_only_reads(query)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT norm(act), vec(act), context(act) FROM Activations;",
        "WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t WHERE n < 3) FROM t",
        "SUMMARIZE runs",
        "DESCRIBE attention",
        "FROM unnest([1, 2]), (VALUES (1)) -- a comment",
        "PIVOT prompts ON text IN ('a') USING count(*)",
        "SELECT max(n) FROM (SELECT row_number() OVER (ORDER BY hash(range)) AS n FROM range(8000000))",  # which spills
    ],
)
def test_ordinary_queries_pass(reader, query):
    assert len(reader.table(query, 5))


@pytest.mark.parametrize(
    "query",
    [
        "FROM '{}/../beside.csv'",
        "FROM glob('{}/../*')",
        "COPY (SELECT 1) TO '{}/../new.csv'",
        "SET enable_external_access = true",
        "SET threads = 1",
    ],
)
def test_duckdb_itself_stays_in_the_store(reader, query):
    with pytest.raises(actdb.Error, match="disabled by configuration|has been locked"):
        reader.db.sql(query.format(str(reader.db.path).replace("'", "''"))).fetchall()


def test_a_huge_result_is_refused(reader, monkeypatch):
    monkeypatch.setattr("actdb.explorer.reader._MOST_BYTES", 10**6)
    with pytest.raises(actdb.Error, match="over 1 MB"):
        reader.table("FROM range(1000000000000)")


@pytest.mark.parametrize("how", ["cancelled", "left"])
def test_a_stopped_query_really_ends(reader, monkeypatch, how):
    monkeypatch.setattr(jobs, "_ABANDONED_SECONDS", 0.3 if how == "left" else 60)
    job = jobs.Jobs(lambda: reader).start("", lambda own: own.table("SELECT sum(hash(range)) FROM range(1e13::BIGINT)"))
    assert not job.wait(0.2)
    if how == "cancelled":
        job.finish(failure="cancelled")
    deadline = time.monotonic() + 30
    while not reader.db._closed and time.monotonic() < deadline:
        time.sleep(0.02)
    assert (reader.db._closed, how in job.failure) == (True, True)


def test_a_job_that_is_cancelled_while_its_store_opens_never_starts(reader):
    opened, made = threading.Event(), []
    pool = jobs.Jobs(lambda: opened.wait() and reader)
    job = pool.start("", made.append)
    job.finish(failure="cancelled")
    pool.forget(job)
    assert pool.find(job.id) is job
    opened.set()
    pool.stop()
    assert (made, job.is_running) == ([], False)
