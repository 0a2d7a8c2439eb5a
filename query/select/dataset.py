"""An epoch's batches as a PyTorch dataset, split across ranks and workers."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, check_count
from actdb.query.select.batches import Epochs


class BatchDataset(IterableDataset[dict[str, Any]]):
    """Ready-made batches, for `DataLoader(dataset, batch_size=None)`. Made by `Selection.dataset`."""

    def __init__(self, epochs: Epochs, drop_last: bool, rank: int | None, world_size: int | None) -> None:
        if rank is None and world_size is None:
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            rank, world_size = (
                (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
            )
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise Error(f"rank {rank} and world_size {world_size} do not fit. Give both, with 0 <= rank < world_size.")
        start, stop = (epochs.n_rows * r // world_size for r in (rank, rank + 1))
        if drop_last:
            stop = start + epochs.n_rows // world_size // epochs.batch_size * epochs.batch_size
        self._epochs, self._span = epochs, range(start, stop)
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # persistent workers see it change

    def set_epoch(self, epoch: int) -> None:
        """Shuffle the next pass in this epoch's order. Call it with the same number on every rank."""
        check_count("epoch", epoch, 0)
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        """The number of batches that this rank gets."""
        return math.ceil(len(self._span) / self._epochs.batch_size)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        info = get_worker_info()
        worker, n_workers = (info.id, info.num_workers) if info else (0, 1)
        first, last = (len(self) * w // n_workers * self._epochs.batch_size for w in (worker, worker + 1))
        for batch in self._epochs.batches(int(self._epoch), self._span[first:last]):
            yield {name: _tensor_or_list(values) for name, values in batch.items()}


def _tensor_or_list(values: NDArray) -> Any:
    is_numeric = values.dtype.kind in "biuf"
    return torch.from_numpy(values) if is_numeric else values.tolist()
