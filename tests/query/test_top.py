"""The top rows of every dimension, against sorting them all."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import actdb
from actdb.query.scan import tiles
from actdb.query.select import rowset
from tests.support.data import add_run

COLUMNS = "run, layer, feature, rank, value, prompt_id, pos"


def by_sorting(selection, k, per_prompt):
    frame, x = selection.metadata(["run", "layer", "prompt_id", "pos"]).to_pandas(), selection.numpy()
    for (run, layer), own in frame.groupby(["run", "layer"]):
        for feature, values in enumerate(x[own.index].T):
            seen, rank = Counter(), 0
            for place in np.argsort(-values, kind="stable"):
                prompt, pos = own.prompt_id.iloc[place], own.pos.iloc[place]
                seen[prompt] += 1
                if seen[prompt] <= (per_prompt or k) and (rank := rank + 1) <= k:
                    yield run, layer, feature, rank, float(values[place]), prompt, pos


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Few distinct values, so that most are tied, and one dimension that rises from row to row."""
    db, random = actdb.open(tmp_path_factory.mktemp("tied")), np.random.default_rng(0)
    for run in ("float16", "int8"):
        layers = {n: np.column_stack([random.integers(-9, 9, (200, 10)), np.arange(200.0)]) for n in (0, 1)}
        add_run(db, run, layers, {"prompt_id": np.arange(200) // 7, "label": np.arange(200) % 3}, store_dtype=run)
    return db


@given(st.integers(1, 40), st.none() | st.integers(1, 8), st.sampled_from(["true", "label = 1", "prompt_id = 3"]))
def test_against_sorting(tied, k, per_prompt, where):
    selection = tied.select(where)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_VALUES_PER_THREAD", 100)
        patch.setattr(tiles, "MAX_THREADS", 3)
        patch.setattr(rowset.RowSet.in_order, "__defaults__", (150,))
        found = selection.top(k, per_prompt=per_prompt)
    assert found.project(COLUMNS).fetchall() == list(by_sorting(selection, k, per_prompt))


def test_the_result_is_a_relation_of_rows(tied):
    twice = tied.select(tied.sql("SELECT act FROM activations, range(2) WHERE run = 'float16' AND layer = 0"))
    top = twice.top(3, columns=["label", "pos"])
    assert top.columns == [
        *("feature", "rank", "value", "run", "site", "layer", "prompt_id", "pos", "token"),
        "label",
        "act",
    ]
    assert tied.sql("SELECT count(*) FROM top WHERE dim(act, feature) = value").fetchall() == [(33,)]
    assert tied.select(top.filter("feature = 10")).numpy()[:, 10].tolist() == [197, 198, 199]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k cannot be 0"),
        ({"k": 1001}, "limit is 1,000"),
        ({"per_prompt": 0}, "per_prompt cannot be 0"),
        ({"columns": "rank"}, "name of a result"),
        ({"columns": "lable"}, "lable"),
    ],
)
def test_refusals(tied, options, message):
    with pytest.raises(actdb.Error, match=message):
        tied.select().top(**options)
