"""Whatever goes wrong, nothing committed is lost, and the same command then finishes the job."""

import errno
import itertools
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings, stateful
from hypothesis import strategies as st

import actdb
from actdb._util.errors import Unreachable
from actdb.cli.main import main
from actdb.ingest.external import given_runs
from actdb.store.format import parts
from tests.support.faults import killed_at, watching
from tests.support.models import Tiny, assert_rows, build, ragged

pytestmark = pytest.mark.filterwarnings("ignore:.*is incomplete", "ignore:There is no store")
TEXTS = ragged(12)
ROWS = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)


def ingest(db, model, run="base"):
    prompts = {"text": TEXTS, "answer": [" a"] * len(TEXTS)}
    return db.ingest(prompts, model, run=run, layers=2, score="answer", part_tokens=50, progress=False)


def remove(db, run):
    db.remove(run)


def import_rows(db):
    with mock.patch.object(given_runs, "_PART_BYTES", ROWS.nbytes // 2):
        db.import_activations(ROWS, run="base")


def visible_rows(db, expected, run="base"):
    """Which rows can be read. Each must be right."""
    selection = db.select(f"run = '{run}'")
    rows = selection.metadata("row")["row"].to_numpy()
    if len(rows):
        assert_rows(selection.numpy(), expected[rows])
    return set(rows.tolist())


def assert_finishes(db, model):
    ingest(db, model.folder)
    assert_rows(db.select("run = 'base'").numpy(), model.rows(TEXTS))
    found = db.sql("SELECT list(logprob ORDER BY prompt_id) FROM scores WHERE run = 'base'").fetchall()[0][0]
    assert found == pytest.approx([model.score(text, " a") for text in TEXTS], rel=1e-4)
    assert db.verify() == []


def test_a_kill_before_every_change_to_the_store(tmp_path):
    counts = []
    for step in itertools.count():
        db = actdb.open(tmp_path / str(step))
        status = killed_at(step, db, import_rows)
        counts.append(len(visible_rows(db, ROWS)))
        assert db.verify() == []
        import_rows(db)
        np.testing.assert_array_equal(db.select().numpy(), ROWS)
        assert not list(db.path.rglob("*.tmp"))
        if status != -signal.SIGKILL:
            break
    assert status == 0
    assert counts == sorted(counts)
    assert set(counts) == {0, 20, 40}


def test_any_history_of_crashes(tiny):
    model, expected, runs = tiny(), tiny().rows(TEXTS), st.sampled_from(["base", "other"])

    class History(stateful.RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.db, self.seen = actdb.open(tempfile.mkdtemp()), {"base": set(), "other": set()}

        @stateful.rule(run=runs, step=st.integers(0, 130))
        def crash(self, run, step):
            assert killed_at(step, self.db, ingest, model.folder, run) in (0, -signal.SIGKILL)

        @stateful.rule(run=runs)
        def resume(self, run):
            ingest(self.db, model.folder, run)
            self.seen[run] = set(range(len(expected)))

        @stateful.rule(run=runs, step=st.integers(0, 25))
        def remove(self, run, step):
            if self.db.sql("FROM runs WHERE run = ?", [run]).fetchall():
                assert killed_at(step, self.db, remove, run) in (0, -signal.SIGKILL)
                if not self.db.sql("FROM runs WHERE run = ?", [run]).fetchall():
                    self.seen[run] = set()

        @stateful.invariant()
        def read(self):
            for run, seen in self.seen.items():
                self.seen[run] = visible_rows(self.db, expected, run)
                assert self.seen[run] >= seen
            assert self.db.verify() == []

        def teardown(self):
            assert_finishes(self.db, model)
            shutil.rmtree(self.db.path)

    stateful.run_state_machine_as_test(History, settings=settings(max_examples=5, stateful_step_count=8))


def command(db, words):
    sys.argv = ["actdb", "ingest", str(db.path), *map(str, words)]
    main()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_command_cleanly(db, tiny, cli, tmp_path, number):
    (tmp_path / "p.txt").write_text("\n".join(texts := [f"x{text}" for text in ragged(200)]))
    words = [tmp_path / "p.txt", "--model", tiny().folder, "--layers", 2, "--part-tokens", 50, "--batch-tokens", 16]
    assert killed_at(120, db, command, words, number=number) == 128 + number
    assert visible_rows(db, tiny().rows(texts))
    assert not list(db.path.glob("runs/*/.part*"))
    assert cli("ingest", db.path, *words).status == 0
    assert_rows(db.select().numpy(), tiny().rows(texts))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_fails_at_any_step(tmp_path, code):
    for step in range(0, 200, 3):
        db, steps = actdb.open(tmp_path / str(step)), itertools.count()

        def see(path, changes):
            if changes and path.startswith(str(db.path)) and next(steps) >= step:  # noqa: B023
                raise OSError(code, "No luck")

        try:
            with watching(see):
                import_rows(db)
            break
        except actdb.Error as error:
            message = str(error)
        assert "No luck. Nothing stored before is lost" in message
        visible_rows(db, ROWS)
        import_rows(db)
        np.testing.assert_array_equal(db.select().numpy(), ROWS)
    assert 30 < step < 198


def test_a_read_only_store_can_be_read(db, tiny):
    ingest(db, tiny().folder)

    def see(path, changes):
        if changes and path.startswith(str(db.path)):
            raise OSError(errno.EROFS, "Read-only file system")

    with watching(see):
        assert_finishes(db := actdb.open(db.path), tiny())
        assert len(db.probe(None, "pos > 5").table) == 1
        for write in (
            lambda: ingest(db, tiny().folder, "new"),
            lambda: db.remove("base"),
            lambda: db.save_vector("v", [1.0]),
        ):
            with pytest.raises(actdb.Error, match="Read-only file system"):
                write()


@pytest.mark.parametrize("death", [MemoryError, SystemExit])
def test_a_writer_thread_that_dies(db, tiny, death):
    real, calls = parts.write_chunk, itertools.count()

    def dying(*args):
        if next(calls) == 4:
            raise death
        return real(*args)

    with mock.patch.object(parts, "write_chunk", dying), pytest.raises(death):
        ingest(db, tiny().folder)
    assert 0 < len(visible_rows(db, tiny().rows(TEXTS))) < len(tiny().rows(TEXTS))
    assert_finishes(db, tiny())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_model_that_gives_no_number(db, tiny, tmp_path, value):
    ingest(db, tiny().folder)
    model = build("llama")
    model.model.embed_tokens.weight.data[tiny().ids("!")] = value
    broken = Tiny(model, tmp_path / "broken")
    with pytest.raises(actdb.Error, match="prompt 2"):
        db.ingest(["ab", "abc", "a!", "b"], broken.folder, run="broken")
    assert db.sql("SELECT run FROM runs").fetchall() == [("base",)]
    assert_finishes(db, tiny())


def test_a_store_that_is_copied_or_moved_while_unfinished(db, tiny, tmp_path):
    assert killed_at(90, db, ingest, tiny().folder) == -signal.SIGKILL
    before = visible_rows(db, tiny().rows(TEXTS))
    assert 0 < len(before) < len(tiny().rows(TEXTS))
    for path in (shutil.copytree(db.path, tmp_path / "a copy"), db.path.rename(tmp_path / "moved")):
        assert visible_rows(actdb.open(path), tiny().rows(TEXTS)) == before
        assert_finishes(actdb.open(path), tiny())


@pytest.mark.parametrize("damage", ["altered", "lost"])
@pytest.mark.parametrize(
    ("pattern", "n_parts"),
    [
        ("runs/*/acts.zarr/*/2/c/1/0", 1),
        ("runs/*/norms.zarr/c/0/0", 1),
        ("runs/*/commits/2", 1),
        ("runs/*/tables/scores/1.parquet", 1),
        ("runs/*/tables/scores/all.parquet", 0),
        ("runs/*/acts.zarr/*/2/zarr.json", 0),
        ("plans/*/rows.parquet", None),
        ("datasets/*/dataset.json", None),
    ],
)
def test_repair(db, tiny, cli, pattern, n_parts, damage):
    ingest(db, tiny().folder)
    db.annotate({"prompt_id": [0], "note": ["kept"]})
    path = next(db.path.glob(pattern))
    path.unlink() if damage == "lost" else path.write_bytes(b"?" + path.read_bytes()[1:])
    assert "--repair" in cli("verify", db.path).err
    result = cli("verify", db.path, "--repair")
    assert result.status == 0, result
    assert ("again: 'base'" in result.err) == (n_parts != 0)
    if n_parts is not None:
        assert db.sql("SELECT n_parts - n_parts_done FROM runs").fetchall() == [(n_parts,)]
    assert_finishes(db, tiny())
    assert db.sql("SELECT max(note) FROM prompts").fetchall() == [("kept",)]


def test_repair_keeps_what_cannot_be_made_again(db):
    import_rows(db)
    db.annotate({"prompt_id": [0], "note": ["n"]})
    (path := next(db.path.glob("annotations/*/labels.parquet"))).write_bytes(b"?")
    with pytest.warns(actdb.Notice, match="no rows were dropped"):
        assert db.verify(repair=True) == [f"{path} was altered: its checksum is wrong."]
    assert path.exists()


@pytest.mark.parametrize("error", [PermissionError(errno.EACCES, "Denied"), Unreachable("No answer")])
@pytest.mark.parametrize("pattern", ["acts.zarr/*/*/c/0/0", "commits/0", "dataset.json", "rows.parquet"])
def test_repair_takes_no_failed_read_for_damage(db, pattern, error):
    import_rows(db)
    before, real = sorted(db.path.rglob("*")), Path.open

    def failing(path, *args, **options):
        if path.match(pattern):
            raise error
        return real(path, *args, **options)

    with mock.patch.object(Path, "open", failing), pytest.raises(actdb.Error, match="Denied|No answer"):
        db.verify(repair=True)
    assert (sorted(db.path.rglob("*")), db.verify()) == (before, [])
