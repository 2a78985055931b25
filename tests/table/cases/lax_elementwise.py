"""lax's elementwise functions, and those on bits."""

import ml_dtypes
import numpy as np
from scipy import special

from table.case import SPECIAL, booleans, case, floats, integers

X, Y, Z = floats(3, 7), floats(3, 7, seed=1), floats(5, dtype=np.complex64)
POSITIVE, UNIT = floats(19, low=0.2, high=3), floats(19, low=-0.9, high=0.9)
M, N = integers(19, low=-99, high=99), integers(19, low=1, high=31, seed=1)
TIES = np.float32([-2.5, -1.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 8388609, np.inf, np.nan])
EMPTY = floats(0, 3)

UNARY = {
    "neg": (np.negative, X), "abs": (np.abs, X), "sign": (np.sign, X), "floor": (np.floor, X),
    "ceil": (np.ceil, X), "real": (np.real, Z), "imag": (np.imag, Z), "conj": (np.conj, Z),
    "square": (np.square, X), "sqrt": (np.sqrt, POSITIVE), "rsqrt": (lambda x: x**-0.5, POSITIVE),
    "cbrt": (np.cbrt, X), "exp": (np.exp, X), "exp2": (np.exp2, X), "expm1": (np.expm1, X),
    "log": (np.log, POSITIVE), "log1p": (np.log1p, UNIT), "logistic": (special.expit, X),
    "sin": (np.sin, X), "cos": (np.cos, X), "tan": (np.tan, UNIT), "asin": (np.arcsin, UNIT),
    "acos": (np.arccos, UNIT), "atan": (np.arctan, X), "sinh": (np.sinh, X), "cosh": (np.cosh, X),
    "tanh": (np.tanh, X), "asinh": (np.arcsinh, X), "acosh": (np.arccosh, POSITIVE + 1),
    "atanh": (np.arctanh, UNIT), "erf": (special.erf, X), "erfc": (special.erfc, X),
    "erf_inv": (special.erfinv, UNIT), "reciprocal": (np.reciprocal, POSITIVE),
    "bitwise_not": (np.invert, M), "population_count": ("jax", M), "clz": ("jax", M),
    "sinpi": (lambda x: np.sin(np.pi * x), X), "asinpi": (lambda x: np.arcsin(x) / np.pi, UNIT),
    "cospi": (lambda x: np.cos(np.pi * x), X), "acospi": (lambda x: np.arccos(x) / np.pi, UNIT),
    "tanpi": (lambda x: np.tan(np.pi * x), UNIT / 2), "log2": (np.log2, POSITIVE),
    "atanpi": (lambda x: np.arctan(x) / np.pi, X), "exp2m1": (lambda x: 2**x - 1, X),
    "log2p1": (lambda x: np.log2(1 + x), UNIT), "one_minus_square": (lambda x: 1 - x * x, X),
}  # fmt: skip
BINARY = {
    "add": (np.add, X, Y), "sub": (np.subtract, X, 1.5), "mul": (np.multiply, X, Y[:1]),
    "div": (np.divide, UNIT, POSITIVE), "rem": (np.fmod, X, Y), "max": (np.maximum, X, Y),
    "min": (np.minimum, X, Y), "atan2": (np.arctan2, X, Y), "pow": (np.power, POSITIVE, UNIT),
    "complex": (lambda a, b: a + 1j * b, X, Y), "eq": (np.equal, M % 3, N % 3),
    "ne": (np.not_equal, M % 3, 1), "lt": (np.less, M, N), "le": (np.less_equal, M % 3, N % 3),
    "gt": (np.greater, X, Y), "ge": (np.greater_equal, M % 3, N % 3),
    "bitwise_and": (np.bitwise_and, M, N), "bitwise_or": (np.bitwise_or, M, N),
    "bitwise_xor": (np.bitwise_xor, M, N), "shift_left": (np.left_shift, M, N),
    "shift_right_arithmetic": (np.right_shift, M, N), "shift_right_logical": ("jax", M, N),
    "atan2pi": (lambda a, b: np.arctan2(a, b) / np.pi, X, Y),
}  # fmt: skip


def sample_full_range(dtype, seed):
    limits = np.iinfo(dtype)
    samples = np.random.default_rng(seed).integers(limits.min, limits.max, 17, dtype)
    return np.append(samples, np.array([limits.min, limits.max], dtype))


def multiply_high(x, y):
    return np.array([int(a) * int(b) >> 8 * x.itemsize for a, b in zip(x, y)], x.dtype)


