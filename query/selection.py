"""A lazy set of rows, pinned to the parts that were committed when it was made."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, check_count
from actdb.query.select.rowset import RowSet

if TYPE_CHECKING:
    import torch
    from duckdb import DuckDBPyRelation
    from torch import Tensor

    from actdb.query.reduce.moments import PCA, Moments
    from actdb.query.select.dataset import BatchDataset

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
        """The number of rows. It reads no vector."""
        return self._rows.n_rows

    def __repr__(self) -> str:
        return f"<Selection of {len(self):,} rows: {self._rows.description}>"

    def __getitem__(self, places: "int | slice | Sequence[int] | NDArray | Tensor") -> NDArray:
        """As `numpy()[places]`, but reading only those rows. From the first use on, it holds 16 bytes for each row."""
        from actdb.query.select.export import take

        return take(self._rows, places)

    def where(self, condition: str) -> "Selection":
        """The rows of this selection that also meet a SQL condition."""
        return Selection(self._rows.where(condition))

    def numpy(self) -> NDArray:
        """The vectors as a float32 array [rows, width]. They must fit the memory budget; otherwise use `batches`."""
        from actdb.query.select.export import to_array

        return to_array(self._rows, self._rows.read_index())

    def torch(self, device: "str | int | torch.device" = "cpu") -> "Tensor":
        """The vectors as a float32 tensor [rows, width] on `device`."""
        import torch

        return torch.as_tensor(self.numpy(), device=device)

    def metadata(self, columns: Columns | None = None) -> pa.Table:
        """An Arrow table of these columns, by default all but `act`, in the same order as the vectors.

        A column of prompts' text is dictionary-encoded if repeating it for every row would take over 256 MB.
        """
        from actdb.query.select.metadata import Metadata

        return Metadata(self._rows, self._rows.names(columns)).table()

    def arrow(self, columns: Columns | None = None) -> pa.Table:
        """The table that `metadata` gives, and a last column `act` that holds each row's vector."""
        vectors = self.numpy()
        lists = pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1] or 1)  # no rows have width 0
        metadata = self.metadata(columns)
        return pa.table([*metadata.columns, lists], names=[*metadata.column_names, "act"])

    def save(self, path: str | os.PathLike[str], columns: Columns | None = None) -> None:
        """Write the vectors to `path`, which is NAME.safetensors, and the columns to NAME.metadata.parquet.

        The vectors keep their stored type, and need not fit in memory.
        """
        from actdb.query.select.export import save_safetensors

        save_safetensors(self._rows, path, self._rows.names(columns))

    def batches(
        self,
        batch_size: int = 4096,
        *,
        shuffle: bool = False,
        seed: int = 0,
        columns: Columns = (),
        per: Columns | None = None,
    ) -> Iterator[dict[str, NDArray]]:
        """Read every row once. Each batch is a dict of NumPy arrays: "act", float32 [rows, width], and `columns`.

        With `shuffle`, the order is random, and the same for the same `seed`. With `per` ("prompt", "reply" or
        columns), a batch has as many whole examples as fit, at least one, end to end. "lengths" counts their rows.
        """
        from actdb.query.select.batches import Epochs, example_batches
        from actdb.query.select.examples import per_columns

        names = self._rows.names(columns)
        if per is not None:
            return example_batches(self._rows, names, per_columns(per), batch_size, shuffle, seed)
        return Epochs(self._rows, names, batch_size, shuffle, seed).batches()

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
    ) -> "BatchDataset":
        """Batches of tensors for `DataLoader(dataset, batch_size=None)`, split across workers and ranks.

        Call `set_epoch(n)` on it for a new order. `rank` and `world_size` come from `torch.distributed` unless given.
        `drop_last` gives every rank the same number of full batches.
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
        """Yield the statistics of each group of the `by` columns, in sorted order. Each row is read once.

        `up_to` is "mean", "variance" or "covariance"; the last two are computed on `device`. With `other`, a selection
        of the same tokens, "covariance" is the cross-covariance of these rows with those. With `ray`, an address or
        "local", a Ray cluster reads the rows.
        """
        from actdb.query.reduce.reductions import reduce_groups

        other_rows = None if other is None else other._rows
        return reduce_groups(self._rows, up_to, self._rows.names(by), other_rows, device, ray=ray)

    def top(
        self,
        k: int = 20,
        *,
        of: str | None = None,
        per_prompt: int | None = None,
        columns: Columns = (),
        ray: str | None = None,
    ) -> "DuckDBPyRelation":
        """The `k` rows with the largest value in each dimension of each array, from one scan, as a relation.

        It has `feature` (the dimension), `rank` (from 1), `value`, `run`, `site`, `layer`, `prompt_id`, `pos`, `token`,
        the `columns`, and `act`. With `per_prompt`, no prompt has more rows than that in one list. With `of`, a saved
        dictionary's name, there is a list for each of its features instead.
        """
        from actdb.query.reduce.top import top_features, top_rows

        if of is not None and ray:
            raise Error("The top rows of features are not found on Ray. Leave out ray=.")
        rows, names = self._rows, self._rows.names(columns)
        relation: DuckDBPyRelation = (
            top_rows(rows, k, per_prompt, names, ray) if of is None else top_features(rows, of, k, per_prompt, names)
        )
        return relation

    def mean(self) -> NDArray:
        """The mean of all rows, float64 [width]."""
        return next(self.moments()).mean

    def pca(self, n_components: int = 2, *, device: str = "auto") -> "PCA":
        """The first `n_components` principal components of all rows, from their covariance, computed on `device`."""
        check_count("n_components", n_components)
        return next(self.moments("covariance", device=device)).pca(n_components)
