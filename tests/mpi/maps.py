"""Multi-process `pmap` and `shard_map`, compared with a named `vmap` over the global data.

Every process runs every test and holds the global data, so each checks its local shard.
"""

import pickle
import threading
from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
from gpu.conftest import simulated as simulated
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import NamedSharding, P, grad, jit, lax, pmap, shard_map, vmap
from pullback.compiler.spmd import collective_combiner, executable
from pullback.errors import JaxRuntimeError
from pullback.experimental import multihost_utils as hosts
from pullback.experimental.ode import odeint
from pullback.runtime.callback import Callback

pb.distributed.initialize()
N, RANK = pb.process_count(), pb.process_index()
MESH = pb.make_mesh((N,), ("i",))
ROW_SHARDING = NamedSharding(MESH, P("i"))
X = np.random.default_rng(0).normal(size=(N, N, 2 * N)).astype(np.float32)
RING = [(i, (i + 1) % N) for i in range(N)]


def get_local_shard(x):
    return x[RANK : RANK + 1]


def assert_close(actual, expected):
    """Compare with a tolerance for reordered short sums and the derivatives of their sines."""
    assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


def shard_map_rows(f, in_specs=None, out_specs=None, **options):
    specs = [P("i") if spec is None else spec for spec in (in_specs, out_specs)]
    return shard_map(f, mesh=MESH, in_specs=specs[0], out_specs=specs[1], **options)


def list_collective_calls(f, *args):
    """Return the name of each collective call in the partitioned graph of `f`."""
    graph = jit(f).trace(*args).jaxpr.graph
    nodes = executable.build_local_graph(graph, pb.tree.leaves(args))[0].list_all_nodes()
    return [node.primitive.name for node in nodes if hasattr(node.primitive, "message")]


def collective_in_scan(x):
    step = lambda c, row: (jnp.tanh(lax.ppermute(c, "i", RING) + row), lax.psum(c * row, "i"))
    last, sums = lax.scan(step, x[0], x)
    return sums + last


def collective_in_while(x):
    """Run a loop whose counter is typed as varying, like every argument of a `pmap`."""
    step = lambda c: (c[0] + 1, jnp.sin(c[1]) + lax.pmean(c[1], "i"))
    return lax.while_loop(lambda c: c[0] < 3, step, (0 * lax.axis_index("i"), x))[1]


def collective_in_cond(x):
    return lax.cond(lax.axis_index("i") < N, lambda: lax.psum(jnp.sin(x), "i"), lambda: x * x)


def psum_after_divergent_control_flow(x):
    index, grow = lax.axis_index("i"), lambda c: (c[0] + 1, jnp.sin(c[1]) * 2)
    loop = lambda: lax.while_loop(lambda c: c[0] <= index, grow, (0, x))[1]
    return lax.psum(loop() + lax.cond(index == 1, loop, lambda: x * x), "i")


@pb.custom_vjp
def psum_in_backward(x):
    return x


psum_in_backward.defvjp(lambda x: (x, None), lambda _, ct: (lax.psum(ct, "i"),))

CASES = {
    "psum": lambda x: lax.psum(x, "i"),
    "pmean": lambda x: lax.pmean(x, "i"),
    "pmax": lambda x: lax.pmax(x, "i"),
    "pmin": lambda x: lax.pmin(x, "i"),
    "all_gather": lambda x: lax.all_gather(x, "i", axis=1),
    "psum_scatter": lambda x: lax.psum_scatter(x, "i", scatter_dimension=1, tiled=True),
    "all_to_all": lambda x: lax.all_to_all(x, "i", 0, 1),
    "ppermute": lambda x: lax.ppermute(x, "i", RING),
    "ppermute to some": lambda x: lax.ppermute(x, "i", [(0, N - 1)]),
    "axis_index": lambda x: x * lax.axis_index("i") / lax.axis_size("i"),
    "under vmap": vmap(
        lambda x: lax.all_to_all(lax.psum_scatter(x[:, None] * x, "i"), "i", 0, 0), 1
    ),
    "scan": collective_in_scan,
    "while": collective_in_while,
    "branch": collective_in_cond,
    "uneven control": psum_after_divergent_control_flow,
    "checkpoint": pb.checkpoint(lambda x: jnp.sin(lax.psum(jnp.sin(x), "i"))),
    "custom rule": psum_in_backward,
}


