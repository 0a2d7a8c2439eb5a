"""Holding a job to the plain path on a few of its own prompts.

The self-check tries short, random prompts. The audit sees what it cannot: long ones, real text and the job's edits.
It compares twice. Some tokens, as the fast path computed them, must match the plain path up to rounding. And some
rows, as they are about to be stored, must match a second reading of the same fast pass.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, notify
from actdb._util.spelling import option
from actdb.ingest.engines.hf.checks.audit_sample import AuditSample, Sampler
from actdb.ingest.engines.hf.window import Window
from actdb.ingest.engines.interface import Setup
from actdb.ingest.engines.precision import InFloat32, row_errors
from actdb.ingest.models.anatomy import Tap
from actdb.store.format.encodings import INT8_ERROR, decode
from actdb.store.format.parts import Block
from actdb.store.format.records import Audit

_SHARE_OF_TIME = 0.01
# An error passes if it is below the floor, or within a few times what rounding does to the same rows.
_FLOOR = 0.01
_FLOOR_WITH_STEPS = 0.05  # where rounding can tip a token to another expert, or a quantised input to another level
_TIMES_ROUNDING = 5
_UNKNOWN_ROUNDING = 0.1
# The median of fewer rows than this says little, so it is given more slack.
_FEW_ROWS = 4
_SLACK_FOR_FEW = 4
_NOTABLE_ROUNDING = 0.04


class Mismatch(Error):
    """The fast path did not give the plain path's values."""


