"""A lazy set of rows, pinned to the parts that were committed when it was made."""

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import check_count
from actdb.query.select.rowset import RowSet

if TYPE_CHECKING:
    from torch import Tensor
    from torch.utils.data import IterableDataset

    from actdb.query.reduce.moments import PCA, Moments

Columns = str | Iterable[str]


class Selection:
    """Rows in order of run, site, layer and row. Made by `Database.select`.

    Wherever a method takes columns, each may also be a SQL expression.
    """

    def __init__(self, rows: RowSet) -> None:
        self._row_set = rows

    @property
    def _rows(self) -> RowSet:
        self._row_set.session.check_open()
        return self._row_set

    def __len__(self) -> int:
        return self._rows.n_rows

    def __repr__(self) -> str:
        return f"<Selection of {len(self):,} rows: {self._rows.description}>"

    def __getitem__(self, places: Any) -> NDArray:
        """The vectors at these places, reading only those. The first use keeps 16 bytes for each row."""
        from actdb.query.select.export import take

        return take(self._rows, places)

    def where(self, condition: str) -> "Selection":
        """The rows of this selection that also meet a condition."""
        return Selection(self._rows.where(condition))

    def numpy(self) -> NDArray:
        """The vectors as float32 [rows, width]."""
        from actdb.query.select.export import to_array

        return to_array(self._rows, self._rows.read_index())

    def torch(self, device: Any = "cpu") -> "Tensor":
        """The vectors as float32 [rows, width]."""
        import torch

        return torch.as_tensor(self.numpy(), device=device)

    def metadata(self, columns: Columns | None = None) -> pa.Table:
        """Columns for the same rows in the same order. By default, all but `act`."""
        return self._rows.metadata(self._rows.names(columns))

    def arrow(self, columns: Columns | None = None) -> pa.Table:
        """The metadata, with each row's vector in `act`."""
        vectors = self.numpy()
        lists = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1] or 1)
        metadata = self.metadata(columns)
        return pa.table([*metadata.columns, lists], names=[*metadata.column_names, "act"])

    def save(self, path: str | os.PathLike[str], columns: Columns | None = None) -> None:
        """Stream the vectors, as stored, to NAME.safetensors, and the metadata to NAME.metadata.parquet."""
        from actdb.query.select.export import save_safetensors

        save_safetensors(self._rows, path, self._rows.names(columns))

    def batches(
        self, batch_size: int = 4096, *, shuffle: bool = False, seed: int = 0, columns: Columns = ()
    ) -> Iterator[dict[str, NDArray]]:
        """One pass, as dicts of NumPy arrays: "act", float32 [rows, width], and the columns."""
        from actdb.query.select.batches import Epochs

        return Epochs(self._rows, self._rows.names(columns), batch_size, shuffle, seed).batches()

    def dataset(
        self,
        batch_size: int = 4096,
        *,
        shuffle: bool = True,
        seed: int = 0,
        columns: Columns = (),
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> "IterableDataset[dict[str, Any]]":
        """Batches of tensors for `DataLoader(dataset, batch_size=None)`, split across workers and ranks.

        Call `set_epoch(n)` on it for a new order. The rank comes from `torch.distributed` unless given.
        """
        from actdb.query.select.batches import Epochs
        from actdb.query.select.dataset import BatchDataset

        epochs = Epochs(self._rows, self._rows.names(columns), batch_size, shuffle, seed)
        return BatchDataset(epochs, drop_last, rank, world_size)

    def moments(
        self,
        up_to: str = "mean",
        *,
        by: Columns = (),
        other: "Selection | None" = None,
        device: str = "auto",
        ray: str | None = None,
    ) -> "Iterator[Moments]":
        """Reduce each group in one pass over its rows, and yield the groups in sorted order.

        `up_to` is "mean", "variance" or "covariance". With `other`, a selection of the same tokens,
        "covariance" is the cross-covariance of these rows with those. With `ray`, an address or "local",
        a Ray cluster reads the rows.
        """
        from actdb.query.reduce.reductions import reduce_groups

        return reduce_groups(
            self._rows, up_to, self._rows.names(by), other._rows if other is not None else None, device, ray=ray
        )

    def mean(self) -> NDArray:
        """The mean of all rows, float64 [width]."""
        return next(self.moments()).mean

    def pca(self, n_components: int = 2, *, device: str = "auto") -> "PCA":
        """Principal components of all rows."""
        check_count("n_components", n_components)
        return next(self.moments("covariance", device=device)).pca(n_components)
