"""The gradient of each example's loss, by `vmap(grad(loss))`, and a mistake in `in_axes`."""

import jax
import jax.numpy as jnp


def predict(W1, W2, b, x):
    hidden = jax.nn.relu(jnp.einsum("n,h->nh", jnp.atleast_1d(x), W1) + b)
    return jnp.einsum("nh,h->n", hidden, W2)


def loss(W1, W2, b, x, y):
    return jnp.mean((y - predict(W1, W2, b, x)) ** 2)


w1_key, w2_key = jax.random.split(jax.random.key(0))
W1 = jax.random.uniform(w1_key, (10,))
W2 = jax.random.uniform(w2_key, (10,))
b = jnp.linspace(-1, 1, 10).reshape(1, 10)
x = jnp.linspace(0, 1, 11)
y = x**2

gradient = jax.grad(loss, argnums=1)
example_grads = jax.vmap(gradient, in_axes=(None, None, None, 0, 0))(W1, W2, b, x, y)
print("one gradient an example:", example_grads.shape)
batch_grad = gradient(W1, W2, b, x, y)
print(
    "their mean is the batch's gradient:",
    jnp.allclose(example_grads.mean(0), batch_grad, atol=1e-5),
)

try:
    jax.vmap(gradient, in_axes=(0, None, 0, 0, 0))(W1, W2, b, x, y)
except ValueError as error:
    print(f"\nMapping over the weights too:\n{error}")
