"""A loaded model, and the fastest way of batching that it has been shown to allow."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from actdb.ingest.anatomy import Anatomy, Tap
from actdb.ingest.capture import Reader, capture
from actdb.ingest.editing import Editor, Placed, prefix_keys
from actdb.ingest.hooks import device_of, first_of, running_instead, with_first
from actdb.ingest.schedule import Batch, NodeIndex, Sequences, joined, packed, padded
from actdb.ingest.shortcuts import Shortcuts
from actdb.store.devices import send
from actdb.store.encodings import NDArray


@dataclass
class Passes:
    model: Any
    anatomy: Anatomy
    shortcuts: Shortcuts
    batch_tokens: int
    longest_packed: float = 0
    may_pad: bool = False

    def run(
        self,
        token_ids: NDArray,
        bounds: NDArray,
        readers: list[Reader],
        edits: list[Placed],
        advance: Callable[[float], None] = lambda share: None,
    ) -> None:
        """Give the readers their tokens. Sequence i is `token_ids[bounds[i] : bounds[i + 1]]`."""
        read = np.concatenate([reader.tokens for reader in readers])
        starts, needed = bounds[:-1], bounds[:-1].copy()
        np.maximum.at(needed, bounds.searchsorted(read, "right") - 1, read + 1)
        keys, device = prefix_keys(token_ids, edits), device_of(self.model)
        short, long = (
            Sequences(token_ids, keys, starts[chosen], bounds[1:][chosen], needed[chosen])
            for chosen in ((needed > starts) & ((np.diff(bounds) <= self.longest_packed) == side) for side in (1, 0))
        )
        schedule = joined(
            packed(short, self.batch_tokens, device),
            padded(long, self.batch_tokens, device, equal_lengths=not self.may_pad),
        )
        editor, index = Editor(self.model, edits, schedule.node_of_token), NodeIndex(schedule.node_of_token, read)
        mlp = self._last_mlp([tap for reader in readers for tap in reader.taps], [edit.tap for edit in edits])

        @contextmanager
        def around(batch: Batch) -> Iterator[None]:
            with ExitStack() as stack:
                stack.enter_context(editor.editing(batch.nodes))
                # A model that can be packed mixes tokens in its attention alone.
                if mlp and batch.pack and 2 * len(nodes := np.unique(index.within(batch.nodes)[0])) < len(batch.nodes):
                    wanted = send(nodes if len(nodes) else np.zeros(1, np.int64), device)
                    stack.enter_context(running_instead(mlp, partial(_on_nodes, mlp.forward, wanted)))
                yield

        with self.shortcuts.taken():
            capture(self.model, schedule, readers, around, advance)

    def _last_mlp(self, read: list[Tap], edited: list[Tap]) -> nn.Module | None:
        """The MLP after which no token is attended to, so that it need run only on those that are read."""
        path = self.anatomy.mlp(max(tap.layer for tap in read))
        if not path or not all(map(self.anatomy.is_ordered, read)):
            return None
        if any(f"{tap.module}.".startswith(f"{path}.") for tap in (*read, *edited)):
            return None
        module: nn.Module = self.model.get_submodule(path)
        return module


def _on_nodes(forward: Callable[..., Any], nodes: Tensor, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or args[0].dim() != 3:
        return forward(*args, **kwargs)
    output = forward(args[0][:, nodes.to(args[0].device)])
    part = first_of(output)
    return with_first(
        output, part.new_zeros(1, args[0].shape[1], part.shape[-1]).index_copy_(1, nodes.to(part.device), part)
    )
