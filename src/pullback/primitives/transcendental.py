"""Exponentials, logarithms, powers, and trigonometric and hyperbolic functions.

Tangent rules reuse the primal result `y = f(x)` where they can.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Values
from pullback.primitives import coefficients
from pullback.primitives.arithmetic import (
    absolute,
    copysign,
    hypot,
    maximum,
    minimum,
    one_minus_square,
    rescale_complex,
    rsqrt,
    sqrt,
)
from pullback.primitives.derivative_rules import DerivativeOverride, define_function, widen_halves
from pullback.primitives.elementwise import (
    Elementwise,
    Rule,
    combine_parts,
    imag,
    make_complex,
    real,
    scalar_like,
    where,
)
from pullback.primitives.shapes import full

# M. Giles, "Approximating the erfinv function", GPU Computing Gems, 2011.
GILES_CENTRE = [
    1.50140941, 0.246640727, -0.00417768164, -0.00125372503, 0.00021858087, -4.39150654e-06,
    -3.5233877e-06, 3.43273939e-07, 2.81022636e-08,
]  # fmt: skip
GILES_TAIL = [
    2.83297682, 1.00167406, 0.00943887047, -0.0076224613, 0.00573950773, -0.00367342844,
    0.00134934322, 0.000100950558, -0.000200214257,
]  # fmt: skip
# NumPy takes twice as long with a Python scalar operand as with a 0-d array.
_CENTRE_COEFFICIENTS, _TAIL_COEFFICIENTS = (
    [np.array(k, np.float32) for k in ks] for ks in (GILES_CENTRE, GILES_TAIL)
)


def wrap_scipy_function(name: str) -> Callable[..., Any]:
    """Return a wrapper of `scipy.special.<name>` that defers the slow import until it is called."""
    return lambda *values: getattr(_import_scipy_special(), name)(*values)


@functools.cache
def _import_scipy_special() -> Any:
    import scipy.special

    return scipy.special


def _evaluate_erf_inv(x: Values) -> Any:
    """Evaluate erfinv, in float32 without SciPy, so that sampling normals does not import it."""
    if x.dtype != np.float32:
        return wrap_scipy_function("erfinv")(x)
    w = -np.log((1 - x) * (1 + x))
    ratio = _evaluate_polynomial(w - 2.5, _CENTRE_COEFFICIENTS)
    if np.count_nonzero(is_tail := w >= 5):
        ratio[is_tail] = np.where(
            w[is_tail] < np.inf,
            _evaluate_polynomial(np.sqrt(w[is_tail]) - 3, _TAIL_COEFFICIENTS),
            np.inf,
        )
    return x * ratio


def _make_erf_impl(name: str) -> Callable[[Values], Any]:
    """Return `name`, "erf" or "erfc", for NumPy arrays. Only large float64 ones use SciPy."""
    scalar_ufunc = np.frompyfunc(getattr(math, name), 1, 1)

    def evaluate(x: Values) -> Any:
        if x.size <= 512:
            return scalar_ufunc(x)
        if x.dtype != np.float32:
            return wrap_scipy_function(name)(x)
        magnitude = np.abs(x, dtype=np.float64)  # Float64 absorbs the cancellation in 1 - tail.
        t = 1 / (magnitude + 1)
        numerator, denominator = (
            _evaluate_polynomial(t, fit[::-1]) for fit in coefficients.ERFCX[8]
        )
        tail = np.exp(-magnitude * magnitude) * t * numerator / denominator
        if name == "erfc":
            return np.where(x < 0, 2 - tail, tail)
        return np.copysign(
            np.where(magnitude < 1e-5, magnitude * (2 / math.sqrt(math.pi)), 1 - tail), x
        )

    return evaluate


def _evaluate_polynomial(x: Values, coefficients: Sequence[Values | float]) -> Values:
    result = np.asarray(x * coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        result += coefficient
        result *= x
    result += coefficients[0]
    return result


def define_unary(
    op: str, numpy: Callable[..., Any] | None, derivative: Rule,
    complex_formula: Rule | None = None,
    formula: Rule | None = None, numpy_complex: Callable[..., Any] | None = None,
) -> Elementwise:  # fmt: skip
    """Define a smooth function of one operand `x`, with `derivative(x, y)` for the result `y`."""
    tangent = lambda d, y, x: d * derivative(x, y)
    kinds = "fc" if complex_formula else "f"
    return Elementwise(
        op,
        kinds,
        numpy,
        [tangent],
        formula=formula,
        complex_formula=complex_formula,
        numpy_complex=numpy_complex,
    )


def _multiply_by_i(z: Array) -> Array:
    return make_complex(-imag(z), real(z))


def _divide_by_i(z: Array) -> Array:
    return make_complex(imag(z), -real(z))


def _multiply_keeping_zero(large: Array, small: Array) -> Array:
    """Return `large * small`. Where `small` is 0, so is the result, even if `large` overflowed."""
    return where(small == 0, copysign(scalar_like(large, 1), large), large) * small


def _compute_complex_exp(z: Array) -> Array:
    a, b = real(z), imag(z)
    # exp(a) overflows before its products with cos(b) and sin(b) do, so it is applied in halves.
    is_large = a > math.floor(math.log(dtypes.finfo(a.dtype).max))
    first = exp(where(is_large, a / 2, a))
    second = where(is_large, first, 1)
    return make_complex(first * cos(b) * second, where(b == 0, b, first * sin(b) * second))


def _compute_complex_expm1(z: Array) -> Array:
    a, b, w = real(z), imag(z), exp(z)
    near_zero = expm1(a) * cos(b) - 2 * sin(b / 2) * sin(b / 2)
    return make_complex(where(a > 1, real(w) - 1, near_zero), imag(w))


def _evaluate_complex_expm1(z: Values) -> Any:
    return np.where(z.real > 1, np.exp(z) - 1, np.expm1(z))


def _compute_complex_log(z: Array) -> Array:
    a, b = absolute(real(z)), absolute(imag(z))
    large, small = maximum(a, b), minimum(a, b)
    scaled, factor = rescale_complex(z)
    # Near the unit circle, rounding abs(z) would lose the digits of its logarithm.
    near_one = log1p((large - 1) * (large + 1) + small * small) / 2
    elsewhere = log(absolute(scaled)) - 2 * log(factor)
    log_magnitude = where((large > 0.5) & (large < 2), near_one, elsewhere)
    return make_complex(log_magnitude, atan2(imag(z), real(z)))


def _compute_complex_log1p(z: Array) -> Array:
    a, b = real(z), imag(z)
    w = log(make_complex(1 + a, b))
    return make_complex(where(absolute(z) < 0.5, log1p(a * (2 + a) + b * b) / 2, real(w)), imag(w))


def _evaluate_complex_log1p(z: Values) -> Values:
    a, b = z.real, z.imag
    w = np.log(combine_parts(1 + a, b))
    return combine_parts(np.where(abs(z) < 0.5, np.log1p(a * (2 + a) + b * b) / 2, w.real), w.imag)


def _compute_complex_square(z: Array) -> Array:
    a, b = real(z), imag(z)
    return make_complex(where(absolute(a) == absolute(b), 0, (a - b) * (a + b)), 2 * (a * b))


def _evaluate_complex_square(z: Values) -> Values:
    a, b = z.real, z.imag
    return combine_parts(np.where(abs(a) == abs(b), 0, (a - b) * (a + b)), 2 * (a * b))


def _compute_complex_sinh(z: Array) -> Array:
    a, b = real(z), imag(z)
    return make_complex(sinh(a) * cos(b), _multiply_keeping_zero(cosh(a), sin(b)))


def _compute_complex_cosh(z: Array) -> Array:
    a, b = real(z), imag(z)
    return make_complex(cosh(a) * cos(b), _multiply_keeping_zero(sinh(a), sin(b)))


def _compute_complex_tanh(z: Array) -> Array:
    t, u, c = tanh(real(z)), tan(imag(z)), cosh(real(z))
    denominator = 1 + square(t * u)
    return make_complex(t * (1 + u * u) / denominator, u / denominator / c / c)


def _compute_logistic_decay(x: Array) -> Array:
    """Return exp(x) or exp(-x), whichever has a magnitude of at most 1."""
    return exp(where(real(x) < 0, x, -x) if x.dtype.kind == "c" else -absolute(x))


def _compute_complex_logistic(z: Array) -> Array:
    decay = _compute_logistic_decay(z)
    return where(real(z) < 0, decay, 1) / (1 + decay)


def _evaluate_complex_logistic(z: Values) -> Any:
    decay = np.exp(np.where(z.real < 0, z, -z))
    return np.where(z.real < 0, decay, 1) / (1 + decay)


def _compute_kahan_roots(z: Array) -> tuple[Array, Array]:
    """Return sqrt(1 - z) and sqrt(1 + z), for Kahan's formulas of the inverse functions."""
    a, b = real(z), imag(z)
    return sqrt(make_complex(1 - a, -b)), sqrt(make_complex(1 + a, b))


