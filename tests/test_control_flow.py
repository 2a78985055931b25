"""Control flow under every transform, compared with Python control flow, and its errors."""

import functools
import itertools
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as jnp
from pullback import debug, grad, jacfwd, jit, jvp, lax, linear_transpose, pure_callback, tree, vmap
from pullback.control.scan import Scan
from pullback.control.while_loop import While
from pullback.core import settings
from pullback.core.array import get_aval
from pullback.core.graph import Graph
from pullback.core.staging import trace_graph
from pullback.experimental import io_callback
from pullback.interpreters.transposition import transpose


class PythonControlFlow:
    """Reference `lax` control flow in plain Python, which needs no transformation rules."""

    def scan(f, carry, xs, reverse=False):
        ys = [None] * len(xs)
        for i in range(len(xs))[:: -1 if reverse else 1]:
            carry, ys[i] = f(carry, xs[i])
        return carry, jnp.stack(ys)

    def while_loop(cond_fun, step, value):
        while cond_fun(value):
            value = step(value)
        return value

    def fori_loop(lower, upper, step, value):
        for i in range(int(lower), int(upper)):
            value = step(i, value)
        return value

    def cond(pred, true, false, *operands):
        return (true if pred else false)(*operands)

    def switch(index, branches, *operands):
        return branches[min(max(int(index), 0), len(branches) - 1)](*operands)


def python_vmap(f, in_axes):
    def mapped(*args):
        size = len(args[in_axes.index(0)])
        rows = [[x if a is None else x[i] for x, a in zip(args, in_axes)] for i in range(size)]
        return tree.map(lambda *ys: jnp.stack(ys), *[f(*row) for row in rows])

    return mapped


def shift_register(lax, w, x):
    """Run a scan in which a tangent, batch axis or cotangent takes 3 iterations to cross the
    carry.
    """

    def step(carry, row):
        a, b, c, invariant = carry
        return (jnp.sin(b) * row, c + invariant, c * w, invariant), a * row

    carry, ys = lax.scan(step, (1.0, 2.0, 0.5, x), jnp.arange(1.0, 6.0) / 4, reverse=True)
    return carry[0] + ys.sum()


def dynamic_trip_count(lax, w, x):
    step = lambda s: (s[0] + 1, s[1] * 1.3 + jnp.sin(s[2] * w) ** 2, s[1] / (1 + s[0]))
    return lax.while_loop(lambda s: s[1] < 6, step, (0, x, 1.0))[2]


def guarded_root(lax, w, x):
    return lax.cond(x > 1, lambda z: jnp.sqrt(z - 1) * w, lambda z: jnp.log(1 - z) + w * w, x)


def three_way_switch(lax, w, x):
    branches = [lambda: w * w, jit(lambda: jnp.exp(w * x)), lambda: 2.0]
    return lax.switch((x * 2).astype(int) - 1, branches) * x


def branch_in_scan(lax, w, x):
    step = lambda c, row: (lax.cond(c > row, lambda: c * w / 2, lambda: jnp.cos(c) + row), c)
    return (lax.scan(step, x, jnp.array([1.0, 0.4, 1.1]))[1] ** 2).sum()


def loop_in_branch(lax, w, x):
    shrink = lambda: lax.while_loop(lambda z: jnp.abs(z) > 0.2, lambda z: z * w / x / 2, x)
    return lax.cond(x > 1, shrink, lambda: w * x)


def nested_loops(lax, w, x):
    inner = lambda i, z: lax.fori_loop(0, 2, lambda j, y: jnp.sin(y * w) + j * x / (i + 1), z)
    return lax.fori_loop(0, (x * 2).astype(int), inner, w)


