"""One pass of a fast Fourier transform: a batch of short, fully unrolled transforms.

Only the compiler creates this primitive. Real and imaginary parts are separate arrays, so that a
vector holds the same element of adjacent transforms and needs no shuffles.
"""

import cmath
import math
from collections.abc import Iterator, Sequence

from pullback.core.frozen import frozen
from pullback.core.primitive import Primitive
from pullback.core.types import ArrayType
from pullback.expr import index_ops, scalar_ops
from pullback.expr.nodes import Expr, Indices, Operand


@frozen
class Butterflies(Primitive):
    """Operands (real, imag) of [before, radix, rest, after], and twiddles of [2, radix, rest].

    The result is [before, 2, rest, radix, after]: the transforms along `radix`, times the twiddles.
    The twiddles are omitted if `rest` is 1. `radix` and `rest` swap, as in Stockham's algorithm, so
    the last pass leaves the spectrum in natural order.
    """

    def abstract_eval(self, real: ArrayType, *_: ArrayType) -> ArrayType:
        before, radix, rest, after = real.shape
        return real.with_shape((before, 2, rest, radix, after))

    def lower_transform(
        self, indices: Indices, real: Operand, imag: Operand, twiddles: Operand | None = None
    ) -> Iterator[tuple[Indices, Expr]]:
        """Yield (result indices, value) for the transform at `indices` = (before, rest, after)."""
        (a, j, t), parts = (
            indices,
            (index_ops.make_constant_index(0), index_ops.make_constant_index(1)),
        )
        ks = list(map(index_ops.make_constant_index, range(real.shape[1])))
        for k, y in zip(
            ks, _compute_dft([_Complex(real[a, k, j, t], imag[a, k, j, t]) for k in ks])
        ):
            if twiddles and k.offset:
                y = y * _Complex(*[twiddles[part, k, j] for part in parts])
            yield from (((a, part, j, k, t), value) for part, value in zip(parts, (y.re, y.im)))


@frozen
class _Complex:
    re: Expr
    im: Expr

    def __add__(self, z: "_Complex") -> "_Complex":
        return _Complex(
            scalar_ops.apply("add", self.re, z.re), scalar_ops.apply("add", self.im, z.im)
        )

    def __sub__(self, z: "_Complex") -> "_Complex":
        return _Complex(
            scalar_ops.apply("sub", self.re, z.re), scalar_ops.apply("sub", self.im, z.im)
        )

    def __mul__(self, z: "_Complex") -> "_Complex":
        rotated = self.multiply_by_i()
        parts = (scalar_ops.apply("mul", x, z.im) for x in (rotated.re, rotated.im))
        return _Complex(*parts).add_scaled(self, z.re)

    def multiply_by_i(self) -> "_Complex":
        return _Complex(scalar_ops.apply("neg", self.im), self.re)  # LLVM folds the negation.

    def add_scaled(self, z: "_Complex", factor: Expr) -> "_Complex":
        """Return `self + z * factor`, for a real `factor`."""
        pairs = (z.re, self.re), (z.im, self.im)
        return _Complex(*[scalar_ops.apply("fma", x, factor, addend) for x, addend in pairs])

    def make_constant(self, value: float) -> Expr:
        return scalar_ops.constant(value, self.re.dtype)

    def apply_twiddle(self, k: int, n: int) -> "_Complex":
        """Return `self * exp(-2 pi i k / n)`."""
        if 4 * k % n:
            root = cmath.rect(1, -math.tau * k / n)
            return self * _Complex(self.make_constant(root.real), self.make_constant(root.imag))
        return self.multiply_by_i().apply_twiddle(4 * k + n, 4 * n) if k % n else self


def _compute_dft(xs: Sequence[_Complex]) -> list[_Complex]:
    """Return the discrete Fourier transform of `xs`, by the Cooley-Tukey recursion."""
    n = len(xs)
    if n == 2:
        return [xs[0] + xs[1], xs[0] - xs[1]]
    radix = next(factor for factor in range(2, n + 1) if n % factor == 0)
    if radix == n:
        return _compute_odd_length_dft(xs)
    parts = [_compute_dft(xs[i::radix]) for i in range(radix)]
    columns = [
        _compute_dft([part[k].apply_twiddle(i * k, n) for i, part in enumerate(parts)])
        for k in range(n // radix)
    ]
    return [y for row in zip(*columns) for y in row]


def _compute_odd_length_dft(xs: Sequence[_Complex]) -> list[_Complex]:
    """Return the DFT of `xs` by its definition. Frequencies k and -k reuse the same two sums."""
    n, head = len(xs), xs[0]
    pairs = {j: (xs[j] + xs[-j], (xs[-j] - xs[j]).multiply_by_i()) for j in range(1, n // 2 + 1)}
    ys = [sum((pair_sum for pair_sum, _ in pairs.values()), head)] * n
    for k in pairs:
        even, odd = head, _Complex(head.make_constant(-0.0), head.make_constant(-0.0))
        for j, (pair_sum, pair_difference) in pairs.items():
            root = cmath.rect(1, math.tau * j * k / n)
            even = even.add_scaled(pair_sum, head.make_constant(root.real))
            odd = odd.add_scaled(pair_difference, head.make_constant(root.imag))
        ys[k], ys[-k] = even + odd, even - odd
    return ys
