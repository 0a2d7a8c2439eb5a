"""One-pass reductions by group. Groups are reduced as many at a time as the memory budget holds."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actdb._util.cluster import connected
from actdb._util.devices import choose_device
from actdb._util.errors import Error, check_choice, format_bytes, notify
from actdb.query.reduce.moments import Moments
from actdb.query.reduce.partial import Reduction
from actdb.query.reduce.tasks import GroupedRows
from actdb.query.scan.sums import Sums
from actdb.query.select.groups import Groups, Pairs
from actdb.query.select.rowset import RowSet
from actdb.query.select.stretches import Stretches, recut
from actdb.query.sql.errors import how_to_raise_memory

_BUDGET_PARTS = 4  # the groups being reduced may take one part in this many of the memory budget
_RAY_COPIES = 4  # on a cluster, results that wait to be merged take room too
_PIECE_ROWS = 1 << 20


def reduce_groups(
    rows: RowSet,
    up_to: str,
    by: list[str],
    other: RowSet | None,
    device_name: str,
    *,
    bucketed: bool = False,
    ray: str | None = None,
) -> Iterator[Moments]:
    """The work behind `Selection.moments`. Mistakes are raised at once, and rows are read as groups are asked for.

    `bucketed` says that the last of `by` is the caller's own subdivision, which notices about outliers should ignore.
    """
    check_choice("up_to", up_to, ["covariance"] if other else ["mean", "variance", "covariance"])
    device = None if up_to == "mean" or ray else choose_device(device_name)
    pairs = Pairs.of(rows, other, by) if other else None
    query = f"SELECT * EXCLUDE (alike), 1 AS _length FROM {pairs.table}" if pairs else rows.select_stretches(by)
    groups = Groups(rows, by, query)
    widths = groups.widths()
    budget = rows.session.memory // _BUDGET_PARTS
    if device and device.type == "cuda":
        import torch

        budget = min(budget, torch.cuda.mem_get_info(device)[0] // 2)

    def group_bytes(width: int) -> int:
        # Second moments take a few float64 vectors, and a covariance one more for each column of its matrix.
        n_vectors = {"mean": 0, "variance": 3, "covariance": 4 + (pairs.other_width if pairs else width)}[up_to]
        return 2 * Sums.bytes_per_group(width) + 8 * width * n_vectors

    largest = group_bytes(max(widths))
    if largest > budget:
        raise Error(
            f"The {up_to} of rows {max(widths):,} wide needs a memory budget of "
            f"{format_bytes(_BUDGET_PARTS * largest)}. Raise it with {how_to_raise_memory()}."
        )

    def reduce_some(wanted: range, cluster: Any) -> Iterator[Moments]:
        reduction = Reduction(up_to, widths[wanted.start], pairs.other_width if pairs else None, device_name)
        lines = rows.session.stream(groups.numbered(query, wanted))
        pieces = (piece for batch in lines for piece in _grouped_rows(rows, batch, wanted.start))
        if cluster:
            sums, found = reduction.run_on_ray(cluster, pieces, len(wanted))
        else:
            sums, found = reduction.run_locally(pieces, len(wanted))
        groups.check_counts(wanted, sums.counts)
        keys = [groups.key(group) for group in wanted]
        if bucketed:
            users_keys = [repr(list(key.values())[:-1]) for key in keys]
            sums = sums.regrouped(np.unique(users_keys, return_inverse=True)[1])
        for notice in sums.outlier_notices():
            notify(notice)
        return (replace(moments, key=key) for key, moments in zip(keys, found, strict=True))

    def reduce_all() -> Iterator[Moments]:
        with ExitStack() as stack:
            cluster = stack.enter_context(connected(ray)) if ray else None
            for wanted in groups.split_by_budget(widths, group_bytes, budget // _RAY_COPIES if ray else budget):
                found = reduce_some(wanted, cluster)
                if wanted.stop == len(groups):
                    stack.close()  # leave the cluster now, since a caller may never ask past the last group
                yield from found

    return reduce_all()


def _grouped_rows(rows: RowSet, lines: pa.RecordBatch, first_group: int) -> Iterator[GroupedRows]:
    """Some of the numbered stretches as rows, with their groups counted from 0."""
    groups = lines["_group"].to_numpy() - first_group
    if not len(lines) or pc.max(lines["_length"]).as_py() == 1:
        partners = rows.handles_in(lines, "other") if "other_row" in lines.schema.names else None
        yield rows.handles_in(lines), groups, partners
        return
    table = pa.table({"array": lines["_array"], "row": lines["_row"], "length": lines["_length"], "group": groups})
    for piece in recut([Stretches(table.sort_by([("array", "ascending"), ("row", "ascending")]))], _PIECE_ROWS):
        yield piece.handles(rows.session.scope.stored_arrays), piece.for_each_row(piece["group"]), None
