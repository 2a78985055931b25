"""PRNG keys, sample distributions and their derivatives. `table` compares values with JAX."""

from fractions import Fraction

import jax
import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import pullback
import pullback.numpy as jnp
from pullback import random
from pullback.core import dtypes, settings
from pullback.nn import initializers
from pullback.primitives.threefry import Threefry
from pullback.random import sampler_base

KEY = random.key(2024)
N = 20_000


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((2**32 - 1,) * 2, (2**32 - 1,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 19])
def test_threefry_matches_random123_test_vectors(key, counter, expected, batch_size):
    args = (
        random.wrap_key_data(np.uint32(key)),
        *(jnp.full(batch_size, c, np.uint32) for c in counter),
    )
    for f in Threefry(dtypes.key), pullback.jit(Threefry(dtypes.key)):
        assert random.key_data(f(*args)).tolist() == [list(expected)] * batch_size


def test_counters_are_64_bit_only_above_2_pow_32_elements():
    graph = lambda size: str(pullback.make_jaxpr(lambda k: random.bits(k, (size,)))(KEY))
    assert "u64" not in graph(2**32) and "u64" in graph(2**32 + 1)


@pytest.mark.parametrize("x64", [False, True])
def test_keys_from_seeds_match_jax(x64):
    with settings.override(**settings.JAX_DIALECT, enable_x64=x64), jax.enable_x64(x64):
        for seed in 0, -1, 2**31, 2**40 + 5, -(2**40), np.int64(-3), np.uint8(200):
            assert_array_equal(random.key_data(random.key(seed)), jax.random.PRNGKey(seed))


def test_default_dialect_preserves_64_bit_seeds():
    assert random.PRNGKey(2**32 + 5).tolist() == [1, 5]
    assert random.PRNGKey(-1).tolist() == [0, 2**32 - 1]


def test_typed_and_raw_keys_are_interchangeable():
    raw = random.key_data(KEY)
    assert random.wrap_key_data(raw, impl=random.key_impl(KEY)) == KEY
    assert random.split(KEY).dtype == random.key_dtype()
    assert pullback.dtypes.issubdtype(KEY.dtype, pullback.dtypes.prng_key)
    assert_array_equal(random.key_data(random.split(KEY, 5)), random.split(raw, 5), strict=True)
    assert random.Key(KEY) is KEY
    assert repr(KEY) == repr(jax.random.key(2024))


def test_key_arrays_support_shape_and_indexing_ops():
    def rearrange_keys(keys):
        keys = jnp.stack([keys, keys[::-1]]).T.reshape(-1)[jnp.array([5, 0, 2])]
        keys = jnp.where(jnp.arange(3) == 1, keys[0], keys.at[2].set(keys[1]))
        return pullback.lax.scan(lambda key, other: (other, key), keys[0], keys)[1]

    keys = random.split(KEY, 3)
    for f in rearrange_keys, pullback.jit(rearrange_keys):
        assert (f(keys) == keys[0]).all()


