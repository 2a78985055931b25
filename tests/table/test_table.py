"""Test every public function against its oracles. The cases are in `cases/`, one file per subject.

Each file has a list `CASES`, and may have a dict `TESTED_ELSEWHERE` that maps each function that no
case can express to the test file that covers it.
"""

import functools
import importlib
import inspect
import pkgutil
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from eager_thresholds import force_eager_compilation
from numpy.testing import assert_allclose, assert_array_equal

import pullback
from pullback.core import dtypes, settings, tree
from pullback.core.array import as_array
from pullback.core.errors import is_formatted_error
from table import cases as cases_package

CASE_MODULES = [
    importlib.import_module(f"table.cases.{module_info.name}")
    for module_info in pkgutil.iter_modules(cases_package.__path__)
]
CASES = {
    f"{file.__name__.rpartition('.')[2]}-{case.name}-{index}": case
    for file in CASE_MODULES
    for index, case in enumerate(file.CASES)
}
WIDE_DTYPES = (np.float64, np.complex128)
LIBRARIES = ["numpy", "lax", "nn", "random", "scipy", "ops", "image"]


def resolve(path):
    return pkgutil.resolve_name(path)


def get_default_oracle(name):
    if name.startswith(("numpy.", "scipy.")):
        try:
            return resolve(name)
        except (AttributeError, ImportError):
            pass
    return resolve(f"jax.{name}")


class Call:
    """A test case as a function of only its array arguments, which returns a flat list."""

    def __init__(self, case):
        self.case = case
        self.leaves, self.structure = tree.flatten((case.args, case.kwargs))
        self.arrays = [x for x in self.leaves if isinstance(x, np.ndarray)]
        self.run_pullback = functools.partial(self.apply, resolve(f"pullback.{case.name}"))

    def apply(self, function, *arrays):
        remaining = iter(arrays)
        leaves = [next(remaining) if isinstance(x, np.ndarray) else x for x in self.leaves]
        args, kwargs = self.structure.unflatten(leaves)
        through = self.case.through or (lambda f, *args, **kwargs: f(*args, **kwargs))
        return jax.tree.leaves(through(function, *args, **kwargs))


def assert_close(actual, expected, tolerance):
    assert len(actual) == len(expected)
    for actual_array, expected_array in zip(actual, expected):
        actual_array, expected_array = np.asarray(actual_array), np.asarray(expected_array)
        assert actual_array.shape == expected_array.shape
        if actual_array.dtype.kind in "biu":
            assert_array_equal(actual_array, expected_array)
            continue
        # The tolerance is stated for 23 bits of precision, and scales with the dtype's.
        mantissa_bits = pullback.core.dtypes.finfo(actual_array.dtype).nmant
        scaled_tolerance = tolerance * {7: 1e3, 10: 1e2, 23: 1, 52: 1e-6}[mantissa_bits]
        actual_array, expected_array = (
            actual_array.astype(complex),
            expected_array.astype(actual_array.dtype).astype(complex),
        )
        magnitudes = np.abs(expected_array[np.isfinite(expected_array)])
        scale = min(magnitudes.max(initial=0), 1e3)  # One huge element must not hide other errors.
        for part in np.real, np.imag:
            assert_allclose(
                part(actual_array), part(expected_array), scaled_tolerance, scaled_tolerance * scale
            )


def check_against_oracles(call, actual):
    case = call.case
    oracle = resolve(f"jax.{case.name}") if case.oracle == "jax" else case.oracle
    needs_x64 = any(x.dtype.name.endswith(("t64", "128")) for x in call.arrays)
    with warnings.catch_warnings(action="ignore"), jax.enable_x64(needs_x64):
        expected = call.apply(oracle or get_default_oracle(case.name), *call.arrays)
        assert_close(actual, expected, case.tolerance)
        if case.like_jax:
            jax_function = functools.partial(call.apply, resolve(f"jax.{case.name}"))
            types = (jax.eval_shape if case.traceable else lambda f, *xs: f(*xs))(
                jax_function, *call.arrays
            )
            list_types = lambda ys: [(y.shape, y.dtype) for y in ys if hasattr(y, "dtype")]
            if all(hasattr(y, "dtype") for y in actual):
                assert list_types(actual) == list_types(types)


