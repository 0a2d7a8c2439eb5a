"""Tools, reasoning and text parts, in each vendor's layout, under templates that behave as real ones do."""

import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import actdb
from actdb.ingest.prompts.chats.chat import Chat
from tests.ingest.prompts.test_chats import tokenizer_with
from tests.support.models import assert_rows
from tests.support.planning_cases import stage

TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}:{{ c.function.arguments | tojson }}</call>{% endfor %};"
    "{% endfor %}"
)
ARGUMENTS = "c.function.arguments | tojson"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": SCHEMA}}
ASKED = {"port": "Oban", "n": 1}
SPELT = json.dumps(ASKED)


def openai(arguments=ASKED):
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [
        {"role": "user", "content": "when"},
        {"role": "assistant", "content": None, "reasoning_content": "look", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "0415"},
        {"role": "assistant", "content": "early", "reasoning_content": "so"},
    ]


def part(text):
    return {"type": "text", "text": text}


ANTHROPIC = [
    {"role": "user", "content": [part("wh"), part("en")]},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "look", "signature": "x"},
            {"type": "tool_use", "id": "1", "name": "tide", "input": ASKED},
        ],
    },
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [part("0415")]}]},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "so"}, part("early")]},
]
RESPONSES = [
    {"role": "user", "content": [{"type": "input_text", "text": "when"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "look"}]},
    {"type": "function_call", "call_id": "1", "name": "tide", "arguments": SPELT},
    {"type": "function_call_output", "call_id": "1", "output": "0415"},
    {"role": "assistant", "content": "early", "reasoning": "so"},
]
SHAREGPT = [
    {"from": "human", "value": "when"},
    {"from": "gpt", "value": "", "thinking": "look"},
    {"from": "function_call", "value": json.dumps({"name": "tide", "arguments": ASKED})},
    {"from": "observation", "value": "0415"},
    {"from": "gpt", "value": "early", "thinking": "so"},
]
SAID = [
    ("user", "when"),
    ("reasoning", "look"),
    ("tool_call", f"tide:{SPELT}"),
    ("tool", "0415"),
    ("reasoning", "so"),
    ("assistant", "early"),
]


def render(given, template=TEMPLATE, **variables):
    text, turns = Chat(tokenizer_with(template), None, "auto", variables).render(given)
    return text, [(turn["role"], text[turn["start"] : turn["end"]]) for turn in turns]


def applied(messages, template=TEMPLATE, **variables):
    cleaned = [{key: value for key, value in message.items() if value is not None} for message in messages]
    return tokenizer_with(template).apply_chat_template(cleaned, tokenize=False, **variables)


def texts(folder, prompts, template=TEMPLATE, **options):
    stage(folder, prompts, tokenizer_with(template), **options)
    return pq.read_table(folder / "prompts.parquet")["text"].to_pylist()


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        (openai(), [TOOL]),
        (openai(SPELT), json.dumps([TOOL])),
        (ANTHROPIC, [{"name": "tide", "input_schema": SCHEMA}]),
        (RESPONSES, [{"type": "function", **TOOL["function"]}]),
        (SHAREGPT, json.dumps([TOOL["function"]])),
    ],
)
def test_each_layout_gives_the_same_text_and_roles(messages, tools):
    assert render({"messages": messages, "tools": tools}) == (applied(openai(), tools=[TOOL]), SAID)


@pytest.mark.parametrize("given", [ASKED, SPELT])
@pytest.mark.parametrize(
    ("spelling", "taken", "shown"),
    [
        (ARGUMENTS, ASKED, SPELT),
        ("'' + c.function.arguments", SPELT, SPELT),
        ("c.function.arguments", SPELT, SPELT),
        (
            "'' }}{% for k, v in c.function.arguments | dictsort %}[{{ k }}={{ v }}]{% endfor %}{{ ''",
            ASKED,
            "[n=1][port=Oban",
        ),
    ],
)
def test_arguments_are_given_in_the_form_that_the_template_takes(spelling, taken, shown, given):
    template = TEMPLATE.replace(ARGUMENTS, spelling)
    text, said = render(openai(given), template)
    assert (text, said[2]) == (applied(openai(taken), template), ("tool_call", f"tide:{shown}"))


