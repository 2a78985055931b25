"""A RealNVP flow is fitted to two moons by maximum likelihood, with Adam."""

import jax
import jax.numpy as jnp
from jax import random
from jax.scipy.stats import norm

LAYERS, HIDDEN = 4, 32


def sample_moons(key, count):
    keys = random.split(key, 3)
    angle = random.uniform(keys[0], (count,), maxval=jnp.pi)
    side = jnp.where(random.bernoulli(keys[1], shape=(count,)), 1.0, -1.0)[:, None]
    points = side * jnp.stack([jnp.cos(angle) - 0.5, jnp.sin(angle) - 0.25], axis=1)
    return points + 0.1 * random.normal(keys[2], (count, 2))


def init_layer(key):
    w1_key, w2_key = random.split(key)
    return {
        "w1": random.normal(w1_key, (1, HIDDEN)),
        "b1": jnp.linspace(-1, 1, HIDDEN),
        "w2": 0.01 * random.normal(w2_key, (HIDDEN, 2)),
        "b2": jnp.zeros(2),
    }


def shift_and_log_scale(layer, x):
    shift, raw = jnp.split(jnp.tanh(x @ layer["w1"] + layer["b1"]) @ layer["w2"] + layer["b2"], 2)
    return shift, jnp.tanh(raw)


def to_noise(params, x):
    log_det = 0.0
    for layer in params:
        shift, log_scale = shift_and_log_scale(layer, x[:1])
        x = jnp.concatenate([(x[1:] - shift) * jnp.exp(-log_scale), x[:1]])
        log_det -= log_scale.sum()
    return x, log_det


def from_noise(params, z):
    for layer in reversed(params):
        shift, log_scale = shift_and_log_scale(layer, z[1:])
        z = jnp.concatenate([z[1:], z[:1] * jnp.exp(log_scale) + shift])
    return z


def negative_log_likelihood(params, batch):
    z, log_det = jax.vmap(to_noise, in_axes=(None, 0))(params, batch)
    return -jnp.mean(norm.logpdf(z).sum(-1) + log_det)


@jax.jit
def adam_step(params, mean, square, step, key):
    loss, grads = jax.value_and_grad(negative_log_likelihood)(params, sample_moons(key, 256))
    mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
    square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g**2, square, grads)
    rate = 3e-3 * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    params = jax.tree.map(lambda p, m, v: p - rate * m / (v**0.5 + 1e-8), params, mean, square)
    return params, mean, square, loss


key = random.key(1)
params = [init_layer(subkey) for subkey in random.split(key, LAYERS)]
mean = square = jax.tree.map(jnp.zeros_like, params)
for step in range(1, 201):
    key, subkey = random.split(key)
    params, mean, square, loss = adam_step(params, mean, square, step, subkey)
    if step % 50 == 0:
        print(f"step {step}: negative log likelihood {loss:.3f}")

samples = jax.vmap(from_noise, in_axes=(None, 0))(params, random.normal(key, (1000, 2)))
print("spread of the samples: {:.3f} {:.3f}".format(*samples.std(0)))
jacobian, log_det = jax.jacfwd(to_noise, argnums=1, has_aux=True)(params, samples[0])
print(f"log det {log_det:.3f}, and from the Jacobian {jnp.linalg.slogdet(jacobian)[1]:.3f}")
