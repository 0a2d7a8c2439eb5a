"""With skip_bad, a file with bad lines gives the run that it would give without them."""

import json

import polars as pl
import pyarrow.parquet as pq
import pytest

import actdb
from actdb.ingest.plans import batches
from actdb.ingest.prompts import pieces
from tests.ingest.prompts.test_chats import PLAIN, chat, tokenizer_with
from tests.support.models import assert_rows
from tests.support.planning_cases import stage

pytestmark = pytest.mark.filterwarnings("ignore:.*prompts cannot be used", "ignore:.*goes on within")


def lines(*records):
    return [record if isinstance(record, str) else json.dumps(record) for record in records]


GOOD = [{"text": f"cat {i}", "n": i, "next": " a"} for i in range(4)]
PICTURE = [{"role": "user", "content": [{"type": "image"}]}]
# Each case: the file's suffix, options, its lines, and a word of the reason for each bad line.
CASES = {
    "texts": (
        "jsonl",
        {"max_tokens": 8, "score": "next", "span": "regex=cat", "edit": "zero:layers=0:positions=n"},
        lines("{", GOOD[0], {"text": "cat" * 9}, GOOD[1], {"text": ""}, {"text": "dog"}, GOOD[2], {"text": 7}, GOOD[3]),
        {1: "not valid JSON", 3: "The prompt ('catcat", 5: "is empty", 6: "no token in span", 8: "one type"},
    ),
    "half a pair": ("jsonl", {}, lines({"text": "\ud800"}, GOOD[0]), {1: "Cannot store"}),
    "cells": ("csv", {"template": "{a}"}, ["a,n", "x,1", "y", ",2", "z,3"], {3: "1 cells", 4: "is empty"}),
    "chats": (
        "jsonl",
        {"role": "assistant"},
        lines(*({"messages": one} for one in (PICTURE, chat("a", "b"), chat("c"), [], chat("d", "e")))),
        {1: "no images", 3: "no token of role", 4: "is empty"},
    ),
    "ids": ("jsonl", {}, lines([1, -1], [1, 2], [999], [3]), {1: "token ids [1, -1]", 3: "token id 999"}),
    "words": (
        "jsonl",
        {"words_column": "w", "tokens": "last", "max_tokens": 4},
        lines(
            {"w": ["abcde"], "n": [0]}, {"w": ["a", "b"], "n": [1, 2]}, {"w": ["c"], "n": []}, {"w": ["d"], "n": [3]}
        ),
        {1: "5 tokens", 3: "one label"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_rest_is_as_if_the_bad_lines_were_not_there(db, tiny, tmp_path, monkeypatch, name):
    suffix, options, content, reasons = CASES[name]
    monkeypatch.setattr(batches, "_BATCH_CHARS", 20)
    monkeypatch.setattr(pieces, "BATCH_ROWS", 5)
    tokenizer_with(PLAIN).save_pretrained(tmp_path / "tokenizer")
    options = options | {"model": tiny("llama").folder, "layers": 1, "tokenizer": tmp_path / "tokenizer"}
    options["add_special_tokens"] = False
    dirty, clean = tmp_path / f"dirty.{suffix}", tmp_path / f"clean.{suffix}"
    dirty.write_text("\n".join(content))
    clean.write_text("\n".join(line for number, line in enumerate(content, 1) if number not in reasons))
    with pytest.raises(actdb.Error):
        db.ingest(dirty, **options)
    with pytest.warns(actdb.Notice, match=f"{len(reasons)} prompts cannot be used"):
        db.ingest(dirty, run="dirty", skip_bad=True, **options)
    db.ingest(clean, run="clean", skip_bad=True, **options)

    skipped = db.sql("SELECT run, source, line, reason FROM skipped_prompts ORDER BY line").fetchall()
    assert [line[:3] for line in skipped] == [("dirty", str(dirty), number) for number in reasons]
    assert all(reasons[number] in reason for _, _, number, reason in skipped), skipped
    for view, left_out in (("tokens", "run, dataset"), ("scores", "run")):
        found = [
            db.sql(f"SELECT * EXCLUDE ({left_out}) FROM {view} WHERE run = '{run}' ORDER BY 1, 2")
            for run in ("dirty", "clean")
        ]
        assert found[0].fetchall() == found[1].fetchall()
    assert_rows(db.select("run = 'dirty'").numpy(), db.select("run = 'clean'").numpy())
    assert db.verify() == []


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["", ""], {}, "No prompt can be used. The first fault: .* is empty"),
        (["abc", "abd"], {"max_tokens": 2}, "No prompt can be used. The first fault: .* has 3 tokens"),
        ({"question": ["a"]}, {}, "no column 'text'"),
        (["a"], {"role": "user"}, "needs chats"),
    ],
)
def test_a_mistake_in_the_call_is_not_skipped(db, tiny, prompts, options, message):
    with pytest.raises(actdb.Error, match=message):
        db.ingest(prompts, tiny().folder, skip_bad=True, **options)


def staged(folder, prompts, **options):
    """The ids of the dataset and of its tokens, and the labels of any words."""
    folder.mkdir()
    dataset, plan = stage(folder, prompts, tokenizer_with(PLAIN), **options)
    labels = folder / "labels.parquet"
    return dataset.id, plan.token_ids, pq.read_table(labels).to_pylist() if labels.exists() else None


@pytest.mark.parametrize("n_before", [1, 2])  # the bad record is among good ones, or alone in the last batch
@pytest.mark.parametrize(
    ("good", "bad", "options"),
    [
        ({"messages": chat("a")}, None, {}),
        ({"messages": chat("a")}, "timeout", {}),
        ({"text": "a"}, {}, {}),
        ({"q": "a", "r": "b"}, {}, {"template": "{q}{r}"}),
        ({"text": "a"}, {"text": ["a"]}, {}),
        ({"input_ids": [1, 2]}, {"input_ids": [1, "x"]}, {}),
        ({"input_ids": [1, 2]}, {"input_ids": [1, 2.5]}, {}),
        ({"w": ["a"], "n": [1]}, {"w": ["a", 1], "n": [1, 2]}, {"words_column": "w"}),
        ({"w": ["a"], "n": [1]}, {"w": ["a", "b"], "n": [1, "O"]}, {"words_column": "w"}),
    ],
)
def test_one_bad_record_does_not_change_how_the_others_are_read(tmp_path, monkeypatch, good, bad, options, n_before):
    monkeypatch.setattr(pieces, "BATCH_ROWS", 2)
    found = staged(tmp_path / "dirty", [*[good] * n_before, bad], skip_bad=True, **options)
    assert found == staged(tmp_path / "clean", [good] * n_before, **options)


@pytest.mark.parametrize("options", [{}, {"window": 2}])
def test_rows_are_picked_from_a_polars_frame(tmp_path, options):
    records = [{"text": text, "more": {"tags": [text], "none": [None, None]}} for text in ("a", "", "b")]
    stage(tmp_path, pl.DataFrame(records), tokenizer_with(PLAIN), skip_bad=True, add_special_tokens=False, **options)
    assert pq.read_table(tmp_path / "prompts.parquet", columns=["text", "more"]).to_pylist() == records[::2]
