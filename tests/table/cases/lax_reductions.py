"""lax's reductions, windows, products and convolutions."""

import jax
import numpy as np

import pullback.lax
from table.case import SPECIAL, booleans, case, floats, integers

X, T, EMPTY = floats(5, 9), floats(2, 3, 4), floats(0, 3)
IMAGE, KERNEL = floats(2, 3, 5, 6), floats(4, 3, 2, 3)
NHWC = "NHWC", "HWIO", "NHWC"
LOGS = np.float32([-np.inf, -np.inf, 1, 200, -200, np.inf, np.inf, 2, np.nan])


def get_lax_module(f):
    return jax.lax if f.__module__.startswith("jax") else pullback.lax


def bind_reducer(name):
    """Return a wrapper that calls a reduction with the function `name` of the same library."""
    return lambda f, x, init, *args: f(x, init, getattr(get_lax_module(f), name), *args)


def select_max_pair(a, b):
    is_greater = a[0] > b[0]
    return a[0] * is_greater + b[0] * ~is_greater, a[1] * is_greater + b[1] * ~is_greater


def bind_ragged_dims(*dimension_numbers):
    return lambda f, *args: f(
        *args, get_lax_module(f).RaggedDotDimensionNumbers(*dimension_numbers)
    )


def shape_case(name, *args):
    return case(f"lax.{name}", *args, traceable=False, like_jax=False)


