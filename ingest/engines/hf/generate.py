"""Greedy continuations and sampled replies, under the same edits as everything else."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.ingest.engines.encode import BadValue
from actdb.ingest.engines.hf.choosing import Chooser
from actdb.ingest.engines.hf.forward.attention import CannotPack, OneTokenEach, attending, without_cudnn
from actdb.ingest.engines.hf.forward.editing import EditHook, editing_tokens
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.hf.forward.schedule import length_groups
from actdb.ingest.engines.interface import BATCHES_IN_CACHE, Advance
from actdb.ingest.engines.memory import running
from actdb.ingest.engines.outputs.logits import Head
from actdb.ingest.engines.precision import row_errors
from actdb.ingest.engines.transfer import to_host
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.hooks import hooked
from actdb.ingest.options import Sampling

DECODING = "grouped attention"  # the name of a fast path
# Steps between two looks at whether all have stopped, since a look waits for a GPU.
_STEPS_UNSEEN = {"cpu": 1, "mps": 8, "cuda": 8}
_LEAST_DROPPED = 1 / 8  # of a batch's replies have ended before they are taken out of it, which copies the cache
_BATCHES_IN_PASS = 4
_CACHE_NAMES = ("cache", "past_key_values")  # renamed within transformers 5
# The check of the cache: its prompts, the tokens that each begins with and goes on for, and the error that it allows.
_N_CHECKED, _N_FIRST, _N_STEPS = 4, 4, 3
_REORDERED = (3, 0, 0, 1, 2)
_TOLERANCE, _TOLERANCE_IN_16_BITS = 0.02, 0.1
# Their cache forgets what lies beyond a sliding window, and their mask does not. The check is too short to show that.
_WINDOW_ONLY_IN_CACHE = ("moshi",)


@dataclass(frozen=True)
class Generator:
    """Continues the sequences of one window. Each is a prompt and `n_new` placeholders, which edits can name."""

    passes: Passes
    head: Head
    token_ids: NDArray
    bounds: NDArray
    edits: list[EditHook]
    n_new: int
    stop_ids: list[int]

    @torch.inference_mode()
    def greedy(self) -> list[NDArray]:
        """Each sequence's new tokens, up to and with a stop token."""
        found: dict[int, NDArray] = {}
        for group in length_groups(
            np.diff(self.bounds), self.passes.batch_tokens, equal_lengths=not _may_pad(self.passes)
        ):
            found |= dict(zip(group, self._continued(self._begun(np.array(group)), None, None), strict=True))
        return [found[i] for i in range(len(found))]

    @torch.inference_mode()
    def sampled(self, sampling: Sampling, prompt_ids: NDArray, advance: Advance) -> list[NDArray]:
        """The same for each sample of each sequence in turn. A prompt is computed once, and its cache is repeated."""
        n_samples = sampling.n_samples
        found: dict[int, NDArray] = {}
        for group, most_replies in self._sampled_groups(n_samples):
            begun = self._begun(group)
            for start in range(0, len(group) * n_samples, most_replies):
                stop = min(start + most_replies, len(group) * n_samples)
                owners, samples = np.divmod(np.arange(start, stop), n_samples)
                batch = copy.deepcopy(begun) if stop < len(group) * n_samples else begun
                batch.keep(owners)
                chooser = Chooser(sampling, prompt_ids[group[owners]], samples) if sampling.temperature else None
                replies = self._continued(batch, chooser, _LEAST_DROPPED)
                found |= dict(zip((group[owners] * n_samples + samples).tolist(), replies, strict=True))
                advance(len(found) / (len(self.bounds) - 1) / n_samples)
        return [found[i] for i in range(len(found))]

    def _sampled_groups(self, n_samples: int) -> Iterator[tuple[NDArray, int]]:
        """Sequences that begin together, and how many of their replies the cache has room for."""
        sizes, room = np.diff(self.bounds), BATCHES_IN_CACHE * self.passes.batch_tokens
        for group in length_groups(sizes, room // n_samples, equal_lengths=not _may_pad(self.passes)):
            # The prompts' own pass must fit a few batches too.
            n_passes = -(-len(group) * (sizes[group[0]] - self.n_new) // (_BATCHES_IN_PASS * self.passes.batch_tokens))
            for part in np.array_split(group, min(len(group), n_passes)):
                yield part, max(1, room // int(sizes[part[0]]))

    def _begun(self, sequences: NDArray) -> "_Batch":
        """Run the prompts of these sequences, the longest of which comes first."""
        ends = self.bounds[sequences + 1] - self.n_new
        tokens = ends[:, None] - np.arange(ends[0] - self.bounds[sequences[0]], 0, -1)
        is_real, device = tokens >= self.bounds[sequences, None], self.passes.device
        batch = _Batch(ends, send(is_real.astype(np.int64), device))
        self._advance(batch, send(np.where(is_real, self.token_ids[tokens], 0), device), np.where(is_real, tokens, -1))
        return batch

    def _advance(self, batch: "_Batch", ids: Tensor, tokens: NDArray) -> None:
        passes = self.passes
        with without_cudnn(), editing_tokens(passes.model, self.edits, tokens.ravel()):
            batch.states, batch.cache = _step(passes, self.head.tap, ids, batch.mask, batch.cache)

    def _continued(self, batch: "_Batch", chooser: Chooser | None, least_dropped: float | None) -> list[NDArray]:
        device = self.passes.device
        found = np.zeros((len(batch.next_tokens), self.n_new), np.int64)
        running = np.arange(len(found))
        unseen: list[tuple[Tensor, Tensor]] = []  # each step's best logits and tokens, until the host has seen them
        with self.passes.shortcuts.taken(self.passes.fast):
            for step in range(self.n_new):
                unseen.append(self._next_tokens(batch.states, chooser, running))
                ids = unseen[-1][1].to(device)
                if len(unseen) == _STEPS_UNSEEN[device.type] or step == self.n_new - 1:
                    largest, new_ids = to_host([torch.stack(own, 1) for own in zip(*unseen, strict=True)])()
                    if not np.isfinite(largest).all():
                        raise BadValue(
                            "The logits hold NaN or infinity while generating. Use float32, or a weaker edit."
                        )
                    found[running, step + 1 - len(unseen) : step + 1], unseen = new_ids, []
                    going_on = np.flatnonzero(~np.isin(found[running, : step + 1], self.stop_ids).any(axis=1))
                    if not len(going_on) or step == self.n_new - 1:
                        break
                    if least_dropped and len(going_on) <= (1 - least_dropped) * len(running):
                        batch.keep(going_on)
                        running, ids = running[going_on], ids[send(going_on, device)]
                batch.mask = torch.cat([batch.mask, batch.mask.new_ones(len(ids), 1)], 1)
                self._advance(batch, ids[:, None], batch.next_tokens + step)
        is_stop = np.isin(found, self.stop_ids)
        lengths = np.where(is_stop.any(axis=1), is_stop.argmax(axis=1) + 1, self.n_new)
        return [new[:length] for new, length in zip(found, lengths, strict=True)]

    def _next_tokens(self, states: Tensor, chooser: Chooser | None, replies: NDArray) -> tuple[Tensor, Tensor]:
        """Each reply's largest logit, and its token."""
        found = []
        for start, logits in self.head.slices(states):
            if chooser:
                largest = logits.amax(1)
                found.append((largest, chooser.choose(logits, largest, replies[start : start + len(logits)])))
            else:
                found.append(logits.max(1))
        largest, tokens = map(torch.cat, zip(*found, strict=True))
        return largest, tokens


class _Batch:
    """Sequences that go on together, a token at a time."""

    def __init__(self, next_tokens: NDArray, mask: Tensor) -> None:
        self.next_tokens, self.mask = next_tokens, mask  # the first is each one's first placeholder
        self.states: Any = None  # what the head reads
        self.cache: Any = None

    def keep(self, places: NDArray) -> None:
        """A place may repeat."""
        chosen = send(places, self.mask.device)
        self.next_tokens, self.mask = self.next_tokens[places], self.mask[chosen]
        self.states = self.states[chosen.to(self.states.device)]
        self.cache.reorder_cache(chosen)


def _may_pad(passes: Passes) -> bool:
    """Padding goes on the left here. A model that can always be packed honours position ids, and attends plainly."""
    return passes.longest_packed == np.inf


def _step(passes: Passes, tap: Tap, ids: Tensor, mask: Tensor, cache: Any) -> tuple[Tensor, Any]:
    """The last token's states at the tap, and the cache of keys and values."""
    model, padded = passes.model, _may_pad(passes)
    parameters = inspect.signature(model.forward).parameters
    cache_name = next((name for name in _CACHE_NAMES if name in parameters), _CACHE_NAMES[-1])
    inputs = {"input_ids": ids, cache_name: cache}
    if padded:  # otherwise no mask is given: Mamba would take it to be of the new tokens alone
        inputs["attention_mask"] = mask
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)[:, -ids.shape[1] :]
    states: list[Tensor] = []
    one_each = OneTokenEach(mask.bool()) if DECODING in passes.fast and cache is not None else None
    with hooked(model, tap, states.append), attending(model, one_each):
        out = model(**inputs, use_cache=True)
    caches = [value for value in out.values() if isinstance(value, transformers.Cache)]
    if not caches:
        raise Error(f"{type(model).__name__} keeps no keys and values. {_remedy()}")
    return states[0][:, -1], caches[0]


def decoding_passes(passes: Passes, name: str, *, reordered: bool) -> Passes:
    """With our attention for single tokens, if the model allows it and the check of its cache then passes."""
    fast = replace(passes, fast=passes.fast | {DECODING})
    if _may_pad(passes):
        with suppress(Error, CannotPack):
            _check_cache(fast, reordered=reordered)
            return fast
    _check_cache(passes, reordered=reordered)
    if _may_pad(passes):
        notify(f"{name} fails the self-check with {DECODING}, so it generates more slowly, without.")
    return passes


@torch.inference_mode()
def _check_cache(passes: Passes, *, reordered: bool) -> None:
    """Refuse a model that gives other states a token at a time than it does for the whole sequence.

    In 16 bits that is judged after the first block, where rounding has had no depth to grow in. Sampling also needs a
    cache whose sequences can be `reordered` and repeated.
    """
    plain = replace(passes, fast=frozenset(), longest_packed=0)
    model, is_exact = plain.model, plain.model.dtype == torch.float32
    tap = plain.anatomy.output if is_exact or not plain.has_one_stream else plain.anatomy.tap("resid_post", 0)
    n_ids = model.get_input_embeddings().weight.shape[0]
    ids = send(np.random.default_rng(0).integers(n_ids, size=(_N_CHECKED, _N_FIRST + _N_STEPS)), plain.device)
    mask, remedy = torch.ones_like(ids), _remedy()
    with running(model, "go on from its cache", remedy), without_cudnn(), passes.shortcuts.taken(passes.fast):
        _, cache = _step(passes, tap, ids[:, :_N_FIRST], mask[:, :_N_FIRST], None)
        if reordered:
            chosen = send(np.array(_REORDERED), plain.device)
            ids, mask = ids[chosen], mask[chosen]
            cache = copy.deepcopy(cache)
            cache.reorder_cache(chosen)
        for stop in range(_N_FIRST + 1, ids.shape[1] + 1):
            found, cache = _step(passes, tap, ids[:, stop - 1 : stop], mask[:, :stop], cache)
        expected, _ = _step(plain, tap, ids, mask, None)
    differs = row_errors(found, expected).median() > (_TOLERANCE if is_exact else _TOLERANCE_IN_16_BITS)
    if differs or model.config.model_type in _WINDOW_ONLY_IN_CACHE:
        raise Error(f"{type(model).__name__} gives other states from its cache than without it. {remedy}")


def _remedy() -> str:
    return f"Leave out {option('generate')}, and sample with another model."
