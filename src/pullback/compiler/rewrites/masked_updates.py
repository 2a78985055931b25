"""Makes `where(c, x.at[i].set(v), x)` and its gradient cost time proportional to the update."""

from collections.abc import Sequence
from typing import NamedTuple

from pullback.compiler import tuning
from pullback.compiler.rewrites.driver import Definition, Rules, get_definition, is_used_once
from pullback.compiler.rewrites.scatter_simplify import decompose_into_scatters
from pullback.compiler.rewrites.simplify import get_splat_constant, is_literal
from pullback.compiler.rewrites.slice_pushdown import find_iota_axis
from pullback.core.array import Array
from pullback.core.primitive import Primitive
from pullback.core.types import Shape, broadcast_shapes
from pullback.primitives.arithmetic import bit_not
from pullback.primitives.elementwise import Select, accumulate, scalar_like, select, where
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.shapes import Reshape, broadcast_to, reshape

rules = Rules()
_MAX_UPDATES = 8
"""The length of the longest chain of scatters that is matched. It bounds compile time."""


def _gather_flags(gather: Gather, condition: Array, shape: Shape, starts: Sequence[Array]) -> Array:
    """Return the windows of `condition`, which broadcasts to `shape`."""
    if condition.size == 1:
        return reshape(condition, ())
    return gather(broadcast_to(condition, shape), *starts)


def _apply_masked_scatter(x: Array, definition: Definition, condition: Array) -> Array | None:
    """Apply the scatter `definition` to `x` where `condition` holds, or return None."""
    scatter, (_, windows, *starts) = definition
    assert isinstance(scatter, Scatter)
    batch_ndim = windows.ndim - x.ndim
    if not starts or condition.ndim > x.ndim or starts[-1].dtype.kind != "i":
        return None
    is_first_iota = (scatter.axes[0], find_iota_axis(starts[0]), starts[0].size) == (
        0,
        -batch_ndim,
        len(x),
    )
    is_batched = is_first_iota and windows.shape[batch_ndim] == 1 and condition.ndim == x.ndim
    if condition.size == 1 or (is_batched and condition.size == len(condition) == len(x)):
        mask = reshape(condition, (condition.size, *[1] * (batch_ndim - 1))[:batch_ndim])
        return scatter(x, windows, *starts[:-1], where(mask, starts[-1], -1))  # -1 drops a window.
    is_sparse = tuning.MIN_SPARSITY_RATIO * max(windows.size, condition.size) <= x.size
    if not is_sparse or scatter.op not in ("set", "add") or x.dtype.kind not in "fiu":
        return None
    if broadcast_shapes(condition.shape, x.shape) != x.shape:
        return None
    gather = Gather(scatter.axes, windows.shape[batch_ndim:])
    # Adding -0.0 changes no value, not even the sign of a zero.
    unchanged = (
        gather(x, *starts)
        if scatter.op == "set"
        else scalar_like(x, -0.0 if x.dtype.kind == "f" else 0)
    )
    return scatter(
        x, select(_gather_flags(gather, condition, x.shape, starts), windows, unchanged), *starts
    )


def _list_scatters(x: Array, root: Array) -> list[Definition] | None:
    """Return the scatters, in order, that compute `x` from `root` and have no other use."""
    scatters: list[Definition] = []
    while x is not root:
        definition = get_definition(x)
        if not (definition and isinstance(definition.primitive, Scatter) and is_used_once(x)):
            return None
        if len(scatters) == _MAX_UPDATES:
            return None
        scatters.insert(0, definition)
        x = definition.args[0]
    return scatters


def _apply_masked(x: Array, scatters: list[Definition], condition: Array) -> Array | None:
    """Apply `scatters` to `x` where `condition` holds, or return None if one cannot be masked."""
    for definition in scatters:
        if (updated := _apply_masked_scatter(x, definition, condition)) is None:
            return None
        x = updated
    return x


