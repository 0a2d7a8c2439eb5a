"""One-pass reductions by group. Groups are taken in waves, as many at a time as the memory budget holds."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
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
    """`bucketed`: the last of `by` only subdivides the groups that the user knows of."""
    check_choice("up_to", up_to, ["covariance"] if other else ["mean", "variance", "covariance"])
    device = None if up_to == "mean" or ray else choose_device(device_name)
    pairs = Pairs.of(rows, other, by) if other else None
    query = f"SELECT * EXCLUDE (alike) FROM {pairs.table}" if pairs else rows.select(by)
    groups = Groups(rows, by, query)
    widths = groups.widths()
    budget = rows.session.memory // 4
    if device and device.type == "cuda":
        import torch

        budget = min(budget, torch.cuda.mem_get_info(device)[0] // 2)

    def size(width: int) -> int:
        second = {"mean": 0, "variance": 3, "covariance": 4 + (pairs.other_width if pairs else width)}[up_to]
        return 2 * Sums.bytes_per_group(width) + 8 * width * second

    if size(max(widths)) > budget:
        raise Error(
            f"The {up_to} of rows {max(widths):,} wide needs a memory budget of {format_bytes(4 * size(max(widths)))}. "
            "Raise it with actdb.open(path, memory=...)."
        )

    def wave(wanted: range, cluster: Any) -> Iterator[Moments]:
        reduction = Reduction(up_to, widths[wanted.start], pairs.other_width if pairs else None, device_name)
        pieces = (
            (handles, batch["_group"].to_numpy() - wanted.start, rows.handles_in(batch, "other") if pairs else None)
            for handles, batch in rows.stream(groups.numbered(query, wanted))
        )
        sums, found = (partial(reduction.on_ray, cluster) if cluster else reduction.here)(pieces, len(wanted))
        groups.check_counts(wanted, sums.counts)
        keys = [groups.key(group) for group in wanted]
        known = [repr(list(key.values())[:-1]) for key in keys] if bucketed else []
        for notice in (sums.pooled(np.unique(known, return_inverse=True)[1]) if known else sums).outlier_notices():
            notify(notice)
        return (replace(moments, key=key) for key, moments in zip(keys, found, strict=True))

    def waves() -> Iterator[Moments]:
        with ExitStack() as stack:
            cluster = stack.enter_context(connected(ray)) if ray else None
            if cluster and device_name == "cuda" and "GPU" not in cluster.cluster_resources():
                raise Error("The Ray cluster has no GPU. Use device='cpu'.")
            for wanted in groups.waves(widths, size, budget // (4 if ray else 1)):
                found = wave(wanted, cluster)
                if wanted.stop == len(groups):
                    stack.close()  # a caller may never ask past the last group
                yield from found

    return waves()
