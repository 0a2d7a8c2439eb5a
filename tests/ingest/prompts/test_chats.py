import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import actdb
from actdb.ingest.prompts.chats.chat import Chat
from tests.support.models import EOS, assert_rows, byte_tokenizer

PLAIN = (
    EOS
    + "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}"
    + EOS
    + "{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
)
TRIMMING = PLAIN.replace("m.content", "m.content | trim")
# As reasoning models do: earlier replies lose their thoughts.
REWRITING = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('</t>')[-1]")


def chat(*contents):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), contents)]


def tokenizer_with(template):
    tokenizer = byte_tokenizer(bos=True)
    tokenizer.chat_template = template
    return tokenizer


@pytest.fixture
def ingest(db, tiny, tmp_path):
    def run(prompts, template=PLAIN, **options):
        tokenizer_with(template).save_pretrained(tmp_path / "tokenizer")
        return db.ingest(prompts, tiny("llama").folder, tokenizer=tmp_path / "tokenizer", layers=2, **options)

    return run


def said(db, view="tokens"):
    query = f"SELECT role, turn, string_agg(token, '' ORDER BY pos) FROM {view} WHERE role != 'template'"
    return db.sql(f"{query} GROUP BY prompt_id, role, turn ORDER BY prompt_id, turn").fetchall()


def test_messages_and_their_rendered_text_have_the_same_ids_and_one_bos(db, ingest):
    ingest([chat("hi", "yo")], run="messages")
    ((text,),) = db.sql("SELECT text FROM prompts").fetchall()
    assert text == f"{EOS}[u]hi{EOS}[a]yo{EOS}"
    ingest([text], run="text")
    (a,), (b,) = db.sql("SELECT list(token_id ORDER BY pos) FROM tokens GROUP BY run").fetchall()
    assert a == b == tokenizer_with(PLAIN).apply_chat_template(chat("hi", "yo"), return_dict=False)
    assert a[0] == 256 != a[1]


def test_roles_of_a_one_token_reply_and_of_one_that_is_cut(db, ingest):
    with pytest.warns(actdb.Notice, match="1 prompts were cut"):
        ingest({"messages": [chat("u", "a"), chat("q", "a long reply")]}, max_tokens=13, truncate=True)
    assert said(db) == [("user", 0, "u"), ("assistant", 1, "a"), ("user", 0, "q"), ("assistant", 1, "a lo")]
    turns = db.sql("SELECT list(turn ORDER BY pos) FROM tokens WHERE prompt_id = 0").fetchall()[0][0]
    assert turns == [None] * 4 + [0] * 5 + [1] * 2


@given(st.lists(st.text("ua[] \n", max_size=6), min_size=1, max_size=5), st.sampled_from([PLAIN, TRIMMING, REWRITING]))
def test_messages_that_look_like_the_template_are_still_found(contents, template):
    text, turns = Chat(tokenizer_with(template), None, "auto").render(chat(*contents))
    start, expected = len(EOS), []
    for turn, content in enumerate(contents):
        shown = content.strip() if template == TRIMMING else content
        expected += [(turn, start + 3, start + 3 + len(shown))] * bool(shown)
        start += 3 + len(shown) + len(EOS)
    assert [(turn["turn"], turn["start"], turn["end"]) for turn in turns] == expected
    assert text.endswith("[a]") == (len(contents) % 2 == 1)


def test_a_template_that_rewrites_earlier_turns(db, ingest):
    ingest([chat("q", "<t>hm</t>yes", "why", "<t>so</t>no")], REWRITING, span="regex=yes|so")
    assert [text for _, _, text in said(db)] == ["q", "yes", "why", "<t>so</t>no"]
    assert said(db, "activations") == [("assistant", 1, "yes"), ("assistant", 3, "so")]


@pytest.mark.parametrize("tokens", ["all", "last", "mean"])
def test_rows_of_each_reply(db, ingest, tiny, tokens):
    ingest([chat("q", "one", "r", "two!")], role="assistant", tokens=tokens)
    solo = tiny("llama").solo(byte_tokenizer()(f"{EOS}[u]q{EOS}[a]one{EOS}[u]r{EOS}[a]two!{EOS}")["input_ids"])
    keep = {"all": lambda rows: rows, "last": lambda rows: rows[-1:], "mean": lambda rows: rows.mean(0)}[tokens]
    assert_rows(db.select().numpy(), np.vstack([keep(solo[9:12]), keep(solo[21:25])]))


def test_text_as_a_users_message_with_a_scored_reply(db, ingest, tiny):
    ingest({"q": ["hi"], "answer": ["yo"]}, template=PLAIN, text_column="q", chat=True, system="s", score="answer")
    text = f"{EOS}[s]s{EOS}[u]hi{EOS}[a]"
    assert db.sql("SELECT text, logprob FROM scores JOIN prompts USING (prompt_id)").fetchall() == [
        (text, pytest.approx(tiny("llama").score(text, "yo"), rel=1e-4))
    ]


def test_another_template_is_not_resumed(ingest):
    ingest([chat("hi")])
    with pytest.raises(actdb.Error, match="other token ids: the prompts, the template"):
        ingest([chat("hi")], PLAIN.replace("[a]", "[b]"))


def test_a_message_that_the_template_leaves_out(ingest):
    with pytest.warns(actdb.Notice, match="leaves out messages of role 'system'") as caught:
        ingest(["a", "b"], PLAIN.replace("in messages", "in messages if m.role != 'system'"), chat=True, system="s")
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("prompts", "template", "options", "message"),
    [
        ([chat("a")], None, {}, "no chat template"),
        ([chat("a")], PLAIN + "{{ messages[0].content }}", {}, "text of message 0 be told apart"),
        ([chat("a")], "{{ raise_exception('Roles must alternate') }}", {}, "Prompt 0 .*Roles must alternate"),
        ([[{"who": "human", "said": "a"}]], PLAIN, {}, "message 0 has the keys 'who', 'said'"),
        ([[{"role": "assistant", "content": "", "tool_calls": [{"a": 1}]}]], PLAIN, {}, "Give it a 'name'"),
        (chat("a", "b"), PLAIN, {}, "a list of their own"),
        ([chat("a"), "b"], PLAIN, {}, "one type"),
        ([chat("a")], PLAIN, {"role": "assistant"}, "Prompt 0 .* no token of role 'assistant'.*skip_unmatched=True"),
        (["a"], PLAIN, {"role": "user"}, "role= needs chats"),
        (["a"], PLAIN, {"system": "s"}, "Add chat=True"),
        ([chat("abc")], PLAIN, {"span": "chars=0,2"}, "offsets into it would miss"),
        ([chat("a")], PLAIN, {"window": 4}, "cannot be cut into windows"),
    ],
)
def test_refusals(db, ingest, prompts, template, options, message):
    with pytest.raises(actdb.Error, match=message):
        ingest(prompts, template, **options)
    assert not db.path.exists()
