"""Several CPU devices in one process. The expected shardings are those that JAX reports."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import NamedSharding, P, lax
from pullback.sharding import AxisType

DATA = np.arange(64, dtype=np.float32).reshape(8, 8)


@pytest.fixture(autouse=True)
def eight_devices():
    pb.config.update("jax_num_cpu_devices", 8)
    yield
    pb.config.update("jax_num_cpu_devices", -1)


@pytest.fixture
def mesh():
    mesh = pb.make_mesh((4, 2), ("x", "y"), (AxisType.Explicit,) * 2)
    with pb.set_mesh(mesh):
        yield mesh


def test_device_count_follows_option_then_xla_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=3")
    assert [device.id for device in pb.devices()] == list(range(8))
    pb.config.update("jax_num_cpu_devices", -1)
    assert (pb.device_count(), pb.local_device_count(), pb.process_count()) == (3, 3, 1)
    with pytest.raises(ValueError, match=r"needs 4 devices, but device_count\(\) is 3"):
        pb.make_mesh((4,), ("x",))


def test_results_stay_on_the_device_of_their_operands():
    first, device = pb.devices()[0], pb.devices()[3]
    x = pb.device_put(DATA, device)
    results = x + 1, pb.jit(jnp.sin)(x), jnp.zeros_like(x), jnp.ones(2, device=device)
    assert {y.device for y in results} == {device} == {pickle.loads(pickle.dumps(device))}
    assert pb.device_put(x, first).device is first
    with pb.default_device(device):
        assert jnp.ones(3).device is pb.jit(jnp.sin)(DATA).device is device


def test_addressable_shards_hold_each_devices_block(mesh):
    shards = pb.device_put(DATA, P("x")).addressable_shards
    assert len(shards) == 8
    for i, shard in enumerate(shards):
        rows = slice(i // 2 * 2, i // 2 * 2 + 2)
        assert (shard.index, shard.replica_id) == ((rows, slice(None)), i % 2)
        assert shard.device is shard.data.device is pb.devices()[i]
        assert_array_equal(shard.data, DATA[rows], strict=True)


def test_arrays_are_assembled_from_blocks_in_any_device_order(mesh):
    sharding = NamedSharding(mesh, P("y", "x"))
    x = pb.make_array_from_callback(DATA.shape, sharding, DATA.__getitem__)
    blocks = [shard.data for shard in reversed(x.addressable_shards)]
    for y in x, pb.make_array_from_single_device_arrays(DATA.shape, sharding, blocks):
        assert y.sharding == sharding
        assert_array_equal(y, DATA)


@pytest.mark.parametrize(
    ("f", "expected_spec"),
    [
        (lambda x: jnp.sin(x) * 2, P("x", "y")),
        (lambda x: x.T, P("y", "x")),
        (lambda x: x.sum(0), P("y")),
        (lambda x: x[None], P(None, "x", "y")),
        (lambda x: pb.reshard(x, P("x")) @ DATA, P("x", None)),
        (lambda x: pb.reshard(x, P("x")).reshape(8, 2, 4), P("x", None, None)),
        (lambda x: jnp.ones((8, 2), out_sharding=P("y")), P("y", None)),
        (jnp.zeros_like, P("x", "y")),
        (pb.grad(lambda x: (x**2).sum()), P("x", "y")),
        (pb.vmap(jnp.sum), P("x")),
        (lambda x: lax.scan(lambda c, _: (c * 2, c), x, length=3)[1], P(None, "x", "y")),
    ],
)
def test_shardings_propagate_eagerly_and_under_jit(mesh, f, expected_spec):
    x, traced_specs = pb.device_put(DATA, NamedSharding(mesh, P("x", "y"))), []

    def record_spec(x):
        traced_specs.append(pb.typeof(y := f(x)).sharding.spec)
        return y

    for y in record_spec(x), pb.jit(record_spec)(x):
        assert y.sharding.is_equivalent_to(NamedSharding(mesh, expected_spec), y.ndim)
        assert_allclose(y, f(jnp.asarray(DATA)), rtol=1e-6)
    assert traced_specs == [expected_spec] * 2


def test_jit_retraces_for_another_sharding(mesh):
    subtract_block_maximum = pb.jit(
        lambda x: pb.shard_map(lambda b: b - b.max(), out_specs=pb.typeof(x).sharding.spec)(x)
    )
    for name, count in [("x", 4), ("y", 2), (None, 1), ("x", 4)]:
        blocks = DATA.reshape(count, -1)
        expected = (blocks - blocks.max(1, keepdims=True)).reshape(8, 8)
        x = pb.reshard(DATA, P(name)) if name else jnp.asarray(DATA)
        assert_array_equal(subtract_block_maximum(x), expected)


def test_jit_applies_in_shardings_and_out_shardings():
    rows = NamedSharding(pb.make_mesh((8,), ("x",)), P("x"))
    scale = lambda factor, x: x * factor
    for options in {"in_shardings": rows}, {"out_shardings": rows}:
        jitted = pb.jit(scale, static_argnums=0, **options)
        assert jitted(2, DATA).sharding == jitted(2, jnp.asarray(DATA)).sharding == rows


def test_shard_map_matches_the_global_computation(mesh):
    def multiply_blocks(a, w):
        return lax.psum(a @ w, "y")

    multiply = pb.shard_map(multiply_blocks, in_specs=(P("x", "y"), P("y")), out_specs=P("x"))
    assert_array_equal(multiply(DATA, DATA.T), DATA @ DATA.T)
    assert multiply(DATA, DATA).sharding.shard_shape((8, 8)) == (2, 8)
    gradient = pb.grad(lambda w: multiply(DATA, w).sum())(DATA)
    assert_array_equal(gradient, DATA.T @ np.ones((8, 8)))


def test_shard_map_orders_blocks_by_their_spec(mesh):
    get_index = lambda x: x * 0 + lax.axis_index(("x", "y"))
    indices = pb.shard_map(get_index, in_specs=P(("y", "x")), out_specs=P(("y", "x")))
    assert indices(np.zeros(8, np.int32)).tolist() == [0, 2, 4, 6, 1, 3, 5, 7]


def test_gradient_of_replicated_argument_is_summed_inside_shard_map(mesh):
    gradient = pb.grad(lambda w, x: (w * x).sum())
    assert pb.shard_map(gradient, in_specs=(P(), P("x")), out_specs=P())(1.0, DATA) == DATA.sum()
    with pytest.raises(ValueError, match="varies along 'x'"):
        pb.shard_map(jnp.sin, in_specs=P("x"), out_specs=P())(DATA)


def test_pmap_shards_its_results_and_calls_back_per_device():
    def normalize(row):
        return pb.pure_callback(np.max, row[0], row) / lax.psum(row.sum(), "i")

    y = pb.pmap(normalize, "i")(DATA[:4])
    assert_allclose(y, DATA[:4].max(1) / DATA[:4].sum(), rtol=1e-6)
    assert [(s.device.id, s.data.shape) for s in y.addressable_shards] == [
        (i, (1,)) for i in range(4)
    ]


def test_effect_without_mapped_operands_runs_on_each_device():
    calls = []
    pb.pmap(lambda x: pb.debug.callback(calls.append, 7))(DATA[:4])
    assert calls == [7] * 4


def test_mesh_of_one_device_reports_shardings():
    sharding = NamedSharding(pb.make_mesh((1,), ("x",)), P("x"))
    original = jnp.ones(4)
    x = pb.device_put(original, sharding)
    assert x.sharding == sharding
    assert original.sharding != sharding
    computed = (x + 1).sharding
    assert NamedSharding(computed.mesh, computed.spec).is_equivalent_to(sharding, 1)
