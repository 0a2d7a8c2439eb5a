"""Holding a job to the plain path on a few of its own prompts.

The self-check tries short, random prompts. The audit sees what it cannot: long ones, real text, the job's edits,
and the way of the rows from the model to the host.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.errors import Error, notify
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.hf.window import Window
from actdb.ingest.engines.interface import Setup
from actdb.ingest.engines.memory import is_out_of_memory
from actdb.ingest.engines.precision import InFloat32, row_errors
from actdb.ingest.engines.rows import RowCollector
from actdb.ingest.models.anatomy import Tap
from actdb.store.format.encodings import decode
from actdb.store.format.parts import Block
from actdb.store.format.records import Audit

_SHARE_OF_TIME = 0.01
_MOST_PROMPTS = 3
_NODES_PER_PROMPT = 1024  # a smaller job audits fewer, since a pass for one prompt still reads all the weights
_WATCHED_TOKENS = 8  # the last of each prompt
_MOST_ROWS = 64  # of each prompt
# An audit's size: what the plain path does in this time, or this share of the job if that is more.
_SECONDS, _SHARE_OF_TOKENS = 0.15, 0.001
# An error passes if it is below the floor, or within a few times what rounding does to the same rows.
_FLOOR, _FLOOR_WITH_EXPERTS, _TIMES_ROUNDING = 0.01, 0.05, 5
_UNKNOWN_ROUNDING = 0.1
_FEW_ROWS = 4
_NOTABLE_ROUNDING = 0.04


class Mismatch(Error):
    """The fast path did not give the plain path's values."""


@dataclass(frozen=True)
class AuditSample:
    """The part of a window that is computed again."""

    sequences: NDArray
    watched: NDArray  # tokens that are read for the audit's sake, since a run may keep one row of a prompt, or none
    rows: NDArray  # of the window
    taps: list[Tap]

    def watcher(self) -> RowCollector:
        return RowCollector(self.taps, self.watched, self.watched + 1)


