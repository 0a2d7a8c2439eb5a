"""What each token adds to a saved probe's score, for the examples that score highest."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from actdb._util.errors import Error
from actdb.probes.evaluate import check_fits
from actdb.probes.solvers.bags import Bags
from actdb.probes.solvers.network import Networks
from actdb.query.scan.handles import HANDLE_TYPE, StoredArrays, array_id
from actdb.query.select.examples import ExampleRows
from actdb.query.select.rowset import RowSet
from actdb.query.select.stretches import Stretches
from actdb.readouts.pools import Pool
from actdb.readouts.readout import Readout
from actdb.store.contents.vectors import SavedVector, check_is_probe


@torch.no_grad()
def top_shares(saved: SavedVector, rows: RowSet, limit: int) -> tuple[pa.Table, int]:
    """Each row's `act` and `share`, with its example's `rank` and `score`; and how many examples there are in all.

    Without a pool, a row's share is its own score, and a prompt's score is the highest of those.
    """
    check_is_probe(saved)
    check_fits(saved, rows)
    readout, per = Readout.of(saved), saved.origin.get("per") or ["prompt_id"]
    if readout.n_scores > 1:
        raise Error(f"Probe {saved.name!r} has {readout.n_scores} scores. Colour by one: project(act, NAME)[1]")
    arrays = StoredArrays({array_id(one.values.run, one.values.spec): one for one in rows.stored_arrays})
    examples = ExampleRows.of(Stretches.joined(rows.stretches(per)), [f"c{i}" for i in range(len(per))], arrays)
    bags = Bags.of(examples, torch.device("cpu"), rows.session.memory)
    networks = Networks.of(readout, bags.shift)
    scores = replace(networks, pool=readout.pool or Pool("max")).scores(bags)[:, 0, 0].numpy()
    best = np.argsort(-scores, kind="stable")[:limit]
    # Under the mean, a row's share times their number is its own score.
    shown, lengths, found = replace(networks, pool=readout.pool or Pool("mean")), bags.lengths[best], {}
    for tile, shares in shown.shares(bags.only(best)):
        for i, own in zip(tile.tolist(), shares[:, 0, 0].double().numpy(), strict=True):
            found[i] = own[: lengths[i]] * (1 if readout.pool else lengths[i])
    handles = examples.handles(examples.places(best))
    columns = {
        "act": pa.StructArray.from_arrays([handles.arrays, handles.rows], fields=list(HANDLE_TYPE)),
        "share": np.concatenate([found[i] for i in range(len(best))]),
        "rank": np.arange(len(best)).repeat(lengths),
        "score": scores[best].astype(np.float64).repeat(lengths),
    }
    return pa.table(columns), len(examples)
