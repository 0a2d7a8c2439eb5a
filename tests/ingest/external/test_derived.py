"""Runs of vectors that stand for stored rows: from a query, or imported with `rows_of`."""

import numpy as np
import pyarrow as pa
import pytest

import actdb
from tests.support.models import assert_rows, ragged

TEXTS = [f"{text} x{i}" for i, text in enumerate(ragged(12))]
DELTA = """
    SELECT a.act, vec_sub(a.act, b.act) AS vector FROM activations a JOIN activations b USING (layer, row)
    WHERE a.run = 'edited' AND b.run = 'base'"""
KEPT = "* EXCLUDE (run, edit, act, row, checkpoint), context(act)"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny):
    db = actdb.open(tmp_path_factory.mktemp("derived"))
    prompts = {"text": TEXTS, "label": [i % 2 for i in range(12)]}
    db.ingest(prompts, tiny().folder, layers="1-2")
    db.ingest(prompts, tiny().folder, layers="1-2", run="edited", edit="zero:heads=0.1", tag="seed=3")
    db.annotate(db.sql("SELECT prompt_id, pos, token = ' ' AS is_gap FROM tokens WHERE run = 'base'"))
    return db


def lines(db, where):
    return db.sql(f"SELECT {KEPT} FROM activations WHERE {where} ORDER BY layer, row").fetchall()


def test_differences_go_wherever_rows_go(runs, tiny, cli):
    assert cli("derive", runs.path, "delta", f"{DELTA} ORDER BY hash(a.row)").status == 0
    base, edited, delta = (runs.select(f"run = '{run}'") for run in ("base", "edited", "delta"))
    np.testing.assert_allclose(delta.numpy(), edited.numpy() - base.numpy(), atol=1e-6)
    assert lines(runs, "run = 'delta'") == lines(runs, "run = 'edited'")
    assert len(runs.probe(delta, "is_gap", folds=2).table) == len(runs.compare("base", "delta").table) == 2
    assert runs.show(delta, "pos").html.count("pos 3: ") == runs.show(edited, "pos").html.count("pos 3: ") > 0
    runs.ingest(TEXTS, tiny().folder, layers=1, run="patched", edit="patch:from=delta:layers=1")
    assert_rows(runs.select("run = 'patched'").numpy(), delta.where("layer = 1").numpy())
    assert runs.derive("delta", DELTA).n_parts_to_do == 0
    assert runs.verify() == []


def test_pooled_words_and_layers_side_by_side(runs):
    words = """
        SELECT arg_max(act, pos) AS act, centroid(act) AS vector FROM activations
        WHERE run = 'base' AND layer = 2 GROUP BY prompt_id, pos // 3"""
    runs.derive("words", runs.sql(words))
    base = runs.select("run = 'base' AND layer = 2")
    groups = base.metadata("prompt_id * 100 + pos // 3")[0].to_numpy()
    assert_rows(
        runs.select("run = 'words'").numpy(), np.stack([base.numpy()[groups == g].mean(0) for g in np.unique(groups)])
    )
    assert lines(runs, "run = 'words'") == lines(
        runs, "run = 'base' AND layer = 2 AND (pos % 3 = 2 OR pos_from_end = 0)"
    )

    both = """
        SELECT b.act, vec(a.act) || vec(b.act) AS vector FROM activations a JOIN activations b USING (run, row)
        WHERE run = 'base' AND a.layer = 1 AND b.layer = 2"""
    with pytest.raises(actdb.Error, match="other values"):
        runs.derive("words", both)
    runs.derive("words", runs.sql(both).to_arrow_table(), replace=True, store_dtype="int8")
    expected = np.hstack([runs.select(f"run = 'base' AND layer = {layer}").numpy() for layer in (1, 2)])
    assert_rows(runs.select("run = 'words'").numpy(), expected, 0.02)
    assert runs.verify() == []


def test_a_derived_run_outlives_its_source(db):
    db.import_activations(np.eye(3), {"text": ["a", "b", "c"], "label": [5, 6, 7]}, run="base")
    db.derive("some", "SELECT act, act AS vector FROM activations WHERE label > 5")
    db.remove("base")
    assert db.sql("SELECT text, label, vec(act) FROM activations ORDER BY row").fetchall() == [
        ("b", 6, [0, 1, 0]),
        ("c", 7, [0, 0, 1]),
    ]
    assert db.verify() == []


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT act FROM {base}", "Give it one `act`"),
        ("SELECT act, 1 AS vector FROM {base}", "holds INTEGER values"),
        ("SELECT row AS act, [1] AS vector FROM {base}", "does not hold handles"),
        ("SELECT act, [1] AS vector FROM {base} AND pos < 0", "no rows"),
        ("SELECT act, if(row = 7, NULL, [1]) AS vector FROM {base}", "is NULL"),
        ("SELECT act, [1, NULL] AS vector FROM {base}", "holds NULL"),
        ("SELECT if(row = 7, NULL, act) AS act, [1] AS vector FROM {base}", "act is NULL"),
        ("SELECT act, range(1 + row % 2) AS vector FROM {base}", r"widths \[1, 2\]"),
        ("SELECT act, ['nan'::FLOAT] AS vector FROM {base}", "NaN"),
        ("SELECT act, [1] AS vector FROM range(2), {base}", "several vectors"),
        ("SELECT act, [1] AS vector FROM {base} AND row <> layer", "have other rows"),
        ("SELECT act, [1] AS vector FROM {base} OR run = 'edited'", "Take it from one run"),
        ("SELECT {{'array': act.array, 'row': row + 1}} AS act, [1] AS vector FROM {base}", "has no row"),
    ],
)
def test_refusals(runs, query, message):
    with pytest.raises(actdb.Error, match=message):
        runs.derive("bad", query.format(base="activations WHERE run = 'base'"))
    assert not runs.sql("FROM runs WHERE run = 'bad'").fetchall()


def test_imports_keep_the_text_and_labels_of_the_rows_that_they_stand_for(runs):
    whole, some = "run = 'base' AND layer = 2", "run = 'base' AND layer = 2 AND pos % 2 = 1"
    for where, metadata in ((whole, None), (some, runs.select(some).metadata())):
        vectors = 2 * runs.select(where).numpy()
        runs.import_activations(vectors, metadata, run="twice", layer=2, rows_of="base", replace=True)
        np.testing.assert_array_equal(runs.select("run = 'twice'").numpy(), vectors)
        assert lines(runs, "run = 'twice'") == lines(runs, where)
    for metadata, message in [
        (None, "There are 2 vectors"),
        ({"prompt_id": [0, 0]}, "Give those two"),
        ({"prompt_id": [0, 0], "pos": [0, 1], "new": [1, 2]}, "with annotate"),
        ({"prompt_id": [0, 0], "pos": [1, 0]}, "out of order"),
        (pa.table({"prompt_id": [0, 0], "pos": [0, 99]}), "no row for pos 99 of prompt 0"),
    ]:
        with pytest.raises(actdb.Error, match=message):
            runs.import_activations(np.eye(2), metadata, run="bad", rows_of="base")
    assert runs.verify() == []
