"""`GradientTape`: reverse mode for a block of code instead of a function.

As in `grad`, each operation's `jvp` rule runs under partial evaluation, and the linear part is
transposed. But tangents are stored in a table keyed by array identity, not in tracers, so the
block's arrays are ordinary arrays that can be printed and that outlive it.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

from pullback.control.checkpoint import Named
from pullback.core import dtypes, tree
from pullback.core.array import Array, Concrete, as_array
from pullback.core.deletion import share_storage
from pullback.core.errors import describe_operand, make_error
from pullback.core.graph import Graph, Var
from pullback.core.primitive import Primitive, Tangent
from pullback.core.staging import StagedTracer
from pullback.core.tracing import EAGER, Trace, tracing, use_trace
from pullback.core.tree import PyTree
from pullback.core.types import ArrayType
from pullback.interpreters.linear_tape import LinearTape, Segment, Step, make_step
from pullback.interpreters.transpose_cache import pull_back
from pullback.primitives.elementwise import accumulate, convert
from pullback.primitives.shapes import full, instantiate_zeros, reshape
from pullback.primitives.varying_axes import BackwardFunction
from pullback.transforms.jacobians import make_standard_basis
from pullback.transforms.rowwise import check_row_counts, compute_diagonal_blocks
from pullback.transforms.variables import Variable, is_variable
from pullback.transforms.vmap import vmap

Source = Array | Variable
Unconnected = Literal["none", "zero"]
_TRACE_DESCRIPTION = "GradientTape"
_alias = Named(_TRACE_DESCRIPTION)
"""An identity primitive that returns a new object, since the table is keyed by `id`."""
_RENAMING = Segment(Graph([], [], []))
"""Marks a step that only gives a tangent another variable. `build_vjp` removes it."""


class _Operation(NamedTuple):
    """One recorded operation on tracked arrays."""

    function: Primitive | Graph | None
    """None for a variable read, whose tangent is the sum of the tangents of `args`."""
    args: Sequence[Any]
    is_tracked: list[bool]
    results: Sequence[Array]


class TapeTrace(Trace):
    """The trace within a tape's `with` block. It keeps its `operations` if `is_replayable`."""

    def __init__(self, watch_variables: bool, is_replayable: bool = False) -> None:
        super().__init__(_TRACE_DESCRIPTION)
        self.watch_variables, self.is_replayable = watch_variables, is_replayable
        self.paused = False
        self.clear()

    def clear(self) -> None:
        with use_trace(self.parent):
            self.linear = LinearTape(_TRACE_DESCRIPTION)
        self.tangents: dict[int, Var] = {}
        """The tangent of each of the `sources`, by its `id`. No two have the same variable."""
        self.sources: list[Source] = []
        """Referenced so that their `id`s are not reused."""
        self.operations: list[_Operation] = []
        self.scalar_ids: tuple[int, ...] = ()

    def __enter__(self) -> Self:
        outer_trace = tracing.trace  # A tape may be entered under several different traces.
        for trace in self, self.linear:
            trace.parent, trace.axes, trace.tapes = outer_trace, outer_trace.axes, outer_trace.tapes
            trace.is_eager = outer_trace.is_eager
        self.tapes, self.has_ended = (*outer_trace.tapes, self), False
        return super().__enter__()

    def is_tracking(self, x: Source) -> bool:
        return id(x) in self.tangents

    def watch(self, source: Source) -> None:
        if id(source) not in self.tangents:
            self._track_tangent(source, Var(source.aval))
            if type(source) is Concrete and not source.shape:
                self.scalar_ids += (id(source),)

    def _track_tangent(self, source: Source, var: Var) -> None:
        self.tangents[id(source)] = var
        self.sources.append(source)

    def _track_renamed_tangent(self, source: Source, var: Var) -> None:
        """Like `_track_tangent`, for a `var` that may also be the tangent of another source."""
        self._track_tangent(source, renamed := Var(var.aval))
        self.linear.steps.append((_RENAMING, [var], [renamed], (), None))

    def _list_tangents(self, args: Sequence[Source]) -> list[Var | None]:
        """Return the tangent of each of `args`, or nothing if the tape is paused."""
        return [] if self.paused else list(map(self.tangents.get, map(id, args)))

    def record_read(self, variable: Variable, value: Array) -> Array:
        """Record that `variable` was read as `value`, and return the array to use for it."""
        if self.paused or not dtypes.is_inexact(value.aval.dtype):
            return value
        if self.watch_variables and variable.trainable:
            self.watch(variable)
        if (tangent := self.tangents.get(id(variable))) is None:
            return value
        if self.parent is EAGER:
            alias = share_storage(value)
        else:
            with use_trace(self.parent):
                alias = _alias(value)
        # `value` is tracked too if `variable` is a copy that was created on this tape.
        tangents = [tangent, self.tangents.get(id(value))]
        return self._record_operation(None, [variable, value], tangents, [alias])[0]

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        if not any(tangents := self._list_tangents(args)):
            with use_trace(self.parent):
                return self.parent.process(primitive, args)
        return self._record_operation(primitive, args, tangents)

    def inline(self, graph: Graph, args: Sequence[Array]) -> Sequence[Array]:
        if not any(tangents := self._list_tangents(args)):
            with use_trace(self.parent):
                return self.parent.inline(graph, args)
        return self._record_operation(graph, args, tangents) or super().inline(graph, args)

    def _record_operation(
        self, function: Primitive | Graph | None, args: Sequence[Any],
        tangents: Sequence[Var | None], results: Sequence[Array] = (),
    ) -> Sequence[Array]:  # fmt: skip
        """Track the tangents of the `results` of `function`, which are computed unless given.

        Return the results, or nothing if `function` is a graph that no segment can represent.
        """
        if function is None:
            var, *others = filter(None, tangents)
            if others:
                self.linear.steps.append(step := make_step(accumulate, [var, *others], None, None))
                (var,) = step[2]
            self._track_renamed_tangent(results[0], var)
        elif isinstance(function, Graph):
            results = self._record_graph(function, args, tangents, results)
        else:
            results = self._record_primitive(function, args, tangents, results)
        if self.is_replayable and results:
            self.operations.append(_Operation(function, args, list(map(bool, tangents)), results))
        return results

    def _record_graph(
        self, graph: Graph, args: Sequence[Array], tangents: Sequence[Var | None],
        results: Sequence[Array],
    ) -> Sequence[Array]:  # fmt: skip
        types = tuple([var.aval if var else None for var in tangents])
        inputs = list(filter(None, tangents))
        if not (pair := self.linear.linearize_graph(graph, args, types, inputs)):
            return ()
        results = results or pair[0][: len(graph.outputs)]
        for y, var in zip(results, pair[1]):
            if var is not None and id(y) not in self.tangents:  # `y` may be an operand.
                is_shared = var in inputs or pair[1].count(var) > 1
                (self._track_renamed_tangent if is_shared else self._track_tangent)(y, var)
        return results

    def _record_primitive(
        self, primitive: Primitive, args: Sequence[Array], tangents: Sequence[Var | None],
        results: Sequence[Array],
    ) -> Sequence[Array]:  # fmt: skip
        dxs = [StagedTracer(self.linear, var) if var else None for var in tangents]
        with use_trace(self.linear):
            ys, dys = map(primitive.wrap_results, primitive.jvp(args, dxs))
            # A user rule may return one of its operands, with a different tangent.
            may_alias = primitive.multiple_results
            results = results or [_alias(y) if may_alias or self.is_tracking(y) else y for y in ys]
        for y, dy in zip(results, dys):
            if self.linear.owns(dy):
                self._track_renamed_tangent(y, dy.variable)
            elif dy is not None:  # A custom rule returned a constant.
                self._track_tangent(y, Var(dy.aval))
        return results

    def replay_operations(self, targets: Sequence[Source]) -> "TapeTrace":
        """Replay the operations that `targets` depend on, on a new trace nested in this one.

        A tape does not record its own `jvp` computations, but it records those of an inner tape.
        """
        needed, operations = {id(y): y for y in targets if self.is_tracking(y)}, []
        for op in reversed(self.operations):
            if [needed.pop(id(y)) for y in op.results if id(y) in needed]:
                needed |= {id(x): x for x in itertools.compress(op.args, op.is_tracked)}
                operations.append(op)
        inner_trace = TapeTrace(watch_variables=False)
        for source in needed.values():
            inner_trace.watch(source)
        for function, args, is_tracked, results in reversed(operations):
            tangents = [
                inner_trace.tangents[id(x)] if t else None for x, t in zip(args, is_tracked)
            ]
            inner_trace._record_operation(function, args, tangents, results)
        return inner_trace

    def build_vjp(self, targets: Sequence[Source], sources: Sequence[Source]) -> BackwardFunction:
        """Return the VJP of the steps that depend on `sources`, for the cotangents of `targets`."""
        inputs = {id(x): Var(x.aval) for x in sources}
        source_vars = {
            self.tangents[key]: var for key, var in inputs.items() if key in self.tangents
        }
        # For each tangent that depends on a source, its variable in `steps`.
        reached = dict(source_vars)
        steps: list[Step] = []
        for segment, step_inputs, outputs, residuals, source in self.linear.steps:
            if reached.keys().isdisjoint(step_inputs):
                continue
            values: Sequence[Var] = [*map(reached.get, step_inputs, step_inputs)]
            if segment is not _RENAMING:
                steps.append((segment, values, outputs, residuals, source))
                values = outputs
            for y, var in zip(outputs, values):
                # A source that depends on another has the sum of that tangent and its own input.
                if y in source_vars:
                    steps.append(make_step(accumulate, [var, source_vars[y]], None, None))
                    (var,) = steps[-1][2]
                reached[y] = var
        out_vars = [var and reached.get(var) for var in map(self.tangents.get, map(id, targets))]
        return functools.partial(pull_back, steps, [inputs[id(x)] for x in sources], out_vars)


