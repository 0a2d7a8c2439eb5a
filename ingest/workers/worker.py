"""One engine, computing and committing parts of published runs. It is the same here or on another machine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from actdb._util.errors import Error, collecting_notices
from actdb._util.spelling import spelling
from actdb.ingest.engines.hf.engine import TorchEngine
from actdb.ingest.engines.interface import Engine, Setup
from actdb.ingest.engines.vllm.engine import VllmEngine
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.source import ModelSource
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
        self.on_gpu = device != "cpu"
        self._engine: Engine = VllmEngine(device) if engine == "vllm" else TorchEngine(device)
        self._device = device
        self._loaded_run: str | None = None
        self._widths: dict[Tap, int] = {}
        self._feeder: Feeder | None = None  # of the loaded run, once it has begun

    def preload(self, checkpoint: Checkpoint, dtype: str, *, head: bool) -> None:
        self._engine.preload(checkpoint, dtype, head=head)

    def load(self, setup: Setup, source: ModelSource) -> dict[Tap, int]:
        if self._loaded_run != setup.run:
            self._loaded_run = self._feeder = None
            source = source.here()
            self._widths = self._engine.load(setup, source)
            if setup.weights and isinstance(source.model, Checkpoint):
                source.model.check_unchanged(setup.weights)
            self._loaded_run = setup.run
        return self._widths

    def do(self, task: Task, parts: list[int], update: Callable[[float], None] = lambda done: None) -> None:
        """`update` is told how many tokens are done."""
        store, run = task.store, task.run
        if not store.holds(store.folder(run)):
            raise Error(
                f"A worker finds no run {run.name!r} in {store.root}. It was removed, or that machine does not see "
                "the store: put it on a shared file system, or in a bucket."
            )
        self.load(task.setup, task.source)
        if not self._feeder and task.unaudited:
            check_unaudited(self._engine, task)
            self._loaded_run = None  # begun afresh, so that the first new part is audited too
            self.load(task.setup, task.source)
        self._feeder = self._feeder or Feeder(self._engine, task, self._device)
        self._feeder.do(parts, update)

    def call(self, flags: bool, method: str, *args: Any) -> Outcome:
        """Call a method for a driver in another process, which cannot see this one's notices.

        `flags` says that the driver is the command line, so that messages spell options as flags.
        """
        value = error = None
        with spelling(flags=flags), collecting_notices() as notices:
            try:
                value = getattr(self, method)(*args)
            except Error as raised:
                error = raised
        return Outcome(value, notices, error)

    def close(self) -> None:
        self._engine.close()
