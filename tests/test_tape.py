"""GradientTape against `grad`, and TensorFlow's conventions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import GradientTape, Variable, lax


@pb.custom_vjp
def negate_gradient(x):
    return x


negate_gradient.defvjp(lambda x: (negate_gradient(x), None), lambda _, ct: (-ct,))

FUNCTIONS = {
    "plain": lambda x: jnp.sin(x) * x + 1,
    "itself": lambda x: x,
    "masked": lambda x: jnp.where(x > 1, jnp.sqrt(x - 1), 3 * x),
    "stopped": lambda x: x * lax.stop_gradient(x),
    "custom": lambda x: negate_gradient(x) * 3 + x,
    "listed": lambda x: jnp.array([x, x * x]),
    "padding": lambda x: lax.pad(jnp.ones(2), x - 0.5, [(1, 2, 0)]),
    "jit": pb.jit(lambda x: x**3),
    "jit closure": lambda x: pb.jit(lambda y: x * y)(2.0),
    "scan closure": lambda x: lax.scan(lambda c, _: (c * x, c), 1.0, length=3)[1],
    "cond": lambda x: lax.cond(x > 0, lambda: x * x, lambda: x),
    "while": lambda x: lax.while_loop(lambda c: c < 9, lambda c: c * (x + 2), 1.0),
    "vmap": lambda x: pb.vmap(lambda y: jnp.cos(x * y))(jnp.arange(3.0)),
    "grad": lambda x: pb.grad(lambda y: (x * y) ** 3)(2.0),
    "checkpoint": pb.checkpoint(lambda x: jnp.tanh(x) ** 2),
}


def make_tape_gradient(f):
    def compute_gradient(x):
        with GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.gradient(y, x)

    return compute_gradient


@pytest.mark.parametrize("name", FUNCTIONS)
def test_tape_gradient_matches_grad(name):
    f, x = FUNCTIONS[name], jnp.float32(0.5)
    expected = pb.grad(lambda x: f(x).sum())(x)
    v = Variable(x)
    with GradientTape() as tape:
        y = f(v.value)
    for actual in (
        tape.gradient(y, v),
        make_tape_gradient(f)(x),
        pb.jit(make_tape_gradient(f))(x),
        pb.vmap(make_tape_gradient(f))(x[None])[0],
    ):
        assert_allclose(actual, expected, 1e-6)


def test_scalar_captured_by_jit_can_be_watched():
    x, v = jnp.float32(3), Variable(5.0)
    f = pb.jit(lambda y: x * y * v)
    assert f(2.0) == 30
    with GradientTape() as tape:
        tape.watch(x)
        y = f(2.0)
    assert tape.gradient(y, [x, v]) == [10, 6]


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "while"])
def test_persistent_tape_computes_second_derivative(name):
    f, x = lambda x: jnp.sin(FUNCTIONS[name](x)).sum(), Variable(0.5)
    with GradientTape(persistent=True) as tape:
        derivative = tape.gradient(f(x.value), x)
    assert_allclose(tape.gradient(derivative, x), pb.grad(pb.grad(f))(x.value), 1e-5)


def test_results_are_concrete_inside_and_after_tape():
    v = Variable([1.0, 2.0])
    with GradientTape() as tape:
        y = v * v
        assert float(y.sum()) == 5
        assert tape.gradient(y, v).tolist() == [2, 4]
    assert np.asarray(y).tolist() == [1, 4]
    with pytest.raises(RuntimeError, match="persistent=True"):
        tape.gradient(y, v)


def test_unconnected_sources_return_none():
    used, unused, frozen = Variable(2.0), Variable([1.0, 1.0]), Variable(3.0, trainable=False)
    unwatched = jnp.float32(4)
    with GradientTape(persistent=True) as tape:
        y, _ = used * frozen * unwatched, unused * 2
        count = (used * 2).astype(int)
    sources = {"used": used, "others": (unused, frozen, unwatched)}
    assert tape.gradient(y, sources) == {"used": 12, "others": (None, None, None)}
    assert tape.gradient(count, used) is None
    assert tape.gradient(y, unused, unconnected_gradients="zero").tolist() == [0, 0]
    assert tape.jacobian(y, [unused]) == [None]
    assert list(map(id, tape.watched_variables())) == [id(used), id(unused)]


def test_intermediate_sources_repeated_sources_and_multiple_targets():
    x = Variable(2.0)
    with GradientTape(persistent=True) as tape:
        y = x + 1  # Its tangent is that of x, but it is another source.
        z = y * y + 10 * x
    assert tape.gradient(z, [y, x, y, z]) == [6, 16, 6, 1]
    assert tape.gradient([y, z], x, output_gradients=[100.0, None]) == 116
    assert tape.gradient(x, x) == 1


def test_variables_sharing_one_array_have_separate_gradients():
    a = Variable(3.0)
    b = pb.tree.map(lambda x: x, a)
    with GradientTape() as tape:
        y = a * a + b
    assert tape.gradient(y, [a, b]) == [6, 1]
    with GradientTape() as tape:
        doubled = pb.tree.map(lambda x: 2 * x, a)
    assert tape.gradient(doubled, a) == 2


def test_gradient_uses_variable_value_at_each_read():
    v = Variable(2.0)
    with GradientTape() as tape:
        y = v * v
        v.assign(y + 1)
        y = y + v * v
    assert tape.gradient(y, v) == 4 + 10


def test_nested_and_persistent_tapes_give_higher_derivatives():
    x = Variable(2.0)
    with GradientTape() as outer:
        with GradientTape() as inner:
            y = x**3
        derivative = inner.gradient(y, x)
    assert (derivative, outer.gradient(derivative, x)) == (12, 12)
    with GradientTape(persistent=True) as tape:
        derivative = tape.gradient(x**4, x)
    assert tape.gradient(derivative, x) == 48
    assert pb.grad(make_tape_gradient(lambda x: x**3))(jnp.float32(2)) == 12


def test_recording_can_be_limited_paused_resumed_and_reset():
    a, b = Variable(2.0), Variable(3.0)
    tape = GradientTape(persistent=True, watch_accessed_variables=False)
    with tape:
        tape.watch(a)
        y = a * b
        with tape.stop_recording():
            constant = y * a
    with tape:
        z = y * constant
        with pytest.raises(ValueError, match="already recording"):
            tape.__enter__()
    assert tape.gradient(z, [a, b]) == [36, None]
    tape.reset()
    assert tape.gradient(z, a) is None


def test_tape_jacobians_match_jacobian_transform():
    x, w = jnp.arange(6.0).reshape(3, 2), Variable(jnp.arange(8.0).reshape(2, 4) / 9)
    f = lambda x, w: jnp.sin(x @ w)
    with GradientTape(persistent=True) as tape:
        tape.watch(x)
        y, centred = f(x, w), x - x.mean(0)
    for actual, expected in zip(tape.jacobian(y, (x, w)), pb.jacobian(f, (0, 1))(x, w.value)):
        assert_allclose(actual, expected, 1e-6)
    assert_allclose(tape.batch_jacobian(y, x), pb.vmap(pb.jacobian(f), (0, None))(x, w.value), 1e-6)
    assert tape.batch_jacobian(y, centred) is None
    assert_array_equal(tape.batch_jacobian(y, centred, "zero"), np.zeros((3, 4, 2)))
    with pytest.raises(ValueError, match="rows interact"):
        tape.batch_jacobian(centred, x)


def test_invalid_arguments_raise():
    with GradientTape() as tape:
        with pytest.raises(TypeError, match=r"jnp\.asarray"):
            tape.watch(np.ones(2))
        with pytest.raises(TypeError, match="only floats"):
            tape.watch(jnp.arange(2))
        with pytest.raises(TypeError, match="NoneType"):
            tape.gradient(None, jnp.ones(2))
        with pytest.raises(ValueError, match=r"f32\[3\] for a target of f32\[2\]"):
            tape.gradient(jnp.ones(2), [], jnp.ones(3))


def test_exception_stops_recording():
    v = Variable(1.0)
    with pytest.raises(KeyError), GradientTape() as tape:
        raise KeyError
    assert tape.gradient(v * 2, v) is None
