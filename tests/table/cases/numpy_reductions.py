"""Reductions and products."""

import numpy as np

from table.case import SPECIAL, booleans, case, floats, integers

V, X, T, EMPTY = floats(3), floats(2, 3), floats(2, 3, 4), floats(0, 3)
Z, SMALL = floats(2, 3, dtype=np.complex64), integers(2, 9, high=100, dtype=np.int8)
MASK = np.array([True, False, True, True])


def np_case(name, *args, **kwargs):
    return case(f"numpy.{name}", *args, **kwargs)


def einsum_case(subscripts, *shapes, **kwargs):
    operands = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    return np_case("einsum", subscripts, *operands, **kwargs)


REDUCTIONS = [
    "sum",
    "prod",
    "max",
    "min",
    "ptp",
    "mean",
    "var",
    "std",
    "all",
    "any",
    "count_nonzero",
]
CASES = [
    *[np_case(name, T, (0, -1), keepdims=True) for name in REDUCTIONS],
    *[np_case(name, SPECIAL, smooth=False) for name in ["sum", "max", "all", "argmax", "argmin"]],
    *[
        np_case(name, EMPTY, 0, smooth=False)
        for name in ["sum", "prod", "mean", "var", "any", "cumsum"]
    ],
    *[np_case(name, T, 2, where=MASK) for name in ["sum", "prod", "mean", "var", "all"]],
    *[np_case(name, Z, 1) for name in ["prod", "mean", "std", "cumprod"]],
    *[np_case(name, SMALL, 1) for name in ["sum", "mean", "var", "min", "argmax"]],
    np_case("sum", booleans(5)),
    np_case("sum", SMALL, dtype=np.int8),
    np_case("sum", booleans(5), dtype=bool),
    np_case("sum", X, (), initial=2),
    np_case("max", T, 2, initial=0.5, where=MASK),
    np_case("min", EMPTY, 0, initial=1),
    np_case("mean", np.full(4096, 60.0, np.float16)),
    np_case("var", X, 1, ddof=1),
    np_case("std", X, 0, correction=1, mean=V[None]),
    np_case("argmax", T, keepdims=True),
    np_case("argmin", T, -2, keepdims=True),
    np_case("average", X, 1, returned=True),
    np_case("average", T, (2, 0), floats(4, 2, low=0.5), returned=True, keepdims=True),
    np_case("cumsum", X),
    np_case("cumsum", booleans(2, 3), 1),
    np_case("cumprod", X, 0),
    np_case("cumulative_sum", SMALL, axis=-1, include_initial=True),
    np_case("cumulative_prod", V, include_initial=True),
    np_case("matmul", X, T),
    np_case("matmul", V, T),
    np_case("matmul", X, V),
    np_case("matmul", V, V),
    np_case("matmul", floats(2, 1, 2, 3), floats(3, 3, 1)),
    np_case("matmul", EMPTY.T, EMPTY),
    np_case("matmul", booleans(2, 3), booleans(3, 3)),
    np_case("matmul", Z, integers(3, 2)),
    np_case("matmul", SMALL, SMALL.T, preferred_element_type=np.int32, oracle="jax"),
    np_case("matvec", T, floats(1, 4)),
    np_case("vecmat", Z, T),
    np_case("vecdot", Z, X[:, :1], axis=0),
    np_case("vdot", Z, Z.T),
    np_case("vdot", X, X),
    np_case("dot", X, T),
    np_case("dot", X, V),
    np_case("dot", 2, X),
    np_case("inner", X, X),
    np_case("outer", X, V),
    np_case("tensordot", X, T),
    np_case("tensordot", T, X, ([1, 0], [1, 0])),
    np_case("tensordot", V, X, 0),
    np_case("kron", X, V),
    np_case("cross", X, V),
    np_case("cross", X.T, X[:, ::-1], axisa=0, axisc=0),
    np_case(
        "cross",
        X,
        X[:, ::-1],
        axis=0,
        like_jax=False,
        oracle=lambda a, b, axis: a[0] * b[1] - a[1] * b[0],
    ),
    np_case(
        "cross",
        X,
        X[:, :2],
        like_jax=False,
        oracle=lambda a, b: np.cross(a, np.pad(b, [(0, 0), (0, 1)])),
    ),
    np_case("minmax", T, (0, 2), keepdims=True),
    np_case("minmax", T, 2, initial=(-1.0, 0.5), where=MASK, oracle="jax"),
    einsum_case("ij,jk", (2, 3), (3, 4)),
    einsum_case("ba", (2, 3)),
    einsum_case("iji->j", (2, 3, 2)),
    einsum_case("iii,i", (2, 2, 2), (2,)),
    einsum_case("ij, k -> ki", (2, 3), (4,)),
    einsum_case("...qd,...kd->q...k", (2, 1, 3, 4), (5, 2, 4)),
    einsum_case("ij,ij->i", (2, 1), (1, 3)),
    einsum_case(",i->i", (), (3,)),
    einsum_case("ij,jk->ik", (2, 0), (0, 3)),
    einsum_case("ab,bc,cd,d->a", (2, 3), (3, 4), (4, 2), (2,)),
    einsum_case("ab,ab,bc->ca", (2, 3), (1, 3), (3, 4), optimize=False),
    np_case("einsum", T, [..., 1, 30], V, [1], [30, ...]),
    np_case("einsum", X, [1, 0], V, [0]),
]
