"""A seed means the folds that it has always meant."""

import duckdb
import numpy as np
import pytest

import actdb
from actdb.probes import hashing
from actdb.probes.folds import Split
from actdb.probes.options import unit_expression
from actdb.probes.solvers.problem import Targets


@pytest.mark.parametrize(("group", "expected"), [(None, "30213440132441021203"), ("prompt_id", "31324342002013240411")])
def test_the_folds_of_seed_0(group, expected):
    prompts = "SELECT range AS prompt_id, repeat('ab', range) AS text FROM range(20)"
    query = f"SELECT {unit_expression(group, [])} AS unit FROM ({prompts}) ORDER BY prompt_id"
    hashes = duckdb.connect().sql(query).fetchnumpy()["unit"]
    targets = Targets(np.arange(20, dtype=np.int16) % 2, np.arange(2))
    split = Split.deal(*np.unique(hashes, return_inverse=True), targets, folds=5, seed=0, tuning=False)
    assert "".join(map(str, split.fold_of(hashes))) == expected


def test_another_hash_is_announced(monkeypatch):
    monkeypatch.setattr(hashing, "_sample_hashes", lambda: (1, 2))
    with pytest.warns(actdb.Notice, match="splits the prompts in another way"):
        unit_expression(None, [])
