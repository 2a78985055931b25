"""Memory and work grow no faster than they must with a model's depth or a loop's length."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback
import pullback.numpy as pnp
from pullback import checkpoint, grad, jit, lax, make_jaxpr, tree, vmap
from pullback.backends.cpu import pipeline
from pullback.compiler.options import CompileOptions
from pullback.compiler.stages import ir, memory_planning
from pullback.core import allocator
from pullback.loops import host


def build_stages(f, *args, donated_inputs=()):
    options = CompileOptions(host.get_current_target(), 2, donated_inputs=tuple(donated_inputs))
    return pipeline.build_stages(make_jaxpr(f)(*args).graph, options)


def count_allocated_bytes(program):
    """Return the bytes of the arena and of the results that reuse no argument."""
    results = {x.base for x in program.results}.difference(program.arguments)
    _, arena_bytes = memory_planning.plan_memory(program.block, {*program.arguments, *results})
    return arena_bytes + sum(x.nbytes for x in results)


def make_struct(*shape):
    return pullback.ShapeDtypeStruct(shape, np.float32)


BLOCKS = {
    "weight": (lambda w, x: pnp.tanh(x @ w), (1024, 1024), (64, 1024)),
    "scale": (lambda w, x: pnp.sin(pnp.cumsum(x, 0) * w), (1024,), (1024, 1024)),
}


@pytest.mark.parametrize(("block", "weight_shape", "shape"), BLOCKS.values(), ids=BLOCKS)
def test_checkpoint_bounds_memory_of_a_shared_weight(block, weight_shape, shape):
    def count_bytes(layer_count):
        def compute_loss(w, x):
            for _ in range(layer_count):
                x = checkpoint(block)(w, x)
            return x.sum()

        return count_allocated_bytes(
            build_stages(grad(compute_loss), make_struct(*weight_shape), make_struct(*shape))
        )

    saved_bytes_per_layer = 4 * np.prod(shape)
    assert count_bytes(24) - count_bytes(12) <= 12 * saved_bytes_per_layer + (8 << 20)


def compute_loss(layers, x):
    for w in layers:
        x = pnp.tanh(x @ w)
    return pnp.sum(x**2)


def test_donated_update_holds_few_gradients_at_once():
    def update(layers, x):
        return [
            w - g / pnp.linalg.norm(g, np.inf)
            for w, g in zip(layers, grad(compute_loss)(layers, x))
        ]

    program = build_stages(
        update, [make_struct(512, 512)] * 10, make_struct(16, 512), donated_inputs=range(10)
    )
    assert count_allocated_bytes(program) < 3 << 20


def test_accumulation_over_microbatches_copies_no_weights():
    def accumulate_gradients(layers, batches):
        def add_gradient(total, x):
            return tree.map(pnp.add, total, grad(compute_loss)(layers, x)), None

        return lax.scan(add_gradient, tree.map(pnp.zeros_like, layers), batches)[0]

    program = build_stages(
        accumulate_gradients, [make_struct(3001, 3001)] * 3, make_struct(2, 128, 3001)
    )
    assert count_allocated_bytes(program) < 3.7 * 4 * 3001**2


UPDATES = {
    "set": lambda c, x, i: pnp.where(c, x.at[i].set(pnp.sin(x[i - 1])), x),
    "negated": lambda c, x, i: pnp.where(~c, x, x.at[i].set(pnp.sin(x[i - 1]))),
    "add": lambda c, x, i: pnp.where(c, x.at[i].add(pnp.sin(x[i - 1])), x),
    "two rows": lambda c, x, i: pnp.where(
        c, x.at[i].set(pnp.sin(x[i - 1])).at[i // 2].set(x[i]), x
    ),
    "slice": lambda c, x, i: pnp.where(
        c, lax.dynamic_update_slice(x, x[i - 1][None] / 2, (i, 0)), x
    ),
}


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_gradient_of_a_masked_update_touches_only_its_rows(update, is_batched):
    def compute_total(rows, limit):
        step = lambda x, i: (update((i < limit) & (i % 5 != 4), x, i), None)
        return pnp.sum(lax.scan(step, rows, pnp.arange(1, 12))[0] ** 2)

    rows = pnp.asarray(np.random.default_rng(0).standard_normal((2, 300, 16), np.float32))
    differentiate, args = grad(compute_total), (rows[0], 9)
    if is_batched:
        differentiate, args = vmap(differentiate), (rows, pnp.array([9, 3]))
    with pullback.disable_jit():
        expected = differentiate(*args)
    assert_allclose(jit(differentiate)(*args), expected, rtol=1e-5, atol=1e-6)
    loops = [
        x
        for x in ir.walk_stages(build_stages(differentiate, *args).block)
        if isinstance(x, ir.Loop)
    ]
    kernels = [
        x for loop in loops for x in ir.walk_stages(loop.body) if isinstance(x, ir.LoopKernel)
    ]
    assert max(np.prod([c.extent for c in x.iter_vars]) for x in kernels) <= 64


def test_steady_step_reuses_all_blocks_while_its_function_lives():
    step = jit(lambda xs: [x + 1 for x in xs])
    state = step([pnp.zeros(70_001)] * 100)
    blocks = [weakref.ref(x.values.base) for x in state]
    del state
    state = step([pnp.zeros(70_001)] * 100)
    assert sum(x.values.base in [block() for block in blocks] for x in state) >= 99


def test_reservation_keeps_idle_blocks_until_its_owner_dies():
    pullback.clear_caches()  # It drops the reservations of other tests' functions.
    owner = {0}
    allocator.reserve(owner, 600 << 20)
    arrays = [allocator.empty((101 << 20,), np.dtype(np.uint8)) for _ in range(8)]
    blocks = [weakref.ref(array.base) for array in arrays]
    arrays.clear()
    assert all(block() is not None for block in blocks)
    del owner
    assert any(block() is None for block in blocks)
