"""Encoding rows on the device, and keeping only their features and some sums. Stored rows go this way too."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send, with_float64
from actdb._util.errors import format_bytes
from actdb._util.spelling import option
from actdb.ingest.engines.encode import BadValue
from actdb.ingest.engines.transfer import to_host
from actdb.readouts.encoder import Encoder
from actdb.store.format.feature_tables import BYTES_PER_VALUE, FEATURE_TABLES
from actdb.store.format.records import FeatureSet

# A dictionary is not sparse if its rows have over this share of its features, within these limits.
_DENSE_SHARE, _DENSE_LIMITS = 1 / 4, (300, 1000)
_LEAST_JUDGED_ROWS = 64  # since a first token alone may have thousands


@dataclass
class Featurizer:
    """Makes the lines of one set of features, of a run of `n_planned` rows."""

    encoder: Encoder
    about: FeatureSet
    set_no: int
    n_planned: int
    max_active: int | None
    _n_rows: int = 0
    _n_active: int = 0

    @torch.inference_mode()
    def start(
        self, tiles: Iterable[tuple[Tensor, Tensor | None]], prompts: NDArray, pos: NDArray
    ) -> Callable[[], dict[str, pa.Table]]:
        """Each tile is some rows, and what is to be rebuilt from them if that is known. The result waits for them."""
        lines, by_row, sums, start = [], [], [], 0
        for given, wanted in tiles:
            rows = given.float()
            active = self.encoder.active(rows)
            self._check_sparse(len(rows), len(active.values))
            lines.append((active.rows.int() + start, active.features.int(), active.values))
            target = rows if wanted is None else wanted.float()
            errors = rows.new_full([len(rows)], torch.nan)
            if wanted is not None:
                errors = self._checked_difference(self.encoder.rebuilt(rows, active), target).square().sum(1)
            if self.encoder.saved and self.encoder.saved.center:
                target = target - target.mean(1, keepdim=True)
            precise = with_float64(target).double()
            by_row.append(torch.stack([with_float64(rows.sum(1)), precise.square().sum(1), with_float64(errors)]))
            is_first = pos[start : start + len(rows)] == 0
            sums.append(send(np.stack([~is_first, is_first]).astype(np.float64), precise.device) @ precise)
            start += len(rows)
        arrived = to_host([*map(torch.cat, zip(*lines, strict=True)), torch.cat(by_row, 1), torch.stack(sums).sum(0)])
        return lambda: self._tables(prompts, pos, *arrived())

    def _checked_difference(self, rebuilt: Tensor, target: Tensor) -> Tensor:
        if rebuilt.shape != target.shape:
            raise BadValue(
                f"Dictionary {self.about.dictionary!r} gives rows {rebuilt.shape[1]:,} wide, and its output site is "
                f"{target.shape[1]:,}. Save it with the right {option('output_site')}."
            )
        return rebuilt - target

    def _check_sparse(self, n_rows: int, n_active: int) -> None:
        self._n_rows += n_rows
        self._n_active += n_active
        limit = self.max_active or int(np.clip(_DENSE_SHARE * self.about.n_features, *_DENSE_LIMITS))
        if not self.about.k and self._n_active > limit * max(self._n_rows, _LEAST_JUDGED_ROWS):
            mean, about = self._n_active / self._n_rows, self.about
            raise BadValue(
                f"Dictionary {about.dictionary!r} is not sparse on {about.site} at layer {about.layer}: a row has "
                f"{mean:,.0f} of its {about.n_features:,} features, so {self.n_planned:,} rows would need "
                f"{format_bytes(mean * self.n_planned * BYTES_PER_VALUE)} of disk. Check the layer, the model and "
                f"{option('center')}, or allow it with {option('max_active', int(2 * mean))}."
            )

    def _tables(self, prompts: NDArray, pos: NDArray, *found: NDArray) -> dict[str, pa.Table]:
        rows, features, values, (row_sums, squares, errors), sums = found
        is_bad = ~np.isfinite(row_sums + squares)
        is_bad[rows[~np.isfinite(values)]] = True
        if is_bad.any():
            raise BadValue(
                f"{self.about.dictionary!r} meets NaN or infinity in prompt {prompts[is_bad.argmax()]}. Use "
                f"{option('dtype', 'float32')}, or a weaker edit."
            )
        if not values.all():
            rows, features, values = (column[values != 0] for column in (rows, features, values))
        counts, maxima = np.bincount(features), np.full(self.about.n_features, -np.inf, np.float32)
        np.maximum.at(maxima, features, values)
        fired, n_active = np.flatnonzero(counts), np.bincount(rows, minlength=len(pos))
        groups = [pos != 0, pos == 0]
        totals = ([own[group].sum() for group in groups] for own in (np.ones_like(n_active), n_active, errors, squares))
        columns: dict[str, list[Any]] = {
            "features": [prompts[rows], pos.astype(np.int32)[rows], features, values],
            "feature_stats": [fired, counts[fired], np.bincount(features, values)[fired], maxima[fired]],
            "feature_totals": [[False, True], *totals, list(sums)],
        }
        return {
            name: pa.table([np.full(len(own[0]), self.set_no, np.int16), *own], schema=FEATURE_TABLES[name])
            for name, own in columns.items()
        }
