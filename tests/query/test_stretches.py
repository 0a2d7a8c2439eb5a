"""Reading one line for each prompt must give what reading one for each row gives."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actdb.query.select import batches
from actdb.query.select.given_rows import HeldHandles
from actdb.query.select.stretches import Stretches


@pytest.mark.parametrize(
    ("where", "names", "by_prompt"),
    [
        ("true", [], True),
        ("layer = 1", ["run", "label", "topic"], True),
        ("topic = 'x' OR prompt_id < 9", ["hash(label, prompt_id) % 5", "CASE WHEN label = 1 THEN topic END"], True),
        ("true", ["mark"], False),
        ("true", ["pos"], False),
        ("true", ["label + row"], False),
        ("true", ["norm(act)"], False),
        ("true", ["random() < 2"], False),
        ("true", ["count(label) OVER ()"], False),
        ("mark = 1", ["label"], False),
        ("abs(pos) = 1", ["label"], False),
    ],
)
def test_stretches_are_the_rows(world, where, names, by_prompt):
    rows = world.db.select(where)._rows
    assert rows._goes_by_prompt(names) == by_prompt
    stretches = Stretches.joined(rows.stretches(names))
    found, expected = stretches.rows_at(np.arange(stretches.n_rows)), rows.session.fetch(rows.ordered(names))
    assert [column.to_pylist() for column in found.columns] == [column.to_pylist() for column in expected.columns]


def test_a_label_of_one_token_ends_it(db):
    for run, n in (("a", 40), ("b", 60)):
        db.import_activations(np.ones((n, 2)), {"prompt_id": np.arange(n) // 10, "label": [0] * n}, run=run)

    def counts():
        return [(*one.key.values(), one.n_rows) for one in db.select().moments(by=["run", "label"])]

    assert counts() == [("a", 0, 40), ("b", 0, 60)]
    db.annotate({"prompt_id": [1], "label": [1]}, run="b")
    assert counts() == [("a", 0, 40), ("b", 0, 50), ("b", 1, 10)]
    db.annotate({"prompt_id": [1], "pos": [4], "label": [2]}, run="a")
    assert counts() == [("a", 0, 39), ("a", 2, 1), ("b", 0, 50), ("b", 1, 10)]


@given(st.integers(1, 200), st.integers(1, 9), st.data())
def test_blocks_lie_end_to_end(n_rows, size, data):
    start = data.draw(st.integers(0, n_rows - 1))
    stop = data.draw(st.integers(start + 1, n_rows))
    order = np.random.default_rng([3, 1]).permutation(math.ceil(n_rows / size))
    laid = [row for block in order for row in range(block * size, min((block + 1) * size, n_rows))]
    assert batches._Blocks(n_rows, size, [3, 1]).places(start, stop).tolist() == sorted(laid[start:stop])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("columns", [["label", "topic"], ["label", "topic", "mark"]])
def test_batches_from_many_writes_and_buffers(world, monkeypatch, shuffle, columns):
    for name, value in (("_BUFFER_ROWS", 500), ("_BLOCKS_PER_BUFFER", 70), ("_LINES_PER_WRITE", 1)):
        monkeypatch.setattr(batches, name, value)
    monkeypatch.setattr(batches.RowSet.in_order, "__defaults__", (700,))
    found = list(world.db.select().batches(64, shuffle=shuffle, columns=columns))
    places = {row.tobytes(): i for i, row in enumerate(world.x.astype(np.float32))}
    order = [places[row.tobytes()] for batch in found for row in batch["act"]]
    assert sorted(order) == list(range(len(places)))
    assert (order == sorted(order)) != shuffle
    for name in columns:
        expected = world.frame[name].astype(object).where(world.frame[name].notna(), None)
        assert np.concatenate([batch[name] for batch in found]).tolist() == expected.to_numpy()[order].tolist()


@given(st.lists(st.integers(0, 3599), max_size=30))
def test_handles_alone_are_the_rows_that_they_are_beside_a_column(world, places):
    chosen = world.db.sql("SELECT act FROM activations").to_arrow_table().take(np.array(places, int))  # noqa: F841
    alone = world.db.select(world.db.sql("SELECT act FROM chosen"))
    beside = world.db.select(world.db.sql("SELECT act, 1 FROM chosen"))
    assert [isinstance(one._rows.relation, HeldHandles) for one in (alone, beside)] == [True, False]
    for first, second in ((alone, beside), (alone.where("abs(pos) > 1"), beside.where("pos > 1"))):
        assert len(first) == len(second)
        assert first.arrow(["run", "row"]).to_pylist() == second.arrow(["run", "row"]).to_pylist()
