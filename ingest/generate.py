"""Greedy continuations, under the same edits as everything else."""

import inspect

import numpy as np
import torch
import transformers

from actdb.ingest.editing import Editor, Placed
from actdb.ingest.encode import BadValue
from actdb.ingest.hooks import device_of
from actdb.ingest.logits import Head
from actdb.ingest.passes import Passes
from actdb.ingest.schedule import length_groups
from actdb.store.encodings import NDArray
from actdb.store.errors import Error


@torch.inference_mode()
def generate(
    passes: Passes, head: Head, token_ids: NDArray, bounds: NDArray, edits: list[Placed], n_new: int, stops: list[int]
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
        ids, mask, cache = torch.as_tensor(prompts, device=device), torch.as_tensor(real, device=device).long(), None
        for step in range(n_new):
            places = {"position_ids": (mask.cumsum(1) - 1).clamp_min(0)[:, -ids.shape[1] :]} if may_pad else {}
            with editor.editing(range(first, first := first + ids.numel())):
                out = passes.model(input_ids=ids, attention_mask=mask, use_cache=True, **{cache_name: cache}, **places)
            if (cache := next((v for v in out.values() if isinstance(v, transformers.Cache)), None)) is None:
                raise Error(f"{type(passes.model).__name__} keeps no keys and values. Leave out --generate.")
            best = [logits.max(1) for _, logits in head.slices(out[0][:, -1])]
            if not all(values.isfinite().all() for values, _ in best):
                raise BadValue("The logits hold NaN or infinity while generating. Use float32, or a weaker edit.")
            ids = torch.cat([top for _, top in best])[:, None].to(device)
            found[group, step] = ids[:, 0].cpu().numpy()
            if np.isin(found[group, : step + 1], stops).any(axis=1).all():
                break
            mask = torch.cat([mask, torch.ones_like(ids)], 1)
    return [new[~np.logical_or.accumulate(np.isin(new, stops))] for new in found]


def _prompts(group: list[int], bounds: NDArray, lengths: NDArray) -> tuple[NDArray, NDArray]:
    """Which places of a left-padded batch are real, and their tokens."""
    pos = np.arange(lengths[group[0]]) - (lengths[group[0]] - lengths[group, None])
    return pos >= 0, (bounds[group, None] + pos)[pos >= 0]
