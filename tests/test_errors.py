"""Error messages, source locations and traceback filtering."""

import inspect
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import pullback as pb
import pullback.numpy as jnp
from pullback import grad, jit, lax, vmap
from pullback.extend.core import Primitive

V, M, KEY = jnp.ones(3), jnp.ones((2, 3)), pb.random.key(0)


def get_error_text(error_type, f, *args):
    """Return the message and notes of the `error_type` that `f(*args)` raises."""
    with pytest.raises(error_type) as exc_info:
        f(*args)
    return "\n".join([str(exc_info.value), *getattr(exc_info.value, "__notes__", [])])


def get_marked_location(f):
    """Return the location of the line of `f` marked `# here`, or of its first line."""
    lines, first = inspect.getsourcelines(f)
    marked = next((i for i, text in enumerate(lines) if "# here" in text), 0)
    return f"test_errors.py:{first + marked},"


# fmt: off
ERROR_CASES = [
    (TypeError, ["integer for `shape`", "1.5", "//"], lambda: jnp.zeros((3 / 2, 2))),
    (TypeError, ["integer for `axis`", "'rows'"], lambda: jnp.cumsum(M, axis="rows")),
    (TypeError, ["integer for `num`", "10.0"], lambda: jnp.linspace(0, 1, 1e1)),
    (TypeError, ["3 is not a dtype", "zeros((2, 3))"], lambda: jnp.zeros(2, 3)),
    (ValueError, ["axis 2", "0 to 1"], lambda: M.sum(2)),
    (ValueError, ["repeated"], lambda: M.sum((0, -2))),
    (ValueError, ["f32[2,3]", "f32[2]", "x[..., None]"], lambda: M + V[:2]),
    (TypeError, ["f32[2,3]", ".T"], lambda: M @ M),
    (ValueError, ["(factor, lower)", "got 3"], lambda: pb.scipy.linalg.cho_solve((M, M, True), V)),
    (ValueError, ["booleans as `where`", "!= 0"], lambda: pb.nn.softmax(V, where=V)),
    (TypeError, ["real numbers", "c64"], lambda: pb.random.uniform(KEY, minval=V * 1j)),
    (TypeError, ["real numbers"], lambda: pb.scipy.stats.expon.cdf(1j)),
    (TypeError, ["needs numbers", "astype(int)"], lambda: pb.ops.segment_sum(V > 0, jnp.arange(3))),
    (TypeError, ["complex operator"], lambda: pb.scipy.sparse.linalg.cg(jnp.eye(3) * 1j, V)),
    (ValueError, ["frombuffer", "smaller"], lambda: jnp.frombuffer(b"1234", "f4", 2)),
    (ValueError, ["f32[3]", "[]"], lambda: jit(lambda x: jnp.piecewise(x, [V > 0], [1]))(1.0)),
    (ValueError, ["f32[3]", ".mean()"], lambda: V.item()),
    (TypeError, ["'.2f'", "f32[3]"], lambda: f"{V:.2f}"),
    (ValueError, ["step", "zero"], lambda: V[::0]),
    (TypeError, [".set(y)"], lambda: V.at.__setitem__(0, 1)),
    (TypeError, ["complex", "jnp.real"], lambda: float(jnp.asarray(1j))),
    (NotImplementedError, ["not linear"], lambda: pb.linear_transpose(lambda x: x * x, V)(V)),
    (NotImplementedError, ["not linear"], lambda: pb.linear_transpose(lambda x: x.clip(0), V)(V)),
    (ValueError, ["axis_size", "-1"], lambda: vmap(jnp.sin, None, axis_size=-1)),
    (TypeError, ["static_argnums"], lambda: jit(jnp.sin, static_argnames=0)),
    (ValueError, ["checkpoint(<lambda>)"], lambda: pb.checkpoint(lambda x: x, static_argnums=1)),
    (ValueError, ["make_jaxpr(<lambda>)"], lambda: pb.make_jaxpr(lambda x: x, static_argnums=1)),
    (ValueError, ["positive length"], lambda: jnp.fft.fft(V, 0)),
    (TypeError, ["empty axis"], lambda: lax.index_take(V[:0], [jnp.arange(2)], [0])),
    (TypeError, ["no pixels"], lambda: pb.image.resize(V[:0], (2,), "nearest")),
    (ValueError, ["float or complex", "int32"], lambda: jnp.cov(M, dtype=int)),
    (TypeError, ["scalar", "[3]", "jacobian"], lambda: grad(jnp.sin)(V)),
    (TypeError, ["`x`", "int32", "2.0"], lambda: grad(lambda x: x * 1.0)(2)),
    (TypeError, ["jacrev(sin)", "pair"], lambda: pb.jacrev(jnp.sin, has_aux=True)(V)),
    (TypeError, ["jacfwd(sin)", "give numpy"], lambda: pb.jacfwd(np.sin)(V)),
    (TypeError, ["grad(f)(x), not"], lambda: grad(V.sum())),
    (ValueError, ["2 and 3", "in_axes=(0, None)"], lambda: vmap(lambda a, b: a)(M, V)),
    (TypeError, ["`n`", "static_argnames"], lambda: jit(lambda n: jnp.zeros(n))(3)),
    (TypeError, ["`x`", "jnp.where", "lax.cond"], lambda: jit(lambda x: x if x > 0 else 0)(1.0)),
    (ValueError, ["`sizes`", "tuple"], lambda: jit(lambda sizes: 0, static_argnums=0)([1])),
]
# fmt: on


