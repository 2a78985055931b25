"""Elementwise arithmetic, comparisons and bit operations. All are total: none can trap.

In a tangent rule, `d` is an operand's tangent and `y` is the result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.primitives.derivative_rules import define_function, widen_halves
from pullback.primitives.elementwise import (
    Elementwise,
    Rule,
    apply_by_parts,
    combine_parts,
    imag,
    make_complex,
    pass_through,
    real,
    scalar_like,
    select,
    where,
)


def _evaluate_div(a: Values, b: Values) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    return np.where(b == 0, ~a.dtype.type(0), (a - np.fmod(a, b)) // b)


def _evaluate_rem(a: Values, b: Values) -> Any:
    return np.where(b == 0, a, np.fmod(a, b)) if a.dtype.kind in "iu" else np.fmod(a, b)


def _reinterpret_operands(f: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """Wrap `f` so that it reads its integer operands as `kind`: "i" (signed) or "u" (unsigned)."""
    return lambda *xs: np.asarray(f(*[x.view(f"{kind}{x.itemsize}") for x in xs])).astype(
        xs[0].dtype
    )


def _evaluate_clz(x: Values) -> Any:
    for shift in 1, 2, 4, 8, 16, 32:
        x = x | x >> shift
    return np.bitwise_count(~x)


def _compute_complex_mul(z: Array, w: Array) -> Array:
    a, b, c, d = real(z), imag(z), real(w), imag(w)
    return make_complex(a * c - b * d, a * d + b * c)


def _compute_complex_div(z: Array, w: Array) -> Array:
    """Return `z / w` by Smith's method: scaling by the larger part of `w` avoids overflow."""
    a, b, c, d = real(z), imag(z), real(w), imag(w)
    is_real_larger = absolute(c) >= absolute(d)
    large, small = select(is_real_larger, c, d), select(is_real_larger, d, c)
    ratio = where(large == 0, 0, small / large)
    scale = large + small * ratio
    real_numerator = select(is_real_larger, a + b * ratio, a * ratio + b)
    return make_complex(
        real_numerator / scale, select(is_real_larger, b - a * ratio, b * ratio - a) / scale
    )


def _define_real_scaling(
    op: str, ufunc: np.ufunc, real_op: Elementwise, tangent: Rule, transpose: Rule | None
) -> Elementwise:
    """Define `real_op(z, w)` for a complex `z`, and a `w` that was converted from a real dtype.

    The zero imaginary part of `w` is not read: it would make NaN of an infinite part of `z`.
    """

    def evaluate(z: Values, w: Values) -> Values:
        return combine_parts(ufunc(z.real, w.real), ufunc(z.imag, w.real))

    primitive: Elementwise = Elementwise(
        op, "c", evaluate, [lambda d, y, z, w: primitive(d, w), tangent],
        [lambda ct, z, w: primitive(ct, w), transpose],
        complex_formula=lambda z, w: apply_by_parts(lambda part: real_op(part, real(w)))(z),
    )  # fmt: skip
    return primitive


def _compute_hypot(a: Array, b: Array) -> Array:
    """Return `sqrt(a**2 + b**2)` without intermediate overflow."""
    a, b = absolute(a), absolute(b)
    large, small = select(a < b, b, a), select(a < b, a, b)
    ratio = small / where(large == 0, 1, large)
    return where((a == np.inf) | (b == np.inf), np.inf, large * sqrt(1 + ratio * ratio))


def replace_zero(x: Array) -> Array:
    """Return `x` with 1 in place of 0, for use as a divisor."""
    return where(x == 0, 1, x)


_direction_cosine: Rule = define_function(  # a / r, for r = hypot(a, b). It is 0 at the origin.
    "direction_cosine",
    lambda a, b, r: where(
        (absolute(a) == np.inf) & (absolute(b) < np.inf), sign(a), a / replace_zero(r)
    ),
    lambda a, b, r, y: (sine := _direction_cosine(b, a, r)) * (sine / replace_zero(r)),
    lambda a, b, r, y: -(y * _direction_cosine(b, a, r)) / replace_zero(r),
    None,
)


def rescale_complex(z: Array) -> tuple[Array, Array]:
    """Return `(z * factor**2, factor)`, such that `abs` neither overflows nor is subnormal."""
    limits, largest = dtypes.finfo(real(z).dtype), maximum(absolute(real(z)), absolute(imag(z)))
    factor = where(largest < 4 * float(limits.tiny), scalar_like(largest, 2.0**30), 1)
    factor = where(largest > float(limits.max) / 2, 0.5, factor)
    return z * (factor * factor), factor


def _compute_complex_sqrt(z: Array) -> Array:
    z, factor = rescale_complex(z)
    a, b = real(z), imag(z)
    large = sqrt(absolute(z) / 2 + absolute(a) / 2)
    small = where(absolute(b) == np.inf, np.inf, absolute(b) / replace_zero(2 * large))
    root = make_complex(select(a < 0, small, large), copysign(select(a < 0, large, small), b))
    return root / factor


