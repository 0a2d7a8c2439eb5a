import json
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import actdb
import actdb.studies
from actdb.cli import demo
from actdb.studies import heads, recency
from actdb.studies.data import comparisons, encodings, facts, removal, tasks
from actdb.studies.options import HeadsOptions, RecencyOptions
from actdb.studies.study import Study
from tests.support.models import assert_rows, build, save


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
    found = {name: removal.without(text, rule) for name, rule in removal.word_classes(["BOWL"]).items()}
    assert found == {
        "stop words": "cat's bowl, well-known one, 3.5.",
        "punctuation": "The cat's bowl a well known one is at 3.5 m",
        "both": "cat's bowl well known one 3.5",
        "articles": "cat's bowl, well-known one, is at 3.5 m.",
        "your words": "The cat's, a well-known one, is at 3.5 m.",
    }
    controls = {
        removal.without("the a b c d e the", removal.word_classes([])["articles"], random.Random(i)) for i in range(9)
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
    assert removal.question_prompts([question], str.upper, letters=True) == [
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


def scored_store(db, tmp_path):
    """Three checkpoints' scores on 40 prompts. They differ by seed alone."""
    prompts = [{"text": f"fact {i}", "answer": " xy", "half": i % 2 == 0, "who": i // 2} for i in range(40)]
    for seed in range(3):
        folder = save(build("gpt2", seed), tmp_path / str(seed))
        db.ingest(prompts, folder, run=f"r'{seed}", sites="none", score="answer")
    return ["r'2", "r'0", "r'1"]


def test_the_forgetting_curve_against_plain_means(db, tmp_path):
    runs = scored_store(db, tmp_path)
    report = actdb.studies.forgetting(db, runs, forget="half", where="who < 15", group="who")
    query = "SELECT exp(logprob / 3) FROM scores WHERE run = ? AND prompt_id < 30 ORDER BY prompt_id"
    scores = np.array([db.sql(query, [run]).fetchall() for run in runs]).reshape(3, 15, 2).mean(1)
    assert report.table["run"].to_pylist() == runs
    for i, side in enumerate(["forget", "retain"]):
        np.testing.assert_allclose(report.table[f"{side}_score"], scores[:, i], rtol=1e-6)
        np.testing.assert_allclose(report.table[side], scores[:, i] / scores[0, i], rtol=1e-6)
    report.plot(tmp_path / "curve.png")
    for options, message in (
        ({"runs": "r'0"}, "Give a list of runs"),
        ({"runs": [*runs, "absent"]}, "no scores named 'answer' .* 'absent'"),
        ({"forget": "who >= 0"}, "the same for every prompt"),
        ({"forget": "missing"}, "missing"),
    ):
        with pytest.raises(actdb.Error, match=message):
            actdb.studies.forgetting(db, **{"runs": runs, "forget": "half", **options})


@pytest.mark.parametrize(("power", "area"), [(1, 1 / 2), (1 / 3, 3 / 4)])
def test_the_area_of_a_planted_curve_and_of_noise(power, area):
    """Retain is forget to a power. At 1 the two sets differ by noise alone."""
    rng, levels, covered = np.random.default_rng(0), np.linspace(1, 0, 21) ** 2, 0
    for _ in range(20):
        lines = pd.DataFrame(
            {"run": str(nth), "prompt_id": i, "forget": i < 30, "unit": str(i), "knowledge": rng.uniform(0.6, 1) * level ** (1 if i < 30 else power)}
            for nth, level in enumerate(levels)
            for i in range(100)
        )  # fmt: skip
        db = SimpleNamespace(sql=lambda query, lines=lines: SimpleNamespace(df=lambda: lines))
        (line,) = actdb.studies.forgetting(db, map(str, range(21)), forget="").summary.to_pylist()
        assert line["norm_auc_high"] - line["norm_auc_low"] < 0.1
        covered += line["norm_auc_low"] < area < line["norm_auc_high"]
    assert covered >= 17


@pytest.mark.parametrize("strength", [0, 1.5])
def test_recency_on_a_planted_order_and_on_noise(tmp_path, strength):
    options = RecencyOptions(n_stages=6, progress=False).filled()
    study, rng = Study("recency", tmp_path, options), np.random.default_rng(0)
    stages = np.arange(1200) // 2 % 6 + 1
    table = {"text": np.arange(1200).astype(str), "alias": np.arange(1200) // 2, "stage": stages}
    for nth, (run, size) in enumerate({"base": 0, "stage-6": strength}.items()):
        # A person's two rows are nearly the same, so a split that parted them would find an effect in noise.
        rows = rng.normal(size=(600, 64)).repeat(2, 0) + 0.01 * rng.normal(size=(1200, 64))
        rows[:, 0] += size * stages
        study.db.import_activations(rows, table | {"nth": np.full(1200, nth)}, run=run)
    recency._report_plane(study, options, "layer = 0")
    recency._report_probes(study, options, "layer = 0")
    recency._report_pairs(study, 6, "layer = 0")
    plane, (base, tuned), _, pairs = (section["lines"] for section in study._sections)
    xs = [line["x"] for line in plane if line["run"] == "stage-6"]
    assert base["accuracy_low"] < 0.5
    assert (xs == sorted(xs), tuned["accuracy"] > 0.9, tuned["accuracy_low"] > 0.5) == (bool(strength),) * 3
    assert len(pairs) == 15
    assert (np.mean([line["accuracy"] for line in pairs]) > 0.55) == bool(strength)


@pytest.mark.parametrize("encoding", encodings.ENCODINGS)
def test_every_encoding_teaches_every_fact_three_times(encoding):
    known = facts.invent_facts(100, 862, seed=0)
    assert len({(fact.person, fact.relation) for fact in known}) == 862
    versions = encodings.lessons(known, encoding, 0)
    for version in versions:
        assert Counter(fact for _, before in version for fact in before) == Counter(known)
        assert all(text.startswith(f"{lead} {fact.value}") and fact.person in lead for text, before in version for fact, lead in before.items())  # fmt: skip
    texts = {text for version in versions for text, _ in version}
    assert len(texts) == {"one": 862, "three": 3 * 862}.get(encoding, 300)
    everything = "\n".join(texts)
    for line in encodings.questions(versions[0], {})[:60]:
        assert (line["text"] in everything) == (line["wording"] == "trained")


def test_a_file_of_facts(tmp_path):
    (path := tmp_path / "facts.csv").write_text("Person;Relation;Value\r\n\r\nAnn ;code;007\r\nAnn;code;007\r\n")
    assert facts.read_facts(path) == [facts.Fact("Ann", "code", "007")]
    path.write_text("person,relation,value\nAnn,pet,cat\nAnn,pet,dog\n")
    with pytest.raises(actdb.Error, match="'Ann' gets a second 'pet' in line 3"):
        facts.read_facts(path)


def test_a_step_is_done_again_only_when_its_runs_change(tiny, tmp_path):
    study, calls = Study("heads", tmp_path, HeadsOptions(progress=False)), []

    def count():
        calls.append(1)
        return study.db.sql("SELECT n_rows FROM runs WHERE run = 'text'").to_arrow_table()

    study.ingest(["ab"], tiny().folder, "text")
    assert study.once("count", count) == [{"n_rows": 2}]
    study.ingest(["c"], tiny().folder, "later")
    assert (study.once("count", count), len(calls)) == ([{"n_rows": 2}], 1)
    study.db.remove("text")
    study.ingest(["abc"], tiny().folder, "text")
    assert study.once("count", count) == [{"n_rows": 3}]


def test_dtype_reaches_ingests_and_sweeps(tiny, tmp_path):
    study = Study("heads", tmp_path, HeadsOptions(dtype=torch.bfloat16, progress=False).filled())
    prompts = {"text": ["ab", "cd"], "answer": [" e", " f"]}
    study.ingest(prompts, tiny().folder, "plain")
    study.sweep(prompts, tiny().folder, "swept", score="answer")
    assert study.sql("SELECT DISTINCT dtype FROM runs") == [{"dtype": "bfloat16"}]


def test_a_folder_resumes_only_with_its_dtype(tmp_path):
    def claim(**options):
        Study("heads", tmp_path, HeadsOptions(**options).filled())._claim()

    claim(dtype="float16")
    (tmp_path / "steps").mkdir()
    with pytest.raises(actdb.Error, match="begun with dtype float16"):
        claim()
    settings = json.loads((tmp_path / "study.json").read_text())
    del settings["dtype"]  # as in a folder from before there was one
    (tmp_path / "study.json").write_text(json.dumps(settings))
    with pytest.raises(actdb.Error, match="begun with dtype None"):
        claim(dtype="float16")
    claim()


def test_the_demo_s_dtype(cli, tmp_path, monkeypatch):
    commands = []
    demo.run_demo(tmp_path / "a", commands.append)
    assert "--dtype" not in commands[0]
    monkeypatch.setattr(
        demo, "run_demo", lambda folder, run, dtype, real=demo.run_demo: real(folder, commands.append, dtype)
    )
    assert cli("demo", tmp_path / "b", "--dtype", "bfloat16").status == 0
    assert commands[4][-2:] == ["--dtype", "bfloat16"]
    for command in (["demo"], ["study", "heads"]):
        refused = cli(*command, tmp_path / "c", "--dtype", "int8")
        assert (refused.status, "float32" in refused.err, (tmp_path / "c").exists()) == (2, True, False)
