"""Scores, predictions and continuations, against the model's own logits on solo passes."""

import json

import numpy as np
import pytest
import torch
from tokenizers import processors

import actdb
from actdb.ingest.engines.hf.engine import TorchEngine
from actdb.ingest.engines.outputs import logits
from tests.every_family import EXACT, REFUSED, ROWS_ONLY, outcome_of
from tests.ingest.edits.test_edits import VECTOR, add, put
from tests.support.models import EOS, Tiny, assert_rows, build, byte_tokenizer, ragged, watching_passes

TEXTS = ragged(12, longest=16)
PROMPTS = {"text": TEXTS, "answer": [".", " a", "!b a cab"] * 4, "foil": [" b", None, "", "?"] * 3}
CELLS = [(i, name, PROMPTS[name][i]) for i in range(12) for name in ("answer", "foil") if PROMPTS[name][i]]


def assert_scores(db, expected, run="base"):
    found = db.sql(
        "SELECT prompt_id, name, n_tokens, logprob FROM scores WHERE run = ? ORDER BY 1, 2", [run]
    ).fetchall()
    assert [line[:3] for line in found] == [(i, name, len(cell)) for i, name, cell in CELLS]
    np.testing.assert_allclose(
        [line[3] for line in found], [expected(TEXTS[i], cell) for i, _, cell in CELLS], atol=2e-4
    )