PROGRAMS = [
    shift_register, dynamic_trip_count, guarded_root, three_way_switch, branch_in_scan,
    loop_in_branch,
    nested_loops,
]  # fmt: skip
WS, XS = np.float32([0.7, 1.2, 0.9]), np.float32([0.3, 1.9, 1.3])
grad_both_args = lambda f: grad(f, (0, 1))
sum_of_squares = lambda f: lambda *args: (f(*args) ** 2).sum()
TRANSFORMS = {
    "value": lambda f, vmap: f(WS[1], XS[1]),
    "jvp": lambda f, vmap: jvp(lambda w: f(w, XS[1]), (WS[1],), (1.0,)),
    "grad": lambda f, vmap: grad_both_args(f)(WS[1], XS[1]),
    "grad_grad": lambda f, vmap: grad_both_args(grad(f))(WS[1], XS[1]),
    "vmap": lambda f, vmap: vmap(f, (0, None))(WS, XS[1]),
    "vmap_grad": lambda f, vmap: vmap(grad_both_args(f), (None, 0))(WS[1], XS),
    "grad_vmap": lambda f, vmap: grad_both_args(sum_of_squares(vmap(f, (None, 0))))(WS[1], XS),
    "grad_vmap_vmap": lambda f, vmap: grad_both_args(
        sum_of_squares(vmap(vmap(f, (0, None)), (None, 0)))
    )(WS, XS),
    "jvp_vmap_grad": lambda f, vmap: jvp(vmap(grad(f), (0, 0)), (WS, XS), (XS, WS)),
}


# Several float32 steps, summed in any order.
def assert_trees_close(actual, expected, tolerance=1e-4):
    assert tree.structure(actual) == tree.structure(expected)
    for actual_leaf, expected_leaf in zip(tree.leaves(actual), tree.leaves(expected)):
        assert_allclose(actual_leaf, expected_leaf, tolerance, tolerance / 10, equal_nan=False)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_transforms_match_python_control_flow(program, transform):
    bind_control_flow = lambda control_flow: (
        lambda *args: program(control_flow, *map(jnp.asarray, args))
    )
    expected = TRANSFORMS[transform](bind_control_flow(PythonControlFlow), python_vmap)
    assert_trees_close(jit(lambda: TRANSFORMS[transform](bind_control_flow(lax), vmap))(), expected)


@pytest.mark.parametrize("program", PROGRAMS)
def test_eager_gradients_match_finite_differences(program):
    with settings.override(enable_x64=True):
        f = lambda w: program(lax, w, jnp.asarray(1.9))
        w, h = jnp.asarray(1.2), 1e-6
        # Central differences are accurate to about 1e-9 here.
        assert_allclose(grad(f)(w), (jit(f)(w + h) - jit(f)(w - h)) / (2 * h), 1e-6)


@pytest.mark.parametrize("program", PROGRAMS)
def test_disable_jit_preserves_values(program):
    f = lambda x: program(lax, jnp.asarray(WS[1]), x)
    with settings.override(disable_jit=True):
        actual = f(jnp.asarray(XS[1])), vmap(f)(XS)
    expected = python_vmap(lambda x: program(PythonControlFlow, WS[1], x), (0,))(jnp.asarray(XS))
    assert_trees_close(actual, (expected[1], expected))


def test_disable_jit_runs_python_loops():
    seen = []
    record = lambda x: seen.append(int(x)) or x + 1
    with settings.override(disable_jit=True):
        lax.fori_loop(0, 2, lambda i, x: record(x), 0)
        lax.while_loop(lambda x: x < 4, record, 2)
        _, ys = lax.scan(lambda c, x: (c, record(x)), None, jnp.array([5, 4]), reverse=True)
        lax.cond(False, lambda x: 1 / 0, record, 6)
    assert seen == [0, 1, 2, 3, 4, 5, 6] and ys.tolist() == [6, 5]


# Reverse mode through while_loop


def power(x, n):
    return lax.fori_loop(0, n, lambda i, y: y * x + jnp.sin(i), 1.0)


power_gradient = jit(grad(power))


@given(st.integers(0, 70))
def test_gradient_with_dynamic_trip_count(n):
    value, derivative = 1.0, 0.0
    for i in range(n):
        value, derivative = value * 0.97 + np.sin(i), derivative * 0.97 + value
    assert_allclose(power_gradient(0.97, n), derivative, 1e-4)


def test_third_derivative_of_while_loop():
    f = lambda z: lax.while_loop(lambda c: c < 200, lambda c: c * z, z)
    assert jit(grad(grad(grad(f))))(3.0) == 5 * 4 * 3 * 3**2


