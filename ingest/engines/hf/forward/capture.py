"""Running a schedule through a model, and keeping the rows that were asked for."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from actdb.ingest.anatomy import Tap
from actdb.ingest.attention import attending
from actdb.ingest.hooks import hooked
from actdb.ingest.schedule import Batch, NodeIndex, Schedule
from actdb.ingest.work import spans
from actdb.store.devices import send
from actdb.store.encodings import NDArray
from actdb.store.errors import Error

Collect = Callable[[Tap, Tensor], None]


class _Done(Exception):
    """Every tap has been read, so the rest of the forward pass is not needed."""


class Reader(Protocol):
    """Wants the values of some taps at some tokens."""

    taps: list[Tap]
    tokens: NDArray

    def collector(self, nodes: NDArray, places: NDArray, device: torch.device) -> Collect:
        """For one batch, in which `tokens[places]` are `nodes`, ascending. It is handed [nodes, width]."""


@torch.inference_mode()
def capture(
    model: nn.Module,
    schedule: Schedule,
    readers: list[Reader],
    around: Callable[[Batch], AbstractContextManager[object]] = lambda batch: nullcontext(),
    advance: Callable[[float], None] = lambda share: None,
) -> None:
    indexes = [NodeIndex(schedule.node_of_token, reader.tokens) for reader in readers]
    for batch in schedule.batches:
        collectors = defaultdict(list)
        for reader, index in zip(readers, indexes, strict=True):
            collect = reader.collector(*index.within(batch.nodes), batch.inputs["input_ids"].device)
            for tap in reader.taps:
                collectors[tap].append(collect)
        # Edits are hooked first, so that what is read is what the model goes on with.
        with around(batch):
            _forward(model, batch, collectors)
        advance(batch.nodes.stop / schedule.n_nodes)


def _forward(model: nn.Module, batch: Batch, collectors: dict[Tap, list[Collect]]) -> None:
    """Run one batch as far as the last tap."""
    shape = tuple(batch.inputs["input_ids"].shape)
    waiting = set(collectors)

    def read(tap: Tap, value: object) -> None:
        if tap not in waiting:
            raise Error(
                f"Module {tap.module!r} runs twice in a pass, so site {tap.site!r} is ambiguous. Choose another."
            )
        if not isinstance(value, Tensor) or tuple(value.shape[:-1]) not in (shape, (len(batch.nodes),)):
            raise Error(f"Site {tap.site!r} does not give one vector for each token. Choose another module.")
        for collect in collectors[tap]:
            collect(tap, value.reshape(len(batch.nodes), -1).to(batch.inputs["input_ids"].device))
        waiting.remove(tap)
        if not waiting:
            raise _Done

    with ExitStack() as stack, attending(model, batch.pack), suppress(_Done):
        for tap in collectors:
            stack.enter_context(hooked(model, tap, partial(read, tap)))
        model(**batch.inputs, use_cache=False)
    for tap in waiting:
        raise Error(f"Module {tap.module!r} did not run, so site {tap.site!r} has no value. Choose another.")


class Rows:
    """Gathers nodes into rows on the device. A shared node may feed many rows, and a pooled row has many nodes."""

    def __init__(
        self, taps: Iterable[Tap], starts: NDArray, stops: NDArray, pooling: str | None = None, skipped: Any = ()
    ) -> None:
        self.taps = list(taps)
        tokens, rows = spans(starts, stops)
        counts = ~np.isin(tokens, skipped)
        self.tokens, self._rows = tokens[counts], rows[counts]
        self._lengths, self._pooling = np.bincount(self._rows, minlength=len(starts)), pooling
        self._values: dict[Tap, Tensor] = {}

    def collector(self, nodes: NDArray, places: NDArray, device: torch.device) -> Collect:
        sources, targets = send(nodes, device), send(self._rows[places], device)

        def collect(tap: Tap, values: Tensor) -> None:
            if tap not in self._values:
                self._values[tap] = self._empty(values)
            out = self._values[tap]
            # In pieces, since a prefix shared by many prompts gives far more pairs than the batch has nodes.
            size = max(len(values), 1024)
            for source, target in zip(sources.split(size), targets.split(size), strict=True):
                picked = values.index_select(0, source)
                if self._pooling == "mean":
                    out.index_add_(0, target, picked.float())
                elif self._pooling == "max":
                    out.scatter_reduce_(0, target[:, None].expand_as(picked), picked, "amax")
                else:
                    out.index_copy_(0, target, picked)

        return collect

    def _empty(self, like: Tensor) -> Tensor:
        shape = (len(self._lengths), like.shape[1])
        if self._pooling == "mean":
            return like.new_zeros(shape, dtype=torch.float32)
        return like.new_full(shape, -torch.inf) if self._pooling == "max" else like.new_empty(shape)

    @torch.inference_mode()
    def finished(self) -> list[Tensor]:
        """Each tap's rows, [rows, width]."""
        found = [self._values.pop(tap) for tap in self.taps]
        for values in found if self._pooling == "mean" else ():
            values /= send(self._lengths, values.device)[:, None]
        return found
