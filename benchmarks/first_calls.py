"""Time each workload's first call in a process of its own, and find that process's peak memory.

    python benchmarks/first_calls.py
    python benchmarks/first_calls.py wider untouched --stretch 10

pullback runs twice: with an empty cache on disk, and with what that run left there. Every process
first compiles a trivial function, so the time to start a compiler is counted once, at the top.
It needs Linux's /proc.
"""

import compileall
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median

import run

import pullback

STARTUP_SCRIPT = """
import time
start = time.perf_counter()
import {0}, {0}.numpy as jnp
{0}.jit({0}.grad(lambda x: jnp.sum(jnp.tanh(x) ** 2)))(jnp.ones(100)).block_until_ready()
print(time.perf_counter() - start)
import process_memory
print(process_memory.read_peak_bytes())
"""


def measure_startup(engine):
    """Return the seconds and peak MB of an import and a first `jit(grad(f))`, without a disk
    cache.
    """
    command, env = [sys.executable, "-c", STARTUP_SCRIPT.format(engine)], {"PULLBACK_CACHE_DIR": ""}
    output = subprocess.check_output(command, env=os.environ | env, cwd=Path(__file__).parent)
    seconds, peak_bytes = map(float, output.split())
    return seconds, peak_bytes / 1e6


def measure_first_call(name, case, options, temp_directory):
    """Return the seconds of the first call, and the process's peak MB after further calls."""
    engine = run.Engine(name, options, temp_directory)
    engine.send_request("start_compiler")
    seconds = engine.send_request("load", case, str(engine.result))
    engine.send_request("measure", 0)
    megabytes = engine.send_request("read_peak_bytes") / 1e6
    engine.process.communicate()
    return seconds, megabytes


def main():
    options, ratios = run.parse_options(__doc__), {}
    compileall.compile_dir(Path(pullback.__file__).parent, quiet=1)  # As pip did for JAX.
    rounds = [[measure_startup(name) for name in ("jax", "pullback")] for _ in range(9)]
    for name, runs in zip(("jax", "pullback"), zip(*rounds)):
        print("{} starts in {:.2f} s and {:.0f} MB.".format(name, *map(median, zip(*runs))))
    header = "JAX, ms", "cold, ms", "warm, ms", "JAX, MB", "pullback, MB"
    print(f"{'':26}", *(f"{cell:>12}" for cell in header))
    for case in dict.fromkeys(case for group, case in options.cases if group != "clipping"):
        with tempfile.TemporaryDirectory() as temp_directory:
            runs = [
                measure_first_call(name, case, options, temp_directory)
                for name in ("jax", *["pullback"] * 2)
            ]
        (jax, jax_megabytes), (cold, pullback_megabytes), (warm, _) = runs
        ratios[case] = jax / cold, jax / warm, pullback_megabytes / jax_megabytes
        cells = jax * 1e3, cold * 1e3, warm * 1e3, jax_megabytes, pullback_megabytes
        print(f"{case:26}", *(f"{cell:12,.0f}" for cell in cells), flush=True)
    cold, warm, _ = map(geometric_mean, zip(*ratios.values()))
    print(f"First calls are {cold:.2f}x as fast as JAX's, and {warm:.1f}x with a warm cache.")
    worst = max(ratios, key=lambda case: ratios[case][2])
    print(f"Peak memory is at most {ratios[worst][2]:.0%} of JAX's, in {worst}.")


if __name__ == "__main__":
    main()
