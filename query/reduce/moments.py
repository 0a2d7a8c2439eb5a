"""What a reduction gives for one group of rows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, check_count


@dataclass(frozen=True)
class PCA:
    """Save it with `db.save_vector`, and `project(act, name)` gives each row's centred coordinates."""

    mean: NDArray
    components: NDArray  # [n_components, width], unit rows, largest variance first
    explained_variance: NDArray
    explained_variance_ratio: NDArray

    def transform(self, rows: NDArray) -> NDArray:
        return np.asarray((rows - self.mean) @ self.components.T)


@dataclass(frozen=True)
class Moments:
    """Float64 statistics of a group. Variances divide by n_rows - 1."""

    key: dict[str, Any]
    n_rows: int
    mean: NDArray
    other_mean: NDArray | None = None
    _scatter: NDArray | None = field(default=None, repr=False)  # centred sums of squares, or of products

    @property
    def variance(self) -> NDArray:
        if self._scatter is None or self.other_mean is not None:
            raise Error("These moments hold no variance. Ask for moments('variance').")
        return self._scaled(self._scatter if self._scatter.ndim == 1 else self._scatter.diagonal())

    @property
    def covariance(self) -> NDArray:
        if self._scatter is None or self._scatter.ndim == 1:
            raise Error("These moments hold no covariance. Ask for moments('covariance').")
        return self._scaled(self._scatter)

    def _scaled(self, scatter: NDArray) -> NDArray:
        if self.n_rows < 2:
            raise Error(f"Group {self.key} has one row, and a spread needs two. Check .n_rows first.")
        return scatter / (self.n_rows - 1)

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both groups' rows together."""
        shapes = [(m.mean.shape, m.other_mean is None, np.shape(m._scatter)) for m in (self, other)]  # type: ignore[arg-type]
        if shapes[0] != shapes[1]:
            raise Error("These moments differ in width or in kind, so they cannot be merged.")
        n_rows = self.n_rows + other.n_rows
        share = other.n_rows / n_rows
        shift = other_shift = other.mean - self.mean
        other_mean = scatter = None
        if self.other_mean is not None and other.other_mean is not None:
            other_shift = other.other_mean - self.other_mean
            other_mean = self.other_mean + share * other_shift
        if self._scatter is not None and other._scatter is not None:
            between = shift**2 if self._scatter.ndim == 1 else np.outer(shift, other_shift)
            scatter = self._scatter + other._scatter + self.n_rows * share * between
        key = {name: value for name, value in self.key.items() if name in other.key and other.key[name] == value}
        return Moments(key, n_rows, self.mean + share * shift, other_mean, scatter)

    def pca(self, n_components: int = 2) -> PCA:
        import scipy.linalg

        check_count("n_components", n_components)
        width = len(self.mean)
        if n_components > min(width, self.n_rows - 1):
            raise Error(f"{self.n_rows:,} rows of width {width} do not have {n_components} components. Ask for fewer.")
        if not (total := self.variance.sum()) > 0:
            raise Error("These rows are all the same, so they have no principal components. Select others.")
        values, vectors = scipy.linalg.eigh(self.covariance, subset_by_index=[width - n_components, width - 1])
        values, components = values[::-1].clip(0), vectors.T[::-1]
        # A component's sign is arbitrary; fixing it makes plots repeat.
        signs = np.sign(components[np.arange(n_components), np.abs(components).argmax(axis=1)])
        return PCA(self.mean, components * signs[:, None], values, values / total)
