"""The reference interpreter: it runs primitives with NumPy and control flow in Python."""

import numpy as np

from pullback.control.branches import Switch
from pullback.control.scan import Scan
from pullback.control.while_loop import While
from pullback.core import dtypes
from pullback.core.array import Concrete
from pullback.core.primitive import Primitive
from pullback.core.tracing import Trace
from pullback.primitives.contraction import Contract
from pullback.primitives.reductions import Cumulative, Reduce

_GRID_DENOMINATOR = 16
_MAX_EXACT_SUM = 2**17
"""Sums of multiples of 1 / _GRID_DENOMINATOR are exact in float32 up to this magnitude."""


class InexactResult(Exception):
    """The result would depend on the order of a sum, which the compiler is free to choose."""


class Reference(Trace):
    """An interpreter that never compiles. If `exact`, a sum or product that rounds raises."""

    def __init__(self, exact):
        super().__init__("the reference")
        self.exact = exact

    def process(self, primitive, args):
        match primitive:
            case While(condition, body):
                constants, carry = (
                    args[: primitive.constant_count],
                    args[primitive.constant_count :],
                )
                while condition(*constants, *carry)[0].values:
                    carry = body(*constants, *carry)
                return carry
            case Switch(branches):
                return branches[np.clip(args[0].values, 0, len(branches) - 1)](*args[1:])
        if isinstance(primitive, Scan) or type(primitive).impl is Primitive.impl:
            return primitive.wrap_results(primitive.decompose(*args))
        types = primitive.wrap_results(primitive.abstract_eval(*[x.aval for x in args]))
        values = [x.values for x in args]
        with np.errstate(all="ignore"):
            if self.exact and values and dtypes.is_inexact(args[0].dtype):
                _require_exact(primitive, values)
            impl = _contract_widened if isinstance(primitive, Contract) else type(primitive).impl
            results = primitive.wrap_results(impl(primitive, *values))
            arrays = [
                np.asarray(y, dtypes.get_storage_dtype(t.dtype), "C")
                for y, t in zip(results, types)
            ]
        return list(map(Concrete, types, arrays))


def _widen(x):
    return x.astype({"c": np.complex128, "f": np.float64}.get(dtypes.get_kind(x.dtype), np.int64))


def contract_arrays(op, lhs, rhs):
    """Evaluate `op` in the operands' dtype. Window constraints become zero-padded gathers."""
    operands, labels = [lhs, rhs], [list(op.lhs), list(op.rhs)]
    for constraint in op.window_constraints:
        factors = dict(zip(constraint.labels, constraint.factors))
        candidates = [
            (side, x) for side in (0, 1) for x in constraint.labels if x in (op.lhs, op.rhs)[side]
        ]
        side, label = max(candidates, key=lambda candidate: op.extents[candidate[1]])
        others = tuple(x for x in constraint.labels if x != label)
        offsets = np.tensordot([factors[x] for x in others], np.indices(op.get_shape(others)), 1)
        indices, remainder = np.divmod(constraint.total - offsets, factors[label])
        in_bounds = (remainder == 0) & (indices >= 0) & (indices < op.extents[label])
        axis = labels[side].index(label)
        padded = np.insert(operands[side], op.extents[label], 0, axis)
        operands[side] = padded.take(np.where(in_bounds, indices, -1), axis)
        labels[side][axis : axis + 1] = others
    return np.asarray(
        np.einsum(operands[0], labels[0], operands[1], labels[1], op.out, optimize=True)
    )


def _contract_widened(op, lhs, rhs):
    """Evaluate `op` with 64-bit accumulation, and round once."""
    if 0 in op.extents:
        return np.zeros(op.get_shape(op.out), lhs.dtype)
    return contract_arrays(op, _widen(lhs), _widen(rhs)).astype(lhs.dtype)


def _require_exact(primitive, values):
    match primitive:
        case Contract():
            grid, bound = 4, _contract_widened(primitive, *[abs(_widen(x)) for x in values])
        case Reduce("add", axes) | Cumulative("add", axes):
            grid, bound = _GRID_DENOMINATOR, abs(_widen(values[0])).sum(axes)
        case Reduce("mul", axes) | Cumulative("mul", axes):
            grid, bound = 1, np.maximum(abs(_widen(values[0])), 1).prod(axes)
        case _:
            return
    on_grid = all((np.round(_widen(x) * grid) == _widen(x) * grid).all() for x in values)
    if not on_grid or not (bound <= _MAX_EXACT_SUM).all():
        raise InexactResult