def check_repeated_calls(call, arrays, first_results):
    """Check that results stay identical as a repeated call is cached and then compiled."""
    with force_eager_compilation():
        repeats = [call.run_pullback(*arrays) for _ in range(4)]
    for results in repeats:
        for x, y in zip(first_results, results, strict=True):
            assert type(x) is type(y) and getattr(x, "aval", x) == getattr(y, "aval", y)
            assert repr(np.asarray(x).tolist()) == repr(np.asarray(y).tolist())


def generate_variants(x):
    """Return arrays of the type of `x` with other values, the most likely to be valid first."""
    if dtypes.is_inexact(x.dtype):
        with np.errstate(invalid="ignore"):
            variants = [x * x.dtype.type(0.96875), np.roll(x, 1), x + x.dtype.type(0.03125)]
    elif x.dtype == bool:
        variants = [np.roll(x, 1), ~x]
    else:
        variants = [np.roll(x, 1), x - np.sign(x), x + x.dtype.type(1)]
    return [np.asarray(y) for y in variants if not np.array_equal(x, y)]


def make_second_example(call):
    """Return operands that each differ from the case's, including indices, masks and keys."""
    example = list(call.arrays)
    for index, x in enumerate(call.arrays):
        variants = generate_variants(x)
        if not variants or dtypes.is_inexact(x.dtype):
            example[index] = variants[0] if variants else x
            continue
        for example[index] in variants:
            try:
                call.run_pullback(*map(as_array, example))
            except (IndexError, ValueError) as exception:  # It is outside the function's domain.
                assert is_formatted_error(exception)
            else:
                break
        else:
            pytest.fail(f"No variant of operand {index} is valid.")
    return example


def check_mapped_operands(call, first_results, example, is_mapped):
    """Compare a loop with `vmap` over the case's operands and `example`, where `is_mapped`."""
    operands = list(zip(call.arrays, example, is_mapped))
    second_results = call.run_pullback(*[as_array(y if mapped else x) for x, y, mapped in operands])
    expected = [np.stack(pair) for pair in zip(first_results, second_results, strict=True)]
    in_axes = tuple(-1 if mapped else None for mapped in is_mapped)
    args = [np.stack([x, y], -1) if mapped else as_array(x) for x, y, mapped in operands]
    assert_close(pullback.vmap(call.run_pullback, in_axes)(*args), expected, call.case.tolerance)


def check_vmap(call, first_results):
    example = make_second_example(call)
    is_discrete = [not dtypes.is_inexact(x.dtype) for x in call.arrays]
    has_inexact_result = any(dtypes.is_inexact(np.asarray(y).dtype) for y in first_results)
    if not has_inexact_result and not is_discrete[0]:
        example[0] = np.asarray(np.flip(example[0]))  # Scaling alone changes no order or sign.
    for x, y, discrete in zip(call.arrays, example, is_discrete):
        assert not (discrete and x.size and np.array_equal(x, y))
    check_mapped_operands(call, first_results, example, [True] * len(example))
    if any(is_discrete) and not all(is_discrete):  # Unmapped operands take other batching paths.
        check_mapped_operands(call, first_results, example, is_discrete)