class GradientTape:
    """Records what a `with` block computes from watched arrays and from trainable variables.

    It gives one gradient or Jacobian, or any number if it is `persistent`. Tapes nest, and work
    inside and around every transform.

    >>> x = Variable(3.0)
    >>> with GradientTape() as tape:
    ...     y = x * x
    >>> tape.gradient(y, x).item()
    6.0
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._persistent, self._is_consumed, self._entered = persistent, False, False
        self._tape_trace = TapeTrace(watch_accessed_variables, is_replayable=persistent)

    def __enter__(self) -> Self:
        if self._entered:
            message = "This GradientTape is already recording."
            raise make_error(ValueError, message, fix="To nest tapes, make another one.")
        self._tape_trace.__enter__()
        self._entered = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered = False
        self._tape_trace.__exit__()

    def watch(self, tensor: PyTree) -> None:
        """Record what is computed, from now on, from each array and variable in `tensor`."""
        for source in _flatten_sources(tensor, "watch")[0]:
            if not dtypes.is_inexact(source.dtype):
                message = f"A GradientTape can watch only floats, but got dtype {source.dtype}."
                fix = "Write 2.0 for 2, or use .astype(float)."
                raise make_error(TypeError, message, describe_operand(source, "the array"), fix=fix)
            self._tape_trace.watch(source)

    def watched_variables(self) -> tuple[Variable, ...]:
        """Return the watched variables, in the order in which they were first watched."""
        return tuple(x for x in self._tape_trace.sources if isinstance(x, Variable))

    @contextlib.contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Within this block, results are constants to the tape."""
        was_paused, self._tape_trace.paused = self._tape_trace.paused, True
        try:
            yield
        finally:
            self._tape_trace.paused = was_paused or self._is_consumed

    def reset(self) -> None:
        """Clear all watched sources and recorded operations."""
        self._tape_trace.clear()
        self._tape_trace.paused = self._is_consumed = False

    def gradient(
        self, target: PyTree, sources: PyTree, output_gradients: PyTree = None,
        unconnected_gradients: Unconnected = "none",
    ) -> PyTree:  # fmt: skip
        """Return the gradient of the sum of `target`, weighted by `output_gradients`.

        It has the structure of `sources`. A source that `target` does not depend on gets None.
        """
        targets, target_tree = _flatten_sources(target, "gradient")
        weights = [None] * len(targets)
        if output_gradients is not None:
            weights = target_tree.flatten_up_to(output_gradients)
        cts = list(map(_make_cotangent, targets, weights))
        flat_sources, derivative = self._build_vjp(
            targets, sources, unconnected_gradients, "gradient"
        )
        in_cts = derivative(cts)
        return _unflatten_gradients(in_cts, flat_sources, (), sources, unconnected_gradients)

    def jacobian(
        self, target: Source, sources: PyTree, unconnected_gradients: Unconnected = "none"
    ) -> PyTree:
        """Return the Jacobian of `target` for each source, with the axes of `target` first."""
        y = _check_source(target, "jacobian")
        flat_sources, derivative = self._build_vjp([y], sources, unconnected_gradients, "jacobian")
        rows = vmap(derivative)([make_standard_basis(ArrayType(y.shape, y.dtype))])
        blocks = [r if r is None else reshape(r, y.shape + r.shape[1:]) for r in rows]
        return _unflatten_gradients(blocks, flat_sources, y.shape, sources, unconnected_gradients)

    def batch_jacobian(
        self, target: Source, source: Source, unconnected_gradients: Unconnected = "none"
    ) -> Any:
        """As `rowwise_jacobian`. Unlike TensorFlow's, it raises if the rows interact."""
        y, x = _check_source(target, "batch_jacobian"), _check_source(source, "batch_jacobian")
        check_row_counts(["target", "source"], [y, x], "batch_jacobian")
        _, derivative = self._build_vjp([y], x, unconnected_gradients, "batch_jacobian")
        pull_back_connected = lambda ct: [dx for dx in derivative([ct]) if dx is not None]
        if blocks := compute_diagonal_blocks(pull_back_connected, y.aval, "batch_jacobian"):
            return blocks[0]
        block = x.aval.with_shape(y.shape + x.shape[1:])
        return instantiate_zeros(None, block) if unconnected_gradients == "zero" else None

    def _build_vjp(
        self, targets: Sequence[Source], sources: PyTree, unconnected: str, method: str
    ) -> tuple[list[Source], BackwardFunction]:
        if unconnected not in ("none", "zero"):
            message = f"unconnected_gradients must be 'none' or 'zero', but got {unconnected!r}."
            raise make_error(ValueError, message)
        if self._is_consumed:
            message = "This GradientTape has already given its one gradient or Jacobian."
            raise make_error(
                RuntimeError, message, fix="For more, use GradientTape(persistent=True)."
            )
        flat_sources = _flatten_sources(sources, method)[0]
        recording = self._tape_trace
        # A transform may return a copy of a variable, whose value is a tracked array.
        targets = [
            y.value if is_variable(y) and recording.is_tracking(y.value) else y for y in targets
        ]
        if self._persistent and self._entered and not recording.paused:
            recording = recording.replay_operations(targets)  # Allow higher-order derivatives.
        derivative = recording.build_vjp(targets, flat_sources)
        if not self._persistent:
            self._tape_trace.clear()
            self._tape_trace.paused = self._is_consumed = True
        return flat_sources, derivative


