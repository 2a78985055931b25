"""The real-size models in plain JAX. A builder returns a step, which returns arrays to compare."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import specs
from jax import lax


def load_weights(spec):
    return {name: jnp.asarray(weight) for name, weight in spec.generate_weights()}


def normalize(x, axes=-1):
    wide = x.astype(jnp.float32)
    centered = wide - wide.mean(axes, keepdims=True)
    return (centered * lax.rsqrt((centered**2).mean(axes, keepdims=True) + 1e-5)).astype(x.dtype)


def apply_dense(weights, name, x):
    return x @ weights[name].astype(x.dtype) * weights.get(f"{name}.scale", 1)


def attend(query, key, value, mask):
    scores = (query @ key.mT / query.shape[-1] ** 0.5).astype(jnp.float32)
    scores = jnp.where(mask, scores, -1e30) if mask.dtype == bool else scores + mask
    return jax.nn.softmax(scores).astype(value.dtype) @ value


def apply_experts(spec, weights, layer, x):
    tokens, capacity = x.reshape(-1, spec.width), spec.expert_capacity
    gates = jax.nn.softmax(tokens @ weights[f"{layer}.router"])
    experts = gates.argmax(-1)
    is_routed = jax.nn.one_hot(experts, spec.expert_count, dtype=int)
    slots = (is_routed.cumsum(0) * is_routed).sum(-1) - 1
    queues = jnp.zeros((spec.expert_count, capacity, spec.width))
    queues = queues.at[experts, slots].set(tokens, mode="drop")
    outputs = jax.nn.gelu(queues @ weights[f"{layer}.mlp_in"]) @ weights[f"{layer}.mlp_out"]
    routed = outputs.at[experts, slots].get(mode="fill", fill_value=0)
    return (routed * gates.max(-1, keepdims=True)).reshape(x.shape)


def apply_transformer(spec, weights, tokens, mask, caches=None, position=0, dtype=jnp.float32):
    """Return the logits, and each layer's keys and values after they are written to `caches`."""
    x = weights["tokens"][tokens].astype(dtype)
    if "tokens.scale" in weights:
        x *= weights["tokens.scale"][tokens, None]
    x += lax.dynamic_slice_in_dim(weights["positions"], position, tokens.shape[1]).astype(dtype)
    new_caches = []
    for layer in range(spec.layer_count):
        projected = apply_dense(weights, f"{layer}.attention_in", normalize(x))
        query, *memory = projected.reshape(*tokens.shape, 3, spec.head_count, -1).transpose(
            2, 0, 3, 1, 4
        )
        if caches:
            memory = [
                lax.dynamic_update_slice_in_dim(*pair, position, 2)
                for pair in zip(caches[layer], memory)
            ]
        new_caches.append(memory)
        attended = attend(query, *memory, mask).swapaxes(1, 2).reshape(x.shape)
        x += apply_dense(weights, f"{layer}.attention_out", attended)
        if spec.expert_count:
            x += apply_experts(spec, weights, layer, normalize(x))
        else:
            hidden = jax.nn.gelu(apply_dense(weights, f"{layer}.mlp_in", normalize(x)))
            x += apply_dense(weights, f"{layer}.mlp_out", hidden)
    logits = normalize(x) @ weights["tokens"].astype(dtype).T * weights.get("tokens.scale", 1)
    return logits, new_caches


def compute_language_loss(spec, weights, tokens, documents):
    distances = jnp.arange(spec.length)[:, None] - jnp.arange(spec.length)
    mask = distances >= 0
    if spec.mask == "window":
        mask &= distances < spec.window_length
    elif spec.mask == "documents":
        mask &= documents[:, None, :, None] == documents[:, None, None, :]
    elif spec.mask == "padding":
        mask = jnp.where(documents[:, None, None, :] < 2, 0.0, -1e9)
    logits, _ = apply_transformer(spec, weights, tokens[:, :-1], mask)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def build_training(spec):
    optimizer = optax.adamw(specs.LEARNING_RATE, weight_decay=specs.WEIGHT_DECAY)
    weights, batch = load_weights(spec), spec.make_batch()
    state = [weights, optimizer.init(weights)]

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def update_weights(weights, moments, *batch):
        loss, gradients = jax.value_and_grad(compute_language_loss, 1)(spec, weights, *batch)
        updates, moments = optimizer.update(gradients, moments, weights)
        return optax.apply_updates(weights, updates), moments, loss

    def run_step():
        *state[:], loss = jax.block_until_ready(update_weights(*state, *batch))
        return [loss]

    return run_step


def bind_step(f, *args):
    compiled = jax.jit(f)
    return lambda: jax.tree.leaves(jax.block_until_ready(compiled(*args)))


def build_gradient(spec):
    differentiate = jax.grad(functools.partial(compute_language_loss, spec))
    return bind_step(differentiate, load_weights(spec), *spec.make_batch())


def build_clipped_gradient(spec):
    def sum_clipped_gradients(weights, tokens, documents):
        differentiate = jax.grad(functools.partial(compute_language_loss, spec))
        gradients = jax.vmap(differentiate, (None, 0, 0))(
            weights, tokens[:, None], documents[:, None]
        )
        norms = jnp.sqrt(sum((x**2).sum((1, 2)) for x in gradients.values()))
        factors = jnp.minimum(1, specs.CLIP_NORM / norms)
        return {name: jnp.tensordot(factors, x, 1) for name, x in gradients.items()}

    return bind_step(sum_clipped_gradients, load_weights(spec), *spec.make_batch())


