"""Banded Jacobians that are decompressed a tile at a time, compared with dense ones."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import lax
from pullback.backends.cpu import gather_tiling, pipeline, tuning
from pullback.compiler.options import CompileOptions
from pullback.compiler.rewrites.materialize import Materialize
from pullback.compiler.stages import ir
from pullback.loops.target import NAMED_TARGETS
from pullback.primitives.indexing import Gather
from pullback.sparsity import tuning as sparsity_tuning

X = jnp.asarray(np.random.default_rng(0).uniform(0.5, 1.5, 600), "float32")


@pytest.fixture
def tile_small_gathers(monkeypatch):
    monkeypatch.setattr(sparsity_tuning, "MIN_BANDED_ELEMENTS", 1)
    monkeypatch.setattr(sparsity_tuning, "BAND_GROUP_SIZE", 32)
    monkeypatch.setattr(tuning, "MIN_TILED_GATHER_L2_RATIO", 0)
    monkeypatch.setattr(tuning, "MIN_WINDOW_HALO_RATIO", 2)
    monkeypatch.setattr(tuning, "TILE_L2_FRACTION", 1e-3)
    monkeypatch.setattr(gather_tiling._Gather, "is_profitable", lambda *_: True)


def count_tilings(f, *args):
    options = CompileOptions(NAMED_TARGETS["avx2"], 2)
    program = pipeline.build_stages(pb.make_jaxpr(f)(*args).graph, options)
    return sum(isinstance(stage, ir.Tiling) for stage in ir.walk_stages(program.block))


def iterate(f):
    return lambda x: lax.fori_loop(0, 21, lambda _, x: f(x), x)


def compute_stencil(x):
    p = jnp.pad(x.reshape(-1, 10), 1)
    return (p[2:, 1:-1] * p[:-2, 1:-1] - jnp.exp(p[1:-1, 2:]) * p[1:-1, :-2]).ravel()


def compute_periodic_stencil(x):
    u = x.reshape(-1, 3, 4)
    return sum(jnp.roll(u, 1, axis) ** 2 for axis in range(3)) * u


FUNCTIONS = {
    "chain": lambda x: jnp.diff(jnp.sin(x), 2),
    "stencil": compute_stencil,
    "flattened early": lambda x: compute_stencil(x) * x,
    "periodic": compute_periodic_stencil,
}


@pytest.mark.usefixtures("tile_small_gathers")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_tiled_jacobian_matches_dense(name):
    jacobian = pb.sparse_jacobian(FUNCTIONS[name])
    assert count_tilings(jacobian, X) == 1
    assert_allclose(pb.jit(jacobian)(X).todense(), pb.jacfwd(FUNCTIONS[name])(X), 1e-5, 1e-5)


@pytest.mark.usefixtures("tile_small_gathers")
def test_tiled_hessian_matches_dense():
    f = lambda x: jnp.sum((x[2:] * x[:-2]) ** 2)
    assert count_tilings(pb.sparse_hessian(f), X) == 1
    assert_allclose(pb.jit(pb.sparse_hessian(f))(X).todense(), pb.hessian(f)(X), 1e-5)


@pytest.mark.usefixtures("tile_small_gathers")
def test_banded_entries_compose_with_transforms():
    f = lambda x: jnp.pad(x[:-1] * x[1:], (1, 0))[::2]  # It has two entries fewer than `x`.
    rows, columns = np.nonzero(pb.jacfwd(f)(X))
    actual = lambda x: jnp.pad(pb.sparse_jacobian(f)(x).data, 1)
    expected = lambda x: jnp.pad(pb.jacfwd(f)(x)[rows, columns], 1)
    for transform in iterate, lambda g: pb.grad(lambda x: g(x) @ x):
        assert_allclose(pb.jit(transform(actual))(X), transform(expected)(X), 1e-5)
    xs = jnp.stack([X, -X])
    assert_allclose(pb.vmap(actual)(xs), pb.vmap(expected)(xs), 1e-5)


@pytest.mark.usefixtures("tile_small_gathers")
def test_tiles_do_not_overwrite_donated_argument():
    reverse = lambda x: pb.sparse_jacobian(lambda x: x * lax.stop_gradient(x[::-1]))(x).data
    for f in reverse, lambda x: lax.cond(x[0] > 0, reverse, jnp.sin, x):
        assert count_tilings(f, X) == 1
        assert_array_equal(pb.jit(f, donate_argnums=0)(X.copy()), X[::-1])


@pytest.mark.usefixtures("tile_small_gathers")
def test_gather_with_clamped_or_unbounded_columns():
    deltas = np.random.default_rng(0).integers(0, 256, 3000).astype(np.uint8)

    def gather(x, deltas):
        columns = jnp.arange(3000, dtype="int32") - 150 + deltas.astype("int32")
        table = Materialize()(x * jnp.arange(2.0)[:, None])
        return Gather((0, 1), (1, 1))(table, deltas % 2, columns).ravel()

    x = jnp.tile(X, 5)
    for d, count in (jnp.asarray(deltas), 1), (jnp.asarray(deltas, "int16") * 9, 0):
        assert count_tilings(gather, x, d) == count
        assert_array_equal(pb.jit(gather)(x, d), gather(x, d))


def test_large_stencil_is_tiled_by_default():
    x = jnp.ones(300_000)
    assert count_tilings(pb.sparse_jacobian(compute_stencil), x) == 1
