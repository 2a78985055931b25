"""How the CNN of examples/distributed scales from one process to two, each on a core of its own.

    python benchmarks/distributed.py [--batch 32] [--rounds 9]

Each process has `--batch` images, so perfect scaling keeps a step's time the same. The jobs take
turns, and a figure is the median over the rounds of a job's mean. It needs Linux and MPICH.
"""

import argparse
import json
import math
import os
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[1] / "examples/distributed/cnn.py"
TCP_ENVIRONMENT = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
JOBS = {
    "1 process": (1, {}),
    "2, shared memory": (2, {}),
    "2, TCP on loopback": (2, TCP_ENVIRONMENT),
}
NETWORKS = {"10 Gb/s, 25 µs": (25e-6, 10e9 / 8), "100 Gb/s, 2 µs": (2e-6, 100e9 / 8)}
"""Assumed, not measured: the latency of one hop in seconds, and the bandwidth in bytes/s."""
CALL_COUNT = 500


def time_call(call, count=CALL_COUNT):
    for _ in range(count // 10 + 1):
        call()
    start = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - start) / count


def measure_step(batch):
    """Time the training step, and then only its collectives. Runs in each process of a job."""
    import jax

    from pullback.compiler.spmd.executable import build_local_graph

    jax.distributed.initialize()
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[jax.process_index()]])
    cnn, mesh = runpy.run_path(str(EXAMPLE)), jax.make_mesh((jax.device_count(),), ("batch",))
    step, params = cnn["train_step"](mesh), cnn["init"](jax.random.key(0))
    args = params, params, *cnn["batch"](mesh, np.arange(batch * jax.process_count()))
    nodes = build_local_graph(step.trace(*args).jaxpr.graph, jax.tree.leaves(args))[0].nodes
    sizes = [node.inputs[0].aval.size for node in nodes if hasattr(node.primitive, "message")]

    def reduce_sequentially(xs):
        """All-reduce each of `xs`, serialized by a data dependence as in the training step."""
        sums = []
        for x in xs:
            sums.append(jax.lax.psum(x + (sums[-1][0] if sums else 0), "batch"))
        return sums

    communication_loop = jax.pmap(
        lambda xs: jax.lax.fori_loop(0, 100, lambda _, xs: reduce_sequentially(xs), xs),
        "batch",
        axis_size=jax.device_count(),
    )
    zeros = [jax.numpy.zeros((1, size)) for size in sizes]
    times = time_call(lambda: step(*args)), time_call(lambda: communication_loop(zeros), 10) / 100
    if jax.process_index() == 0:
        print(json.dumps([*times, [4 * size for size in sizes]]))


def estimate_communication_seconds(sizes, machine_count, latency, bandwidth):
    """Estimate seconds per step: log n hops to synchronize, plus the faster all-reduce
    algorithm.
    """
    hops = math.log2(machine_count)
    doubling = lambda size: hops * (latency + size / bandwidth)
    halving = lambda size: 2 * hops * latency + 2 * size * (1 - 1 / machine_count) / bandwidth
    return sum(hops * latency + min(doubling(size), halving(size)) for size in sizes)


def print_report(batch, round_count):
    measurements = {name: [] for name in JOBS}
    for _ in range(round_count):
        for name, (count, environment) in JOBS.items():
            command = [
                "mpiexec",
                "-n",
                str(count),
                sys.executable,
                "-m",
                "pullback",
                "run",
                __file__,
            ]
            environment = os.environ | environment | {"PULLBACK_NUM_THREADS": "1"}
            text = subprocess.check_output(
                [*command, "--measure", f"--batch={batch}"], env=environment
            )
            measurements[name].append(json.loads(text))
    median = lambda name, column: statistics.median(row[column] for row in measurements[name])
    single_process_seconds, sizes = median("1 process", 0), measurements["2, shared memory"][0][2]
    print(f"{batch} images a process. A step sends {len(sizes)} messages, of {sizes} bytes.\n")
    print("| Job | Step, µs | Images a second | Of perfect scaling | Messages alone, µs |")
    print("|---|--:|--:|--:|--:|")
    for name, (count, _) in JOBS.items():
        step, messages = median(name, 0), f"{median(name, 1) * 1e6:.0f}" if count > 1 else ""
        cells = (
            f"{step * 1e6:,.0f}",
            f"{count * batch / step:,.0f}",
            f"{single_process_seconds / step:.0%}",
            messages,
        )
        print(f"| {name} | {' | '.join(cells)} |")
    print("\n| Assumed network | Machines | Estimated messages, µs | Estimated scaling |")
    print("|---|--:|--:|--:|")
    for name, network in NETWORKS.items():
        for machine_count in 8, 64:
            cost = estimate_communication_seconds(sizes, machine_count, *network) + median(
                "2, shared memory", 1
            )
            print(
                f"| {name} | {machine_count} | {cost * 1e6:,.0f} | "
                f"{single_process_seconds / (single_process_seconds + cost):.0%} |"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    measure_step(options.batch) if options.measure else print_report(options.batch, options.rounds)