def _compute_complex_asin(z: Array) -> Array:
    p, q = _compute_kahan_roots(z)
    imag_part = asinh(real(p) * imag(q) - imag(p) * real(q))
    # The product overflows for the largest z, where asinh(t) is log(2 * t).
    limit = copysign(real(log(z)) + math.log(2), imag(z))
    is_large = absolute(z) > 1e30
    angle = atan2(real(z), where(is_large, absolute(imag(z)), real(p * q)))
    return make_complex(angle, where(is_large, limit, imag_part))


def _compute_complex_acos(z: Array) -> Array:
    p, q = _compute_kahan_roots(z)
    limit = atan2(absolute(imag(z)), real(z))
    angle = where(absolute(z) == np.inf, limit, 2 * atan2(real(p), real(q)))
    return make_complex(angle, -imag(asin(z)))


def _compute_complex_acosh(z: Array) -> Array:
    w = acos(z)
    return make_complex(absolute(imag(w)), copysign(real(w), imag(z)))


def _compute_complex_atanh(z: Array) -> Array:
    """Return (log1p(z) - log1p(-z)) / 2, in forms that do not cancel. The real part is odd."""
    a, b = absolute(real(z)), imag(z)
    distance = hypot(1 - a, b)
    near_pole = (log(hypot(1 + a, b)) - log(distance)) / 2
    elsewhere = where(distance == np.inf, 0, log1p(4 * (a / distance) / distance) / 4)
    magnitude = where(distance < 0.5, near_pole, elsewhere)
    return make_complex(copysign(magnitude, real(z)), (atan2(b, 1 + a) + atan2(b, 1 - a)) / 2)


