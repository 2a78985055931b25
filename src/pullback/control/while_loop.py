"""The while primitive, to which the compiler lowers every other loop.

Reverse mode cannot store every iteration, because the trip count is dynamic. It counts the
iterations, and the backward pass recomputes each state from logarithmically many checkpoints.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from pullback.control import uniformity
from pullback.control.batch_masking import (
    MaskCondition,
    MaxTripCount,
    batch_with_mask,
    select_active,
)
from pullback.control.branches import update_if
from pullback.control.call import Call
from pullback.control.graph_utils import (
    Flags,
    filter_arrays,
    filter_by_flags,
    get_linear_flags,
    remove_effects,
    unify_constants,
)
from pullback.control.loop_body import Loop, LoopBody, round_cotangents
from pullback.core import dtypes
from pullback.core.array import Array, make_scalar
from pullback.core.frozen import frozen
from pullback.core.graph import Graph, Var
from pullback.core.primitive import Axis, Dim, Tangent
from pullback.core.staging import FlatFunction, trace_closed, trace_graph
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.interpreters.batching import batch_graph
from pullback.interpreters.masking import mask_graph
from pullback.interpreters.partial_eval import PartialTrace, split_graph
from pullback.primitives.arithmetic import minimum, population_count
from pullback.primitives.checks import check_value
from pullback.primitives.elementwise import scalar_like
from pullback.primitives.indexing import Gather, Scatter
from pullback.primitives.shapes import Empty, move_batch_to_front, reshape

ZERO = make_scalar(0, dtypes.int32)
_TRIP_COUNT_LIMIT = 2**31 - 2
_CHECKPOINT_SLOT_COUNT = 31
"""Exceeds the population count of any trip count below `_TRIP_COUNT_LIMIT`."""


@frozen
class While(Loop):
    """Operands (*constants, *carry), which both graphs take. `body` returns the next carry."""

    condition: Graph
    body: Graph
    trip_count: int | None = None
    """The number of iterations, if it is static."""
    is_batch_masked: bool = False
    """Whether it runs while any element of a `vmap` is active, and leaves inactive ones
    unchanged.
    """
    subgraph_fields = "body", "condition"  # `Loop` expects the body first.

    @property
    def constant_count(self) -> int:
        return len(self.body.inputs) - len(self.body.outputs)

    @property
    def loop_body(self) -> LoopBody:
        return LoopBody(self.body, self.constant_count, len(self.body.outputs))

    def replace_body(self, loop_body: LoopBody, origins: Sequence[int]) -> Self:
        old = self.condition
        pairs = zip(origins, loop_body.graph.in_types)
        inputs = [old.inputs[i] if i < len(old.inputs) else Var(aval) for i, aval in pairs]
        return replace(self, condition=Graph(inputs, old.nodes, old.outputs), body=loop_body.graph)

    def abstract_eval(self, *operands: ArrayType) -> list[ArrayType]:
        return self.body.out_types

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        condition = mask_graph(self.condition)
        masked_condition = trace_closed(
            lambda *xs: [MaskCondition()(*condition(*xs), xs[0])], condition.in_types
        )
        return While(masked_condition, mask_graph(self.body)).bind(active_mask, *args)

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[Sequence[Array], list[Dim]]:
        axis, predicate = uniformity.get_inner_axis(axis, self.subgraphs()), self.condition
        if uniformity.needs_uniform_condition(axis, self.subgraphs()):
            predicate = uniformity.add_uniformity_check(axis, predicate)
        body, args, mapped, results = self.loop_body.batch(axis, args, dims)
        condition, (diverges,) = batch_graph(predicate, axis, mapped)
        if not diverges:
            return While(condition, body).bind(*args), [0 if flag else None for flag in results]
        constants, carry, _ = self.loop_body.split_operands(args)
        carry = [
            x if flag else move_batch_to_front(axis, x, None) for x, flag in zip(carry, results)
        ]
        mapped = (*mapped[: self.constant_count], *[True] * len(carry))

        def run_iteration(active_mask: Array, *carry: Array) -> list[Array]:
            next_carry = batch_with_mask(self.body, axis, active_mask, [*constants, *carry], mapped)
            next_carry = select_active(active_mask, next_carry, carry)
            (continues,) = batch_with_mask(
                self.condition, axis, active_mask, [*constants, *next_carry], mapped
            )
            return [active_mask & continues, *next_carry]

        start = [*condition(*args), *carry]
        op, operands = trace_while(
            lambda active_mask, *_: uniformity.reduce_max_over_batch(axis, active_mask, 0),
            run_iteration,
            start,
        )
        return replace(op, is_batch_masked=True).bind(*operands)[1:], [0] * len(carry)

    def partial_eval(self, trace: PartialTrace, args: Sequence[Array]) -> list[Array] | None:
        """Run the known loop. The unknown loop repeats it, to recompute each iteration's
        residuals.
        """
        split, unknown = self.loop_body.partial_eval(tuple(map(trace.owns, args)))
        counted = self._count_iterations(split.known, unknown, partition(unknown, args)[0])
        if counted is None:
            return None
        (trip_count, *known), pure_known = counted, remove_effects(split.known)
        constants, carry, _ = self.loop_body.split_operands(args)

        def run_iteration(i: Array, *carry: Array) -> list[Array]:
            known_args, unknown_args = partition(unknown, [*constants, *carry])
            outs = pure_known(*known_args)
            rest = split.unknown(*outs[split.known_output_count :], *unknown_args)
            return [i + 1, *merge(split.out_unknown, outs, rest)]

        unknown_outs = trace.record(
            *trace_while(lambda i, *_: i < trip_count, run_iteration, [ZERO, *carry])
        )
        return merge(split.out_unknown, known, filter_by_flags(split.out_unknown, unknown_outs[1:]))

    def _count_iterations(
        self, body: Graph, unknown: Flags, known: Sequence[Array]
    ) -> list[Array] | None:
        """Return the trip count and the final `known` carry, or None if the condition is
        unknown.
        """
        condition = split_graph(self.condition, unknown)
        if condition.out_unknown[0] or condition.unknown.effectful:
            return None
        constant_count = unknown[: self.constant_count].count(False)
        constants, carry = known[:constant_count], known[constant_count:]

        def run_iteration(trip_count: Array, *carry: Array) -> list[Array]:
            incremented = minimum(trip_count + 1, scalar_like(trip_count, _TRIP_COUNT_LIMIT))
            return [incremented, *body(*constants, *carry)[: len(carry)]]

        predicate = lambda _, *carry: condition.known(*constants, *carry)[0]
        trip_count, *final_carry = run_while(predicate, run_iteration, [ZERO, *carry])
        message, fix = (
            "Reverse mode does not support a while_loop of {} or more iterations.",
            "Nest two loops.",
        )
        failed = trip_count == _TRIP_COUNT_LIMIT
        return [
            check_value(
                trip_count, failed, trip_count, error_type=OverflowError, message=message, fix=fix
            ),
            *final_carry,
        ]

    def transpose(self, cts: Sequence[Tangent], *args: Array | ArrayType) -> list[Tangent]:
        split, linear = self.loop_body.partial_eval(get_linear_flags(args))
        known, carry_count = filter_arrays(partition(linear, args)[0]), split.known_output_count
        constants, start = known[: len(known) - carry_count], known[len(known) - carry_count :]
        residual_count = len(split.known.outputs) - carry_count
        loop_body = LoopBody(
            split.unknown,
            residual_count + sum(linear[: self.constant_count]),
            sum(split.out_unknown),
        )
        flags = (*[False] * residual_count, *[True] * sum(linear))
        transposed_body, ct_carry, has_cotangent = loop_body.transpose(
            flags, filter_by_flags(split.out_unknown, cts)
        )

        def run_iteration(*state: Array) -> list[Array]:
            return split.known(*constants, *state)[:carry_count]

        def transpose_iteration(state: Sequence[Array], *ct_carry: Array) -> list[Array]:
            return transposed_body.graph(*split.known(*constants, *state)[carry_count:], *ct_carry)

        def run_backward() -> Sequence[Array]:
            if (counted := self._count_iterations(split.known, linear, known)) is None:
                raise self._make_missing_rule_error(
                    "be transposed: its condition depends on a linear value"
                )
            return _reverse_with_checkpoints(
                counted[0], run_iteration, transpose_iteration, start, ct_carry
            )

        # Tracing it as one call eliminates dead code, so unused checkpoints are never written.
        graph, captured = trace_graph(run_backward, [])
        no_cotangents = [None] * len(args)
        cotangents = merge(
            has_cotangent[residual_count:], no_cotangents, Call(graph).bind(*captured)
        )
        return round_cotangents(merge(linear, no_cotangents, cotangents), args)


def trace_while(
    predicate: Callable[..., Array], run_iteration: FlatFunction, carry: Sequence[Array]
) -> tuple[While, list[Array]]:
    """Return the `While` of two functions of `carry`, which may capture arrays, and its
    operands.
    """
    types = [x.aval for x in carry]
    closures = trace_graph(lambda *xs: [predicate(*xs)], types), trace_graph(run_iteration, types)
    (condition, body), constants = unify_constants(closures)
    return While(condition, body), [*constants, *carry]


def run_while(
    predicate: Callable[..., Array], run_iteration: FlatFunction, carry: Sequence[Array]
) -> Sequence[Array]:
    """Run `while predicate(*carry): carry = run_iteration(*carry)` as a `While`."""
    primitive, operands = trace_while(predicate, run_iteration, carry)
    return primitive.bind(*operands)


def read_row(x: Array, i: Array) -> Array:
    return reshape(Gather((0,), (1, *x.shape[1:]))(x, i), x.shape[1:])


def write_rows(arrays: Sequence[Array], i: Array, rows: Sequence[Array]) -> list[Array]:
    pairs = zip(arrays, rows, strict=True)
    return [Scatter("set", (0,))(x, reshape(row, (1, *row.shape)), i) for x, row in pairs]


def _reverse_with_checkpoints(
    trip_count: Array, run_iteration: FlatFunction, transpose_iteration: FlatFunction,
    start: Sequence[Array],
    cts: Sequence[Array],
) -> Sequence[Array]:  # fmt: skip
    """Apply `cts = transpose_iteration(state, *cts)` to the state before each iteration, in
    reverse.

    This is Griewank's binary checkpointing. State i is stored in slot popcount(i). When i is
    reached, the slots hold the states whose indices are i with some of its lowest set bits cleared,
    since those were written last. Reaching i - 1 from the nearest takes log n iterations on
    average.

    Under `vmap`, all batch elements follow the schedule of the longest, so slot indices are
    unmapped.
    """
    state_count = len(start)

    def replay_iteration(i: Array, *carry: Array) -> list[Array]:
        state = update_if(i < trip_count, run_iteration, carry[:state_count])
        return [i + 1, *state, *write_rows(carry[state_count:], population_count(i + 1), state)]

    def reverse_iteration(target: Array, nearest: Array, *carry: Array) -> list[Array]:
        slots, cts = carry[:state_count], carry[state_count:]
        saved = [read_row(x, population_count(nearest)) for x in slots]
        _, *reached = run_while(
            lambda i, *_: i < target, replay_iteration, [nearest, *saved, *slots]
        )
        cts_before = update_if(
            target < trip_count, lambda *cts: transpose_iteration(reached[:state_count], *cts), cts
        )
        return [target - 1, target & (target - 1), *reached[state_count:], *cts_before]

    empty = [Empty(x.aval.with_shape((_CHECKPOINT_SLOT_COUNT, *x.shape)))() for x in start]
    carry = [MaxTripCount()(trip_count) - 1, ZERO, *write_rows(empty, ZERO, start), *cts]
    return run_while(lambda target, *_: target >= 0, reverse_iteration, carry)[2 + state_count :]
