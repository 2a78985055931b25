"""`odeint` against closed forms and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import pullback.numpy as jnp
from pullback import grad, jit, vmap
from pullback.core import settings
from pullback.experimental.ode import odeint


def compute_decay_rate(y, t, rate):
    return -rate * t * y


def solve_analytically(y0, ts, rate):
    return y0 * jnp.exp(-rate * (ts**2 - ts[0] ** 2) / 2)


def solve_numerically(y0, ts, rate):
    return odeint(compute_decay_rate, y0, ts, rate)


@pytest.mark.parametrize("x64", [False, True])
def test_pendulum_matches_scipy(x64):
    ts = np.linspace(0, 5, 12)
    pendulum_rhs = lambda t, y: [y[1], -0.25 * y[1] - 5 * np.sin(y[0])]
    expected = solve_ivp(pendulum_rhs, (0, 5), [2.5, 0], "DOP853", ts, rtol=1e-12, atol=1e-12).y
    with settings.override(enable_x64=x64):
        derivative = lambda y, t, c: {"x": y["v"], "v": -c["drag"] * y["v"] - 5 * jnp.sin(y["x"])}
        actual = odeint(derivative, {"x": 2.5, "v": 0}, ts.tolist(), {"drag": 0.25})
    # About 100 steps, each with an error near the tolerance or the dtype's epsilon.
    assert_allclose([actual["x"], actual["v"]], expected, 0, 2e-6 if x64 else 2e-5)


@pytest.mark.parametrize("y0", [1.5, 0.0])
def test_gradients_wrt_initial_state_times_and_parameters(y0):
    """From an equilibrium the solver takes long steps, but the gradient must still be accurate."""
    args = y0, jnp.array([0.5, 1.0, 1.0, 2.5]), 0.8
    derivatives = lambda f: grad(lambda *xs: jnp.sin(f(*xs)).sum(), (0, 1, 2))(*args)
    for actual, expected in zip(derivatives(solve_numerically), derivatives(solve_analytically)):
        assert_allclose(actual, expected, 1e-4, 1e-6)


def test_second_derivative_wrt_captured_value():
    ts = jnp.array([0.0, 1.0])
    f = lambda rate: odeint(lambda y, t: -rate * y, 1.0, ts)[1]
    assert_allclose(jit(grad(grad(f)))(0.5), np.exp(-0.5), 1e-4)


def test_vmap_of_grad_with_decreasing_times():
    ts, rates = jnp.array([1.0, 0.5, 0.0]), jnp.array([0.1, 3.0])
    derivatives = lambda f: vmap(grad(lambda rate: f(1.0, ts, rate).sum()))(rates)
    assert_allclose(derivatives(solve_numerically), derivatives(solve_analytically), 1e-4)


def test_traced_integer_arguments():
    ts, powers = jnp.array([0.0, 1.0]), jnp.array([1, 3])
    final_state = lambda a, n: odeint(lambda y, t, a, n: a * t**n, 0.0, ts, a, n)[1]
    total = lambda a: jit(vmap(final_state, (None, 0)))(a, powers).sum()
    assert_allclose(grad(total)(2.0), 1 / 2 + 1 / 4, 1e-5)
    assert_allclose(vmap(grad(jit(final_state)), (None, 0))(2.0, powers), [1 / 2, 1 / 4], 1e-5)


def test_complex_rotation():
    ts = jnp.linspace(0, 3, 4)
    assert_allclose(odeint(lambda y, t: 1j * y, 1 + 0j, ts), np.exp(1j * np.arange(4)), 1e-5)


def test_hmax_resolves_short_pulse():
    pulse = lambda y, t: jnp.where(jnp.abs(t - 50) < 0.5, 1.0, 0.0)
    assert_allclose(odeint(pulse, 0.0, jnp.array([0.0, 100.0]), hmax=0.4)[1], 1, 1e-4)


def test_unreached_time_returns_nan():
    ts = jnp.array([0.0, 0.5, 2.0])
    assert np.isnan(odeint(compute_decay_rate, 1.0, ts, 1.0, mxstep=1)).tolist() == [
        False,
        True,
        True,
    ]
    assert_allclose(odeint(lambda y, t: y * y, 1.0, ts), [1, 2, np.nan], 1e-5)


@pytest.mark.parametrize(
    "args, error_type, pattern",
    [
        ((compute_decay_rate, 1.0, np.arange(3), 1.0), TypeError, "floats"),
        ((compute_decay_rate, 1.0, [0.0, 2.0, 1.0, 3.0], 1.0), ValueError, "1.0 is out of place"),
        ((compute_decay_rate, 1.0, [0.0, 1.0], "fast"), TypeError, r"args\[0\]"),
        ((compute_decay_rate, 1.0, [0.0, 1.0], np.ones(2)), TypeError, "shaped like y"),
    ],
)
def test_invalid_arguments_raise(args, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        odeint(*args)
