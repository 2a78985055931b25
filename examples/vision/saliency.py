"""Which pixels does a pretrained ResNet-18 look at? The gradient of its best class says.

python examples/vision/saliency.py [photo.jpg] [--out saliency.png]

The weights, 47 MB, come from the Hugging Face hub on the first run.
"""

import argparse
import time

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageFilter, ImageOps
from rich.progress import track
from sklearn.datasets import load_sample_image

import pullback as pb
from pullback import lax, nn

MODEL = "timm/resnet18.a1_in1k"
SAMPLE_COUNT, NOISE_STD = 16, 0.5
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def load_weights():
    """A dict from PyTorch's names, such as "layer1.0.conv1.weight", to arrays."""
    weights = pb.load(hf_hub_download(MODEL, "model.safetensors"))  # The hub shows its progress.
    return {name: w for name, w in weights.items() if not name.endswith("num_batches_tracked")}


def load_photo(path=None):
    photo = Image.open(path) if path else Image.fromarray(load_sample_image("china.jpg"))
    upright = ImageOps.exif_transpose(photo).convert("RGB")
    return ImageOps.fit(upright, (224, 224), Image.Resampling.BICUBIC)


def as_batch(photo):
    return ((np.asarray(photo, "float32") / 255 - MEAN) / STD).transpose(2, 0, 1)[None]


def resnet18(weights, images):
    """The logits of ImageNet's 1,000 classes for images of shape [batch, 3, height, width]."""

    def apply_conv_bn(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        scale = weights[f"{norm}.weight"] * lax.rsqrt(weights[f"{norm}.running_var"] + 1e-5)
        shift = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        x = nn.conv(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return x * scale[:, None, None] + shift[:, None, None]

    x = nn.max_pool(nn.relu(apply_conv_bn(images, "conv1", "bn1", 2)), 3, stride=2, padding=1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = nn.relu(apply_conv_bn(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride == 2:
            x = apply_conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = nn.relu(x + apply_conv_bn(y, f"{block}.conv2", f"{block}.bn2"))
    return x.mean((2, 3)) @ weights["fc.weight"].T + weights["fc.bias"]


@pb.jit
def compute_saliency(weights, images, label):
    """Return the gradient of logit `label` with respect to `images`, and all the logits."""

    def compute_score(images):
        logits = resnet18(weights, images)
        return logits[:, label].sum(), logits

    return pb.grad(compute_score, has_aux=True)(images)


def draw_saliency(photo, magnitude):
    """Return `photo` beside a heat map of the gradient's `magnitude` at each pixel."""
    grey = np.uint8(255 * np.clip(magnitude / np.percentile(magnitude, 99), 0, 1))
    smooth = ImageOps.autocontrast(Image.fromarray(grey).filter(ImageFilter.GaussianBlur(2)))
    canvas = Image.new("RGB", (2 * photo.width, photo.height))
    canvas.paste(photo)
    canvas.paste(ImageOps.colorize(smooth, "black", "yellow", "red"), (photo.width, 0))
    return canvas


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", help="by default, scikit-learn's photo of a pagoda")
    parser.add_argument("--out", default="saliency.png")
    options = parser.parse_args()
    try:
        photo = load_photo(options.photo)
    except OSError as error:
        parser.error(str(error))

    weights, images = load_weights(), as_batch(photo)
    start = time.perf_counter()
    logits = compute_saliency(weights, images, 0)[1]
    print(f"first call, compiling included: {time.perf_counter() - start:.1f} s")
    label = int(logits.argmax())
    print(f"ImageNet class {label}, with probability {nn.softmax(logits).max():.0%}")

    # A single gradient is noisy, so sum its square over noisy copies of the photo (SmoothGrad).
    noises = np.random.default_rng(0).standard_normal((SAMPLE_COUNT, *images.shape), "float32")
    total, start = 0, time.perf_counter()
    for noise in track(noises, "Gradients"):
        total += np.asarray(compute_saliency(weights, images + NOISE_STD * noise, label)[0][0]) ** 2
    print(f"each gradient: {1000 * (time.perf_counter() - start) / SAMPLE_COUNT:.0f} ms")
    draw_saliency(photo, total.sum(0)).save(options.out)
    print(f"wrote {options.out}")


if __name__ == "__main__":
    main()
