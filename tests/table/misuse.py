"""Call each test case with invalid arguments: `python -m table.misuse [pattern]`.

An invalid call may succeed only if JAX accepts it too, and may fail only with one of pullback's own
error messages. Run from `tests/`, this tries every mutation and compares with JAX; `test_misuse.py`
tries a sample.
"""

import functools
import inspect
import pkgutil
import re
import sys
import traceback
import warnings
from collections import defaultdict
from dataclasses import replace

import jax
import numpy as np

import pullback
from pullback.core import settings
from pullback.core.errors import is_formatted_error
from pullback.core.source_info import PACKAGE_DIRECTORY
from table.test_table import CASES, Call

INVALID_OPTIONS = {
    "axis": [11, -11, 1.5, (0, 0)], "axes": [(0, 0), (11,)], "dtype": ["bogus", bool, int],
    "mode": ["bogus"], "shape": [(-1,)], "where": [np.ones(11, bool)],
}  # fmt: skip
"""Invalid values for the optional parameters that a case omits."""
TRACE_ONLY_PATTERN = r"random\.|lax\.(while|fori|scan|map|cond|switch|conv|custom)|sparse|optimize"
"""Functions that are only traced: each call would compile, and an invalid loop may not end."""
ACCEPTED_PATTERNS = [
    # Dtypes are promoted, and a Python scalar is weakly typed.
    r"(argument \d|weights|p): (last item )?(bool|int32|float32)$",
    r"(fromfunction|arange|indices|mean|var|std), dtype=<|fori_loop, .*float",
    r"lax\.(sub|ne|reduce|reduce_window|platform_dependent), .*complex",
    # The function has a meaning for complex numbers.
    r"(partition|eigh_tridiagonal|expm_frechet|standardize|gumbel_.\.\w+|laplace\.\w+), .*complex",
    r"(cg|gmres|bicgstab), .*complex",
    # Shapes broadcast, and matrices may be stacked.
    r"(lax\.\w+|std|random\.f|csd|sph_harm_y|qdwh|lu|sqrtm|funm|quantile|percentile), .*an axis",
    r"(clamp|put|cumsum|sort|sort_complex|bits|hankel|convolution_matrix|polyfit|_y), .*a scalar",
    r"(pad|dot_product_attention|histogram2d), .*an item fewer",
    # NumPy or SciPy gives the same answer.
    r"empty$|(size|argument 1): zero$|split, |compress, size|n_max",
    r"(bartlett|blackman|hamming|hanning|kaiser), .*negative|(polar|signal\.co\w+), .*longer",
]
"""Calls that JAX rejects and pullback accepts, because their result is unambiguous."""


def generate_invalid_arrays(x):
    if x.ndim:
        yield "a scalar", np.ones((), x.dtype)
        yield "a longer last axis", np.resize(x, (*x.shape[:-1], x.shape[-1] + 3))
    if x.ndim > 1:
        yield "an axis fewer", np.resize(x, x.shape[1:])
        yield "a longer first axis", np.resize(x, (len(x) + 3, *x.shape[1:]))
    yield "an axis more", np.stack([x] * 7)
    for dtype in np.bool_, np.int32, np.float32, np.complex64:
        if x.dtype != dtype:
            yield dtype.__name__, x.astype(dtype)
    yield "empty", np.zeros((*x.shape[:-1], 0), x.dtype)
    yield "None", None
    yield "a string", "x"


def generate_invalid_values(x):
    """Yield (description, value) for each invalid replacement of the argument `x`."""
    if isinstance(x, np.ndarray):
        yield from generate_invalid_arrays(x)
    elif isinstance(x, str):
        yield "an unknown word", "bogus"
    elif type(x) is int:
        yield from [("too large", 11), ("zero", 0), ("negative", -11), ("a float", 1.5)]
    elif type(x) in (tuple, list) and x:
        yield "an item more", type(x)([*x, x[-1]])
        yield "an item fewer", x[:-1]
        for mutation, item in generate_invalid_values(x[-1]):
            yield f"last item {mutation}", type(x)([*x[:-1], item])