@pullback.custom_vjp
def sine(x):
    return jnp.sin(x)


sine.defvjp(lambda x: (sine(x), jnp.cos(x)), lambda derivative, ct: (derivative * ct,))


def test_custom_rules_and_checkpoints_inside_loops():
    def f(control_flow, w, x):
        step = pullback.checkpoint(lambda i, z: sine(z * w) + x)
        return control_flow.fori_loop(
            0, (x * 2).astype(int), step, control_flow.fori_loop(0, 2, step, x)
        )

    derivatives = lambda control_flow: grad_both_args(grad(lambda w, x: f(control_flow, w, x)))
    expected = python_vmap(derivatives(PythonControlFlow), (0, 0))(jnp.asarray(WS), jnp.asarray(XS))
    assert_trees_close(vmap(derivatives(lax))(WS, XS), expected)


def test_while_loop_vjp_takes_n_log_n_steps():
    calls = []

    def step(i, y):
        zero = pure_callback(lambda i: calls.append(i) or np.float32(0), get_aval(y), i)
        return jnp.sin(y + zero)

    jit(grad(lambda x, n: lax.fori_loop(0, n, step, x)))(1.0, 64)
    assert 64 <= len(calls) <= 64 * (2 + 6 / 2)


def test_while_loop_vjp_does_not_repeat_effects():
    seen = []

    def step(z):
        lax.cond(z > 0, lambda: debug.callback(lambda z: seen.append(float(z)), z), lambda: None)
        return z * z

    assert grad(lambda z: lax.while_loop(lambda z: z < 200, step, z))(2.0) == 8 * 2**7
    assert seen == [2, 4, 16]


def test_while_loop_vjp_rejects_io_callback_residual():
    step = lambda z: z * io_callback(lambda: np.float32(2), get_aval(z))
    with pytest.raises(NotImplementedError, match="pure_callback"):
        grad(lambda z: lax.while_loop(lambda z: z < 9, step, z))(1.0)


@pytest.mark.parametrize("traced", [False, True])
def test_linear_transpose_of_fori_loop(traced):
    def transposed(n):
        f = lambda x: lax.fori_loop(0, n if traced else 3, lambda i, y: y[::-1] * (i + 2), x)
        x = jnp.array([1.0, 2.0])
        graph, captured = trace_graph(lambda x: [f(x)], [x.aval])
        return linear_transpose(f, x)(x)[0], transpose(graph, [*captured, x.aval], [x])[-1]

    assert_array_equal(jit(transposed)(3), [[48, 24]] * 2)


def test_linear_transpose_of_scan_with_nonlinear_carry():
    def f(x):
        count, y = lax.scan(lambda c, _: ((c[0] + 1, c[1] * 2), None), (0.0, x), length=3)[0]
        return count * y

    assert linear_transpose(f, 1.0)(1.0) == (24,)


def test_linear_transpose_of_batched_cond():
    scales = jnp.array([4.0, -1.0])
    f = vmap(lambda a, x: lax.cond(a > 0, lambda: x * jnp.sqrt(a), lambda: x * a))
    assert_array_equal(linear_transpose(lambda x: f(scales, x), scales)(jnp.ones(2))[0], [2, -1])


# Minimality of transformed loops


def find_nodes(node_type, f, *args):
    pending, matches = [trace_graph(lambda *xs: tree.leaves(f(*xs)), [*map(get_aval, args)])[0]], []
    while pending:
        for node in pending.pop(0).nodes:
            matches += [node] * isinstance(node.primitive, node_type)
            fields = tree.leaves(node.primitive.parameters())
            pending += [x for x in fields if isinstance(x, Graph)]
    return matches


LAYERS = {
    "plain": lambda w, h: w.T @ h,
    "jit": jit(lambda w, h: w.T @ h),
    "cond": lambda w, h: lax.cond(h[0] > 0, lambda: w @ h, lambda: h),
    "scan": lambda w, h: lax.scan(lambda h, _: (w.T @ h, None), h, length=1)[0],
}


