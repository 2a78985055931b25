"""Making, rearranging, slicing and indexing arrays with lax."""

import numpy as np

from pullback.lax import GatherDimensionNumbers, ScatterDimensionNumbers
from table.case import booleans, case, floats, integers

V, X, T, EMPTY = floats(7), floats(5, 6), floats(2, 3, 4), floats(0, 3)
int32s = lambda *positions: np.int32(positions)


def bind_dimension_numbers(numbers_class, dimension_numbers, position):
    """Return a wrapper that inserts dimension numbers of the called library's `numbers_class`."""

    def call(f, *args, **kwargs):
        import jax

        cls = (
            getattr(jax.lax, numbers_class.__name__)
            if f.__module__.startswith("jax")
            else numbers_class
        )
        return f(*args[:position], cls(*dimension_numbers), *args[position:], **kwargs)

    return call


def gather_case(x, indices, dimension_numbers, sizes, **options):
    through = bind_dimension_numbers(GatherDimensionNumbers, dimension_numbers, 2)
    return case("lax.gather", x, indices, sizes, through=through, **options)


def scatter_case(name, x, indices, updates, dimension_numbers, **options):
    through = bind_dimension_numbers(ScatterDimensionNumbers, dimension_numbers, 3)
    return case(f"lax.{name}", x, indices, updates, through=through, **options)


ROW_DIMS = (1,), (0,), (0,)
WINDOWS = (0, 2), (), (1, 0)
BATCHED = (0,), (), (2,), (0, 1), (1, 0)
OUT_OF_BOUNDS = int32s([2, 1], [-1, 0], [3, 3], [5, 0], [2, 1])

