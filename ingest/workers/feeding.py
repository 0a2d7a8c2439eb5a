"""Keeping a device busy: the next window is prepared, and the last one written, while it computes this one."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import torch

from actdb._util.errors import Error
from actdb._util.threads import one_ahead
from actdb.ingest.engines.interface import Engine
from actdb.ingest.engines.memory import is_out_of_memory
from actdb.ingest.workers.reuse import Copier
from actdb.ingest.workers.task import PartWindow, Task
from actdb.store.contents.writer import Writer
from actdb.store.format.parts import Block


class Feeder:
    """Takes one engine through the parts of one run."""

    def __init__(self, engine: Engine, task: Task, device: str) -> None:
        self._engine, self._task, self._device = engine, task, device
        self._copier = Copier(engine, task.store, task.reuse) if task.reuse else None
        self._most_rows = task.window_rows(engine.batch_tokens)
        self._unwritten: list[PartWindow] = []  # the windows that the engine has begun
        self._n_tokens = 0.0

    def do(self, parts: list[int], update: Callable[[float], None]) -> None:
        """`update` is told how many tokens are done."""
        self._n_tokens = 0
        skip_to = 0  # the row to go on from, after running out of memory
        with Writer(self._task.store, self._task.run) as writer:
            while True:
                self._unwritten = []
                try:
                    return self._feed(self._task.windows(parts, self._most_rows, skip_to), writer, update)
                except (RuntimeError, MemoryError) as error:
                    # The writer's own shortage has lost rows, which no smaller batch would bring back.
                    if not is_out_of_memory(error) or not self._unwritten or writer.has_failed:
                        raise
                # Outside the handler, whose traceback would keep the failed pass's tensors alive.
                self._shrink(self._unwritten[-1])
                first = self._unwritten[0]
                parts, skip_to = parts[parts.index(first.part) :], first.first_row

    def _feed(self, windows: Iterator[PartWindow], writer: Writer, update: Callable[[float], None]) -> None:
        # A GPU gets the next window before we wait for the last. A CPU has finished it already.
        most_unfinished = 0 if self._device == "cpu" else 1
        results: list[Callable[[], Block]] = []

        def write_oldest() -> None:
            self._write(writer, self._unwritten[0], results.pop(0)())
            self._n_tokens += self._tokens_in(self._unwritten.pop(0))

        def advance(share: float) -> None:
            *earlier, latest = map(self._tokens_in, self._unwritten)
            update(self._n_tokens + sum(earlier) + share * latest)

        ready = one_ahead((window, self._prepare(window)) for window in windows)
        with closing(ready):
            for window, prepared in ready:
                self._unwritten.append(window)
                results.append((self._copier or self._engine).start(prepared, advance))
                del prepared  # it holds rows on the device
                if len(results) > most_unfinished:
                    write_oldest()
        if results:
            write_oldest()
        update(self._n_tokens)

    def _prepare(self, window: PartWindow) -> Any:
        variants = self._task.variants(window.part)
        if self._copier:
            return self._copier.prepare(window.first_row, window.work, variants)
        return self._engine.prepare(window.work, variants)

    def _tokens_in(self, window: PartWindow) -> float:
        return self._task.n_tokens(window.part) * window.work.n_rows / len(self._task.rows(window.part))

    def _write(self, writer: Writer, window: PartWindow, block: Block) -> None:
        # These differ only in a sweep, whose run has each of the plan's rows once for each group.
        planned, in_run = self._task.rows(window.part), self._task.run.layout.rows(window.part)
        writer.write(in_run.start + window.first_row - planned.start, block)
        # A sweep's last prompts do not fill their parts, and a part is committed only when it is full.
        if window.first_row + len(block) == planned.stop and len(planned) < len(in_run):
            writer.write(in_run.start + len(planned), Block.without_vectors(len(in_run) - len(planned), {}))

    def _shrink(self, failed: PartWindow) -> None:
        """Halve the batch and the window both: a pass's activations or a window's rows may be what does not fit."""
        engine, work = self._engine, failed.work
        torch.cuda.empty_cache()
        if engine.batch_tokens == 1 and self._most_rows == 1:
            raise Error(
                f"{self._device} ran out of memory even at the smallest batch. Free some, or keep fewer "
                "layers or shorter prompts. Committed parts are kept."
            )
        n_tokens = len(work.token_ids) * len(self._task.variants(failed.part))
        engine.batch_tokens = max(1, min(engine.batch_tokens, n_tokens) // 2)
        self._most_rows = max(1, min(self._most_rows, work.n_rows) // 2)
