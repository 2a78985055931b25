"""A product with few rows reads its large operand in place, in the dtype in which it is stored."""

import os
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pullback.numpy as jnp
from pullback import jit, lax, make_jaxpr
from pullback.backends.cpu import pipeline
from pullback.backends.cpu.contraction.lowering import TiledContraction
from pullback.compiler.options import CompileOptions
from pullback.compiler.stages import ir
from pullback.loops import host, target


@pytest.fixture(autouse=True)
def fixed_target(monkeypatch):
    """Which shapes get which schedule depends on the vector width and the cache sizes."""
    monkeypatch.setenv("PULLBACK_TARGET", "avx2")


def make_integers(shape, dtype=np.float32, limit=4):
    """Return small integers, whose sums of products are exact in any order."""
    return np.random.default_rng(shape).integers(-limit, limit, shape).astype(dtype)


def make_options(thread_count=2):
    return CompileOptions(host.get_current_target(), thread_count)


def list_schedules(f, *args, thread_count=2):
    program = pipeline.build_stages(make_jaxpr(f)(*args).graph, make_options(thread_count))
    return [x.schedule for x in ir.walk_stages(program.block) if isinstance(x, TiledContraction)]


def assert_streams_exactly(f, *args):
    (schedule,) = list_schedules(f, *args)
    assert schedule.stream
    assert not schedule.packed[schedule.stream.side]
    assert_array_equal(jit(f)(*args), f(*args), strict=True)  # NumPy evaluates `f(*args)`.


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "row_count", "depth", "width"),
    [
        (np.int8, 1, 515, 333),
        (np.uint8, 3, 300, 1100),
        (np.float16, 2, 257, 67),
        (jnp.bfloat16, 7, 501, 4200),
        (jnp.bfloat16, 1, 9001, 70),
        (np.float32, 13, 1030, 601),
    ],
)
def test_weight_is_streamed(dtype, row_count, depth, width, is_transposed):
    def apply_dense(x, weight, bias):
        weight = weight.astype(np.float32)
        return x @ (weight.T if is_transposed else weight) + bias

    weight = make_integers((width, depth) if is_transposed else (depth, width), dtype, limit=128)
    assert_streams_exactly(
        apply_dense, make_integers((row_count, depth)), weight, make_integers(width)
    )


@pytest.mark.parametrize("name", target.NAMED_TARGETS)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_group_scales_are_applied_in_registers(name, is_transposed):
    def apply_dense(x, weight, scales):
        if is_transposed:
            return (
                x
                @ (weight.astype(np.float32).reshape(1056, -1, 32) * scales.T[:, :, None])
                .reshape(1056, -1)
                .T
            )
        return x @ (weight.astype(np.float32).reshape(-1, 32, 1056) * scales[:, None]).reshape(
            -1, 1056
        )

    arrays = (
        make_integers((2, 1056)),
        make_integers((1056, 1056), np.int8),
        make_integers((33, 1056)),
    )
    with mock.patch.dict(os.environ, PULLBACK_TARGET=name):
        assert_streams_exactly(apply_dense, *arrays)


@pytest.mark.parametrize("name", ["sse", "avx2"])
def test_every_float16_is_widened_exactly(name):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with mock.patch.dict(os.environ, PULLBACK_TARGET=name):
        assert_array_equal(jit(lambda x: x.astype(np.float32))(values), values.astype(np.float32))


@pytest.mark.parametrize(
    ("dtype", "row_count"), [(np.int8, 1), (jnp.bfloat16, 1), (np.float32, 1), (np.int8, 40)]
)
def test_scan_stores_no_copy_of_its_weight(dtype, row_count):
    def prepare_weight(weight, scale):
        return (weight if dtype is np.float32 else weight.astype(np.float32) * scale).T

    def run_steps(xs, weight, scale):
        def advance(carry, x):
            return (carry + x) @ prepare_weight(weight, scale) % 3, None

        return lax.scan(advance, xs[0], xs)[0]

    xs, weight = make_integers((3, row_count, 1600)), make_integers((1600, 1600), dtype)
    scale, expected = make_integers((1600, 1)), xs[0]
    for x in xs:
        expected = (expected + x) @ prepare_weight(weight, scale) % 3
    assert_array_equal(jit(run_steps)(xs, weight, scale), expected)
    lowered = pipeline.lower_graph(make_jaxpr(run_steps)(xs, weight, scale).graph, make_options())
    assert lowered.arena_bytes < weight.nbytes


@pytest.mark.parametrize("shape", [(3000, 700), (40, 100_000)])
def test_summation_order_is_independent_of_thread_count(shape):
    def multiply(x, weight):
        return x @ (weight if shape[0] > shape[1] else weight.T).astype(np.float32)

    def describe_order(schedule):
        (depth,) = set(schedule.blocks) - set(schedule.order)
        return schedule.vector_axis, schedule.blocks[depth], schedule.splits

    arrays = np.zeros(max(shape), np.float32), np.zeros(shape, np.int8)
    schedules = [list_schedules(multiply, *arrays, thread_count=n)[0] for n in (1, 2, 32)]
    assert len(set(map(describe_order, schedules))) == 1
    assert schedules[-1].task_count >= 32


def test_weight_with_many_uses_is_never_widened_in_memory():
    def run_steps(x, weight, scale):
        dequantized = weight.astype(np.float32) * scale
        for step in range(8):
            x = x @ (dequantized.T if step % 2 else dequantized) % 3
        return x

    arrays = make_integers((1, 600)), make_integers((600, 600), np.int8), make_integers(600)
    assert_array_equal(jit(run_steps)(*arrays), run_steps(*arrays))
    lowered = pipeline.lower_graph(make_jaxpr(run_steps)(*arrays).graph, make_options())
    assert lowered.arena_bytes < arrays[1].nbytes


@pytest.mark.parametrize("name", ["sse", "avx2"])
@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_arithmetic_rounds_after_each_operation(name, dtype):
    def multiply_add(x, y):
        return x * y + y

    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    y = np.random.default_rng(0).permutation(x)
    with mock.patch.dict(os.environ, PULLBACK_TARGET=name), np.errstate(all="ignore"):
        actual, expected = np.asarray(jit(multiply_add)(x, y)), multiply_add(x, y)
        assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))
