"""vLLM's official wheel on a CPU: its own Triton-free runner, with plain torch for the kernels that the wheel lacks.

The engine, scheduler, models, LoRA and tensor parallelism are then vLLM's own. Eager only.
"""

from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


def _spans(requests, query_starts):
    """(place in the batch, request, first token, end) for each request of a step."""
    q = query_starts.tolist()
    return [(i, r, q[i], q[i + 1]) for i, r in enumerate(requests.tolist())]


def gather_block_table_cpu(table, out, requests, num_blocks, padded):
    for i, r in enumerate(requests.tolist()):
        n = int(num_blocks[r])
        out[i, :n] = table[r, :n]


def compute_slot_mapping_cpu(table, slots, requests, query_starts, pos, block_size, enabled, pad):
    slots.fill_(pad)
    for _, r, a, b in _spans(requests, query_starts) if enabled else ():
        slots[a:b] = table[r, pos[a:b] // block_size].long() * block_size + pos[a:b] % block_size


def prepare_prefill_inputs_cpu(ids, next_ids, requests, query_starts, all_ids, prefill_len, computed):
    for _, r, a, b in _spans(requests, query_starts):
        c, n = int(computed[r]), int(prefill_len[r])
        if c < n:
            ids[a:b] = all_ids[r, c : c + b - a]
            if c + b - a < n:
                next_ids[..., r] = all_ids[r, c + b - a]


def prepare_pos_seq_lens_cpu(requests, query_starts, computed, pos, seq_lens):
    seq_lens.zero_()
    for i, r, a, b in _spans(requests, query_starts):
        c = int(computed[r])
        pos[a:b] = torch.arange(c, c + b - a)
        seq_lens[i] = c + b - a


def combine_sampled_and_draft_tokens_cpu(ids, requests, last, query_starts, seq_lens, prefill_len, draft, *_):
    assert draft.numel() == 0
    for i, r, _a, b in _spans(requests, query_starts):
        if seq_lens[i] > prefill_len[r]:
            ids[b - 1] = last[r].item()
    return query_starts[1 : len(requests) + 1].long() - 1


def post_update_cpu(requests, computed, last, bins, sampled, n_sampled, n_rejected, query_starts, all_ids, total):
    for i, r in enumerate(requests.tolist()):
        if r < 0:
            continue
        for t in sampled[i, : int(n_sampled[i])].tolist():
            all_ids[r, int(total[r])] = last[r] = t
            total[r] += 1
            if bins is not None:
                bins[r, t] += 1
        computed[r] += (0 if query_starts is None else query_starts[i + 1] - query_starts[i]) - n_rejected[i]


def gumbel_sample_cpu(logits, requests, temperature, seeds, pos, apply_temperature, *_):
    """As in vLLM's kernel, the noise follows from the request's seed and the token's position."""
    logits = logits.float().clone()
    for i, r in enumerate(requests.tolist()):
        if temperature[r]:
            generator = torch.Generator().manual_seed(hash((int(seeds[r]), int(pos[i]))))
            noise = -torch.empty(logits.shape[1]).exponential_(generator=generator).log()
            logits[i] = (logits[i] / temperature[r] if apply_temperature else logits[i]) + noise
    return logits.argmax(-1)


def get_scheduler_metadata(*_):
    return None


def init_cpu_memory_env(*_):
    return None


def cpu_attn_reshape_and_cache(k, v, key_cache, value_cache, slots, *_):
    keep = (slots >= 0).nonzero()[:, 0]
    s, block_size = slots[keep], key_cache.shape[2]
    key_cache[s // block_size, :, s % block_size] = k[keep]
    value_cache[s // block_size, :, s % block_size] = v[keep]


def cpu_attention_with_kv_cache(
    q,
    key_cache,
    value_cache,
    out,
    query_starts,
    lens,
    scale,
    causal,
    alibi,
    window,
    table,
    softcap,
    metadata,
    sinks,
    *_,
):
    assert causal and alibi is None and sinks is None and not softcap
    block_size, query_starts = key_cache.shape[2], query_starts.tolist()
    for i, n in enumerate(lens.tolist()):
        a, b, p = query_starts[i], query_starts[i + 1], torch.arange(n)
        blocks = table[i, p // block_size].long()
        k, v = (c[blocks, :, p % block_size].transpose(0, 1) for c in (key_cache, value_cache))
        back = p[n - (b - a) :, None] - p
        mask = (back >= 0) & (back < window) if window > 0 else back >= 0
        out[a:b] = torch.nn.functional.scaled_dot_product_attention(
            q[a:b].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
        ).transpose(0, 1)


class TorchCpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        for f in (
            gather_block_table_cpu,
            compute_slot_mapping_cpu,
            prepare_prefill_inputs_cpu,
            prepare_pos_seq_lens_cpu,
            combine_sampled_and_draft_tokens_cpu,
            post_update_cpu,
            gumbel_sample_cpu,
            get_scheduler_metadata,
            init_cpu_memory_env,
            cpu_attn_reshape_and_cache,
            cpu_attention_with_kv_cache,
        ):
            setattr(torch.ops._C, f.__name__, f)
        for name in ("gelu_new", "gelu_fast", "gelu_quick", "gelu_and_mul", "gelu_tanh_and_mul"):
            setattr(torch.ops._C, name, None)  # looked up in __init__, never called

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True  # vLLM's own Triton-free runner, normally for non-x86 CPUs

    @classmethod
    def check_and_update_config(cls, vllm_config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        vllm_config.compilation_config.custom_ops = ["none"]  # vLLM's forward_native
