"""Greedy continuations, under the same edits as everything else."""

import inspect
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.errors import Error
from actdb._util.spelling import option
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
    """Each sequence's new tokens, up to and without a stop token.

    A sequence is a prompt followed by `n_new` placeholders, so that edits can name the tokens to come.
    """
    lengths = np.diff(bounds) - n_new
    # Padding goes on the left here, which only a model that honours position ids allows.
    may_pad = passes.longest_packed == np.inf
    groups = length_groups(lengths + n_new, passes.batch_tokens, equal_lengths=not may_pad)
    node_of_token, first_nodes = _number_nodes(groups, bounds, lengths, n_new)
    decoder = _Decoder(passes.model, head, Editor(passes.model, edits, node_of_token), padded=may_pad)
    found = np.zeros((len(lengths), n_new), np.int64)
    for group, first_node in zip(groups, first_nodes, strict=True):
        real, tokens = _prompts(group, bounds, lengths)
        prompts = np.zeros(real.shape, np.int64)
        prompts[real] = token_ids[tokens]
        found[group] = decoder.continue_batch(prompts, real, first_node, n_new, stops)
    return [new[~np.logical_or.accumulate(np.isin(new, stops))] for new in found]


class _Decoder:
    def __init__(self, model: Any, head: Head, editor: Editor, *, padded: bool) -> None:
        self._model, self._head, self._editor, self._padded = model, head, editor, padded
        self._device = device_of(model)
        # Renamed within transformers 5.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def continue_batch(self, prompts: NDArray, real: NDArray, node: int, n_new: int, stops: list[int]) -> NDArray:
        """[prompts, n_new]. It ends early, leaving zeros, once every prompt has had a stop token."""
        found = np.zeros((len(prompts), n_new), np.int64)
        ids, mask = send(prompts, self._device), send(real.astype(np.int64), self._device)
        cache = None
        unseen: list[tuple[Tensor, Tensor]] = []  # each step's best logits and tokens, until the host has seen them
        for step in range(n_new):
            with without_cudnn(), self._editor.editing(range(node, node + ids.numel())):
                states, cache = self._forward(ids, mask, cache)
            node += ids.numel()
            best, top = zip(*(logits.max(1) for _, logits in self._head.slices(states)), strict=True)
            unseen.append((torch.cat(best), torch.cat(top)))
            ids = unseen[-1][1][:, None].to(self._device)
            mask = torch.cat([mask, torch.ones_like(ids)], 1)
            if len(unseen) == _STEPS_UNSEEN[self._device.type] or step == n_new - 1:
                values, new_ids = to_host([torch.stack(own, 1) for own in zip(*unseen, strict=True)])()
                if not np.isfinite(values).all():
                    raise BadValue("The logits hold NaN or infinity while generating. Use float32, or a weaker edit.")
                found[:, step + 1 - len(unseen) : step + 1] = new_ids
                unseen = []
                if np.isin(found[:, : step + 1], stops).any(axis=1).all():
                    break
        return found

    def _forward(self, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
        """The last token's states, and the cache of keys and values."""
        inputs = {"input_ids": ids, "attention_mask": mask, self._cache_name: cache}
        if self._padded:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)[:, -ids.shape[1] :]
        out = self._model(**inputs, use_cache=True)
        caches = [value for value in out.values() if isinstance(value, transformers.Cache)]
        if not caches:
            raise Error(f"{type(self._model).__name__} keeps no keys and values. Leave out {option('generate')}.")
        return out[0][:, -1], caches[0]


def _number_nodes(groups: list[list[int]], bounds: NDArray, lengths: NDArray, n_new: int) -> tuple[NDArray, list[int]]:
    """Each token's node, and each batch's first. A batch's padded prompts come first, then one step after another."""
    node_of_token = np.full(bounds[-1], -1)
    first_nodes, n_nodes = [], 0
    for group in groups:
        real, tokens = _prompts(group, bounds, lengths)
        later = bounds[group] + lengths[group] + np.arange(n_new)[:, None]
        node_of_token[tokens] = n_nodes + np.flatnonzero(real)
        node_of_token[later.reshape(-1)] = n_nodes + real.size + np.arange(later.size)
        first_nodes.append(n_nodes)
        n_nodes += real.size + later.size
    return node_of_token, first_nodes


def _prompts(group: list[int], bounds: NDArray, lengths: NDArray) -> tuple[NDArray, NDArray]:
    """Which places of a left-padded batch are real, and their tokens."""
    pos = np.arange(lengths[group[0]]) - (lengths[group[0]] - lengths[group, None])
    return pos >= 0, (bounds[group, None] + pos)[pos >= 0]
