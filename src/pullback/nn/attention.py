"""Scaled dot-product attention."""

import functools
import math
import operator
from typing import Any

import numpy as np

import pullback.numpy as jnp
from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.types import Shape, as_integers, as_pair, broadcast_shapes
from pullback.nn.normalization import logsumexp, softmax
from pullback.primitives.elementwise import convert, stop_gradient, where
from pullback.primitives.shapes import iota, reshape

__all__ = ["dot_product_attention"]


def _expand_to_4d(x: Array) -> Array:
    return reshape(x, (1,) * (4 - x.ndim) + x.shape)


def _prepare_qkv(query: ArrayLike, key: ArrayLike, value: ArrayLike) -> list[Array]:
    """Check that `query`, `key` and `value` are compatible, and return them with four axes."""
    arrays = [as_array(x, "dot_product_attention") for x in (query, key, value)]
    q, k, v = map(_expand_to_4d, arrays)
    if q.ndim != 4 or k.ndim != 4 or v.ndim != 4:
        message = "takes arrays of at most 4 axes"
    elif k.shape != v.shape:
        message = "needs a key and a value of one shape"
    elif q.shape[::3] != k.shape[::3]:
        message = "needs the query and the key to agree in batch and features"
    elif k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        message = "needs the query's heads to be a multiple of the key's"
    elif not q.dtype == k.dtype == v.dtype:
        message = "needs a query, a key and a value of one dtype"
    else:
        return [q, k, v]
    details = (
        describe_operand(arrays[0], "query"),
        describe_operand(arrays[1], "key"),
        describe_operand(arrays[2], "value"),
    )
    fix = "Each is [batch, length, heads, features], or the same without the batch."
    raise make_error(ValueError, f"dot_product_attention {message}.", *details, fix=fix)


def _prepare_score_operand(value: ArrayLike, parameter: str, shape: Shape) -> Array:
    x = as_array(value, "dot_product_attention")
    if broadcast_shapes(x.shape, shape) != shape:
        message = f"dot_product_attention's {parameter} must broadcast to {list(shape)}."
        fix = "Its axes are [batch, heads, queries, keys]."
        raise make_error(ValueError, message, describe_operand(x, parameter), fix=fix)
    if parameter == "mask" and x.dtype != dtypes.bool_:
        message = "dot_product_attention's mask must be boolean."
        raise make_error(
            ValueError,
            message,
            describe_operand(x, parameter),
            fix="Pass numbers to be added as `bias`.",
        )
    return _expand_to_4d(x)


def _prepare_lengths(value: ArrayLike, parameter: str, batch: int) -> Array:
    x = as_array(value, "dot_product_attention")
    if x.shape != (batch,) or x.dtype.kind not in "iu":
        message = f"dot_product_attention needs an integer for each of {batch} sequences."
        raise make_error(ValueError, message, describe_operand(x, parameter))
    return reshape(x, (batch, 1, 1, 1))


def dot_product_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, bias: ArrayLike | None = None,
    mask: ArrayLike | None = None, *, scale: float | None = None, is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None, key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None, implementation: str | None = None,
    return_residual: bool = False,
) -> Any:  # fmt: skip
    """softmax(scale query keyᵀ + bias) value, for arrays of [batch, length, heads, features].

    Several query heads may share each head of the key and value. `local_window_size` is how far
    (back, ahead) a query sees. `return_residual` adds the `logsumexp` of each query's scores.
    """
    if implementation not in (None, "xla"):
        message = f"dot_product_attention has no implementation {implementation!r}."
        raise make_error(ValueError, message, fix="Leave `implementation` out.")
    q, k, v = _prepare_qkv(query, key, value)
    (batch, query_length, heads, features), (_, key_length, groups, _) = q.shape, k.shape
    shape, grouped = (batch, heads, query_length, key_length), (groups, heads // groups)
    dtype = jnp.promote_types(q.dtype, dtypes.float32)

    q_grouped = reshape(q, (batch, query_length, *grouped, features))
    scores = jnp.einsum("btghf,bsgf->bghts", q_grouped, k, preferred_element_type=dtype)
    scores = reshape(scores, shape) * (1 / math.sqrt(features or 1) if scale is None else scale)
    if bias is not None:
        scores = convert(scores + _prepare_score_operand(bias, "bias", shape), dtype)

    t, s = iota(query_length, 2, 4), iota(key_length, 3, 4)
    masks = [] if mask is None else [_prepare_score_operand(mask, "mask", shape)]
    if is_causal:
        masks.append(s <= t)
    if local_window_size is not None:
        window_sizes = as_integers(local_window_size)
        left_size, right_size = as_pair(
            window_sizes * 2 if len(window_sizes) == 1 else window_sizes, "(back, ahead)"
        )
        masks += [t - left_size <= s, s <= t + right_size]
    if key_value_seq_lengths is not None:
        masks.append(s < _prepare_lengths(key_value_seq_lengths, "key_value_seq_lengths", batch))
    if query_seq_lengths is not None:
        query_seq_lengths = _prepare_lengths(query_seq_lengths, "query_seq_lengths", batch)
        masks.append(t < query_seq_lengths)
    if masks:  # Not -inf: as in JAX, a fully masked query gets the mean value, not NaN.
        scores = where(
            functools.reduce(operator.and_, masks), scores, -0.7 * float(np.finfo(dtype).max)
        )

    weights = reshape(
        convert(softmax(scores), v.dtype), (batch, *grouped, query_length, key_length)
    )
    result = reshape(jnp.einsum("bghts,bsgf->btghf", weights, v), q.shape)
    if query_seq_lengths is not None:
        result = where(iota(query_length, 1, 4) < query_seq_lengths, result, 0)
    result = reshape(result, jnp.shape(query))
    if not return_residual:
        return result
    residual = jnp.swapaxes(logsumexp(stop_gradient(scores), -1), 1, 2)
    return result, reshape(convert(residual, v.dtype), result.shape[:-1])
