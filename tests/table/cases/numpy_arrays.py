"""Creating, rearranging, joining and padding arrays."""

import numpy as np

from table.case import SPECIAL, booleans, case, floats, integers

V, X, T, EMPTY = floats(4), floats(2, 3), floats(2, 3, 4), floats(0, 3)
INDEX = integers(2, 2, low=-3, high=3)


def np_case(name, *args, **kwargs):
    return case(f"numpy.{name}", *args, **kwargs)


def make_out_of_place(function):
    """Wrap NumPy's in-place `function` so that it updates and returns a copy."""

    def oracle(x, *args, inplace, **kwargs):
        function(x := x.copy(), *args, **kwargs)
        return x

    return oracle


def constant_line(line, widths, axis, options):
    return line + options["step"]


CASES = [
    np_case("array", [[V[0, ...], 1], (2.5, V[1, ...])]),
    np_case("array", [X, integers(2, 3)], ndmin=4),
    np_case("array", [[], []]),
    np_case("asarray", range(3), np.float16),
    np_case("asarray", [True, 2]),
    np_case("astype", X * 4, np.int8),
    np_case("astype", SPECIAL, bool),
    np_case("copy", X),
    np_case("zeros", (2, 0), bool),
    np_case("ones", 3),
    np_case("empty", (2, 3), oracle=np.zeros),
    np_case("full", (2, 4), V),
    np_case("full", (), 2.5, np.int32),
    np_case("zeros_like", X, np.int8),
    np_case("ones_like", X, shape=(1, 2)),
    np_case("empty_like", X, oracle=np.zeros_like),
    np_case("full_like", INDEX, V[0, ...] + 5, smooth=False),
    np_case("frombuffer", b"\1\2\3\4", np.uint8, 2, 1, traceable=False),
    np_case("fromstring", "1 2.5", sep=" ", traceable=False),
    np_case("fromiter", range(5), np.int32, 3, like_jax=False),
    np_case("from_dlpack", X, traceable=False),
    np_case("fromfunction", lambda i, j: i * 10 + j, (2, 3)),
    np_case("arange", 5),
    np_case("arange", 9, -4, -3),
    np_case("arange", 9, 1, -3, np.uint8),
    np_case("arange", 3, 1),
    np_case("arange", 2.5),
    np_case("arange", 0.5, 2, 0.25),
    np_case("linspace", 0, 1, 7, retstep=True),
    np_case("linspace", X, V[:3], 4, endpoint=False, axis=1),
    np_case("linspace", -5, 44, 50, dtype=np.int32),
    np_case("linspace", 2, 3, 1),
    np_case("linspace", 2, 3j, 0),
    np_case("logspace", V, 1, 3, base=2.0, axis=-1),
    np_case("geomspace", -abs(V), -8, 4, axis=1),
    np_case("meshgrid", V, V[:2], V[:3]),
    np_case("meshgrid", V, V[:2], sparse=True, indexing="ij"),
    np_case("indices", (2, 3)),
    np_case("indices", (2, 0), sparse=True),
    np_case("ix_", INDEX[0], INDEX[1]),
    np_case("eye", 3, 4, -1, np.int8),
    np_case("identity", 0),
    np_case("tri", 3, 2, 1),
    np_case("tril", T, 1),
    np_case("triu", SPECIAL[2:].reshape(3, 3), -1, smooth=False),
    np_case("diag", V, -2),
    np_case("diag", SPECIAL, 1, smooth=False),
    np_case("diag", X, 1),
    np_case("diagflat", X),
    np_case("diagonal", T, -1, 2, 0),
    np_case("diagonal", T, 7),
    np_case("trace", T, 1, 1, 2),
    np_case("trace", T, np.array(1, np.int32)),
    np_case(
        "fill_diagonal",
        floats(7, 2),
        V[:3],
        inplace=False,
        oracle=make_out_of_place(np.fill_diagonal),
    ),
    np_case(
        "fill_diagonal",
        floats(7, 2),
        1,
        True,
        inplace=False,
        oracle=make_out_of_place(np.fill_diagonal),
        like_jax=False,
    ),
    np_case("shape", T, traceable=False),
    np_case("ndim", T, traceable=False),
    np_case("size", T, (0, 2), traceable=False),
    np_case("broadcast_shapes", (2, 1), (3,), traceable=False),
    np_case("reshape", T, (4, -1)),
    np_case("reshape", T, (6, 4), "F"),
    np_case("reshape", EMPTY, (-1, 6)),
    np_case("ravel", T, "F"),
    np_case("squeeze", T[:1, :, :1]),
    np_case("squeeze", T[:1, :, :1], -1),
    np_case("expand_dims", X, (-1, 0)),
    np_case("atleast_1d", V[0, ...], X),
    np_case("atleast_2d", V),
    np_case("atleast_3d", V[0, ...], V, X),
    np_case("transpose", T, (1, -1, 0)),
    np_case("swapaxes", T, 0, -1),
    np_case("matrix_transpose", T),
    np_case("moveaxis", T, (0, 1), (2, 0)),
    np_case("rollaxis", T, 0, 3),
    np_case("rollaxis", T, 2, -2),
    np_case("broadcast_to", X[:, :1], (4, 2, 0)),
    np_case("broadcast_arrays", X[:, :1], V),
    np_case("tile", X, (2, 1, 2)),
    np_case("tile", T, 0),
    np_case("flip", T, (0, 2)),
    np_case("flip", EMPTY),
    np_case("fliplr", T),
    np_case("flipud", V),
    *[np_case("rot90", T, k, (2, 0)) for k in (-1, 1, 2, 4)],
    np_case("concatenate", [X, EMPTY, integers(1, 3)]),
    np_case("concatenate", (X, V), None),
    np_case("concat", T, axis=-1),
    np_case("stack", [X, X * 2], -2),
    np_case("stack", [V, V], dtype=np.float16),
    np_case("hstack", [V, 1.0]),
    np_case("hstack", [X, X]),
    np_case("vstack", [X, V[:3]]),
    np_case("dstack", [X, T]),
    np_case("column_stack", [X, V[:2]]),
    *[np_case(f"{kind}stack", x) for kind in ("", "h", "v", "d", "column_") for x in (V, X, T)],
    *[np_case("concatenate", T, axis) for axis in (0, None)],
    np_case("stack", T, -2, dtype=np.float16),
    np_case("block", [[X, X[:, :1]], [V]]),
    np_case("unstack", T, axis=1),
    np_case("unstack", EMPTY, like_jax=False),
    np_case("split", T, 2, -1),
    np_case("split", V, [1, 1, 3]),
    np_case("array_split", V, 3),
    np_case("vsplit", T, 2),
    np_case("hsplit", V, 2),
    np_case("dsplit", T, [1]),
    np_case("take", T, INDEX, 1),
    np_case("take", X, INDEX * 5, mode="wrap"),
    np_case("take", X, INDEX * 5, mode="clip"),
    np_case("take", X, INDEX * 2, 1, mode="fill", fill_value=7, oracle="jax"),
    np_case("take", T, -1, 2),
    np_case("take", EMPTY, integers(0), 0),
    np_case("take_along_axis", T, INDEX[:, :, None], 1),
    np_case("take_along_axis", X[:1], INDEX, -1),
    np_case("take_along_axis", X, INDEX * 2, 1, mode="fill", oracle="jax", smooth=False),
    np_case("take_along_axis", X, INDEX[0], None),
    np_case(
        "put_along_axis",
        X,
        INDEX[:, :1],
        V[:2, None],
        1,
        inplace=False,
        oracle=make_out_of_place(np.put_along_axis),
    ),
    np_case("put", X, np.int32([0, -1, 2]), V[:2], inplace=False, oracle=make_out_of_place(np.put)),
    np_case(
        "put", X, np.int32([7, -9]), V, "wrap", inplace=False, oracle=make_out_of_place(np.put)
    ),
    np_case("choose", integers(3, low=0, high=3), [X, V[:3], 2.0], like_jax=False),
    np_case("choose", integers(3), X, mode="wrap"),
    np_case("choose", integers(3), X, mode="clip"),
    np_case("repeat", T, 2, 1),
    np_case("repeat", X, 0),
    np_case("repeat", X, np.int32([2, 0, 1]), 1, traceable=False),
    np_case("repeat", X, np.int32([0, 3, 0]), 1, total_repeat_length=5, oracle="jax"),
    np_case("roll", X, 8),
    np_case("roll", T, (1, -2), (0, 2)),
    np_case("roll", T, np.int32([5, -2]), 2),
    np_case("roll", EMPTY, 1, 0),
    np_case("pad", X, 1),
    np_case("pad", EMPTY, ((1, 0), (0, 2)), constant_values=((1, 2), (V[0, ...], 4))),
    np_case("pad", booleans(2), (1, 2), constant_values=True),
    np_case("pad", X, 1, "empty", oracle=lambda x, n, mode: np.pad(x, n)),
    np_case("pad", X, {1: (0, 2)}, like_jax=False),
    np_case("pad", X, 1, constant_line, step=1.0, oracle="jax"),
    *[
        np_case("pad", X, ((1, 5), (7, 0)), mode)
        for mode in ("edge", "wrap", "reflect", "symmetric")
    ],
    *[np_case("pad", V, (2, 9), mode, reflect_type="odd") for mode in ("reflect", "symmetric")],
    np_case("pad", X[:1], 2, "reflect"),
    np_case("pad", X, (2, 3), "linear_ramp", end_values=(1, -4)),
    *[np_case("pad", X, 2, mode, stat_length=(2, 5)) for mode in ("maximum", "minimum", "median")],
    np_case("pad", integers(5), 2, "mean"),
]
TESTED_ELSEWHERE = dict.fromkeys(
    [
        f"numpy.{name}"
        for names in ["can_cast finfo iinfo iscomplexobj isrealobj isdtype isscalar issubdtype",
                      "iterable promote_types result_type fromfile einsum_path"]
        for name in names.split()
    ],
    "test_numpy.py",
)  # fmt: skip
