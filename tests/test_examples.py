"""Run each example, an unmodified JAX script, under `pullback run`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = sorted(EXAMPLES.glob("*.py"))

# For each script, its arguments and the patterns that its output must hold, in order.
EXPECTED = {
    "convolution_layouts": (["2"], [
        r"0 spatial axes: \(2, 4\), each element 3",
        r"3 spatial axes: \(2, 4, 6, 6, 6\), each element 81",
        r"gradient: \(2, 3, 224, 224\)", "without jit: True", "right inside: True",
        "The gradient of an array", "scalar", r"\[2,64,222,222\]",
        r"convolution_layouts\.py:\d+", r"(?=.*\.sum\(\))(?=.*vjp)(?=.*jacobian)",
        "The output as the input", "64 channels", "expects 3", r"convolution_layouts\.py:\d+",
        r"\[2,64,222,222\]", "NCHW", r"\[64,3,3,3\]", "OIHW", "output passed as its input",
    ]),
    "per_example_gradients": ([], [
        r"\(11, 10\)", "batch's gradient: True", r"per_example_gradients\.py:\d+",
        r"`W1` +f32\[10\]", r"`b` +f32\[1,10\]", r"`x` +f32\[11\]", r"`y` +f32\[11\]",
        r"in_axes=\(None, None, None, 0, 0\)",
    ]),
    "batched_jacobian": ([], ["equals A: True"] * 3),
    "sparse_newton": (["40", os.devnull], [
        r"1,600 unknowns, 13,924 non-zeros", r"step 1: residual", r"converged in [3-9] steps",
    ]),
    "pytree_class": ([], [
        r"layer: MyLinear\(", r"1\., 2\.", r"tree_map: MyLinear\(", r"2\., 4\.",
        r"vmap: \[ 4\. 25\.\]", r"jit: 4\.0", r"grad: \[ 4\. -4\.\] 4\.0",
        r"hessian: \[\[2\.0, -2\.0\], \[-2\.0, 2\.0\]\] \[ 2\. -2\.\] 2\.0",
    ]),
    "grouped_convolution": ([], [r"\(3, 32, 32\)", r"\(32,\) all 40: True", "own group: True"]),
    "tour": ([], [
        r"32 groups: [\d.]+x as fast", r"JAX +[\d.]+ ms a call", "alone: True", "pullback compare",
    ]),
}  # fmt: skip


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_example_output_matches_patterns(script):
    check_example_output(script)


def check_example_output(script, *options):
    arguments, patterns = EXPECTED[script.stem]
    command = [sys.executable, "-m", "pullback", "run", *options, script, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, "")
    remaining_output = process.stdout
    for pattern in patterns:
        match = re.search(pattern, remaining_output, re.DOTALL)
        assert match, f"{pattern!r} is missing from, or out of order in:\n{process.stdout}"
        remaining_output = remaining_output[match.end() :]
