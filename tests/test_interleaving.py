"""Loop kernels with interleaved loads, stores and shuffles match NumPy."""

import numpy as np
from fuzz import checks
from fuzz.compiler_configs import CompilerConfig
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import pullback.numpy as jnp
from pullback import lax
from pullback.core.array import as_array
from pullback.loops import target

DTYPES = st.sampled_from(["float32", "float64", "int8", "float16", "bool", "complex64"])
EXTENTS = st.sampled_from([4, 5, 6, 7, 8, 9, 15, 16, 17, 33])
TWEAKS = st.sampled_from(
    [("hot loops",), ("hot loops", "random vectorization"), ("hot loops", "vector unrolling")]
)
MACHINES = st.builds(
    CompilerConfig,
    st.integers(0, 99),
    st.sampled_from(list(target.NAMED_TARGETS)),
    st.just(2),
    TWEAKS,
)


def assert_compiled_matches_eager(f, shape, dtype, machine):
    values = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 100, shape)
    x = as_array(values.astype(dtype))
    for actual_leaf, expected_leaf in zip(checks.run_compiled(f, [x], machine), f(x), strict=True):
        assert_array_equal(actual_leaf, expected_leaf, strict=True)


@given(EXTENTS, EXTENTS, st.permutations([0, 1, 2]), st.sampled_from([1, -1]), DTYPES, MACHINES)
def test_transposition(rows, columns, order, step, dtype, machine):
    f = lambda x: [x[:, ::step].transpose(order), x[:, :, ::step].transpose(order)]
    assert_compiled_matches_eager(f, (3, rows, columns), dtype, machine)


@given(st.integers(2, 7), st.integers(2, 3), st.integers(1, 2), DTYPES, MACHINES)
def test_tile_and_repeat_of_short_rows(size, repeat_count, offset, dtype, machine):
    f = lambda x: [
        jnp.tile(x, repeat_count)[:, offset:],
        jnp.repeat(x, repeat_count, 1)[:, ::-1][:, offset:],
    ]
    assert_compiled_matches_eager(f, (9, size), dtype, machine)


@given(st.integers(64, 99), st.sampled_from([(2,), (3,), (5,), (12,), (2, 3)]), DTYPES, MACHINES)
def test_vectorization_across_coalesced_rows(count, row, dtype, machine):
    def f(x):
        column, first = x[:, :1] if len(row) == 1 else x[:, :1, :1], x[0]
        step = lambda _, y: jnp.where(y == first, column, y)
        return [step(0, x), lax.fori_loop(0, 2, step, x[::-1]), x[:, ::-1]]

    assert_compiled_matches_eager(f, (count, *row), dtype, machine)


@given(st.sampled_from([4, 8, 16]), MACHINES)
def test_data_dependent_indices_are_not_static_shuffles(size, machine):
    f = lambda x: [x[:, x[0, :size] % 2 * 2 + jnp.arange(size)]]
    assert_compiled_matches_eager(f, (3, size + 2), "int32", machine)


@given(EXTENTS, EXTENTS, st.sets(st.integers(0, 32), min_size=1), DTYPES, MACHINES)
def test_deinterleaved_column_loads(rows, columns, selected_columns, dtype, machine):
    f = lambda x: [x[:, n] for n in {n % columns for n in selected_columns} | {0, 1, 2}]
    assert_compiled_matches_eager(f, (rows, columns), dtype, machine)


@given(EXTENTS, st.integers(2, 9), DTYPES, MACHINES)
def test_interleaved_column_stores(rows, columns, dtype, machine):
    f = lambda x: [jnp.stack([x[n : n + rows] for n in range(columns)], -1)]
    assert_compiled_matches_eager(f, rows + columns, dtype, machine)


@given(EXTENTS, st.integers(1, 3), st.integers(0, 3), DTYPES, MACHINES)
def test_interior_padding(size, interior_padding, low, dtype, machine):
    f = lambda x: [
        lax.pad(
            x,
            x[0, 0],
            [(0, 0, 0), (low, interior_padding - low % (interior_padding + 1), interior_padding)],
        )
    ]
    assert_compiled_matches_eager(f, (3, size), dtype, machine)


@given(st.integers(1, 70), st.sampled_from([(), (2,), (3,)]), EXTENTS, DTYPES, MACHINES)
def test_in_register_table_lookup(size, row, count, dtype, machine):
    def f(table):
        indices = (table.ravel()[jnp.arange(5 * count) % size] != 0) + jnp.arange(
            5 * count
        ) * 7 % 73
        return [table.at[indices - 2].get(mode=mode) for mode in ("clip", "fill")]

    assert_compiled_matches_eager(f, (size, *row), dtype, machine)


@given(st.integers(3, 33), st.sampled_from(["bool", "int8", "float32"]), MACHINES)
def test_column_reduction_of_short_rows(row, dtype, machine):
    assert_compiled_matches_eager(
        lambda x: [x.max(0), x.all(0), x.min(0)], (1500, row), dtype, machine
    )


@given(st.integers(200, 230), st.integers(1, 3), st.integers(5, 9), MACHINES)
def test_reduction_over_padding_is_partitioned_at_both_ends(size, stride, window, machine):
    def f(x):
        padded, count = jnp.pad(x, [(3, 4), (0, 0)]), (size + 7) // window
        blocks = padded[: count * window].reshape(count, window, 2)
        return [blocks[::stride].sum(1), blocks[::-1].max(1), jnp.packbits(x % 2, 0)]

    assert_compiled_matches_eager(f, (size, 2), "int32", machine)


@given(st.integers(64, 99), st.sampled_from([17, 50, 70]), DTYPES, MACHINES)
def test_column_gather_and_scatter_on_long_rows(count, row, dtype, machine):
    def f(x):
        indices = (x[0] != 0) + jnp.arange(row) * 11 % (row - 1)
        return [x[:, indices], x.at[:, indices].set(x[::-1])]

    assert_compiled_matches_eager(f, (count, row), dtype, machine)
