"""The examples in the source's docstrings."""

import doctest
import importlib
from pathlib import Path

import pytest

import pullback

SOURCE = Path(pullback.__file__).parent
MODULES = [
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]
NAMES = vars(pullback) | {"pullback": pullback, "pnp": pullback.numpy, "jnp": pullback.numpy}
"""The globals available to a doctest in addition to those of its module."""


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples_pass(name):
    module = importlib.import_module(name)
    failed, attempted = doctest.testmod(module, globs=NAMES | vars(module))
    example_count = Path(module.__file__).read_text("utf-8").count(">>> ")
    assert (failed, attempted) == (0, example_count)