def _flatten_sources(pytree: PyTree, method: str) -> tuple[list[Source], tree.PyTreeDef]:
    leaves, structure = tree.flatten(pytree, is_variable)
    return [
        _check_source(leaf, method) for leaf in ([None] if pytree is None else leaves)
    ], structure


def _check_source(x: Any, method: str) -> Source:
    if not isinstance(x, (Array, Variable)):
        raise make_error(
            TypeError,
            f"GradientTape.{method} needs pullback's arrays or variables.",
            describe_operand(x, "it was given"),
            fix="Write x = jnp.asarray(x) first, and then watch that x and compute with it.",
        )
    return x


def _make_cotangent(y: Source, weight: Any) -> Array:
    if weight is None:
        return full(y.aval, 1)
    ct = as_array(weight, "output_gradients")
    if ct.shape != y.shape:
        message = f"output_gradients has {ct.aval} for a target of {y.aval}."
        raise make_error(ValueError, message, fix="Give one array shaped like each target.")
    return convert(ct, y.dtype)


def _unflatten_gradients(
    in_cts: Sequence[Tangent], flat_sources: Sequence[Source], leading_shape: tuple[int, ...],
    sources: PyTree, unconnected: Unconnected,
) -> PyTree:  # fmt: skip
    if unconnected == "zero":
        types = [x.aval.with_shape(leading_shape + x.shape) for x in flat_sources]
        in_cts = list(map(instantiate_zeros, in_cts, types))
    return tree.structure(sources, is_variable).unflatten(in_cts)
