"""The vector functions, held to float64 NumPy."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import actdb
from tests.support.data import add_run

# Each means the same to SQL and to pandas.
conditions = st.lists(
    st.sampled_from(
        [
            "layer == 1",
            "run != 'float32'",
            "run == 'float16'",
            "label != 1",
            "pos > 3",
            "mark == 2",
            "row % 7 < 3",
            "row > 130",
        ]
    ),
    min_size=1,
    max_size=3,
).map(" and ".join)
groupings = st.lists(
    st.sampled_from(["run", "layer", "label", "topic", "mark", "pos"]), min_size=1, max_size=3, unique=True
)
V = np.linspace(-1, 2, 12)
ORDER = "ORDER BY run, layer, row"


def column(db, query, params=None):
    return np.array([value for (value,) in db.sql(query, params).fetchall()])


def norms(x):
    return np.linalg.norm(x, axis=-1)


REFERENCES = {
    "dot": lambda x, y: (x * y).sum(-1),
    "cosine": lambda x, y: (x * y).sum(-1) / norms(x) / norms(y),
    "distance": lambda x, y: norms(x - y),
    "vec_add": np.add,
    "vec_sub": np.subtract,
}


@pytest.mark.parametrize("function", REFERENCES)
@given(
    where=conditions,
    other=st.sampled_from(["'v'", str(V.tolist()), "$v", "vec('v')", "$v::FLOAT[12]"]),
    swap=st.booleans(),
)
def test_against_one_vector(world, function, where, other, swap):
    world.db.save_vector("v", V)
    x = world.x[world.frame.eval(where)]
    call = f"{function}({other}, act)" if swap else f"{function}(act, {other})"
    found = column(
        world.db, f"SELECT {call} FROM activations WHERE {where} {ORDER}", {"v": V} if "$" in other else None
    )
    assert_allclose(found, REFERENCES[function](*((V, x) if swap else (x, V))), atol=1e-5)


@pytest.mark.parametrize("function", REFERENCES)
def test_between_rows(world, function):
    joined = f"""SELECT {function}(a.act, b.act) FROM activations a JOIN activations b USING (layer, prompt_id, pos)
        WHERE a.run = 'bfloat16' AND b.run = 'float32' ORDER BY layer, a.row"""
    assert_allclose(column(world.db, joined), REFERENCES[function](world.x[:1200], world.x[2400:]), atol=1e-5)
    window = f"SELECT {function}(act, lag(act) OVER ({ORDER})) FROM activations {ORDER}"
    first, *rest = (value for (value,) in world.db.sql(window).fetchall())
    assert first is None
    assert_allclose(rest, REFERENCES[function](world.x[1:], world.x[:-1]), atol=1e-5)


@given(where=conditions)
def test_of_one_row(world, where):
    x, frame = world.x[world.frame.eval(where)], world.frame.query(where)
    basis = np.random.default_rng(0).normal(size=(3, 12))
    world.db.save_vector("basis", basis)
    expected = {
        "vec(act)": x,
        "dim(act, pos)": x[np.arange(len(x)), frame.pos],
        "norm(act)": norms(x),
        "norm(vec(act))": norms(x),
        "unit(act)": x / norms(x)[:, None],
        "vec_scale(act, pos + 0.5)": x * (frame.pos.to_numpy()[:, None] + 0.5),
        "project(act, 'basis')": x @ basis.T,
    }
    rows = world.db.sql(f"SELECT {', '.join(expected)} FROM activations WHERE {where} {ORDER}").fetchall()
    for found, reference in zip(zip(*rows, strict=True), expected.values(), strict=True):
        assert_allclose(found, reference, atol=1e-5)


@given(where=conditions, by=groupings)
def test_centroids(world, where, by):
    found = world.db.sql(
        f"SELECT {', '.join(by)}, centroid(act) FROM activations WHERE {where} GROUP BY ALL ORDER BY ALL"
    )
    expected = [world.x[group.index].mean(0) for _, group in world.frame.query(where).groupby(by, dropna=False)]
    assert_allclose([row[-1] for row in found.fetchall()], expected, atol=1e-6)


def test_centroids_in_expressions_windows_and_joins(world):
    db, x, label = world.db, world.x[:600], world.frame.label[:600].to_numpy()
    rows = "FROM activations WHERE run = 'bfloat16' AND layer = 0"
    db.save_vector("gap", db.sql(f"SELECT vec_sub(centroid(act, label = 1), centroid(act, label = 0)) {rows}"))
    assert_allclose(
        column(db, "SELECT vector FROM vectors WHERE name = 'gap'")[0],
        x[label == 1].mean(0) - x[label == 0].mean(0),
        atol=1e-6,
    )
    expected = norms(x - np.array([x[label == k].mean(0) for k in range(3)])[label])
    assert_allclose(
        column(db, f"SELECT distance(act, centroid(act) OVER (PARTITION BY label)) {rows} ORDER BY row"),
        expected,
        atol=1e-5,
    )
    joined = f"SELECT distance(act, c) FROM ({rows}) JOIN (SELECT label, centroid(act) AS c {rows} GROUP BY ALL) USING (label) ORDER BY row"
    assert_allclose(column(db, joined), expected, atol=1e-5)


def test_in_where_and_group_by_with_a_vector_for_each_row(world):
    for k in range(3):
        world.db.save_vector(f"v{k}", V + k)
    scores = (world.x * (V + world.frame.label.to_numpy()[:, None])).sum(1)
    query = "SELECT dim(act, 0) > 1 AS up, count(*) FROM (SELECT *, dot(act, 'v' || label) AS s FROM activations WHERE s > 20) GROUP BY ALL ORDER BY up"
    assert [n for _, n in world.db.sql(query).fetchall()] == np.bincount(world.x[scores > 20, 0] > 1).tolist()


def test_nulls(db):
    db.import_activations(np.array([[0.0, 0], [3, 4]]), run="base")
    some = "CASE WHEN row = 1 THEN act END"
    expected = {
        f"norm({some})": [None, 5],
        f"vec({some})": [None, [3, 4]],
        f"dot({some}, act)": [None, 25],
        "dot(act, NULL)": [None, None],
        "distance(act, CASE WHEN row = 0 THEN [1, 0] END)": [1, None],
        "dim(act, nullif(row, 0))": [None, 4],
        "cosine(act, [1, 0])": [None, 0.6],
        "unit(act)": [None, [pytest.approx(0.6), 0.8]],
        "context(act)": [None, None],
    }
    for call, values in expected.items():
        assert [value for (value,) in db.sql(f"SELECT {call} FROM activations ORDER BY row").fetchall()] == values, call
    assert db.sql(f"SELECT centroid({some}) FROM activations GROUP BY row ORDER BY row").fetchall() == [
        (None,),
        ([3, 4],),
    ]
    assert db.sql(f"SELECT centroid({some}), centroid(act, false) FROM activations").fetchall() == [([3, 4], None)]
    assert db.sql("SELECT centroid(act) FROM activations WHERE false").fetchall() == [(None,)]


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("dot(act, 'nope')", "No vector is saved as 'nope'. Saved: 'basis', 'v'"),
        ("dot(act, 'v')", "The widths differ: vector 'v' is 2 wide, and .* run 'wide' is 3"),
        ("cosine(act, [1, 2, 3, 4])", "The widths differ: the list is 4 wide"),
        ("distance(act, first(act) OVER ())", "The widths differ"),
        ("centroid(act)", "These rows have mixed widths"),
        ("dot(pos, 'v')", r"dot\(v, w\) was given integer values for v. Give the act column"),
        ("centroid(pos)", r"centroid.* was given integer values for act"),
        ("dot(act)", r"dot\(\) was given the wrong number"),
        ("dot(act, [1, NULL])", "A list used as a vector holds NULL"),
        ("dim(act, 3)", "There is no dimension 3"),
        ("dot([1, 1], 'basis')", "'basis' has 2 components"),
        ("predict(act, 'v')", "'v' is not a saved classifier|The widths differ"),
        ("centroid(act) FILTER (pos = 0)", r"centroid\(\) takes no FILTER"),
        ("vec({'array': 1::BIGINT, 'row': 0::BIGINT})", "An act belongs to no run"),
        ("vec({'array': act.array, 'row': 9::BIGINT})", "Run '.*' has no row 9"),
    ],
)
def test_mistakes_come_in_our_words(db, select, message):
    db.import_activations(np.ones((2, 2)), run="narrow")
    db.import_activations(np.ones((2, 3)), run="wide")
    db.save_vector("v", [1, 2])
    db.save_vector("basis", np.eye(2))
    with pytest.raises(actdb.Error, match=f"^({message})") as caught:
        db.sql(f"SELECT {select} FROM activations").limit(9).fetchall()
    assert "UDF" not in str(caught.value)


def test_filters_run_before_any_row_is_read(db):
    db.import_activations(np.ones((2, 2)), run="narrow")
    db.import_activations(np.ones((2, 3)), run="wide")
    assert db.sql("SELECT count(*) FROM activations WHERE dot(act, [1, 1]) > 0 AND run = 'narrow'").fetchall()[0] == (
        2,
    )
    assert db.sql("SELECT run, len(centroid(act)) FROM activations GROUP BY ALL ORDER BY run").fetchall() == [
        ("narrow", 2),
        ("wide", 3),
    ]


def test_outliers_are_announced_and_easy_to_leave_out(db):
    x = np.random.default_rng(0).normal(1, 1, (100, 16))
    x /= norms(x)[:, None]
    x[50] *= 1e4
    add_run(db, "base", x)
    for mean in (lambda: db.sql("SELECT centroid(act) FROM activations").fetchall()[0][0], db.select().mean):
        with pytest.warns(actdb.Notice, match=r"1 of its 100 rows.*AND relative_norm\(act\) < 4"):
            assert_allclose(mean(), x.mean(0), rtol=1e-6)
    kept = np.delete(x, 50, 0).mean(0)
    assert_allclose(column(db, "SELECT centroid(act) FROM activations WHERE norm(act) < 10")[0], kept, rtol=1e-6)
    assert_allclose(db.select("norm(act) < 10").mean(), kept, rtol=1e-6)


def test_joins_with_frames_files_and_relations(world, tmp_path):
    names = pd.DataFrame({"label": [0, 1], "name": ["zero", "one"]})
    names.to_csv(tmp_path / "names.csv")
    earlier = world.db.sql("FROM names")
    assert isinstance(earlier, duckdb.DuckDBPyRelation)
    for source in ("names", f"'{tmp_path}/names.csv'", "earlier"):
        query = f"SELECT count(*) FROM activations JOIN {source} USING (label) WHERE name = ?"
        assert world.db.sql(query, [np.str_("one")]).fetchall()[0] == ((world.frame.label == 1).sum(),)
    assert len(world.db.select("label IN (SELECT label FROM names)")) == (world.frame.label < 2).sum()
    assert earlier.join(world.db.sql("SELECT 1 AS label"), "label").df().name.tolist() == ["one"]


def test_context_is_the_prompt_s_own_text(db, tiny):
    db.ingest(["abcdef", "né!"], tiny("llama", True).folder, layers=0)
    db.ingest(["abc"], tiny("llama", True).folder, layers=0, tokens="mean", run="pooled")
    found = column(db, "SELECT context(act, 2) FROM activations ORDER BY run, row").tolist()
    assert found[:2] == ["[[<|end|>]]ab", "[[a]]bc"]
    assert found[4:7] == ["bc[[d]]ef", "cd[[e]]f", "de[[f]]"]
    assert found[9:] == ["n[[é]]!", "n[[é]]!", "é[[!]]", "[[abc]]"]


def test_a_vector_saved_again_is_the_one_used(db):
    db.import_activations(np.ones((1, 2)), run="base")
    for value in (1, 2):
        actdb.open(db.path).save_vector("v", [value, 0])
        assert db.sql("SELECT dot(act, 'v') FROM activations").fetchall()[0] == (value,)
    for bad in ([np.nan], [], [[1], [1, 2]], np.ones((1, 1, 1)), db.sql("SELECT 1"), db.sql("SELECT [1], [2]")):
        with pytest.raises(actdb.Error, match="(?i)vector 'v'"):
            db.save_vector("v", bad)


def test_a_mistyped_store_is_pointed_out(db):
    with pytest.warns(actdb.Notice, match="There is no store at"):
        assert len(db.select()) == 0
