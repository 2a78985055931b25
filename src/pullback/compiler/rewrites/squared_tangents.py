"""Sums the second-order terms of an elementwise function from one sum of squares.

Each such term is `a(J) * b(J)`, where `a` and `b` scale a layer's Jacobian `J` by factors that are
the same in all directions. So its sum over the directions is `a(n) * b(n) * sum(J**2) / n**2` for
any `n`, and only `sum(J**2)` reads the large array, however many terms the function has.
"""

from collections.abc import Callable

import numpy as np

from pullback.compiler.rewrites.materialize import Materialize
from pullback.core.array import Array
from pullback.core.graph import Atom, Graph, Node
from pullback.primitives import arithmetic
from pullback.primitives.contraction import Contract
from pullback.primitives.elementwise import accumulate, scalar_like, stop_gradient
from pullback.primitives.reductions import reduce
from pullback.primitives.shapes import expand_dims

_MAX_UNDERFLOW_GAIN = 8
"""The largest accepted factor of a sum of squares that may have underflowed."""
_SUMS = accumulate, arithmetic.add, arithmetic.sub, arithmetic.neg


def sum_along(x: Array, axis: int) -> Array:
    """Return the sum of `x`, keeping `axis`."""
    # Inlined into the small contraction that reads it, this large sum would get too few tasks.
    return expand_dims(Materialize()(reduce("add", x, [axis])), [axis])


class SquaredTangents:
    """Sums terms of `graph`, whose values `read` returns."""

    def __init__(self, graph: Graph, read: Callable[[Atom], Array]) -> None:
        self.read = read
        self.producers: dict[Atom, Node] = {y: node for node in graph.nodes for y in node.outputs}
        self.failures: list[Array] = []
        """For each factored term, whether an underflow may have made it inaccurate."""
        self._nodes = graph.nodes
        self._jacobians: dict[int, dict[Atom, Atom]] = {}
        self._squares: dict[tuple[Atom, int], Array] = {}
        self._scaled: dict[tuple[Atom, int], Array] = {}

    def sum_terms(self, x: Atom, axis: int) -> Array:
        """Return the sum of `x`, keeping `axis`."""
        node, negative_axis = self.producers.get(x), axis - x.aval.ndim
        if node and node.primitive is arithmetic.mul:
            a, b = map(self._find_jacobians(negative_axis).get, node.inputs)
            if a is not None and a is b and x.aval.dtype.kind == "f":
                return self._sum_product(node, a, negative_axis)
        return sum_along(self.read(x), axis)

    def _find_jacobians(self, axis: int) -> dict[Atom, Atom]:
        """Map each value that only scales a contraction's result, uniformly along the negative
        `axis`, to that result.
        """
        if axis in self._jacobians:
            return self._jacobians[axis]
        jacobians = self._jacobians[axis] = {}
        for node in self._nodes:
            op, varying = node.primitive, [x for x in node.inputs if _has_axis(x, axis)]
            is_scaling = len(varying) == 1 and (
                op is arithmetic.mul or (op is arithmetic.div and varying[0] is node.inputs[0])
            )
            sources = {jacobians.get(x) for x in (varying if is_scaling else node.inputs)}
            if isinstance(op, Contract) and _has_axis(node.outputs[0], axis):
                jacobians[node.outputs[0]] = node.outputs[0]
            elif (is_scaling or op in _SUMS) and len(sources) == 1 and (source := sources.pop()):
                jacobians[node.outputs[0]] = source
        return jacobians

    def _sum_product(self, node: Node, jacobian: Atom, axis: int) -> Array:
        if (jacobian, axis) not in self._squares:
            values = self.read(jacobian)
            squares = sum_along(values * values, values.ndim + axis)
            # `n` bounds each element of `J`, so no scaling underflows unless it did as written.
            bound = stop_gradient(arithmetic.maximum(squares, scalar_like(squares, 1)))
            self._scaled[jacobian, axis] = arithmetic.sqrt(bound)
            self._squares[jacobian, axis] = squares / bound
        ratio = self._squares[jacobian, axis]
        a, b = (self._scale_bound(x, axis) for x in node.inputs)
        factor, tiny = a * b, jacobian.aval.shape[axis] * float(np.finfo(a.dtype).tiny)
        has_failure = (ratio < tiny) & (abs(factor) > _MAX_UNDERFLOW_GAIN)
        self.failures.append(reduce("or", has_failure, range(has_failure.ndim)))
        return factor * ratio

    def _scale_bound(self, x: Atom, axis: int) -> Array:
        """Return `x`, computed from `n` in place of its Jacobian."""
        if not _has_axis(x, axis):
            return self.read(x)
        if (x, axis) not in self._scaled:
            node = self.producers[x]
            self._scaled[x, axis] = node.primitive(
                *[self._scale_bound(y, axis) for y in node.inputs]
            )
        return self._scaled[x, axis]


def _has_axis(x: Atom, axis: int) -> bool:
    return x.aval.ndim >= -axis and x.aval.shape[axis] > 1
