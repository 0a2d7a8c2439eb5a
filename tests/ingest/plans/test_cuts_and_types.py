"""Keeping the end of a long prompt, token types, and a pattern that would run for ever."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import actdb
from actdb.ingest.plans import patterns
from tests.support.models import assert_rows, save
from tests.support.planning_cases import make_tokenizer, stage, texts

pytestmark = pytest.mark.filterwarnings("ignore:.*prompts were cut")


@pytest.mark.parametrize("around", ["$A", "<s> $A", "<s> $A </s>"])
def test_a_cut_from_the_left_keeps_what_transformers_keeps(tmp_path, around):
    tokenizer, prompts = make_tokenizer(around), [f"a{text}" for text in texts(40)]
    stage(tmp_path, prompts, tokenizer, max_tokens=9, truncation_side="left")
    found = pq.read_table(tmp_path / "tokens.parquet")
    tokenizer.truncation_side = "left"
    expected = tokenizer(prompts, truncation=True, max_length=9, return_offsets_mapping=True)
    assert found["token_id"].to_pylist() == [one for ids in expected["input_ids"] for one in ids]
    assert found["char_end"].to_pylist() == [end for offsets in expected["offset_mapping"] for _, end in offsets]


def test_a_chat_cut_from_the_left_keeps_its_bos_and_its_roles(tmp_path):
    stage(tmp_path, ["a dog"], make_tokenizer(), chat=True, max_tokens=7, truncation_side="left")
    found = pq.read_table(tmp_path / "tokens.parquet").to_pydict()
    assert found["token"] == ["<s>", "o", "g", "</s>", "[", "a", "]"]
    assert found["role"] == ["template", "user", "user", *["template"] * 4]


def test_what_follows_a_prompt_that_is_cut_from_the_left(db, tiny):
    prompts = {"text": ["a long way off"], "next": [" x"]}
    db.ingest(prompts, tiny().folder, max_tokens=5, truncation_side="left", score="next", layers=2)
    assert_rows(db.select().numpy(), tiny().solo("y off"))
    assert db.sql("SELECT logprob FROM scores").fetchall() == [(pytest.approx(tiny().score("y off", " x"), rel=1e-4),)]


@pytest.mark.filterwarnings("ignore:bert cannot be packed")
def test_token_types_reach_the_model_without_their_padding(db, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=257, **sizes)).eval()
    given = {
        "input_ids": [[5, 6, 7, 8], [0, 5, 6, 7]],
        "token_type_ids": [[0, 0, 1, 1], [0, 0, 1, 1]],
        "attention_mask": [[1, 1, 1, 1], [0, 1, 1, 1]],
    }
    db.ingest(given, save(model, tmp_path / "bert"))
    with torch.no_grad():
        solo = [
            model(torch.tensor([ids]), token_type_ids=torch.tensor([types])).last_hidden_state[0]
            for ids, types in (([5, 6, 7, 8], [0, 0, 1, 1]), ([5, 6, 7], [0, 1, 1]))
        ]
    assert_rows(db.select().numpy(), np.vstack(solo))
    with pytest.raises(actdb.Error, match="other token ids"):
        db.ingest(given | {"token_type_ids": [[0] * 4] * 2}, tmp_path / "bert")


def test_token_types_of_zero_change_nothing(tmp_path):
    _, plain = stage(tmp_path, {"input_ids": [[5, 6]]}, make_tokenizer())
    assert stage(tmp_path, {"input_ids": [[5, 6]], "token_type_ids": [[0, 0]]}, make_tokenizer())[1] == plain


def test_a_pattern_cannot_run_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SEARCH_SECONDS", 0.2)
    with pytest.raises(actdb.Error, match=r"Prompt 1 \('aaa.* cannot be searched for '\(a\+\)\+\$': it took over 0.2"):
        stage(tmp_path, ["aa", "a" * 60 + "b"], make_tokenizer(), span="regex=(a+)+$")
