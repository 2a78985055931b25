"""Eigenvalues and singular values, and the matrix functions that are computed from them.

The vectors of a repeated value have no derivative, and the rules give NaN or infinities for them.
The derivatives of the values, and of the other vectors, stay finite.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.primitive import Tangent
from pullback.core.types import ArrayType
from pullback.primitives.arithmetic import absolute
from pullback.primitives.elementwise import (
    Elementwise,
    convert,
    imag,
    make_complex,
    stop_gradient,
    where,
)
from pullback.primitives.linalg.base import MatrixPrimitive, make_batched_type, make_real_type
from pullback.primitives.linalg.factorizations import LU
from pullback.primitives.linalg.lapack_builder import (
    BLOCK_SIZE,
    IGNORED,
    MAX_INTEGER,
    STATUS,
    InOut,
    Output,
    Workspace,
    call_lapack,
    check_workspace,
    include_if_complex,
)
from pullback.primitives.linalg.matrices import (
    adjoint,
    as_column,
    as_row,
    conj,
    diagonal,
    diagonal_part,
    hermitian_part,
    identity,
    make_diagonal_offsets,
    matmul,
    matrix_transpose,
    real,
    sum_columns,
    sum_tangents,
)
from pullback.primitives.linalg.solvers import Solve, Sylvester
from pullback.primitives.reductions import find_extremum_index, reduce, shift_along_axis
from pullback.primitives.shapes import iota

_divide_tangent: Elementwise = Elementwise(
    # `dx / divisor`, but 0 wherever the tangent or cotangent `dx` is 0, even if `divisor` is 0.
    "divide_tangent", "fc", lambda dx, divisor: dx / np.where(dx == 0, 1, divisor),
    [
        lambda d, y, dx, divisor: _divide_tangent(d, divisor),
        lambda d, y, dx, divisor: d * -_divide_tangent(y, divisor),
    ],
    [lambda ct, dx, divisor: _divide_tangent(ct, divisor), None],
    formula=lambda dx, divisor: dx / where(dx == 0, 1, divisor),
)  # fmt: skip


def _divide_off_diagonal(dx: Array, divisors: Array) -> Array:
    """Return `dx / divisors` off the diagonal, and 0 on it."""
    is_off_diagonal = make_diagonal_offsets(dx.shape) != 0
    divisors = convert(where(is_off_diagonal, divisors, 1), dx.dtype)
    return where(is_off_diagonal, _divide_tangent(dx, divisors), 0)


def _compute_gaps(w: Array) -> Array:
    """Return the matrix with `w[j] - w[i]` at [i, j]."""
    return as_row(w) - as_column(w)


@frozen
class _ProjectTangent(MatrixPrimitive):
    """Operands (da, u, v, w). The tangent `diag(u.H @ da @ v)` of the values `w`, and `da @ v`.

    Its transpose detaches the vectors of a repeated value whose cotangent is 0. So their undefined
    tangents do not reach the Hessian of a function of the other values.
    """

    multiple_results = True

    def abstract_eval(
        self, da: ArrayType, u: ArrayType, v: ArrayType, w: ArrayType
    ) -> list[ArrayType]:
        return [make_batched_type(da, w.shape[-1]), make_batched_type(da, *u.shape[-2:])]

    def decompose(self, da: Array, u: Array, v: Array, w: Array) -> list[Array]:
        product = matmul(da, v)
        return [sum_columns(conj(u) * product), product]

    expand_for_cpu = decompose

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        (da, u, v, _), (dda, du, dv, _) = primals, tangents
        _, product = results = self.bind(*primals)
        products = [matmul(p, q) for p, q in ((dda, v), (da, dv)) if not (p is None or q is None)]
        dproduct = sum_tangents(products) if products else None
        pairs = (du, product), (u, dproduct)
        terms = [sum_columns(conj(p) * q) for p, q in pairs if not (p is None or q is None)]
        return results, [sum_tangents(terms) if terms else None, dproduct]

    def transpose(self, cts: Any, da: Any, u: Array, v: Array, w: Array) -> list[Tangent]:
        ct_values, ct_product = cts
        if ct_product is None:
            is_equal = (as_row(w) == as_column(w)) & (
                make_diagonal_offsets((*w.shape, w.shape[-1])) != 0
            )
            is_unused = as_row(reduce("or", is_equal, [w.ndim]) & (ct_values == 0))
            u, v = (where(is_unused, stop_gradient(x), x) for x in (u, v))
        terms = [] if ct_values is None else [conj(u) * as_row(ct_values)]
        terms += [] if ct_product is None else [ct_product]
        return [matmul(sum_tangents(terms), matrix_transpose(v)), None, None, None]


@frozen
class Eigh(MatrixPrimitive):
    """Ascending eigenvalues of a Hermitian matrix, from one triangle, and optional `vectors`."""

    is_lower: bool
    vectors: bool = True
    multiple_results = True

    def abstract_eval(self, a: ArrayType) -> list[ArrayType]:
        return [make_real_type(a, a.shape[-1]), *[a.strip_weak_type()] * self.vectors]

    def expand_to_lapack(self, a: Array) -> list[Array]:
        n, real, triangle = a.shape[-1], dtypes.to_real(a.dtype), "UL"[self.is_lower]
        prefix, values = "he" if a.dtype.kind == "c" else "sy", Output((n,), real)
        workspace = (
            Workspace(a.dtype),
            *include_if_complex(a, Workspace(real)),
            Workspace(dtypes.int32),
        )
        if self.vectors and 2 * n * n + 6 * n + 1 > MAX_INTEGER:
            # The divide-and-conquer workspace would overflow. MRRR's is linear in `n`.
            zero = real.type(0)
            return call_lapack(
                f"{prefix}evr", a, "V", "A", triangle, n, InOut(a), n, zero, zero, 1, n, zero,
                IGNORED, values, Output((n, n), a.dtype), n, Workspace(dtypes.int32, 2 * n),
                *workspace,
                STATUS, iterative=True,
            )[1:]  # fmt: skip
        v, w = call_lapack(
            f"{prefix}evd", a, "NV"[self.vectors], triangle, n, InOut(a), n, values, *workspace,
            STATUS, iterative=True,
        )  # fmt: skip
        return [w, v][: 1 + self.vectors]

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        w, v = Eigh(self.is_lower).bind(*primals)
        dw, da_v = _ProjectTangent().bind(*tangents, v, v, w)
        dw = real(dw)
        if not self.vectors:
            return [w], [dw]
        rotation = _divide_off_diagonal(matmul(adjoint(v), da_v), _compute_gaps(w))
        return [w, v], [dw, matmul(v, rotation)]


@frozen
class Eig(MatrixPrimitive):
    """The complex eigenvalues, then the eigenvectors that `left` and `right` request."""

    left: bool
    right: bool
    multiple_results = True

    def abstract_eval(self, a: ArrayType) -> list[ArrayType]:
        dtype, count = dtypes.to_complex(a.dtype), self.left + self.right
        return [make_batched_type(a, a.shape[-1], dtype=dtype), *[a.with_dtype(dtype)] * count]

    def expand_to_lapack(self, a: Array) -> list[Array]:
        n, sides, part_count = a.shape[-1], (self.left, self.right), 1 if a.dtype.kind == "c" else 2
        left, right = (Output((n, n), a.dtype) if side else IGNORED for side in sides)
        _, *outputs = call_lapack(
            "geev", a, *["NV"[side] for side in sides], n, InOut(a), n,
            *[Output((n,), a.dtype) for _ in range(part_count)], left, n, right, n,
            Workspace(a.dtype),
            *include_if_complex(a, Workspace(a.dtype, n)), STATUS, iterative=True,
        )  # fmt: skip
        if part_count == 1:
            return outputs
        return [
            make_complex(*outputs[:2]),
            *[_unpack_conjugate_pairs(v, as_row(outputs[1])) for v in outputs[2:]],
        ]

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        w, *vectors = Eig(self.left, right=True).bind(*primals)
        da = convert(tangents[0], w.dtype)
        dw, dright = _compute_eig_tangents(w, vectors[-1], da)
        dleft = [_compute_eig_tangents(conj(w), vectors[0], adjoint(da))[1]] if self.left else []
        count = 1 + self.left + self.right
        return [w, *vectors][:count], [dw, *dleft, dright][:count]


def _unpack_conjugate_pairs(v: Array, w_imag: Array) -> Array:
    """Return complex eigenvectors from real `v`, which packs each conjugate pair in two columns."""
    previous_column, next_column = (
        shift_along_axis(v, v.ndim - 1, 1, reverse, 0) for reverse in (False, True)
    )
    return make_complex(
        where(w_imag < 0, previous_column, v),
        where(w_imag > 0, next_column, where(w_imag == 0, 0, -v)),
    )


def _compute_eig_tangents(w: Array, v: Array, da: Array) -> tuple[Array, Array]:
    """Return (dw, dv), preserving LAPACK's normalization: unit norm and a real largest element."""
    projected = Solve()(matmul(da, v), v)
    dv = matmul(v, _divide_off_diagonal(projected, _compute_gaps(w)))
    largest = as_row(find_extremum_index("max", absolute(v), v.ndim - 2, dtypes.int32))
    is_largest = iota(v.shape[-2], v.ndim - 2, v.ndim) == largest
    dphase = imag(sum_columns(where(is_largest, dv, 0)) / sum_columns(where(is_largest, v, 0)))
    dnorm = real(sum_columns(conj(v) * dv))
    return diagonal(projected), dv - v * as_row(dnorm + 1j * dphase)


