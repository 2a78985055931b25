"""A CNN with grouped and depthwise convolutions, trained on scikit-learn's handwritten digits.

python examples/vision/digits.py [--epochs 12] [--save digits.safetensors]
"""

import argparse
import time

import numpy as np
from rich.progress import track
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import pullback as pb
from pullback import layers, nn, optimizers

BATCH_SIZE, LEARNING_RATE = 64, 4e-3


def load_data():
    """Training images, test images, and the labels of each. An image is [8, 8, 1], from 0 to 1."""
    digits = load_digits()
    images, labels = digits.images[..., None].astype("float32") / 16, digits.target.astype("int32")
    return train_test_split(images, labels, test_size=0.25, stratify=labels, random_state=0)


def make_model():
    layers.set_random_seed(0)
    conv_options = {"padding": "same", "activation": "relu", "kernel_initializer": "he_normal"}
    return layers.Sequential([
        layers.Conv2D(32, 3, input_shape=(8, 8, 1), **conv_options),
        layers.Conv2D(64, 3, groups=4, **conv_options),
        layers.MaxPooling2D(),
        layers.DepthwiseConv2D(3, padding="same", activation="relu"),
        layers.Conv2D(64, 1, **conv_options),
        layers.Flatten(),
        layers.Dense(10),
    ])  # fmt: skip


def loss(model, images, labels):
    return -(nn.log_softmax(model(images)) * nn.one_hot(labels, 10)).sum(-1).mean()


def compute_gradients(model, images, labels):
    """Return the mean loss, and its gradients with respect to the trainable variables."""
    with pb.GradientTape() as tape:
        value = loss(model, images, labels)
    return value, tape.gradient(value, model.trainable_variables)


def make_step(model, gradient_function):
    optimizer = optimizers.Adam(LEARNING_RATE)

    @pb.jit
    def step(images, labels):
        value, grads = gradient_function(model, images, labels)
        optimizer.apply(grads, model.trainable_variables)
        return value

    return step


def make_batch_indices(example_count, epochs):
    """Return the example indices of each batch. All batches are full, so the step compiles once."""
    shuffle = np.random.default_rng(0).permutation
    usable_count = example_count - example_count % BATCH_SIZE
    return np.concatenate(
        [shuffle(example_count)[:usable_count].reshape(-1, BATCH_SIZE) for _ in range(epochs)]
    )


def main(gradient_function, description):
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--save", metavar="FILE", help="where to write the trained weights")
    options = parser.parse_args()
    if options.epochs < 1:
        parser.error("--epochs must be 1 or more")

    images, test_images, labels, test_labels = load_data()
    model = make_model()
    step, start = make_step(model, gradient_function), time.perf_counter()
    for indices in track(make_batch_indices(len(images), options.epochs), "Training"):
        value = step(images[indices], labels[indices])
    print(f"{time.perf_counter() - start:.1f} s, compiling included; last loss {value:.4f}")
    accuracy = (pb.jit(model)(test_images).argmax(-1) == test_labels).mean()
    print(f"test accuracy: {accuracy:.1%} of {len(test_labels)} images")
    if options.save:
        pb.save(options.save, model)


if __name__ == "__main__":
    main(compute_gradients, __doc__)
