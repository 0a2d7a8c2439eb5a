"""A model in memory, with what has been found out about it, so that each check is made once."""

import copy
import math
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from actdb._util.errors import Error, notify
from actdb.ingest.engines.hf.checks.self_check import REPLAY, SelfCheck
from actdb.ingest.engines.hf.checks.sites import checked_widths, has_one_stream
from actdb.ingest.engines.hf.forward.passes import FLASH, PACKING, PADDING, Passes
from actdb.ingest.engines.hf.forward.shortcuts import Shortcuts
from actdb.ingest.engines.hf.generate import decoding_passes
from actdb.ingest.engines.outputs.logits import Head, without_head
from actdb.ingest.models.anatomy import Anatomy, Tap
from actdb.ingest.models.hooks import body_of
from actdb.ingest.models.in_memory import InMemory
from actdb.ingest.models.model import Model


class CheckedModel:
    def __init__(self, module: Any, model: Model, anatomy: Anatomy) -> None:
        """`module` holds the weights, which must not change from here on."""
        self.module, self._model, self._anatomy = module, model, anatomy
        self._widths: dict[Tap, int] = {}
        self._check: SelfCheck | None = None
        self._for_decoding: dict[object, frozenset[str]] = {}  # the fast paths that the check of the cache allowed

    @cached_property
    def plain(self) -> Passes:
        body = body_of(self.module)
        passes = Passes(body, self._anatomy, Shortcuts(body), batch_tokens=1)
        return replace(passes, has_one_stream=has_one_stream(passes, self._model.context))

    @cached_property
    def head(self) -> Head:
        if self.module.get_output_embeddings() is None:
            raise Error(f"{self._model.name} has no LM head. {without_head()}")
        return Head(self.module, self._anatomy.output)

    def for_generation(self, passes: Passes, *, sampled: bool) -> Passes:
        """Refuses a model that cannot go on from its cache."""
        if (key := (passes.fast, sampled)) not in self._for_decoding:
            self._for_decoding[key] = decoding_passes(passes, self._model.name, reordered=sampled).fast
        return replace(passes, fast=self._for_decoding[key])

    def widths(self, taps: list[Tap]) -> dict[Tap, int]:
        if new := [tap for tap in taps if tap not in self._widths]:
            self._widths |= checked_widths(self.plain, new, self._model.context)
        return {tap: self._widths[tap] for tap in taps}

    def self_check(self, taps: list[Tap], batch_tokens: int, *, typed: bool = False) -> SelfCheck:
        """One that goes as deep as these taps, with batches that large. The last one serves if it does."""
        anatomy, last = self._anatomy, self._check
        if last:
            taps, batch_tokens = [*taps, last.tap], max(batch_tokens, last.batch_tokens)
        if self.plain.has_one_stream and all(anatomy.is_in_a_block(tap) for tap in taps):
            deepest = anatomy.tap("resid_post", max(tap.layer for tap in taps))
        else:
            deepest = anatomy.output
        if not last or (deepest, batch_tokens, typed) != (last.tap, last.batch_tokens, last.typed):
            self._check = None  # so that one which runs out of memory leaves no large batch behind
            longest = min(self._model.context or math.inf, self._model.plain_attention_length)
            plain = replace(self.plain, batch_tokens=batch_tokens)
            last = self._check = SelfCheck(plain, deepest, longest, typed=typed)
        return last

    def forget_check(self) -> None:
        self._check = None

    def candidates(self, *, pack: bool) -> list[str]:
        """The fast paths that exist for this type and device, but for padding and replay."""
        paths = list(self.plain.shortcuts.kinds)
        if pack:
            paths.append(PACKING)
        if pack and self.plain.device.type == "cuda" and self.module.dtype.itemsize == 2:
            paths.append(FLASH)
        return paths

    def fast_passes(self, check: SelfCheck, *, pack: bool, replay: bool) -> Passes:
        """A way to run the model with every fast path that the check trusts."""
        model = self._model
        # Packs and replay take two tokens of one id to be the same, which with types they may not be.
        pack, replay = pack and not check.typed, replay and not check.typed and self.plain.has_one_stream
        fast, objections = check.choose(self.candidates(pack=pack))
        for path, objection in objections.items():
            if path == PACKING:
                notify(f"{model.name} cannot be packed ({objection}), so it takes the slower padded path.")
            else:
                notify(f"{model.name} fails the self-check with {path} ({objection}), so it runs slower, without.")
        longest_packed = model.plain_attention_length if PACKING in fast else 0
        # LongRoPE scales every position by the longest prompt in the batch.
        may_pad = "longrope" not in str(getattr(model.text_config, "rope_parameters", ""))
        if may_pad and longest_packed < float("inf") and not check.test({*fast, PADDING}).objection:
            fast |= {PADDING}
        if replay and not check.test({*fast, REPLAY}).objection:
            fast |= {REPLAY}
        return replace(self.plain, fast=fast, longest_packed=longest_packed)

    def differentiable_passes(self, check: SelfCheck) -> Passes:
        """Those in which no prompts share a node."""
        return replace(self.fast_passes(check, pack=False, replay=False), differentiable=True)


_of_loaded: WeakKeyDictionary[InMemory, CheckedModel] = WeakKeyDictionary()


def checked_in_memory(model: InMemory) -> CheckedModel:
    """The same object for as long as the model lives, so that a later job need not check it again."""
    if model not in _of_loaded:
        # A copy, since an entry that referred to its own key would keep the weights for ever.
        _of_loaded[model] = CheckedModel(model.module, copy.copy(model), model.anatomy)
    return _of_loaded[model]
