"""Time real-size models beside the peers, with their peak memory, and check that they agree.

    python benchmarks/real_size.py              # every model, about twelve minutes
    python benchmarks/real_size.py decode unet  # those with one of these in their names

Each model runs in a new process for each engine. A time is the median of the calls after the first.
"""

import argparse
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
from process_memory import read_peak_bytes

sys.path.append(str(Path(__file__).with_name("models")))
import specs

ENGINES = "jax", "torch", "pullback"
TOLERANCE = 2e-2
"""The relative difference allowed in the norm of a step's results, some of which are bfloat16."""


def measure_case(case, engine, min_seconds):
    """Return the measurements of `case` in this process, or None if `engine` cannot run it."""
    builder_name, *arguments = specs.CASES[case]
    module = importlib.import_module("torch_models" if engine == "torch" else "jax_models")
    if not (run_step := getattr(module, builder_name)(*arguments)):
        return None
    durations = []
    while len(durations) < 4 or sum(durations[1:]) < min_seconds:
        start = time.perf_counter()
        results = run_step()
        durations.append(time.perf_counter() - start)
        if len(durations) == 2:
            norm = float(np.linalg.norm([np.linalg.norm(np.asarray(x)) for x in results]))
        del results
    return {
        "first": durations[0],
        "steady": median(durations[1:]),
        "megabytes": read_peak_bytes() / 1e6,
        "norm": norm,
    }


def run_worker(case, engine, min_seconds):
    runner = ["-m", "pullback", "run"] if engine == "pullback" else []
    env = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    command = [
        sys.executable,
        *runner,
        __file__,
        case,
        "--worker",
        engine,
        "--seconds",
        str(min_seconds),
    ]
    return json.loads(subprocess.check_output(command, env=env | {"PULLBACK_CACHE_DIR": ""}))


def format_cell(result):
    if not result:
        return ""
    return "{steady:.3f} s, {megabytes:,.0f} MB, first {first:.1f} s".format_map(result)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=[""], help="parts of the models' names")
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=ENGINES,
        default=list(filter(importlib.util.find_spec, ENGINES)),
    )
    parser.add_argument("--seconds", type=float, default=2, help="per model and engine")
    parser.add_argument("--worker", choices=ENGINES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return print(json.dumps(measure_case(*options.names, options.worker, options.seconds)))
    if not (cases := [case for case in specs.CASES if any(name in case for name in options.names)]):
        parser.error(f"no model matches. They are {', '.join(specs.CASES)}.")
    ratios = {}
    print("| Model", *options.engines, "Speed", "Memory |", sep=" | ")
    for case in cases:
        results = {engine: run_worker(case, engine, options.seconds) for engine in options.engines}
        cells = list(map(format_cell, results.values()))
        ours, peers = results.pop("pullback", None), list(filter(None, results.values()))
        if ours and peers:
            if not all(abs(ours["norm"] / peer["norm"] - 1) < TOLERANCE for peer in peers):
                sys.exit(f"{case}: the results differ: {ours} and {peers}")
            speed = min(peer["steady"] for peer in peers) / ours["steady"]
            memory = ours["megabytes"] / min(peer["megabytes"] for peer in peers)
            ratios[case], cells = (speed, memory), [*cells, f"{speed:.2f}x", f"{memory:.0%}"]
        print(f"| `{case}`", *cells, sep=" | ", end=" |\n", flush=True)
    for title, group in ("Tuned", specs.TUNED_CASES), ("Untouched", specs.UNTOUCHED_CASES):
        if group_ratios := [ratios[case] for case in group if case in ratios]:
            speed, memory = map(geometric_mean, zip(*group_ratios))
            print(f"{title}: {speed:.2f}x the faster peer, in {memory:.0%} of the leaner's memory.")
    return None


if __name__ == "__main__":
    main()
