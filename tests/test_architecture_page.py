"""Check that the paths and IR listings in the contributors' pages match the code."""

import re
from pathlib import Path

import pytest
from processes import run_in_subprocess

import pullback
import pullback.numpy as jnp

ROOT = Path(__file__).parents[1]
ARCHITECTURE = ROOT / "docs" / "architecture.md"
BASE_DIRECTORIES = ".", "src/pullback", "src/pullback/backends/cpu", "src/pullback/backends/cuda"


@pytest.mark.parametrize("page", [ARCHITECTURE, ROOT / "CONTRIBUTING.md"], ids=lambda x: x.name)
def test_paths_exist(page):
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", page.read_text("utf-8"))
    assert paths
    assert [x for x in paths if not any((ROOT / y / x).exists() for y in BASE_DIRECTORIES)] == []


def print_gradient_forms():
    gradient = pullback.grad(lambda x: jnp.sum(x**2 * 3 + x))
    report = pullback.explain(gradient, show=False, seconds=0.001)(jnp.ones(100, jnp.float32))
    for name in "graph", "rewritten", "stages", "loops":
        print(report.form(name))


def test_listings_match_compiler_output():
    output = run_in_subprocess(print_gradient_forms, PULLBACK_TARGET="avx2")
    output = re.sub(r"(?m)^ *#.*\n", "", output)
    _, *listings = re.findall(r"(?s)```text\n(.*?)```", ARCHITECTURE.read_text("utf-8"))
    assert len(listings) == 4
    assert output.startswith("".join(listings))
