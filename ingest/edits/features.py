"""Edits of a dictionary's features. They change a row by what the features' change adds, so its error term stays."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send
from actdb._util.errors import Error
from actdb.ingest.dictionaries import place
from actdb.ingest.edits.syntax import Edit
from actdb.ingest.models.anatomy import Anatomy, Tap
from actdb.ingest.parsing import parse_indices
from actdb.readouts.encoder import Encoder
from actdb.store.store import Store


@dataclass(frozen=True)
class FeatureEdit:
    encoder: Encoder
    reads: Tap | None  # a transcoder's input. Any other dictionary reads the rows that it changes
    op: str
    features: tuple[int, ...]
    amount: float  # the value to set, or to add

    @classmethod
    def of(cls, edit: Edit) -> "FeatureEdit":
        placed = edit.dictionary
        assert placed
        assert placed.encoder.saved
        features: list[int] = []
        if "features" in edit.settings:
            features = parse_indices(edit.settings["features"], placed.encoder.saved.n_features, "feature")
        amount = edit.number("scale", 1) if edit.op == "steer" else edit.number("value", 0)
        if abs(amount) > float(np.finfo(np.float32).max):
            raise Error(f"{amount:g} is too large for float32. Give a smaller number.")
        return cls(
            placed.encoder, placed.tap if placed.tap != placed.output else None, edit.op, tuple(features), amount
        )

    def applied(self, inputs: Tensor, rows: Tensor, given: Tensor) -> Tensor:
        """The new `rows`, in float32. `given` is a donor's row for each, or for `mean` one row of all features."""
        features, new = send(np.array(self.features, np.int64), rows.device), []
        # A Trainer's autocast would round the features to 16 bits.
        with torch.autocast(rows.device.type, enabled=False):
            for own, old, theirs in self._tiles(inputs, rows, given):
                if self.op == "reconstruct":
                    new.append(self.encoder.rebuilt(own, self.encoder.active(own)))
                else:
                    new.append(old + self.encoder.effect(own, features, self._changes(own, features, theirs)))
        return torch.cat(new)

    def estimates(self, inputs: Tensor, gradients: Tensor, given: Tensor) -> Iterator[Tensor]:
        """What changing each feature alone does, to first order: [rows, features], a tile of rows at a time."""
        features = send(np.array(self.features, np.int64), gradients.device)
        for own, gradient, theirs in self._tiles(inputs, gradients, given):
            yield self._changes(own, features, theirs) * self.encoder.slopes(own, features, gradient)

    def _tiles(self, inputs: Tensor, rows: Tensor, given: Tensor) -> Iterator[list[Tensor]]:
        size = self.encoder.tile_rows(inputs.shape[1], rows.device)
        for tile in zip(*(one.split(size) for one in (inputs, rows, given.expand(len(rows), -1))), strict=True):
            yield [one.to(rows.device).float() for one in tile]

    def _changes(self, inputs: Tensor, features: Tensor, given: Tensor) -> Tensor:
        if self.op == "steer":
            return inputs.new_full((len(inputs), len(features)), self.amount)
        if self.op == "mean":
            return given[:, features] - self._values(inputs, features)
        wanted = self._values(given, features) if self.op in ("patch", "resample") else self.amount
        return wanted - self._values(inputs, features)

    def _values(self, inputs: Tensor, features: Tensor) -> Tensor:
        """[rows, features], of those features alone, which are in order."""
        active, values = self.encoder.active(inputs), inputs.new_zeros(len(inputs), len(features))
        places = torch.searchsorted(features, active.features).clamp(max=len(features) - 1)
        own = active.values * (features[places] == active.features)
        values.view(-1).index_add_(0, active.rows * len(features) + places, own)
        return values


@torch.inference_mode()
def mean_features(encoder: Encoder, batches: Iterable[NDArray]) -> NDArray:
    """Each feature's mean over some rows, with 0 for those in which it is not active."""
    assert encoder.saved
    sums, n_rows = np.zeros(encoder.saved.n_features), 0
    for batch in map(torch.from_numpy, batches):
        for tile in batch.split(encoder.tile_rows(batch.shape[1], batch.device)):
            active = encoder.active(tile)
            sums += np.bincount(active.features.numpy(), active.values.numpy(), len(sums))
        n_rows += len(batch)
    return sums / n_rows


def with_dictionary(store: Store, edit: Edit, anatomy: Anatomy) -> Edit:
    """The edit, with the dictionary that it names in its place."""
    if "dictionary" not in edit.settings:
        return edit
    encoder = Encoder.named(store, edit.settings["dictionary"])
    if not encoder.saved:
        raise Error("Neurons need no dictionary. Write it as: zero:neurons=3.100")
    edit = replace(edit, dictionary=place(encoder, edit.settings, anatomy, "site=resid_post:layers=3"))
    FeatureEdit.of(edit)  # refuses a feature that is not there
    return edit
