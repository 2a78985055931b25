"""The real-size models in eager PyTorch, with its fused attention and optimizer."""

import specs
import torch
from torch.nn import functional


def load_weights(spec):
    return {
        name: torch.from_numpy(x).requires_grad_() for name, x in sorted(spec.generate_weights())
    }


def load_batch(spec):
    return [torch.from_numpy(x).long() for x in spec.make_batch()]


def normalize(x):
    return functional.layer_norm(x, x.shape[-1:])


def apply_gelu(x):
    return functional.gelu(x, approximate="tanh")


def apply_experts(spec, weights, layer, x):
    tokens, capacity = x.reshape(-1, spec.width), spec.expert_capacity
    gates, experts = (tokens @ weights[f"{layer}.router"]).softmax(-1).max(-1)
    is_routed = functional.one_hot(experts, spec.expert_count)
    slots = (is_routed.cumsum(0) * is_routed).sum(-1) - 1
    (kept,) = torch.where(slots < capacity)
    queues = tokens.new_zeros(spec.expert_count, capacity, spec.width)
    queues = queues.index_put((experts[kept], slots[kept]), tokens[kept])
    outputs = apply_gelu(queues @ weights[f"{layer}.mlp_in"]) @ weights[f"{layer}.mlp_out"]
    routed = torch.zeros_like(tokens).index_put((kept,), outputs[experts[kept], slots[kept]])
    return (routed * gates[:, None]).reshape(x.shape)


def apply_transformer(spec, weights, tokens, mask=None, caches=None, position=0):
    """Return the logits. Without `mask` or `caches`, attention is causal."""
    stop = position + tokens.shape[1]
    x = functional.embedding(tokens, weights["tokens"]) + weights["positions"][position:stop]
    for layer in range(spec.layer_count):
        projected = normalize(x) @ weights[f"{layer}.attention_in"]
        query, *memory = projected.reshape(*tokens.shape, 3, spec.head_count, -1).permute(
            2, 0, 3, 1, 4
        )
        if caches is not None:
            caches[layer, ..., position:stop, :] = torch.stack(memory)
            memory = caches[layer, ..., :stop, :]
        is_causal = mask is None and caches is None
        attended = functional.scaled_dot_product_attention(
            query, *memory, mask, is_causal=is_causal
        )
        x = x + attended.transpose(1, 2).reshape(x.shape) @ weights[f"{layer}.attention_out"]
        if spec.expert_count:
            x = x + apply_experts(spec, weights, layer, normalize(x))
        else:
            x = (
                x
                + apply_gelu(normalize(x) @ weights[f"{layer}.mlp_in"])
                @ weights[f"{layer}.mlp_out"]
            )
    return normalize(x) @ weights["tokens"].T


def compute_language_loss(spec, weights, tokens, documents):
    distances, mask = torch.arange(spec.length)[:, None] - torch.arange(spec.length), None
    if spec.mask == "window":
        mask = (distances >= 0) & (distances < spec.window_length)
    elif spec.mask == "documents":
        mask = (distances >= 0) & (documents[:, None, :, None] == documents[:, None, None, :])
    elif spec.mask == "padding":
        mask = torch.where(documents[:, None, None, :] < 2, 0.0, -1e9)
    logits = apply_transformer(spec, weights, tokens[:, :-1], mask)
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def build_training(spec):
    weights, batch = load_weights(spec), load_batch(spec)
    optimizer = torch.optim.AdamW(
        weights.values(), specs.LEARNING_RATE, weight_decay=specs.WEIGHT_DECAY, fused=True
    )

    def run_step():
        optimizer.zero_grad()
        loss = compute_language_loss(spec, weights, *batch)
        loss.backward()
        optimizer.step()
        return [loss.detach()]

    return run_step


def build_gradient(spec):
    weights, batch = load_weights(spec), load_batch(spec)
    return lambda: torch.autograd.grad(
        compute_language_loss(spec, weights, *batch), list(weights.values())
    )


def build_clipped_gradient(spec):
    weights, batch = load_weights(spec), load_batch(spec)

    def run_step():  # A loop is faster here than `torch.func.vmap`, and needs far less memory.
        totals = [torch.zeros_like(x) for x in weights.values()]
        for example in zip(*[x.split(1) for x in batch]):
            gradients = torch.autograd.grad(
                compute_language_loss(spec, weights, *example), list(weights.values())
            )
            factor = min(1, specs.CLIP_NORM / float(torch.nn.utils.get_total_norm(gradients)))
            for total, gradient in zip(totals, gradients):
                total.add_(gradient, alpha=factor)
        return totals

    return run_step


