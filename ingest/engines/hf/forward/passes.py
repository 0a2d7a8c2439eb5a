"""Running sequences through a loaded model, by whichever fast paths it has been shown to allow."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.ingest.engines.hf.forward.attention import without_cudnn
from actdb.ingest.engines.hf.forward.capture import Reader, capture
from actdb.ingest.engines.hf.forward.editing import EditHook, Editor, prefix_keys
from actdb.ingest.engines.hf.forward.schedule import Batch, NodeIndex, Schedule, Sequences, joined, packed, padded
from actdb.ingest.engines.hf.forward.shortcuts import Shortcuts
from actdb.ingest.models.anatomy import Anatomy, Tap
from actdb.ingest.models.hooks import device_of, first_of, running_instead, with_first

PACKING, FLASH, PADDING = "packing", "flash attention", "padding"


@dataclass(frozen=True)
class Passes:
    """With nothing in `fast`, this is the plain path: the model's own code, on prompts of equal length."""

    model: Any
    anatomy: Anatomy
    shortcuts: Shortcuts
    batch_tokens: int
    fast: frozenset[str] = frozenset()  # the names above, and the kinds of `shortcuts`
    longest_packed: float = 0  # in a sequence up to this long, a token depends on those before it and nothing else
    has_one_stream: bool = True  # whether a block hands on one vector for each token, as Gemma 3n's do not
    differentiable: bool = False

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    def run(
        self,
        token_ids: NDArray,
        bounds: NDArray,
        readers: list[Reader],
        edits: list[EditHook],
        token_types: NDArray | None = None,
    ) -> None:
        """Give the readers their tokens. Sequence i is `token_ids[bounds[i] : bounds[i + 1]]`."""
        self.run_schedule(self.schedule(token_ids, bounds, readers, edits, token_types), readers, edits)

    def schedule(
        self,
        token_ids: NDArray,
        bounds: NDArray,
        readers: list[Reader],
        edits: list[EditHook],
        token_types: NDArray | None = None,
    ) -> Schedule:
        """The passes that these readers need. It touches no device, so another thread may do it ahead."""
        starts, stops, needed = bounds[:-1], bounds[1:], needed_stops(bounds, readers)
        keys = prefix_keys(token_ids, edits)
        # A short sequence may be packed, and cut after its last token that is read. A long one must run whole.
        is_short = stops - starts <= self.longest_packed
        short, long = (
            Sequences(token_ids, keys, starts[chosen], stops[chosen], needed[chosen], token_types)
            for chosen in ((needed > starts) & is_short, (needed > starts) & ~is_short)
        )
        pad = partial(
            padded, batch_tokens=self.batch_tokens, device=self.device, equal_lengths=PADDING not in self.fast
        )
        if PACKING in self.fast:
            first = packed(short, self.batch_tokens, self.device, flash=FLASH in self.fast)
        else:
            first = pad(replace(short, stops=short.needed))
        return joined(first, pad(long)) if len(long.starts) else first

    def run_schedule(
        self,
        schedule: Schedule,
        readers: list[Reader],
        edits: list[EditHook],
        advance: Callable[[float], None] = lambda share: None,
        around: Callable[[Batch], AbstractContextManager[object]] = lambda batch: nullcontext(),
    ) -> None:
        """`advance` is told the share that is done, and `around` is entered for each pass."""
        editor, device = Editor(self.model, edits, schedule.node_of_token), self.device
        index = NodeIndex(schedule.node_of_token, np.concatenate([reader.tokens for reader in readers]))
        edited = [tap for edit in edits for tap in (edit.tap, edit.reads) if tap]
        mlp = self._last_mlp([tap for reader in readers for tap in reader.taps], edited)

        @contextmanager
        def around_batch(batch: Batch) -> Iterator[None]:
            with ExitStack() as stack:
                stack.enter_context(editor.editing(batch.nodes))
                stack.enter_context(around(batch))
                # A model that can be packed mixes tokens in its attention alone, so its last MLP can leave out
                # the nodes that nothing reads.
                if mlp and batch.pack:
                    read = np.unique(index.within(batch.nodes)[0])
                    if 2 * len(read) < len(batch.nodes):
                        # Not every MLP takes an empty input.
                        wanted = send(read if len(read) else np.zeros(1, np.int64), device)
                        stack.enter_context(running_instead(mlp, partial(_on_nodes, mlp.forward, wanted)))
                yield

        with without_cudnn(), self.shortcuts.taken(self.fast):
            capture(self.model, schedule, readers, around_batch, advance, differentiable=self.differentiable)

    def _last_mlp(self, read: list[Tap], edited: list[Tap]) -> nn.Module | None:
        """The MLP after which no token is attended to, so that it need run only on those that are read."""
        path = self.anatomy.mlp(max(tap.layer for tap in read))
        if not path or not all(map(self.anatomy.is_ordered, read)):
            return None
        if any(f"{tap.module}.".startswith(f"{path}.") for tap in (*read, *edited)):
            return None
        module: nn.Module = self.model.get_submodule(path)
        return module


def needed_stops(bounds: NDArray, readers: list[Reader]) -> NDArray:
    """For each sequence, the end of the last token that is read. If none is, the sequence's start."""
    read = np.concatenate([reader.tokens for reader in readers])
    stops = bounds[:-1].copy()
    np.maximum.at(stops, bounds.searchsorted(read, "right") - 1, read + 1)
    return stops


def _on_nodes(forward: Callable[..., Any], nodes: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Run an MLP on these nodes alone, and give zeros for the others."""
    if len(args) != 1 or kwargs or args[0].dim() != 3:
        return forward(*args, **kwargs)
    output = forward(args[0][:, nodes.to(args[0].device)])
    part = first_of(output)
    # Some mixtures give [nodes, width], and the others [1, nodes, width].
    whole = part.new_zeros(*part.shape[:-2], args[0].shape[1], part.shape[-1])
    return with_first(output, whole.index_copy_(-2, nodes.to(part.device), part))
