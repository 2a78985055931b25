"""Accuracy of compiled special functions over their full range, and of their derivatives."""

import functools
from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
import scipy.special as sc
from numpy.testing import assert_allclose, assert_array_equal

from pullback import grad, jit, lax, vmap
from pullback.core import settings
from pullback.core.tuples import replace_item
from pullback.primitives import special
from pullback.scipy import special as ps

EDGES = [0.0, -0.0, 1.0, 2.0, 8.0, -1.0, -2.0, -0.5, np.inf, -np.inf, np.nan]
POSITIVE = np.concatenate([np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 20, 2001)])
REAL = np.concatenate([POSITIVE, -POSITIVE, EDGES])
NEGATIVE = np.concatenate([np.linspace(-20, 0, 1999), EDGES])
PROBABILITIES = np.concatenate([np.geomspace(1e-37, 1, 2000), np.linspace(0, 1, 2001), EDGES])

# (primitive, points, magnitude below which errors are absolute, condition number)
FORMULAS = [
    (special.lgamma, POSITIVE, 0, None),
    (special.lgamma, NEGATIVE, 4, None),  # Its zeros are not representable.
    (special.gammasgn, REAL[REAL.clip(-1e6) == REAL], 0, None),
    (special.gamma, NEGATIVE, 0, lambda x: 1 + 3 * abs(x)),
    (special.digamma, POSITIVE, 1, None),
    (special.digamma, NEGATIVE, 2, lambda x: 1 / abs(x - x.round())),
    (special.trigamma, POSITIVE, 0, None),
    (special.trigamma, NEGATIVE[:-2], 0, None),
    (special.erfcx, REAL, 0, lambda x: 1 + x.clip(-30, 0) ** 2),
    (special.ndtr, REAL, 1e-30, lambda x: 1 + x.clip(-40, 0) ** 2),
    (special.log_ndtr, REAL, 1e-30, lambda x: 1 + x.clip(0, 40) ** 2),
    (special.ndtri, PROBABILITIES, 0, None),
    (special.erfc_inv, 2 * PROBABILITIES, 0, None),
    # In float64 these polynomials have degree 18, and so twice the rounding error.
    (special.bessel_i0e, REAL, 0, lambda x: x.itemsize / 4),
    (special.bessel_i1e, REAL, 0, lambda x: x.itemsize / 4),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("primitive", "points", "floor", "condition"), FORMULAS)
