"""Estimating every edit of a sweep from one forward and one backward pass.

An edit's estimate is (edited value - value) . d score / d value, summed over the tokens that it covers. The passes are
padded and never packed: a node that several prompts shared would get the sum of their gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.spelling import option
from actdb.ingest.engines.encode import BadValue
from actdb.ingest.engines.hf.forward.editing import EditHook
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.hf.forward.schedule import Batch, NodeIndex, Schedule
from actdb.ingest.engines.interface import Variant
from actdb.ingest.engines.memory import running
from actdb.ingest.engines.outputs.logits import Head, Logits
from actdb.ingest.engines.sequences import WindowSequences
from actdb.ingest.engines.transfer import to_host
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.models.hooks import hooked
from actdb.ingest.plans.work import Work
from actdb.store.format.tables import TABLES


@dataclass(frozen=True)
class Objective:
    """Each prompt's main score: the sum of `weights` times its log-probabilities, over its `divisor`."""

    weights: NDArray  # beside the tokens of the window's `Logits`
    divisors: NDArray  # 0 for a prompt that has no such score

    @classmethod
    def of(cls, work: Work, scored: list[str], *, described: bool) -> "Objective":
        """The first completion's score, less the second's if there are two. With none, the mean loss.

        The loss is divided afterwards, since in float16 the gradient of a long prompt's mean would round to 0.
        """
        of_prompts = np.zeros(work.bounds[work.n_owned] if described else 0, np.float32)
        if not scored:
            of_prompts -= 1
            of_prompts[work.bounds[1 : work.n_owned + 1] - 1] = 0  # nothing follows a prompt's last token
            return cls(of_prompts, np.diff(work.bounds)[: work.n_owned] - 1)
        signs = {scored[0]: 1, scored[1]: -1} if len(scored) == 2 else {scored[0]: 1}
        places = np.array([c.place for c in work.completions if c.name in signs], np.int64)
        of_completions = (np.full(len(c.token_ids), signs.get(c.name, 0), np.float32) for c in work.completions)
        has_all = np.bincount(places, minlength=work.n_owned) == len(signs)
        return cls(np.concatenate([of_prompts, *of_completions]), has_all.astype(np.int64))


