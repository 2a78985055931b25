"""Equinox: an ensemble of networks under filtered transforms, and a check made at run time."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

x = np.random.default_rng(0).normal(size=(32, 2)).astype("float32")
y = x[:, 0] * x[:, 1]


@eqx.filter_jit
@eqx.filter_vmap
def make_model(key):
    return eqx.nn.MLP(2, "scalar", 16, depth=2, activation=jax.nn.tanh, key=key)


def loss(model):
    return jnp.mean((jax.vmap(model)(x) - y) ** 2)


@eqx.filter_jit
def step(models, learning_rate):
    learning_rate = eqx.error_if(learning_rate, learning_rate < 0, "The rate is negative.")
    values, grads = eqx.filter_vmap(eqx.filter_value_and_grad(loss))(models)
    _, tangents = eqx.filter_jvp(eqx.filter_vmap(loss), (models,), (grads,))
    return (
        eqx.apply_updates(models, jax.tree.map(lambda g: -learning_rate * g, grads)),
        values,
        tangents,
    )


models = make_model(jax.random.split(jax.random.key(0), 3))
for _ in range(3):
    models, values, tangents = step(models, jnp.array(0.1))
    print("losses:", values, "slopes:", tangents)
try:
    step(models, jnp.array(-0.1))
except eqx.EquinoxRuntimeError as error:
    print("refused:", "The rate is negative." in str(error))