def build_decoding(spec, weight_dtype):
    weights, dtype = {}, jnp.bfloat16 if weight_dtype == "bfloat16" else jnp.float32
    for name, weight in spec.generate_weights():
        if weight_dtype == "int8" and name != "positions":
            values, scale = specs.quantize_columns(weight, int(name == "tokens"))
            weights |= {name: jnp.asarray(values), f"{name}.scale": jnp.asarray(scale)}
        else:
            weights[name] = jnp.asarray(weight, dtype)
    shape = 1, spec.head_count, specs.CACHE_LENGTH, spec.width // spec.head_count
    caches = [[jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)] for _ in range(spec.layer_count)]

    @functools.partial(jax.jit, donate_argnums=1)
    def predict_token(weights, caches, token, position):
        mask = jnp.arange(specs.CACHE_LENGTH) <= position
        logits, caches = apply_transformer(spec, weights, token, mask, caches, position, dtype)
        return logits.argmax(-1), logits.astype(jnp.float32).std(), caches

    def run_step():
        token = jnp.zeros((1, 1), int)
        for position in range(specs.PROMPT_LENGTH, specs.PROMPT_LENGTH + specs.DECODED_TOKENS):
            token, logit_spread, caches[:] = predict_token(weights, caches, token, position)
        return [np.asarray(logit_spread)]

    return run_step


def build_attention(length):
    def compute_loss(query, key, value, cotangent):
        return jnp.vdot(attend(query, key, value, jnp.tri(length, dtype=bool)), cotangent)

    inputs = map(jnp.asarray, specs.make_attention_inputs(length))
    return bind_step(jax.grad(compute_loss, (0, 1, 2)), *inputs)


def convolve(x, kernel, stride=1):
    padding = [(len(kernel) // 2,) * 2] * 2
    return lax.conv_general_dilated(
        x, kernel, (stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def build_resnet(spec):
    def compute_loss(weights, x):
        apply_layer = lambda name, x, stride=1: normalize(
            convolve(x, weights[name], stride), (0, 1, 2)
        )
        x = jax.nn.relu(apply_layer("stem", x, 2))
        x = lax.reduce_window(
            x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
        )
        for name, _, stride, has_projection in spec.BLOCKS:
            hidden = jax.nn.relu(apply_layer(f"{name}.a", x))
            hidden = jax.nn.relu(apply_layer(f"{name}.b", hidden, stride))
            shortcut = apply_layer(f"{name}.shortcut", x, stride) if has_projection else x
            x = jax.nn.relu(shortcut + apply_layer(f"{name}.c", hidden))
        return -jnp.diagonal(jax.nn.log_softmax(x.mean((1, 2)) @ weights["head"][0, 0])).mean()

    return bind_step(jax.grad(compute_loss), load_weights(spec), jnp.asarray(spec.make_images()))


def build_unet(spec):
    def apply_block(weights, name, x):
        for part in "ab":
            x = convolve(x, weights[f"{name}.{part}"])
            groups = x.reshape(*x.shape[:3], spec.GROUP_COUNT, -1)
            x = jax.nn.silu(normalize(groups, (1, 2, 4)).reshape(x.shape))
        return x

    def compute_loss(weights, images):
        x, skips = apply_block(weights, f"down{spec.WIDTHS[0]}", images), []
        for width in spec.WIDTHS[1:]:
            skips.append(x)
            batch_size, size, _, channels = x.shape
            pooled = x.reshape(batch_size, size // 2, 2, size // 2, 2, channels).mean((2, 4))
            x = apply_block(weights, f"down{width}", pooled)
        for width in spec.WIDTHS[-2::-1]:
            joined = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skips.pop()], -1)
            x = apply_block(weights, f"up{width}", joined)
        return jnp.mean((convolve(x, weights["head"]) - images) ** 2)

    return bind_step(jax.grad(compute_loss), load_weights(spec), jnp.asarray(spec.make_images()))


def pool_images(x, reducer, identity):
    return lax.reduce_window(x, identity, reducer, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def build_densenet(spec):
    def compute_loss(weights, images):
        apply_layer = lambda name, x: convolve(jax.nn.relu(normalize(x, (0, 1, 2))), weights[name])
        x = convolve(images, weights["stem"], 2)
        for block, layer_count in enumerate(spec.LAYER_COUNTS):
            for layer in range(layer_count):
                hidden = apply_layer(f"{block}.{layer}.a", x)
                x = jnp.concatenate([x, apply_layer(f"{block}.{layer}.b", hidden)], -1)
            x = pool_images(apply_layer(f"{block}.transition", x), lax.add, 0.0) / 4
        return jnp.mean(x**2)

    return bind_step(jax.grad(compute_loss), load_weights(spec), jnp.asarray(spec.make_images()))


def build_vgg(spec):
    def compute_loss(weights, x):
        for width in spec.WIDTHS:
            for part in "ab":
                x = jax.nn.relu(convolve(x, weights[f"{width}.{part}"]))
            x = pool_images(x, lax.max, -jnp.inf)
        return jnp.mean(x**2)

    return bind_step(jax.grad(compute_loss), load_weights(spec), jnp.asarray(spec.make_images()))
