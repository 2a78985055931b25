"""A donated buffer holds a result, unless something else can observe it."""

import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback
import pullback.numpy as pnp
from pullback import grad, jit, lax, tree, vmap


def make_values(*shape):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(np.float32)


def get_address(x):
    return np.asarray(x).ctypes.data


def add_one(x):
    return x + 1


increment = jit(add_one, donate_argnums=0)


@pytest.mark.parametrize("size", [1003, 100_019])
def test_result_reuses_donated_memory(size):
    x = pnp.asarray(make_values(size))
    address = get_address(x)
    for _ in range(3):  # The later calls take the fast path.
        previous, x = x, increment(x)
        assert previous.is_deleted() and get_address(x) == address
    assert_array_equal(x, make_values(size) + 3)


@pytest.mark.parametrize(
    "use",
    [np.asarray, pnp.sin, increment, pnp.copy, lambda x: jit(lambda: x * 2)(), lambda x: x[0]],
)
def test_using_donated_array_names_the_donating_line(use):
    x = pnp.ones(5)
    doubled = 2 * increment(x)
    with pytest.raises(RuntimeError, match=r"(?s)deleted.*donated.*doubled = 2 \* increment\(x\)"):
        use(x)
    assert_array_equal(doubled, np.full(5, 4))


OBSERVERS = {
    "numpy view": np.asarray,
    "numpy slice": lambda x: np.asarray(x)[:],
    "memoryview": lambda x: memoryview(np.asarray(x)),
    "dlpack": np.from_dlpack,
    "copy": pnp.copy,
    "reshape": lambda x: x.reshape(2, -1),
    "forwarded result": jit(lambda x: x),
    "device_get": pullback.device_get,
}


@pytest.mark.parametrize("size", [1000, 100_000])
@pytest.mark.parametrize("observe", OBSERVERS.values(), ids=OBSERVERS)
def test_shared_memory_is_not_overwritten(observe, size):
    x = pnp.asarray(make_values(size))
    observer = observe(x)
    assert_array_equal(increment(x), make_values(size) + 1)
    assert_array_equal(np.asarray(observer).ravel(), make_values(size))


@pytest.mark.parametrize(
    "copy", [lambda x: x.flatten(), lambda x: x.astype("f", copy=True), lambda x: x.at[:].set(x)]
)
def test_result_of_an_identity_operation_survives_donation(copy):
    for _ in range(5):  # The later calls replay a cached trace.
        x = pnp.ones(3)
        y = copy(x)
        increment(x)
        assert y.tolist() == [1, 1, 1]


def test_donating_a_view_or_numpy_array_keeps_its_source():
    values = make_values(1000)
    x = pnp.asarray(values)
    for argument in (
        x.reshape(10, 100),
        values,
        pnp.from_dlpack(values),
        pnp.frombuffer(values, "f"),
    ):
        assert_array_equal(increment(argument).ravel(), make_values(1000) + 1)
    assert_array_equal(x, make_values(1000))
    assert_array_equal(values, make_values(1000))


@pytest.mark.parametrize("donated", [0, 1, (0, 1)])
def test_array_may_be_passed_twice(donated):
    x, values = pnp.asarray(make_values(1000)), make_values(1000)
    first, second = jit(lambda a, b: (a + b[::-1], b * 2), donate_argnums=donated)(x, x)
    assert_array_equal(first, values + values[::-1])
    assert_array_equal(second, values * 2)


@pytest.mark.parametrize("shape", [(), (1000,)])
def test_captured_constant_survives_donation(shape):
    x, expected = pnp.full(shape, 3.0), np.full(shape, 3.0)
    get_constant = jit(lambda y: (x * y, x))
    get_constant(1.0)
    increment(x)
    for _ in range(2):
        results = get_constant(1.0)
        assert_array_equal(results, [expected, expected])
        increment(results[1])


def test_argument_may_also_be_captured():
    x = pnp.asarray(make_values(1000))
    y = jit(lambda a: a + x[::-1], donate_argnums=0)(x)
    assert_array_equal(y, make_values(1000) + make_values(1000)[::-1])


def test_only_arguments_that_match_a_result_are_deleted():
    x, y, z, unused = (pnp.ones(n) for n in (3, 4, 3, 4))
    f = jit(lambda *xs: (xs[0] * xs[1].sum() + xs[2], xs[2][0]), donate_argnums=range(4))
    with pytest.warns(UserWarning, match=r"\[f32\[4\], f32\[3\]\]"):
        f(x, y, z, unused)
    assert [a.is_deleted() for a in (x, y, z, unused)] == [True, False, False, False]


def test_selection_by_name_with_static_arguments_and_pytrees():
    def scale(factor, kept, *, state, bias):
        return tree.map(lambda x: x * factor + kept + bias, state), kept + 1, bias + 1

    kept, bias, state = pnp.ones(3), pnp.ones(3), {"b": pnp.ones(3), "a": [pnp.ones(3)]}
    jit(scale, static_argnums=0, donate_argnames="state")(2, kept, state=state, bias=bias)
    assert all(x.is_deleted() for x in tree.leaves(state))
    assert not kept.is_deleted() and not bias.is_deleted()


def test_pickled_compiled_and_mapped_functions_donate():
    compiled = increment.lower(pnp.ones(3)).compile()
    assert compiled.donate_argnums == (0,) and compiled.args_info[0][0].donated
    for f in (
        pickle.loads(pickle.dumps(increment)),
        compiled,
        pullback.pmap(add_one, donate_argnums=0),
    ):
        x = pnp.ones(3)
        assert f(x).tolist() == [2, 2, 2] and x.is_deleted()