def _compute_complex_asin_derivative(z: Array) -> Array:
    p, q = _compute_kahan_roots(z)
    return where(absolute(z) == np.inf, 0, 1 / p / q)


def _compute_complex_acosh_derivative(z: Array) -> Array:
    a, b = real(z), imag(z)
    derivative = rsqrt(make_complex(a - 1, b)) * rsqrt(make_complex(a + 1, b))
    return where(absolute(z) == np.inf, 0, derivative)


def _compute_atan2_derivative(a: Array, b: Array) -> Array:
    length = hypot(a, b)
    return where(length == np.inf, 0, b / length / length)


# These divide by two factors in turn, because z * z may overflow. Differentiating the factors
# separately would cancel near 0.
_complex_asin_derivative = define_function(
    "asin_derivative", _compute_complex_asin_derivative, lambda z, y: z * y * y * y
)
_complex_acosh_derivative = define_function(
    "acosh_derivative", _compute_complex_acosh_derivative, lambda z, y: -(z * y * y * y)
)
_complex_atanh_derivative = define_function(
    "atanh_derivative",
    lambda z: where(absolute(z) == np.inf, 0, 1 / (1 - z) / (1 + z)),
    lambda z, y: 2 * (z * y) * y,
)
_subtract_squares = define_function(
    "subtract_squares",
    lambda a, b: (a - b) * (a + b),
    lambda a, b, y: 2 * a,
    lambda a, b, y: -2 * b,
)
_atan2_derivative: Rule = define_function(  # b / (a**2 + b**2).
    "atan2_derivative",
    _compute_atan2_derivative,
    lambda a, b, y: -2 * (y * _atan2_derivative(b, a)),
    lambda a, b, y: _subtract_squares(_atan2_derivative(b, a), y),
)
_atan_derivative = define_function(
    "atan_derivative",
    lambda x: 1 / (1 + x * x),
    lambda x, y: -2 * y * _atan2_derivative(scalar_like(x, 1), x),
)


@widen_halves
def _differentiate_asin(x: Array) -> Array:
    return _complex_asin_derivative(x) if x.dtype.kind == "c" else rsqrt(one_minus_square(x))


def _differentiate_atan(x: Array) -> Array:
    return (
        _complex_atanh_derivative(_multiply_by_i(x)) if x.dtype.kind == "c" else _atan_derivative(x)
    )


@widen_halves
def _differentiate_asinh(x: Array) -> Array:
    if x.dtype.kind == "c":
        return _complex_asin_derivative(_multiply_by_i(x))
    return 1 / hypot(x, scalar_like(x, 1))


@widen_halves
def _differentiate_acosh(x: Array) -> Array:
    return _complex_acosh_derivative(x) if x.dtype.kind == "c" else rsqrt(x - 1) * rsqrt(x + 1)


