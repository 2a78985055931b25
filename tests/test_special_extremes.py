"""Special functions and their first three derivatives at special points and extremes."""

import functools
import itertools

import mpmath as mp
import numpy as np
import pytest
import scipy.special as sc
from numpy.testing import assert_allclose

import pullback.numpy as jnp
from pullback import grad, jit, jvp, lax
from pullback.core import settings
from pullback.scipy import special

POSITIVE = [1e-30, 1e-8, 1e-3, 0.39, 0.9, 1, 1.1, 2.9, 3.1, 4.3, 4.5, 6.5, 9.9, 11, 26, 91, 1e4]
LARGE = [1e9, 1e20, 3e38]
REAL = [0, *POSITIVE, *(-x for x in POSITIVE)]
UNIT = [1e-30, 1e-8, 0.1, 0.49999, 0.5, 0.9, 1 - 2**-20]
NEAR_POLES = [-1e-3, -0.5, -0.999, -2.001, -20.5]


def compute_erfcx(x):
    return mp.exp(x * x) * mp.erfc(x) if x < 50 else mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi)


def compute_log_ndtr(x):
    return mp.log(mp.ncdf(x)) if x < 0 else mp.log1p(-mp.ncdf(-x))


def compute_ndtri(p):
    return mp.sqrt(2) * mp.erfinv(2 * p - 1)


def compute_betaln(a, b):
    return (mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(mp.fadd(a, b))).real


def bind_arguments(function, *args):
    """Return `function` of one variable, which replaces the `None` in `args`."""
    return lambda x: function(*[x if arg is None else arg for arg in args])


# name: (function, mpmath's function, points)
CASES = {
    "i0": (special.i0, bind_arguments(mp.besseli, 0, None), [x for x in REAL if abs(x) < 100]),
    "i1": (special.i1, bind_arguments(mp.besseli, 1, None), [x for x in REAL if abs(x) < 100]),
    "i0e": (special.i0e, lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), REAL[1:] + LARGE),
    "i1e": (special.i1e, lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), REAL[1:] + LARGE),
    "erfcx": (special.erfcx, compute_erfcx, [0, -1, -6.5, *POSITIVE, *LARGE]),
    "dawsn": (special.dawsn, lambda x: x * mp.hyp1f1(1, 1.5, -x * x), REAL + LARGE),
    "wofz": (
        lambda x: special.wofz(x * (1 + 1j)).real,
        lambda x: (mp.exp(-2j * x * x) * mp.erfc(x * (1 - 1j))).real, [0, 1, 3.1, 11, 1e4]),
    "ndtr": (special.ndtr, lambda x: mp.ncdf(x), [*REAL, 1e20]),
    "log_ndtr": (special.log_ndtr, compute_log_ndtr, [*REAL, -1e9, -1e19, 1e20]),
    "ndtri": (special.ndtri, compute_ndtri, UNIT),
    "erfcinv": (special.erfcinv, lambda y: mp.erfinv(1 - y), [*UNIT, 1, 1.9]),
    "logit": (special.logit, lambda x: mp.log(x / (1 - x)), UNIT),
    "cosm1": (special.cosm1, lambda x: mp.cos(x) - 1, [*REAL, np.pi / 2, np.pi]),
    "entr": (special.entr, lambda x: -x * mp.log(x), POSITIVE + LARGE),
    "xlogy": (bind_arguments(special.xlogy, 2.0, None), lambda y: 2 * mp.log(y), POSITIVE + LARGE),
    "xlog1py": (bind_arguments(special.xlog1py, 2.0, None), lambda y: 2 * mp.log1p(y),
    [0, *POSITIVE, -0.99]),
    "rel_entr": (bind_arguments(special.rel_entr, None, 1.0), lambda p: p * mp.log(p),
    POSITIVE + LARGE),
    "kl_div": (bind_arguments(special.kl_div, 1.0, None), lambda q: q - 1 - mp.log(q),
    POSITIVE + LARGE),
    "boxcox": (bind_arguments(special.boxcox, None, 2.0), lambda x: (x * x - 1) / 2,
    [0, *POSITIVE, 2e19]),
    "boxcox_lmbda": (
        bind_arguments(special.boxcox, 3.0, None), lambda t: mp.powm1(3, t) / t if t else mp.log(3),
        REAL),
    "gammaln": (special.gammaln, lambda x: mp.loggamma(x).real, POSITIVE + LARGE + NEAR_POLES),
    "gamma": (special.gamma, mp.gamma, [*POSITIVE[:-2], 34.5, *NEAR_POLES]),
    "digamma": (special.digamma, mp.digamma, POSITIVE + LARGE + NEAR_POLES),
    # From about 90 to 1e6, SciPy's betaln and poch, which run eagerly, keep only 11 digits.
    "betaln": (
        bind_arguments(special.betaln, None, 0.5), bind_arguments(compute_betaln, None, 0.5),
        POSITIVE[:-2] + LARGE),
    "poch": (bind_arguments(special.poch, None, 2.5), bind_arguments(mp.rf, None, 2.5),
    [0, *POSITIVE[:-2], 1e9]),
    "comb": (bind_arguments(special.comb, None, 3.0), bind_arguments(mp.binomial, None, 3),
    [3.1, 11, 26, 1e4, 1e9]),
    "zeta": (bind_arguments(special.zeta, 2.5, None), bind_arguments(mp.zeta, 2.5, None),
    [1e-8, 1, 1e4]),
    "expi": (special.expi, mp.ei, REAL[1:]),
    "exp1": (special.exp1, mp.e1, POSITIVE + LARGE),
    "expn": (bind_arguments(special.expn, 2, None), bind_arguments(mp.expint, 2, None),
    [1e-8, 1, 26]),
    "spence": (special.spence, lambda x: mp.polylog(2, 1 - x).real, [1e-8, 0.999, 1, 1.4, 1e9]),
    "si": (lambda x: special.sici(x)[0], mp.si, REAL),
    "ci": (lambda x: special.sici(x)[1], mp.ci, POSITIVE),
    "fresnel_s": (lambda x: special.fresnel(x)[0], mp.fresnels, [*REAL[:-1], 2, 3]),
    "fresnel_c": (lambda x: special.fresnel(x)[1], mp.fresnelc, [*REAL[:-1], 2, 3]),
    "jn": (bind_arguments(special.jn, 2, None), bind_arguments(mp.besselj, 2, None),
    [0, 1e-8, -1, 26, 1e4]),
    "iv": (bind_arguments(special.iv, 2, None), bind_arguments(mp.besseli, 2, None),
    [0, 1e-8, -1, 26]),
    "yn": (bind_arguments(special.yn, 1, None), bind_arguments(mp.bessely, 1, None), [1e-8, 1]),
    "kn": (bind_arguments(special.kn, 0, None), bind_arguments(mp.besselk, 0, None),
    [1e-30, 1e-3, 1]),
    "gammainc": (
        bind_arguments(special.gammainc, 2.0, None), lambda x: 1 - (1 + x) * mp.exp(-x),
        [0, *POSITIVE, *LARGE]),
    "betainc": (
        bind_arguments(special.betainc, 2.0, 3.0, None), lambda x: x * x * (6 - 8 * x + 3 * x * x),
        [0, *UNIT, 1]),
    "hyp1f1": (
        bind_arguments(special.hyp1f1, -1.0, 1.5, None), lambda x: 1 - x / 1.5,
        [0, 1e-8, -26, 1e4]),
    "hyp2f1": (
        bind_arguments(special.hyp2f1, 1.0, 1.0, 2.0, None),
        lambda x: -mp.log1p(-x) / x if x else 1,
        [0, *UNIT, -1, -26]),
    "sinpi": (lax.sinpi, mp.sinpi, [*REAL, 0.5]),
    "tanpi": (lax.tanpi, lambda x: mp.sinpi(x) / mp.cospi(x), [*REAL[:10], 0.499]),
    "exp2m1": (lax.exp2m1, lambda x: mp.powm1(2, x), REAL),
    "log2p1": (lax.log2p1, lambda x: mp.log1p(x) / mp.ln2, [0, -0.999, *POSITIVE, *LARGE]),
}  # fmt: skip
COMPILED_CASES = ["i1", "i0e", "erfcx", "dawsn", "log_ndtr", "betaln", "fresnel_c", "gammainc"]