def test_decomposition_matches_scipy_within_12_ulps(primitive, points, floor, condition, dtype):
    x = points.astype(dtype)
    with settings.override(enable_x64=True), np.errstate(all="ignore"):
        actual = np.asarray(jit(primitive.decompose)(x))
        expected = primitive.numpy(x.astype(float)).astype(dtype)
        finite = np.isfinite(expected)
        assert_allclose(actual[~finite], expected[~finite])
        scale = np.maximum(abs(expected), floor) * (condition(x) if condition else 1)
        # SciPy's lgamma has an absolute error of a few epsilons near its zeros.
        scale += (primitive is special.lgamma and dtype is np.float64) * 0.1
        errors = abs(actual - expected)[finite] / (scale[finite] + np.finfo(dtype).tiny)
    assert errors.max() < 12 * np.finfo(dtype).eps


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-8)])
def test_random_gamma_grad_matches_quantile_finite_difference(dtype, tolerance):
    # The oracle is a central difference, good to 1e-9. float32 loses digits in log(x) - digamma(a).
    a = np.array([0.1, 0.5, 0.9, 1, 1.5, 4, 30, 300], dtype)[:, None].astype(float)
    x = np.hstack([sc.gammaincinv(a, [1e-3, 0.1, 0.5, 0.9, 0.999]), np.maximum(a / 2, [0.999, 1])])
    x = x.astype(dtype)
    ends = [sc.gammaincinv(a * (1 + h), sc.gammainc(a, x)) for h in (1e-5, -1e-5)]
    with settings.override(enable_x64=True):
        for f in lax.random_gamma_grad, jit(lax.random_gamma_grad):
            assert_allclose(
                f(a.astype(dtype), x), np.log(ends[0] / ends[1]) * x / (2e-5 * a), tolerance
            )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_betaln_is_accurate_with_one_large_argument(dtype, tolerance):
    b = np.geomspace(3, 1e15, 50).astype(dtype)
    with settings.override(enable_x64=True):
        actual = jit(special.betaln.decompose)(dtype(2), b)
    assert_allclose(actual, -np.log(b) - np.log1p(b), tolerance)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (grad(ps.i0e), 0.0, 0),
        (grad(ps.i1e), 0.0, 0.5),
        (grad(grad(ps.i0)), 0.0, 0.5),
        (grad(grad(ps.spence)), 1.0, 0.5),
        (grad(ps.log_ndtr), -1e4, 1e4),
        (grad(grad(ps.log_ndtr)), 40.0, 0),
        (grad(grad(ps.log_ndtr)), -1e3, -1),
        (grad(ps.erfcx), 1e4, -1e-8 / np.sqrt(np.pi)),
        (grad(lambda x: ps.xlogy(x, np.e)), 0.0, 1),
        (grad(lambda y: ps.xlogy(0, y)), 0.0, 0),
        (grad(lambda power: ps.boxcox(np.e, power)), 0.0, 0.5),
        (grad(lambda x: ps.gammainc(1, x)), 0.0, 1),
        (grad(lambda a: ps.gammainc(a, 0)), 0.5, 0),
        (grad(lambda a: ps.gammainc(a, np.inf)), 0.5, 0),
        (grad(lambda a: ps.betainc(a, 1, 0.5)), 1.0, -np.log(2) / 2),
        (grad(lax.one_minus_square), 1e-20, -2e-20),
        (grad(lax.sinpi), 1e6 + 0.5, 0),
        (grad(lax.exp2m1), -40.0, 2**-40 * np.log(2)),
        (grad(ps.ndtri_exp), -5e11, 1e-6),
        (grad(grad(lambda x: ps.jn(2, x))), 0.0, 0.25),
        (grad(lambda x: ps.yn(1, x)), 0.0, np.inf),
        (grad(lambda x: ps.kn(1, x)), 0.0, -np.inf),
        (grad(lambda y: ps.gammaincinv(1, y)), 0.0, 1),
        (grad(lambda y: ps.gammainccinv(1, y)), 1e-20, -1e20),
        (grad(lambda a: ps.betaincinv(a, 2, 1)), 2.0, 0),
        (grad(grad(lambda x: abs(x + 1j))), 0.0, 1),
    ],
)
def test_derivatives_where_naive_formula_fails(f, x, expected):
    assert_allclose([f(x), jit(f)(x)], expected, 1e-5)


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "pattern"),
    [
        (lambda: lax.lgamma(np.int32(3)), TypeError, "astype"),
        (lambda: ps.polygamma(0.5, 1.0), ValueError, "integers as `n`"),
        (lambda: ps.gammainc(np.ones(2), np.ones(3)), TypeError, "gammainc got incompatible"),
        (lambda: ps.bessel_jn(1.0, v=-1), ValueError, "v >= 0"),
        (lambda: lax.sinpi(1), TypeError, "lax.sinpi needs real floating"),
        (lambda: lax.fma(1, 2, 3), TypeError, "lax.fma needs real floating"),
        (lambda: lax.fma(np.float16(1), 2, 3), TypeError, "lax.fmuladd takes 16-bit"),
        (lambda: lax.fmuladd(np.ones(2), np.ones(3), 1), TypeError, "fmuladd got incompatible"),
        (lambda: lax.polynomial(1.0, 2.0), TypeError, "sequence of coefficients"),
        (lambda: lax.polynomial(np.ones(2), [np.ones(3)]), TypeError, "polynomial got incompat"),
        (lambda: ps.jn(0.5, 1.0), TypeError, "integer"),
        (lambda: ps.cosm1(1j), (TypeError, ValueError), "cosm1"),
        (lambda: ps.zeta(2.0), NotImplementedError, r"zeta\(x, 1\)"),
    ],
)
def test_invalid_arguments_raise(invalid_call, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        invalid_call()


@pytest.mark.parametrize("name", ["betaln", "beta"])
def test_beta_at_poles_and_infinities(name):
    a, b = np.meshgrid(*[np.float32([-3, -2, -1, -0.5, 0, 1, 2, 2.5])] * 2)
    f = getattr(ps, name)
    # The sign at a pole is undefined.
    drop_infinity_sign = lambda y: np.where(np.isinf(y), np.inf, y)
    assert_allclose(
        drop_infinity_sign(f(a, b)), drop_infinity_sign(getattr(sc, name)(a, b)), 1e-5, 1e-6
    )
    a[-1], b[:, -1] = np.inf, -np.inf
    assert_allclose(jit(f)(a, b), f(a, b), 1e-5, 1e-6)


def test_compiled_comb_with_infinite_n():
    assert jit(ps.comb)(np.inf, np.float32([0, 2])).tolist() == [1, np.inf]


@pytest.mark.parametrize("size", [512, 513, 4096])  # Larger arrays are compiled.
@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_eager_erf_matches_scipy_without_calling_it(name, size, monkeypatch):
    sizes = np.r_[0, np.inf, np.nan, np.geomspace(1e-30, 12, size - 3)].astype(np.float32)
    x = sizes * (-1) ** np.arange(size, dtype=np.float32)
    expected = getattr(sc, name)(x.astype(float)).astype(np.float32)
    monkeypatch.setattr(sc, name, None)
    assert_allclose(getattr(lax, name)(x), expected, 1.2e-7, 1e-44)  # 1 ULP.


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["gammainc", "gammaincc", "betainc"])
def test_compiled_incomplete_functions_match_scipy_in_far_tails(name, dtype):
    rng, is_beta = np.random.default_rng(0), name == "betainc"
    shapes = 10 ** rng.uniform(-4, 4, (1 + is_beta, 20_000))
    spread = 10 ** rng.uniform(-3, 1, 20_000) * rng.normal(size=20_000)
    x = sc.expit(np.log(shapes[0] / shapes[-1]) + spread) if is_beta else shapes[0] * np.exp(spread)
    x[:60], shapes[0, 60:64] = [0, 1, np.inf, np.nan, -1, 1e-30] * 10, [0, -1, np.inf, np.nan]
    args = [item.astype(dtype) for item in (*shapes, x)]
    expected = getattr(sc, name)(*[item.astype(float) for item in args])
    # With shape parameters up to 1e3, logarithms near 1e4 cancel in the float64 prefactor.
    tolerance = {np.float32: 3e-7, np.float64: 2e-11}[dtype]
    assert_allclose(jit(getattr(ps, name))(*args), expected, tolerance, np.finfo(dtype).tiny * 1e8)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["gammaincinv", "gammainccinv", "betaincinv"])
