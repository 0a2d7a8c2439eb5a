"""Shards plan once between them, and never take a plan that was made from anything else."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pyarrow as pa
import pytest

import actdb
from actdb.ingest.prompts.source_id import source_id
from actdb.ingest.staging import drafts, shared_plans
from actdb.store.backends.opening import open_store
from actdb.store.bucket import lease
from actdb.store.contents.runs import Draft
from actdb.store.upkeep.verify import find_faults
from tests.support.data import assert_same_store
from tests.support.models import byte_tokenizer, ragged
from tests.support.planning_cases import make_tokenizer, stage

TEXTS = ragged(30)
OPTIONS = {"layers": 1, "part_tokens": 60}


@pytest.fixture
def plans(monkeypatch):
    made, real = [], drafts.stage_plan
    monkeypatch.setattr(drafts, "stage_plan", lambda *args: made.append(real(*args)) or made[-1])
    return made


def left_over(root):
    return [path for path in (root / ".drafts").rglob("*") if path.is_file()]


def test_three_shards_plan_once_and_leave_nothing(db, tiny, plans, tmp_path):
    path, root = tmp_path / "p.csv", tmp_path / "store"
    pd.DataFrame({"text": TEXTS, "answer": "."}).to_csv(path, index=False)
    for shard in ("2/3", "0/3"):
        db.ingest(path, tiny().folder, shard=shard, score="answer", **OPTIONS)
    assert left_over(root)
    assert not list(find_faults(open_store(root)))
    assert db.ingest(path, tiny().folder, shard="1/3", score="answer", **OPTIONS).complete
    assert len(plans) == 1
    assert not left_over(root)
    db.ingest(path, tiny().folder, shard="1/3", score="answer", **OPTIONS)
    assert not left_over(root)
    alone = actdb.open(tmp_path / "alone")
    alone.ingest(path, tiny().folder, score="answer", **OPTIONS)
    assert_same_store(db, alone)


def test_removing_the_run_removes_its_draft(db, tiny, tmp_path):
    db.ingest(TEXTS, tiny().folder, shard="0/2", **OPTIONS)
    assert left_over(tmp_path / "store")
    db.remove("base")
    assert not left_over(tmp_path / "store")


def test_a_dry_run_writes_nothing_and_a_generator_plans_alone(db, tiny, plans, tmp_path):
    db.ingest(TEXTS, tiny().folder, shard="0/2", dry_run=True, **OPTIONS)
    assert not (tmp_path / "store").exists()
    summaries = [db.ingest(iter(TEXTS), tiny().folder, shard=f"{i}/2", **OPTIONS) for i in range(2)]
    assert (len(plans), summaries[1].n_prompts, summaries[1].complete) == (3, len(TEXTS), True)


@pytest.mark.parametrize("change", ["file", "reading", "planning", "tokenizer", "version"])
def test_no_plan_is_taken_after_a_change(change, db, tiny, plans, tmp_path, monkeypatch):
    path = tmp_path / "p.txt"
    path.write_text("abc\n" * 60)
    options = {"tokenizer": tmp_path / "tokenizer", **OPTIONS}
    byte_tokenizer().save_pretrained(options["tokenizer"])
    db.ingest(path, tiny().folder, shard="0/2", **options)
    if change == "file":
        before = path.stat()
        path.write_text("abd\n" * 60)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "tokenizer":
        byte_tokenizer(bos=True).save_pretrained(options["tokenizer"])
    elif change == "version":
        monkeypatch.setattr(drafts, "_versions", dict)
    options |= {"reading": {"window": 2}, "planning": {"tokens": "last"}}.get(change, {})
    if change == "version":
        db.ingest(path, tiny().folder, shard="1/2", **options)
    else:
        with pytest.raises(actdb.Error, match="was made from other"):
            db.ingest(path, tiny().folder, shard="1/2", **options)
    assert len(plans) == 2


def test_a_file_that_changes_between_a_job_s_runs_is_not_shared_under_its_new_content(db, tiny, tmp_path, monkeypatch):
    path, real = tmp_path / "p.txt", drafts.Drafter.draft
    path.write_text("abc\n" * 60)

    def draft_and_change(*args):
        found = real(*args)
        path.write_text("abd\n" * 60)
        return found

    with monkeypatch.context() as patch:
        patch.setattr(drafts.Drafter, "draft", draft_and_change)
        db.ingest(path, [tiny().folder, tiny("llama").folder], shard="0/2", **OPTIONS)
    with pytest.raises(actdb.Error, match="was made from other"):
        db.ingest(path, tiny("llama").folder, run=tiny("llama").folder.name, shard="1/2", **OPTIONS)


def test_sources_are_known_by_their_content(tmp_path):
    def sources(last):
        for name, text in (("a.txt", "a"), ("b.txt", last)):
            (tmp_path / name).write_text(text)
        columns = {"text": ["a", "b"], "label": ["a", last]}
        tables = [columns, pd.DataFrame(columns), pa.table(columns)]
        given = [f"{tmp_path}/*.txt", [tmp_path / "a.txt", tmp_path / "b.txt"], ["a", last], *tables]
        return [source_id(source, "utf-8") for source in given]

    first = sources("b")
    assert first == sources("b")
    assert not {None, *first} & {*sources("c")}
    os.mkfifo(tmp_path / "pipe.txt")
    once = [iter("ab"), {"text": iter("ab")}, pa.table({"text": ["a"]}).to_reader(), tmp_path / "pipe.txt"]
    assert [source_id(source, "utf-8") for source in once] == [None] * 4


class Shard:
    """Calls `plan_once` as a process would, and counts how often it had to plan."""

    def __init__(self, url, folders):
        self.url, self.folders, self.n_plans, self.key = url, folders, 0, "key"
        self.while_planning = lambda: None

    def plan(self):
        self.n_plans += 1
        self.while_planning()
        folder = self.folders.mktemp("planned")
        return Draft(*stage(folder, ["a cat"], make_tokenizer()), folder)

    def draft(self):
        scratch = self.folders.mktemp("fetched")
        found = shared_plans.plan_once(open_store(self.url), "base", lambda: self.key, self.plan, scratch)
        return found.dataset, found.plan, {path.name: path.read_bytes() for path in found.folder.iterdir()}


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "store")


@pytest.fixture
def shard(url, tmp_path_factory):
    return Shard(url, tmp_path_factory)


def test_others_wait_for_the_planner_and_writers_do_not(shard, url, monkeypatch):
    asked, lock = threading.Semaphore(0), shared_plans.planning_lock
    monkeypatch.setattr(shared_plans, "planning_lock", lambda folder: asked.release() or lock(folder))

    def until_all_have_come():
        assert all(asked.acquire(timeout=60) for _ in range(3))
        with open_store(url).lock():
            pass

    shard.while_planning = until_all_have_come
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: shard.draft(), range(3))
    assert others == [first, first]
    assert shard.n_plans == 1


_HOLD = """
import sys
from actdb.store.backends.opening import open_store
from actdb.store.contents.shared_drafts import drafts_folder, planning_lock
with planning_lock(drafts_folder(open_store(sys.argv[1]), "base") / "key"):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_killed_planner_blocks_nobody(shard, url, monkeypatch):
    monkeypatch.setattr(lease, "TERM_SECONDS", 1.5)
    with subprocess.Popen([sys.executable, "-c", _HOLD, url], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as planner:
        assert planner.stdout.readline()
        planner.kill()
    assert shard.draft() == shard.draft()
    assert shard.n_plans == 1


def test_a_plan_of_a_file_that_changed_meanwhile_is_not_shared(shard):
    shard.while_planning = lambda: setattr(shard, "key", "other")
    shard.draft()
    shard.key = "key"
    shard.draft()
    assert shard.n_plans == 2


def test_after_a_failure_the_others_do_not_queue(shard, monkeypatch):
    def fail():
        raise actdb.Error("Prompt 3 is too long.")

    shard.while_planning = fail
    with pytest.raises(actdb.Error, match="too long"):
        shard.draft()
    monkeypatch.setattr(shared_plans, "planning_lock", None)
    shard.while_planning = lambda: None
    assert shard.draft() == shard.draft()
    assert shard.n_plans == 2


@pytest.mark.parametrize("name", ["draft.json", "plan.json", "tokens.parquet", "prompts.parquet"])
def test_a_damaged_draft_is_planned_again(name, shard, tmp_path):
    first = shard.draft()
    next((tmp_path / "store").rglob(name)).write_text("[]")
    assert shard.draft() == shard.draft() == first
    assert shard.n_plans == 2


def test_a_shard_that_ends_its_planning_after_the_run_leaves_nothing(shard, db, tiny, tmp_path):
    shard.while_planning = lambda: db.ingest(["a"], tiny().folder, layers=1)
    shard.draft()
    assert not left_over(tmp_path / "store")
