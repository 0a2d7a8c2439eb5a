"""What loading a record accepts, and what it refuses."""

import json

import numpy as np
import pytest

import actdb
from actdb.store.format.records import Annotation, Dataset, Plan, Run, SweptEdit
from tests.support.faults import unchecked_record

SWEPT = {"edit": "zero", "layer": 1, "head": None, "pos": -1}
ARRAY = {"site": "resid_post", "layer": 0, "width": 3, "encoding": "float32"}
TYPES = {"runs": Run, "datasets": Dataset, "plans": Plan, "annotations": Annotation}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    db = actdb.open(tmp_path_factory.mktemp("records"))
    db.import_activations(np.ones((4, 3), np.float32), {"label": [0, 1, 0, 1]}, run="base")
    db.annotate({"prompt_id": [0], "note": ["n"]})
    return {kind: unchecked_record(next(db.path.glob(f"{kind}/*/{kind[:-1]}.json"))) for kind in TYPES}


@pytest.fixture
def load(tmp_path):
    def load(kind, record):
        (tmp_path / f"{kind[:-1]}.json").write_text(json.dumps(record))
        return TYPES[kind].load(tmp_path)

    return load


@pytest.mark.parametrize("kind", TYPES)
def test_unknown_keys_are_ignored_and_no_known_one_may_be_missing(stored, load, kind, tmp_path):
    record = stored[kind]
    assert load(kind, record | {"later": [1], "id": "../x"}) == load(kind, record)
    assert load(kind, record).id == tmp_path.name
    later = {"generation", "head", "feature_sets", "attached_to", "attention", "donor_scores", "created"}
    for key in record.keys() - {"id", *later}:
        with pytest.raises(actdb.Error, match=f"is damaged.*`{key}`"):
            load(kind, {other: value for other, value in record.items() if other != key})


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("runs", {"plan": "0" * 24 + "\n"}),
        ("runs", {"name": "\ud800"}),
        ("runs", {"step": True}),
        ("runs", {"step": 1 << 63}),
        ("runs", {"tags": {"a\0": 1}}),
        ("runs", {"tags": {"a": 1 << 63}}),
        ("runs", {"tags": {"a": None}}),
        ("runs", {"recipe": {"dtype": 1}}),
        ("runs", {"arrays": [ARRAY | {"site": ".."}]}),
        ("runs", {"arrays": [ARRAY | {"site": "a/b"}]}),
        ("runs", {"arrays": [ARRAY | {"width": 0}]}),
        ("runs", {"sweep": [SWEPT | {"group": 0}]}),
        ("runs", {"sweep": [{"edit": "zero"}]}),
        ("datasets", {"checksums": {"../a.parquet": ""}}),
        ("plans", {"completions": [1]}),
        ("annotations", {"token_ids": "'"}),
    ],
)
def test_a_bad_field_is_refused(stored, load, kind, change):
    with pytest.raises(actdb.Error, match="is damaged"):
        load(kind, stored[kind] | change)


@pytest.mark.parametrize("change", [{"tables": ["float32"]}, {"arrays": [ARRAY | {"encoding": "scores"}]}])
def test_a_table_is_no_encoding(stored, load, change):
    with pytest.raises(actdb.Error, match="which this actdb lacks"):
        load("runs", stored["runs"] | change)


def test_tags_keep_their_types(stored, load):
    tags = {"flag": True, "whole": 1, "real": 1.0, "text": "1"}
    assert repr(load("runs", stored["runs"] | {"tags": tags}).tags) == repr(tags)


def test_a_swept_edits_group_is_optional(stored, load):
    run = load("runs", stored["runs"] | {"sweep": [SWEPT, SWEPT | {"group": None}, SWEPT | {"group": 2}]})
    assert run.sweep == tuple(SweptEdit("zero", 1, None, -1, group) for group in (None, None, 2))


@pytest.mark.parametrize("commit", [{}, {"crc32c": [[1]], "tables": {}}])
def test_a_copy_names_a_damaged_commit(db, tmp_path, commit):
    db.import_activations(np.ones((4, 3), np.float32), run="base")
    next(db.path.glob("runs/*/commits/0")).write_text(json.dumps(commit))
    with pytest.raises(actdb.Error, match="commits/0 is damaged"):
        db.copy_to(tmp_path / "twin")
