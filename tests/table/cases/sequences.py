"""Differences, polynomials, editing, coordinates, packed bits and mapped functions."""

import numpy as np

from table.case import SPECIAL, booleans, case, floats, integers

INCREASING = np.float32([-1.5, -1, 0.25, 0.5, 1.75])
PADDED = np.float32([0, 0, 1, -3, 2])
BYTES = integers(2, 3, low=0, high=256, dtype=np.uint8)


def sort_roots(roots, *args, **kwargs):
    values = roots(*args, **kwargs)
    return values[(values.real + values.imag / 8).argsort()]


def call_vectorized(vectorize, function, *args, **options):
    return vectorize(function, **options)(*args)


def mask_upper_triangle(mask, k):
    return mask * (1 - np.tri(len(mask), k=k - 1, dtype=np.float32))


# fmt: off
CASES = [
    case("numpy.diff", floats(4, 3), 2, 0, prepend=1.0, append=floats(2, 3)),
    *[case("numpy.diff", x, smooth=False) for x in (booleans(5), floats(0), SPECIAL)],
    case("numpy.ediff1d", floats(2, 3), floats(2), 7.0),
    case("numpy.gradient", floats(4, 2)),
    case("numpy.gradient", integers(5, 3), INCREASING, 0.5),
    case("numpy.gradient", floats(2, 5), INCREASING, axis=1, edge_order=2, like_jax=False),
    case("numpy.trapezoid", floats(5, 2), INCREASING, axis=0),
    case("numpy.trapezoid", floats(3, 2), floats(3, 2, seed=1), axis=0),
    case("scipy.integrate.trapezoid", integers(4), dx=0.5),
    case("numpy.interp", floats(3, 4), INCREASING, floats(5)),
    case("numpy.interp", SPECIAL, INCREASING, floats(5), -7.0, 7.0, smooth=False),
    case("numpy.interp", floats(9), INCREASING, floats(5, dtype=np.complex64), period=2.4),
    case("numpy.interp", floats(3), INCREASING[2:3], floats(1)),
    case("numpy.interp", 2 * floats(9), INCREASING, floats(5), "extrapolate", "extrapolate",
        oracle="jax"),
    case("numpy.unwrap", 5 * floats(6, 2), axis=0),
    case("numpy.unwrap", integers(12), period=4),

    case("numpy.polyadd", floats(2), floats(4)),
    case("numpy.polysub", integers(4), integers(2)),
    case("numpy.polymul", floats(3), floats(4)),
    case("numpy.polymul", PADDED, PADDED[1:], trim_leading_zeros=True, traceable=False,
        oracle=lambda a, b, **_: np.polymul(a, b)),
    *[case("numpy.polydiv", floats(n), INCREASING[:3], oracle="jax") for n in (2, 5)],
    case("numpy.polydiv", floats(5), INCREASING[:3], trim_leading_zeros=True, traceable=False,
        oracle=lambda u, v, **_: (np.polydiv(u, v)[0], np.polydiv(u, v)[1][-2:])),
    *[case("numpy.polyval", floats(n), floats(2, 2, low=-0.9, high=0.9)) for n in (0, 4, 64, 65)],
    case("numpy.polyval", integers(3), 2),
    case("numpy.polyder", floats(5), 2),
    case("numpy.polyint", floats(3), 2, floats(2)),
    case("numpy.poly", floats(4)),
    case("numpy.poly", floats(3, 3), smooth=False),
    *[case("numpy.roots", p, through=sort_roots, traceable=False)
      for p in (floats(5), PADDED, floats(1))],
    case("numpy.roots", PADDED, strip_zeros=False, smooth=False,
        oracle=lambda p, **_: np.array([2, 1, *[complex(np.nan, np.nan)] * 2])),
    case("numpy.vander", np.float32([0, 2, -1])),
    case("numpy.vander", integers(3), 5, increasing=True),
    case("numpy.polyfit", INCREASING, floats(5), 2, full=True),
    case("numpy.polyfit", INCREASING, floats(5, 2), 1, w=floats(5, low=0.5), cov=True),

    case("numpy.append", floats(2, 2), floats(3)),
    case("numpy.append", floats(2, 2), integers(2, 1), axis=1),
    case("numpy.insert", floats(3, 2), 1, floats(3), axis=1),
    case("numpy.insert", floats(4), np.int32([4, -1, 0, 3]), floats(4, seed=1)),
    case("numpy.insert", integers(4), slice(0, 4, 2), 9),
    case("numpy.insert", floats(0), 0, floats(2)),
    case("numpy.delete", floats(3, 4), slice(1, None, 2), axis=1),
    case("numpy.delete", floats(3, 4), -2, axis=0),
    *[case("numpy.delete", floats(5), at, traceable=False)
      for at in (np.int32([1, -1, 1]), booleans(5))],
    case("numpy.delete", floats(5), np.int32([3, -5]), assume_unique_indices=True,
        oracle=lambda a, at, **_: np.delete(a, at)),
    *[case("numpy.resize", floats(n), (2, 4)) for n in (0, 3, 9)],
    *[case("numpy.trim_zeros", np.int32([0, 1, 0, 2, 0]), trim, traceable=False)
      for trim in ("fb", "f", "b")],
    *[case("numpy.trim_zeros", np.int32([[0, n], [0, 0]]), traceable=False) for n in (0, 1)],

    case("numpy.diag_indices", 3, 3),
    case("numpy.diag_indices_from", floats(2, 2)),
    *[case(f"numpy.{side}_indices", 3, 1, 4) for side in ("tril", "triu")],
    *[case(f"numpy.{side}_indices_from", floats(3, 2), -1) for side in ("tril", "triu")],
    case("numpy.mask_indices", 3, mask_upper_triangle, 1, traceable=False),
    case("numpy.unravel_index", integers(5, low=0, high=24), (2, 3, 4)),
    case("numpy.unravel_index", np.int32([-1, -6]), (2, 3), oracle="jax"),
    *[case("numpy.ravel_multi_index", (integers(5), integers(2, 1)), (3, 4), mode, order)
      for mode, order in [("clip", "C"), ("wrap", "F")]],
    case("numpy.ravel_multi_index", (np.int32([0, 2]), 3), (3, 4), like_jax=False),
    case("numpy.packbits", booleans(11, 2), 0),
    case("numpy.packbits", integers(2, 9), bitorder="little"),
    *[case("numpy.unpackbits", BYTES, 0, count) for count in (None, -3, 20)],
    case("numpy.unpackbits", BYTES, bitorder="little"),

    case("numpy.apply_along_axis", lambda v, k: v[:, None] * v[:k], 1, floats(2, 3, 4, 5), 2),
    case("numpy.apply_over_axes", lambda a, axis: a.sum(axis), floats(2, 3, 4), [0, -1]),
    case("numpy.piecewise", floats(6), [booleans(6),
        booleans(6, seed=1)], [lambda v: v * v, 3, abs]),
    case("numpy.piecewise", floats(6), booleans(6), [lambda v, k: v * k], 2, like_jax=False),
    case("numpy.vectorize", lambda a, b: (a * b, a + b), floats(2, 1, 1), floats(3),
        through=call_vectorized),
    case("numpy.vectorize", lambda m, k, v: k * m @ v, floats(2, 1, 3, 4), 2, floats(5, 4),
        excluded={1}, signature="(n,m),(m)->(n)", through=call_vectorized),
]
# fmt: on

TESTED_ELSEWHERE = {
    f"numpy.{name}": "test_files.py"
    for name in ("array_repr", "array_str", "get_printoptions", "load", "printoptions", "save",
                 "savez", "set_printoptions")
}  # fmt: skip
