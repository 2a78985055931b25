"""Time whole programs from a cold start, under JAX and under `pullback run`, and compare outputs.

    python benchmarks/cold_start.py                # all of examples/programs
    python benchmarks/cold_start.py cnn notebook --repeats 3 --markdown table.md
    python benchmarks/cold_start.py --record       # also save what JAX prints, for the tests

Each run is a new process with an empty cache of compiled code, which is how JAX starts by default.
Python's bytecode is there for both, as after `pip install`, however they were in fact installed.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median

import summary

from pullback.compat import comparison
from pullback.compat.comparison import RUNNERS, do_outputs_match

ROOT = Path(__file__).resolve().parents[1]
PROGRAMS = sorted((ROOT / "examples" / "programs").glob("*.py"))
JAX_OUTPUT_DIRECTORY = ROOT / "tests" / "jax_outputs"
WARM_UP_SCRIPT = """
import jax.experimental.ode, jax.flatten_util, jax.image, jax.scipy.optimize, jax.scipy.stats
import jax.scipy.ndimage, jax.scipy.signal, jax.scipy.sparse.linalg, scipy.fft, scipy.special
jax.jit(jax.numpy.linalg.inv)(jax.random.normal(jax.random.key(0), (99, 99)))
"""


def run_program(engine, *arguments):
    """Run a program and return its output, wall-clock seconds and CPU seconds."""
    result = comparison.run_on_engine(arguments, engine)
    if result.status:
        sys.exit(f"{arguments} failed under {engine}.")
    return result.output, result.seconds, result.cpu_seconds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="parts of programs' names")
    parser.add_argument("--repeats", type=int, default=1, help="runs to take the median of")
    parser.add_argument("--markdown", type=Path, help="where to write the table")
    parser.add_argument("--record", action="store_true", help="save what JAX prints")
    options = parser.parse_args()
    programs = [p for p in PROGRAMS if any(name in p.stem for name in options.names or [""])]
    if not programs or options.repeats < 1:
        parser.error("there is nothing to run.")

    with tempfile.TemporaryDirectory() as bytecode_directory:
        os.environ["PYTHONPYCACHEPREFIX"] = bytecode_directory
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        for engine in RUNNERS:
            run_program(engine, "-c", WARM_UP_SCRIPT)
        compare_programs(programs, options)


def compare_programs(programs, options):
    header = ["Program", "JAX, s", "pullback, s", "Ratio", "JAX, CPU s", "pullback, CPU s", "Ratio"]
    print(f"{header[0]:26}", *(f"{cell:>15}" for cell in header[1:]))
    rows, ratios, mismatched = [], {}, []
    for program in programs:
        jax_runs, pullback_runs = zip(
            *[[run_program(e, program) for e in RUNNERS] for _ in range(options.repeats)]
        )
        expected = jax_runs[0][0]
        if options.record:
            (JAX_OUTPUT_DIRECTORY / f"{program.stem}.txt").write_text(expected)
        if differing := [
            output for output, _, _ in pullback_runs if not do_outputs_match(output, expected)
        ]:
            print(f"JAX printed:\n{expected}pullback printed:\n{differing[0]}", file=sys.stderr)
            mismatched.append(program.stem)
        cells = []
        for column in 1, 2:
            jax, pullback = (
                median(measurement[column] for measurement in runs)
                for runs in (jax_runs, pullback_runs)
            )
            cells += [f"{jax:.2f}", f"{pullback:.2f}", f"{jax / pullback:.1f}x"]
            ratios.setdefault(program.stem, jax / pullback)
        rows.append([f"`{program.stem}`", *cells])
        print(f"{program.stem:26}", *(f"{cell:>15}" for cell in cells), flush=True)
    worst = min(ratios, key=ratios.get)
    conclusion = (
        f"In elapsed time, {geometric_mean(ratios.values()):.1f}x as fast as JAX in geometric "
        f"mean. The worst is {worst}, at {ratios[worst]:.1f}x."
    )
    print(conclusion)
    if options.markdown:
        parts = (
            f"On {summary.describe_machine(RUNNERS)} {conclusion}",
            summary.format_table(header, rows),
        )
        options.markdown.write_text("\n\n".join(parts) + "\n", "utf-8")
    if mismatched:
        sys.exit(f"These disagree with JAX: {' '.join(mismatched)}")


if __name__ == "__main__":
    main()
