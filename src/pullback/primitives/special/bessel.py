"""Bessel functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core.array import Array, Values
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.types import ArrayType
from pullback.eager.rules import EagerRules
from pullback.primitives import coefficients
from pullback.primitives.arithmetic import sign, sqrt
from pullback.primitives.elementwise import Elementwise, combine_parts, where
from pullback.primitives.shapes import get_batch_dim, iota
from pullback.primitives.slices import concatenate, take_range
from pullback.primitives.special.base import define_callback, define_special
from pullback.primitives.special.elementary import evaluate_series
from pullback.primitives.special.rational import evaluate_rational
from pullback.primitives.transcendental import exp, wrap_scipy_function


@frozen
class BesselOrders(Primitive, EagerRules):
    """J_0(z) to J_(count - 1)(z), along a new first axis. One recurrence gives them all."""

    count: int

    def abstract_eval(self, z: ArrayType) -> ArrayType:
        return jv.abstract_eval(z).with_shape((self.count, *z.shape))

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return results[0].size <= 16  # SciPy takes almost 1 µs per element.

    def impl(self, z: Values) -> Any:
        return jv.impl(np.arange(self.count).reshape(-1, *[1] * z.ndim), z)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
        (dz,), extended = tangents, BesselOrders(self.count + 1)(*primals)
        assert dz is not None

        def take_orders(start: int, stop: int) -> Array:
            return take_range(extended, 0, range(start, stop))

        previous_orders = concatenate([-take_orders(1, 2), take_orders(0, self.count - 1)], 0)
        return take_orders(0, self.count), dz * (
            (previous_orders - take_orders(1, self.count + 1)) * 0.5
        )

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        return self(*args), get_batch_dim(dims) + 1

    def decompose(self, z: Array) -> Array:
        return jv(self.make_orders(z), z)

    def make_orders(self, z: Array) -> Array:
        return iota(self.count, 0, z.ndim + 1, z.dtype)


def _compute_i0e(x: Array) -> Array:
    t = 1 / (abs(x) + 1)
    return sqrt(t) * evaluate_rational(coefficients.I0E, t)


def _compute_i1e(x: Array) -> Array:
    t = 1 / (abs(x) + 1)
    return where(t == 0, 0, x * t) * sqrt(t) * evaluate_rational(coefficients.I1E, t)


def _remove_scaling(x: Array, scaled: Array) -> Array:
    """Return `scaled * exp(|x|)`. The exponential alone overflows before the product does."""
    root = exp(0.5 * abs(x))
    return root * scaled * root


def _define_unscaled_numpy(scaled_name: str) -> Callable[[Values], Any]:
    """Return i0 or i1 in NumPy, from SciPy's `scaled_name`. SciPy's i0 and i1 overflow early."""

    def evaluate(x: Values) -> Any:
        root = np.exp(0.5 * np.abs(x, dtype=float))
        return root * wrap_scipy_function(scaled_name)(x.astype(float)) * root

    return evaluate


def _sum_i1_quotient_series(x: Array) -> Array:
    """Return i1(x) / x for |x| < 1, where the derivatives of the quotient would cancel."""
    orders = range(6 if x.dtype.itemsize == 4 else 10)
    return evaluate_series(
        0.25 * x * x, [0.5 / (math.factorial(k) * math.factorial(k + 1)) for k in orders]
    )


def _differentiate_i1(x: Array, y: Array) -> Array:
    quotient = where(abs(x) < 1, _sum_i1_quotient_series(x), y / x)
    return where(abs(y) == np.inf, abs(y), bessel_i0(x) - quotient)


def _differentiate_scaled(order: int, x: Array, y: Array) -> Array:
    """Differentiate i0e or i1e. For large |x| the recurrence cancels, so this uses DLMF 10.40.1."""
    threshold, term_count = (10, 14) if x.dtype.itemsize == 4 else (25, 24)
    t = 1 / abs(x)
    coefficients = compute_hankel_coefficients(order, term_count)
    derivatives = [-(k + 0.5) / math.sqrt(math.tau) * c for k, c in enumerate(coefficients)]
    far = where(t == 0, 0, t * sqrt(t) * evaluate_series(-t, derivatives))
    if order == 0:
        return where(abs(x) > threshold, sign(x) * far, bessel_i1e(x) - sign(x) * y)
    quotient = where(abs(x) < 1, _sum_i1_quotient_series(x) * exp(-sign(x) * x), y / x)
    return where(abs(x) > threshold, far, bessel_i0e(x) - quotient - sign(x) * y)


def compute_hankel_coefficients(order: int, term_count: int) -> list[float]:
    """Return the first `term_count` coefficients a_k(order) of DLMF 10.17.1."""
    coefficients = [1.0]
    for k in range(1, term_count):
        coefficients.append(coefficients[-1] * (4 * order**2 - (2 * k - 1) ** 2) / (8 * k))
    return coefficients


def _compute_hankel_numpy(n: Values, x: Values) -> Any:
    """Return jn + i yn by two terms of DLMF 10.17.5, for `x` far above n^2."""
    rotation = np.array([1 - 1j, -1 - 1j, -1 + 1j, 1 + 1j])[n.astype(np.int64) % 4]
    correction = 1 + 1j * ((n * n - 0.25) / 2 / x)
    return np.exp(1j * x) * rotation * correction / (math.sqrt(math.pi) * np.sqrt(x))


def _make_integer_order_impl(
    real_name: str, complex_name: str, limit_at_infinity: float
) -> Callable[..., Any]:
    """Wrap a SciPy Bessel function of (n, z), replacing its NaNs at 0 and infinity with limits."""
    is_entire = real_name in ("jv", "iv")

    def evaluate_real(n: Values, z: Values) -> Any:
        y = wrap_scipy_function(real_name)(n.astype(np.int64), z)
        if real_name in ("jv", "yn") and (is_huge := abs(z) > 1e9 * (1 + n * n)).any():
            hankel = _compute_hankel_numpy(n, abs(z))  # SciPy loses the phase.
            y = np.where(is_huge & (z > 0), hankel.real if is_entire else hankel.imag, y)
            y = np.where(is_huge & (z < 0) & is_entire, (1 - 2 * (n % 2)) * hankel.real, y)
        if is_entire and not z.all():  # An odd function keeps the sign of zero.
            y = np.where((z == 0) & (n % 2 == 1), z, y)
        if np.isfinite(y).all():
            return y
        is_limit = np.isinf(z) if real_name in ("jv", "yn") else (abs(z) > 1e9) & (abs(z) > 10 * n)
        return np.where(is_limit & ((z > 0) | is_entire), np.sign(z) ** n * limit_at_infinity, y)

    def evaluate(n: Values, z: Values) -> Any:
        if z.dtype.kind != "c":
            return evaluate_real(n, z)
        y = wrap_scipy_function(complex_name)(n.real, z)
        if is_entire:  # On the imaginary axis one part is 0, and SciPy's is a rounding error.
            is_imaginary, is_odd = (z.real == 0) & np.isfinite(z), n.real % 2 == 1
            y = combine_parts(
                np.where(is_imaginary & is_odd, 0, y.real),
                np.where(is_imaginary & ~is_odd, 0, y.imag),
            )
        if np.isfinite(y).all():
            return y
        # The modified functions oscillate along the imaginary axis, the others along the real.
        oscillating_part, other_part = (
            (z.imag, z.real) if real_name in ("iv", "kv") else (z.real, z.imag)
        )
        decays = np.isinf(oscillating_part) & np.isfinite(other_part)
        if real_name == "kv":
            decays = decays | ((other_part == np.inf) & ~np.isnan(oscillating_part))
        is_real = (z.imag == 0) & ((z.real >= 0) | is_entire) & ~np.isfinite(y)
        return np.where(is_real, evaluate_real(n.real, z.real), np.where(decays, 0, y))

    return evaluate


def _call_previous_order(op: Elementwise, n: Array, z: Array, reflection_sign: int) -> Array:
    """Return `op(n - 1, z)` by a non-negative order: op(-1, z) is `reflection_sign` * op(1, z)."""
    y = op(where(n == 0, 1, n - 1), z)
    return where(n == 0, -y, y) if reflection_sign < 0 else y


def _differentiate_singular(n: Array, z: Array, y: Array, previous: Array) -> Array:
    """Differentiate yn or kn, given `previous`, the recurrence's term of order n - 1."""
    overflows = z == 0 if z.dtype.kind == "c" else abs(y) == np.inf
    return where(overflows, -y, previous - n / z * y)


