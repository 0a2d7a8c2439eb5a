"""A store says what it holds, and tells its runs apart."""

import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import actdb
from tests.reports.test_pictures import MARKUP, Document
from tests.support.dictionaries import RANDOM, Plain
from tests.support.models import ragged


@pytest.mark.filterwarnings(RANDOM)
def test_runs_columns_and_all_that_is_saved(db, tiny, cli):
    prompts, model = {"text": ragged(12), "label": [0, 1] * 6, "answer": ["a"] * 12}, tiny("llama").folder
    db.ingest(prompts, model, layers="0,2", attention=2)
    db.ingest(
        prompts, model, layers="0,2", run="cut", edit="zero:heads=1.0", part_tokens=100, shard="0/2", tag="seed=3"
    )
    db.sweep(prompts, model, score="answer", layers=2)
    db.annotate({"prompt_id": [0], "pos": [0], "upos": ["X"]}, run="base")
    db.save_vector("plane", np.eye(2, 32))
    with pytest.warns(actdb.Notice, match="incomplete"):
        db.save_probe("p", db.probe("run = 'base' AND layer = 2", folds=0).probes[0])
        Plain().save(db, layer=2, site="resid_post")
        db.encode("run = 'base'", "sae")
    found = db.describe()
    base, cut, sweep = found.runs.to_pylist()
    assert (base["keeps"], sweep["keeps"]) == (
        ["attention", "features of sae"],
        ["a sweep of 4 like zero:heads=2.0", "scores"],
    )
    stored = [
        path.stat().st_size for path in db.path.glob("runs/**/*") if path.is_file() and {"c", "tables"} & {*path.parts}
    ]
    assert sum(found.runs["disk_bytes"].to_pylist()) == pytest.approx(
        sum(stored), abs=100
    )  # less the chunks' checksums
    assert timedelta() <= datetime.now(UTC) - base["created"] < timedelta(hours=1)
    assert [(line["column"], line["per"]) for line in found.columns.to_pylist()] == [
        ("answer", "prompt"),
        ("label", "prompt"),
        ("upos", "token"),
    ]
    assert found.vectors.to_pylist() == [{"name": "plane", "n_components": 2, "width": 32}]
    assert (found.probes["layer"].to_pylist(), found.dictionaries["n_features"].to_pylist()) == ([2], [80])
    out = cli("ls", db.path).out
    assert out == f"{found}\n"
    for text in (
        "edit: zero:heads=1.0",
        "seed=3",
        f"incomplete: {cut['n_parts_done']} of",
        "resid_post 0,2",
        "plane",
        "sae",
    ):
        assert text in out


def test_a_copy_keeps_its_date_and_an_old_run_has_its_file_s(db, tmp_path):
    released = Path(__file__).parents[1] / "released"
    source = actdb.open(released / "format1_circuits/store")
    source.copy_to(db.path, "imported", progress=False)
    dates = {line["run"]: line["created"] for line in source.describe().runs.to_pylist()}
    assert db.describe().runs["created"].to_pylist() == [dates["imported"]]
    old = actdb.open(shutil.copytree(released / "format1/store", tmp_path / "old"))
    assert old.describe().runs["created"].null_count == 0


def test_names_stay_text_and_damage_hides_nothing_else(db):
    assert "0 runs" in db._repr_html_()
    assert not db.path.exists()
    db.import_activations(np.eye(2), {"a\x1b[31m": [1, 2]}, run=MARKUP[0], checkpoint="\x1b[2J")
    for name in ("good", "bad"):
        db.save_vector(name, [1.0])
    max(db.path.glob("vectors/*"), key=lambda path: b"bad" in path.read_bytes()).write_text("?")
    with pytest.warns(actdb.Notice, match="damaged"):
        html, text = db._repr_html_(), repr(db.describe())
    assert "script" not in {tag for tag, _ in Document(html).tags}
    assert ("good" in html, MARKUP[0] in text, "\x1b" in text) == (True, True, False)
    db.close()
    assert db._repr_html_() is None


def test_a_data_frame_s_dataset_takes_a_name(db, tiny):
    frame, model = pd.DataFrame({"text": ["a", "b"]}), tiny().folder
    db.ingest(frame, model, layers=0)
    for run in ("one", "one", "two"):
        db.ingest(frame, model, layers=0, run=run, dataset="letters")
    with pytest.warns(actdb.Notice, match="Other prompts have the name 'letters'") as notices:
        db.ingest(["c"], model, layers=0, run="other", dataset="letters")
    names = dict(db.sql("SELECT run, dataset FROM runs").fetchall())
    assert [names[run] for run in ("base", "one", "two")] == ["prompts", "letters", "letters"]
    assert repr(names["other"]) in str(notices[0].message)
    assert len(db.compare("base", "one").table) == 1
    with pytest.raises(actdb.Error, match="dataset cannot be named"):
        db.ingest(frame, model, dataset="")


def test_steps_are_listed_in_order(db):
    for step in (100, 50, 1000):
        db.import_activations(np.eye(2), run=f"step{step}")
    assert db.describe().runs["run"].to_pylist() == ["step50", "step100", "step1000"]
