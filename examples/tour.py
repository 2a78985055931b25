"""Grouped-convolution gradients and per-example gradients, with their timings.

It is a plain JAX script. Under `pullback run`, it also times the same functions on JAX if that is
installed, and otherwise beside a Python loop over the groups or the examples.
"""

import importlib.machinery
import json
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
from jax import lax


def measure_milliseconds(f, *args):
    """Return the time of the first call of `f`, which compiles it, and the median of the rest."""
    times = []
    jax.block_until_ready(args)
    while len(times) < 2 or sum(times[1:]) < 300:
        start = time.perf_counter()
        jax.block_until_ready(f(*args))
        times.append(1e3 * (time.perf_counter() - start))
    return times[0], statistics.median(times[1:])


def conv(x, kernel):
    groups = x.shape[-1] // kernel.shape[2]
    layouts = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=layouts, feature_group_count=groups
    )


def mean_square_output(kernel, x):
    return jnp.mean(conv(x, kernel) ** 2)


def loss(weights, image, label):
    """The cross-entropy of a small convolutional network on one image."""
    first, second, dense = weights
    features = jax.nn.relu(conv(jax.nn.relu(conv(image[None], first)), second))
    return -jax.nn.log_softmax(features.mean((0, 1, 2)) @ dense)[label]


def differentiate_each_group(kernel, x):
    pairs = zip(jnp.split(kernel, 32, -1), jnp.split(x, 32, -1))
    return [jit_convolution_grad(*pair) for pair in pairs]


def differentiate_each_example(weights, images, labels):
    return [jit_loss_grad(weights, *example) for example in zip(images, labels)]


def measure_on_jax():
    """Return the timings of this script on JAX, in another process, or None if JAX is absent."""
    if not importlib.machinery.PathFinder.find_spec("jaxlib"):  # `pullback run` emulates metadata.
        return None
    # -E ignores the PYTHONPATH through which a child process inherits `pullback run`.
    return json.loads(subprocess.check_output([sys.executable, "-E", __file__, "--json"]))


keys = iter(jax.random.split(jax.random.key(0), 8))
normal = lambda *shape: 0.2 * jax.random.normal(next(keys), shape)
x, kernel = normal(4, 28, 28, 128), normal(3, 3, 4, 128)
weights = normal(3, 3, 3, 16), normal(3, 3, 16, 32), normal(32, 10)
images, labels = normal(64, 28, 28, 3), jnp.arange(64) % 10

jit_convolution_grad = jax.jit(jax.grad(mean_square_output, argnums=(0, 1)))
jit_loss_grad = jax.jit(jax.grad(loss))
jit_example_grads = jax.jit(jax.vmap(jax.grad(loss), in_axes=(None, 0, 0)))
CASES = {
    "Gradients of a convolution in 32 groups": (
        jit_convolution_grad,
        differentiate_each_group,
        (kernel, x),
    ),
    "Gradients for each of 64 examples": (
        jit_example_grads,
        differentiate_each_example,
        (weights, images, labels),
    ),
}

timings = {title: measure_milliseconds(f, *args) for title, (f, _, args) in CASES.items()}
if "--json" in sys.argv:
    print(json.dumps(timings))
    sys.exit()
engine = "pullback" if "pullback" in sys.modules else "JAX"
jax_timings = engine == "pullback" and measure_on_jax()
for title, (_, loop, args) in CASES.items():
    baseline = jax_timings[title] if jax_timings else measure_milliseconds(loop, *args)
    print(f"{title}: {baseline[1] / timings[title][1]:.1f}x as fast")
    for name, (first, steady) in (
        (engine, timings[title]),
        ("JAX" if jax_timings else "a Python loop", baseline),
    ):
        print(f"  {name:14}{steady:8.2f} ms a call, after {first:.0f} ms for the first")

pairs = zip(
    jit_example_grads(weights, images, labels), jit_loss_grad(weights, images[5], labels[5])
)
is_close = all(jnp.allclose(batch[5], one, atol=1e-5) for batch, one in pairs)
print("They agree with the gradient of one example alone:", is_close)
print("To time your own script on both, and compare its results: pullback compare script.py")
