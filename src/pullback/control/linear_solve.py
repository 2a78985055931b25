"""The solution of a linear system, differentiated through the equation instead of the solver."""

from collections.abc import Sequence

from pullback.control.custom_derivatives import TransformOnlyCall
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.graph import Graph, Node, memoize_on_graph
from pullback.core.primitive import Axis, Dim, Tangent
from pullback.core.staging import FlatFunction, trace_closed
from pullback.core.tuples import partition
from pullback.core.types import ArrayType
from pullback.interpreters.batching import batch_graph, move_batch_axes_to_front
from pullback.interpreters.jvp import jvp
from pullback.interpreters.masking import mask_graph
from pullback.interpreters.partial_eval import PartialTrace, linearize
from pullback.interpreters.transposition import transpose
from pullback.primitives.shapes import instantiate_zeros, move_batch_to_front, zeros


@frozen
class LinearSolve(TransformOnlyCall):
    """Operands (*constants, *b). `graph` returns (*x, *aux), where `matvec(*constant_count, *x)` is
    b.
    """

    matvec: Graph
    transposed: Graph | None
    """Like `graph`, for the transposed system."""
    subgraph_fields = "graph", "matvec", "transposed"

    @property
    def constant_count(self) -> int:
        return len(self.matvec.inputs) - len(self.matvec.outputs)

    def jvp(
        self, primals: Sequence[Array], tangents: Sequence[Tangent]
    ) -> tuple[Sequence[Array], list[Tangent]]:
        """Differentiate A x = b implicitly: A dx = db - dA x."""
        constant_count, solution_count = self.constant_count, len(self.matvec.outputs)
        outs, constants = self.bind(*primals), primals[:constant_count]
        matvec_tangents: Sequence[Tangent] = [None] * solution_count
        if any(dx is not None for dx in tangents[:constant_count]):
            _, matvec_tangents = jvp(
                self.matvec,
                [*constants, *outs[:solution_count]],
                [*tangents[:constant_count], *matvec_tangents],
            )
        rhs = [
            db if dy is None else -dy if db is None else db - dy
            for db, dy in zip(tangents[constant_count:], matvec_tangents)
        ]
        if all(part is None for part in rhs):
            return outs, [None] * len(outs)
        solved = self.bind(*constants, *map(instantiate_zeros, rhs, self.matvec.out_types))
        return outs, [*solved[:solution_count], *[None] * (len(outs) - solution_count)]

    def partial_eval(self, trace: PartialTrace, args: Sequence[Array]) -> list[Array]:
        return trace.record(self, args)  # The solver's individual nodes need not be linear in b.

    def transpose(self, cts: Sequence[Tangent], *args: Array | ArrayType) -> list[Tangent]:
        constants = [x for x in args[: self.constant_count] if isinstance(x, Array)]
        if len(constants) < self.constant_count:
            raise self._make_missing_rule_error("be transposed: it is not linear in its matrix")
        if self.transposed is None:
            message = "Reverse mode through custom_linear_solve needs a transpose_solve."
            raise make_error(TypeError, message, fix="Pass one, or symmetric=True.")
        transposed_solve = LinearSolve(self.transposed, _transpose_matvec(self.matvec), self.graph)
        solved = transposed_solve.bind(
            *constants, *map(instantiate_zeros, cts, self.matvec.out_types)
        )
        return [*[None] * self.constant_count, *solved[: len(self.matvec.outputs)]]

    def batch(
        self, axis: Axis, args: Sequence[Array], dims: Sequence[Dim]
    ) -> tuple[Sequence[Array], list[Dim]]:
        constant_count, solution_count = self.constant_count, len(self.matvec.outputs)
        constants, mapped = move_batch_axes_to_front(
            axis, args[:constant_count], dims[:constant_count]
        )
        b = [
            move_batch_to_front(axis, x, dim)
            for x, dim in zip(args[constant_count:], dims[constant_count:])
        ]

        def batch_subgraph(graph: Graph) -> Graph:
            all_mapped = (True,) * len(graph.outputs)
            return batch_graph(graph, axis, mapped + (True,) * solution_count, all_mapped)[0]

        transposed = self.transposed and batch_subgraph(self.transposed)
        solve = LinearSolve(batch_subgraph(self.graph), batch_subgraph(self.matvec), transposed)
        return solve.bind(*constants, *b), [0] * len(self.graph.outputs)

    def bind_masked(self, active_mask: Array, args: Sequence[Array]) -> Sequence[Array]:
        transposed = self.transposed and mask_graph(self.transposed)
        solve = LinearSolve(mask_graph(self.graph), mask_graph(self.matvec), transposed)
        return solve.bind(active_mask, *args)

    def prune(self, node: Node, used: Sequence[bool]) -> Node:
        return node


@memoize_on_graph
def _transpose_matvec(matvec: Graph) -> Graph:
    constant_count = len(matvec.inputs) - len(matvec.outputs)

    def apply_transpose(*args: Array) -> list[Array]:
        return apply_transposed_matvec(
            lambda *x: matvec(*args[:constant_count], *x), args[constant_count:]
        )

    return trace_closed(apply_transpose, matvec.in_types)


def apply_transposed_matvec(matvec: FlatFunction, y: Sequence[Array]) -> list[Array]:
    """Apply the transpose of the square linear map `matvec` to `y`."""
    types = [part.aval for part in y]
    linearized = linearize(matvec, list(map(zeros, types)), "the transpose of matvec")
    cts = transpose(
        linearized.graph, [*linearized.residuals, *types], partition(linearized.nonzero, y)[1]
    )
    return list(map(instantiate_zeros, cts[len(linearized.residuals) :], types))
