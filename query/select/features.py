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
from actdb.store.contents.dictionaries import Dictionary, same_place
from actdb.store.contents.features import StoredSet, stored_sets
from actdb.store.format.records import ArraySpec, FeatureSet, Run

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
    stored: StoredSet | None  # which may lack some of these rows

    @property
    def n_features(self) -> int:
        return self.encoder.n_features(self.spec.width)

    def non_zeros(self, feature: int | None = None) -> Iterator[pa.RecordBatch]:
        """Of all features or of one: `row`, `prompt_id`, `pos`, `feature` and `value`, in no order."""
        session = self.rows.session
        if not self.stored or not _covers(session.current(), self.stored, self.rows):
            return self._computed(feature)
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


def encoded_rows(rows: RowSet, name: str) -> list[EncodedRows]:
    """The arrays of a selection that a dictionary is for."""
    snapshot, encoder = rows.session.current(), Encoder.named(rows.session.scope.store, name)
    found = []
    for side, key in _candidates(rows, name):
        run, spec = side.snapshot.arrays[key]
        if run.id not in snapshot.contents.runs:
            raise Error(f"Run {run.name!r} was removed or replaced since its rows were selected. Select them again.")
        sets = stored_sets(snapshot.contents, run)
        stored = next((one for one in sets if _is_of(one.about, name, spec)), None)
        found.append(EncodedRows(side.only_array(key), key, run, spec, encoder, stored))
    if not found:
        rows.require_rows()
    found.sort(key=lambda one: (one.run.name, one.spec.site, one.spec.layer))
    return _at_its_place(found, encoder.saved) if encoder.saved else found


def _is_of(about: FeatureSet, name: str, spec: ArraySpec) -> bool:
    return (about.dictionary, about.site, about.layer) == (name, spec.site, spec.layer)


def _candidates(rows: RowSet, name: str) -> list[tuple[RowSet, int]]:
    found = [(rows, key) for key in rows.arrays]
    if unkept := rows.unkept:
        arrays = unkept.snapshot.arrays.items()
        keys = [key for key, (run, spec) in arrays if any(_is_of(one, name, spec) for one in run.feature_sets)]
        if keys and unkept.fault:
            raise Error(unkept.fault)
        found += [(unkept, key) for key in keys if key in unkept.arrays]
    return found


def _at_its_place(found: list[EncodedRows], saved: Dictionary) -> list[EncodedRows]:
    """Those where the dictionary was trained, one for each run. Failing that, all of one other place, with a notice."""
    fitting = [one for one in found if one.spec.width == saved.width]
    if not fitting:
        found[0].encoder.set_at(found[0].spec.site, found[0].spec.layer, found[0].spec.width)  # which refuses it
    chosen = [one for one in fitting if saved.lies_at(one.spec.site, one.spec.layer)] or fitting
    if not are_at_one_place(chosen):
        chosen = [one for one in chosen if one.stored] or chosen
    if not are_at_one_place(chosen):
        places = sorted({f"{one.spec.site} {one.spec.layer}" for one in chosen})
        raise Error(
            f"The selection has rows of {listing(places, 4)}, and dictionary {saved.name!r} is for one place, which is "
            "not among them or not known. Select one site and layer."
        )
    if notice := saved.misplaced(chosen[0].spec.site, chosen[0].spec.layer):
        notify(notice)
    # A run may have the same rows twice, as one block's output and the next one's input.
    best = {one.run.id: one for one in sorted(chosen, key=lambda one: (bool(one.stored), one.spec.site == saved.site))}
    return [one for one in chosen if one is best[one.run.id]]


def are_at_one_place(found: list[EncodedRows]) -> bool:
    return all(same_place(one.spec.site, one.spec.layer, found[0].spec.site, found[0].spec.layer) for one in found)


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
