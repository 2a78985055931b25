"""The workloads' inputs, as NumPy arrays that every engine gets alike.

A draw of 0 gives the listed sizes. Any other draw moves each size by up to a third, mostly
to sizes that are no multiple of a vector's width. A `stretch` multiplies the first size alone.
"""

from itertools import pairwise

import numpy as np


class Draw:
    """A seeded sampler of sizes and arrays. Seed 0 leaves the sizes unchanged."""

    def __init__(self, seed, stretch=1):
        self.seed, self.stretch = seed, stretch
        self.rng = np.random.default_rng(seed)

    def size(self, n):
        n, self.stretch = n * self.stretch, 1
        return n if self.seed == 0 else max(2, round(n * self.rng.uniform(0.67, 1.33)))

    def sizes(self, *ns):
        return [self.size(n) for n in ns]

    def normal(self, *shape, scale=1.0):
        return self.rng.standard_normal(shape, dtype=np.float32) * np.float32(scale)

    def weight(self, *shape, fan_in=None):
        return self.normal(*shape, scale=(fan_in or shape[0]) ** -0.5)

    def filters(self, *shape):
        return self.weight(*shape, fan_in=np.prod(shape[1:]))

    def labels(self, n, classes):
        return self.rng.integers(0, classes, n, dtype=np.int32)

    def mlp(self, *widths):
        return [(self.weight(a, b), self.normal(b, scale=0.1)) for a, b in pairwise(widths)]


def conv_image_grad(d):
    n, side = d.sizes(16, 224)
    return d.normal(n, 3, side, side), d.filters(d.size(64), 3, 3, 3)


def conv_dense_grad(d):
    n, c, side = d.sizes(16, 64, 28)
    return d.normal(n, c, side, side), d.filters(c, c, 3, 3)


def conv_grouped_grad(d):
    n, per_group, side = d.sizes(16, 4, 28)
    return d.normal(n, 32 * per_group, side, side), d.filters(32 * per_group, per_group, 3, 3)


def conv_depthwise_grad(d):
    n, c, side = d.sizes(16, 96, 28)
    return d.normal(n, c, side, side), d.filters(c, 1, 3, 3)


def conv1d_grouped_tiny(d):
    n, length, per_group = d.sizes(4, 10, 32)
    return d.normal(n, length, 4 * per_group), d.weight(3, per_group, 32, fan_in=96)


def conv1d_grouped_grad(d):
    n, length, per_group = d.sizes(16, 1000, 32)
    return d.normal(n, length, 4 * per_group), d.weight(3, per_group, 128, fan_in=96)


def per_example_mlp(d):
    n, a, b = d.sizes(128, 100, 64)
    return d.mlp(a, b, b, 10), d.normal(n, a), d.labels(n, 10)


def clipped_grad_mlp(d):
    n, a, b = d.sizes(128, 784, 256)
    return d.mlp(a, b, b, 10), d.normal(n, a), d.labels(n, 10)


def per_example_cnn(d):
    n, a, b = d.sizes(64, 16, 32)
    params = d.filters(a, 3, 3, 3), d.filters(b, a, 3, 3), d.weight(b, 10)
    return params, d.normal(n, 3, 32, 32), d.labels(n, 10)


def rowwise_jacobian(d):
    m, n = d.sizes(128, 16)
    return d.normal(m, n), d.normal(m, n, n, scale=0.25)


def mlp_jacobian(d):
    m, n, hidden = d.sizes(256, 16, 64)
    return d.mlp(n, hidden, hidden, n), d.normal(m, n)


def pinn_grad(d):
    n, hidden = d.sizes(1024, 32)
    return d.mlp(2, hidden, hidden, hidden, 1), d.normal(n, 2)


def train_small_mlp(d):
    n, a, b = d.sizes(32, 8, 32)
    return d.mlp(a, b, b, 10), d.normal(n, a), d.labels(n, 10)


def train_mlp(d):
    n, a, b = d.sizes(128, 784, 512)
    return d.mlp(a, b, b, 10), d.normal(n, a), d.labels(n, 10)


def transformer_grad(d):
    n, length, head = d.sizes(8, 128, 32)
    w = 4 * head
    params = d.weight(w, 3 * w), d.weight(w, w), d.weight(w, 4 * w), d.weight(4 * w, w)
    return params, d.normal(n, length, w)


def lstm_grad(d):
    steps, n, h = d.sizes(100, 16, 64)
    return d.weight(2 * h, 4 * h), d.normal(steps, n, h)


def ode_grad(d):
    return np.float32([1.1, 0.4, 0.4, 0.1]), np.full(d.size(2000), 0.005, np.float32)


def kalman_filter(d):
    return d.normal(4, 4, scale=0.3), d.normal(2, 4), d.normal(d.size(1000), 2)


def leapfrog(d):
    n, k = d.sizes(500, 20)
    signs = np.sign(d.normal(n))
    return d.normal(n, k, scale=0.3), signs, d.normal(k, scale=0.1), d.normal(k)


def nbody_grad(d):
    return (d.normal(d.size(1024), 3),)


def heat_stencil(d):
    return (d.normal(*d.sizes(256, 256)),)


def gelu(d):
    return (d.normal(*d.sizes(1024, 1024)),)


softmax = cumsum = gelu


def layer_norm_grad(d):
    n, w = d.sizes(2048, 512)
    return d.normal(n, w), d.normal(w), d.normal(n, w)


def matmul(d):
    m, k, n = d.sizes(1024, 1024, 1024)
    return d.normal(m, k), d.normal(k, n)


def batched_matmul(d):
    n, k = d.sizes(4096, 8)
    return d.normal(n, k, k), d.normal(n, k, k)


def batched_solve(d):
    n, k = d.sizes(4096, 6)
    return d.normal(n, k, k) + 8 * np.eye(k, dtype=np.float32), d.normal(n, k, 1)


def graph_grad(d):
    nodes, edges, w = d.sizes(10_000, 100_000, 32)
    return d.normal(nodes, w), d.labels(edges, nodes), d.labels(edges, nodes)


def sort(d):
    return (d.normal(*d.sizes(64, 4096)),)


top_k = sort


def random_normal(d):
    return (d.normal(d.size(1 << 20)),)


def call_scalar(d):
    return (d.normal(d.size(4)),)


eager_ops = call_scalar


def call_pytree(d):
    return (d.mlp(*[4] * d.size(25)),)


eager_grad = train_small_mlp
plain_grad_mlp = clipped_norms_first = clipped_einsum = clipped_mean = clipped_grad_mlp


def count_flops(name, draw):
    """Count the FLOPs of `matmul` or `conv_dense_grad`, including those on padding."""
    x, w = globals()[name](Draw(draw))
    if name == "matmul":
        return 2 * x.size * w.shape[1]
    return 3 * 2 * x.size * w[:, 0].size  # The convolution, and one more for each gradient.
