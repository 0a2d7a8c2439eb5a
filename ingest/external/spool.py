"""Vectors that arrive in batches wait on disk, since a run's layout and recipe depend on how many there are."""

import mmap
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from actdb._util.arrays import NDArray
from actdb.store.files import writing_to

_FREED_BYTES = 1 << 26  # at a time, which is a whole number of pages


class Spool:
    """Rows of one width and type in a temporary file. It is sliced as a tensor is."""

    def __init__(self, folder: Path, width: int, dtype: torch.dtype) -> None:
        self._folder, self._width, self.dtype = folder, width, dtype
        self._row_bytes = width * dtype.itemsize
        self._n_rows = 0
        self._n_freed_bytes = 0
        self._order: NDArray | None = None
        with writing_to(folder):
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return self._n_rows

    @property
    def shape(self) -> tuple[int, int]:
        return self._n_rows, self._width

    def append(self, matrix: Tensor) -> None:
        with writing_to(self._folder):
            self._file.write(as_bytes(matrix))
            self._file.flush()
        self._n_rows += len(matrix)

    def reorder(self, order: NDArray) -> None:
        """From now on, row `i` is the one that arrived as number `order[i]`."""
        self._order = order

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(self._n_rows)
        if self._order is None:
            data = np.empty((stop - start, self._row_bytes), np.uint8)
            self._file.seek(start * self._row_bytes)
            self._file.readinto(data.data)
        else:
            mapped = np.memmap(self._file, np.uint8, "r", shape=(self._n_rows, self._row_bytes))
            data = np.asarray(mapped)[self._order[start:stop]]
        return torch.from_numpy(data).view(self.dtype)

    def free_before(self, row: int) -> None:
        """Give back the disk space of rows that will not be read again, where the system can."""
        while self._order is None and self._n_freed_bytes + _FREED_BYTES <= row * self._row_bytes:
            with (
                suppress(AttributeError, OSError),
                mmap.mmap(self._file.fileno(), _FREED_BYTES, offset=self._n_freed_bytes) as mapped,
            ):
                mapped.madvise(mmap.MADV_REMOVE)
            self._n_freed_bytes += _FREED_BYTES


def as_bytes(matrix: Tensor) -> memoryview:
    return matrix.contiguous().view(-1).view(torch.uint8).numpy().data
