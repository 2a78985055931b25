"""Index arithmetic, simplified by the ranges of the iteration variables.

Most divisions that reshapes introduce cancel here, which keeps accesses affine and contiguous.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from pullback.expr.nodes import (
    AffineExpr,
    Apply,
    Clamp,
    Constant,
    Expr,
    FloorDiv,
    FloorMod,
    Indices,
    IterVar,
    memoize_exprs,
)


@memoize_exprs
def make_constant_index(value: int) -> AffineExpr:
    return AffineExpr.make((), value)


def make_iter_vars(extents: Iterable[int], depth: int = 0) -> tuple[IterVar, ...]:
    """Return an `IterVar` per extent. Loop nests of equal shape and `depth` share variables."""
    return _make_iter_vars(tuple(extents), depth)


@memoize_exprs
def _make_iter_vars(extents: tuple[int, ...], depth: int) -> tuple[IterVar, ...]:
    return tuple(IterVar.make(depth, ordinal, extent) for ordinal, extent in enumerate(extents))


def count_iterations(iter_vars: Iterable[IterVar]) -> int:
    """Return the total trip count of the loop nest over `iter_vars`."""
    return math.prod([var.extent for var in iter_vars])


def make_inner_vars(extents: Iterable[int], indices: Indices) -> tuple[IterVar, ...]:
    """Return iteration variables nested deeper than all those that `indices` depend on."""
    depths = [var.depth for index in indices for var in index.free_vars]
    return make_iter_vars(extents, max([0, *depths]) + 1)


def make_indices(iter_vars: Iterable[IterVar]) -> Indices:
    return tuple([var.index for var in iter_vars])


def iterate_domain(iter_vars: Sequence[IterVar]) -> Iterator[dict[IterVar, AffineExpr]]:
    """Yield the values of `iter_vars` at each iteration, in row-major order."""
    for point in itertools.product(*[range(var.extent) for var in iter_vars]):
        yield dict(zip(iter_vars, map(make_constant_index, point)))


def _split_multiples(index: AffineExpr, divisor: int) -> tuple[AffineExpr, AffineExpr]:
    """Return (quotient, rest) such that `index == quotient * divisor + rest`."""
    quotient = tuple((term, k // divisor) for term, k in index.terms if k % divisor == 0)
    rest = tuple((term, k) for term, k in index.terms if k % divisor)
    carry = AffineExpr.make(rest, index.offset).low // divisor
    return AffineExpr.make(quotient, carry), AffineExpr.make(rest, index.offset - carry * divisor)


def _find_common_factor(index: AffineExpr, divisor: int) -> int:
    """Return a factor of `divisor` for which `_split_multiples` leaves `rest < factor`, or 1."""
    factors = sorted({math.gcd(k, divisor) for _, k in index.terms} - {1}, reverse=True)
    return next(
        (factor for factor in factors if _split_multiples(index, factor)[1].high < factor), 1
    )


@memoize_exprs
def divide(index: AffineExpr, divisor: int) -> AffineExpr:
    """Return `index // divisor`."""
    quotient, rest = _split_multiples(index, divisor)
    if rest.high < divisor:
        return quotient
    if (factor := _find_common_factor(rest, divisor)) > 1:
        return quotient + divide(_split_multiples(rest, factor)[0], divisor // factor)
    match rest:
        case AffineExpr([(FloorDiv(inner, first), 1)], 0):
            return quotient + divide(inner, first * divisor)
    return quotient + AffineExpr.from_terms([(FloorDiv.make(rest, divisor), 1)])


@memoize_exprs
def remainder(index: AffineExpr, divisor: int) -> AffineExpr:
    """Return `index % divisor`."""
    _, rest = _split_multiples(index, divisor)
    if rest.high < divisor:
        return rest
    if (factor := _find_common_factor(rest, divisor)) > 1:
        quotient, offset = _split_multiples(rest, factor)
        return remainder(quotient, divisor // factor) * factor + offset
    match rest:
        case AffineExpr([(FloorMod(inner, first), 1)], 0) if first % divisor == 0:
            return remainder(inner, divisor)
    return AffineExpr.from_terms([(FloorMod.make(rest, divisor), 1)])


def compute_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the row-major strides of `shape`, in elements."""
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def dot(indices: Indices, coefficients: Sequence[int]) -> AffineExpr:
    """Return the dot product of `indices` and `coefficients`, merging `x // n * n + x % n` to
    `x`.
    """
    return _compute_dot(tuple(indices), tuple(coefficients))


