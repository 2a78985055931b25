"""Optimistix: a curve fitted by Levenberg-Marquardt, and how the fit depends on the data."""

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx

jax.config.update("jax_enable_x64", True)
times = np.linspace(0, 4, 30)
observed = 2.5 * np.exp(-1.3 * times) + 0.05 * np.random.default_rng(0).normal(size=30)


def compute_residuals(curve, observed):
    return curve["height"] * jnp.exp(-curve["rate"] * times) - observed


def fit_rate(observed):
    solver = optx.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
    fit = optx.least_squares(compute_residuals, solver, {"height": 1.0, "rate": 1.0}, observed)
    return fit.value["rate"]


fitted = jax.jit(jax.value_and_grad(fit_rate))
value, grads = fitted(observed)
print("rate:", value, "its slopes in the first points:", grads[:3])
