"""Workers as Ray actors. They write to the store themselves; the driver hears only which parts are done."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from actdb._util.cluster import connected, node_resources
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.ingest.options import IngestOptions
from actdb.ingest.workers.pool import Call, RemotePool
from actdb.ingest.workers.task import Task
from actdb.ingest.workers.worker import Worker

_RESTARTS = 3


class RayPool(RemotePool):
    def __init__(self, options: IngestOptions, stack: ExitStack) -> None:
        super().__init__()
        if options.device not in ("auto", "cpu", "cuda"):
            raise Error(f"On Ray, device cannot be {options.device!r}: Ray chooses. Give auto, cpu or cuda.")
        self._ray = stack.enter_context(connected(str(options.ray)))
        self._stack, self._engine = stack, options.engine
        nodes = node_resources(self._ray)
        self.on_gpu = options.device == "cuda" or (options.device == "auto" and any("GPU" in node for node in nodes))
        self._n_workers, share = _divide(nodes, options, on_gpu=self.on_gpu)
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

    def _n_lost_machines(self) -> int:
        return sum(not node["Alive"] for node in self._ray.nodes())


def _divide(nodes: list[dict[str, float]], options: IngestOptions, *, on_gpu: bool) -> tuple[int, int]:
    """How many workers there are, and how many GPUs or CPUs each has. By default, CPUs get a worker for each node."""
    kind = "GPU" if on_gpu else "CPU"
    sizes = [int(node[kind]) for node in nodes if node.get(kind, 0) >= 1] or [0]
    most_cpus = max(sizes) if options.workers else min(sizes)
    shares = [options.tensor_parallel] if on_gpu else list(range(most_cpus, 0, -1))
    # How many workers fit with each share, from the largest share down.
    room = {share: sum(size // share for size in sizes) for share in shares}
    n_workers = options.workers or max(room[shares[0]] if shares else 0, 1)
    for share in shares:
        if room[share] >= n_workers:
            return n_workers, share
    raise Error(
        f"The cluster has room for {max(room.values(), default=0)} workers on {kind}s, not {n_workers}. "
        f"Lower {option('workers')}, or add nodes."
    )


class _Actor(Worker):
    def __init__(self, engine: str, resources: dict[str, int]) -> None:
        import torch

        # Ray hands on the driver's OMP_NUM_THREADS, whatever it gave the actor.
        torch.set_num_threads(resources["num_cpus"] or torch.get_num_threads())
        super().__init__(engine, "cuda" if "num_gpus" in resources else "cpu")


def _submit(actor: Any, *args: Any) -> Any:
    return actor.call.remote(*args).future()
