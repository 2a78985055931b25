"""Ill-conditioned inputs. Axes with the same label are correlated, so that their sums cancel."""

import numpy as np

_EXPONENTS = [-25, -24, -20, -18, -15, -10, 10, 15, 18, 19, 20, 25]


def _choose_label(rng, inputs):
    """An axis label. Those that several inputs share are the likeliest to be summed over."""
    labels = "".join(x.labels for x in inputs)
    return rng.choice([label for label in labels for _ in range(labels.count(label))])


def _get_views(inputs, arrays, label):
    """Of each array with an axis called `label`, a writable view that has this axis first."""
    pairs = zip(inputs, arrays)
    return [np.moveaxis(array, x.labels.index(label), 0) for x, array in pairs if label in x.labels]


def add_common_offset(rng, inputs, arrays):
    """One factor of a contraction has a large offset, and the others sum to 0."""
    views = _get_views(inputs, arrays, _choose_label(rng, inputs))
    views.pop(rng.integers(len(views)))[...] += 10 ** rng.uniform(2, 6)
    for view in views:
        view -= view.mean(0)


def _duplicate_slices(rng, inputs, arrays):
    """Make each odd slice nearly equal to the preceding one, and return the odd slices."""
    distance = rng.choice([0, 1e-6, 1e-5, 1e-4, 1e-4, 1e-3, 1e-2])
    odd_slices = []
    for view in _get_views(inputs, arrays, _choose_label(rng, inputs)):
        odd = view[1::2]
        odd[...] = view[:-1:2] * (1 + distance * rng.normal(size=odd.shape))
        odd_slices.append(odd)
    return odd_slices


def make_near_equal_pairs(rng, inputs, arrays):
    _duplicate_slices(rng, inputs, arrays)


def make_cancelling_factors(rng, inputs, arrays):
    odd_slices = _duplicate_slices(rng, inputs, arrays)
    odd_slices[rng.integers(len(odd_slices))][...] *= -1


def make_nonnegative(rng, inputs, arrays):
    for array in arrays:
        array[...] = abs(array) ** rng.choice([1, 1, 8])


def _draw_per_slice(rng, array, draw):
    """`draw(shape)`, for a shape that varies along a random subset of the axes of `array`."""
    return draw([size if rng.random() < 0.5 else 1 for size in array.shape])


def mask_elements(rng, inputs, arrays):
    for array in arrays:
        if rng.random() < 0.7:
            density = rng.choice([0.1, 0.5, 0.8])
            mask = _draw_per_slice(rng, array, rng.random) < density
            array[...] = np.where(mask, array, 0) if mask.any() else array


def scale_arrays(rng, inputs, arrays):
    """Extreme magnitudes, of which some are reciprocal, so that products stay in range."""
    exponent = rng.choice(_EXPONENTS)
    exponents = [exponent, rng.choice([-exponent, -exponent, exponent, rng.choice(_EXPONENTS)])]
    for index, exponent in zip(rng.permutation(len(arrays)), exponents):
        arrays[index] *= 10.0**exponent


def scale_to_underflow(rng, inputs, arrays):
    """One array has subnormal squares, and another amplifies their rounding errors."""
    exponents = [rng.uniform(-24, -21), rng.uniform(0, 3)]
    for index, exponent in zip(rng.permutation(len(arrays)), exponents):
        arrays[index] *= 10**exponent


def scale_slices(rng, inputs, arrays):
    """Magnitudes that vary along one axis, in opposite directions in its first two arrays."""
    views = _get_views(inputs, arrays, _choose_label(rng, inputs))
    exponents = rng.choice([4, 9, 25]) * rng.uniform(-1, 1, len(views[0]))
    exponents *= rng.random(exponents.shape) < rng.choice([0.1, 1])
    for sign, index in zip((1, -1), rng.permutation(len(views))):
        views[index].T[...] *= 10 ** (sign * exponents)


def insert_nonfinite(rng, inputs, arrays):
    array = arrays[rng.integers(len(arrays))]
    array.flat[rng.integers(array.size)] = rng.choice([np.inf, np.inf, -np.inf, np.nan])


DATASET_TRANSFORMS = [
    [],
    [add_common_offset],
    [add_common_offset],
    [make_near_equal_pairs],
    [make_cancelling_factors],
    [make_cancelling_factors],
    [make_cancelling_factors, scale_arrays],
    [mask_elements, scale_slices],
    [make_nonnegative, mask_elements],
    [scale_arrays],
    [scale_arrays],
    [scale_slices],
    [insert_nonfinite],
    [make_nonnegative, mask_elements, insert_nonfinite],
    [scale_to_underflow],
]
"""Sequences of functions that modify normally distributed arrays in place."""


def generate_dataset(rng, inputs, transform):
    """A float32 array for each of `inputs`."""
    originals = [x.scale * rng.normal(size=x.shape) for x in inputs]
    arrays = [array.copy() for array in originals]
    for modify in transform:
        modify(rng, inputs, arrays)
    if rng.random() < 0.25:  # A guard must also detect one ill-conditioned example in a batch.
        pairs = list(zip(_get_views(inputs, arrays, "b"), _get_views(inputs, originals, "b")))
        for view, original in pairs:
            view[:-1] = original[:-1]
    return [array.astype(np.float32) for array in arrays]
