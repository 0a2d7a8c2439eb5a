"""Running a schedule through a model, and keeping the rows that were asked for."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actdb.ingest.anatomy import Tap
from actdb.ingest.attention import attending
from actdb.ingest.schedule import Batch, Schedule
from actdb.ingest.work import Work
from actdb.store.encodings import NDArray
from actdb.store.errors import Error


class _Done(Exception):
    """Every tap has been read, so the rest of the forward pass is not needed."""


@torch.inference_mode()
def capture(
    model: nn.Module,
    taps: list[Tap],
    work: Work,
    schedule: Schedule,
    pooling: str | None = None,
    advance: Callable[[float], None] = lambda share: None,
) -> list[Tensor]:
    """Each tap's rows, [rows, width], on the model's device."""
    rows = _Rows(work, schedule, pooling)
    for batch in schedule.batches:
        forward(model, taps, batch, rows.collector(batch))
        advance(batch.nodes.stop / schedule.n_nodes)
    return [rows.finished(tap) for tap in taps]


def forward(model: nn.Module, taps: list[Tap], batch: Batch, collect: Callable[[Tap, Tensor], None]) -> None:
    """Run one batch as far as the last tap, and hand over each tap's values as [nodes, width]."""
    shape = tuple(batch.inputs["input_ids"].shape)
    waiting = set(taps)

    def read(tap: Tap, value: object) -> None:
        if tap not in waiting:
            raise Error(
                f"Module {tap.module!r} runs twice in a pass, so site {tap.site!r} is ambiguous. Choose another."
            )
        if not isinstance(value, Tensor) or tuple(value.shape[:-1]) not in (shape, (len(batch.nodes),)):
            raise Error(f"Site {tap.site!r} does not give one vector for each token. Choose another module.")
        collect(tap, value.reshape(len(batch.nodes), -1))
        waiting.remove(tap)
        if not waiting:
            raise _Done

    with ExitStack() as stack, attending(model, batch.pack), suppress(_Done):
        for tap in taps:
            stack.enter_context(hooked(model, tap, partial(read, tap)))
        model(**batch.inputs, use_cache=False)
    for tap in waiting:
        raise Error(f"Module {tap.module!r} did not run, so site {tap.site!r} has no value. Choose another.")


@contextmanager
def hooked(model: nn.Module, tap: Tap, read: Callable[[Any], None]) -> Iterator[None]:
    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        read(args[0] if args else kwargs.get("hidden_states"))

    def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        read(output[0] if isinstance(output, tuple | list) else output)

    module = model.get_submodule(tap.module)
    with (
        module.register_forward_pre_hook(before, with_kwargs=True)
        if tap.is_input
        else module.register_forward_hook(after)
    ):
        yield


def spans(starts: NDArray, stops: NDArray) -> tuple[NDArray, NDArray]:
    """Every index in the spans, and the span that it lies in."""
    lengths = stops - starts
    owner = np.repeat(np.arange(len(starts)), lengths)
    return np.arange(len(owner)) + (starts - lengths.cumsum() + lengths)[owner], owner


class _Rows:
    """Gathers nodes into rows on the device. A shared node may feed many rows, and a pooled row has many nodes."""

    def __init__(self, work: Work, schedule: Schedule, pooling: str | None) -> None:
        tokens, rows = spans(work.row_starts, work.row_stops)
        nodes = schedule.node_of_token[tokens]
        order = np.argsort(nodes, kind="stable")
        self._nodes, self._rows = nodes[order], rows[order]
        self._work, self._pooling = work, pooling
        self._values: dict[Tap, Tensor] = {}

    def collector(self, batch: Batch) -> Callable[[Tap, Tensor], None]:
        device = batch.inputs["input_ids"].device
        pairs = slice(*self._nodes.searchsorted([batch.nodes.start, batch.nodes.stop]))
        # In pieces, since a prefix shared by many prompts gives far more pairs than the batch has nodes.
        size = max(len(batch.nodes), 1024)
        nodes = torch.as_tensor(self._nodes[pairs] - batch.nodes.start, device=device).split(size)
        rows = torch.as_tensor(self._rows[pairs], device=device).split(size)

        def collect(tap: Tap, values: Tensor) -> None:
            if tap not in self._values:
                self._values[tap] = self._empty(values)
            out = self._values[tap]
            for source, target in zip(nodes, rows, strict=True):
                picked = values.index_select(0, source)
                if self._pooling == "mean":
                    out.index_add_(0, target, picked.float())
                elif self._pooling == "max":
                    out.scatter_reduce_(0, target[:, None].expand_as(picked), picked, "amax")
                else:
                    out.index_copy_(0, target, picked)

        return collect

    def _empty(self, like: Tensor) -> Tensor:
        shape = (self._work.n_rows, like.shape[1])
        if self._pooling == "mean":
            return like.new_zeros(shape, dtype=torch.float32)
        return like.new_full(shape, -torch.inf) if self._pooling == "max" else like.new_empty(shape)

    def finished(self, tap: Tap) -> Tensor:
        values = self._values.pop(tap)
        if self._pooling == "mean":
            values /= torch.as_tensor(self._work.row_stops - self._work.row_starts, device=values.device)[:, None]
        return values