class Estimator:
    """For one window, which has one copy of its sequences."""

    def __init__(
        self,
        passes: Passes,
        head: Head,
        work: Work,
        sequences: WindowSequences,
        variants: list[Variant],
        logits: Logits,
        objective: Objective,
    ) -> None:
        self._passes, self._head, self._work, self._variants = passes, head, work, variants
        self._logits, self._objective = logits, objective
        self._places = work.prompt_ids.searchsorted(sequences.prompts)  # each token's prompt
        self._edits = [
            (number, EditHook.of(change, sequences, range(1)))
            for number, variant in enumerate(variants)
            for change in variant.own
        ]
        self._sums: list[Tensor] = []  # for each variant, [prompts, units]

    def around(self, schedule: Schedule) -> Callable[[Batch], AbstractContextManager[None]]:
        """What to enter for each of the schedule's passes."""
        with torch.inference_mode(False):
            n_prompts, device = len(self._work.prompt_ids), self._passes.device
            self._sums = [
                torch.zeros(n_prompts, one.n_units, dtype=torch.float32, device=device) for one in self._variants
            ]
        scored = np.flatnonzero(self._objective.weights)
        indexes = [NodeIndex(schedule.node_of_token, edit.tokens) for _, edit in self._edits]
        return partial(
            self._differentiating, scored, NodeIndex(schedule.node_of_token, self._logits.tokens[scored]), indexes
        )

    @contextmanager
    def _differentiating(
        self, scored: NDArray, scored_index: NodeIndex, indexes: list[NodeIndex], batch: Batch
    ) -> Iterator[None]:
        held: dict[Tap, Tensor] = {}

        def hold(tap: Tap, value: Tensor) -> Tensor:
            # A copy, so that its gradient is that of what goes on from here, and not of the stream that it came from.
            held[tap] = value.clone().requires_grad_()
            return held[tap]

        model, taps = self._passes.model, [tap for _, edit in self._edits for tap in (edit.tap, edit.reads) if tap]
        with running(model, "give gradients", f"Use {option('method', 'exact')}."), ExitStack() as stack:
            for tap in dict.fromkeys([*taps, self._head.tap]):
                stack.enter_context(hooked(model, tap, partial(hold, tap)))
            yield
            nodes, places = scored_index.within(batch.nodes)
            if not len(nodes):
                return
            states, edited = held[self._head.tap], list(dict.fromkeys(edit.tap for _, edit in self._edits))
            first = self._by_states(states.reshape(len(batch.nodes), -1), nodes, scored[places]).view_as(states)
            found = torch.autograd.grad(states, [held[tap] for tap in edited], first, materialize_grads=True)

        def flat(values: Tensor) -> Tensor:
            return values.detach().reshape(len(batch.nodes), -1).to(self._passes.device)

        values, gradients = (
            {tap: flat(one) for tap, one in held.items()},
            dict(zip(edited, map(flat, found), strict=True)),
        )
        with torch.no_grad():
            for (number, edit), index in zip(self._edits, indexes, strict=True):
                self._add(self._sums[number], edit, *index.within(batch.nodes), values, gradients[edit.tap])

    @torch.no_grad()
    def _by_states(self, states: Tensor, nodes: NDArray, places: NDArray) -> Tensor:
        """The gradient by what the head reads. As in the scores, only a slice of the logits is held at a time."""
        gradient, (distinct, inverse) = torch.zeros_like(states), np.unique(nodes, return_inverse=True)
        size = self._head.n_rows_at_once
        for start in range(0, len(distinct), size):
            pairs = slice(*inverse.searchsorted([start, start + size]))
            columns = (
                inverse[pairs] - start,
                self._logits.targets[places[pairs]],
                self._objective.weights[places[pairs]],
            )
            own, *given = (send(one, states.device) for one in (distinct[start : start + size], *columns))
            gradient[own] = self._head.gradient(states[own], *given).to(gradient.dtype)
        return gradient

    def _add(
        self, sums: Tensor, edit: EditHook, nodes: NDArray, places: NDArray, values: dict[Tap, Tensor], gradient: Tensor
    ) -> None:
        if not len(nodes):
            return
        rows, prompts = send(nodes, sums.device), send(self._places[edit.tokens[places]], sums.device)
        old, donor_rows = values[edit.reads or edit.tap].index_select(0, rows).float(), edit.donor_rows[places]
        gradient = gradient.index_select(0, rows)
        if edit.features:
            tiles = edit.features.estimates(old, gradient, send(edit.values(donor_rows), sums.device))
        else:
            new = old.clone()
            edit.apply(new, np.arange(len(nodes)), donor_rows, {})
            tiles = iter([new.sub_(old).mul_(gradient)])
        start = 0
        for tile in tiles:
            sums.index_add_(0, prompts[start : start + len(tile)], tile.view(len(tile), sums.shape[1], -1).sum(2))
            start += len(tile)

    def start_table(self) -> Callable[[], pa.Table]:
        """Once the passes have run. The result waits for the device."""
        arrived = to_host([torch.cat(self._sums, 1)]) if self._sums else None
        places = np.flatnonzero(self._objective.divisors)
        if not arrived or not len(places):
            return lambda: TABLES["estimates"].empty_table()

        def finish() -> pa.Table:
            found = arrived()[0][places] / self._objective.divisors[places, None].astype(np.float32)
            prompts = self._work.prompt_ids[places]
            if not np.isfinite(found).all():
                raise BadValue(
                    f"The gradient of prompt {prompts[np.isfinite(found).all(1).argmin()]} holds NaN or infinity. "
                    f"Use {option('dtype', 'float32')}."
                )
            sizes = np.tile([one.n_units for one in self._variants], len(places))
            lists = pa.ListArray.from_arrays(np.append(0, sizes.cumsum()).astype(np.int32), found.ravel())
            numbers = np.tile(np.arange(len(self._variants)), len(places))
            return pa.table([numbers, prompts.repeat(len(self._variants)), lists], schema=TABLES["estimates"])

        return finish
