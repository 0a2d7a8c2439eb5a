import json
import random

import pytest
import torch

import actdb
import actdb.studies
from actdb.studies import comparisons, heads, removal, tasks
from actdb.studies.options import HeadsOptions
from tests.models import assert_rows


def test_a_patch_that_goes_on_after_the_prompt(db, tiny):
    model, prompts = tiny("llama"), {"text": ["abcd", "ba"], "answer": [" xyz"] * 2}
    db.ingest(["cab", "bbb"], model.folder, run="donor", layers=1, sites="attn_out")
    edit = "patch:from=donor:site=attn_out:layers=1:align=left"
    for after in (0, -1):
        db.ingest(
            prompts, model.folder, run=f"r{after}", layers=2, edit=f"{edit}:after={after}", score="answer", generate=4
        )
        for i, (text, donor) in enumerate(zip(prompts["text"], ["cab", "bbb"], strict=True)):
            source = torch.tensor(model.solo(donor, "attn_out", 1))

            def patch(rows, source=source, text=text, after=after):
                n = len(text)
                rows[: min(n, 3)], rows[n:] = source[:n], source[after]

            where = f"run = 'r{after}' AND prompt_id = {i}"
            with model.editing(("attn_out", 1, patch)):
                assert_rows(db.select(where).numpy(), model.solo(text))
                found = db.sql(
                    f"SELECT logprob, continuation_ids FROM scores JOIN generations USING (run, prompt_id) WHERE {where}"
                )
                assert found.fetchall() == [(pytest.approx(model.score(text, " xyz"), rel=1e-4), model.greedy(text, 4))]
    for bad, message in (("after=3", "no row for position 3"), ("after=0:positions=prompt", "would do nothing")):
        with pytest.raises(actdb.Error, match=message):
            db.ingest(prompts, model.folder, run="bad", edit=f"{edit}:{bad}", score="answer")


def test_the_logs_grid_of_wordings():
    lines = comparisons.comparisons(comparisons.number_pairs(HeadsOptions().filled()))
    reworded = [line for line in lines if line["family"] == "rewordings"]
    assert [sum(line["change"] == change for line in reworded) for change in heads._WEIGHTS] == [9, 10, 7, 5, 5]
    assert len({line["text"] for line in reworded}) == 36
    assert lines[0]["text"] == reworded[0]["text"] == "Q: Which is bigger: 9.8 or 9.11?\nA:"
    assert all(float(line["bigger"]) > float(line["smaller"]) for line in lines[:50])
    assert len(actdb.studies.reword("Why {not}?")) == 21


@pytest.mark.parametrize(("n_heads", "n_splits"), [(8, 35), (12, 462), (32, 462)])
def test_splits_of_the_heads(n_heads, n_splits):
    splits = heads._splits(n_heads, 0)
    assert splits[0][0] == list(range(0, n_heads, 2))
    assert len({frozenset(map(tuple, split)) for split in splits}) == n_splits
    assert all(sorted(a + b) == list(range(n_heads)) and len(a) == len(b) for a, b in splits)


def test_removing_words():
    text = "The cat's bowl, a well-known one, is at 3.5 m."
    found = {name: removal.without(text, rule) for name, rule in removal.classes(["BOWL"]).items()}
    assert found == {
        "stop words": "cat's bowl, well-known one, 3.5.",
        "punctuation": "The cat's bowl a well known one is at 3.5 m",
        "both": "cat's bowl well known one 3.5",
        "articles": "cat's bowl, well-known one, is at 3.5 m.",
        "your words": "The cat's, a well-known one, is at 3.5 m.",
    }
    controls = {
        removal.without("the a b c d e the", removal.classes([])["articles"], random.Random(i)) for i in range(9)
    }
    assert len(controls) > 3
    assert {len(control.split()) for control in controls} == {4}


def test_the_real_layouts(tmp_path):
    (tmp_path / "a.csv").write_text('"Two, plus 2?",3,4,4,007,B\n')
    (tmp_path / "b.csv").write_text("Question;A;B;C;D;Answer\r\n\r\nTwo, plus 2?;3;4;4;007;b\r\n")
    (tmp_path / "c.jsonl").write_text(
        json.dumps({"question": "Two, plus 2?", "choices": ["3", "4", "4", "007"], "answer": 1})
    )
    (question,) = set(questions := tasks.read_choices(tmp_path / "?.*"))
    assert len(questions) == 3
    assert removal.derived([question], str.upper, letters=True) == [
        {
            "text": "TWO, PLUS 2?\nA. 3\nB. 4\nC. 4\nD. 007\nAnswer:",
            "right_answer": "a1",
            "a0": " A",
            "a1": " B",
            "a2": " C",
            "a3": " D",
        }
    ]
    (tmp_path / "qa1.json").write_text(
        json.dumps([{"input": "Text.", "question": "Where? ", "target": t} for t in "yx"])
    )
    assert tasks.read_stories(tmp_path / "qa1.json")[0] == tasks.Question(
        "Text.", ("x", "y"), 1, "\nQuestion: Where?\nAnswer:"
    )
    (tmp_path / "a.csv").write_text("q,1,2,3,4,E\n")
    with pytest.raises(actdb.Error, match="answer in line 1 of .* is 'E'"):
        tasks.read_choices(tmp_path / "a.csv")
