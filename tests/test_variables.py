"""Variable assignment rules, and their equivalence to plain Python under every transform."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import Variable, lax

EAGER_OR_JIT = pytest.mark.parametrize("transform", [lambda f: f, pb.jit], ids=["eager", "jit"])


def test_variable_behaves_as_array_value():
    v = Variable([[1, 2.0], [3, 4]])
    expected = np.float32([[1, 2], [3, 4]])
    operations = [
        lambda x: 1 - x * x, lambda x: x @ x.T, lambda x: expected + x, lambda x: jnp.ones(2) / x,
        lambda x: x[1].sum(), lambda x: x > 2, jnp.exp, pb.nn.relu, lambda x: jnp.stack([x, x]),
        lambda x: jnp.array([x, x]), np.asarray, len, lambda x: f"{x}", lambda x: lax.add(x, x),
    ]  # fmt: skip
    for operation in operations:
        assert_array_equal(operation(v), operation(jnp.asarray(expected)), strict=True)


def test_variable_supports_shift_divmod_and_round():
    v = Variable(6)
    assert (v << 1, 48 >> v, divmod(v, 4), divmod(13, v)) == (12, 0, (1, 2), (2, 1))
    assert round(Variable(2.75)) == 3


def test_assign_preserves_shape_and_dtype():
    v = Variable(np.zeros(2, np.float16), name="gain")
    assert v.assign([1, 2]).assign_add(0.5).numpy().tolist() == [1.5, 2.5]
    assert v.dtype == np.float16
    assert Variable(0.0, dtype="float64").assign(0.1).item() == 0.1
    with pytest.raises(ValueError, match=r"f32\[3\] to the variable `gain`, which holds f16\[2\]"):
        v.assign(jnp.ones(3))
    with pytest.raises(TypeError, match="int32"):
        Variable(1).assign(1.5)
    with pytest.raises(TypeError, match="assign_add"):
        v += 1


@EAGER_OR_JIT
def test_reads_and_writes_happen_in_order(transform):
    a, b = Variable(1.0), Variable(10.0)

    @transform
    def swap():
        old = a.value
        a.assign(b)
        b.assign(old)

    @transform
    def step(x):
        before = a + x
        swap()
        a.assign_add(x)
        return before, a + 0

    assert list(map(float, step(1.0))) == [2, 11]
    b.assign(5.0)
    assert list(map(float, step(2.0))) == [13, 7]
    assert (float(a), float(b)) == (7, 11)


def test_jit_reads_updated_variable_without_retracing():
    v, traces = Variable(1.0), []
    f = pb.jit(lambda x: traces.append(1) or x * v)
    two = jnp.float32(2)
    assert [float(f(two)) for new in (3.0, 4.0, 5.0) if v.assign(new) is v] == [6, 8, 10]
    assert len(traces) == 1


@EAGER_OR_JIT
def test_variable_argument_is_updated(transform):
    step = transform(lambda state, *, by: state["z"].assign_add(state["a"] * by).value)
    states = [{"z": Variable(z), "a": Variable(2.0)} for z in (0.0, 100.0)]
    for state in states * 2:
        step(state, by=3)
    assert [(float(s["z"]), float(s["a"])) for s in states] == [(12, 2), (112, 2)]


def test_assigning_aliased_variable_raises():
    v = Variable(1.0, name="v")
    for call in (
        lambda: pb.jit(lambda a, b: a.assign(2.0) + b)(v, v),
        lambda: pb.jit(lambda a: v.assign(2.0) + a)(v),
        lambda: pb.jit(lambda a: a.assign(2.0) + v)(v),
    ):
        with pytest.raises(ValueError, match="`v`, which reaches it in two ways"):
            call()
    assert float(v) == 1


def test_tracing_does_not_assign():
    v = Variable(1.0)
    f = pb.jit(lambda x: v.assign_add(x) * 2)
    assert pb.eval_shape(f, 1.0).shape == ()
    compiled_function = f.lower(1.0).compile()
    assert float(v) == 1
    assert [float(compiled_function(1.0)), float(compiled_function(1.0)), float(v)] == [4, 6, 3]


@EAGER_OR_JIT
@pytest.mark.parametrize("inner", [lambda f: f, pb.jit, pb.checkpoint])
def test_assignment_under_grad_runs_once_and_stops_gradient(transform, inner):
    v = Variable(1.0)
    derivative = transform(pb.grad(inner(lambda x: x * v.assign_add(x))))
    assert [float(derivative(2.0)), float(derivative(2.0)), float(v)] == [3, 5, 5]


@EAGER_OR_JIT
def test_loops_and_vmap_allow_reads_and_reject_varying_assignments(transform):
    v, calls = Variable(2.0), Variable(0)
    power = transform(lambda: lax.fori_loop(0, 3, lambda _, x: x * v, 1.0))
    assert [float(power()) for new in (2.0, 3.0) if v.assign(new) is v] == [8, 27]
    transform(pb.vmap(lambda x: x * calls.assign_add(1)))(jnp.ones(3))
    assert int(calls) == 1
    with pytest.raises(ValueError, match=r"inside vmap.*a value for each example"):
        transform(pb.vmap(lambda x: v.assign(x).value))(jnp.ones(3))
    with pytest.raises(ValueError, match=r"inside scan.*traced only once"):
        transform(lambda: lax.scan(lambda c, x: (v.assign(x).value, x), 0.0, jnp.ones(3)))()


def test_variable_created_under_jit_is_local_to_call():
    leaked_variables = []

    @pb.jit
    def f(x):
        leaked_variables.append(Variable(1.0))
        return leaked_variables[0].assign_add(x).value

    assert [float(f(1.0)), float(f(1.0))] == [2, 2]
    with pytest.raises(ValueError, match=r"was made inside jit\(f\)"):
        leaked_variables[0].assign(0.0)


def test_custom_rule_reading_variable_under_jit_raises():
    v = Variable(2.0, name="gain")
    f = pb.custom_jvp(lambda x: x * v)
    f.defjvp(lambda primals, tangents: (primals[0] * v, tangents[0] * v))
    assert pb.grad(f)(1.0) == 2
    with pytest.raises(ValueError, match="custom rule reads the variable `gain`"):
        pb.grad(pb.jit(f))(1.0)


def test_copies_are_independent():
    v = Variable(1.0, trainable=False, name="v")
    copies = [copy.deepcopy(v), pickle.loads(pickle.dumps(v)), pb.tree.map(lambda x: x, v)]
    v.assign(2.0)
    assert [(float(c), c.trainable, c.name) for c in copies] == [(1, False, "v")] * 3
