"""Running a schedule through a model, and keeping the rows that were asked for."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from actdb._util.arrays import NDArray
from actdb._util.errors import Error
from actdb.ingest.engines.hf.forward.attention import attending
from actdb.ingest.engines.hf.forward.schedule import Batch, NodeIndex, Schedule
from actdb.ingest.engines.rows import Collect
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.hooks import hooked


class _Done(Exception):
    """Every tap has been read, so the rest of the forward pass is not needed."""


class NotByToken(Error):
    """A tap's value is not one vector for each token."""


class Reader(Protocol):
    """Wants the values of some taps at some tokens."""

    taps: list[Tap]
    tokens: NDArray

    def collector(self, nodes: NDArray, places: NDArray, device: torch.device) -> Collect:
        """For one batch, in which `tokens[places]` are `nodes`, ascending. It is handed [nodes, width]."""


def capture(
    model: nn.Module,
    schedule: Schedule,
    readers: list[Reader],
    around: Callable[[Batch], AbstractContextManager[object]] = lambda batch: nullcontext(),
    advance: Callable[[float], None] = lambda share: None,
    *,
    differentiable: bool = False,
) -> None:
    """Run each batch inside `around(batch)`, and hand each reader its tokens.

    If the passes are to be `differentiable`, `around` can take gradients. Readers get values that have none.
    """
    with torch.inference_mode(not differentiable), torch.set_grad_enabled(differentiable):
        _capture(model, schedule, readers, around, advance)


def _capture(
    model: nn.Module,
    schedule: Schedule,
    readers: list[Reader],
    around: Callable[[Batch], AbstractContextManager[object]],
    advance: Callable[[float], None],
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
    waiting, family = set(collectors), type(model).__name__

    def read(tap: Tap, value: object) -> None:
        if tap not in waiting:
            raise Error(
                f"Module {tap.module!r} runs twice in a pass, so site {tap.site!r} of {family} is ambiguous. "
                "Choose another."
            )
        if not isinstance(value, Tensor) or tuple(value.shape[:-1]) not in (shape, (len(batch.nodes),)):
            raise NotByToken(
                f"Site {tap.site!r} of {family} does not give one vector for each token. "
                "Choose another, such as final_norm or a module path like mlp."
            )
        with torch.no_grad():
            for collect in collectors[tap]:
                collect(tap, value.detach().reshape(len(batch.nodes), -1).to(batch.inputs["input_ids"].device))
        waiting.remove(tap)
        if not waiting:
            raise _Done

    with ExitStack() as stack, attending(model, batch.pack), suppress(_Done):
        for tap in collectors:
            stack.enter_context(hooked(model, tap, partial(read, tap)))
        model(**batch.inputs, use_cache=False)
    if waiting:
        tap = waiting.pop()
        raise Error(
            f"Module {tap.module!r} did not run, so site {tap.site!r} of {family} has no value. Choose another."
        )
