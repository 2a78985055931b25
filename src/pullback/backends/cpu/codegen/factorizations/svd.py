"""The singular value decomposition: bidiagonalization, then Demmel and Kahan's QR iteration."""

import math
from collections.abc import Sequence
from typing import cast

from pullback.backends.cpu.codegen.factorizations.arrays import (
    Matrix,
    Scratch,
    Vector,
    swap_vectors,
)
from pullback.backends.cpu.codegen.factorizations.iteration import (
    Block,
    QRIteration,
    normalize_matrix,
    sort_ascending,
)
from pullback.backends.cpu.codegen.factorizations.orthogonal import (
    Reflectors,
    Rotation,
    factor_qr,
    get_smallest_normal,
    get_unit_roundoff,
    hypot,
    make_rotation,
    maximum,
)
from pullback.loops.ir import Value
from pullback.loops.vmath.floats import copysign


def emit_svd(
    scratch: Scratch, a: Matrix, vector_counts: Sequence[int]
) -> tuple[Vector, list[Matrix]]:
    """Return the singular values of `a`, and U and V (LAPACK's `gesdd`).

    `vector_counts` has the column counts of U and V, or is empty to omit them.
    """
    k, is_wide = min(a.shape), a.shape[0] < a.shape[1]
    scaling = normalize_matrix(a)
    vectors = [scratch.allocate_identity(*shape) for shape in zip(a.shape, vector_counts)]
    cores = [x.crop(k, k) for x in vectors]
    iteration = _BidiagonalIteration(scratch, k, *cores)
    q = None
    if max(a.shape) >= 11 * k // 6:
        q = factor_qr(scratch, a.transpose() if is_wide else a)
        r = scratch.allocate_matrix(k, k)
        with r.loop_over_elements() as index:
            r[index] = q.vectors[index]
        r.clear_lower_triangle()
        a = r.transpose() if is_wide else r
    is_lower = is_wide and not q
    left, right = _bidiagonalize(scratch, a.transpose() if is_lower else a, iteration)
    if is_lower:
        iteration.rotate_to_upper()
    has_converged = iteration.diagonalize()
    iteration.remove_signs()
    sort_ascending(iteration.d.reverse(), [x.reverse_columns() for x in cores])
    if vectors:
        targets = cores if q else vectors[::-1] if is_lower else vectors
        left.multiply(targets[0])
        right.multiply(targets[1].drop_first_row())
        if q:
            q.multiply(vectors[is_wide])
    scaling.restore(iteration.d, vectors, has_converged)
    return iteration.d, vectors


def _bidiagonalize(
    scratch: Scratch, a: Matrix, iteration: QRIteration
) -> tuple[Reflectors, Reflectors]:
    """Reduce the square or tall `a` to the diagonals of `iteration` (LAPACK's `gebd2`).

    Return the left reflectors, and the right ones, which act on all rows of V but the first.
    """
    left = Reflectors.from_storage(scratch, a)
    right = Reflectors.from_storage(scratch, a.transpose().drop_first_row())
    with a.b.loop(iteration.size) as k:
        left.eliminate_column(k)
        iteration.d[k] = a[k, k]
        with a.b.if_then(k < iteration.size - 1):
            right.eliminate_column(k)
            iteration.e[k] = a[k, k + 1]
    return left, right