def test_vmap_over_keys_matches_loop():
    keys = random.split(KEY, 3)
    f = lambda key: jnp.stack([random.normal(random.fold_in(key, 1)), random.poisson(key, 12.0)])
    assert_allclose(pullback.vmap(f)(keys), [f(key) for key in keys], 1e-6)


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("bits", ((99,),), {"num_streams": 2}),
        ("bits", ((99,),), {"num_streams": 4}),
        *[(f, ((99,),), {"mode": m}) for f in ("normal", "gumbel") for m in ("high", "highest")],
        ("truncated_normal", (np.array([-3, 1e-9, 30]), np.array([1, 2e-9, 31])), {"mode": "high"}),
        ("gamma", (0.4, (99,)), {"method": "approximate"}),
        ("poisson", (np.array([2.0, 8, 1e6]), (99, 3)), {"method": "approximate"}),
        ("choice", (3, (99,), True, np.array([0.2, 0.3, 0.5])), {}),
        ("choice", (3, (2,), False, np.array([0.2, 0.3, 0.5])), {}),
    ],
)
def test_64_bit_samples_match_jax(name, args, options):
    with pullback.enable_x64(), jax.enable_x64():
        actual, expected = (
            getattr(r, name)(r.key(3), *args, **options) for r in (random, jax.random)
        )
    assert_allclose(np.asarray(actual), np.asarray(expected), 1e-12, strict=True)  # A few ULPs.


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("mode", "widths"), [("high", 1), ("highest", 2)])
def test_all_ones_bits_map_to_extreme_normal_quantile(monkeypatch, dtype, mode, widths):
    def generate_all_ones(key, shape, dtype, count):
        return [jnp.full(shape, 2**32 - 1, dtype)] * count

    monkeypatch.setattr(sampler_base, "generate_bit_streams", generate_all_ones)
    with pullback.enable_x64():
        x = random.normal(KEY, (), dtype, mode=mode)
    expected = stats.norm.ppf(0.5 ** (8 * np.dtype(dtype).itemsize * widths + 1))
    assert_allclose(x, expected, 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("start", [0.5, 10.9, 11.1, 35.9, 36.1, 300])
@pytest.mark.parametrize("width", [0.125, np.inf])
def test_truncated_normal_is_accurate_in_far_tails(dtype, start, width):
    sample = lambda *bounds: random.truncated_normal(KEY, *bounds, (100,), dtype, mode="high")
    with pullback.enable_x64():
        low, high = np.array([start, start + width], dtype)
        x, negated_samples, unbounded = (
            sample(low, high),
            sample(-high, -low),
            sample(-np.inf, np.inf),
        )
    with mpmath.workdps(40):  # SciPy's quantiles are not accurate enough.
        first, last = mpmath.ncdf(-float(low)), mpmath.ncdf(-float(high))
        for actual, z in zip(x.tolist(), unbounded.tolist()):
            residual = mpmath.ncdf(-actual) - last - mpmath.ncdf(z) * (first - last)
            assert abs(residual / mpmath.npdf(actual)) < 8 * np.finfo(dtype).eps * actual  # 8 ULPs.
    assert_array_equal(negated_samples, -x)


def test_truncated_normal_gradient_wrt_far_bound():
    f = lambda low: random.truncated_normal(KEY, low, np.inf, (N,), mode="high").mean()
    for _ in range(5):  # Later calls may use a cached trace.
        assert_allclose(pullback.grad(f)(20.0), 1 - 1 / 20**2, 2e-4)  # The mean is near x + 1 / x.


@pytest.mark.parametrize("rate", [0.3, 6.9, 7, 12, 400, 1e5])
def test_approximate_poisson_matches_quantile_function(rate):
    counts = random.poisson(KEY, rate, (10 * N,), method="approximate")
    cdf_values = stats.poisson.cdf(np.arange(2 * rate + 40), rate)
    expected = np.searchsorted(cdf_values, np.float64(random.uniform(KEY, (10 * N,))))
    assert np.mean(counts != expected) < 4e-4  # The worst rate is 7, where 2.7e-4 are off by one.


CONTINUOUS = {
    "approximate gamma": (
        lambda: random.gamma(KEY, 0.2, (N,), method="approximate"),
        stats.gamma(0.2),
    ),
    "normal": (lambda: random.normal(KEY, (N,)), stats.norm()),
    "gamma": (lambda: random.gamma(KEY, 0.2, (N,)), stats.gamma(0.2)),
    "large gamma": (lambda: random.gamma(KEY, 1e4, (N,)), stats.gamma(1e4)),
    "loggamma": (lambda: random.loggamma(KEY, 0.02, (N,)), stats.loggamma(0.02)),
    "beta": (lambda: random.beta(KEY, 0.5, 3.0, (N,)), stats.beta(0.5, 3)),
    "flat normal": (lambda: random.generalized_normal(KEY, 100.0, (N,)), stats.gennorm(100)),
    "skewed wald": (lambda: random.wald(KEY, 1e4, (N,)), stats.invgauss(1e4)),
    # These counts are nearly continuous, and too large for an acceptance test in float32.
    "poisson": (lambda: random.poisson(KEY, 1e9, (N,)), stats.poisson(1e9)),
    "approximate poisson": (
        lambda: random.poisson(KEY, 1e9, (N,), method="approximate"),
        stats.poisson(1e9),
    ),
    "binomial": (lambda: random.binomial(KEY, 1e7, 0.25, (N,)), stats.binom(10**7, 0.25)),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_samples_pass_kolmogorov_smirnov_test(name):
    sample, distribution = CONTINUOUS[name]
    assert stats.kstest(np.float64(sample()), distribution.cdf).pvalue > 1e-3


@pytest.mark.parametrize("method", ["exact", "approximate"])
def test_gamma_terminates_for_degenerate_shape_parameters(method):
    x = random.gamma(KEY, np.float32([0, -0.5, -3, np.nan, np.inf]), method=method)
    assert_array_equal(x, [0, np.nan, np.nan, np.nan, np.inf])


@pytest.mark.parametrize("a", [0.01, 0.7, 20.0])
def test_gamma_derivative_matches_quantile_derivative(a):
    log_x, derivative = pullback.jvp(lambda a: random.loggamma(KEY, a, (N,)), (a,), (1.0,))
    step, cdf_value = a * 1e-5, stats.loggamma.cdf(np.float64(log_x[:200]), a)
    expected = (
        (stats.loggamma.ppf(cdf_value, a + step) - stats.loggamma.ppf(cdf_value, a - step))
        / step
        / 2
    )
    # The derivative is a sum of many float32 terms.
    assert_allclose(derivative[:200], expected, 1e-4)
    total = pullback.grad(lambda a: random.gamma(KEY, a, (N,)).sum())(a)
    assert_allclose(total, np.sum(np.exp(np.float64(log_x)) * np.float64(derivative)), 1e-4)


def test_discrete_samplers_support_empty_and_broadcast_shapes():
    with settings.override(**settings.JAX_DIALECT):
        assert random.poisson(KEY, 3, (0,)).shape == (0,)
        counts = random.multinomial(KEY, jnp.array([5, 900]), jnp.array([0.5, 0, 0.5]))
    assert counts.sum(1).tolist() == [5, 900] and not counts[:, 1].any()


def test_multivariate_normal_with_singular_covariance_stays_in_column_space():
    x = random.multivariate_normal(KEY, jnp.zeros(3), jnp.ones((3, 3)), (9,), method="eigh")
    # The square root of float32's rounding error.
    assert_allclose(x, x[:, ::-1], atol=3e-3, equal_nan=False)


def test_variance_scaling_has_requested_variance():
    for distribution in "truncated_normal", "normal", "uniform":
        weights = initializers.variance_scaling(2.0, "fan_in", distribution)(KEY, (5, 40, 200))
        assert_allclose(weights.var(), 2 / 200, 0.03)  # Four standard errors.
    assert initializers.he_normal()(KEY, (0, 3)).shape == (0, 3)


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "pattern"),
    [
        (lambda: random.uniform(7, (2,)), TypeError, r"random\.key\(7\)"),
        (lambda: random.normal((2, 3)), TypeError, "needs a key first"),
        (lambda: random.normal(random.split(KEY)), ValueError, "(?s)single key.*vmap"),
        (lambda: random.key(0.5), TypeError, "one integer"),
        (lambda: random.key(jnp.arange(3)), TypeError, r"vmap\(random.key\)"),
        (lambda: random.key(0, impl="philox"), ValueError, "threefry2x32"),
        (lambda: random.normal(KEY, (2,), int), ValueError, "floating dtype"),
        (lambda: random.gamma(KEY, jnp.ones(3), (4,)), ValueError, r"(?s)shape=\(4,\).*`a` +\[3\]"),
        (lambda: random.beta(KEY, 1, 1, method="fast"), ValueError, "beta.*'approximate'"),
        (lambda: random.poisson(KEY, 1, method="fast"), ValueError, "poisson.*'approximate'"),
        (lambda: random.normal(KEY, mode="higher"), ValueError, "'highest'"),
        (lambda: random.truncated_normal(KEY, 0, 1, mode="highest"), ValueError, "'high', but"),
        (lambda: random.bits(KEY, num_streams=3), ValueError, "1, 2, 4"),
        (lambda: random.bits(KEY, order="C"), ValueError, "'unordered'"),
        (lambda: random.multinomial(KEY, 5, jnp.ones((2, 3)), shape=(2, 3)), ValueError, "`p`"),
        (lambda: random.bernoulli(KEY, 1), TypeError, "floating"),
        (lambda: random.choice(KEY, 3, (4,), replace=False), ValueError, "4 different things"),
        (lambda: random.choice(KEY, 3, p=jnp.ones(2)), ValueError, "its 3 entries"),
        (lambda: random.choice(KEY, 0), ValueError, "nothing to choose"),
        (lambda: random.multivariate_normal(KEY, jnp.ones(2), jnp.eye(3)), ValueError, "3,3"),
        (lambda: initializers.he_normal()(KEY, (3,)), ValueError, "bias"),
        (lambda: initializers.variance_scaling(1, "in", "normal"), ValueError, "fan_in"),
    ],
)
def test_errors_include_source_line_and_cause(invalid_call, error_type, pattern):
    with pytest.raises(error_type, match=pattern) as caught:
        invalid_call()
    assert "test_random.py:" in str(caught.value)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_uniform_with_bounds_is_bitwise_equal_to_fma(dtype):
    with pullback.enable_x64():
        key, (low, high) = random.key(1), pullback.numpy.asarray([-1.7, 3.3], dtype)
        unit, actual = (
            random.uniform(key, (300,), dtype),
            random.uniform(key, (300,), dtype, low, high),
        )
        exact = [
            Fraction(u) * Fraction(float(high - low)) + Fraction(float(low)) for u in unit.tolist()
        ]
        expected = np.array(exact, float).astype(dtype)
    assert actual.tolist() == expected.tolist()
