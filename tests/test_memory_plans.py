"""Programs whose naive evaluation needs a large workspace compile to a small one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback.numpy as pnp
from pullback import grad, jacfwd, jacrev, jit, lax, make_jaxpr, nn, tree, value_and_grad, vmap
from pullback.backends.cpu import pipeline
from pullback.compiler.options import CompileOptions
from pullback.compiler.stages import ir
from pullback.loops import host, target


def make_normal_array(*shape):
    return pnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


def get_workspace_bytes(f, *args):
    """Return the bytes that a single-threaded call needs besides its arguments and results."""
    loops = pipeline.lower_graph(
        make_jaxpr(f)(*args).graph, CompileOptions(host.get_current_target(), 2)
    )
    return loops.arena_bytes + loops.scratch_bytes


def assert_jit_matches_eager(f, *args):
    for actual, expected in zip(tree.leaves(jit(f)(*args)), tree.leaves(f(*args)), strict=True):
        assert_allclose(actual, expected, rtol=0, atol=2e-5 * float(abs(expected).max()))


def compute_loss(layers, x):
    for w in layers:
        x = pnp.tanh(x @ w / 16)
    return pnp.sum(x**2)


def flatten_examples(g):
    return g.reshape(len(g), -1)


NORMS = {
    "flattened": lambda gs: pnp.sqrt(sum(pnp.sum(flatten_examples(g) ** 2, 1) for g in gs)),
    "einsum": lambda gs: pnp.sqrt(sum(pnp.einsum("bij,bij->b", g, g) for g in gs)),
    "norms": lambda gs: pnp.linalg.norm(pnp.stack([vmap(pnp.linalg.norm)(g) for g in gs]), axis=0),
    "joined": lambda gs: pnp.linalg.norm(
        pnp.concatenate(list(map(flatten_examples, gs)), 1), axis=1
    ),
}
SUMS = {
    "flattened": lambda g, norm: (1 / norm @ flatten_examples(g)).reshape(g.shape[1:]),
    "einsum": lambda g, norm: pnp.einsum("b,bij->ij", 1 / norm, g),
    "norms": lambda g, norm: (g / norm[:, None, None]).mean(0),
    "joined": lambda g, norm: pnp.tensordot(1 / norm, g, 1),
}


@pytest.mark.parametrize("steps", [(), (3,)], ids=["vectors", "sequences"])
@pytest.mark.parametrize("variant", NORMS)
def test_gradient_clipping_does_not_materialize_per_example_gradients(variant, steps):
    def clip_gradients(layers, xs):
        gs = vmap(grad(compute_loss), (None, 0))(layers, xs)
        norm = pnp.maximum(NORMS[variant](gs), 0.5)
        return [SUMS[variant](g, norm) for g in gs]

    layers, xs = (
        [make_normal_array(300, 200), make_normal_array(200, 100)],
        make_normal_array(96, *steps, 300),
    )
    assert get_workspace_bytes(clip_gradients, layers, xs) < 96 * 200 * 100 * 4 / 4
    assert_jit_matches_eager(clip_gradients, layers, xs)


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
def test_batched_jacobian_diagonal_workspace_is_linear_in_result_size(jacobian):
    w, v = make_normal_array(12, 20), make_normal_array(20, 6)

    def compute_diagonal(x):
        full = jacobian(lambda x: pnp.tanh(pnp.tanh(x @ w) @ v) + x[:, :6])(x)
        return pnp.diagonal(full, axis1=0, axis2=2)

    assert get_workspace_bytes(compute_diagonal, make_normal_array(4000, 12)) < 8 * (
        4000 * 6 * 12 * 4
    )
    assert_jit_matches_eager(compute_diagonal, make_normal_array(37, 12))


@pytest.mark.parametrize("name", target.NAMED_TARGETS)
def test_summed_convolution_gradient_materializes_no_output_or_cotangent(name, monkeypatch):
    monkeypatch.setenv("PULLBACK_TARGET", name)
    gradient = grad(lambda x, k: lax.conv(x, k, (1, 1), "VALID").sum())
    assert (
        get_workspace_bytes(gradient, pnp.zeros((16, 3, 224, 224)), pnp.zeros((64, 3, 3, 3)))
        < 8 << 20
    )


def test_message_passing_gradient_materializes_only_messages():
    def compute_edge_loss(x, senders, receivers):
        messages = pnp.tanh(x[senders] - x[receivers])
        return pnp.sum(pnp.zeros_like(x).at[receivers].add(messages, mode="drop") ** 2)

    args = (
        make_normal_array(100, 24),
        *np.random.default_rng(0).integers(100, size=(2, 9000), dtype=np.int32),
    )
    assert get_workspace_bytes(grad(compute_edge_loss), *args) < 1.5 * 9000 * 24 * 4
    assert_jit_matches_eager(grad(compute_edge_loss), *args)


def test_scan_writes_outputs_in_place():
    def compute_prefix_sums(xs):
        return lax.scan(lambda total, x: (total + x, total), xs[0], xs)[1]

    assert get_workspace_bytes(compute_prefix_sums, pnp.zeros((1000, 1000))) < 100_000


@pytest.mark.parametrize("batch", [16, 37, 200])
def test_rnn_gradient_is_tiled_over_batch(batch):
    def compute_sequence_loss(weights, xs):
        def step(h, x):
            h = pnp.tanh(pnp.concatenate([x, h], -1) @ weights[0] / 8 + weights[1])
            return h, h

        last, hs = lax.scan(step, xs[0], xs)
        return pnp.sum(hs**2) + last.sum()

    args = (make_normal_array(96, 48), make_normal_array(48)), make_normal_array(120, batch, 48)
    graph = pipeline.rewrite_graph(
        make_jaxpr(grad(compute_sequence_loss))(*args).graph,
        CompileOptions(target.NAMED_TARGETS["avx2"], 2),
    )
    assert "While" not in [node.primitive.name for node in graph.nodes]
    assert_jit_matches_eager(grad(compute_sequence_loss, (0, 1)), *args)


def test_scan_writes_complex_outputs_in_place():
    rotate = lambda z: lax.scan(lambda z, _: (z * 1j, z), z, length=1000)[1]
    assert get_workspace_bytes(rotate, pnp.ones(100, "complex64")) < 10_000


def sum_row_products(x):
    return lax.fori_loop(0, 9, lambda i, total: total + (x[i] * x[2 * i + 1]).sum(), 0.0)


def run_recurrence(x):
    return lax.fori_loop(1, 9, lambda i, y: y.at[i].set(pnp.tanh(y[i - 1]) * y[0]), x)[8].sum()


def update_with_cond(x):
    update = lambda i: lambda y: y.at[i].mul(2.0)
    return lax.fori_loop(0, 9, lambda i, y: lax.cond(i % 2 == 0, update(i), lambda y: y, y), x)


def update_with_where(x):
    return lax.fori_loop(0, 9, lambda i, y: pnp.where(i % 2 == 0, y.at[i].add(y[0]), y), x)


def update_flat_view(x):
    def step(i, y):
        indices = pnp.arange(16) * 99 * i - 900  # Some are out of range.
        flat = y.ravel().at[indices].add(1.0, mode="drop", wrap_negative_indices=False)
        return flat.reshape(y.shape)

    return lax.fori_loop(0, 12, step, x)


def update_vmapped_views(x):
    update_rows = lambda rows, i: pnp.put(
        rows, pnp.arange(4) * 77 * i, 1.0, mode="clip", inplace=False
    )
    return lax.fori_loop(
        0, 12, lambda i, y: vmap(update_rows, (0, None))(y, i), x.reshape(4, -1, 16)
    )


def update_in_while_loop(x):
    step = lambda s: (s[0] + 1, s[1].at[s[0]].multiply(3.0, mode="drop"))
    update_rows = lambda rows, n: lax.while_loop(lambda s: s[0] < n, step, (0, rows))[1]
    return vmap(update_rows)(x.reshape(4, -1, 4), pnp.array([3, 0, 7, 5]))


@pytest.mark.parametrize(
    "f",
    [grad(sum_row_products), grad(run_recurrence), update_with_cond, update_with_where,
    update_in_while_loop, update_flat_view,
     update_vmapped_views],
)  # fmt: skip
def test_loop_body_row_update_does_not_iterate_over_full_array(f):
    x = make_normal_array(500, 16)
    program = pipeline.build_stages(
        make_jaxpr(f)(x).graph, CompileOptions(host.get_current_target(), 2)
    )
    body_stages = [
        y for loop in program.block if isinstance(loop, ir.Loop) for y in ir.walk_stages(loop.body)
    ]
    kernels = [stage for stage in body_stages if isinstance(stage, ir.LoopKernel)]
    assert (
        max(np.prod([iter_var.extent for iter_var in stage.iter_vars]) for stage in kernels) == 16
    )
    assert_jit_matches_eager(f, x)


@pytest.mark.parametrize("row_count", [256, 251])
def test_tiled_softmax_overwrites_the_logits(row_count):
    def compute_cross_entropy(weight, x, labels):
        logits = x @ weight
        return pnp.mean(nn.logsumexp(logits, -1) - logits[pnp.arange(len(x)), labels])

    args = make_normal_array(300, 20_011) / 16, make_normal_array(row_count, 300)
    args += (pnp.arange(row_count) * 7,)
    step = value_and_grad(compute_cross_entropy)
    assert get_workspace_bytes(step, *args) < 1.5 * (row_count * 20_011 * 4)
    assert_jit_matches_eager(step, *args)
