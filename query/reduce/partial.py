"""Reducing a stream of rows to moments: in this process, or in pieces on a Ray cluster, which are then merged."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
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
from actdb.query.scan.handles import Handles, StoredArrays
from actdb.query.scan.sums import Sums

GroupedRows = tuple[Handles, NDArray, Handles | None]  # rows, each one's group, and their pairs in a cross-covariance
_TASK_BYTES = 256 << 20
_TASKS_PER_CPU = 2  # one runs, and one waits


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
        tasks = (task_rows for piece in pieces for task_rows in _by_parts(*piece))
        for groups, task_sums, found in results_in_order(ray, work, tasks, n_gpus=1 if device == "cuda" else 0):
            sums.merge(task_sums, groups)
            for group, moments in zip(groups.tolist(), found, strict=True):
                merged[group] = merged[group].merge(moments) if group in merged else moments
        return sums, (merged.pop(group) for group in range(n_groups))


def results_in_order(ray: Any, work: Callable[[Any], Any], pieces: Iterable[Any], n_gpus: int = 0) -> Iterator[Any]:
    """`work(piece)` for each piece, each as a task on the cluster. Only a few pieces are under way at once."""
    task, shared_work = ray.remote(num_gpus=n_gpus)(_call), ray.put(work)
    running = deque[Any]()
    max_running = _TASKS_PER_CPU * int(ray.cluster_resources().get("CPU", 1))
    for piece in pieces:
        running.append(task.remote(shared_work, piece))
        if len(running) > max_running:
            yield ray.get(running.popleft())
    while running:
        yield ray.get(running.popleft())


def _call(work: Callable[[Any], Any], piece: Any) -> Any:
    return work(piece)


def _reduce(reduction: Reduction, piece: GroupedRows) -> tuple[NDArray, Sums, list[Moments]]:
    """One task. It computes only the groups that its rows are in, and returns their numbers first."""
    handles, groups, partners = piece
    present, renumbered = np.unique(groups, return_inverse=True)
    sums, found = reduction.run_locally([(handles, renumbered, partners)], len(present))
    return present, sums, list(found)


def _by_parts(handles: Handles, groups: NDArray, partners: Handles | None) -> Iterator[GroupedRows]:
    """Split rows into tasks. Each has whole parts of one array, and small parts go together."""
    for stored_array, places, rows in handles.by_array():
        rows_per_part = stored_array.values.run.layout.rows_per_part
        step = rows_per_part * max(1, _TASK_BYTES // (rows_per_part * stored_array.values.spec.row_bytes))
        for chosen in np.split(np.r_[places], np.flatnonzero(np.diff(rows // step)) + 1):
            yield (
                _for_sending(handles[chosen]),
                groups[chosen],
                None if partners is None else _for_sending(partners[chosen]),
            )


def _for_sending(handles: Handles) -> Handles:
    """The same handles without the store's other arrays, which would be pickled along with them."""
    stored_arrays = StoredArrays({key: handles.stored_arrays[key] for key in np.unique(handles.arrays).tolist()})
    return Handles(stored_arrays, handles.arrays, handles.rows)
