"""Indexing and `.at[]`: in-bounds results match NumPy; out-of-bounds ones follow the dialect."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import grad, jit, vmap
from pullback.backends.cpu.device import Cpu
from pullback.core import errors
from pullback.core.settings import JAX_DIALECT, override
from pullback.primitives.indexing import Gather, Scatter

UPDATES = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "min": np.minimum,
    "max": np.maximum,
}  # fmt: skip


@st.composite
def arrays_with_indices(draw):
    """Draw an array of distinct integer values and an in-bounds index that mixes all index
    types.
    """
    shape = draw(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    count, items = draw(st.integers(1, 3)), []
    for size in shape:
        options = [st.slices(size)]
        if size:
            position = st.integers(-size, size - 1)
            index_shapes = st.sampled_from([(), (1,), (count,), (2, 1), (2, count)])
            options += [
                position,
                arrays(st.sampled_from([np.int8, np.int32]), index_shapes, elements=position),
            ]
        if size >= count:
            options.append(st.permutations(np.arange(size) < count).map(np.array))
        items.append(draw(st.one_of(options)))
    if draw(st.booleans()):
        items[draw(st.slices(len(items)).map(lambda s: slice(s.start, s.stop)))] = [...]
    for extra in draw(st.lists(st.sampled_from([None, None, True]), max_size=2)):
        items.insert(draw(st.integers(0, len(items))), extra)
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape), tuple(items)


def jit_with_traced_index(f, index):
    """Return `f(index, *args)` under `jit`, with the integer arrays of `index` traced."""
    traced = {i: x for i, x in enumerate(index) if isinstance(x, np.ndarray) and x.dtype != bool}
    rebuild_index = lambda traced: tuple(traced.get(i, item) for i, item in enumerate(index))
    return lambda *args: jit(lambda traced, *args: f(rebuild_index(traced), *args))(traced, *args)


def make_update_values(selected):
    return np.arange(3, 3 + selected.size, dtype=np.float32).reshape(selected.shape) % 5


@settings(max_examples=150)
@given(arrays_with_indices())
def test_reading_matches_numpy(case):
    x, index = case
    assert_array_equal(jnp.asarray(x)[index], x[index], strict=True)
    assert_array_equal(jit_with_traced_index(lambda i, x: x[i], index)(x), x[index], strict=True)


@settings(max_examples=150)
@given(arrays_with_indices(), st.sampled_from(["set", *UPDATES]))
def test_updates_match_numpy(case, method):
    x, index = case
    values, expected = make_update_values(x[index]), x.copy()  # Small integers combine exactly.
    if method == "set":
        expected[index] = values
    else:
        positions = x[index].astype(int)
        UPDATES[method].at(expected.reshape(-1), np.ravel(positions), values.ravel())
    update = lambda i, x, values: getattr(x.at[i], method)(values)
    assert_array_equal(update(index, jnp.asarray(x), values), expected, strict=True)
    assert_array_equal(jit_with_traced_index(update, index)(x, values), expected, strict=True)


@settings(max_examples=60)
@given(arrays_with_indices())
def test_apply_runs_once_per_duplicate_index_in_order(case):
    x, index = case
    values, once, twice = make_update_values(x[index]), x.copy(), x.copy()
    for position, value in zip(np.ravel(x[index]).astype(int), values.ravel()):
        once.flat[position] = 1 - 2 * once.flat[position]
        twice.flat[position] = value - 2 * twice.flat[position]
    assert_array_equal(jnp.asarray(x).at[index].apply(lambda old: 1 - 2 * old), once, strict=True)
    f = jnp.frompyfunc(lambda old, value: value - 2 * old, 2, 1)
    assert_array_equal(f.at(x, index, values, inplace=False), twice, strict=True)


@given(arrays_with_indices())
def test_gather_gradient_is_scatter_add(case):
    x, index = case
    weights = make_update_values(x[index])
    actual = grad(lambda x: (x[index] * weights).sum())(x)
    assert_array_equal(actual, jnp.zeros_like(x).at[index].add(weights))


@given(arrays_with_indices())
def test_vmap_of_update_matches_loop(case):
    x, index = case
    update = lambda x: x.at[index].set(-x[index])
    assert_array_equal(
        vmap(update)(np.stack([x, 2 * x])), [update(jnp.array(k * x)) for k in (1, 2)]
    )


def test_multidimensional_and_scalar_boolean_masks():
    x = np.arange(24.0, dtype=np.float32).reshape(2, 3, 4)
    for index in x > 9, (slice(None), x[0] % 3 == 0), (x[..., 0] > 4, 1), False, (0, False):
        assert_array_equal(jnp.asarray(x)[index], x[index], strict=True)


def test_sequences_inside_tuple_index_act_as_arrays():
    x = np.arange(6.0, dtype=np.float32).reshape(2, 3)
    for index in ([1, 0], [2, 2]), (0, []), (..., (0, 2)), ([True, False],), (range(2), np.int8(1)):
        assert_array_equal(jnp.asarray(x)[index], x[index], strict=True)


def format_jaxpr(f, *args):
    return str(pullback.make_jaxpr(f)(*args)).lower()


def test_static_indices_need_no_index_arrays():
    x = jnp.ones((4, 6))
    assert "gather" not in format_jaxpr(lambda x: x[1, ::-2, None], x)
    for index in (1, slice(2, 4)), (slice(None, None, 2), 3):
        text = format_jaxpr(lambda x: x.at[index].add(1.0), x)  # noqa: B023
        assert "iota" not in text and "check" not in text
    assert "check" not in format_jaxpr(jnp.diagonal, x)


def test_eager_slicing_of_large_array_does_not_compile(monkeypatch):
    data = jnp.asarray(np.arange(1 << 19, dtype=np.int32))
    monkeypatch.setattr(Cpu, "compile_primitive", None)
    assert [int(data[i : i + 4][0]) for i in (0, 7, 500_000)] == [0, 7, 500_000]


OUT_OF_RANGE = [
    lambda x, i: x[i],
    lambda x, i: x.at[i].set(0),
    lambda x, i: x.at[i].add(1),
    lambda x, i: jnp.take(x, i),
    lambda x, i: jnp.take_along_axis(x, jnp.reshape(i, -1), 0),
    lambda x, i: grad(lambda x: (x[i] ** 2).sum())(x),
    lambda x, i: vmap(lambda i: x[i])(jnp.reshape(i, -1)),
]


@pytest.mark.parametrize("operation", OUT_OF_RANGE)
@pytest.mark.parametrize("index", [3, -4, np.int32([0, 3]), np.uint8([3])])
def test_out_of_bounds_index_raises(operation, index):
    for f in operation, jit(operation):
        with pytest.raises(IndexError, match=r"(?s)Index (3|-4) .* size 3.*test_indexing.py:\d+"):
            f(jnp.ones(3), index)


@pytest.mark.parametrize("run", [lambda f: f, jit])
def test_out_of_bounds_modes(run):
    x, i = jnp.array([1, 2, 3]), jnp.array([-4, -1, 3])

    def assert_result(f, expected):
        assert_array_equal(run(f)(x, i), expected)

    assert_result(lambda x, i: x.at[i].get(mode="clip"), [1, 3, 3])
    assert_result(lambda x, i: x.at[i].get(mode="fill"), [-(2**31), 3, -(2**31)])
    assert_result(lambda x, i: (x * 1.0).at[i].get(mode="drop"), [np.nan, 3, np.nan])
    assert_result(lambda x, i: x.at[i].get(fill_value=9), [9, 3, 9])
    assert_result(
        lambda x, i: x.at[i].get(mode="fill", fill_value=0, wrap_negative_indices=False), [0] * 3
    )
    assert_result(lambda x, i: x.at[7].get(mode="fill", fill_value=9), 9)
    assert_result(lambda x, i: x[:0].at[i].get(mode="fill", fill_value=9), [9] * 3)
    assert_result(lambda x, i: x.at[i].add(10, mode="clip"), [11, 2, 23])
    assert_result(lambda x, i: x.at[i].add(10, mode="drop"), [1, 2, 13])
    assert_result(lambda x, i: x.at[-7].set(10, mode="drop"), [1, 2, 3])
    with override(**JAX_DIALECT):
        assert_result(lambda x, i: x[i], [1, 3, 3])
        assert_result(lambda x, i: x[9] + x[-9], 4)
        assert_result(lambda x, i: x.at[i].set(0), [1, 2, 0])
        assert_result(lambda x, i: jnp.take(x * 1.0, i), [np.nan, 3, np.nan])
        assert_result(lambda x, i: grad(lambda x: x[i].sum())(x * 1.0), [0, 0, 1])
        assert_result(lambda x, i: grad(lambda x: x[i[0]])(x * 1.0), [1, 0, 0])
        with pytest.raises(IndexError, match="size 0"):
            run(lambda x, i: x[:0][i])(x, i)


def test_int8_index_into_long_axis():
    assert_array_equal(jit(lambda x, i: x[i])(jnp.arange(300), np.int8([-1, 127])), [299, 127])


def test_apply_divide_and_power_with_duplicate_indices():
    x, i = jnp.array([2.0, 3.0, 4.0]), jnp.array([0, 2, 0])
    assert_array_equal(x.at[i].apply(jnp.square), [16, 3, 16])
    assert_array_equal(x.at[1:].apply(jnp.negative), [2, -3, -4])
    assert_array_equal(x.at[i].divide(2), [0.5, 3, 2])
    np.testing.assert_allclose(x.at[i].power(2), [16, 3, 16], 1e-6)  # pow rounds.


def test_update_preserves_dtype_and_other_elements():
    with pytest.warns(FutureWarning, match="float32 values"):
        actual = jnp.array([0, 2**30 + 1]).at[0].set(2.5)
    assert_array_equal(actual, np.int32([2, 2**30 + 1]), strict=True)
    assert jnp.zeros(2, bool).at[0].add(True).tolist() == [True, False]


def test_traced_mask_error_names_array_and_fix():
    def positive(scores):
        return scores[scores > 0]

    with pytest.raises(errors.NonConcreteBooleanIndexError, match=r"(?s)`scores`.*jnp.where"):
        jit(positive)(jnp.ones(3))
    assert_array_equal(grad(lambda x: positive(x).sum())(jnp.array([-1.0, 2.0])), [0, 1])


@pytest.mark.parametrize(
    ("invalid_call", "error_type", "pattern"),
    [
        (lambda x: x[0, 0, 0], IndexError, r"(?s)Too many indices.*f32\[2,3\]"),
        (lambda x: x[..., ...], IndexError, "one ellipsis"),
        (lambda x: x[[0, 1]], TypeError, r"jnp.array\(indices\)"),
        (lambda x: x[0.5], TypeError, "integer or boolean"),
        (lambda x: x["w"], TypeError, "string 'w'"),
        (lambda x: x[:1.5], TypeError, "static integers"),
        (lambda x: jit(lambda i: x[i : i + 1])(0), IndexError, "dynamic_slice"),
        (lambda x: x[np.ones(3, bool)], IndexError, r"shape \[3\] does not match"),
        (lambda x: x[np.arange(2), np.arange(3)], ValueError, r"(?s)\[2\] and \[3\].*ix_"),
        (lambda x: x.at[0].set(jnp.ones(2)), ValueError, r"(?s)selects \[3\].*f32\[2\]"),
        (lambda x: x.at[0].get(mode="wrap"), ValueError, "Unknown mode"),
        (lambda x: x.__setitem__(0, 1), TypeError, r"x = x.at\[i\].set\(y\)"),
        (lambda x: jnp.take_along_axis(x, jnp.arange(2), 1), ValueError, "None"),
        (lambda x: jnp.put(x, 0, 1), ValueError, "inplace=False"),
        (lambda x: jit(jnp.choose)(jnp.arange(3), x), ValueError, "Invalid entry 2"),
    ],
)
def test_invalid_indexing_raises(invalid_call, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        invalid_call(jnp.ones((2, 3)))


@pytest.mark.parametrize("op", ["set", "add", "max"])
@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
@pytest.mark.parametrize("axes", [(0,), (1, 0), (1, 2), (0, 2), (2, 0, 1)])
def test_large_batched_scatter_matches_numpy_impl(axes, dtype, op):
    rng, shape = np.random.default_rng(0), [3, 3, 3]
    shape[axes[0]], window = 200, [1 if axis in axes else 3 for axis in range(3)]
    shape = [1 if len(axes) == 1 and axis == 1 else size for axis, size in enumerate(shape)]
    starts = [rng.integers(-2, shape[a] + 2, (4, 5000)).astype(dtype) for a in axes]
    starts[0][:, 0] = np.iinfo(dtype).max // 2 + 2  # It must not wrap into range.
    x = rng.normal(size=(4, *shape)).astype("f4")
    updates = rng.normal(size=(4, 5000, *np.minimum(window, shape))).astype("f4")
    expected = list(map(Scatter(op, axes).impl, x, updates, *starts))
    assert_array_equal(jit(vmap(Scatter(op, axes)))(x, updates, *starts), expected)


@given(st.data(), st.sampled_from(["set", "add", "min"]), st.sampled_from(["int8", "uint32"]))
def test_gather_and_scatter_impls_match_reference_loop(data, op, dtype):
    shape, index_shape = data.draw(array_shapes()), data.draw(array_shapes(min_dims=0, max_dims=2))
    order = data.draw(st.permutations(range(len(shape))))
    axes = tuple(order[: data.draw(st.integers(1, len(shape)))])
    window = tuple(data.draw(st.integers(1, size)) for size in shape)
    rng = np.random.default_rng(0)
    x, updates = (
        rng.integers(-99, 99, array_shape) for array_shape in (shape, index_shape + window)
    )
    starts = [rng.integers(-(dtype == "int8"), shape[a] + 1, index_shape, dtype) for a in axes]
    gathered, updated = np.empty_like(updates), x.copy()
    for index in np.ndindex(index_shape):
        window_start = np.zeros(len(shape), int)
        window_start[list(axes)] = [start[index] for start in starts]
        clamped_start = window_start.clip(0, np.subtract(shape, window))
        window_slices = tuple(map(slice, clamped_start, clamped_start + window))
        gathered[index] = x[window_slices]
        if (clamped_start == window_start).all():
            old, new = updated[window_slices], updates[index]
            updated[window_slices] = {"set": new, "add": old + new, "min": np.minimum(old, new)}[op]
    assert_array_equal(Gather(axes, window).impl(x, *starts), gathered, strict=True)
    assert_array_equal(Scatter(op, axes).impl(x, updates, *starts), updated, strict=True)


@pytest.mark.parametrize("op", ["add", "mul", "min", "max"])
@pytest.mark.parametrize(("shape", "axis"), [((7,), 0), ((4, 2), 0), ((3, 3), 1)])
def test_scatter_into_small_array_modifies_only_indexed_elements(shape, axis, op):
    rng, window = np.random.default_rng(0), [*shape[:axis], 1, *shape[axis + 1 :]]
    x, updates = np.full(shape, -0.0, "f4"), rng.choice(np.float32([-1, 1]), (5000, *window))
    starts = rng.choice(np.int8([-1, 0, 1, shape[axis]]), 5000)
    updates[starts != 1] = np.nan
    scatter, args = Scatter(op, (axis,)), list(map(jnp.asarray, (x, updates, starts)))
    actual, expected = jit(scatter)(*args), scatter(*args)
    assert_array_equal(actual, expected)
    assert np.signbit(np.take(np.asarray(actual), 2, axis)).all()


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
@pytest.mark.parametrize("width", [2, 3, 4, 5])
def test_short_row_slice_and_concatenate_match_numpy(width, dtype):
    values = np.random.default_rng(0).integers(-99, 99, (40_000, 2, 11)).astype(dtype)
    index = np.s_[..., 10 : 10 - 2 * width : -2]
    sliced = values[index]
    for _ in range(3):  # A repeated eager operation is specialized.
        assert_array_equal(jnp.asarray(values)[index], sliced, strict=True)
        for axis in range(3):
            parts = [sliced, np.take(sliced, [0], axis), sliced[::-1]]
            joined = jnp.concatenate([jnp.asarray(part) for part in parts], axis)
            assert_array_equal(joined, np.concatenate(parts, axis), strict=True)
