"""Control flow that is nested as deeply as Python can trace also compiles."""

import sys

import pytest

from pullback import jit, lax


@pytest.fixture(autouse=True)
def restore_recursion_limit():
    limit = sys.getrecursionlimit()
    yield
    sys.setrecursionlimit(limit)


def test_chain_of_100_conds_compiles():
    function = lambda x: x + 1
    for index in range(100):
        function = lambda x, rest=function, i=index: lax.cond(x > i, lambda x: x * i, rest, x)
    assert [jit(function)(x) for x in (0.0, 41.5)] == [1, 41.5 * 41]


def test_unbounded_recursion_raises():
    def recurse(x):
        return lax.cond(x > 0, recurse, lambda x: x, x)

    with pytest.raises(RecursionError):
        recurse(1.0)