def test_compiled_inverses_match_scipy_and_rarely_fall_back(name, dtype, monkeypatch):
    rng, scipy, fallback_inputs = np.random.default_rng(0), getattr(sc, name), []
    shapes = 10 ** rng.uniform(-1, 3, (1 + (name == "betaincinv"), 6000))
    y = sc.expit(rng.normal(size=6000) * 10 ** rng.uniform(-1, 1, 6000))
    y[:5], shapes[0, 5:11] = [0, 1, np.nan, -1, 1e-30], [0, -1, np.inf, np.nan, 1e-3, 1e5]
    args = [item.astype(dtype) for item in (*shapes, y)]
    expected = scipy(*[item.astype(float) for item in args])
    monkeypatch.setattr(sc, name, lambda *xs: fallback_inputs.extend(xs[-1]) or scipy(*xs))
    with settings.override(enable_x64=True):
        actual = jit(getattr(ps, name))(*args)
    # The forward functions are accurate to 2e-11, and to 1 ULP in float32.
    assert_allclose(
        actual, expected, {np.float32: 3e-7, np.float64: 2e-11}[dtype], np.finfo(dtype).tiny
    )
    assert len(fallback_inputs) < 20 + np.sum(args[-1] == 1)


def sample_operands(seed, *ranges, count=500):
    """Sample each operand from (low, high), or from 10^low to 10^high times one of `signs`."""
    rng = np.random.default_rng(seed)
    uniform = [rng.uniform(low, high, count) for low, high, *_ in ranges]
    return np.array(
        [10**x * rng.choice(r[2], count) if r[2:] else x for x, r in zip(uniform, ranges)]
    )


