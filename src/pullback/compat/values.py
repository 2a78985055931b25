"""The queries and types of values in `jax.extend.core`."""

from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.array import Array, Concrete, is_array_like
from pullback.core.dtypes import DType
from pullback.core.errors import ConcretizationTypeError
from pullback.core.tracing import Tracer
from pullback.core.types import ArrayType
from pullback.transforms.arguments import Function

array_types = {np.ndarray, *[t for t in np.sctypeDict.values() if np.dtype(t).kind in "biufc"]}
"""The NumPy types whose instances are accepted as arrays."""
_TOKEN_TYPE = ArrayType((0,), dtypes.bool_)


class InconclusiveDimensionOperation(Exception):
    """A comparison of symbolic sizes has no definite result."""


class AbstractToken:
    """Constructs the type of a token, which in pullback is an empty array."""

    def __new__(cls) -> Any:
        return _TOKEN_TYPE


class _TokenMeta(type):
    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Array) and x.aval.matches(_TOKEN_TYPE)


class Token(metaclass=_TokenMeta):
    """Constructs the token for the empty array `buf`, which is that array itself."""

    def __new__(cls, buf: Array) -> Any:
        return buf


def concrete_or_error(force: Function | None, val: Any, context: str = "") -> Any:
    """Return `force(val)`. If `val` has no concrete value, raise an error that notes `context`."""
    if isinstance(val, Tracer):
        try:
            val = Concrete(val.aval, val.concretize(ConcretizationTypeError, "read the value of"))
        except ConcretizationTypeError as exception:
            if context:
                exception.add_note(context)
            raise
    return val if force is None else force(val)


def primal_dtype_to_tangent_dtype(primal_dtype: Any) -> DType:
    return ArrayType((), dtypes.parse_dtype(primal_dtype)).to_tangent_aval().dtype


def valid_jaxtype(x: Any) -> bool:
    """Whether `x` can be an operand of a primitive."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind not in "OSUMm"
    return is_array_like(x)
