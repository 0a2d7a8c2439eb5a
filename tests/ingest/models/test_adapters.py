"""Adapters as people train them, each held to the PEFT model that was saved."""

import peft
import pytest
import safetensors.torch
import torch
import transformers

import actdb
from tests.support.models import Tiny, assert_rows, byte_tokenizer, ragged
from tests.support.shrinking import build_tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be packed", "ignore:::peft")
TEXTS = ragged(4)
IDS = [byte_tokenizer()(text).input_ids for text in TEXTS]


def trained(model, folder, save_embeddings="auto", **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["up_proj"], "task_type": "CAUSAL_LM"} | options)
    adapted = peft.get_peft_model(model, config).eval()
    for parameter in (one for one in adapted.parameters() if one.requires_grad):
        parameter.data += 0.2 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=save_embeddings)
    return adapted


@torch.no_grad()
def assert_gives(db, adapted, folder, prompts=IDS, *, predicts=True):
    db.ingest({"input_ids": prompts}, folder, layers=1, predictions=predicts)
    passes = [adapted(input_ids=torch.tensor([ids]), output_hidden_states=True) for ids in prompts]
    assert_rows(db.select().numpy(), torch.cat([one.hidden_states[2][0] for one in passes]).numpy())
    if predicts:
        found = [value for (value,) in db.sql("SELECT logsumexp FROM predictions ORDER BY prompt_id, pos").fetchall()]
        assert found == pytest.approx(torch.cat([one.logits[0].logsumexp(1) for one in passes]).tolist(), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        ("gemma3_text", {"trainable_token_indices": [257, 258], "save_embeddings": False}),
    ],
)
def test_added_tokens(db, tiny, tmp_path, family, options):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(family).folder)
    model.resize_token_embeddings(259, mean_resizing=False)
    assert_gives(db, trained(model, tmp_path / "a", **options), tmp_path / "a", [*IDS, [5, 258, 257, 6]])


def test_added_tokens_that_the_head_was_not_saved_with_give_rows_and_no_logits(db, tiny, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama").folder)
    model.resize_token_embeddings(258, mean_resizing=False)
    adapted = trained(model, tmp_path / "a", trainable_token_indices=[257], save_embeddings=False)
    with pytest.raises(actdb.Error, match="no LM head"):
        db.ingest(TEXTS, tmp_path / "a", predictions=True)
    assert_gives(db, adapted, tmp_path / "a", [[5, 257, 6]], predicts=False)


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("llama", "Sequence", {"task_type": "SEQ_CLS", "target_modules": r"model\.layers\.0\..*_proj"}),
        ("llama", "Sequence", {"task_type": None, "modules_to_save": ["score"]}),
        ("bert", "Token", {"task_type": "TOKEN_CLS", "target_modules": ["dense"]}),
    ],
)
def test_a_classifiers_adapter(db, tiny, tmp_path, family, kind, options):
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(tiny(family).folder)
    assert_gives(db, trained(model, tmp_path / "a", **options), tmp_path / "a", predicts=False)


def test_a_pickled_adapter_of_a_compiled_model(db, tiny, tmp_path):
    adapted = trained(transformers.AutoModelForCausalLM.from_pretrained(tiny("llama").folder), tmp_path / "a")
    path = tmp_path / "a/adapter_model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    torch.save({f"_orig_mod.{key}": value for key, value in tensors.items()}, path.with_suffix(".bin"))
    path.unlink()
    assert_gives(db, adapted, tmp_path / "a")


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory):
    return Tiny(build_tiny("qwen3_5"), tmp_path_factory.mktemp("wrapper"))


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("AutoModelForCausalLM", r"model\.layers.*up_proj|lm_head"), ("AutoModelForImageTextToText", ["up_proj", "qkv"])],
)
def test_a_multimodal_models_adapter_and_lens(db, wrapper, tmp_path, kind, targets):
    model = getattr(transformers, kind).from_pretrained(wrapper.folder)
    adapted = trained(model, tmp_path / "a", False, target_modules=targets)
    assert_gives(db, adapted, tmp_path / "a")
    db.ingest(TEXTS[:1], tmp_path / "a", run="top", layers=-1)
    loss = db.analyze("lens", "run = 'top'", model=tmp_path / "a").table.to_pylist()[0]
    ids = torch.tensor(IDS[:1])
    assert loss["lens_loss"] == pytest.approx(adapted(input_ids=ids, labels=ids).loss.item(), rel=1e-4)
