"""Who computes a job's parts: this process, a process for each device, or the actors of a Ray cluster."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from typing import Any, Protocol

import torch

from actdb._util.devices import choose_device
from actdb._util.errors import Error, notify
from actdb.ingest.engines.hf.engine import TorchEngine
from actdb.ingest.engines.interface import Setup
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.options import IngestOptions, split_words
from actdb.ingest.workers.task import Task
from actdb.ingest.workers.worker import Outcome, Worker

Call = Callable[..., Future[Outcome]]  # asks one worker to `call` a method
_MOST_PARTS = 4  # in one call, so that writing one overlaps computing the next
_own: list[Worker] = []  # in a worker's process


class Workers(Protocol):
    """Starts no worker until it is asked to load."""

    on_gpu: bool

    def preload(self, checkpoint: Checkpoint, dtype: str, *, head: bool) -> None:
        """Begin on the weights, if that can be done before there is a plan."""

    def load(self, setup: Setup) -> dict[Tap, int]: ...

    def do(self, task: Task, parts: list[int], update: Callable[[float], None]) -> None: ...


def choose_workers(options: IngestOptions, stack: ExitStack) -> Workers:
    """`stack` ends the workers."""
    if options.ray:
        from actdb.ingest.workers.ray_pool import RayPool

        return RayPool(options, stack)
    devices = [choose_device(name) for name in split_words(options.device) or [""]]
    if len({device.type for device in devices}) > 1 or (len(devices) > 1 and "auto" in str(options.device)):
        raise Error(f"device cannot be {options.device!r}. List GPUs alone, as in cuda:0,cuda:1.")
    # vLLM takes the first GPUs that it sees, and a process cannot change those once it has seen them.
    if len(devices) > 1 or (options.engine == "vllm" and devices[0].index):
        return ProcessPool(options, devices, stack)
    return LocalWorker(options.engine, devices[0], stack)


class LocalWorker(Worker):
    def __init__(self, engine: str, device: torch.device, stack: ExitStack) -> None:
        super().__init__(engine, str(device))
        self.on_gpu = device.type == "cuda"
        stack.callback(self.close)

    def preload(self, checkpoint: Checkpoint, dtype: str, *, head: bool) -> None:
        if isinstance(self._engine, TorchEngine):
            self._engine.preload(checkpoint, dtype, head=head)


class RemotePool:
    """Hands out parts as workers come free. One that is slow to start, or never does, holds nothing up."""

    def __init__(self) -> None:
        self._loading: tuple[str, dict[Future[Outcome], Call]] = ("", {})
        self._told: set[str] = set()

    @cached_property
    def _workers(self) -> list[Call]:
        return self._start()

    def _start(self) -> list[Call]:
        raise NotImplementedError

    def _share(self, task: Task) -> object:
        return task

    def _lost_machines(self) -> int:
        return 0

    def _result(self, future: Future[Outcome]) -> Any:
        outcome = future.result()
        for notice in set(outcome.notices) - self._told:
            self._told.add(notice)
            notify(notice)
        if outcome.error:
            raise outcome.error
        return outcome.value

    def preload(self, checkpoint: Checkpoint, dtype: str, *, head: bool) -> None:
        """The workers will read the same files, from the page cache if they are on this machine."""
        checkpoint.fingerprint()

    def load(self, setup: Setup) -> dict[Tap, int]:
        if self._loading[0] != setup.run:
            self._loading = setup.run, {call("load", setup): call for call in self._workers}
        return dict(self._result(wait(self._loading[1], return_when=FIRST_COMPLETED).done.pop()))

    def do(self, task: Task, parts: list[int], update: Callable[[float], None]) -> None:
        waiting, shared, n_lost = deque(parts), self._share(task), self._lost_machines()
        busy: dict[Future[Outcome], tuple[Call, list[int]]] = {f: (call, []) for f, call in self._loading[1].items()}
        idle: list[Call] = []
        left, n_tokens = set(parts), 0.0
        while left:
            for future in wait(busy, 5, FIRST_COMPLETED).done:
                self._result(future)
                call, finished = busy.pop(future)
                idle.append(call)
                update(n_tokens := n_tokens + sum(map(task.n_tokens, left.intersection(finished))))
                left.difference_update(finished)
            # Ray restarts a lost machine's actors only once it has room for them, which may be never.
            if idle and not waiting and n_lost < (n_lost := self._lost_machines()):
                waiting.extend(sorted(left))
            while idle and waiting:
                size = max(1, min(_MOST_PARTS, len(waiting) // (2 * len(self._workers))))
                call, taken = idle.pop(), [waiting.popleft() for _ in range(size)]
                busy[call("do", shared, taken)] = call, taken


class ProcessPool(RemotePool):
    def __init__(self, options: IngestOptions, devices: list[torch.device], stack: ExitStack) -> None:
        super().__init__()
        self.on_gpu, self._engine, self._stack = devices[0].type == "cuda", options.engine, stack
        size = options.tensor_parallel if self.on_gpu else 1
        if len(devices) % size:
            raise Error(
                f"{len(devices)} devices do not divide into groups of {size}. List a multiple of --tensor-parallel."
            )
        self._groups = [devices[i : i + size] for i in range(0, len(devices), size)]

    def _start(self) -> list[Call]:
        # Unlike the standard library's, these processes do not run the user's script again.
        from joblib.externals.loky import ProcessPoolExecutor

        calls: list[Call] = []
        for environment in self._environments():
            pool = ProcessPoolExecutor(1, env=environment)
            self._stack.push(partial(_end, pool))
            calls.append(partial(pool.submit, _call, self._engine, "cuda" if self.on_gpu else "cpu"))
        return calls

    def _environments(self) -> Iterator[dict[str, str]]:
        visible = re.findall(r"[^,\s]+", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        for group in self._groups:
            numbers = [device.index or 0 for device in group if self.on_gpu]
            yield {
                "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // len(self._groups))),
                "CUDA_VISIBLE_DEVICES": ",".join(visible[n] if visible else str(n) for n in numbers),
            }

    def _result(self, future: Future[Outcome]) -> Any:
        from joblib.externals.loky import BrokenProcessPool

        try:
            return super()._result(future)
        except BrokenProcessPool:
            raise Error(
                "A worker's process died, perhaps for want of memory. Committed parts are kept; run the same "
                "command again."
            ) from None


def _end(pool: Any, failure: object, *details: object) -> None:
    # vLLM's own processes would outlive a worker that is killed, so one that is free closes its engine first.
    with suppress(Exception):
        pool.submit(_close).result(1 if failure else 10)
    pool.shutdown(kill_workers=True)


def _call(engine: str, device: str, *args: Any) -> Outcome:
    if not _own:
        _own.append(Worker(engine, device))
    return _own[0].call(*args)


def _close() -> None:
    for worker in _own:
        worker.close()
