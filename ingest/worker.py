"""One engine, computing and committing parts of published runs. It is the same here or on another machine."""

import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from actdb.ingest.anatomy import Tap
from actdb.ingest.engine import Engine, Setup, Variant
from actdb.ingest.torch_engine import TorchEngine
from actdb.ingest.vllm_engine import VllmEngine
from actdb.ingest.work import PlanReader
from actdb.store.errors import Error, Notice
from actdb.store.parts import Block
from actdb.store.records import Plan, Run
from actdb.store.store import Store
from actdb.store.writer import Writer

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
        rows = self.run.layout.rows(part // len(self.groups))
        return range(rows.start, min(rows.stop, self.plan.n_rows))

    def variants(self, part: int) -> list[Variant]:
        return self.groups[part % len(self.groups)]

    def n_tokens(self, part: int) -> float:
        return len(self.rows(part)) * len(self.variants(part)) * self.plan.n_tokens / self.plan.n_rows


@dataclass(frozen=True)
class Outcome:
    """What a call in another process gave, or told the user."""

    value: Any
    notices: list[str]
    error: Error | None


class Worker:
    def __init__(self, engine: str, device: str) -> None:
        self._engine: Engine = (VllmEngine if engine == "vllm" else TorchEngine)(device)
        self._loaded: tuple[str, dict[Tap, int]] | None = None

    def load(self, setup: Setup) -> dict[Tap, int]:
        if not self._loaded or self._loaded[0] != setup.run:
            self._loaded = None
            setup = replace(setup, checkpoint=setup.checkpoint.here())
            widths = self._engine.load(setup)
            if setup.weights and setup.checkpoint.fingerprint() != setup.weights:
                raise Error(
                    f"The weights of {setup.checkpoint.name} changed while they were loading, or differ between "
                    "machines. Run the command again."
                )
            self._loaded = setup.run, widths
        return self._loaded[1]

    def do(self, task: Task, parts: Iterable[int], update: Callable[[float], None] = lambda done: None) -> None:
        """`update` is told how many tokens are done."""
        store, run, plan = task.store, task.run, task.plan
        if not store.holds(store.folder(run)):
            raise Error(
                f"A worker finds no run {run.name!r} in {store.root}. It was removed, or that machine does not see "
                "the store: put it on a shared file system, or in a bucket."
            )
        self.load(task.setup)
        folder, skip_special = store.root / "plans" / run.plan, task.setup.options.skip_special
        reader = PlanReader(folder, plan.longest, scored=bool(plan.completions), skip_special=skip_special)
        row_bytes = sum(array.row_bytes for array in run.arrays) or 1
        # Enough rows to fill a few batches, if memory allows.
        wanted = 4 * self._engine.batch_tokens * plan.n_rows / plan.n_tokens * row_bytes
        most_rows = math.ceil(min(max(wanted, _WINDOW_BYTES[0]), _WINDOW_BYTES[1]) / row_bytes)
        done = size = 0.0
        with Writer(store, run) as writer:
            for part in (part for part in parts if not store.is_committed(run, part)):
                rows, own = task.rows(part), run.layout.rows(part)
                for first, work in reader.windows(rows, most_rows):
                    size = task.n_tokens(part) * work.n_rows / len(rows)
                    block = self._engine.compute(work, task.variants(part), lambda share: update(done + share * size))  # noqa: B023
                    writer.write(own.start + first - rows.start, block)
                    update(done := done + size)
                if len(rows) < len(own):  # a sweep's last prompts do not fill their parts
                    writer.write(own.start + len(rows), Block.without_vectors(len(own) - len(rows), {}))

    def call(self, method: str, *args: Any) -> Outcome:
        """For a driver in another process, which cannot see this one's warnings."""
        value = error = None
        with warnings.catch_warnings(record=True, action="always", category=Notice) as caught:
            try:
                value = getattr(self, method)(*args)
            except Error as raised:
                error = raised
        return Outcome(value, [str(w.message) for w in caught or () if w.category is Notice], error)

    def close(self) -> None:
        self._engine.close()
