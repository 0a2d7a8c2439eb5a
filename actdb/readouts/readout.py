"""A saved vector or probe, as a function of a tile of rows. The rows may be a NumPy array or a tensor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from actdb._util.errors import Error
from actdb.readouts.pools import Pool
from actdb.store.contents.vectors import SavedVector


@dataclass(frozen=True)
class Readout:
    """Affine layers, with a ReLU between each two. A vector or a linear probe has one.

    The last layer has a line for each score. Under attention it has those for each head in turn, and then a query for
    each head.
    """

    layers: tuple[tuple[Any, Any], ...]  # each one's weights [outputs, inputs] and bias [outputs]
    pool: Pool | None = None

    @classmethod
    def of(cls, saved: SavedVector) -> Self:
        pool = saved.origin.get("pool")
        return cls(saved.layers, Pool.parse(pool) if pool else None)

    @property
    def width(self) -> int:
        return int(self.layers[0][0].shape[1])

    @property
    def n_heads(self) -> int:
        return self.pool.n_heads if self.pool else 0

    @property
    def n_scores(self) -> int:
        n_outputs = len(self.layers[-1][1])
        return n_outputs // self.n_heads - 1 if self.n_heads else n_outputs

    def converted(self, convert: Callable[[Any], Any]) -> Self:
        """With its arrays in another type, or on a device."""
        return replace(self, layers=tuple((convert(weights), convert(bias)) for weights, bias in self.layers))

    def outputs(self, rows: Any) -> Any:
        """The last layer's, [..., outputs], of rows [..., width]."""
        for i, (weights, bias) in enumerate(self.layers):
            rows = (rows.clip(min=0) if i else rows) @ weights.T + bias
        return rows

    def row_scores(self, outputs: Any) -> Any:
        """[..., scores]: what each row would score as an example of its own."""
        if not self.n_heads:
            return outputs
        return outputs[..., : -self.n_heads].reshape(*outputs.shape[:-1], self.n_heads, self.n_scores).sum(-2)


def check_is_linear(saved: SavedVector) -> None:
    """For a use that takes a probe's weights as directions."""
    if saved.later_layers or Readout.of(saved).n_heads:
        raise Error(
            f"Probe {saved.name!r} has {'hidden layers' if saved.later_layers else 'attention heads'}, so it is no "
            "direction. Use a linear probe with another pool, or score rows with decision()."
        )


def trained_at(saved: SavedVector) -> tuple[str | None, int | None]:
    """The site and layer of a probe's training rows. Each is None if it varied among them, or is unknown."""
    # Early releases recorded only the `by` columns.
    known = saved.origin if "site" in saved.origin else saved.origin.get("by", {})
    return known.get("site"), known.get("layer")


def misplaced(saved: SavedVector, site: str, layer: int) -> str | None:
    """The notice to give, if a probe was trained at another site or layer than this."""
    own_site, own_layer = trained_at(saved)
    if own_site in (None, site) and own_layer in (None, layer):
        return None
    own = (own_site or site) + ("" if own_layer is None else f" at layer {own_layer}")
    return (
        f"Probe {saved.name!r} was trained on {own}, and is applied to {site} at layer {layer}. Its scores and its "
        "threshold may mean nothing there."
    )
