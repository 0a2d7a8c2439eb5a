"""Any history of imports, annotations, renamings and removals, held to a plain model in memory.

ACTDB_TEST_HISTORIES says how many histories to try.
"""

import datetime
import itertools
import os
import shutil
import tempfile
import warnings
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import actdb

MOMENT = datetime.datetime(2020, 1, 2, 3, 4, 5)
# For each type, values that a careless widening would change or merge.
NUMBERS = {
    pa.int8(): [-128, 1, 2],
    pa.int64(): [2**53, 2**53 + 1, -1],
    pa.int32(): [2**24, 2**24 + 1, 0],
    pa.uint64(): [2**64 - 1, 2**64 - 2, 1],
    pa.float32(): [0.5, float(np.float32(0.1)), 2.0],
    pa.float64(): [0.3, 1700000001.5, 1e300],
    pa.decimal128(5, 2): [Decimal("0.25"), Decimal("1.5"), Decimal(2)],
    pa.decimal128(38, 0): [Decimal(10**37), Decimal(10**37 + 1), Decimal(3)],
    pa.null(): [None],
}
OTHERS = {
    pa.string(): ["1", "it's", ""],
    pa.bool_(): [True, False],
    pa.list_(pa.int64()): [[2**53 + 1], [], [1, None]],
    pa.list_(pa.uint64()): [[2**64 - 1], [1]],
    pa.list_(pa.float32()): [[0.5], []],
    pa.list_(pa.float64()): [[0.3], [1e300]],
    pa.timestamp("ms"): [MOMENT, MOMENT.replace(microsecond=1000)],
    pa.timestamp("us"): [MOMENT, MOMENT.replace(microsecond=1)],
}
VALUES = NUMBERS | OTHERS
types = st.sampled_from(list(NUMBERS)) | st.sampled_from(list(VALUES))
names = st.sampled_from(["k", "K", "j"])
N_ROWS, PROMPT_TOKENS = 4, 2


def column(draw, type_, size):
    return pa.array(draw(st.lists(st.sampled_from([*VALUES[type_], None]), min_size=size, max_size=size)), type_)


