"""Convolution and pooling with PyTorch's semantics. The oracles are naive loops."""

import itertools
import math

import numpy as np

from table.case import SPECIAL, case, floats, integers


def broadcast_option(value, spatial_rank):
    return np.broadcast_to(value, spatial_rank)


def conv(x, w, bias=None, stride=1, padding=0, dilation=1, groups=1):
    if x.ndim < w.ndim:
        return conv(x[None], w, bias, stride, padding, dilation, groups)[0]
    spatial_rank = w.ndim - 2
    stride, dilations = (
        broadcast_option(stride, spatial_rank),
        broadcast_option(dilation, spatial_rank),
    )
    window_span = dilations * (np.array(w.shape[2:], int) - 1)
    total = (
        window_span
        if padding == "same"
        else 2 * broadcast_option(0 if padding == "valid" else padding, spatial_rank)
    )
    x = np.pad(x, [(0, 0), (0, 0), *zip(total // 2, total - total // 2)])
    y = np.zeros((len(x), len(w), *(np.array(x.shape[2:], int) - window_span - 1) // stride + 1))
    for o, c, *tap in np.ndindex(w.shape):
        channel = o // (len(w) // groups) * w.shape[1] + c
        for at in np.ndindex(y.shape[2:]):
            y[:, o, *at] += w[o, c, *tap] * x[:, channel, *(at * stride + tap * dilations)]
    return y if bias is None else y + bias.reshape(-1, *[1] * spatial_rank)


def conv_transpose(x, w, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    spatial_rank = w.ndim - 2
    stride, dilations, crop = (
        broadcast_option(value, spatial_rank) for value in (stride, dilation, padding)
    )
    full_shape = (np.array(x.shape[2:]) - 1) * stride + dilations * (np.array(w.shape[2:]) - 1) + 1
    y = np.zeros((len(x), w.shape[1] * groups, *(full_shape + output_padding)))
    for c, o, *tap in np.ndindex(w.shape):
        channel = c // (len(w) // groups) * w.shape[1] + o
        for at in np.ndindex(x.shape[2:]):
            y[:, channel, *(at * stride + tap * dilations)] += w[c, o, *tap] * x[:, c, *at]
    y = y[..., *[slice(p, n - p) for p, n in zip(crop, y.shape[2:])]]
    return y if bias is None else y + bias.reshape(-1, *[1] * spatial_rank)


def list_windows(size, taps, stride, pad, dilation, ceil_mode):
    """Return the input indices of each window along one axis."""
    window_count = (math.ceil if ceil_mode else math.floor)(
        (size + 2 * pad - dilation * (taps - 1) - 1) / stride
    )
    starts = [i * stride - pad for i in range(window_count + 1) if i * stride - pad < size]
    return [range(start, start + dilation * taps, dilation) for start in starts]


def pool(reduce, x, taps, stride, padding, dilation, ceil_mode):
    spatial_rank = len(taps) if isinstance(taps, tuple) else x.ndim - 2
    sizes = x.shape[-spatial_rank:]
    geometry = [
        broadcast_option(g, spatial_rank) for g in (taps, stride or taps, padding, dilation)
    ]
    axes = [list_windows(*axis_geometry, ceil_mode) for axis_geometry in zip(sizes, *geometry)]
    results = []
    for window in itertools.product(*axes):
        indices = np.array(list(itertools.product(*window)))
        valid_indices = indices[((indices >= 0) & (indices < sizes)).all(1)]
        padded_count = (indices < sizes + geometry[2]).all(1).sum()
        results.append(
            reduce(
                x[..., *valid_indices.T], np.ravel_multi_index(valid_indices.T, sizes), padded_count
            )
        )
    return np.stack(results, -1).reshape(*x.shape[:-spatial_rank], *map(len, axes))


def max_pool(x, taps, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False):
    geometry = x, taps, stride, padding, dilation, ceil_mode
    maxima = pool(lambda values, *_: values.max(-1), *geometry)
    indices = pool(lambda values, flat_indices, _: flat_indices[values.argmax(-1)], *geometry)
    return (maxima, indices) if return_indices else maxima


def avg_pool(x, taps, stride=None, padding=0, ceil_mode=False, count_include_pad=True,
             divisor_override=None):  # fmt: skip
    def mean(values, flat_indices, padded_count):
        return values.sum(-1) / (
            divisor_override or (padded_count if count_include_pad else len(flat_indices))
        )

    return pool(mean, x, taps, stride, padding, 1, ceil_mode)


def nn_case(oracle, *args, **kwargs):
    return case(f"nn.{oracle.__name__}", *args, oracle=oracle, like_jax=False, **kwargs)


CASES = [
    nn_case(conv, floats(2, 4, 9), floats(6, 2, 3), floats(6), 2, 1, 2, 2),
    nn_case(conv, floats(3, 5, 4), floats(3, 1, 2, 4), padding="same", dilation=(3, 1), groups=3),
    nn_case(conv, floats(1, 1, 3, 4, 3), floats(2, 1, 2, 2, 1), stride=(1, 2, 1), padding="valid"),
    nn_case(conv, floats(0, 2, 5), floats(3, 2, 2), floats(3)),
    nn_case(conv_transpose, floats(2, 4, 5), floats(4, 3, 3), floats(6), 2, 1, 1, 2),
    nn_case(conv_transpose, floats(1, 2, 3, 4), floats(2, 1, 2, 3), None, (3, 1), (2, 0), 1, 1, 2),
    nn_case(max_pool, floats(2, 3, 7, 6), 3, 2, 1),
    nn_case(max_pool, floats(3, 7, 6), (2, 3), dilation=(2, 1), ceil_mode=True),
    nn_case(max_pool, floats(1, 1, 5), 2, padding=1, ceil_mode=True),
    nn_case(max_pool, integers(2, 2, 5, 6, low=0, high=3), 3, 2, 1, return_indices=True),
    nn_case(max_pool, floats(1, 2, 6), 3, 2, 1, ceil_mode=True, return_indices=True),
    nn_case(max_pool, SPECIAL[None, None], 2, 1, 1, smooth=False),
    nn_case(max_pool, floats(0, 2, 4), 2),
    nn_case(avg_pool, floats(2, 2, 4, 5, 4), 2),
    nn_case(avg_pool, floats(2, 2, 6, 5), 3, 2, 1, ceil_mode=True),
    nn_case(avg_pool, floats(2, 6, 5), (3, 2), 2, 1, ceil_mode=True, count_include_pad=False),
    nn_case(avg_pool, floats(1, 2, 7), 3, padding=1, divisor_override=5),
    nn_case(avg_pool, SPECIAL[None, None], 2, 1, smooth=False),
]
