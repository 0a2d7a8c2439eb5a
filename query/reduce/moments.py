"""What a reduction gives for one group of rows."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actdb._util.arrays import NDArray
from actdb._util.errors import Error, check_count


@dataclass(frozen=True)
class PCA:
    """Principal components. After `db.save_vector(name, pca)`, `project(act, name)` does `transform` in SQL."""

    mean: NDArray  # [width]
    components: NDArray  # [n_components, width], unit rows, largest variance first
    explained_variance: NDArray  # [n_components]
    explained_variance_ratio: NDArray  # the same, as shares of the total variance

    def transform(self, rows: NDArray) -> NDArray:
        """The coordinates [rows, n_components] of vectors [rows, width], after subtracting the mean."""
        return np.asarray((rows - self.mean) @ self.components.T)


@dataclass(frozen=True)
class Moments:
    """Float64 statistics of a group of rows, made by `Selection.moments`. Variances divide by n_rows - 1."""

    key: dict[str, Any]  # the group's value in each `by` column
    n_rows: int
    mean: NDArray  # [width]
    other_mean: NDArray | None = None  # in a cross-covariance, the mean of the other selection's rows
    _scatter: NDArray | None = field(default=None, repr=False)  # centred sums of squares, or of products

    @property
    def variance(self) -> NDArray:
        """Each dimension's variance, [width]."""
        if self._scatter is None or self.other_mean is not None:
            raise Error("These moments hold no variance. Ask for moments('variance').")
        return self._scaled(self._scatter if self._scatter.ndim == 1 else self._scatter.diagonal())

    @property
    def covariance(self) -> NDArray:
        """[width, width], or for a cross-covariance [width, the other selection's width]."""
        if self._scatter is None or self._scatter.ndim == 1:
            raise Error("These moments hold no covariance. Ask for moments('covariance').")
        return self._scaled(self._scatter)

    def _scaled(self, scatter: NDArray) -> NDArray:
        if self.n_rows < 2:
            raise Error(f"Group {self.key} has one row, and a spread needs two. Check .n_rows first.")
        return scatter / (self.n_rows - 1)

    def _shapes(self) -> list[tuple[int, ...] | None]:
        return [None if array is None else array.shape for array in (self.mean, self.other_mean, self._scatter)]

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both groups' rows together. The key keeps the values that both share."""
        if self._shapes() != other._shapes():
            raise Error("These moments differ in width or in kind, so they cannot be merged.")
        n_rows = self.n_rows + other.n_rows
        share = other.n_rows / n_rows
        shift = other.mean - self.mean
        other_shift = shift
        other_mean = scatter = None
        if self.other_mean is not None and other.other_mean is not None:
            other_shift = other.other_mean - self.other_mean
            other_mean = self.other_mean + share * other_shift
        if self._scatter is not None and other._scatter is not None:
            # Chan's formula: the scatter within each group, and that between their means.
            between = shift**2 if self._scatter.ndim == 1 else np.outer(shift, other_shift)
            scatter = self._scatter + other._scatter + self.n_rows * share * between
        key = {name: value for name, value in self.key.items() if name in other.key and other.key[name] == value}
        return Moments(key, n_rows, self.mean + share * shift, other_mean, scatter)

    def pca(self, n_components: int = 2) -> PCA:
        """This group's first principal components. It needs moments("covariance")."""
        import scipy.linalg

        check_count("n_components", n_components)
        width = len(self.mean)
        if n_components > min(width, self.n_rows - 1):
            raise Error(f"{self.n_rows:,} rows of width {width} do not have {n_components} components. Ask for fewer.")
        total = self.variance.sum()
        if not total > 0:
            raise Error("These rows are all the same, so they have no principal components. Select others.")
        values, vectors = scipy.linalg.eigh(self.covariance, subset_by_index=[width - n_components, width - 1])
        # eigh gives the smallest first, and rounding can make a value slightly negative.
        values = values[::-1].clip(0)
        components = vectors.T[::-1]
        # A component's sign is arbitrary; fixing it makes plots repeat.
        signs = np.sign(components[np.arange(n_components), np.abs(components).argmax(axis=1)])
        return PCA(self.mean, components * signs[:, None], values, values / total)
