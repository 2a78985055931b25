"""Exact simplifications: none of them changes a bit of any result."""

import operator
from collections.abc import Sequence

from pullback.compiler import tuning
from pullback.compiler.rewrites.driver import Definition, Rules, get_definition
from pullback.core import dtypes
from pullback.core.array import Array, Concrete
from pullback.core.primitive import Primitive
from pullback.core.staging import StagedTracer
from pullback.core.tracing import EAGER, use_trace
from pullback.core.tuples import take_items
from pullback.loops.costs import get_op_cycles
from pullback.primitives.arithmetic import add, div, mul
from pullback.primitives.elementwise import (
    Convert,
    Elementwise,
    Pointwise,
    Select,
    accumulate,
    apply_by_parts,
    imag,
    make_complex,
    real,
    select,
    where,
)
from pullback.primitives.shapes import (
    Broadcast,
    Empty,
    Reshape,
    Transpose,
    broadcast_to,
    reshape,
    transpose,
)
from pullback.primitives.slices import Pad, Slice

rules = Rules()


def is_literal(x: Array, constant: float) -> bool:
    if type(x) is not Concrete or dtypes.get_kind(x.aval.dtype) not in "iuf":
        return False
    return bool(x.values.item() == constant)


def get_splat_constant(x: Array) -> Concrete | None:
    """Return the scalar constant that every element of `x` equals, or None."""
    definition = get_definition(x)
    if definition is not None and isinstance(definition.primitive, (Broadcast, Reshape)):
        x = definition.args[0]
    return x if type(x) is Concrete else None


@rules.register(Pointwise)
def fold_constants(op: Pointwise, *args: Array) -> Array | Sequence[Array] | None:
    for x in args:
        if type(x) is StagedTracer:
            return None
    types = [x.aval for x in args]
    if (
        not op.folds_by_formula
        and all(type(x) is Concrete for x in args)
        and op.runs_on_numpy(types, types)
    ):
        with use_trace(EAGER):
            return op.bind(*args) if op.multiple_results else op(*args)
    return None


@rules.register(Pointwise)
def sink_broadcast(op: Pointwise, *args: Array) -> Array | None:
    """Apply `op` before broadcasting its operands, so that it computes fewer elements."""
    for x in args:
        if (definition := get_definition(x)) and type(definition[0]) in (Broadcast, Reshape):
            break
    else:
        return None
    sources = list(map(_strip_broadcast, args))
    if op.multiple_results or all(map(operator.is_, args, sources)):
        return None
    return broadcast_to(op(*sources), op.get_broadcast_shape([x.aval for x in args]))


def _strip_broadcast(x: Array) -> Array:
    if (definition := get_definition(x)) is None:
        return x
    if isinstance(definition.primitive, Broadcast):
        return definition.args[0]
    constant = get_splat_constant(x) if isinstance(definition.primitive, Reshape) else None
    return x if constant is None else constant


@rules.register(Elementwise)
def sink_select(op: Elementwise, *args: Array) -> Array | None:
    """Apply an expensive unary `op` to the small operands of a select, as in `xlogy`."""
    match get_definition(args[0]) if len(args) == 1 and get_op_cycles(op.name) > 4 else None:
        case Definition(Select(), [condition, a, b]) if 4 * (a.size + b.size) < args[0].size:
            return select(condition, op(a), op(b))
    return None


@rules.register(mul, div)
def remove_multiply_by_one(op: Primitive, x: Array, y: Array) -> Array | None:
    return x if is_literal(y, 1) else y if op is mul and is_literal(x, 1) else None


@rules.register(accumulate)
def remove_add_zero(op: Primitive, x: Array, y: Array) -> Array | None:
    return x if is_literal(y, 0) else y if is_literal(x, 0) else None


@rules.register(add)
def remove_zero_added_to_square(op: Primitive, x: Array, y: Array) -> Array | None:
    """Fold `a * a + 0`, as in `real(a)**2 + imag(a)**2`. It is exact: a square is never -0."""
    for square, zero in (x, y), (y, x):
        match get_definition(square) if is_literal(zero, 0) else None:
            case Definition(producer, [a, b]) if producer is mul and a is b:
                return square
    return None


