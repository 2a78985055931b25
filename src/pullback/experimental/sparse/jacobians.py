"""`sparse_jacobian` and `sparse_hessian`: derivatives as BCOO arrays, at one pass per color."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pullback.control.custom_derivatives import CustomDerivative, has_backward_rule
from pullback.core import dtypes, tree
from pullback.core.array import Array, as_array
from pullback.core.errors import make_error
from pullback.core.graph import Graph, Node
from pullback.core.source_info import Source
from pullback.core.staging import trace_closed, trace_graph
from pullback.core.static_args import Static
from pullback.core.tracing import Tracer
from pullback.core.types import ArrayType
from pullback.experimental.sparse.bcoo import BCOO
from pullback.primitives.elementwise import stop_gradient
from pullback.primitives.indexing import Gather
from pullback.primitives.start_indices import clamp_start, widen_index
from pullback.sparsity import compression, tuning
from pullback.sparsity.analysis import Analysis
from pullback.sparsity.dependencies import AnalysisLimitError, Columns
from pullback.sparsity.primals import Primal, describe_captured
from pullback.transforms.ad_arguments import ArgnumsFunction, check_aux_pair, check_output
from pullback.transforms.arguments import Function, as_argnums, describe_transform, wraps_function
from pullback.transforms.derivatives import jvp, vjp
from pullback.transforms.jacobians import jacrev


@dataclass
class _StagedFunction:
    """A graph from (*captured, *xs) to (*ys, *aux), at the point `operands`."""

    graph: Graph
    operands: Sequence[Array]
    captured_count: int
    y_count: int
    aux: Sequence[Array] = field(default=(), init=False)
    """The auxiliary results of the latest JVP or VJP."""

    @property
    def x_types(self) -> list[ArrayType]:
        return self.graph.in_types[self.captured_count :]

    @property
    def y_types(self) -> list[ArrayType]:
        return self.graph.out_types[: self.y_count]

    @property
    def xs(self) -> list[Array]:
        return [*self.operands[self.captured_count :]]

    def __call__(self, xs: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        outs = self.graph(*self.operands[: self.captured_count], *xs)
        return outs[: self.y_count], outs[self.y_count :]

    def apply_jvp(self, *dxs: Array) -> Sequence[Array]:
        _, dys, self.aux = jvp(self, (self.xs,), ([*dxs],), has_aux=True)
        return dys  # type: ignore[no-any-return]

    def apply_vjp(self, *cts: Array) -> Sequence[Array]:
        _, pull_back, self.aux = vjp(self, self.xs, has_aux=True)
        return pull_back([*cts])[0]  # type: ignore[no-any-return]

    def replace_operands(self, operands: Sequence[Array]) -> "_StagedFunction":
        return _StagedFunction(self.graph, operands, self.captured_count, self.y_count)

    def trace_derivative(self, reverse: bool) -> Graph:
        """Return the graph of the JVP, or of the VJP. Its first inputs are the `operands`."""
        count = len(self.operands)

        def apply_derivative(*args: Array) -> Sequence[Array]:
            f = self.replace_operands(args[:count])
            return (f.apply_vjp if reverse else f.apply_jvp)(*args[count:])

        linear_types = self.y_types if reverse else self.x_types
        return trace_closed(apply_derivative, self.graph.in_types + linear_types)

    def differentiate(self, holomorphic: bool) -> "_StagedFunction":
        """Return the function whose results are the blocks of this one's dense Jacobian."""

        def compute_blocks(*args: Array) -> list[Array]:
            f = self.replace_operands(args)
            blocks, aux = jacrev(f, has_aux=True, holomorphic=holomorphic)(f.xs)
            return [*tree.leaves(blocks), *aux]

        graph = trace_closed(compute_blocks, self.graph.in_types)
        block_count = self.y_count * len(self.x_types)
        return _StagedFunction(graph, self.operands, self.captured_count, block_count)

    def has_symmetric_hessian(self) -> bool:
        """Whether it is a scalar function whose derivative no rule overrides."""
        return sum(y.size for y in self.y_types) == 1 and not any(
            node.primitive is stop_gradient or isinstance(node.primitive, CustomDerivative)
            for node in self.graph.list_all_nodes()
        )


