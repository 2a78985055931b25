"""A transformer with rotary positions decodes token by token, with a cache of keys and values."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax, random

VOCABULARY, WIDTH, HEADS, LAYERS, CONTEXT = 256, 128, 4, 3, 96
HEAD_DIM = WIDTH // HEADS


def init_params(key):
    shapes = {
        "qkv": (WIDTH, 3 * WIDTH),
        "out": (WIDTH, WIDTH),
        "up": (WIDTH, 4 * WIDTH),
        "down": (2 * WIDTH, WIDTH),
    }
    embedding, *keys = random.split(key, 1 + len(shapes))
    layers = {
        name: random.normal(key, (LAYERS, *shape)) / shape[0] ** 0.5
        for key, (name, shape) in zip(keys, shapes.items())
    }
    return {"embedding": 0.1 * random.normal(embedding, (VOCABULARY, WIDTH)), "layers": layers}


def rms_norm(x):
    return x * lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def apply_rotary_embedding(x, positions):
    angles = positions[:, None, None] * 10_000.0 ** (-jnp.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    a, b, cos, sin = x[..., ::2], x[..., 1::2], jnp.cos(angles), jnp.sin(angles)
    return jnp.stack([a * cos - b * sin, a * sin + b * cos], axis=-1).reshape(x.shape)


@jax.jit
def forward(params, cache, tokens, start):
    """The logits for `tokens`, which begin at `start`, and the cache with them in it."""
    positions = start + jnp.arange(tokens.shape[1])

    def apply_block(x, layer_and_cache):
        layer, (keys, values) = layer_and_cache
        qkv = (rms_norm(x) @ layer["qkv"]).reshape(*tokens.shape, 3, HEADS, HEAD_DIM)
        q, k, v = jnp.moveaxis(qkv, 2, 0)
        keys = lax.dynamic_update_slice_in_dim(
            keys, apply_rotary_embedding(k, positions), start, axis=1
        )
        values = lax.dynamic_update_slice_in_dim(values, v, start, axis=1)
        scores = (
            jnp.einsum("bqhd,bkhd->bhqk", apply_rotary_embedding(q, positions), keys)
            / HEAD_DIM**0.5
        )
        weights = jax.nn.softmax(scores, where=jnp.arange(CONTEXT) <= positions[:, None])
        x += jnp.einsum("bhqk,bkhd->bqhd", weights, values).reshape(x.shape) @ layer["out"]
        gate, up = jnp.split(rms_norm(x) @ layer["up"], 2, axis=-1)
        return x + (jax.nn.silu(gate) * up) @ layer["down"], (keys, values)

    x, cache = lax.scan(apply_block, params["embedding"][tokens], (params["layers"], cache))
    return rms_norm(x) @ params["embedding"].T, cache


@partial(jax.jit, static_argnames="k")
def sample_top_k(key, logits, k):
    top_logits, tokens = lax.top_k(logits, k)
    return jnp.take_along_axis(tokens, random.categorical(key, top_logits)[:, None], axis=1)


key, init_key, prompt_key = random.split(random.key(4), 3)
params = init_params(init_key)
text = random.randint(prompt_key, (4, 32), 0, VOCABULARY)
empty_cache = (jnp.zeros((LAYERS, len(text), CONTEXT, HEADS, HEAD_DIM)),) * 2
logits, cache = forward(params, empty_cache, text, 0)
generated = []
for position in range(text.shape[1], CONTEXT):
    generated.append(sample_top_k(random.fold_in(key, position), logits[:, -1], k=8))
    logits, cache = forward(params, cache, generated[-1], position)
text = jnp.concatenate([text, *generated], axis=1)
print("last tokens:", *text[0, -8:].tolist())

full_logits, _ = forward(params, empty_cache, text, 0)
print(
    "the cache changes nothing:", bool(jnp.allclose(full_logits[:, -1], logits[:, -1], atol=1e-4))
)
token_log_probs = jnp.take_along_axis(
    jax.nn.log_softmax(full_logits[:, :-1]), text[:, 1:, None], axis=-1
)
print(f"perplexity of the generated text {jnp.exp(-token_log_probs[:, 31:].mean()):.3f}")
