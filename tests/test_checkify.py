"""Compare `experimental.checkify` with JAX's, and check the messages of its errors."""

import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.experimental import checkify as jax_checkify

import pullback as pb
import pullback.numpy as jnp
from pullback.experimental import checkify

X = np.array([1.0, 2.0, 3.0], np.float32)


def define_functions(lib, checks):
    """Return functions of a float scalar. A check that fails starts its message with a label."""
    lax, xp = lib.lax, lib.numpy

    def log(x, label="log"):
        checks.check(x > 0, label + " {} {y};", x, y=x + 1)
        return xp.log(x)

    def scan(x):
        return lax.scan(lambda c, d: (c - d, log(c)), x, xp.asarray(X))[1].sum()

    def while_loop(x):
        condition = lambda c: log(c[0] + 1, "condition") + c[1] < 3
        return lax.while_loop(condition, lambda c: (c[0] - 1, c[1] + 1 + 0 * log(c[0])), (x, 0.0))

    def cond(x):
        return lax.cond(x < 1, lambda x: log(x, "true"), lambda x: log(4 - x, "false"), x)

    custom = lib.custom_jvp(lambda x: log(x))
    custom.defjvp(lambda xs, dxs: (custom(*xs), 7 * dxs[0]))

    def rethrow(x):
        error, y = lib.jit(checks.checkify(log))(x)
        checks.check_error(error)
        return y

    return SimpleNamespace(
        log=log,
        sequence=lambda x: log(x, "first") + log(x - 1, "second"),
        jit=lib.jit(log),
        grad=lib.grad(scan),
        vmap=lambda x: lib.vmap(log)(xp.stack([x * x, x - 1, x * x])),
        scan=scan,
        while_loop=while_loop,
        cond=cond,
        checkpoint=lib.checkpoint(log),
        custom=custom,
        rethrow=rethrow,
        debug=lambda x: checks.debug_check(x > 0, "debug;"),
    )


ACTUAL, EXPECTED = define_functions(pb, checkify), define_functions(jax, jax_checkify)


def get_label(error):
    return error.get() and error.get().partition(";")[0]


@pytest.mark.parametrize("name", vars(ACTUAL))
def test_user_checks_match_jax(name):
    actual = pb.jit(checkify.checkify(getattr(ACTUAL, name)))
    expected = jax.jit(jax_checkify.checkify(getattr(EXPECTED, name)))
    for x in np.float32([-0.5, 0.5, 2.5, 3.5, 9.0]):
        (error, y), (expected_error, expected_y) = actual(x), expected(x)
        assert get_label(error) == get_label(expected_error)
        if error.get() is None and y is not None:
            np.testing.assert_allclose(y, expected_y, rtol=1e-5)


@pytest.mark.parametrize("name", ["log", "scan", "cond", "checkpoint"])
@pytest.mark.parametrize("x", [-0.5, 3.5])
def test_grad_of_checkify_matches_jax(name, x):
    def differentiate(lib, checks, f):
        return lib.grad(lambda x: checks.checkify(f)(x)[::-1], has_aux=True)(np.float32(x))

    gradient, error = differentiate(pb, checkify, getattr(ACTUAL, name))
    expected, expected_error = differentiate(jax, jax_checkify, getattr(EXPECTED, name))
    assert get_label(error) == get_label(expected_error)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5)


def test_grad_of_checkify_uses_custom_rule_and_returns_its_failure():
    checked = checkify.checkify(ACTUAL.custom)
    gradient, error = pb.grad(lambda x: checked(x)[::-1], has_aux=True)(-0.5)
    assert gradient == 7 and get_label(error) == "log -0.5 0.5"


def test_vmap_reports_only_checks_that_each_element_reaches():
    xs = jnp.array([0.5, -1.0, 2.0, 5.0])
    error, _ = pb.vmap(checkify.checkify(ACTUAL.cond))(xs)
    assert [line for line in error.get().splitlines() if line.startswith("Batch")] == [
        "Batch element 1: true -1.0 0.0;",
        "Batch element 3: false -1.0 0.0;",
    ]
    assert checkify.checkify(pb.vmap(ACTUAL.cond))(jnp.array([0.5, 2.0]))[0].get() is None
    assert get_label(checkify.checkify(error.throw)()[0]) == "true -1.0 0.0"


