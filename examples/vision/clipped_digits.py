"""The CNN of digits.py, trained with each example's gradient clipped to a norm of 1.

This is the costly step of DP-SGD. It adds no noise, so by itself it gives no privacy.

python examples/vision/clipped_digits.py [--epochs 12]
"""

import digits

import pullback as pb
import pullback.numpy as jnp

MAX_GRADIENT_NORM = 1.0


def example_loss(model, image, label):
    value = digits.loss(model, image[None], label[None])
    return value, value


def compute_clipped_gradients(model, images, labels):
    example_grads, values = pb.per_example_grad(example_loss, has_aux=True)(model, images, labels)
    # Each has the examples along axis 0.
    grads = [v.value for v in example_grads.trainable_variables]
    squared_norms = sum((g * g).sum(tuple(range(1, g.ndim))) for g in grads)
    scales = (
        MAX_GRADIENT_NORM / jnp.maximum(jnp.sqrt(squared_norms), MAX_GRADIENT_NORM) / len(images)
    )
    return values.mean(), [jnp.tensordot(scales, g, 1) for g in grads]


if __name__ == "__main__":
    digits.main(compute_clipped_gradients, __doc__)
