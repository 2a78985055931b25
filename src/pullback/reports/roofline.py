"""Measure the machine's peak FLOP/s and bandwidth with two generated microbenchmarks."""

import ctypes
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier

import numpy as np

from pullback.loops import host
from pullback.loops.builder import Builder
from pullback.loops.ir import F32, I64, POINTER, Module, Type, Value
from pullback.loops.llvm_compile import compile_object
from pullback.loops.target import Target
from pullback.runtime import loader, state

_ACCUMULATOR_COUNT = 12
"""Independent multiply-adds in flight: enough to hide their latency, and they fit in registers."""
_UNROLL_FACTOR = 8
_MEASUREMENT_SECONDS = 0.1
"""The time spent on each limit. Trials are short, so that some avoid interference."""
_BYTES_PER_TRIAL = 256 << 20
_DRAM_WORKING_SET_BYTES = 256 << 20


@dataclass(frozen=True)
class Limits:
    """Rates for all threads together."""

    cpu: str
    threads: int
    peak: float
    """float32 operations per second, where a multiply-add counts as two."""
    bandwidths: tuple[tuple[int, float], ...]
    """Pairs of a working set size in bytes, and the bytes read and written per second."""

    def bandwidth(self, size: float) -> float:
        """Return the bandwidth for a working set of `size` bytes, by interpolation."""
        sizes, rates = zip(*self.bandwidths)
        return float(np.interp(np.log1p(size), np.log1p(sizes), rates))


def measured_limits() -> Limits:
    """Return this machine's limits. The first call takes about half a second."""
    return _measure_limits(host.get_current_target(), state.get_num_threads())


@functools.cache
def _measure_limits(target: Target, threads: int) -> Limits:
    vector = F32.with_lanes(target.get_vector_width(F32.element_bytes))
    module = Module()
    for emit_benchmark in _emit_fma_benchmark, _emit_bandwidth_benchmark:
        b = Builder([POINTER, I64, I64])
        emit_benchmark(b, vector, *b.parameters)
        b.emit_return()
        module.functions[emit_benchmark.__name__] = b.function
    module.exported.update(module.functions)
    library = loader.load([compile_object(module, target)], module.exported, {})
    native = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

    def measure_rate(name: str, size: int, repeats: int) -> float:
        """Return the repetitions per second, with a separate array of `size` bytes for each
        thread.
        """
        rows = np.ones((threads, (size + 4096) // F32.element_bytes), np.float32)
        addresses = [(row.ctypes.data + 63) & -64 for row in rows]
        return (
            threads
            * repeats
            / _measure_min_seconds(native(library[name]), addresses, size, repeats)
        )

    def measure_bandwidth(size: int) -> tuple[int, float]:
        size -= size % (_UNROLL_FACTOR * target.vector_bytes)
        repeats = max(1, _BYTES_PER_TRIAL // threads // size)
        return threads * size, 2 * size * measure_rate("_emit_bandwidth_benchmark", size, repeats)

    peak = (
        2 * _ACCUMULATOR_COUNT * vector.lanes * measure_rate("_emit_fma_benchmark", 4096, 1_000_000)
    )
    sizes = (
        target.l1_bytes // 2,
        target.l2_bytes // 2,
        4 * target.l2_bytes,
        _DRAM_WORKING_SET_BYTES // threads,
    )
    return Limits(target.cpu, threads, peak, tuple(map(measure_bandwidth, sorted(sizes))))


def _emit_fma_benchmark(b: Builder, vector: Type, data: Value, size: Value, repeats: Value) -> None:
    step = vector.element_bytes * vector.lanes
    x = b.load(data, vector)
    accumulators = [
        b.variable(b.load(data, vector, step * (i + 1))) for i in range(_ACCUMULATOR_COUNT)
    ]
    with b.loop(repeats):
        for accumulator in accumulators:
            accumulator.value = b.fma(accumulator.value, x, x)
    for i, accumulator in enumerate(accumulators):
        b.store(data, accumulator.value, step * (i + 1))


def _emit_bandwidth_benchmark(
    b: Builder, vector: Type, data: Value, size: Value, repeats: Value
) -> None:
    """Update an array in place, so that no traffic is spent on fetching write-only cache lines."""
    step = vector.element_bytes * vector.lanes
    with b.loop(repeats), b.loop(size, step=_UNROLL_FACTOR * step) as byte_offset:
        pointer = b.offset(data, byte_offset)
        for i in range(_UNROLL_FACTOR):
            b.store(pointer, b.load(pointer, vector, i * step) + 1.0, i * step)


def _measure_min_seconds(
    kernel: Callable[..., None], addresses: list[int], size: int, repeats: int
) -> float:
    """Return the minimum time to run `kernel` concurrently, with one thread for each of
    `addresses`.
    """
    barrier = Barrier(len(addresses))

    def run_trial(address: int) -> tuple[float, float]:
        barrier.wait()
        start_time = time.perf_counter()
        kernel(address, size, repeats)
        return start_time, time.perf_counter()

    times, deadline = list[float](), time.perf_counter() + _MEASUREMENT_SECONDS
    with ThreadPoolExecutor(len(addresses)) as pool:
        while len(times) < 3 or time.perf_counter() < deadline:
            timestamps = np.array(list(pool.map(run_trial, addresses)))
            # Threads wake at slightly different times. Ignore that skew if they mostly overlap.
            times.append(float(max(np.diff(timestamps).max(), 0.9 * np.ptp(timestamps))))
    return min(times)
