"""Sharding, ordering and optimization hints, for compatibility with JAX.

Only `shard_map` partitions work, effects run in program order, and the compiler preserves the
results of elementwise arithmetic. Most of these functions are therefore no-ops.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pullback.control.checkpoint import OptimizationBarrier
from pullback.core import dtypes, tree
from pullback.core.array import Array, ArrayLike, Values, as_array
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.types import ArrayType
from pullback.primitives.elementwise import Convert
from pullback.primitives.shapes import zeros
from pullback.sharding import constrain_sharding

__all__ = [
    "after_all", "composite", "create_token", "dce_sink", "optimization_barrier",
    "stage", "with_sharding_constraint",
]  # fmt: skip


def _convert_leaves(function_name: str, pytree: Any) -> Any:
    leaves, structure = tree.flatten(pytree)
    return structure.unflatten([as_array(leaf, f"lax.{function_name}") for leaf in leaves])


def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    """Return the pytree `x` with `shardings`. One that spans several processes has no effect."""
    return constrain_sharding(_convert_leaves("with_sharding_constraint", x), shardings)


def optimization_barrier(operand: Any, /) -> Any:
    """Return the pytree `operand`. No rewrite crosses it, in the function or in its derivatives."""
    leaves, structure = tree.flatten(_convert_leaves("optimization_barrier", operand))
    return structure.unflatten(list(map(OptimizationBarrier(), leaves)))


def stage(x: ArrayLike, /) -> Array:
    """`x` as an array, which inside `jit` is traced even if `x` is a constant."""
    x = as_array(x, "lax.stage")
    return Convert(x.dtype, x.weak_type)(x)


@frozen
class Sink(Primitive):
    """A no-op effect that protects its operands from dead code elimination."""

    multiple_results = True

    @property
    def effectful(self) -> bool:
        return True

    def abstract_eval(self, *types: ArrayType) -> list[ArrayType]:
        return []

    def impl(self, *values: Values) -> list[Values]:
        return []

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Any, Any]:
        return self.bind(*primals), []

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Any, Any]:
        return self.bind(*args), []


def dce_sink(val: Any, *, prevent_mlir_dce: bool = False) -> None:
    """Protect the pytree `val` from dead code elimination, for example in a benchmark."""
    Sink().bind(*tree.flatten(_convert_leaves("dce_sink", val))[0])


def composite(decomposition: Callable[..., Any], name: str, version: int = 0) -> Callable[..., Any]:
    """Return `decomposition` as a named operation. No `name` has a dedicated kernel, so it is
    inlined.
    """
    return functools.wraps(decomposition)(functools.partial(decomposition))


def create_token(_: object = None) -> Array:
    """Return a token, which is an empty array. Effects are ordered without tokens."""
    return zeros(ArrayType((0,), dtypes.bool_))


def after_all(*operands: Array) -> Array:
    """A token that follows the tokens `operands`."""
    return create_token()
