"""Runtime assertions on array values, which raise the same error in eager and compiled code."""

import os
from collections.abc import Sequence
from dataclasses import field
from typing import NoReturn

import numpy as np

from pullback.core.array import Array, Values
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.source_info import Source, get_current_source
from pullback.core.types import ArrayType
from pullback.primitives.shapes import align_batched


@frozen
class Check(Primitive):
    """Operands (value, failed, invalid_value). Returns `value` unless any of `failed` is true.

    Otherwise it raises `error_type`, with the largest failing element of `invalid_value` formatted
    into `message`. The check is a data dependency of its result, so it is eliminated exactly when
    the result is unused.
    """

    error_type: type[Exception] = field(repr=False)
    message: str
    fix: str = field(repr=False)
    source: Source | None = field(repr=False)

    def abstract_eval(
        self, value: ArrayType, failed: ArrayType, invalid_value: ArrayType
    ) -> ArrayType:
        return value

    def impl(self, value: Values, failed: Values, invalid_value: Values) -> Values:
        if failed.any():
            failed, invalid_value = np.broadcast_arrays(failed, invalid_value)
            self.raise_error(invalid_value[failed].max())
        return value

    @property
    def located_message(self) -> str:
        """`message` with the file and line of `source`, for use outside this process."""
        if self.source is None:
            return self.message
        file_name = os.path.basename(self.source.code.co_filename)
        return f"{self.message} ({file_name}:{self.source.line})"

    def raise_error(self, invalid_value: Values) -> NoReturn:
        message = self.message.replace("{}", str(invalid_value))
        raise make_error(self.error_type, message, fix=self.fix, source=self.source)

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Tangent]:
        return self(*primals), tangents[0]

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, Dim]:
        pairs = list(zip(args[1:], dims[1:]))
        ndim = max(x.ndim - (dim is not None) for x, dim in pairs)
        return self(args[0], *[align_batched(x, dim, ndim) for x, dim in pairs]), dims[0]

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        return self.bind(args[0], args[1] & active_mask, args[2])


def check_value(
    value: Array,
    failed: Array,
    invalid_value: Array,
    *,
    error_type: type[Exception],
    message: str,
    fix: str,
) -> Array:
    """Return `value`, or raise `error_type` if any of `failed` is true. A failing element of
    `invalid_value` replaces `{}` in `message`.
    """
    return Check(error_type, message, fix, get_current_source())(value, failed, invalid_value)