@pytest.mark.parametrize(
    ("error_type", "fragments", "invalid_call"), ERROR_CASES, ids=lambda x: str(x)[:24]
)
def test_error_reports_source_line_operands_and_fix(error_type, fragments, invalid_call):
    message = get_error_text(error_type, invalid_call)
    assert [
        fragment
        for fragment in [get_marked_location(invalid_call), *fragments]
        if fragment not in message
    ] == []
    assert message.count("\n") < 12


def test_errors_can_be_pickled():
    with pytest.raises(IndexError) as exc_info:
        jit(lambda i: V[i])(7)
    assert str(pickle.loads(pickle.dumps(exc_info.value))) == str(exc_info.value)


def test_each_vmap_adds_note_with_mapped_axis():
    f = vmap(vmap(lambda pixels: pixels.sum(axis=1)), 1)
    message = get_error_text(ValueError, f, jnp.ones((2, 8, 3)))
    assert "hides axis 0 of `pixels` f32[2,3]" in message
    assert "hides axis 1 of `pixels` f32[2,8,3]" in message


def test_user_exception_keeps_message_and_gains_note():
    def f(rows):
        raise KeyError(rows.shape)

    with pytest.raises(KeyError) as exc_info:
        vmap(f)(M)
    assert exc_info.value.args == ((3,),)
    assert "vmap(f) hides axis 0 of `rows` f32[2,3]" in exc_info.value.__notes__[0]


@pytest.mark.parametrize("wrap", [lambda f: f, jit, lambda f: lambda x: lax.map(f, x[None])[0]])
def test_backward_rule_failure_reports_forward_line(wrap):
    failing_vjp = pb.custom_vjp(lambda x: x)
    failing_vjp.defvjp(lambda x: (x, None), lambda _, ct: 1 / 0)

    def loss(x):
        y = failing_vjp(x)  # here
        return y * 2

    message = get_error_text(ZeroDivisionError, grad(wrap(loss)), 1.0)
    assert message.count(f"in the backward pass of {get_marked_location(loss)}") == 1


def make_failing_primitive():
    p = Primitive("failing")
    p.def_impl(lambda x: [][0])
    p.def_abstract_eval(lambda x: x)
    return p.bind


def failing_callback(i):
    raise OSError("no disk")


FAILURES = {
    "index": (IndexError, lambda i: V[i]),
    "slice": (IndexError, lambda i: lax.dynamic_slice(V, (i,), (2,))),
    "power": (ValueError, lambda i: 2**-i),
    "callback": (RuntimeError, lambda i: pb.pure_callback(failing_callback, i, i)),
    "primitive": (IndexError, make_failing_primitive()),
}


@pytest.mark.parametrize("name", FAILURES)
@pytest.mark.parametrize("mode", ["jit", "loop", "branch"])
def test_identical_graphs_report_distinct_source_lines(name, mode):
    error_type, fail = FAILURES[name]
    text = inspect.getsource(fail).partition("lambda i:")[2].strip()[:-2] or "fail(i)"
    for line in 10, 20:
        f = eval(
            compile("\n" * (line - 1) + f"lambda i: {text}", "own.py", "eval"), globals() | locals()
        )
        run = {
            "jit": jit(f),
            "branch": lambda i, f=f: lax.cond(i > 0, f, f, i),
            "loop": lambda i, f=f: lax.map(f, i[None]),
        }
        assert f"own.py:{line}," in get_error_text(error_type, run[mode], jnp.asarray(7))


def test_eager_check_reports_current_call_site():
    first = lambda: 2 ** jnp.array([-1, 1])
    second = lambda: 2 ** jnp.array([-1, 1])
    for f in first, second:
        assert get_marked_location(f) in get_error_text(ValueError, f)


@pytest.mark.parametrize(
    "read",
    [
        lambda i: V[i],
        lambda i: V.at[i].add(1),
        lambda i: jnp.take_along_axis(V, i, 0),
        lambda i: lax.dynamic_slice(V, (i[0],), (1,)),
        vmap(lambda i: V[i]),
    ],
)
def test_index_error_shows_unnormalized_negative_index(read):
    for f in read, jit(read):
        assert "Index -8 " in get_error_text(IndexError, f, np.int32([-8, -1, 2]))


PROGRAM = """
import sys, threading
import {name} as pb
def loss(x):
    return x @ x
def train():
    pb.jit(pb.vmap(pb.grad(loss)))(pb.numpy.ones((4, 2, 3)))
{setup}
worker = threading.Thread(target=train); worker.start(); worker.join()
try:
    train()
except TypeError as cause:
    raise RuntimeError("training failed") from cause
"""


def run_failing_script(tmp_path, name, setup="", **environment):
    (script := tmp_path / "train.py").write_text(PROGRAM.format(name=name, setup=setup))
    command = [sys.executable, *["-m", "pullback", "run"] * (name == "jax"), script]
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 1
    return process.stderr


INTERNAL_FRAME_PREFIX = f'File "{os.path.dirname(pb.__file__)}'


@pytest.mark.parametrize("name", ["pullback", "jax"])
def test_tracebacks_hide_internal_frames(tmp_path, name):
    text = run_failing_script(tmp_path, name)
    assert INTERNAL_FRAME_PREFIX not in text
    assert text.count('train.py", line 5, in loss') == 2  # In the thread, and as the cause.
    assert text.count("PULLBACK_TRACEBACK_FILTERING=off") == 2


def test_traceback_filtering_can_be_disabled(tmp_path):
    assert INTERNAL_FRAME_PREFIX in run_failing_script(
        tmp_path, "pullback", PULLBACK_TRACEBACK_FILTERING="off"
    )
    assert INTERNAL_FRAME_PREFIX in run_failing_script(
        tmp_path, "jax", "pb.config.update('jax_traceback_filtering', 'off')"
    )
