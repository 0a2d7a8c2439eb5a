"""The features of a selection's rows: read where the store has them, and otherwise computed from the vectors."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from actdb._util.devices import choose_device
from actdb._util.errors import Error, listing, notify
from actdb._util.spelling import option
from actdb.query.scan.handles import Handles, common_width
from actdb.query.scan.tiles import gather
from actdb.query.scan.upload import upload_tiles
from actdb.query.select.rowset import RowSet
from actdb.query.sql.feature_views import lines_of
from actdb.query.sql.quoting import parquet
from actdb.query.sql.snapshot import Snapshot
from actdb.readouts.encoder import Encoder
from actdb.store.contents.features import StoredSet, stored_sets
from actdb.store.format.records import ArraySpec, Run

_COLUMNS = ["row", "prompt_id", "pos", "feature", "value"]
_ROWS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class EncodedRows:
    """The selected rows of one array, which need not have been kept."""

    rows: RowSet
    key: int
    run: Run
    spec: ArraySpec
    encoder: Encoder
    stored: StoredSet | None  # if it has the features of all these rows

    @property
    def n_features(self) -> int:
        return self.encoder.n_features(self.spec.width)

    def non_zeros(self, feature: int | None = None) -> Iterator[pa.RecordBatch]:
        """Of all features or of one: `row`, `prompt_id`, `pos`, `feature` and `value`, in no order."""
        if not self.stored:
            return self._computed(feature)
        session = self.rows.session
        only = "" if feature is None else f"WHERE feature = {feature}"
        return session.stream(f"""
            SELECT _row AS "row", prompt_id, pos, feature, value
            FROM ({lines_of(session.current(), [self.stored], "features")})
            JOIN ({self.rows.select(["prompt_id", "pos"])}) ON prompt_id = c0 AND pos = c1 {only}""")

    @torch.inference_mode()
    def _computed(self, feature: int | None) -> Iterator[pa.RecordBatch]:
        device = choose_device("auto")
        size = self.encoder.tile_rows(self.spec.width, device)
        for handles, table in self.rows.in_order(["prompt_id", "pos"], _ROWS_AT_ONCE):
            keys = handles.rows, table["c0"].to_numpy(), table["c1"].to_numpy()
            for start, tile in zip(range(0, len(handles), size), row_tiles(handles, device, size), strict=True):
                active = self.encoder.active(tile.float())
                rows, features, values = (one.cpu().numpy() for one in (active.rows, active.features, active.values))
                kept = (values != 0) & (feature is None or features == feature)
                columns = [*(key[start + rows[kept]] for key in keys), features[kept].astype(np.int32), values[kept]]
                yield pa.record_batch(columns, _COLUMNS)


def row_tiles(handles: Handles, device: torch.device, n_rows: int) -> Iterator[Tensor]:
    """Stored rows on a device, `n_rows` at a time."""
    width = common_width(handles.distinct())
    for start in range(0, len(handles), n_rows):
        own = handles[start : start + n_rows]
        if device.type == "cuda":
            yield torch.cat([tile for _, tile in upload_tiles(own, width, device, n_rows)])
        else:
            yield torch.from_numpy(gather(own, width))


def arrays_to_encode(rows: RowSet, encoder: Encoder) -> list[int]:
    """Of a selection's arrays, those where the dictionary was trained. One place that is another gets a notice."""
    saved, arrays = encoder.saved, rows.arrays
    if not saved:
        return list(arrays)
    places = {key: (spec.site, spec.layer) for key, (_, spec) in arrays.items()}
    exact = [key for key, place in places.items() if place == (saved.site, saved.layer)]
    fitting = [key for key, (_, spec) in arrays.items() if spec.width == saved.width]
    keys = exact or [key for key in fitting if saved.lies_at(*places[key])] or fitting or list(arrays)
    for key in keys:
        encoder.set_at(*places[key], arrays[key][1].width)  # refuses another width
    if len(distinct := sorted({places[key] for key in keys})) > 1:
        raise Error(
            f"The selection has rows of {listing([f'{site} {layer}' for site, layer in distinct], 4)}, and dictionary "
            f"{saved.name!r} is for one place, which is not among them or not known. Select one site and layer."
        )
    if notice := saved.misplaced(*distinct[0]):
        notify(notice)
    return keys


def encoded_rows(rows: RowSet, name: str) -> list[EncodedRows]:
    """Each array of the selection that has features of that name, or can be given them."""
    snapshot, encoder = rows.session.current(), Encoder.named(rows.session.scope.store, name)
    found: list[EncodedRows] = []
    for side in (rows, rows.of_unkept_rows(name)):
        for key, (run, spec) in side.arrays.items():
            for stored in stored_sets(snapshot.contents, run):
                if (stored.about.dictionary, stored.about.site, stored.about.layer) == (name, spec.site, spec.layer):
                    own = side.only_array(key)
                    found.append(
                        EncodedRows(own, key, run, spec, encoder, stored if _covers(snapshot, stored, own) else None)
                    )
    if not found:
        rows.require_rows()
        keys = arrays_to_encode(rows, encoder)
    else:  # other runs' rows of the same place
        places, done = {(one.spec.site, one.spec.layer, one.spec.width) for one in found}, {one.key for one in found}
        keys = [key for key, (_, s) in rows.arrays.items() if (s.site, s.layer, s.width) in places and key not in done]
    found += [EncodedRows(rows.only_array(key), key, *rows.arrays[key], encoder, None) for key in keys]
    return sorted(found, key=lambda one: (one.run.name, one.spec.site, one.spec.layer))


def _covers(snapshot: Snapshot, stored: StoredSet, rows: RowSet) -> bool:
    holders = [holder for holder, _ in stored.holders]
    if not holders[0].attached_to:  # its ingest encoded every row
        return True
    holders = list(filter(snapshot.is_complete, holders))
    n_covered = sum(holder.layout.n_rows for holder in holders)
    if n_covered in (0, stored.run.n_rows):
        return bool(n_covered)
    covered = parquet(snapshot.store.root / f"plans/{holder.plan}/rows.parquet" for holder in holders)
    query = f"FROM ({rows.select(['prompt_id', 'pos'])}) ANTI JOIN {covered} ON prompt_id = c0 AND pos = c1 LIMIT 1"
    return not len(rows.session.fetch(query))


def check_feature(sources: list[EncodedRows], feature: object) -> int:
    n_features = min(one.n_features for one in sources)
    if isinstance(feature, bool) or not hasattr(feature, "__index__") or not 0 <= feature.__index__() < n_features:
        raise Error(f"{option('feature')} cannot be {feature!r}. Give a number from 0 to {n_features - 1:,}.")
    return int(feature.__index__())
