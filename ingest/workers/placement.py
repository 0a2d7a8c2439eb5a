"""Choosing who computes a job's parts: this process, a process for each device, or the actors of a Ray cluster."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from actdb._util.devices import choose_device
from actdb._util.errors import Error
from actdb.ingest.engines.interface import Setup
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.source import ModelSource
from actdb.ingest.options import IngestOptions
from actdb.ingest.parsing import split_words
from actdb.ingest.workers.process_pool import ProcessPool
from actdb.ingest.workers.ray_pool import RayPool
from actdb.ingest.workers.task import Task
from actdb.ingest.workers.worker import Worker


class Workers(Protocol):
    """One worker or many. None is started until it is asked to load."""

    on_gpu: bool

    def preload(self, checkpoint: Checkpoint, dtype: str, *, head: bool) -> None:
        """Begin on the weights, if that can be done before there is a plan."""

    def load(self, setup: Setup, source: ModelSource) -> dict[Tap, int]:
        """Get ready for a run, and give each tap's width."""

    def do(self, task: Task, parts: list[int], update: Callable[[float], None]) -> None:
        """Compute and commit these parts. `update` is told how many tokens are done."""


def choose_workers(options: IngestOptions, stack: ExitStack) -> Workers:
    """Closing `stack` ends the workers."""
    if options.ray:
        return RayPool(options, stack)
    devices = [choose_device(name, for_model=True) for name in split_words(options.device) or [""]]
    if len({device.type for device in devices}) > 1 or (len(devices) > 1 and "auto" in str(options.device)):
        raise Error(f"device cannot be {options.device!r}. List GPUs alone, as in cuda:0,cuda:1.")
    if devices[0].type == "mps" and (len(devices) > 1 or options.engine == "vllm"):
        raise Error(f"device cannot be {options.device!r} here. mps runs one model, with the torch engine.")
    # vLLM takes the first GPUs that it sees, and a process cannot change those once it has seen them.
    if len(devices) > 1 or (options.engine == "vllm" and devices[0].index):
        return ProcessPool(options, devices, stack)
    worker = Worker(options.engine, str(devices[0]))
    stack.callback(worker.close)
    return worker
