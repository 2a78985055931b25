"""The symmetric eigenvalue problem: tridiagonalization, then the implicit QR iteration."""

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
    get_smallest_normal,
    get_unit_roundoff,
    hypot,
    make_rotation,
)
from pullback.loops.ir import Value
from pullback.loops.vmath.floats import copysign


def emit_eigh(
    scratch: Scratch, a: Matrix, is_lower: bool, has_vectors: bool
) -> tuple[Vector, list[Matrix]]:
    """Return the eigenvalues of one triangle of `a`, and any eigenvectors (LAPACK's `syevd`)."""
    b, n = a.b, a.shape[0]
    z = scratch.allocate_identity(n, n) if has_vectors else None
    iteration = _TridiagonalIteration(scratch, n, z)
    d, e = iteration.d, iteration.e
    if not is_lower:  # The upper triangle is reduced from its last column.
        a, d, e = a.reverse_rows().reverse_columns(), d.reverse(), e.reverse()
    with b.loop(n) as j, b.loop(n, j + 1) as i:
        a[j, i] = a[i, j]
    scaling = normalize_matrix(a)
    q = _tridiagonalize(scratch, a, d, e)
    has_converged, vectors = iteration.diagonalize(), [z] if z else []
    sort_ascending(iteration.d, vectors)
    if z:
        q.multiply((z if is_lower else z.reverse_rows()).drop_first_row())
    scaling.restore(iteration.d, vectors, has_converged)
    return iteration.d, vectors


def _tridiagonalize(scratch: Scratch, a: Matrix, d: Vector, e: Vector) -> Reflectors:
    """Reduce `a` to the diagonals `d` and `e`. The reflectors act on all rows but the first."""
    q = Reflectors.from_storage(scratch, a.drop_first_row())
    d[0] = a[0, 0]
    with a.b.loop(e.size) as k:
        q.eliminate_column(k)
        q.reflect(k, a.transpose().drop_first_row(), k + 1)
        e[k], d[k + 1] = a[k + 1, k], a[k + 1, k + 1]
    return q


class _TridiagonalIteration(QRIteration):
    """LAPACK's `steqr`. It accumulates the rotations in the columns of `z`."""

    def __init__(self, scratch: Scratch, size: int, z: Matrix | None) -> None:
        super().__init__(scratch, size)
        self.z = z

    def split(self) -> None:
        with self.b.loop(self.size - 1) as i:
            x, product = self.e[i], abs(self.d[i] * self.d[i + 1])
            limit = self.b.fma(product, get_unit_roundoff(x) ** 2, get_smallest_normal(x))
            self.e[i] = self.b.select(x * x <= limit, 0, x)

    def deflate(self, block: Block) -> None:
        self.split()

    def should_reverse(self, first: Value, last: Value) -> Value:
        return cast(Value, first <= last)

    def reverse_vectors(self, mask: Value) -> None:
        if self.z:
            with self.b.loop(self.size // 2) as j:
                swap_vectors(mask, self.z.get_column(j), self.z.reverse_columns().get_column(j))

    def sweep(self, block: Block) -> None:
        b, d, e = self.b, self.d, self.e
        corner, coupling = d.gather(block.last), e.gather(block.last - 1)
        ratio = (d.gather(block.last - 1) - corner) / (2 * coupling)
        root = copysign(b.op("sqrt", b.fma(ratio, ratio, 1)), ratio)
        shifted = d.gather(block.first) - corner + coupling / (ratio + root)  # Wilkinson's shift.
        cosine, sine = b.variable(1, self.type), b.variable(0, self.type)
        with self.loop_over_pairs(block) as (i, mask, is_first):
            bulge, off_diagonal = b.select(is_first, e[i], sine.value * e[i]), cosine.value * e[i]
            rotation, norm = make_rotation(b.select(is_first, shifted, e[i - 1]), bulge)
            e.update(mask & ~is_first, i - 1, norm)
            c, s = rotation
            r = b.fma(d[i + 1] - d[i], s, 2 * c * off_diagonal)
            d.update(mask, i, b.fma(s, r, d[i]))
            d.update(mask, i + 1, b.fma(-s, r, d[i + 1]))
            e.update(mask, i, b.fma(c, r, -off_diagonal))
            cosine.value, sine.value = rotation = rotation.restrict(mask)
            rotation.rotate_columns(self.z, i)

    def diagonalize_pair(self, mask: Value, i: Value) -> None:
        """Put the eigenvalue of larger magnitude first (LAPACK's `laev2`)."""
        b, top, bottom, coupling = self.b, self.d[i], self.d[i + 1], self.e[i]
        trace, difference = top + bottom + 0.0, top - bottom + 0.0
        gap = hypot(difference, 2 * coupling)
        major = 0.5 * (trace + copysign(gap, trace))
        is_top_larger = abs(top) > abs(bottom)
        larger, smaller = b.select(is_top_larger, top, bottom), b.select(is_top_larger, bottom, top)
        minor = larger / major * smaller - coupling / major * coupling
        self.d.update(mask, i, major)
        self.d.update(mask, i + 1, b.select(trace.eq(0), -major, minor))
        # (x, y) is an eigenvector. Its larger component is made positive.
        x, y = -2 * coupling, difference + copysign(gap, difference)
        norm = copysign(hypot(x, y), b.select(abs(y) > abs(x), y, x))
        c, s = x / norm, y / norm
        is_minor = copysign(gap, trace).eq(copysign(gap, difference))
        rotation = Rotation(b.select(is_minor, -s, c), b.select(is_minor, c, s))
        rotation.restrict(mask).rotate_columns(self.z, i)
