"""Derivatives at non-smooth points, masked and -inf rows, and error messages of `nn`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback.numpy as jnp
from pullback import grad, hessian, jacfwd, jit, nn, vmap

SQRT_TWO_PI = np.sqrt(2 * np.pi)
# (function, point, its first three derivatives there)
DERIVATIVE_CASES = [
    (nn.relu, 0.0, [0, 0, 0]),
    (nn.relu6, 0.0, [0, 0, 0]),
    (nn.relu6, 6.0, [0, 0, 0]),
    (nn.leaky_relu, 0.0, [1, 0, 0]),
    (nn.hard_tanh, -1.0, [1, 0, 0]),
    (nn.hard_sigmoid, 3.0, [0, 0, 0]),
    (nn.softplus, 0.0, [1 / 2, 1 / 4, 0]),
    (nn.log_sigmoid, 0.0, [1 / 2, -1 / 4, 0]),
    (nn.silu, 0.0, [1 / 2, 1 / 2, 0]),
    (nn.gelu, 0.0, [1 / 2, 2 / SQRT_TWO_PI, 0]),
    (nn.mish, 0.0, [0.6, 0.64, -0.096]),
    (nn.celu, 0.0, [1, 1, 1]),
    *((f, 200.0, [1, 0, 0]) for f in [nn.elu, nn.softplus, nn.silu, nn.gelu, nn.mish]),
    *((f, -200.0, [0, 0, 0]) for f in [nn.elu, nn.softplus, nn.silu, nn.gelu, nn.mish]),
    (lambda x: nn.logsumexp(jnp.stack([x, 0.0])), 0.0, [1 / 2, 1 / 4, 0]),
    (lambda x: nn.log_softmax(jnp.stack([x, 0.0]))[0], 0.0, [1 / 2, -1 / 4, 0]),
    (lambda x: nn.softmax(jnp.stack([x, 0.0]))[0], 0.0, [1 / 4, 0, -1 / 8]),
]


@pytest.mark.parametrize(("f", "x", "expected"), DERIVATIVE_CASES)
def test_derivatives_at_nonsmooth_points_and_large_inputs(f, x, expected):
    derivatives = lambda x: [grad(f)(x), grad(grad(f))(x), jacfwd(grad(grad(f)))(x)]
    for run in derivatives, jit(derivatives):
        assert_allclose(run(x), expected, atol=1e-6)


def test_logsumexp_gradient_is_finite_with_negative_infinity_row():
    transitions = jnp.array([[0.0, 0.0], [-np.inf, -np.inf]])
    likelihood = lambda start: nn.logsumexp(nn.logsumexp(transitions + start, axis=1))
    for run in (lambda f: f), jit:
        assert_allclose(run(grad(likelihood))(jnp.zeros(2)), [0.5, 0.5], 1e-6)
        assert_allclose(run(hessian(likelihood))(jnp.zeros(2))[0], [0.25, -0.25], 1e-6)


def test_logsumexp_gradient_at_zero_weight():
    derivative = grad(lambda b: nn.logsumexp(jnp.log(jnp.array([3.0, 2.0])), b=b))
    assert_allclose(derivative(jnp.array([0.0, 1.0])), [1.5, 1], 1e-6)


@pytest.mark.parametrize("f", [nn.softmax, nn.log_softmax, nn.logsumexp])
def test_masked_nan_elements_have_zero_gradient(f):
    mask = jnp.array([[True, True, False], [False, False, False]])
    x = jnp.where(mask, 1.0, np.nan)
    derivative = grad(lambda x: jnp.exp(f(x, -1, where=mask)).ravel()[0])(x)
    assert np.isfinite(derivative).all() and derivative[0, 0] > 0
    assert_array_equal(derivative[~mask], 0)


def test_softmax_is_stable_for_large_scaled_logits():
    f = lambda x: nn.softmax(x * 0.7)
    assert_array_equal(jit(f)(jnp.array([3.3e12, 1e11])), [1, 0])


def test_one_hot_supports_named_axis():
    encode = lambda _: nn.one_hot(jnp.array([2, 0]), 3, axis="classes")
    assert_array_equal(vmap(encode, axis_name="classes")(jnp.zeros(3)), [[0, 1], [0, 0], [1, 0]])


Q = np.ones((2, 5, 4, 8), np.float32)
attend = nn.dot_product_attention


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "pattern"),
    [
        (lambda: nn.relu([1.0]), TypeError, "relu needs arrays"),
        (lambda: nn.glu(jnp.ones(3)), ValueError, "odd"),
        (lambda: nn.softmax(jnp.ones(3), axis=1), ValueError, "axis 1"),
        (lambda: nn.standardize(jnp.ones(3), algorithm="quick"), ValueError, "'stable'"),
        (lambda: attend(Q, Q[:, :, :3], Q[:, :, :3]), ValueError, r"(?s)multiple.*2,5,3,8"),
        (lambda: attend(Q, Q, Q, mask=np.ones((2, 5, 5), bool)), ValueError, "heads, queries"),
        (lambda: attend(Q, Q, Q, mask=np.ones((5, 5))), ValueError, "`bias`"),
    ],
)
def test_invalid_arguments_raise(invalid_call, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        invalid_call()
