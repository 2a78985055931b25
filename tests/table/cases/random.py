"""`random` and `nn.initializers`. JAX is the oracle: the same key must give the same numbers."""

import functools

import jax
import numpy as np

from table.case import case, floats, integers

KEY = np.uint32([0x9E3779B9, 42])
KEYS = np.uint32([[1, 2], [2**32 - 1, 2**31], [0, 0]])
POSITIVE = floats(5, low=0.3, high=3.0)
PROBABILITIES = floats(5, low=0.05, high=0.95)
TRIALS = np.float32([
    [0, 0.5], [20, 0.5], [21, 0.5], [500, 0.3], [60, 0.9], [60, 0], [60, 1], [60, 1.5],
    [60, np.nan], [-1, 0.5], [np.inf, 0.5],
])  # fmt: skip
RATES = np.float32([0, 0.5, 6.9, 7, 9.9, 10, 300, -1, np.nan, np.inf])
COVARIANCE = np.float32([[2.0, 0.5, 0.1], [0.5, 1.0, -0.3], [0.1, -0.3, 3.0]])


def round_float32_samples(sample):
    """The oracle for a 16-bit dtype: what `sample` draws in float32, rounded."""
    return lambda key, shape, dtype, **options: sample(key, shape, np.float32, **options).astype(
        dtype
    )


def create_rounded_normal_initializer():
    return round_float32_samples(jax.nn.initializers.normal())


def sampler_case(name, *args, **options):
    return case(f"random.{name}", KEY, *args, **options)


def exact_case(name, *args, **options):
    return sampler_case(name, *args, tolerance=0, smooth=False, **options)


# The derivative of a rejection sampler is that of a quantile, not of the path that one key takes.
rejection_case = functools.partial(sampler_case, smooth=False)


def sample_uniform_fused(key, shape, minval, maxval):
    """Emulate JAX's default fused multiply-add, which the suite's unoptimized JAX does not use."""
    return np.float32(np.float64(jax.random.uniform(key, shape)) * (maxval - minval) + minval)


def initializer_case(name, shape, *args, dtype=None, **options):
    def call_initializer(factory, key, *args, **options):
        return factory(*args, **options)(key, shape, dtype)

    return case(f"nn.initializers.{name}", KEY, *args, through=call_initializer, **options)


