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
from actdb.ingest.engines.memory import running
from actdb.ingest.engines.precision import row_errors
from actdb.ingest.engines.transfer import to_host
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.hooks import device_of, hooked

# Steps between two looks at whether all have stopped, since a look waits for a GPU.
_STEPS_UNSEEN = {"cpu": 1, "mps": 8, "cuda": 8}
_CACHE_NAMES = ("cache", "past_key_values")  # renamed within transformers 5
# The check of the cache: its prompts, the tokens that each begins with and goes on for, and the error that it allows.
_N_CHECKED, _N_FIRST, _N_STEPS = 4, 4, 3
_TOLERANCE, _TOLERANCE_IN_16_BITS = 0.02, 0.1
# Their cache forgets what lies beyond a sliding window, and their mask does not. The check is too short to show that.
_WINDOW_ONLY_IN_CACHE = ("moshi",)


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

    def continue_batch(self, prompts: NDArray, real: NDArray, node: int, n_new: int, stops: list[int]) -> NDArray:
        """[prompts, n_new]. It ends early, leaving zeros, once every prompt has had a stop token."""
        found = np.zeros((len(prompts), n_new), np.int64)
        ids, mask = send(prompts, self._device), send(real.astype(np.int64), self._device)
        cache = None
        unseen: list[tuple[Tensor, Tensor]] = []  # each step's best logits and tokens, until the host has seen them
        for step in range(n_new):
            with without_cudnn(), self._editor.editing(range(node, node + ids.numel())):
                states, cache = _step(self._model, self._head.tap, ids, mask, cache, padded=self._padded)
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


def _step(model: Any, tap: Tap, ids: Tensor, mask: Tensor, cache: Any, *, padded: bool) -> tuple[Tensor, Any]:
    """The last token's states at the tap, and the cache of keys and values."""
    parameters = inspect.signature(model.forward).parameters
    cache_name = next((name for name in _CACHE_NAMES if name in parameters), _CACHE_NAMES[-1])
    inputs = {"input_ids": ids, cache_name: cache}
    if padded:  # otherwise no mask is given: Mamba would take it to be of the new tokens alone
        inputs["attention_mask"] = mask
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)[:, -ids.shape[1] :]
    states: list[Tensor] = []
    with hooked(model, tap, states.append):
        out = model(**inputs, use_cache=True)
    caches = [value for value in out.values() if isinstance(value, transformers.Cache)]
    if not caches:
        raise Error(f"{type(model).__name__} keeps no keys and values. Leave out {option('generate')}.")
    return states[0][:, -1], caches[0]


@torch.inference_mode()
def check_cache(plain: Passes) -> None:
    """Refuse a model that gives other states a token at a time than it does for the whole sequence.

    In 16 bits that is judged after the first block, where rounding has had no depth to grow in.
    """
    model, is_exact = plain.model, plain.model.dtype == torch.float32
    tap = plain.anatomy.output if is_exact or not plain.has_one_stream else plain.anatomy.tap("resid_post", 0)
    n_ids = model.get_input_embeddings().weight.shape[0]
    ids = send(np.random.default_rng(0).integers(n_ids, size=(_N_CHECKED, _N_FIRST + _N_STEPS)), plain.device)
    mask, remedy = torch.ones_like(ids), f"Leave out {option('generate')}."
    with running(model, "go on from its cache", remedy), without_cudnn():
        _, cache = _step(model, tap, ids[:, :_N_FIRST], mask[:, :_N_FIRST], None, padded=False)
        for stop in range(_N_FIRST + 1, ids.shape[1] + 1):
            found, cache = _step(model, tap, ids[:, stop - 1 : stop], mask[:, :stop], cache, padded=False)
        expected, _ = _step(model, tap, ids, mask, None, padded=False)
    differs = row_errors(found, expected).median() > (_TOLERANCE if is_exact else _TOLERANCE_IN_16_BITS)
    if differs or model.config.model_type in _WINDOW_ONLY_IN_CACHE:
        raise Error(f"{type(model).__name__} gives other states from its cache than without it. {remedy}")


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
