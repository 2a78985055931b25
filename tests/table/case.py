"""A test case of the public function table: one call, and the oracle for its result."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Case:
    """The call `pullback.<name>(*args, **kwargs)`.

    NumPy arrays anywhere in the arguments are traced; everything else is a constant. The test
    checks the result's shapes and dtypes against JAX, its values against `oracle`, `jit` against
    eager, `vmap` against a loop, and two orders of derivatives against finite differences.
    """

    name: str
    args: tuple
    kwargs: dict = field(default_factory=dict)
    oracle: Callable | str | None = None
    """A function of the same arguments, or "jax". By default NumPy's or SciPy's function of the
    same name if there is one, since those are quick, and otherwise JAX's."""
    through: Callable | None = None
    """`(function, *args, **kwargs) -> result`, where the plain result is not unique or is not an
    array. It is applied alike to our function and to the oracles."""
    tolerance: float = 2e-5
    """Relative to the result's largest element, for 32-bit floats. Say why if it is raised."""
    traceable: bool = True
    """False if the result's shape depends on values."""
    smooth: bool = True
    """False where finite differences are invalid: at a discontinuity, a kink, a NaN or an
    infinity.
    """
    like_jax: bool = True
    """False where the result's shape or dtype intentionally differs from JAX's."""


def case(name, *args, oracle=None, through=None, tolerance=2e-5, traceable=True, smooth=True,
        like_jax=True, **kwargs):  # fmt: skip
    """Return a `Case`. `kwargs` are passed to the function under test."""
    return Case(name, args, kwargs, oracle, through, tolerance, traceable, smooth, like_jax)


def _make_rng(*seed_parts):
    return np.random.default_rng(zlib.crc32(repr(seed_parts).encode()))


def floats(*shape, low=-2.0, high=2.0, dtype=np.float32, seed=0):
    """Return deterministic uniform samples. For a complex `dtype`, both parts are in the range."""
    draw = _make_rng(shape, low, high, seed).uniform
    values = draw(low, high, shape)
    if np.issubdtype(dtype, np.complexfloating):
        values = values + 1j * draw(low, high, shape)
    return np.asarray(values, dtype)


def integers(*shape, low=-9, high=10, dtype=np.int32, seed=0):
    return np.asarray(_make_rng(shape, low, high, seed).integers(low, high, shape), dtype)


def booleans(*shape, seed=0):
    return np.asarray(integers(*shape, low=0, high=2, seed=seed), bool)


SPECIAL = np.float32([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-30, 1e30, np.inf, -np.inf, np.nan])
