"""End-to-end programs print the same output as under JAX, and the benchmarks run.

JAX takes minutes on these programs, so its output is stored in `jax_outputs/`. After changing a
program, run `python benchmarks/cold_start.py <its name> --record`.
"""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
sys.path.append(str(BENCHMARKS))

import cold_start  # noqa: E402


@pytest.mark.parametrize("program", cold_start.PROGRAMS, ids=lambda path: path.stem)
def test_program_output_matches_jax(program):
    actual, _, _ = cold_start.run_program("pullback", program)
    expected = (cold_start.JAX_OUTPUT_DIRECTORY / f"{program.stem}.txt").read_text()
    assert cold_start.do_outputs_match(actual, expected), (
        f"JAX printed:\n{expected}pullback printed:\n{actual}"
    )


def test_benchmark_writes_table_and_chart(tmp_path):
    table, chart = tmp_path / "table.md", tmp_path / "chart.svg"
    command = [sys.executable, BENCHMARKS / "run.py", "call_scalar", "matmul", "--seconds", "0.01"]
    command += ["--engines", "pullback", "jax", "--markdown", table, "--chart", chart]
    assert "Geometric mean of 3:" in subprocess.check_output(command, text=True)
    assert "of the all-core multiply-add peak" in table.read_text("utf-8")
    assert table.read_text("utf-8").count("| `") == 3
    labels = {element.text for element in ElementTree.parse(chart).iter()}
    assert {"call_scalar", "matmul", "batched_matmul"} <= labels
