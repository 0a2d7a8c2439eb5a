"""Path patching: a head's edit reaches the logits, or some later heads' inputs, and no other head.

While the sender is edited, every other head is held at its unedited output. The MLPs are computed again. What then
reaches the receivers is put into a pass in which nothing else is edited.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.ingest.edits.targets import Target
from actdb.ingest.engines.hf.forward.editing import EditHook
from actdb.ingest.engines.hf.forward.passes import Passes
from actdb.ingest.engines.rows import RowCollector

# Skips the blocks below one for the length of a `with` block, and gives the edits that put back what they computed.
Resume = Callable[[int], AbstractContextManager[list[EditHook]]]


@dataclass(frozen=True)
class Path:
    """For a window that has a copy of its sequences for each sender, of `n_tokens` each."""

    receivers: tuple[Target, ...]  # none for the logits
    token_ids: NDArray
    bounds: NDArray
    n_tokens: int
    common: list[EditHook]
    senders: list[EditHook]

    @property
    def first_sender(self) -> int:
        return min(edit.tap.layer for edit in self.senders)

    @property
    def first_edited(self) -> int:
        """The first layer that `edits` change."""
        return self.receivers[0].tap.layer if self.receivers else self.first_sender

    def edits(self, passes: Passes, tokens: NDArray, resume: Resume = lambda block: nullcontext([])) -> list[EditHook]:
        """What the last pass needs beside the common edits, for these tokens. They must be of whole sequences."""
        last = self.receivers[-1].tap.layer if self.receivers else passes.anatomy.n_layers
        layers = [layer for layer in passes.anatomy.attention_layers if self.first_sender <= layer < last]
        heads = [Target(passes.anatomy.tap("attn_heads", layer)) for layer in layers]
        held = self._recorded(passes, heads, tokens, tokens % self.n_tokens, self.common)
        if not self.receivers:
            return [*held, *self.senders]
        with resume(self.first_sender) as restoring:
            edits = [*self.common, *restoring, *held, *self.senders]
            return self._recorded(passes, list(self.receivers), tokens, tokens, edits)

    def _recorded(
        self, passes: Passes, targets: list[Target], tokens: NDArray, sources: NDArray, edits: list[EditHook]
    ) -> list[EditHook]:
        """Edits that give each of `tokens` what its source has in a pass with these `edits`."""
        if not targets:
            return []
        read, places = np.unique(sources, return_inverse=True)
        rows = RowCollector([target.tap for target in targets], read, read + 1)
        passes.run(self.token_ids, self.bounds, [rows], edits)
        # They split no prefix, since the senders' edits have split all that differ.
        return [
            EditHook(
                target.tap,
                tokens,
                places,
                _reading(values),
                None if target.columns is None else np.array(target.columns),
                splits=False,
            )
            for target, values in zip(targets, rows.finished(), strict=True)
        ]


def _reading(values: Tensor) -> Callable[[NDArray], Tensor]:
    return lambda rows: values[send(rows, values.device)]