CASES = [
    case("lax.reduce_sum", T, (2, 0), oracle=np.sum),
    case("lax.reduce_prod", T, (1,), oracle=np.prod),
    case("lax.reduce_max", T, (0, 1, 2), oracle=np.max),
    case("lax.reduce_max", EMPTY, (0,), smooth=False),
    case("lax.reduce_min", SPECIAL, (0,), oracle=np.min, smooth=False),
    case("lax.reduce_and", booleans(2, 9), (0,), oracle=np.all),
    case("lax.reduce_or", integers(2, 9), (0,), oracle=np.bitwise_or.reduce),
    case("lax.reduce_xor", integers(2, 9), (1,), oracle=np.bitwise_xor.reduce),
    case("lax.argmax", X, 1, np.int32),
    case("lax.argmin", SPECIAL, 0, np.uint8, smooth=False),
    case("lax.cumsum", X, 1, oracle=np.cumsum),
    case("lax.cumsum", EMPTY, 0, oracle=np.cumsum),
    case("lax.cumprod", X, 0, True),
    case("lax.cummax", X, 1, oracle=np.maximum.accumulate),
    case("lax.cummin", integers(19), reverse=True),
    case("lax.cumlogsumexp", X, 1, True),
    case("lax.cumlogsumexp", np.zeros(4, np.float32), oracle=np.logaddexp.accumulate),
    case("lax.cumlogsumexp", LOGS, oracle=np.logaddexp.accumulate, smooth=False),
    case("lax.cumlogsumexp", EMPTY, oracle=np.logaddexp.accumulate),
    case("lax.reduce", T, floats(), (0, 2), through=bind_reducer("add")),
    case("lax.reduce", T, 0.0, lambda a, b: a + b + a * b, (2, 1)),
    case("lax.reduce", EMPTY, 1.0, lambda a, b: a * b, (0,)),
    case("lax.reduce", (X, integers(5, 9)), (-9.0, 0), select_max_pair, (1,)),
    case("lax.reduce_window", IMAGE, -np.inf, (1, 1, 2, 2), (1, 1, 2, 2),
         through=bind_reducer("max")),
    case("lax.reduce_window", X, np.inf, (3, 3), (2, 1), "SAME", through=bind_reducer("min")),
    case("lax.reduce_window", X, floats(), (2, 7), (1, 2), [(1, -1), (3, 2)], (2, 1), (3, 1),
        through=bind_reducer("add")),
    case("lax.reduce_window", SPECIAL, -np.inf, (2,), through=bind_reducer("max"), smooth=False),
    case("lax.reduce_window", booleans(9), False, (3,), through=bind_reducer("bitwise_or")),
    case("lax.reduce_window", X, 0.0, (6, 2), through=bind_reducer("add")),
    case("lax.reduce_window", (X, integers(5, 9)), (-9.0, 0), select_max_pair, (2, 3), (2, 2),
         "SAME"),
    case("lax.dot", X, floats(9)),
    case("lax.dot", EMPTY.T, EMPTY, oracle=np.dot),
    case("lax.dot", X, X, dimension_numbers=(((0,), (0,)), ((), ())), precision="highest"),
    case("lax.dot_general", T, floats(4, 5, 2), (((2,), (0,)), ((0,), (2,)))),
    case("lax.dot_general", *[integers(9, dtype=np.int8)] * 2, (((0,), (0,)), ((), ())),
        preferred_element_type=np.int32),
    case("lax.batch_matmul", T, floats(2, 4, 5), oracle=np.matmul),
    case("lax.ragged_dot", X, floats(3, 9, 2), np.int32([1, 0, 3])),
    case("lax.ragged_dot_general", T, floats(2, 4, 5), np.int32([[1, 2], [4, 0]]),
        through=bind_ragged_dims((([2], [1]), ([0], [0])), [2], [])),
    case("lax.ragged_dot_general", T, floats(2, 2, 4, 5), np.int32([[1, 2], [2, 0]]),
        through=bind_ragged_dims((([2], [2]), ([0], [1])), [1], [0])),
    case("lax.ragged_dot_general", T, floats(2, 4, 5), np.int32([1, 1]),
        through=bind_ragged_dims((([2], [1]), ([0], [0])), [0], [])),
    case("lax.scaled_dot", T, floats(2, 4, 5), lhs_scale=floats(2, 3, 2), rhs_scale=floats(2, 2, 5),
        smooth=False),
    case("lax.conv_general_dilated", floats(2, 5, 6, 4), floats(2, 3, 2, 6), (2, 1),
        [(1, 2), (-1, 2)], (1, 2), (2, 1), NHWC, 2),
    case("lax.conv_general_dilated", *[integers(2, 2, 5, dtype=np.int8)] * 2, (1,), "SAME",
        preferred_element_type=np.int32),
    case("lax.conv", IMAGE, KERNEL, (2, 1), "SAME"),
    case("lax.conv_with_general_padding", floats(1, 2, 5), floats(3, 2, 2), (1,), [(1, 0)], (2,),
        (3,)),
    case("lax.conv_transpose", floats(1, 3, 4, 2), floats(4, 2, 2, 3), (2, 3), "SAME"),
    case("lax.conv_transpose", floats(1, 4, 2), floats(2, 3, 2), (4,), "VALID", (2,),
        transpose_kernel=True),
    case("lax.conv_transpose", floats(1, 4, 2), floats(3, 2, 2), (2,), [(1, 3)],
        use_consistent_padding=True),
    case("lax.conv_general_dilated_patches", IMAGE, (2, 3), (2, 1), "SAME"),
    case("lax.conv_general_dilated_patches", IMAGE, (2, 2), (1, 2), [(1, 0), (-1, 2)], (2, 1),
        (1, 2), ("NHWC", "OIWH", "CNHW")),
    case("lax.conv_general_dilated_local", floats(2, 4, 5, 3), floats(3, 2, 18, 4), (1, 2), "VALID",
        (2, 3), dimension_numbers=NHWC),
    shape_case("padtype_to_pads", (7, 8), (4, 3), (2, 2), "SAME_LOWER"),
    shape_case("conv_dimension_numbers", (1, 2, 3, 4), (1, 2, 3, 4), ("NHWC", "WOIH", "CWHN")),
    shape_case("conv_general_permutations", NHWC),
    shape_case("conv_shape_tuple", (4, 3, 8), (6, 3, 3), (2,), [(1, 1)], 2),
    shape_case("conv_general_shape_tuple", (2, 9, 8, 3), (3, 2, 3, 4), (2, 3), "SAME", NHWC),
    shape_case("conv_transpose_shape_tuple", (2, 9, 8, 3), (3, 2, 3, 4), (2, 3), "VALID", NHWC),
    shape_case("reduce_window_shape_tuple", (8,), (3,), (2,), [(1, 1)], (2,), (2,)),
]  # fmt: skip
