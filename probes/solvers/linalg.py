"""Solving (A'A + penalty * D) x = b for a diagonal D, in whichever of A's two sizes is the smaller."""

from collections.abc import Callable

import torch
from torch import Tensor

from actdb.query.reduce.products import add_upper_product, mirror_upper

_MOST_INVERTED = 1536  # above this size, inverting the factor costs more than it saves
_JITTER_GROWTH, _JITTER_TRIES = 30.0, 11


class ScatterMatrix:
    """A'A, with the diagonal of D. If A has fewer rows than columns, it holds the smaller BB' and B = A D^-1/2."""

    def __init__(self, matrix: Tensor, diagonal: Tensor, rows: Tensor | None = None) -> None:
        self._matrix, self._diagonal, self._rows = matrix, diagonal, rows

    @classmethod
    def of_rows(cls, rows: Tensor, diagonal: Tensor) -> "ScatterMatrix":
        if len(rows) >= rows.shape[1]:
            return cls(gram(rows), diagonal)
        scaled = rows.double() * diagonal.rsqrt()
        return cls(gram(scaled.T), diagonal, scaled)

    def solver(self, penalty: float, *, often: bool = False) -> Callable[[Tensor], Tensor]:
        """A function from b to x, both [width, columns] in float64. It is as precise as the matrix.

        `often` says that it will be called many times.
        """
        scaled = self._rows
        factor = _cholesky(self._matrix, penalty * (self._diagonal if scaled is None else 1))
        inverse = None
        if often and len(factor) <= _MOST_INVERTED:  # products are much quicker than triangular solves
            identity = torch.eye(len(factor), dtype=factor.dtype, device=factor.device)
            inverse = torch.linalg.solve_triangular(factor, identity, upper=False)

        def solve(b: Tensor) -> Tensor:
            if inverse is not None:
                return torch.mm(b.T.to(factor) @ inverse.T, inverse).T.double()
            halfway = torch.linalg.solve_triangular(factor, b.to(factor), upper=False)
            return torch.linalg.solve_triangular(factor.T, halfway, upper=True).double()  # type: ignore[no-any-return]

        if scaled is None:
            return solve
        root = self._diagonal.rsqrt()[:, None]
        return lambda b: root * (b * root - scaled.T @ solve(scaled @ (b * root))) / penalty  # Woodbury's identity


def gram(rows: Tensor) -> Tensor:
    product = rows.new_zeros(rows.shape[1], rows.shape[1])
    add_upper_product(product, rows)
    return mirror_upper(product)


def _cholesky(matrix: Tensor, added: Tensor | float) -> Tensor:
    """The factor of `matrix` with `added` on its diagonal.

    A small penalty can be lost in the rounding of a singular matrix. The diagonal then grows until it factors.
    """
    for jitter in (
        0,
        *(torch.finfo(matrix.dtype).eps * _JITTER_GROWTH**power for power in range(1, _JITTER_TRIES + 1)),
    ):
        shifted = matrix.clone()
        shifted.diagonal().mul_(1 + jitter).add_(added)
        factor, failed = torch.linalg.cholesky_ex(shifted)
        if not failed:
            return factor  # type: ignore[no-any-return]
    raise FloatingPointError("a scatter matrix is not finite")
