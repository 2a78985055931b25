"""Ahead-of-time lowering and compilation, `disable_jit`, and named scopes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pullback as pb
import pullback.numpy as jnp
from pullback import jit

W = np.float32([[1, 2, 3], [4, 5, 6]])


def apply_model(params, n, x):
    return (params["w"] @ x + params["b"]) ** n


def test_lower_and_compile_from_shapes():
    f, x = jit(apply_model, static_argnums=1), np.float32([1, 0, 2])
    params = {"w": pb.ShapeDtypeStruct((2, 3), np.float32), "b": np.float32(0)}
    lowered = f.lower(params, 2, x=x)
    compiled = lowered.compile()
    assert_allclose(compiled({"b": 1.0, "w": W}, x=x), (W @ x + 1) ** 2)
    assert lowered.out_info == f.eval_shape(params, 2, x) == pb.ShapeDtypeStruct((2,), np.float32)
    assert lowered.as_text() == repr(f.trace(params, 2, x=x).jaxpr)
    assert jit(jnp.dot).lower(W, x).compile().cost_analysis()["flops"] == 12
    with pytest.raises(TypeError, match=r"`params\['w'\]` as f32\[2,3\], but got f32\[3,2\]"):
        compiled({"w": W.T, "b": 1.0}, x=x)
    with pytest.raises(TypeError, match="Leave the static arguments out"):
        compiled({"w": W, "b": 1.0}, 2, x=x)


def test_disable_jit_allows_python_control_flow():
    f = jit(lambda x: x if x > 0 else -x)
    with pb.disable_jit():
        assert f(jnp.float32(-2)) == 2
        with pb.disable_jit(False), pytest.raises(TypeError):
            f(jnp.float32(-2))


def test_ensure_compile_time_eval_folds_only_constants():
    @jit
    def f(x):
        with pb.ensure_compile_time_eval():
            size = int(jit(jnp.sum)(jnp.arange(3)))
            y = x * size
        return jnp.full(size, y)

    assert f(2).tolist() == [6, 6, 6]


def test_named_scopes_do_not_change_results():
    @pb.named_scope("decorated")
    def f(x):
        with pb.named_scope("block"):
            return pb.named_call(jnp.square, name="call")(x)

    assert pb.grad(jit(f))(3.0) == 6
