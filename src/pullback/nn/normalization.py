"""Functions along an axis: softmax and its logarithms, standardizing, and one-hot encoding."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback import lax
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, Values, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.types import ArrayType, as_axes, as_axis, as_integer
from pullback.core.user_warnings import warn_deprecated
from pullback.eager.rules import EagerRules
from pullback.eager.trace_cache import cache_trace
from pullback.numpy.creation import resolve_dtype_or_default
from pullback.numpy.validation import require_choice
from pullback.primitives.arithmetic import rsqrt
from pullback.primitives.elementwise import convert, scalar_like, select, stop_gradient, widen_half
from pullback.primitives.promotion import as_mask, promote_operands
from pullback.primitives.reductions import Reduce, reduce
from pullback.primitives.shapes import expand_dims, get_batch_dim, iota, shift_axes
from pullback.primitives.transcendental import exp, log

__all__ = ["log_softmax", "logmeanexp", "logsumexp", "one_hot", "softmax", "standardize"]

Axes = int | Sequence[int] | None


def _reduce_keepdims(op: str, x: Array, axes: tuple[int, ...]) -> Array:
    """Reduce `x` with `op`, keeping `axes` with size 1."""
    return expand_dims(reduce(op, x, axes), axes)


@frozen
class Softmax(Primitive, EagerRules):
    """Softmax along `axes`. It is a primitive so that its only residual is the result."""

    axes: tuple[int, ...]
    is_normalization = True

    def abstract_eval(self, x: ArrayType) -> ArrayType:
        return x

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        steps = exp, Reduce("add", self.axes)
        return all(op.runs_on_numpy(types, results) for op in steps)

    def impl(self, x: Values) -> Any:
        weights = np.exp(x - x.max(self.axes, keepdims=True, initial=-np.inf))
        return weights / weights.sum(self.axes, np.result_type(x, float), keepdims=True)

    def decompose(self, x: Array) -> Array:
        weights = exp(x - _reduce_keepdims("max", x, self.axes))
        return weights * (1 / _reduce_keepdims("add", weights, self.axes))

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> tuple[Array, Array]:
        y, (dx,) = self(*primals), tangents
        assert dx is not None
        return y, y * (dx - _reduce_keepdims("add", y * dx, self.axes))

    def batch(self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]) -> tuple[Array, int]:
        return Softmax(shift_axes(self.axes, get_batch_dim(dims)))(*args), get_batch_dim(dims)


def _prepare_logits(
    function_name: str, x: ArrayLike, axis: Axes, where: ArrayLike | None
) -> tuple[Array, tuple[int, ...], dtypes.DType]:
    """Return `x` in at least 32 bits with masked elements -inf, the axes, and the result dtype."""
    (x,) = promote_operands(function_name, x, inexact=True)
    wide = widen_half(x)
    if where is not None:
        wide = jnp.where(as_mask(function_name, where), wide, -np.inf)
    return wide, tuple(sorted(as_axes(axis, wide.ndim))), x.dtype


@cache_trace
def softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """exp(x), scaled to sum to 1 along `axis`. Where `where` is false, the result is 0."""
    x, axes, dtype = _prepare_logits("softmax", x, axis, where)
    y = convert(Softmax(axes)(x), dtype)
    return y if where is None else jnp.where(where, y, 0)


@cache_trace
def log_softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """The logarithm of `softmax`, without underflow."""
    x, axes, dtype = _prepare_logits("log_softmax", x, axis, where)
    x = x - _reduce_keepdims("max", stop_gradient(x), axes)
    y = convert(x - expand_dims(log(reduce("add", exp(x), axes)), axes), dtype)
    return y if where is None else jnp.where(where, y, -np.inf)


@cache_trace
def logsumexp(
    a: ArrayLike, axis: Axes = None, b: ArrayLike | None = None, keepdims: bool = False,
    return_sign: bool = False, where: ArrayLike | None = None,
) -> Any:  # fmt: skip
    """log(sum(b exp(a))), without overflow; with `return_sign`, (log of its magnitude, its sign).

    Where the result is -inf its gradient is zero, not NaN as in JAX.
    """
    if b is not None:
        a, b = jnp.broadcast_arrays(*promote_operands("logsumexp", a, b, inexact=True))
    a, axes, dtype = _prepare_logits("logsumexp", a, axis, where)
    masked = jnp.real(a) if b is None else jnp.where(b == 0, -np.inf, jnp.real(a))
    shift = reduce("max", stop_gradient(masked), axes)
    shift = jnp.where(abs(shift) < np.inf, shift, 0)
    terms = exp(a - expand_dims(shift, axes))
    if b is not None:
        b = b if where is None else jnp.where(where, b, 0)
        terms = b * jnp.where((b != 0) | jnp.isfinite(terms), terms, 0)
    total = reduce("add", terms, axes)

    def finalize_result(y: Array) -> Array:
        y = convert(y, dtypes.to_real(dtype) if y.dtype.kind != "c" else dtype)
        return expand_dims(y, axes) if keepdims else y

    magnitude = abs(total) if return_sign else total
    y = log(magnitude) + shift
    y = finalize_result(select(total == 0, scalar_like(y, -np.inf), y))
    if not return_sign:
        return y
    return y, finalize_result(
        jnp.where(total == 0, 0, total / magnitude) if dtype.kind == "c" else jnp.sign(total)
    )


def logmeanexp(
    x: ArrayLike, axis: Axes = None, where: ArrayLike | None = None, keepdims: bool = False
) -> Array:
    """log(mean(exp(x))), without overflow."""
    total: Array = logsumexp(x, axis, keepdims=keepdims, where=where)
    ones = jnp.ones_like(x, dtype=jnp.promote_types(total.dtype, dtypes.float32))
    return total - convert(log(jnp.sum(ones, axis, keepdims=keepdims, where=where)), total.dtype)


@cache_trace
def standardize(
    x: ArrayLike, axis: Axes = -1, mean: ArrayLike | None = None, variance: ArrayLike | None = None,
    epsilon: ArrayLike = 1e-5, where: ArrayLike | None = None, *, algorithm: str = "fast",
) -> Array:  # fmt: skip
    """(x - mean) / sqrt(variance + epsilon), by default with the moments of `x` along `axis`.

    The "fast" variance takes one pass, and loses accuracy if the mean is large; "stable" takes two.
    """
    require_choice("standardize", "algorithm", algorithm, ("fast", "stable"))
    (x,) = promote_operands("standardize", x, inexact=True)
    if dtypes.is_half(x.dtype):  # The squares would overflow, and the moments cancel.
        parameters = mean, variance, epsilon
        dtype = jnp.result_type(x, *[v for v in parameters if v is not None])
        wide: list[Any] = [widen_half(v) if isinstance(v, Array) else v for v in parameters]
        y = standardize(widen_half(x), axis, wide[0], wide[1], wide[2], where, algorithm=algorithm)
        return convert(y, dtype)

    def compute_mean(values: Array) -> Array:
        return jnp.mean(values, axis, keepdims=True, where=where)

    mean = compute_mean(x) if mean is None else as_array(mean, "standardize")
    centered = x - mean
    if variance is None and algorithm == "fast":
        variance = compute_mean(x**2) - mean**2
        variance = jnp.where(variance < 0, 0, variance)  # Rounding can take it below zero.
    elif variance is None:
        variance = compute_mean(centered**2)
    return centered * rsqrt(
        *promote_operands("standardize", jnp.add(variance, epsilon), inexact=True)
    )


@cache_trace
def one_hot(
    x: Any, num_classes: int, *, dtype: DTypeLike = None, axis: int | Hashable = -1,
    out_sharding: Any = None,
) -> Array:  # fmt: skip
    """A new axis of `num_classes`, which is 1 at the position `x` and 0 elsewhere.

    A label out of range gives all zeros. `axis` may also be the name of a `vmap`'s axis.
    """
    labels, count = jnp.asarray(x), as_integer(num_classes)
    if count < 0:
        raise make_error(TypeError, f"one_hot needs 0 or more classes, but got {count}.")
    if dtypes.is_inexact(labels.dtype):
        warn_deprecated(f"one_hot of {labels.dtype} labels", "Convert them with .astype(int).")
    if labels.dtype.itemsize < 4:  # The classes may not fit in its dtype.
        labels = convert(labels, dtypes.float32 if dtypes.is_half(labels.dtype) else dtypes.int32)
    if isinstance(axis, (int, np.integer)):
        class_axis = as_axis(int(axis), labels.ndim + 1)
        labels = expand_dims(labels, [class_axis])
        classes = iota(count, class_axis, labels.ndim, labels.dtype)
    elif (size := lax.axis_size(axis)) == count:
        classes = lax.axis_index(axis)
    else:
        message = f"one_hot got {count} classes, but the axis {axis!r} has size {size}."
        raise make_error(ValueError, message, fix=f"Pass num_classes={size}.")
    return convert(labels == classes, resolve_dtype_or_default(dtype))
