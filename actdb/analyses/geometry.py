"""The shape of a cloud of rows."""

import numpy as np
import torch
from torch import Tensor

from actdb._util.devices import choose_device
from actdb.analyses.options import AnalysisOptions, DimensionOptions
from actdb.analyses.slices import slices, tiles_of
from actdb.probes.options import PER_ARRAY
from actdb.probes.tables import Line
from actdb.query.reduce.reductions import reduce_groups
from actdb.query.select.rowset import RowSet

_BLOCK = 1024
_LEAST_ROWS = 10
# The same prefix, computed in two batches, gives rows that differ by about this share of their length.
_SAME_WITHIN = {"float16": 2e-3, "bfloat16": 1.6e-2, "int8": 1.6e-2}
_SAME_WITHIN_FLOAT32 = 1e-4


def anisotropy(rows: RowSet, options: AnalysisOptions) -> list[Line]:
    lines = []
    for moments in reduce_groups(rows, "covariance", [*PER_ARRAY, *options.by], None, options.device):
        varies = moments.n_rows > 1 and moments.variance.any()
        share = float(moments.pca(1).explained_variance_ratio[0]) if varies else None
        lines.append(moments.key | {"n_rows": moments.n_rows, "anisotropy": share})
    return lines


def dimension(rows: RowSet, options: DimensionOptions) -> list[Line]:
    lines = []
    for group in slices(rows, list(options.by), []):
        drawn = np.sort(np.random.default_rng(options.seed).permutation(len(group.handles))[: options.limit])
        x = torch.cat(list(tiles_of(group.handles[drawn], choose_device(options.device)))).double()
        array = group.stored_array.values
        dtype = "int8" if array.spec.encoding == "int8" else array.run.recipe.get("dtype", "")
        x = _distinct(x, _SAME_WITHIN.get(dtype, _SAME_WITHIN_FLOAT32))
        estimate = _two_nn(x, options.fraction) if len(x) >= _LEAST_ROWS else None
        lines.append(group.key | {"n_rows": len(group.handles), "n_distinct": len(x), "dimension": estimate})
    return lines


def _distinct(x: Tensor, tolerance: float) -> Tensor:
    """Centred, and without each row that repeats an earlier one: a few repeats can double the estimate."""
    limits = tolerance * x.norm(dim=1)
    x = x - x.mean(0)  # cdist subtracts squared norms, which a large mean would make imprecise
    kept = []
    for start in range(0, len(x), _BLOCK):
        block = slice(start, start + _BLOCK)
        near = torch.cdist(x[block], x[: block.stop]) <= limits[block, None]
        kept.append(~near.tril(start - 1).any(1))
    return x[torch.cat(kept)]


def _two_nn(x: Tensor, fraction: float) -> float | None:
    """TwoNN: the ratio r of a row's second nearest distance to its nearest has P(ratio > r) = r^-dimension."""
    # Of the three nearest rows, the first is the row itself.
    nearest = torch.cat([torch.cdist(block, x).topk(3, largest=False).values for block in x.split(_BLOCK)])
    logs = (nearest[:, 2] / nearest[:, 1]).log().sort().values[: int(fraction * len(x))].cpu().numpy()
    tail = -np.log1p(-np.arange(1, len(logs) + 1) / len(x))
    return float(logs @ tail / (logs @ logs)) if logs.any() else None
