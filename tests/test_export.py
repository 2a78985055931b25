"""`pullback.export`: round trips, transformations, symbolic dimensions and JAX's interface."""

import collections
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from processes import run_command

import pullback
import pullback.numpy as jnp
from pullback import ShapeDtypeStruct, export, grad, jit, lax, vmap
from pullback.experimental import serialize_executable

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
WEIGHTS = jnp.float32([[1, -2], [0.5, 0.25], [-1, 3]])


def reload_function(f, *specs, vjp_order=0, **kwargs):
    return export.deserialize(export.export(jit(f))(*specs, **kwargs).serialize(vjp_order))


def make_spec(shape, *constraints):
    return ShapeDtypeStruct(export.symbolic_shape(shape, constraints=constraints), np.float32)


def test_file_loads_as_jax_export_in_another_process_for_another_cpu(tmp_path):
    exported = export.export(jit(lambda x: jnp.tanh(x @ WEIGHTS).sum()))(make_spec("b, 3"))
    (tmp_path / "f").write_bytes(exported.serialize(1))
    (tmp_path / "load.py").write_text(
        "import sys, jax, jax.numpy as jnp\n"
        "from jax import export\n"
        "from jax.experimental.serialize_executable import deserialize_and_load\n"
        "assert 'pullback.export.c_library' not in sys.modules\n"
        "f = export.deserialize(open(sys.argv[1], 'rb').read()).call\n"
        "print(jax.grad(f)(jnp.zeros((2, 3))).tolist())"
    )
    command = [sys.executable, "-m", "pullback", "run", tmp_path / "load.py", tmp_path / "f"]
    result = run_command(command, PULLBACK_TARGET="sse")
    assert result.stdout.strip() == str([np.asarray(WEIGHTS).sum(1).tolist()] * 2), result.stderr


def test_pytrees_keywords_and_static_arguments():
    def f(power, x, *, options):
        return {"z": x["b"] ** power - x["a"], "a": [None, options[0]]}

    arguments = {"b": X[0], "a": X[1]}
    exported = export.export(jit(f, static_argnums=0))(2, arguments, options=(1,))
    loaded = export.deserialize(exported.serialize())
    assert (loaded.fun_name, loaded.in_tree, loaded.out_avals) == (
        "f",
        exported.in_tree,
        exported.out_avals,
    )
    result = loaded.call({"a": X[1], "b": X[0]}, options=(7,))
    assert list(result) == ["z", "a"] and result["a"] == [None, 7]
    assert_allclose(result["z"], X[0] ** 2 - X[1], 1e-6)
    with pytest.raises(ValueError, match=r"takes `x\['b'\]` as f32\[3\], but got f32\[2\]"):
        loaded.call({"a": X[1], "b": X[0, :2]}, options=(7,))
    with pytest.raises(ValueError, match="takes other"):
        loaded.call(arguments)


def test_custom_pytree_needs_registration():
    State = collections.namedtuple("State", ["position", "velocity"])
    exported = export.export(jit(lambda x: State(x.velocity, x.position)))(State(1.0, 2.0))
    with pytest.raises(ValueError, match="register_namedtuple_serialization"):
        exported.serialize()
    export.register_namedtuple_serialization(State, serialized_name="tests.State")
    result = export.deserialize(exported.serialize()).call(State(3.0, 4.0))
    assert type(result) is State and result == (4, 3)


def test_call_composes_with_jit_vmap_and_grad_up_to_vjp_order():
    loaded = reload_function(lambda x, n: jnp.sin(x) * n, np.float32(0), 0, vjp_order=2)
    f, x = lambda x: loaded.call(x, 3), X[:, 0]
    assert_allclose(jit(vmap(f))(x), 3 * np.sin(x), atol=1e-6)
    assert_allclose(vmap(grad(f))(x), 3 * np.cos(x), atol=1e-6)
    assert_allclose(grad(lambda x: vmap(grad(f))(x).sum())(x), -3 * np.sin(x), atol=1e-6)
    assert loaded.vjp().call(np.float32(0), 3, np.float32(2))[0] == 6
    assert loaded.vjp().has_vjp() and not loaded.vjp().vjp().has_vjp()
    with pytest.raises(ValueError, match="No VJP is available"):
        grad(grad(grad(f)))(x[0])


def test_vjp_keeps_custom_rules_and_masks():
    @pullback.custom_vjp
    def reverse_gradient(x):
        return x

    reverse_gradient.defvjp(lambda x: (x, None), lambda _, ct: (-ct,))
    f = lambda x: jnp.where(x > 0, jnp.sqrt(reverse_gradient(x)), 0).sum()
    loaded = reload_function(f, X[0], vjp_order=1)
    assert grad(loaded.call)(jnp.float32([4, 0, -1])).tolist() == [-0.25, 0, 0]


def test_loop_and_branch_are_mapped_after_loading():
    def count_halvings(x):
        step = lambda s: (lax.cond(s[0] > 8, lambda x: x / 4, lambda x: x / 2, s[0]), s[1] + 1)
        return lax.while_loop(lambda s: s[0] > 1, step, (x, 0))[1]

    loaded = reload_function(count_halvings, np.float32(0))
    assert vmap(loaded.call)(jnp.float32([1, 8, 64])).tolist() == [0, 3, 4]


