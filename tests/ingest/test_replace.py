"""A run that is made anew: what is copied and what is computed, what follows it, and what a crash leaves."""

import itertools
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import actdb
from actdb.ingest.engines.hf.engine import TorchEngine
from actdb.store.format import records
from tests.released import surface
from tests.released.make_store import PROMPTS, tiny_model
from tests.support.data import assert_same_store
from tests.support.faults import killed_at
from tests.support.models import assert_rows, ragged
from tests.support.pretend import pretend_gpu

TEXTS = list(dict.fromkeys(ragged(40)))
OLD, NEW = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
pytestmark = pytest.mark.filterwarnings("ignore:Run .* keeps the labels")


@contextmanager
def computed_prompts():
    """The ids of the prompts that the engine is given."""
    found, real = set(), TorchEngine.prepare

    def prepare(engine, work, variants):
        found.update(work.prompt_ids.tolist())
        return real(engine, work, variants)

    with mock.patch.object(TorchEngine, "prepare", prepare):
        yield found


def column(db, query):
    return [value for (value,) in db.sql(query).fetchall()]


@settings(max_examples=6)
@given(st.permutations(range(20)), st.integers(1, 20), st.sampled_from(["all", "last", "mean"]), st.integers(20, 200))
def test_any_change_of_prompts_gives_the_run_that_a_new_ingest_gives(tiny, tmp_path_factory, order, n, tokens, part):
    db, fresh = (actdb.open(tmp_path_factory.mktemp("store")) for _ in range(2))
    options = {"layers": "1-2", "tokens": tokens, "score": "answer", "predictions": True, "generate": 2}

    def ingest(db, places, **more):
        prompts = {"text": [TEXTS[i] for i in places], "answer": [" ab"[: 2 + i % 2] for i in places]}
        return db.ingest(prompts, tiny().folder, **options, **more)

    ingest(db, range(12), part_tokens=50)
    with computed_prompts() as computed:
        summary = ingest(db, order[:n], replace=True, part_tokens=part)
    assert computed == {i for i, place in enumerate(order[:n]) if place >= 12}
    if summary.n_parts_to_do:
        assert summary.n_prompts_reused == n - len(computed)
        ingest(fresh, order[:n], part_tokens=part)
        assert_same_store(db, fresh)
        lines = "SELECT logprob, entropy, top_token_id FROM predictions ORDER BY prompt_id, pos"
        np.testing.assert_allclose(db.sql(lines).df(), fresh.sql(lines).df(), rtol=1e-3, atol=1e-5)
    assert [len(list(db.path.glob(f"{kind}/*"))) for kind in ("runs", "plans", "datasets")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("before", "after", "n_reused"),
    [
        ({"store_dtype": "int8"}, {"store_dtype": "int8"}, 5),
        ({"edit": "zero:layers=1:positions=0"}, {"edit": "zero:layers=1:positions=0"}, 5),
        ({"tokens": "mean", "skip_special": True}, {"tokens": "mean", "skip_special": True}, 5),
        ({"tokens": "mean", "skip_special": True}, {"tokens": "mean"}, 0),
        ({"store_dtype": "float16"}, {}, 0),
        ({}, {"dtype": "bfloat16", "store_dtype": "float32"}, 0),
        ({"tokens": "max"}, {"tokens": "mean"}, 0),
        ({}, {"edit": "zero:layers=1"}, 0),
        ({"score": "a"}, {"score": "a", "predictions": True}, 0),
    ],
)
def test_rows_are_reused_only_under_the_same_recipe(db, tiny, before, after, n_reused):
    model, options = tiny(bos=True).folder, {"layers": 2, "run": "r"}
    db.ingest({"text": TEXTS[:5], "a": ["."] * 5}, model, **options, **before)
    grown = {"text": TEXTS[:6], "a": ["."] * 6}
    assert db.ingest(grown, model, replace=True, **options, **after).n_prompts_reused == n_reused
    db.ingest(grown, model, layers=2, run="fresh", **after)
    assert_rows(
        db.select("run = 'r'").numpy(), db.select("run = 'fresh'").numpy(), 0.02 if "int8" in str(after) else 1e-4
    )


def test_what_differs_beside_the_tokens_is_computed_again(db, tiny):
    prompts = {"text": ["ab", "ba"], "at": [0, 1], "a": [" a", " b"]}
    for run, options in {"edited": {"edit": "zero:layers=2:positions=at"}, "scored": {"score": "a"}}.items():
        db.ingest(prompts, tiny().folder, run=run, layers=2, **options)
        swapped = prompts | {"text": ["ba", "ab"]}
        assert not db.ingest(swapped, tiny().folder, run=run, layers=2, replace=True, **options).n_prompts_reused
    assert column(db, "SELECT token FROM activations WHERE norm(act) = 0") == ["b", "b"]