@pytest.mark.parametrize("name", CASES)
def test_collective_value_and_gradient_match_vmap(name):
    f, loss = CASES[name], lambda f: lambda x: jnp.sin(f(x)).sum()
    value_and_gradient = lambda x: (f(x), grad(loss(f))(x))
    values, gradients = jit(vmap(value_and_gradient, axis_name="i"))(X)
    for actual, expected in zip(
        pmap(value_and_gradient, "i")(get_local_shard(X)), (values, gradients)
    ):
        assert_close(actual, get_local_shard(expected))
    assert_close(jit(grad(loss(pmap(f, "i"))))(get_local_shard(X)), get_local_shard(gradients))
    mapped = shard_map_rows(lambda x: f(x[0])[None], check_vma=False)
    assert_close(hosts.process_allgather(jit(grad(loss(mapped)))(X), tiled=True), gradients)


def test_replicated_argument_gradient_is_summed_once():
    def loss(transform, w, b, x):
        f = lambda w, x: lax.pmean(jnp.sin(x @ w + b).sum(), "i")  # `b` is captured.
        return transform(f, axis_name="i", in_axes=(None, 0), out_axes=None)(w, x)

    w, b = X[0, 0], jnp.float32(0.5)
    expected = grad(loss, (1, 2, 3))(vmap, w, b, X)
    for actual, expected_leaf in zip(
        grad(loss, (1, 2, 3))(pmap, w, b, get_local_shard(X)),
        (*expected[:2], get_local_shard(expected[2])),
    ):
        assert_close(actual, expected_leaf)


def test_odeint_gradient_of_replicated_parameter():
    loss = lambda k, x: odeint(lambda y, t, k: -k * y, x, jnp.arange(2.0), k)[1].sum()
    actual = shard_map_rows(grad(loss), (P(), P("i")), P())(0.5, abs(X))
    assert_close(actual, -np.exp(np.float32(-0.5)) * abs(X).sum())


def test_debug_nans_raises_only_on_process_with_nan():
    f = pmap(lambda x: lax.psum(x, "i") * jnp.log(x), "i")
    with pb.debug_nans(True):
        assert_close(shard_map_rows(jnp.sin)(X).addressable_data(0), get_local_shard(np.sin(X)))
        with pytest.raises(FloatingPointError, match="several") if RANK else nullcontext():
            f(np.float32([1 - 2 * RANK]))
    hosts.sync_global_devices("Nobody is left waiting.")


def test_collectives_support_all_dtypes():
    dtypes = [
        bool,
        np.int8,
        np.uint16,
        np.int64,
        np.float16,
        ml_dtypes.bfloat16,
        float,
        np.complex64,
    ]
    small = np.arange(N * 3).reshape(N, 3) % 5  # Every sum is exact.
    xs = [(small * (1 + 2j if dtype is np.complex64 else 1)).astype(dtype) for dtype in dtypes]
    xs += [np.zeros((N, 0), np.float32)]
    f = lambda xs: (lax.psum(xs, "i"), lax.all_gather(xs, "i"), lax.ppermute(xs, "i", RING))
    actual, expected = pmap(f, "i")([get_local_shard(x) for x in xs]), vmap(f, axis_name="i")(xs)
    pb.tree.map(
        lambda y, global_value: assert_array_equal(y, get_local_shard(global_value), strict=True),
        actual,
        expected,
    )
    keys = pb.random.split(pb.random.key(0), N)
    gathered = pmap(lambda key: lax.all_gather(key, "i"), "i", out_axes=None)(get_local_shard(keys))
    assert_array_equal(pb.random.key_data(gathered), pb.random.key_data(keys))


