"""Functions that apply a function to each element or slice of arrays, through `vmap`."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.errors import describe_operand, make_error
from pullback.core.primitive import Axis
from pullback.core.tuples import remove_items
from pullback.core.types import as_axis, as_integers, broadcast_shapes
from pullback.interpreters.batching import batch
from pullback.numpy.creation import asarray
from pullback.numpy.logic import as_bool_array
from pullback.primitives.masks import masking_select
from pullback.primitives.shapes import broadcast_to, expand_dims, move_batch_to_front, reshape
from pullback.transforms.vmap import vmap

__all__ = ["apply_along_axis", "apply_over_axes", "piecewise", "vectorize"]

type CoreDims = tuple[str, ...]
"""The names of an argument's or result's core dimensions: the last axes, which are not mapped."""

_CORE_DIMS_PATTERN = r"\((\w+(,\w+)*,?)?\)"
_SIGNATURE_PATTERN = (
    rf"{_CORE_DIMS_PATTERN}(,{_CORE_DIMS_PATTERN})*->{_CORE_DIMS_PATTERN}(,{_CORE_DIMS_PATTERN})*"
)


def _parse_signature(signature: str) -> tuple[list[CoreDims], list[CoreDims]]:
    text = "".join(signature.split())
    if not re.fullmatch(_SIGNATURE_PATTERN, text):
        message = f"{signature!r} is not a valid signature."
        raise make_error(ValueError, message, fix="A matrix times a vector is '(n,m),(m)->(n)'.")
    inputs, outputs = (
        [tuple(re.findall(r"\w+", core)) for core in re.findall(r"\(.*?\)", side)]
        for side in text.split("->")
    )
    return inputs, outputs


def _check_core_dims(
    arrays: Sequence[Any], cores: Sequence[CoreDims], sizes: dict[str, int], role: str
) -> None:
    """Check that `arrays` end in their core dimensions, and record each one's size in `sizes`.

    A result may be any pytree that has a `shape`.
    """
    for ordinal, (x, core) in enumerate(zip(arrays, cores), 1):
        core_shape = x.shape[max(x.ndim - len(core), 0) :] if role == "argument" else x.shape
        if len(core_shape) != len(core) or any(
            sizes.setdefault(k, n) != n for k, n in zip(core, core_shape)
        ):
            sizes_text = "".join(
                f", where {k}={sizes[k]}" for k in dict.fromkeys(core) if k in sizes
            )
            message = f"vectorize's {role} {ordinal} lacks the core dimensions ({','.join(core)})"
            name = f"{role} {ordinal}"
            detail = describe_operand(x, name) if isinstance(x, Array) else (name, x.shape)
            raise make_error(ValueError, f"{message}{sizes_text}.", detail)


def _map_leading_axes(
    f: Callable[..., Any], arrays: Sequence[Array], cores: Sequence[CoreDims]
) -> Any:
    """Map `f` over the axes before the core dimensions, broadcasting them without a copy."""
    leading = [x.shape[: x.ndim - len(core)] for x, core in zip(arrays, cores)]
    shape = broadcast_shapes(*leading)
    if shape is None:
        details = [describe_operand(x, f"argument {i + 1}") for i, x in enumerate(arrays)]
        message = "vectorize cannot broadcast its arguments' axes before their core dimensions."
        raise make_error(ValueError, message, *details)
    for offset, size in enumerate(reversed(shape), 1):
        has_axis = [
            len(shape_prefix) >= offset and shape_prefix[-offset] == size
            for shape_prefix in leading
        ]
        f = vmap(f, tuple(0 if is_mapped else None for is_mapped in has_axis))
    broadcast_axes = [
        [i for i, n in enumerate(shape_prefix) if n != shape[i - len(shape_prefix)]]
        for shape_prefix in leading
    ]
    return f(*[reshape(x, remove_items(x.shape, axes)) for x, axes in zip(arrays, broadcast_axes)])


def vectorize(
    pyfunc: Callable[..., Any], *, excluded: Collection[int | str] = frozenset(),
    signature: str | None = None,
) -> Callable[..., Any]:  # fmt: skip
    """`pyfunc`, which takes scalars or the axes in `signature`, made to broadcast over all others.

    Keyword arguments, None, and the positions in `excluded` are passed on as they are.
    """
    if any(not isinstance(e, str) and (not isinstance(e, int) or e < 0) for e in excluded):
        raise make_error(
            ValueError, f"`excluded` must hold names and positions from 0: {excluded}."
        )
    parsed_signature = None if signature is None else _parse_signature(signature)

    @functools.wraps(pyfunc)
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        positions = [i for i in range(len(args)) if i not in excluded]
        cores = parsed_signature[0] if parsed_signature else [()] * len(positions)
        if len(cores) != len(positions):
            message = f"{signature!r} has {len(cores)} arguments, but got {len(positions)}."
            raise make_error(TypeError, message, fix="List the positions of others in `excluded`.")
        mapped = {i: core for i, core in zip(positions, cores) if core or args[i] is not None}
        arrays, cores = [asarray(args[i]) for i in mapped], list(mapped.values())
        sizes: dict[str, int] = {}
        _check_core_dims(arrays, cores, sizes, "argument")

        def call_on_example(*examples: Array) -> Any:
            call_args = dict(enumerate(args)) | dict(zip(mapped, examples))
            result = pyfunc(*call_args.values(), **kwargs)
            if not parsed_signature:
                return result
            results, outputs = (
                result if isinstance(result, tuple) else (result,),
                parsed_signature[1],
            )
            if len(results) != len(outputs):
                message = f"{signature!r} has {len(outputs)} results, but got {len(results)}."
                raise make_error(TypeError, message, fix="Return several results as a tuple.")
            shaped = [y if hasattr(y, "shape") else asarray(y) for y in results]
            _check_core_dims(shaped, outputs, sizes, "result")
            return result

        return _map_leading_axes(call_on_example, arrays, cores)

    return vectorized


def apply_along_axis(
    func1d: Callable[..., Any], axis: int, arr: ArrayLike, *args: Any, **kwargs: Any
) -> Any:
    """`func1d` of each vector along `axis`. The axes of its result replace that axis."""
    x = as_array(arr, "apply_along_axis")
    axis = as_axis(axis, x.ndim)
    f: Callable[..., Any] = lambda vector: func1d(vector, *args, **kwargs)
    for _ in range(axis + 1, x.ndim):
        f = vmap(f, -1, -1)
    for _ in range(axis):
        f = vmap(f)
    return f(x)


def apply_over_axes(func: Callable[..., Array], a: ArrayLike, axes: int | Sequence[int]) -> Array:
    """`func(a, axis)` for each of `axes` in turn. An axis that it removes is kept, with size 1."""
    x = as_array(a, "apply_over_axes")
    for axis in as_integers(axes):
        y = func(x, axis)
        if x.ndim - y.ndim not in (0, 1):
            message = "apply_over_axes needs a function that keeps the axis or removes it."
            raise make_error(
                ValueError,
                message,
                describe_operand(x, "its argument"),
                describe_operand(y, "its result"),
            )
        x = y if y.ndim == x.ndim else expand_dims(y, [as_axis(axis, x.ndim)])
    return x


def piecewise(x: ArrayLike, condlist: Any, funclist: Sequence[Any], *args: Any, **kw: Any) -> Array:
    """For each element, the function or constant of the last condition that holds.

    Where none holds it is the extra last entry of `funclist`, or zero. The dtype is that of `x`.
    """
    x, conditions = as_array(x, "piecewise"), as_bool_array("piecewise", asarray(condlist))
    if conditions.shape == x.shape and not isinstance(condlist, (list, tuple)):
        conditions = conditions[None]
    if len(funclist) - len(conditions) not in (0, 1):
        message = f"piecewise got {len(conditions)} conditions, but {len(funclist)} functions."
        raise make_error(
            ValueError, message, fix="Give one for each, and perhaps one for the rest."
        )

    def evaluate_piece(f: Any) -> Array:
        if not callable(f):
            return asarray(f, x.dtype)
        evaluate_element, axis = lambda v: [asarray(f(v, *args, **kw), x.dtype)], Axis(x.size)
        (y,), (dim,) = batch(evaluate_element, axis, [reshape(x, (x.size,))], [0], "piecewise")
        return reshape(move_batch_to_front(axis, y, dim), x.shape + y.shape[dim is not None :])

    result = evaluate_piece(funclist[-1] if len(funclist) > len(conditions) else 0)
    for condition, f in zip(conditions, funclist):
        result = masking_select(condition, evaluate_piece(f), result)
    return broadcast_to(result, x.shape)
