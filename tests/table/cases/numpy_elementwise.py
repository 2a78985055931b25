"""Elementwise functions and tests, and the methods of ufuncs."""

import numpy as np

from table.case import SPECIAL, booleans, case, floats, integers

X, Y, Z = floats(2, 3), floats(3, seed=1), floats(3, dtype=np.complex64)
POSITIVE, UNIT = floats(2, 3, low=0.2), floats(2, 3, low=-0.9, high=0.9)
M, N = integers(2, 5), integers(5, low=1, high=6)
EXTREME = np.append(SPECIAL, np.float32([1e-45, -3e-41, 3e38]))
PAIRS = SPECIAL[:, None], SPECIAL
COMPLEX = SPECIAL[[0, 2, 8, 10]].repeat(2)[1:-1].view(np.complex64)


def np_case(name, *args, **kwargs):
    return case(f"numpy.{name}", *args, **kwargs)


def nonsmooth_case(name, *args, **kwargs):
    return np_case(name, *args, smooth=False, **kwargs)


def method_case(name, method_name, *args, **kwargs):
    return np_case(
        name, *args, through=lambda f, *xs, **kw: getattr(f, method_name)(*xs, **kw), **kwargs
    )


def call_ufunc_at(f, x, index, *values):
    if isinstance(f, np.ufunc):
        f.at(x := x.copy(), index, *values)
        return x
    return f.at(x, index, *values, inplace=False)


SMOOTH = {
    "exp exp2 expm1 square sin cos sinh cosh tanh arctan arcsinh deg2rad rad2deg": X,
    "positive negative absolute fabs cbrt": X,
    "log log2 log10 log1p sqrt reciprocal": POSITIVE,
    "tan arcsin arccos arctanh": UNIT,
    "arccosh": POSITIVE + 1,
}
CASES = [np_case(name, x) for names, x in SMOOTH.items() for name in names.split()]
CASES += [
    np_case(name, Z) for name in ["exp", "log10", "sinc", "real", "imag", "conj", "angle", "abs"]
]
CASES += [
    np_case(name, M) for name in ["sin", "floor", "sign", "square", "invert", "bitwise_count"]
]
CASES += [
    nonsmooth_case(name, SPECIAL)
    for names in ["log10 sign floor ceil trunc rint round modf real imag angle logical_not",
                  "isnan isinf isfinite isposinf isneginf iscomplex isreal nan_to_num"]
    for name in names.split()
]  # fmt: skip
CASES += [
    nonsmooth_case(name, COMPLEX) for name in ["isnan", "isinf", "isfinite", "isreal", "nan_to_num"]
]
CASES += [nonsmooth_case(name, EXTREME) for name in ["signbit", "frexp"]]
CASES += [
    np_case(name, X, Y)
    for names in ["add subtract multiply divide remainder fmod divmod arctan2 hypot copysign",
                  "logaddexp logaddexp2 maximum minimum fmax fmin"]
    for name in names.split()
]  # fmt: skip
CASES += [
    nonsmooth_case(name, *PAIRS)
    for names in ["hypot logaddexp logaddexp2 maximum fmax fmin heaviside nextafter isclose equal",
                  "not_equal less less_equal greater greater_equal",
                  "logical_and logical_or logical_xor"]
    for name in names.split()
]  # fmt: skip
CASES += [
    np_case(name, M, N)
    for names in ["floor_divide remainder fmod power left_shift right_shift gcd lcm",
                  "bitwise_and bitwise_or bitwise_xor"]
    for name in names.split()
]  # fmt: skip
CASES += [
    np_case("exp", floats(0, 3)),
    np_case("power", POSITIVE, Y),
    np_case("float_power", POSITIVE, Y),
    np_case("gcd", np.int32([0, 0, -12]), np.int32([0, -5, 18])),
    np_case("logaddexp", np.float32([1, 0]), np.float32([1, 0])),
    np_case("logaddexp", Z, Z[::-1] * 2, oracle="jax"),
    np_case("sinc", np.float32([0, 1e-5, 0.318, 0.319, -2.5, 40.5])),  # The series ends at 1 / pi.
    np_case("sinc", np.float64([0, 0.318, 0.319])),
    np_case("angle", Z, deg=True),
    np_case("round", X * 100, 1),
    np_case("round", X * 100, -1),
    np_case("round", np.int32([14, 15, 25, 26, -15, -25]), -1, like_jax=False),
    nonsmooth_case(
        "round", np.float32([3e38, 0.125]), 2, oracle=lambda x, n: np.round(np.float64(x), n)
    ),
    np_case("round", Z, 1),
    np_case("frexp", X),
    np_case("ldexp", X, integers(3)),
    nonsmooth_case("ldexp", EXTREME[:, None], np.int32([-300, -150, -20, 0, 140, 270, 2**30])),
    nonsmooth_case("frexp", np.float16([6e-8, 3, 6e4])),
    nonsmooth_case("spacing", np.float32([1, -2.5, 1e30])),
    np_case("signbit", M),
    np_case("where", booleans(2, 1), X, 2),
    np_case("where", integers(3), 1, 2.5),
    np_case("where", booleans(2, 3), traceable=False),
    np_case("select", [booleans(2, 3), booleans(3)], [X, Y], 7),
    np_case("clip", X, -1, Y + 1.5),
    np_case("clip", M, None, 2),
    nonsmooth_case("clip", SPECIAL, 0, 1),
    nonsmooth_case("nan_to_num", SPECIAL, nan=3, posinf=4, neginf=5),
    nonsmooth_case("isclose", *PAIRS, equal_nan=True, rtol=0.6),
    np_case("allclose", M, M + 1, atol=1),
    np_case("allclose", X, Y),
    nonsmooth_case("array_equal", SPECIAL, SPECIAL, equal_nan=True),
    np_case("array_equal", X, Y),
    np_case("array_equiv", Y[None], Y),
    np_case("array_equiv", X, X.T, like_jax=False),
    method_case("add", "reduce", X, axis=(0, 1), keepdims=True),
    method_case("multiply", "accumulate", X, axis=1),
    method_case("subtract", "reduce", X, axis=1),
    method_case("subtract", "reduce", X, initial=2.0, where=booleans(2, 3)),
    method_case("subtract", "accumulate", X, axis=-1),
    method_case("subtract", "outer", X, Y),
    method_case("logaddexp", "reduce", X, axis=None, keepdims=True),
    method_case("logaddexp", "reduce", floats(0, 2), smooth=False),
    method_case("maximum", "accumulate", X),
    method_case("minimum", "reduce", X, initial=0.0),
    method_case("logical_xor", "reduce", M, axis=1),
    method_case("logical_and", "accumulate", M, axis=1),
    method_case("bitwise_and", "reduce", M),
    method_case("add", "reduceat", floats(6, 2), np.int32([0, 4, 1, 1, 3])),
    np_case("add", X, np.int32([1, 1]), Y, through=call_ufunc_at),
    np_case("logaddexp", Y, np.int32([1, 1, -1]), Y, through=call_ufunc_at),
    np_case("negative", Y, np.int32([1, 1, 0]), through=call_ufunc_at),
    np_case(
        "frompyfunc",
        X,
        Y,
        through=lambda f, x, y: f(lambda a, b: a * b + a, 2, 1)(x, y),
        oracle="jax",
    ),
]