def test_pmax_propagates_nan():
    x = np.float32([np.nan if RANK == 1 else 1.0])
    assert np.isnan(pmap(lambda x: lax.pmax(x, "i"), "i")(x)).all()


def test_gradient_pytree_psums_are_combined():
    params = {"w": X[0].T, "b": X[0, 0, :N], "half": X[0, 0, 0].astype(np.float16)}
    loss = lambda p, x: jnp.tanh(x @ p["w"] + p["b"]).mean() * p["half"]
    mean = lambda x: lax.pmean(x, "i")
    mean_of_pytree = lambda p, x: mean(pb.value_and_grad(loss)(p, x))
    mean_per_leaf = lambda p, x: pb.tree.map(mean, grad(loss)(p, x))
    for step in mean_of_pytree, mean_per_leaf:
        assert list_collective_calls(
            pmap(step, "i", in_axes=(None, 0)), params, get_local_shard(X)
        ) == ["psum"]
    total = shard_map_rows(lambda p, x: mean(loss(p, x)), (P(), P("i")), P())
    assert list_collective_calls(pb.value_and_grad(total), params, X) == ["psum"] * 2

    def deep_loss(ws, x):  # Its gradients become ready one at a time, between other collectives.
        for w in ws:
            x = lax.ppermute(jnp.sin(x * w), "i", RING)
        return x.sum()

    step = pmap(lambda ws, x: mean(grad(deep_loss)(ws, x)), "i", in_axes=(None, 0))
    assert list_collective_calls(step, list(X[0, 0, :3]), get_local_shard(X)).count("psum") == 1


def test_effects_stay_ordered_around_collectives():
    def f(x):
        pb.debug.callback(seen.append, psum_over_i(psum_over_i(x)))
        pb.debug.callback(seen.append, x)
        return psum_over_i(2 * x)

    seen = []
    assert pmap(f, "i")(np.ones(1)) == 2 * N
    assert seen == [N * N, 1]


def test_oversized_message_is_split(monkeypatch):
    monkeypatch.setattr(collective_combiner, "MAX_MESSAGE_BYTES", 4 * 5 * N)
    f = lambda x: (lax.psum(x[:2, :4] * 3, "i"), lax.all_to_all(jnp.tile(x, 2)[:, :7], "i", 0, 0))
    assert (
        sorted(list_collective_calls(pmap(f, "i"), get_local_shard(X)))
        == ["all_to_all"] * 2 + ["psum"] * 2
    )
    for actual, expected in zip(pmap(f, "i")(get_local_shard(X)), vmap(f, axis_name="i")(X)):
        assert_close(actual, get_local_shard(expected))


def test_compiled_collectives_need_no_host_callback(monkeypatch):
    f = pmap(lambda x: lax.fori_loop(0, 50, lambda _, y: lax.pmean(y, "i"), x), "i")
    f(get_local_shard(X))
    monkeypatch.setattr(Callback, "__call__", None)
    assert_close(f(get_local_shard(X)), X.mean(0, keepdims=True))


def test_halo_exchange():
    def smooth(u):
        before = lax.ppermute(u[-1:], "i", RING[:-1])
        after = lax.ppermute(u[:1], "i", [pair[::-1] for pair in RING[:-1]])
        padded = jnp.concatenate([before, u, after])
        return (padded[:-2] + 2 * u + padded[2:]) / 4

    u = expected = np.random.default_rng(1).random((5 * N, 3), np.float32)
    for _ in range(20):
        padded = np.pad(expected, [(1, 1), (0, 0)])
        expected = (padded[:-2] + 2 * expected + padded[2:]) / 4
    solve = jit(shard_map_rows(lambda u: lax.fori_loop(0, 20, lambda _, u: smooth(u), u)))
    local_data = pb.make_array_from_process_local_data(ROW_SHARDING, u[5 * RANK : 5 * RANK + 5])
    assert list_collective_calls(solve, local_data) == ["ppermute"] * 2
    (shard,) = solve(local_data).addressable_shards
    assert_array_equal(shard.data, expected[shard.index], strict=True)


