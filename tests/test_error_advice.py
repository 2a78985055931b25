"""Errors suggest a fix that fits the mistake, and name no internal class."""

import collections.abc
import copy
import json
import math
import operator
import pickle
import re

import numpy as np
import pytest

import pullback as pb
import pullback.numpy as jnp
from pullback import grad, jit, lax, vmap

MATRIX = jnp.ones((4, 6))
CONTEXTS = {
    "eager": lambda f: f(MATRIX),
    "jit": lambda f: jit(f)(MATRIX),
    "vmap": lambda f: vmap(f)(MATRIX),
    "jvp": lambda f: pb.jvp(f, (MATRIX,), (MATRIX,)),
}


def get_message(error_type, f, *args):
    """Return the text of the error with its notes, but without the quoted source line."""
    with pytest.raises(error_type) as caught:
        f(*args)
    lines = [*str(caught.value).splitlines(), *getattr(caught.value, "__notes__", ())]
    return "\n".join(line for line in lines if "test_error_advice.py" not in line)


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x.unknown, lambda x: x(), lambda x: x + None, lambda x: x < None,
        lambda x: {x: 1}, lambda x: f"{x:.2f}", lambda x: setattr(x, "dtype", int),
        lambda x: setattr(x, "unknown", 1), next, json.dumps, grad,
    ],
)  # fmt: skip
def test_messages_name_no_internal_class(context, misuse):
    message = get_message((TypeError, AttributeError), CONTEXTS[context], misuse)
    assert not re.search(r"Concrete|\wTracer", message)


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize(
    ("error_type", "misuse", "fix"),
    [
        (AttributeError, lambda x: x.backward(), "grad(loss)"),
        (AttributeError, lambda x: x.detach(), "stop_gradient"),
        (AttributeError, lambda x: x.dim(), "x.ndim"),
        (AttributeError, lambda x: setattr(x, "requires_grad", True), "grad(loss)"),
        (AttributeError, lambda x: setattr(x, "shape", (2, 3)), "x.reshape((2, 3))"),
        (TypeError, lambda x: x.view(2, 12), "x.reshape(2, 12)"),
        (TypeError, lambda x: x.view(2, 3, -1), "x.reshape(2, 3, -1)"),
        (TypeError, lambda x: x.sum(dim=0), "`axis`"),
        (TypeError, lambda x: x.at(0), "x.at[i]"),
        (TypeError, lambda x: operator.delitem(x, 0), "jnp.delete"),
        (TypeError, lambda x: jnp.stack(x, x), "stack([a, b])"),
    ],
)
def test_pytorch_and_numpy_idioms_get_their_equivalent(context, error_type, misuse, fix):
    assert fix in get_message(error_type, CONTEXTS[context], misuse)


def test_missing_attributes_stay_missing():
    for name in "backward", "numpy", "detach":
        assert not hasattr(MATRIX, name) and not hasattr(pb.Array, name)
        assert name not in dir(MATRIX)
    assert "reshape" in dir(MATRIX)
    assert not callable(MATRIX) and not isinstance(MATRIX, collections.abc.Hashable)
    for duplicate in pickle.loads(pickle.dumps(MATRIX)), copy.deepcopy(MATRIX):
        np.testing.assert_array_equal(duplicate, MATRIX)


@pytest.mark.parametrize(
    ("shape", "requested", "expected"),
    [
        ((32, 8, 8, 16), (32, 784), "[32,1024] fits"),
        ((32, 8, 8, 16), (-1, 784), "[-1,1024] fits"),
        ((32, 8, 8, 16), (60, -1), "[32,-1] fits"),
        ((4, 6), (4, 2, 2), "[4,2,3] or [4,3,2] or [6,2,2] fits"),
        ((4, 6), (5, 5), "multiply to 25"),
        ((4, 6), (0, 5), "multiply to 0"),
        ((4, 6), (-1, -1), "One size may be -1"),
    ],
)
def test_reshape_suggests_size_that_fits(shape, requested, expected):
    assert expected in get_message(TypeError, jnp.reshape, jnp.ones(shape), requested)


@pytest.mark.parametrize(
    ("cotangent_count", "expected"), [(1, "`b`, `scale`"), (2, "for `scale`."), (4, "only")]
)
def test_custom_rule_names_arguments_without_cotangent(cotangent_count, expected):
    f = pb.custom_vjp(lambda a, b, scale: a * b * scale)
    f.defvjp(lambda *args: (f(*args), None), lambda _, ct: (ct,) * cotangent_count)
    assert expected in get_message(TypeError, grad(f), 1.0, 2.0, 3.0)


def identity(values):
    return values


@pytest.mark.parametrize(
    ("call", "expected", "unexpected"),
    [
        (lambda: vmap(identity)(zip(MATRIX, MATRIX)), "tuple", "register"),
        (lambda: jit(identity)(row for row in MATRIX), "list(", "register"),
        (lambda: jit(identity)({"a": 1}.values()), "list(", "static_argnames"),
        (lambda: jit(identity)(range(1, 7, 2)), "jnp.arange(1, 7, 2)", "register"),
        (lambda: jit(identity)(np.dtype("int32")), "static_argnames", "register"),
        (lambda: vmap(identity)([[1.0, 2.0], [3.0, 4.0]]), "jnp.array(values)", "None"),
        (lambda: vmap(identity)([jnp.ones(3), jnp.ones(4)]), "pad them", "register"),
        (lambda: lax.scan(lambda c, x: (c, x), 0, [1, 2]), "jnp.array(xs)", "capture"),
        (lambda: vmap(identity, {"a": 0})({"a": MATRIX}), "in_axes=({'a': 0},)", "None"),
        (lambda: vmap(identity, (0, None))((MATRIX, 1)), "in_axes=((0, None),)", "keyword"),
        (lambda: vmap(jnp.arange)(jnp.arange(2)), "mask", "static_argnames"),
        (lambda: jit(jnp.zeros)(3), "static_argnames", "debug.print"),
        (lambda: jit(lambda x: bool(x.sum()))(MATRIX), "lax.cond", "static_argnames"),
        (lambda: vmap(lambda i: np.ones(4)[i])(jnp.arange(4)), "asarray(table)", "static"),
        (lambda: grad(lambda x: math.sin(x))(1.0), "`math`", "mask"),
        (lambda: jit(lambda x: f"{x:.2f}")(1.0), 'debug.print("{:.2f}"', "__format__"),
        (lambda: MATRIX.astype("real"), "jnp.float32", "tuple"),
    ],
)
def test_advice_fits_the_mistake(call, expected, unexpected):
    message = get_message((TypeError, ValueError), call)
    assert expected in message and unexpected not in message
