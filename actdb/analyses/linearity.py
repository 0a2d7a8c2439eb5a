"""How nearly each layer is a linear function of the one before, from one pass over both.

Regressing y on x and regressing y - x on x leave the same residuals, so one fit gives both forms of the score.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from actdb._util.devices import choose_device
from actdb._util.errors import Error, notify
from actdb.analyses.options import AnalysisOptions, TokenOptions
from actdb.analyses.per_token import TokenValues, summarise, token_columns
from actdb.analyses.slices import Slice, slices, tiles_of
from actdb.probes.options import unit_expression
from actdb.probes.tables import Line
from actdb.query.reduce.products import add_upper_product, mirror_upper
from actdb.query.scan.handles import Handles, array_id
from actdb.query.select.rowset import RowSet

_HELD_OUT = 5  # one prompt in this many
_NOTICED_CHANCE = 0.1  # a score that overfitting may have raised by more than this gets a notice
_LEAST_VARIANCE = 1e-12  # of a direction that is fitted, as a share of the largest one's
_ROWS_FOR_SHIFT = 256


@dataclass
class _PairSums:
    """Sums over rows of x and of the update u = y - x, and of their products, in float64.

    Each is less a fixed shift near its mean, since centring the products afterwards would cancel most digits.
    """

    n: Tensor
    x: Tensor
    u: Tensor
    xx: Tensor
    xu: Tensor
    uu: Tensor

    def __add__(self, other: "_PairSums") -> "_PairSums":
        return _PairSums(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def about(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The three sums of products, with these subtracted from every row."""
        xx = self.xx - self.x.outer(x) - x.outer(self.x) + self.n * x.outer(x)
        xu = self.xu - self.x.outer(u) - x.outer(self.u) + self.n * x.outer(u)
        return xx, xu, self.uu - 2 * self.u @ u + self.n * u @ u


class _Fit:
    """The least-squares map from x to u, about their means, which are `x` and `u`."""

    def __init__(self, sums: _PairSums) -> None:
        self.x, self.u = sums.x / sums.n, sums.u / sums.n
        xx, xu, _ = sums.about(self.x, self.u)
        scale = torch.where(xx.diagonal() > 0, xx.diagonal().rsqrt(), 0)
        values, vectors = torch.linalg.eigh(xx * scale.outer(scale))
        kept = values > _LEAST_VARIANCE * values[-1]
        basis = scale[:, None] * vectors[:, kept]
        self.rank = int(kept.sum())
        self.map = basis @ (basis.T @ xu / values[kept, None])

    def sizes(self, sums: _PairSums) -> tuple[float, float, float]:
        """The squared sizes of what the map misses, of y, and of the update."""
        xx, xu, uu = sums.about(self.x, self.u)
        missed = uu - ((2 * xu - xx @ self.map) * self.map).sum()
        return max(float(missed), 0), float(uu + 2 * xu.trace() + xx.trace()), float(uu)


class _Pair:
    """A slice's rows, and the same tokens' rows in the nearest lower layer that the run kept."""

    def __init__(self, upper: Slice, layer: int, device: torch.device) -> None:
        array = upper.stored_array.values
        self.upper, self.layer, self._device = upper, layer, device
        self._width = array.spec.width
        self._below = array_id(array.run, replace(array.spec, layer=layer))
        x, u = next(self._raw(upper.handles[:_ROWS_FOR_SHIFT]))
        self._shifts = x.mean(0), u.mean(0)

    def _raw(self, handles: Handles) -> Iterator[tuple[Tensor, Tensor]]:
        below = replace(handles, arrays=np.full(len(handles), self._below))
        for x, y in zip(tiles_of(below, self._device), tiles_of(handles, self._device), strict=True):
            x = x.double()
            yield x, y.double().sub_(x)

    def tiles(self, handles: Handles) -> Iterator[tuple[Tensor, Tensor]]:
        return ((x.sub_(self._shifts[0]), u.sub_(self._shifts[1])) for x, u in self._raw(handles))

    def sums(self, handles: Handles) -> _PairSums:
        zeros, width = self._shifts[0].new_zeros, self._width
        sums = _PairSums(
            zeros(()) + len(handles), zeros(width), zeros(width), zeros(width, width), zeros(width, width), zeros(())
        )
        for x, u in self.tiles(handles):
            sums.x += x.sum(0)
            sums.u += u.sum(0)
            add_upper_product(sums.xx, x)
            sums.xu.addmm_(x.T, u)
            sums.uu += u.view(-1) @ u.view(-1)
        mirror_upper(sums.xx)
        return sums