def convert_saturating(x, dtype):
    limits = np.iinfo(dtype)
    return np.nan_to_num(x.astype(float)).clip(limits.min, limits.max).astype(dtype)


def evaluate_polynomial(x, coefficients, unroll=None):
    return sum(c * x**k for k, c in enumerate(coefficients)) + 0 * x


CASES = [
    *[case(f"lax.{name}", *xs, oracle=f) for name, (f, *xs) in (UNARY | BINARY).items()],
    *[case(f"lax.{f}", X, Y, X[:1], oracle=lambda a, b, c: a * b + c) for f in ("fma", "fmuladd")],
    case("lax.fma", EMPTY, 2.0, 1.0),
    *[case(f"lax.{f}", X.astype(np.float16), smooth=False) for f in ("sinpi", "exp2m1", "atanpi")],
    *[case(f"lax.{f}", SPECIAL, smooth=False) for f in ("sinpi", "tanpi", "exp2m1", "log2p1")],
    *[case("lax.one_minus_square", x) for x in (M, Z)],
    case("lax.log2", Z),
    case("lax.polynomial", X, [1.0, Y, -2, Y[:1], 0.5], oracle=evaluate_polynomial),
    case("lax.polynomial", X, floats(12), unroll=4, oracle=evaluate_polynomial),
    *[case("lax.polynomial", x, [3, -1, 2], oracle=evaluate_polynomial) for x in (M, Z, 1.5)],
    *[case("lax.polynomial", X, few, oracle=evaluate_polynomial) for few in ([], [2.0])],
    case("lax.exp", EMPTY, oracle=np.exp),
    case("lax.add", EMPTY, 1.0, oracle=np.add),
    case("lax.max", SPECIAL, SPECIAL[::-1], oracle=np.maximum, smooth=False),
    case("lax.div", M, N),
    case("lax.mul", M.astype(np.int8), N.astype(np.int8), out_dtype=np.int32),
    case("lax.atan2", Z, Z[::-1]),
    case("lax.conj", X),
    case("lax.pow", X, integers(3, 7, low=0, high=4), oracle=np.power),
    *[case("lax.integer_pow", POSITIVE, n, oracle=np.power) for n in (0, 5, -2)],
    case("lax.is_finite", SPECIAL, oracle=np.isfinite, smooth=False),
    case("lax.round", TIES, smooth=False),
    case("lax.round", TIES, 1, oracle=lambda x, _: np.rint(x), smooth=False),
    case("lax.clamp", -1.0, X, Y),
    case("lax.clamp", SPECIAL[::-1], SPECIAL, np.roll(SPECIAL, 3), smooth=False),
    case("lax.clamp", -5, M, N),
    case("lax.select", booleans(3, 7), X, Y, oracle=np.where),
    case("lax.select", True, X, Y, oracle=np.where),
    case("lax.select_n", booleans(3, 7), X, Y),
    case("lax.select_n", integers(3, 7, low=-1, high=5), X, Y, X * Y),
    case("lax.convert_element_type", SPECIAL, np.int32, oracle=convert_saturating, smooth=False),
    case("lax.convert_element_type", M, float),
    case("lax.convert_element_type", 2, "bfloat16"),
    case("lax.stop_gradient", {"a": X, "b": M}, smooth=False),
    case("lax.bitcast_convert_type", X, np.int32, smooth=False),
    case("lax.bitcast_convert_type", X, np.int8, smooth=False),
    case("lax.bitcast_convert_type", integers(3, 2, dtype=np.int16), np.uint32),
    case("lax.bitcast_convert_type", integers(0, 4, dtype=np.int8), np.float32),
    *[
        case(
            "lax.mulhi",
            sample_full_range(dtype, 0),
            sample_full_range(dtype, 1),
            oracle=multiply_high,
        )
        for dtype in (np.int8, np.uint32, np.int64, np.uint64)
    ],
    case("lax.reduce_precision", X.astype(ml_dtypes.bfloat16), 4, 3, smooth=False),
    case("lax.rng_bit_generator", np.uint32([1, 2, 2**32 - 2, 4]), (3, 7)),
    case("lax.rng_bit_generator", np.uint32([5, 6, 7, 8]), (5,), np.uint8, 1),
]
TESTED_ELSEWHERE = {
    "lax.DotDimensionNumbers": "test_contraction.py",
    "lax.dtype": "test_lax.py",
    "lax.nextafter": "test_lax.py",
}
