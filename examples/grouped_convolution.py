"""The gradients of a 1-D convolution with 4 groups and 32 filters of width 3."""

import jax
import jax.numpy as jnp
from jax import lax


def apply_layer(kernel, bias, x):
    layouts = "NWC", "WIO", "NWC"
    y = lax.conv_general_dilated(
        x, kernel, (1,), "SAME", dimension_numbers=layouts, feature_group_count=4
    )
    return y + bias


input_key, kernel_key = jax.random.split(jax.random.key(0))
x = jax.random.normal(input_key, (4, 10, 128))
kernel = jax.random.normal(kernel_key, (3, 128 // 4, 32))
bias = jnp.zeros(32)

sum_outputs = lambda kernel, bias: apply_layer(kernel, bias, x).sum()
kernel_gradient, bias_gradient = jax.jit(jax.grad(sum_outputs, argnums=(0, 1)))(kernel, bias)
print("kernel gradient:", kernel_gradient.shape)
print("bias gradient:", bias_gradient.shape, "all 40:", jnp.all(bias_gradient == 40))

# The center tap of each of a group's 8 filters multiplies every input of its 32 channels.
sums = jnp.repeat(x.sum((0, 1)).reshape(4, 32).T, 8, axis=1)
print("each filter sees its own group:", jnp.allclose(kernel_gradient[1], sums, atol=1e-4))