def make_grid(*axes):
    return np.array([x.ravel() for x in np.meshgrid(*axes)])


def wrap_complex_function(f):
    """Return `f` as a function of the real and imaginary parts of its argument."""

    def call(x, y):
        if isinstance(x, mp.mpf):
            return f(mp.mpc(x, y))
        if not isinstance(x, np.ndarray):
            return f(lax.complex(x, y))
        z = x.astype(complex)
        z.imag = y
        return f(z)

    return call


def compute_wofz(z):
    return mp.exp(-z * z) * mp.erfc(-1j * z)


def compute_owens_t(h, a):
    end = mp.sign(a) * min(abs(a), 15 / abs(h))
    integral = mp.quad(lambda t: mp.exp(-((h * end * t) ** 2) / 2) / (1 + (end * t) ** 2), [0, 1])
    return integral * end * mp.exp(-h * h / 2) / (2 * mp.pi)


def make_legendre(harmonic):
    return lambda n, m, theta: harmonic(n.astype("int32"), m.astype("int32"), theta, theta * 0).real


POSITIVE_SIGN, BOTH_SIGNS = [1], [1, -1]
REAL_LINE = np.r_[REAL[::7], EDGES, -100:100:999j, 690:709:20j][None]
PLANE_POINTS = [
    sample_operands(0, (-12, 12), (-12, 12)), sample_operands(1, (-3, 3), (-3, 3)),
    sample_operands(2, (-12, 12), (-20, 1, BOTH_SIGNS)),
    sample_operands(3, (-30, 30, BOTH_SIGNS), (-30, 30, BOTH_SIGNS)),
    sample_operands(4, (-3, 3, BOTH_SIGNS), (-3, 3, BOTH_SIGNS)),
    make_grid(EDGES, EDGES),
]  # fmt: skip
SMALL = [0.0, 1.0, 2.0, -1.0, -3.0, 0.5, -0.5, np.nan]
PARAMETERS = [(-3, 3), (-2, 1.5, BOTH_SIGNS), (-8, 2.5, POSITIVE_SIGN)]
DEGREES = np.rint(sample_operands(0, (0, 2.5, POSITIVE_SIGN))[0])

