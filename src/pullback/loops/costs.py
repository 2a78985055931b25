"""Approximate cycles per vector of each scalar operation, used only to rank alternatives."""

_OP_CYCLES = {
    "div": 4.5, "sqrt": 5.0, "rem": 40.0,
    "exp": 8.0, "exp2": 8.0, "expm1": 9.0, "tanh": 10.0, "cosh": 11.0, "sinh": 14.0,
    "logistic": 10.0,
    "log": 12.0, "log2": 12.0, "log1p": 16.0, "asinh": 25.0, "acosh": 22.0, "atanh": 22.0,
    "pow": 35.0, "cbrt": 16.0, "sin": 20.0, "cos": 20.0, "tan": 22.0,
    "asin": 10.0, "acos": 12.0, "atan": 10.0, "atan2": 14.0,
    "erf": 13.0, "erfc": 25.0, "erf_inv": 28.0,
}  # fmt: skip


def get_op_cycles(op: str) -> float:
    return _OP_CYCLES.get(op, 0.5)