CASES = [
    case("random.PRNGKey", np.array(-7, np.int32)),
    case("random.PRNGKey", np.array(2**40 + 3, np.int64)),
    case("random.key_data", KEYS),
    case("random.clone", KEY),
    exact_case("split"),
    exact_case("split", (3, 3)),
    exact_case("split", 0),
    exact_case("fold_in", np.array(-5, np.int32)),
    exact_case("bits", (2, 4)),  # The largest size hashed with Python integers.
    exact_case("bits", (9,), np.uint8),
    exact_case("bits", (2**18 + 1,)),  # Too many for NumPy, so compiled even when eager.
    *[exact_case("bits", (3, 4), num_streams=count) for count in (1, 2, 4)],
    exact_case("bits", (9,), np.uint16, num_streams=4),
    exact_case("bits", (9,), np.uint32, order="unordered"),
    exact_case("uniform", (0, 3)),
    exact_case("uniform", (99,), minval=-1.25, maxval=3.75, oracle=sample_uniform_fused),
    exact_case("uniform", (40,), np.float16, oracle=round_float32_samples(jax.random.uniform)),
    exact_case("uniform", (40,), "bfloat16", oracle=round_float32_samples(jax.random.uniform)),
    sampler_case("uniform", (2, 5), minval=-POSITIVE, maxval=POSITIVE),
    sampler_case("uniform", (5,), minval=-POSITIVE.astype(np.float64)),
    exact_case("randint", (50,), -3, 1000),
    exact_case("randint", (4, 6), integers(6), integers(4, 1, seed=1)),
    exact_case("randint", (50,), -(2**31), 2**31 - 1),
    exact_case("randint", (50,), -5, 256, np.uint8),
    exact_case("randint", (50,), -100, 100, np.int8),
    exact_case("randint", (50,), np.array(-3, np.int64), 2**45),
    exact_case("bernoulli", 0.3, (50,)),
    exact_case("bernoulli", PROBABILITIES, (9, 5), "high"),
    exact_case("rademacher", (20,)),
    exact_case("permutation", 2000),  # Two rounds of sorting.
    exact_case("permutation", 0),
    sampler_case("permutation", floats(3, 7), 1),
    sampler_case("permutation", floats(3, 7), -1, independent=True),
    exact_case("choice", 10, (3, 4)),
    exact_case("choice", 10, (0,)),
    sampler_case("choice", floats(2, 9), (2, 2), replace=False, axis=1),
    exact_case("choice", 5, (30,), p=PROBABILITIES),
    exact_case("choice", 5, (2, 2), replace=False, p=PROBABILITIES),
    exact_case("categorical", np.float32([0, -np.inf, 1, 0.5]), shape=(30,)),
    exact_case("choice", 5, (30,), p=PROBABILITIES.astype(np.float64)),
    exact_case("categorical", floats(4, 6), shape=(9, 4), mode="highest"),
    exact_case("categorical", floats(4, 6, 1), 1, (3, 4, 5)),
    exact_case("categorical", floats(7, 3), 0, (2, 2, 3), replace=False),
    sampler_case("normal", (7, 9)),
    sampler_case("normal", (9,), np.complex64),
    sampler_case("normal", (9,), "bfloat16", oracle=round_float32_samples(jax.random.normal)),
    sampler_case("normal", (7, 9), mode="high"),
    sampler_case("normal", (7, 9), mode="highest"),
    sampler_case("normal", (9,), np.complex64, mode="high"),
    sampler_case("normal", (9,), np.float16, mode="highest"),
    sampler_case("truncated_normal", -POSITIVE, 1.5, (3, 5), mode="high"),
    sampler_case("truncated_normal", POSITIVE + 5, np.inf, (3, 5), mode="high"),
    sampler_case("truncated_normal", -np.inf, np.inf, (9,), "bfloat16", mode="high"),
    sampler_case("truncated_normal", -POSITIVE, 1.5, (3, 5)),
    sampler_case("truncated_normal", 0.0, np.inf, (9,)),
    sampler_case("lognormal", POSITIVE),
    sampler_case("multivariate_normal", floats(2, 3), COVARIANCE, (4, 2)),
    sampler_case("multivariate_normal", floats(3), COVARIANCE, method="svd"),
    sampler_case("multivariate_normal", floats(3), COVARIANCE, method="eigh"),
    sampler_case("orthogonal", 3, (2,), m=4),
    *[
        sampler_case(name, (30,))
        for name in ["exponential", "cauchy", "laplace", "logistic", "maxwell"]
    ],
    sampler_case("gumbel", (30,)),
    sampler_case("gumbel", (30,), mode="high"),
    sampler_case("gumbel", (30,), mode="highest"),
    sampler_case(
        "gumbel", (30,), np.float16, mode="highest", oracle=round_float32_samples(jax.random.gumbel)
    ),
    sampler_case("pareto", POSITIVE + 1, (3, 5)),
    sampler_case("rayleigh", POSITIVE, (3, 5)),
    sampler_case("weibull_min", POSITIVE, 1.5, (3, 5)),
    sampler_case("double_sided_maxwell", 1.0, 2.0, (9,)),
    sampler_case("triangular", -POSITIVE, 0.1, POSITIVE, (3, 5)),
    sampler_case("wald", PROBABILITIES, (3, 5)),
    rejection_case("gamma", POSITIVE, (6, 5)),
    rejection_case("loggamma", POSITIVE / 100),
    rejection_case("beta", POSITIVE, 0.7),
    sampler_case("gamma", POSITIVE, (6, 5), method="approximate"),
    sampler_case("loggamma", POSITIVE / 2, method="approximate"),
    sampler_case("beta", POSITIVE, 0.7, method="approximate"),
    sampler_case("chisquare", POSITIVE, method="approximate"),
    rejection_case("dirichlet", POSITIVE),
    rejection_case("chisquare", POSITIVE),
    rejection_case("f", POSITIVE, POSITIVE + 6),
    rejection_case("t", POSITIVE + 2),
    rejection_case("generalized_normal", 1.5, (5,)),
    rejection_case("ball", 5, 3),
    exact_case("geometric", PROBABILITIES, (6, 5)),
    exact_case("poisson", RATES, (6, len(RATES))),
    exact_case("poisson", RATES, (60, len(RATES)), method="approximate"),
    exact_case("binomial", *TRIALS.T, (6, len(TRIALS))),
    exact_case("multinomial", 50, PROBABILITIES / PROBABILITIES.sum(), shape=(6,)),
    exact_case(
        "multinomial", np.float32([9, 200]), PROBABILITIES / PROBABILITIES.sum(), shape=(3, 2)
    ),
    case("nn.initializers.zeros", KEY, (2, 3)),
    case("nn.initializers.ones", KEY, (2, 0), np.int32),
    initializer_case("constant", (2, 5), POSITIVE),
    initializer_case("uniform", (4, 6), 0.5),
    initializer_case("normal", (4, 6)),
    initializer_case("normal", (4, 6), dtype=np.float16, oracle=create_rounded_normal_initializer),
    initializer_case("truncated_normal", (4, 6), 0.3, lower=-1.0),
    *[
        initializer_case(f"{family}_{kind}", (2, 4, 6))
        for family in ["glorot", "he", "lecun"]
        for kind in ["normal", "uniform"]
    ],
    initializer_case("variance_scaling", (2, 3, 4, 5), 3.0, "fan_geo_avg", "normal", (1, 2), -1, 0),
    initializer_case("variance_scaling", (4, 6), 1.0, "fan_out", "uniform", dtype=np.complex64),
    initializer_case("he_normal", (4, 6), dtype=np.complex64),
    initializer_case("orthogonal", (2, 7, 3), 2.0, column_axis=1),
    initializer_case("delta_orthogonal", (3, 2, 2, 4)),
]
TESTED_ELSEWHERE = dict.fromkeys(
    ["random.Key", "random.key", "random.key_dtype", "random.key_impl", "random.wrap_key_data"],
    "test_random.py",
)