# (function, SciPy's function, mpmath reference, point sets, count of leading integer operands)
CASES = {
    "dawsn": (ps.dawsn, sc.dawsn, lambda x: compute_wofz(x).imag * mp.gamma(1.5), [REAL_LINE], 0),
    "expi": (ps.expi, sc.expi, mp.ei, [REAL_LINE], 0),
    "exp1": (ps.exp1, sc.exp1, mp.e1, [REAL_LINE], 0),
    "spence": (ps.spence, sc.spence, lambda x: mp.polylog(2, 1 - x), [REAL_LINE], 0),
    "si": (lambda x: ps.sici(x)[0], lambda x: sc.sici(x)[0], mp.si, [REAL_LINE], 0),
    "ci": (lambda x: ps.sici(x)[1], lambda x: sc.sici(x)[1], lambda x: mp.ci(abs(x)), [REAL_LINE],
    0),
    "fresnel_s": (lambda x: ps.fresnel(x)[0], lambda x: sc.fresnel(x)[0], mp.fresnels, [REAL_LINE],
    0),
    "fresnel_c": (lambda x: ps.fresnel(x)[1], lambda x: sc.fresnel(x)[1], mp.fresnelc, [REAL_LINE],
    0),
    "owens_t": (ps.owens_t, sc.owens_t, compute_owens_t, [x[:, :130] for x in PLANE_POINTS], 0),
    "wofz": (wrap_complex_function(ps.wofz), wrap_complex_function(sc.wofz),
    wrap_complex_function(compute_wofz), PLANE_POINTS, 0),
    "voigt": (
        wrap_complex_function(lambda z: ps.wofz(z).real),
        wrap_complex_function(lambda z: sc.wofz(z).real),
        wrap_complex_function(lambda z: compute_wofz(z).real),
        [abs(PLANE_POINTS[k]) for k in (0, 1, 2, 4)], 0),
    "loggamma": (wrap_complex_function(ps.loggamma), wrap_complex_function(sc.loggamma),
    wrap_complex_function(mp.loggamma), PLANE_POINTS, 0),
    "digamma": (
        wrap_complex_function(special.complex_digamma), wrap_complex_function(sc.psi),
        wrap_complex_function(mp.digamma), PLANE_POINTS, 0),
    "betaln": (
        ps.betaln, sc.betaln, lambda a, b: mp.log(abs(mp.beta(a, b))),
        [*PLANE_POINTS[:3], PLANE_POINTS[4],
        sample_operands(5, (-30, 9, POSITIVE_SIGN), (-30, 9, POSITIVE_SIGN))], 0),
    "poch": (
        ps.poch, sc.poch, mp.rf,
        [*PLANE_POINTS[:3], PLANE_POINTS[4], sample_operands(5, (-30, 30, POSITIVE_SIGN), (-5, 5)),
        make_grid(*[np.r_[-6:7:0.5]] * 2),
         make_grid(SMALL, SMALL), make_grid([np.inf], [0, 0.5, 2]), make_grid([-np.inf], [-1, 1]),
         make_grid(SMALL, [np.inf])], 0),
    "zeta": (
        ps.zeta, sc.zeta, mp.zeta,
        [sample_operands(0, (1, 12), (0, 12)),
        sample_operands(1, (-6, 3, POSITIVE_SIGN), (-3, 3, POSITIVE_SIGN)) + np.c_[1, 0].T,
         sample_operands(2, (1, 3), (-30, 30, POSITIVE_SIGN)),
         make_grid([*EDGES, 1e30], EDGES[:-2])], 0),
    "polygamma": (
        lax.polygamma, sc.polygamma, mp.psi,
        [make_grid(np.r_[1:13], np.r_[-3:20:0.13]),
        make_grid(np.r_[1:40:3, 100], POSITIVE[:2000:20]),
         make_grid([1000], np.r_[340:400:5]),
         make_grid([0, 1, 2, 3, -1, 1.5], [0.5, -0.5, np.inf, np.nan])], 1),
    "hyp1f1": (
        ps.hyp1f1, sc.hyp1f1, functools.partial(mp.hyp1f1, zeroprec=200),
        [*(sample_operands(0, r, r, x) for r in PARAMETERS for x in [(-5, 5), (-3, 3, BOTH_SIGNS)]),
         make_grid(SMALL, SMALL, SMALL)], 0),
    "hyp2f1": (
        ps.hyp2f1, sc.hyp2f1, functools.partial(mp.hyp2f1, zeroprec=400),
        [*(sample_operands(0, r, r, r, x) for r in PARAMETERS for x in [(-1, 1), (-3, 2, [-1])]),
         make_grid(SMALL, SMALL, SMALL, SMALL)], 0),
    "legendre": (
        make_legendre(ps.sph_harm_y), make_legendre(sc.sph_harm_y),
        lambda n, m, theta: mp.spherharm(n, m, theta, 0).real,
        [make_grid(np.r_[-1:6], np.r_[-6:7], np.r_[-4:4:0.5]),
         [DEGREES, np.rint(DEGREES * sample_operands(1, (-1, 1))[0]),
         sample_operands(2, (0.5, 2.6))[0]]], 2),
}  # fmt: skip


def compute_max_scaled_error(actual, scipy, reference, args, integer_operand_count=0, floor=0):
    """Return the largest error, relative to the effect of rounding the result and each operand.

    SciPy is sometimes less accurate than `actual`, so `reference` is the oracle where they differ.
    """
    info, actual, args = np.finfo(actual.dtype), np.asarray(actual), [x.astype(float) for x in args]

    def compute_error(f, actual, args, step):
        expected = f(*args)
        scale = abs(expected) + floor + float(info.tiny / info.eps)
        for i in range(integer_operand_count, len(args)):
            change = abs(f(*replace_item(args, i, args[i] + args[i] * step)) - expected) / step
            scale += np.nan_to_num(change, posinf=0) if f is scipy else change
        return abs(actual - expected) / scale / float(info.eps)

    expected = scipy(*args).astype(actual.dtype)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    if actual.dtype.kind == "c":  # The direction of an overflow is lost in rounding.
        is_same |= ~np.isfinite(actual) & ~np.isfinite(expected)
    errors = np.where(is_same, 0, compute_error(scipy, actual, args, 1e-9))
    for i in np.flatnonzero(~(errors < 10) & np.isfinite(args).all(0) & np.isfinite(actual)):
        with mp.workdps(40):
            errors[i] = compute_error(
                reference, complex(actual[i]), [mp.mpf(x[i]) for x in args], 1e-20
            )
    return errors.max()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", CASES)
