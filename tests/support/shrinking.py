"""A tiny random model of any family, from its default config with every size made small."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

CONTEXT = 48
_MOST_WEIGHTS = 30_000_000
_SIZES = {
    32: "hidden_size hidden_size_global d_model n_embd n_embed embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim "
    "input_embedding_size output_embedding_size attention_hidden_size lru_width out_hidden_size projection_dim "
    "output_proj_dims text_hidden_size pooler_hidden_size",
    48: "intermediate_size ffn_dim n_inner d_inner d_ff dff dim_ff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size feed_forward_size prefix_dense_intermediate_size",
    64: "mamba_d_ssm",
    16: "shared_experts_intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank index_head_dim mamba_d_head "
    "mamba_head_dim",
    8: "head_dim d_head dim_head v_head_dim qk_rope_head_dim qk_nope_head_dim global_head_dim kv_channels "
    "linear_key_head_dim linear_value_head_dim linear_head_dim swa_head_dim hidden_size_per_layer_input "
    "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts linear_num_key_heads "
    "linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads index_n_heads rotary_dim "
    "swa_num_attention_heads swa_num_key_value_heads num_hidden_layers n_layer n_layers num_layers decoder_layers "
    "encoder_layers depth num_blocks num_decoder_layers num_encoder_layers zero_expert_num",
    2: "num_experts_per_token num_experts_per_tok moe_k moe_topk top_k_experts",
    1: "num_group num_expert_group n_shared_experts n_group topk_group n_groups mamba_n_groups first_k_dense_replace pad_token_id",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    12: "sliding_window attention_chunk_size",
    257: "vocab_size vocab_size_per_layer_input",
    256: "bos_token_id eos_token_id decoder_start_token_id",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_SMALL |= dict.fromkeys(("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions"), CONTEXT)
# Some defaults leave these out, and then do not run.
_NEEDED = {"num_key_value_heads", "pad_token_id", "num_experts_per_tok", "n_routed_experts", "n_shared_experts"}
_NEEDED |= {"head_dim", "n_group", "topk_group"}
_N_LAYERS = 4
# What a family needs besides.
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = {"text_config": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}}
_INDEXED = {"index_n_heads": 4, "index_kv_heads": 1, "index_head_dim": 8, "index_budget": 8, "index_compress_ratio": 2}
_ZAMBA = {"attention_hidden_size": 64, "attention_head_dim": 16, "head_dim": 16}
_OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [1, 1, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0, "kv_n_heads": 4}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "num_hidden_layers": 4, "n_output_layers": 1},
    "dots3_note": {"vision_config": {"adapter_in_dim": 32, "adapter_out_dim": 32}},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 3, "<image>": 4}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "attention_layers": ["global", "local"] * 2},
    "kolibri1_1": {"head_dim": 16, "index_layers": [3], "kv_source_layers": [0, 1, 2, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen2_vl": _MROPE,
    "qwen2_5_vl": _MROPE,
    "qwen4_exp": {"text_config": _INDEXED},
    "qwen4_exp_text": _INDEXED,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2, **_ZAMBA},
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "hybrid_layer_ids": [1, 3],
        "mamba_headdim": 8,
        **_ZAMBA,
    },
    "zaya": {"num_experts_per_tok": 1},
}


def causal_class(family):
    """As the family's checkpoints are published: a multimodal one with its towers."""
    config = transformers.CONFIG_MAPPING[family]
    wrappers = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_wrapper = "text_config" in config.sub_configs and config in wrappers
    return (wrappers if is_wrapper else modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING)[config]


def build_tiny(family):
    kind = transformers.CONFIG_MAPPING[family]
    settings = _merged(_shrunk(kind().to_dict()), _OWN.get(family, {}))
    config = kind(**settings)
    with torch.device("meta"):
        n_weights = causal_class(family)._from_config(copy.deepcopy(config)).num_parameters()
    if n_weights > _MOST_WEIGHTS:
        raise MemoryError(f"it still has {n_weights:,} weights")
    torch.manual_seed(0)
    # PaliGemma's text is causal under eager attention, and not under the kernel that transformers loads it with.
    attention = "sdpa" if family == "paligemma" else "eager"
    return causal_class(family)._from_config(config, attn_implementation=attention).float().eval()


def _merged(settings, changes):
    inner = {key: _merged(settings[key], value) for key, value in changes.items() if key.endswith("_config")}
    return settings | changes | inner


def _shrunk(settings):
    n_layers = settings.get("num_hidden_layers")
    found = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("_config") and key != "per_layer_config":
            value = _shrunk(value)
        elif isinstance(value, list) and (len(value) == n_layers or key.endswith(("layer_types", "block_type"))):
            value = [_SMALL[key]] * _N_LAYERS if key in _SMALL else _some_layers(value)
        elif key in _SMALL and (value is not None or key in _NEEDED):
            value = _SMALL[key]
        elif key in ("initializer_range", "init_std"):
            value = 0.2  # large weights make attention sharp, so that a wrong mask or position shows
        elif key == "is_decoder":
            value = True
        found[key] = value
    for key in ("transformers_version", "_name_or_path", "qk_head_dim", "per_layer_config"):
        found.pop(key, None)
    return found


def _some_layers(kinds):
    """The first few, ending with a kind that those lack, if there is one."""
    first = (kinds * _N_LAYERS)[:_N_LAYERS]
    others = [kind for kind in kinds if kind not in first]
    return [*first[:-1], others[0]] if others else first
