"""Configuration options, the default CPU device, and dtype queries."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import config
from pullback.core import settings


def call_in_new_thread(f):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f).result()


def test_config_update_applies_to_all_threads_and_jitted_functions():
    ones = pullback.jit(lambda: jnp.ones(1))
    assert ones().dtype == np.float32
    config.update("jax_enable_x64", 1)
    try:
        assert config.jax_enable_x64 is config.x64_enabled is True
        assert ones().dtype == call_in_new_thread(ones).dtype == np.float64
    finally:
        config.update("jax_enable_x64", False)


@pytest.mark.parametrize(
    ("name", "value"),
    [("enable_x64", True), ("numpy_rank_promotion", "raise"), ("default_matmul_precision", "high")],
)
def test_config_context_is_thread_local_and_scoped(name, value):
    read = lambda: config.read(f"jax_{name}")
    original = read()
    with getattr(pullback, name)(value):
        assert (read(), call_in_new_thread(read)) == (value, original)
    assert getattr(pullback, name)(value)(read)() == value
    assert read() == original


def test_python_scalar_promotion_with_float64_is_symmetric():
    x = jnp.ones(2, np.float64)
    with settings.override(**settings.JAX_DIALECT):
        assert (1 / x).dtype == (x / 1).dtype == np.float64


def test_strict_promotion():
    with pullback.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="add axes"):
        jnp.ones((2, 2)) + jnp.ones(2)
    strict = pullback.numpy_dtype_promotion("strict")
    with strict, pytest.raises(pullback.dtypes.TypePromotionError):
        jnp.ones(2) + jnp.arange(2)


def test_invalid_config_updates_raise():
    with pytest.raises(AttributeError, match="Did you mean 'jax_enable_x64'"):
        config.update("enable_x64", True)
    with pytest.raises(AttributeError, match=r"config\.update"):
        config.jax_enable_x64 = True
    with pytest.raises(ValueError, match="can be True, but not False"):
        config.update("jax_threefry_partitionable", False)
    assert set(config.values) <= set(jax.config.values)


def test_clear_caches_forces_retrace():
    traced = []
    f = pullback.jit(lambda x: traced.append(x))
    f(1), f(2), pullback.clear_caches(), f(3)
    assert len(traced) == 2


def test_default_device_is_single_cpu():
    (cpu,) = pullback.devices()
    assert repr(cpu) == repr(jax.devices()[0]) and cpu.platform == pullback.default_backend()
    assert jnp.ones(1).devices() == {jnp.ones(1).device} == set(pullback.local_devices())
    assert (pullback.device_count(), pullback.process_index()) == (1, 0)
    with pytest.raises(RuntimeError, match="gpu"):
        pullback.devices("gpu")


def test_device_put_copies_and_device_get_returns_numpy():
    source = np.zeros(256, np.float32)
    placed = pullback.block_until_ready(pullback.device_put([source, 1], pullback.devices()[0]))
    source += 1
    fetched = pullback.device_get([*placed, "label"])
    assert [type(x) for x in fetched] == [np.ndarray, np.ndarray, str]
    assert_array_equal(fetched[0], 0)


@pytest.mark.parametrize("x", [True, 2, 2.0, 1j, np.uint8(1), np.ones(2, np.float16)])
def test_dtype_queries_match_jax(x):
    def query_dtypes(api):
        dtypes, aval = api.dtypes, api.typeof(x)
        return (
            dtypes.scalar_type_of(x), dtypes.result_type(x, 1, return_weak_type_flag=True),
            dtypes.itemsize_bits(aval.dtype), dtypes.canonicalize_dtype(aval.dtype),
            aval.shape, aval.weak_type, isinstance(x, api.typing.ArrayLike),
        )  # fmt: skip

    assert query_dtypes(pullback) == query_dtypes(jax)
