"""The target-independent part of lowering scalar expressions to the loop IR."""

from collections.abc import Mapping, Sequence
from typing import Self

from pullback.compiler.stages.ir import Buffer
from pullback.core import dtypes
from pullback.expr import scalar_ops
from pullback.expr.nodes import (
    AffineExpr,
    Apply,
    Clamp,
    Constant,
    Expr,
    FloorDiv,
    FloorMod,
    IndexTerm,
    IterVar,
    Load,
    Reduction,
    walk,
)
from pullback.loops import arithmetic
from pullback.loops.builder import Builder
from pullback.loops.ir import I64, Type, Value


class ExprEmitter:
    """A scope in a function, with the values of the iteration variables and expressions in it.

    Each target subclasses it to emit index arithmetic, loads and reductions.
    """

    has_float16_conversion = False

    def __init__(self, b: Builder, pointers: Mapping[Buffer, Value], fixed: set[Buffer]) -> None:
        self.b, self.pointers = b, pointers
        self.read_only_buffers = fixed
        """The buffers that do not change while the function runs."""
        self.iter_var_values: dict[IterVar, Value] = {}
        self.value_cache: dict[Expr, Value] = {}

    def emit_index(self, index: AffineExpr) -> Value:
        """Emit `index` as an integer of any width that can represent it."""
        raise NotImplementedError

    def _emit_iter_var(self, iter_var: IterVar) -> Value:
        raise NotImplementedError

    def _emit_load(self, load: Load) -> Value:
        raise NotImplementedError

    def _emit_reductions(self, reductions: Sequence[Reduction]) -> None:
        """Emit `reductions`, which have equal iteration variables, and cache their values."""
        raise NotImplementedError

    def is_vectorized(self, expr: Expr) -> bool:
        """Whether `expr` has a vector value in this scope."""
        return False

    def make_child_scope(self) -> Self:
        """Return a scope for a loop or branch body, whose cached values do not escape it."""
        scope = object.__new__(type(self))  # `copy.copy` takes five times as long.
        vars(scope).update(vars(self), value_cache=self.value_cache.copy())
        return scope

    def emit_expr(self, root: Expr) -> Value:
        cache = self.value_cache
        if root in cache:
            return cache[root]
        if type(root) is not Apply:
            value = cache[root] = self._emit_uncached_expr(root)
            return value
        for expr in walk(
            [root], lambda x: isinstance(x, Apply) and x not in cache and x.op != "nonnegative"
        ):
            if expr not in cache:
                cache[expr] = self._emit_uncached_expr(expr)
        return cache[root]

    def emit_identity(self, op: str, dtype: dtypes.DType) -> Value:
        return self.emit_expr(scalar_ops.constant(scalar_ops.get_identity(op, dtype), dtype))

    def _emit_uncached_expr(self, expr: Expr) -> Value:
        if type(expr) is Apply and expr.op != "nonnegative":  # Faster than a class pattern.
            values = [self.value_cache[x] for x in expr.args]
            return arithmetic.emit_scalar_op(
                self.b,
                expr.op,
                values,
                expr.args[-1].dtype,
                expr.dtype,
                self.has_float16_conversion,
            )
        if type(expr) is Load:
            return arithmetic.from_memory(
                self._emit_load(expr), expr.dtype, self.has_float16_conversion
            )
        match expr:
            case Apply("nonnegative", [AffineExpr() as index]):
                return self.emit_index(index) >= 0  # type: ignore[no-any-return]
            case Constant(_, dtype):
                scalar = float(expr.value) if dtypes.is_inexact(dtype) else int(expr.value)
                return self.b.constant(scalar, arithmetic.get_register_type(dtype))
            case AffineExpr():
                return self.emit_index(expr)
        assert isinstance(expr, Reduction)
        self.hoist_reductions([expr])
        return self.value_cache[expr]

    def _emit_index_term(self, term: IndexTerm) -> Value:
        if term not in self.value_cache:
            self.value_cache[term] = self._emit_uncached_index_term(term)
        return self.value_cache[term]

    def _emit_uncached_index_term(self, term: IndexTerm) -> Value:
        b = self.b
        match term:
            case FloorDiv(index, divisor) | FloorMod(index, divisor):
                assert index.low >= 0
                value = self.emit_index(index)
                unsigned = b.bitcast(value, Type("u", value.type.bits))
                return b.bitcast(
                    b.op("div" if isinstance(term, FloorDiv) else "rem", unsigned, divisor),
                    value.type,
                )
            case Clamp(inner, low, high):
                value = self.emit_expr(inner)
                if value.type.kind == "u" or value.type.bits < 32 or high >= 2**31:
                    wide = b.op("min", value, 2**62) if value.type[:2] == ("u", 64) else value
                    value = b.cast(wide, I64)
                return b.op("min", b.op("max", value, low), high)
        assert isinstance(term, IterVar)
        return self._emit_iter_var(term)

    def hoist_reductions(self, roots: Sequence[Expr]) -> None:
        """Emit each reduction in `roots` whose free variables are bound in this scope.

        Independent reductions with equal iteration variables are fused into one loop.
        """
        if not any(type(x) is Reduction for x in walk(roots)):
            return
        depths: dict[Expr, int] = {}
        groups: dict[tuple[int, tuple[IterVar, ...], bool], list[Reduction]] = {}
        for expr in walk(roots, lambda x: x not in self.value_cache):
            depths[expr] = max([0, *[depths.get(x, 0) for x in expr.operands]])
            if (
                isinstance(expr, Reduction)
                and expr not in self.value_cache
                and expr.free_vars <= self.iter_var_values.keys()
            ):
                depths[expr] += 1
                groups.setdefault(
                    (depths[expr], expr.iter_vars, self.is_vectorized(expr)), []
                ).append(expr)
        for key in sorted(groups, key=lambda key: key[0]):
            self._emit_reductions(groups[key])
