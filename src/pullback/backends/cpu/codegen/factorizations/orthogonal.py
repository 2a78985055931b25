"""Householder reflections and Givens rotations, with LAPACK's sign conventions."""

from dataclasses import dataclass
from typing import NamedTuple

from pullback.backends.cpu.codegen.factorizations.arrays import Matrix, Scratch, Vector
from pullback.loops.ir import Operand, Value
from pullback.loops.vmath.floats import copysign, get_format


def maximum(x: Value, y: Value) -> Value:
    return x.builder.select(x > y, x, y)


def get_unit_roundoff(x: Value) -> float:
    return 2.0 ** -(get_format(x).fraction_bits + 1)


def get_smallest_normal(x: Value) -> float:
    return 2.0 ** (1 - get_format(x).bias)


def get_max_safe_exponent(x: Value) -> int:
    """Return an exponent at which squares stay finite despite growth from norms and shifts."""
    return get_format(x).bias // 2 - 20


def _choose_scale(magnitude: Value, may_overflow: bool = False) -> tuple[Value, Value]:
    """Return a power of two that makes the square of `magnitude` normal, and its reciprocal."""
    b, one = magnitude.builder, magnitude.builder.constant(1, magnitude.type)
    fraction_bits, half_range = get_format(magnitude).fraction_bits, get_format(magnitude).bias // 2
    factor = 2.0 ** (half_range + fraction_bits)
    is_small = magnitude < 2.0 ** (fraction_bits - half_range)
    scale, inverse = b.select(is_small, factor, one), b.select(is_small, 1 / factor, one)
    if not may_overflow:
        return scale, inverse
    is_large = magnitude > 2.0 ** get_max_safe_exponent(magnitude)
    return b.select(is_large, 1 / factor, scale), b.select(is_large, factor, inverse)


def hypot(x: Value, y: Value) -> Value:
    """Return the norm of (x, y), whose squares may underflow but must not overflow."""
    return abs(make_rotation(x, y)[1])


class Rotation(NamedTuple):
    """The matrix [[c, s], [-s, c]]."""

    c: Value
    s: Value

    def apply(self, x: Value, y: Value) -> tuple[Value, Value]:
        b = x.builder
        return b.fma(self.c, x, self.s * y), b.fma(self.c, y, -(self.s * x))

    def restrict(self, mask: Value) -> "Rotation":
        """Return this rotation in the lanes of `mask`, and the identity in the others."""
        return Rotation(mask.builder.select(mask, self.c, 1), mask.builder.select(mask, self.s, 0))

    def rotate_columns(self, matrix: Matrix | None, j: Value) -> None:
        """Apply the rotation to columns `j` and `j + 1` of `matrix`, if there is one."""
        if matrix is not None:
            x, y = matrix.get_column(j), matrix.get_column(j + 1)
            with matrix.b.loop(x.size) as i:
                x[i], y[i] = self.apply(x[i], y[i])


def make_rotation(f: Value, g: Value) -> tuple[Rotation, Value]:
    """Return the rotation with `c >= 0` that maps (f, g) to (r, 0), and r (LAPACK's `lartg`)."""
    b, magnitude = f.builder, maximum(abs(f), abs(g))
    scale, inverse = _choose_scale(magnitude)
    f, g = f * scale, g * scale
    r = copysign(b.op("sqrt", b.fma(f, f, g * g)), f + 0.0)  # The addition turns -0 into 0.
    return Rotation(f / r, g / r).restrict(magnitude > 0), r * inverse


@dataclass(frozen=True)
class Reflectors:
    """A product of reflections `I - taus[k] * v @ v.T`.

    Each `v` is zero above row `k` and 1 in it. Its other rows are in column `k` of `vectors`.
    """

    vectors: Matrix
    taus: Vector

    @staticmethod
    def from_storage(scratch: Scratch, vectors: Matrix) -> "Reflectors":
        """Return uninitialized reflectors, which `eliminate_column` computes from `vectors`."""
        return Reflectors(vectors, scratch.allocate_vector(min(vectors.shape)))

    def eliminate_column(self, k: Value) -> None:
        """Compute reflection `k`, which zeroes column `k` below the diagonal (LAPACK's `larfg`),
        and apply it to the later columns.
        """
        b, x = self.vectors.b, self.vectors.get_column(k)
        largest = b.variable(0, x.type)
        with b.loop(x.size, k + 1) as i:
            largest.value += abs(x[i])  # Unlike a maximum, a sum propagates NaN.
        needs_reflection = largest.value.ne(0)
        scale, inverse = _choose_scale(largest.value + abs(x[k]), may_overflow=True)
        alpha = x[k] * scale
        squared_norm = b.variable(alpha * alpha)
        with b.loop(x.size, k + 1) as i:
            scaled = x[i] * scale
            squared_norm.value = b.fma(scaled, scaled, squared_norm.value)
        beta = -copysign(b.op("sqrt", squared_norm.value), alpha)
        self.taus[k] = b.select(needs_reflection, (beta - alpha) / beta, 0)
        reciprocal = b.select(needs_reflection, 1 / (alpha - beta), 0)
        with b.loop(x.size, k + 1) as i:
            x[i] = x[i] * scale * reciprocal
        x.update(needs_reflection, k, beta * inverse)
        self.reflect(k, self.vectors, k + 1)

    def reflect(self, k: Value, matrix: Matrix, first_column: Operand = 0) -> None:
        """Multiply the columns of `matrix` from `first_column` on by reflection `k`."""
        b, v, tau = matrix.b, self.vectors.get_column(k), self.taus[k]
        with b.loop(matrix.shape[1], first_column) as j:
            x = matrix.get_column(j)
            product = b.variable(x[k])
            with b.loop(v.size, k + 1) as i:
                product.value = b.fma(v[i], x[i], product.value)
            # An identity must preserve an infinite element.
            weight = b.select(tau.eq(0), 0, -tau * product.value)
            x[k] += weight
            with b.loop(v.size, k + 1) as i:
                x[i] = b.fma(weight, v[i], x[i])

    def multiply(self, matrix: Matrix, is_identity: bool = False) -> None:
        """Multiply `matrix` from the left by the product of all reflections."""
        with matrix.b.loop(self.taus.size) as step:
            k = self.taus.size - 1 - step
            self.reflect(k, matrix, k if is_identity else 0)


def factor_qr(scratch: Scratch, a: Matrix) -> Reflectors:
    """Overwrite the upper triangle of `a` with R, and return Q (LAPACK's `geqr2`)."""
    q = Reflectors.from_storage(scratch, a)
    with a.b.loop(q.taus.size) as k:
        q.eliminate_column(k)
    return q
