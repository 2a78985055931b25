"""Optax and Chex: logistic regression by several optimizers, with schedules and a line search."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

rng = np.random.default_rng(0)
features = rng.normal(size=(200, 8)).astype("float32")
labels = (features[:, 0] - features[:, 1] + rng.normal(size=200) > 0).astype("float32")


@chex.dataclass
class Weights:
    slopes: chex.Array
    bias: chex.Array


def loss(weights):
    logits = features @ weights.slopes + weights.bias
    chex.assert_equal_shape([logits, labels])
    return optax.sigmoid_binary_cross_entropy(logits, labels).mean()


def fit(optimizer, steps):
    def step(carry, _):
        weights, state = carry
        value, grad = jax.value_and_grad(loss)(weights)
        updates, state = optimizer.update(
            grad, state, weights, value=value, grad=grad, value_fn=loss
        )
        return (optax.apply_updates(weights, updates), state), value

    start = Weights(slopes=jnp.zeros(8), bias=jnp.zeros(()))
    (weights, _), losses = jax.lax.scan(step, (start, optimizer.init(start)), length=steps)
    chex.assert_trees_all_equal_shapes_and_dtypes(weights, start)
    return losses[-1]


schedule = optax.warmup_cosine_decay_schedule(0.0, 0.1, warmup_steps=5, decay_steps=50)
adamw = jax.jit(lambda: fit(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule)), 50))
print("adamw:", adamw())
print("sgd:", fit(optax.chain(optax.sgd(optax.exponential_decay(0.1, 10, 0.5), momentum=0.9)), 30))
print("lbfgs:", fit(optax.lbfgs(), 6))
