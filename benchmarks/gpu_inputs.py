"""Workload inputs that saturate a GPU: larger batches, and loops batched with `vmap`."""

import inputs
import numpy as np

BATCH_MULTIPLIERS = {
    "conv_image_grad": 8, "conv_dense_grad": 16, "conv_grouped_grad": 16,
    "conv_depthwise_grad": 16, "conv1d_grouped_tiny": 4096, "conv1d_grouped_grad": 16,
    "per_example_mlp": 64, "clipped_grad_mlp": 32, "per_example_cnn": 32,
    "rowwise_jacobian": 1024, "mlp_jacobian": 256, "pinn_grad": 256,
}  # fmt: skip
MAPPED = {"ode_grad": (0, None), "kalman_filter": 0, "leapfrog": (None, None, 0, 0)}
"""The `in_axes` with which `vmap` runs a loop for many examples."""


class LargerBatch(inputs.Draw):
    """A sampler that multiplies a workload's first size, its batch size, by `factor`."""

    def __init__(self, seed, factor):
        super().__init__(seed)
        self.factor = factor

    def size(self, n):
        factor, self.factor = self.factor, 1
        return super().size(n * factor)


def ode_grad(d):
    rates, steps = inputs.ode_grad(d)
    return rates * (1 + d.normal(d.size(1 << 16), 4, scale=0.05)), steps


def kalman_filter(d):
    """Generate stable systems: with unstable ones, every engine's filter overflows."""
    n, steps = d.sizes(1 << 15, 1000)
    a = d.normal(n, 4, 4)
    a *= 0.9 / np.linalg.norm(a, axis=(1, 2), keepdims=True)
    return a, d.normal(n, 2, 4), d.normal(n, steps, 2)


def leapfrog(d):
    x, signs, q, _ = inputs.leapfrog(d)
    shape = d.size(1 << 15), len(q)
    return x, signs, d.normal(*shape, scale=0.1), d.normal(*shape)


def heat_stencil(d):
    return (d.normal(*d.sizes(4096, 4096)),)


def arguments(name, draw):
    if name in BATCH_MULTIPLIERS:
        return getattr(inputs, name)(LargerBatch(draw, BATCH_MULTIPLIERS[name]))
    return (globals().get(name) or getattr(inputs, name))(inputs.Draw(draw))
