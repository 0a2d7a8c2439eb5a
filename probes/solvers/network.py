"""Many small networks side by side, so that one product with a tile of rows serves them all."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb.probes.solvers.bags import Bags
from actdb.probes.solvers.examples import Piece
from actdb.probes.solvers.problem import decide
from actdb.readouts.pooling import like_lengths, shares, side_by_side
from actdb.readouts.pools import Pool
from actdb.readouts.readout import Readout

Layers = list[tuple[Tensor, Tensor]]  # each one's weights [networks, outputs, inputs] and bias [networks, outputs]


@dataclass(frozen=True)
class Networks:
    """They take rows less the shift. Without a pool, each example is one row."""

    layers: Layers
    pool: Pool | None

    @classmethod
    def of(cls, readout: Readout, shift: Tensor) -> Self:
        (weights, bias), *later = readout.layers
        layers = [(weights, bias + weights @ shift.double().cpu().numpy()), *later]

        def sent(values: NDArray) -> Tensor:
            return send(values[None].astype(np.float32), shift.device)

        return cls([(sent(weights), sent(bias)) for weights, bias in layers], readout.pool)

    def shares(self, bags: Bags, *, soft: bool = False) -> Iterator[tuple[NDArray, Tensor]]:
        """For a tile at a time: its examples, and what their rows add, [examples, networks, scores, rows]."""
        n_rows = bags.tile_rows(self.layers[0][1].numel())
        for examples in like_lengths(bags.lengths, n_rows):
            own = bags.only(examples)
            tiles = [places for places, _ in own.tiles(n_rows)]
            if len(tiles) == 1:
                outputs = self._outputs(bags, tiles[0])
            else:  # one long example, whose rows the gradient reads again so that they need not be kept
                settings: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
                outputs = torch.cat([checkpoint(self._outputs, bags, places, **settings) for places in tiles])
            if self.pool:
                yield examples, shares(self.pool, *side_by_side(outputs, own.lengths), soft=soft)
            else:
                yield examples, outputs[..., None]

    def _outputs(self, bags: Bags, places: NDArray) -> Tensor:
        """[rows, networks, outputs]."""
        (weights, bias), *later = self.layers
        values = torch.addmm(bias.flatten(), bags.read(places), weights.flatten(0, 1).T)
        values = values.view(-1, *bias.shape).transpose(0, 1)
        for weights, bias in later:
            values = torch.baddbmm(bias[:, None], values.relu(), weights.mT)
        return values.transpose(0, 1)

    @torch.no_grad()
    def scores(self, bags: Bags) -> Tensor:
        """[examples, networks, scores]."""
        tiles, found = zip(*((examples, own.sum(-1)) for examples, own in self.shares(bags)), strict=True)
        return torch.cat(found).index_select(0, send(np.concatenate(tiles).argsort(), bags.shift.device))


@dataclass(frozen=True)
class NetworkPredictor:
    """A fitted MLP, or a probe whose pool is not linear. Its readout takes raw rows."""

    readout: Readout
    converged: bool = True

    def predict(self, piece: Piece, rows: NDArray) -> tuple[NDArray, NDArray]:
        bags = bags_of(piece).only(rows)
        scores = Networks.of(self.readout, bags.shift).scores(bags)[:, 0]
        return decide(scores.double().cpu().numpy())


def bags_of(piece: Piece) -> Bags:
    if isinstance(piece.source, Bags):
        return piece.source.only(piece.stretches.row_numbers())
    return Bags.of_single_rows(piece.features)
