"""`precision=` and `default_matmul_precision` select the dtypes in which a product is computed."""

import ml_dtypes
import numpy as np
import pytest

import pullback
import pullback.numpy as jnp
from pullback import jit, lax

PRODUCTS = {
    "matmul": jnp.matmul,
    "dot": jnp.dot,
    "vdot": jnp.vdot,
    "vecdot": jnp.vecdot,
    "inner": jnp.inner,
    "lax.dot": lax.dot,
    "tensordot": lambda a, b, **options: jnp.linalg.tensordot(a, b, axes=1, **options),
    "einsum": lambda a, b, **options: jnp.einsum("i,i", a, b, **options),
    "multi_dot": lambda a, b, **options: jnp.linalg.multi_dot([a, b], **options),
    "correlate": lambda a, b, **options: jnp.correlate(a, b, **options)[0],
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_float64_preset_accumulates_in_float64(name):
    a, b = np.float32([4097, -4096]), np.float32([4097, 4098])  # 4097**2 needs 25 bits.
    multiply = lambda a, b: PRODUCTS[name](a, b, precision="F64_F64_F64")
    for function in multiply, jit(multiply):
        np.testing.assert_array_equal(function(a, b), np.float32(1), strict=True)
    with pullback.default_matmul_precision("F64_F64_F64"):
        assert PRODUCTS[name](a, b) == 1


@pytest.mark.parametrize(
    "precision",
    [
        lax.DotAlgorithmPreset.BF16_BF16_F32,
        lax.DotAlgorithm(ml_dtypes.bfloat16, ml_dtypes.bfloat16, np.float32),
    ],
)
def test_algorithm_rounds_operands(precision):
    a, b = np.random.default_rng(0).random((2, 9, 9), np.float32)
    rounded_a, rounded_b = (x.astype(ml_dtypes.bfloat16).astype(np.float64) for x in (a, b))
    actual = jnp.matmul(a, b, precision=precision)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, rounded_a @ rounded_b, 1e-6)


def test_invalid_precision_raises():
    with pytest.raises(ValueError, match="not a precision"):
        jnp.matmul(np.ones(2), np.ones(2), precision="exact")
