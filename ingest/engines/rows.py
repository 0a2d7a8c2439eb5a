"""Picking and pooling a run's rows out of a model's activations, on the device. Both engines do it this way."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray, expand_ranges
from actdb._util.devices import send
from actdb.ingest.models.anatomy import Tap

# Is handed a tap's activations in one forward pass, as [computed tokens, width].
Collect = Callable[[Tap, Tensor], None]


class RowCollector:
    """Gathers nodes into rows on the device. A shared node may feed many rows, and a pooled row has many nodes."""

    def __init__(
        self, taps: Iterable[Tap], starts: NDArray, stops: NDArray, pooling: str | None = None, skipped: Any = ()
    ) -> None:
        """Row i is read from the tokens from `starts[i]` up to `stops[i]`, less those in `skipped`."""
        self.taps = list(taps)
        tokens, rows = expand_ranges(starts, stops)
        kept = ~np.isin(tokens, skipped)
        self.tokens, self._rows = tokens[kept], rows[kept]
        self._lengths, self._pooling = np.bincount(self._rows, minlength=len(starts)), pooling
        self._values: dict[Tap, Tensor] = {}

    def collector(self, nodes: NDArray, places: NDArray, device: torch.device) -> Collect:
        """For one pass, in which `self.tokens[places]` are computed as `nodes`."""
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
        if self._pooling == "mean":
            for values in found:
                values /= send(self._lengths, values.device)[:, None]
        return found
