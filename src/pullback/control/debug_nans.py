"""Eager execution that tags each NaN with its origin (see `core.nan_payloads`).

Compiled code runs unchanged. Only if it produces a new NaN is it run again, node by node.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.control.branches import Switch
from pullback.control.call import Call
from pullback.control.custom_derivatives import TransformOnlyCall
from pullback.control.graph_utils import remove_effects
from pullback.control.scan import Scan
from pullback.control.while_loop import While
from pullback.core import hooks, nan_payloads, settings
from pullback.core.array import Array, Concrete
from pullback.core.nan_payloads import NOT_NAN, UNKNOWN, Origin, OriginIds
from pullback.core.primitive import Primitive
from pullback.core.source_info import BackwardSource, get_current_source
from pullback.core.staging import trace_closed
from pullback.core.tracing import EAGER
from pullback.primitives.collectives import uses_process_collective
from pullback.primitives.elementwise import Bitcast, Select

_HIGHER_ORDER_PRIMITIVES = Call, Switch, Scan, While


def _process_primitive(primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
    if uses_process_collective(primitive):  # One process cannot run it again alone.
        outs = EAGER.process(primitive, args, track_nans=False)
        return [
            _tag_nans(y, _mark_nans_unknown(y), primitive, ()) if type(y) is Concrete else y
            for y in outs
        ]
    outs = _run_with_tracking(primitive, args)
    for x in args:
        nan_payloads.unread_arrays.alive.discard(id(x))
    nan_payloads.unread_arrays.latest = [y for y in outs if nan_payloads.has_nan(y.values)]
    for y in nan_payloads.unread_arrays.latest:
        nan_payloads.unread_arrays.alive.setdefault(id(y), y)
    return outs


def _mark_nans_unknown(y: Concrete) -> OriginIds:
    return np.where(y.values != y.values, UNKNOWN, NOT_NAN).astype(np.int32)


def _run_with_tracking(primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
    if isinstance(primitive, TransformOnlyCall):
        return primitive.graph(*args)
    pure_primitive: Primitive = primitive
    if isinstance(primitive, _HIGHER_ORDER_PRIMITIVES) and primitive.effectful:
        try:
            pure_graph = remove_effects(trace_closed(primitive.bind, [x.aval for x in args]))
        except NotImplementedError:  # Its effects cannot be removed, so it must run only once.
            return _interpret_stepwise(primitive, args)
        pure_primitive = pure_graph.nodes[0].primitive if pure_graph.nodes else primitive
    with settings.override(debug_nans=False):
        outs = EAGER.process(primitive, args)
    if isinstance(primitive, Bitcast) or not any(nan_payloads.has_nan(y.values) for y in outs):
        return outs
    # Hardware propagates NaN payloads. A payload that no operand had is spurious.
    input_ids = [nan_payloads.read_origin_ids(x.values) for x in args]
    known_ids = np.concatenate(
        [[NOT_NAN], *(origin_ids[origin_ids < UNKNOWN] for origin_ids in input_ids)]
    )
    output_ids = [nan_payloads.read_origin_ids(y.values) for y in outs]
    output_ids = [
        np.where(np.isin(origin_ids, known_ids), origin_ids, UNKNOWN) for origin_ids in output_ids
    ]
    if not any((origin_ids == UNKNOWN).any() for origin_ids in output_ids):
        return outs
    if isinstance(primitive, _HIGHER_ORDER_PRIMITIVES):
        causes = [
            nan_payloads.read_origin_ids(y.values)
            for y in _interpret_stepwise(pure_primitive, args)
        ]
    else:
        causes = [_find_inherited_origins(primitive, input_ids)] * len(outs)
    output_ids = [
        np.where(output_id == UNKNOWN, np.minimum(cause, output_id), output_id)
        for output_id, cause in zip(output_ids, causes)
    ]
    return [_tag_nans(y, origin_ids, primitive, args) for y, origin_ids in zip(outs, output_ids)]


def _find_inherited_origins(primitive: Primitive, input_ids: Sequence[OriginIds]) -> Any:
    """Return the ID of the earliest NaN that each element of the result depends on."""
    if isinstance(primitive, Select):
        return UNKNOWN
    if primitive.elementwise:
        return np.minimum.reduce(np.broadcast_arrays(*input_ids))
    return min((origin_ids.min(initial=NOT_NAN) for origin_ids in input_ids), default=NOT_NAN)


def _tag_nans(
    y: Array, origin_ids: OriginIds, primitive: Primitive, args: Sequence[Array]
) -> Array:
    """Return `y` with `origin_ids` as its NaN payloads. Unknown ones originate at `primitive`."""
    if not nan_payloads.has_nan(y.values):
        return y
    if (new := origin_ids == UNKNOWN).any():
        operands = [x.values for x in args]
        if primitive.elementwise:
            operands = [np.broadcast_to(x, y.shape)[new][0] for x in operands]
        origin = _describe_origin(primitive, operands, args)
        origin_ids = np.where(
            new, nan_payloads.register_origin((primitive.name, origin.fix), origin), origin_ids
        )
    return Concrete(y.aval, nan_payloads.write_origin_ids(y.values, origin_ids))


def _describe_origin(
    primitive: Primitive, operands: Sequence[Any], args: Sequence[Array]
) -> Origin:
    source = get_current_source()
    operand_texts = [str(x.aval if values.ndim else values) for x, values in zip(args, operands)]
    event = f"{primitive.name}({', '.join(operand_texts)})"
    if uses_process_collective(primitive):
        event, fix = "a function of several processes", "Run it in one process to find the line."
    elif isinstance(primitive, _HIGHER_ORDER_PRIMITIVES):
        event = "compiled code"
        fix = "Unfused, it gives no NaN, so a reassociated sum or product overflowed. Rescale."
    elif any(map(nan_payloads.has_nan, operands)):
        fix = "It was in the data, or in a constant, already. Look there, or use jnp.nan_to_num."
    elif type(source) is BackwardSource:
        fix = "The derivative is infinite or undefined there, as for sqrt or log at 0.\n"
        fix += "Move its argument off that point, or choose another branch with jnp.where."
    else:
        fix = "Keep the operands in range, as with jnp.maximum, or drop the NaN with jnp.where."
    return Origin(source, event, fix)


def _interpret_stepwise(primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
    """Run a higher-order `primitive` one node or one iteration at a time."""
    match primitive:
        case Switch(branches):
            return branches[int(np.clip(args[0].values, 0, len(branches) - 1))](*args[1:])
        case While(condition, body):
            while Call(condition).bind(*args)[0].values:
                args = [*args[: primitive.constant_count], *Call(body).bind(*args)]
            return args[primitive.constant_count :]
        case Scan():
            return _interpret_scan(primitive, args)
    assert isinstance(primitive, Call)
    return primitive.graph(*args)


def _interpret_scan(scan: Scan, args: Sequence[Array]) -> list[Array]:
    (constants, carry, xs), carry_count = scan.loop_body.split_operands(args), scan.carry_count
    order, rows = -1 if scan.reverse else 1, []
    for i in range(scan.length)[::order]:
        row = [Concrete(x.aval.with_shape(x.shape[1:]), x.values[i, ...]) for x in xs]
        outs = Call(scan.body).bind(*constants, *carry, *row)
        carry = list(outs[:carry_count])
        rows.append([y.values for y in outs[carry_count:]])
    columns = zip(scan.abstract_eval()[carry_count:], zip(*rows[::order]))
    return [*carry, *(Concrete(aval, np.stack(column)) for aval, column in columns)]


hooks.process_tracking_nans = _process_primitive
