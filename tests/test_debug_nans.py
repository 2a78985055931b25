"""`debug_nans` reports the source line of the first NaN that reaches an output, and no other."""

import inspect
import subprocess
import sys
import threading

import numpy as np
import pytest

import pullback
import pullback.numpy as jnp
from pullback import grad, jit, lax, vmap
from pullback.core.tracing import EAGER

X = np.float32([4, -1, 9])
TRANSFORMS = {
    "eager": lambda f: lambda x: np.asarray(f(x)),
    "jit": jit,
    "nested jit": lambda f: jit(lambda x: jit(f)(x) * 2),
    "vmap": lambda f: lambda x: vmap(f)(jnp.stack([x, x])),
    "grad": lambda f: grad(lambda x: f(x).sum()),
    "jit of grad": lambda f: jit(grad(lambda x: f(x).sum())),
    "grad of jit": lambda f: grad(lambda x: jit(f)(x).sum()),
    "jacfwd": pullback.jacfwd,
    "checkpoint": lambda f: jit(pullback.checkpoint(f)),
    "scan": lambda f: jit(lambda x: lax.scan(lambda c, y: (c + 1, f(y) * c), 1.0, x[None])[1]),
    "while": lambda f: jit(
        lambda x: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + f(x)), (0, x))[1]
    ),
    "cond": lambda f: jit(lambda x: lax.cond(x[0] > 0, f, jnp.sin, x)),
}


def get_nan_error_message(f, *args):
    with pytest.raises(FloatingPointError) as exc_info, pullback.debug_nans(True):
        f(*args)
    return str(exc_info.value)


def get_marked_location(f):
    lines, first = inspect.getsourcelines(f)
    line = first + next(i for i, text in enumerate(lines) if "# here" in text)
    return f"test_debug_nans.py:{line},"


def produce_two_nans(x):
    discarded = jnp.where(x > 0, jnp.sqrt(x), 1.0)
    propagated = jnp.log(x)  # here
    return jnp.exp(jnp.tanh(discarded * propagated))[::-1]


def guarded_sqrt(x):
    return jnp.where(x > 0, jnp.sqrt(x), 3 * x)


@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_reports_nan_that_reaches_output(transform_name):
    def f(x):
        return produce_two_nans(x) ** 2

    assert get_marked_location(produce_two_nans) in (
        message := get_nan_error_message(TRANSFORMS[transform_name](f), jnp.asarray(X))
    )
    assert "log(-1.0)" in message


@pytest.mark.parametrize("transform_name", TRANSFORMS)
def test_ignores_nan_discarded_by_where(transform_name):
    expected = np.asarray(TRANSFORMS[transform_name](guarded_sqrt)(jnp.asarray(X)))
    with pullback.debug_nans(True):
        np.testing.assert_array_equal(
            TRANSFORMS[transform_name](guarded_sqrt)(jnp.asarray(X)), expected
        )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_distinguishes_nan_sources_within_one_array(dtype):
    def f(x):
        early = jnp.sqrt(x)
        late = early * jnp.log(5 - x)  # here
        return jnp.where(x > 0, late, 0).astype(jnp.complex64).sum()

    assert get_marked_location(f) in get_nan_error_message(jit(f), jnp.asarray(X, dtype))


@pytest.mark.parametrize("compiled", [False, True])
def test_backward_pass_nan_reports_forward_line(compiled):
    def loss(x):
        def step(total, y):
            length = jnp.sqrt(y * y)  # here
            return total + length * y, None

        return lax.scan(step, 0.0, x)[0]

    message = get_nan_error_message(jit(grad(loss)) if compiled else grad(loss), jnp.arange(3.0))
    assert f"in the backward pass of {get_marked_location(loss)}" in message


def test_reports_nan_in_late_iteration_without_repeating_effects():
    def step(i, x):
        pullback.debug.callback(lambda i: iterations.append(int(i)), i)
        return jnp.log(x)  # here

    iterations = []
    assert get_marked_location(step) in get_nan_error_message(
        jit(lambda x: lax.fori_loop(0, 9, step, x)), 1e9
    )
    assert iterations == list(range(9))


def test_io_callback_with_used_result_runs_once():
    def f(x):
        y = pullback.experimental.io_callback(lambda x: calls.append(1) or -x, x, x)
        return jnp.sqrt(y)  # here

    calls = []
    assert get_marked_location(f) in get_nan_error_message(jit(f), jnp.ones(2))
    assert calls == [1]


def test_identical_graphs_report_distinct_source_lines():
    def first(x):
        return jnp.arcsin(x)  # here

    def second(x):
        return jnp.arcsin(x)  # here

    for f in first, second:
        assert get_marked_location(f) in get_nan_error_message(jit(f), X)


def test_input_nans_are_reported_only_if_propagated():
    data = np.float32([1, np.nan, 3])
    with pullback.debug_nans(True):
        assert jit(jnp.nanmean)(data) == jnp.nanmean(data) == 2
    assert "in the data" in get_nan_error_message(jit(jnp.mean), data)


def test_unread_eager_nan_is_reported_on_context_exit():
    assert "0.0, 0.0" in get_nan_error_message(lambda: jnp.zeros(2) / 0)


def test_debug_nans_is_thread_local_and_restores_state():
    f, seen = jit(jnp.log), []
    assert np.isnan(f(jnp.asarray(-1.0)))
    with pullback.debug_nans(True):
        (other := threading.Thread(target=lambda: seen.append(float(f(-1.0))))).start()
        other.join()
    assert np.isnan(seen[0])
    assert "log(-1.0)" in get_nan_error_message(f, jnp.asarray(-1.0))
    assert "process" not in vars(EAGER)


@pytest.mark.parametrize("name", ["debug_nans", "jax_debug_nans"])
def test_config_toggles_debug_nans(name):
    pullback.config.update(name, True)
    try:
        with pytest.raises(FloatingPointError):
            print(jnp.log(-1.0))
    finally:
        pullback.config.update(name, False)
    assert np.isnan(jnp.log(-1.0))


def test_cli_flag_enables_debug_nans(tmp_path):
    (script := tmp_path / "train.py").write_text("import jax\ny = jax.numpy.log(-1.0)\nprint(y)\n")
    command = [sys.executable, "-m", "pullback", "run", "--debug-nans", str(script)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert "FloatingPointError" in process.stderr
    assert "train.py:2, in <module>" in process.stderr
