"""Universal functions: elementwise functions that can also reduce, accumulate and scatter."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pullback import lax
from pullback.core.array import Array, ArrayLike, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.tuples import remove_items, take_items
from pullback.core.types import ArrayType, as_axes, as_axis
from pullback.eager.trace_cache import cache_trace
from pullback.numpy import elementwise, logic, reductions, updates
from pullback.numpy.conventions import reject_inplace, reject_out, set_public_name
from pullback.numpy.creation import asarray, full
from pullback.numpy.indexing import parse_index, resolve_index_mode
from pullback.numpy.joining import concatenate
from pullback.numpy.shapes import (
    broadcast_arrays,
    broadcast_to,
    expand_dims,
    moveaxis,
    reshape,
)
from pullback.primitives import arithmetic, operators
from pullback.primitives.elementwise import widen_half
from pullback.primitives.promotion import as_mask
from pullback.transforms.abstract_eval import eval_shape
from pullback.transforms.vmap import vmap

__all__ = [
    "add", "bitwise_and", "bitwise_or", "bitwise_xor", "frompyfunc", "logaddexp", "logaddexp2",
    "logical_and", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative",
    "subtract", "ufunc",
]  # fmt: skip

Method = Callable[..., Array] | None


class ufunc:
    """A function of scalars, applied elementwise. Make one with `frompyfunc`.

    Its methods are loops over `call`, unless a quicker `reduce`, `accumulate`, `at` or `reduceat`
    is given.
    """

    def __init__(
        self, func: Callable[..., Any], /, nin: int, nout: int, *, name: str | None = None,
        nargs: int | None = None, identity: Any = None, call: Method = None, reduce: Method = None,
        accumulate: Method = None, at: Method = None, reduceat: Method = None,
    ) -> None:  # fmt: skip
        self.__name__, self.__doc__ = name or func.__name__, func.__doc__
        self._func = func
        self.nin, self.nout, self.nargs, self.identity = nin, nout, nargs or nin, identity
        self._methods = call, reduce, accumulate, at, reduceat
        self._call = call or partial(_on_each, func)
        self._reduce = reduce or self._reduce_in_order
        self._accumulate = accumulate or self._accumulate_in_order
        self._at: Callable[..., Array] = at or self._at_in_order
        self._reduceat = reduceat or self._reduceat_in_order

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and not name.startswith("__"):  # The hash must not change.
            raise make_error(AttributeError, f"The attribute {name} of a ufunc is read-only.")
        super().__setattr__(name, value)

    def _get_key(self) -> tuple[Any, ...]:
        return self._func, self.nin, self.nout, self.nargs, self._methods

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ufunc) or self._get_key() != other._get_key():
            return False
        return self.identity is other.identity or bool(self.identity == other.identity)

    def __hash__(self) -> int:
        return hash(self._get_key())

    def __repr__(self) -> str:
        return f"<jnp.ufunc '{self.__name__}'>"

    def __reduce__(self) -> Any:
        return self.__name__ if globals().get(self.__name__) is self else super().__reduce__()

    def __call__(self, *args: ArrayLike, out: None = None, where: None = None) -> Any:
        if out is not None or where is not None:
            reject_out(self.__name__, out)
            message = f"{self.__name__} does not take `where`."
            raise make_error(NotImplementedError, message, fix="Use jnp.where on its result.")
        return self._call(*args)

    def _check_operand(self, method: str, a: ArrayLike, out: None = None) -> Array:
        function_name = f"{self.__name__}.{method}"
        reject_out(function_name, out)
        if (self.nin, self.nout) != (2, 1):
            raise make_error(
                ValueError, f"{function_name} needs a function of two arguments and one result."
            )
        return as_array(a, function_name)

    def _convert_to_result_dtype(self, x: Array, dtype: DTypeLike) -> Array:
        """Convert `x` to `dtype` or the result dtype, because a loop carry keeps one dtype."""
        if dtype is None:
            element = ArrayType((), x.dtype)
            dtype = eval_shape(self._call, element, element).dtype
        return asarray(x, dtype)

    def reduce(
        self, a: ArrayLike, axis: reductions.Axes = 0, dtype: DTypeLike = None, out: None = None,
        keepdims: bool = False, initial: ArrayLike | None = None, where: ArrayLike | None = None,
    ) -> Array:  # fmt: skip
        """The elements along `axis` combined, from the first to the last."""
        x = self._check_operand("reduce", a, out)
        return self._reduce(
            x, axis=axis, dtype=dtype, keepdims=keepdims, initial=initial, where=where
        )

    def _reduce_in_order(
        self, x: Array, axis: reductions.Axes, dtype: DTypeLike, keepdims: bool,
        initial: ArrayLike | None, where: ArrayLike | None,
    ) -> Array:  # fmt: skip
        axes = sorted(as_axes(axis, x.ndim))
        shape, count = remove_items(x.shape, axes), math.prod(take_items(x.shape, axes))
        items, mask = (
            reshape(moveaxis(broadcast_to(v, x.shape), axes, range(len(axes))), (count, *shape))
            for v in (
                self._convert_to_result_dtype(x, dtype),
                True if where is None else as_mask("reduce", where),
            )
        )
        if initial is None and where is None and count:
            initial, items, mask = items[0], items[1:], mask[1:]
        elif initial is None and (initial := self.identity) is None:
            message = (
                f"{self.__name__} has no identity, so a zero-size array or a mask needs `initial`."
            )
            raise make_error(ValueError, message, describe_operand(x, "the array"))

        def combine_item(accumulator: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
            return logic.where(
                pair[1], asarray(self(accumulator, pair[0]), accumulator.dtype), accumulator
            ), None

        accumulator, _ = lax.scan(combine_item, full(shape, initial, items.dtype), (items, mask))
        return expand_dims(accumulator, axes if keepdims else ())

    def accumulate(
        self, a: ArrayLike, axis: int = 0, dtype: DTypeLike = None, out: None = None
    ) -> Array:
        """Each element along `axis` combined with all before it."""
        x = self._check_operand("accumulate", a, out)
        return self._accumulate(x, axis=as_axis(axis, x.ndim), dtype=dtype)

    def _accumulate_in_order(self, x: Array, axis: int, dtype: DTypeLike) -> Array:
        items = moveaxis(self._convert_to_result_dtype(x, dtype), axis, 0)

        def combine_item(accumulator: Array, item: Array) -> tuple[Array, Array]:
            accumulator = asarray(self(accumulator, item), accumulator.dtype)
            return accumulator, accumulator

        if len(items):
            items = concatenate([items[:1], lax.scan(combine_item, items[0], items[1:])[1]])
        return moveaxis(items, 0, axis)

    def at(
        self, a: ArrayLike, indices: Any, b: ArrayLike | None = None, /, *, inplace: bool = True
    ) -> Array:
        """`a` with the function applied at each of `indices` in turn. It needs `inplace=False`."""
        reject_inplace(f"{self.__name__}.at", inplace)
        others = [] if b is None else [b]
        return self._at(as_array(a, f"{self.__name__}.at"), indices, *others)

    def _at_in_order(self, x: Array, indices: Any, *others: ArrayLike) -> Array:
        selection = parse_index(x, indices, resolve_index_mode(None, "fill"))
        return updates.apply_to_selection(self, x, selection, *map(asarray, others))

    def reduceat(
        self, a: ArrayLike, indices: Any, axis: int = 0, dtype: DTypeLike = None, out: None = None
    ) -> Array:
        """The reduction of each run `indices[i]:indices[i + 1]`. An empty run gives its start."""
        x, starts = self._check_operand("reduceat", a, out), asarray(indices)
        if starts.ndim != 1:
            raise make_error(
                ValueError,
                "reduceat needs 1-dimensional indices.",
                describe_operand(starts, "the indices"),
            )
        return self._reduceat(x, starts, axis=as_axis(axis, x.ndim), dtype=dtype)

    def _reduceat_in_order(self, x: Array, starts: Array, axis: int, dtype: DTypeLike) -> Array:
        items = moveaxis(self._convert_to_result_dtype(x, dtype), axis, 0)
        result_dtype = items.dtype
        if self is add or self is multiply:
            items = widen_half(items)
        stops = concatenate([starts[1:], asarray([len(items)], starts.dtype)])[: len(starts)]

        def combine_item(k: Array, accumulator: Array) -> Array:
            return asarray(self(accumulator, items.at[k].get(mode="clip")), accumulator.dtype)

        def reduce_segment(segment: tuple[Array, Array, Array]) -> Array:
            start, stop, first = segment
            return as_array(lax.fori_loop(start + 1, stop, combine_item, first))

        totals = lax.map(reduce_segment, (starts, stops, items[starts]))
        return moveaxis(asarray(totals, result_dtype), 0, axis)

    def outer(self, A: ArrayLike, B: ArrayLike, /) -> Any:
        """The function of each element of `A` with each element of `B`."""
        x, y = self._check_operand("outer", A), self._check_operand("outer", B)
        return self(reshape(x, x.shape + (1,) * y.ndim), reshape(y, (1,) * x.ndim + y.shape))


def _on_each(func: Callable[..., Any], *args: ArrayLike) -> Any:
    """Apply the scalar function `func` elementwise. Pickled ufuncs refer to this name."""
    arrays = broadcast_arrays(*args)
    for _ in arrays[0].shape:
        func = vmap(func)
    return func(*arrays)


def frompyfunc(func: Callable[..., Any], /, nin: int, nout: int, *, identity: Any = None) -> ufunc:
    """The `ufunc` of a traceable function of `nin` scalars with `nout` results."""
    return ufunc(func, nin, nout, identity=identity)


def _make_builtin_ufunc(
    function: Callable[..., Array], nin: int = 2, identity: Any = None, **methods: Any
) -> ufunc:
    return ufunc(function, nin, 1, identity=identity, call=function, **methods)


def _make_at_method(method: str) -> Callable[..., Array]:
    return lambda x, indices, values: getattr(x.at[indices], method)(values)


def _make_reducing_ufunc(
    function: Callable[..., Array],
    op: str,
    identity: Any = None,
    at: Method = None,
    dtype: DTypeLike = None,
) -> ufunc:
    """Return a ufunc that reduces with the primitive reduction `op`, on operands in `dtype`."""
    name, operand_dtype = function.__name__, dtype

    def reduce_array(x: Array, dtype: DTypeLike, **options: Any) -> Array:
        return asarray(
            reductions.apply_reduction(name, op, asarray(x, operand_dtype or dtype), **options),
            dtype,
        )

    def accumulate_array(x: Array, axis: int, dtype: DTypeLike) -> Array:
        return asarray(
            reductions.apply_cumulative(name, op, x, axis, operand_dtype or dtype), dtype
        )

    return _make_builtin_ufunc(
        function, identity=identity, reduce=reduce_array, accumulate=accumulate_array, at=at
    )


def _make_logical_ufunc(op: str, identity: bool) -> ufunc:
    name, bitwise = f"logical_{op}", getattr(operators, f"bitwise_{op}")

    def apply_op(x1: ArrayLike, x2: ArrayLike, /) -> Any:
        return bitwise(logic.as_bool_array(name, x1), logic.as_bool_array(name, x2))

    return _make_reducing_ufunc(
        cache_trace(set_public_name(name, apply_op)), op, identity, dtype=bool
    )


add = _make_builtin_ufunc(
    operators.add,
    identity=0,
    reduce=reductions.sum,
    accumulate=reductions.cumsum,
    at=_make_at_method("add"),
)
multiply = _make_builtin_ufunc(
    operators.multiply,
    identity=1,
    reduce=reductions.prod,
    accumulate=reductions.cumprod,
    at=_make_at_method("multiply"),
)
subtract = _make_builtin_ufunc(operators.subtract, at=_make_at_method("subtract"))
negative = _make_builtin_ufunc(
    elementwise.define_unary_function("negative", arithmetic.neg, elementwise.as_unpromoted_array),
    nin=1,
)
maximum = _make_reducing_ufunc(logic.maximum, "max", at=_make_at_method("max"))
minimum = _make_reducing_ufunc(logic.minimum, "min", at=_make_at_method("min"))
bitwise_and = _make_reducing_ufunc(operators.bitwise_and, "and", -1)
bitwise_or = _make_reducing_ufunc(operators.bitwise_or, "or", 0)
bitwise_xor = _make_reducing_ufunc(operators.bitwise_xor, "xor", 0)
logical_and = _make_logical_ufunc("and", True)
logical_or = _make_logical_ufunc("or", False)
logical_xor = _make_logical_ufunc("xor", False)
logaddexp = _make_builtin_ufunc(elementwise.logaddexp, identity=-math.inf)
logaddexp2 = _make_builtin_ufunc(elementwise.logaddexp2, identity=-math.inf)