def _pairs(rows: RowSet, by: list[str], columns: list[str], device: str) -> Iterator[_Pair]:
    found = False
    for upper in slices(rows, by, columns):
        spec = upper.stored_array.values.spec
        alike = (
            other
            for other in upper.stored_array.values.run.arrays
            if (other.site, other.width) == (spec.site, spec.width)
        )
        if lower := [other.layer for other in alike if other.layer < spec.layer]:
            found = True
            yield _Pair(upper, max(lower), choose_device(device))
    if not found:
        raise Error("Linearity needs a lower layer of the same run and site, and these rows have none. Keep two.")


def _score(missed: float, total: float) -> float | None:
    return 1 - missed / total if total > 0 else None


def linearity(rows: RowSet, options: AnalysisOptions) -> list[Line]:
    lines: list[Line] = []
    for pair in _pairs(rows, list(options.by), [unit_expression(None, rows.columns)], options.device):
        held = pair.upper.columns[0].to_numpy() % _HELD_OUT == 0
        train, test = (pair.sums(pair.upper.handles[side]) for side in (~held, held))
        fit = _Fit(whole := train + test)
        missed, size, update = fit.sizes(whole)
        on_held_out = _Fit(train).sizes(test) if train.n and test.n else (0, 0, 0)
        scores = {
            "linearity": _score(missed, size),
            "update_linearity": _score(missed, update),
            "held_out": _score(on_held_out[0], on_held_out[1]),
            "update_held_out": _score(on_held_out[0], on_held_out[2]),
            "chance": fit.rank / max(len(held) - 1, 1),
        }
        lines.append(pair.upper.key | {"from_layer": pair.layer, "n_rows": len(held)} | scores)
    if gaps := [line for line in lines if (line["linearity"] or 0) - (line["held_out"] or np.inf) > _NOTICED_CHANCE]:
        notify(
            f"Layer {gaps[0]['layer']} scores {gaps[0]['linearity']:.2f}, but {gaps[0]['held_out']:.2f} on other "
            "prompts: the fit has too few rows for their width, repeats aside. Read held_out, or select more rows."
        )
    else:
        _notify_of_chance(max(line["chance"] for line in lines), "Read held_out, or select")
    return lines


def nonlinearity(rows: RowSet, options: TokenOptions) -> list[Line]:
    chances = []

    def found() -> Iterator[TokenValues]:
        for pair in _pairs(rows, [], token_columns(options), options.device):
            fit = _Fit(sums := pair.sums(pair.upper.handles))
            chances.append(fit.rank / max(float(sums.n) - 1, 1))
            misses = [(x.sub_(fit.x) @ fit.map - u + fit.u).norm(dim=1) for x, u in pair.tiles(pair.upper.handles)]
            values = torch.cat(misses) / max(fit.sizes(sums)[1], 0) ** 0.5
            yield TokenValues(pair.upper.key, pair.upper.columns, {"": values.cpu().numpy()})

    lines = summarise(rows, found(), "nonlinearity", options)
    _notify_of_chance(max(chances), "Select")
    return lines


def _notify_of_chance(chance: float, remedy: str) -> None:
    if chance > _NOTICED_CHANCE:
        notify(
            f"With so few rows for their width, unrelated layers would score up to {chance:.2f}. {remedy} more rows."
        )