def test_compiled_error_is_bounded_by_condition_number(name, dtype):
    f, scipy, reference, points, integer_operand_count = CASES[name]
    args = np.hstack(points).astype(dtype)
    floor = 0.2 * (name in ("loggamma", "betaln"))  # A logarithm can be both small and flat.
    with settings.override(enable_x64=True), np.errstate(all="ignore"):
        assert (
            compute_max_scaled_error(
                jit(f)(*args), scipy, reference, args, integer_operand_count, floor
            )
            < 12
        )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("v", [0, 1, 6, 150])
def test_compiled_bessel_jn_is_accurate_for_all_orders(v, dtype):
    count, zeros = 600 // (v + 4), [*sc.jn_zeros(0, 2), *sc.jn_zeros(1, 2)]
    z = np.hstack(
        [
            *sample_operands(
                v, (-30, 30), (-1, 3.5, BOTH_SIGNS), (-30, 0, POSITIVE_SIGN), count=count
            ),
            zeros,
            EDGES,
        ]
    )
    z = z.astype(dtype)
    with settings.override(enable_x64=True), np.errstate(all="ignore"):
        actual = jit(lambda z: ps.bessel_jn(z, v=v))(z).T.ravel()
        reference = lambda n, z: mp.besselj(int(n), z)
        assert (
            compute_max_scaled_error(
                actual, sc.jv, reference, make_grid(np.r_[: v + 1], z), integer_operand_count=1
            )
            < 12
        )


# (function, mpmath reference, index of the differentiated operand, operand ranges)
DERIVATIVE_CASES = [
    (ps.zeta, mp.zeta, 0, [(1, 9), (-1, 1.5, POSITIVE_SIGN)]),
    *((ps.hyp1f1, mp.hyp1f1, i, [(-4, 4), (0.1, 6), (-4, 4)]) for i in range(2)),
    *((ps.hyp2f1, mp.hyp2f1, i, [(-3, 3), (-3, 3), (1, 4), (-2, 0.8)]) for i in range(3)),
]


@pytest.mark.parametrize(("f", "reference", "operand_index", "ranges"), DERIVATIVE_CASES)
def test_compiled_parameter_derivatives_match_mpmath(f, reference, operand_index, ranges):
    args = sample_operands(0, *ranges, count=12)
    # The series may terminate at integers, but its derivative does not.
    args[0, :4] = np.ceil(args[0, :4])
    with mp.workdps(30):
        compute_partial = lambda xs: mp.diff(
            lambda x: reference(*replace_item(xs, operand_index, x)), xs[operand_index]
        )
        expected = [float(compute_partial(list(map(mp.mpf, xs)))) for xs in args.T]
    with settings.override(enable_x64=True):
        # The finite-difference fallback for rare operands is accurate to 11 digits.
        assert_allclose(jit(vmap(grad(f, operand_index)))(*args), expected, 1e-11)


def test_scipy_fallback_receives_only_unsupported_elements(monkeypatch):
    fallback_inputs, hyp2f1 = [], sc.hyp2f1
    monkeypatch.setattr(
        sc, "hyp2f1", lambda *args: fallback_inputs.append(args[-1]) or hyp2f1(*args)
    )
    f, x = jit(functools.partial(ps.hyp2f1, 1.0, 1.0, 2.0)), np.float32([-3, 0.1, 0.5, 0.9])
    assert_allclose(f(x), -np.log1p(-x) / x, 1e-6)
    assert not fallback_inputs
    x[1] = 1 - 2**-10
    assert_allclose(f(x), -np.log1p(-x) / x, 1e-6)
    assert np.concatenate(fallback_inputs).tolist() == [x[1]]