@rules.register(real, imag)
def fold_complex_part(op: Primitive, z: Array) -> Array | None:
    """Fold `real` or `imag` of `make_complex`, so that the parts are stored without shuffles."""
    match get_definition(z):
        case Definition(producer, parts) if producer is make_complex:
            return broadcast_to(parts[op is imag], z.shape)
    return None


@rules.register(Reshape, Transpose, Slice, Pad)
def sink_make_complex(op: Primitive, z: Array) -> Array | None:
    match get_definition(z):
        case Definition(producer) if producer is make_complex:
            return apply_by_parts(op)(z)
    return None


@rules.register(Select)
def fold_constant_select(op: Select, condition: Array, true: Array, false: Array) -> Array | None:
    if type(condition) is not Concrete:
        return None
    return broadcast_to(
        true if condition.values else false, op.get_broadcast_shape([true.aval, false.aval])
    )


def _list_scalings(x: Array, source: Array) -> list[Definition] | None:
    """Return the at most 2 operations, each with its small factor, that make `x` from `source`."""
    scalings: list[Definition] = []
    while x is not source:
        match get_definition(x) if len(scalings) < 2 else None:
            case Definition(op, [a, b]) if op is mul or op is div:
                x, factor = (b, a) if op is mul and b.size > a.size else (a, b)
            case _:
                return None
        if tuning.MIN_SPARSITY_RATIO * factor.size > x.size:
            return None
        scalings.insert(0, Definition(op, [factor]))
    return scalings


@rules.register(Select)
def select_scale_factor(op: Select, condition: Array, true: Array, false: Array) -> Array | None:
    """Rewrite `select(c, x, x * s)`, as in clipping, to the product `x * select(c, 1, s)`."""
    if true.dtype.kind != "f" or tuning.MIN_SPARSITY_RATIO * condition.size > true.size:
        return None
    for x, scaled in (true, false), (false, true):
        if scalings := _list_scalings(scaled, x):
            is_true_unscaled = x is true
            for scale, (factor,) in scalings:
                x = scale(
                    x,
                    where(condition, 1, factor)
                    if is_true_unscaled
                    else where(condition, factor, 1),
                )
            return x
    return None


@rules.register(Convert)
def remove_weak_type_convert(op: Convert, x: Array) -> Array | None:
    """Remove a conversion that changes only `weak_type`, which is irrelevant after tracing."""
    return x if x.dtype == op.dtype else None


@rules.register(Reshape, Transpose, Slice, Broadcast)
def fold_constant_view(op: Primitive, x: Array) -> Array | None:
    constant = get_splat_constant(x)
    if constant is None or (constant is x and isinstance(op, Broadcast)):
        return None
    return broadcast_to(constant, op.abstract_eval(x.aval).shape)


@rules.register(Reshape, Transpose, Broadcast)
def fold_empty_view(op: Primitive, x: Array) -> Array | None:
    match get_definition(x):
        case Definition(Empty()):
            return Empty(op.abstract_eval(x.aval))()
    return None


@rules.register(Pad)
def fold_zero_pad(op: Pad, x: Array) -> Array | None:
    constant = get_splat_constant(x)
    return (
        broadcast_to(constant, op.shape)
        if constant is not None and not any(constant.values.tobytes())
        else None
    )


@rules.register(Reshape)
def merge_reshapes(outer: Reshape, x: Array) -> Array | None:
    match get_definition(x):
        case Definition(Reshape(), [source]):
            return reshape(source, outer.shape)
    return None


@rules.register(Broadcast)
def merge_broadcasts(outer: Broadcast, x: Array) -> Array | None:
    match get_definition(x):
        case Definition(Broadcast(), [source]):
            return broadcast_to(source, outer.shape)
    return None


@rules.register(Transpose)
def merge_transposes(outer: Transpose, x: Array) -> Array | None:
    match get_definition(x):
        case Definition(Transpose(inner), [source]):
            return transpose(source, take_items(inner, outer.order))
    return None
