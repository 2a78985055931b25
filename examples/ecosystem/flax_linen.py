"""Flax linen: a CNN, then an LSTM over its rows, then attention, trained for a few steps."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState


class Reader(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.max_pool(nn.relu(nn.Conv(4, (3, 3))(images)), (2, 2), (2, 2))
        x = nn.RNN(nn.OptimizedLSTMCell(8))(x.reshape(*x.shape[:2], -1))
        x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(num_heads=2)(x))
        return nn.Dense(3)(nn.Dropout(0.1, deterministic=False)(x.mean(1)))


@jax.jit
def step(state, images, labels):
    def loss(params):
        keys = {"dropout": jax.random.key(state.step)}
        logits = state.apply_fn(params, images, rngs=keys)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


data = np.random.default_rng(0)
images, labels = data.normal(size=(16, 8, 8, 1)).astype("float32"), data.integers(3, size=16)
params = jax.jit(Reader().init)(jax.random.key(0), images)
state = TrainState.create(apply_fn=Reader().apply, params=params, tx=optax.sgd(0.05))
for _ in range(4):
    state, value = step(state, images, labels)
    print("loss:", value)