def test_transforms_and_explain_do_not_donate():
    x = pnp.ones(300)
    grad(lambda x: increment(x).sum())(x), vmap(increment)(x), jit(increment)(x)
    assert_array_equal(
        pullback.explain(increment, seconds=0, show=False)(x).result, np.full(300, 2)
    )
    assert_array_equal(x, np.ones(300))


def test_unassigned_variable_keeps_its_value():
    def update(variables):
        variables[1].assign_add(variables[0].value)

    variables = [pullback.Variable(pnp.ones(300)) for _ in range(2)]
    jitted = jit(update, donate_argnums=0)
    jitted(variables), jitted(variables)
    assert_array_equal([v.value for v in variables], [np.ones(300), np.full(300, 3)])


def test_type_mismatch_on_the_fast_path_deletes_nothing_early():
    add = jit(lambda x, y: x + y.sum(), donate_argnums=0)
    x = pnp.zeros(300)
    for size in 1, 1, 2, 3:
        x = add(x, pnp.ones(size))
    assert_array_equal(x, np.full(300, 7))


def test_failed_check_before_the_update_leaves_arguments_valid():
    x, update = pnp.asarray(make_values(1000)), jit(lambda x, i: x * x[i], donate_argnums=0)
    with pytest.raises(IndexError):
        update(x, 1000)
    assert_array_equal(update(x, 1), make_values(1000) * make_values(1000)[1])


def test_failure_after_an_update_leaves_arguments_deleted():
    def update(x):
        return lax.fori_loop(0, 5, lambda i, x: x + x[i * 300], x)

    x = pnp.ones(1000)
    with pytest.raises(IndexError):
        jit(update, donate_argnums=0)(x)
    assert x.is_deleted()


def test_array_that_a_running_call_reads_is_not_overwritten():
    x = pnp.asarray(make_values(1000))

    def donate_in_another_thread():
        thread = threading.Thread(target=increment, args=(x,))
        thread.start(), thread.join()
        return np.float32(1)

    scalar = pullback.ShapeDtypeStruct((), np.float32)
    y = jit(lambda a: a * pullback.pure_callback(donate_in_another_thread, scalar))(x)
    assert x.is_deleted()
    assert_array_equal(y, make_values(1000))


def swap_rows(a, b):
    return lax.fori_loop(0, 3, lambda _, xs: (xs[1][::-1], xs[0] + 1), (a, b))


PROGRAMS = {
    "swapped": (lambda a, b: (b + 1, a * 2), 2),
    "reversed": (lambda a, b: (a[::-1] + 1, b + a), 1),
    "forwarded": (lambda a, b: (a, a + b), 2),
    "repeated": (lambda a, b: (a + b, a + b), 2),
    "scatter": (lambda a, b: (a.at[3].set(b[5]), b.at[pnp.array([1, 1])].add(a[3])), 2),
    "read after update": (lambda a, b: (a + 1, b + (a.T @ a).max(0)), 2),
    "operand of product": (lambda a, b: (a + a @ b.T @ b, b), 1),
    "epilogue": (lambda a, b: (a - 2 * b[:, :50] @ b[:50], b), 2),
    "loop": (lambda a, b: lax.fori_loop(0, 3, lambda _, xs: (xs[0] + xs[1], xs[1] * 2), (a, b)), 2),
    "double-buffered loop": (swap_rows, 2),
    "branch": (lambda a, b: lax.cond(a[0, 0] < 9, lambda: (a.at[1].set(0), b), lambda: (b, a)), 0),
    "cumsum": (lambda a, b: (a.cumsum(0), b - b.max(0)), 1),
}


@pytest.mark.parametrize(("f", "min_reused_count"), PROGRAMS.values(), ids=PROGRAMS)
def test_donation_preserves_results(f, min_reused_count):
    values = make_values(2, 403, 211)
    expected = f(*map(pnp.asarray, values))
    args = list(map(pnp.asarray, values))
    addresses = set(map(get_address, args))
    actual = jit(f, donate_argnums=(0, 1))(*args)
    assert_array_equal(actual, expected)
    assert len(addresses.intersection(map(get_address, actual))) >= min_reused_count


def compute_loss(layers, x):
    for w in layers:
        x = pnp.tanh(x @ w / 40)
    return pnp.sum(x**2)


def apply_momentum(layers, velocities, x):
    gradients = grad(compute_loss)(layers, x)
    velocities = [0.9 * v + g for v, g in zip(velocities, gradients)]
    return velocities, [w - 0.01 * v for w, v in zip(layers, velocities)]


def test_optimizer_updates_every_buffer_in_place():
    x, values = pnp.asarray(make_values(19, 301)), make_values(2, 6, 301, 301)
    layers, velocities = ([pnp.asarray(w) for w in group] for group in values)
    expected = apply_momentum(layers, velocities, x)
    addresses = set(map(get_address, layers + velocities))
    actual = jit(apply_momentum, donate_argnums=(0, 1))(layers, velocities, x)
    assert set(map(get_address, tree.leaves(actual))) == addresses
    assert_allclose(actual, expected, atol=1e-4)


def test_unusable_donation_warns_once_and_keeps_the_array():
    x, compute_sum = pnp.ones(3), jit(pnp.sum, donate_argnums=0)
    with pytest.warns(UserWarning, match=r"cannot reuse the donated \[f32\[3\]\]") as records:
        assert [compute_sum(x), compute_sum(x)] == [3, 3]
    assert [record.filename for record in records] == [__file__]


def test_device_put_deletes_only_donated_arrays():
    x, y = pnp.ones(3), pnp.zeros(3)
    results = pullback.device_put({"x": [x, x], "y": y}, donate={"x": True, "y": False})
    assert_array_equal([*results["x"], results["y"], y], [[1] * 3] * 2 + [[0] * 3] * 2)
    with pytest.raises(RuntimeError, match=r"(?s)was donated.*device_put"):
        x + 1