def test_global_arrays():
    x = pb.make_array_from_process_local_data(ROW_SHARDING, get_local_shard(X))
    assert (x.shape, x.sharding, x.is_fully_addressable) == (X.shape, ROW_SHARDING, False)
    columns = NamedSharding(MESH, P(None, None, "i"))
    for y in [
        pb.device_put(x, columns), pb.device_put(X, columns),
        pb.make_array_from_callback(X.shape, columns, X.__getitem__),
        pb.make_array_from_process_local_data(columns, X, X.shape),
    ]:  # fmt: skip
        assert y.sharding == columns
        assert_array_equal(y.addressable_data(0), X[..., 2 * RANK : 2 * RANK + 2])
    assert_close(x.sum(0), X.sum(0))
    assert_array_equal(pb.device_put(x, NamedSharding(MESH, P())), X)
    chain = lambda x: shard_map_rows(jnp.cos)(shard_map_rows(jnp.sin)(x) * 2 + x)
    assert list_collective_calls(chain, x) == []
    for y in chain(x), jit(chain)(x):
        assert_close(y.addressable_data(0), get_local_shard(np.cos(np.sin(X) * 2 + X)))
    scaled = shard_map_rows(lambda x: (x * lax.axis_index("i"))[None], P())(x)
    assert_close(scaled.addressable_data(0)[0], X * np.float32(RANK))
    for operation in np.asarray, pickle.dumps:
        with pytest.raises(RuntimeError, match=r"other processes hold(.|\n)*process_allgather"):
            operation(x)


def test_multihost_utils_data_transfer():
    assert_array_equal(hosts.process_allgather(X[RANK]), X)
    assert_array_equal(hosts.process_allgather(get_local_shard(X), tiled=True), X)
    assert_array_equal(hosts.broadcast_one_to_all({"x": X[RANK]}, RANK == 1)["x"], X[1])
    x = hosts.host_local_array_to_global_array([get_local_shard(X)], MESH, P("i"))
    assert_array_equal(
        hosts.global_array_to_host_local_array(x, MESH, P(None, "i"))[0], X[:, [RANK]]
    )
    hosts.assert_equal(X)
    with pytest.raises(AssertionError, match=r"same values(.|\n)*seeds"):
        hosts.assert_equal(X[RANK], "Check the seeds.")
    with pytest.raises(ValueError, match=r"same values(.|\n)*process_local_data"):
        pb.device_put(X[RANK], ROW_SHARDING)
    with pytest.raises(ValueError, match="part or the whole"):
        hosts.process_allgather(jnp.asarray(X), tiled=True)


def test_explain_shows_collectives():
    x = pb.make_array_from_process_local_data(ROW_SHARDING, get_local_shard(X))
    report = pb.explain(shard_map_rows(lambda x: x * lax.psum(x, "i")))(x)
    assert_close(report.result.addressable_data(0), get_local_shard(X * X.sum(0)))
    assert "psum between processes" in str(report) and "mpi.psum" in report.form("stages")


def test_gpu_devices_are_rejected(simulated):
    gpu_array, x = pb.device_put(get_local_shard(X), simulated), pb.device_put(X, ROW_SHARDING)
    for call in [
        lambda: pmap(psum_over_i, "i")(gpu_array), lambda: x + gpu_array, lambda: pb.devices("gpu"),
        lambda: pmap(psum_over_i, "i", devices=[simulated])(get_local_shard(X)),
        lambda: pb.make_mesh((N,), ("i",), devices=[simulated, *pb.devices()[1:]]),
    ]:  # fmt: skip
        with pytest.raises(NotImplementedError, match="GPU"):
            call()
    assert pb.device_put(X, gpu_array.sharding).devices() == {simulated}


