"""A class of your own as a pytree. Its constructor converts its arguments, and that is fine."""

import jax
import jax.numpy as jnp


class MyLinear:
    def __init__(self, w, b):
        self.w, self.b = jnp.array(w), jnp.array(b)

    def __call__(self, x):
        return self.w @ x + self.b


jax.tree_util.register_pytree_node(
    MyLinear, lambda layer: ((layer.w, layer.b), None), lambda _, leaves: MyLinear(*leaves)
)


def loss(layer, x):
    return layer(x) ** 2


layer, x = MyLinear([1.0, 2.0], 3.0), jnp.array([1.0, -1.0])
print("layer:", layer)
print("tree_map:", jax.tree_util.tree_map(lambda leaf: 2 * leaf, layer))

layers = MyLinear([[1.0, 2.0], [4.0, 3.0]], [3.0, 4.0])
print("vmap:", jax.vmap(loss, in_axes=(0, None))(layers, x))
print("jit:", jax.jit(loss)(layer, x))

gradient = jax.grad(loss)(layer, x)
print("grad:", gradient.w, gradient.b)

hessian = jax.hessian(loss)(layer, x)  # A MyLinear whose fields are MyLinears.
print("hessian:", hessian.w.w.tolist(), hessian.w.b, hessian.b.b)
