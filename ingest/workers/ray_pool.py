"""Workers as Ray actors. They write to the store themselves; the driver hears only which parts are done."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from actdb._util.cluster import connected
from actdb._util.errors import Error
from actdb.ingest.options import IngestOptions
from actdb.ingest.workers.pools import Call, RemotePool
from actdb.ingest.workers.task import Task
from actdb.ingest.workers.worker import Worker

_RESTARTS = 3


class RayPool(RemotePool):
    def __init__(self, options: IngestOptions, stack: ExitStack) -> None:
        super().__init__()
        if options.device not in ("auto", "cpu", "cuda"):
            raise Error(f"With --ray, device cannot be {options.device!r}: Ray chooses. Give auto, cpu or cuda.")
        self._ray, self._stack, self._engine = stack.enter_context(connected(str(options.ray))), stack, options.engine
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        self.on_gpu = options.device == "cuda" or (options.device == "auto" and any("GPU" in node for node in nodes))
        kind = "GPU" if self.on_gpu else "CPU"
        sizes = [int(node[kind]) for node in nodes if node.get(kind, 0) >= 1] or [0]
        # On CPUs: the most threads each that leave room for all, and by default a worker for each node.
        shares = (
            [options.tensor_parallel] if self.on_gpu else range(max(sizes) if options.workers else min(sizes), 0, -1)
        )
        room = {share: sum(size // share for size in sizes) for share in shares}
        self._n_workers = options.workers or max(next(iter(room.values()), 0), 1)
        share = next((share for share, n in room.items() if n >= self._n_workers), None)
        if share is None:
            raise Error(
                f"The cluster has room for {max(room.values(), default=0)} workers on {kind}s, not {self._n_workers}. "
                "Lower --workers, or add nodes."
            )
        self._resources = {"num_gpus": share, "num_cpus": 0} if self.on_gpu else {"num_cpus": share}

    def _start(self) -> list[Call]:
        # A call is repeated for as long as its actor lives: a limit would run out while a dead node is being missed.
        actor = self._ray.remote(max_restarts=_RESTARTS, max_task_retries=-1, **self._resources)(_Actor)
        actors = [actor.remote(self._engine, self._resources) for _ in range(self._n_workers)]
        for one in actors:
            self._stack.callback(self._ray.kill, one)
        return [partial(_submit, one) for one in actors]

    def _share(self, task: Task) -> object:
        return self._ray.put(task)

    def _lost_machines(self) -> int:
        return sum(not node["Alive"] for node in self._ray.nodes())


class _Actor(Worker):
    def __init__(self, engine: str, resources: dict[str, int]) -> None:
        import torch

        # Ray hands on the driver's OMP_NUM_THREADS, whatever it gave the actor.
        torch.set_num_threads(resources["num_cpus"] or torch.get_num_threads())
        super().__init__(engine, "cuda" if "num_gpus" in resources else "cpu")


def _submit(actor: Any, *args: Any) -> Any:
    return actor.call.remote(*args).future()
