"""A seed means the folds that it has always meant, whatever DuckDB's own hash becomes."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import actdb
from actdb.probes.folds import Split
from actdb.probes.options import unit_expression
from actdb.query.sql import hashing

# These tests alone need DuckDB's hash to be that of 2.0. The folds below hold ours in any version.
with_duckdb_2_0 = pytest.mark.skipif(not duckdb.__version__.startswith("2.0."), reason="its hash may have changed")


def change_duckdb_s_hash(db, monkeypatch):
    monkeypatch.setattr(hashing, "duckdb_agrees", lambda: False)
    db.sql("CREATE MACRO hash(a) AS md5_number_lower(a::VARCHAR)")


@pytest.mark.parametrize("is_changed", [False, True])
def test_the_folds_of_seed_0(db, monkeypatch, is_changed):
    if is_changed:
        change_duckdb_s_hash(db, monkeypatch)
    prompts = "SELECT range AS prompt_id, repeat('ab', range) AS text FROM range(20)"
    for group, expected in [(None, "30213440132441021203"), ("prompt_id", "31324342002013240411")]:
        hashes = db.sql(f"SELECT {unit_expression(group, [])} AS u FROM ({prompts}) ORDER BY prompt_id").fetchnumpy()[
            "u"
        ]
        split = Split.deal(np.sort(hashes), hashes.argsort() % 2, folds=5, seed=0, tuning=False)
        assert "".join(map(str, split.fold_of(hashes))) == expected


@with_duckdb_2_0
def test_ours_is_the_hash_of_duckdb_2_0(db):
    random, n = np.random.default_rng(0), 3000
    columns = {
        kind: np.frombuffer(random.bytes(8 * n), kind)[:n]
        for kind in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")
    }
    columns["special"] = random.choice([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf], n)
    columns["flag"] = random.random(n) < 0.5
    columns["words"] = ["".join(random.choice(list("ab é\0😀"), size)) for size in random.integers(40, size=n)]
    rows = pa.table({name: pa.array(values, mask=random.random(n) < 0.1) for name, values in columns.items()})
    singles = [[name] for name in (*columns, "encode(words)", "special::FLOAT", "NULL", "[i1]", "i1::DECIMAL(9, 2)")]
    for names in (*singles, ["words", "i8"], ["u8", "7"], ["u8", "5000000000"], list(columns)):
        ours = f"{hashing.UDF}({', '.join(f'{name}, hash({name})' for name in names)})"
        assert db.sql(f"SELECT count_if({ours} = hash({', '.join(names)})) FROM rows").fetchall() == [(len(rows),)], (
            names
        )


@with_duckdb_2_0
def test_duckdb_s_hash_is_used_only_while_it_agrees(monkeypatch):
    assert hashing.hash_sql("a", "b") == "hash(a, b)"
    monkeypatch.setattr(hashing, "_TEXT_START", 1)
    assert not hashing.duckdb_agrees.__wrapped__()


def test_results_outlast_a_change_of_duckdb_s_hash(db, monkeypatch):
    db.import_activations(np.random.default_rng(0).normal(size=(200, 4)), {"label": np.arange(200) % 2}, run="base")

    def results():
        return db.probe(None, kind="lda", group="row / 2").table, db.centroids(None, seed=3).table

    before = results()
    change_duckdb_s_hash(db, monkeypatch)
    assert results() == before
    with pytest.warns(actdb.Notice, match="may split groups of type list"):
        db.probe(None, kind="lda", group="[row]")
