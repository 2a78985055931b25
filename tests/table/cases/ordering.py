"""Sorting, searching, filtering, sets and segments."""

import numpy as np

from table.case import SPECIAL, booleans, case, floats, integers

EMPTY = np.zeros(0, np.float32)
TIED = integers(3, 20, low=0, high=5)
REPEATS, OTHERS = np.int32([3, 1, 3, 2, 7, 1]), np.int32([7, 0, 3, 3])
WITH_NAN = np.float32([2, np.nan, -0.0, np.nan, 0, 2])


def stable_argsort(a, axis=-1, descending=False):
    if not descending:
        return np.argsort(a, axis, stable=True)
    return a.shape[axis] - 1 - np.flip(np.argsort(np.flip(a, axis), axis, stable=True), axis)


def top_k(a, k, axis=-1, descending=True):
    positions = stable_argsort(a, axis, descending).take(range(k), axis)
    return np.take_along_axis(a, positions, axis), positions


def sort_by_keys(operands, dimension=-1, num_keys=1):
    order = np.lexsort(operands[:num_keys][::-1], dimension)
    return [np.take_along_axis(x, order, dimension) for x in operands]


def make_segment_oracle(ufunc, identity):
    def oracle(data, ids, count=None, mode=None):
        result = np.full((count or ids.max() + 1, *data.shape[1:]), identity, data.dtype)
        ids = ids.clip(0, count - 1) if mode == "clip" else ids
        in_bounds = (ids >= 0) & (ids < len(result))
        ufunc.at(result, ids[in_bounds], data[in_bounds])
        return result

    return oracle


