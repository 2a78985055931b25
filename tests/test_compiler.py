"""Regression tests and edge cases for the compiler."""

import itertools
import math

import numpy as np
import pytest
from fuzz import checks, operations
from fuzz.compiler_configs import CompilerConfig
from fuzz.programs import generate_random_program
from hypothesis import given
from hypothesis import strategies as st

import pullback.numpy as jnp
from pullback import grad, jit, lax, make_jaxpr, nn, vmap
from pullback.backends.cpu import pipeline
from pullback.backends.cpu.codegen import loop_scheduler
from pullback.compiler.options import CompileOptions
from pullback.compiler.stages import ir
from pullback.core.array import as_array
from pullback.loops.target import NAMED_TARGETS
from pullback.primitives.indexing import Scatter


def draw_small_integers(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [np.asarray(rng.integers(-3, 4, shape), dtype) for shape in shapes]


def assert_compiled_matches_numpy(f, *args, tweaks=(), target="", threads=2):
    """Assert that compiled `f(*args)` equals the NumPy result exactly."""
    args, list_outputs = list(map(as_array, args)), lambda *xs: [*f(*xs)]
    expected = checks.run_reference(list_outputs, args, exact=True)
    actual = checks.run_compiled(list_outputs, args, CompilerConfig(2, target, threads, tweaks))
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_leaf, expected_leaf, strict=True)


FAMILIES = {
    "algebraic rewrites": ["sum_of_products", "identity", "product", "broadcasting", "jacobian"],
    "random tiling": [
        "arithmetic",
        "reduction",
        "product",
        "transposition",
        "reshaping",
        "cumulative",
    ],
}


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("tweak", FAMILIES)
def test_algebraic_rewrites_and_tiling_preserve_semantics(tweak, seed):
    program = generate_random_program(seed, [getattr(operations, name) for name in FAMILIES[tweak]])
    checks.check_against_reference(program, CompilerConfig(seed, "", 2, (tweak,)))


def test_loop_partitions_in_separate_tasks_share_no_ssa_values():
    assert_compiled_matches_numpy(
        lambda x: [jnp.sort(x)], *draw_small_integers(3), tweaks=["small tasks"]
    )


@pytest.mark.parametrize("shape", [(301, 259), (30_011, 3)])
def test_large_stencil_boundaries(shape):
    def f(x):
        rolled = sum(jnp.roll(x, by, axis) for by in (1, -1, 2, -2) for axis in (0, 1))
        return rolled, jnp.diff(x, 2, 0, prepend=1.0, append=x[:2])

    assert_compiled_matches_numpy(f, *draw_small_integers(shape))


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
def test_row_mask_broadcasts_against_element_mask(dtype):
    f = lambda x, row: [jnp.where((row > 0) & (x < 1), x, 7), (row > 0) | (x < 1)]
    assert_compiled_matches_numpy(f, *draw_small_integers((9, 77), (9, 1), dtype=dtype))


def test_reduction_fused_into_convolution_has_distinct_iter_var():
    f = lambda x, k: [lax.conv(x.sum(-1), k, (1,), "VALID")]
    assert_compiled_matches_numpy(f, *draw_small_integers((1, 1, 9, 5), (1, 1, 5)))


def test_inlined_contraction_counts_broadcast_reduction_axis():
    def f(a, b, c):
        small = jnp.broadcast_to(a, (4, 3)) @ jnp.broadcast_to(b, (3, 5))
        return [(small[:, :, None] * c).sum((0, 1))]

    assert_compiled_matches_numpy(f, *draw_small_integers((4, 1), (1, 5), 200))


def test_scatter_add_accumulates_along_unit_axis():
    f = lambda i, v: [Scatter("add", (0, 1))(jnp.zeros((1, 5)), v, lax.iota("int32", 1), i)]
    assert_compiled_matches_numpy(f, np.int32([0, 2, 2, 4]), *draw_small_integers((4, 1, 1)))