@pytest.mark.parametrize("carried", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_scan_residuals_exclude_invariants_and_xs(layer, carried):
    def loss(w, xs):
        def step(state, x):
            h = LAYERS[layer](state[0] if carried else w, state[1])
            return (state[0], h * x[0]), None

        return lax.scan(step, (w, jnp.ones(3)), xs)[0][1].sum()

    forward = find_nodes(Scan, grad(loss), jnp.ones((3, 3)), jnp.ones((7, 5)))[0]
    assert max(y.aval.size for y in forward.outputs) == 7 * 3


def test_scan_recomputes_derivatives_from_stacked_residuals():
    def step(h, x):
        return jnp.tanh(h) * lax.logistic(x), None

    def unrolled(xs):
        return functools.reduce(lambda h, x: step(h, x)[0], xs, jnp.ones(3)).sum()

    f, xs = grad(lambda xs: lax.scan(step, jnp.ones(3), xs)[0].sum()), jnp.ones((7, 3))
    assert sum(y.aval.shape == xs.shape for y in find_nodes(Scan, f, xs)[0].outputs) == 2
    assert_allclose(f(xs), grad(unrolled)(xs), rtol=1e-5)


def rotate(state):
    i, _, b, c, d = state
    return i + 1, b * 2, c * 2, c * 2, d * 2


LOOPS = {
    "while": lambda *xs: lax.while_loop(lambda s: s[0] < 3, rotate, (0, *xs))[1:],
    "scan": lambda *xs: lax.scan(lambda s, _: (rotate(s), None), (0, *xs), length=3)[0][1:],
}


@pytest.mark.parametrize("loop", LOOPS)
def test_carry_analyses_reach_least_fixed_point(loop):
    f, get_last_loop = LOOPS[loop], lambda g: find_nodes((Scan, While), g, 1.0)[-1]
    counter = loop == "while"
    mapped = vmap(f, (None, 0, None, None), (0, 0, None, None))(1.0, jnp.ones(2), 1.0, 1.0)
    assert_trees_close(mapped, (8.0, 8.0, 8.0, 8.0))
    assert (
        len(get_last_loop(lambda x: jvp(lambda b: f(x, b, x, x), (x,), (x,))).outputs)
        == 6 + counter
    )
    assert len(get_last_loop(lambda x: f(x, x, x, x)[1]).outputs) == 2 + counter
    assert grad(lambda c: f(1.0, 1.0, c, 1.0)[0])(1.0) == 8


def test_backward_scan_omits_zero_cotangent_carries():
    f = lambda *xs: LOOPS["scan"](*xs)[1]
    (backward,) = find_nodes(Scan, grad(f, (0, 1, 2, 3)), 1.0, 1.0, 1.0, 1.0)
    assert backward.primitive.carry_count == 2


def test_unbatched_loop_in_batched_cond_stays_unbatched():
    count = lambda: lax.while_loop(lambda z: z < 5, lambda z: z + 2, 0.0)
    f = vmap(lambda x: lax.cond(x > 0, count, lambda: x))
    (node,) = find_nodes(While, f, jnp.ones(3))
    assert node.outputs[0].aval.shape == () and f(jnp.array([1.0, -1.0])).tolist() == [6, -1]


def test_dce_removes_bounds_check_of_unused_output():
    table = jnp.arange(3.0)
    f = lambda i: lax.cond(i > 0, lambda: (table[i], i), lambda: (0.0, -i))[1]
    assert jit(f)(7) == 7


def test_collectives_inside_loops_and_branches():
    def f(x):
        trip_count = lax.while_loop(lambda i: i < lax.axis_index("lane"), lambda i: i + 1, 0)
        totals = lax.scan(lambda c, _: (lax.psum(c, "lane"), None), x, length=2)[0]
        return trip_count, totals

    assert_array_equal(vmap(f, axis_name="lane")(jnp.arange(3)), [[0, 1, 2], [9, 9, 9]])


# Inactive batch elements


def test_inactive_batch_element_skips_bounds_check():
    table, indices = jnp.array([5.0, 6.0]), jnp.array([1, 9, 0])
    read = lambda i: lax.scan(lambda c, _: (c + table[i], None), 0.0, length=1)[0]
    assert vmap(lambda i: lax.cond(i < 2, read, lambda i: 0.0, i))(indices).tolist() == [6, 0, 5]
    walk = lambda i: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, table[s[0]]), (i, 0.0))
    assert vmap(walk)(indices)[1].tolist() == [6, 0, 6]
    with pytest.raises(IndexError):
        vmap(lambda i: lax.cond(i > 0, read, lambda i: 0.0, i))(indices)


