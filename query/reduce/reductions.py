"""One-pass reductions by group. Groups are reduced as many at a time as the memory budget holds."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from actdb._util.cluster import connected
from actdb._util.devices import choose_device
from actdb._util.errors import Error, check_choice, format_bytes, notify
from actdb.query.reduce.moments import Moments
from actdb.query.reduce.partial import Reduction
from actdb.query.scan.sums import Sums
from actdb.query.select.groups import Groups, Pairs
from actdb.query.select.rowset import RowSet
from actdb.query.sql.errors import how_to_raise_memory

_BUDGET_PARTS = 4  # the groups being reduced may take one part in this many of the memory budget
_RAY_COPIES = 4  # on a cluster, results that wait to be merged take room too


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
    query = f"SELECT * EXCLUDE (alike) FROM {pairs.table}" if pairs else rows.select(by)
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
        pieces = (
            (handles, batch["_group"].to_numpy() - wanted.start, rows.handles_in(batch, "other") if pairs else None)
            for handles, batch in rows.stream(groups.numbered(query, wanted))
        )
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
