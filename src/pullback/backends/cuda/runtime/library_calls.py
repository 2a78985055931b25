"""Primitives that cuSOLVER, cuFFT and Thrust compute, through CuPy arrays.

As on the CPU, invalid values never raise: a matrix with no solution gives NaN or infinities.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.backends.cuda.runtime.driver import Driver
from pullback.backends.cuda.schedule.rewrites import Order
from pullback.core.primitive import Primitive
from pullback.primitives.fourier import Fourier
from pullback.primitives.linalg.condensed_forms import Permutation
from pullback.primitives.linalg.factorizations import LU, QR, Cholesky
from pullback.primitives.linalg.solvers import Solve, TriangularSolve
from pullback.primitives.linalg.spectral import SVD, Eigh, Polar


def has_routine(op: Primitive) -> bool:
    return type(op) in _ROUTINES and not (isinstance(op, QR) and op.pivoting)


def run_routine(driver: Driver, op: Primitive, arrays: Sequence[Any]) -> Sequence[Any]:
    """Return the results of `op` on the CuPy `arrays`, which must not be empty."""
    routine, xp = _ROUTINES[type(op)], driver.numpy
    # These are iterative, and may not terminate on a NaN.
    if not isinstance(op, Eigh | SVD | Polar):
        return op.wrap_results(routine(driver, op, *arrays))
    (a,) = arrays
    finite = xp.isfinite(a).all((-2, -1))
    results = op.wrap_results(routine(driver, op, xp.where(finite[..., None, None], a, 0)))
    return [xp.where(finite[(..., *[None] * (y.ndim - finite.ndim))], y, np.nan) for y in results]


def _cholesky(driver: Driver, op: Cholesky, a: Any) -> Any:
    xp = driver.numpy
    factor = xp.linalg.cholesky(a)  # Stops at a non-positive pivot and leaves it on the diagonal.
    is_positive_definite = (xp.diagonal(factor, 0, -2, -1).real > 0).all(-1)[..., None, None]
    return xp.tril(
        xp.where(
            is_positive_definite, factor, complex(np.nan, np.nan) if a.dtype.kind == "c" else np.nan
        )
    )


def _lu(driver: Driver, op: LU, a: Any) -> list[Any]:
    xp, matrices = driver.numpy, a.reshape(-1, *a.shape[-2:])
    with warnings.catch_warnings(action="ignore"):  # It warns of a singular matrix.
        factorizations = [
            driver.scipy_linalg.lu_factor(matrix, check_finite=False) for matrix in matrices
        ]
    lu, pivots = (xp.stack(parts) for parts in zip(*factorizations))
    return [lu, pivots, _convert_pivots(driver, pivots, a.shape[-2])]


def _convert_pivots(driver: Driver, pivots: Any, size: int) -> Any:
    rows = pivots.reshape(-1, pivots.shape[-1]).tolist()
    return driver.numpy.asarray([_pivots_to_permutation(row, size) for row in rows], np.int32)


def _pivots_to_permutation(pivots: Sequence[int], size: int) -> list[int]:
    """Return the order of `size` rows after swapping each row `i` with row `pivots[i]` in turn."""
    order = list(range(size))
    for i, j in enumerate(pivots):
        if i < size and 0 <= j < size:
            order[i], order[j] = order[j], order[i]
    return order


def _triangular_solve(driver: Driver, op: TriangularSolve, b: Any, a: Any) -> Any:
    options = {"lower": op.is_lower, "unit_diagonal": op.unit_diagonal, "check_finite": False}
    return driver.scipy_linalg.solve_triangular(a, b, "T" if op.transposed else "N", **options)


def _solve(driver: Driver, op: Solve, b: Any, a: Any, *factors: Any) -> Any:
    if factors and a.ndim == 2:
        return driver.scipy_linalg.lu_solve(factors, b, int(op.transposed), check_finite=False)
    return driver.numpy.linalg.solve(a.swapaxes(-2, -1) if op.transposed else a, b)


def _eigh(driver: Driver, op: Eigh, a: Any) -> Any:
    linalg, triangle = driver.numpy.linalg, "L" if op.is_lower else "U"
    return linalg.eigh(a, triangle) if op.vectors else [linalg.eigvalsh(a, triangle)]


def _svd(driver: Driver, op: SVD, a: Any) -> Any:
    result = driver.numpy.linalg.svd(a, op.full, op.vectors)
    return result if op.vectors else [result]


def _polar(driver: Driver, op: Polar, a: Any) -> Any:
    u, _, vh = driver.numpy.linalg.svd(a, False)
    return u @ vh


def _fourier(driver: Driver, op: Fourier, x: Any) -> Any:
    return getattr(driver.numpy.fft, f"{op.kind}n")(x, op.lengths, op.axes, op.norm)


_ROUTINES: dict[type[Primitive], Callable[..., Any]] = {
    Cholesky: _cholesky,
    Eigh: _eigh,
    Fourier: _fourier,
    LU: _lu,
    Order: lambda driver, op, keys: driver.numpy.argsort(keys, op.axis, kind="stable"),
    Permutation: lambda driver, op, pivots: _convert_pivots(driver, pivots[..., 0], op.size),
    Polar: _polar,
    QR: lambda driver, op, a: driver.numpy.linalg.qr(a, "complete" if op.full else "reduced"),
    SVD: _svd,
    Solve: _solve,
    TriangularSolve: _triangular_solve,
}
