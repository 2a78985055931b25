"""Collectives over named vmap axes, compared with equivalent operations on the global array."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import grad, jit, lax, vmap

X = np.random.default_rng(0).normal(size=(4, 4, 2)).astype(np.float32)
GROUPS = [[3, 0], [1, 2]]


def replicate(y):
    return jnp.stack([y] * 4)


def apply_per_group(f):
    return lambda x: jnp.stack([f(x[np.array(GROUPS[i in (1, 2)])]) for i in range(4)])


CASES = {
    "psum": (lambda x: lax.psum(x, "i"), lambda x: replicate(x.sum(0))),
    "pmean": (lambda x: lax.pmean(x, "i"), lambda x: replicate(x.mean(0))),
    "pmax": (lambda x: lax.pmax(x, "i"), lambda x: replicate(x.max(0))),
    "pmin": (lambda x: lax.pmin(x, "i"), lambda x: replicate(x.min(0))),
    "all_gather": (
        lambda x: lax.all_gather(x, "i", axis=2),
        lambda x: replicate(x.transpose(1, 2, 0)),
    ),
    "all_gather tiled": (
        lambda x: lax.all_gather(x, "i", axis=1, tiled=True),
        lambda x: replicate(jnp.concatenate(list(x), 1)),
    ),
    "psum_scatter": (lambda x: lax.psum_scatter(x, "i"), lambda x: x.sum(0)),
    "psum_scatter tiled": (
        lambda x: lax.psum_scatter(x.ravel(), "i", tiled=True),
        lambda x: x.sum(0),
    ),
    "all_to_all": (lambda x: lax.all_to_all(x, "i", 0, 1), lambda x: x.transpose(1, 2, 0)),
    "all_to_all tiled": (
        lambda x: lax.all_to_all(x, "i", 0, 1, tiled=True),
        lambda x: x.transpose(1, 0, 2).reshape(4, 1, 8),
    ),
    "pswapaxes": (lambda x: lax.pswapaxes(x, "i", 0), lambda x: x.transpose(1, 0, 2)),
    "ppermute": (
        lambda x: lax.ppermute(x, "i", [(0, 1), (1, 2), (2, 3)]),
        lambda x: jnp.concatenate([0 * x[:1], x[:3]]),
    ),
    "pshuffle": (lambda x: lax.pshuffle(x, "i", [1, 2, 3, 0]), lambda x: jnp.roll(x, -1, 0)),
    "pbroadcast": (lambda x: lax.pbroadcast(x, "i", 2), lambda x: replicate(x[2])),
    "axis_index": (
        lambda x: x * lax.axis_index("i") / lax.axis_size("i"),
        lambda x: x * jnp.arange(4)[:, None, None] / 4,
    ),
    "grouped mean": (
        lambda x: lax.pmean(x, "i", axis_index_groups=GROUPS),
        apply_per_group(lambda x: x.mean(0)),
    ),
    "grouped gather": (
        lambda x: lax.all_gather(x, "i", axis_index_groups=GROUPS),
        apply_per_group(lambda x: x),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_collective_value_and_gradient_match_reference(name):
    collective, reference = CASES[name]
    assert_close = lambda actual, expected: assert_allclose(
        actual, expected, rtol=1e-5, atol=1e-6, strict=True
    )
    loss = lambda f: lambda x: jnp.sin(f(x)).sum()
    assert_close(vmap(collective, axis_name="i")(X), reference(X))
    assert_close(vmap(jit(collective), 1, axis_name="i")(X.transpose(1, 0, 2)), reference(X))
    assert_close(grad(loss(vmap(collective, axis_name="i")))(X), grad(loss(reference))(X))
    # With `grad` inside `vmap`, each batch element gets the gradient of the summed loss.
    assert_close(vmap(grad(loss(collective)), axis_name="i")(X), grad(loss(reference))(X))
    # An unnamed vmap between the collective and its axis.
    stacked = np.stack([X, -X * X], -1)
    actual = vmap(vmap(collective, -1, -1), axis_name="i")(stacked)
    assert_close(actual, jnp.stack([reference(X), reference(-X * X)], -1))


def test_multiple_axis_names_and_unmapped_operands():
    def f(x):
        assert lax.psum(1, ("i", "j")) == 16
        unmapped_sum = lax.psum(jnp.float32(2), "j")
        return (
            lax.axis_index(("i", "j")),
            lax.psum(x, ("i", "j")),
            unmapped_sum,
            lax.psum(x > 0, "i"),
        )

    index, total, unmapped_sum, count = vmap(vmap(f, axis_name="j"), axis_name="i")(X)
    assert_array_equal(index, np.arange(16).reshape(4, 4))
    assert_allclose(total[1, 2], X.sum((0, 1)), rtol=1e-5)
    assert_array_equal(unmapped_sum, 8)
    assert_array_equal(count[0], (X > 0).sum(0))


def test_collectives_in_loops_and_branches():
    def f():
        total = lax.fori_loop(0, 3, lambda _, c: c + lax.axis_index("i"), 0)
        doubled = lax.while_loop(lambda c: lax.pmax(c, "i") < 20, lambda c: c * 2, total)
        return lax.cond(True, lambda: lax.psum(doubled, "i"), lambda: 0), doubled

    total, doubled = jit(vmap(f, axis_name="i", axis_size=3, out_axes=(None, 0)))()
    assert (total, doubled.tolist()) == (36, [0, 12, 24])


def test_pmap():
    def f(x, power, shift):
        return lax.psum(x**power if power > 1 else x, "i") + shift

    mapped = pb.pmap(f, "i", in_axes=(0, None, None), static_broadcasted_argnums=1)
    assert_allclose(mapped(X[:1], 2, 1.0), X[:1] ** 2 + 1, rtol=1e-6)


def test_collective_errors():
    with pytest.raises(NameError, match=r"unbound axis name: 'j'(.|\n)*'i'(.|\n)*axis_name='j'"):
        vmap(lambda x: lax.psum(x, "j"), axis_name="i")(X)
    for f, pattern in [
        (lambda x: lax.psum_scatter(x, "i", scatter_dimension=1), r"f32\[4,2\] among 4"),
        (lambda x: lax.ppermute(x, "i", [(0, 1), (2, 1)]), "distinct"),
        (lambda x: lax.pshuffle(x, "i", [0, 0, 1, 2]), "permutation"),
        (lambda x: lax.psum(x, "i", axis_index_groups=[[0], [1, 2, 3]]), "groups of one size"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            vmap(f, axis_name="i")(X)
