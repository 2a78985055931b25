"""Randomized scheduler settings, under which small programs reach every kind of kernel."""

import contextlib
import math
import random
from unittest import mock

import pullback
from pullback.backends.cuda import tuning
from pullback.backends.cuda.schedule import (
    tile_search,
)


def _make_random_tiling_chooser(rng):
    def choose_tiling(parts):
        search_space = tile_search.TileSearchSpace(parts)
        sizes = dict.fromkeys(search_space.spatial_axes + search_space.reduction_axes, 1)
        for axis in rng.sample(list(sizes), min(len(sizes), 3)):
            sizes[axis] = rng.choice([n for n in search_space.list_tile_sizes(axis) if n <= 4])
        reduction_threads, split_count = rng.choice([1, 1, 2, 32]), rng.choice([1, 1, 3])
        split_count = min(
            split_count, math.prod(c.extent // sizes[c] for c in search_space.reduction_axes)
        )
        return tile_search.Tiling(
            search_space.spatial_axes,
            search_space.reduction_axes,
            sizes,
            reduction_threads,
            split_count,
            rng.choice([0, 1e9]),
        )

    return choose_tiling


@contextlib.contextmanager
def randomize_schedules(seed):
    rng = random.Random(seed)
    optional_patches = [
        [(tuning, "GRID_THREADS", rng.choice([1, 4, 64]))],
        [
            (tuning, "MAX_REDUCTION_TERMS_PER_THREAD", 2),
            (tuning, "MAX_UNROLLED_TERMS", rng.choice([4, 16])),
        ],
        [(tuning, "SCAN_CHUNK_ELEMENTS", 2)],
        [
            (tuning, "MAX_SERIAL_INSTRUCTIONS", -1),
            (tuning, "MIN_BATCH_ELEMENTS", 2),
        ],
        [
            (tuning, "MAX_SERIAL_INSTRUCTIONS", -1),
            (tuning, "MAX_BLOCK_STAGE_INSTRUCTIONS", -1),
        ],
        [
            (tuning, "MAX_REGISTER_BYTES", 8),
            (tuning, "MAX_SHARED_BYTES", 64),
        ],
        [(tuning, "MIN_TRANSPOSE_USES", 1)],
        [(tuning, "MATERIALIZATION_CYCLES", 0)],
    ]
    required_patches = [
        (tuning, "MIN_TILED_MACS", 0),
        (tuning, "MIN_GEMM_SIDE_ELEMENTS", 2),
        (tile_search, "choose_tiling", _make_random_tiling_chooser(rng)),
    ]
    with contextlib.ExitStack() as stack:
        for patch in required_patches + [
            patch for group in optional_patches if rng.random() < 0.5 for patch in group
        ]:
            stack.enter_context(mock.patch.object(*patch))
        stack.callback(pullback.clear_caches)
        pullback.clear_caches()
        yield
