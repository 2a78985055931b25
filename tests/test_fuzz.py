"""Short seeded runs of the fuzzers, and tests of their checkers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
from fuzz.accuracy.checks import ContractChecker, check_program
from fuzz.accuracy.programs import FAMILY_WEIGHTS, generate_program
from numpy.testing import assert_allclose

import pullback.numpy as jnp
from pullback import jit
from pullback.core.array import as_array
from pullback.scipy.linalg import solve_triangular


def test_compiled_random_programs_match_numpy():
    # It forks, so it needs a subprocess.
    command = [sys.executable, "-m", "fuzz", "--count", "120"]
    run = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert run.stdout == "0 of 120 programs failed\n", run.stdout + run.stderr


def test_random_programs_meet_accuracy_contract():
    command = [sys.executable, "-m", "fuzz", "--accuracy", "--count", "140"]
    run = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert run.stdout == "0 of 140 programs failed\n", run.stdout + run.stderr


@pytest.mark.parametrize("lower", [True, False])
def test_batched_triangular_solve_keeps_rows_before_infinity_finite(lower):
    rng = np.random.default_rng(0)
    a = np.float32(rng.normal(size=(32, 10, 10)) + 8 * np.eye(10))
    b = np.float32(rng.normal(size=(32, 10, 1)))
    expected = scipy.linalg.solve_triangular(np.float64(a), b, lower=lower)
    b[:, 5] = np.inf
    actual = np.asarray(jit(lambda a, b: solve_triangular(a, b, lower=lower))(a, b))
    solved = slice(5) if lower else slice(6, None)
    assert_allclose(actual[:, solved], expected[:, solved], rtol=0, atol=1e-6)
    assert (actual[:, 5] == np.inf).all()


def compute_gram_form(a, b):
    return np.sum((a.T @ a) * (b @ b.T))


def compute_squared_norm(a, b):
    return jnp.sum((a @ b) ** 2)


def convolve(x, kernel):
    return jnp.convolve(x, kernel, "valid")


def convolve_by_fft(x, kernel):
    return np.fft.irfft(np.fft.rfft(x) * np.fft.rfft(kernel, x.size))[kernel.size - 1 :]


def solve_by_cramers_rule(a, b):
    (p, q), (r, s) = a
    return np.array([s * b[0] - q * b[1], p * b[1] - r * b[0]]) / (p * s - q * r)


def clip_gradient(g):
    return g / jnp.maximum(1, jnp.sqrt(jnp.sum(g * g)))


ONES = np.ones((2, 32))
IMPULSE = np.eye(16)[3]
# The violated clause, a program, an algebraically equal but unstable form, and their arguments.
UNSTABLE_FORMS = [
    ("error above bound", compute_squared_norm, compute_gram_form, [[[3001.1, -3000]] * 32, ONES]),
    ("flushed to zero", compute_squared_norm, compute_gram_form, [ONES.T * 1e-24, ONES * 1e15]),
    ("not finite", compute_squared_norm, compute_gram_form, [ONES.T * 1e-25, ONES * 1e25]),
    ("not finite", jnp.linalg.solve, solve_by_cramers_rule, [np.eye(2) * 1e20, [1e20, 1e20]]),
    ("not finite", clip_gradient, lambda g: g * g / (g * g), [[1e25]]),
    ("inexact zero", convolve, convolve_by_fft, [IMPULSE, [0.3, 0.7, 0.1]]),
    ("negative", convolve, convolve_by_fft, [IMPULSE, [0.3, 0.7, 0.1]]),
    ("infinity changed", compute_squared_norm, compute_gram_form, [[[np.inf, 1]], [[1], [-1]]]),
    (
        "NaN hidden",
        lambda a, b: jnp.outer(a, b).sum(),
        lambda a, b: a.sum() * b.sum(),
        [[np.inf, 1], [0, 1]],
    ),
]


@pytest.mark.parametrize(("clause", "function", "unstable_form", "args"), UNSTABLE_FORMS)
def test_contract_checker_rejects_unstable_forms(clause, function, unstable_form, args):
    arrays = [np.asarray(x, np.float32) for x in args]
    checker = ContractChecker(function, arrays)
    with np.errstate(all="ignore"):
        violations = checker.check_outputs(arrays, [unstable_form(*arrays)])
    assert clause in [violation.split(":")[0] for violation in violations]
    assert checker.check_outputs(arrays, checker.evaluate_reference(*map(as_array, arrays))) == []


@pytest.mark.parametrize("family", FAMILY_WEIGHTS, ids=lambda family: family.__name__)
def test_float32_reference_is_within_error_bound(family):
    check_program(generate_program(0, [family]), seed=0, compiled=False)
