"""Block-scaled matrix products, against JAX and NumPy."""

import jax
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb

RNG = np.random.default_rng(0)
LHS, RHS, COTANGENT = (
    RNG.standard_normal(shape, np.float32) for shape in [(1, 32, 64), (1, 64, 32), (1, 32, 32)]
)
DIMENSION_NUMBERS = ((2,), (1,)), ((0,), (0,))


def compute_product_and_cotangents(module, modes, global_scale):
    configs = [module.nn.get_scaled_dot_general_config(mode, global_scale) for mode in modes]

    def run_both_passes(lhs, rhs):
        multiply = lambda *xs: module.nn.scaled_dot_general(*xs, DIMENSION_NUMBERS, configs=configs)
        product, pull_back = module.vjp(multiply, lhs, rhs)
        return product, *pull_back(COTANGENT)

    return list(map(np.asarray, module.jit(run_both_passes)(LHS, RHS)))


@pytest.mark.parametrize(
    ("modes", "global_scale"),
    [(["mxfp4", "mxfp8", "mxfp8"], None), (["nvfp4"] * 3, np.float32([0.5]))],
)
def test_scaled_dot_general_matches_jax(modes, global_scale):
    results = [compute_product_and_cotangents(m, modes, global_scale) for m in (pb, jax)]
    for actual, expected in zip(*results):
        assert_allclose(actual, expected, atol=1e-4, strict=True)
    assert abs(results[0][0] - LHS @ RHS).max() > 0.5


def test_scaled_dot_general_handles_partial_zero_and_infinite_blocks():
    lhs = np.float32([[1, -3, 0.5], [0, 0, 0], [1, np.inf, 1]])
    configs = [pb.nn.get_scaled_dot_general_config("mxfp8")] * 3
    actual = pb.nn.scaled_dot_general(lhs, lhs[0], (((1,), (0,)), ((), ())), configs=configs)
    assert_allclose(actual, [10.25, 0, np.nan])


def test_scaled_matmul_accepts_small_floats():
    x = LHS.astype(ml_dtypes.float8_e4m3fn)
    scales = (2.0 ** RNG.integers(-3, 12, (1, 32, 2))).astype(ml_dtypes.float8_e8m0fnu)
    scaled = x.astype(float) * np.repeat(scales.astype(float), 32, axis=2)
    error = pb.nn.scaled_matmul(x, x, scales, scales) - (scaled @ scaled.mT).astype(np.float32)
    assert (abs(np.asarray(error)) <= 1e-6 * (abs(scaled) @ abs(scaled).mT)).all()


def test_presets_for_8_bit_operands_accumulate_in_float32():
    x = np.full(300, 1.125, ml_dtypes.float8_e4m3fn)
    preset = pb.lax.DotAlgorithmPreset.ANY_F8_ANY_F8_F32
    assert pb.lax.dot(x, x, precision=preset, preferred_element_type=np.float32) == 300 * 1.125**2
