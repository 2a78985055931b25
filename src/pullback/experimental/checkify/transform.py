"""The `checkify` transform, which rewrites a graph to return its failed checks as an `Error`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pullback.control.branches import Switch
from pullback.control.call import Call
from pullback.control.checkpoint import Checkpoint
from pullback.control.custom_derivatives import CustomDerivative, TransformOnlyCall
from pullback.control.graph_utils import remove_effects, select_inputs_and_outputs
from pullback.control.scan import Scan
from pullback.control.while_loop import While
from pullback.core import settings, tree
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.graph import Graph, Node, memoize_on_graph
from pullback.core.primitive import Primitive
from pullback.core.staging import trace_closed, trace_graph
from pullback.core.tracing import Trace, use_trace
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.experimental.checkify.assertions import Assertion
from pullback.experimental.checkify.automatic import check_indices, check_primitive
from pullback.experimental.checkify.errors import Error, init_error, make_outcome, merge_errors
from pullback.experimental.checkify.sites import CheckSite, ErrorCategory, user_checks
from pullback.primitives.checks import Check
from pullback.primitives.elementwise import select, stop_gradient
from pullback.primitives.shapes import zeros
from pullback.transforms.arguments import FlattenedFunction, describe_transform, wraps_function

type Categories = frozenset[ErrorCategory]
type CheckedResults = tuple[Sequence[Error], Sequence[Array]]


def checkify[T](
    f: Callable[..., T], errors: Iterable[ErrorCategory] = user_checks
) -> Callable[..., tuple[Error, T]]:
    """Return a function that returns `(error, f(...))`, and does not raise for a failed check.

    `errors` is the set of enabled checks, such as `user_checks | nan_checks`.
    """
    description, categories = describe_transform("checkify", f), frozenset(errors)
    if not all(isinstance(category, ErrorCategory) for category in categories):
        message = f"checkify requires `errors` to be a set of ErrorCategory, but got {errors!r}."
        raise make_error(TypeError, message, fix="Combine sets, as in user_checks | nan_checks.")

    @wraps_function(f)
    def call_checked(*args: Any, **kwargs: Any) -> tuple[Error, T]:
        leaves, in_tree = tree.flatten((args, kwargs))
        is_array = [isinstance(x, Array) for x in leaves]
        static_leaves, arrays = partition(is_array, leaves)
        flat = FlattenedFunction(lambda args, kwargs: f(*args, **kwargs), in_tree, description)
        with settings.override(record_index_checks=ErrorCategory.INDEX in categories):
            graph, captured = trace_graph(
                lambda *xs: flat(*merge(is_array, static_leaves, xs)),
                [x.aval for x in arrays],
                description,
            )
        checked = _check_graph(graph, categories)
        error, outs = checked(*captured, *arrays)
        return error, flat.out_tree.unflatten(outs)

    return call_checked


@dataclass(frozen=True)
class _CheckedGraph:
    """A graph whose outputs are the leaves of an `Error` for `sites`, then the original outputs."""

    graph: Graph
    sites: tuple[CheckSite, ...]

    @property
    def error_types(self) -> list[ArrayType]:
        return self.graph.out_types[: 1 + sum(x.argument_tree.num_leaves for x in self.sites)]

    def split_outputs(self, outs: Sequence[Array]) -> tuple[Error, Sequence[Array]]:
        count = len(self.error_types)
        return Error.tree_unflatten(self.sites, outs[:count]), outs[count:]

    def make_passed_error(self) -> Error:
        """Return an `Error` of this graph's structure in which no check failed."""
        return Error(self.sites, init_error.code, tuple(map(zeros, self.error_types[1:])))

    def __call__(self, *args: Array) -> tuple[Error, Sequence[Array]]:
        return self.split_outputs(self.graph(*args))


def _trace_checked(f: Callable[..., CheckedResults], types: Sequence[ArrayType]) -> _CheckedGraph:
    sites: list[CheckSite] = []

    def run_flat(*args: Array) -> list[Array]:
        errors, outs = f(*args)
        leaves, sites[:] = merge_errors(errors).tree_flatten()
        return [*leaves, *outs]

    graph = trace_closed(run_flat, types)
    return _CheckedGraph(graph, tuple(sites))


@memoize_on_graph
def _check_graph(graph: Graph, categories: Categories) -> _CheckedGraph:
    errors: list[Error] = []

    def apply_node(node: Node, args: list[Array]) -> Sequence[Array]:
        node_errors, outs = _apply_checked(node.primitive, args, categories)
        errors.extend(node_errors)
        return outs

    return _trace_checked(lambda *args: (errors, graph.interpret(args, apply_node)), graph.in_types)


