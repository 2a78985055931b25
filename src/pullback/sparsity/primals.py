"""The values of a graph that depend on no tangent. Constant ones are evaluated on demand."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from pullback.control.callback import Callback
from pullback.core.array import Array, Values
from pullback.core.graph import Atom, Literal, Node, find_live_nodes
from pullback.core.primitive import Primitive
from pullback.core.staging import StagedTracer, StagingTrace
from pullback.core.tracing import is_constant, rewrite_scope
from pullback.core.types import ArrayType
from pullback.primitives.checks import Check
from pullback.primitives.collectives import Collective


class BindingTime(IntEnum):
    """When a value is known. A result is known no earlier than its operands."""

    CONSTANT = 0
    PER_ITERATION = 1
    """It is a constant in each iteration of the loop whose body is being summarized."""
    RUN_TIME = 2


class UnrollingRequiredError(Exception):
    """A rule needs an index or a predicate that differs between the iterations of a loop."""


@dataclass(eq=False)
class Primal:
    """An array, with its defining operation if that is known."""

    aval: ArrayType
    binding_time: BindingTime = BindingTime.RUN_TIME
    primitive: Primitive | None = None
    operands: Sequence["Primal"] = ()
    result_index: int = 0
    array: Array | None = None
    """The value of a constant, once it is evaluated."""
    support: Values | None = None
    """The elements that may be non-zero, once they are inferred."""

    @property
    def is_constant(self) -> bool:
        return self.binding_time is BindingTime.CONSTANT

    def evaluate(self) -> Values:
        """Return the value of this constant. A loop can make its definition too deep to recurse."""
        stack = [self]
        with rewrite_scope():
            while stack:
                x = stack[-1]
                if x.array is not None:
                    stack.pop()
                elif pending := [y for y in x.operands if y.array is None]:
                    stack += pending
                else:
                    assert x.primitive is not None
                    arrays = [y.array for y in x.operands if y.array is not None]
                    x.array, x.operands = x.primitive.bind(*arrays)[x.result_index], ()
        assert self.array is not None
        return self.array.values  # type: ignore[no-any-return]


def read_constant(x: object) -> Values | None:
    """Return the value of the index or predicate `x`, or None if it is not a constant."""
    if not isinstance(x, Primal):
        return None
    if x.binding_time is BindingTime.PER_ITERATION:
        raise UnrollingRequiredError
    return x.evaluate() if x.is_constant else None


def make_constant(array: Array) -> Primal:
    return Primal(array.aval, BindingTime.CONSTANT, array=array)


def _is_foldable(primitive: Primitive) -> bool:
    inner = [node.primitive for graph in primitive.subgraphs() for node in graph.list_all_nodes()]
    return not any(x.effectful or isinstance(x, Callback | Collective) for x in [primitive, *inner])


def apply_to_primals(
    primitive: Primitive, operands: Sequence[Primal], types: Sequence[ArrayType]
) -> list[Primal]:
    """Return the results of `primitive`, which have `types`, without evaluating them."""
    if isinstance(primitive, Check):  # It may be in a branch that is not taken.
        return [operands[0]]
    binding_time = max((x.binding_time for x in operands), default=BindingTime.CONSTANT)
    if binding_time is not BindingTime.RUN_TIME and not _is_foldable(primitive):
        binding_time = BindingTime.RUN_TIME
    return [Primal(aval, binding_time, primitive, operands, i) for i, aval in enumerate(types)]


def infer_primal_result(node: Node, operands: Sequence[object], index: int) -> Primal:
    """Return result `index` of a loop or branch, which is constant if the operands it needs are."""
    output = node.outputs[index]
    if output.aval.dtype.kind in "biu":
        pruned = node.primitive.prune(node, [y is output for y in node.outputs])
        values = dict(zip(node.inputs, operands))
        primals = [x for atom in pruned.inputs if isinstance(x := values.get(atom), Primal)]
        if len(primals) == len(pruned.inputs):
            results = apply_to_primals(pruned.primitive, primals, [y.aval for y in pruned.outputs])
            return results[pruned.outputs.index(output)]
    return Primal(output.aval)


def describe_captured(arrays: Sequence[Array]) -> list[Primal]:
    """Return a `Primal` for each of the `arrays` that a graph captured.

    `jit` stages even operations on constants, so definitions are followed into enclosing traces.
    """
    variables: dict[StagingTrace, list[Atom]] = {}
    for x in arrays:
        if type(x) is StagedTracer:
            variables.setdefault(x.owner, []).append(x.variable)
    env: dict[Atom, Primal] = {}

    def read(atom: Atom) -> Primal:
        return make_constant(atom.array) if type(atom) is Literal else env[atom]

    for trace, outputs in variables.items():
        nodes, live = find_live_nodes(trace.nodes, outputs)
        captured = {var: x for x, var in trace.captured.values() if var in live}
        env.update(zip(captured, describe_captured([*captured.values()])))
        env.update((var, Primal(var.aval)) for var in trace.inputs)
        for node in nodes:
            operands, types = list(map(read, node.inputs)), [y.aval for y in node.outputs]
            env.update(zip(node.outputs, apply_to_primals(node.primitive, operands, types)))
    return [
        env[x.variable] if type(x) is StagedTracer
        else make_constant(x) if is_constant(x, on_any_device=True)
        else Primal(x.aval)
        for x in arrays
    ]  # fmt: skip