@pytest.mark.parametrize("shared", [False, True])
def test_inactive_batch_element_skips_loop(shared):
    """A fourth iteration indexes `table` out of bounds, so an extra one raises instead of
    hanging.
    """
    table = jnp.array([1, 1, 1])

    def count_to(n):
        return lax.while_loop(lambda i: i != (-1 if shared else n), lambda i: i + table[i], 0)

    limits = jnp.array([-1, -2] if shared else [2, -2])
    actual = vmap(lambda n: lax.cond(n >= 0, count_to, lambda n: n, n))(limits)
    assert_array_equal(actual, limits)


def test_inactive_batch_element_skips_callback():
    seen = []

    def record(x):
        debug.callback(lambda x: seen.append(int(x)), x)
        return x + 1

    vmap(lambda x: lax.cond(x > 0, record, lambda x: x, x))(jnp.array([3, -1, 4]))
    vmap(lambda x: lax.while_loop(lambda x: x < 12, record, x))(jnp.array([10, 20, 11]))
    assert seen == [3, 4, 10, 11, 11]


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_untaken_batched_branch_produces_no_nan_gradient(signs):
    f = lambda w, x: lax.cond(x > 0, lambda: jnp.sqrt(w * x), lambda: w * x)
    w, x = jnp.asarray(2.0), jnp.array(signs) * 2.0
    for order in grad_both_args, lambda f: grad_both_args(grad(f)):
        actual = order(sum_of_squares(vmap(f, (None, 0))))(w, x)
        assert_trees_close(actual, order(sum_of_squares(python_vmap(f, (None, 0))))(w, x))


def test_finished_batch_element_produces_no_nan_gradient():
    f = lambda w, x: lax.while_loop(lambda z: z > 0, lambda z: w * jnp.sqrt(z) - 3, x)
    w, x = jnp.asarray(1.0), jnp.array([400.0, -1.0, 4.0])
    actual, expected = (
        grad_both_args(sum_of_squares(m(f, (None, 0))))(w, x) for m in (vmap, python_vmap)
    )
    assert_trees_close(actual, expected)


def test_vmap_over_empty_batch():
    f = lambda x: dynamic_trip_count(lax, x, x) + guarded_root(lax, 1.0, x)
    assert (
        grad(sum_of_squares(vmap(f)))(jnp.ones(0)).shape == vmap(grad(f))(jnp.ones(0)).shape == (0,)
    )


# Tracing


def test_bodies_are_retraced_on_each_call():
    gain = [2.0]
    scale = lambda x: x * gain[0]
    step, cond_fun, scanned = lambda i, x: scale(x), lambda x: x < 2, lambda c, _: (scale(c), None)
    for gain[0] in 2.0, 3.0:
        assert lax.fori_loop(0, 1, step, 1.0) == lax.while_loop(cond_fun, scale, 1.0) == gain[0]
        assert lax.scan(scanned, 1.0, length=1)[0] == lax.cond(True, scale, scale, 1.0) == gain[0]


def test_zero_trip_loops_may_index_empty_arrays():
    empty = jnp.zeros(0)
    step = lambda i, x: x + empty[i]
    f = lambda x: lax.fori_loop(0, 0, step, x) + lax.fori_loop(3, -1, step, x)
    assert jit(pullback.value_and_grad(f))(1.5) == (3, 2)
    assert jit(lambda n: lax.fori_loop(0, n, step, 1.5))(0) == 1.5
    _, ys = lax.scan(lambda c, i: (c, empty[i] * jnp.ones(2)), None, jnp.arange(0))
    assert ys.shape == (0, 2)