def build_decoding(spec, weight_dtype):
    if weight_dtype == "int8":
        return None  # PyTorch's public operations have no product of floats with int8 weights.
    dtype = getattr(torch, weight_dtype)
    weights = {name: torch.from_numpy(x).to(dtype) for name, x in spec.generate_weights()}
    shape = 1, spec.head_count, specs.CACHE_LENGTH, spec.width // spec.head_count
    caches = torch.zeros(spec.layer_count, 2, *shape, dtype=dtype)

    def run_step():
        token = torch.zeros(1, 1, dtype=torch.long)
        for position in range(specs.PROMPT_LENGTH, specs.PROMPT_LENGTH + specs.DECODED_TOKENS):
            logits = apply_transformer(spec, weights, token, caches=caches, position=position)
            token, logit_spread = logits.argmax(-1), logits.float().std(correction=0)
        return [logit_spread]

    return run_step


def build_attention(length):
    *inputs, cotangent = map(torch.from_numpy, specs.make_attention_inputs(length))
    inputs = [x.requires_grad_() for x in inputs]
    attend = lambda: functional.scaled_dot_product_attention(*inputs, is_causal=True)
    return lambda: torch.autograd.grad(attend(), inputs, cotangent)


def bind_image_gradient(spec, compute_loss):
    """Return a step that differentiates `compute_loss(convolve, images)`, with channels last."""
    kernels = {
        name: torch.from_numpy(x)
        .permute(3, 2, 0, 1)
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
        for name, x in sorted(spec.generate_weights())
    }
    images = torch.from_numpy(spec.make_images()).permute(0, 3, 1, 2)

    def convolve(name, x, stride=1):
        return functional.conv2d(x, kernels[name], None, stride, kernels[name].shape[-1] // 2)

    return lambda: torch.autograd.grad(compute_loss(convolve, images), list(kernels.values()))


def build_resnet(spec):
    def compute_loss(convolve, x):
        apply_layer = lambda *args: functional.batch_norm(
            convolve(*args), None, None, training=True
        )
        x = functional.max_pool2d(apply_layer("stem", x, 2).relu_(), 3, 2, 1)
        for name, _, stride, has_projection in spec.BLOCKS:
            hidden = apply_layer(f"{name}.b", apply_layer(f"{name}.a", x).relu_(), stride).relu_()
            shortcut = apply_layer(f"{name}.shortcut", x, stride) if has_projection else x
            x = (shortcut + apply_layer(f"{name}.c", hidden)).relu_()
        logits = convolve("head", x.mean((2, 3), keepdim=True)).flatten(1)
        return functional.cross_entropy(logits, torch.arange(len(logits)))

    return bind_image_gradient(spec, compute_loss)


def build_unet(spec):
    def compute_loss(convolve, images):
        def apply_block(name, x):
            for part in "ab":
                x = functional.silu(
                    functional.group_norm(convolve(f"{name}.{part}", x), spec.GROUP_COUNT)
                )
            return x

        x, skips = apply_block(f"down{spec.WIDTHS[0]}", images), []
        for width in spec.WIDTHS[1:]:
            skips.append(x)
            x = apply_block(f"down{width}", functional.avg_pool2d(x, 2))
        for width in spec.WIDTHS[-2::-1]:
            x = apply_block(
                f"up{width}", torch.cat([functional.interpolate(x, scale_factor=2), skips.pop()], 1)
            )
        return functional.mse_loss(convolve("head", x), images)

    return bind_image_gradient(spec, compute_loss)


def build_densenet(spec):
    def compute_loss(convolve, images):
        def apply_layer(name, x):
            return convolve(name, functional.batch_norm(x, None, None, training=True).relu_())

        x = convolve("stem", images, 2)
        for block, layer_count in enumerate(spec.LAYER_COUNTS):
            for layer in range(layer_count):
                hidden = apply_layer(f"{block}.{layer}.a", x)
                x = torch.cat([x, apply_layer(f"{block}.{layer}.b", hidden)], 1)
            x = functional.avg_pool2d(apply_layer(f"{block}.transition", x), 2)
        return x.square().mean()

    return bind_image_gradient(spec, compute_loss)


def build_vgg(spec):
    def compute_loss(convolve, x):
        for width in spec.WIDTHS:
            for part in "ab":
                x = convolve(f"{width}.{part}", x).relu_()
            x = functional.max_pool2d(x, 2)
        return x.square().mean()

    return bind_image_gradient(spec, compute_loss)