def test_a_special_token_within_a_pooled_row(db, tiny):
    options = {"model": tiny().folder, "layers": 2, "tokens": "mean"}
    db.ingest({"input_ids": [[5, 256, 6]]}, **options, skip_special=True)
    db.ingest({"input_ids": [[5, 256, 6]]}, **options, replace=True)
    assert_rows(db.select().numpy(), tiny().solo([5, 256, 6]).mean(0, keepdims=True))


def test_on_a_gpu_in_bfloat16(db, tiny):
    options = {"model": tiny("llama").folder, "layers": 2, "dtype": "bfloat16", "device": "cuda"}
    with pretend_gpu():
        db.ingest(TEXTS[:10], **options)
        old = db.select("prompt_id < 10").numpy()
        assert db.ingest(TEXTS[:14], **options, replace=True).n_prompts_reused == 10
    np.testing.assert_array_equal(db.select("prompt_id < 10").numpy(), old)
    assert_rows(db.select().numpy(), tiny("llama").rows(TEXTS[:14]), 0.1)


def test_a_damaged_part_is_not_copied(db, tiny):
    db.ingest(TEXTS[:20], tiny().folder, layers=2, part_tokens=60)
    chunk = next(db.path.glob("runs/*/acts.zarr/resid_post/2/c/1/0"))
    chunk.write_bytes(b"\1" * 8 + chunk.read_bytes()[8:])
    with computed_prompts() as computed:
        db.ingest(TEXTS[:21], tiny().folder, layers=2, replace=True)
    assert 1 < len(computed) < 10
    assert_rows(db.select().numpy(), tiny().rows(TEXTS[:21]))
    assert db.verify() == []


@pytest.mark.filterwarnings("ignore::actdb.Notice")
def test_rows_that_were_never_audited_are_not_copied(tmp_path):
    db = actdb.open(shutil.copytree(Path(surface.__file__).with_name("format1") / "store", tmp_path / "store"))
    options = {"layers": "1-2", "score": "answer", "predictions": True, "generate": 2, "replace": True}
    model = tiny_model(tmp_path)
    with computed_prompts() as computed:
        db.ingest(PROMPTS, model, **options)
    assert len(computed) == len(PROMPTS)
    assert db.ingest(PROMPTS, model, **options).n_parts_to_do == 0
    assert db.verify() == []


def test_the_old_run_shows_until_the_last_shard_is_done(db, tiny, monkeypatch):
    options = {"model": tiny().folder, "layers": 2, "part_tokens": 60}
    db.ingest(TEXTS[:8], **options)
    with pytest.raises(actdb.Error, match="other token ids(?s:.*)replace=True"):
        db.ingest(TEXTS, **options)
    assert db.ingest(TEXTS, **options, replace=True, dry_run=True).n_prompts_reused == 8
    db.ingest(TEXTS[::-1], **options, replace=True, shard="0/2")  # which the next gives up
    assert not db.ingest(TEXTS, **options, replace=True, shard="0/2").complete
    assert_rows(db.select().numpy(), tiny().rows(TEXTS[:8]))
    assert (len(list(db.path.glob("runs/*"))), db.verify()) == (2, [])
    with pytest.raises(actdb.Error, match="is being replaced"):
        db.rename("base", "other")
    with monkeypatch.context() as patch, pytest.warns(actdb.Notice, match="needs 'generations'"):
        patch.setattr(records, "KNOWN_FEATURES", frozenset())  # as in an earlier release
        assert column(actdb.open(db.path), "SELECT n_prompts FROM runs") == [8]
    assert db.ingest(TEXTS, **options, replace=True, shard="1/2").complete
    monkeypatch.setattr(records, "KNOWN_FEATURES", frozenset())
    assert_rows(db.select().numpy(), tiny().rows(TEXTS))
    assert db.ingest(TEXTS, **options).n_parts_to_do == 0


def test_removing_takes_the_replacement_too(db, tiny):
    db.ingest(TEXTS[:8], tiny().folder, layers=2)
    db.ingest(TEXTS, tiny().folder, layers=2, part_tokens=60, replace=True, shard="0/2")
    db.remove("base")
    assert not list(db.path.glob("*/*"))


