"""The property tests of convolutions and products, with a GPU as the default device."""

import numpy as np
import oracles
import pytest
import test_contraction
import test_convolution
from hypothesis import given
from hypothesis import strategies as st

import pullback
from gpu.schedules import randomize_schedules
from pullback import lax

PROPERTIES = "value value_in_other_dtypes gradients jvp second_derivatives"
CASES = {
    "product": (
        test_contraction.contraction_cases(4000),
        test_contraction.make_function_and_oracle,
    ),
    "convolution": (
        test_convolution.convolution_cases(4000),
        test_convolution.make_function_and_oracle,
    ),
}


@pytest.mark.parametrize("name", [*PROPERTIES.split(), "vmap_of_value_and_gradients"])
@pytest.mark.parametrize("module", [test_contraction, test_convolution], ids=["dot", "conv"])
def test_property(gpu, module, name):
    with pullback.default_device(gpu):
        getattr(module, f"test_{name}")()


@pytest.mark.parametrize("kind", CASES)
def test_any_schedule_gives_the_gradients(device, kind):
    cases, ours_and_oracle = CASES[kind]

    @given(cases, oracles.FLOAT_DTYPES, st.integers(0, 999))
    def check_gradients(case, dtype, seed):
        with pullback.default_device(device), randomize_schedules(seed):
            oracles.check_gradients(*ours_and_oracle(case), dtype, "jit")

    check_gradients()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("formula", ["mk,kn->mn", "km,nk->mn", "bmk,bkn->bnm", "mbk,kbn->mbn"])
def test_large_products(gpu, formula, dtype):
    sizes, random = {"b": 3, "m": 1201, "n": 1050, "k": 777}, np.random.default_rng(0)
    shapes = [[sizes[letter] for letter in part] for part in formula.split("->")[0].split(",")]
    x, y = (random.integers(-2, 3, shape).astype(dtype) for shape in shapes)
    f = pullback.jit(lambda x, y: pullback.numpy.einsum(formula, x, y))
    expected, device_args = np.asarray(f(x, y)), pullback.device_put((x, y), gpu)
    for _ in range(4):
        np.testing.assert_array_equal(f(*device_args), expected, strict=True)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("groups", "stride"), [(1, 1), (1, 2), (6, 1), (24, 1), (24, 2)])
def test_large_convolutions(gpu, layout, groups, stride):
    def f(x, k):
        dimension_numbers = layout, "OIHW", layout
        y = lax.conv_general_dilated(
            x, k, (stride, stride), "SAME", None, None, dimension_numbers, groups
        )
        return (y * (y % 2)).sum() / 2

    sizes, random = {"N": 37, "C": 24, "H": 30, "W": 28}, np.random.default_rng(0)
    shapes = [sizes[letter] for letter in layout], (48, 24 // groups, 3, 3)
    args = [random.integers(-1, 2, shape).astype(np.float32) for shape in shapes]
    gradient = pullback.jit(pullback.grad(f, (0, 1)))
    for actual, expected in zip(gradient(*pullback.device_put(args, gpu)), gradient(*args)):
        np.testing.assert_array_equal(actual, expected, strict=True)  # Sums of halves are exact.