def _clamp_gather_starts(graph: Graph) -> Graph:
    """Return an equal function whose VJP keeps the windows that its gathers clamp."""

    def apply_node(node: Node, operands: list[Array]) -> Sequence[Array]:
        op = node.primitive
        if isinstance(op, Gather) and (x := operands[0]).size:
            operands = [x] + [
                clamp_start(widen_index(start, x.shape[axis]), x.shape[axis], op.window[axis])
                for axis, start in zip(op.axes, operands[1:])
            ]
        return op.with_subgraphs(map(_clamp_gather_starts, op.subgraphs())).bind(*operands)

    return trace_closed(lambda *args: graph.interpret(args, apply_node), graph.in_types)


@dataclass(frozen=True)
class _Plan:
    coloring: compression.Coloring
    blocks: list[list[compression.Block]]
    clamps_starts: bool
    """Whether the VJPs agree with the JVPs only if gathers are given clamped start indices."""


class _Planner:
    """Detects and colors patterns. It keeps the latest plan, which eager calls often repeat."""

    def __init__(self, description: str) -> None:
        self.description = description
        self._latest: tuple[object, _Plan] | None = None

    def make_plan(self, f: _StagedFunction, primals: Sequence[Primal], is_symmetric: bool) -> _Plan:
        graph = f.trace_derivative(reverse=False)
        if reverse := has_backward_rule(graph):
            graph = f.trace_derivative(reverse=True)
        if any(isinstance(x, Tracer) for x in f.operands[: f.captured_count]):
            return self._color_pattern(f, graph, primals, reverse, is_symmetric)
        key = graph, is_symmetric, Static([x.array for x in primals])
        if (latest := self._latest) is None or latest[0] != key:
            latest = self._latest = (
                key,
                self._color_pattern(f, graph, primals, reverse, is_symmetric),
            )
        return latest[1]

    def _color_pattern(
        self, f: _StagedFunction, graph: Graph, primals: Sequence[Primal], reverse: bool,
        is_symmetric: bool,
    ) -> _Plan:  # fmt: skip
        analysis = Analysis(Columns(sum(x.size for x in graph.in_types[len(primals) :])))
        try:
            pattern = analysis.detect_pattern(graph, primals)
        except AnalysisLimitError as error:
            problem = f"more than {tuning.MAX_PATTERN_NONZEROS:,} non-zeros"
            raise self._make_density_error(problem, error.source) from None
        if reverse:
            coloring = compression.color_for_jvps(pattern).transpose()
        elif is_symmetric and not analysis.clamping_gathers:
            coloring = compression.color_symmetric(pattern)
        elif graph.effectful:  # A second mode would repeat the effects.
            coloring = compression.color_for_jvps(pattern)
        else:
            coloring = compression.color_for_either_mode(pattern)
        pass_count = coloring.jvp_count + coloring.vjp_count
        if pass_count * max(pattern.shape) > tuning.MAX_COMPRESSED_ELEMENTS:
            raise self._make_density_error(f"{pass_count:,} colors", None)
        shapes = ([x.shape for x in types] for types in (f.y_types, f.x_types))
        blocks = compression.split_into_blocks(coloring, *shapes)
        return _Plan(coloring, blocks, bool(analysis.clamping_gathers) and not reverse)

    def _make_density_error(self, problem: str, source: Source | None) -> Exception:
        return make_error(
            ValueError,
            f"The pattern of {self.description} is too dense: this line gives it {problem}.",
            fix="Indices and masks are followed only if they are constants, not arguments of jit."
            "\nIf a term such as a mean couples all elements, use jvp with an iterative solver.",
            source=source,
        )