def check_derivatives(call):
    """Compare two orders of `jvp` and `grad` with central differences, in float64."""
    inexact = [dtypes.is_inexact(x.dtype) for x in call.arrays]
    primals = [
        x.astype(complex if x.dtype.kind == "c" else float)
        for x, is_inexact in zip(call.arrays, inexact)
        if is_inexact
    ]
    rng = np.random.default_rng(0)

    def sample_like(x):
        parts = [rng.uniform(-1, 1, x.shape) for _ in range(2)]
        return np.asarray(parts[0] + 1j * parts[1] if x.dtype.kind == "c" else parts[0], x.dtype)

    def evaluate(function, to_array, *xs):
        remaining = iter(xs)
        ys = function(
            *[
                to_array(next(remaining) if is_inexact else x)
                for x, is_inexact in zip(call.arrays, inexact)
            ]
        )
        return [y for y in ys if hasattr(y, "dtype")]

    def compute_wide_outputs(*xs):
        return [y for y in evaluate(call.run_pullback, as_array, *xs) if y.dtype in WIDE_DTYPES]

    def compute_inner_product(xs, ys):
        return sum((x * y).sum().real for x, y in zip(xs, ys))

    step, directions = 1e-6, [sample_like(x) for x in primals]
    outputs, tangents = pullback.jvp(
        functools.partial(evaluate, call.run_pullback, as_array), primals, directions
    )
    assert [(t.shape, t.dtype) for t in tangents] == [
        (y.shape, dtypes.to_tangent(y.dtype)) for y in outputs
    ]
    if any(dtypes.is_inexact(y.dtype) and y.dtype not in WIDE_DTYPES for y in outputs):
        # Rounding to a narrower dtype defeats finite differences, so JAX is the oracle.
        function = resolve(f"jax.{call.case.name}") if call.case.like_jax else call.case.oracle
        oracle = functools.partial(call.apply, function)
        with jax.enable_x64():
            oracle = functools.partial(evaluate, oracle, jax.numpy.asarray)
            _, expected = jax.jvp(oracle, primals, directions)
        drop_float0 = lambda ts: [t for t in ts if t.dtype != dtypes.float0]
        assert_close(drop_float0(tangents), drop_float0(expected), call.case.tolerance)
    if not (weights := [sample_like(y) for y in outputs if y.dtype in WIDE_DTYPES]):
        return  # Every output was checked above.
    f = lambda xs: compute_inner_product(compute_wide_outputs(*xs), weights)
    directional_derivative = lambda xs: compute_inner_product(pullback.grad(f)(xs), directions)
    for function in f, directional_derivative:
        endpoints = [
            [np.asarray(x + h * d) for x, d in zip(primals, directions)] for h in (step, -step)
        ]
        finite_difference = float(function(endpoints[0]) - function(endpoints[1])) / (2 * step)
        value, forward = pullback.jvp(function, (primals,), (directions,))
        backward = compute_inner_product(pullback.grad(function)(primals), directions)
        # Rounding leaves central differences about 1e-10 of the value, and a margin of 1e4.
        atol = call.case.tolerance / 20 * max(1, abs(float(value)), abs(finite_difference))
        assert_allclose(
            [float(forward), float(backward)], finite_difference, 0, atol, equal_nan=False
        )


@pytest.mark.parametrize("label", CASES)
def test_case_matches_oracles(label):
    call = Call(CASES[label])
    needs_x64 = any(x.dtype.name.endswith(("t64", "128")) for x in call.arrays)
    with settings.override(enable_x64=needs_x64):
        arrays = [as_array(x) for x in call.arrays]
        actual = call.run_pullback(*arrays)
        check_against_oracles(call, actual)
        check_repeated_calls(call, arrays, actual)
        if call.case.traceable:
            assert_close(pullback.jit(call.run_pullback)(*arrays), actual, call.case.tolerance)
            if arrays:
                check_vmap(call, actual)
    has_inexact_operand = any(dtypes.is_inexact(x.dtype) for x in call.arrays)
    if call.case.traceable and call.case.smooth and has_inexact_operand:
        with settings.override(enable_x64=True):
            check_derivatives(call)


def iter_public_functions(module):
    for name in getattr(module, "__all__", None) or dir(module):
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if name.startswith("_"):
            continue
        if inspect.ismodule(value):
            if value.__name__ == path and name in getattr(module, "__all__", ()):
                yield from iter_public_functions(value)
        elif callable(value) and not isinstance(value, type):
            yield path.removeprefix("pullback."), value


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_public_function_has_a_case(library):
    tested_elsewhere = {
        k: v for file in CASE_MODULES for k, v in getattr(file, "TESTED_ELSEWHERE", {}).items()
    }
    for name, test_file in tested_elsewhere.items():
        assert name.rpartition(".")[2] in (Path(__file__).parents[1] / test_file).read_text()
    # A function with several names needs a case under only one of them.
    covered = {
        id(resolve(f"pullback.{n}")) for n in [*tested_elsewhere, *(r.name for r in CASES.values())]
    }
    functions = iter_public_functions(importlib.import_module(f"pullback.{library}"))
    assert [name for name, function in functions if id(function) not in covered] == []