def _compute_abs_tangent(d: Array, y: Array, x: Array) -> Array:
    if dtypes.get_kind(x.dtype) == "c":
        a, b = real(x), imag(x)
        return real(d) * _direction_cosine(a, b, y) + imag(d) * _direction_cosine(b, a, y)
    return d * where(x >= 0, scalar_like(x, 1), -1)


def _compute_sign_tangent(d: Array, y: Array, z: Array) -> Array | None:
    """Only the component of `d` perpendicular to a complex `z` changes `z / abs(z)`."""
    if z.dtype.kind != "c":
        return None
    angle = (imag(d) * real(y) - real(d) * imag(y)) / replace_zero(absolute(z))
    return make_complex(angle * -imag(y), angle * real(y))


def _compute_complex_sign(z: Array) -> Array:
    z = rescale_complex(z)[0]
    a, b, length = real(z), imag(z), absolute(z)
    return make_complex(_direction_cosine(a, b, length), _direction_cosine(b, a, length))


def _compute_extremum_weight(extremum: Array, operand: Array, other: Array) -> Array:
    """Return the derivative of `extremum` in `operand`: 1 if selected, 0.5 if tied, else 0."""
    return where(operand == extremum, where(other == extremum, scalar_like(operand, 0.5), 1), 0)


def _make_complex_comparison(compare: Callable[[Array, Array], Array]) -> Rule:
    """Extend `compare` lexicographically to complex operands. As in NumPy, NaN gives False."""

    def compare_complex(z: Array, w: Array) -> Array:
        is_ordered = compare(real(z), real(w)) & (imag(z) == imag(z)) & (imag(w) == imag(w))
        return select(real(z) == real(w), compare(imag(z), imag(w)), is_ordered)

    return compare_complex


def _define_comparison(
    op: str, kinds: str, numpy: Callable[..., Any], on_complex: Rule
) -> Elementwise:
    return Elementwise(
        op, kinds, numpy, result_dtype=lambda _: dtypes.bool_, complex_formula=on_complex
    )


def _compute_rem_tangent(d: Array, y: Array, a: Array, b: Array) -> Array:
    return d * -rint((a - y) / b)  # trunc(a / b) is too large where the quotient rounds up.


def evaluate_polynomial(x: Array, coefficients: Sequence[Array]) -> Array:
    """Evaluate a polynomial at `x` by Horner's rule. `coefficients[0]` is the constant."""
    *lower_coefficients, result = coefficients
    for c in reversed(lower_coefficients):
        result = fmuladd(result, x, c) if dtypes.get_kind(x.dtype) == "f" else result * x + c
    return result


_fma_tangents = [lambda d, y, a, b, c: mul(d, b), lambda d, y, a, b, c: mul(a, d), pass_through]
_fma_transposes = [lambda ct, a, b, c: mul(ct, b), lambda ct, a, b, c: mul(a, ct), pass_through]
_negate_tangent = lambda d, *_: neg(d)
_extremum_tangents = [
    lambda d, y, a, b: d * _compute_extremum_weight(y, a, b),
    lambda d, y, a, b: d * _compute_extremum_weight(y, b, a),
]

# fmt: off
add: Elementwise = Elementwise(
    "add", "iufc", np.add, [pass_through, pass_through], [pass_through, pass_through],
    complex_formula=apply_by_parts(lambda a, b: a + b))
sub: Elementwise = Elementwise(
    "sub", "iufc", np.subtract, [pass_through, _negate_tangent], [pass_through, _negate_tangent],
    complex_formula=apply_by_parts(lambda a, b: a - b))
neg: Elementwise = Elementwise(
    "neg", "iufc", np.negative, [_negate_tangent], [_negate_tangent],
    complex_formula=apply_by_parts(lambda a: -a))
mul: Elementwise = Elementwise(
    "mul", "iufc", np.multiply, [lambda d, y, a, b: mul(d, b), lambda d, y, a, b: mul(a, d)],
    [lambda ct, a, b: mul(ct, b), lambda ct, a, b: mul(a, ct)],
    complex_formula=_compute_complex_mul)
fmuladd: Elementwise = Elementwise(  # May or may not be fused.
    "fma", "f", lambda a, b, c: a * b + c, _fma_tangents, _fma_transposes)
fma = Elementwise(  # NumPy has no FMA: always compiled.
    "exact_fma", "f", None, _fma_tangents, _fma_transposes)
one_minus_square = Elementwise(
    "one_minus_square", "iufc", lambda x: (1 + x) * (1 - x), [lambda d, y, x: d * -(2 * x)],
    formula=widen_halves(lambda x: (1 + x) * (1 - x)))