def test_static_update_is_ordered_after_buffer_initialization():
    def f(x, row):
        doubled = lax.while_loop(lambda z: z[0] < 2, lambda z: z + 1, x * 2)
        table = lax.dynamic_update_slice(jnp.broadcast_to(row, (3, 31)), x[:, None], (0, 0))
        return doubled, lax.fori_loop(0, 1, lambda i, table: table + 1, table)

    assert_compiled_matches_numpy(f, *draw_small_integers(3, 31))


def test_complex_scatter_computes_indices_for_both_components():
    f = lambda x, i, v: [x.at[jnp.arange(9), i].set(v, mode="clip")]
    x, v = draw_small_integers((4, 5), 9, dtype=np.complex64)
    assert_compiled_matches_numpy(f, x, np.arange(9, dtype=np.int32), v)


def test_transposed_scatter_with_duplicate_indices_keeps_last_update():
    f = lambda x, i, v: [x.at[i].set(v.transpose(2, 0, 1), mode="drop")]
    x, i, v = draw_small_integers((7, 8), (8, 5), (5, 8, 8))
    assert_compiled_matches_numpy(f, x, i.astype(np.int32), v)


def test_large_integer_constants_wrap_on_overflow():
    def f(x):
        joined = jnp.concatenate([jnp.full(100, 2**62, np.int64), x])
        return [joined * 4 > 0]

    assert_compiled_matches_numpy(f, *draw_small_integers(400, dtype=np.int64))


def test_long_reshape_transpose_chain_compiles():
    def f(x):
        for _ in range(300):
            x = x.reshape(5, 7).T.ravel()
        return [x]

    assert_compiled_matches_numpy(f, np.arange(35, dtype=np.float32))


def test_float64_to_float16_avoids_double_rounding():
    near_ties = 1 + 2.0**-11 * np.array([1, 3]) + 2.0**-30 * np.array([[-1], [0], [1]])
    extremes = [65520 - 1e-9, 65520, 1e300, 2.0**-25 + 1e-20, 1e-300, 0, np.inf, np.nan]
    x = np.concatenate([near_ties.ravel(), extremes])
    assert_compiled_matches_numpy(lambda x: [x.astype(np.float16), (-x).astype(np.float16)], x)


def test_full_array_scatter_is_ordered_after_operand_copy():
    f = lambda x, v, i: [Scatter("set", (0,))(x[3:], v, jnp.clip(i, 0, 0))]
    assert_compiled_matches_numpy(f, *draw_small_integers(8, 5), np.int32(1))


def test_overflowing_iota_is_not_matched_as_identity_matrix():
    def f(x):
        positions = lax.iota("uint8", 300)
        return [x @ (positions.reshape(300, 1) == positions).astype(np.float32)]

    assert_compiled_matches_numpy(f, *draw_small_integers((2, 300)))


@pytest.mark.parametrize("method", ["add", "set"])
def test_parallel_scatter_preserves_update_order(method):
    rng = np.random.default_rng(0)
    rows, updates = rng.integers(-5, 3010, 9000), rng.standard_normal((9000, 21), np.float32)

    def scatter(rows, updates):
        return getattr(jnp.ones((3001, 21)).at[rows], method)(updates, mode="drop")

    np.testing.assert_array_equal(jit(scatter)(rows, updates), scatter(rows, updates))


@given(
    st.sampled_from(["add", "min", "max", "multiply"]), st.sampled_from([np.float32, np.int8]),
    st.sampled_from([(37,), (16,), (2, 41), (19, 3)]), st.sampled_from([(), (2,), (9,)]),
    st.booleans(),
)  # fmt: skip
def test_privatized_scatter_matches_numpy(method, dtype, index_shape, window, is_zero_filled):
    rng = np.random.default_rng(0)
    rows, columns = rng.integers(-3, 5, index_shape), rng.integers(0, 2, index_shape[-1])
    updates = rng.choice([-1, 1], index_shape + window).astype(dtype)
    initial = np.negative(np.arange(6 * math.prod(window)) % 3, dtype=dtype).reshape(3, 2, *window)

    def f(x, rows, updates):
        x = jnp.zeros_like(x) if is_zero_filled else x
        for row_indices in rows % 2 * 4, rows:  # The first scatter skips some rows.
            x = getattr(x.at[row_indices, columns], method)(updates, mode="drop")
        return [x]

    assert_compiled_matches_numpy(f, initial, rows, updates, tweaks=["scatter privatization"])


