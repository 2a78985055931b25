"""Products of two arrays. Each is one `Contract`, on the operands as they are laid out."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from pullback.core import dtypes
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, get_display_name, make_error
from pullback.core.narrowing import resolve_dtype
from pullback.core.tuples import remove_items, take_items
from pullback.core.types import Shape, as_axes, as_integer, as_integers, broadcast_shapes
from pullback.eager.trace_cache import cache_trace
from pullback.lax.precision import apply_contraction
from pullback.lax.reductions import get_combiner_name
from pullback.numpy.conventions import reject_out
from pullback.numpy.creation import asarray, zeros_like
from pullback.numpy.elementwise import conj
from pullback.numpy.joining import stack, unstack
from pullback.numpy.shapes import moveaxis, ravel, require_min_ndim
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import convert
from pullback.primitives.operators import multiply
from pullback.primitives.promotion import describe_hidden_axis, promote
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import reshape

__all__ = [
    "cross", "dot", "inner", "kron", "matmul", "matvec", "outer", "tensordot", "vdot", "vecdot",
    "vecmat",
]  # fmt: skip

type Labels = tuple[Hashable, ...]


def contract(
    x: Array, lhs: Labels, y: Array, rhs: Labels, out: Labels, precision: Any = None
) -> Array:
    """Evaluate the einsum `lhs,rhs->out` on arrays of one dtype. An axis of size 1 broadcasts."""
    primitive, x_reduction_axes, y_reduction_axes = _plan_contraction(
        x.aval.shape, lhs, y.aval.shape, rhs, out
    )
    return apply_contraction(
        primitive, sum_axes(x, x_reduction_axes), sum_axes(y, y_reduction_axes), precision
    )


def sum_axes(x: Array, axes: Sequence[int]) -> Array:
    """Sum `x` over `axes` without widening its dtype."""
    if not axes:
        return x
    if all(x.shape[axis] == 1 for axis in axes):
        return reshape(x, remove_items(x.shape, axes))
    return reduce(get_combiner_name("add", x.dtype), x, axes)


@functools.lru_cache(1024)
def _plan_contraction(
    x: Shape, lhs: Labels, y: Shape, rhs: Labels, out: Labels
) -> tuple[Contract, list[int], list[int]]:
    """Return the `Contract`, and for each operand the axes that only it has, to sum out first."""
    left, right = dict(zip(lhs, x)), dict(zip(rhs, y))
    sizes = left | {label: n for label, n in right.items() if n != 1 or label not in left}
    full_size_labels = [
        {label for label, n in side.items() if n == sizes[label]} for side in (left, right)
    ]
    needed = (full_size_labels[0] & full_size_labels[1]) | set(out)
    reduction_axes = [
        [axis for axis, label in enumerate(labels) if label not in unbroadcast & needed]
        for labels, unbroadcast in zip((lhs, rhs), full_size_labels)
    ]
    remaining = remove_items(lhs, reduction_axes[0]), remove_items(rhs, reduction_axes[1]), out
    labels = list(dict.fromkeys(out + remaining[0] + remaining[1]))
    a, b, c = (tuple(map(labels.index, side)) for side in remaining)
    return (
        Contract(tuple(sizes[label] for label in labels), a, b, c),
        reduction_axes[0],
        reduction_axes[1],
    )


def promote_contraction_operands(
    function_name: str, args: Sequence[ArrayLike], preferred_dtype: DTypeLike
) -> list[Array]:
    """Promote `args` to the accumulation dtype, which is no narrower than `preferred_dtype`."""
    arrays = promote(function_name, *args)
    if preferred_dtype is None:
        return arrays
    wide = dtypes.get_accumulator_dtype(arrays[0].dtype, resolve_dtype(preferred_dtype))
    return [convert(x, wide) for x in arrays]


def _make_mismatch_error(
    function_name: str,
    a: ArrayLike,
    b: ArrayLike,
    sizes: tuple[object, object],
    error_type: type[Exception] = TypeError,
) -> Exception:
    """Return the error for contracted axes of different `sizes`."""
    x, y = as_array(a), as_array(b)
    names, fix = [get_display_name(v, role).strip("`") for v, role in ((a, "a"), (b, "b"))], ""
    if function_name in ("matmul", "dot"):
        transpose_suffix = ".T" if max(x.ndim, y.ndim) == 2 else ".mT"
        if y.ndim > 1 and x.shape[-1] == y.shape[-1]:
            fix = f"Did you mean {names[0]} @ {names[1]}{transpose_suffix}?"
        elif x.ndim > 1 and x.shape[-2] == sizes[1]:
            fix = f"Did you mean {names[0]}{transpose_suffix} @ {names[1]}?"
        elif min(x.ndim, y.ndim) > 1 and x.shape[-2] == y.shape[-1]:
            fix = f"Did you mean {names[1]} @ {names[0]}?"
    message = (
        f"{function_name} needs contracting dimensions of the same shape, but got {sizes[0]} and "
        f"{sizes[1]}."
    )
    details = [
        (get_display_name(v, role), w.aval, describe_hidden_axis(w))
        for v, w, role in ((a, x, "the left"), (b, y, "the right"))
    ]
    return make_error(error_type, message, *details, fix=fix)


def _contract_batched(
    function_name: str,
    a: ArrayLike,
    lhs: str,
    b: ArrayLike,
    rhs: str,
    precision: Any = None,
    preferred_dtype: DTypeLike = None,
) -> Array:
    """Evaluate the einsum `...lhs,...rhs`, contracting the label k."""
    x, y = promote_contraction_operands(function_name, (a, b), preferred_dtype)
    error_type = TypeError if function_name == "matmul" else ValueError
    x, y = (
        require_min_ndim(function_name, x, len(lhs)),
        require_min_ndim(function_name, y, len(rhs)),
    )
    reduction_sizes = x.shape[lhs.index("k") - len(lhs)], y.shape[rhs.index("k") - len(rhs)]
    if reduction_sizes[0] != reduction_sizes[1]:
        raise _make_mismatch_error(function_name, a, b, reduction_sizes, error_type)
    labels = _make_batched_labels(x.shape, lhs, y.shape, rhs)
    if labels is None:
        message = f"{function_name} got incompatible shapes: the leading axes do not broadcast."
        raise make_error(
            ValueError, message, describe_operand(x, "the left"), describe_operand(y, "the right")
        )
    return asarray(contract(x, labels[0], y, labels[1], labels[2], precision), preferred_dtype)


@functools.lru_cache(1024)
def _make_batched_labels(x: Shape, lhs: str, y: Shape, rhs: str) -> list[Labels] | None:
    left, right = x[: -len(lhs)], y[: -len(rhs)]
    batch = broadcast_shapes(left, right)
    if batch is None:
        return None
    sides = (left, lhs), (right, rhs), (batch, (lhs + rhs).replace("k", ""))
    return [(*range(-len(leading), 0), *core) for leading, core in sides]


@cache_trace
def matmul(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:  # fmt: skip
    """The matrix product, broadcast over leading axes."""
    lhs = "ik" if getattr(a, "ndim", None) != 1 and as_array(a, "matmul").ndim > 1 else "k"
    rhs = "kj" if getattr(b, "ndim", None) != 1 and as_array(b, "matmul").ndim > 1 else "k"
    return _contract_batched("matmul", a, lhs, b, rhs, precision, preferred_element_type)


@cache_trace
def matvec(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Matrices times vectors, broadcast over leading axes."""
    return _contract_batched("matvec", x1, "ik", x2, "k")


