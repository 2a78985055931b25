"""The examples in examples/vision beside the same networks in PyTorch: agreement, then time.

python benchmarks/examples.py [digits] [clipped] [resnet] [resnet_batch] [--seconds 2]

It needs the extra `examples` and PyTorch. It exits with 1 if any answers disagree.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import pullback as pb
import pullback.numpy as jnp

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "vision"))
import clipped_digits
import digits
import saliency


def to_torch_layout(index, weight):
    """Transpose weight `index` of the digits model, or its gradient, to PyTorch's layout."""
    if index == 4:  # The depthwise kernel.
        return weight.transpose(2, 3, 0, 1)
    return weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight.T


def torch_digits_loss(weights, images, labels):
    x = F.relu(F.conv2d(images, *weights[0:2], padding=1))
    x = F.max_pool2d(F.relu(F.conv2d(x, *weights[2:4], padding=1, groups=4)), 2)
    x = F.relu(F.conv2d(x, *weights[4:6], padding=1, groups=64))
    x = F.relu(F.conv2d(x, *weights[6:8]))
    return F.cross_entropy(F.linear(x.permute(0, 2, 3, 1).flatten(1), *weights[8:]), labels)


def torch_gradients(weights, images, labels):
    return torch.autograd.grad(torch_digits_loss(weights, images, labels), weights)


def torch_clipped_gradients(weights, images, labels):
    example_loss = lambda weights, image, label: torch_digits_loss(
        weights, image[None], label[None]
    )
    per_example_grad = torch.vmap(torch.func.grad(example_loss), (None, 0, 0))
    gradients = per_example_grad([w.detach() for w in weights], images, labels)
    norms = sum(g.flatten(1).square().sum(1) for g in gradients).sqrt()
    scales = (
        clipped_digits.MAX_GRADIENT_NORM
        / norms.clamp(min=clipped_digits.MAX_GRADIENT_NORM)
        / len(images)
    )
    return [torch.tensordot(scales, g, 1) for g in gradients]


def make_training_case(pullback_grad_fn, torch_grad_fn):
    """Return an Adam step for each library, and pairs of their initial gradients."""
    images, _, labels, _ = digits.load_data()
    images, labels = images[: digits.BATCH_SIZE], labels[: digits.BATCH_SIZE]
    model, batch = digits.make_model(), (jnp.asarray(images), jnp.asarray(labels))
    initial_weights = [to_torch_layout(*pair).copy() for pair in enumerate(model.get_weights())]
    weights = [torch.tensor(w, requires_grad=True) for w in initial_weights]
    torch_batch = torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(labels).long()
    optimizer = torch.optim.Adam(weights, digits.LEARNING_RATE, fused=True)

    def run_torch():
        for w, g in zip(weights, torch_grad_fn(weights, *torch_batch)):
            w.grad = g.contiguous()
        optimizer.step()

    gradients = map(np.asarray, pb.jit(pullback_grad_fn)(model, *batch)[1])
    pullback_gradients = [to_torch_layout(*pair) for pair in enumerate(gradients)]
    step = digits.make_step(model, pullback_grad_fn)
    return (
        lambda: step(*batch),
        run_torch,
        list(zip(pullback_gradients, torch_grad_fn(weights, *torch_batch))),
    )


def torch_resnet18(weights, images):
    def apply_conv_norm(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        parts = [weights[f"{norm}.{p}"] for p in ("running_mean", "running_var", "weight", "bias")]
        return F.batch_norm(F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2), *parts)

    x = F.max_pool2d(F.relu(apply_conv_norm(images, "conv1", "bn1", 2)), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        y = F.relu(apply_conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride == 2:
            x = apply_conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = F.relu(x + apply_conv_norm(y, f"{block}.conv2", f"{block}.bn2"))
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


def make_resnet_case(batch_size):
    """Return input-gradient functions and result pairs for `batch_size` shifted copies of a
    photo.
    """
    weights, photo = saliency.load_weights(), saliency.as_batch(saliency.load_photo())
    images = np.concatenate([np.roll(photo, 3 * i, -1) for i in range(batch_size)]).copy()
    torch_weights = {name: torch.tensor(np.asarray(w)) for name, w in weights.items()}
    pullback_images, torch_images = jnp.asarray(images), torch.tensor(images, requires_grad=True)

    label = int(torch_resnet18(torch_weights, torch_images)[0].argmax())

    def run_torch():
        logits = torch_resnet18(torch_weights, torch_images)
        return torch.autograd.grad(logits[:, label].sum(), torch_images)[0], logits.detach()

    run_pullback = lambda: saliency.compute_saliency(weights, pullback_images, label)
    return run_pullback, run_torch, list(zip(run_pullback(), run_torch()))


CASES = {
    "digits": lambda: make_training_case(digits.compute_gradients, torch_gradients),
    "clipped": lambda: make_training_case(
        clipped_digits.compute_clipped_gradients, torch_clipped_gradients
    ),
    "resnet": lambda: make_resnet_case(1),
    "resnet_batch": lambda: make_resnet_case(8),
}


def compute_relative_errors(actual, expected):
    """Return the median elementwise relative error and the normwise relative error.

    The first reflects only rounding. The second may be far larger, since rounding can flip a ReLU
    or a maximum: PyTorch's own ResNet gradient changes by 0.8% between float32 and float64.
    """
    error, magnitude = np.abs(np.asarray(actual) - expected.numpy()), np.abs(expected.numpy())
    return np.median(error) / magnitude.mean(), np.linalg.norm(error) / np.linalg.norm(magnitude)


def measure_median_seconds(f, seconds):
    f()
    time.sleep(0.2)  # The other library's threads may still be spinning.
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        f()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each side")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")

    print(f"PyTorch {torch.__version__}, eager, on {torch.get_num_threads()} threads")
    print(
        f"{'':14}{'pullback':>12}{'PyTorch':>12}{'speed-up':>10}{'median gap':>12}{'whole gap':>12}"
    )
    all_agree = True
    for name in options.cases or CASES:
        run_pullback, run_torch, pairs = CASES[name]()
        median_error, norm_error = np.max([compute_relative_errors(*pair) for pair in pairs], 0)
        agrees = bool(median_error < 1e-4 and norm_error < 3e-2)
        all_agree &= agrees
        a, b = (
            1000 * measure_median_seconds(f, options.seconds) for f in (run_pullback, run_torch)
        )
        error_cells = f"{median_error:12.1e}{norm_error:12.1e}{'' if agrees else '  DISAGREE'}"
        print(f"{name:14}{a:9.2f} ms{b:9.2f} ms{b / a:9.1f}x{error_cells}", flush=True)
    sys.exit(not all_agree)


if __name__ == "__main__":
    main()