def test_privatized_scatter_preserves_negative_zero():
    y = jit(lambda x, i: x.at[i].add(1.0))(-jnp.zeros(3), jnp.zeros(50_001, int))
    assert (y.tolist(), jnp.signbit(y).tolist()) == ([50_001, 0, 0], [False, True, True])


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_pairwise_reduction_with_transposed_operand_matches_eager(dtype):
    points = np.random.default_rng(0).integers(-9, 9, (70, 3)).astype(dtype)

    def compute_pairwise(x):
        return jnp.sum((x[:, None] - x) ** 2, -1), (x[:, None, 0] * x[::-1, 1]).sum(0)

    for actual, expected in zip(jit(compute_pairwise)(points), compute_pairwise(points)):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("width", [1, 3, 21, 40])
def test_gather_scatter_prefetch_reads_indices_in_bounds(width):
    def f(x, senders, receivers):
        messages = x.at[senders].get(mode="clip") * 2
        return [messages, x.at[receivers].add(messages, mode="drop")]

    x, *indices = draw_small_integers((30, width), 23, 23)
    indices = [(11 * p).astype(np.int32) for p in indices]
    assert_compiled_matches_numpy(f, x, *indices, tweaks=["small cache", "prefetch"])


@pytest.mark.parametrize("length", [33, 111, 162, 200, 257])
def test_row_reduction_tail_counts_each_element_once(length):
    f = lambda x, w: [x.sum(1), (x - 9).max(1), (x > 2).any(1), (x[:, :, None] * w).sum(1)]
    assert_compiled_matches_numpy(f, *draw_small_integers((70, length), (length, 3)))


@pytest.mark.parametrize("stride", [2, 3])
def test_strided_convolution_gradient_with_fused_operand_matches_eager(stride):
    def f(x, k):
        pooled = lambda x: nn.max_pool(nn.conv(x, k, stride=stride, padding=2), 3, 2, 1)
        return [grad(lambda x: (pooled(x) ** 2).sum())(x)]

    x, k = draw_small_integers((1, 2, 21, 22), (3, 2, 5, 5))
    np.testing.assert_array_equal(jit(f)(x, k)[0], f(x, k)[0])


BRANCHES = [
    lambda a, b: (a, b),
    lambda a, b: (b, a),
    lambda a, b: (a, a),
    lambda a, b: (a.at[3].add(b[2]), b),
    lambda a, b: (a.at[3].set(7), a[::-1]),
    lambda a, b: (a[::-1] - b, b.at[a[3].astype(int) % 90].add(1)),
    lambda a, b: lax.cond(a[0] > 0, lambda: (b, a.at[1].set(1)), lambda: (a, b)),
]


@pytest.mark.parametrize(("first", "second"), [*itertools.combinations(range(len(BRANCHES)), 2)])
def test_cond_reuses_only_dead_operand_buffers(first, second):
    def f(a, b):
        apply_cond = lambda i, pair: lax.cond(i % 3 > 0, BRANCHES[first], BRANCHES[second], *pair)
        loop_result = lax.fori_loop(0, 5, apply_cond, (a, b))
        return *apply_cond(a[0], loop_result), loop_result[0]

    assert_compiled_matches_numpy(f, *draw_small_integers(90, 90))


def compile_to_stages(f, *args):
    return pipeline.build_stages(
        make_jaxpr(f)(*args).graph, CompileOptions(NAMED_TARGETS["avx512"], 2)
    ).block


