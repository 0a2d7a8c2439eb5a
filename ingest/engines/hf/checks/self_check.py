"""Finding which fast paths give a model's own values: in its type, on its device and at the job's batch size."""

import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch

from actdb._util.arrays import NDArray
from actdb._util.errors import first_line
from actdb.ingest.engines.hf.checks.trace import Step, Trace
from actdb.ingest.engines.hf.forward.attention import CannotPack
from actdb.ingest.engines.hf.forward.passes import FLASH, PACKING, PADDING, Passes
from actdb.ingest.engines.hf.forward.replay import Replay
from actdb.ingest.engines.hf.forward.schedule import Schedule, Sequences, packed, padded
from actdb.ingest.engines.memory import is_out_of_memory
from actdb.ingest.engines.precision import row_errors
from actdb.ingest.engines.rows import RowCollector
from actdb.ingest.models.anatomy import Tap

REPLAY = "replay"
# What one step may differ by. In 16 bits that is two or three roundings. In float32 it is set by attention scores
# in the tens of thousands, as Pythia has, which keep few digits after the point.
TOLERANCES = {torch.float32: 5e-3, torch.float16: 5e-3, torch.bfloat16: 2e-2}
_PROMPT_TOKENS = 7
# Each prompt takes this many of its tokens from the first of its group. A branch then follows a gap in the pack.
_SHARED_TOKENS = (0, 2, 3, 4)
_FILLER_TOKENS = 11
_SMALL_PACK = 13  # cuts through prompts, so that keys and values must pass from one pack to the next


@dataclass(frozen=True)
class Finding:
    error: float  # the largest in any one step
    objection: str | None = None  # why the paths cannot be trusted, if they cannot


