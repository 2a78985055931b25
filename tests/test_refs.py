"""`ref`: programs that mutate refs, compared with NumPy and with their functional forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import grad, jit, lax, new_ref, ref, vmap

X = np.array([0.5, -1.0, 2.0, 1.5], np.float32)
MAYBE_JIT = pytest.mark.parametrize("maybe_jit", [lambda f: f, jit], ids=["eager", "jit"])


@MAYBE_JIT
def test_indexing_matches_numpy(maybe_jit):
    def update(x):
        x[1:, ::2] = 7
        x[0] += x[2]
        x[np.array([0, 2]), 1] *= 2

    expected = np.arange(12, dtype=np.int32).reshape(3, 4)
    x = new_ref(expected)
    for _ in range(3):
        maybe_jit(update)(x)
        update(expected)
        assert_array_equal(x[...], expected, strict=True)


@MAYBE_JIT
def test_functions_and_views(maybe_jit):
    def update(values):
        x = new_ref(values)
        previous = ref.swap(x, 0, 9.0)
        ref.addupdate(x, jnp.array([1, 1]), 1.0)
        ref.set(x.at[2:], 1, ref.get(x, 0))
        return previous, ref.freeze(x)

    previous, final = maybe_jit(update)(X)
    assert (previous, final.tolist()) == (0.5, [9, 1, 2, 9])


def test_cached_jit_sees_later_writes_to_a_captured_ref():
    total = new_ref(0.0)
    add = jit(lambda x: total.addupdate(x))
    add_twice, read = jit(lambda x: (add(x), add(x))), jit(lambda: total[...])
    for i in range(3):
        total[...] = i
        add_twice(2.0)
        assert read() == i + 4


def power_by_scan(x):
    product = new_ref(1.0)
    lax.scan(lambda *_: (ref.set(product, None, product[...] * x), None), None, length=3)
    return product[...]


def power_by_while(x):
    product, count = new_ref(1.0), new_ref(0)

    def multiply(_):
        product[...] *= x
        count[...] += 1

    lax.while_loop(lambda _: count[...] < 3, multiply, None)
    return product[...]


def power_by_cond(x):
    product = new_ref(x)
    multiply = jit(lambda target: ref.set(target, None, target[...] * x))
    step = lambda i, _: lax.cond(i % 2 == 0, multiply, lambda target: None, product)
    lax.fori_loop(0, 4, step, None)
    return product[...]


def power_by_scanned_ref(x):
    powers = new_ref(jnp.zeros(4))
    lax.scan(lambda power, row: (power * x, ref.set(row, None, power)), 1.0, powers)
    return powers[3]


def power_by_checkpoint(x):
    product = new_ref(x)
    pb.checkpoint(lambda: ref.set(product, None, product[...] * x * x))()
    return product[...]


@MAYBE_JIT
@pytest.mark.parametrize(
    "cube",
    [power_by_scan, power_by_while, power_by_cond, power_by_scanned_ref, power_by_checkpoint],
)
def test_control_flow_composes_with_transforms(maybe_jit, cube):
    values, slopes = maybe_jit(vmap(pb.value_and_grad(cube)))(X)
    assert_array_equal(values, X**3)
    assert_array_equal(slopes, 3 * X**2)


@MAYBE_JIT
def test_vmap_writes_mapped_refs_under_divergent_branches(maybe_jit):
    def clip_column(column, limit):
        lax.cond(column[0] > limit[...], lambda: ref.set(column, None, limit[...]), lambda: None)

    x = new_ref(np.stack([X, X]))
    maybe_jit(vmap(clip_column, (1, None)))(x, new_ref(1.0))
    assert_array_equal(x[...], np.stack([np.minimum(X, 1)] * 2))


@MAYBE_JIT
def test_backward_pass_writes_refs(maybe_jit):
    @pb.custom_vjp
    def record_cotangent(target, x):
        return x

    record_cotangent.defvjp(
        lambda target, x: (x, target), lambda target, ct: (target.addupdate(ct), ct)
    )
    cotangent, gradient = new_ref(0.0), new_ref(1.0)

    def accumulate_gradient(x):
        _, pull_back = pb.vjp(lambda x: jnp.sin(record_cotangent(cotangent, 2 * x)), x)
        pull_back.with_refs(gradient)(1.0)

    maybe_jit(accumulate_gradient)(0.5)
    assert_allclose([cotangent[...], gradient[...]], [np.cos(1), 1 + 2 * np.cos(1)], rtol=1e-6)


def test_grad_writes_a_captured_ref_without_a_derivative():
    latest = new_ref(0.0)
    loss = lambda x: (ref.set(latest, None, lax.stop_gradient(x)), x * latest[...])[1]
    assert (grad(loss)(3.0), latest[...]) == (3, 3)


@pytest.mark.parametrize(
    ("misuse", "pattern"),
    [
        (lambda x: jit(lambda y: y)(x), r"Read its value with ref\[...\]"),
        (lambda x: jit(lambda y, z: y.addupdate(z[...]))(x, x), "reaches it in two ways"),
        (lambda x: jit(lambda y: y.addupdate(x[...]))(x), "reaches it in two ways"),
        (lambda x: jit(ref.freeze)(x), "did not create"),
        (lambda x: (ref.freeze(x), x[0]), "after freeze"),
        (lambda x: vmap(x.addupdate)(X), "closes over"),
        (lambda x: pb.jvp(x.addupdate, (X,), (X,)), "closes over"),
        (lambda x: vmap(lambda y, z: None)(x, x), "more than once"),
    ],
)
def test_misuse_raises(misuse, pattern):
    with pytest.raises((TypeError, ValueError), match=pattern):
        misuse(new_ref(X))


def test_ref_survives_the_donation_of_its_values():
    initial, increment = jnp.array(X), jit(lambda x: x + 1, donate_argnums=0)
    x = new_ref(initial)
    increment(initial), increment(x[...])
    assert_array_equal(x[...], X)