@pytest.mark.parametrize("shape", [(), (0,), (3, 1)])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_iterative_functions_support_any_shape_and_narrow_floats(shape, dtype):
    x = np.full(shape, 0.75, dtype)
    f = lambda x: [ps.bessel_jn(x, v=2), ps.hyp1f1(0.5, 2, x), ps.zeta(3, x)]
    for actual, expected in zip(jit(f)(x), f(x)):
        assert actual.aval == expected.aval
        assert_allclose(actual, expected, 4 * np.finfo(dtype).eps)


def compute_ndtri_exp(y):
    if y > -0.5:
        return -compute_ndtri_exp(mp.log(-mp.expm1(y)))
    start = mp.mpf(sc.ndtri_exp(float(y)))
    if y < -1e20:  # The next term is 1e-38 of this one.
        return -mp.sqrt(-2 * y - mp.log(-4 * mp.pi * y))
    return mp.findroot(lambda x: mp.log(mp.ncdf(x)) / y - 1, (start, start + 1e-9))


NEAR_HALVES = (np.r_[-8:9, 2001][:, None] / 2 + np.r_[-(2**-12), 2**-12, 3e-4]).ravel()
ANGLES = np.r_[
    sample_operands(0, (-2, 2))[0], sample_operands(1, (-30, 4, BOTH_SIGNS))[0] * 0.9, NEAR_HALVES
]
WITHIN_ONE = np.r_[
    sample_operands(0, (-1, 1))[0],
    sample_operands(1, (-30, 0, BOTH_SIGNS))[0],
    1 - 2.0 ** -np.r_[1:23],
]
LOG_PROBABILITIES = np.r_[
    sample_operands(0, (-30, 37, [-1]), count=60)[0],
    sample_operands(1, (-1, 4, [-1]), count=120)[0],
    -np.log(2) + np.r_[-1e-3, -1e-7, 0, 1e-7, 1e-3], -744.9, -745.1, -3e38,
]  # fmt: skip
# (function, mpmath reference, points, maximum error in ULPs)
ELEMENTARY = [
    (lax.sinpi, mp.sinpi, ANGLES, 2),
    (lax.cospi, mp.cospi, ANGLES, 2),
    (lax.tanpi, lambda x: mp.sinpi(x) / mp.cospi(x), ANGLES, 3),
    (lax.asinpi, lambda x: mp.asin(x) / mp.pi, WITHIN_ONE, 3),
    (lax.acospi, lambda x: mp.acos(x) / mp.pi, WITHIN_ONE, 3),
    (lax.atanpi, lambda x: mp.atan(x) / mp.pi, ANGLES, 3),
    (lax.exp2m1, lambda x: mp.powm1(2, x), np.r_[WITHIN_ONE, WITHIN_ONE * 120], 3),
    (lax.log2p1, lambda x: mp.log1p(x) / mp.ln2, np.r_[WITHIN_ONE, POSITIVE[::9]], 3),
    (lax.one_minus_square, lambda x: 1 - x * x, WITHIN_ONE, 2),
    (ps.cosm1, lambda x: -2 * mp.sin(x / 2) ** 2, np.r_[ANGLES, 2 * np.pi], 4),
    (ps.ndtri_exp, compute_ndtri_exp, LOG_PROBABILITIES, 6),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("f", "reference", "points", "max_ulps"), ELEMENTARY)
def test_relative_error_is_bounded_for_ill_conditioned_inputs(
    f, reference, points, max_ulps, dtype
):
    x, info = points.astype(dtype), np.finfo(dtype)
    with mp.workdps(60):
        expected = [float(reference(mp.mpf(float(item)))) for item in x]
    with settings.override(enable_x64=True):
        for actual in f(x), jit(f)(x):
            assert_allclose(np.asarray(actual, float), expected, max_ulps * info.eps, info.tiny)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lax.sinpi, [-1, -0.5, -0.0, 0, 1, 1.5], [-0.0, -1, -0.0, 0, 0, -1]),
        (lax.sinpi, [2**23 + 1, -3e38], [0, -0.0]),
        (lax.cospi, [-1.5, 0.5, 1, 2**23 + 1, 3e38, np.inf], [0, 0, -1, -1, 1, np.nan]),
        (lax.tanpi, [-1, -0.5, 0.5, 1, 1.5, 2], [0, -np.inf, np.inf, -0.0, -np.inf, 0]),
        (lax.tanpi, [0.25, 0.75, -100.25], [1, -1, -1]),
        (lax.acospi, [-1, 0, 1], [1, 0.5, 0]),
        (lax.atanpi, [-np.inf, -0.0, 1], [-0.5, -0.0, 0.25]),
        (lax.exp2m1, [-np.inf, -0.0, 1, 10], [-1, -0.0, 1, 1023]),
        (lax.log2p1, [-1, -0.5, -0.0, 7, np.inf], [-np.inf, -1, -0.0, 3, np.inf]),
    ],
)  # fmt: skip
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exact_values_and_signs_of_zero(f, x, expected, dtype):
    with settings.override(enable_x64=True):
        for actual in f(dtype(x)), jit(f)(dtype(x)):
            assert repr(actual.tolist()) == repr(dtype(expected).tolist())