def test_a_template_that_takes_both_forms_gets_arguments_as_they_are():
    template = TEMPLATE.replace(ARGUMENTS, f"c.function.arguments if c.function.arguments is string else {ARGUMENTS}")
    assert render(openai('{"n":1.0 }'), template)[1][2] == ("tool_call", 'tide:{"n":1.0 }')
    with pytest.raises(
        actdb.Error, match="needs a call's arguments as an object. One has '{\"n\":', which is not JSON"
    ):
        render(openai('{"n":'))


def test_reasoning_that_is_dropped_from_earlier_turns():
    template = TEMPLATE.replace("if m.reasoning_content", "if m.reasoning_content and loop.last")
    assert render(openai(), template) == (applied(openai(), template), [SAID[0], *SAID[2:]])


def test_reasoning_within_a_content_that_is_cut_from_earlier_turns():
    template = TEMPLATE.replace("m.content }}", "(m.content or '').split('</think>')[-1] | trim }}")
    messages = [*openai()[:3], {"role": "assistant", "content": "<think>hm</think>\n early"}]
    assert render(messages, template)[1][-1] == ("assistant", "early")


def test_templates_with_no_system_role():
    messages = [{"role": "system", "content": "be brief"}, *openai()[::3], {"role": "user", "content": "ok"}]
    moving = "{% for m in messages[1:] %}{{ messages[0].content if loop.last }}[{{ m.content }}]{% endfor %}"
    expected = [("user", "when"), ("assistant", "early"), ("system", "be brief"), ("user", "ok")]
    assert render([{"role": m["role"], "content": m["content"]} for m in messages], moving)[1] == expected
    with pytest.warns(actdb.Notice, match="leaves out reasoning"):
        assert render(messages, moving)[1] == expected
    with pytest.raises(actdb.Error, match="refuses it .No system role"):
        render(messages, "{{ raise_exception('No system role') if messages[0].role == 'system' }}")


def test_a_date_and_other_variables():
    template = "{{ day if day is defined else strftime_now('%Y') }}{{ '!' if quick }}{{ messages[0].content }}"
    assert render("a", template, day="1 May", quick=True)[0] == "1 May!a"
    with pytest.warns(actdb.Notice, match="today's date"):
        render("a", template, quick=False)
    with pytest.warns(actdb.Notice, match="no variable 'slow'"):
        render("a", template, day="", slow=True)


def test_text_parts_stay_apart_if_the_template_takes_them():
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text }}|{% endfor %}{% endfor %}"
    assert render(ANTHROPIC[:1], template) == ("wh|en|", [("user", "wh|en")])


def test_what_a_template_never_shows_gets_one_notice_each():
    with pytest.warns(actdb.Notice) as notices:
        render({"messages": openai(), "tools": [TOOL]}, "{% for m in messages %}{{ m.content }};{% endfor %}")
    assert [str(n.message).split("out ")[1].split(":")[0] for n in notices] == [
        "reasoning",
        "tool calls",
        "tool definitions",
    ]


@pytest.mark.parametrize("seed", range(12))
def test_random_transcripts_against_their_known_places(seed):
    rng = random.Random(seed)
    pieces = ["<call>", "</call>", ";", "<tool>", '"', "}", " ", "\n", "é", "7319046528", "\\", "a"]

    def words():
        return "".join(rng.choices(pieces, k=rng.randrange(4))) + "x" + rng.choice(["", " "])

    messages, expected = [], []
    for _ in range(rng.randrange(1, 6)):
        message = {"role": "assistant", "reasoning_content": words(), "content": words(), "tool_calls": []}
        expected += [("reasoning", message["reasoning_content"]), ("assistant", message["content"])]
        for _ in range(rng.randrange(3)):
            arguments = rng.choice([{}, {words(): words()}, {"a": {"b": [1, None]}, "c": 0.5}])
            message["tool_calls"].append({"function": {"name": "f", "arguments": arguments}})
            expected.append(("tool_call", f"f:{json.dumps(arguments, ensure_ascii=False)}" if arguments else "f"))
        messages += [message, {"role": "tool", "content": words()}]
        expected.append(("tool", messages[-1]["content"]))
    assert render(messages) == (applied(messages), expected)


