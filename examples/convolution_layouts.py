"""A PyTorch-style convolution of any rank, its gradient, and two mistakes that are easy to make.

pullback run examples/convolution_layouts.py [batch size]
"""

import sys

import jax
import jax.numpy as jnp
from jax import lax


def conv(images, kernel, stride=1, padding=0, dilation=1, groups=1):
    """As torch.nn.functional.conv1d, conv2d or conv3d, by the rank of `images`."""
    spatial = "HWD"[: images.ndim - 2]
    return lax.conv_general_dilated(
        lhs=images,
        rhs=kernel,
        window_strides=[stride] * len(spatial),
        padding=[(padding, padding)] * len(spatial),
        lhs_dilation=[1] * len(spatial),
        rhs_dilation=[dilation] * len(spatial),
        dimension_numbers=("NC" + spatial, "OI" + spatial, "NC" + spatial),
        feature_group_count=groups,
    )


for rank in range(4):
    result = conv(jnp.ones((2, 3) + (8,) * rank), jnp.ones((4, 3) + (3,) * rank))
    print(f"{rank} spatial axes: {result.shape}, each element {result.mean():.0f}")

batch = int(sys.argv[1]) if len(sys.argv) > 1 else 128
initialize = jax.nn.initializers.normal()
image_key, kernel_key = jax.random.split(jax.random.key(0))
images = initialize(image_key, (batch, 3, 224, 224))
kernel = initialize(kernel_key, (64, 3, 3, 3))

gradient = jax.grad(lambda x, k: conv(x, k).sum())
compiled = jax.jit(gradient)(images, kernel)
print("gradient:", compiled.shape)
print("the same without jit:", jnp.allclose(compiled, gradient(images, kernel), atol=1e-5))
# Each weight of a channel multiplies each interior pixel exactly once.
print("right inside:", jnp.allclose(compiled[0, :, 9, 9], kernel.sum((0, 2, 3)), atol=1e-5))

try:
    jax.grad(conv)(images, kernel)
except TypeError as error:
    print(f"\nThe gradient of an array:\n{error}")

output = conv(images, kernel)
try:
    jax.grad(conv)(output, kernel)
except ValueError as error:
    print(f"\nThe output as the input:\n{error}")