CASES = [
    case("lax.full", (2, 3), floats(), oracle=np.full),
    case("lax.full", (0, 3), 2, np.float16, oracle=np.full),
    case("lax.full_like", X, 3, oracle=np.full_like),
    case("lax.full_like", X, 3, np.int8, (2,)),
    case("lax.empty", (2, 3), np.int32, oracle=np.zeros),
    case("lax.iota", np.float32, 19),
    case("lax.broadcasted_iota", np.int8, (2, 3, 4), 1),
    case("lax.shape_as_value", (2, 3), oracle=np.array),
    case("lax.reshape", T, (4, 6), (2, 0, 1)),
    case("lax.reshape", EMPTY, (3, 0, 2), oracle=np.reshape),
    case("lax.collapse", T, -2),
    case("lax.collapse", T, 1, 1),
    case("lax.expand_dims", X, (0, -1), oracle=np.expand_dims),
    case("lax.squeeze", floats(1, 3, 1), (-1,), oracle=np.squeeze),
    case("lax.transpose", T, (2, 0, 1), oracle=np.transpose),
    case("lax.rev", T, (0, 2), oracle=np.flip),
    case("lax.rev", EMPTY, (0, 1), oracle=np.flip),
    case("lax.broadcast", V, (2, 3)),
    case("lax.broadcast_to_rank", V, 3),
    case("lax.broadcast_like", floats(3, 1), T),
    case("lax.broadcast_in_dim", floats(2, 1, 3), (3, 4, 5, 2), (3, 2, 0)),
    case("lax.tile", X, (2, 3), oracle=np.tile),
    case("lax.tile", X, (0, 1), oracle=np.tile),
    case("lax.concatenate", [X, floats(5, 0), floats(5, 2)], 1, oracle=np.concatenate),
    case("lax.stack", [X, 2 * X], -1, oracle=np.stack),
    case("lax.unstack", T, 1),
    case("lax.split", X, (1, 0, 5), 1),
    case("lax.pad", X, floats(), [(1, 2, 0), (0, 1, 2)]),
    case("lax.pad", X, 0.0, [(-1, -2, 1), (-4, 3, 2)]),
    case("lax.pad", V, -np.inf, [(-9, 4, 0)], smooth=False),
    case("lax.pad", V, 1.0, [(3, -8, 0)]),
    case("lax.pad", EMPTY, 1.0, [(1, 1, 3), (0, 0, 0)]),
    case("lax.pad", booleans(3), True, [(1, 1, 1)]),
    case("lax.slice", X, (1, 0), (4, 6), (1, 4)),
    case("lax.slice", X, (5, 2), (5, 3)),
    case("lax.slice_in_dim", X, -5, None, 2, axis=-1),
    case("lax.index_in_dim", X, -1, 1, keepdims=False),
    case("lax.dynamic_slice", X, int32s(1, -4), (3, 2)),
    case("lax.dynamic_slice", X, np.uint8([0, 3]), (2, 3)),
    case("lax.dynamic_slice", floats(300), (np.array(-100, np.int8),), (2,), like_jax=False,
        oracle=lambda x, *_: x[200:202]),
    case("lax.dynamic_slice", X, int32s(5, 0), (0, 6)),
    case("lax.dynamic_slice_in_dim", X, np.array(2, np.int32), 3, -1),
    case("lax.dynamic_index_in_dim", X, np.array(-1, np.int32), keepdims=False),
    case("lax.dynamic_update_slice", X, floats(2, 3), int32s(-3, 1)),
    case("lax.dynamic_update_slice", X, floats(2, 3), (0, 0)),
    case("lax.block_slice", X, (2, 3), int32s(1, 2)),
    case("lax.block_update", X, floats(2, 3), int32s(1, 2)),
    case("lax.dynamic_update_slice", X, 2 * X, (0, 0)),
    case("lax.dynamic_update_slice_in_dim", X, floats(5, 2), np.array(4, np.int32), 1),
    case("lax.dynamic_update_index_in_dim", X, floats(6), np.array(4, np.int32), 0),
    case("lax.index_take", T, [int32s(0, 5, -1), int32s(1, 1, 0)], [0, 2]),
    gather_case(X, int32s([4], [0], [4]), ROW_DIMS, (1, 6)),
    gather_case(X, integers(0, 1), ROW_DIMS, (1, 6)),
    gather_case(X, integers(3, 0), ((1, 2), (), ()), (2, 3)),
    gather_case(X, OUT_OF_BOUNDS, WINDOWS, (2, 3), mode="clip"),
    gather_case(X, OUT_OF_BOUNDS, WINDOWS, (2, 3), mode="fill", fill_value=7),
    gather_case(X, OUT_OF_BOUNDS, WINDOWS, (2, 3), mode="fill", smooth=False),
    gather_case(integers(5, 6), OUT_OF_BOUNDS, WINDOWS, (2, 3), mode="fill"),
    gather_case(T, integers(3, 2, 5, 1, low=0, high=3), BATCHED, (1, 1, 2)),
    *[
        scatter_case(f"scatter_{op}", X, OUT_OF_BOUNDS, floats(2, 5, 3), WINDOWS, mode=mode)
        for op, mode in [("add", "clip"), ("sub", "drop"), ("mul", "drop"), ("min", "clip"),
                         ("max", "drop")]
    ],
    scatter_case("scatter", X, int32s([4], [0]), floats(2, 6), ROW_DIMS),
    scatter_case("scatter", X, integers(0, 1), floats(0, 6), ROW_DIMS),
    scatter_case("scatter_add", X, integers(3, 0), floats(3, 2, 3), ((1, 2), (), ())),
    scatter_case("scatter_add", T, integers(3, 2, 5, 1, low=0, high=3), floats(2, 3, 2, 5),
                 BATCHED),
    scatter_case("scatter_apply", V, int32s([2], [5], [2]), lambda x: x * x, ((), (0,), (0,)),
            update_shape=(3,), smooth=False),
    scatter_case("scatter_apply", V, int32s([1], [0], [99], [1]), lambda x: x * x, ((1,), (), (0,)),
            update_shape=(4, 2), mode="drop"),
    scatter_case("scatter_apply", V, int32s(2), lambda x: x * x, ((), (0,), (0,))),
    case("lax.optimization_barrier", (X, {"n": integers(2)})),
    case("lax.stage", V),
]  # fmt: skip
TESTED_ELSEWHERE = {
    f"lax.{name}": "test_lax.py"
    for name in ("after_all", "broadcast_shapes", "composite", "create_token", "dce_sink",
                 "with_sharding_constraint")
}  # fmt: skip