def test_a_long_transcript_is_rendered_a_fixed_number_of_times(monkeypatch):
    tokenizer, calls = tokenizer_with(TEMPLATE), []
    chat = Chat(tokenizer, None, "auto")
    chat.render(openai())
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: calls.append(0) or apply(*a, **k))
    assert (len(chat.render(openai() * 400)[1]), len(calls)) == (2400, 2)


@pytest.mark.parametrize("kind", ["jsonl", "list", "columns", "pandas", "parquet", "csv"])
def test_transcripts_keep_their_keys_order_and_numbers_from_any_source(tmp_path, kind):
    is_typed = kind == "parquet"  # its objects have one order, and one type for each key
    chats = [openai({"n": 1}), openai({"port": "Oban"} if is_typed else {"port": None, "n": 1.5})]
    tools = [[TOOL], [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}]]
    records = [{"messages": chat, "tools": own} for chat, own in zip(chats, tools, strict=True)]
    source = tmp_path / f"a.{kind}"
    if kind == "jsonl":
        source.write_text("\n".join(map(json.dumps, records)))
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), source)
    elif kind == "csv":
        pd.DataFrame(records).map(json.dumps).to_csv(source, index=False)
    else:
        source = {"list": records, "columns": {"messages": chats, "tools": tools}, "pandas": pd.DataFrame(records)}[
            kind
        ]
    assert texts(tmp_path, source, tools_column="tools") == [applied(r["messages"], tools=r["tools"]) for r in records]


def test_a_chat_built_from_columns(tmp_path):
    records = [{"q": "a", "answer": "b", "rules": "c"}, {"q": "d", "answer": "e"}]
    found = texts(tmp_path, records, text_column="q", reply_column="answer", system_column="rules")
    assert found == ["<system>c;<user>a;<assistant>b;", "<user>d;<assistant>e;"]


@pytest.mark.parametrize("name", ["system", "tools"])
def test_a_column_that_looks_meant_for_the_model(tmp_path, name):
    with pytest.warns(actdb.Notice, match=f"the model does not see it. If it should, give {name}_column='{name}'"):
        assert texts(tmp_path, [{"conversations": SHAREGPT[:1], name: "x"}]) == ["<user>when;"]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (
            [[{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]],
            {},
            "only text: no images",
        ),
        ([[{"role": "user", "content": [part("a"), {"type": "image", "image": object()}]}]], {}, "holds 'image'"),
        ([[{"role": "user", "content": "a", "images": ["a.png"]}]], {}, "holds 'images'"),
        ([[{"role": "user", "content": [{"type": "tool_result", "content": [{"type": "image"}]}]}]], {}, "no images"),
        ([openai()], {"tools_column": "tool"}, "no column 'tool'"),
        ([{"messages": openai(), "own": "[{"}], {"tools_column": "own"}, "its tools are '.{', which is not JSON"),
        ([{"text": "a", "b": ""}], {"reply_column": "b"}, "The reply in item 0"),
        (["a"], {"chat_template_kwargs": {"a": 1}}, "chat_template_kwargs= is for chats"),
        (["a"], {"chat_template_kwargs": "a=1"}, "Give names and JSON values"),
        (["a"], {"chat_template_kwargs": {"tokenize": True}}, "cannot set 'tokenize'"),
        (["a"], {"system": "a", "system_column": "b"}, "both give the system message"),
    ],
)
def test_refusals(tmp_path, prompts, options, message):
    with pytest.raises(actdb.Error, match=message):
        texts(tmp_path, prompts, **options)