@cache_trace
def vecmat(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Conjugated vectors times matrices, broadcast over leading axes."""
    return _contract_batched("vecmat", conj(x1), "k", x2, "kj")


@cache_trace
def vecdot(
    x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1, precision: Any = None,
    preferred_element_type: DTypeLike = None,
) -> Array:  # fmt: skip
    """The sum of `conj(x1) * x2` along `axis`, broadcast over the other axes."""
    x, y = moveaxis(conj(x1), axis, -1), moveaxis(x2, axis, -1)
    return _contract_batched("vecdot", x, "k", y, "k", precision, preferred_element_type)


def _contract_axes(
    function_name: str,
    a: ArrayLike,
    b: ArrayLike,
    a_axes: Any,
    b_axes: Any,
    precision: Any,
    preferred_dtype: DTypeLike,
) -> Array:
    x, y = promote_contraction_operands(function_name, (a, b), preferred_dtype)
    a_axes, b_axes = as_axes(a_axes, x.ndim), as_axes(b_axes, y.ndim)
    sizes = take_items(x.shape, a_axes), take_items(y.shape, b_axes)
    if sizes[0] != sizes[1]:
        raise _make_mismatch_error(
            function_name,
            a,
            b,
            (sizes[0][0], sizes[1][0]) if len(a_axes) == len(b_axes) == 1 else sizes,
        )
    lhs, shared = tuple(range(x.ndim)), dict(zip(b_axes, a_axes))
    rhs = tuple(shared.get(axis, x.ndim + axis) for axis in range(y.ndim))
    out = remove_items(lhs, a_axes) + remove_items(rhs, b_axes)
    return asarray(contract(x, lhs, y, rhs, out, precision), preferred_dtype)


@cache_trace
def tensordot(
    a: ArrayLike, b: ArrayLike, axes: Any = 2, *, precision: Any = None,
    preferred_element_type: DTypeLike = None, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """The sum of products over pairs of axes: the last and first `axes`, or those in two lists."""
    if not isinstance(axes, Sequence):
        max_axes = min(as_array(x, "tensordot").ndim for x in (a, b))
        if not 0 <= as_integer(axes) <= max_axes:
            message = f"tensordot cannot contract {axes} axes of these arrays."
            raise make_error(
                TypeError,
                message,
                describe_operand(a, "the left"),
                describe_operand(b, "the right"),
            )
        axes = range(-axes, 0), range(axes)
    if len(axes) != 2:
        raise make_error(
            TypeError, f"tensordot needs a number of axes or two lists of them, not {axes}."
        )
    if len(as_integers(axes[0])) != len(as_integers(axes[1])):
        message = f"tensordot cannot pair the axes {axes[0]} with the axes {axes[1]}."
        raise make_error(TypeError, message, fix="List the same number of axes for each operand.")
    return _contract_axes("tensordot", a, b, axes[0], axes[1], precision, preferred_element_type)


def _contract_last_axis(
    function_name: str,
    a: ArrayLike,
    b: ArrayLike,
    axis: int,
    precision: Any,
    preferred_dtype: DTypeLike,
) -> Array:
    """Contract the last axis of `a` with `axis` of `b`, or multiply if either is a scalar."""
    x, y = as_array(a, function_name), as_array(b, function_name)
    if x.ndim == 0 or y.ndim == 0:
        return asarray(
            multiply(*promote_contraction_operands(function_name, (a, b), preferred_dtype)),
            preferred_dtype,
        )
    return _contract_axes(
        function_name, x, y, (-1,), (max(axis, -y.ndim),), precision, preferred_dtype
    )


@cache_trace
def dot(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, preferred_element_type: DTypeLike = None,
    out_sharding: Any = None,
) -> Array:  # fmt: skip
    """The sum of products over the last axis of `a` and the last but one (or only) axis of `b`."""
    return _contract_last_axis("dot", a, b, -2, precision, preferred_element_type)


@cache_trace
def inner(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, preferred_element_type: DTypeLike = None
) -> Array:
    """The sum of products over the last axes of both."""
    return _contract_last_axis("inner", a, b, -1, precision, preferred_element_type)


@cache_trace
def vdot(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, preferred_element_type: DTypeLike = None
) -> Array:
    """The sum of `conj(a) * b` over all elements, in order."""
    x, y = conj(as_array(a, "vdot")), as_array(b, "vdot")
    if x.shape != y.shape:
        x, y = ravel(x), ravel(y)
    return _contract_axes("vdot", x, y, None, None, precision, preferred_element_type)


@cache_trace
def outer(a: ArrayLike, b: ArrayLike, out: None = None) -> Array:
    """Each element of `a` times each element of `b`, as a matrix."""
    reject_out("outer", out)
    x, y = map(ravel, promote("outer", a, b))
    return contract(x, ("i",), y, ("j",), ("i", "j"))


def kron(a: ArrayLike, b: ArrayLike) -> Array:
    """The Kronecker product: a block `a[i, j] * b` for each element of `a`."""
    x, y = promote("kron", a, b)
    ndim = max(x.ndim, y.ndim)
    outer_shape, inner_shape = ((1,) * (ndim - v.ndim) + v.shape for v in (x, y))
    x = reshape(x, (n for size in outer_shape for n in (size, 1)))
    y = reshape(y, (n for size in inner_shape for n in (1, size)))
    return reshape(x * y, (m * n for m, n in zip(outer_shape, inner_shape)))


@cache_trace
def cross(
    a: ArrayLike,
    b: ArrayLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Array:
    """The cross product of vectors of size 3. Of two of size 2, it is its third component."""
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = promote("cross", a, b)
    u, v = unstack(x, axis=axisa), unstack(y, axis=axisb)
    if not {len(u), len(v)} <= {2, 3}:
        raise make_error(
            ValueError,
            "cross needs vectors of size 2 or 3.",
            describe_operand(a, "a"),
            describe_operand(b, "b"),
        )
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    u, v = (*u, zeros_like(u[0])), (*v, zeros_like(v[0]))
    return stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)