class Auditor:
    def __init__(self, setup: Setup, plain_tokens_per_second: float, *, is_quantised: bool) -> None:
        self._setup = setup
        self._sampler = Sampler(setup, plain_tokens_per_second)
        self._floor = _FLOOR_WITH_STEPS if setup.anatomy.has_experts or is_quantised else _FLOOR
        self._rounding: dict[Tap, float] = {}  # the most that has been seen, in any prompt
        self._started_at = 0.0
        self._due_at = 0.0
        self._seconds_spent = 0.0

    def is_due(self) -> bool:
        """A sample that is chosen but never judged, for want of memory say, leaves an audit due."""
        return time.perf_counter() >= self._due_at

    def choose(self, window: Window) -> AuditSample | None:
        """What to audit in this window, if it is time to. The sample's readers must then join the window's passes."""
        if not window.schedule or not self.is_due():
            return None
        self._started_at = self._started_at or time.perf_counter()
        return self._sampler.choose(window)

    def judge(self, window: Window, sample: AuditSample, block: Block) -> Audit:
        """Raise `Mismatch` unless the fast path, which made `block`, gave the right values."""
        with self._timed():
            worst = max(self._compare_tokens(window, sample), self._compare_rows(window, sample, block))
        return Audit(len(sample.sequences), worst, max(self._rounding.values(), default=0.0))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds_spent += time.perf_counter() - began
        self._due_at = self._started_at + self._seconds_spent / _SHARE_OF_TIME

    def _compare_tokens(self, window: Window, sample: AuditSample) -> float:
        """The fast path against the plain one. Returns the worst error."""
        found = [rows.cpu() for rows in sample.token_reader.finished()]
        expected = _on_plain_path(window, sample)
        errors = {
            tap: row_errors(fast, plain).numpy() for tap, fast, plain in zip(sample.taps, found, expected, strict=True)
        }
        # Measuring rounding takes another pass, so after the first time it is done only before raising an alarm.
        if not self._rounding or self._first_excess(sample, errors):
            self._measure_rounding(window, sample, expected)
        if excess := self._first_excess(sample, errors):
            tap, sequence, error = excess
            how = f"{error:.1%} from its values on the plain path, and rounding explains up to {self._allowed(tap):.1%}"
            raise self._mismatch(tap, f"prompt {window.prompt_id(sequence)} is {how}")
        return float(max(own.max() for own in errors.values()))

    def _first_excess(self, sample: AuditSample, errors: dict[Tap, NDArray]) -> tuple[Tap, int, float] | None:
        """The first tap and sequence whose error is more than is allowed, and that error."""
        may_change_experts = self._setup.anatomy.has_experts and self._setup.dtype != "float32"
        for tap, own in errors.items():
            for sequence, error, n_rows in _medians(own, sample.owners):
                if n_rows < _FEW_ROWS and may_change_experts:
                    continue
                slack = _SLACK_FOR_FEW if n_rows < _FEW_ROWS else 1
                if error > slack * self._allowed(tap):
                    return tap, sequence, error
        return None

    def _allowed(self, tap: Tap) -> float:
        return max(self._floor, _TIMES_ROUNDING * self._rounding.get(tap, 0))

    def _compare_rows(self, window: Window, sample: AuditSample, block: Block) -> float:
        """What reached the host against what the same passes computed. Returns the worst error."""
        if not sample.row_reader:
            return 0.0
        setup, worst = self._setup, 0.0
        for tap, computed, values in zip(setup.taps, sample.row_reader.finished(), block.values, strict=True):
            stored = torch.from_numpy(decode(values[sample.rows], setup.store_dtype))
            if setup.store_dtype == "int8":  # where two readings that differ in a last bit may round far apart
                errors = (row_errors(stored, computed.float().cpu()) - INT8_ERROR).clamp_min(0)
            else:
                errors = row_errors(stored, computed.to(getattr(torch, setup.store_dtype)).cpu())
            if errors.max() > _FLOOR:
                name = window.work.name_row(sample.rows[int(errors.argmax())])
                raise self._mismatch(tap, f"a row of {name} is {errors.max():.1%} from what was computed")
            worst = max(worst, float(errors.max()))
        return worst

    def _measure_rounding(self, window: Window, sample: AuditSample, expected: list[Tensor]) -> None:
        """Note how far the plain path itself is from float32, on the same tokens."""
        if self._setup.dtype == "float32":
            return
        is_first = not self._rounding
        try:
            with InFloat32():
                exact = _on_plain_path(window, sample)
        except (RuntimeError, MemoryError, TypeError, ValueError, AssertionError):
            # Some models have kernels for 16 bits alone, or leave no room for float32. Only gross faults show then.
            self._rounding = dict.fromkeys(sample.taps, _UNKNOWN_ROUNDING)
            return
        typical = {}
        for tap, rounded, precise in zip(sample.taps, expected, exact, strict=True):
            errors = row_errors(rounded, precise).numpy()
            largest = max(error for _, error, _ in _medians(errors, sample.owners))
            self._rounding[tap] = max(self._rounding.get(tap, 0), largest)
            typical[tap] = float(np.median(errors))
        if is_first:
            self._warn_of_rounding({tap: typical[tap] for reader in window.readers for tap in reader.taps})

    def _warn_of_rounding(self, typical: dict[Tap, float]) -> None:
        setup = self._setup
        tap = max(typical, key=typical.__getitem__)
        if typical[tap] > _NOTABLE_ROUNDING:
            notify(
                f"{setup.dtype} moves the rows of {setup.model_name} by about {typical[tap]:.0%} ({tap.site} at "
                f"layer {tap.layer}, against float32). Where that matters, use {option('dtype', 'float32')}."
            )

    def _mismatch(self, tap: Tap, finding: str) -> Mismatch:
        return Mismatch(
            f"Run {self._setup.run!r} failed its audit: at {tap.site} {tap.layer}, {finding}. That part was not "
            f"stored. Ingest again as another run, with {option('pack', False)} and {option('batch_tokens', 1)}, "
            "and report this with the output of: actdb doctor MODEL"
        )


def _on_plain_path(window: Window, sample: AuditSample) -> list[Tensor]:
    """The sample's tokens at each of its taps, computed one prompt at a time."""
    reader = sample.new_token_reader()
    plain = replace(window.passes, fast=frozenset(), batch_tokens=1, differentiable=False)
    plain.run(window.token_ids, window.bounds, [reader], window.edits_of(plain, sample.sequences), window.token_types)
    return [rows.cpu() for rows in reader.finished()]


def _medians(errors: NDArray, owners: NDArray) -> Iterator[tuple[int, float, int]]:
    """Yield (a sequence, its median error, its number of rows). Sequences with few rows are taken together.

    Medians, since rounding alone can throw a single token far: to another expert, or to attend to another key.
    """
    sequences, counts = np.unique(owners, return_counts=True)
    groups = [owners == sequence for sequence in sequences[counts >= _FEW_ROWS]]
    if (counts < _FEW_ROWS).any():
        groups.append(np.isin(owners, sequences[counts < _FEW_ROWS]))
    for group in groups:
        own = errors[group]
        yield int(owners[group][own.argmax()]), float(np.median(own)), len(own)
