"""Gaussian process regression: fit the kernel by marginal likelihood, then predict."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import random
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

jax.config.update("jax_enable_x64", True)


def matern(params, a, b):
    scaled = (a - b) / jnp.exp(params["log_lengths"])
    r = jnp.sqrt(5 * jnp.sum(scaled**2) + 1e-12)
    return jnp.exp(2 * params["log_amplitude"]) * (1 + r + r**2 / 3) * jnp.exp(-r)


def compute_gram_matrix(params, xs, ys):
    return jax.vmap(lambda x: jax.vmap(partial(matern, params, x))(ys))(xs)


def compute_covariance(params, x):
    return compute_gram_matrix(params, x, x) + jnp.exp(2 * params["log_noise"]) * jnp.eye(len(x))


def negative_log_evidence(params, x, y):
    factor = cho_factor(compute_covariance(params, x), lower=True)
    fit = y @ cho_solve(factor, y) / 2
    return fit + jnp.log(jnp.diag(factor[0])).sum() + len(x) / 2 * jnp.log(2 * jnp.pi)


def predict(params, x, y, test):
    lower = jnp.linalg.cholesky(compute_covariance(params, x))
    cross = solve_triangular(lower, compute_gram_matrix(params, x, test), lower=True)
    mean = cross.T @ solve_triangular(lower, y, lower=True)
    return mean, compute_gram_matrix(params, test, test) - cross.T @ cross


def true_function(x):
    return jnp.sin(3 * x[:, 0]) * jnp.cos(x[:, 1])


keys = random.split(random.key(2), 4)
x = random.uniform(keys[0], (200, 2), minval=-2, maxval=2)
y = true_function(x) + 0.1 * random.normal(keys[1], (200,))
params = {"log_lengths": jnp.zeros(2), "log_amplitude": jnp.zeros(()), "log_noise": jnp.zeros(())}
value_and_grad = jax.jit(jax.value_and_grad(negative_log_evidence))
for step in range(60):
    value, grads = value_and_grad(params, x, y)
    params = jax.tree.map(lambda p, g: p - 0.002 * g, params, grads)
    if step % 20 == 0:
        print(f"step {step}: negative log evidence {value:.4f}")
print(f"noise {jnp.exp(params['log_noise']):.4f}")

test = random.uniform(keys[2], (50, 2), minval=-2, maxval=2)
mean, cov = predict(params, x, y, test)
samples = random.multivariate_normal(keys[3], mean, cov + 1e-8 * jnp.eye(50), (100,))
print(f"root mean square error {jnp.sqrt(jnp.mean((mean - true_function(test)) ** 2)):.4f}")
print(f"predicted spread {jnp.sqrt(jnp.diag(cov)).mean():.4f}, sampled {samples.std(0).mean():.4f}")
