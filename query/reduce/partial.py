"""The reduction of some rows, and its merging with another's: here, or part by part on a Ray cluster."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.devices import choose_device
from actdb.query.reduce.moments import Moments
from actdb.query.scan.handles import Handles, StoredArrays
from actdb.query.scan.sums import Sums

RowShare = tuple[Handles, NDArray, Handles | None]  # rows, each one's group, and their partners
_TASK_BYTES = 256 << 20


@dataclass(frozen=True)
class Reduction:
    up_to: str
    width: int
    other_width: int | None
    device: str

    def here(self, pieces: Iterable[RowShare], n_groups: int) -> tuple[Sums, Iterator[Moments]]:
        """The moments have no keys yet."""
        sums, spread = Sums(n_groups, self.width), None
        if self.up_to != "mean":
            from actdb.query.reduce.second_moments import Spread

            spread = Spread(sums, self.up_to == "covariance", self.other_width, choose_device(self.device))
        for handles, owners, partners in pieces:
            if spread:
                spread.add(handles, owners, partners)
            else:
                sums.add(handles, owners)
        if spread:
            spread.finish()
        counts, means = sums.counts.tolist(), sums.means()
        return sums, (Moments({}, counts[i], means[i], *(spread.take(i) if spread else ())) for i in range(n_groups))

    def on_ray(self, ray: Any, pieces: Iterable[RowShare], n_groups: int) -> tuple[Sums, Iterator[Moments]]:
        """Tasks read the store themselves, and send back sums. They are merged in order, so the result repeats."""
        sums = Sums(n_groups, self.width)
        merged: dict[int, Moments] = {}
        task, running = ray.remote(num_gpus=int(self.device == "cuda"))(_reduce), deque[Any]()
        most = 2 * int(ray.cluster_resources().get("CPU", 1))

        def collect(n_left: int) -> None:
            while len(running) > n_left:
                groups, own, found = ray.get(running.popleft())
                sums.absorb(own, groups)
                for group, moments in zip(groups.tolist(), found, strict=True):
                    merged[group] = merged[group].merge(moments) if group in merged else moments

        for piece in (part for whole in pieces for part in _by_parts(*whole)):
            running.append(task.remote(self, piece))
            collect(most)
        collect(0)
        return sums, (merged.pop(group) for group in range(n_groups))


def _reduce(reduction: Reduction, piece: RowShare) -> tuple[NDArray, Sums, list[Moments]]:
    groups, owners = np.unique(piece[1], return_inverse=True)
    sums, found = reduction.here([(piece[0], owners, piece[2])], len(groups))
    return groups, sums, list(found)


def _by_parts(handles: Handles, owners: NDArray, partners: Handles | None) -> Iterator[RowShare]:
    """Whole parts of one array at a time; small ones go together."""
    for source, places, rows in handles.by_array():
        part = source.values.run.layout.rows_per_part
        step = part * max(1, _TASK_BYTES // (part * source.values.spec.row_bytes))
        for chosen in np.split(np.r_[places], np.flatnonzero(np.diff(rows // step)) + 1):
            yield _alone(handles[chosen]), owners[chosen], None if partners is None else _alone(partners[chosen])


def _alone(handles: Handles) -> Handles:
    """Without the store's other arrays, which need not travel."""
    sources = StoredArrays({key: handles.sources[key] for key in np.unique(handles.arrays).tolist()})
    return Handles(sources, handles.arrays, handles.rows)
