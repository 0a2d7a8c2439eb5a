"""Sampled replies: their distribution, their seeds, their rows, and a sampling that is cut off."""

import copy
import json

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import DynamicCache, TopPLogitsWarper

import actdb
from actdb._util.errors import collecting_notices
from actdb.ingest.engines.hf import choosing, generate
from actdb.ingest.engines.hf.engine import TorchEngine
from actdb.ingest.engines.hf.forward.attention import OneTokenEach
from actdb.ingest.options import Sampling
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.ingest.staging.stager import Stager
from actdb.ingest.workers.feeding import Feeder
from tests.ingest.prompts.test_chats import PLAIN, chat, tokenizer_with
from tests.support.contract import STOPS, replies, sequences, stored, with_stops
from tests.support.models import Tiny, assert_rows, build, byte_tokenizer, ragged, watching_passes

TEXTS = ragged(6, longest=12)
FEW = {"samples": 3, "max_new_tokens": 9, "layers": 2, "run": "r"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_stops(Tiny(build("llama"), tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="module")
def sampled(tmp_path_factory, model):
    db = actdb.open(tmp_path_factory.mktemp("store"))
    db.sample({"text": TEXTS, "topic": list(range(6))}, model.folder, **FEW)
    return db


def test_the_columns_say_which_reply_each_is(sampled, model):
    lines = sampled.sql("FROM prompts ORDER BY prompt_id").to_arrow_table().to_pylist()
    assert [(line["topic"], line["prompt_no"], line["sample_no"]) for line in lines] == [
        (i // 3, i // 3, i % 3) for i in range(18)
    ]
    roles = sampled.sql(
        "SELECT list(role ORDER BY pos), list(turn ORDER BY pos) FROM tokens GROUP BY prompt_id ORDER BY prompt_id"
    ).fetchall()
    for line, ids, (own_roles, turns) in zip(lines, replies(sampled), roles, strict=True):
        prompt, n_said = TEXTS[line["prompt_no"]], max(1, len(ids) - line["stopped"])
        assert line["stopped"] == (ids[-1] in STOPS) and (line["stopped"] or len(ids) == 9)
        assert not set(ids[:-1]) & set(STOPS) and line["reply_start"] == len(prompt)
        assert line["text"].startswith(prompt + line["reply"])
        assert own_roles == ["user"] * len(prompt) + ["assistant"] * n_said + ["template"] * (len(ids) - n_said)
        assert turns == [0] * len(prompt) + [1] * len(ids)
    assert {line["stopped"] for line in lines} == {True, False}
    assert sampled.sql("SELECT run FROM runs").fetchall() == [("r",)] and sampled.verify() == []


def test_the_ids_that_were_drawn_are_read_though_their_text_gives_others(sampled, model):
    texts = [text for (text,) in sampled.sql("SELECT text FROM prompts ORDER BY prompt_id").fetchall()]
    assert [model.ids(text) for text in texts] != sequences(sampled)
    assert_rows(stored(sampled, "r"), model.rows(sequences(sampled)))


@pytest.mark.parametrize("options", [{"batch_tokens": 1}, {"batch_tokens": 3, "part_tokens": 40}, {"pack": False}])
def test_a_reply_depends_on_its_seed_alone(db, sampled, model, options):
    db.sample(TEXTS[:5], model.folder, **FEW | {"samples": 2}, **options)
    assert replies(db) == [ids for i, ids in enumerate(replies(sampled)[:15]) if i % 3 < 2]


def test_another_seed_or_the_same_prompt_again_gives_other_replies(db, sampled, model):
    db.sample([TEXTS[0]] * 2, model.folder, **FEW, seed=1)
    assert len({tuple(ids) for ids in replies(db) + replies(sampled)[:3]}) == 9


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mistral", "deepseek_v3", "lfm2", "mamba", "qwen3_5_text"])
def test_each_token_is_drawn_from_the_logits_of_its_whole_sequence(db, tmp_path, family):
    """With no cache and no batch, and the same random numbers."""
    model = with_stops(Tiny(build(family), tmp_path / "model"))
    with collecting_notices():
        db.sample(TEXTS[:3], model.folder, **FEW, temperature=0.7, top_p=0.9)
    assert replies(db) == [plain_reply(model, TEXTS[i // 3], i, Sampling(3, 9, 0.7, 0.9, 0)) for i in range(9)]


def plain_reply(model, text, number, sampling):
    chooser, new = choosing.Chooser(sampling, *np.divmod([number], sampling.n_samples)), []
    while len(new) < sampling.max_new_tokens and not set(new) & set(STOPS):
        logits = model.logits(model.ids(text) + new)[-1:].float()
        new.append(int(chooser.choose(logits, logits.amax(1), np.array([0]))))
    return new


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (2, 0.6)])
def test_draws_follow_the_distribution(temperature, top_p):
    logits, n = torch.randn(1, 23, generator=torch.Generator().manual_seed(0)), 6000
    expected = TopPLogitsWarper(top_p)(None, logits / temperature).double().softmax(1)[0].numpy()
    chooser = choosing.Chooser(Sampling(n, 1, temperature, top_p, 0), np.zeros(n, int), np.arange(n))
    counts = np.bincount(chooser.choose(logits.repeat(n, 1), logits.amax(1).repeat(n), np.arange(n)), minlength=23)
    assert not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], n * expected[expected > 0]).pvalue > 0.01


@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.9, 0.999])
def test_top_p_keeps_what_transformers_keeps(top_p):
    """From flat to peaked, so that some lines need more candidates, and some all."""
    logits = torch.randn(6, 20_000, generator=torch.Generator().manual_seed(0)).double() * torch.arange(1, 7)[:, None]
    chances = logits.softmax(1)
    kept = chances >= choosing.least_kept(chances, top_p)[:, None]
    assert torch.equal(kept, TopPLogitsWarper(top_p)(None, logits).isfinite())


