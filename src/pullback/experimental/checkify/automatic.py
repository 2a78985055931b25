"""The NaN, division and index checks that `checkify` adds to first-order primitives."""

from collections.abc import Iterator, Sequence

from pullback import numpy as jnp
from pullback.core import dtypes, tree
from pullback.core.array import Array
from pullback.core.primitive import Primitive
from pullback.core.source_info import get_current_source
from pullback.experimental.checkify.errors import Error, make_outcome
from pullback.experimental.checkify.sites import CheckSite, ErrorCategory
from pullback.primitives.arithmetic import div, div_by_real
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import Bitcast, Convert, Pointwise, Select, stop_gradient
from pullback.primitives.fourier import Fourier
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.reductions import Cumulative, Reduce
from pullback.primitives.start_indices import is_in_bounds, widen_index


def check_primitive(
    primitive: Primitive,
    args: Sequence[Array],
    outs: Sequence[Array],
    categories: frozenset[ErrorCategory],
) -> Iterator[Error]:
    """Yield the outcome of each check in `categories` that applies to `primitive`."""
    if ErrorCategory.DIVISION in categories and primitive in (div, div_by_real):
        yield _check_elements(ErrorCategory.DIVISION, args[1] == 0, "A division by zero occurred.")
    if ErrorCategory.NAN in categories and _is_arithmetic(primitive):
        for y in outs:
            if dtypes.is_inexact(y.dtype):
                message = f"The result of {primitive.name} contains nan."
                yield _check_elements(ErrorCategory.NAN, y != y, message)
    if ErrorCategory.INDEX in categories and isinstance(primitive, Gather | Scatter):
        x, starts = args[0], args[len(args) - len(primitive.axes) :]
        window = primitive.window if isinstance(primitive, Gather) else args[1].shape[-x.ndim :]
        for axis, start in zip(primitive.axes, starts):
            size = x.shape[axis]
            failed = ~is_in_bounds(widen_index(start, size), size, window[axis])
            message = f"Index {{}} is out of bounds for axis {axis} with size {size}, in {x.aval}."
            yield check_indices(failed, start, message)


def check_indices(failed: Array, indices: Array, message: str) -> Error:
    """Return the outcome of a bounds check. The first failing index replaces `{}` in `message`."""
    failed, indices = map(jnp.ravel, jnp.broadcast_arrays(failed, indices))
    index = indices[jnp.argmax(failed)] if failed.size else jnp.zeros((), indices.dtype)
    return _check_elements(ErrorCategory.INDEX, failed, message, index)


def _check_elements(category: ErrorCategory, failed: Array, message: str, *values: Array) -> Error:
    site = CheckSite(category, message, tree.structure((values, {})), get_current_source())
    return make_outcome(site, jnp.any(failed), values)


def _is_arithmetic(primitive: Primitive) -> bool:
    """Whether `primitive` computes new values, as opposed to moving or converting its operands."""
    if isinstance(primitive, Select | Convert | Bitcast) or primitive is stop_gradient:
        return False
    return isinstance(primitive, Pointwise | Reduce | Cumulative | Contract | Fourier)