def test_a_row_for_each_reasoning_call_and_result(db, tiny, tmp_path, cli):
    template = TEMPLATE.replace("</think>", "").replace("<think>", "{{ mark }}")
    tokenizer_with(template).save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": ANTHROPIC}))
    flags = [
        "--role",
        "reasoning,tool_call,tool,assistant",
        "--tokens",
        "mean",
        "--chat-template-kwargs",
        '{"mark": "*"}',
    ]
    model = ["--model", tiny("llama").folder, "--tokenizer", tmp_path / "tokenizer", "--layers", 2]
    assert cli("ingest", db.path, tmp_path / "a.jsonl", *model, *flags).status == 0
    text = applied(openai(), template, mark="*")
    starts = [text.index(said) for _, said in SAID[1:]]
    expected = [(role, start, start + len(said) - 1) for (role, said), start in zip(SAID[1:], starts, strict=True)]
    assert db.sql("SELECT role, pos_start, pos FROM activations ORDER BY row").fetchall() == expected
    solo = tiny("llama").solo(text)
    assert_rows(db.select().numpy(), pd.DataFrame([solo[a : b + 1].mean(0) for _, a, b in expected]).to_numpy())


@pytest.mark.parametrize("reply", [{"role": "assistant", "content": "early"}, [part("ear"), part("ly")]])
def test_a_reply_as_an_api_returns_it(tmp_path, reply):
    found = texts(tmp_path, [{"text": "when", "response": {"said": reply}}], reply_column="response.said")
    assert found == ["<user>when;<assistant>early;"]


def test_a_reply_that_repeats_its_prompt_is_refused(tmp_path):
    with pytest.raises(actdb.Error, match="its reply is a whole chat"):
        texts(tmp_path, [{"text": "when", "chosen": openai()}], reply_column="chosen")


@pytest.mark.parametrize(
    ("message", "said"),
    [
        ({"from": "Assistant", "value": "a"}, [("assistant", "a")]),
        ({"role": "assistant", "content": "a", "tool_calls": "", "function_call": ""}, [("assistant", "a")]),
        ({"role": "assistant", "function_call": '{"name": "f", "arguments": {"n": 1}}'}, [("tool_call", 'f:{"n": 1}')]),
        ({"role": "assistant", "reasoning_content": [part("r")], "reasoning": {"effort": 1}}, [("reasoning", "r")]),
    ],
)
def test_fields_as_other_exports_spell_them(message, said):
    assert render([message])[1] == said


@pytest.mark.parametrize(
    "given",
    [
        [{"role": "assistant", "tool_calls": 5, "content": [{"type": "tool_use", "name": "f"}]}],
        [{"role": "assistant", "reasoning_content": 5, "content": [{"type": "thinking", "thinking": "r"}]}],
        {"messages": "when", "tools": json.dumps([{"name": "\ud83d"}])},
    ],
)
def test_fields_that_make_no_sense_are_refused(given):
    with pytest.raises(actdb.Error):
        render(given)


@pytest.mark.parametrize(
    ("record", "options", "notice"),
    [
        ({"body": {"ask": "when", "tools": [TOOL]}}, {"text_column": "body.ask"}, "give tools_column='body.tools'"),
        ({"text": "when", "body": {"rules": "s"}}, {"chat": True, "system_column": "body.rulse"}, "in 'body.rulse'"),
        ({"messages": json.dumps(openai())}, {"text_column": "messages"}, "is read as plain text"),
    ],
)
def test_what_was_likely_meant_for_the_model_is_pointed_out(tmp_path, record, options, notice):
    with pytest.warns(actdb.Notice, match=notice):
        texts(tmp_path, [record], **options)


def test_a_list_that_pandas_holds_as_an_array(tmp_path):
    frame = pd.DataFrame({"item": [{"choices": np.array(["a", "b"], object)}]})
    assert texts(tmp_path, frame, text_column="item.choices[1]") == ["b"]
    with pytest.raises(actdb.Error, match="The template needs text"):
        stage(tmp_path, frame, tokenizer_with(TEMPLATE), template="{item.choices}")
