"""Encoding stored rows. Their features go into a run that is attached to theirs, and so resume and verify as any do."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import torch

from actdb._util.arrays import NDArray
from actdb._util.devices import choose_device
from actdb._util.errors import Error
from actdb._util.progress import showing_progress
from actdb._util.scratch import Scratch
from actdb.dictionaries.options import EncodeOptions
from actdb.ingest.engines.outputs.features import Featurizer
from actdb.ingest.external.borrowed_rows import borrow_rows
from actdb.ingest.feature_report import report_features
from actdb.ingest.parsing import share_of
from actdb.ingest.plans.work import SortedFile
from actdb.ingest.summary import IngestSummary, check_space, removed_if_unstorable, summarise
from actdb.query.scan.handles import Handles, array_id
from actdb.query.select.features import EncodedRows, encoded_rows, row_tiles
from actdb.query.select.rowset import RowSet
from actdb.query.sql.quoting import parquet
from actdb.store.contents.dictionaries import same_place
from actdb.store.contents.features import StoredSet, attach, stored_sets
from actdb.store.contents.runs import Draft
from actdb.store.contents.writer import Writer, seal
from actdb.store.format.feature_tables import FEATURE_TABLES
from actdb.store.format.parts import Block
from actdb.store.format.records import Layout, Run, most_part_rows
from actdb.store.local import content_id

_BLOCK_ROWS = 1 << 14


def encode(rows: RowSet, name: str, options: EncodeOptions) -> IngestSummary:
    device = choose_device(options.device)
    summaries = [_ArrayJob(source, device, options).run() for source in encoded_rows(rows, name)]
    total, by_run = reduce(operator.add, summaries), {one.runs[0]: one for one in summaries}
    n_prompts, n_tokens = (sum(getattr(one, count) for one in by_run.values()) for count in ("n_prompts", "n_tokens"))
    return replace(total, runs=tuple(by_run), n_prompts=n_prompts, n_tokens=n_tokens)


class _ArrayJob:
    """Sees to it that the selected rows of one array have their features, and that no row has them twice."""

    def __init__(self, source: EncodedRows, device: torch.device, options: EncodeOptions) -> None:
        self._rows, self._key, self._run, spec = source.rows, source.key, source.run, source.spec
        self._store, self._is_kept = source.rows.session.scope.store, spec in source.run.arrays
        self._encoder, self._device, self._options = source.encoder, device, options
        self._about = source.encoder.set_at(spec.site, spec.layer, spec.width)

    def run(self) -> IngestSummary:
        run, store, contents = self._run, self._store, self._rows.snapshot.contents
        earlier = [holder for holder, _ in self._stored().holders]
        if not earlier and not self._is_kept:
            raise Error(f"Run {run.name!r} kept only features, and no vectors to encode. Ingest its prompts again.")
        missing, to_finish = self._missing_rows(earlier)
        with Scratch() as scratch:
            if missing is None or len(missing):
                to_finish.append(self._begin(borrow_rows(store, run, missing, scratch), earlier))
            total = reduce(operator.add, [self._finish(holder, scratch) for holder in to_finish])
        total = replace(
            total, n_prompts=contents.datasets[run.dataset].n_prompts, n_tokens=contents.plans[run.plan].n_tokens
        )
        return replace(total, runs=(run.name,), n_rows=0, n_arrays=0, features=report_features(store, [self._stored()]))

    def _missing_rows(self, earlier: list[Run]) -> tuple[NDArray | None, list[Run]]:
        """The selected rows that no earlier run is to hold, or None for all rows. And the runs that hold the others."""
        if any(holder.layout.n_rows == self._run.layout.n_rows for holder in earlier):
            return np.empty(0, np.int64), earlier
        is_whole = self._rows.n_rows == self._run.n_rows and not self._rows.relation
        if is_whole and not earlier:
            return None, []
        missing, holders = np.unique(self._rows.read_index().rows), []
        for holder in earlier:
            is_held = np.isin(missing, self._source_rows(holder))
            if is_held.any():
                holders.append(holder)
                missing = missing[~is_held]
        return missing, holders

    def _stored(self) -> StoredSet:
        sets = (one for one in stored_sets(self._store.contents(), self._run) if one.about == self._about)
        return next(sets, StoredSet(self._run, self._about, []))

    def _source_rows(self, holder: Run) -> NDArray:
        """For each row of a run of features, its number in the run of vectors."""
        ours, theirs = (parquet([self._store.root / f"plans/{run.plan}/rows.parquet"]) for run in (self._run, holder))
        query = f'SELECT r."row" FROM {ours} r SEMI JOIN {theirs} t USING (prompt_id, pos) ORDER BY 1'
        return np.asarray(self._rows.session.fetch(query)["row"].to_numpy())

    def _begin(self, draft: Draft, earlier: list[Run]) -> Run:
        about, source = self._about, self._run
        recipe = {"encode": [[about.dictionary, about.dictionary_id, about.site, about.layer]], "rows": draft.plan.id}
        layout = Layout.even(draft.plan.n_rows, self._options.part_tokens or most_part_rows((about,)), ())
        run = Run(
            name=f"{source.name}/{about.dictionary}/{about.site}/{about.layer}",
            checkpoint=source.checkpoint,
            dataset=source.dataset,
            plan=draft.plan.id,
            recipe=recipe,
            layout=layout,
            arrays=(),
            id=content_id([source.id, recipe, layout.rows_per_part]),
            tables=tuple(FEATURE_TABLES),
            feature_sets=(about,),
            attached_to=source.id,
        )
        check_space(self._store, summarise(self._store, run, draft, share_of(self._options.shard, layout.n_parts)))
        return attach(self._store, run, draft, [holder.id for holder in earlier])

    def _finish(self, holder: Run, scratch: Path) -> IngestSummary:
        store, contents = self._store, self._store.contents()
        share = share_of(self._options.shard, holder.layout.n_parts)
        summary = summarise(
            store, holder, Draft(contents.datasets[holder.dataset], contents.plans[holder.plan], scratch), share
        )
        if holder.attached_to:  # and not encoded by its own ingest, which alone can finish it
            committed = store.committed_parts(holder)
            if parts := [part for part in share if part not in committed]:
                with removed_if_unstorable(store, holder):
                    self._write(holder, parts)
            seal(store, holder)
        return replace(summary, n_parts_left=holder.layout.n_parts - len(store.committed_parts(holder)), _ran=True)

    def _write(self, holder: Run, parts: list[int]) -> None:
        layout = holder.layout
        source_rows = None if layout.n_rows == self._run.n_rows else self._source_rows(holder)
        keys = SortedFile(self._store.root / f"plans/{holder.plan}/rows.parquet", ["row", "prompt_id", "pos"])
        featurizer = Featurizer(self._encoder, self._about, 0, layout.n_rows, self._options.max_active)
        total, done = sum(len(layout.rows(part)) for part in parts), 0
        with (
            showing_progress(holder.name, 0, total, self._options.progress, "rows") as update,
            Writer(self._store, holder) as writer,
        ):
            for part in map(layout.rows, parts):
                for start in part[::_BLOCK_ROWS]:
                    rows, prompts, pos = keys.integers(start, min(start + _BLOCK_ROWS, part.stop))
                    tables = featurizer.start(
                        self._tiles(rows if source_rows is None else source_rows[rows]), prompts, pos
                    )
                    writer.write(start, Block.without_vectors(len(rows), tables()))
                    done += len(rows)
                    update(done)

    def _tiles(self, rows: NDArray) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
        def read(key: int) -> Iterator[torch.Tensor]:
            handles = Handles(self._rows.session.scope.stored_arrays, np.full(len(rows), key), rows)
            return row_tiles(handles, self._device, self._encoder.tile_rows(self._about.width, self._device))

        target = self._target()
        if target is None or target == self._key:
            return ((tile, None if target is None else tile) for tile in read(self._key))
        return zip(read(self._key), read(target), strict=True)

    def _target(self) -> int | None:
        """The array that the dictionary rebuilds. A run may lack a transcoder's."""
        saved, layer = self._encoder.saved, self._about.layer
        if not saved or not saved.output_site:
            return self._key
        specs = [spec for spec in self._run.arrays if same_place(spec.site, spec.layer, saved.output_site, layer)]
        return array_id(self._run, specs[0]) if specs else None
