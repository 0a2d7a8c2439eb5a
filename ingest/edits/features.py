"""Edits of a dictionary's features. They change a row by what the features' change adds, so its error term stays."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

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

    def applied(self, inputs: Tensor, rows: Tensor) -> Tensor:
        """The new `rows`, in float32."""
        size = self.encoder.tile_rows(inputs.shape[1], rows.device)
        tiles = zip(inputs.to(rows.device).split(size), rows.split(size), strict=True)
        # A Trainer's autocast would round the features to 16 bits.
        with torch.autocast(rows.device.type, enabled=False):
            return torch.cat([self._tile(own.float(), old.float()) for own, old in tiles])

    def _tile(self, inputs: Tensor, rows: Tensor) -> Tensor:
        if self.op == "reconstruct":
            return self.encoder.rebuilt(inputs, self.encoder.active(inputs))
        features = send(np.array(self.features), rows.device)
        changes = rows.new_full((len(rows), len(features)), self.amount)
        if self.op != "steer":
            active = self.encoder.active(inputs)
            places = torch.searchsorted(features, active.features).clamp(max=len(features) - 1)
            own = active.values * (features[places] == active.features)
            changes.view(-1).index_add_(0, active.rows * len(features) + places, -own)
        return rows + self.encoder.effect(inputs, features, changes)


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
