"""Parts of prompts: spans, special tokens, windows, labels by character, and classes of tokens."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import actdb
from tests.support.models import EOS, assert_rows

KEEP = {
    "all": lambda r: r,
    "last": lambda r: r[-1:],
    "0": lambda r: r[:1],
    "mean": lambda r: r.mean(0),
    "max": lambda r: r.max(0),
}
PYTHIA = "EleutherAI/pythia-70m"


@pytest.mark.filterwarnings("ignore:.*no token to keep")
@given(
    texts=st.lists(st.text("ab ž😀", min_size=1, max_size=10), max_size=20),
    pattern=st.sampled_from(["a+", "ž", "b(?P<span>.)", "😀|a"]),
    tokens=st.sampled_from(list(KEEP)),
    part_tokens=st.sampled_from([40, None]),
)
def test_rows_of_any_spans(tiny, tmp_path_factory, texts, pattern, tokens, part_tokens):
    db, model, texts = actdb.open(tmp_path_factory.mktemp("store")), tiny("gpt2", True), [*texts, "baž"]
    db.ingest(
        texts,
        model.folder,
        layers=2,
        span=f"regex={pattern}",
        tokens=tokens,
        skip_unmatched=True,
        part_tokens=part_tokens,
    )
    expected = []
    for text in texts:
        for match in re.finditer(pattern, text):
            start, end = (1 + len(text[:at].encode()) for at in match.span(match.lastindex or 0))
            expected.append(KEEP[tokens](model.solo(text)[start:end]))
    assert_rows(db.select().numpy(), np.vstack(expected))


def test_spans_and_labels_under_a_real_tokenizer(db):
    prompts = {
        "text": ["Karadžić", "a 😀 b", "Also Al left"],
        "part": ["ž", "😀", "Al"],
        "a": [5, 2, 5],
        "b": [6, 3, 7],
    }
    db.ingest(prompts, PYTHIA, layers=0, run="column", span="column=part")
    db.ingest(prompts, PYTHIA, layers=0, run="chars", span="chars=a,b")
    db.annotate({"prompt_id": [0, 1, 2], "char_start": prompts["a"], "char_end": prompts["b"], "kind": ["x", "y", "z"]})
    overlapping = db.sql(
        "SELECT prompt_id, pos FROM tokens WHERE run = 'chars' AND char_start < b AND char_end > a ORDER BY ALL"
    ).fetchall()
    assert [prompt for prompt, _ in overlapping].count(1) > 1
    for source in (
        "activations WHERE run = 'column'",
        "activations WHERE run = 'chars'",
        "tokens WHERE run = 'chars' AND kind IS NOT NULL",
    ):
        assert db.sql(f"SELECT prompt_id, pos FROM {source} ORDER BY ALL").fetchall() == overlapping
    assert db.sql("SELECT DISTINCT token, kind FROM activations WHERE prompt_id = 2").fetchall() == [(" Al", "z")]
    with pytest.warns(actdb.Notice, match="several spans"):
        db.annotate({"prompt_id": [2, 2], "char_start": [0, 1], "char_end": [1, 4], "most": [1, 2]})
    assert db.sql("SELECT DISTINCT token, most FROM tokens WHERE most > 0").fetchall() == [("Also", 2)]
    with pytest.raises(actdb.Error, match="has 8 characters, so it has no span from 5 to 9"):
        db.annotate({"prompt_id": [0], "char_start": [5], "char_end": [9], "kind": ["x"]})


@pytest.mark.parametrize("tokens", KEEP)
def test_special_tokens_are_left_out_even_inside_a_prompt(db, tiny, tokens):
    model, texts = tiny("gpt2", True), [f"ab{EOS}c{EOS}", "abc"]
    db.ingest(texts, model.folder, layers=2, tokens=tokens, skip_special=True)
    assert_rows(
        db.select().numpy(), np.vstack([KEEP[tokens](model.solo(t)[np.array(model.ids(t)) != 256]) for t in texts])
    )
    with pytest.raises(actdb.Error, match="other tokens kept"):
        db.ingest(texts, model.folder, layers=2, tokens=tokens)


@pytest.mark.parametrize("stride", [None, 3])
def test_windows_hold_their_documents_own_tokens(db, tiny, stride):
    model, texts = tiny("gpt2", True), ["añb" * 70, "short", "x" * 14]
    db.ingest({"text": texts, "label": [1, 2, 3]}, model.folder, layers=2, window=8, stride=stride)
    expected = []
    for ids in (model.ids(text)[1:] for text in texts):
        for start in range(0, len(ids), stride or 7):
            expected.append([256, *ids[start : start + 7]])
            if start + 7 >= len(ids):
                break
    assert_rows(db.select().numpy(), model.rows(expected))
    lines = db.sql("SELECT document_no, document_start, text, label FROM prompts").fetchall()
    assert all(texts[no].startswith(text, start) and label == no + 1 for no, start, text, label in lines)
    assert db.sql("SELECT DISTINCT text[char_start + 1:char_end] FROM activations WHERE token = 'b'").fetchall() == [
        ("b",)
    ]


def test_windows_of_a_document_stay_in_one_fold(db, tiny):
    """Each document has a letter of its own and a random label, which only a leak could predict."""
    letters = [chr(code) for code in range(48, 124)]
    texts = ["".join(f"{letter * 3}{i}{letter * 4}" for i in range(8)) for letter in letters]
    labels = np.random.default_rng(0).permutation(len(texts)) % 2
    db.ingest({"text": texts, "label": labels}, tiny().folder, layers=0, tokens="last", window=8)
    accuracy = [
        db.probe(None, "label", C=100, **options).table["accuracy"][0].as_py() for options in ({}, {"group": "text"})
    ]
    assert accuracy[0] < 0.62 < accuracy[1]


def test_token_ids_as_prompts(db, tiny):
    model, ids = tiny(), [[5, 256, 7], tiny().ids("hi"), [200]]
    db.ingest(ids, model.folder, layers=2, run="list")
    model.tokenizer.padding_side = "left"
    db.ingest(
        model.tokenizer(["a", f"b{EOS}cd"], padding=True, return_tensors="pt"), model.folder, layers=2, run="padded"
    )
    assert_rows(db.select("run = 'list'").numpy(), model.rows(ids))
    assert_rows(db.select("run = 'padded'").numpy(), model.rows(["a", f"b{EOS}cd"]))
    assert db.sql(
        "SELECT text, char_end FROM activations WHERE run = 'list' AND pos = 0 AND prompt_id > 0 ORDER BY row"
    ).fetchall()[0] == ("hi", 1)


def test_padded_ids_beside_their_text(db, tiny):
    model, texts = tiny(), ["a", "bcd"]
    table = {"text": texts, **model.tokenizer(texts, padding=True)}
    db.ingest(table, model.folder, layers=2, ids_column="input_ids")
    assert_rows(db.select().numpy(), model.rows(texts))
    with pytest.raises(actdb.Error, match="ids_column= names another"):
        db.ingest({"text": [[1]], "other": [[2]]}, model.folder, ids_column="other", run="two")


def test_a_window_has_one_bos(db, tiny):
    db.ingest([f"{EOS}abcde"], tiny("gpt2", True).folder, layers=0, window=4)
    windows = db.sql("SELECT string_agg(token, '' ORDER BY pos) FROM tokens GROUP BY prompt_id ORDER BY prompt_id")
    assert windows.fetchall() == [(f"{EOS}abc",), (f"{EOS}de",)]


def test_a_template_refuses_a_float(db, tiny):
    with pytest.raises(actdb.Error, match="lost its spelling"):
        db.ingest([{"a": 9.10}], tiny().folder, template="{a}?")


def test_a_template_sees_cells_as_they_were_written(db, tiny, cli, tmp_path):
    (tmp_path / "q.csv").write_text("Question;n\n{x};1.50\nb;007\n")
    result = cli(
        "ingest", db.path, tmp_path / "q.csv", "--model", tiny().folder, "--template", r"Q: {question} {{{n}}}\nA:"
    )
    assert result.status == 0, result.err
    assert db.sql("SELECT text FROM prompts").fetchall() == [("Q: {x} {1.50}\nA:",), ("Q: b {007}\nA:",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"span": "name"}, "column=NAME, regex=PATTERN"),
        ({"span": "regex=("}, "not a regular expression"),
        ({"span": "column=who"}, "Prompt 1 .* no token in span column=who"),
        ({"span": "chars=0,3"}, "Prompt 1 .* has 2 characters"),
        ({"span": "chars=0,1", "template": "Q: {text}"}, "move the text"),
        ({"span": "regex=z", "skip_unmatched": True}, "No prompt has a token to keep"),
        ({"span": "regex=a", "skip_unmatched": True, "score": "who"}, "would have no scores"),
        ({"template": "{text.__class__}"}, "'text.__class__' is None in row 0"),
        ({"template": "{text!r}"}, "only that"),
        ({"template": "{"}, "not valid"),
        ({"window": 4, "stride": 5}, "would leave some out"),
        ({"stride": 5}, "stride.* needs .*window"),
    ],
)
def test_refusals(db, tiny, options, message):
    with pytest.raises(actdb.Error, match=message):
        db.ingest({"text": ["abc", "de"], "who": ["b", "x"]}, tiny().folder, **options)


def test_token_classes(db):
    expected = {
        " The": "article",
        "of": "stop word",
        "’s": "stop word",
        " Paris": "word",
        "ž": "word",
        "?!": "punctuation",
    }
    expected |= {" 3.5": "number", "\n": "space", EOS: "other", "😀": "other", None: None}
    assert {token: db.sql("SELECT token_class(?::VARCHAR)", [token]).fetchall()[0][0] for token in expected} == expected
    cases = {
        (0, 1): "article",
        (6, 7): "word",
        (7, 8): "punctuation",
        (8, 10): "stop word",
        (12, 13): "number",
        (0, 0): "other",
    }
    assert {
        span: db.sql("SELECT token_class('A pasta, of 12', ?, ?)", span).fetchall()[0][0] for span in cases
    } == cases
