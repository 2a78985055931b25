"""`einsum`: a `Contract` for each pair of operands, in an order that opt_einsum chooses."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any

from pullback.core.array import Array, as_array
from pullback.core.dtypes import DTypeLike
from pullback.core.errors import describe_operand, make_error
from pullback.core.tuples import partition, remove_items, take_items
from pullback.core.types import Shape
from pullback.eager.trace_cache import cache_trace
from pullback.lax.products import widen_small_operands
from pullback.numpy.conventions import reject_out
from pullback.numpy.creation import asarray
from pullback.numpy.matrices import diagonal
from pullback.numpy.products import Labels, contract, promote_contraction_operands, sum_axes
from pullback.numpy.shapes import shape
from pullback.primitives.promotion import describe_hidden_axis
from pullback.primitives.shapes import transpose

__all__ = ["einsum", "einsum_path"]

type Term = tuple[Array, Labels]
type Path = Sequence[tuple[int, ...]]


class _SubscriptError(Exception):
    """The subscripts do not match the shapes. `einsum` adds the operands' names to the message."""


def _normalize_arguments(first: Any, rest: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Return the subscripts and operands, also for the form `einsum(x, [0, 1], y, [1], [0])`."""
    if isinstance(first, str):
        return first, rest
    operands, sublists = [first, *rest[1::2]], list(rest[::2])
    if len(operands) > len(sublists):
        sublists.append(operands.pop())
    symbols = sorted({label for labels in sublists for label in labels if label is not ...})
    letters = {label: chr(0x100 + i) for i, label in enumerate(symbols)} | {...: "..."}
    operand_subscripts = ["".join(letters[label] for label in labels) for labels in sublists]
    return "->".join(
        [",".join(operand_subscripts[: len(operands)]), *operand_subscripts[len(operands) :]]
    ), operands


def _parse_labels(subscript: str, ndim: int) -> Labels:
    """Return the labels of `ndim` axes. Ellipsis axes count back from -1, so they broadcast."""
    before, ellipsis, after = subscript.partition("...")
    ellipsis_ndim = ndim - len(before + after)
    if "." in before + after or ellipsis_ndim < 0 or (ellipsis_ndim and not ellipsis):
        raise _SubscriptError(f"{subscript!r} does not name {ndim} axes")
    return (*before, *range(-ellipsis_ndim, 0), *after)


@functools.lru_cache(1024)
def _parse_subscripts(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[list[Labels], Labels]:
    """Return the labels of each operand and of the result."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    operand_subscripts = inputs.split(",")
    if len(operand_subscripts) != len(shapes):
        raise _SubscriptError(f"it names {len(operand_subscripts)} operands, but got {len(shapes)}")
    terms = [
        _parse_labels(subscript, len(shape)) for subscript, shape in zip(operand_subscripts, shapes)
    ]
    sizes: dict[Hashable, int] = {}
    for label, size in zip(chain(*terms), chain(*shapes)):
        if sizes.get(label, 1) == 1:
            sizes[label] = size
        elif size not in (1, sizes[label]):
            name = label if isinstance(label, str) else "..."
            raise _SubscriptError(f"label {name!r} has sizes {sizes[label]} and {size}")
    if not arrow:
        counts = Counter(inputs.replace(",", "").replace(".", ""))
        output = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    ellipsis_ndim = sum(isinstance(label, int) for label in sizes) if "..." in output else 0
    out = _parse_labels(output, len(output.replace("...", "")) + ellipsis_ndim)
    if len(set(out)) < len(out) or not set(out) <= set(sizes):
        raise _SubscriptError(
            "each label of the output must be in an input, and in the output only once"
        )
    return terms, out


@functools.lru_cache(256)
def _optimize_path(
    terms: tuple[Labels, ...], out: Labels, shapes: tuple[Shape, ...], optimize: Any
) -> Path:
    import opt_einsum

    letters = {
        label: opt_einsum.get_symbol(i) for i, label in enumerate(dict.fromkeys(chain(*terms)))
    }
    *inputs, output = ("".join(letters[label] for label in term) for term in (*terms, out))
    subscripts = f"{','.join(inputs)}->{output}"
    return tuple(opt_einsum.contract_path(subscripts, *shapes, shapes=True, optimize=optimize)[0])


def _choose_path(terms: Sequence[Term], out: Labels, optimize: Any) -> Path:
    """Return the indices of the terms that each step contracts. Its result is appended to them."""
    if isinstance(optimize, list | tuple):
        return [step for step in optimize if not isinstance(step, str)]
    if len(terms) <= 2 or optimize is False:
        return [tuple(range(len(terms)))]
    arrays, labels = zip(*terms)
    return _optimize_path(
        labels, out, tuple(x.shape for x in arrays), "auto" if optimize is True else optimize
    )


def _extract_diagonals(x: Array, labels: Labels) -> Term:
    """Take diagonals of `x` until no label is repeated."""
    while len(set(labels)) < len(labels):
        label = max(labels, key=labels.count)
        first = labels.index(label)
        second = labels.index(label, first + 1)
        if x.shape[first] != x.shape[second]:
            raise make_error(
                ValueError,
                f"einsum repeats {label!r} on axes of different sizes.",
                describe_operand(x, "the operand"),
            )
        x, labels = diagonal(x, 0, first, second), (*remove_items(labels, (first, second)), label)
    return x, labels


def _sum_and_transpose(x: Array, labels: Labels, out: Labels) -> Array:
    """Evaluate the single-operand einsum `labels->out`."""
    reduction_axes = [axis for axis, label in enumerate(labels) if label not in out]
    return transpose(
        sum_axes(x, reduction_axes), map(remove_items(labels, reduction_axes).index, out)
    )


def _contract_with_dot_general(
    dot_general: Callable[..., Array], x: Array, lhs: Labels, y: Array, rhs: Labels, out: Labels
) -> Array:
    """Compute `contract` with `dot_general`, the user's replacement for `lax.dot_general`."""
    shared = [
        label
        for label in lhs
        if label in rhs and x.shape[lhs.index(label)] == y.shape[rhs.index(label)]
    ]
    batch, contracting = partition([label not in out for label in shared], shared)
    dimension_numbers = tuple(
        tuple(tuple(map(side.index, group)) for side in (lhs, rhs))
        for group in (contracting, batch)
    )
    left, right = ([label for label in side if label not in shared] for side in (lhs, rhs))
    product, labels = dot_general(x, y, dimension_numbers), (*batch, *left, *right)
    broadcast = [
        axis
        for axis, label in enumerate(labels)
        if labels.count(label) > 1 and product.shape[axis] == 1
    ]
    return _sum_and_transpose(sum_axes(product, broadcast), remove_items(labels, broadcast), out)


@cache_trace
def einsum(
    subscripts: Any, /, *operands: Any, out: None = None, optimize: Any = "auto",
    precision: Any = None, preferred_element_type: DTypeLike = None,
    _dot_general: Callable[..., Array] | None = None, out_sharding: Any = None,
) -> Array:  # fmt: skip
    """A sum of products in Einstein's notation: `einsum("ij,jk->ik", a, b)` is `a @ b`."""
    reject_out("einsum", out)
    subscripts, args = _normalize_arguments(subscripts, operands)
    if not args:
        raise make_error(ValueError, "einsum needs at least one operand.")
    if preferred_element_type is not None:
        args = list(widen_small_operands("einsum", args)[0])
    arrays = promote_contraction_operands("einsum", args, preferred_element_type)
    try:
        inputs, output = _parse_subscripts(subscripts, tuple(x.aval.shape for x in arrays))
    except _SubscriptError as cause:
        rows = [
            describe_operand(as_array(x), f"operand {i}", describe_hidden_axis(x))
            for i, x in enumerate(args)
        ]
        raise make_error(
            ValueError, f"einsum({subscripts!r}) does not fit: {cause}.", *rows
        ) from None
    product: Callable[..., Array] = functools.partial(contract, precision=precision)
    if _dot_general is not None:
        options = {"precision": precision, "preferred_element_type": preferred_element_type}
        product = functools.partial(
            _contract_with_dot_general, functools.partial(_dot_general, **options)
        )
    terms = list(map(_extract_diagonals, arrays, inputs))
    for step in _choose_path(terms, output, optimize):
        (x, lhs), *group = take_items(terms, sorted(step))
        terms = list(remove_items(terms, step))
        while group:
            y, rhs = group.pop(0)
            remaining_labels = [labels for _, labels in group + terms]
            needed = set(output).union(*remaining_labels)
            result_labels = (
                tuple(label for label in dict.fromkeys(lhs + rhs) if label in needed)
                if remaining_labels
                else output
            )
            x, lhs = product(x, lhs, y, rhs, result_labels), result_labels
        terms.append((x, lhs))
    if len(terms) > 1:
        raise make_error(ValueError, f"The path {optimize} leaves {len(terms)} operands, not one.")
    return asarray(_sum_and_transpose(*terms[0], output), preferred_element_type)


def einsum_path(subscripts: Any, /, *operands: Any, optimize: Any = "auto") -> tuple[Path, Any]:
    """The order in which `einsum` would contract the operands, and opt_einsum's `PathInfo`."""
    import opt_einsum

    subscripts, args = _normalize_arguments(subscripts, operands)
    if isinstance(optimize, bool):
        optimize = "optimal" if optimize else [tuple(range(len(args)))]
    path, path_info = opt_einsum.contract_path(
        subscripts, *map(shape, args), shapes=True, optimize=optimize
    )
    return path, path_info
