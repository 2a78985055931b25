"""Compare `experimental.jet` with JAX's `jet`, nested `jvp`, and closed forms."""

import math

import jax
import numpy as np
import pytest
from jax.experimental.jet import jet as jax_jet

import pullback as pb
import pullback.numpy as jnp
from pullback.experimental.jet import jet

X, Y, *TERMS = np.random.default_rng(0).uniform(0.5, 1.5, (8, 3)).astype(np.float32)
SERIES = [TERMS[:3], TERMS[3:]]
FUNCTIONS = {
    "rational": lambda lib, x, y: (x * y - 2) / (x.sum() + y) + 1 / y + x[0] / Y,
    "trigonometric": lambda lib, x, y: lib.numpy.sin(x) * lib.numpy.cos(x * y),
    "exponential": lambda lib, x, y: lib.numpy.tanh(x) + lib.numpy.exp(x) * lib.numpy.log(y),
    "powers": lambda lib, x, y: x**3 + x**y + lib.numpy.sqrt(y),
    "contraction": lambda lib, x, y: {"a": lib.jit(lib.numpy.dot)(x, y), "b": lib.numpy.ones(2)},
    "piecewise": lambda lib, x, y: lib.numpy.where(x > 1, x * x, y)[::-1] * (x * y).max(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_jet_matches_jax(name):
    actual = jet(lambda *xs: FUNCTIONS[name](pb, *xs), (X, Y), SERIES)
    expected = jax.jit(lambda: jax_jet(lambda *xs: FUNCTIONS[name](jax, *xs), (X, Y), SERIES))()
    for a, b in zip(pb.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def apply_scan(x):
    return pb.lax.scan(lambda c, w: (jnp.sin(c * w), c), x, jnp.asarray(Y))[0]


def apply_cond(x):
    return pb.lax.cond(x[0] > 0, jnp.arctan, jnp.exp, x)


@pytest.mark.parametrize(
    "f", [apply_scan, apply_cond, pb.nn.softplus, jnp.prod, jnp.cumprod, lambda x: jnp.sort(x) ** 2]
)
def test_jet_matches_nested_jvp(f):
    curve = lambda t: f(X + t * TERMS[0] + t**2 / 2 * TERMS[1] + t**3 / 6 * TERMS[2])
    for term in jet(f, [X], SERIES[:1])[1]:
        curve = lambda t, curve=curve: pb.jvp(curve, [t], [np.float32(1)])[1]
        np.testing.assert_allclose(term, curve(np.float32(0)), rtol=1e-4, atol=1e-5)


def test_high_order_taylor_coefficients():
    _, terms = jet(jnp.exp, [0.0], [[1.0] + [0.0] * 19], factorial_scaled=False)
    np.testing.assert_allclose(terms, [1 / math.factorial(k) for k in range(1, 21)], rtol=1e-5)


def test_jet_composes_with_other_transforms():
    second_derivative = lambda x: jet(jnp.log, [x], [[1.0, 0.0]])[1][1]
    np.testing.assert_allclose(pb.jit(pb.vmap(pb.grad(second_derivative)))(X), 2 / X**3, rtol=1e-5)


def test_jet_rejects_series_of_different_lengths():
    with pytest.raises(ValueError, match=r"lengths are \[1, 2\]"):
        jet(jnp.add, [1.0, 1.0], [[1.0], [1.0, 0.0]])