def test_callback_is_rejected_with_its_line():
    def print_rows(x):
        def print_row(carry, row):
            pullback.debug.print("{}", row)
            return carry, row

        return lax.scan(print_row, 0, x)

    with pytest.raises(ValueError, match=r"(?s)callback to Python.*in print_row: +pullback\.debug"):
        export.export(jit(print_rows))(X)


def test_variables_are_constants_and_assignment_is_rejected():
    scale = pullback.Variable(jnp.float32(2))
    loaded = reload_function(lambda x: x * scale.value, 1.0)
    scale.assign(jnp.float32(5))
    assert loaded.call(3.0) == 6
    with pytest.raises(ValueError, match="assigns a Variable"):
        export.export(jit(lambda x: [scale.assign(x), x][1]))(1.0)


def test_serialized_executable_is_a_compiled_function():
    State = collections.namedtuple("State", ["x"])
    f = jit(lambda n, state, *, y: {"z": state.x @ WEIGHTS * n, "a": y}, static_argnums=0)
    compiled = f.lower(2, State(X), y=1).compile()
    loaded = serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))
    assert isinstance(loaded, pullback.stages.Compiled)
    result = loaded(State(X), y=5)
    assert result["a"] == 5
    assert_array_equal(result["z"], compiled(State(X), y=5)["z"])


SYMBOLIC_FUNCTIONS = {
    "statistics": lambda np, x: (x - x.mean(0)) * x.var() + x.shape[0],
    "reshape": lambda np, x: np.concatenate([x, x[::-1]]).reshape(-1)[1:],
    "pairwise": lambda np, x: (x @ x.T).reshape(-1) / x.size,
    "squeeze": lambda np, x: np.squeeze(np.cumsum(x, 0)),
    "equality": lambda np, x: x * 2 if x.shape[0] == 32 else x,
    "interval": lambda np, x: x * 2 if 30 < len(x + 1) < 33 else x,
}


@pytest.mark.parametrize("name", SYMBOLIC_FUNCTIONS)
def test_symbolic_batch_matches_numpy(name):
    f = SYMBOLIC_FUNCTIONS[name]
    loaded = reload_function(lambda x: f(jnp, x), make_spec("b, 3"))
    for size in 1, 2, 32:
        assert_allclose(loaded.call(X[:size]), f(np, X[:size]), 1e-5, 1e-5, strict=True)


def test_two_symbolic_dimensions_with_scan_and_gradient():
    def f(xs, scale):
        return lax.scan(lambda total, x: (total + x * scale, None), 0 * scale, xs)[0].mean()

    loaded = reload_function(f, make_spec("t, b"), make_spec("b"), vjp_order=1)
    assert [str(x.shape) for x in loaded.in_avals] == ["(t, b)", "(b,)"]
    for xs in X[:1, :1], X[:7]:
        assert_allclose(grad(loaded.call, 1)(xs, xs[0]), xs.sum(0) / xs.shape[1], 1e-5)
    with pytest.raises(ValueError, match=r"`scale` as f32\[b\], which is f32\[3\] here"):
        loaded.call(X, X[0, :2])
    with pytest.raises(ValueError, match=r"`t` +is 0"):
        loaded.call(X[:0], X[0])


@pytest.mark.parametrize("f", [
    lambda x: x[::2], lambda x: x[:100], lambda x: x[:1000], lambda x: x * np.arange(len(x)),
    lambda x: x / len(x) ** 0.5, lambda x: sum(list(x)), lambda x: x if len(x) % 13 else -x,
])  # fmt: skip
def test_other_dependence_on_a_size_is_rejected(f):
    with pytest.raises(ValueError, match="not a polynomial function of `b`"):
        export.export(jit(f))(make_spec("b"))


def test_gradient_with_symbolic_integer_argument():
    labels = ShapeDtypeStruct(export.symbolic_shape("b"), np.int32)
    loaded = reload_function(lambda x, n: (x * n).sum(), make_spec("b"), labels, vjp_order=1)
    assert grad(loaded.call)(X[0], np.int32([4, 5, 6])).tolist() == [4, 5, 6]


def test_constraints_bound_a_dimension():
    loaded = reload_function(lambda x: x[:20], make_spec("b, 3", "b >= 20", "b <= 30"))
    assert_array_equal(loaded.call(X[:25]), X[:20])
    for size in 19, 31:
        with pytest.raises(ValueError, match="exported for 20 to 30"):
            loaded.call(X[:size])


def test_large_threshold_becomes_the_upper_bound():
    loaded = reload_function(lambda x: x[:1_000_000], make_spec("b"))
    assert 40_000 < export.symbolic_dim_bounds(loaded.in_avals[0].shape[0])[1] <= 1_000_000


def test_symbolic_args_specs_fills_placeholders():
    specs = export.symbolic_args_specs((X, {"a": X, "b": X[0]}, 1), ("b, _", "n, ...", None))
    shapes = [str(x.shape) for x in pullback.tree.leaves(specs)]
    assert shapes == ["(b, 3)", "(n, 3)", "(n,)", "()"]