@pytest.mark.filterwarnings("ignore:.*cannot be packed")
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama", "mistral", "gemma2", "bloom"])
def test_scores_predictions_and_continuations(db, tmp_path, monkeypatch, family):
    model = Tiny(
        build(family, **{"final_logit_softcapping": 2.0} if family == "gemma2" else {}),
        tmp_path / "m",
        bos=family == "llama",
    )
    monkeypatch.setitem(logits._SLICE_VALUES, "cpu", 5 * 257)
    db.ingest(
        PROMPTS,
        model.folder,
        layers=1,
        score="answer,foil",
        predictions=True,
        generate=6,
        batch_tokens=50,
        part_tokens=35,
    )
    assert_rows(db.select().numpy(), model.rows(TEXTS, layer=1))
    assert_scores(db, model.score)
    found = db.sql("FROM predictions ORDER BY prompt_id, pos").df()
    raw = torch.cat([model.logits(model.ids(text)) for text in TEXTS])
    ids, logprobs = [i for text in TEXTS for i in model.ids(text)], raw.log_softmax(1)
    expected = {
        "logprob": np.where(found["pos"] == 0, np.nan, logprobs.roll(1, 0)[range(len(ids)), ids]),
        "entropy": -(logprobs.exp() * logprobs).sum(1),
        "top_token_id": raw.argmax(1),
        "top_logprob": logprobs.amax(1),
        "logit_max": raw.amax(1),
        "logit_mean": raw.mean(1),
        "logit_std": raw.std(1, correction=0),
        "logsumexp": raw.logsumexp(1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(found[name].astype(float), values, atol=1e-4, err_msg=name)
    assert found["top_token"].tolist() == [model.tokenizer.decode([i]) for i in found["top_token_id"]]
    assert db.sql("SELECT list(continuation_ids ORDER BY prompt_id) FROM generations").fetchall() == [
        ([model.greedy(text, 6) for text in TEXTS],)
    ]
    assert db.verify() == []


@pytest.mark.parametrize(
    ("positions", "rows"),
    [
        ("all", lambda n: slice(None)),
        ("prompt", lambda n: slice(n)),
        ("-1", lambda n: n - 1),
        ("-1,after", lambda n: slice(n - 1, None)),
        ("after", lambda n: slice(n, None)),
    ],
)
def test_edits_on_the_prompt_alone_or_throughout(db, tiny, positions, rows):
    model = tiny("llama")
    db.save_vector("v", VECTOR)
    edits = [f"steer:vector=v:layers=1:positions={positions}", "zero:heads=0.1"]
    db.ingest(PROMPTS, model.folder, sites="none", score=["answer", "foil"], generate=5, edit=edits, batch_tokens=60)

    def edited(method):
        def call(text, rest):
            with model.editing(
                ("resid_post", 1, add(VECTOR, rows(len(text)))), ("attn_heads", 0, put(0, columns=slice(8, 16)))
            ):
                return method(text, rest)

        return call

    assert_scores(db, edited(model.score))
    found = db.sql("SELECT continuation_ids FROM generations ORDER BY prompt_id").fetchall()
    assert found == [(edited(model.greedy)(text, 5),) for text in TEXTS]


def test_completions_share_the_prompts_computation(db, tiny):
    seen = []

    def count(module, args, output):
        if isinstance(module, torch.nn.Embedding):
            seen.append(args[0].numel())

    with watching_passes(count):
        db.ingest({"text": ["x" * 40], "a": [" yes."], "b": [" no"]}, tiny("llama").folder, score="a,b")
    assert sum(seen) == 40 + len(" yes") + len("n")


def test_logits_come_in_slices(db, tiny, monkeypatch):
    monkeypatch.setitem(logits._SLICE_VALUES, "cpu", 4 * 257)
    real, sizes = logits.Head.logits, []
    monkeypatch.setattr(logits.Head, "logits", lambda head, states: sizes.append(len(states)) or real(head, states))
    db.ingest(TEXTS, tiny().folder, sites="none", predictions=True)
    assert max(sizes) == 4


def test_a_run_with_no_vectors_resumes_and_is_verified(db, tiny, monkeypatch, cli):
    real, calls = TorchEngine.start, []

    def failing(*args):
        calls.append(1)
        return 1 / 0 if len(calls) == 3 else real(*args)

    monkeypatch.setattr(TorchEngine, "start", failing)
    options = {"sites": [], "score": "answer,foil", "part_tokens": 30}
    with pytest.raises(ZeroDivisionError):
        db.ingest(PROMPTS, tiny().folder, **options)
    with pytest.warns(actdb.Notice, match="incomplete: 2 of"):
        assert 0 < len(db.sql("FROM scores").fetchall()) < len(CELLS)
    summary = db.ingest(PROMPTS, tiny().folder, **options)
    assert summary.n_parts_to_do == summary.n_parts - 2
    assert_scores(db, tiny().score)
    assert db.sql(
        "SELECT n_rows, sites, (SELECT count(*) FROM prompts), (SELECT count(*) FROM activations) FROM runs"
    ).fetchall() == [(0, [], 12, 0)]
    assert cli("ls", db.path).status == 0
    with pytest.raises(actdb.Error, match="other completions"):
        db.ingest(PROMPTS | {"foil": ["."] * 12}, tiny().folder, **options)
    for name in ("0", "all"):
        next(db.path.glob(f"runs/*/tables/scores/{name}.parquet")).write_bytes(b"x")
    assert [fault.rpartition("/")[2] for fault in db.verify()] == [
        f"{name}.parquet was altered: its checksum is wrong." for name in ("all", "0")
    ]


def test_a_recurrent_model_goes_on_from_its_cache(db, tiny):
    texts = ["abc a", "cba b", "b"]
    db.ingest(texts, tiny("mamba").folder, sites="none", generate=4, pack=False)
    found = db.sql("SELECT list(continuation_ids ORDER BY prompt_id) FROM generations").fetchall()[0][0]
    assert found == [tiny("mamba").greedy(text, 4) for text in texts]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_ignores_its_cache_may_not_generate(db, tiny, monkeypatch, dtype):
    monkeypatch.setattr("actdb.ingest.engines.hf.generate._CACHE_NAMES", ("unheard_of",))
    with pytest.raises(actdb.Error, match="LlamaModel gives other states from its cache"):
        db.ingest(["ab"], tiny("llama").folder, sites="none", generate=2, dtype=dtype)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "outcome", "remark"),
    [("marian", EXACT, ""), ("cpmant", REFUSED, "sees the next token"), ("moshi", ROWS_ONLY, "from its cache")],
)
def test_odd_heads_and_caches(tmp_path, family, outcome, remark):
    found, reason = outcome_of(family, tmp_path)
    assert found == outcome
    assert remark in reason