@rules.register(Select)
def fold_select_into_scatter(
    op: Select, condition: Array, true: Array, false: Array
) -> Array | None:
    """Rewrite `select(condition, scatter(x), x)` as a scatter that drops the masked-out updates."""
    if scatters := _list_scatters(true, false):
        return _apply_masked(false, scatters, condition)
    if scatters := _list_scatters(false, true):
        return _apply_masked(true, scatters, bit_not(condition))
    return None


def _is_zero(x: Array) -> bool:
    constant = get_splat_constant(x)
    return constant is not None and is_literal(constant, 0)


def _match_mask(x: Array) -> tuple[Array, Array] | None:
    """Return `condition` and `source` if `x` is `select(condition, source, 0)`, for few flags."""
    match get_definition(x):
        case Definition(Select(), [condition, source, zero]) if _is_zero(zero):
            is_small = tuning.MIN_SPARSITY_RATIO * condition.size <= x.size
            return (condition, source) if is_small and source.shape == x.shape else None
    return None


class _MaskedCotangent(NamedTuple):
    """`select(condition, source, 0)`, with windows set to zero by `clears`, plus `additions`."""

    condition: Array
    source: Array
    clears: list[Definition]
    additions: list[Definition]
    """Scatters without their first operands."""


def _match_masked_cotangent(x: Array, depth: int = 0) -> _MaskedCotangent | None:
    if operands := _match_mask(x):
        return _MaskedCotangent(*operands, [], [])
    definition = get_definition(x) if depth < _MAX_UPDATES else None
    match definition:
        case Definition(Scatter("set"), [previous, windows, *_]) if _is_zero(windows):
            inner = _match_masked_cotangent(previous, depth + 1)
            if inner and not inner.additions:
                return inner._replace(clears=[*inner.clears, definition])
        case Definition(Scatter("add") as scatter, [previous, *args]):
            if inner := _match_masked_cotangent(previous, depth + 1):
                return inner._replace(additions=[*inner.additions, Definition(scatter, args)])
        case Definition(combiner, [a, b]) if combiner is accumulate and a.shape == b.shape:
            for dense, sparse in (a, b), (b, a):
                additions = decompose_into_scatters(sparse)
                if additions and (inner := _match_masked_cotangent(dense, depth + 1)):
                    return inner._replace(additions=inner.additions + additions)
    return None


@rules.register(Gather)
def gather_before_mask(op: Gather, x: Array, *starts: Array) -> Array | None:
    """Mask a few gathered elements instead of their source, which can then be updated in place."""
    term = _match_masked_cotangent(x)
    if term is None or term.additions:
        return None
    if (
        tuning.MIN_SPARSITY_RATIO * op.abstract_eval(x.aval, *[s.aval for s in starts]).size
        > x.size
    ):
        return None
    if (cleared := _apply_masked(term.source, term.clears, term.condition)) is None:
        return None
    return where(_gather_flags(op, term.condition, x.shape, starts), op(cleared, *starts), 0)


def _strip_reshape(x: Array) -> Array:
    match get_definition(x):
        case Definition(Reshape(), [source]):
            return source
    return x


def _is_negation(a: Array, b: Array) -> bool:
    match get_definition(_strip_reshape(a)):
        case Definition(producer, [operand]) if producer is bit_not and a.shape == b.shape:
            return _strip_reshape(operand) is _strip_reshape(b)
    return False


@rules.register(accumulate)
def merge_masked_cotangents(op: Primitive, a: Array, b: Array) -> Array | None:
    """Add the cotangents of a select's two operands, which share one array, by updating that."""
    first = _match_masked_cotangent(a)
    second = first and _match_masked_cotangent(b)
    if not first or not second or first.source is not second.source:
        return None
    if not (
        _is_negation(first.condition, second.condition)
        or _is_negation(second.condition, first.condition)
    ):
        return None
    total = first.source
    for term in first, second:
        if (cleared := _apply_masked(total, term.clears, term.condition)) is None:
            return None
        total = cleared
    for scatter, args in first.additions + second.additions:
        total = scatter(total, *args)
    return total
