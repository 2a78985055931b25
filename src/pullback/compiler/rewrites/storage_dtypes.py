"""Arithmetic on storage dtypes, which kernels can only load, store, select and convert."""

from collections.abc import Sequence

from pullback.core import dtypes
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.primitive import Primitive
from pullback.primitives.arithmetic import eq, ne
from pullback.primitives.elementwise import convert, stop_gradient
from pullback.primitives.key_words import GetHalf

_WIDTH_DEPENDENT_OPS = "clz", "lshr", "popcount"


def _widen_operand(x: Array) -> Array:
    if not dtypes.is_storage_only(x.dtype):
        return x
    return convert(x, dtypes.get_compute_dtype(x.dtype), x.weak_type)


def legalize_arithmetic(primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
    """Apply `primitive` in the compute dtypes of `args`, and round its results once."""
    if primitive is stop_gradient:
        return args
    if dtypes.get_kind(args[0].dtype) == "k" and primitive in (eq, ne):
        low, high = (eq(*map(GetHalf(index), args)) for index in range(2))
        return [low & high if primitive is eq else ~(low & high)]
    if primitive.name in _WIDTH_DEPENDENT_OPS:
        message = f"{primitive.name} is not implemented for {args[0].dtype}."
        raise make_error(NotImplementedError, message, fix="Convert it to 8 bits with .astype().")
    types = primitive.wrap_results(primitive.abstract_eval(*[x.aval for x in args]))
    results = primitive.bind(*map(_widen_operand, args))
    return [convert(y, aval.dtype, aval.weak_type) for y, aval in zip(results, types)]
