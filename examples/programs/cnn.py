"""A small CNN with batch norm, max pooling and dropout learns to tell stripes apart."""

import jax
import jax.numpy as jnp
from jax import lax, random

CLASSES, SIDE, BATCH, STEPS = 4, 16, 32, 30


def generate_stripes(key, count):
    """Noisy gratings, whose class is their angle."""
    keys = random.split(key, 3)
    labels = random.randint(keys[0], (count,), 0, CLASSES)
    angle = (labels * jnp.pi / CLASSES)[:, None, None]
    phase = random.uniform(keys[1], (count, 1, 1), maxval=2 * jnp.pi)
    y, x = jnp.mgrid[:SIDE, :SIDE]
    images = jnp.sin(x * jnp.cos(angle) + y * jnp.sin(angle) + phase)
    return (images + 0.5 * random.normal(keys[2], images.shape))[..., None], labels


def init_params(key):
    he, params, stats = jax.nn.initializers.he_normal(), {}, {}
    for name, shape in {"conv1": (3, 3, 1, 16), "conv2": (3, 3, 16, 32)}.items():
        key, subkey = random.split(key)
        width = shape[-1]
        params[name] = {"w": he(subkey, shape), "scale": jnp.ones(width), "bias": jnp.zeros(width)}
        stats[name] = {"mean": jnp.zeros(width), "var": jnp.ones(width)}
    params["dense"] = {"w": he(key, (32, CLASSES)), "bias": jnp.zeros(CLASSES)}
    return params, stats


def forward(params, stats, x, dropout_key=None):
    training, new_stats = dropout_key is not None, {}
    for name in stats:
        layer, layout = params[name], ("NHWC", "HWIO", "NHWC")
        x = lax.conv_general_dilated(x, layer["w"], (1, 1), "SAME", dimension_numbers=layout)
        batch_stats = (
            {"mean": x.mean((0, 1, 2)), "var": x.var((0, 1, 2))} if training else stats[name]
        )
        new_stats[name] = jax.tree.map(
            lambda old, new: 0.9 * old + 0.1 * new, stats[name], batch_stats
        )
        x = (x - batch_stats["mean"]) * lax.rsqrt(batch_stats["var"] + 1e-5) * layer[
            "scale"
        ] + layer["bias"]
        x = lax.reduce_window(
            jax.nn.relu(x), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"
        )
    x = x.mean((1, 2))
    if training:
        x = jnp.where(random.bernoulli(dropout_key, 0.9, x.shape), x / 0.9, 0)
    return x @ params["dense"]["w"] + params["dense"]["bias"], new_stats


def cross_entropy(logits, labels):
    return -jnp.mean(jnp.sum(jax.nn.one_hot(labels, CLASSES) * jax.nn.log_softmax(logits), -1))


@jax.jit
def train_step(params, stats, velocity, images, labels, key):
    def loss(params):
        logits, new_stats = forward(params, stats, images, key)
        return cross_entropy(logits, labels), new_stats

    (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(params)
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, grads)
    return jax.tree.map(lambda p, v: p - 0.005 * v, params, velocity), stats, velocity, value


@jax.jit
def evaluate(params, stats, images, labels):
    logits, _ = forward(params, stats, images)
    return cross_entropy(logits, labels), jnp.mean(logits.argmax(-1) == labels)


key, data_key, test_key, init_key = random.split(random.key(0), 4)
images, labels = generate_stripes(data_key, 512)
params, stats = init_params(init_key)
velocity = jax.tree.map(jnp.zeros_like, params)
for step in range(STEPS):
    batch_key, dropout_key = random.split(random.fold_in(key, step))
    batch = random.choice(batch_key, len(images), (BATCH,), replace=False)
    params, stats, velocity, loss = train_step(
        params, stats, velocity, images[batch], labels[batch], dropout_key
    )
    if step % 10 == 0:
        print(f"step {step}: loss {loss:.3f}")
loss, accuracy = evaluate(params, stats, *generate_stripes(test_key, 256))
print(f"test loss {loss:.3f}, accuracy {accuracy:.2f}")
