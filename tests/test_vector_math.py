"""The compiled elementary functions, against the same functions in higher precision."""

import functools

import mpmath
import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import pullback.numpy as jnp
from pullback import jit, lax

THREE_ULP_FUNCTIONS = [
    "exp", "exp2", "expm1", "log", "log2", "log1p", "pow", "cbrt", "sin", "cos", "asin", "acos",
    "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf",
]  # fmt: skip
MAX_ULPS = dict.fromkeys(THREE_ULP_FUNCTIONS, 3) | {"tan": 4, "erfc": 4, "erf_inv": 4}
"""The error bounds that docs/limits.md documents, in ULPs."""
BINARY = ["pow", "atan2"]
FROM_SCIPY = {"erf": "erf", "erfc": "erfc", "erf_inv": "erfinv"}
SPECIAL = [0.0, 1e-320, 1e-42, 0.5, 1.0, 2.0, 2.5, 3.0, 2.0**24 - 1, 1e30, 1e308, np.inf, np.nan]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FLOAT_DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def run_compiled(name, *args):
    return np.asarray(jit(getattr(jnp if name in ("log2", "exp2") else lax, name))(*args))


@FLOAT_DTYPES
def test_remainders_are_exact(dtype):
    rng, count = np.random.default_rng(0), 20_000
    y = np.ldexp(rng.uniform(-1, 1, count), rng.integers(-140, 90, count)).astype(dtype)
    quotients = np.rint(np.ldexp(rng.uniform(-1, 1, count), np.sort(rng.integers(0, 32, count))))
    # Near these, the rounded quotient can be one too large.
    multiples = (quotients * y).astype(dtype)
    special = np.array([*SPECIAL, *-np.array(SPECIAL)]).astype(dtype)
    cases = [(np.nextafter(multiples, dtype(direction)), y) for direction in (0, np.inf)]
    cases += [(multiples, y), (multiples * dtype(1.37), y), np.meshgrid(special, special)]
    for pair in cases:
        actual, expected = run_compiled("rem", *pair), np.fmod(*pair)
        assert_array_equal(actual, expected, strict=True)
        assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


def compute_reference(name, *args):
    """Evaluate the function `name` in the precision of `args`."""
    oracle = getattr(scipy.special, FROM_SCIPY[name]) if name in FROM_SCIPY else getattr(np, name)
    return np.copysign(oracle(*args), *args) if name in ("erf", "erf_inv") else oracle(*args)


def compute_high_precision(name, *args):
    """Evaluate the function `name` with at least 11 more bits than `args` have."""
    if args[0].dtype == np.float32:
        return compute_reference(name, *[x.astype(np.float64) for x in args])
    if name not in FROM_SCIPY:
        return compute_reference(name, *[x.astype(np.longdouble) for x in args])
    wide = compute_reference(name, *args).astype(np.longdouble)
    with mpmath.workprec(70):
        for i in np.flatnonzero((np.abs(args[0]) < 28) & np.isfinite(wide) & (args[0] != 0)):
            wide[i] = np.longdouble(str(getattr(mpmath, FROM_SCIPY[name])(args[0][i])))
    return wide


@functools.cache
def sample_full_range(dtype):
    """Return random bit patterns, which cover every binade, and dense samples of critical
    ranges.
    """
    rng = np.random.default_rng(0)
    patterns = np.frombuffer(rng.bytes(60_000 * np.dtype(dtype).itemsize), dtype)
    ranges = [rng.uniform(-end, end, 30_000) for end in (0.1, 1, 2, 6, 28, 160, 1100, 2e6)]
    near_one = 1 + rng.uniform(-1, 1, 10_000) ** 15
    near_roots = np.arange(1, 30_000) * (np.pi / 2)
    return np.concatenate([patterns, *ranges, near_one, near_roots], dtype=dtype)