class _BidiagonalIteration(QRIteration):
    """LAPACK's `bdsqr`. It accumulates the rotations in the columns of `u` and `v`."""

    def __init__(
        self, scratch: Scratch, size: int, u: Matrix | None = None, v: Matrix | None = None
    ) -> None:
        super().__init__(scratch, size)
        self.u, self.v = u, v
        self.threshold = self.b.variable(0, self.type)
        """The magnitude up to which any element of `e` is negligible."""
        self.bounds = scratch.allocate_vector(size)
        """Their minimum over a block estimates its smallest singular value."""
        self.eps = get_unit_roundoff(self.threshold.value)
        self.tolerance = max(10, self.eps**-0.125) * self.eps

    def rotate_to_upper(self) -> None:
        """Given `e` as the subdiagonal, rotate the matrix from the left to an upper bidiagonal."""
        d, e = self.d, self.e
        with self.b.loop(e.size) as i:
            rotation, d[i] = make_rotation(d[i], e[i])
            e[i], d[i + 1] = rotation.s * d[i + 1], rotation.c * d[i + 1]
            rotation.rotate_columns(self.u, i)

    def remove_signs(self) -> None:
        """Move the signs of `d` into the vectors."""
        b, vectors = self.b, self.u if self.size == 1 else self.v
        with b.loop(self.size) as j:
            sign = copysign(b.constant(1, self.type), self.d[j])
            self.d[j] *= sign
            if vectors:
                with b.loop(self.size) as i:
                    vectors[i, j] *= sign

    def _advance_bound(self, i: Value, coupling: Value) -> Value:
        """Compute and return `bounds[i + 1]`, given the magnitude `coupling` of `e[i]`."""
        ratio = self.b.select(coupling > 0, self.bounds[i] / (self.bounds[i] + coupling), 1)
        self.bounds[i + 1] = bound = abs(self.d[i + 1]) * ratio
        return cast(Value, bound)

    def split(self) -> None:
        b, e, n = self.b, self.e, self.size
        self.bounds[0] = abs(self.d[0])
        smallest = b.variable(self.bounds[0])
        with b.loop(n - 1) as i:
            bound = self._advance_bound(i, abs(e[i]))
            smallest.value = b.select(bound < smallest.value, bound, smallest.value)
        floor = b.constant(6 * n * n * get_smallest_normal(smallest.value), self.type)
        self.threshold.value = maximum(smallest.value * (self.tolerance / math.sqrt(n)), floor)
        with b.loop(n - 1) as i:
            e.update(abs(e[i]) <= self.threshold.value, i, 0)

    def should_reverse(self, first: Value, last: Value) -> Value:
        return cast(Value, first < last)

    def reverse_vectors(self, mask: Value) -> None:
        # The reversed matrix is lower bidiagonal, so it is transposed too.
        if self.u and self.v:
            with self.b.loop(self.size) as j:
                swap_vectors(mask, self.u.get_column(j), self.v.reverse_columns().get_column(j))

    def deflate(self, block: Block) -> None:
        """The relative tests skip 2 x 2 blocks, which `diagonalize_pair` solves."""
        b, d, e = self.b, self.d, self.e
        with b.loop(e.size) as step:
            i = e.size - 1 - step
            is_bottom = e[i + 1].eq(0) & (abs(e[i - 1]) > self.threshold.value)
            limit = b.select(is_bottom, self.tolerance * abs(d[i + 1]), 0)
            limit = b.select(block.contains_pair(d.splat_index(i)), limit, 0)
            e.update(abs(e[i]) <= maximum(limit, self.threshold.value), i, 0)
        self.bounds[0] = abs(d[0])
        with b.loop(e.size) as i:
            is_long = abs(e[i - 1]) + abs(e[i + 1]) > 0
            limit = b.select(is_long, self.tolerance * self.bounds[i], 0)
            limit = b.select(block.contains_pair(d.splat_index(i)), limit, 0)
            e.update(abs(e[i]) <= limit, i, 0)
            self._advance_bound(i, abs(e[i]))

    def _choose_shift(self, block: Block, top: Value) -> Value:
        """Return the smaller singular value of the last 2 x 2 block, or 0 if subtracting it would
        lose relative accuracy or have no effect on the first diagonal element `top`.
        """
        b, d, e = self.b, self.d, self.e
        smallest, largest = b.variable(abs(top)), b.variable(abs(top))
        with self.loop_over_pairs(block) as (i, mask, _):
            bound = b.select(mask, self.bounds[i + 1], math.inf)
            smallest.value = b.select(bound < smallest.value, bound, smallest.value)
            magnitude = b.select(mask, maximum(abs(d[i + 1]), abs(e[i])), 0)
            largest.value = maximum(magnitude, largest.value)
        f, g, h = abs(d.gather(block.last - 1)), e.gather(block.last - 1), abs(d.gather(block.last))
        shift = 2 * f / (hypot(f + h, g) + hypot(f - h, g)) * h
        min_ratio = max(self.eps, 0.01 * self.tolerance) / (self.size * self.tolerance)
        is_useful = shift >= math.sqrt(self.eps) * abs(top)
        return b.select(is_useful & (smallest.value > min_ratio * largest.value), shift, 0)

    def sweep(self, block: Block) -> None:
        """Lanes with a zero shift use the variant that has no subtractions."""
        b, d, e = self.b, self.d, self.e
        top = d.gather(block.first)
        shift = self._choose_shift(block, top)
        shifted = (abs(top) - shift) * (copysign(b.constant(1, self.type), top) + shift / top)
        pivot = b.variable(top)
        cosine, sine = b.variable(1, self.type), b.variable(0, self.type)
        with self.loop_over_pairs(block) as (i, mask, is_first):
            is_unshifted = shift.eq(0)
            f = b.select(is_unshifted, pivot.value, b.select(is_first, shifted, e[i - 1]))
            right, r = make_rotation(f, b.select(is_unshifted | is_first, e[i], sine.value * e[i]))
            e.update(mask & ~is_first, i - 1, b.select(is_unshifted, sine.value * r, r))
            diagonal, upper = right.apply(d[i], cosine.value * e[i])
            diagonal = b.select(is_unshifted, cosine.value * r, diagonal)
            bulge, next_diagonal = right.s * d[i + 1], right.c * d[i + 1]
            pivot.value = b.select(mask, next_diagonal, pivot.value)
            left, diagonal = make_rotation(diagonal, bulge)
            upper, next_diagonal = left.apply(b.select(is_unshifted, 0, upper), next_diagonal)
            d.update(mask, i, diagonal)
            d.update(mask, i + 1, next_diagonal)
            e.update(mask, i, upper)
            cosine.value, sine.value = left = left.restrict(mask)
            left.rotate_columns(self.u, i)
            right.restrict(mask).rotate_columns(self.v, i)

    def diagonalize_pair(self, mask: Value, i: Value) -> None:
        b, top, bottom = self.b, self.d[i], self.d[i + 1]
        is_swapped = abs(bottom) > abs(top)
        f, h = b.select(is_swapped, bottom, top), b.select(is_swapped, top, bottom)
        major, minor, left, right = _decompose_triangle(f, self.e[i], h)
        self.d.update(mask, i, major)
        self.d.update(mask, i + 1, minor)
        for matrix, rotation, other in ((self.u, left, right), (self.v, right, left)):
            c, s = (
                b.select(is_swapped, other.s, rotation.c),
                b.select(is_swapped, other.c, rotation.s),
            )
            Rotation(c, s).restrict(mask).rotate_columns(matrix, i)


