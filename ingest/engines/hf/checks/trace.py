"""Holding a fast pass to a plain one, module by module.

Rounding grows from layer to layer, until in 16 bits the last rows of two sound passes may differ by half. So the
two are not compared at the end. The plain pass records what enters and leaves each module. The fast pass is
compared with that at every module, and then goes on from the plain value. Each comparison sees the rounding of one
step alone, however deep or ill-conditioned the model is.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.ingest.engines.hf.forward.schedule import Batch
from actdb.ingest.engines.precision import row_errors
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.hooks import hooked


class Step(NamedTuple):
    module: str
    is_input: bool
    call: int  # a module may run several times in a pass

    def __str__(self) -> str:
        return f"the {'input' if self.is_input else 'output'} of {self.module}"


class Trace:
    """The value of each step at some tokens, from a plain pass."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._values: dict[Step, Tensor] = {}

    @contextmanager
    def recording(self, batch: Batch) -> Iterator[None]:
        """Around a pass whose nodes are the tokens, in order."""

        def record(step: Step, rows: Tensor) -> None:
            self._values[step] = rows.clone()

        with _visiting(self._model, batch, record):
            yield

    def follower(self, nodes: NDArray) -> "Follower":
        """For passes in which token i is the node `nodes[i]`."""
        return Follower(self._model, self._values, nodes)


class Follower:
    """Keeps other passes on the recorded values, and notes how far each step strayed from them."""

    def __init__(self, model: nn.Module, values: dict[Step, Tensor], nodes: NDArray) -> None:
        self._model, self._values, self._nodes = model, values, nodes
        self._found: dict[Step, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    @contextmanager
    def following(self, batch: Batch) -> Iterator[None]:
        inside = (self._nodes >= batch.nodes.start) & (self._nodes < batch.nodes.stop)
        device = batch.inputs["input_ids"].device
        tokens, nodes = send(inside.nonzero()[0], device), send(self._nodes[inside] - batch.nodes.start, device)

        def follow(step: Step, rows: Tensor) -> Tensor | None:
            recorded = self._values.get(step)
            if recorded is None or recorded.shape[1] != rows.shape[1]:
                return None
            own_tokens, own_nodes = tokens.to(rows.device), nodes.to(rows.device)
            self._found[step].append((own_tokens, rows.index_select(0, own_nodes)))
            return rows.index_copy(0, own_nodes, recorded.index_select(0, own_tokens).to(rows.dtype))

        with _visiting(self._model, batch, follow):
            yield

    def errors(self) -> dict[Step, NDArray]:
        """Each token's relative error at each step, in the order that the steps ran."""
        errors = []
        for step, pieces in self._found.items():
            found = self._values[step].clone()
            for tokens, rows in pieces:
                found.index_copy_(0, tokens, rows.to(found.dtype))
            errors.append(row_errors(found, self._values[step]))
        if not errors:
            return {}
        on_host = torch.stack([own.to(errors[0].device) for own in errors]).cpu().numpy()
        return dict(zip(self._found, on_host, strict=True))


@contextmanager
def _visiting(model: nn.Module, batch: Batch, visit: Callable[[Step, Tensor], Tensor | None]) -> Iterator[None]:
    """Show `visit` each step's value as [nodes, width], if it has a row for each node. It may return a new one."""
    shape, calls = batch.inputs["input_ids"].shape, Counter[Tap]()

    def visit_rows(tap: Tap, value: Any) -> Tensor | None:
        calls[tap] += 1
        if not isinstance(value, Tensor) or not value.is_floating_point():
            return None
        if value.shape[:-1] != (len(batch.nodes),) and (value.dim() < 3 or value.shape[:2] != shape):
            return None
        new = visit(Step(tap.module, tap.is_input, calls[tap]), value.reshape(len(batch.nodes), -1))
        return None if new is None else new.view(value.shape)

    with ExitStack() as stack:
        for name, _ in model.named_modules():
            # Experts get their tokens in an order of their own, and the whole model's output is not a tensor.
            if name and "experts" not in name:
                for tap in (Tap(name, 0, name, True, None), Tap(name, 0, name, False, None)):
                    stack.enter_context(hooked(model, tap, partial(visit_rows, tap)))
        yield
