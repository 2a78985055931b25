"""How memory grows with the number of shapes, and compile time with the size of a program.

    python benchmarks/growth.py memory [shapes]
    python benchmarks/growth.py time [operations] [program ...]
    python benchmarks/growth.py threads [most]

Compile times are CPU time, with the cache on disk turned off. `measure_memory` needs Linux's /proc.
"""

import argparse
import gc
import os
import time
import timeit
from pathlib import Path

import numpy as np

import pullback
import pullback.numpy as jnp


def read_resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def measure_memory(shape_count):
    f = pullback.jit(lambda x: (x * 2 + 1).sum(0))
    f(np.ones((1, 1), np.float32))
    print(f"{'shapes':>8} {'MB':>8} {'kB a shape':>11} {'ms a shape':>11}")
    step, initial_bytes = max(shape_count // 10, 1), read_resident_bytes()
    for start in range(0, shape_count, step):
        previous_bytes, start_time = read_resident_bytes(), time.process_time()
        for n in range(start, start + step):
            f(np.ones((2 + n // 100, 1 + n % 100), np.float32))
        seconds, current_bytes = time.process_time() - start_time, read_resident_bytes()
        growth_mb, kb_per_shape = (
            (current_bytes - initial_bytes) / 1e6,
            (current_bytes - previous_bytes) / step / 1e3,
        )
        print(
            f"{start + step:8} {growth_mb:8.1f} {kb_per_shape:11.1f} {seconds / step * 1e3:11.2f}"
        )


# Each program has about `n` operations. Constants differ, so that few kernels are equal.


def chain(x, n):
    for i in range(n // 2):
        x = x * (1 + i * 1e-6) + 0.5
    return x


def scalars(x, n):
    a, b = x[0], x[1]
    for i in range(n // 4):
        a, b = a + b * (i * 1e-6), b - a * 0.01
    return a, b


def reductions(x, n):
    for i in range(n // 3):
        x = x - x.sum() * (i * 1e-6)
    return x


def products(x, n):
    w = x.reshape(16, 16)
    h = w
    for i in range(n // 3):
        h = jnp.tanh(h @ w + i)
    return h


def updates(x, n):
    for i in range(n // 4):
        x = x.at[i % 256].set(x[(7 * i + 1) % 256] + i)
    return x


def outputs(x, n):
    return [x * i + 1 for i in range(n // 2)]


def terms(x, n):
    return sum(x * i for i in range(n // 2))


def gradient(x, n):
    def loss(y):
        for i in range(n // 5):
            y = y * y + i
        return y.sum()

    return pullback.grad(loss)(x)


PROGRAMS = {
    f.__name__: f for f in (chain, scalars, reductions, products, updates, outputs, terms, gradient)
}


def measure_compile_time(operation_count, names):
    sizes, x = [operation_count // 16, operation_count // 4, operation_count], jnp.ones(256)
    pullback.jit(jnp.sin)(x)
    print(f"{'seconds':12}", *[f"{n:8}" for n in sizes], "  exponent")
    for name in names:
        seconds = []
        for n in sizes:
            pullback.clear_caches()
            gc.collect()
            start_time = time.process_time()
            pullback.jit(PROGRAMS[name], static_argnums=1)(x, n)
            seconds.append(time.process_time() - start_time)
        exponent = np.log(seconds[2] / seconds[1]) / np.log(4)  # 1 is linear.
        print(f"{name:12}", *[f"{s:8.2f}" for s in seconds], f"{exponent:10.2f}")


def measure_oversubscription(max_threads):
    """Measure the cost of more threads than cores, in a loop of short parallel kernels."""
    step = lambda _, h: jnp.tanh(h @ h)
    x = jnp.ones((256, 256))
    for thread_count in [2**power for power in range(max_threads.bit_length())]:
        pullback.set_num_threads(thread_count)
        f = pullback.jit(lambda h: pullback.lax.fori_loop(0, 100, step, h))
        seconds = np.median(timeit.repeat(lambda f=f: f(x), number=1, repeat=21))
        print(f"{thread_count:4} threads {seconds * 1e3:8.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["memory", "time", "threads"])
    parser.add_argument("size", type=int, nargs="?")
    parser.add_argument("programs", nargs="*", metavar="|".join(PROGRAMS))
    options = parser.parse_args()
    os.environ["PULLBACK_CACHE_DIR"] = ""
    if options.what == "memory":
        measure_memory(options.size or 10_000)
    elif options.what == "threads":
        measure_oversubscription(options.size or 4 * pullback.get_num_threads())
    else:
        measure_compile_time(options.size or 20_000, options.programs or PROGRAMS)
