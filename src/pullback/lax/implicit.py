"""Solutions of equations, differentiated by the implicit function theorem."""

from collections.abc import Sequence
from typing import Any

from pullback.control.custom_derivatives import CustomDerivative
from pullback.control.graph_utils import Closure, unify_constants
from pullback.control.linear_solve import LinearSolve, apply_transposed_matvec
from pullback.core import tree
from pullback.core.array import Array
from pullback.core.errors import make_error
from pullback.core.primitive import Tangent
from pullback.core.staging import trace_graph
from pullback.core.tracing import EAGER, tracing
from pullback.core.tree import PyTree, PyTreeDef
from pullback.interpreters.jvp import jvp
from pullback.primitives.elementwise import convert
from pullback.primitives.shapes import instantiate_zeros
from pullback.transforms.arguments import Function, as_arrays
from pullback.transforms.derivatives import linearize

__all__ = ["custom_linear_solve", "custom_root"]


class _Equation:
    """Validates and traces an equation's user functions, which must preserve the unknown's
    structure and shapes.
    """

    aux_tree: PyTreeDef

    def __init__(self, description: str, name: str, template: PyTree) -> None:
        self.description, self.name = description, name
        leaves, self.tree = tree.flatten(template)
        self.arrays = as_arrays(leaves, description, lambda: [(name, template)])
        self.types = [x.aval for x in self.arrays]

    def call_checked(
        self, f: Function, role: str, args: Sequence[Array], has_aux: bool = False
    ) -> list[Array]:
        """Call `f` on the unflattened `args`. Return the validated result leaves, then any aux
        leaves.
        """
        result, aux_leaves = f(self.tree.unflatten(args)), list[Any]()
        if has_aux:
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                message = (
                    f"With has_aux=True, `{role}` of {self.description} must return (solution, "
                    "aux)."
                )
                raise make_error(TypeError, message)
            aux_leaves, aux_tree = tree.flatten(result[1])
            result = result[0]
            if role == "solve":
                self.aux_tree = aux_tree
        leaves, structure = tree.flatten(result)
        outs = as_arrays(
            leaves + aux_leaves, self.description, lambda: [(role, result), ("aux", aux_leaves)]
        )
        if structure != self.tree or any(y.shape != t.shape for y, t in zip(outs, self.types)):
            raise make_error(
                TypeError if structure != self.tree else ValueError,
                f"In {self.description}, `{role}` must return the structure and shapes of "
                f"`{self.name}`.",
                (self.name, self.tree.unflatten(self.types)),
                (role, structure.unflatten(y.aval for y in outs[: len(leaves)])),
            )
        return outs

    def trace_function(self, f: Function, role: str, has_aux: bool = False) -> Closure:
        return trace_graph(
            lambda *xs: self.call_checked(f, role, xs, has_aux), self.types, self.description
        )

    def unflatten_result(self, outs: Sequence[Array], has_aux: bool) -> Any:
        solution = self.tree.unflatten(outs[: len(self.types)])
        return (solution, self.aux_tree.unflatten(outs[len(self.types) :])) if has_aux else solution


def custom_linear_solve(
    matvec: Function, b: PyTree, solve: Function, transpose_solve: Function | None = None,
    symmetric: bool = False, has_aux: bool = False,
) -> Any:  # fmt: skip
    """The x with `matvec(x) == b`, found by `solve(matvec, b)`, which is never differentiated.

    Reverse mode calls `transpose_solve(vecmat, b)`, or `solve` again if the map is `symmetric`.
    """
    system = _Equation("custom_linear_solve", "b", b)
    forward = lambda b: solve(matvec, b)
    if tracing.trace is EAGER:
        return system.unflatten_result(
            system.call_checked(forward, "solve", system.arrays, has_aux), has_aux
        )

    def vecmat(y: PyTree) -> PyTree:
        product = lambda *x: system.call_checked(matvec, "matvec", x)
        return system.tree.unflatten(apply_transposed_matvec(product, tree.leaves(y)))

    closures = [system.trace_function(forward, "solve", has_aux)]
    solution_types = closures[0][0].out_types
    if any(x.dtype != t.dtype for x, t in zip(solution_types, system.types)):
        # The matrix has a wider dtype than `b`, and all the subgraphs must use one dtype.
        promoted = [convert(x, t.dtype) for x, t in zip(system.arrays, solution_types)]
        b = system.tree.unflatten(promoted)
        return custom_linear_solve(matvec, b, solve, transpose_solve, symmetric, has_aux)
    closures.append(system.trace_function(matvec, "matvec"))
    if transpose_solve:
        backward = lambda b: transpose_solve(matvec if symmetric else vecmat, b)
        closures.append(system.trace_function(backward, "transpose_solve", has_aux))
    (graph, product, *transposed), constants = unify_constants(closures)
    primitive = LinearSolve(graph, product, next(iter(transposed), graph if symmetric else None))
    return system.unflatten_result(primitive.bind(*constants, *system.arrays), has_aux)


def custom_root(
    f: Function, initial_guess: PyTree, solve: Function, tangent_solve: Function,
    has_aux: bool = False,
) -> Any:  # fmt: skip
    """The x with `f(x) == 0`, found by `solve(f, initial_guess)`, which is never differentiated.

    Derivatives in the values that `f` captures call `tangent_solve(g, y)`, the x at which the
    linear function `g` equals `y`.
    """
    equation = _Equation("custom_root", "initial_guess", initial_guess)
    run_solver, leaf_count = lambda guess: solve(f, guess), len(equation.types)
    if tracing.trace is EAGER:
        return equation.unflatten_result(
            equation.call_checked(run_solver, "solve", equation.arrays, has_aux), has_aux
        )

    def compute_newton_step(*args: Array) -> list[Array]:
        _, linearized_f = linearize(f, equation.tree.unflatten(args[:leaf_count]))
        return equation.call_checked(
            lambda y: tangent_solve(linearized_f, y), "tangent_solve", args[leaf_count:]
        )

    solve_closure = equation.trace_function(run_solver, "solve", has_aux)
    equation.types = solve_closure[0].out_types[:leaf_count]
    residual = equation.trace_function(f, "f")
    step_closure = trace_graph(
        compute_newton_step, [*equation.types, *residual[0].out_types], equation.description
    )
    (graph, residual_graph, step_graph), constants = unify_constants(
        [solve_closure, residual, step_closure]
    )
    constant_count = len(constants)

    def root_jvp(primals: Sequence[Array], tangents: Sequence[Tangent]) -> Any:
        """Solve df/dx dx = -df/dc dc for dx, which follows from f(c, x) = 0."""
        outs = root.bind(*primals)
        residual_args = [*primals[:constant_count], *outs[:leaf_count]]
        _, residual_tangents = jvp(
            residual_graph, residual_args, [*tangents[:constant_count], *[None] * leaf_count]
        )
        if all(dy is None for dy in residual_tangents):
            return outs, [None] * len(outs)
        steps = step_graph(
            *residual_args, *map(instantiate_zeros, residual_tangents, residual_graph.out_types)
        )
        return outs, [*(-dx for dx in steps), *[None] * (len(outs) - leaf_count)]

    root = CustomDerivative(graph, root_jvp)
    return equation.unflatten_result(root.bind(*constants, *equation.arrays), has_aux)
