"""Calls with a user-defined derivative rule.

A VJP rule is expressed as a JVP rule whose tangents come from `Pullback`, a linear map of which
only the transpose is known. So one primitive implements both `custom_jvp` and `custom_vjp`.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import Any, NoReturn

from pullback.control.call import Call
from pullback.control.graph_utils import filter_arrays
from pullback.core import dtypes
from pullback.core.array import Array, Concrete, Values
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.graph import Graph, Node, prune_graph
from pullback.core.primitive import Axis, Dim, Primitive, Tangent
from pullback.core.tracing import Trace, use_trace
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.eager.rules import EagerRules
from pullback.interpreters.batching import BatchTrace, batch_graph, move_batch_axes_to_front
from pullback.interpreters.masking import mask_graph
from pullback.interpreters.partial_eval import PartialTrace
from pullback.interpreters.transposition import transpose
from pullback.primitives import varying_axes
from pullback.primitives.elementwise import convert
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import move_batch_to_front, reshape
from pullback.primitives.slices import take_range

type JVPRule = Callable[
    [Sequence[Array], Sequence[Tangent]], tuple[Sequence[Array], Sequence[Tangent]]
]
"""From (operands, their tangents) to (results, their tangents)."""
type Backward = Callable[[Sequence[Array], Sequence[Tangent]], Sequence[Tangent]]
"""From (residuals, the results' cotangents) to the cotangents of the linear operands."""


@frozen
class TransformOnlyCall(Call, EagerRules):
    """A call that exists only for the transformations that have a rule for it. Execution inlines
    it.
    """

    propagates_masks, is_transform_only = False, True

    def runs_on_numpy(self, types: Sequence[ArrayType], results: Sequence[ArrayType]) -> bool:
        return True  # Unlike a `jit` call, it need not be compiled.

    def impl(self, *values: Values) -> list[Values]:
        outs = self.graph(*map(Concrete, self.graph.in_types, values))
        return [y.values for y in outs]

    def partial_eval(self, trace: PartialTrace, args: Sequence[Array]) -> list[Array]:
        # Unknown operands are tangents, so the custom rule has already been applied. A call whose
        # operands are all primals is not split.
        with use_trace(trace):
            return self.graph(*args)

    def transpose(self, cts: Sequence[Tangent], *args: Array | ArrayType) -> list[Tangent]:
        return transpose(self.graph, args, cts)


@frozen
class CustomDerivative(TransformOnlyCall):
    """A call to `graph` with the JVP `rule`, which is invoked only under differentiation."""

    rule: JVPRule = field(compare=False, repr=False)
    """Excluded from equality: it affects no primal value, so such calls share machine code."""

    def jvp(
        self, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> tuple[Sequence[Array], list[Tangent]]:
        outs, out_tangents = self.rule(primals, tangents)
        types = self.graph.out_types
        return list(map(convert_to_aval, outs, types)), list(
            map(convert_to_aval, out_tangents, types)
        )

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[Sequence[Array], list[Dim]]:
        args, mapped = move_batch_axes_to_front(axis, args, dims)
        # A mapped operand that only the rule reads makes derivatives vary across the batch.
        _, read = prune_graph(self.graph, (True,) * len(self.graph.outputs))
        has_varying_derivative = not axis.size or any(m and not r for m, r in zip(mapped, read))
        required = (
            has_varying_derivative and dtypes.is_inexact(t.dtype) for t in self.graph.out_types
        )
        graph, out_mapped = batch_graph(self.graph, axis, mapped, tuple(required))

        def apply_batched_rule(primals: Sequence[Array], tangents: Sequence[Tangent]) -> Any:
            with BatchTrace("vmap", axis) as trace:
                results: Any = self.rule(
                    *(make_batch_tracers(trace, xs, mapped) for xs in (primals, tangents))
                )
            return [
                [
                    match_dim(axis, y, dim, flag)
                    for y, dim, flag in zip(*trace.split(ys), out_mapped)
                ]
                for ys, match_dim in zip(results, (match_batch_dim, _match_tangent_batch_dim))
            ]

        return CustomDerivative(graph, apply_batched_rule).bind(*args), [
            0 if m else None for m in out_mapped
        ]

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        def apply_masked_rule(primals: Sequence[Array], tangents: Sequence[Tangent]) -> Any:
            with MaskTrace(primals[0]):
                return self.rule(primals[1:], tangents[1:])

        return CustomDerivative(mask_graph(self.graph), apply_masked_rule).bind(active_mask, *args)

    def prune(self, node: Node, used: Sequence[bool]) -> Node:
        if all(used):
            return node

        def apply_pruned_rule(primals: Sequence[Array], tangents: Sequence[Tangent]) -> Any:
            return [partition(used, ys)[1] for ys in self.rule(primals, tangents)]

        pruned_call = CustomDerivative(prune_graph(self.graph, tuple(used))[0], apply_pruned_rule)
        return Node(pruned_call, node.inputs, partition(used, node.outputs)[1], node.source)


@frozen
class Pullback(Primitive):
    """Operands (*residuals, *tangents). A linear map whose transpose is `backward`."""

    description: str
    backward: Backward = field(repr=False)
    residual_count: int
    result_types: tuple[ArrayType, ...] = field(repr=False)
    multiple_results = True

    def abstract_eval(self, *types: ArrayType) -> Sequence[ArrayType]:
        return self.result_types

    def impl(self, *args: Any) -> NoReturn:
        raise make_error(
            TypeError,
            f"Cannot apply forward-mode autodiff (jvp) to {self.description}: it has a backward "
            "rule.",
            fix="Use grad, vjp or jacrev. A custom_jvp rule would serve both modes.",
        )

    decompose = impl

    def jvp(self, primals: Sequence[Array], tangents: Sequence[Tangent]) -> NoReturn:
        self.impl()

    def transpose(self, cts: Sequence[Tangent], *args: Any) -> list[Tangent]:
        return [None] * self.residual_count + list(self.backward(args[: self.residual_count], cts))

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[Sequence[Array], list[Dim]]:
        args, mapped = move_batch_axes_to_front(axis, args, dims)

        def run_batched_backward(
            residuals: Sequence[Array], cts: Sequence[Tangent]
        ) -> list[Tangent]:
            with BatchTrace("vmap", axis) as trace:
                cts = make_batch_tracers(trace, cts, [True] * len(cts))
                cotangents: Any = self.backward(make_batch_tracers(trace, residuals, mapped), cts)
            stacked = [
                x if x is None else move_batch_to_front(axis, x, d)
                for x, d in zip(*trace.split(cotangents))
            ]
            return [
                ct if ct is None or is_mapped else reduce("add", ct, [0])
                for ct, is_mapped in zip(stacked, mapped[self.residual_count :])
            ]

        results = tuple(t.with_shape((axis.size, *t.shape)) for t in self.result_types)
        return replace(self, backward=run_batched_backward, result_types=results).bind(*args), [
            0
        ] * len(results)

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        def run_masked_backward(
            residuals: Sequence[Array], cts: Sequence[Tangent]
        ) -> Sequence[Tangent]:
            with MaskTrace(residuals[0]):
                return self.backward(residuals[1:], cts)

        return replace(
            self, backward=run_masked_backward, residual_count=self.residual_count + 1
        ).bind(active_mask, *args)


def has_backward_rule(graph: Graph) -> bool:
    """Whether the JVP `graph` has a `custom_vjp` function, and so can only be transposed."""
    return any(isinstance(node.primitive, Pullback) for node in graph.list_all_nodes())


class MaskTrace(Trace):
    """The trace equivalent of `mask_graph`, for a rule that is a Python function."""

    def __init__(self, active_mask: Array) -> None:
        super().__init__("a branch under vmap")
        self.active_mask = active_mask

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        with use_trace(self.parent):
            return primitive.bind_masked(self.active_mask, args)


def make_batch_tracers(
    trace: BatchTrace, values: Sequence[Tangent], mapped: Sequence[bool]
) -> list[Any]:
    """Wrap each of `values` that is `mapped` along axis 0 in a tracer of `trace`. None is
    preserved.
    """
    return [x if x is None or not flag else trace.join(x, 0) for x, flag in zip(values, mapped)]


def convert_to_aval(x: Any, aval: ArrayType) -> Any:
    """Convert `x` to the dtype and weak type of `aval`. None is preserved."""
    return None if x is None else convert(x, aval.dtype, aval.weak_type)


def match_batch_dim(axis: Axis, y: Array, dim: Dim, mapped: bool) -> Array:
    """Return `y` batched along axis 0 if `mapped`, or else the value that all its elements
    share.
    """
    if dim is None and not mapped:
        return y
    y = move_batch_to_front(axis, y, dim)
    return y if mapped else reshape(take_range(y, 0, range(1)), y.shape[1:])


def _match_tangent_batch_dim(axis: Axis, dy: Any, dim: Dim, mapped: bool) -> Any:
    if dy is None or mapped or dim is None:
        return dy if dy is None else match_batch_dim(axis, dy, dim, mapped)
    # The transpose of a mean divides the cotangent evenly across the batch.
    return reduce("add", dy, [dim]) / axis.size


def make_custom_vjp_tangents(
    description: str, backward: Backward, residuals: Sequence[Array], primals: Sequence[Array],
    tangents: Sequence[Tangent], outs: Sequence[Array],
) -> list[Tangent]:  # fmt: skip
    """Return the tangents of `outs`. `backward` takes and returns a cotangent or None per value."""
    perturbed = [dx is not None for dx in tangents]
    inexact = [dtypes.is_inexact(y.dtype) for y in outs]
    zeros = [None] * len(outs)

    residual_count, references = len(residuals), varying_axes.collect_references(primals, outs)

    def backward_linear(saved: Sequence[Array], cts: Sequence[Tangent]) -> list[Tangent]:
        rule = functools.partial(backward, saved[:residual_count])
        cotangents = varying_axes.apply_to_unreduced(
            rule, merge(inexact, zeros, cts), saved[residual_count:]
        )
        return partition(perturbed, cotangents)[1]

    results = tuple(y.aval for y in partition(inexact, outs)[1])
    linear = Pullback(description, backward_linear, residual_count + len(references), results)
    return merge(inexact, zeros, linear.bind(*residuals, *references, *filter_arrays(tangents)))