div: Elementwise = Elementwise(  # Integers round towards zero, and x / 0 has all bits set.
    "div", "iufc", _evaluate_div, [lambda d, y, a, b: div(d, b), lambda d, y, a, b: d * -(y / b)],
    [lambda ct, a, b: div(ct, b), None], complex_formula=_compute_complex_div)
mul_by_real: Elementwise = _define_real_scaling(
    "mul_by_real", np.multiply, mul, lambda d, y, z, w: mul_by_real(z, d),
    lambda ct, z, w: mul(z, ct))
div_by_real: Elementwise = _define_real_scaling(
    "div_by_real", np.divide, div, lambda d, y, z, w: mul_by_real(-div_by_real(y, w), d), None)
# Has the sign of `a`.
rem = Elementwise("rem", "iuf", _evaluate_rem, [pass_through, _compute_rem_tangent])
sqrt: Elementwise = Elementwise(
    "sqrt", "fc", np.sqrt, [lambda d, y, x: d * (0.5 / y)], complex_formula=_compute_complex_sqrt)
rsqrt = Elementwise(
    "rsqrt", "fc", lambda x: 1 / np.sqrt(x), [lambda d, y, x: d * (-0.5 * y * y * y)],
    formula=widen_halves(lambda x: 1 / sqrt(x)))
hypot: Elementwise = Elementwise(  # The derivative at the origin is 0, like that of a norm.
    "hypot", "f", np.hypot,
    [lambda d, y, a, b: d * _direction_cosine(a, b, y),
     lambda d, y, a, b: d * _direction_cosine(b, a, y)],
    formula=widen_halves(_compute_hypot))
absolute: Elementwise = Elementwise(
    "abs", "ifc", np.abs, [_compute_abs_tangent], result_dtype=dtypes.to_real,
    complex_formula=lambda z: hypot(real(z), imag(z)))
sign: Elementwise = Elementwise(
    "sign", "iufc", lambda x: np.where(x == 0, x, np.sign(x)), [_compute_sign_tangent],
    formula=lambda x: where(x > 0, 1, where(x < 0, -1, x) if x.dtype.kind != "u" else x),
    complex_formula=_compute_complex_sign)
conj: Elementwise = Elementwise(
    "conj", "c", np.conj, [lambda d, y, z: conj(d)], [lambda ct, z: conj(ct)],
    complex_formula=lambda z: make_complex(real(z), -imag(z)))
copysign: Elementwise = Elementwise(
    "copysign", "f", np.copysign,
    [lambda d, y, a, b: d * (copysign(scalar_like(a, 1), a) * copysign(scalar_like(b, 1), b))])
copy_zero_sign = Elementwise(  # `copysign`, for operands whose signs differ only where `a` is zero.
    "copysign", "f", np.copysign, [pass_through])
maximum: Elementwise = Elementwise(  # Propagates NaN.
    "max", "biufc", np.maximum, _extremum_tangents,
    complex_formula=lambda z, w: select((w <= z) | (z != z), z, w))
minimum: Elementwise = Elementwise(
    "min", "biufc", np.minimum, _extremum_tangents,
    complex_formula=lambda z, w: select((z <= w) | (z != z), z, w))

floor = Elementwise("floor", "f", np.floor)
ceil = Elementwise("ceil", "f", np.ceil)
trunc: Elementwise = Elementwise("trunc", "f", np.trunc)
rint: Elementwise = Elementwise("rint", "f", np.rint)  # Rounds half to even.

eq = _define_comparison("eq", "biufck", np.equal, lambda z,
w: (real(z) == real(w)) & (imag(z) == imag(w)))
ne = _define_comparison("ne", "biufck", np.not_equal, lambda z, w: ~(z == w))
lt = _define_comparison("lt", "biufc", np.less, _make_complex_comparison(lambda a, b: a < b))
le = _define_comparison("le", "biufc", np.less_equal, _make_complex_comparison(lambda a, b: a <= b))

bit_and = Elementwise("and", "biu", np.bitwise_and)
bit_or = Elementwise("or", "biu", np.bitwise_or)
bit_xor = Elementwise("xor", "biu", np.bitwise_xor)
bit_not = Elementwise("not", "biu", np.invert)
# A shift by the width or more, or by a negative count, shifts every bit out.
shift_left = Elementwise("shl", "iu", np.left_shift)
shift_right_logical = Elementwise("lshr", "iu", _reinterpret_operands(np.right_shift, "u"))
shift_right_arithmetic = Elementwise("ashr", "iu", _reinterpret_operands(np.right_shift, "i"))
population_count = Elementwise("popcount", "iu", _reinterpret_operands(np.bitwise_count, "u"))
clz = Elementwise("clz", "iu", _reinterpret_operands(_evaluate_clz, "u"))
# fmt: on