@widen_halves
def _differentiate_atanh(x: Array) -> Array:
    return _complex_atanh_derivative(x) if x.dtype.kind == "c" else 1 / one_minus_square(x)


def _differentiate_tanh(x: Array, y: Array) -> Array:
    return 4 * precise_logistic_derivative(2 * x) if x.dtype.kind == "c" else one_minus_square(y)


def _differentiate_tan(x: Array, y: Array) -> Array:
    return (
        4 * precise_logistic_derivative(2 * _multiply_by_i(x)) if x.dtype.kind == "c" else 1 + y * y
    )


def _differentiate_logistic(x: Array, y: Array) -> Array:
    return precise_logistic_derivative(x) if x.dtype.kind == "c" else _logistic_derivative(y, x)


_gaussian = define_function(
    "gaussian", lambda x: exp(-x * x), lambda x, y: -2 * (where(y == 0, 0, x) * y)
)


@functools.cache
def _define_power_term(log_count: int) -> Rule:
    """Define `c * a**b * log(a)**log_count`, of which each derivative of `a**b` is a sum.

    A term whose `c` or `a**b` is 0 is 0, even if its other factors are infinite.
    """

    def compute_term(c: Array, a: Array, b: Array) -> Array:
        term = c * power(a, where(c == 0, 0, b))
        if not log_count:
            return term
        is_zero = (term == 0) | ((a == 0) & (b == 0))
        return term * integer_power(log(where(is_zero, 1, a)), log_count)

    def differentiate_base(c: Array, a: Array, b: Array, y: Array) -> Array:
        term = _define_power_term(log_count)(c * b, a, b - 1)
        if not log_count:
            return term
        return term + _define_power_term(log_count - 1)(c * log_count, a, b - 1)

    return define_function(
        f"power_term_{log_count}",
        compute_term,
        lambda c, a, b, y: _define_power_term(log_count)(scalar_like(c, 1), a, b),
        differentiate_base,
        lambda c, a, b, y: _define_power_term(log_count + 1)(c, a, b),
    )


@widen_halves
def _differentiate_power_base(a: Array, b: Array) -> Array:
    return _define_power_term(0)(b, a, b - 1)


_power_exponent_derivative = define_function(  # The first power term, from y = a**b.
    "power_exponent_derivative",
    lambda a, b, y: where((y == 0) | ((a == 0) & (b == 0)), 0, log(a) * y),
    lambda a, b, *_: (
        _define_power_term(1)(b, a, b - 1) + _define_power_term(0)(scalar_like(b, 1), a, b - 1)
    ),
    lambda a, b, *_: _define_power_term(2)(scalar_like(b, 1), a, b),
    None,
)


@functools.cache
def _define_inverse_power(exponent: int) -> Rule:
    """Define `x ** -exponent`. The quotient rule would square the divisor, and overflow."""
    return define_function(
        f"inverse_power_{exponent}",
        lambda x: 1 / integer_power(x, exponent),
        lambda x, y: -exponent * (y / x),
    )


def _compute_complex_pow(z: Array, w: Array) -> Array:
    at_zero = where(real(w) > 0, scalar_like(w, 0), complex(np.nan, np.nan))
    return where(w == 0, 1, where(z == 0, at_zero, exp(w * log(z))))