class SelfCheck:
    """Eight short random prompts go through the plain path and then through each way of batching.

    In a full batch, one group of four comes first and the other last, with filler between them.
    """

    def __init__(self, plain: Passes, tap: Tap, longest: float, *, typed: bool = False) -> None:
        """Checks the model as far as `tap`, for batches up to those of `plain`, with prompts of at most `longest`.

        If they are to be `typed`, the prompts have token types too.
        """
        self.batch_tokens, self.tap, self.typed = plain.batch_tokens, tap, typed
        self._plain, self._tolerance = plain, TOLERANCES[plain.model.dtype]
        self._filler_tokens = int(min(_FILLER_TOKENS, longest))
        n_ids = plain.model.get_input_embeddings().weight.shape[0]
        self._prompts = _random_prompts(n_ids, max(1, min(_PROMPT_TOKENS, self._filler_tokens - 1)))
        self._findings: dict[tuple[str, frozenset[str]], Finding] = {}
        self._trace = Trace(plain.model)
        started = time.perf_counter()
        schedule, _ = self._schedule("equal", frozenset())
        plain.run_schedule(schedule, [self._reader(schedule)], [], around=self._trace.recording)
        self.plain_tokens_per_second = self._prompts.size / (time.perf_counter() - started)

    def choose(self, paths: list[str]) -> tuple[frozenset[str], dict[str, str]]:
        """Those of these paths that can be trusted together, and the objection to each of the others."""
        if not self.test(paths).objection:
            return frozenset(paths), {}
        trusted: list[str] = []
        objections = {}
        for path in paths:
            if path == FLASH and PACKING not in trusted:
                continue
            if objection := self.test([*trusted, path]).objection:
                objections[path] = objection
            else:
                trusted.append(path)
        return frozenset(trusted), objections

    def test(self, paths: Iterable[str]) -> Finding:
        """Try these paths together. The cheapest cases go first, and the first objection ends it."""
        fast = frozenset(paths)
        cases = []
        if PACKING in fast:
            # A pack that does not suit the flash kernel goes without it, so both must be right.
            cases += [("small packs", fast - {FLASH, PADDING}), ("small packs", fast - {PADDING})]
            cases += [("full pack", fast - {PADDING})]
        if PADDING in fast:
            cases += [("padded", fast - {PACKING, FLASH})]
        if REPLAY in fast:
            cases = [(REPLAY, fast)]
        worst = 0.0
        for case in cases or [("equal", fast)]:
            if case not in self._findings:
                self._findings[case] = self._guarded(*case)
            if self._findings[case].objection:
                return self._findings[case]
            worst = max(worst, self._findings[case].error)
        return Finding(worst)

    def _guarded(self, batching: str, fast: frozenset[str]) -> Finding:
        try:
            return self._try_replay(fast) if batching == REPLAY else self._try(batching, fast)
        except CannotPack as error:
            return Finding(np.nan, str(error))
        except Exception as error:
            if is_out_of_memory(error) or not self._is_the_model_s(error):
                raise
            return Finding(np.nan, first_line(error))

    def _is_the_model_s(self, error: Exception) -> bool:
        """Whether the model's code raised it, or called what did. Otherwise it is a bug of ours, and must show."""
        theirs = {type(module).__module__.partition(".")[0] for module in self._plain.model.modules()} - {"torch"}
        packages: list[str] = [
            frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
        ]
        packages = [name.partition(".")[0] for name in packages]
        return [name for name in packages if name == "actdb" or name in theirs][-1] != "actdb"

    def _try(self, batching: str, fast: frozenset[str]) -> Finding:
        schedule, nodes = self._schedule(batching, fast)
        follower, passes = self._trace.follower(nodes), replace(self._plain, fast=fast)
        passes.run_schedule(schedule, [self._reader(schedule)], [], around=follower.following)
        worst, by_step = 0.0, follower.errors()
        if not by_step:
            return Finding(np.nan, "none of its modules gives a row for each token, to be compared")
        for step, errors in by_step.items():
            error = self._telling_error(errors)
            if error > self._tolerance * self._slack(step):
                return Finding(error, f"{step} differs from solo passes by {error:.1e}")
            worst = max(worst, error)
        return Finding(worst)

    def _telling_error(self, errors: NDArray) -> float:
        """The worst prompt's error, or the third worst's in a mixture of experts.

        There, rounding can send a token to another expert in a prompt or two, while a fault shows in at least three.
        """
        by_prompt = np.sort(errors.reshape(self._prompts.shape).max(axis=1))
        return float(by_prompt[-3 if self._plain.anatomy.has_experts else -1])

    def _slack(self, step: Step) -> int:
        """A fused module rounds once, where the model's own may round at each of eight operations."""
        return 2 if not step.is_input and self._plain.shortcuts.fuses(step.module) else 1

    def _try_replay(self, fast: frozenset[str]) -> Finding:
        """Resume at the last block. That goes wrong where blocks hand on more than the residual stream.

        Both sides have the same batches, and so the same rounding.
        """
        passes = replace(self._plain, fast=fast, longest_packed=np.inf if PACKING in fast else 0)
        ids, bounds = self._prompts.ravel(), np.arange(0, self._prompts.size + 1, self._prompts.shape[1])
        tokens = np.arange(len(ids))
        whole = RowCollector([passes.anatomy.output], tokens, tokens + 1)
        resumed = RowCollector([passes.anatomy.output], tokens, tokens + 1)
        passes.run(ids, bounds, [whole], [])
        start = max(1, passes.anatomy.n_layers - 1)
        with Replay(passes, ids, bounds, [], [start]).resuming(start, 1) as edit:
            passes.run(ids, bounds, [resumed], [edit])
        error = self._telling_error(row_errors(resumed.finished()[0], whole.finished()[0]).cpu().numpy())
        return Finding(error, f"the output differs by {error:.1e}" if error > self._tolerance else None)

    def _schedule(self, batching: str, fast: frozenset[str]) -> tuple[Schedule, NDArray]:
        """The prompts and any filler in batches, and the node of each of the prompts' tokens."""
        device, n_prompts = self._plain.device, len(self._prompts)
        if batching == "equal":
            schedule = padded(self._sequences(0), self._prompts.size, device)
        elif batching == "padded":
            n_fillers = max(1, self.batch_tokens // self._filler_tokens - n_prompts)
            sequences = self._sequences(n_fillers * self._filler_tokens)
            schedule = padded(sequences, (n_fillers + n_prompts) * self._filler_tokens, device)
        elif batching == "small packs":
            schedule = packed(self._sequences(0), _SMALL_PACK, device, flash=FLASH in fast)
        else:
            n_nodes = packed(self._sequences(0), 1, device).n_nodes
            sequences = self._sequences(max(0, self.batch_tokens - n_nodes))
            schedule = packed(sequences, max(n_nodes, self.batch_tokens), device, flash=FLASH in fast)
        return schedule, schedule.node_of_token[: self._prompts.size]

    def _sequences(self, n_filling: int) -> Sequences:
        """The prompts, then filler of that many tokens in all. A pack is in the order of its keys."""
        filling = np.arange(n_filling)
        filler_ids = np.resize(self._prompts, self._filler_tokens)[filling % self._filler_tokens]
        ids = np.concatenate([self._prompts.ravel(), filler_ids])
        # These ranks put one half of the prompts first and the other last, and keep the fillers from sharing nodes.
        half = self._prompts.size // 2
        ranks = np.concatenate([np.zeros(half, int), np.full(half, n_filling + 1), filling + 1])
        keys = ids + (ids.max() + 1) * ranks
        prompt_starts = np.arange(0, self._prompts.size, self._prompts.shape[1])
        bounds = np.concatenate([prompt_starts, self._prompts.size + filling[:: self._filler_tokens], [len(ids)]])
        return Sequences(ids, keys, bounds[:-1], bounds[1:], bounds[1:], ids % 2 if self.typed else None)

    def _reader(self, schedule: Schedule) -> RowCollector:
        """Reads every token, so that none is left out of the last block."""
        tokens = np.arange(len(schedule.node_of_token))
        return RowCollector([self.tap], tokens, tokens + 1)


def _random_prompts(n_ids: int, length: int) -> NDArray:
    prompts = np.random.default_rng(0).integers(n_ids, size=(2, len(_SHARED_TOKENS), length))
    for i, n_shared in enumerate(_SHARED_TOKENS):
        prompts[:, i, :n_shared] = prompts[:, 0, :n_shared]
    return prompts.reshape(-1, length)