@pytest.mark.parametrize(
    ("f", "category", "valid", "invalid", "message"),
    [
        (jnp.log, checkify.nan_checks, 1.0, -1.0, "log contains nan"),
        (lambda x: 1 / x, checkify.div_checks, 1.0, 0.0, "division by zero"),
        (lambda x: 1 // x, checkify.div_checks, 1, 0, "division by zero"),
        (lambda i: jnp.asarray(X)[i], checkify.index_checks, -3, 5, "Index 5 is out"),
        (lambda i: jnp.asarray(X).at[i].set(0), checkify.index_checks, 2, 3, "Index 3 is out"),
        (lambda i: jnp.take(X, i, mode="fill"), checkify.index_checks, 2, 3, "Index 3 is out"),
        (lambda i: pb.lax.dynamic_slice(X, [i], [2]), checkify.index_checks, 1, 2, "at index 2"),
    ],
)
def test_automatic_checks(f, category, valid, invalid, message):
    checked = pb.jit(checkify.checkify(lambda x: pb.lax.map(f, x), category))
    assert checked(jnp.array([valid, valid]))[0].get() is None
    with pytest.raises(checkify.JaxRuntimeError, match=message):
        checked(jnp.array([invalid, valid]))[0].throw()


def test_index_checks_report_python_integers():
    error, y = checkify.checkify(lambda x: x[-7], checkify.index_checks)(jnp.asarray(X))
    assert error.get().startswith("Index -7 is out of bounds") and y == X[0]


@pytest.mark.parametrize("f", [jnp.sinc, jnp.sort, pb.nn.softplus, pb.nn.log_softmax])
def test_library_functions_pass_automatic_checks(f):
    checked = checkify.checkify(pb.value_and_grad(lambda x: f(x).sum()), checkify.all_checks)
    assert checked(jnp.array([-2.0, 0.0, 3.0]))[0].get() is None


def test_disabled_checks_are_ignored():
    assert checkify.checkify(ACTUAL.log, checkify.div_checks)(jnp.array(-1.0))[0].get() is None


@pytest.mark.parametrize("transform", [lambda f: f, pb.jit, pb.grad])
def test_only_check_raises_outside_checkify(transform):
    transform(ACTUAL.log)(1.0)
    transform(lambda x: ACTUAL.debug(x) or x)(-1.0)
    with pytest.raises(checkify.JaxRuntimeError, match=r"log -1\.0 0\.0"):
        transform(ACTUAL.log)(-1.0)


def test_check_rejects_invalid_arguments():
    with pytest.raises(TypeError, match="boolean scalar"):
        checkify.check(X > 0, "")
    with pytest.raises(TypeError, match="fmt_args"):
        checkify.check(True, "{}", "text")


JAX_DIALECT_SCRIPT = """
import chex, jax, jax.numpy as jnp, pytest
from jax.experimental import checkify

x = jnp.arange(3.0)
for f in (lambda i: x[i], lambda i: x.at[i].add(1), lambda i: jax.lax.dynamic_slice(x, [i], [1])):
    checked = checkify.checkify(jax.jit(f), checkify.all_checks)
    assert checked(2)[0].get() is None
    unchecked = f(5)
    error, y = checked(5)
    assert "ndex 5 is out of bounds" in error.get() and (y == unchecked).all()

@chex.chexify
@jax.jit
def double(x):
    chex.assert_tree_all_finite({"x": x})
    return 2 * x

assert double(x)[2] == 4
double.wait_checks()
with pytest.raises(AssertionError, match="non-finite"):
    double(x / 0)
    double.wait_checks()
"""


def test_jax_dialect_and_chexify():
    subprocess.run([sys.executable, "-m", "pullback", "run", "-c", JAX_DIALECT_SCRIPT], check=True)
