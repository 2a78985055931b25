"""`checkpoint` saves fewer residuals without changing derivatives."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
import pullback.numpy as jnp
from pullback import checkpoint, grad, jit, lax, vmap
from pullback import checkpoint_policies as policies
from pullback.ad_checkpoint import checkpoint_name, print_saved_residuals

W = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
X = np.float32([0.5, -1.0, 2.0, 0.1])


def layer(w, x):
    hidden = checkpoint_name(jnp.sin(jit(jnp.dot)(w, x)), "hidden")
    return jnp.cos(jnp.cos(hidden)).sum()


def list_residual_shapes(f, *args):
    return [x.shape for x in pb.tree.leaves(pb.vjp(f, *args)[1])]


@pytest.mark.parametrize(
    ("policy", "extra_residual_count"),
    [
        (None, 0),
        (policies.nothing_saveable, 0),
        (policies.dots_saveable, 1),
        (policies.dots_with_no_batch_dims_saveable, 1),
        (policies.save_only_these_names("hidden"), 1),
        (policies.save_any_names_but_these("hidden"), 0),
        (policies.save_anything_except_these_names("hidden"), 3),
        (policies.everything_saveable, 3),
        (
            policies.save_from_both_policies(
                policies.dots_saveable, policies.save_only_these_names("hidden")
            ),
            2,
        ),
    ],
)
def test_policy_selects_saved_residuals(policy, extra_residual_count):
    f = checkpoint(layer, policy=policy)
    assert sorted(list_residual_shapes(f, W, X)) == sorted(
        [W.shape, X.shape, *[(3,)] * extra_residual_count]
    )
    assert_allclose(grad(f)(W, X), grad(layer)(W, X), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jit(grad(f, 1)),
        lambda f: grad(jit(f), 1),
        lambda f: pb.jacfwd(f, 1),
        lambda f: pb.hessian(f, 1),
        lambda f: pb.jacrev(grad(f, 1), 1),
        lambda f: grad(lambda w, x: vmap(f, (None, 0))(w, jnp.stack([x, -x * x])).sum()),
        lambda f: grad(lambda w, x: lax.scan(lambda c, _: (c * f(w, c), None), x, length=2)[0][0]),
        lambda f: lambda w, x: pb.linearize(f, w, x)[1](w, x),
    ],
)
def test_checkpoint_preserves_derivatives(transform):
    nested = checkpoint(lambda w, x: checkpoint(layer)(w, x))
    assert_allclose(transform(nested)(W, X), transform(layer)(W, X), rtol=1e-4, atol=1e-6)


def test_checkpointed_scan_saves_only_carries():
    def list_scan_residuals(wrap):
        step = wrap(lambda c, _: (jnp.sin(jnp.sin(jnp.sin(c))), None))
        return list_residual_shapes(lambda x: lax.scan(step, x, length=5)[0], X)

    assert (list_scan_residuals(checkpoint), list_scan_residuals(lambda f: f)) == (
        [(5, 4)],
        [(5, 4)] * 3,
    )


def test_static_arguments_and_closures():
    def f(x, scale):
        power = lambda x, n, *, mode: (x * scale) ** n if mode == "power" and n > 1 else x
        return checkpoint(power, static_argnums=1, static_argnames="mode")(x, 2, mode="power")

    assert grad(f, (0, 1))(3.0, 2.0) == (24, 36)


def test_effects_are_not_repeated():
    seen = []

    @checkpoint
    def f(x):
        pb.debug.callback(seen.append, x)
        return jnp.sin(jnp.sin(x))

    jit(grad(f))(1.0)
    assert seen == [1]


def test_print_saved_residuals_reports_sources(capsys):
    print_saved_residuals(checkpoint(layer, policy=policies.save_only_these_names("hidden")), W, X)
    text = capsys.readouterr().out
    assert "f32[3,4] from the argument w" in text
    assert "f32[3] from the value named 'hidden' at test_checkpoint.py" in text