def test_a_sweep_is_replaced(db, tiny):
    for n in (2, 3):
        db.sweep({"text": TEXTS[:n], "a": ["."] * n}, tiny().folder, score="a", layers=2, replace=True)
        assert column(db, "SELECT count(DISTINCT prompt_id) FROM scores") == [n]


def import_new(db):
    db.import_activations(NEW, {"text": ["c", "b", "x"]}, run="base", replace=True)


def test_a_kill_before_every_change_leaves_the_old_run_or_the_new(tmp_path):
    start = actdb.open(tmp_path / "start")
    start.import_activations(OLD, {"text": ["a", "b", "c"]}, run="base")
    start.annotate({"prompt_id": [0, 2], "mark": [1, 3]})
    states = [(OLD.tolist(), [1, None, 3]), (NEW.tolist(), [3, None, None])]

    def state(db):
        return states.index((db.select().numpy().tolist(), column(db, "SELECT mark FROM activations ORDER BY row")))

    seen = []
    for step in itertools.count(0, 3):
        db = actdb.open(shutil.copytree(start.path, tmp_path / str(step)))
        status = killed_at(step, db, import_new)
        seen.append(state(db))
        assert db.verify() == []
        import_new(db)
        assert state(db) == 1
        assert [len(list(db.path.glob(f"{kind}/*"))) for kind in ("runs", "datasets")] == [1, 1]
        if status != -signal.SIGKILL:
            break
    assert status == 0
    assert seen == sorted(seen)
    assert seen.count(0) > 1 and seen.count(1) > 1


def test_values_that_cannot_be_stored_leave_the_old_run(db):
    db.import_activations(OLD, run="base")
    with pytest.raises(actdb.Error, match="NaN"):
        db.import_activations(NEW * np.nan, run="base", replace=True)
    np.testing.assert_array_equal(db.select().numpy(), OLD)
    assert len(list(db.path.glob("runs/*"))) == 1


@pytest.mark.filterwarnings("ignore:1 prompts were cut")
def test_added_labels_follow_their_prompts(db, tiny):
    options = {"model": tiny().folder, "layers": 2}
    db.ingest({"text": ["ab", "twin", "twin", "gone", "long one"], "label": [0] * 5}, **options)
    db.annotate({"prompt_id": [0, 1, 2, 3], "label": [1, 2, 3, 4]})
    db.annotate({"prompt_id": [0, 4], "pos": [1, 1], "mark": ["b", "o"]})
    grown = {"text": ["new", "twin", "ab", "long one", "twin"], "label": [9] * 5}
    with pytest.warns(actdb.Notice, match="added in 'label', 'mark'. 3 of their lines"):
        db.ingest(grown, **options, replace=True, max_tokens=5, truncate=True)
    assert column(db, "SELECT label FROM prompts ORDER BY prompt_id") == [9, 2, 1, 9, 9]
    assert db.sql("SELECT prompt_id, token FROM activations WHERE mark NOT NULL").fetchall() == [(2, "b")]
    assert db.verify() == []


def test_a_run_s_own_token_labels_do_not_follow(db):
    for marks in ([1, 2, 3], [4, 5, 6]):
        db.import_activations(OLD, {"prompt_id": [0] * 3, "text": ["t"] * 3, "mark": marks}, run="a", replace=True)
        assert column(db, "SELECT mark FROM activations ORDER BY row") == marks


def test_labels_that_cannot_follow_stop_it_at_once(db):
    db.import_activations(OLD, {"text": ["a", "b", "c"]}, run="base")
    db.annotate({"prompt_id": [1], "mark": [1]})
    with pytest.raises(actdb.Error, match="integer labels added in 'mark', and its new prompts have text"):
        db.import_activations(NEW, {"text": ["a", "b", "c"], "mark": ["x"] * 3}, run="base", replace=True)
    db.import_activations(NEW, {"text": ["c", "b", "x"]}, run="other")
    with pytest.raises(actdb.Error, match="those of run 'other', which lacks that column"):
        import_new(db)
    assert column(db, "SELECT count(mark) FROM activations GROUP BY run ORDER BY run") == [1, 0]


def test_a_column_that_would_be_lost_whole_stops_it_at_once(db, tiny):
    options = {"model": tiny().folder, "layers": 2}
    db.ingest(["ab", "ba"], **options)
    db.annotate({"prompt_id": [0], "mark": [1]})
    for dry_run in (True, False):
        with pytest.raises(actdb.Error, match="added in 'mark', and all would be lost"):
            db.ingest(["Q: ab", "Q: ba"], **options, replace=True, dry_run=dry_run)
    assert (column(db, "SELECT count(mark) FROM prompts"), len(list(db.path.glob("runs/*")))) == ([1], 1)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("keys", [{"prompt_id": [1]}, {"prompt_id": [0]}, {"prompt_id": [0], "pos": [0]}])
