"""Prompts that come split into words get a row and a label for each."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import actdb
from tests.support.models import assert_rows
from tests.support.planning_cases import make_tokenizer, stage

TREEBANK = """# sent_id = s1
# text = Vu du 1.
1\tVu\tvoir\tVERB\t_\t_\t0\troot\t_\t_
2-3\tdu\t_\t_\t_\t_\t_\t_\t_\t_
2\tde\tde\tADP\t_\t_\t4\tcase\t_\t_
3\tle\tle\tDET\t_\t_\t4\tdet\t_\t_
3.1\tx\tx\tX\t_\t_\t_\t_\t_\t_
4\t1 0\t_\tNUM\t_\t_\t1\tobl\t_\t_

1\t_\t_\tSYM\t_\t_\t0\troot\t_\t_"""


@pytest.mark.parametrize("tokens", ["first", "last", "mean"])
def test_a_row_for_each_word_of_a_treebank(db, tiny, tmp_path, tokens):
    (tmp_path / "a.conllu").write_text(TREEBANK)
    for _ in range(2):  # the same call again adds nothing
        db.ingest(tmp_path / "a.conllu", tiny().folder, layers=2, tokens=tokens)
    assert db.sql("SELECT word_no, word, lemma, upos, head, sent_id FROM activations ORDER BY row").fetchall() == [
        (0, "Vu", "voir", "VERB", 0, "s1"),
        (1, "de", "de", "ADP", 4, "s1"),
        (2, "le", "le", "DET", 4, "s1"),
        (3, "1 0", None, "NUM", 1, "s1"),
        (0, "_", "_", "SYM", 0, None),
    ]
    solo = tiny().solo("Vu de le 1 0")
    words = [solo[0:2], solo[3:5], solo[6:8], solo[9:12], tiny().solo("_")]
    pick = {"first": lambda rows: rows[0], "last": lambda rows: rows[-1], "mean": lambda rows: rows.mean(0)}[tokens]
    assert_rows(db.select().numpy(), np.array([pick(rows) for rows in words]))
    assert db.verify() == []


def test_other_labels_of_the_same_words_stay_apart(db, tiny):
    db.import_activations(np.eye(1), {"tag": ["text"]}, run="earlier")
    for run, tags in (("a", [1, 2]), ("b", [3, 4])):
        with pytest.warns(actdb.Notice, match="shown as 'tag_number'"):
            db.ingest({"w": [["x", "y"]], "tag": [tags]}, tiny().folder, run=run, words_column="w", layers=0)
    found = db.sql(
        "SELECT run, list(tag_number ORDER BY pos) FROM activations WHERE run < 'e' GROUP BY run ORDER BY run"
    )
    assert found.fetchall() == [("a", [1, 2]), ("b", [3, 4])]


def labelled(folder, prompts, **options):
    stage(folder, prompts, make_tokenizer("<s> $A"), words_column="w", **options)
    query = f"FROM '{folder}/labels.parquet' JOIN '{folder}/rows.parquet' USING (prompt_id, pos) ORDER BY row"
    with duckdb.connect() as connection:
        return connection.sql(query).to_arrow_table()


def test_words_are_found_in_a_text_of_their_own(tmp_path):
    records = [{"text": "the  cat,é", "w": ["the", "cat", ",", "é"], "n": [1, 2, None, 4]}, {"text": "a", "w": ["a"]}]
    found = labelled(tmp_path, records, tokens="first")
    assert (found["n"].to_pylist(), found["char_end"].to_pylist()) == ([1, 2, None, 4, None], [3, 8, 9, 10, 1])


@pytest.mark.parametrize(
    "table",
    [
        pl.DataFrame({"w": [["a", "b"]], "tag": [["X", "Y"]]}),
        pl.DataFrame({"w": [["a", "b"]], "tag": pl.Series([["X", "Y"]], dtype=pl.List(pl.Categorical))}),
        pa.table({"w": [["a", "b"]], "tag": pa.array([["X", "Y"]], pa.list_(pa.string(), 2))}),
        [{"w": ("a", "b"), "tag": ("X", "Y")}],
    ],
)
def test_labels_in_any_kind_of_list(tmp_path, table):
    assert labelled(tmp_path, table, tokens="last")["tag"].to_pylist() == ["X", "Y"]


def test_a_field_that_only_one_treebank_fills(tmp_path):
    (tmp_path / "a.conllu").write_text(TREEBANK)
    (tmp_path / "b.conllu").write_text(TREEBANK.replace("VERB\t_", "VERB\tV"))
    stage(tmp_path, tmp_path / "*.conllu", make_tokenizer(), tokens="last")
    assert pq.read_table(tmp_path / "labels.parquet")["xpos"].to_pylist().count("V") == len("Vu")
    with pytest.raises(actdb.Error, match="split into words cannot take span"):
        stage(tmp_path, tmp_path / "a.conllu", make_tokenizer(), span="regex=e")


@pytest.mark.filterwarnings("ignore:1 prompts were cut")
def test_a_word_that_is_cut_has_no_row(tmp_path):
    found = labelled(tmp_path, {"w": [["the", "dog"]]}, tokens="last", max_tokens=4, truncate=True)
    assert found["word"].to_pylist() == ["the"]


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        ([{"w": {"a": 1}}], {}, "Give a list of texts"),
        ([{"w": ["a"], "n": [1]}, {"w": ["b"], "n": ["O"]}], {}, "labels in 'n' are of several types"),
        ([{"text": "cat", "w": ["c", "at"]}], {}, "one token for both 'c' and 'at'"),
        ([{"text": "du", "w": ["de", "le"]}], {}, "does not go on with its word 'de'.*text_column='w'"),
        ([{"w": ["a"], "n": [1]}, {"w": ["a", "b"], "n": [1]}], {}, "2 words in item 1 .* 'n' is .1."),
        ([{"w": ["a", " "]}], {}, "none blank"),
        ([{"w": "a b"}], {}, "Give a list of texts"),
        ([{"words": ["a"]}], {}, "no column 'w'"),
        ([{"w": ["a"]}], {"window": 4}, "cannot take window="),
    ],
)
def test_refusals(tmp_path, records, options, message):
    with pytest.raises(actdb.Error, match=message):
        labelled(tmp_path, records, **options)