def test_devices():
    assert [device.process_index for device in pb.devices()] == list(range(N))
    assert pb.local_devices() == [pb.devices()[RANK]] and pb.local_device_count() == 1
    local_psum = pmap(lambda x: lax.psum(x, "i"), "i", devices=pb.local_devices())
    assert_array_equal(local_psum(get_local_shard(X)), get_local_shard(X))
    reversed_gather = pmap(lambda x: lax.all_gather(x, "i"), "i", devices=pb.devices()[::-1])
    assert_array_equal(reversed_gather(get_local_shard(X))[0], X[::-1])


def test_local_callbacks_and_loops_need_no_collectives():
    count = lambda n: lax.while_loop(lambda i: i < n, lambda i: i + 1, 0)
    f = pmap(lambda n: count(pb.pure_callback(lambda n: 2 * n, n, n)), "i")
    assert list_collective_calls(f, np.int32([RANK])) == []
    assert f(np.int32([RANK])).tolist() == [2 * RANK]


def psum_over_i(x):
    return lax.psum(x, "i")


PROGRAM_MISMATCHES = {
    "shapes": (
        lambda: pmap(psum_over_i, "i")(np.ones((1, 2 + RANK), np.float32)),
        r"f32\[2\](.|\n)*f32\[3\]",
    ),
    "dtypes": (
        lambda: pmap(psum_over_i, "i")(np.ones(1, "f" if RANK else "i")),
        r"i32\[\](.|\n)*f32\[\]",
    ),
    "arithmetic": (
        lambda: pmap(lambda x: psum_over_i(x * 2 if RANK else x + 2), "i")(get_local_shard(X)),
        "program",
    ),
    "constants": (
        lambda: pmap(lambda x: psum_over_i(x * (RANK + 2)), "i")(get_local_shard(X)),
        "axis_index",
    ),
    "barrier": (
        lambda: (
            pmap(psum_over_i, "i")(get_local_shard(X))
            if RANK
            else hosts.sync_global_devices("saved")
        ),
        r"process 0 .*the barrier 'saved'\n *process 1 .*psum",
    ),
}


@pytest.mark.parametrize("name", PROGRAM_MISMATCHES)
def test_program_mismatch_raises_on_all_processes(name):
    call, pattern = PROGRAM_MISMATCHES[name]
    with pytest.raises(JaxRuntimeError, match=r"different programs(.|\n)*maps\.py:\d+") as exc_info:
        call()
    assert exc_info.match(pattern)
    assert pmap(psum_over_i, "i")(np.ones(1)) == N  # Nothing was sent, so the job can continue.


def test_collective_under_divergent_control_flow_raises():
    loop = lambda x: lax.fori_loop(0, lax.axis_index("i") + 1, lambda _, y: psum_over_i(y), x)
    branch = lambda x: lax.cond(lax.axis_index("i") == 0, psum_over_i, jnp.sin, x)
    for f in loop, branch:
        with pytest.raises(JaxRuntimeError, match=r"disagree on a condition(.|\n)*axis_index"):
            pmap(f, "i")(get_local_shard(X))


def test_program_digest_is_independent_of_cache_state():
    """Library functions switch to cached fast paths after repeated calls."""
    loss = lambda w, x: pb.nn.log_softmax(jnp.tanh(x @ w).var(0) + x.mean()).sum()
    for _ in range(40 * (RANK == 0)):
        (
            grad(loss)(X[0].T, X[0]),
            pb.make_jaxpr(vmap(grad(loss), (None, 0)))(X[0].T, get_local_shard(X)),
        )
    step = lambda transform: transform(
        lambda w, x: psum_over_i(grad(loss)(w, x)), in_axes=(None, 0), axis_name="i"
    )
    assert_close(step(pmap)(X[0].T, get_local_shard(X)), get_local_shard(step(vmap)(X[0].T, X)))


def test_collective_from_other_thread_raises():
    def call():
        with pytest.raises(RuntimeError, match="Only the thread that called") as exc_info:
            pmap(psum_over_i, "i")(get_local_shard(X))
        seen.append(exc_info)

    seen = []
    (thread := threading.Thread(target=call)).start()
    thread.join()
    assert seen


