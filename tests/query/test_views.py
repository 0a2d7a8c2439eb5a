"""A query's views hold only what it names. That must change no result, and keep other runs' troubles away."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actdb
from actdb.query.select import metadata
from actdb.query.sql import top_rows
from actdb.store.contents.tags import check_tag_name, check_tags
from tests.support.data import add_run
from tests.support.faults import unchecked_record

VIEWS = ("activations", "tokens", "prompts", "runs")


def edit_record(db, run, change):
    """Give an imported run what only a model's run can be given."""
    path = Path(db.sql("SELECT path FROM runs WHERE run = ?", [run]).fetchall()[0][0], "run.json")
    record = unchecked_record(path)
    change(record)
    path.write_text(json.dumps(record))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Runs `a` and `b` are 2 wide, and `c` is 3."""
    db, rows = actdb.open(tmp_path_factory.mktemp("mixed")), np.arange(12)
    random = np.random.default_rng(0)
    layers = {layer: random.normal(size=(12, 2)) for layer in (0, 1)}
    db.import_activations(layers, {"prompt_id": rows // 3, "label": rows // 6, "mark": rows % 2}, run="a")
    db.import_activations(random.normal(size=(12, 2)), {"label": rows % 3, "topic": list("xyz" * 4)}, run="b")
    db.import_activations(random.normal(size=(12, 3)), {"prompt_id": rows // 4, "other": rows // 4}, run="c")
    db.annotate({"prompt_id": [0, 1], "label": [7, None], "late": [1, 2]}, run="a")
    db.annotate({"prompt_id": [0], "pos": [1], "label": [8]}, run="a")
    db.save_vector("v", [1, 2])
    return db


@pytest.fixture(scope="module")
def plain(mixed):
    """The whole views as ordinary tables."""
    connection = duckdb.connect()
    for view in VIEWS:
        connection.from_arrow(mixed.sql(f"FROM {view}").to_arrow_table()).create(view)
    return connection


def test_labels_lie_over_one_another(mixed):
    found = mixed.sql("SELECT label FROM activations WHERE run = 'a' AND layer = 0 ORDER BY row").fetchall()
    assert [label for (label,) in found] == [7, 8, 7, None, None, None, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    "query",
    """
    SELECT label FROM activations WHERE run = 'a' AND layer = 1 OR run = 'b' AND pos = 0
    SELECT label FROM activations WHERE run = 'a' OR topic = 'x'
    SELECT label FROM activations WHERE NOT (run = 'a' AND pos = 1)
    FROM activations WHERE run = 'none'
    SELECT * EXCLUDE (topic) REPLACE (1 AS mark) FROM activations WHERE run LIKE 'b%'
    SELECT count(*) FROM (SELECT DISTINCT * EXCLUDE (row, act, pos, pos_start, prompt_id) FROM activations)
    SELECT count(*) FROM (SELECT * EXCLUDE (act) FROM activations GROUP BY ALL)
    SELECT count(*) FROM (FROM tokens UNION FROM tokens WHERE run = 'a')
    SELECT max(COLUMNS('^la')) FROM activations
    SELECT #7 FROM activations WHERE run = 'a'
    SELECT a FROM prompts a WHERE dataset = 'b'
    SELECT x, y FROM activations t(x, run, y) WHERE run IS NOT NULL AND x = 'a'
    SELECT topic.upper() FROM activations
    SELECT pos FROM (FROM activations ORDER BY 8 DESC, 1, 7 LIMIT 5)
    SELECT pos FROM (FROM activations ORDER BY run, layer, row LIMIT 30) WHERE run = 'b'
    SELECT n FROM (SELECT *, count(*) OVER () AS n FROM activations) WHERE run = 'b'
    SELECT row FROM (FROM activations QUALIFY rank() OVER (ORDER BY run) = 1) WHERE run = 'b'
    SELECT row FROM (SELECT DISTINCT ON (row) * FROM activations ORDER BY row, run) WHERE run = 'b'
    SELECT row FROM (SELECT 'a' AS run, row FROM activations) WHERE run = 'a'
    SELECT row FROM (SELECT * REPLACE ('a' AS run) FROM activations) WHERE run = 'a'
    SELECT row FROM (SELECT * RENAME (run AS old, topic AS run) FROM activations) WHERE run = 'x'
    SELECT a.row, b.label FROM activations a JOIN activations b USING (row) WHERE a.run = 'a' AND b.run = 'b'
    SELECT r.run, a.row FROM runs r LEFT JOIN activations a ON a.run = r.run WHERE a.run IS NULL
    SELECT r.run, a.row FROM activations a RIGHT JOIN runs r ON a.run = r.run WHERE a.layer IS DISTINCT FROM 0
    SELECT a.run, r.run FROM activations a LEFT JOIN runs r ON a.run = r.run AND a.run = 'b'
    SELECT a.run FROM activations a ANTI JOIN runs r ON a.run = r.run AND r.run = 'b'
    SELECT a.run FROM activations a, runs r WHERE r.run = 'b'
    SELECT count(*) FROM activations NATURAL JOIN prompts
    SELECT layer FROM (VALUES (5)) t(n) ASOF JOIN (SELECT DISTINCT layer FROM activations) ON n >= layer WHERE layer = 0
    SELECT layer FROM tokens, (VALUES (5)) t(layer) WHERE layer = 5
    SELECT run, (SELECT count(*) FROM activations a WHERE r.run = 'b') FROM runs r
    SELECT row FROM activations WHERE run = 'a' AND row IN (SELECT other FROM activations)
    WITH t AS (FROM activations) SELECT x.row FROM t x, t y WHERE x.run = 'a' AND y.run = 'c' AND y.other = x.mark
    WITH t(x) AS (FROM activations) SELECT x FROM t
    WITH unused AS (SELECT topic FROM activations), tokens AS (FROM tokens WHERE run = 'b') SELECT label FROM tokens
    WITH RECURSIVE t(n) AS (SELECT max(other) FROM activations UNION SELECT n - 1 FROM t WHERE n > 0) FROM t
    SELECT run, count(*) FROM activations GROUP BY ROLLUP (run) HAVING run IS NULL
    FROM (SELECT run, count(*) FROM activations GROUP BY ROLLUP (run)) WHERE run IS NULL
    FROM (SELECT label, run FROM activations) PIVOT (count(*) FOR run IN ('a', 'b'))
    SELECT count(topic) FROM query_table('activ' || 'ations')
    SELECT column_name FROM (DESCRIBE activations)
    SELECT column_name FROM information_schema.columns WHERE table_name = 'tokens'
    """.strip().splitlines(),
)
def test_a_narrowed_view_gives_what_the_whole_does(mixed, plain, query):
    mixed.sql("SELECT pos FROM activations JOIN tokens USING (run, pos) WHERE run = 'c'")  # leaves the views narrow
    assert sorted(mixed.sql(query).fetchall(), key=repr) == sorted(plain.sql(query).fetchall(), key=repr)


def test_what_reads_a_view_out_of_sight_sees_all_of_it(mixed):
    db = actdb.open(mixed.path)
    everything = db.sql("FROM activations")
    db.sql("CREATE VIEW mine AS FROM activations; CREATE VIEW ours AS SELECT topic FROM mine")
    db.sql("CREATE MACRO topics(run) AS TABLE SELECT topic FROM activations WHERE run = 'a'")
    db.sql("FROM everything").create_view("made")
    mapped = everything.project("topic").map(lambda frame: frame.dropna(), schema={"topic": str})
    beside = "FROM activations WHERE run = 'a' LIMIT 1"
    for source in ("ours", "topics('a')", "made", "everything", "mapped"):
        assert db.sql(f"SELECT (SELECT count(topic) FROM {source}) {beside}").fetchall() == [(12,)], source
    assert len(mapped.cross(db.sql(f"SELECT run {beside}"))) == 12
    assert len(db.sql(f"SELECT run {beside}").filter("(SELECT count(topic) FROM activations) = 12")) == 1
    assert db.select("run = 'a'").metadata("(SELECT count(topic) FROM ours)")[0][0].as_py() == 12
    first, second = (db.sql("SELECT run FROM activations WHERE run = ?", [run]) for run in "ab")
    assert sorted(first.union(second).distinct().fetchall()) == [("a",), ("b",)]
    db.sql("BEGIN")
    assert [len(relation) for relation in (first, second, everything)] == [24, 12, 48]
    db.sql("ROLLBACK")
    assert len(everything) == 48


def test_a_mistyped_column_gets_suggestions(mixed):
    for call in (
        lambda: mixed.sql("SELECT topik FROM activations"),
        lambda: mixed.select("topik = 'x'"),
        lambda: mixed.select().metadata("topik"),
    ):
        with pytest.raises(actdb.Error, match='Candidate.*"topic"'):
            call()


@pytest.mark.parametrize("damage", ["plans/*/rows.parquet", "datasets/*/prompts.parquet", "annotations/*/*.parquet"])
@pytest.mark.parametrize("is_gone", [False, True])
def test_a_damaged_file_stops_only_the_queries_that_need_it(mixed, tmp_path, damage, is_gone):
    db = actdb.open(shutil.copytree(mixed.path, tmp_path / "copy"))
    contents = db._store.contents()
    run = contents.run("a")
    for path in db.path.glob(damage):
        if path.parent.name in (run.plan, run.dataset, *contents.annotations):
            path.unlink() if is_gone else path.write_bytes(b"not Parquet")
    count = "SELECT count(label) FROM activations WHERE"
    assert db.sql(f"{count} run <> 'a'").fetchall() == [(12,)]
    assert len(db.sql("FROM activations WHERE run = ?", ["b"]).df()) == len(db.select("run = 'b'").arrow()) == 12
    assert len(db.sql("FROM runs")) == 3
    if "plans" not in damage:
        assert db.sql("SELECT count(norm(act)) FROM activations").fetchall() == [(48,)]
    if "annotations" not in damage and not is_gone:
        assert len(db.sql("FROM activations").filter("run = 'b'")) == 12
    with pytest.raises(actdb.Error, match="removed or is damaged"):
        db.sql(f"{count} run = 'a'").fetchall()


@pytest.mark.parametrize(
    "rest",
    [
        "WHERE dot(act, 'v') < 99 AND run IN (SELECT run FROM runs WHERE run <> ?)",
        "WHERE dot(act, 'v') < 99 AND (run <> ? OR pos < 0)",
        "JOIN (SELECT run FROM runs WHERE run <> ?) USING (run) WHERE dot(act, 'v') < 99",
        "ANTI JOIN (SELECT ? AS run) USING (run) WHERE score < 99",
        "WHERE score < 99 AND coalesce(other::TEXT, 'none') IN (SELECT if(? = 'c', 'none', range::TEXT) FROM range(3))",
    ],
)
def test_a_function_fails_only_on_rows_that_are_kept(mixed, rest):
    query = f"SELECT dot(act, 'v') AS score FROM activations {rest}"
    assert len(mixed.sql(query, ["c"]).fetchall()) == 36
    with pytest.raises(actdb.Error, match="The widths differ.*run 'c'"):
        mixed.sql(query, ["a"]).fetchall()


def test_filters_come_late_in_selections_relations_and_statements(mixed):
    db, condition = actdb.open(mixed.path), "dot(act, 'v') < 99 AND run IN (SELECT unnest(['a', 'b']))"
    db.sql(f"CREATE TABLE t AS FROM activations WHERE {condition}")
    assert len(db.sql("FROM t")) == len(db.select(condition)) == len(db.sql("FROM activations").filter(condition)) == 36
    assert len(db.select("other IS NULL").where("dot(act, 'v') < 99")) == 36


@pytest.mark.parametrize("order", ["DESC", "", "ASC NULLS FIRST"])
def test_top_rows_are_those_of_a_whole_sort(tmp_path_factory, order, monkeypatch):
    db = actdb.open(tmp_path_factory.getbasetemp() / "top")
    if not db.path.exists():
        x = np.random.default_rng(0).normal(size=(2, 70_000, 3)).astype(np.float32)
        x[0, :3] = 0  # which have no cosine
        db.import_activations(dict(enumerate(x)), {"prompt_id": np.arange(70_000) // 7}, run="base")
        db.save_vector("v", [1, 2, 3])
    calls, find = [], top_rows.top_rows
    monkeypatch.setattr(top_rows, "top_rows", lambda *arguments: calls.append(1) or find(*arguments))
    for score, where in [
        ("cosine(act, 'v')", "true"),
        ("dim(act, 1)", "pos = 3 AND norm(act) < 2"),
        ("norm(act)", "row % 9999 = 5"),
    ]:
        query = f"SELECT {score} AS s FROM activations WHERE {where} ORDER BY s {order}"
        calls.clear()
        assert db.sql(f"{query} LIMIT 20").fetchall() == db.sql(f"{query}, row LIMIT 20").fetchall()
        assert calls


@pytest.mark.parametrize(
    "trip",
    [
        lambda relation: relation.df(),
        lambda relation: relation.pl(),
        lambda relation: relation.to_arrow_table().to_pandas(),
        lambda relation: pl.from_pandas(relation.pl().to_pandas()),
        lambda relation: relation.df().dropna().merge(pd.DataFrame({"n": range(14)}), how="right"),
        lambda relation: relation.pl().with_columns(pl.struct(pl.col("act").struct.field("row", "array")).alias("act")),
    ],
)
def test_handles_survive_data_frames(mixed, trip):
    frame = trip(mixed.sql("SELECT n, act FROM range(14) t(n) LEFT JOIN (FROM activations WHERE run = 'b') ON n = row"))
    x = mixed.select("run = 'b'").numpy()
    assert len(frame) == 14
    assert [vector for (vector,) in mixed.sql("SELECT vec(act) FROM frame ORDER BY n").fetchall()] == [
        *x.tolist(),
        None,
        None,
    ]
    assert_allclose(mixed.sql("SELECT centroid(act) FROM frame").fetchall()[0][0], x.mean(0), atol=1e-6)
    assert len(mixed.sql("FROM frame JOIN activations USING (act)")) == 12
    selection = mixed.select(mixed.sql("FROM frame WHERE n < 12"))
    assert_array_equal(selection.numpy(), x)
    assert selection.metadata("topic")[0].to_pylist() == list("xyz" * 4)
    with pytest.raises(actdb.Error, match="act is NULL"):
        mixed.select(mixed.sql("FROM frame"))


@pytest.mark.parametrize("n_rows", [50, 30_000])
def test_relative_norms_are_of_each_row_s_own_layer(db, n_rows):
    x = np.random.default_rng(0).normal(size=(n_rows, 64)).astype(np.float32)
    x[::10] *= 50
    db.import_activations({0: x, 1: 1024 * x}, run="base")
    norms = np.linalg.norm(x, axis=1)
    query = "SELECT relative_norm(act) AS r FROM activations WHERE row < 40 ORDER BY layer, row"
    found = db.sql(query).fetchnumpy()["r"]
    assert_allclose(found, np.tile(norms[:40] / np.median(norms), 2), rtol=0.01)
    assert_array_equal(found, actdb.open(db.path).sql(query).fetchnumpy()["r"])
    assert len(db.select("relative_norm(act) < 4")) == 2 * 0.9 * n_rows


def test_pieces_of_a_selection_come_in_order(db):
    rows = np.arange(3000)
    add_run(db, "long", {n: np.ones((3000, 2)) for n in (0, 1)}, {"prompt_id": rows // 7, "k": rows // 7, "t": rows})
    add_run(db, "short", np.ones((20, 2)), {"k": np.arange(20) / 2})
    folder = Path(db.sql("SELECT path FROM runs WHERE run = 'long'").fetchall()[0][0])
    (folder / "manifest.json").unlink()
    (folder / "commits/0").unlink()
    with pytest.warns(actdb.Notice, match="incomplete"):
        everything = db.select()
        doubled = db.select(db.sql("SELECT act, n FROM activations, range(2) t(n) WHERE row % 5 = 0"))
        expected = db.sql("SELECT count(*), count(relative_norm(act)) FROM activations").fetchall()
    assert expected == [(len(everything), len(everything))]
    for selection in (everything, everything.where("k % 50 < 9"), everything.where("abs(t) > 1700"), doubled):
        for names in ([], ["k", "t"]):
            found = [table for _, table in selection._rows.in_order(names, 700)]
            assert max(map(len, found)) <= 700
            assert pa.concat_tables(found) == db._session.fetch(selection._rows.ordered(names))


def test_long_texts_are_kept_once(db, tmp_path, monkeypatch):
    prompts = np.arange(600) // 200
    texts = [f"{prompt} " * 500 for prompt in prompts]
    columns = {"prompt_id": prompts, "text": texts, "note": [[None, "y" * 900, "z"][prompt] for prompt in prompts]}
    db.import_activations({0: np.ones((600, 2)), 1: np.ones((600, 2))}, columns, run="base")
    selection = db.select("row <> 5")
    repeated = selection.metadata()
    monkeypatch.setattr(metadata, "_MAX_PLAIN_BYTES", 100_000)
    selection.save(tmp_path / "x.safetensors")
    for table in (selection.metadata(), pq.read_table(tmp_path / "x.metadata.parquet")):
        assert table.to_pylist() == repeated.to_pylist()
        assert table.nbytes < repeated.nbytes / 5


def test_tags_keep_their_values_and_may_be_named_quantization(db):
    for run in "abc":
        db.import_activations(np.ones((1, 2)), run=run)
    edit_record(db, "c", lambda record: record["recipe"].update(quantization="nf4"))
    assert db.sql("FROM runs").columns[-2:] == ["path", "quantization"]
    assert db.sql("SELECT quantization FROM runs ORDER BY run").fetchall() == [(None,), (None,), ("nf4",)]
    check_tag_name("quantization")
    edit_record(db, "a", lambda record: record.update(tags={"seed": 2**53 + 1, "Quantization": "mine"}))
    contents = db._store.contents()
    with pytest.raises(actdb.Error, match="Give it one type"):
        check_tags(replace(contents.run("b"), tags={"seed": 0.5}), [], contents)
    edit_record(db, "b", lambda record: record.update(tags={"seed": 0.5}))  # as a release allowed
    assert db.sql("FROM runs").columns[-3:] == ["path", "seed", "Quantization"]
    assert db.sql("SELECT quantization FROM runs ORDER BY run").fetchall() == [("mine",), (None,), ("nf4",)]
    for view in ("runs", "activations"):
        assert [db.sql(f"SELECT seed FROM {view} WHERE run = ?", [run]).fetchall() for run in "ab"] == [
            [(2**53 + 1,)],
            [(0.5,)],
        ]
    assert len(db.select("quantization = 'mine'")) == 1


@pytest.mark.parametrize(
    ("definitions", "source"),
    [
        ("CREATE VIEW v AS FROM activations", "v"),
        ("CREATE VIEW w AS SELECT run, n FROM activations; CREATE VIEW v AS FROM w", "main.v"),
        ("CREATE VIEW act AS FROM activations; CREATE VIEW n AS FROM activations", "activations"),
    ],
)
def test_another_run_changes_no_type_by_way_of_a_user_s_view(db, definitions, source):
    db.import_activations(np.ones((1, 2)), {"n": [2**60 + 1]}, run="a")
    db.import_activations(np.ones((1, 2)), {"n": [0.5]}, run="b")
    db.sql(definitions)
    assert db.sql(f"SELECT n FROM {source} WHERE run = 'a'").fetchall() == [(2**60 + 1,)]


@pytest.mark.parametrize(
    "definitions",
    [
        "CREATE VIEW v AS SELECT 'a' AS run FROM activations",
        "CREATE VIEW v (run) AS SELECT 'a', run AS other FROM activations",
        "CREATE SCHEMA s; CREATE VIEW s.v AS FROM main.activations; CREATE VIEW v AS SELECT 'a' AS run FROM s.v",
        "CREATE MACRO m() AS TABLE FROM activations; CREATE VIEW v AS SELECT 'a' AS run FROM m()",
    ],
)
def test_a_view_s_own_column_narrows_nothing(mixed, definitions):
    with actdb.open(mixed.path) as db:
        db.sql(definitions)
        assert db.sql("SELECT count(*) FROM v WHERE run = 'a'").fetchall() == [(48,)]


@pytest.mark.filterwarnings("ignore:.*It is left out")
@pytest.mark.parametrize(("damage", "stops_b"), [((b'"integer"', b'"float"'), False), ((b"{", b""), True)])
def test_labels_whose_record_is_damaged_stop_the_queries_of_their_column(db, damage, stops_b):
    for run in "ab":
        db.import_activations(np.ones((1, 2)), {"n": [1], "other": [3]}, run=run)
    db.annotate({"prompt_id": [0], "n": [2]}, run="a")
    path = next(db.path.glob("annotations/*/annotation.json"))
    path.write_bytes(path.read_bytes().replace(*damage))
    db = actdb.open(db.path)
    assert db.sql("SELECT sum(other) FROM activations").fetchall() == [(6,)]
    for run in "ab" if stops_b else "a":
        with pytest.raises(actdb.Error, match="Column 'n' has added labels that cannot be read"):
            db.sql("SELECT n FROM activations WHERE run = ?", [run]).fetchall()
    if not stops_b:
        assert db.sql("SELECT n FROM activations WHERE run = 'b'").fetchall() == [(1,)]
