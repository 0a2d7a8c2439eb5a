"""One changed character in a record is found, and never makes actdb delete what is whole."""

import contextlib
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import actdb
from actdb.store.format.validation import read_values

RELEASED = Path(__file__).parents[1] / "released/format1/store"
pytestmark = pytest.mark.filterwarnings("ignore::actdb.Notice")


def other(char):
    """Another character of the same class, so that the JSON mostly stays valid."""
    for cycle in ("1234567891", "01", "abcdefa", "ghijklmnopqrstuvwxyzg"):
        if char in cycle:
            return cycle[cycle.index(char) + 1]
    return "'"


def changed(text, place):
    return text[:place] + other(text[place]) + text[place + 1 :]


def data_files(store):
    return {path for path in store.rglob("*") if path.suffix == ".parquet" or path.parent.parent.name == "c"}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Each has the run `base`, with labels, and beside it `imported`."""
    new = actdb.open(tmp_path_factory.mktemp("new"))
    released = actdb.open(shutil.copytree(RELEASED, tmp_path_factory.mktemp("released") / "store"))
    released.copy_to(new.path, "base", "imported", progress=False)
    released.remove("edited", "windows", "chat", "sweep", "../'half'")
    return {"new": new.path, "released": released.path}


def record(store, kind):
    """The run `base`'s record of that kind."""
    run = next(path for path in store.glob("runs/*/run.json") if read_values(path)["name"] == "base")
    ids = read_values(run)
    labels = [path for path in store.glob("annotations/*/*.json") if read_values(path)["dataset"] == ids["dataset"]]
    return {
        "run": run,
        "commit": run.parent / "commits/0",
        "manifest": run.parent / "manifest.json",
        "zarr": run.parent / "acts.zarr/resid_post/1/zarr.json",
        "dataset": store / f"datasets/{ids['dataset']}/dataset.json",
        "plan": store / f"plans/{ids['plan']}/plan.json",
        "annotation": max(labels),
        "marker": store / "actdb.json",
    }[kind]


@pytest.mark.parametrize("kind", ["run", "commit", "manifest", "dataset", "plan", "annotation", "marker"])
def test_every_changed_character_of_a_new_record_is_noticed(stores, kind):
    text = record(stores["new"], kind).read_text()
    for place in range(len(text)):
        file = SimpleNamespace(read_bytes=changed(text, place).encode)
        with pytest.raises(actdb.Error, match="is damaged|not valid JSON"):
            read_values(file)


# The last character of each match is changed: letters, digits and signs, in keys, names, hashes and numbers.
CHANGES = {
    "run": [
        *('"name": "b', '"dataset": ".', '"plan": ".', '"weights": ".', '"n_rows": .', '"rows_per_chunk": .'),
        *('"site": ".', '"layer": .', '"width": .', '"encoding": "float3', '"layo', '"id": ".', '"tables":'),
    ],
    "commit": [r"\[\s+\[\s+\d\d", '"scores": ".', '"c', r"\["],
    "manifest": ['"n_parts": .', '"scores": ".', '"s'],
    "zarr": ['"float3', '"l', r'"shape": \[\s+.'],
    "dataset": [
        '"n_prompts": .',
        '"name": "l',
        '"shown_as": "l',
        '"kind": "b',
        '"prompts.parquet": ".',
        '"prompts.p',
        ",",
    ],
    "plan": ['"token_ids": ".', '"n_tokens": .', '"n_rows": .', '"longest": .', '"completions.', '"rows.parquet": ".'],
    "annotation": ['"dataset": ".', '"token_ids": ".', '"shown_as": ".', '"kind": ".', '"labels.parquet": ".', "{"],
}


@pytest.mark.parametrize("age", ["new", "released"])
@pytest.mark.parametrize("kind", CHANGES)
def test_a_damaged_record_is_found_and_deletes_nothing(stores, tmp_path, age, kind):
    # A checksum treats all changes alike, so a new store needs only a few.
    for number, pattern in enumerate(CHANGES[kind][: 2 if age == "new" else None]):
        db = actdb.open(shutil.copytree(stores[age], tmp_path / str(number)))
        db.remove("imported")
        path, before = record(db.path, kind), data_files(db.path)
        db.import_activations(np.eye(2), run="other")
        text = path.read_text()
        path.write_text(changed(text, re.search(pattern, text).end() - 1))
        db.remove("other")
        assert db.verify(), pattern
        db.verify(repair=True)
        assert before <= data_files(db.path), pattern


@pytest.mark.parametrize("age", ["new", "released"])
def test_a_damaged_name_does_not_stand_for_another_run(stores, tmp_path, age):
    db = actdb.open(shutil.copytree(stores[age], tmp_path / "store"))
    path, before = record(db.path, "run"), data_files(db.path)
    db.import_activations(np.eye(2), run="case")
    path.write_text(path.read_text().replace('"base"', '"case"'))
    with contextlib.suppress(actdb.Error):
        db.remove("case")
    actdb.open(stores[age]).copy_to(db.path, "base", progress=False)
    assert before <= data_files(db.path)
    db.remove(path.parent.name)
    assert db.verify() == []
