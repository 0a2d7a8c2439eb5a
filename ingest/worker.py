"""Computing and committing some parts of a published run."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from actdb.ingest.engine import Engine, Setup, Variant
from actdb.ingest.running import writing
from actdb.ingest.work import PlanReader
from actdb.store.records import Plan, Run
from actdb.store.store import Store
from actdb.store.writer import Block

_WINDOW_BYTES = (32 << 20, 1 << 30)


@dataclass(frozen=True)
class Task:
    """All that it takes to do any part. With g groups of variants, part p is group p % g on the rows of p // g."""

    store: Store
    run: Run
    plan: Plan
    setup: Setup
    groups: list[list[Variant]]

    def rows(self, part: int) -> range:
        """Of the plan."""
        return self.run.layout.rows(part // len(self.groups))[: self.plan.n_rows - self._first(part)]

    def _first(self, part: int) -> int:
        return part // len(self.groups) * self.run.layout.rows_per_part

    def variants(self, part: int) -> list[Variant]:
        return self.groups[part % len(self.groups)]

    def n_tokens(self, part: int) -> float:
        return len(self.rows(part)) * len(self.variants(part)) * self.plan.n_tokens / self.plan.n_rows


def do_parts(task: Task, engine: Engine, parts: Iterable[int], update: Callable[[float], None]) -> None:
    """`update` is told how many tokens are done."""
    store, run, plan = task.store, task.run, task.plan
    reader = PlanReader(store.root / "plans" / run.plan, plan.longest, scored=bool(plan.completions))
    row_bytes = sum(array.row_bytes for array in run.arrays) or 1
    # Enough rows to fill a few batches, if memory allows.
    wanted = 4 * engine.batch_tokens * plan.n_rows / plan.n_tokens * row_bytes
    most_rows = math.ceil(min(max(wanted, _WINDOW_BYTES[0]), _WINDOW_BYTES[1]) / row_bytes)
    done = 0.0
    with writing(store, run) as writer:
        for part in (part for part in parts if not store.is_committed(run, part)):
            rows, own = task.rows(part), run.layout.rows(part)
            for first, work in reader.windows(rows, most_rows):
                size = task.n_tokens(part) * work.n_rows / len(rows)
                block = engine.compute(work, task.variants(part), lambda share: update(done + share * size))  # noqa: B023
                writer.write(own.start + first - rows.start, block)
                update(done := done + size)
            if len(rows) < len(own):  # a sweep's last prompts do not fill their parts
                writer.write(own.start + len(rows), Block.without_vectors(len(own) - len(rows), {}))