@memoize_exprs
def _compute_dot(indices: Indices, coefficients: tuple[int, ...]) -> AffineExpr:
    terms, offset = [], 0
    for index, coefficient in zip(indices, coefficients):
        offset += index.offset * coefficient
        for term, k in index.terms:
            terms.append((term, k * coefficient))
    total = AffineExpr.from_terms(terms, offset)
    while (merged := _merge_div_mod(total)) is not None:
        total = merged
    return total


def _merge_div_mod(total: AffineExpr) -> AffineExpr | None:
    for term, k in total.terms:
        if isinstance(term, FloorMod):
            quotient, scale = divide(term.index, term.divisor), k * term.divisor
            if all((x, n * scale) in total.terms for x, n in quotient.terms):
                removed = [(term, -k), *[(x, -n * scale) for x, n in quotient.terms]]
                return AffineExpr.from_terms(
                    [*total.terms, *removed, *[(x, n * k) for x, n in term.index.terms]],
                    total.offset - quotient.offset * scale + term.index.offset * k,
                )
    return None


def flatten(indices: Indices, shape: Sequence[int]) -> AffineExpr:
    return dot(indices, compute_strides(shape))


def unflatten(flat: AffineExpr, shape: Sequence[int]) -> Indices:
    """Return the indices of the row-major offset `flat` in an array of `shape`."""
    return _unflatten_offset(flat, tuple(shape))


@memoize_exprs
def _unflatten_offset(flat: AffineExpr, shape: tuple[int, ...]) -> Indices:
    indices = []
    for size in shape[:0:-1]:
        indices.append(remainder(flat, size))
        flat = divide(flat, size)
    return (flat, *reversed(indices))[: len(shape)]


def as_index(value: Expr) -> AffineExpr | None:
    """Return the integer `value` as an `AffineExpr`, or None if it is not known to be affine."""
    match value:
        case AffineExpr():
            return value
        case Apply("convert", [AffineExpr() as index], dtype) if fits_dtype(index, value):
            return index
        case Constant(_, dtype) if dtype.kind in "iu" and abs(int(value.value)) < 2**48:
            return make_constant_index(int(value.value))
    return None


def fits_dtype(index: AffineExpr, like: Expr) -> bool:
    """Whether the dtype of `like` is an integer that holds every value of `index`."""
    kind, bits = like.dtype.kind, min(8 * like.dtype.itemsize, 50)
    low, end = (0, 2**bits) if kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1))
    return kind in "iu" and low <= index.low and index.high < end


@memoize_exprs
def clamp(value: Expr, low: int, high: int) -> AffineExpr:
    """Return the integer `value` clamped to [low, high], as an `AffineExpr`."""
    index = as_index(value)
    if index is None:
        return AffineExpr.from_terms([(Clamp.make(value, low, high), 1)])
    if low <= index.low and index.high <= high:
        return index
    low, high = min(max(index.low, low), high), max(min(index.high, high), low)
    return AffineExpr.from_terms([(Clamp.make(index, low, high), 1)])


def has_constant_strides(index: AffineExpr) -> bool:
    """Whether `index` is affine in all iteration variables. Its origin may be a run-time value."""
    return all(isinstance(term, IterVar) or not term.free_vars for term, _ in index.terms)


def get_stride(index: AffineExpr, var: IterVar) -> int | None:
    """Return the coefficient of `var` in `index`, or None if `index` is not affine in `var`."""
    stride = 0
    for term, k in index.terms:
        if term is var:
            stride = k
        elif var in term.free_vars:
            return None
    return stride
