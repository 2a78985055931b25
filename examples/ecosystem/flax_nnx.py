"""Flax NNX: a network with batch statistics and dropout, whose state is updated in place."""

import jax
import numpy as np
import optax
from flax import nnx


class Network(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.out = nnx.Linear(4, 16, rngs=rngs), nnx.Linear(16, 1, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(nnx.gelu(self.norm(self.hidden(x)))))[:, 0]


@nnx.jit
def step(model, optimizer, x, y):
    value, grads = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
    optimizer.update(model, grads)
    return value


x = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
model = nnx.jit(lambda: Network(nnx.Rngs(0)))()
optimizer = nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)
for _ in range(4):
    print("loss:", step(model, optimizer, x, np.sin(x).sum(1)))
print("running variance:", jax.numpy.mean(model.norm.var[...]))