def generate_invalid_cases(case):
    """Yield (description, case) for each way to make one argument of `case` invalid."""
    for i, x in enumerate(case.args):
        for mutation, value in generate_invalid_values(x):
            args = (*case.args[:i], value, *case.args[i + 1 :])
            yield f"argument {i}: {mutation}", replace(case, args=args)
    for name, x in case.kwargs.items():
        for mutation, value in generate_invalid_values(x):
            yield f"{name}: {mutation}", replace(case, kwargs=case.kwargs | {name: value})
    parameters = list(inspect.signature(pkgutil.resolve_name(f"pullback.{case.name}")).parameters)
    for name in sorted(
        INVALID_OPTIONS.keys() & set(parameters[len(case.args) :]) - case.kwargs.keys()
    ):
        for value in INVALID_OPTIONS[name] if case.through is None else ():
            yield f"{name}={value!r}", replace(case, kwargs=case.kwargs | {name: value})


def capture_exception(library, case, run=False):
    """Return the exception that the call raises, or None. Unless `run`, only trace it if
    possible.
    """
    call = Call(case)
    function = functools.partial(
        call.apply, pkgutil.resolve_name(f"{library.__name__}.{case.name}")
    )
    try:
        if run or not case.traceable:
            function(*call.arrays)
        else:
            library.eval_shape(function, *call.arrays)
    except Exception as exception:
        return exception
    return None


def find_defect(description, case, ask_jax):
    """Describe how pullback mishandles the invalid call `case`, or return a false value."""
    with warnings.catch_warnings(action="ignore"), settings.override(**settings.JAX_DIALECT):
        error = capture_exception(pullback, case)
        if error is None and not re.search(TRACE_ONLY_PATTERN, case.name):
            error = capture_exception(pullback, case, run=True)
        if error is None:
            strict = case.like_jax and not re.search("|".join(ACCEPTED_PATTERNS), description)
            jax_error = ask_jax and strict and capture_exception(jax, case)
            return jax_error and f"{case.name} accepts what JAX refuses: {str(jax_error)[:90]!r}"
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, TypeError) and re.search("positional argument|bad operand", str(error)):
        return None  # Python itself rejects the call, or a call to the case's callback.
    last_test_frame = max(i for i, frame in enumerate(frames) if "/tests/table/" in frame.filename)
    package_frames = [
        frame for frame in frames[last_test_frame:] if frame.filename.startswith(PACKAGE_DIRECTORY)
    ]
    if is_formatted_error(error) or not package_frames:
        return None
    location = (
        f"{package_frames[-1].filename.removeprefix(PACKAGE_DIRECTORY)}:{package_frames[-1].lineno}"
    )
    return f"{location} {type(error).__name__}: {re.sub(r'[0-9]+', 'N', str(error))[:70]}"


def generate_invalid_calls(pattern=""):
    """Yield (description, case) for every mutation, once per function."""
    seen = set()
    for label, case in CASES.items():
        if re.search(pattern, label):
            with warnings.catch_warnings(action="ignore"):
                invalid_cases = list(generate_invalid_cases(case))
            for mutation, invalid_case in invalid_cases:
                if (case.name, mutation) not in seen:
                    seen.add((case.name, mutation))
                    yield f"{case.name}, {mutation}", invalid_case


if __name__ == "__main__":
    calls_by_defect = defaultdict(list)
    for description, invalid_case in generate_invalid_calls(*sys.argv[1:2]):
        if defect := find_defect(description, invalid_case, ask_jax="--alone" not in sys.argv):
            calls_by_defect[defect].append(description)
    for defect, calls in sorted(calls_by_defect.items()):
        print(f"{defect} <- {calls[0]}" + f" (+{len(calls) - 1})" * (len(calls) > 1))
    sys.exit(bool(calls_by_defect))