def test_invalid_usage_raises_with_source_line():
    scale = pb.custom_vjp(jnp.multiply)
    scale.defvjp(lambda w, x: (w * x, x), lambda x, ct: ((ct * x).sum(), None))
    unsummed = shard_map_rows(grad(lambda w, x: scale(w, x).sum()), (P(), P("i")), P())
    for call, pattern in [
        (lambda: pmap(psum_over_i, "i")(X), rf"size 1, but got {N}(.|\n)*x\[None\]"),
        (lambda: pmap(pmap(psum_over_i, "i"), "j")(get_local_shard(X)[:, :1]), "already maps over"),
        (lambda: shard_map_rows(jnp.sin, out_specs=P())(X), r"`result`, which varies along 'i'"),
        (lambda: shard_map_rows(lambda x: x)(np.ones(N + 1)), rf"`x`(.|\n)*multiple of {N}"),
        (lambda: unsummed(2.0, X), r"'i' has a cotangent that varies(.|\n)*psum it"),
        (lambda: shard_map_rows(jnp.sum)(X), "at most 0 entries"),
        (lambda: shard_map_rows(jnp.sin, P("j"))(X), "only the mesh's axes"),
        (lambda: pb.make_mesh((N + 1,), ("i",)), rf"device_count\(\) is {N}"),
    ]:
        with pytest.raises(ValueError, match=pattern) as exc_info:
            call()
        assert exc_info.match(r"maps\.py:\d+")


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16])
def test_narrow_integer_sums_wrap_around(dtype):
    x = np.full((N, N, 128), np.iinfo(dtype).max - 3, dtype)
    f = pmap(lambda x: (lax.psum(x, "i"), lax.psum_scatter(x, "i")), "i")
    total, scattered = f(get_local_shard(x))
    assert_array_equal(total[0], x.sum(0, dtype), strict=True)
    assert_array_equal(scattered, get_local_shard(x.sum(0, dtype)), strict=True)
    graph = executable.build_local_graph(f.trace(get_local_shard(x)).jaxpr.graph)[0]
    sends = [
        node.primitive for node in graph.list_all_nodes() if hasattr(node.primitive, "message")
    ]
    assert {send.message.datatype for send in sends} == {"INT32"}  # Open MPI saturates 8 and 16.


def sum_products(w, x):
    return lax.psum(w.sum() * x.sum(), "i")


MAPPED_SUM = pmap(sum_products, "i", in_axes=(None, 0), out_axes=None)
REPLICATING_PROGRAMS = {
    "in_axes": lambda w: MAPPED_SUM(w, get_local_shard(X)),
    "captured": lambda w: pmap(lambda x: sum_products(w, x), "i")(get_local_shard(X)),
    "no collective": lambda w: pmap(lambda x: w * x.sum())(get_local_shard(X)),
    "shard_map": lambda w: shard_map_rows(sum_products, (P(), P("i")), P())(w, X),
    "derived": lambda w: jit(lambda w, x: MAPPED_SUM(2 * w[None], x))(w, get_local_shard(X)),
    "scan": lambda w: lax.scan(lambda w, x: (w + MAPPED_SUM(w, x[None]), None), w, X[RANK])[0],
}


@pytest.mark.parametrize("program", REPLICATING_PROGRAMS.values(), ids=REPLICATING_PROGRAMS)
def test_replicated_arguments_are_compared(program):
    w = jnp.ones(11)
    with pytest.raises(ValueError, match="must have the same values"):
        program(w.at[7].add(RANK))
    assert np.isfinite(program(w)).all()


def test_local_data_may_differ_between_processes():
    shared_and_local = jnp.array([[2.0], [RANK]])
    assert jit(lambda x: MAPPED_SUM(x[0], x[1:]))(shared_and_local) == N * (N - 1)
    scale = pmap(lambda w, x: w * x.sum(), in_axes=(None, 0))
    for batch_size in 4, 4 - RANK:  # Without a collective, the last batch may be shorter.
        assert_array_equal(scale(jnp.ones(2), jnp.ones((1, batch_size))), [[batch_size] * 2])