def compute_derivatives(function, x):
    """Return the elementwise `function(x)` and its first three derivatives."""
    results = []
    for _ in range(4):
        results.append(function(x))
        function = grad(lambda x, function=function: function(x).sum())
    return jnp.stack(results)


@functools.cache
def compute_exact_derivatives(name, x):
    """Return orders 0 to 4 by central differences, at a precision that makes their error
    negligible.
    """
    with mp.workdps(90 + 4 * int(abs(np.log10(abs(x) or 1)))):
        step = mp.mpf(2) ** -50 * min(abs(x) or 1, 1)
        values = np.array([CASES[name][1](x + k * step) for k in range(-2, 3)])
        weights = [[0, 0, 2, 0, 0], [0, -1, 0, 1, 0], [0, 2, -4, 2, 0], [-1, 2, 0, -2, 1]]
        weights.append([2, -8, 12, -8, 2])
        return [float(values @ row / (2 * step**order)) for order, row in enumerate(weights)]


def find_inaccurate_derivatives(name, dtype, transform):
    function, _, points = CASES[name]
    x, info = np.float32(points).astype(dtype), np.finfo(dtype)
    expected = np.array([compute_exact_derivatives(name, item) for item in x.tolist()]).T
    with settings.override(enable_x64=True), np.errstate(all="ignore"):
        actual = np.asarray(transform(functools.partial(compute_derivatives, function))(x), float)
        # Each order may lose a digit. Rounding `x` changes an order by `x` times the next one.
        scale = abs(expected[:4]) * np.c_[[30, 300, 3000, 30000]] + 30 * abs(x * expected[1:])
        # A zero of a derivative is only resolved relative to the neighbouring orders.
        scale[1:] += 30 * np.where(abs(x) < 30, abs(expected[:3]), 0)
        is_accurate = abs(actual - expected[:4]) <= scale * info.eps + max(info.tiny * 1e3, 1e-28)
    is_in_range = np.logical_and.accumulate(abs(expected[:4]) < info.max / 2)
    return [
        (int(order), float(x[i]), float(actual[order, i]), float(expected[order, i]))
        for order, i in np.argwhere(is_in_range & ~is_accurate)
    ]