DTYPE_PROGRAMS = [
    lambda lax, jnp: lax.scan(lambda c, x: (c + x, c), 0, jnp.ones(2)),
    lambda lax, jnp: lax.scan(lambda c, x: (c + x, c), 0.0, jnp.ones(2, "bfloat16")),
    lambda lax, jnp: lax.scan(lambda c, x: (c + 1, c), 0.0, length=2),
    lambda lax, jnp: lax.while_loop(lambda c: c < 2, lambda c: c + jnp.uint8(1), 0),
    lambda lax, jnp: lax.fori_loop(0, 2, lambda i, c: c + i * 0.5, 0),
    lambda lax, jnp: lax.cond(2.5, lambda: 1.0, lambda: jnp.float32(2)),
    lambda lax, jnp: lax.cond(0, lambda x: x, lambda x: -x, operand=1.0),
    lambda lax, jnp: lax.cond(False, 1.0, lambda x: x, 2.0, lambda x: -x),
    lambda lax, jnp: lax.switch(jnp.int8(-3), [lambda: 1, lambda: 2]),
]


@pytest.mark.parametrize("program", DTYPE_PROGRAMS)
def test_output_types_match_jax(program):
    describe_leaves = lambda ys: [(y.dtype, y.weak_type, y.tolist()) for y in jax.tree.leaves(ys)]
    expected = jax.jit(lambda: program(jax.lax, jax.numpy))()
    assert describe_leaves(program(lax, jnp)) == describe_leaves(expected)


def test_switch_clamps_index_before_narrowing():
    select_branch = lambda index: lax.switch(index, [lambda: 1, lambda: 2])
    assert select_branch(np.uint32(2**31)) == jit(select_branch)(np.int64(2**32)) == 2


def test_python_scalar_carry_is_promoted_without_rounding():
    total, _ = lax.scan(lambda c, x: (c + x, None), 0.1, np.zeros(1))
    assert total.dtype == np.float64 and total.item() == 0.1


def test_dict_carry_ignores_key_order():
    swap = lambda d: {"a": d["a"] + 1, "b": d["b"] * 2}
    initial = {"b": 1.0, "a": 0}
    assert list(lax.fori_loop(0, 2, lambda i, d: swap(d), initial).items()) == [("b", 4), ("a", 2)]
    assert jit(lambda p: lax.cond(p, swap, lambda d: d, initial))(False) == initial


def test_prng_keys_as_carry_and_residuals():
    def apply_noise(control_flow, x):
        def step(i, state):
            key, subkey = pullback.random.split(state[0])
            return key, jnp.sin(state[1]) * pullback.random.normal(subkey)

        return control_flow.fori_loop(0, (x * 2).astype(int), step, (pullback.random.key(0), x))[1]

    expected = python_vmap(grad(lambda x: apply_noise(PythonControlFlow, x)), (0,))(jnp.asarray(XS))
    assert_trees_close(vmap(grad(lambda x: apply_noise(lax, x)))(XS), expected)


@given(st.integers(0, 19), st.booleans())
def test_associative_scan_preserves_operand_order(n, reverse):
    matrices = np.random.default_rng(n).integers(-1, 2, (n, 2, 2), np.int32)
    order = slice(None, None, -1 if reverse else 1)
    expected = np.reshape(list(itertools.accumulate(matrices[order], np.matmul)), (n, 2, 2))[order]
    assert_array_equal(lax.associative_scan(jnp.matmul, matrices, reverse), expected)


@pytest.mark.parametrize("batch_size", [None, 0, 1, 2, 4, 5])
def test_map_in_batches(batch_size):
    xs = {"a": jnp.arange(4), "b": jnp.ones((4, 2))}
    actual = lax.map(lambda x: (x["a"] * x["b"].sum(), None), xs, batch_size=batch_size)
    assert actual[0].tolist() == [0, 2, 4, 6] and actual[1] is None


def test_jacrev_matches_jacfwd_for_while_loop():
    f = lambda v: lax.while_loop(lambda y: y.sum() < 9, lambda y: y * v[::-1] + jnp.sin(y), v)
    assert_trees_close(pullback.jacrev(f)(XS), jacfwd(f)(XS))


# Errors


