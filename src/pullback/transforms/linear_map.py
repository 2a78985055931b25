"""The derivative of a function at a point, as a linear graph between pytrees."""

from collections.abc import Sequence

from pullback.core import dtypes, tree
from pullback.core.array import Array, as_array, make_scalar
from pullback.core.errors import make_error
from pullback.core.frozen import frozen
from pullback.core.graph import Graph
from pullback.core.primitive import Tangent
from pullback.core.tree import PyTree, PyTreeDef
from pullback.core.tuples import merge, partition
from pullback.core.types import ArrayType
from pullback.interpreters.transpose_cache import pull_back_graph
from pullback.primitives import varying_axes
from pullback.primitives.shapes import zeros
from pullback.transforms.arguments import (
    check_result_values,
    list_named_leaves,
)


def flatten_tangents(
    tangent_tree: PyTree, treedef: PyTreeDef, types: Sequence[ArrayType], description: str,
    role: str, mismatch_error: type[Exception] = ValueError,
) -> list[Tangent]:  # fmt: skip
    """Return the leaves of `tangent_tree`, validated against `treedef` and `types`."""
    leaves, structure = tree.flatten(tangent_tree)
    if structure != treedef:
        message = (
            f"{description} needs {role}s shaped like its values: "
            f"{tree.describe_difference(treedef, structure)}."
        )
        raise make_error(mismatch_error, message)
    tangents: list[Tangent] = []
    for i, (leaf, aval) in enumerate(zip(leaves, types)):
        is_python_float = type(leaf) is float and dtypes.get_kind(aval.dtype) == "f"
        dx = (
            make_scalar(leaf, aval.dtype, aval.weak_type)
            if is_python_float
            else as_array(leaf, description)
        )
        is_float0 = aval.dtype == dtypes.float0
        is_ignored = is_float0 and role == "cotangent" and dx.shape == aval.shape
        if not is_ignored and not dx.aval.matches(aval):
            name, value = (
                list_named_leaves([(role, tangent_tree)])[i][0],
                "integers" if is_float0 else aval,
            )
            fix = (
                f"Pass an array of shape {aval.shape} and dtype "
                f"{dtypes.get_short_name(aval.dtype)}."
            )
            error_type = ValueError if dx.shape != aval.shape else mismatch_error
            raise make_error(
                error_type,
                f"In {description}, {name} is {dx.aval} for a value of {value}.",
                fix=fix,
            )
        tangents.append(None if is_float0 else dx)
    return tangents


def _instantiate_zeros(tangents: Sequence[Tangent], types: Sequence[ArrayType]) -> list[Array]:
    return [zeros(aval) if dx is None else dx for dx, aval in zip(tangents, types)]


@frozen
class LinearMap:
    """A linear function between pytrees. `Partial` holds its residuals separately, as leaves."""

    description: str
    graph: Graph
    in_tree: PyTreeDef
    in_types: tuple[ArrayType, ...]
    out_tree: PyTreeDef
    out_types: tuple[ArrayType, ...]
    nonzero: tuple[bool, ...]

    def apply_forward(self, residuals: Sequence[Array], *tangents: PyTree) -> PyTree:
        flat = flatten_tangents(tangents, self.in_tree, self.in_types, self.description, "tangent")
        results = self.graph(*residuals, *_instantiate_zeros(flat, self.in_types))
        outs = merge(self.nonzero, [None] * len(self.nonzero), results)
        return check_result_values(
            self.out_tree.unflatten(_instantiate_zeros(outs, self.out_types)), self.description
        )

    def apply_transpose(self, residuals: Sequence[Array], *cotangent: PyTree) -> PyTree:
        if len(cotangent) != 1:
            message = (
                f"The function that {self.description} returns takes 1 argument, not "
                f"{len(cotangent)}."
            )
            raise make_error(TypeError, message, fix="Pass one pytree, shaped like the result.")
        flat = flatten_tangents(
            cotangent[0], self.out_tree, self.out_types, self.description, "cotangent"
        )
        return self.in_tree.unflatten(self.pull_back(residuals, flat))

    def pull_back(self, residuals: Sequence[Array], cts: Sequence[Tangent]) -> list[Array]:
        """Apply the transpose to the flat cotangents `cts`.

        In a `shard_map`, `residuals` ends with the primal inputs and outputs, which determine the
        mesh axes along which the cotangents vary.
        """
        residual_count = len(self.graph.inputs) - len(self.in_types)
        backward = lambda cts: pull_back_graph(
            self.graph, residuals[:residual_count], partition(self.nonzero, cts)[1]
        )
        references = residuals[residual_count:]
        return run_backward_pass(backward, references, self.in_types, self.description, cts)


def run_backward_pass(
    backward: varying_axes.BackwardFunction, references: Sequence[Array],
    in_types: Sequence[ArrayType], description: str, cts: Sequence[Tangent],
) -> list[Array]:  # fmt: skip
    """Return `backward(cts)`, reduced as in `varying_axes`, with zeros of `in_types` for None."""
    results = varying_axes.apply_to_reduced(backward, cts, references)
    return check_result_values(_instantiate_zeros(results, in_types), description)
