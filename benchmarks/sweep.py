"""Time every public function beside JAX's, and list the worst ratios.

    python benchmarks/sweep.py --every 20            # a sample, in a few minutes
    python benchmarks/sweep.py linalg sort --modes jit grad --sizes large

The calls are the cases of the tests' table. A larger input is the case's own, repeated along its
first axis; a case that does not allow that is timed small only. `grad` and `vmap` are under `jit`.
Both engines get the same warm-up and the same number of rounds, whichever is ahead.
"""

import argparse
import functools
import itertools
import sys
import time
import warnings
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np

import pullback

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from table.test_table import CASES, Call, resolve

MODES, DTYPES = ["eager", "jit", "grad", "vmap"], ["float32", "float64"]
SIZES, BATCH_SIZE = {"small": 0, "medium": 1 << 14, "large": 1 << 17}, 8
ROUND_COUNT = 3
EAGER_WARM_UP_SECONDS = 0.1  # Repeated eager calls reach pullback's compiled tier.


def tile_arrays(arrays, element_count):
    largest = max(arrays, key=np.size)
    repeat_count = max(element_count // max(largest.size, 1), 2)
    return [
        np.concatenate([x] * repeat_count) if x.shape[:1] == largest.shape[:1] else x
        for x in arrays
    ]


def bind_function(engine, call):
    return functools.partial(call.apply, resolve(f"{engine.__name__}.{call.case.name}"))


def make_inputs(call, size, dtype):
    arrays = [x.astype(dtype) if x.dtype == np.float32 else x for x in call.arrays]
    if size == "small":
        return arrays
    if call.case.traceable:
        for engine in pullback, jax:
            trace = engine.make_jaxpr(bind_function(engine, call))
            small_line_count, large_line_count = (
                str(trace(*tile_arrays(arrays, n))).count("\n") for n in (0, 512)
            )
            if large_line_count > 8 * small_line_count + 8:
                raise ValueError("The program grows with the input.")
        results = pullback.eval_shape(call.run_pullback, *tile_arrays(arrays, SIZES[size]))
        if sum(y.size for y in results) > 32 * SIZES[size]:
            raise ValueError("The result grows faster than the input.")
    return tile_arrays(arrays, SIZES[size])


def prepare_call(engine, call, mode, arrays):
    """Return a warmed-up function that makes `call` with `engine` and waits for the result."""
    f = bind_function(engine, call)
    if mode == "grad":
        float_argnums = [index for index, x in enumerate(arrays) if x.dtype.kind == "f"]
        primal_function = f
        f = engine.grad(
            lambda *xs: sum((y * y).sum().real for y in primal_function(*xs)) * 1.0, float_argnums
        )
    elif mode == "vmap":
        f, arrays = engine.vmap(f), [np.stack([x] * BATCH_SIZE) for x in arrays]
    f, args = f if mode == "eager" else engine.jit(f), engine.device_put(arrays)

    def run_call():
        for y in f(*args)[-1:]:
            getattr(y, "block_until_ready", int)()

    run_call()
    return run_call


def measure_seconds(run, min_seconds=0.004):
    start, call_count = time.perf_counter(), 0
    while not call_count or time.perf_counter() < start + min_seconds:
        run()
        call_count += 1
    return (time.perf_counter() - start) / call_count


def measure_best_seconds(runs, warm_up_seconds):
    """Return the best time of each of `runs`, in alternating rounds after the same warm-up."""
    for run in runs:
        measure_seconds(run, warm_up_seconds)
    rounds = [[measure_seconds(run) for run in runs] for _ in range(ROUND_COUNT)]
    return [min(times) for times in zip(*rounds)]


def benchmark_call(call, mode, size, dtype):
    """Return the seconds of JAX and of pullback, or None if either does not support `call`."""
    with jax.enable_x64(dtype == "float64"), pullback.enable_x64(dtype == "float64"):
        try:
            arrays = make_inputs(call, size, dtype)
            run_jax = prepare_call(jax, call, mode, arrays)
        except Exception:
            return None
        try:
            run_pullback = prepare_call(pullback, call, mode, arrays)
        except (TypeError, ValueError, NotImplementedError, MemoryError) as error:
            print(f"rejected: {call.case.name} {mode} {size}: {str(error).splitlines()[0]}")
            return None
        warm_up_seconds = EAGER_WARM_UP_SECONDS if mode == "eager" else 0
        return measure_best_seconds([run_jax, run_pullback], warm_up_seconds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=[""], help="parts of rows' labels")
    parser.add_argument("--every", type=int, default=1, help="take one function in so many")
    parser.add_argument("--first", type=int, default=0, help="the first to take")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    pullback.configuration.adopt_jax_dialect()
    matching_labels = [label for label in CASES if any(name in label for name in options.names)]
    labels = list({CASES[label].name: label for label in reversed(matching_labels)}.values())[::-1]
    ratios = {}
    for label in labels[options.first :: options.every]:
        for case in itertools.product(options.modes, options.sizes, options.dtypes):
            if times := benchmark_call(Call(CASES[label]), *case):
                ratio = ratios[label, *case] = times[0] / times[1]
                if ratio < 1:
                    timings = f"{times[0] * 1e6:,.0f} against {times[1] * 1e6:,.0f} µs"
                    print(f"{ratio:5.2f}x  {label} {' '.join(case)}: {timings}", flush=True)
        jax.clear_caches()
    for mode, size in itertools.product(options.modes, options.sizes):
        if group_ratios := [ratio for key, ratio in ratios.items() if key[1:3] == (mode, size)]:
            slower_count, mean = (
                sum(ratio < 1 for ratio in group_ratios),
                geometric_mean(group_ratios),
            )
            print(
                f"{mode} {size}: {mean:.2f}x in {len(group_ratios)} calls, behind in {slower_count}"
            )
    for key in sorted(ratios, key=ratios.get)[:10]:
        print(f"worst: {ratios[key]:.2f}x", *key)


if __name__ == "__main__":
    main()