def test_labels_are_not_lost_to_a_run_that_has_the_new_prompts(db, tiny, keys, late):
    def ingest(run, n, **more):
        return db.ingest(TEXTS[:n], tiny().folder, layers=2, run=run, replace=True, part_tokens=60, **more)

    ingest("a", 8)
    ingest("b", 8)
    db.annotate({"prompt_id": [0], "mark": [1]}, run="a")
    ingest("a", 12)
    if late:  # the labels come while the replacement is under way
        assert not ingest("b", 12, shard="0/2").complete
    db.annotate(keys | {"mark": [7]}, run="b")
    with pytest.raises(actdb.Error, match="those of run 'a', which lacks"):
        ingest("b", 12)
    assert column(db, "SELECT DISTINCT run FROM activations WHERE mark = 7") == ["b"]
    db.annotate(keys | {"mark": [7]}, run="a")
    assert ingest("b", 12).complete
    assert column(db, "SELECT DISTINCT run FROM activations WHERE mark = 7 ORDER BY run") == ["a", "b"]


def test_labels_of_rows_without_text(db):
    db.import_activations(OLD, run="base")
    db.annotate({"prompt_id": [0], "mark": [1]})
    with pytest.warns(actdb.Notice, match="by prompt_id alone"):
        db.import_activations(NEW, run="base", replace=True)
    with pytest.raises(actdb.Error, match="all would be lost"):
        db.import_activations(NEW[:2], run="base", replace=True)
    assert column(db, "SELECT mark FROM activations ORDER BY row") == [1, None, None]


@pytest.mark.filterwarnings("ignore:.*It is left out")
@pytest.mark.parametrize(
    "file", ["annotations/*/annotation.json", "annotations/*/labels.parquet", "datasets/*/prompts.parquet"]
)
def test_nothing_is_replaced_while_labels_cannot_be_read(db, file):
    db.import_activations(OLD, {"text": ["a", "b", "c"]}, run="base")
    db.annotate({"prompt_id": [2], "mark": [1]})
    path = next(db.path.glob(file))
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    with pytest.raises(actdb.Error, match="not replaced") as caught:
        import_new(db)
    assert str(path) in str(caught.value)
    path.write_bytes(whole)
    import_new(db)
    assert column(db, "SELECT mark FROM activations ORDER BY row") == [1, None, None]


def test_ls_mentions_a_replacement_that_was_begun(db, tiny, cli):
    db.ingest(TEXTS[:8], tiny().folder, layers=2)
    db.ingest(TEXTS, tiny().folder, layers=2, part_tokens=60, replace=True, shard="0/2")
    [hidden] = db._store.contents().hidden
    assert hidden in cli("ls", db.path).err
    db.remove(hidden)
    assert (cli("ls", db.path).err, column(db, "SELECT n_prompts FROM runs")) == ("", [8])


def test_the_new_prompts_take_the_names_of_the_old(db):
    db.import_activations(OLD, {"label": ["x", "y", "z"]}, run="base")
    db.import_activations(NEW, {"label": [1, 2, 3]}, run="base", replace=True)
    assert db.sql("SELECT dataset, sum(label) FROM activations GROUP BY ALL").fetchall() == [("base", 6)]


def test_rename(db, tiny, cli, tmp_path):
    options = {"model": tiny().folder, "layers": 2, "part_tokens": 60}
    db.ingest(TEXTS[:12], **options, shard="0/2")
    assert cli("rename", db.path, "base", "../'kept'").status == 0
    assert db.ingest(TEXTS[:12], **options, run="../'kept'").n_parts_to_do < 3
    acts = db.sql("SELECT act FROM activations").to_arrow_table()
    assert db.ingest(TEXTS[:12], **options).n_parts_to_do >= 3  # the old name is free, and its folder is not
    for names, message in ((("base", "../'kept'"), "already"), (("nope", "x"), "no run"), (("base", " "), "named")):
        with pytest.raises(actdb.Error, match=message):
            db.rename(*names)
    db.copy_to(tmp_path / "twin", "base")
    db.remove("base")
    db.rename("../'kept'", "base")
    assert_rows(db.select(acts).numpy(), tiny().rows(TEXTS[:12]))
    assert db.copy_to(tmp_path / "twin") == ["base"]
    assert db.verify() == []