def integer_power(x: Array, exponent: int) -> Array:
    """`x ** exponent` by repeated squaring. A negative exponent needs a floating `x`."""
    if exponent < 0:
        return 1 / x if exponent == -1 else _define_inverse_power(-exponent)(x)
    if exponent == 0:
        return full(x.aval, 1)
    if exponent == 1:
        return x
    half = square(integer_power(x, exponent // 2))
    return half * x if exponent % 2 else half


_ROOT_PI = math.sqrt(math.pi)

# fmt: off
square = Elementwise(
    "square", "iufc", np.square, [lambda d, y, x: d * (2 * x)], formula=lambda x: x * x,
    complex_formula=_compute_complex_square, numpy_complex=_evaluate_complex_square)
exp: Elementwise = define_unary("exp", np.exp, lambda x, y: y, _compute_complex_exp)
expm1: Elementwise = define_unary(
    "expm1", np.expm1, lambda x, y: exp(x), _compute_complex_expm1,
    numpy_complex=_evaluate_complex_expm1)
exp2 = define_unary("exp2", np.exp2, lambda x, y: y * math.log(2), lambda z: exp(z * math.log(2)))
log: Elementwise = Elementwise(
    "log", "fc", np.log, [lambda d, y, x: d / x], complex_formula=_compute_complex_log)
log1p: Elementwise = Elementwise(
    "log1p", "fc", np.log1p, [lambda d, y, x: d / (1 + x)], complex_formula=_compute_complex_log1p,
    numpy_complex=_evaluate_complex_log1p)
log2 = define_unary("log2", np.log2, lambda x, y: 1 / math.log(2) / x,
lambda z: log(z) / math.log(2))
power: Elementwise = Elementwise(
    "pow", "fc", np.power,
    [lambda d, y, a, b: d * _differentiate_power_base(a, b),
     lambda d, y, a, b: d * _power_exponent_derivative(a, b, y)],
    complex_formula=_compute_complex_pow)
cbrt = define_unary("cbrt", np.cbrt, lambda x, y: 1 / 3 / y / y)
logistic = Elementwise(
    "logistic", "fc", lambda x: 1 / (1 + np.exp(-x)),
    [lambda d, y, x: d * _differentiate_logistic(x, y)],
    complex_formula=_compute_complex_logistic, numpy_complex=_evaluate_complex_logistic)
_logistic_derivative: Elementwise = DerivativeOverride(  # 1 - 2 * y would cancel near x = 0.
    "logistic_derivative", "f", lambda y, x: y * (1 - y),
    [None, lambda d, _, y, x: d * (-tanh(x / 2) * precise_logistic_derivative(x))],
    formula=lambda y, x: widen_halves(lambda y: y * (1 - y))(y))

sin: Elementwise = define_unary("sin", np.sin, lambda x, y: cos(x),
lambda z: _divide_by_i(sinh(_multiply_by_i(z))))
cos: Elementwise = define_unary("cos", np.cos, lambda x, y: -sin(x),
lambda z: cosh(_multiply_by_i(z)))
tan: Elementwise = define_unary(
    "tan", np.tan, _differentiate_tan, lambda z: _divide_by_i(tanh(_multiply_by_i(z))))
asin: Elementwise = define_unary("asin", np.arcsin, lambda x, y: _differentiate_asin(x),
_compute_complex_asin)
acos: Elementwise = define_unary("acos", np.arccos, lambda x, y: -_differentiate_asin(x),
_compute_complex_acos)
atan = define_unary(
    "atan", np.arctan, lambda x, y: _differentiate_atan(x),
    lambda z: _divide_by_i(atanh(_multiply_by_i(z))))
atan2: Elementwise = Elementwise(
    "atan2", "f", np.arctan2,
    [lambda d, y, a, b: d * _atan2_derivative(a, b),
     lambda d, y, a, b: d * -_atan2_derivative(b, a)])

sinh: Elementwise = define_unary("sinh", np.sinh, lambda x, y: cosh(x), _compute_complex_sinh)
cosh: Elementwise = define_unary("cosh", np.cosh, lambda x, y: sinh(x), _compute_complex_cosh)
tanh: Elementwise = define_unary("tanh", np.tanh, _differentiate_tanh, _compute_complex_tanh)
asinh: Elementwise = define_unary(
    "asinh", np.arcsinh, lambda x, y: _differentiate_asinh(x),
    lambda z: _divide_by_i(asin(_multiply_by_i(z))))
acosh = define_unary("acosh", np.arccosh, lambda x, y: _differentiate_acosh(x),
_compute_complex_acosh)
atanh: Elementwise = define_unary(
    "atanh", np.arctanh, lambda x, y: _differentiate_atanh(x), _compute_complex_atanh)

erf = define_unary("erf", _make_erf_impl("erf"), lambda x, y: 2 / _ROOT_PI * _gaussian(x))
erfc = define_unary("erfc", _make_erf_impl("erfc"), lambda x, y: -2 / _ROOT_PI * _gaussian(x))
erf_inv = define_unary("erf_inv", _evaluate_erf_inv, lambda x, y: _ROOT_PI / 2 * exp(y * y))
# fmt: on

# The real derivatives of `logistic` and `tanh` reuse the result, so are 0 once that rounds to 1.
# These keep their relative accuracy there, at the cost of another exponential.
precise_logistic_derivative: Rule = define_function(
    "precise_logistic_derivative",
    lambda x: (decay := _compute_logistic_decay(x)) / square(1 + decay),
    lambda x, y: -tanh(x / 2) * y,
)
precise_logistic = define_function(
    "precise_logistic", logistic, lambda x, y: precise_logistic_derivative(x)
)
precise_tanh = define_function(
    "precise_tanh", tanh, lambda x, y: 4 * precise_logistic_derivative(2 * x)
)