IDS = np.int32([2, 0, 2, 2, 0])
# fmt: off
CASES = [
    *[case("numpy.sort", floats(2, n)) for n in (0, 16, 17)],
    case("numpy.sort", floats(4, 3), axis=None),
    case("numpy.sort", floats(4, 3), 0, descending=True,
         oracle=lambda a, *_, **__: -np.sort(-a, 0)),
    *[case("numpy.sort", np.tile(SPECIAL, n), smooth=False) for n in (1, 2)],
    *[case("numpy.argsort", np.tile(SPECIAL, n), descending=d, oracle=stable_argsort)
      for n, d in [(1, False), (1, True), (2, True)]],
    *[case("numpy.argsort", TIED.astype(t) - t(2), oracle=stable_argsort)
      for t in (np.int8, np.uint32, np.int64, np.float16, np.float64)],
    case("numpy.argsort", booleans(20, 2), 0, oracle=stable_argsort),
    case("numpy.sort_complex", np.complex64([1 + 2j, 1 - 1j, -3, 1j]), smooth=False),
    case("numpy.lexsort", (TIED[0], TIED[1], floats(20).round())),
    case("numpy.lexsort", TIED[:, :9]),
    case("numpy.partition", floats(2, 7), 3, oracle="jax"),
    case("numpy.argpartition", floats(7, 2), -3, axis=0, oracle="jax"),
    *[case("numpy.searchsorted", np.sort(SPECIAL), SPECIAL, side) for side in ("left", "right")],
    *[case("numpy.searchsorted", np.sort(floats(n)), floats(2, 5)) for n in (0, 1, 8)],
    case("numpy.searchsorted", OTHERS, 3, sorter=np.int32([1, 2, 3, 0])),
    case("numpy.digitize", REPEATS, np.int32([1, 3, 4])),
    case("numpy.digitize", REPEATS, np.float32([4, 3, 1]), right=True),
    case("lax.sort", (TIED, TIED[::-1], floats(3, 20)), num_keys=2, oracle=sort_by_keys),
    case("lax.sort_key_val", floats(5, 2), floats(5, 2, seed=1), 0,
        oracle=lambda k, v, axis: sort_by_keys([k, v], axis)),
    case("lax.top_k", floats(2, 40), 3, oracle=top_k),
    case("lax.top_k", TIED, 2, axis=0, oracle=top_k),
    *[case("lax.top_k", TIED, k, oracle=top_k) for k in (0, 7, 20)],
    case("numpy.top_k", floats(9, 2), 3, axis=0, oracle=top_k),
    case("numpy.top_k", TIED, 4, mode="smallest", oracle="jax"),
    case("lax.approx_max_k", floats(9), 2, oracle=top_k),
    case("lax.approx_min_k", floats(9), 2, oracle=lambda a, k: top_k(a, k, descending=False)),

    *[case("numpy.nonzero", x, traceable=False) for x in (booleans(2, 3, 4), SPECIAL, EMPTY)],
    case("numpy.nonzero", np.int32([[0, 1], [1, 0]]), size=3, fill_value=(7, 8),
        oracle=lambda *_, **__: (np.array([0, 1, 7]), np.array([1, 0, 8]))),
    case("numpy.nonzero", EMPTY, size=2, oracle=lambda *_, **__: np.zeros(2)),
    case("numpy.flatnonzero", TIED, size=4, oracle=lambda a, size: np.flatnonzero(a)[:size]),
    *[case("numpy.argwhere", x, traceable=False) for x in (TIED, np.array(3, np.int32))],
    case("numpy.compress", np.array([True, False]), floats(2, 3), 1, traceable=False),
    case("numpy.compress", np.array([False, True]), floats(2, 3), 1, size=2, fill_value=7,
        oracle="jax"),
    case("numpy.extract", booleans(2, 3), floats(2, 3), traceable=False),
    case("numpy.place", floats(2, 4), booleans(2, 4), floats(2), inplace=False, oracle="jax"),

    *[case("numpy.unique", x, True, True, True, traceable=False) for x in (TIED, WITH_NAN, EMPTY)],
    case("numpy.unique", TIED[:2] // 3, True, True, True, axis=1, traceable=False),
    *[case("numpy.unique", REPEATS, True, True, True, size=n, oracle="jax") for n in (2, 6)],
    case("numpy.unique", floats(4), size=5, fill_value=9,
        oracle=lambda a, **_: np.append(np.sort(a), 9)),
    case("numpy.unique_values", WITH_NAN, traceable=False,
         oracle=lambda a: np.unique_all(a).values),
    *[case(f"numpy.unique_{what}", REPEATS, traceable=False)
      for what in ("all", "counts", "inverse")],
    *[case("numpy.isin", TIED, integers(n, low=2, high=40)) for n in (0, 32, 33)],
    case("numpy.isin", SPECIAL, np.tile(WITH_NAN, 6), invert=True),
    *[case(f"numpy.{name}1d", a, b, traceable=False)
      for name in ("union", "intersect", "setdiff", "setxor")
      for a, b in [(REPEATS, OTHERS), (WITH_NAN, EMPTY)]],
    *[case(f"numpy.{name}1d", REPEATS, OTHERS, size=6, oracle="jax")
      for name in ("union", "setdiff", "setxor")],
    case("numpy.intersect1d", REPEATS, OTHERS, return_indices=True, traceable=False),
    case("numpy.intersect1d", OTHERS[:3], REPEATS[2:], return_indices=True, size=3, oracle="jax"),

    *[case(f"ops.segment_{name}", floats(5, 2), IDS, 4, oracle=make_segment_oracle(ufunc, identity),
          smooth=smooth)
      for name, ufunc, identity, smooth in [
          ("sum", np.add, 0, True), ("prod", np.multiply, 1, True),
          ("max", np.maximum, -np.inf, False), ("min", np.minimum, np.inf, False)]],
    case("ops.segment_max", floats(5), IDS // 2, 2,
         oracle=make_segment_oracle(np.maximum, -np.inf)),
    case("ops.segment_sum", integers(5), IDS, oracle=make_segment_oracle(np.add, 0),
         traceable=False),
    *[case("ops.segment_sum", floats(5), IDS * 2 - 1, 3, mode=mode,
           oracle=make_segment_oracle(np.add, 0))
      for mode in ("drop", "clip")],
    case("ops.segment_sum", EMPTY, IDS[:0], 2, oracle=make_segment_oracle(np.add, 0)),
]
# fmt: on
