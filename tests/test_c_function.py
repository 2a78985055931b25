"""`Compiled.get_c_function`: a plain function pointer, for ctypes, numba and SciPy."""

import ctypes
import gc
import math

import numpy as np
import pytest
import scipy.integrate
import scipy.ndimage
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import jit, tree
from pullback.scipy import special


def get_c_function(f, *args):
    return jit(f).lower(*args).compile().get_c_function()


def call_through_pointer(f, *args):
    """Return the status message and the results of `f`, called by its address."""
    function = get_c_function(f, *args)
    outputs = [np.empty(y.shape, y.dtype) for y in tree.leaves(pullback.eval_shape(f, *args))]
    arrays = [*tree.leaves(args), *outputs, np.empty(function.workspace_bytes, np.uint8)]
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(arrays))
    status = prototype(function.address)(*[x.ctypes.data for x in arrays])
    return function.get_error_message(status), outputs


def test_leaves_are_in_sorted_order_and_forwarded_arguments_are_copied():
    offset = pullback.Variable(jnp.float32([10, 20]))
    arguments = {"z": np.float32([1, 2]), "a": np.float32([5, 3])}
    f = lambda x: {"same": x["z"], "difference": x["a"] - x["z"] + offset.value}
    message, outputs = call_through_pointer(f, arguments)
    assert (message, [y.tolist() for y in outputs]) == ("Success.", [[14, 21], [1, 2]])


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint64])
@pytest.mark.parametrize("length", [256, 257])
def test_long_sorts_are_stable_without_python(dtype, length):
    rng = np.random.default_rng(0)
    x = rng.integers(-20, 20, (length, 3)).astype(dtype)
    if x.dtype.kind == "f":
        x[::7], x[::11] = np.nan, -0.0

    def sort_several_ways(x):
        descending = jnp.argsort(x, 0, descending=True)
        return jnp.sort(x, 0), jnp.argsort(x, 0), jnp.lexsort(x.T), descending

    _, outputs = call_through_pointer(sort_several_ways, x)
    assert outputs[0].tobytes() == np.sort(x, 0, stable=True).tobytes()
    assert_array_equal(outputs[1], np.argsort(x, 0, stable=True))
    assert_array_equal(outputs[2], np.lexsort(x.T))
    assert_array_equal(outputs[3], (length - 1 - np.argsort(x[::-1], 0, stable=True))[::-1])


def test_fallback_to_scipy_is_a_status():
    message, (y,) = call_through_pointer(special.zeta, np.array(2.0), np.array(1.0))
    assert message == "Success." and y == pytest.approx(math.pi**2 / 6)
    message, _ = call_through_pointer(special.zeta, np.array(1.0), np.array(1.0))
    assert message == "An operand of zeta is outside the domain of its compiled formula."


def test_callback_is_rejected_with_its_line():
    def print_value(x):
        pullback.debug.print("{}", x)
        return x

    with pytest.raises(NotImplementedError, match=r"(?s)computed in Python.*debug\.print\("):
        get_c_function(print_value, 1.0)


def test_low_level_callable_integrates_after_its_function_is_deleted():
    zero = np.float64(0)
    integrand = get_c_function(
        lambda x, a: jnp.exp(-a * x * x), zero, zero
    ).make_low_level_callable()
    gc.collect()
    get_c_function(jnp.sin, zero)  # Loading a library unloads those that are dead.
    integral, _ = scipy.integrate.quad(integrand, -np.inf, np.inf, args=(4.0,))
    assert_allclose(integral, math.sqrt(math.pi) / 2)


def test_low_level_callable_filters_an_image():
    x = np.random.default_rng(0).normal(size=(6, 7))
    function = get_c_function(jnp.max, np.zeros(9)).make_low_level_callable()
    expected = scipy.ndimage.maximum_filter(x, 3)
    assert_array_equal(scipy.ndimage.generic_filter(x, function, 3), expected)
    assert np.isnan(scipy.ndimage.generic_filter(x, function, 2)).all()
    with pytest.raises(TypeError, match=r"maps \[f32\[\]\] to"):
        get_c_function(jnp.sin, 1.0).make_low_level_callable()
