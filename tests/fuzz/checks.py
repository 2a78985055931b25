"""The properties that every program must have."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import pullback
from fuzz.reference import InexactResult, Reference
from pullback.core import settings
from pullback.core.array import Concrete, as_array


def run_compiled(f, args, machine):
    with machine.activate() as copy_with_guard_pages:
        is_donated = "donation" in machine.overrides
        copy_values = (lambda x: x.values.copy()) if is_donated else copy_with_guard_pages
        jitted = pullback.jit(f, donate_argnums=range(len(args) * is_donated))
        results = jitted(*[Concrete(x.aval, copy_values(x)) for x in args])
        return [np.asarray(y) for y in results]


def run_reference(f, args, exact):
    with Reference(exact):
        return [y.values for y in f(*args)]


def check_against_reference(program, machine):
    f, args = program.build_function(), [program.values[name] for name in program.inputs]
    with settings.override(check_bounds=program.check_bounds):
        (_check_smooth if program.smooth else _check_exact)(f, args, machine)


def _check_exact(f, args, machine):
    try:
        expected_results = run_reference(f, args, exact=True)
    except InexactResult:  # Only a shrunk program gets here.
        return
    for actual, reference in zip(run_compiled(f, args, machine), expected_results, strict=True):
        assert_identical(actual, reference)


def assert_identical(actual, reference):
    if reference.dtype.name == "bfloat16":  # NumPy does not recognize bfloat16 NaNs.
        actual, reference = actual.astype(np.float32), reference.astype(np.float32)
    assert_array_equal(actual, reference, strict=True)


def make_differentiated_loss(f, args):
    """Return the indices of float64 `args`, a scalar loss of `f`, and its value-and-gradient."""
    float_argnums = [index for index, x in enumerate(args) if x.dtype == np.float64]

    def compute_loss(*args):
        results = [pullback.numpy.sin(y).sum() for y in f(*args) if y.dtype == np.float64]
        return sum(results, np.float64(0)) + args[float_argnums[0]].sum()

    def compute_loss_and_gradient(*args):
        value, gradient = pullback.value_and_grad(compute_loss, float_argnums)(*args)
        return [value, *gradient]

    return float_argnums, compute_loss, compute_loss_and_gradient


def _check_smooth(f, args, machine):
    """Check a gradient against NumPy, across thread counts, and against finite differences."""
    float_argnums, compute_loss, compute_loss_and_gradient = make_differentiated_loss(f, args)
    if not float_argnums:
        return
    results = run_compiled(compute_loss_and_gradient, args, machine)
    rerun_results = run_compiled(
        compute_loss_and_gradient, args, replace(machine, threads=machine.threads % 4 + 3)
    )
    assert [y.tobytes() for y in results] == [y.tobytes() for y in rerun_results], (
        "threads changed the bits"
    )
    for actual, reference in zip(
        results, run_reference(compute_loss_and_gradient, args, exact=False), strict=True
    ):
        assert_allclose(actual, reference, rtol=0, atol=1e-8 * (1 + abs(reference).max(initial=0)))

    rng = np.random.default_rng(0)
    direction = {n: rng.normal(size=args[n].shape) for n in float_argnums}

    def evaluate_at_step(step):
        perturb = lambda n, x: as_array(np.asarray(x.values + step * direction[n]))
        perturbed = [perturb(n, x) if n in direction else x for n, x in enumerate(args)]
        return run_reference(lambda *xs: [compute_loss(*xs)], perturbed, exact=False)[0]

    derivative = sum((g * direction[n]).sum() for n, g in zip(float_argnums, results[1:]))
    center_value, tolerance = evaluate_at_step(0), 1e-4 * (1 + abs(derivative))
    forward_difference, backward_difference = (
        (evaluate_at_step(step) - center_value) / step for step in (1e-7, -1e-7)
    )
    # Otherwise the loss is not differentiable here.
    if abs(forward_difference - backward_difference) < tolerance:
        assert_allclose(
            derivative, (forward_difference + backward_difference) / 2, rtol=0, atol=tolerance
        )
