"""Building and rewriting element expressions. No simplification here can change a result's bits."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from pullback.core import dtypes
from pullback.core.dtypes import DType
from pullback.expr import index_ops
from pullback.expr.index_ops import as_index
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
    Load,
    Reduction,
    memoize_exprs,
    walk,
)

_MAX_UNROLLED_TERMS = 4
_FLOAT_ARITHMETIC_OPS = {"add", "sub", "mul", "div", "neg", "fma"}
"""The most frequent operations. On floats they have no exact simplification to search for."""


def constant(value: Any, dtype: DType) -> Expr:
    dtype = dtypes.get_storage_dtype(dtype)
    scalar = np.asarray(value).astype(dtype)
    if dtypes.is_pair(dtype):
        real_dtype = dtypes.to_real(dtype)
        parts = [constant(part, real_dtype) for part in scalar.reshape(1).view(real_dtype)]
        return Apply.make("complex", tuple(parts), dtype)
    return Constant.make(scalar.tobytes(), dtype)


TRUE, FALSE = constant(True, dtypes.bool_), constant(False, dtypes.bool_)


def is_zero(x: Expr) -> bool:
    return isinstance(x, Constant) and not any(x.bits)


def get_identity(op: str, dtype: DType) -> Any:
    """Return the identity element of `op` for `dtype`."""
    if op in ("add", "or", "xor", "mul"):
        return int(op == "mul")
    if op == "and":
        return ~np.zeros((), dtype)
    if dtypes.get_kind(dtype) == "b":
        return op == "min"
    if dtypes.is_inexact(dtype):
        return np.inf if op == "min" else -np.inf
    return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min


def make_nonnegative_check(index: AffineExpr) -> Expr:
    if index.low >= 0 or index.high < 0:
        return TRUE if index.low >= 0 else FALSE
    return Apply.make("nonnegative", (index,), dtypes.bool_)


@memoize_exprs
def make_bounds_check(index: AffineExpr, size: int) -> Expr:
    """Return the expression `0 <= index < size`."""
    return make_conjunction(
        [make_nonnegative_check(index), make_nonnegative_check(size - 1 - index)]
    )


def make_conjunction(conditions: Iterable[Expr]) -> Expr:
    total = TRUE
    for condition in conditions:
        total = apply("and", total, condition)
    return total


def select(condition: Expr, true: Expr, false: Expr) -> Expr:
    return apply("select", condition, true, false, dtype=true.dtype)


def convert(x: Expr, dtype: DType) -> Expr:
    return apply("convert", x, dtype=dtype)


def apply(op: str, *args: Expr, dtype: DType | None = None) -> Expr:
    """Return the simplified `op(*args)`. `dtype` defaults to that of the first argument."""
    dtype = dtypes.get_storage_dtype(dtype or args[0].dtype)
    if dtype.kind == "f" and op in _FLOAT_ARITHMETIC_OPS:
        return Apply.make(op, args, dtype)
    return _apply_simplified(op, args, dtype)


@memoize_exprs
def _apply_simplified(op: str, args: tuple[Expr, ...], dtype: DType) -> Expr:
    simplified = _simplify_operation(op, args, dtype) or _simplify_as_index(op, args)
    return simplified or Apply.make(op, args, dtype)


def _simplify_operation(op: str, args: Sequence[Expr], dtype: DType) -> Expr | None:
    match op, args:
        case "nonnegative", [AffineExpr() as index]:
            return make_nonnegative_check(index)
        case "select", [condition, true, false]:
            if true is false or isinstance(condition, Constant):
                return false if condition is FALSE else true
            if (true, false) == (TRUE, FALSE):
                return condition
            if isinstance(true, Apply) and (true.op, *true.args[:1]) == ("select", condition):
                return select(condition, true.args[1], false)
            if dtypes.is_pair(dtype):
                parts = [
                    select(condition, get_complex_part(p, true), get_complex_part(p, false))
                    for p in ("real", "imag")
                ]
                return apply("complex", *parts, dtype=dtype)
        case "and" | "or", [Constant() as known, other] | [other, Constant() as known]:
            if dtype == dtypes.bool_:
                return other if (known is TRUE) == (op == "and") else known
        case "accumulate", [a, b] if is_zero(a) or is_zero(b):
            return b if is_zero(a) else a
        case "real" | "imag", [Apply("complex", [real, imag])]:
            return real if op == "real" else imag
        case "convert" | "bitcast", [x] if x.dtype == dtype and not isinstance(x, AffineExpr):
            return x
        case "convert", [x] if (affine := as_index(x)) is not None:
            if not affine.terms:
                return constant(affine.offset, dtype)
            return Apply.make("convert", (affine,), dtype)
    return None


def get_complex_part(component: str, z: Expr) -> Expr:
    """Return the `component`, "real" or "imag", of the complex `z`."""
    return apply(component, z, dtype=dtypes.to_real(z.dtype))


def _simplify_as_index(op: str, args: Sequence[Expr]) -> Expr | None:
    """Express integer `op` as index arithmetic, whose bounds decide many comparisons."""
    match op, args:
        case "min", [Apply("max", [x, Constant() as lower]), Constant() as upper] if (
            not x.free_vars
        ):
            bounds = as_index(lower), as_index(upper)  # A clamped scalar has a range too.
            if bounds[0] and bounds[1] and bounds[0].offset <= bounds[1].offset:
                return convert(index_ops.clamp(x, bounds[0].offset, bounds[1].offset), x.dtype)
    if len(args) != 2 or (a := as_index(args[0])) is None or (b := as_index(args[1])) is None:
        return None
    match op:
        case "lt" | "le":
            return make_nonnegative_check(b - a - (op == "lt"))
        case "eq":
            return make_bounds_check(a - b, 1)
        case "add" | "sub":
            result = a + b if op == "add" else a - b
        case "mul" if not (a.terms and b.terms):
            result = b * a.offset if b.terms else a * b.offset
        case "div" | "rem" if a.low >= 0 and not b.terms and b.offset > 0:
            result = (index_ops.divide if op == "div" else index_ops.remainder)(a, b.offset)
        case "max" | "min" if not b.terms:
            low, high = (b.offset, 2**62) if op == "max" else (-(2**62), b.offset)
            result = index_ops.clamp(a, low, high)
        case _:
            return None
    return convert(result, args[0].dtype) if index_ops.fits_dtype(result, args[0]) else None


def build_reduction(
    op: str, extents: Sequence[int], indices: Indices, body: Callable[[Indices], Expr]
) -> Expr:
    """Reduce `body` with `op` over the nonzero `extents`, nested inside the loops of `indices`."""
    if (count := math.prod(extents)) <= _MAX_UNROLLED_TERMS:
        terms = [
            body(index_ops.unflatten(index_ops.make_constant_index(n), extents))
            for n in range(count)
        ]
        return combine_terms(op, terms)
    iter_vars = index_ops.make_inner_vars(extents, indices)
    return make_reduction(op, iter_vars, body(index_ops.make_indices(iter_vars)))


def combine_terms(op: str, terms: Sequence[Expr]) -> Expr:
    return functools.reduce(functools.partial(apply, op), terms)


def make_reduction(op: str, iter_vars: Iterable[IterVar], body: Expr) -> Expr:
    iter_vars = tuple(var for var in iter_vars if var.extent > 1)
    return Reduction.make(op, iter_vars, body) if iter_vars else body


def replace_operands(expr: Expr, operands: Sequence[Any]) -> Expr:
    """Return `expr` with new `operands`, simplified. An `IndexTerm` may become an `AffineExpr`."""
    if type(expr) is Apply:  # The frequent classes are tested first, since `match` is slower.
        return apply(expr.op, *operands, dtype=expr.dtype)
    if type(expr) is Load:
        return Load.make(expr.array, tuple(operands), expr.dtype)
    match expr:
        case AffineExpr(terms, offset):
            return index_ops.dot(tuple(map(_to_affine, operands)), [k for _, k in terms]) + offset
        case Reduction(op, iter_vars):
            return Reduction.make(op, iter_vars, operands[0])
        case FloorDiv(_, divisor):
            return index_ops.divide(operands[0], divisor)
        case FloorMod(_, divisor):
            return index_ops.remainder(operands[0], divisor)
        case Clamp(_, low, high):
            return index_ops.clamp(operands[0], low, high)
    return expr


def _to_affine(x: Any) -> AffineExpr:
    return x if isinstance(x, AffineExpr) else AffineExpr.from_terms([(x, 1)])


def substitute(roots: Sequence[Expr], values: Mapping[IterVar, AffineExpr]) -> list[Any]:
    """Return `roots` with iteration variables replaced by `values`."""
    new: dict[Expr, Expr] = dict(values.items())

    for expr in _list_dependent_exprs(tuple(roots), frozenset(values)):
        if expr not in new:
            if isinstance(expr, Reduction):
                new[expr] = _substitute_in_reduction(expr, values)
            else:
                new[expr] = replace_operands(expr, [new.get(x, x) for x in expr.operands])
    return [new.get(root, root) for root in roots]


@memoize_exprs
def _list_dependent_exprs(roots: tuple[Expr, ...], iter_vars: frozenset[IterVar]) -> list[Expr]:
    """Return in postorder the subexpressions outside reductions that depend on `iter_vars`."""
    exprs = walk(
        roots, lambda x: type(x) is not Reduction and not x.free_vars.isdisjoint(iter_vars)
    )
    return [x for x in exprs if not x.free_vars.isdisjoint(iter_vars)]


def _substitute_in_reduction(reduction: Reduction, values: Mapping[IterVar, AffineExpr]) -> Expr:
    """Substitute `values` in `reduction`, renaming its bound variables to avoid capture."""
    outer = {var: values.get(var, var.index) for var in reduction.free_vars}
    iter_vars = index_ops.make_inner_vars(
        [c.extent for c in reduction.iter_vars], tuple(outer.values())
    )
    inner = dict(zip(reduction.iter_vars, index_ops.make_indices(iter_vars)))
    return Reduction.make(reduction.op, iter_vars, substitute([reduction.body], outer | inner)[0])


def rewrite(roots: Sequence[Expr], rule: Callable[[Expr], Expr]) -> list[Any]:
    """Return `roots` with `rule` applied to every subexpression, bottom-up."""
    new: dict[Expr, Expr] = {}
    for expr in walk(roots):
        operands = tuple([new[x] for x in expr.operands])
        new[expr] = rule(expr if operands == expr.operands else replace_operands(expr, operands))
    return [new[root] for root in roots]
