"""Values and derivatives of elementwise functions at special points and extreme magnitudes."""

import functools
import itertools
import math

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback.numpy as jnp
from pullback import grad, hessian, jit, jvp, lax, nn

HIGHEST = lax.AccuracyMode.HIGHEST
MAX_ULPS = 16


def compute_logistic(x):
    return 1 / (1 + mp.exp(-x))


def compute_softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-abs(x)))


def compute_gelu(x):
    return x * compute_logistic(mp.sqrt(8 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


# name: (function, oracle, open interval of the domain that is sampled)
ALL, POSITIVE, UNIT = (-np.inf, np.inf), (0, np.inf), (-1, 1)
BOUNDED = -1e3, 1e3
UNARY = {
    "exp": (jnp.exp, mp.exp, BOUNDED),
    "exp2": (jnp.exp2, lambda x: 2**x, BOUNDED),
    "expm1": (jnp.expm1, mp.expm1, BOUNDED),
    "log": (jnp.log, mp.log, POSITIVE),
    "log2": (jnp.log2, lambda x: mp.log(x, 2), POSITIVE),
    "log10": (jnp.log10, mp.log10, POSITIVE),
    "log1p": (jnp.log1p, mp.log1p, (-1, np.inf)),
    "sqrt": (jnp.sqrt, mp.sqrt, POSITIVE),
    "rsqrt": (lax.rsqrt, lambda x: 1 / mp.sqrt(x), POSITIVE),
    "cbrt": (jnp.cbrt, mp.cbrt, POSITIVE),
    "square": (jnp.square, lambda x: x**2, ALL),
    "reciprocal": (jnp.reciprocal, lambda x: 1 / x, POSITIVE),
    "ldexp": (lambda x: jnp.ldexp(x, 3), lambda x: 8 * x, ALL),
    "cube": (lambda x: x**3, lambda x: x**3, ALL),
    "inverse_square": (lambda x: x**-2, lambda x: x**-2, POSITIVE),
    "sin": (jnp.sin, mp.sin, ALL),
    "cos": (jnp.cos, mp.cos, ALL),
    "tan": (jnp.tan, mp.tan, BOUNDED),
    "sinc": (jnp.sinc, mp.sincpi, BOUNDED),
    "asin": (jnp.asin, mp.asin, UNIT),
    "acos": (jnp.acos, mp.acos, UNIT),
    "atan": (jnp.atan, mp.atan, ALL),
    "sinh": (jnp.sinh, mp.sinh, BOUNDED),
    "cosh": (jnp.cosh, mp.cosh, BOUNDED),
    "tanh": (jnp.tanh, mp.tanh, (-2, 2)),
    "tanh_highest": (functools.partial(lax.tanh, accuracy=HIGHEST), mp.tanh, BOUNDED),
    "asinh": (jnp.asinh, mp.asinh, ALL),
    "acosh": (jnp.acosh, mp.acosh, (1, np.inf)),
    "atanh": (jnp.atanh, mp.atanh, UNIT),
    "erf": (lax.erf, mp.erf, BOUNDED),
    "sigmoid": (nn.sigmoid, compute_logistic, (-1e3, 4)),
    "sigmoid_highest": (
        functools.partial(lax.logistic, accuracy=HIGHEST), compute_logistic, BOUNDED
    ),
    "softplus": (nn.softplus, compute_softplus, BOUNDED),
    "log_sigmoid": (nn.log_sigmoid, lambda x: -compute_softplus(-x), BOUNDED),
    "log1mexp": (nn.log1mexp, lambda x: mp.log(-mp.expm1(-x)), (0, 1e3)),
    "silu": (nn.silu, lambda x: x * compute_logistic(x), BOUNDED),
    "gelu": (nn.gelu, compute_gelu, BOUNDED),
    "exact_gelu": (lambda x: nn.gelu(x, approximate=False), lambda x: x * mp.ncdf(x), (-50, 50)),
    "mish": (nn.mish, lambda x: x * mp.tanh(compute_softplus(x)), BOUNDED),
    "elu": (nn.elu, mp.expm1, (-4, 0)),
    "soft_sign": (nn.soft_sign, lambda x: x / (1 + x), POSITIVE),
    "squareplus": (nn.squareplus, lambda x: (x + mp.sqrt(x * x + 4)) / 2, ALL),
}  # fmt: skip


def sample_points(dtype, interval):
    limits = jnp.finfo(dtype)
    largest, eps = float(limits.max), float(limits.eps)
    magnitudes = [largest**power for power in (-0.9, -0.55, -0.3, -0.1, 0.1, 0.3, 0.55, 0.9)]
    magnitudes += [0.3, 1 - 4 * eps, 1 + 4 * eps, 3, 11, 30, 80, 600, largest / 1.5]
    points = np.array([0, *magnitudes, *np.negative(magnitudes)]).astype(dtype)
    return points[(interval[0] < points.astype(float)) & (points.astype(float) < interval[1])]


def differentiate_oracle(oracle, x, order_count):
    """Return derivatives 0 to `order_count - 1` at `x`, by forward differences in mpmath."""
    exponent = abs(math.frexp(abs(x))[1])
    with mp.workprec(900 + 6 * exponent + 3 * int(abs(x) if abs(x) < 1e3 else 0)):
        x = mp.mpmathify(x)
        step = mp.ldexp(min(abs(x), 1), -120) if x else mp.ldexp(1, -120)
        values = [oracle(x + (k - order_count // 2) * step) for k in range(order_count)]
        derivatives = [values[order_count // 2]]
        for _ in range(1, order_count):
            values = [(b - a) / step for a, b in itertools.pairwise(values)]
            derivatives.append(values[len(values) // 2])
        return derivatives


def differentiate_forward(function):
    return lambda x: jvp(function, (x,), (jnp.ones_like(x),))[1]


def differentiate_reverse(function):
    return grad(lambda x: function(x).sum())


def compute_derivatives(function, x, differentiate, max_order=3):
    results = [function(x)]
    for _ in range(max_order):
        function = differentiate(function)
        results.append(function(x))
    return results


def is_accurate(actual, expected, sensitivity, dtype):
    """Whether `actual` is within MAX_ULPS of `abs(expected) + sensitivity`, or both overflow."""
    limits = jnp.finfo(dtype)
    if np.isnan(actual):
        return False
    if np.isinf(actual):
        return abs(expected) > float(limits.max) / 4 and (actual.real > 0) == (expected.real > 0)
    bound = MAX_ULPS * float(limits.eps) * (abs(expected) + sensitivity)
    return abs(actual - expected) <= bound + MAX_ULPS * float(limits.tiny)


def find_unary_failures(name, dtype, modes, max_order=3):
    function, oracle, interval = UNARY[name]
    points = sample_points(dtype, interval)
    expected = [differentiate_oracle(oracle, float(x), 5) for x in points]
    failures = []
    for transform, differentiate in modes:
        evaluate = functools.partial(
            compute_derivatives, function, differentiate=differentiate, max_order=max_order
        )
        results = np.array(transform(evaluate)(jnp.asarray(points))).astype(float)
        for (order, index), actual in np.ndenumerate(results):
            x, derivatives = float(points[index]), expected[index]
            # Central differences at 0 leave a truncation error of the order of their step.
            sensitivity = abs(x * derivatives[order + 1]) if x else 1e-15
            if not is_accurate(actual, derivatives[order], sensitivity, dtype):
                failures.append((x, order, float(actual), float(derivatives[order])))
    return failures


def run_eagerly(function):
    return function


MODES = [(run_eagerly, differentiate_forward), (jit, differentiate_reverse)]


@pytest.mark.parametrize("name", UNARY)
def test_three_derivatives_match_mpmath(name):
    assert not find_unary_failures(name, np.float32, MODES)
    assert not find_unary_failures(name, np.float64, [(run_eagerly, differentiate_reverse)])
    assert not find_unary_failures(name, np.float16, MODES[:1], max_order=1)


MAGNITUDES = [1e-30, 1e-12, 1e-4, 0.7, 3, 1e5, 1e25]
SIGNED = [-1e25, -2, -1e-20, 0, *MAGNITUDES]
# name: (function, oracle, first operands, second operands)
BINARY = {
    "atan2": (jnp.arctan2, mp.atan2, MAGNITUDES, SIGNED),
    "hypot": (jnp.hypot, mp.hypot, MAGNITUDES, SIGNED),
    "power": (jnp.power, mp.power, [*MAGNITUDES, 1], [-2, -0.5, 0, 1e-9, 0.5, 1, 2, 3]),
    "logaddexp": (
        jnp.logaddexp, lambda a, b: mp.log(mp.exp(a) + mp.exp(b)), [-40, 0, 1e-9, 30], [-9, 0, 60]
    ),
    "squareplus": (
        nn.squareplus, lambda x, b: (x + mp.sqrt(x * x + b)) / 2, SIGNED, [1e-9, 4, 1e9]
    ),
}  # fmt: skip


def differentiate_operand(function, index):
    return grad(lambda a, b: function(a, b).sum(), index)


def find_binary_failures(name, transform, max_order):
    function, oracle, first, second = BINARY[name]
    a, b = np.array(list(itertools.product(first, second)), np.float32).T
    paths = [path for n in range(max_order + 1) for path in itertools.product((0, 1), repeat=n)]
    partials = [functools.reduce(differentiate_operand, path, function) for path in paths]
    results = np.array(transform(lambda a, b: [partial(a, b) for partial in partials])(a, b))
    failures = []
    for index, point in enumerate(zip(a.tolist(), b.tolist())):
        with mp.workprec(1500):
            steps = [mp.ldexp(min(abs(x), 1) or 2.0**-100, -100) for x in point]

            @functools.cache
            def compute_difference(i, j, offset_a=0, offset_b=0, point=point, steps=steps):
                if not i + j:
                    return oracle(point[0] + offset_a * steps[0], point[1] + offset_b * steps[1])
                axis = int(not i)
                high, low = (
                    compute_difference(
                        i - 1 + axis, j - axis, offset_a + sign * (1 - axis), offset_b + sign * axis
                    )
                    for sign in (1, -1)
                )
                return (high - low) / (2 * steps[axis])

            for path, actual in zip(paths, results[:, index].tolist()):
                if len(path) == 3 and abs(point[0]) < 1e-20:  # The terms of its formula overflow.
                    continue
                i, j = path.count(0), path.count(1)
                sensitivity = abs(point[0] * compute_difference(i + 1, j))
                sensitivity += abs(point[1] * compute_difference(i, j + 1))
                if not is_accurate(actual, compute_difference(i, j), sensitivity, np.float32):
                    failures.append((point, path, actual, float(compute_difference(i, j))))
    return failures


COMPLEX = [
    "exp", "expm1", "log", "log1p", "sqrt", "square", "sin", "cos", "sinh", "cosh", "tan", "tanh",
    "asin", "acos", "atan", "asinh", "acosh", "atanh", "sigmoid",
]  # fmt: skip


def find_complex_failures(name, transform, max_order):
    """Compare each part of the value, and the derivatives as complex numbers."""
    function, oracle, _ = UNARY[name]
    is_periodic = name[0] != "a" and name not in ("log", "log1p", "sqrt", "square")
    magnitudes = [1e-12, 0.4, 1, 12, 89] if is_periodic else [1e-25, 1e-7, 0.4, 1, 1e7, 1e22, 3e38]
    parts = [*magnitudes, *np.negative(magnitudes[1::2])]
    points = np.array([complex(a, b) for a in parts for b in parts], np.complex64)
    evaluate = functools.partial(
        compute_derivatives, function, differentiate=differentiate_forward, max_order=max_order
    )
    results = np.array(transform(evaluate)(jnp.asarray(points)))
    failures = []
    for z, actual in zip(points.tolist(), results.T.tolist()):
        expected = differentiate_oracle(oracle, z, max_order + 2)
        derivative = expected[1]
        for part, (p, q) in (
            ("real", (derivative.real, derivative.imag)),
            ("imag", (derivative.imag, derivative.real)),
        ):
            sensitivity = abs(z.real * p) + abs(z.imag * q)
            pair = getattr(actual[0], part), getattr(expected[0], part)
            if not is_accurate(*pair, sensitivity, np.float32):
                failures.append((z, part, pair[0], float(pair[1])))
        for order in range(1, max_order + 1):
            is_representable = max(abs(expected[0]), abs(expected[order])) < 1e37
            sensitivity = abs(z * expected[order + 1])
            if is_representable and not is_accurate(
                actual[order], expected[order], sensitivity, np.float32
            ):
                failures.append((z, order, actual[order], complex(expected[order])))
    return failures


@pytest.mark.parametrize("name", BINARY)
def test_mixed_partials_match_mpmath(name):
    assert not find_binary_failures(name, run_eagerly, max_order=3)
    assert not find_binary_failures(name, jit, max_order=1)


@pytest.mark.parametrize("name", COMPLEX)
def test_complex_values_and_derivatives_match_mpmath(name):
    assert not find_complex_failures(name, run_eagerly, max_order=2)
    assert not find_complex_failures(name, jit, max_order=0)


inf = np.inf
RECTIFIERS = "silu", "gelu", "exact_gelu", "mish", "softplus", "squareplus"
# (name, x, the limits of the function and of its first three derivatives)
LIMITS = [
    *[(name, inf, [inf, 1, 0, 0]) for name in RECTIFIERS],
    *[(name, -inf, [0, 0, 0, 0]) for name in RECTIFIERS],
    *[(name, inf, [inf, 0, 0, 0]) for name in ("log", "sqrt", "cbrt", "asinh", "acosh")],
    *[(name, inf, [1, 0, 0, 0]) for name in ("tanh", "sigmoid", "erf", "soft_sign")],
    *[(name, inf, [0, 0, 0, 0]) for name in ("sinc", "log1mexp", "inverse_square")],
    ("atan", inf, [np.pi / 2, 0, 0, 0]),
    ("log", 0, [-inf, inf, -inf, inf]),
    ("sqrt", 0, [0, inf, -inf, inf]),
    ("cbrt", 0, [0, inf, -inf, inf]),
    ("inverse_square", 0, [inf, -inf, inf, -inf]),
    ("asin", 1, [np.pi / 2, inf, inf, inf]),
    ("atanh", 1, [inf, inf, inf, inf]),
    ("acosh", 1, [0, inf, -inf, inf]),
]


@pytest.mark.parametrize(("name", "x", "expected"), LIMITS)
def test_derivatives_equal_limits_at_poles_and_infinities(name, x, expected):
    actual = compute_derivatives(UNARY[name][0], jnp.float32(x), differentiate_reverse)
    assert_allclose(actual, expected, rtol=1e-6)


def test_power_derivatives_at_base_zero_match_polynomial():
    for exponent in range(4):
        actual = compute_derivatives(
            lambda x, n=exponent: x ** jnp.float32(n), jnp.float32(0), grad
        )
        assert_array_equal(actual, np.eye(4)[exponent] * math.factorial(exponent))
    assert_array_equal(hessian(lambda v: v[0] ** v[1])(jnp.array([0.0, 2.0])), [[2, 0], [0, 0]])


def test_power_exponent_derivative_equals_limit():
    base, exponent = jnp.float32([0, 0, 0, inf]), jnp.float32([2, 0, -1, -1])
    assert_array_equal(differentiate_operand(jnp.power, 1)(base, exponent), [0, 0, -inf, 0])


def test_round_with_decimals_beyond_dtype_range():
    assert_array_equal(jnp.round(jnp.float32([15, inf]), -50), [0, inf])


@pytest.mark.parametrize("name", ["arcsin", "arccos", "arcsinh", "arccosh", "log", "sqrt"])
def test_compiled_complex_functions_match_numpy_at_infinities_and_branch_cuts(name):
    parts = [0.0, -0.0, 2.5, -2.5, inf, -inf]
    z = np.complex64([complex(a, b) for a in parts for b in parts])
    with np.errstate(divide="ignore"):
        expected = getattr(np, name)(z)
    actual = np.asarray(jit(getattr(jnp, name))(z))
    assert_allclose(actual.view(np.float32), expected.view(np.float32), 1e-6)


def test_sigmoid_second_derivative_is_accurate_inside_scan():
    def compute_gate(x):
        return lax.scan(lambda h, _: (nn.sigmoid(2 * h) * 3, None), x, length=1)[0]

    assert_allclose(grad(grad(compute_gate))(1e-9), -3e-9, rtol=1e-5)


@pytest.mark.parametrize("transform", [run_eagerly, jit])
def test_divmod_and_modf_signs_match_numpy(transform):
    values = np.float32([-6, -3, -1, -0.0, 0, 1, 3, 6, inf, -inf])
    x, y = np.meshgrid(values[:-2], values)
    actual = transform(lambda x, y: [*jnp.divmod(x, y), *jnp.modf(y)])(x, y)
    with np.errstate(all="ignore"):
        expected = np.array([*np.divmod(x, y), *np.modf(y)])
    assert_array_equal(actual, expected)
    assert_array_equal(np.signbit(actual)[expected == 0], np.signbit(expected[expected == 0]))


def test_remainder_derivatives_match_quotient():
    assert_array_equal(grad(jnp.remainder, (0, 1))(-6.0, 3.0), [1, 2])
    assert grad(jnp.fmod, 1)(1.0, 0.1) == -9  # 1 / 0.1 rounds up to 10.


@pytest.mark.parametrize("transform", [run_eagerly, jit])
def test_complex_order_matches_numpy(transform):
    values = np.array([complex(a, b) for a in (1, inf, np.nan) for b in (0, 2, np.nan)], "F")
    z, w = np.meshgrid(values, values)
    for name in "less", "less_equal", "greater", "maximum", "minimum":
        with np.errstate(all="ignore"):
            assert_array_equal(transform(getattr(jnp, name))(z, w), getattr(np, name)(z, w))


@pytest.mark.parametrize("transform", [run_eagerly, jit])
def test_complex_infinity_does_not_affect_other_component(transform):
    def compute(z, x):
        return [x * z, z * 2, z / x, jnp.expm1(z.real + 0j), jnp.logaddexp(z, z).real + 0j]

    expected = [complex(inf, b) for b in (2, 2, 0.5, 0, 0)]
    assert_array_equal(transform(compute)(jnp.array(complex(inf, 1)), jnp.float32(2)), expected)
    assert transform(jnp.square)(jnp.full(4, 0.1 + 0.1j)).real.tolist() == [0] * 4


def test_derivatives_of_sign_nextafter_and_i0():
    sign_derivative = grad(lambda b: jnp.sign(lax.complex(4.0, b)).imag)
    assert_allclose(
        [sign_derivative(3.0), grad(sign_derivative)(3.0)], [16 / 125, -144 / 3125], 1e-6
    )
    assert_array_equal(grad(jnp.nextafter, (0, 1))(2.0, 5.0), [1, 0])
    assert_allclose(compute_derivatives(jnp.i0, jnp.float32(0), grad, 2), [1, 0, 0.5], 1e-6)
    assert grad(lambda beta: jnp.kaiser(5, beta).sum())(0.0) == 0


@pytest.mark.parametrize(
    ("knots", "values"),
    [
        ([0, 1, 2], [5, 7, inf]),
        ([0, 1, 2], [inf, inf, 1]),
        ([0, inf, inf], [1, 2, 3]),
        ([-inf, 0, 2], [1, 2, 3]),
        ([0, 1, 1], [1, 2, 3]),
        ([-3e38, 3e38, inf], [-1e38, 3e38, 0]),
    ],
)
def test_interp_matches_numpy_at_infinite_and_repeated_knots(knots, values):
    x, knots, values = (
        np.float32([-1, 0, 0.5, 1, 1.5, 2, inf]),
        np.float32(knots),
        np.float32(values),
    )
    assert_allclose(jnp.interp(x, knots, values), np.interp(x, knots, values), 1e-6)


def test_interp_tangent_is_finite_between_close_knots():
    knots = jnp.float32([1.2e-38, 1.21e-38, 1.22e-38])
    assert_array_equal(differentiate_forward(lambda x: jnp.interp(x, knots, jnp.ones(3)))(knots), 0)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_logspace_base_broadcasting_matches_numpy(axis):
    base = np.float32([[2], [10]])
    actual = jnp.logspace(0, np.float32([1, 2, 3]), 4, base=base, axis=axis)
    assert_allclose(actual, np.logspace(0, [1, 2, 3], 4, base=base, axis=axis), 1e-5)


def test_tolerance_is_met_or_rejected():
    x = np.linspace(-9, 9, 200, dtype=np.float32)
    actual = jit(lambda x: lax.tanh(x, accuracy=lax.Tolerance(ulps=1)))(x)
    assert_array_equal(actual, np.tanh(x.astype(float)).astype(np.float32), strict=True)
    with pytest.raises(ValueError, match="cannot guarantee"):
        lax.exp(x.astype(float), accuracy=lax.Tolerance(ulps=1))
    with pytest.raises(TypeError, match="accuracy='highest'"):
        lax.exp(x, accuracy="highest")
