"""One engine, computing and committing parts of published runs. It is the same here or on another machine."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from actdb._util.errors import Error, Notice
from actdb.ingest.engines.hf.engine import TorchEngine
from actdb.ingest.engines.interface import Engine, Setup
from actdb.ingest.engines.vllm.engine import VllmEngine
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.workers.feeding import Feeder
from actdb.ingest.workers.task import Task
from actdb.ingest.workers.unaudited import check_unaudited


@dataclass(frozen=True)
class Outcome:
    """What a call in another process gave, or told the user."""

    value: Any
    notices: list[str]
    error: Error | None


class Worker:
    def __init__(self, engine: str, device: str) -> None:
        self._engine: Engine = (VllmEngine if engine == "vllm" else TorchEngine)(device)
        self._device = device
        self._loaded: tuple[str, dict[Tap, int]] | None = None
        self._feeder: Feeder | None = None  # of the loaded run, once it has begun

    def load(self, setup: Setup) -> dict[Tap, int]:
        if not self._loaded or self._loaded[0] != setup.run:
            self._loaded = self._feeder = None
            model = setup.checkpoint.here()
            widths = self._engine.load(replace(setup, checkpoint=model))
            if setup.weights and isinstance(model, Checkpoint):
                model.check_unchanged(setup.weights)
            self._loaded = setup.run, widths
        return self._loaded[1]

    def do(self, task: Task, parts: list[int], update: Callable[[float], None] = lambda done: None) -> None:
        """`update` is told how many tokens are done."""
        store, run = task.store, task.run
        if not store.holds(store.folder(run)):
            raise Error(
                f"A worker finds no run {run.name!r} in {store.root}. It was removed, or that machine does not see "
                "the store: put it on a shared file system, or in a bucket."
            )
        self.load(task.setup)
        if not self._feeder and task.unaudited:
            check_unaudited(self._engine, task)
            self._loaded = None  # begun afresh, so that the first new part is audited too
            self.load(task.setup)
        self._feeder = self._feeder or Feeder(self._engine, task, self._device)
        self._feeder.do(parts, update)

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
