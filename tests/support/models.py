"""Tiny random models, and the plain reference that every stored row is held to."""

import contextlib
import copy
import functools
from unittest import mock

import numpy as np
import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from actdb.ingest.engines.hf.engine import TorchEngine

EOS = "<|end|>"
_SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
_GROUPED = {**_SHAPE, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
FAMILIES = {
    "gpt2": {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_inner": 48},
    "gpt_neox": _SHAPE,
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 12},
    "gemma2": {**_GROUPED, "sliding_window": 12, "attn_logit_softcapping": 1.0},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "olmo2": {**_SHAPE, "num_key_value_heads": 2},
    "bloom": {"hidden_size": 32, "n_layer": 3, "n_head": 4},
    "bert": _SHAPE,
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "qwen3_moe": {**_GROUPED, **_EXPERTS},
    "gemma3_text": {**_GROUPED, "sliding_window": 12},
    "gemma3": {},
    "phi": _SHAPE,
    "phi3": _SHAPE,
    "opt": {**_SHAPE, "ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "falcon": _SHAPE,
    "gptj": {"n_embd": 32, "n_layer": 3, "n_head": 4, "rotary_dim": 4},
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 3,
        "num_heads": 4,
        "window_size": 12,
        "attention_types": [[["global", "local", "global"], 1]],
    },
    "mamba": {"hidden_size": 32, "num_hidden_layers": 3, "state_size": 4},
    "llama4_text": {**_GROUPED, "intermediate_size_mlp": 48, "num_local_experts": 4, "no_rope_layers": [1, 0, 1]},
    "qwen3_5_text": {**_GROUPED, **_DELTA},
    "qwen3_next": {**_GROUPED, **_DELTA, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "lfm2": {**_SHAPE, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention", "conv"]},
    "jamba": {
        **_SHAPE,
        "num_key_value_heads": 2,
        "num_experts": 4,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "mamba_d_state": 4,
    },
    "gpt_oss": {**_GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 12},
    "olmoe": {**_SHAPE, "num_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **_SHAPE,
        **{"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    },
}
# Written out by hand, so that the reference shares nothing with actdb's own search for these modules.
_LLAMA = ("model.layers", "self_attn", "self_attn.o_proj", "mlp", "mlp.down_proj", "model.norm")
_NORMED = ("post_attention_layernorm", "self_attn.o_proj", "post_feedforward_layernorm", "mlp.down_proj")
_PATHS = {
    "gpt2": ("transformer.h", "attn", "attn.c_proj", "mlp", "mlp.c_proj", "transformer.ln_f"),
    "gpt_neox": (
        "gpt_neox.layers",
        "attention",
        "attention.dense",
        "mlp",
        "mlp.dense_4h_to_h",
        "gpt_neox.final_layer_norm",
    ),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "bloom": (
        "transformer.h",
        "self_attention.dense",
        "self_attention.dense",
        "mlp.dense_4h_to_h",
        "mlp.dense_4h_to_h",
        "transformer.ln_f",
    ),
    "bert": ("bert.encoder.layer", None, "attention.output.dense", None, None, None),
    **dict.fromkeys(("gemma2", "gemma3_text", "olmo2"), ("model.layers", *_NORMED, "model.norm")),
    "gemma3": ("model.language_model.layers", *_NORMED, "model.language_model.norm"),
    "phi": ("model.layers", "self_attn", "self_attn.dense", "mlp", "mlp.fc2", "model.final_layernorm"),
    "opt": ("model.decoder.layers", "self_attn", "self_attn.out_proj", "fc2", "fc2", "model.decoder.final_layer_norm"),
    "falcon": (
        "transformer.h",
        "self_attention",
        "self_attention.dense",
        "mlp.dense_4h_to_h",
        "mlp.dense_4h_to_h",
        "transformer.ln_f",
    ),
    "gptj": ("transformer.h", "attn", "attn.out_proj", "mlp", "mlp.fc_out", "transformer.ln_f"),
    "gpt_neo": ("transformer.h", "attn", "attn.attention.out_proj", "mlp", "mlp.c_proj", "transformer.ln_f"),
    "llama4_text": ("model.layers", "self_attn", "self_attn.o_proj", "feed_forward", None, "model.norm"),
    "lfm2": ("model.layers", None, None, "feed_forward", "feed_forward.w2", "model.embedding_norm"),
    "jamba": ("model.layers", None, None, "feed_forward", None, "model.final_layernorm"),
    "mamba": ("backbone.layers", None, None, None, None, "backbone.norm_f"),
}


def byte_tokenizer(bos=False):
    """One token for each byte, so a prompt's length in tokens is plain to see."""
    vocabulary = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE({**vocabulary, EOS: 256}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{EOS} $A", special_tokens=[(EOS, 256)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=EOS, pad_token=EOS)


def build(family, seed=0, **changes):
    # Large weights make attention sharp, so that a wrong mask or position shows.
    settings = {"vocab_size": 257, "initializer_range": 0.2, "max_position_embeddings": 128}
    settings |= {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
    if family == "gemma3":
        vision = {**_SHAPE, "image_size": 8, "patch_size": 4}
        settings = {
            "text_config": settings | FAMILIES["gemma3_text"],
            "vision_config": vision,
            "mm_tokens_per_image": 4,
            "initializer_range": 0.2,
        }
    config = transformers.AutoConfig.for_model(family, **{**settings, **FAMILIES[family], **changes})
    torch.manual_seed(seed)
    kind = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    return kind.from_config(config, attn_implementation="eager").eval()


def save(model, folder, bos=False, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer(bos).save_pretrained(folder)
    return folder


class Tiny:
    def __init__(self, model, folder, bos=False):
        self.model, self.folder, self.tokenizer = model, save(model, folder, bos), byte_tokenizer(bos)

    def module(self, site, layer):
        if site in ("attn_q", "attn_k", "attn_v"):  # of the families that give each its own projection
            site = f"self_attn.{site[-1]}_proj"
        blocks, attention, heads, mlp, hidden, norm = _PATHS.get(self.model.config.model_type, _LLAMA)
        inside = {"attn_out": attention, "attn_heads": heads, "mlp_out": mlp, "mlp_hidden": hidden}.get(site, site)
        path = {"resid_pre": f"{blocks}.{layer}", "resid_post": f"{blocks}.{layer}", "final_norm": norm}
        return self.model.get_submodule(path.get(site) or f"{blocks}.{layer}.{inside}")

    @torch.no_grad()
    def attention(self, text):
        """Eager attention's own weights: [layers, heads, queries, keys]."""
        return torch.cat(self.model(torch.tensor([self.ids(text)]), output_attentions=True).attentions).float().numpy()

    @torch.no_grad()
    def solo(self, text, site="resid_post", layer=2):
        """One text or list of ids, alone, through the whole model: [tokens, width]."""
        found = []

        def hook(module, args, output):
            value = args[0] if site in ("resid_pre", "attn_heads", "mlp_hidden") else output
            found.append((value[0] if isinstance(value, tuple | list) else value).flatten(0, -2).float().clone())

        with self.module(site, layer).register_forward_hook(hook):
            self.model(torch.tensor([self.ids(text) if isinstance(text, str) else text]))
        return found[0].numpy()

    @contextlib.contextmanager
    def editing(self, *edits):
        """Plain hooks. Each edit is (site, layer, a function that changes [tokens, width] in place)."""

        def changed(value, change):
            value = value.clone()
            change(value[0])
            return value

        def before(change, module, args):
            return (changed(args[0], change), *args[1:])

        def after(change, module, args, out):
            return (changed(out[0], change), *out[1:]) if isinstance(out, tuple) else changed(out, change)

        with contextlib.ExitStack() as stack:
            for site, layer, change in edits:
                module = self.module(site, layer)
                if site in ("resid_pre", "attn_heads", "mlp_hidden"):
                    stack.enter_context(module.register_forward_pre_hook(functools.partial(before, change)))
                else:
                    stack.enter_context(module.register_forward_hook(functools.partial(after, change)))
            yield

    def ids(self, text):
        return self.tokenizer(text)["input_ids"]

    @torch.no_grad()
    def logits(self, ids):
        return self.model(torch.tensor([ids])).logits[0].double()

    def score(self, text, completion):
        ids, n = self.ids(text + completion), len(self.ids(text))
        return float(self.logits(ids).log_softmax(1)[range(n - 1, len(ids) - 1), ids[n:]].sum())

    def greedy(self, text, n, stops=(256,)):
        """With no cache: the whole sequence again for each token."""
        ids, new = self.ids(text), []
        while len(new) < n and (token := int(self.logits(ids + new)[-1].argmax())) not in stops:
            new.append(token)
        return new

    def rows(self, texts, site="resid_post", layer=2, keep=lambda rows: rows):
        return np.vstack([keep(self.solo(text, site, layer)) for text in texts])


def assert_rows(found, expected, tolerance=1e-4):
    """Token by token: one huge token must not hide an error in the others."""
    assert found.shape == expected.shape
    errors = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1).clip(1e-30)
    assert errors.max() <= tolerance


def watching_passes(hook):
    """A forward hook on every module in a job's own passes, and not in those of the self-check or an audit."""
    real = TorchEngine.start

    def start(*args):
        with torch.nn.modules.module.register_module_forward_hook(hook):
            return real(*args)

    return mock.patch.object(TorchEngine, "start", start)


def ragged(n, seed=0, longest=30):
    """Prompts from a small alphabet, so that many share a prefix and some repeat."""
    random = np.random.default_rng(seed)
    return ["".join(random.choice(list("ab c"), random.integers(1, longest + 1))) for _ in range(n)]


def reloaded(tiny, model):
    twin = copy.copy(tiny)
    twin.model = model.eval()
    return twin


def adapter(base, folder, config, seed=0, body=False):
    """A saved adapter with random weights, and the model that has it on."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(base.folder)
    adapted = peft.get_peft_model(model.model if body else model, config)
    for parameter in (p for p in adapted.parameters() if p.requires_grad):
        parameter.data += 0.2 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    twin = reloaded(base, model)
    twin.folder = folder
    return twin


def lora(**options):
    return peft.LoraConfig(
        **{
            "r": 2,
            "target_modules": ["q_proj", "o_proj"],
            "layers_to_transform": [1],
            "lora_dropout": 0.5,
            "task_type": "CAUSAL_LM",
            **options,
        }
    )