@frozen
class SVD(MatrixPrimitive):
    """U, the descending singular values and V's adjoint. Without `vectors`, only the values."""

    vectors: bool
    full: bool = False
    driver: str = "gesdd"
    multiple_results = True

    def abstract_eval(self, a: ArrayType) -> list[ArrayType]:
        m, n, k = *a.shape[-2:], min(a.shape[-2:])
        if not self.vectors:
            return [make_real_type(a, k)]
        return [
            make_batched_type(a, m, m if self.full else k),
            make_real_type(a, k),
            make_batched_type(a, n if self.full else k, n),
        ]

    def expand_to_lapack(self, a: Array) -> list[Array]:
        (m, n), k, real = a.shape[-2:], min(a.shape[-2:]), dtypes.to_real(a.dtype)
        job, is_gesdd = "SA"[self.full] if self.vectors else "N", self.driver == "gesdd"
        width, height = (m, n) if self.full else (k, k)
        vectors = Output((m, width), a.dtype), Output((height, n), a.dtype)
        u, vh = vectors if self.vectors else (IGNORED, IGNORED)
        work_count, real_count = self._count_workspace(a)
        fix = "Use scipy.linalg.svd with lapack_driver='gesvd', or compute_uv=False."
        check_workspace(self.driver, a, max(work_count, real_count), fix if is_gesdd else "")
        _, s, *outputs = call_lapack(
            self.driver, a, *[job] * (2 - is_gesdd), m, n, InOut(a), m, Output((k,), real), u, m,
            vh,
            height, Workspace(a.dtype), *include_if_complex(a, Workspace(real, real_count)),
            *[Workspace(dtypes.int32, 8 * k)] * is_gesdd, STATUS, iterative=True,
        )  # fmt: skip
        return [*outputs[:1], s, *outputs[1:]]

    def _count_workspace(self, a: Array) -> tuple[int, int]:
        """Return the lengths of LAPACK's `work` (an upper bound) and `rwork` for `a`."""
        k, length = sorted(a.shape[-2:])
        is_complex, starts_with_qr = a.dtype.kind == "c", length >= 11 * k // 6
        if not self.vectors:
            return 0, 7 * k
        if self.driver == "gesvd":
            return k * (k + 3 * BLOCK_SIZE), 7 * k
        if not is_complex:
            return (3 + starts_with_qr) * k * k + 7 * k + length * self.full, 0
        return 0, k * max(5 * k + 5, 0 if length > 10 * k else 2 * length + 2 * k + 1)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        (a,), (da,) = primals, tangents
        if self.vectors and self.full and a.shape[-2] != a.shape[-1]:
            message = (
                f"The full SVD of {a.aval} has no derivative: its extra vectors are arbitrary."
            )
            raise make_error(NotImplementedError, message, fix="Pass full_matrices=False.")
        u, s, vh = SVD(True, driver=self.driver).bind(a)
        v = adjoint(vh)
        ds, da_v = _ProjectTangent().bind(da, u, v, s)
        ds = real(ds)
        if not self.vectors:
            return [s], [ds]
        # The usual divisor is a difference of squares, which would overflow or underflow.
        projected = matmul(adjoint(u), da_v)
        hermitian_term = _divide_off_diagonal(hermitian_part(projected), _compute_gaps(s))
        skew_term = _divide_off_diagonal(
            (projected - adjoint(projected)) * 0.5, as_row(s) + as_column(s)
        )

        def divide_columns(dx: Array) -> Array:
            divisors = convert(as_row(where(s == 0, 1, s)), dx.dtype)
            return where(as_row(s == 0), 0, _divide_tangent(dx, divisors))

        rotation = hermitian_term + skew_term
        # Only the relative phase of u and v is determined. Assign its tangent to U.
        if a.dtype.kind == "c":
            rotation = rotation + divide_columns(diagonal_part(projected - real(projected)))
        du, dv = matmul(u, rotation), matmul(v, hermitian_term - skew_term)
        if a.shape[-2] > a.shape[-1]:
            du = du + divide_columns(da_v - matmul(u, projected))
        if a.shape[-2] < a.shape[-1]:
            dv = dv + divide_columns(matmul(adjoint(da), u) - matmul(v, adjoint(projected)))
        return [u, s, vh], [du, ds, adjoint(dv)]


@frozen
class Polar(MatrixPrimitive):
    """The factor `u` of a square or tall `a = u @ h`. It is smooth wherever `a` has full rank."""

    def abstract_eval(self, a: ArrayType) -> ArrayType:
        return a.strip_weak_type()

    def expand_to_lapack(self, a: Array) -> Array:
        u, _, vh = SVD(True).expand_to_lapack(a)
        return matmul(u, vh)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        (a,), (da,) = primals, tangents
        u = self(a)
        h, projected = matmul(adjoint(u), a), matmul(adjoint(u), da)
        du = matmul(u, Sylvester()(projected - adjoint(projected), h, h))
        if a.shape[-2] > a.shape[-1]:
            # A singular `h` divides by 0 outside the solve, so that a zero tangent stays 0.
            pivots = diagonal(LU().bind(stop_gradient(h))[0])
            is_regular = as_column(as_column(reduce("and", pivots != 0, [a.ndim - 2])))
            residual = _divide_tangent(da - matmul(u, projected), convert(is_regular, a.dtype))
            regular = where(is_regular, h, identity(h.aval))
            du = du + matrix_transpose(Solve(transposed=True)(matrix_transpose(residual), regular))
        return u, du
