"""A dictionary as a function of a tile of rows. The same code serves stored rows, an ingest, and edits."""

import re
from dataclasses import dataclass, field
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from actdb._util import onednn
from actdb._util.devices import send
from actdb._util.errors import Error
from actdb.readouts.sparse import Active, above, largest
from actdb.store.contents.dictionaries import NEURONS, Dictionary, load_dictionary, local_weights
from actdb.store.format.records import FeatureSet
from actdb.store.store import Store

_TILE_VALUES = {"cpu": 1 << 22, "gpu": 1 << 27}  # of a tile's features, before all but a few are dropped
_LEAST_TILE_ROWS, _MOST_TILE_ROWS = 128, 1 << 14
_MOST_PACKED_BYTES = 256 << 20
_LAYER_NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Encoder:
    """A saved dictionary, or with none, each row's own `k` largest values. It takes float32 rows on any device.

    It can be sent to another process, and reads its weights where they are first needed.
    """

    name: str
    saved: Dictionary | None
    k: int | None
    store: Store = field(compare=False)
    _weights: dict[torch.device, dict[str, Tensor]] = field(default_factory=dict, compare=False)

    @classmethod
    def named(cls, store: Store, name: str) -> Self:
        if isinstance(name, str) and name.partition(":")[0] == NEURONS:
            match = re.fullmatch(rf"{NEURONS}:([1-9]\d{{0,6}})", name)
            if not match:
                raise Error(f"{name!r} does not say how many values to keep of each row. Write it as: {NEURONS}:64")
            return cls(name, None, int(match[1]), store)
        saved = load_dictionary(store, name)
        return cls(name, saved, saved.k, store)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_weights": {}}

    def n_features(self, width: int) -> int:
        return self.saved.n_features if self.saved else width

    def set_at(self, site: str, layer: int, width: int) -> FeatureSet:
        """Refuses rows that do not fit."""
        if self.saved and width != self.saved.width:
            raise Error(
                f"Dictionary {self.name!r} takes rows {self.saved.width:,} wide, and {site} at layer {layer} is "
                f"{width:,}. Use the model and the site that it was trained on."
            )
        return FeatureSet(
            self.name, self.saved.id if self.saved else None, site, layer, width, self.n_features(width), self.k
        )

    def tile_rows(self, width: int, device: torch.device) -> int:
        n_rows = _TILE_VALUES["cpu" if device.type == "cpu" else "gpu"] // max(width, self.n_features(width))
        return min(max(n_rows, _LEAST_TILE_ROWS), _MOST_TILE_ROWS)

    def weights(self, device: torch.device) -> dict[str, Tensor]:
        """On a CPU they are mapped, and take no memory of their own."""
        assert self.saved
        if device not in self._weights:
            with local_weights(self.store, self.saved) as path:
                loaded = safetensors.torch.load_file(path)
            weights = {name: send(tensor, device) for name, tensor in loaded.items()}
            if device.type == "cpu" and onednn.PAYS and weights["encoder"].nbytes <= _MOST_PACKED_BYTES:
                weights["packed"] = onednn.packed(weights["encoder"], self.tile_rows(self.saved.width, device))
            self._weights[device] = weights
        return self._weights[device]

    def directions(self) -> Tensor:
        """What each feature writes, [features, width]."""
        return self.weights(torch.device("cpu"))["decoder"]

    def active(self, rows: Tensor) -> Active:
        if not self.saved:
            assert self.k
            return largest(rows, self.k, positive=False)
        weights, (inputs, _, _) = self.weights(rows.device), self._normalised(rows)
        if self.saved.subtract_b_dec:
            inputs = inputs - weights["b_dec"]
        if rows.is_cpu and onednn.PAYS:
            values = onednn.linear(inputs, weights.get("packed", weights["encoder"]), weights["b_enc"])
        else:
            values = torch.addmm(weights["b_enc"], inputs, weights["encoder"].T)
        return largest(values, self.k, positive=True) if self.k else above(values, weights["threshold"])

    def rebuilt(self, rows: Tensor, active: Active) -> Tensor:
        """What the features make of these rows; for a transcoder, of its output."""
        if not self.saved:
            return torch.zeros_like(rows).index_put_((active.rows, active.features), active.values)
        weights, (_, means, scales) = self.weights(rows.device), self._normalised(rows)
        starts = torch.searchsorted(active.rows.contiguous(), torch.arange(len(rows), device=rows.device))
        sums = embedding_bag(active.features, weights["decoder"], starts, mode="sum", per_sample_weights=active.values)
        rebuilt = (sums + weights["b_dec"]) * scales + means
        return torch.addmm(rebuilt, rows, weights["skip"].T) if "skip" in weights else rebuilt

    def effect(self, rows: Tensor, features: Tensor, changes: Tensor) -> Tensor:
        """What changing some features by [rows, features] adds to what is rebuilt."""
        return changes @ self.weights(rows.device)["decoder"][features] * self._normalised(rows)[2]

    def slopes(self, rows: Tensor, features: Tensor, gradients: Tensor) -> Tensor:
        """A gradient by what is rebuilt, as one by these features: [rows, features]. They are distinct and in order."""
        decoder = self.weights(rows.device)["decoder"]
        return (
            gradients * self._normalised(rows)[2] @ (decoder if len(features) == len(decoder) else decoder[features]).T
        )

    def _normalised(self, rows: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """The rows as the dictionary takes them, and what its output must be shifted and scaled by."""
        assert self.saved
        means: Tensor | float = 0.0
        if self.saved.center or self.saved.normalize == "layer_norm":
            means = rows.mean(1, keepdim=True)
            rows = rows - means
        if self.saved.normalize == "layer_norm":
            spreads = rows.std(1, keepdim=True)
            return rows / (spreads + _LAYER_NORM_EPSILON), means, spreads
        if self.saved.normalize == "constant_norm_rescale":
            scales = rows.square().mean(1, keepdim=True).sqrt()
            scales = scales.masked_fill(scales == 0, 1)
            return rows / scales, means, scales
        return rows, means, 1.0
