"""Greedy continuations, under the same edits as everything else."""

import inspect

import numpy as np
import torch
import transformers
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.errors import Error
from actdb.ingest.engines.encode import BadValue
from actdb.ingest.engines.hf.forward.attention import without_cudnn
from actdb.ingest.engines.hf.forward.editing import EditHook, Editor
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.hf.forward.schedule import length_groups
from actdb.ingest.engines.hf.outputs.logits import Head
from actdb.ingest.engines.transfer import to_host
from actdb.ingest.models.hooks import device_of

# Steps between two looks at whether all have stopped, since a look waits for a GPU.
_STEPS_UNSEEN = {"cpu": 1, "cuda": 8}


@torch.inference_mode()
def generate(
    passes: Passes, head: Head, token_ids: NDArray, bounds: NDArray, edits: list[EditHook], n_new: int, stops: list[int]
) -> list[NDArray]:
    """Each sequence's new tokens, up to and without a stop token. It is a prompt and `n_new` places for them."""
    lengths = np.diff(bounds) - n_new
    # Padding goes on the left here, which only a model that honours position ids allows.
    may_pad = passes.longest_packed == np.inf
    groups = length_groups(lengths + n_new, passes.batch_tokens, equal_lengths=not may_pad)
    node_of_token, firsts = np.full(len(token_ids), -1), [0]
    for group in groups:
        real, tokens = _prompts(group, bounds, lengths)
        node_of_token[tokens] = firsts[-1] + np.flatnonzero(real)
        later = bounds[group] + lengths[group] + np.arange(n_new)[:, None]
        node_of_token[later.reshape(-1)] = firsts[-1] + real.size + np.arange(later.size)
        firsts.append(firsts[-1] + real.size + later.size)
    editor, device = Editor(passes.model, edits, node_of_token), device_of(passes.model)
    # Renamed within transformers 5.
    cache_name = "cache" if "cache" in inspect.signature(passes.model.forward).parameters else "past_key_values"
    found = np.zeros((len(lengths), n_new), np.int64)
    for group, first in zip(groups, firsts, strict=False):
        real, tokens = _prompts(group, bounds, lengths)
        prompts = np.zeros(real.shape, np.int64)
        prompts[real] = token_ids[tokens]
        ids, mask, cache = send(prompts, device), send(real.astype(np.int64), device), None
        steps: list[tuple[Tensor, Tensor]] = []  # the best logits and tokens that the host has yet to see
        for step in range(n_new):
            places = {"position_ids": (mask.cumsum(1) - 1).clamp_min(0)[:, -ids.shape[1] :]} if may_pad else {}
            with without_cudnn(), editor.editing(range(first, first := first + ids.numel())):
                out = passes.model(input_ids=ids, attention_mask=mask, use_cache=True, **{cache_name: cache}, **places)
            if (cache := next((v for v in out.values() if isinstance(v, transformers.Cache)), None)) is None:
                raise Error(f"{type(passes.model).__name__} keeps no keys and values. Leave out --generate.")
            best, top = zip(*(logits.max(1) for _, logits in head.slices(out[0][:, -1])), strict=True)
            steps.append((torch.cat(best), torch.cat(top)))
            ids = steps[-1][1][:, None].to(device)
            mask = torch.cat([mask, torch.ones_like(ids)], 1)
            if len(steps) == _STEPS_UNSEEN[device.type] or step == n_new - 1:
                values, new_ids = to_host([torch.stack(own, 1) for own in zip(*steps, strict=True)])()
                if not np.isfinite(values).all():
                    raise BadValue("The logits hold NaN or infinity while generating. Use float32, or a weaker edit.")
                found[group, step + 1 - len(steps) : step + 1], steps = new_ids, []
                if np.isin(found[group, : step + 1], stops).any(axis=1).all():
                    break
    return [new[~np.logical_or.accumulate(np.isin(new, stops))] for new in found]


def _prompts(group: list[int], bounds: NDArray, lengths: NDArray) -> tuple[NDArray, NDArray]:
    """Which places of a left-padded batch are real, and their tokens."""
    pos = np.arange(lengths[group[0]]) - (lengths[group[0]] - lengths[group, None])
    return pos >= 0, (bounds[group, None] + pos)[pos >= 0]
