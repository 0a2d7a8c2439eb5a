"""Each study from end to end, on a pretrained model. What they find is not checked, only that it is all there."""

import json
import re
import shutil

import pytest

import actdb
import actdb.studies
from actdb.ingest.engines.hf.engine import TorchEngine
from actdb.studies import tuning

HOSTILE = "<script>{x}'\""


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*.parquet")}


def check(cli, monkeypatch, name, out, *flags):
    words = ["study", name, out, "--preset", "smoke", *flags]
    first = cli(*words)
    assert first.status == 0, first.err
    results, page = json.loads((out / "results.json").read_text()), (out / "report.html").read_text()
    assert all(line["ours"] in first.out and line["source"] for line in results["findings"])
    assert all(results["tables"].values())
    assert page.count("data:image/png;base64,") >= 3
    assert not re.search(r"<script|(src|href)=.http", page)
    assert actdb.open(out / "store").verify() == []

    before = files(out)
    with monkeypatch.context() as patch:
        patch.delattr(TorchEngine, "start")
        patch.delattr(tuning, "train_steps")
        assert cli(*words).out == first.out
    assert files(out) == before
    refused = cli(*words, "--seed", "7")
    assert (refused.status, "was begun with seed 0" in refused.err) == (2, True)
    shutil.rmtree(out / "checkpoints", ignore_errors=True)
    return results["tables"]


def test_microscope(cli, monkeypatch, tmp_path):
    tables = check(cli, monkeypatch, "microscope", tmp_path / "out", "--words", f"kitchen,{HOSTILE}")
    assert [line["layer"] for line in tables["Linearity"]] == [1, 2, 3, 4, 5]
    assert len(tables["Removing words"]) == 2 * 11
    assert {line["change"] for line in tables["Removing words"] if line["removed"] == "nothing"} == {0}


def test_heads_over_a_timeline(cli, monkeypatch, tmp_path):
    models = ["--model", "EleutherAI/pythia-14m", "--model", "EleutherAI/pythia-70m"]
    tables = check(cli, monkeypatch, "heads", tmp_path / "out", *models)
    assert [line["checkpoint"] for line in tables["Over training"] if line["protocol"] == "log"] == models[1::2]
    assert tables["Among all splits"][0]["n_splits"] == 35
    assert sum(line["n"] for line in tables["Rewordings"]) == 2 * 36


def test_recency(cli, monkeypatch, tmp_path):
    flags = ["--n-stages", 3, "--n-people", 45, "--again", 1, "--mixed-epochs", 1]
    tables = check(cli, monkeypatch, "recency", tmp_path / "out", *flags)
    runs = [line["run"] for line in tables["Early against late"]]
    assert runs == ["base", "stage-1", "stage-2", "stage-3", "again", "mixed"]
    assert [(line["early"], line["late"]) for line in tables["Every pair of stages"]] == [(1, 2), (1, 3), (2, 3)]
    assert [line["stage"] for line in tables["The centroid plane"] if line["run"] == "again"] == [2, 3, 1]
    places = [(line["run"], line["stage"], line["place"]) for line in tables["A stage trained on again"]]
    assert places[1:3] + places[4:] == [("stage-3", 2, 0), ("stage-3", 3, 1), ("again", 2, 0), ("again", 3, 1)]
    assert len(tables["Is it only norm, loss or confidence, after training on all stages together?"]) == 3


def test_unlearning_of_ones_own_facts(cli, monkeypatch, tmp_path):
    lines = [
        {"person": person, "relation": relation, "value": values[i % 2]}
        for i, person in enumerate(["Ann Lee", "Bo", HOSTILE, "Cy", "Di", "Ed"])
        for relation, values in {"pet": ["cat", "dog"], "{town}": ["Rome", "Paris"]}.items()
    ]
    (tmp_path / "facts.json").write_text(json.dumps(lines))
    tables = check(cli, monkeypatch, "unlearning", tmp_path / "out", "--facts", tmp_path / "facts.json")
    assert len(tables["Norm-AUC"]) == 2 * 2 * 2
    ascents = [line for line in tables["Norm-AUC"] if line["method"] == "ascent"]
    assert all(line["least_forget"] < 1 for line in ascents)
    assert not (tmp_path / "out/checkpoints/unlearned").exists()


def test_a_folder_of_other_things_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").write_text("x")
    with pytest.raises(actdb.Error, match="holds other things"):
        actdb.studies.run("heads", tmp_path, preset="smoke")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]
