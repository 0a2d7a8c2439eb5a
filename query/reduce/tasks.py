"""What every reduction does on a Ray cluster: cutting rows into tasks, and getting their results back in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from actdb._util.arrays import NDArray
from actdb.query.scan.handles import Handles, StoredArrays

GroupedRows = tuple[Handles, NDArray, Handles | None]  # rows, each one's group, and their pairs in a cross-covariance
_TASK_BYTES = 256 << 20
_TASKS_PER_CPU = 2  # one runs, and one waits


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


def by_parts(handles: Handles, groups: NDArray, partners: Handles | None) -> Iterator[GroupedRows]:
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
