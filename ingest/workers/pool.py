"""Handing out parts to workers in other processes as they come free."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from actdb._util.errors import notify
from actdb._util.spelling import on_command_line
from actdb.ingest.engines.interface import Setup
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.checkpoint import Checkpoint
from actdb.ingest.models.source import ModelSource
from actdb.ingest.workers.task import Task
from actdb.ingest.workers.worker import Outcome

Call = Callable[..., Future[Outcome]]  # asks one worker to run `Worker.call` with these arguments
_MOST_PARTS = 4  # in one call, so that writing one overlaps computing the next
_POLL_SECONDS = 5  # between two looks for lost machines


class RemotePool(ABC):
    """A worker is given parts only once it has loaded, so one that is slow to start holds nothing up."""

    def __init__(self) -> None:
        self._workers: list[Call] = []  # started by the first `load`
        self._loaded_run = ""
        self._loading: dict[Future[Outcome], Call] = {}
        self._notices_shown: set[str] = set()

    @abstractmethod
    def _start(self) -> list[Call]: ...

    def _share(self, task: Task) -> object:
        """What to send in the task's place with each call."""
        return task

    def _n_lost_machines(self) -> int:
        return 0

    def _result(self, future: Future[Outcome]) -> Any:
        """Pass on a worker's notices, each once, and its error."""
        outcome = future.result()
        for notice in set(outcome.notices) - self._notices_shown:
            self._notices_shown.add(notice)
            notify(notice)
        if outcome.error:
            raise outcome.error
        return outcome.value

    def preload(self, checkpoint: Checkpoint, dtype: str, *, head: bool) -> None:
        """The workers will read the same files, from the page cache if they are on this machine."""
        checkpoint.fingerprint()

    def load(self, setup: Setup, source: ModelSource) -> dict[Tap, int]:
        """Returns as soon as one worker is ready."""
        self._workers = self._workers or self._start()
        if self._loaded_run != setup.run:
            self._loaded_run = setup.run
            self._loading = {call(on_command_line(), "load", setup, source): call for call in self._workers}
        return dict(self._result(wait(self._loading, return_when=FIRST_COMPLETED).done.pop()))

    def do(self, task: Task, parts: list[int], update: Callable[[float], None]) -> None:
        shared_task = self._share(task)
        unassigned, unfinished = deque(parts), set(parts)
        # Each call that is under way, with its worker and its parts. At first, all workers are busy loading.
        busy: dict[Future[Outcome], tuple[Call, list[int]]]
        busy = {future: (call, []) for future, call in self._loading.items()}
        idle: list[Call] = []
        n_lost, n_tokens = self._n_lost_machines(), 0.0
        while unfinished:
            for future in wait(busy, _POLL_SECONDS, FIRST_COMPLETED).done:
                self._result(future)
                call, finished = busy.pop(future)
                idle.append(call)
                n_tokens += sum(map(task.n_tokens, unfinished.intersection(finished)))
                update(n_tokens)
                unfinished.difference_update(finished)
            # Ray restarts a lost machine's actors only once it has room for them, which may be never. So idle
            # workers take up every unfinished part. Doing one twice is safe, since the first commit stands.
            if idle and not unassigned:
                n_lost_before, n_lost = n_lost, self._n_lost_machines()
                if n_lost > n_lost_before:
                    unassigned.extend(sorted(unfinished))
            while idle and unassigned:
                # Fewer parts a call towards the end, so that the workers finish together.
                size = max(1, min(_MOST_PARTS, len(unassigned) // (2 * len(self._workers))))
                call, taken = idle.pop(), [unassigned.popleft() for _ in range(size)]
                busy[call(on_command_line(), "do", shared_task, taken)] = call, taken