def _compute_blocks(f: _StagedFunction, plan: _Plan, description: str) -> list[list[BCOO]]:
    coloring = plan.coloring
    jvps: Sequence[Array | None] = [None] * f.y_count
    vjps: Sequence[Array | None] = [None] * len(f.x_types)
    if coloring.jvp_count:
        jvps = compression.run_colored_passes(
            f.apply_jvp, f.x_types, coloring.column_colors, description
        )
    if coloring.is_symmetric:
        vjps = jvps[: len(f.x_types)]
    elif coloring.vjp_count:
        if plan.clamps_starts:
            f.graph = _clamp_gather_starts(f.graph)
        vjps = compression.run_colored_passes(
            f.apply_vjp, f.y_types, coloring.row_colors, description
        )
    if not coloring.cost:
        f.aux = f(f.xs)[1]
    return [
        [
            BCOO(
                (block.gather_values(dy, ct, x.dtype), block.indices), shape=y.shape + x.shape,
                indices_sorted=True, unique_indices=True,
            )
            for block, x, ct in zip(row, f.x_types, vjps)
        ]
        for row, y, dy in zip(plan.blocks, f.y_types, jvps)
    ]  # fmt: skip


def _convert_float_array(x: Any) -> Any:
    return as_array(x) if isinstance(x, np.ndarray) and dtypes.is_inexact(x.dtype) else x


def _make_sparse_derivative(
    name: str, order: int, fun: Function, argnums: int | Sequence[int], has_aux: bool,
    holomorphic: bool,
) -> Function:  # fmt: skip
    description, selected_argnums = describe_transform(name, fun), as_argnums(argnums)
    planner = _Planner(description)

    @wraps_function(fun)
    def compute_derivative(*args: Any, **kwargs: Any) -> Any:
        aux_leaves: list[Any] = []
        aux_trees = []

        def call_and_store_aux(*args: Any, **kwargs: Any) -> Any:
            result, aux = check_aux_pair(fun(*args, **kwargs), description)
            aux_leaves[:], aux_tree = tree.flatten(aux)
            aux_trees.append(aux_tree)
            return result

        leaves, structure = tree.flatten_exactly((args, kwargs))
        leaves = list(map(_convert_float_array, leaves))
        args, kwargs = structure.unflatten(leaves)
        flat = ArgnumsFunction(
            call_and_store_aux if has_aux else fun, selected_argnums, args, kwargs, description
        )
        flat.check_inputs(holomorphic)
        graph, captured = trace_graph(
            lambda *xs: [*flat(*xs), *[x for x in aux_leaves if isinstance(x, Array)]],
            [x.aval for x in flat.primals], description,
        )  # fmt: skip
        y_count = flat.out_tree.num_leaves
        f = _StagedFunction(graph, [*captured, *flat.primals], len(captured), y_count)
        for y in f.y_types:
            check_output(y, description, holomorphic)
        is_symmetric = order == 2 and f.y_count == 1 and f.has_symmetric_hessian()
        if order == 2:
            f = f.differentiate(holomorphic)
        # As under `jit`, the values of floating-point arguments do not affect the pattern.
        argument_ids = set(map(id, leaves))
        primals = [
            Primal(x.aval) if id(x) in argument_ids and dtypes.is_inexact(x.dtype) else primal
            for x, primal in zip(captured, describe_captured(captured))
        ]
        plan = planner.make_plan(f, [*primals, *map(Primal, f.x_types)], is_symmetric)
        rows = list(map(flat.unflatten_like_arguments, _compute_blocks(f, plan, description)))
        if order == 2:
            count = len(f.x_types)
            rows = [
                flat.unflatten_like_arguments(rows[i * count :][:count]) for i in range(y_count)
            ]
        result = flat.out_tree.unflatten(rows)
        if not has_aux:
            return result
        arrays = iter(f.aux)
        return result, aux_trees[0].unflatten(
            next(arrays) if isinstance(x, Array) else x for x in aux_leaves
        )

    return compute_derivative


def sparse_jacobian(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:  # fmt: skip
    """Like `jacobian`, but each block is a BCOO array that stores only the possible non-zeros.

    `fun` is traced as by `jit`. Its pattern is found from the graph, and holds for any argument.

    >>> sparse_jacobian(lambda x: x[1:] * x[:-1])(pnp.arange(4.0))
    BCOO(float32[3, 4], nse=6)
    """
    return _make_sparse_derivative("sparse_jacobian", 1, fun, argnums, has_aux, holomorphic)


def sparse_hessian(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False,
    holomorphic: bool = False,
) -> Function:  # fmt: skip
    """Like `hessian`, but each block is a BCOO array. See `sparse_jacobian`."""
    return _make_sparse_derivative("sparse_hessian", 2, fun, argnums, has_aux, holomorphic)