# fmt: off
bessel_i0e: Elementwise = define_special(
    "bessel_i0e", wrap_scipy_function("i0e"), _compute_i0e, lambda x,
    y: _differentiate_scaled(0, x, y))
bessel_i1e: Elementwise = define_special(
    "bessel_i1e", wrap_scipy_function("i1e"), _compute_i1e, lambda x,
    y: _differentiate_scaled(1, x, y))
bessel_i0: Elementwise = define_special(
    "i0", _define_unscaled_numpy("i0e"), lambda x: _remove_scaling(x, bessel_i0e(x)),
    lambda x, y: bessel_i1(x))
bessel_i1: Elementwise = define_special(
    "i1", _define_unscaled_numpy("i1e"), lambda x: _remove_scaling(x, bessel_i1e(x)),
    _differentiate_i1)
# Compiler-internal, so it needs no derivatives.
jv = define_callback("jv", wrap_scipy_function("jv"))
jn: Elementwise = define_callback(
    "jn", _make_integer_order_impl("jv", "jv", 0),
    None, lambda n, z, y: (jn(n - 1, z) - jn(n + 1, z)) * 0.5, kinds="fc")
iv: Elementwise = define_callback(
    "iv", _make_integer_order_impl("iv", "iv", np.inf),
    None, lambda n, z, y: (iv(n - 1, z) + iv(n + 1, z)) * 0.5, kinds="fc")
# yn and kn are singular at 0, so their derivatives may divide by z, which saves a call.
yn: Elementwise = define_callback(
    "yn", _make_integer_order_impl("yn", "yv", 0),
    None, lambda n, z, y: _differentiate_singular(n, z, y, _call_previous_order(yn, n, z, -1)),
    kinds="fc")
kn: Elementwise = define_callback(
    "kn", _make_integer_order_impl("kv", "kv", 0),
    None, lambda n, z, y: _differentiate_singular(n, z, y, -_call_previous_order(kn, n, z, 1)),
    kinds="fc")
# fmt: on
