"""The sizes, weights and data of the real-size models, as NumPy arrays for every engine."""

from dataclasses import dataclass

import numpy as np

LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01
CLIP_NORM = 1.0
PROMPT_LENGTH, DECODED_TOKENS, CACHE_LENGTH = 32, 16, 128


@dataclass(frozen=True)
class Transformer:
    """A pre-norm language model with tied embeddings. The defaults are DistilGPT2's sizes."""

    batch_size: int
    length: int
    layer_count: int = 6
    width: int = 768
    head_count: int = 12
    vocabulary_size: int = 50257
    mask: str = "causal"
    """"causal", "window" (the last `window_length` tokens), "documents" (packed sequences) or
    "padding" (bidirectional, with a bias that hides the tokens after the first two documents).
    """
    window_length: int = 300
    expert_count: int = 0
    """If positive, each token goes to its best expert, which takes at most `expert_capacity`."""

    @property
    def expert_capacity(self):
        return 5 * self.batch_size * self.length // (4 * self.expert_count)

    def list_weight_shapes(self):
        width, experts = self.width, (self.expert_count,) if self.expert_count else ()
        shapes = {
            "tokens": (self.vocabulary_size, width),
            "positions": (max(self.length, CACHE_LENGTH), width),
        }
        for layer in range(self.layer_count):
            shapes |= {
                f"{layer}.attention_in": (width, 3 * width),
                f"{layer}.attention_out": (width, width),
                f"{layer}.mlp_in": (*experts, width, 4 * width),
                f"{layer}.mlp_out": (*experts, 4 * width, width),
            }
            if experts:
                shapes[f"{layer}.router"] = width, *experts
        return shapes

    def generate_weights(self):
        rng = np.random.default_rng(0)
        for name, shape in self.list_weight_shapes().items():
            yield name, rng.standard_normal(shape, np.float32) * np.float32(0.02)

    def make_batch(self):
        """Return tokens, with one more for the last label, and each token's document number."""
        rng, shape = np.random.default_rng(1), (self.batch_size, self.length)
        tokens = rng.integers(0, self.vocabulary_size, (shape[0], shape[1] + 1), dtype=np.int32)
        return tokens, np.cumsum(rng.random(shape) < 1 / 250, 1, dtype=np.int32)


@dataclass(frozen=True)
class ConvolutionalNetwork:
    batch_size: int
    image_size: int

    def generate_weights(self):
        """Yield each kernel as [height, width, input channels, output channels]."""
        rng = np.random.default_rng(0)
        for name, (size, inputs, outputs) in self.list_kernels().items():
            kernel = rng.standard_normal((size, size, inputs, outputs), np.float32)
            yield name, kernel / np.float32(size * inputs**0.5)

    def make_images(self):
        shape = self.batch_size, self.image_size, self.image_size, 3
        return np.random.default_rng(1).standard_normal(shape, np.float32)


class ResNet50(ConvolutionalNetwork):
    BLOCKS = tuple(
        (f"{width}.{index}", width, 2 if index == 0 and width > 64 else 1, index == 0)
        for width, count in ((64, 3), (128, 4), (256, 6), (512, 3))
        for index in range(count)
    )
    """The name, width and stride of each bottleneck block, and whether it projects its shortcut."""

    def list_kernels(self):
        kernels, channels = {"stem": (7, 3, 64)}, 64
        for name, width, _, has_projection in self.BLOCKS:
            kernels |= {
                f"{name}.a": (1, channels, width),
                f"{name}.b": (3, width, width),
                f"{name}.c": (1, width, 4 * width),
            }
            if has_projection:
                kernels[f"{name}.shortcut"] = 1, channels, 4 * width
            channels = 4 * width
        return kernels | {"head": (1, channels, 1000)}


class UNet(ConvolutionalNetwork):
    WIDTHS = 40, 80, 160, 320
    GROUP_COUNT = 8

    def list_kernels(self):
        kernels, channels = {}, 3
        for width in self.WIDTHS:
            kernels |= {f"down{width}.a": (3, channels, width), f"down{width}.b": (3, width, width)}
            channels = width
        for width in self.WIDTHS[-2::-1]:
            kernels |= {f"up{width}.a": (3, 3 * width, width), f"up{width}.b": (3, width, width)}
        return kernels | {"head": (1, self.WIDTHS[0], 3)}


class DenseNet(ConvolutionalNetwork):
    GROWTH = 32
    LAYER_COUNTS = 4, 7, 9

    def list_kernels(self):
        kernels, channels = {"stem": (5, 3, 64)}, 64
        for block, layer_count in enumerate(self.LAYER_COUNTS):
            for layer in range(layer_count):
                kernels |= {
                    f"{block}.{layer}.a": (1, channels, 4 * self.GROWTH),
                    f"{block}.{layer}.b": (3, 4 * self.GROWTH, self.GROWTH),
                }
                channels += self.GROWTH
            kernels[f"{block}.transition"] = 1, channels, channels // 2
            channels //= 2
        return kernels


class VGG(ConvolutionalNetwork):
    WIDTHS = 56, 112, 224, 448

    def list_kernels(self):
        kernels, channels = {}, 3
        for width in self.WIDTHS:
            kernels |= {f"{width}.a": (3, channels, width), f"{width}.b": (3, width, width)}
            channels = width
        return kernels


def make_attention_inputs(length):
    """Return the query, key, value and cotangent of 8 heads of width 64."""
    return list(np.random.default_rng(0).standard_normal((4, 1, 8, length, 64), np.float32))


def quantize_columns(weight, axis):
    """Return int8 values, and the scale of each slice across `axis`."""
    scale = abs(weight).max(axis) / 127
    return np.round(weight / np.expand_dims(scale, axis)).astype(np.int8), scale


_SMALL = {"layer_count": 4, "width": 512, "head_count": 8, "vocabulary_size": 16_003}
# Each case is the name of its builder in an engine's module, and that builder's arguments.
TUNED_CASES = {
    "gpt_adamw_step": ("build_training", Transformer(4, 128)),
    "gpt_gradient": ("build_gradient", Transformer(8, 64)),
    "gpt_clipped_gradient": ("build_clipped_gradient", Transformer(8, 64)),
    "gpt_decode_float32": ("build_decoding", Transformer(1, 1), "float32"),
    "gpt_decode_bfloat16": ("build_decoding", Transformer(1, 1), "bfloat16"),
    "gpt_decode_int8": ("build_decoding", Transformer(1, 1), "int8"),
    "causal_attention": ("build_attention", 4096),
    "resnet50_gradient": ("build_resnet", ResNet50(8, 224)),
    "sliding_window_step": ("build_training", Transformer(1, 2501, mask="window", **_SMALL)),
    "packed_documents_step": ("build_training", Transformer(2, 1111, mask="documents", **_SMALL)),
    "unet_gradient": ("build_unet", UNet(3, 104)),
}
UNTOUCHED_CASES = {
    "padded_encoder_step": ("build_training", Transformer(2, 709, mask="padding", **_SMALL)),
    "mixture_of_experts_step": ("build_training", Transformer(6, 203, expert_count=6, **_SMALL)),
    "densenet_gradient": ("build_densenet", DenseNet(10, 112)),
    "vgg_gradient": ("build_vgg", VGG(20, 48)),
}
CASES = TUNED_CASES | UNTOUCHED_CASES
