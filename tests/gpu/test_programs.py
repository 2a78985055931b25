"""Whole programs on a GPU: the examples, and random ones."""

import subprocess
import sys

import numpy as np
import pytest
import test_examples
from fuzz import checks
from fuzz.operations import OPERATIONS
from fuzz.programs import generate_random_program
from test_programs import cold_start

import pullback
from gpu.schedules import randomize_schedules
from pullback.core import settings


@pytest.mark.parametrize("script", test_examples.SCRIPTS, ids=lambda path: path.stem)
def test_example(gpu, script):
    test_examples.check_example_output(script, "--device", "gpu")


@pytest.mark.parametrize("program", cold_start.PROGRAMS, ids=lambda path: path.stem)
def test_program_output_matches_jax(gpu, program):
    command = [sys.executable, "-m", "pullback", "run", "--device", "gpu", program]
    actual = subprocess.check_output(command, text=True)
    expected = (cold_start.JAX_OUTPUT_DIRECTORY / f"{program.stem}.txt").read_text()
    assert cold_start.do_outputs_match(actual, expected), (
        f"JAX printed:\n{expected}pullback printed:\n{actual}"
    )


def check_random_program(device, seed):
    program = generate_random_program(seed, OPERATIONS)
    f, args = program.build_function(), [program.values[name] for name in program.inputs]
    real, _, with_gradient = checks.make_differentiated_loss(f, args)
    f = with_gradient if program.smooth and real else f
    with settings.override(check_bounds=program.check_bounds):
        expected = checks.run_reference(f, args, exact=not program.smooth)
        with randomize_schedules(seed), pullback.default_device(device):
            actual = pullback.jit(f)(*pullback.device_put(args, device))
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        if program.smooth:
            np.testing.assert_allclose(
                actual_leaf, expected_leaf, 0, 1e-8 * (1 + abs(expected_leaf * 1.0).max(initial=0))
            )
        else:
            checks.assert_identical(np.asarray(actual_leaf), expected_leaf)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(60))
def test_random_program(device, seed):
    check_random_program(device, seed)