def test_continuations_stop_and_are_ingested_in_turn(db, tmp_path):
    model = Tiny(build("llama"), tmp_path / "model")
    stop = model.greedy(TEXTS[0], 3)[-1]
    (model.folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [256, stop], "repetition_penalty": 9, "do_sample": True})
    )
    db.ingest(TEXTS, model.folder, sites="none", generate=8)
    lines = db.sql("SELECT text, continuation, token_ids, stopped FROM generations ORDER BY prompt_id").fetchall()
    new = [model.greedy(text, 8, (256, stop)) for text in TEXTS]
    assert lines == [
        (t + model.tokenizer.decode(n), model.tokenizer.decode(n), model.ids(t) + n, len(n) < 8)
        for t, n in zip(TEXTS, new, strict=True)
    ]
    assert {line[3] for line in lines} == {True, False}
    # Random bytes are no UTF-8, so their text would give other tokens.
    assert any(model.ids(text) != ids for text, _, ids, _ in lines)
    db.ingest(
        db.sql("SELECT text, token_ids FROM generations ORDER BY prompt_id"),
        model.folder,
        run="own",
        ids_column="token_ids",
        layers=1,
    )
    with torch.no_grad():
        expected = [
            model.model(torch.tensor([line[2]]), output_hidden_states=True).hidden_states[2][0] for line in lines
        ]
    assert_rows(db.select().numpy(), torch.cat(expected).numpy())


def test_completions_in_a_csv_stay_as_written(db, tiny, tmp_path):
    (tmp_path / "p.csv").write_text("Text;Answer\nab; 9.80\nb;1e3\n")
    db.ingest(tmp_path / "p.csv", tiny().folder, score="answer")
    found = db.sql("SELECT logprob FROM scores ORDER BY prompt_id").fetchnumpy()["logprob"]
    np.testing.assert_allclose(found, [tiny().score("ab", " 9.80"), tiny().score("b", "1e3")], atol=1e-4)


def test_completions_that_merge_with_their_prompt(db):
    prompts = {"text": ["The capital of France is", "The capital of France is "], "a": [" Paris", "Paris"]}
    with pytest.warns(actdb.Notice, match="1 completions in 'a' would change"):
        db.ingest(prompts, "EleutherAI/pythia-70m", sites="none", score="a", generate=3)
    assert db.sql("SELECT n_tokens FROM scores").fetchall() == [(1,), (1,)]
    assert db.sql("SELECT continuation[1] FROM generations WHERE prompt_id = 0").fetchall() == [(" ",)]


def test_a_missing_space_is_pointed_out(db, tiny):
    with pytest.warns(actdb.Notice, match="needs a space"):
        db.ingest({"text": ["it is"], "a": ["so"]}, tiny().folder, score="a")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": "lost"}, "no column 'lost'"),
        ({"score": "number"}, "holds integer values, not text"),
        ({"score": "empty"}, "nothing to score"),
        ({"score": "long"}, "ends at token 203"),
        ({"score": "short", "max_tokens": 2, "truncate": True}, "would be cut"),
        ({"generate": 127}, "cannot go on for 127"),
        ({"generate": 2, "max_tokens": 2, "truncate": True}, "would be cut"),
        ({"generate": 0}, "generate cannot be 0"),
        ({"ids_column": "short"}, "not list of integer"),
        ({"ids_column": "ids"}, "token id 999"),
        ({"sites": "none"}, "would keep nothing"),
    ],
)
def test_refusals(db, tiny, options, message):
    with pytest.raises(actdb.Error, match=message):
        db.ingest(
            {"text": ["abc"], "number": [1], "empty": [""], "long": ["." * 200], "short": ["."], "ids": [[1, 999]]},
            tiny().folder,
            **options,
        )
    assert not db.path.exists()


def test_an_encoder_has_no_next_token(db, tiny):
    with pytest.raises(actdb.Error, match="does not predict the next token"):
        db.ingest(["ab"], tiny("bert").folder, predictions=True)


def test_logits_that_overflow_are_an_error(db, tiny):
    db.save_vector("v", VECTOR)
    with pytest.raises(actdb.Error, match="prompt 0 under steer.*NaN or infinity"):
        db.ingest(
            PROMPTS,
            tiny().folder,
            sites="none",
            score="answer",
            dtype="float16",
            edit="steer:vector=v:layers=0:scale=1e9",
        )


def test_nothing_follows_an_added_end_token(db, tiny, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {EOS}", special_tokens=[(EOS, 256)]
    )
    tokenizer.save_pretrained(tmp_path / "closing")
    with pytest.raises(actdb.Error, match="ends each prompt with"):
        db.ingest(PROMPTS, tiny().folder, tokenizer=tmp_path / "closing", score="answer")