class Auditor:
    def __init__(self, setup: Setup, plain_tokens_per_second: float) -> None:
        self._setup = setup
        self._n_tokens = max(_SECONDS * plain_tokens_per_second, _SHARE_OF_TOKENS * setup.n_nodes)
        self._floor = _FLOOR_WITH_EXPERTS if setup.anatomy.has_experts else _FLOOR
        self._random = np.random.default_rng(0)
        self._rounding: dict[Tap, float] = {}  # the most that has been seen, in any prompt
        self._started = self._next = 0.0
        self._spent = 0.0

    def choose(self, window: Window) -> AuditSample | None:
        """What to audit in this window, if it is time to."""
        if not window.schedule or not self.is_due():
            return None
        self._started = self._started or time.perf_counter()
        starts, stops = window.bounds[:-1], window.bounds[1:]
        needed = starts.copy()
        read = np.concatenate([reader.tokens for reader in window.readers])
        np.maximum.at(needed, window.bounds.searchsorted(read, "right") - 1, read + 1)
        n_prompts = min(_MOST_PROMPTS, 1 + self._setup.n_nodes // _NODES_PER_PROMPT)
        most = max(_WATCHED_TOKENS, int(self._n_tokens / n_prompts))
        # A prompt that can be packed can be stopped early. Any other is computed whole, so it must be short.
        can_stop = stops - starts <= window.passes.longest_packed
        ends = np.where(can_stop, np.minimum(needed, starts + most), needed)
        costs = np.where(needed > starts, np.where(can_stop, ends, stops) - starts, np.inf)
        allowed = np.flatnonzero(costs <= max(most, costs.min()))
        # Faults like length, and the far end of a pack.
        longest = allowed[(needed - starts)[allowed].argmax()]
        last = allowed[window.schedule.node_of_token[ends[allowed] - 1].argmax()]
        chosen = np.unique([longest, last, self._random.choice(allowed)][:n_prompts])
        watched = expand_ranges(np.maximum(starts[chosen], ends[chosen] - _WATCHED_TOKENS), ends[chosen])[0]
        work, rows = window.work, [np.empty(0, np.int64)]
        for i in chosen if self._setup.taps else ():
            rows.append(np.flatnonzero((work.row_starts >= starts[i]) & (work.row_stops <= ends[i]))[-_MOST_ROWS:])
        return AuditSample(chosen, watched, np.concatenate(rows), self._taps(window))

    def _taps(self, window: Window) -> list[Tap]:
        """The job's own, and the first block's output, where rounding has had no depth to grow in."""
        taps, anatomy = [tap for reader in window.readers for tap in reader.taps], self._setup.anatomy
        if not window.first_block and any(tap.layer for tap in taps):
            taps.insert(0, anatomy.tap("resid_post", 0))
        return list(dict.fromkeys(taps))

    def is_due(self) -> bool:
        """A sample that is chosen but never judged, for want of memory say, leaves an audit due."""
        return time.perf_counter() >= self._next

    def judge(self, window: Window, sample: AuditSample, watcher: RowCollector, block: Block) -> Audit:
        """`watcher` was read, and `block` made, on the fast path. Raises unless they are the plain path's values."""
        with self._timed():
            found = self._found(sample, watcher, block)
            plain = replace(window.passes, fast=frozenset(), batch_tokens=1)
            expected = self._recompute(plain, window, sample)
            rounding = cache(lambda: self._measure_rounding(plain, window, sample, expected))
            if not self._rounding:
                rounding()
            worst = 0.0
            for (tap, owners), ours, theirs in zip(self._places(window, sample), found, expected, strict=True):
                errors = row_errors(ours.to(theirs.dtype), theirs).numpy()
                for sequence, error, slack in _by_prompt(errors, owners):
                    if error > slack * self._allowed(tap):
                        rounding()
                    if error > slack * self._allowed(tap):
                        raise self._mismatch(window, sequence, tap, error)
                worst = max(worst, errors.max())
        return Audit(len(sample.sequences), float(worst), max(self._rounding.values(), default=0.0))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._spent += time.perf_counter() - began
        self._next = self._started + self._spent / _SHARE_OF_TIME

    def _allowed(self, tap: Tap) -> float:
        return max(self._floor, _TIMES_ROUNDING * self._rounding.get(tap, 0))

    def _places(self, window: Window, sample: AuditSample) -> list[tuple[Tap, NDArray]]:
        """What is compared: each tap, and the sequence of each of its rows. The watched tokens come first."""
        watched = window.bounds.searchsorted(sample.watched, "right") - 1
        stored = window.bounds.searchsorted(window.work.row_starts[sample.rows], "right") - 1
        places = [(tap, watched) for tap in sample.taps]
        return places + [(tap, stored) for tap in self._setup.taps] if len(stored) else places

    def _found(self, sample: AuditSample, watcher: RowCollector, block: Block) -> list[Tensor]:
        stored = [decode(values[sample.rows], self._setup.store_dtype) for values in block.values if len(sample.rows)]
        return [*(rows.cpu() for rows in watcher.finished()), *map(torch.from_numpy, stored)]

    def _recompute(self, plain: Passes, window: Window, sample: AuditSample) -> list[Tensor]:
        work, setup, watcher = window.work, self._setup, sample.watcher()
        if not len(sample.rows):
            plain.run(window.token_ids, window.bounds, [watcher], window.edits)
            return [rows.cpu() for rows in watcher.finished()]
        places = work.row_starts[sample.rows], work.row_stops[sample.rows]
        kept = RowCollector(setup.taps, *places, setup.choice.pooling, work.skipped)
        plain.run(window.token_ids, window.bounds, [watcher, kept], window.edits)
        stored = [rows.to(getattr(torch, setup.store_dtype)) for rows in kept.finished()]
        return [rows.cpu() for rows in (*watcher.finished(), *stored)]

    def _measure_rounding(self, plain: Passes, window: Window, sample: AuditSample, expected: list[Tensor]) -> None:
        """How far the plain path itself is from float32, on the same rows."""
        if self._setup.dtype == "float32":
            return
        is_first, typical = not self._rounding, {}
        try:
            with InFloat32():
                exact = self._recompute(plain, window, sample)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            # Some models have kernels for 16 bits alone. Only gross faults can show then.
            self._rounding = dict.fromkeys(sample.taps, _UNKNOWN_ROUNDING)
            return
        for (tap, owners), rounded, precise in zip(self._places(window, sample), expected, exact, strict=True):
            errors = row_errors(rounded, precise).numpy()
            self._rounding[tap] = max(self._rounding.get(tap, 0), *(own for _, own, _ in _by_prompt(errors, owners)))
            typical[tap] = float(np.median(errors))
        if is_first:
            self._warn_of_rounding({tap: typical[tap] for reader in window.readers for tap in reader.taps})

    def _warn_of_rounding(self, typical: dict[Tap, float]) -> None:
        tap, setup = max(typical, key=typical.__getitem__), self._setup
        if typical[tap] > _NOTABLE_ROUNDING:
            notify(
                f"{setup.dtype} moves the rows of {setup.checkpoint.name} by about {typical[tap]:.0%} ({tap.site} at "
                f"layer {tap.layer}, against float32). Where that matters, use --dtype float32."
            )

    def _mismatch(self, window: Window, sequence: int, tap: Tap, error: float) -> Mismatch:
        prompt = window.sequences.prompts[window.bounds[sequence] % len(window.sequences)]
        return Mismatch(
            f"Run {self._setup.run!r} failed its audit: at {tap.site} {tap.layer}, prompt {prompt} is {error:.1%} from "
            f"its values on the plain path, and rounding explains up to {self._allowed(tap):.1%}. That part was not "
            "stored. Ingest again under another --run with --no-pack --batch-tokens 1, and report this with the output "
            "of: actdb doctor MODEL"
        )


def _by_prompt(errors: NDArray, owners: NDArray) -> Iterator[tuple[int, float, int]]:
    """Yield (a sequence, its median error, the slack that it is given).

    Medians, since rounding alone can throw a single token far: to another expert, or to attend to another key.
    Prompts with few rows are judged together, and more leniently if that still makes few.
    """
    sequences, counts = np.unique(owners, return_counts=True)
    groups = [owners == sequence for sequence in sequences[counts >= _FEW_ROWS]]
    if (counts < _FEW_ROWS).any():
        groups.append(np.isin(owners, sequences[counts < _FEW_ROWS]))
    for group in groups:
        own = errors[group]
        yield int(owners[group][own.argmax()]), float(np.median(own)), 1 if len(own) >= _FEW_ROWS else 4