def make_arguments(name, dtype):
    x, rng = sample_full_range(dtype), np.random.default_rng(1)
    if name in FROM_SCIPY and dtype == np.float64:  # Their oracle is slow.
        return [x[:: 400 if name == "erf_inv" else 40]]
    if name not in BINARY:
        return [x]
    # Exponents that spread the powers over the full range, and integer ones for negative bases.
    spread = rng.uniform(-1.2, 1.05, x.size) * np.log(np.finfo(dtype).max) / np.log(np.abs(x))
    y = [rng.permutation(x), np.where(x < 0, np.round(spread), spread), x * spread % 3]
    return [np.tile(x, 3), np.concatenate(y, dtype=dtype)]


def compute_max_ulp_error(name, dtype):
    args = make_arguments(name, dtype)
    actual, expected = run_compiled(name, *args), compute_high_precision(name, *args)
    rounded = expected.astype(dtype)
    finite = np.isfinite(rounded)
    assert_array_equal(actual[~finite], rounded[~finite])
    return (np.abs(actual - expected)[finite] / np.spacing(np.abs(rounded[finite]))).max()


@FLOAT_DTYPES
@pytest.mark.parametrize("name", MAX_ULPS)
def test_error_is_within_documented_ulps(name, dtype):
    assert compute_max_ulp_error(name, dtype) <= MAX_ULPS[name]


@FLOAT_DTYPES
@pytest.mark.parametrize("name", ["exp", "log", "sin", "erf", "erfc", "pow"])
def test_accuracy_does_not_need_fused_multiply_add(name, dtype, monkeypatch):
    monkeypatch.setenv("PULLBACK_TARGET", "sse")
    assert compute_max_ulp_error(name, dtype) <= MAX_ULPS[name]


@FLOAT_DTYPES
@pytest.mark.parametrize("name", MAX_ULPS)
def test_special_values_keep_their_signs(name, dtype):
    x = np.array([SPECIAL, np.negative(SPECIAL)]).astype(dtype).ravel()
    args = [item.ravel() for item in np.meshgrid(x, x)] if name in BINARY else [x]
    actual, expected = run_compiled(name, *args), compute_high_precision(name, *args).astype(dtype)
    info = np.finfo(dtype)
    assert_allclose(actual, expected, rtol=MAX_ULPS[name] * info.eps, atol=info.smallest_subnormal)
    assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@FLOAT_DTYPES
def test_exactly_representable_results_are_exact(dtype):
    n = np.arange(-120, 121, dtype=dtype)
    assert_array_equal(run_compiled("exp2", n), np.ldexp(dtype(1), n.astype(int)))
    assert_array_equal(run_compiled("log2", np.ldexp(dtype(1), n.astype(int))), n)
    assert_array_equal(run_compiled("cbrt", n * n * n), n)
    assert_array_equal(
        run_compiled("pow", np.full_like(n, 2), n), np.ldexp(dtype(1), n.astype(int))
    )
    for power in 1, 2, 3:
        assert_array_equal(run_compiled("pow", n, np.full_like(n, power)), n.astype(int) ** power)


@FLOAT_DTYPES
def test_erf_does_not_exceed_one(dtype):
    assert run_compiled("erf", np.linspace(3, 7, 100_000, dtype=dtype)).max() == 1


@pytest.mark.parametrize("name", MAX_ULPS)
def test_scalar_and_vector_results_are_bitwise_equal(name):
    x = np.random.default_rng(0).uniform(0.1, 3, (1 + (name in BINARY), 35)).astype(np.float32)
    assert_array_equal(run_compiled(name, *x), [run_compiled(name, *item) for item in x.T])


@FLOAT_DTYPES
def test_logistic_is_accurate_down_to_subnormals(dtype):
    x = np.concatenate([sample_full_range(dtype), SPECIAL, np.negative(SPECIAL)], dtype=dtype)
    expected, info = 1 / (1 + np.exp(-x.astype(np.longdouble))), np.finfo(dtype)
    assert_allclose(run_compiled("logistic", x), expected, rtol=2 * info.eps, atol=info.tiny / 2)
    assert_array_equal(run_compiled("logistic", dtype([-np.inf, 0, np.inf])), [0, 0.5, 1])
