"""Planning gives what it always gave, by its fast paths as by plain ones."""

import itertools
import json
import random
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers

from actdb._util.spelling import spelling
from actdb._util.threads import map_ahead
from actdb.ingest.plans import batches
from actdb.ingest.plans.vocabulary import Vocabulary
from actdb.ingest.prompts import rendering
from actdb.ingest.prompts.chats.chat import Chat
from actdb.store.format import index
from tests.support.planning_cases import CASES, PINS, batch_sizes, chats, make_tokenizer, outcome, stage, texts


@pytest.mark.parametrize("name", CASES)
def test_ids_files_and_messages_are_those_of_the_release(name):
    with spelling(flags=True):  # the release named flags, also in Python
        assert [outcome(name, size) for size in batch_sizes(name)] == json.loads(PINS.read_text())[name]


class Shouting(transformers.PreTrainedTokenizerFast):
    """Changes what is encoded and decoded, and bears no other thread."""

    def _encode_plus(self, text, **options):
        assert threading.current_thread() is threading.main_thread()
        changed = text.replace("t", "T") if isinstance(text, str) else [one.replace("t", "T") for one in text]
        return super()._encode_plus(changed, **options)

    def _decode(self, token_ids, **options):
        return super()._decode(token_ids, **options) + "!"


def plain_tokens(tokenizer, prompts, limit):
    """The lines of tokens.parquet, from one call of the tokenizer for each prompt and each token."""
    lines = []
    for prompt_id, prompt in enumerate(prompts):
        is_chat, text, places = isinstance(prompt, list), prompt, []
        if is_chat:
            text = "<s>"
            for message in prompt:
                text += f"[{message['role']}]"
                places.append((len(text), len(text) + len(message["content"])))
                text += message["content"] + "</s>"
            text += "" if prompt[-1]["role"] == "assistant" else "[a]"
        found = tokenizer(text, add_special_tokens=not is_chat, return_offsets_mapping=True)
        tokens = list(zip(found["input_ids"], found["offset_mapping"], strict=True))
        if tokens[0] == (tokenizer.bos_token_id, (0, 0)) and text.startswith("<s>"):
            del tokens[0]
        turn = None
        for pos, (token_id, (start, end)) in enumerate(tokens[:limit]):
            inside = [i for i, place in enumerate(places) if start < place[1] and place[0] < end]
            turn = inside[-1] if inside else turn
            role = prompt[turn]["role"] if inside else "template" if is_chat else None
            where = (prompt_id, pos, min(limit, len(tokens)) - 1 - pos)
            what = (token_id, tokenizer.decode([token_id]), start, end, token_id in tokenizer.all_special_ids)
            lines.append((*where, *what, len(tokens), len(tokens) > limit, role, turn))
    return lines


def lines_of(path):
    return list(zip(*pq.read_table(path).to_pydict().values(), strict=True))


@pytest.mark.filterwarnings("ignore:.*prompts were cut")
@pytest.mark.parametrize("kind", [transformers.PreTrainedTokenizerFast, Shouting])
@pytest.mark.parametrize("make", [texts, chats])
@pytest.mark.parametrize("seed", range(6))
def test_against_one_prompt_at_a_time(seed, make, kind, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(batches, "_BATCH_CHARS", rng.randrange(1, 900))
    monkeypatch.setattr(rendering, "_BATCH_BYTES", rng.randrange(1, 900))
    monkeypatch.setattr(index, "_GROUP_ROWS", rng.randrange(50, 500))
    tokenizer = make_tokenizer(["$A", "<s> $A", "<s> $A </s>"][seed % 3], kind=kind)
    prompts, limit, n_last = make(80, seed), rng.choice([20, 500]), [500, 2][seed % 2]
    stage(tmp_path, prompts, tokenizer, max_tokens=limit, truncate=True, tokens=["all", "last:2"][seed % 2])
    expected = plain_tokens(tokenizer, prompts, limit)
    assert lines_of(tmp_path / "tokens.parquet") == expected
    kept = [line for line in expected if line[2] < n_last]
    assert lines_of(tmp_path / "rows.parquet") == [(row, line[1], *line) for row, line in enumerate(kept)]


@pytest.mark.parametrize("prompts", [texts(9), chats(9)])
def test_a_tokenizers_own_truncation_and_padding_are_neither_used_nor_lost(prompts, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.backend_tokenizer.enable_padding(length=200)
    before = tokenizer.backend_tokenizer.to_str()
    assert stage(tmp_path, prompts, tokenizer) == stage(tmp_path, prompts, make_tokenizer())
    assert tokenizer.backend_tokenizer.to_str() == before


def test_a_frame_is_rendered_once_for_each_shape_of_chat(monkeypatch):
    tokenizer, rendered = make_tokenizer(template="naming"), []
    apply = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda chat, **flags: rendered.append(0) or apply(chat, **flags)
    )
    given = [[{"role": "user", "content": text, "name": name}] for text in texts(5) for name in (0.0, -0.0, "ab")]
    found = list(Chat(tokenizer, None, "auto").render_all(given))
    assert len(rendered) == len(given) + 3
    assert found == [Chat(tokenizer, None, "auto").render(chat) for chat in given]


def test_a_vocabulary_learns_ids_in_any_order():
    tokenizer, rng = make_tokenizer(), np.random.default_rng(0)
    vocabulary = Vocabulary(tokenizer)
    for n_known, size in ((1, 0), (9, 5), (300, 400), (20, 50)):  # a model may have more ids than its tokenizer
        ids = rng.integers(n_known, size=size)
        found, is_special = vocabulary.describe(ids)
        assert found.to_pylist() == [tokenizer.decode([i]) for i in ids.tolist()]
        assert is_special.tolist() == [i in tokenizer.all_special_ids for i in ids.tolist()]


def test_work_ahead_is_bounded_and_errors_keep_their_order():
    endless = itertools.count()
    assert list(itertools.islice(map_ahead(str, endless, 3), 2)) == ["0", "1"]
    assert next(endless) == 5

    def items():
        yield from (1, 0)
        raise KeyError

    with pytest.raises(ZeroDivisionError):
        list(map_ahead(lambda n: 1 / n, items(), 3))
    with pytest.raises(KeyError):
        list(map_ahead(str, items(), 3))


@pytest.mark.parametrize("n_rows", [2, 4])
def test_a_failed_write_on_the_thread_is_raised(n_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_GROUP_ROWS", 2)
    failures = [OSError("full")]

    def write_table(self, table):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(pq.ParquetWriter, "write_table", write_table)
    table = pa.table({"a": range(n_rows)})
    with pytest.raises(OSError, match="full"), index.IndexWriter(tmp_path / "a.parquet", table.schema) as writer:
        writer.write(table)
