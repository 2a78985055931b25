"""A random generator that advances its own state, like NumPy's `Generator`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback import random
from pullback.core.array import Array, ArrayLike
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error
from pullback.core.tracing import EAGER, tracing
from pullback.core.types import Shape, as_shape
from pullback.transforms.refs import Ref, new_ref
from pullback.tree_util import register_dataclass

__all__ = ["StatefulPRNG", "stateful_rng"]

Size = int | Sequence[int] | None


@register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class StatefulPRNG:
    """A key, and a ref that counts the keys derived from it. `stateful_rng` creates one.

    A `size` of None means the common shape of the distribution's parameters.
    """

    _base_key: Array
    _counter: Ref

    def key(self, shape: int | Sequence[int] = ()) -> Array:
        """Return new independent keys of `shape`, and advance the state."""
        if self._base_key.ndim:
            message = f"This StatefulPRNG is a batch of shape {self._base_key.shape}."
            raise make_error(ValueError, message, fix="Map over it with vmap, or use spawn.")
        key, shape = random.fold_in(self._base_key, self._counter[...]), as_shape(shape)
        self._counter.addupdate(1)
        return random.split(key, shape) if shape else key

    def random(self, size: Size = None, dtype: DTypeLike = float) -> Array:
        """Sample uniformly in [0, 1)."""
        return random.uniform(self.key(), _resolve_size(size), dtype)

    def uniform(
        self, low: ArrayLike = 0, high: ArrayLike = 1, size: Size = None, *,
        dtype: DTypeLike = float,
    ) -> Array:  # fmt: skip
        """Sample uniformly in [`low`, `high`)."""
        return random.uniform(self.key(), _resolve_size(size, low, high), dtype, low, high)

    def normal(
        self, loc: ArrayLike = 0, scale: ArrayLike = 1, size: Size = None, *,
        dtype: DTypeLike = float,
    ) -> Array:  # fmt: skip
        """Sample normal numbers of mean `loc` and standard deviation `scale`."""
        samples = random.normal(self.key(), _resolve_size(size, loc, scale), dtype)
        return samples * jnp.asarray(scale, samples.dtype) + jnp.asarray(loc, samples.dtype)

    def integers(
        self, low: ArrayLike, high: ArrayLike | None = None, size: Size = None, *,
        dtype: DTypeLike = int,
    ) -> Array:  # fmt: skip
        """Sample integers in [`low`, `high`), or in [0, `low`) if `high` is None."""
        low, high = (0, low) if high is None else (low, high)
        return random.randint(self.key(), _resolve_size(size, low, high), low, high, dtype)

    def split(self, num: int | Sequence[int]) -> "StatefulPRNG":
        """Return a batch of independent generators of shape `num`, for `vmap`."""
        return _make_generator(self.key(num))

    def spawn(self, n_children: int) -> list["StatefulPRNG"]:
        """Return `n_children` independent generators."""
        return list(map(_make_generator, self.key(n_children)))


def _make_generator(keys: Array) -> StatefulPRNG:
    return StatefulPRNG(keys, new_ref(jnp.zeros(keys.shape, int)))


def _resolve_size(size: Size, *parameters: ArrayLike) -> Shape:
    return jnp.broadcast_shapes(*map(jnp.shape, parameters)) if size is None else as_shape(size)


def stateful_rng(seed: ArrayLike | None = None, *, impl: Any = None) -> StatefulPRNG:
    """Return a generator whose state advances at each sample, under `jit` too.

    If `seed` is None, it comes from the operating system's entropy.
    """
    if seed is None:
        if tracing.trace is not EAGER:
            message = f"stateful_rng needs a seed inside {tracing.trace.description}."
            raise make_error(TypeError, message, fix="Pass one, or create the generator outside.")
        seed = int(np.random.default_rng().integers(2**63))
    return _make_generator(random.key(seed, impl=impl))