@pytest.mark.parametrize("target", ["", "sse"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_recovers_product_rounding_error(dtype, target, monkeypatch):
    monkeypatch.setenv("PULLBACK_TARGET", target)
    a, b = sample_operands(0, (-9, 9), (-9, 9), count=37 + len(target)).astype(dtype)
    to_fraction = np.vectorize(lambda x: Fraction(float(x)), [object])
    # Always representable.
    rounding_error = (to_fraction(a) * to_fraction(b) - to_fraction(a * b)).astype(dtype)
    huge = np.finfo(dtype).max
    with settings.override(enable_x64=True):
        for f in lax.fma, jit(lambda *args: lax.fma(*args)):
            assert_array_equal(f(a, b, -(a * b)), rounding_error, strict=True)
            assert f(huge, dtype(2), -huge) == huge
        assert jit(lambda: lax.fma(a[0], b[0], -(a[0] * b[0])))() == rounding_error[0] != 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [0, 1, 2, 7, 60])
@pytest.mark.parametrize(
    ("f", "scipy", "reference"),
    [
        (ps.jn, sc.jv, mp.besselj),
        (ps.yn, sc.yv, mp.bessely),
        (ps.iv, sc.iv, mp.besseli),
        (ps.kn, sc.kv, mp.besselk),
    ],
)
def test_compiled_single_order_bessel_functions_are_accurate(f, scipy, reference, n, dtype):
    z = sample_operands(
        n, (-70, 70), (0, 4), (-1, 7, POSITIVE_SIGN), (-30, 0, POSITIVE_SIGN), count=60
    )
    z = np.r_[z.ravel(), sc.jn_zeros(0, 2), sc.jn_zeros(1, 2), 25, 25.01, np.nan].astype(dtype)
    with settings.override(enable_x64=True), np.errstate(all="ignore"):
        actual = jit(functools.partial(f, n))(z)
        assert (
            compute_max_scaled_error(
                actual, functools.partial(scipy, n), functools.partial(reference, n), [z]
            )
            < 12
        )


@pytest.mark.parametrize(("dtype", "max_ulps"), [(np.float32, 30), (np.float64, 200)])
def test_random_gamma_grad_matches_mpmath(dtype, max_ulps):
    """The outermost Gauss weights have 14 digits. For large `a`, log(x) and digamma(a) cancel."""
    shapes = [0.01, 0.7, 1.43, 1.47, 1.6, 2.2, 3, 5, 12, 60, 400]
    pairs = [(a, x) for a in shapes for x in (1, 1.3, 2.5, a / 2 + 1, a + 1, 2 * a + 1, 300)]

    def compute_derivative(a, x):
        ends = (0, x) if x < a else (x, mp.inf)
        shape_derivative = mp.diff(lambda a: mp.gammainc(a, *ends, regularized=True), a)
        return (-1 if x < a else 1) * shape_derivative * mp.gamma(a) * mp.exp(x) / x ** (a - 1)

    a, x = np.array(pairs, dtype).T
    with mp.workdps(30):
        expected = [
            float(compute_derivative(*map(mp.mpf, pair))) for pair in zip(a.tolist(), x.tolist())
        ]
    errors = abs(np.asarray(jit(lax.random_gamma_grad)(a, x)) / expected - 1) / np.finfo(dtype).eps
    assert (errors < max_ulps + a).all(), [*zip(a, x, errors)][np.argmax(errors - a)]
