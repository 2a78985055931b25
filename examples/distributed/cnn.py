"""A small CNN learns to tell stripes apart, with each batch divided among the processes.

    mpiexec -n 4 pullback run examples/distributed/cnn.py

Its batch norm takes its statistics over the whole batch, so any number of processes print the same.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

CLASSES, SIDE, BATCH, STEPS = 4, 16, 96, 30


def generate_stripes(indices):
    """Return the examples at `indices`: noisy gratings, whose class is their angle."""
    y, x = np.mgrid[:SIDE, :SIDE]

    def generate_example(index):
        rng, angle = np.random.default_rng(index), index % CLASSES * np.pi / CLASSES
        image = np.sin(x * np.cos(angle) + y * np.sin(angle) + rng.uniform(0, 2 * np.pi))
        return image + 0.5 * rng.normal(size=image.shape)

    return np.float32([generate_example(n) for n in indices])[..., None], np.int32(
        indices % CLASSES
    )


def init_params(key):
    he, keys = jax.nn.initializers.he_normal(), random.split(key, 3)
    convolutions = [
        {"w": he(key, shape), "scale": jnp.ones(shape[-1]), "bias": jnp.zeros(shape[-1])}
        for key, shape in zip(keys, [(3, 3, 1, 16), (3, 3, 16, 32)])
    ]
    return convolutions, {"w": he(keys[2], (32, CLASSES)), "bias": jnp.zeros(CLASSES)}


def compute_loss(params, x, labels):
    """Return the mean loss over all processes, given this process's shard of the batch."""
    convolutions, dense = params
    for layer in convolutions:
        layout, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
        x = lax.conv_general_dilated(x, layer["w"], (1, 1), "SAME", dimension_numbers=layout)
        mean, mean_square = lax.pmean((x.mean((0, 1, 2)), (x * x).mean((0, 1, 2))), "batch")
        x = (x - mean) * lax.rsqrt(mean_square - mean**2 + 1e-5) * layer["scale"] + layer["bias"]
        x = lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, window, window, "VALID")
    scores = jax.nn.log_softmax(x.mean((1, 2)) @ dense["w"] + dense["bias"])
    return lax.pmean(-(jax.nn.one_hot(labels, CLASSES) * scores).sum(-1).mean(), "batch")


def make_train_step(mesh):
    mean_loss = jax.shard_map(
        compute_loss, mesh=mesh, in_specs=(P(), P("batch"), P("batch")), out_specs=P()
    )

    @jax.jit
    def step(params, velocity, images, labels):
        value, grads = jax.value_and_grad(mean_loss)(params, images, labels)
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, grads)
        return jax.tree.map(lambda p, v: p - 0.02 * v, params, velocity), velocity, value

    return step


def load_batch(mesh, indices):
    """Return a global batch, of which this process loads only its own shard."""
    local_indices = np.split(indices, jax.process_count())[jax.process_index()]
    return jax.make_array_from_process_local_data(
        NamedSharding(mesh, P("batch")), generate_stripes(local_indices)
    )


def main():
    jax.distributed.initialize()
    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    # The same key gives the same weights.
    step, params = make_train_step(mesh), init_params(random.key(0))
    velocity = jax.tree.map(jnp.zeros_like, params)
    for i in range(STEPS):
        images, labels = load_batch(mesh, i * BATCH + np.arange(BATCH))
        params, velocity, value = step(params, velocity, images, labels)
        if jax.process_index() == 0 and i % 5 == 4:
            print(f"step {i + 1}: loss {value:.6f}")


if __name__ == "__main__":
    main()