@pytest.mark.parametrize("trip_count", [3, 100])
def test_only_short_elementwise_loops_are_unrolled(trip_count):
    f = lambda x, c: [lax.fori_loop(0, trip_count, lambda i, y: (y * c + i) % 7, x)]
    assert_compiled_matches_numpy(f, *(args := draw_small_integers((300,), (300,), dtype=np.int32)))
    assert any(isinstance(x, ir.Loop) for x in ir.walk_stages(compile_to_stages(f, *args))) == (
        trip_count == 100
    )


def test_reduction_invariant_expression_is_vectorized():
    f = lambda x, t: jnp.exp(jnp.log(jnp.sin(x) + 2)[:, None] * t).sum(1)
    (stage,) = compile_to_stages(f, *draw_small_integers((500,), (16,)))
    assert loop_scheduler.schedule_kernel(stage, NAMED_TARGETS["avx512"])[0].width >= 16


def test_batched_update_schedules_batch_axis_outermost():
    f = vmap(lambda x, y, i: lax.dynamic_update_slice(x, y, (0, i)))
    scatter = compile_to_stages(
        f, *draw_small_integers((8, 900, 6), (8, 900, 2), (8,), dtype=np.int32)
    )[-1]
    assert (
        loop_scheduler.schedule_kernel(scatter, NAMED_TARGETS["avx512"])[0].iter_vars[0].extent == 8
    )


def test_full_reduction_is_parallelized():
    f = lambda x: [abs(x[:, None] - x).sum()]
    assert_compiled_matches_numpy(f, *(args := draw_small_integers((1500,), dtype=np.int32)))
    assert (
        loop_scheduler.count_tasks(
            loop_scheduler.schedule_kernel(compile_to_stages(f, *args)[0], NAMED_TARGETS["avx512"])
        )
        >= 64
    )


def test_butterfly_stages_are_not_recomputed():
    def hadamard(x):
        for bit in range(10):
            a, b = jnp.unstack(x.reshape(-1, 2, 1 << bit), axis=1)
            x = jnp.stack([a + b, a - b], 1).ravel()
        return [x]

    assert_compiled_matches_numpy(hadamard, *(args := draw_small_integers((1024,))))
    assert max(len(stage.loads) for stage in compile_to_stages(hadamard, *args)) <= 8


@pytest.mark.parametrize("width", [3, 20])
def test_pairwise_distances_materialize_transposed_operand(width):
    def f(p, q):
        distances = lambda p: abs(p[:, None] - q).sum(-1)
        return [distances(p), *lax.top_k(distances(-p), 3), distances(2 * p).cumsum(1)]

    assert_compiled_matches_numpy(f, *(args := draw_small_integers((40, width), (300, width))))
    assert (width, 300) in {x.shape for stage in compile_to_stages(f, *args) for x in stage.writes}


def test_gather_from_single_element_axis_clips_indices():
    def f(a, b, i, j):
        rows = jnp.take_along_axis(jnp.concatenate([a, b]), i, 1, mode="clip")
        return [jnp.take_along_axis(rows, j, 0, mode="clip")]

    assert_compiled_matches_numpy(
        f, *draw_small_integers((7, 1), (1, 1), (8, 3), (1, 3), dtype=np.int32)
    )


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32"])
@pytest.mark.parametrize("target", ["sse", ""])
def test_vectorized_integer_division_is_exact(dtype, target):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    edges = np.array([limits.min, limits.min + 1, -1, 0, 1, 3, limits.max - 1, limits.max])
    others = rng.integers(limits.min, limits.max, 40) >> rng.integers(0, limits.bits, 40)
    x = np.concatenate([edges, others]).astype(dtype)
    assert_compiled_matches_numpy(
        lambda x, y: [lax.div(x, y), lax.rem(x, y), x // y], x[:, None], x, target=target
    )


def test_small_returned_carry_is_copied_to_output_after_loop():
    f = lambda c, xs: lax.scan(lambda c, x: ((c * 2 + x) % 5, c), c, xs)
    assert_compiled_matches_numpy(f, *(args := draw_small_integers((3,), (50, 3), dtype=np.int32)))
    *_, loop, copy = compile_to_stages(f, *args)
    assert copy.get_copy_source().base in [current.base for current, _ in loop.carried]
