"""NumPy reference implementations of convolutions and contractions, and checks against them.

An oracle lists the terms of its operation: which element of each operand is multiplied into which
element of the result. The value and both gradients are sums over that list. The test data are small
integers, whose sums are exact in any order, so no comparison needs a tolerance.
"""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import pullback
from pullback.core.array import as_array

SMALL_SIZES = st.sampled_from([2, 3, 1])
NEAR_VECTOR_WIDTHS = st.sampled_from([3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33])
SIZES = st.one_of(SMALL_SIZES, NEAR_VECTOR_WIDTHS)
FLOAT_DTYPES = st.sampled_from([np.float32, np.float32, np.float64])
MODES = st.sampled_from(["jit", "eager"])


def make_flat_indices(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def shrink_sizes(sizes, limit):
    """Halve the largest of `sizes` until their product is at most `limit`."""
    sizes = list(sizes)
    while np.prod([max(size, 1) for size in sizes], dtype=float) > limit:
        sizes[np.argmax(sizes)] //= 2
    return sizes


@dataclass
class Bilinear:
    """`out.flat[o] += lhs.flat[i] * rhs.flat[j]` for each column (i, j, o) of `terms`."""

    shapes: tuple
    terms: np.ndarray

    def _sum_terms(self, target, first, second):
        i, j = (self.terms[operand_index] for operand_index in range(3) if operand_index != target)
        total = np.zeros(np.prod(self.shapes[target], dtype=int), first.dtype)
        np.add.at(total, self.terms[target], first.ravel()[i] * second.ravel()[j])
        return total.reshape(self.shapes[target])

    def __call__(self, lhs, rhs):
        return self._sum_terms(2, lhs, rhs)

    def gradients(self, lhs, rhs, ct):
        return self._sum_terms(0, rhs, ct), self._sum_terms(1, lhs, ct)

    def make_data(self, dtype, seed=0, batch=()):
        """Return random arrays with the shapes of the operands and the result."""
        draw = lambda shape: np.asarray(rng.integers(-2, 3, (*batch, *shape))).astype(dtype)
        rng = np.random.default_rng(seed)
        if np.dtype(dtype).kind == "c":
            return [np.asarray(draw(shape) + 1j * draw(shape)) for shape in self.shapes]
        return [draw(shape) for shape in self.shapes]


def _stack_terms(i, j, o):
    return np.stack([x.ravel() for x in np.broadcast_arrays(i, j, o)])


def make_einsum_oracle(extents, lhs, rhs, out):
    """Return the oracle of an einsum. The labels in `lhs`, `rhs` and `out` index `extents`."""
    grid = np.indices(extents, sparse=True)
    shapes = tuple(tuple(extents[label] for label in labels) for labels in (lhs, rhs, out))
    flat_indices = [
        np.broadcast_to(make_flat_indices(shape)[tuple(grid[label] for label in labels)], extents)
        for shape, labels in zip(shapes, (lhs, rhs, out))
    ]
    return Bilinear(shapes, _stack_terms(*flat_indices))


def _dilate_and_pad(image, axis, dilation, low, high):
    """Dilate, pad and crop `image` along `axis`, filling new elements with -1."""
    image = np.moveaxis(image, axis, 0)
    length = max((len(image) - 1) * dilation + 1, 0)
    result = np.full((length + low + high, *image.shape[1:]), -1)
    for position, row in enumerate(image):
        if 0 <= low + position * dilation < len(result):
            result[low + position * dilation] = row
    return np.moveaxis(result, 0, axis)


def resolve_padding(padding, sizes, window_extents, strides):
    if not isinstance(padding, str):
        return padding
    pairs = []
    for size, window_extent, stride in zip(sizes, window_extents, strides):
        last_start = range(0, size, stride)[-1] if size else -stride
        total = 0 if padding == "VALID" else max(last_start + window_extent - size, 0)
        low = (total + (padding == "SAME_LOWER")) // 2
        pairs.append((low, total - low))
    return pairs


def make_convolution_oracle(
    lhs_shape, rhs_shape, window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers,
    feature_group_count=1, batch_group_count=1,
):  # fmt: skip
    """Return the oracle of `conv_general_dilated`. `dimension_numbers` is three strings."""
    lhs, rhs, out = dimension_numbers
    spatial = "".join(letter for letter in rhs if letter not in "OI")
    image = np.einsum(f"{lhs}->NC{spatial}", make_flat_indices(lhs_shape))
    kernel = np.einsum(f"{rhs}->OI{spatial}", make_flat_indices(rhs_shape))
    window_extents = [
        (taps - 1) * kernel_dilation + 1
        for taps, kernel_dilation in zip(kernel.shape[2:], rhs_dilation)
    ]
    padding = resolve_padding(padding, image.shape[2:], window_extents, window_strides)
    for axis, (dilation, (low, high)) in enumerate(zip(lhs_dilation, padding), 2):
        image = _dilate_and_pad(image, axis, dilation, low, high)
    window_starts = [
        np.arange(0, size - window_extent + 1, stride)
        for size, window_extent, stride in zip(image.shape[2:], window_extents, window_strides)
    ]
    sizes = dict(
        zip(spatial, map(len, window_starts)), N=len(image) // batch_group_count, C=len(kernel)
    )
    out_shape = tuple(sizes[letter] for letter in out)
    result = np.einsum(f"{out}->NC{spatial}", make_flat_indices(out_shape))

    count = feature_group_count * batch_group_count
    images = np.split(image, count, axis=0 if batch_group_count > 1 else 1)
    terms = []
    for x, k, y in zip(images, np.split(kernel, count), np.split(result, count, axis=1)):
        for tap in np.ndindex(k.shape[2:]):
            window_indices = np.ix_(
                *[
                    c + t * kernel_dilation
                    for c, t, kernel_dilation in zip(window_starts, tap, rhs_dilation)
                ]
            )
            weights = k[:, :, *tap].reshape(k.shape[:2] + (1,) * len(spatial))
            terms.append(_stack_terms(x[:, :, *window_indices][:, None], weights, y[:, :, None]))
    terms = np.concatenate(terms, axis=1)
    return Bilinear((tuple(lhs_shape), tuple(rhs_shape), out_shape), terms[:, terms[0] >= 0])


def assert_outputs_equal(mode, f, args, expected):
    results = (pullback.jit(f) if mode == "jit" else f)(*map(as_array, args))
    for actual, expected_array in zip(results, expected, strict=True):
        assert_array_equal(np.asarray(actual), expected_array, strict=True)


def check_value(f, oracle, dtype, mode):
    x, k, _ = oracle.make_data(dtype)
    assert_outputs_equal(mode, lambda x, k: [f(x, k)], (x, k), [oracle(x, k)])


def _make_gradient_function(f):
    return lambda x, k, ct: pullback.vjp(f, x, k)[1](ct)


def check_gradients(f, oracle, dtype, mode):
    args = oracle.make_data(dtype)
    assert_outputs_equal(mode, _make_gradient_function(f), args, oracle.gradients(*args))


def check_jvp(f, oracle, dtype, mode):
    (x, k, _), (dx, dk, _) = oracle.make_data(dtype), oracle.make_data(dtype, seed=1)
    compute_jvp = lambda x, k, dx, dk: pullback.jvp(f, (x, k), (dx, dk))
    assert_outputs_equal(
        mode, compute_jvp, (x, k, dx, dk), [oracle(x, k), oracle(dx, k) + oracle(x, dk)]
    )


def check_second_derivatives(f, oracle, dtype, mode):
    """Check the VJP of the gradients, with cotangents `dx` and `dk`, in `x`, `k` and `ct`."""
    (x, k, ct), (dx, dk, _) = oracle.make_data(dtype), oracle.make_data(dtype, seed=1)
    compute_second_derivatives = lambda x, k, ct, dx, dk: pullback.vjp(
        _make_gradient_function(f), x, k, ct
    )[1]((dx, dk))
    expected = *oracle.gradients(dx, dk, ct), oracle(dx, k) + oracle(x, dk)
    assert_outputs_equal(mode, compute_second_derivatives, (x, k, ct, dx, dk), expected)


@st.composite
def vmap_configs(draw):
    """Draw a batch size and, per operand, None or an integer that selects its mapped axis."""
    mapped = draw(st.sampled_from([(True, False), (False, True), (True, True)]))
    size = draw(st.sampled_from([2, 1, 3, 5, 16, 17]))
    return size, [draw(st.integers(0, 5)) if is_mapped else None for is_mapped in mapped]


def check_vmap(f, oracle, dtype, mode, mapping):
    """Check the value and gradients of each batch element under `vmap`."""
    size, axis_seeds = mapping
    *stacks, cts = oracle.make_data(dtype, batch=(size,))
    axes = [
        None if axis_seed is None else axis_seed % stack.ndim
        for axis_seed, stack in zip(axis_seeds, stacks)
    ]
    args = [s[0] if axis is None else np.moveaxis(s, 0, axis) for s, axis in zip(stacks, axes)]
    examples = []
    for n, ct in enumerate(cts):
        x, k = (stack[0 if axis is None else n] for stack, axis in zip(stacks, axes))
        examples.append((oracle(x, k), *oracle.gradients(x, k, ct)))
    batched = pullback.vmap(
        lambda x, k, ct: (f(x, k), *_make_gradient_function(f)(x, k, ct)), (*axes, 0)
    )
    assert_outputs_equal(mode, batched, (*args, cts), map(np.stack, zip(*examples)))
