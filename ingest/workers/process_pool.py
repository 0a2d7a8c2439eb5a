"""A worker process for each device, or for each group of devices that share a copy of the model."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.options import IngestOptions
from actdb.ingest.workers.pool import Call, RemotePool
from actdb.ingest.workers.worker import Outcome, Worker

_own: list[Worker] = []  # in a worker's process, its one worker


class ProcessPool(RemotePool):
    def __init__(self, options: IngestOptions, devices: list[torch.device], stack: ExitStack) -> None:
        super().__init__()
        self.on_gpu = devices[0].type == "cuda"
        self._engine, self._stack = options.engine, stack
        size = options.tensor_parallel if self.on_gpu else 1
        if len(devices) % size:
            raise Error(
                f"{len(devices)} devices do not divide into groups of {size}. List a multiple of "
                f"{option('tensor_parallel')}."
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
        """Each process gets its share of the threads, and sees only its own GPUs."""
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
