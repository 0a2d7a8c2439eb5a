"""Reducing a stream of rows to moments: in this process, or in pieces on a Ray cluster, which are then merged."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.cluster import node_resources
from actdb._util.devices import choose_device
from actdb._util.errors import Error
from actdb._util.spelling import option
from actdb.query.reduce.moments import Moments
from actdb.query.reduce.tasks import GroupedRows, by_parts, results_in_order
from actdb.query.scan.sums import Sums


@dataclass(frozen=True)
class Reduction:
    """What to compute, for groups of one width. Its moments have no keys yet; the sums beside them hold the norms."""

    up_to: str
    width: int
    other_width: int | None
    device: str

    def run_locally(self, pieces: Iterable[GroupedRows], n_groups: int) -> tuple[Sums, Iterator[Moments]]:
        sums = Sums(n_groups, self.width)
        if self.up_to == "mean":
            for handles, groups, _ in pieces:
                sums.add(handles, groups)
            counts, means = sums.counts.tolist(), sums.means()
            return sums, (Moments({}, counts[i], means[i]) for i in range(n_groups))

        from actdb.query.reduce.second_moments import SecondMoments  # only these need torch

        second = SecondMoments(sums, self.up_to == "covariance", self.other_width, choose_device(self.device))
        for piece in pieces:
            second.add(*piece)
        second.finish()
        counts, means = sums.counts.tolist(), sums.means()
        return sums, (Moments({}, counts[i], means[i], *second.take(i)) for i in range(n_groups))

    def run_on_ray(self, ray: Any, pieces: Iterable[GroupedRows], n_groups: int) -> tuple[Sums, Iterator[Moments]]:
        """Tasks read the store themselves, and send back sums. They are merged in order, so the result repeats."""
        sums = Sums(n_groups, self.width)
        merged: dict[int, Moments] = {}
        # Ray hides no GPU from a task that asks for none, so `auto` would put every task on the node's first.
        device = "cpu" if self.device == "auto" else str(self.device).partition(":")[0]
        if device == "cuda" and not any("GPU" in node for node in node_resources(ray)):
            raise Error(f"The Ray cluster has no GPU. Use {option('device', 'cpu')}.")
        work = partial(_reduce, replace(self, device=device))
        tasks = (task_rows for piece in pieces for task_rows in by_parts(*piece))
        for groups, task_sums, found in results_in_order(ray, work, tasks, n_gpus=1 if device == "cuda" else 0):
            sums.merge(task_sums, groups)
            for group, moments in zip(groups.tolist(), found, strict=True):
                merged[group] = merged[group].merge(moments) if group in merged else moments
        return sums, (merged.pop(group) for group in range(n_groups))


def _reduce(reduction: Reduction, piece: GroupedRows) -> tuple[NDArray, Sums, list[Moments]]:
    """One task. It computes only the groups that its rows are in, and returns their numbers first."""
    handles, groups, partners = piece
    present, renumbered = np.unique(groups, return_inverse=True)
    sums, found = reduction.run_locally([(handles, renumbered, partners)], len(present))
    return present, sums, list(found)