@pytest.mark.parametrize("name", CASES)
def test_three_derivatives_match_mpmath(name):
    for dtype in np.float32, np.float64:
        assert not find_inaccurate_derivatives(name, dtype, lambda function: function)


@pytest.mark.parametrize("name", COMPILED_CASES)
def test_three_compiled_derivatives_match_mpmath(name):
    assert not find_inaccurate_derivatives(name, np.float32, jit)


INF, NAN = np.inf, np.nan
# (function, arguments, expected value)
LIMITS = [
    (special.digamma, [0.0], -INF),
    (special.digamma, [-0.0], INF),
    (special.loggamma, [0.0], INF),
    (special.gammaln, [-3e38], INF),
    (special.betaln, [0.0, NAN], NAN),
    (special.betaln, [2e38, 2e38], -4e38 * np.log(2)),
    (special.comb, [INF, 2.5], INF),
    (special.poch, [INF, -2.5], 0),
    (special.rel_entr, [1024.125, 1024.0], sc.rel_entr(1024.125, 1024.0)),
    (special.kl_div, [1024.125, 1024.0], sc.kl_div(1024.125, 1024.0)),
    (special.expn, [1e15, 1.0], np.exp(-1) / 1e15),
    (special.hyp2f1, [-5e4, 1.0, 2.0, 1e-5], -np.expm1(50001 * np.log1p(-1e-5)) / 0.50001),
    (special.hyp2f1, [1.0, -5e4, 2.0, 0.5], 2 / 50001),
    (bind_arguments(special.jn, 3, None), [2.0**100], float(mp.besselj(3, 2.0**100))),
    (lambda x: abs(special.kn(1, x + 0j)), [INF], 0),
    (grad(special.entr), [0.0], INF),
    (grad(special.rel_entr), [0.0, 0.5], 0),
    (grad(special.betaln), [3e38, 3e38], -np.log(2)),
    (grad(special.poch), [-3.0, 2.0], -5),
    (grad(special.poch), [-1.0, 3.0], -1),
    (grad(special.dawsn), [INF], 0),
    (grad(grad(special.ndtr)), [INF], 0),
    (grad(special.owens_t), [0.0, INF], 0),
    (grad(bind_arguments(special.yn, 3, None)), [1e-30], INF),
    (grad(special.gammaincinv), [2.0, 1.0], 0),
    (grad(special.gammaincinv), [1e30, 0.5], 1),
    (grad(special.gammainc, 1), [1e10, 1e10], 1 / np.sqrt(2e10 * np.pi)),
    (lambda y: jvp(bind_arguments(special.xlogy, 1e-30, None), (y,), (1e20,))[1], [1e-30], 1e20),
]


@pytest.mark.parametrize(("function", "args", "expected"), LIMITS)
def test_limits_and_extreme_arguments(function, args, expected):
    with settings.override(enable_x64=False):
        assert_allclose([function(*args), jit(function)(*args)], expected, 1e-5)


@pytest.mark.parametrize("name", ["xlogy", "xlog1py", "rel_entr", "boxcox", "boxcox1p"])
def test_every_pair_of_special_values_matches_scipy(name):
    values = [0.0, -0.0, INF, -INF, NAN, 1, -1, 2.5, 1e-20, 1e37]
    x, y = np.float32(list(itertools.product(values, repeat=2))).T
    with np.errstate(all="ignore"):
        expected = getattr(sc, name)(x.astype(float), y.astype(float)).astype(np.float32)
    # SciPy's Box-Cox transforms treat a tiny `lmbda` as 0.
    is_comparable = (y != np.float32(1e-20)) | (not name.startswith("boxcox"))
    for function in getattr(special, name), jit(getattr(special, name)):
        assert_allclose(np.asarray(function(x, y))[is_comparable], expected[is_comparable], 2e-5)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        special.cosm1, special.dawsn, special.i0e, special.logit, special.entr, special.factorial,
        bind_arguments(special.beta, None, 3.0), bind_arguments(special.comb, 9.0, None),
        bind_arguments(special.kl_div, None, 0.5), bind_arguments(special.boxcox, None, 0.25),
    ],
)  # fmt: skip
def test_16_bit_floats_are_computed_and_differentiated_in_float32(function, dtype):
    x = jnp.linspace(0.05, 0.95, 19).astype(dtype)
    actual = jvp(function, (x,), (jnp.ones_like(x),))
    expected = jvp(function, (x.astype(np.float32),), (jnp.ones(19, np.float32),))
    for narrow, wide in zip(actual, expected, strict=True):
        assert narrow.dtype == dtype
        assert narrow.tolist() == wide.astype(dtype).tolist()
