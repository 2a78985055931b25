"""Each option does what JAX documents, or raises."""

import logging
import sys
import types
import warnings
from contextlib import contextmanager

import jax
import numpy as np
import processes
import pytest
from eager_thresholds import force_eager_compilation
from numpy.testing import assert_allclose

import pullback
import pullback.numpy as jnp
from pullback import config, grad, jit, lax, placement, vmap
from pullback.core import settings
from pullback.eager import trace_cache
from pullback.errors import UnexpectedTracerError


@contextmanager
def set_option(api, name, value):
    previous = getattr(api.config, name)
    api.config.update(name, value)
    try:
        yield
    finally:
        api.config.update(name, previous)


@pytest.fixture
def jax_dialect():
    with settings.override(**settings.JAX_DIALECT):
        yield


def get_outcome(api, function):
    """The dtype of `function(api, x)` or the type of its error, and whether it warned."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            outcome = api.eval_shape(lambda x: function(api, x), np.ones(3, np.float32)).dtype
        except (ValueError, IndexError) as exception:
            outcome = type(exception)
    return str(outcome), bool(caught)


DTYPE_REQUESTS = [
    lambda api, x: api.numpy.zeros(3, "float64") + x,
    lambda api, x: api.numpy.zeros(3, float),
    lambda api, x: api.numpy.zeros_like(np.ones(3)),
    lambda api, x: api.numpy.asarray(np.ones(3)) + np.ones(3),
    lambda api, x: api.numpy.array([1], np.uint64),
    lambda api, x: api.numpy.float64(1) + 1.0,
    lambda api, x: api.numpy.sin(x.astype("int64")),
    lambda api, x: api.numpy.arange(3, dtype="int64"),
    lambda api, x: api.numpy.linspace(0, 1, 3, dtype="float64"),
    lambda api, x: x.sum(dtype="complex128"),
    lambda api, x: x.astype("int32") + x.astype("uint32"),
    lambda api, x: api.lax.convert_element_type(x, "float64"),
    lambda api, x: api.lax.iota("int64", 3),
    lambda api, x: api.random.normal(api.random.key(0), (), "float64"),
]


@pytest.mark.parametrize("mode", ["warn", "allow", "error"])
def test_explicit_64_bit_dtypes_match_jax(mode, jax_dialect):
    outcomes = []
    for api in pullback, jax:
        with set_option(api, "jax_explicit_x64_dtypes", mode):
            outcomes.append([get_outcome(api, request) for request in DTYPE_REQUESTS])
    assert outcomes[0] == outcomes[1]


def test_narrowing_warns_on_every_call_at_caller_location(jax_dialect):
    with (
        force_eager_compilation(),
        pytest.warns(UserWarning, match="truncated to float32") as caught,
    ):
        for _ in range(3):
            jnp.zeros(2, jnp.float64)
    assert [warning.filename for warning in caught] == [__file__] * 3


def test_static_index_checks_match_jax(jax_dialect):
    reads = [
        lambda api, x: x[2],
        lambda api, x: x[3],
        lambda api, x: x[None, -4],
        lambda api, x: x[np.array([5])],
        lambda api, x: x[api.numpy.array(5)],
        lambda api, x: x.at[5].get(mode="clip"),
        lambda api, x: x.at[5].get(mode="promise_in_bounds"),
        lambda api, x: x.at[5].set(1),
    ]
    outcomes = []
    for api in pullback, jax:
        with set_option(api, "jax_check_static_indices", True):
            outcomes.append([get_outcome(api, read) for read in reads])
    assert outcomes[0] == outcomes[1]


def test_legacy_prng_key_policy_applies_to_raw_keys():
    raw_key, typed_key = pullback.random.PRNGKey(0), pullback.random.key(0)
    with pullback.legacy_prng_key("warn"), pytest.warns(UserWarning, match="raw"):
        expected = pullback.random.normal(raw_key)
    with pullback.legacy_prng_key("error"):
        assert pullback.random.normal(typed_key) == expected
        with pytest.raises(ValueError, match="raw"):
            pullback.random.normal(raw_key)


TRANSFORMS = {
    "jit": lambda f: jit(f)(1.0),
    "grad": lambda f: grad(f)(1.0),
    "has_aux": lambda f: grad(lambda x: (f(x), x), has_aux=True)(1.0),
    "vmap": lambda f: vmap(f)(jnp.ones(2)),
    "checkpoint": lambda f: grad(pullback.checkpoint(f))(1.0),
    "scan": lambda f: lax.scan(lambda carry, x: (carry, f(x)), 0.0, jnp.ones(2)),
    "cond": lambda f: pullback.eval_shape(lambda x: lax.cond(x > 0, f, f, x), 1.0),
    "nested": lambda f: jit(vmap(grad(f)))(jnp.ones(2)),
}
LEAKED_GLOBALLY = {}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_checking_leaks_reports_only_escaped_tracers(transform):
    values, state = [], types.SimpleNamespace()

    def capture_locally(x):
        scale = pullback.custom_jvp(lambda y: 2 * y)
        scale.defjvps(lambda tangent, *_: 2 * tangent)
        results = [x]
        return scale(lax.cond(x > 0, lambda: results[0], lambda: -x))

    stores = [
        values.append,
        lambda x: setattr(state, "x", x),
        lambda x: LEAKED_GLOBALLY.update(x=x),
    ]
    with pullback.checking_leaks():
        transform(capture_locally)
        for store in stores:
            with pytest.raises(UnexpectedTracerError, match="Leaked trace"):
                transform(lambda x, store=store: store(x * 2) or x)


def test_checking_leaks_accepts_variables():
    total = pullback.Variable(0.0)
    with pullback.checking_leaks():
        jit(lambda x: total.assign(total + x))(2.0)
    assert float(total) == 2


def test_debug_infs_reports_results_but_not_intermediate_values():
    x, reciprocal = jnp.array([1.0, 0.0]), jit(lambda x: 1 / x)
    reciprocal(x)  # The cached fast path must not skip the check.
    failing = [reciprocal, jnp.log, lambda x: 1 / x, grad(lambda x: jnp.sqrt(x).sum())]
    with pullback.debug_infs(True):
        for function in failing:
            with pytest.raises(FloatingPointError, match=r"invalid value \(inf\)"):
                function(x)
        assert_allclose(jit(lambda x: jnp.exp(jnp.log(x)))(x), x)
        assert_allclose(pullback.nn.softmax(x, where=x > 0), x)


def test_log_compiles_logs_without_recompiling(caplog):
    double = jit(lambda x: 2 * x)
    double(np.ones(2))
    with caplog.at_level(logging.WARNING), pullback.log_compiles():
        for size in 2, 3, 3:
            double(np.ones(size))
    assert caplog.messages == ["Compiling jit(<lambda>) for argument types [f64[3]]."]


def test_explain_cache_misses_logs_and_no_tracing_raises(caplog):
    double = jit(lambda x: 2 * x)
    with pullback.explain_cache_misses():
        double(1.0), double(2.0)
    assert len(caplog.messages) == 1 and "cache miss" in caplog.text
    with pullback.no_tracing():
        assert double(3.0) == 6
        with pytest.raises(RuntimeError, match="no_tracing"):
            double(np.ones(2))


def test_environment_variables_apply_without_import_jax():
    def main():
        print(jnp.ones(1).dtype, pullback.config.jax_default_matmul_precision)

    output = processes.run_in_subprocess(
        main, JAX_ENABLE_X64="1", JAX_DEFAULT_MATMUL_PRECISION="F64_F64_F64"
    )
    assert output == "float64 F64_F64_F64"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("JAX_PLATFORMS", "cuda", "no GPU"),
        ("JAX_PLATFORM_NAME", "gpu", "no GPU"),
        ("JAX_PLATFORMS", "tpu,cpu", "unknown backend"),
        ("JAX_NUM_CPU_DEVICES", "0", "JAX_NUM_CPU_DEVICES=0"),
        ("JAX_DEBUG_KEY_REUSE", "1", "JAX_DEBUG_KEY_REUSE=1"),
    ],
)
def test_unsupported_environment_variables_raise(name, value, message, monkeypatch):
    def raise_no_gpu():
        raise RuntimeError("no GPU")

    monkeypatch.setattr(placement, "get_gpu", raise_no_gpu)
    assert placement.select_platform("cuda,cpu") is None
    monkeypatch.setenv(name, value)
    with pytest.raises((RuntimeError, ValueError), match=message):
        pullback.configuration.read_environment()


def test_command_line_flags_are_parsed(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--jax_enable_x64", "--", "--jax_disable_jit"])
    with set_option(pullback, "jax_enable_x64", False):
        config.parse_flags_with_absl()
        assert (config.jax_enable_x64, config.jax_disable_jit) == (True, False)


def test_error_in_cached_trace_propagates(monkeypatch):
    def raise_error(*args):
        raise ZeroDivisionError

    double, x = trace_cache.cache_trace(lambda x: x + x), jnp.ones(2)
    with force_eager_compilation():
        double(x)
    broken_context = types.SimpleNamespace(copy=raise_error)
    monkeypatch.setattr(trace_cache, "IGNORE_FP_ERRORS", broken_context)
    with pytest.raises(ZeroDivisionError):
        double(x)