@dataclass
class Run:
    vectors: np.ndarray
    of_prompts: dict  # column -> {prompt_id: value}
    of_tokens: dict  # column -> {row: value}
    types: dict  # column -> the types that it was given in

    def values(self, name):
        prompts, tokens = self.of_prompts.get(name, {}), self.of_tokens.get(name, {})
        return [tokens.get(row, prompts.get(row // PROMPT_TOKENS)) for row in range(N_ROWS)]


def unless_inexact(read):
    """What it reads, or None if it refuses since no one type holds the values."""
    try:
        return read()
    except actdb.Error as error:
        assert "has several types here" in str(error)
        return None


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.db = actdb.open(tempfile.mkdtemp())
        self.runs = {}
        self.numbers = itertools.count()

    def teardown(self):
        self.db.close()
        shutil.rmtree(self.db.path)

    @initialize(data=st.data())
    def start(self, data):
        self.add(data, "k", data.draw(types), per_token=False, width=2)

    @rule(data=st.data(), name=names, type_=types, per_token=st.booleans(), width=st.sampled_from([2, 3]))
    def add(self, data, name, type_, per_token, width):
        number, rows = next(self.numbers), np.arange(N_ROWS)
        values = column(data.draw, type_, N_ROWS).take(rows if per_token else rows // PROMPT_TOKENS)
        vectors = (100 * number + np.arange(N_ROWS * width, dtype=np.float32)).reshape(N_ROWS, width)
        with warnings.catch_warnings(record=True) as notices:
            warnings.simplefilter("always")
            try:
                metadata = pa.table({"prompt_id": rows // PROMPT_TOKENS, name: values})
                self.db.import_activations(vectors, metadata, run=f"r{number}")
            except actdb.Error as error:
                assert "give the column another name" in str(error)
                return
        renamed = [str(notice.message).split("'")[-2] for notice in notices if "is shown as" in str(notice.message)]
        name, listed = [name, *renamed][-1].lower(), values.to_pylist()
        varies = pa.types.is_nested(type_) or listed[::PROMPT_TOKENS] != listed[1::PROMPT_TOKENS]
        of_prompts = {} if varies else {name: dict(enumerate(listed[::PROMPT_TOKENS]))}
        self.runs[f"r{number}"] = Run(
            vectors, of_prompts, {name: dict(enumerate(listed))} if varies else {}, {name: {type_}}
        )

    @precondition(lambda self: self.runs)
    @rule(data=st.data(), name=names, type_=types, per_token=st.booleans())
    def annotate(self, data, name, type_, per_token):
        run_name = data.draw(st.sampled_from(sorted(self.runs)))
        last = N_ROWS - 1 if per_token else N_ROWS // PROMPT_TOKENS - 1
        places = np.array(data.draw(st.lists(st.integers(0, last), min_size=1, unique=True)))
        keys = (
            {"prompt_id": places // PROMPT_TOKENS, "pos": places % PROMPT_TOKENS}
            if per_token
            else {"prompt_id": places}
        )
        values = column(data.draw, type_, len(places))
        try:
            self.db.annotate(pa.table(keys | {name: values}), run=run_name)
        except actdb.Error as error:
            assert "give the column another name" in str(error)
            return
        run = self.runs[run_name]
        labels = run.of_tokens if per_token else run.of_prompts
        labels.setdefault(name.lower(), {}).update(zip(places.tolist(), values.to_pylist(), strict=True))
        run.types.setdefault(name.lower(), set()).add(type_)

    @precondition(lambda self: len(self.runs) > 1)
    @rule(data=st.data())
    def remove(self, data):
        name = data.draw(st.sampled_from(sorted(self.runs)))
        self.db.remove(name)
        del self.runs[name]

    @rule(data=st.data())
    def rename(self, data):
        name, new_name = data.draw(st.sampled_from(sorted(self.runs))), f"n{next(self.numbers)}"
        self.db.rename(name, new_name)
        self.runs[new_name] = self.runs.pop(name)

    @invariant()
    def every_run_reads_as_it_was_given(self):
        for name in sorted({name for run in self.runs.values() for name in run.types}):
            for run_name, run in self.runs.items():
                if name in run.types:
                    self.check_one_run(run_name, run, name)
            together = unless_inexact(self.db.sql(f"SELECT {name} FROM activations ORDER BY run, row").fetchall)
            expected = [(value,) for _, run in sorted(self.runs.items()) for value in run.values(name)]
            assert together in (None, expected)
            assert together or len({type_ for run in self.runs.values() for type_ in run.types.get(name, ())}) > 1

    def check_one_run(self, run_name, run, name):
        relation = self.db.sql(f"SELECT {name} FROM activations WHERE run = ? ORDER BY row", [run_name])
        found = unless_inexact(lambda: relation.to_arrow_table()[0])
        assert found == unless_inexact(lambda: self.db.select(f"run = '{run_name}'").metadata(name)[0])
        if found is None:
            assert len(run.types[name]) > 1
            return
        assert found.to_pylist() == run.values(name)
        if len(run.types[name]) == 1 and pa.null() not in run.types[name]:
            assert [found.type] == [*run.types[name]] or pa.types.is_timestamp(found.type)

    @invariant()
    def functions_see_only_the_rows_that_are_kept(self):
        narrow = [name for name, run in sorted(self.runs.items()) if run.vectors.shape[1] == 2]
        query = "SELECT vec(act) FROM activations WHERE dot(act, [1, 1]) >= 0 AND run IN (SELECT unnest(?::TEXT[]))"
        found = self.db.sql(f"{query} ORDER BY run, row", [narrow]).fetchall()
        assert found == [(vector,) for name in narrow for vector in self.runs[name].vectors.tolist()]


TestHistory = History.TestCase
TestHistory.settings = settings(
    max_examples=int(os.environ.get("ACTDB_TEST_HISTORIES", "10")),
    stateful_step_count=7,
    phases=[Phase.generate],  # shrinking takes minutes, and a history is short as it is
)