def accumulate(state, value):
    return {"total": state["total"] + value, "n": state["n"]}, None


def keep(values):
    return values


def summed(values):
    return values.sum()


three = np.ones(3, np.float32)
ERROR_CASES = [
    (lambda: lax.scan(accumulate, {"total": np.int32(0), "n": 0}, three), TypeError,
     ["scan(accumulate)", "state['total']", "int32[]", "float32[]", "astype"]),
    (lambda: lax.fori_loop(0, 2, lambda i, total: total + three, 0.0), TypeError,
     ["`total`", "float32[]", "float32[3]", "jnp.zeros((3,)"]),
    (lambda: lax.while_loop(lambda x: x < 2, lambda x: 3, 0.0), TypeError, ["float32", "int32"]),
    (lambda: lax.while_loop(lambda s: s[0], lambda s: list(s), (True,)), TypeError,
     ["`s`", "(*,)", "[*]"]),
    (lambda: lax.fori_loop(0, 2, lambda i, total: None, 0.0), TypeError, ["`total`", "None"]),
    (lambda: lax.while_loop(lambda x: x < 2, keep, three), TypeError, ["bool[3]", ".any()"]),
    (lambda: lax.while_loop(True, keep, three), TypeError, ["needs a function"]),
    (lambda: lax.scan(lambda c, x: c, 0.0, three), TypeError, ["pair", "(carry, None)"]),
    (lambda: lax.scan(lambda name, x: (name, x), "a", three), TypeError, ["`name`", "str"]),
    (lambda: lax.scan(keep, 0.0), ValueError, ["length"]),
    (lambda: lax.scan(keep, 0.0, length=-1), ValueError, ["-1"]),
    (lambda: lax.scan(keep, 0.0, three, length=2), ValueError, ["length 2", "f32[3]"]),
    (lambda: lax.scan(keep, 0.0, (three, 1.0)), ValueError, ["xs[1]", "f32[]", "capture"]),
    (lambda: lax.scan(keep, 0.0, three, unroll=-1), ValueError, ["unroll"]),
    (lambda: lax.fori_loop(0, three, keep, 0.0), TypeError, ["upper", "f32[3]"]),
    (lambda: lax.map(keep, three, batch_size=-1), ValueError, ["batch_size"]),
    (lambda: lax.cond(True, keep, summed, three), TypeError,
     ["true_fun `keep`", "false_fun `summed`", "float32[3]", "float32[]"]),
    (lambda: lax.switch(0, [keep, lambda x: (x, x)], three), TypeError, ["branches[1]", "(*, *)"]),
    (lambda: lax.cond(three > 0, keep, keep, three), TypeError, ["scalar", "jnp.where"]),
    (lambda: lax.cond(None, keep, keep, three), TypeError, ["NoneType"]),
    (lambda: lax.cond(True, 1.0, 2.0), TypeError, ["lambda: value"]),
    (lambda: lax.cond(True, keep, keep, 1, operand=1), TypeError, ["operand="]),
    (lambda: lax.switch(1.0, [keep], three), TypeError, ["integer", "f32[]"]),
    (lambda: lax.switch(0, []), ValueError, ["at least one"]),
    (lambda: lax.associative_scan(jnp.dot, three), TypeError, ["f32[1]", "f32[]", "elementwise"]),
    (lambda: lax.associative_scan(keep, (three, three[:2])), ValueError, ["elems[1]", "f32[2]"]),
    (lambda: lax.platform_dependent(1.0, tpu=keep), NotImplementedError, ["default="]),
    (lambda: linear_transpose(lambda x: lax.while_loop(lambda y: y < 2, jnp.negative, x), 1.0)(1.0),
     NotImplementedError, ["condition"]),
]  # fmt: skip


@pytest.mark.parametrize("invalid_call, error_type, fragments", ERROR_CASES)
def test_errors_report_source_line_operands_and_fix(invalid_call, error_type, fragments):
    with pytest.raises(error_type) as exc_info:
        invalid_call()
    text = str(exc_info.value)
    assert re.search(r"test_control_flow\.py:\d+", text)
    assert [fragment for fragment in fragments if fragment not in text] == []