def _decompose_triangle(f: Value, g: Value, h: Value) -> tuple[Value, Value, Rotation, Rotation]:
    """Return the signed singular values of [[f, g], [0, h]], where `|f| >= |h|` and `g != 0`, and
    its left and right rotations. All have small relative errors (LAPACK's `lasv2`).
    """
    b, one = f.builder, f.builder.constant(1, f.type)
    gap, slope = (abs(f) - abs(h)) / abs(f), g / f
    total = 2 - gap
    outer, inner = hypot(total, slope), hypot(gap, slope)
    growth = 0.5 * (outer + inner)
    inner_term = b.select(gap.eq(0), copysign(one, slope), slope / (inner + gap))
    tangent = 0.5 * (slope / (outer + total) + inner_term) * (1 + growth)
    right, _ = make_rotation(one, tangent)
    is_g_dominant = abs(f) < get_unit_roundoff(f) * abs(g)
    major, minor, left_c, left_s, right_c, right_s = (
        b.select(is_g_dominant, limit, general)
        for limit, general in (
            (g, f * growth),
            (f / g * h, h / growth),
            (one, b.fma(right.s, slope, right.c) / growth),
            (h / g, h / f * right.s / growth),
            (f / g, right.c),
            (one, right.s),
        )
    )
    return major, minor, Rotation(left_c, left_s), Rotation(right_c, right_s)