def _apply_checked(op: Primitive, args: Sequence[Array], categories: Categories) -> CheckedResults:
    match op:
        case Assertion(site):
            is_enabled = site.category in categories
            return [make_outcome(site, args[0], args[1:])] if is_enabled else [], []
        case Check() if op.error_type is IndexError and ErrorCategory.INDEX in categories:
            return [check_indices(args[1], args[2], op.message)], args[:1]
        case Scan():
            return _check_scan(op, args, categories)
        case While():
            return _check_while(op, args, categories)
        case Switch():
            return _check_switch(op, args, categories)
        case Call() if type(op) in (Call, Checkpoint):
            checked = _check_graph(op.graph, categories)
            error, outs = checked.split_outputs(op.replace_graph(checked.graph).bind(*args))
            return [error], outs
        case TransformOnlyCall():
            # Its rules fix its results, so the error is computed beside it, without derivatives.
            checked = _check_graph(op.graph, categories)
            inputs, outputs = range(len(args)), range(len(checked.error_types))
            graph = remove_effects(select_inputs_and_outputs(checked.graph, inputs, outputs))
            error, _ = checked.split_outputs(graph(*map(stop_gradient, args)))
            return [error], _remove_checks(op, categories).bind(*args)
    outs = op.bind(*args)
    return list(check_primitive(op, args, outs, categories)), outs


def _keep_first_failure(earlier: Sequence[Array], later: Error) -> list[Array]:
    """Return the error leaves `earlier` if they hold a failure, and otherwise those of `later`."""
    has_failed = earlier[0] != init_error.code
    return [select(has_failed, x, y) for x, y in zip(earlier, tree.leaves(later), strict=True)]


def _check_scan(scan: Scan, args: Sequence[Array], categories: Categories) -> CheckedResults:
    """Prepend the error's leaves to the carry."""
    checked = _check_graph(scan.body, categories)
    start, count = scan.constant_count, len(checked.error_types)

    def run_body(*xs: Array) -> list[Array]:
        error, outs = checked(*xs[:start], *xs[start + count :])
        return [*_keep_first_failure(xs[start : start + count], error), *outs]

    types = scan.body.in_types
    body = trace_closed(run_body, [*types[:start], *checked.error_types, *types[start:]])
    loop = replace(scan, body=body, carry_count=count + scan.carry_count)
    initial = tree.leaves(checked.make_passed_error())
    error, outs = checked.split_outputs(loop.bind(*args[:start], *initial, *args[start:]))
    return [error], outs


def _check_while(loop: While, args: Sequence[Array], categories: Categories) -> CheckedResults:
    """Prepend the error's leaves and the predicate to the carry.

    A condition cannot update the carry, so the body evaluates it for the next iteration.
    """
    body, condition = (_check_graph(graph, categories) for graph in loop.subgraphs())
    start, types = loop.constant_count, loop.body.in_types
    if not body.sites and not condition.sites:
        return [], _remove_checks(loop, categories).bind(*args)

    def run_step(*xs: Array) -> CheckedResults:
        body_error, carry = body(*xs)
        condition_error, predicate = condition(*xs[:start], *carry)
        return [body_error, condition_error], [*predicate, *carry]

    step = _trace_checked(run_step, types)
    end = start + len(step.error_types)

    def run_body(*xs: Array) -> list[Array]:
        error, outs = step(*xs[:start], *xs[end + 1 :])
        return [*_keep_first_failure(xs[start:end], error), *outs]

    loop_types = [*types[:start], *step.error_types, *loop.condition.out_types, *types[start:]]
    read_predicate = trace_closed(lambda *xs: [xs[end]], loop_types)
    checked_loop = While(read_predicate, trace_closed(run_body, loop_types), loop.trip_count)
    first_error, predicate = condition(*args)
    initial = [*tree.leaves(step.make_passed_error()), *predicate]
    error, outs = step.split_outputs(checked_loop.bind(*args[:start], *initial, *args[start:]))
    return [first_error, error], outs[1:]


def _check_switch(switch: Switch, args: Sequence[Array], categories: Categories) -> CheckedResults:
    """Make each branch return an error for the checks of all branches."""
    branches = [_check_graph(branch, categories) for branch in switch.branches]

    def widen_branch(index: int) -> _CheckedGraph:
        def run_branch(*xs: Array) -> CheckedResults:
            errors = [branch.make_passed_error() for branch in branches]
            errors[index], outs = branches[index](*xs)
            return errors, outs

        return _trace_checked(run_branch, branches[index].graph.in_types)

    widened = [widen_branch(index) for index in range(len(branches))]
    error, outs = widened[0].split_outputs(Switch(tuple(x.graph for x in widened)).bind(*args))
    return [error], outs


def _remove_checks(op: Primitive, categories: Categories) -> Primitive:
    """Return `op` without the checks in its subgraphs and in its derivative rule."""
    graphs = []
    for checked in (_check_graph(graph, categories) for graph in op.subgraphs()):
        outputs = range(len(checked.error_types), len(checked.graph.outputs))
        inputs = range(len(checked.graph.inputs))
        graphs.append(select_inputs_and_outputs(checked.graph, inputs, outputs))
    if not isinstance(op, CustomDerivative):
        return op.with_subgraphs(graphs)

    def apply_rule(*args: Any) -> Any:
        with _CheckRemovalTrace(categories):
            return op.rule(*args)

    return replace(op.with_subgraphs(graphs), rule=apply_rule)


class _CheckRemovalTrace(Trace):
    """Drops the checks of a derivative rule, which runs after `checkify` has returned."""

    def __init__(self, categories: Categories) -> None:
        super().__init__("checkify")
        self.categories = categories

    def process(self, primitive: Primitive, args: Sequence[Array]) -> Sequence[Array]:
        with use_trace(self.parent):
            if isinstance(primitive, Assertion):
                return []
            return _remove_checks(primitive, self.categories).bind(*args)