def test_a_prompt_is_computed_once_to_draw_and_once_to_read(db, tiny):
    counts = []

    def count(module, args, output):
        if isinstance(module, torch.nn.Embedding):
            counts.append(args[0].numel())

    with watching_passes(count), collecting_notices():
        db.sample(["a" * 100], tiny("llama").folder, samples=8, max_new_tokens=2, layers=2)
    assert counts[0] == 100 and counts[1] <= 8 and 100 < sum(counts[2:]) <= 116


@pytest.mark.parametrize("positions", ["all", "prompt", "after", "-1,after", "at"])
def test_edits_mean_the_same_in_the_drawing_and_the_reading(db, model, positions):
    vector = np.random.default_rng(0).normal(size=32)
    db.save_vector("v", vector)
    texts, at = ["abc", "defgh"], [0, 3]
    edit = f"steer:vector=v:layers=1:scale=3:positions={positions}"
    db.sample({"text": texts, "at": at}, model.folder, **FEW, edit=edit)
    expected = []
    for i, ids in enumerate(sequences(db)):
        n = len(texts[i // 3])
        where = {"all": np.s_[:], "prompt": np.s_[:n], "after": np.s_[n:], "-1,after": np.s_[n - 1 :], "at": at[i // 3]}
        with model.editing(
            ("resid_post", 1, lambda rows, own=where[positions]: rows[own].add_(3 * torch.tensor(vector)))
        ):
            assert ids[n:] == plain_reply(model, texts[i // 3], i, Sampling(3, 9, 1.0, 1.0, 0))
            expected.append(model.solo(ids))
    assert_rows(stored(db, "r"), np.vstack(expected))


def test_a_chat_s_reply_is_a_turn_of_its_own(db, model):
    chats = [chat("hi", "yo", "and"), chat("go")]
    db.sample(chats, model.folder, tokenizer=tokenizer_with(PLAIN), role="assistant", **FEW | {"samples": 1})
    turns = db.sql("SELECT DISTINCT prompt_id, turn, pos >= reply_start FROM activations ORDER BY ALL").fetchall()
    assert turns == [(0, 1, False), (0, 3, True), (1, 1, True)]


@pytest.mark.parametrize("n_parts_done", [1, 7])
def test_a_sampling_that_is_cut_off_resumes(db, sampled, model, monkeypatch, n_parts_done):
    """While it draws, and while it reads."""
    real, parts = Feeder._write, []

    def write(self, writer, window, block):
        parts.append(self._task.run.name)
        return real(self, writer, window, block) if len(parts) <= n_parts_done else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Feeder, "_write", write)
        db.sample(TEXTS, model.folder, **FEW, part_tokens=30)
    assert parts[-1] == ("r/draws" if n_parts_done == 1 else "r")
    assert db.sample(TEXTS, model.folder, **FEW, batch_tokens=7).complete
    assert replies(db) == replies(sampled) and db.sql("SELECT run FROM runs").fetchall() == [("r",)]
    assert_rows(stored(db, "r"), stored(sampled, "r"))


def test_shards_draw_and_then_read(db, sampled, model):
    with pytest.warns(actdb.Notice, match="run each of them again"):
        assert not db.sample(TEXTS, model.folder, **FEW, part_tokens=60, shard="1/2").complete
    done = [db.sample(TEXTS, model.folder, **FEW, part_tokens=60, shard=shard).complete for shard in ("0/2", "1/2")]
    assert done == [False, True] and replies(db) == replies(sampled)


def test_replies_are_drawn_once(db, model, monkeypatch):
    db.sample(TEXTS, model.folder, **FEW)
    before = replies(db)
    with monkeypatch.context() as patch:
        patch.delattr(generate.Generator, "sampled")
        assert db.sample(TEXTS, model.folder, **FEW).n_parts_to_do == 0
        with pytest.raises(actdb.Error, match="made from other replies"):
            db.sample(TEXTS, model.folder, **FEW, seed=1)
        db.sample(TEXTS, model.folder, **FEW | {"layers": 1}, replace=True)
    assert replies(db) == before
    db.sample(TEXTS, model.folder, **FEW, seed=1, replace=True)
    assert replies(db) != before and db.sql("SELECT run FROM runs").fetchall() == [("r",)]


def test_damaged_draws_are_not_read(db, model, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(AttributeError):
        patch.delattr(Stager, "stage_reading")
        db.sample(TEXTS, model.folder, **FEW)
    (path,) = db.path.glob("runs/*/tables/draws/all.parquet")
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(actdb.Error, match="damaged.*repair"):
        db.sample(TEXTS, model.folder, **FEW)
    with pytest.warns(actdb.Notice, match="Repaired"):
        db.verify(repair=True)
    assert db.sample(TEXTS, model.folder, **FEW).complete


def test_cut_and_skipped_prompts_stay_marked(db, model):
    with pytest.warns(actdb.Notice, match="were cut|cannot be used"):
        db.sample(["a" * 200, "", "b"], model.folder, **FEW, truncation_side="left", skip_bad=True, sites="none")
    assert db.sql("SELECT DISTINCT prompt_no, reply_start, truncated FROM tokens ORDER BY 1").fetchall() == [
        (0, 119, True),
        (1, 1, False),
    ]
    assert len(db.sql("FROM skipped_prompts")) == 1


def test_a_dry_run_gives_the_most_that_is_needed(db, model):
    with pytest.warns(actdb.Notice, match="the most"):
        summary = db.sample(TEXTS, model.folder, **FEW, role="assistant", dry_run=True)
    assert summary.n_rows == 6 * 3 * 9 and not db.path.exists()


def test_a_prompt_s_replies_stay_in_one_fold(sampled):
    predictions = sampled.probe("true", "sample_no = 0", pool="mean", folds=3).predictions.to_pandas()
    assert (predictions.groupby(predictions.prompt_id // 3).fold.nunique() == 1).all()


@pytest.mark.filterwarnings("ignore:bfloat16 moves")
def test_in_bfloat16_at_a_gpu_s_batch_size(db, model):
    db.sample(TEXTS, model.folder, **FEW, dtype="bfloat16", batch_tokens=16_384)
    assert_rows(stored(db, "r"), model.rows(sequences(db)), 0.2)


def test_a_fault_in_our_attention_is_caught(db, sampled, model, monkeypatch):
    real = OneTokenEach.attend
    monkeypatch.setattr(OneTokenEach, "attend", lambda self, query, *rest: real(self, query.flip(1), *rest))
    with pytest.warns(actdb.Notice, match="fails the self-check with grouped attention"):
        db.sample(TEXTS, model.folder, **FEW)
    assert replies(db) == replies(sampled)


def test_a_cache_that_mixes_up_its_sequences_is_refused(db, model, monkeypatch):
    real = DynamicCache.reorder_cache
    monkeypatch.setattr(DynamicCache, "reorder_cache", lambda self, places: real(self, places.roll(1)))
    with pytest.raises(actdb.Error, match="other states from its cache"):
        db.sample(TEXTS, model.folder, **FEW)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 0}, "samples cannot be 0"),
        ({"samples": 10**9}, "at most 100,000"),
        ({"temperature": -1}, "temperature cannot be"),
        ({"top_p": 0}, "top_p cannot be"),
        ({"generate": 3}, "give max_new_tokens="),
        ({"max_new_tokens": 127}, "reads at most 128.*Lower max_new_tokens="),
        ({"layers": 7}, "no layer 7"),
        ({"measure": "nothing"}, "No vector is saved"),
        ({"prompts": {"text": ["ab"], "Reply": ["c"]}}, "brings a column 'Reply'"),
        ({"prompts": {"words": [["a"]], "tag": [["x"]]}, "words_column": "words"}, "split into words"),
    ],
)
def test_mistakes_are_refused_before_anything_is_drawn(db, model, monkeypatch, options, message):
    monkeypatch.delattr(TorchEngine, "start")
    options = copy.copy(options)
    with pytest.raises(actdb.Error, match=message):
        db.sample(options.pop("prompts", ["ab"]), model.folder, **FEW | options)
    assert not db.path.exists()


def test_a_user_s_run_is_never_taken_for_the_draws(db, model):
    db.ingest(["a"], model.folder, run="r/draws")
    with pytest.raises(actdb.Error, match="'r/draws', which is taken"):
        db.sample(TEXTS, model.folder, **FEW, replace=True)


@given(st.text(min_size=1), st.text(st.characters(exclude_characters="\ufffd", codec="utf-8"), min_size=1))
def test_each_token_of_a_reply_knows_its_characters(prompt, reply):
    tokenizer = byte_tokenizer()
    found = tokenizer(reply, return_offsets_mapping=True)
    text, spans = Vocabulary(tokenizer).spell_out(
        np.array(tokenizer(prompt)["input_ids"]), np.array(found["input_ids"])
    )
    assert (text, list(map(tuple, spans.tolist()))) == (reply, found["offset_mapping"])


def test_the_command(cli, tmp_path, model, sampled):
    (tmp_path / "p.json").write_text(json.dumps(TEXTS))
    result = cli(
        "sample", tmp_path / "s", tmp_path / "p.json", "--model", model.folder, "--samples", 3, "--max-new-tokens", 9
    )
    assert "Run 'samples' is complete: 18 prompts" in result.out
    assert replies(actdb.open(tmp_path / "s"), "samples") == replies(sampled)


def test_new_replies_to_training_prompts_do_not_pass_for_unseen(db, model):
    db.sample({"text": TEXTS, "topic": list(range(6))}, model.folder, **FEW)
    db.sample(TEXTS, model.folder, **FEW | {"run": "other"}, seed=1)
    with pytest.raises(actdb.Error, match="test prompts are training prompts too"):
        db.probe("run = 'r'", "prompt_no % 2", test="run = 'other'", pool="mean", group="topic", folds=2)


def test_a_chat_that_is_closed_gets_no_reply(db, model):
    chats, options = [chat("a"), chat("a", "b")], {"tokenizer": tokenizer_with(PLAIN), **FEW}
    with pytest.raises(actdb.Error, match="Chat 1 ends with a closed message"):
        db.sample(chats, model.folder, **options)
    assert db.sample(chats, model.folder, chat_end="reply", **options).complete
