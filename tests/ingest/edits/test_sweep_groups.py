import json

import pytest

import actdb
from actdb.ingest.staging import variants
from tests.support.faults import unchecked_record

PROMPTS = {"text": ["ab", "cde"], "answer": [" a", " b"]}


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_sweep_resumes_in_the_groups_that_it_was_begun_with(db, tiny, monkeypatch, is_recorded):
    options = {"score": "answer", "layers": "1-2"}
    whole = db.sweep(PROMPTS, tiny().folder, run="whole", **options).table
    with monkeypatch.context() as patch, pytest.warns(actdb.Notice, match="incomplete"):
        patch.setattr(variants, "_GROUP_SIZE", 3 if is_recorded else 32)
        db.sweep(PROMPTS, tiny().folder, shard="0/2", **options)
    (path,) = (path for path in db.path.glob("runs/*/run.json") if json.loads(path.read_text())["name"] == "sweep")
    record = unchecked_record(path)
    groups = [edit.pop("group") for edit in record["sweep"]]
    if is_recorded:
        assert groups == [1, 1, 1, 2, 3, 3, 3, 4]
    else:
        path.write_text(json.dumps(record))
    monkeypatch.setattr(variants, "_GROUP_SIZE", 2)
    resumed = db.sweep(PROMPTS, tiny().folder, **options).table
    assert resumed["change"].to_pylist() == pytest.approx(whole["change"].to_pylist(), abs=1e-4)
    assert db.sql("SELECT count(*) FROM scores WHERE run = 'sweep'").fetchall() == [(2 * 9,)]
