"""Applying saved probes, vectors and dictionaries to a window's rows on the device, and keeping only their numbers."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb._util.devices import send, with_float64
from actdb._util.spelling import option
from actdb.ingest.engines.encode import BadValue
from actdb.ingest.engines.interface import Setup
from actdb.ingest.engines.outputs.features import Featurizer
from actdb.ingest.engines.transfer import to_host
from actdb.ingest.measures import Measure
from actdb.ingest.models.anatomy import Tap
from actdb.ingest.plans.work import Work
from actdb.readouts.pooling import pooled
from actdb.readouts.readout import Readout
from actdb.store.format.tables import TABLES

_ROWS_AT_ONCE = 1 << 14  # that are widened to float32


class Measurer:
    """For one run. An engine reads `taps` at the work's `measured` rows, and hands those to `start`."""

    def __init__(self, setup: Setup, widths: dict[Tap, int]) -> None:
        self.taps, self._measures = setup.measured_taps, setup.measures
        self._readouts: list[Readout] = []  # on the device, once that is known
        for measure in self._measures:
            measure.check_width(widths[measure.tap])
        self._featurizers = [
            (placed, Featurizer(placed.encoder, placed.feature_set(widths), i, setup.n_rows, setup.options.max_active))
            for i, placed in enumerate(setup.encoders)
        ]

    @torch.inference_mode()
    def start(self, work: Work, rows: list[Tensor], edit: str | None) -> Callable[[], dict[str, pa.Table]]:
        """Queue the work on the device. The result waits for it."""
        assert work.measured is not None
        _, stops, turns = work.measured
        places = work.bounds.searchsorted(stops - 1, "right") - 1
        prompts, pos = work.prompt_ids[places], stops - 1 - work.bounds[places]
        waiting = [self._start_measures(rows, prompts, pos, turns, edit)] if self._measures else []
        for placed, featurizer in self._featurizers:
            inputs, outputs = (rows[self.taps.index(tap)] for tap in (placed.tap, placed.output))
            size = placed.encoder.tile_rows(inputs.shape[1], inputs.device)
            waiting.append(featurizer.start(zip(inputs.split(size), outputs.split(size), strict=True), prompts, pos))

        def finish() -> dict[str, pa.Table]:
            pieces = defaultdict(list)
            for arrived in waiting:
                for name, table in arrived().items():
                    pieces[name].append(table)
            return {name: pa.concat_tables(tables) for name, tables in pieces.items()}

        return finish

    def _start_measures(
        self, rows: list[Tensor], prompts: NDArray, pos: NDArray, turns: NDArray, edit: str | None
    ) -> Callable[[], dict[str, pa.Table]]:
        opens = np.diff(prompts, prepend=-1) != 0
        on_device = partial(_on_device, rows[0].device)
        self._readouts = self._readouts or [measure.readout.converted(on_device) for measure in self._measures]
        values, examples = [], []
        for measure, readout in zip(self._measures, self._readouts, strict=True):
            tiles = rows[self.taps.index(measure.tap)].split(_ROWS_AT_ONCE)
            outputs = with_float64(torch.cat([readout.outputs(tile.float()) for tile in tiles]))
            values.append(readout.row_scores(outputs))
            if readout.pool:
                firsts = np.flatnonzero(opens | (np.diff(turns, prepend=-1) != 0) if measure.per_reply else opens)
                examples.append((measure, firsts, pooled(readout.pool, outputs, np.diff(firsts, append=len(pos)))))
        arrived = to_host([*values, *(scores for _, _, scores in examples)])

        def finish() -> dict[str, pa.Table]:
            found, lines = iter(arrived()), []
            for measure in self._measures:
                lines.append(_lines("measures", measure, edit, next(found), prompt_id=prompts, pos=pos))
            tables = {"measures": pa.concat_tables(lines)}
            lines = []
            for measure, firsts, _ in examples:
                own_turns = turns[firsts] if measure.per_reply else np.full(len(firsts), -1)
                lines.append(
                    _lines("pooled_scores", measure, edit, next(found), prompt_id=prompts[firsts], turn=own_turns)
                )
            return tables | ({"pooled_scores": pa.concat_tables(lines)} if lines else {})

        return finish


def _on_device(device: torch.device, values: NDArray) -> Tensor:
    return send(values.astype(np.float32), device)


def _lines(table: str, measure: Measure, edit: str | None, values: NDArray, **keys: NDArray) -> pa.Table:
    """A line for each of `values`, which are [rows or examples, scores]. A key of -1 is NULL."""
    if not np.isfinite(values).all():
        prompt = keys["prompt_id"][np.isfinite(values).all(axis=1).argmin()]
        raise BadValue(
            f"{measure.name!r} gives NaN or infinity in prompt {prompt}. Use {option('dtype', 'float32')}, or a weaker "
            "edit."
        )
    schema, flat = TABLES[table], values.ravel()
    alike = {"edit": edit, "site": measure.tap.site, "layer": measure.tap.layer, "name": measure.name}
    columns = {name: pa.repeat(pa.scalar(value, schema.field(name).type), len(flat)) for name, value in alike.items()}
    for name, numbers in keys.items():
        columns[name] = pa.array(numbers, schema.field(name).type, mask=numbers < 0).take(
            np.arange(len(flat)) // values.shape[1]
        )
    columns["detail"] = pa.array(measure.details, pa.string()).take(np.arange(len(flat)) % values.shape[1])
    columns["value"] = columns["score"] = flat
    columns["flagged"] = (
        pa.nulls(len(flat), pa.bool_()) if measure.threshold is None else flat > np.float64(measure.threshold)
    )
    return pa.table([columns[name] for name in schema.names], schema=schema)
