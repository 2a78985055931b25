"""The backward pass of `grad`, `vjp` and `GradientTape`, outside `jit`.

A tape is transposed in blocks of consecutive steps, and the transpose of a block that recurs is a
cached graph. Blocks recur in each call of a training step, and also within a Python loop, even if
its length or its branches vary. A block takes the cotangents accumulated so far and adds to them,
so every partition into blocks performs the same operations in the same order.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from pullback.core.admission_cache import AdmissionCache
from pullback.core.array import Array
from pullback.core.graph import Atom, Graph, Literal, Node, Var, find_live_nodes
from pullback.core.primitive import Tangent
from pullback.core.settings import active
from pullback.core.staging import FlatFunction, StagedTracer, trace_closed
from pullback.core.tracing import tracing
from pullback.interpreters.cotangents import (
    Condition,
    Cotangent,
    Mask,
    add_cotangents,
    round_cotangent,
)
from pullback.interpreters.linear_tape import LinearTape, Step, TapeJVPTrace, make_step
from pullback.interpreters.partial_eval import record_derivative
from pullback.interpreters.transposition import propagate_cotangents, transpose

_BLOCK_STEP_COUNTS = 16, 4, 1
"""A block that is not cached is split into blocks of the next size."""

type _Pending = dict[Var, Cotangent | None]
type _Layout = tuple[tuple[int, bool, tuple[tuple[bool, bool], ...]], ...]
"""For each nonzero cotangent: its index, `is_zeroed`, and (`is_local`, whether `negated` is known)
for each condition.
"""

_transposes = AdmissionCache[tuple[Graph, _Layout, list[int]]](1024)
_get_aval = operator.attrgetter("aval")
_is_pure_first_order = operator.attrgetter("is_pure_first_order")
_concatenate = itertools.chain.from_iterable


def _can_cache() -> bool:
    trace = tracing.trace
    # NaN tracking needs per-primitive dispatch.
    return trace.is_eager and not trace.axes and not active.settings.debug_nans


def record_vjp(
    f: FlatFunction, primals: Sequence[Array], description: str
) -> tuple[list[Array], Callable[[Sequence[Tangent]], list[Tangent]]]:
    """Return the results of `f`, and the map from their cotangents to those of `primals`."""
    with LinearTape(description) as tape:
        outs, tangents = record_derivative(tape, f, primals, TapeJVPTrace)
    steps, tape.steps = tape.steps, []  # A leaked tracer must not keep the residuals alive.
    outputs = [dy.variable if type(dy) is StagedTracer else None for dy in tangents]
    return outs, functools.partial(pull_back, steps, tape.inputs, outputs)


def pull_back_graph(
    graph: Graph, residuals: Sequence[Array], cts: Sequence[Tangent]
) -> list[Tangent]:
    """Return the cotangents of the inputs of the linear `graph` that follow its `residuals`."""
    count = len(residuals)
    if not (_can_cache() and graph.is_pure_first_order):
        return transpose(graph, [*residuals, *graph.in_types[count:]], cts)[count:]
    known = dict(zip(graph.inputs, residuals))
    read: Callable[[Any], Any] = lambda x: x.array if type(x) is Literal else known.get(x, x)
    steps = [
        make_step(node.primitive, [*map(read, node.inputs)], node.outputs, node.source)
        for node in graph.nodes
    ]
    outputs = [y if type(y) is Var else None for y in graph.outputs]
    return pull_back(steps, graph.inputs[count:], outputs, cts)


def pull_back(
    steps: Sequence[Step], inputs: Sequence[Var], outputs: Sequence[Var | None],
    cts: Sequence[Tangent],
) -> list[Tangent]:  # fmt: skip
    """Return the cotangents of the `inputs` of `steps`, given `cts` for the `outputs`."""
    pending: _Pending = {}
    for var, value in zip(outputs, cts, strict=True):
        if var is not None and value is not None:
            ct, previous = Cotangent(value), pending.get(var)
            pending[var] = add_cotangents(previous, ct) if previous else ct
    _transpose_blocks(steps, pending, set(inputs), _BLOCK_STEP_COUNTS if _can_cache() else ())
    in_cts = [round_cotangent(pending.get(var), var.aval) for var in inputs]
    return [ct and ct.apply_mask() for ct in in_cts]


def _transpose_blocks(
    steps: Sequence[Step], pending: _Pending, maskless: Collection[Var], sizes: Sequence[int]
) -> None:
    """Update `pending` from the cotangents after `steps` to those before them.

    The cotangents of the `maskless` variables need no masks.
    """
    if not sizes:
        _transpose_uncached(steps, pending, maskless)
        return
    for start in reversed(range(0, len(steps), sizes[0])):
        block = steps[start : start + sizes[0]]
        if not _transpose_cached(block, pending, maskless):
            _transpose_blocks(block, pending, maskless, [n for n in sizes if n < len(block)])


def _transpose_uncached(
    steps: Sequence[Step], pending: _Pending, maskless: Collection[Var]
) -> None:
    """Expand `steps` into a graph, and apply the transpose rule of each node."""
    known: dict[Var, Array] = {}
    nodes: list[Node] = []
    for segment, inputs, outputs, residuals, source in steps:
        residual_vars = [Var(x.aval) for x in residuals]
        known.update(zip(residual_vars, residuals))
        body = segment.graph
        atoms = dict[Atom, Var](
            zip([*body.inputs, *body.outputs], [*inputs, *residual_vars, *outputs])
        )
        for node in body.nodes:
            results = [atoms.setdefault(y, Var(y.aval)) for y in node.outputs]
            nodes.append(
                Node(node.primitive, [*map(atoms.get, node.inputs, node.inputs)], results, source)
            )
    defined = dict.fromkeys(y for step in steps for y in step[2])
    free = list(dict.fromkeys(x for step in steps for x in step[1] if x not in defined))
    cts = {var: ct for var in [*free, *defined] if (ct := pending.pop(var, None))}
    graph = Graph([*free, *known], find_live_nodes(nodes, list(cts))[0], list(cts))
    args = [*map(_get_aval, free), *known.values()]
    needs_masks = [var not in maskless for var in graph.inputs]
    pending.update(zip(free, propagate_cotangents(graph, args, [*cts.values()], needs_masks)))


def _transpose_cached(block: Sequence[Step], pending: _Pending, maskless: Collection[Var]) -> bool:
    """Like `_transpose_uncached`, through a cached graph. Return False if `block` has none."""
    segments, inputs, outputs, residuals, _ = zip(*block)
    if not all(map(_is_pure_first_order, segments)):
        return False
    variables: dict[Var, int] = {}
    dataflow = tuple(map(variables.setdefault, _concatenate(inputs + outputs), itertools.count()))
    arrays = list(_concatenate(residuals))
    layout = _flatten_cotangents(map(pending.get, variables), arrays)
    if not layout:
        return True
    key = (
        segments, dataflow, tuple(map(maskless.__contains__, variables)), layout,
        _find_first_indices(arrays), tuple(map(_get_aval, arrays)), active.settings,
    )  # fmt: skip
    cached = _transposes.get_or_build(key, _trace_block, block, variables, maskless, layout, arrays)
    if cached is None:
        return False
    graph, layout, indices = cached
    arrays = [*arrays, *tracing.trace.inline(graph, arrays)]
    pending.update(dict.fromkeys(variables))
    pending.update(_unflatten_cotangents(layout, list(variables), map(arrays.__getitem__, indices)))
    return True


def _trace_block(
    block: Sequence[Step], variables: Collection[Var], maskless: Collection[Var], layout: _Layout,
    arrays: Sequence[Array],
) -> tuple[Graph, _Layout, list[int]] | None:  # fmt: skip
    """Trace the transpose of `block` on `arrays`: its residuals, then cotangents in `layout`.

    Return the graph, the layout of the resulting cotangents, and the index of each of their arrays
    in (`arrays`, the graph's outputs).
    """
    out_layout: _Layout = ()
    indices: list[int] = []

    def run_backward(*args: Array) -> list[Array]:
        nonlocal out_layout
        tracers = map(args.__getitem__, _find_first_indices(arrays))
        steps = [
            (segment, inputs, outputs, list(itertools.islice(tracers, len(residuals))), source)
            for segment, inputs, outputs, residuals, source in block
        ]
        pending = _unflatten_cotangents(layout, list(variables), tracers)
        _transpose_uncached(steps, pending, maskless)
        results: list[Array] = []
        out_layout = _flatten_cotangents(map(pending.get, variables), results)
        distinct = {id(x): x for x in (*args, *results)}
        indices.extend(map(list(distinct).index, map(id, results)))
        return list(distinct.values())[len(args) :]

    graph = trace_closed(run_backward, list(map(_get_aval, arrays)))
    return (graph, out_layout, indices) if graph.is_pure_first_order else None


def _find_first_indices(arrays: Sequence[Array]) -> tuple[int, ...]:
    """Return the index at which each array first occurs. Masks simplify by array identity."""
    first_indices: dict[int, int] = {}
    return tuple(map(first_indices.setdefault, map(id, arrays), itertools.count()))


def _flatten_cotangents(cts: Iterable[Cotangent | None], arrays: list[Array]) -> _Layout:
    """Append the arrays of `cts` to `arrays`, and return their layout."""
    layout = []
    for index, ct in enumerate(cts):
        if ct:
            value, mask, is_zeroed = ct
            arrays.append(value)
            conditions: tuple[tuple[bool, bool], ...] = ()
            for c in mask:
                arrays += (c.array,) if c.negated is None else (c.array, c.negated)
                conditions += ((c.is_local, c.negated is not None),)
            layout.append((index, is_zeroed, conditions))
    return tuple(layout)


def _unflatten_cotangents(
    layout: _Layout, variables: Sequence[Var], arrays: Iterator[Array]
) -> _Pending:
    cts: _Pending = {}
    for index, is_zeroed, conditions in layout:
        value = next(arrays)
        mask: Mask = ()
        for is_local, has_negated in conditions:
            mask += (Condition(next(arrays), is_local, next(arrays) if has_negated else None),)
        cts[variables[index]] = tuple.__new__(Cotangent, (value, mask, is_zeroed))
    return cts
