"""Compiler configurations with overridden thresholds, so small programs reach every schedule."""

import contextlib
import ctypes
import math
import mmap
import os
import random
import sys
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import numpy as np

import pullback
from pullback.backends.cpu import pipeline  # noqa: F401  It imports all that has thresholds.
from pullback.backends.cpu.codegen import cost_model as codegen_cost_model
from pullback.backends.cpu.contraction import autoscheduler
from pullback.backends.cpu.contraction.register_blocking import RegisterBlocking
from pullback.backends.cpu.contraction.winograd import plans
from pullback.backends.cpu.tiling import cost_model as tiling_cost_model
from pullback.backends.cpu.tiling import regions
from pullback.backends.cpu.tiling.nested import masks, planning
from pullback.backends.cpu.tiling.nested import rewriting as nested_rewriting
from pullback.compiler import cache
from pullback.loops import fission, host, target
from pullback.runtime import executable as runtime
from pullback.runtime import state

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int


def allocate_guarded(shape, dtype, at_end, values=None):
    """Allocate an array next to a guard page. It is read-only with `values`, or else NaN-filled."""
    size, page = int(np.prod(shape)) * dtype.itemsize, mmap.PAGESIZE
    data_bytes = -(-size // page) * page
    block = np.frombuffer(mmap.mmap(-1, data_bytes + 2 * page), np.uint8)
    block[:] = 255
    array = np.ndarray(shape, dtype, block, page + (data_bytes - size) * at_end)
    if values is not None:
        array[...] = values
        _mprotect(block.ctypes.data + page, data_bytes, mmap.PROT_READ)
    for start in 0, page + data_bytes:
        _mprotect(block.ctypes.data + start, page, 0)
    return array


def _thresholds(**values):
    """Return a (module, name, value) patch for each compiler constant named in `values`."""
    modules = [
        m
        for name, m in sys.modules.items()
        if name.startswith(("pullback.compiler.", "pullback.backends.cpu."))
    ]
    patches = [
        (m, name, value) for m in modules for name, value in values.items() if name in vars(m)
    ]
    assert {name for _, name, _ in patches} == values.keys(), "a threshold has been renamed"
    return patches


def _add_cost_noise(estimate, key, seed):
    """Scale `estimate` by a random factor seeded by `key(*args)`, so any candidate can win."""
    factor = lambda *args: 8 ** random.Random(f"{seed} {key(*args)}").random()
    return lambda *args: estimate(*args) * factor(*args)


def _randomize_block_sizes(seed):
    def choose_block_sizes(candidate, iter_vars, start=None):
        rng = random.Random(seed)
        sizes = {c: rng.choice(candidate.list_block_size_candidates(c)[:4]) for c in iter_vars}
        return {**(start or candidate.extents), **sizes}

    return [(autoscheduler._Candidate, "run_coordinate_descent", choose_block_sizes)]


def _randomize_tiles(seed):
    """Tile the first 8 tileable regions with random sizes, ignoring the cost model."""
    rng, budget = random.Random(seed), iter(range(8))

    def choose_plan(region, target):
        if not region.results or next(budget, None) is None:
            return None
        size = rng.choice([rng.randrange(1, region.extent), -(-region.extent // 2)])
        return tiling_cost_model.TilingPlan(
            saved_cycles=rng.random(), tile_size=size, parallel=rng.random() < 0.6
        )

    no_minimum_size = regions.Region, "compute_min_tile_size", lambda *_: 0
    return [
        *_thresholds(MIN_REGION_SEED_BYTES=16, MIN_EVICTED_SEED_BYTES=0),
        no_minimum_size,
        (tiling_cost_model, "plan_tiling", choose_plan),
    ]


def _randomize_nested_tiles(seed):
    """Tile every pairwise region, with random block sizes and tasks."""
    rng = random.Random(seed)

    def choose_plan(region, _):
        row_count, column_count = region.rows.extent, region.columns.extent
        row_tile_size = rng.randint(min(2, row_count), -(-row_count // 2) + 1)
        group_count = rng.randint(0, min(3, -(-row_count // row_tile_size)))
        column_block_size = rng.choice([column_count, *[rng.randint(2, 1 + column_count // 2)] * 3])
        masked_block = masks.find_masked_block(region)
        return planning.NestedPlan(row_tile_size, column_block_size, group_count, masked_block)

    return [
        *_thresholds(MIN_PAIRWISE_BYTES=16, MIN_PAIRWISE_EXTENT=2),
        (nested_rewriting, "plan_region", choose_plan),
    ]


def _randomize_winograd_plans(seed):
    """Use Winograd convolution wherever it applies, with random tile sizes."""
    cycles = lambda plan, _: -random.Random(f"{seed} {[*plan.tile.values()]}").random()
    return [
        *_thresholds(
            MIN_WINOGRAD_PEAK_CYCLES=0, MIN_EXTRA_KERNEL_MACS=0, MIN_COMPLEX_CONTRACTION_MACS=0
        ),
        (plans, "_estimate_cycles", cycles),
    ]


def _shrink_caches(seed):
    size = [512, 2048, 16384][seed % 3]
    small_target = replace(host.get_current_target(), l1_bytes=size // 8, l2_bytes=size)
    return [(host, "get_current_target", lambda: small_target)]


# Each override maps a seed to a list of (object, attribute, value) patches.
OVERRIDES = {
    "small tasks": lambda seed: _thresholds(MIN_TASK_CYCLES=[3, 40][seed % 2]),
    "boundary peeling": lambda seed: _thresholds(MIN_BOUNDARY_PEEL_CYCLES=0),
    "small cache": _shrink_caches,
    "small reduction blocks": lambda seed: _thresholds(
        REDUCTION_BLOCK_ELEMENTS=4 + seed % 3, REDUCTION_BLOCK_ROWS=4
    ),
    "small contractions": lambda seed: _thresholds(MAX_SMALL_CONTRACTION_MACS=0),
    "edge tiles": lambda seed: _thresholds(MIN_LARGE_PROBLEM_CYCLES=0, MIN_SKIPPED_PADDING_TERMS=0),
    "packing": lambda seed: [(autoscheduler._Candidate, "should_pack", lambda *_: True)],
    "random block sizes": _randomize_block_sizes,
    "random register tiles": lambda seed: [
        (
            RegisterBlocking,
            "estimate_cycles",
            _add_cost_noise(
                RegisterBlocking.estimate_cycles, lambda r, *args: (r.vector_axis, args), seed
            ),
        )
    ],
    "random vectorization": lambda seed: [
        (
            codegen_cost_model,
            "_estimate_iteration_cycles",
            _add_cost_noise(
                codegen_cost_model._estimate_iteration_cycles, lambda *args: args[3:], seed
            ),
        )
    ],
    "vector unrolling": lambda seed: [
        (codegen_cost_model, "_choose_unroll_factor", lambda n, *_: 2 if n >= 2 else 1)
    ],
    "algebraic rewrites": lambda seed: _thresholds(
        MIN_REASSOCIATED_TERMS=1,
        MIN_SPARSE_SUM_ELEMENTS=1,
        MIN_SPARSE_SUM_RATIO=1,
        MIN_SCAN_CARRY_ELEMENTS=1,
        MIN_DISTRIBUTED_BYTES_PER_ROW=0,
        GUARD_FIXED_COST_MACS=0,
        GUARD_COST_MACS_PER_ELEMENT=0,
        MAX_FALLBACK_SLICE_ELEMENTS=[1 << 20, 500][seed % 2],
    ),
    "small regions": lambda seed: _thresholds(
        MIN_REGION_SEED_BYTES=16,
        MIN_EVICTED_SEED_BYTES=0,
        MIN_TILE_MACS_PER_ELEMENT=0.1,
        MIN_TILE_CONTIGUOUS_BYTES=1,
    ),
    "random tiling": _randomize_tiles,
    "tiled loops": lambda seed: _thresholds(
        MIN_TILED_LOOP_CYCLES=0, MIN_TILED_ITERATION_CYCLES=0, MIN_LOOP_TILE_ROWS=1 + seed % 2
    ),
    "small kernels": lambda seed: _thresholds(MAX_KERNEL_NODES=2, MAX_KERNEL_STORES=3),
    "limited register promotion": lambda seed: _thresholds(
        MAX_REGISTER_BUFFER_BYTES=8, MAX_INLINED_KERNEL_NODES=seed % 2 * 800
    ),
    "winograd": _randomize_winograd_plans,
    "hot loops": lambda seed: _thresholds(MIN_HOT_CYCLES=0, STORE_RELOAD_CYCLES=0),
    "reduction peeling": lambda seed: _thresholds(MIN_PEEL_TRIP_COUNT=1),
    "prefetch": lambda seed: _thresholds(
        MIN_PREFETCH_CYCLES=0, MIN_PREFETCH_TRIP_COUNT=0, PREFETCH_BATCH_ITERATIONS=5
    ),
    "scatter privatization": lambda seed: _thresholds(
        MIN_PRIVATE_COPY_STEPS=1, MIN_UPDATES_PER_PRIVATE_ELEMENT=0, MIN_PRIVATE_CHUNK_INDICES=1
    ),
    "fission": lambda seed: [
        *_thresholds(MIN_FISSION_CYCLES=0),
        (fission, "_SEGMENT_CYCLES", 2 + seed % 7),
    ],
    "donation": lambda seed: _thresholds(MIN_DONOR_BYTES=257),
    "memory planning": lambda seed: _thresholds(
        MIN_IN_PLACE_BLOCKED_BYTES=1,
        MIN_OVERWRITTEN_OPERAND_BYTES=257,
        MIN_REORDERING_GAIN_BYTES=-math.inf,
        MIN_REORDERING_GAIN_FRACTION=-1,
        MIN_FREED_BYTES=1,
        MAX_HOISTED_READER_FRACTION=4,
        MIN_SIZE_ORDERED_ARENA_BYTES=1,
        MAX_SIZE_ORDERED_BUFFERS=[3, 256][seed % 2],
    ),
    "nested tiling": _randomize_nested_tiles,
}


@dataclass(frozen=True)
class CompilerConfig:
    """A target, a thread count, and the names of the compiler overrides to apply."""

    seed: int
    target: str
    threads: int
    overrides: tuple[str, ...]

    @staticmethod
    def from_seed(seed):
        rng = random.Random(f"machine {seed}")
        probability = rng.choice([0, 0.3, 0.5, 0.7])
        overrides = tuple(name for name in OVERRIDES if rng.random() < probability)
        return CompilerConfig(
            seed, rng.choice(["", *target.NAMED_TARGETS]), rng.choice([1, 2, 3, 5]), overrides
        )

    def generate_simplifications(self):
        yield from [replace(self, overrides=())] * (len(self.overrides) > 1)
        for name in self.overrides:
            yield replace(self, overrides=tuple(x for x in self.overrides if x != name))
        yield from [replace(self, target="")] * bool(self.target)
        yield from [replace(self, threads=1)] * (self.threads > 1)

    @contextlib.contextmanager
    def activate(self):
        """Apply this configuration, and put guard pages around results and the arena."""
        at_end = self.seed % 3 > 0

        with contextlib.ExitStack() as stack:
            patch = lambda *patch_args: stack.enter_context(mock.patch.object(*patch_args))
            # The disk cache could hold code compiled with other thresholds.
            environment = {"PULLBACK_TARGET": self.target, "PULLBACK_CACHE_DIR": ""}
            stack.enter_context(mock.patch.dict(os.environ, environment))
            empty = lambda shape, dtype, **_: allocate_guarded(shape, dtype, at_end)
            patch(
                runtime,
                "allocator",
                SimpleNamespace(MIN_POOLED_BYTES=0, empty=empty),
            )
            for name in self.overrides:
                for patch_args in OVERRIDES[name](self.seed):
                    patch(*patch_args)
            if "winograd" in self.overrides:
                stack.enter_context(pullback.default_matmul_precision("tensorfloat32"))
            stack.callback(state.set_num_threads, state.get_num_threads())
            stack.callback(cache.clear)
            state.set_num_threads(self.threads)
            cache.clear()
            yield lambda x: allocate_guarded(x.shape, x.values.dtype, at_end, x.values)
