"""A run's work, as any worker can take it up: its parts, and each part in windows."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from actdb.ingest.engines.interface import Setup, Variant
from actdb.ingest.models.source import ModelSource
from actdb.ingest.plans.work import PlanReader, Work
from actdb.ingest.workers.reuse import Reuse
from actdb.store.format.encodings import row_bytes as row_bytes_of
from actdb.store.format.records import Plan, Run, usual_active
from actdb.store.store import Store

_WINDOW_BATCHES = 4
_BYTES_PER_FEATURE = 32  # in memory
# The least and the most in a window, as limits for `Task.window_rows`.
_WINDOW_TOKENS = (1 << 18, 1 << 22)  # shared ones too, since the host holds several numbers for each token
_WINDOW_BYTES = (32 << 20, 1 << 30)  # of rows, which the device holds


@dataclass(frozen=True)
class PartWindow:
    """A window of a part, and where its rows go."""

    part: int
    first_row: int  # of the plan
    work: Work


@dataclass(frozen=True)
class Task:
    """All that it takes to do any part of a run.

    An ordinary run has one group of one variant. A sweep with g groups goes through all of them for one stretch of
    the plan before the next: part p holds group p % g, on stretch p // g.
    """

    store: Store
    run: Run
    plan: Plan
    setup: Setup
    source: ModelSource
    groups: list[list[Variant]]
    unaudited: tuple[int, ...] = ()  # parts that a release without audits committed
    reuse: Reuse | None = None

    def rows(self, part: int) -> range:
        """The plan's rows that this part computes."""
        rows = self.run.layout.rows(part // len(self.groups))
        return range(rows.start, min(rows.stop, self.plan.n_rows))

    def variants(self, part: int) -> list[Variant]:
        return self.groups[part % len(self.groups)]

    def n_tokens(self, part: int) -> float:
        """An estimate from the plan's mean tokens per row, over all of the part's variants."""
        sampling = self.setup.sampling
        n_drawn = sampling.n_samples * sampling.max_new_tokens if sampling else 0
        return len(self.rows(part)) * len(self.variants(part)) * (self.plan.n_tokens / self.plan.n_rows + n_drawn)

    def window_rows(self, batch_tokens: int) -> int:
        """Enough to fill a few batches once shared prefixes count once, if memory allows."""
        widths = {measure.tap: measure.readout.width for measure in self.setup.measures}
        for placed, about in zip(self.setup.encoders, self.run.feature_sets, strict=True):
            widths |= dict.fromkeys((placed.tap, placed.output), about.width)
        measured_bytes = sum(row_bytes_of(self.setup.dtype, width) for width in widths.values())
        measured_bytes += _BYTES_PER_FEATURE * usual_active(self.run.feature_sets)
        measured_bytes += self.run.attention.row_bytes(self.plan.longest) if self.run.attention else 0
        row_bytes = sum(array.row_bytes for array in self.run.arrays) + measured_bytes or 1
        row_tokens = self.plan.n_tokens / self.plan.n_rows
        tokens_per_node = self.plan.n_tokens / self.setup.n_nodes
        n_tokens = _WINDOW_BATCHES * batch_tokens * tokens_per_node
        n_bytes = _within(n_tokens / row_tokens * row_bytes, _WINDOW_BYTES)
        return math.ceil(min(n_bytes / row_bytes, _within(n_tokens, _WINDOW_TOKENS) / row_tokens))

    def windows(self, parts: Iterable[int], most_rows: int, skip_to: int = 0) -> Iterator[PartWindow]:
        """The windows of those parts that are not committed. The first part starts at row `skip_to`, if given."""
        reader = self._reader()
        for part in parts:
            rows = range(max(self.rows(part).start, skip_to), self.rows(part).stop)
            if skip_to or not self.store.is_committed(self.run, part):
                yield from self._cut(reader, part, rows, most_rows)
            skip_to = 0

    def windows_of(self, part: int, most_rows: int) -> Iterator[PartWindow]:
        """Those of one part, even if it is committed."""
        return self._cut(self._reader(), part, self.rows(part), most_rows)

    def _reader(self) -> PlanReader:
        folder, plan = self.store.root / "plans" / self.run.plan, self.plan
        wanted = {"scored": bool(plan.completions), "measures": bool(self.setup.measured_taps)}
        return PlanReader(folder, plan.longest, skip_special=self.setup.options.skip_special, **wanted)

    def _cut(self, reader: PlanReader, part: int, rows: range, most_rows: int) -> Iterator[PartWindow]:
        """Into windows of about equal size, since a small last one would not fill a batch."""
        size = math.ceil(len(rows) / math.ceil(len(rows) / most_rows))
        # Prompts may be longer here than in the plan as a whole.
        most_tokens = 2 * math.ceil(most_rows * self.plan.n_tokens / self.plan.n_rows)
        return (PartWindow(part, first, work) for first, work in reader.windows(rows, size, most_tokens))


def _within(value: float, limits: tuple[int, int]) -> float:
    return min(max(value, limits[0]), limits[1])
