"""Host callbacks run once per value, in program order, and only on executed paths."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pullback as pb
import pullback.numpy as jnp
from pullback import debug, grad, jit, lax, pure_callback, vmap
from pullback.errors import JaxRuntimeError
from pullback.experimental import io_callback

XS = np.float32([1.0, -2.0, 3.0])
SCALAR = pb.ShapeDtypeStruct((), np.float32)


@pytest.mark.parametrize("wrap", [lambda f: f, jit])
def test_pure_callback_supports_pytrees(wrap):
    def host_fn(pair, *, scale):
        return {"sum": np.asarray(pair[0], np.float64) + pair[1].item(), "big": jnp.abs(scale) > 1}

    shapes = {"sum": XS, "big": pb.ShapeDtypeStruct((), bool)}
    cast_host_fn = lambda *a, **k: pb.tree.map(
        lambda y, t: y.astype(t.dtype), host_fn(*a, **k), shapes
    )
    actual = wrap(lambda x: pure_callback(cast_host_fn, shapes, (x, x[0]), scale=2.0))(XS)
    assert_array_equal(actual["sum"], XS + 1, strict=True)
    assert actual["big"]


def test_dce_removes_pure_callback_but_not_io_callback():
    seen = []

    @jit
    def f(x):
        pure_callback(lambda x: seen.append("pure") or x, x, x)
        io_callback(lambda x: seen.append("io") or x, x, x)
        io_callback(lambda: seen.append("bare"), None)
        return x

    f(XS), f(XS)
    pb.effects_barrier()
    assert seen == ["io", "bare"] * 2


def test_callback_may_retain_arguments():
    retained = []

    def step(x, _):
        debug.callback(retained.append, x * 2)
        return x + 1, None

    jit(lambda x: lax.scan(step, x, length=3))(XS)
    assert_array_equal(retained, [2 * XS, 2 * XS + 2, 2 * XS + 4])


@pytest.mark.parametrize(
    ("method", "shapes"),
    [
        ("sequential", [((), ())] * 3),
        ("expand_dims", [((3,), (1,))]),
        ("broadcast_all", [((3,), (3,))]),
        ("legacy_vectorized", [((3,), ())]),
    ],
)
def test_vmap_methods(method, shapes):
    seen = []
    host_fn = lambda a, b: seen.append((a.shape, b.shape)) or np.add(a, b)
    f = lambda a, b: pure_callback(host_fn, SCALAR, a, b, vmap_method=method)
    assert_array_equal(jit(vmap(f, (0, None)))(XS, 10.0), XS + 10)
    assert seen == shapes
    if method != "legacy_vectorized":  # It does not identify the batch axes.
        assert_array_equal(vmap(vmap(f, (0, None)), (None, 0))(XS, XS), XS + XS[:, None])


@pytest.mark.parametrize("method", ["sequential", "broadcast_all"])
def test_pure_callback_skips_inactive_batch_elements(method):
    def checked_sqrt(x):
        assert np.all(np.asarray(x) > 0)
        return np.sqrt(x)

    root = lambda x: pure_callback(checked_sqrt, SCALAR, x, vmap_method=method)
    f = vmap(lambda x: lax.cond(x > 0, root, lambda x: x, x))
    assert_allclose(f(XS), [1, -2, 3**0.5])
    assert_allclose(jit(vmap(f))(np.stack([XS, -abs(XS)])), [[1, -2, 3**0.5], -abs(XS)])


def test_custom_jvp_differentiates_pure_callback():
    call_on_host = lambda f, x: pure_callback(f, x, x, vmap_method="expand_dims")
    sin = pb.custom_jvp(lambda x: call_on_host(np.sin, x))
    sin.defjvps(lambda dx, y, x: call_on_host(np.cos, x) * dx)
    assert_allclose(jit(vmap(grad(sin)))(XS), np.cos(XS), rtol=1e-6)


def test_callback_errors():
    with pytest.raises(
        JaxRuntimeError, match=r"raised ZeroDivisionError: (.|\n)*test_callbacks.py"
    ):
        jit(lambda x: pure_callback(lambda x: 1 / 0, x, x))(XS)
    with pytest.raises(JaxRuntimeError, match=r"declared +float32\[3\]\n +returned +float32\[2\]"):
        jit(lambda x: pure_callback(lambda x: x[:2], x, x))(XS)
    with pytest.raises(JaxRuntimeError, match=r"returned +int32\[3\]"):
        pure_callback(lambda x: x.astype(np.int32), XS, XS)
    with pytest.raises(ValueError, match="custom_jvp"):
        grad(lambda x: pure_callback(np.sin, x, x))(1.0)
    with pytest.raises(NotImplementedError, match="vmap_method='sequential'"):
        vmap(lambda x: pure_callback(np.sin, x, x))(XS)
    with pytest.raises(ValueError, match="ShapeDtypeStruct"):
        pure_callback(np.sin, (3,), XS)


@pytest.mark.parametrize(
    ("transform", "lines"),
    [
        (lambda f: f(2.0), ["x 2.00 y"]),
        (lambda f: jit(f)(2.0), ["x 2.00 y"]),
        (lambda f: grad(f)(2.0), ["x 2.00 y"]),
        (lambda f: grad(grad(jit(f)))(2.0), ["x 2.00 y"]),
        (lambda f: jit(vmap(f))(XS), ["x 1.00 y", "x -2.00 y", "x 3.00 y"]),
        (lambda f: grad(lambda x: lax.map(f, x).sum())(XS[:2]), ["x 1.00 y", "x -2.00 y"]),
        (lambda f: vmap(lambda x: lax.cond(x < 0, f, abs, x))(XS), ["x -2.00 y"]),
    ],
)
def test_debug_print_prints_once(transform, lines, capsys):
    def f(x):
        debug.print("x {:.2f} {label}", x, label="y", ordered=True)
        return x**3

    transform(f)
    assert capsys.readouterr().out.splitlines() == lines


def test_debug_print_in_custom_vjp_backward(capsys):
    f = pb.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, ct: debug.print("{}", ct) or (ct,))
    grad(jit(lambda x: 3 * f(x)))(1.0)
    assert capsys.readouterr().out == "3.0\n"


def test_debug_print_validates_format_at_trace_time():
    with pytest.raises(ValueError, match="f-string"):
        pb.eval_shape(lambda x: debug.print("no field", x), 1.0)
    with pytest.raises(TypeError, match="format string"):
        debug.print(XS)


def test_debug_log_and_breakpoint(caplog, monkeypatch):
    seen = []
    monkeypatch.setattr("code.interact", lambda banner, local, exitmsg: seen.append(local))

    @jit
    def f(x):
        debug.log("x is {}", x)
        debug.breakpoint()

    with caplog.at_level(logging.INFO, "pullback"):
        f(2.0)
    assert (caplog.messages, seen) == (["x is 2.0"], [{"x": 2}])
